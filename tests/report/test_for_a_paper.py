import re
import shutil
import subprocess

import numpy as np
import pytest

from domainbed_icrm.report import drawing, plots
from domainbed_icrm.report.results import load_results
from tests.helpers import cli
from tests.report.sweeps import arguments, collect, means, record, text, write_job

#: Each trial's accuracy at context 10, on both test environments.
TRIALS = {
    "ERM": (0.50, 0.51, 0.52),
    "ICRM": (0.80, 0.82, 0.84),
    "ARM_CML": (0.83, 0.78, 0.82),
    "ICRM_Supervised": (0.9, 0.9, 0.9),
}


def write(folder, names=TRIALS):
    for name in names:
        for trial, value in enumerate(TRIALS[name]):
            more = {"val": 1 - value, "test": [[0.4, value]] * 2, "uses_labels": "Super" in name}
            write_job(folder, record(arguments(name, trial=trial), **more))
    return folder


@pytest.fixture
def out(tmp_path):
    return write(tmp_path / "out")


def test_rows_are_chosen_ordered_and_renamed(out):
    flags = ("--rows", "ICRM", "ERM", "--rename", "ICRM", "Ours")
    assert list(means(out, *flags, metric="avg", context=10).items()) == [("Ours", 82), ("ERM", 51)]
    assert "ARM_CML" not in text(out, *flags)
    assert not (out / "results.txt").exists()
    assert "ICRM_Supervised" in text(out, "--rename", "ICRM", "Ours")
    collect(out, "--rows", "ICMR").refused("Did you mean 'ICRM'")
    collect(out, "--rename", "ICRM", "ERM").refused("two rows")


def test_the_best_is_bold_with_those_that_cannot_be_told_from_it(out):
    flags = ("--bold", "--table", "average", "--columns", 10, "--format", "markdown")
    rows = re.findall(r"^\| (\w+) .*\*\*", collect(out, *flags).ok().out, re.M)
    assert rows == ["ICRM", "ARM_CML"]
    collect(out, "--bold", "--format", "csv").refused("--bold")
    collect(out, "--table", "nothing").refused("average accuracy")
    collect(out, "--columns", 7).refused("There are 0, 10")


def test_one_comparison_has_students_interval(out):
    found = re.findall(r"[-+]\d+\.\d\d", text(out, "--paired", "ICRM", "ERM"))
    half = 4.303 * np.std([30, 31, 32], ddof=1) / 3**0.5
    assert list(map(float, found)) == pytest.approx([31, 31 - half, 31 + half], abs=0.1)
    assert "+42.00 points" in text(out, "--paired", "ICRM", "ICRM@0")
    assert "No clear difference" in text(out, "--paired", "ICRM", "ARM_CML")
    assert "Cannot tell" in text(out, "--paired", "ICRM@7", "ERM")


def test_validation_scores_come_without_a_test_figure(out):
    assert re.findall(r"\d\d\.\d+", text(out, "--validation")) == [
        "49.00",
        "18.00",
        "10.00",
        "19.00",
    ]


def test_a_method_has_its_colour_whatever_is_beside_it(out, tmp_path):
    def colours(folder):
        scores = load_results(folder).scores[0]
        return {row.pool.label: drawing.style(scores, row)["color"] for row in scores.rows}

    assert colours(write(tmp_path / "few", ["ARM_CML"])).items() < colours(out).items()
    assert len(set(colours(out).values())) == 4


def test_no_cell_of_a_heat_map_is_off_its_scale():
    changes = np.array([0, 0.5, -1, 1, 0.2, 0.3, -20, -40])
    shades = plots._scale(changes)(changes)
    assert len(set(shades.round(3).tolist())) == len(changes)
    assert (shades.min(), shades[0]) == pytest.approx((0, 0.5))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_a_table_and_the_figures_fit_a_column_of_an_article(out, tmp_path):
    flags = ("--format", "tabular", "--bold", "--rows", "ICRM", "ERM", "--rename", "ICRM", "A & 5%")
    (tmp_path / "table.tex").write_text(collect(out, *flags).ok().out)
    cli("report", "--input_dir", out, "--column").ok()
    figures = [rf"\noindent\includegraphics{{{path}}}\par" for path in out.glob("report/*.pdf")]
    assert len(figures) >= 3
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    preamble += r"\usepackage[margin=0.9in]{geometry}\begin{document}\noindent\input{table}\par"
    (tmp_path / "paper.tex").write_text("\n".join([preamble, *figures, r"\end{document}"]))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "Overfull" not in log
