import json
import os
import shlex
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from domainbed_icrm.report.figures import model_figures
from domainbed_icrm.report.rerun import rerun_commands
from domainbed_icrm.report.results import load_results
from tests.helpers import TINY, cli, tiny, train
from tests.report.sweeps import arguments, record, tidy, write_job

NAME = "../<img src=x>'; $a^$ <script>b()</script> 中"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, wanted):
        return [attrs for tag, attrs in self.tags if tag == wanted]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    sweep = tmp_path_factory.mktemp("sweep")
    for algorithm in ("ICRM", NAME):
        args = arguments(algorithm, NAME, data_dir=NAME)
        write_job(sweep, record(args, environments=[*"abv", NAME, "t"]))
    printed = cli("report", "--input_dir", sweep).ok().out
    assert printed.split()[-1] == str(sweep / "report" / "index.html")
    return sweep / "report"


@pytest.mark.slow
def test_the_page_needs_no_other_file_and_names_stay_text(report):
    page = Page((report / "index.html").read_text())
    assert NAME in page.texts
    assert "30.0" in page.texts
    assert not any("±" in text for text in page.texts)  # There is one trial.
    assert not page.all("script") + page.all("link")
    assert [image["src"][:15] for image in page.all("img")] == ["data:image/png;"] * 4
    links = {link["href"] for link in page.all("a")}
    assert links == {path.name for path in report.iterdir()} - {"index.html"}
    assert len(links) == 8
    assert any(text.startswith("Left out.") and "model.pkl" in text for text in page.texts)
    command = next(text for text in page.texts if text.startswith("domainbed-icrm train"))
    assert shlex.split(command).count(NAME) == 2


BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
#: Runs in a page that frames the report, since the report itself allows no script.
INSPECT = """<iframe src="{}" width="900" onload="
const page = this.contentDocument;
document.body.textContent = JSON.stringify([
  [...page.images].map(image => image.naturalWidth > 0 ? image.width : 0),
  page.documentElement.scrollWidth,
  [...page.querySelector('table.results').rows].map(row => row.innerText),
])"></iframe>"""


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_chromium_shows_the_page(report, tmp_path):
    shutil.copy(report / "index.html", tmp_path)
    (tmp_path / "inspect.html").write_text(INSPECT.format("index.html"))
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    command = [BROWSER, *flags, "--dump-dom", (tmp_path / "inspect.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    widths, page_width, rows = json.loads("".join(Page(done.stdout).texts))
    assert len(widths) == 4
    assert min(widths) > 300
    assert page_width <= 900
    assert rows[1:] == [f"{name}\t20.0\t30.0" for name in ("ICRM", NAME)]


def test_attention_and_the_probe_need_the_jobs_own_data(tmp_path):
    data, job = tmp_path / "data", tmp_path / "job"
    pixels = np.random.default_rng(0).integers(0, 256, (64, 16, 16, 3), dtype=np.uint8)
    for i, picture in enumerate(pixels):
        folder = data / "xy"[i % 2] / "ab"[i // 2 % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{i}.png")
    train(job, "ICRM", "ImageDomains", "--data_dir", data, steps=1, image_size=16).ok()
    scores = load_results(job).scores[0]
    moved = data.rename(tmp_path / "moved")
    attention, probe = model_figures(scores, str(moved))
    assert len(attention.figure.axes) == 1 + max(TINY["context_sizes"])
    assert probe.figure.axes[0].lines[-1].get_ydata()[0] == 50
    (missing,) = model_figures(scores, None)
    assert missing.figure is None
    assert str(data) in missing.caption
    (moved / "x" / "a" / "0.png").unlink()
    (changed,) = model_figures(scores, str(moved))
    assert changed.figure is None
    assert "fingerprint" in changed.caption


def commands_of(folder):
    (scores,) = load_results(folder).scores
    every = [command for row in scores.rows for command in rerun_commands(scores, row)]
    return [shlex.split(command)[1:] for command in dict.fromkeys(every)]


def test_the_commands_give_the_rows_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = tmp_path / "first" / "it's a job"
    train(job, "ICRM", "GaussianShift", "--seed", 5, "--hparams_seed", 1, "--trial_seed", 2).ok()
    cli("evaluate", "--input_dir", job, "--context_sizes", 2).ok()
    cli("evaluate", "--input_dir", job, "--scenario", "other").ok()
    for command in commands_of(job.parent):
        cli(*command).ok()
    assert tidy(tmp_path / "rerun") == tidy(job.parent)
    assert len({row["algorithm"] for row in tidy(job.parent, context=4)}) == 2


def test_a_sweeps_row_gets_one_command(tmp_path):
    for trial, draw in [(0, 1), (0, 2), (1, 1), (1, 2)]:
        args = arguments("ICRM", "GaussianShift", trial, draw, hparams=tiny())
        write_job(tmp_path, record(args)).path.rename(tmp_path / f"{trial}{draw:031}")
    (command,) = commands_of(tmp_path)
    assert "Would launch 4 jobs" in cli(*command, "--dry_run").ok().out


@pytest.mark.slow
def test_the_page_opens_with_a_summary_and_shows_no_table_without_a_number(tmp_path):
    for trial in range(3):
        for name, test in (("ERM", 0.5), ("ICRM", 0.6 + trial / 100)):
            args = arguments(name, trial=trial, seed=trial)
            more = {"uses_context": name == "ICRM", "n_examples": 1234}
            write_job(tmp_path, record(args, test=[[0.5, test]] * 2, iid=None, **more))
    cli("report", "--input_dir", tmp_path, "--selection", "validation", "training-domain").ok()
    html = (tmp_path / "report" / "index.html").read_text()
    opening = html.partition("<table")[0]
    for words in ("ERM, ICRM on Toy: 1,234 examples in 5 domains", "3 trials", "Backbone: mlp"):
        assert words in opening
    assert "ICRM at context 10 has the best average accuracy, 61.0%" in opening
    assert "Its gain over ERM is +11.00 points" in opening
    assert ">X<" not in html
    assert "Left out, as it has no number" in html
