"""A regression's results do not depend on the units of its target."""

import re

import numpy as np
import pytest

import domainbed_icrm as icrm
from tests.report.sweeps import arguments, evaluation, record, text, write_job


@pytest.mark.parametrize("unit", [1e-18, 1e-12, 1, 1e9])
def test_figures_intervals_and_marks_hold_in_any_unit(tmp_path, unit):
    def scored(rmse):
        test = -unit * np.array([[5.0, rmse]] * 2)
        return {"task": "regression", "val": -unit, "iid": -unit, "test": test}

    for trial, rmse in enumerate([2.1, 2.2, 2.3]):
        args = arguments(trial=trial)
        worse = evaluation(args, **scored(6))
        worse["icrm"]["evaluation"]["scenario"] = "skewed"
        write_job(tmp_path, record(args, **scored(rmse)), evaluations=[worse])
    rows = icrm.results(tmp_path).set_index(["algorithm", "metric", "context"]).sort_index()
    row = rows.loc[[("ICRM", "avg_rmse", 10)]].iloc[0]
    assert row["mean"] / unit == pytest.approx(2.2)
    assert row["stderr"] / unit == pytest.approx(0.1 * 2**0.5 / 3)
    usual, skewed = re.findall(r"([\d.]+) \+/- [\d.]+(v?)", text(tmp_path, "--table", "scenario"))
    assert (float(usual[0]) / unit, usual[1]) == (pytest.approx(2.2), "")
    assert (float(skewed[0]) / unit, skewed[1]) == (pytest.approx(6), "v")
    assert "Better" in text(tmp_path, "--paired", "ICRM", "ICRM@0")
