"""The table of scenarios, and the figures that compare ways of adapting."""

import numpy as np
import pytest

from domainbed_icrm.report import plots
from domainbed_icrm.report.results import load_results
from domainbed_icrm.report.runs import CURVES
from domainbed_icrm.report.tables import by_scenario
from tests.helpers import cli, records, train
from tests.report.sweeps import means, text

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arena")
    for name in ("ERM", "ICRM"):
        train(folder / name, name, steps=60, context_sizes=[0, 7]).ok()
    flags = ("evaluate", "--input_dir", folder, "--algorithms", "ICRM", "T3A")
    cli(*flags, "ERM", "--cost").ok()
    for scenario in ("other", "online"):
        cli(*flags, "--scenario", scenario, "--context_sizes", 7).ok()
    return folder


@pytest.fixture(scope="module")
def scores(folder):
    return load_results(folder, curves=CURVES).scores[0]


def test_the_table_marks_exactly_where_adapting_is_worse(folder, scores):
    table = by_scenario(scores)
    assert "at context 7 by scenario" in table.title
    assert table.columns == ["as trained", "online", "other"]
    alone, adapted = (means(folder, metric="avg", context=k) for k in (0, 7))
    marks = []
    for label, cells in table.rows:
        suffixes = (
            ["", " (online)", " (other environment's context)"] if label != "ERM" else [""] * 3
        )
        assert [cell.mean for cell in cells] == pytest.approx(
            [adapted[label + s] for s in suffixes]
        )
        marks += [cell.marks for cell in cells]
        assert marks[-3:] == ["v" * (cell.mean < alone[label] - 1e-6) for cell in cells]
    assert set(marks) == {"", "v"}
    assert "v worse than the same model with no context." in text(folder)


def test_the_stream_and_reliability_figures_add_up_to_the_accuracy(folder, scores):
    record = records(folder / "ICRM", "evaluations.jsonl")[-1]["icrm"]
    accuracy = np.mean(list(record["context_acc"].values()))  # The environments have one size.
    for counts, *_, right in (record["along_stream"], record["calibration"]):
        assert sum(right) / sum(counts) == pytest.approx(accuracy)
    line = plots.along_the_stream(scores).figure.axes[0].lines[0]
    assert len(line.get_xdata()) == 20
    assert line.get_ydata().mean() == pytest.approx(100 * accuracy, abs=0.2)
    counts, confidence, right = np.array(records(folder / "ERM")[-1]["icrm"]["calibration"])
    (label,) = plots.reliability(scores).figure.axes[0].texts
    assert label.get_text() == f"ECE {100 * np.abs(confidence - right).sum() / counts.sum():.1f}"


def test_the_cost_figure_has_a_point_for_each_method(folder, scores):
    points = [line.get_xydata()[0] for line in plots.cost(scores).figure.axes[1].lines]
    adapted = means(folder, metric="avg", context=7)
    assert [y for _, y in points] == pytest.approx(
        [adapted[name] for name in ("ERM", "ICRM", "T3A")]
    )
    assert points[0][0] == points[1][0] == 1 < points[2][0]


@pytest.mark.release
def test_the_report_has_them(folder):
    cli("report", "--input_dir", folder).ok()
    for kind in ("stream", "reliability", "cost"):
        assert (folder / "report" / f"{kind}_GaussianShift.pdf").stat().st_size > 1000
    assert "by scenario" in (folder / "report" / "index.html").read_text()
