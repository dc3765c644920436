"""The manual's commands work."""

import json
import re
import runpy
import shlex
from functools import partial

import numpy as np
import pytest

import domainbed_icrm as icrm
from domainbed_icrm import fitting
from domainbed_icrm.cli.main import parser_of
from domainbed_icrm.host.domainbed.flags import SCRIPTS, expand_abbreviations
from tests.builders import patients
from tests.helpers import ROOT, cli

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
#: A sweep of these reads the file even to plan.
OWN_FILES = ("ArrayDomains", "TextDomains")
by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page, language):
    """The arguments of each line that runs this package, without any redirection."""
    for line in "".join(blocks(page, language)).replace("\\\n", " ").splitlines():
        words = shlex.split(line.partition(" > ")[0].replace("$trial", "0"), comments=True)
        for position, word in enumerate(words):
            if word in ("domainbed-icrm", "domainbed_icrm", *SCRIPTS):
                yield [*([SCRIPTS[word]] if word in SCRIPTS else []), *words[position + 1 :]]


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "sh")], ids=lambda page: page.name)
def test_self_contained_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [cli(*command).ok() for command in commands(page, "sh")]


@pytest.mark.release
def test_the_ten_lines_gain_15_points_from_50_examples():
    (code,) = blocks(ROOT / "docs" / "researchers.md", "python")
    assert len(code.splitlines()) <= 10
    exec(code, names := {})
    accuracy = names["scores"].groupby("context").value.mean()
    assert accuracy[50] - accuracy[0] >= 15


def test_the_api_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (code,) = blocks(ROOT / "docs" / "api.md", "python")
    exec(code, {})
    assert re.search(r"other +10 +accuracy +\d", capsys.readouterr().out)


def test_the_plugin_page_quotes_the_examples():
    for block in blocks(ROOT / "docs" / "plugins.md", "python"):
        name, code = block.removeprefix("# ").split("\n", 1)
        assert code in (ROOT / "examples" / name.rpartition("/")[0] / name).read_text()


def test_the_method_from_nothing_and_its_companions_do_what_they_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(ROOT / "examples" / "from_nothing.py"))
    own, misled, recentred = (
        found[name].groupby("context").value.mean() for name in ("own", "misled", "recentred")
    )
    assert own[50] < 0.05 < 0.15 < min(own[0], misled[50])
    assert recentred[50] < recentred[0] - 0.1


@pytest.mark.release
def test_the_readmes_snippet_runs_as_pasted_and_context_helps():
    (code,) = blocks(ROOT / "README.md", "python")
    exec(code, names := {})
    accuracy = names["scores"].groupby("context").value.mean()
    assert accuracy[50] > accuracy[0] > 80


@pytest.mark.release
def test_the_notebook_shows_progress_and_what_its_text_claims(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell("print(curves.loc[50].tolist())"))
    nbclient.NotebookClient(notebook).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert "ICRM: 100%" in "".join(output.get("text", "") for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    warnings = [output.text for output in outputs if output.get("name") == "stderr"]
    assert [text for text in warnings if "IProgress" not in text] == []  # torch imports tqdm.auto.
    erm, icrm, misled, adapted = json.loads(outputs[-1].text)
    assert min(icrm, adapted) > max(erm, misled) + 15


@pytest.mark.release
def test_the_notebook_goes_from_a_csv_file_to_an_exported_model(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    import nbclient
    import nbformat

    monkeypatch.chdir(tmp_path)
    notebook = nbformat.read(ROOT / "examples" / "csv_to_onnx.ipynb", 4)
    checks = "assert accuracy > 0.9\n"
    checks += "assert np.allclose(logits, model.predict(new[:5], new[5:]), 0, 1e-4)"
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    nbclient.NotebookClient(notebook).execute()
    assert "Context helps." in notebook.cells[3].outputs[-1].data["text/plain"]


@pytest.mark.slow
def test_the_guide_leads_from_a_csv_file_to_an_exported_model(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    quick = partial(icrm.compare, folds=2, jobs=1, steps=30)
    monkeypatch.setattr(icrm, "compare", quick, raising=False)
    exec("".join(blocks(ROOT / "docs" / "tables.md", "python")), names := {})
    model, new, frame = names["model"], names["new"], names["frame"]
    assert names["found"].verdict.startswith("Context helps.")
    assert (names["labels"] == frame.outcome[new.index]).mean() > 0.8
    np.testing.assert_allclose(names["logits"], model.predict(new[:20], new[20:]), atol=1e-4)


def test_the_lines_on_scikit_learn_run(monkeypatch):
    pytest.importorskip("sklearn", "1.6")
    monkeypatch.setattr(fitting, "fit", partial(fitting.fit, steps=2))
    exec("".join(blocks(ROOT / "docs" / "comparing.md", "python")), names := {"frame": patients()})
    assert names["chances"].shape == (180, 2)


@by_page
def test_no_line_of_prose_is_long(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S).splitlines()
    assert [line for line in prose if len(line) > 160 and not line.startswith("|")] == []


@by_page
def test_other_commands_parse_and_links_lead_somewhere(page):
    for name, *flags in commands(page, "console"):
        assert parser_of(name).parse_args(expand_abbreviations(name, flags))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_sweeps_plan_the_jobs_that_the_manual_counts(host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("domainbed_icrm.jobs.memory.memory_by_job", lambda jobs: [None] * len(jobs))
    counts = set()
    for page in PAGES:
        for command in commands(page, "console"):
            if command[:2] == ["sweep", "launch"] and not {"Blobs", *OWN_FILES} & set(command):
                counts |= set(re.findall(r"launch (\d+) jobs", cli(*command, "--dry_run").ok().out))
    assert {"1260", "6480", "120"} <= counts


@pytest.mark.slow
def test_the_demo_prints_a_table_and_commands_and_ends_by_naming_its_report(tmp_path):
    shown = cli("demo", "--steps", 1, "--output_dir", tmp_path).ok().out
    assert all(text in shown for text in ("ICRM", "ERM", "python -m domainbed.scripts.sweep"))
    assert shown.splitlines()[-1].endswith(str(tmp_path / "report" / "index.html"))
    assert (tmp_path / "report" / "context_RotatedDigits.png").is_file()
