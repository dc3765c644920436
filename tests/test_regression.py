"""A numeric target, through every door."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression

import domainbed_icrm as icrm
from domainbed_icrm import registry
from tests.builders import of_patients, patients
from tests.helpers import cli, records, sweep, train
from tests.pictures import write_pictures
from tests.plugins import ALGORITHMS

FRAME = patients(6, 50)
TESTED = FRAME[FRAME.hospital == "h0"]
REGRESS = [
    n for n in ALGORITHMS if "regression" in getattr(registry.algorithm(n).load(), "tasks", ())
]


def doses(frame=FRAME, **more):
    return of_patients(frame, "dose", test=["h0", "h1"], **more)


def rmse(predicted, frame=TESTED):
    return np.sqrt(np.mean((np.ravel(predicted) - frame.dose) ** 2))


def test_the_methods_that_the_manual_names_regress_and_the_others_say_that_they_do_not():
    assert {"ERM", "ICRM", "ICRM_Mix", "ICRM_Supervised", "ARM_CML", "ContextNorm"} <= set(REGRESS)
    for name in set(ALGORITHMS) - set(REGRESS):
        with pytest.raises(icrm.UserError, match=f"{name} needs classes"):
            icrm.fit(name, doses())
    with pytest.raises(icrm.UserError, match="needs classes"):
        icrm.adapt(icrm.fit("LinearModel", doses()), "LAME")


@pytest.mark.parametrize("name", [*REGRESS, "LinearModel", "BoostedTrees", "ICRM_MAP"])
def test_it_learns_and_predicts_in_the_targets_units(name, tmp_path):
    small = {"steps": 50, "envs_per_step": 2, "batch_size": 21, "context_sizes": [20]}
    icrm.fit(name, doses(), **small).save(tmp_path / "m")
    model = icrm.load(tmp_path / "m")
    alone = rmse(model.predict(TESTED, domain=False))
    assert alone < 0.7 * FRAME.dose.std()
    scores = icrm.evaluate(model, doses(), [0]).set_index(["environment", "metric"]).value
    assert scores["h0", "rmse"] == pytest.approx(alone, 1e-4)
    if name != "ICRM_Supervised":
        assert rmse(model.stream().predict(TESTED)) < 0.7 * FRAME.dose.std()
        assert rmse(model.predict_labels(TESTED, domain="hospital")) < 0.7 * FRAME.dose.std()


def test_the_targets_units_change_nothing():
    small, large = (doses(FRAME.assign(dose=FRAME.dose * factor)) for factor in (2**-20, 2**20))
    first, second = (icrm.fit("ICRM", data, steps=5).predict(TESTED) for data in (small, large))
    torch.testing.assert_close(first * 2**40, second)


def test_a_short_context_is_not_taken_for_the_start_of_an_ordered_domain():
    time, cell = np.arange(480) % 12, np.arange(480) // 12
    x = time[:, None] + np.random.default_rng(0).normal(0, 2, (480, 2))
    data = icrm.Domains.from_arrays(x, time + 0.5, cell, order=time, task="regression")
    model = icrm.fit("ICRM", data, steps=300, batch_size=12, context_sizes=[11])
    assert model.predict(x[time == 9]).mean() == pytest.approx(9.5, abs=2)


def test_a_regressor_of_ones_own_is_scored():
    columns = ["age", "pressure"]
    fitted = LinearRegression().fit(FRAME[columns], FRAME.dose)
    module = torch.nn.Linear(2, 1)
    module.load_state_dict(
        {"weight": torch.tensor(fitted.coef_[None]), "bias": torch.tensor([fitted.intercept_])}
    )
    for model in (fitted, module):
        scores = icrm.evaluate(model, doses(features=columns), [0], metrics="rmse")
        assert scores.value[0] == pytest.approx(rmse(fitted.predict(TESTED[columns])), 1e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda dose: dose.mask(dose.index == 7), "row 7.*missing"),
        (lambda dose: dose.astype(object).mask(dose.index == 7, "<5"), "row 7"),
        (lambda dose: dose * 0, "nothing to learn"),
        (lambda dose: 1e9 + dose, "single precision"),
    ],
)
def test_bad_targets_are_refused(change, cause):
    with pytest.raises(icrm.UserError, match=cause):
        icrm.fit("LinearModel", doses(FRAME.assign(dose=change(FRAME.dose))))


@pytest.mark.parametrize("marks", [",.", ".,", " ,"])
def test_a_spreadsheets_amounts_are_the_same_amounts_and_its_totals_are_refused(tmp_path, marks):
    def read(frame):
        frame.to_csv(tmp_path / "t.csv", sep=";", index=False)
        return icrm.Domains.from_name("TableDomains", tmp_path / "t.csv")

    spelt = [f"{dose:,.2f}".translate(str.maketrans(",.", marks)) for dose in FRAME.dose]
    table = pd.DataFrame({"domain": FRAME.hospital, "ward": FRAME.ward, "target": spelt})
    assert read(table).fingerprint == read(table.assign(target=FRAME.dose.round(2))).fingerprint
    with pytest.raises(icrm.UserError, match=r"row 2.*finite number"):
        read(table.assign(target="$" + table.target))
    table.loc[len(table)] = "Total", "", spelt[0]
    with pytest.raises(icrm.UserError, match="'Total' looks like a line of totals"):
        read(table)


def test_a_column_headed_target_is_amounts_only_if_it_cannot_be_classes():
    def task(values):
        frame = FRAME[["hospital", "age"]].assign(target=values)
        return icrm.Domains.from_frame(frame, "target", "hospital").task.name

    assert (task(FRAME.dose), task(FRAME.index % 3)) == ("regression", "classification")


@pytest.mark.slow
def test_a_sweeps_tables_csv_and_report_are_in_rmse_where_lower_is_better(tmp_path, in_process):
    table = FRAME.rename(columns={"hospital": "domain", "dose": "target"}).drop(columns="outcome")
    table.to_csv(tmp_path / "t.csv", index=False)
    hparams = json.dumps({"test_domains": ["h0", "h1"], "context_sizes": [0, 5]})
    data = ("--datasets", "TableDomains", "--data_dir", tmp_path / "t.csv", "--hparams", hparams)
    out, launcher = tmp_path / "out", ("--command_launcher", "local")
    sweep(out, *data, *launcher, "--algorithms", "ERM", "VREx", "TENT").refused(
        "TENT needs classes"
    )
    assert not in_process
    sweep(out, *data, *launcher, "--algorithms", "ERM", "ICRM", "LinearModel").ok()
    jobs = {records(path.parent)[0]["args"]["algorithm"]: path for path in out.glob("*/done")}
    linear = icrm.load(jobs["LinearModel"].parent)
    each = [rmse(linear.predict(own), own) for _, own in FRAME.groupby("hospital")][:2]

    found = icrm.results(out, metrics=["r2", "rmse"]).query("algorithm == 'LinearModel'")
    means = found[found.context == 5].groupby("metric")["mean"].max()
    assert means[["avg_rmse", "worst_rmse"]].tolist() == pytest.approx(
        [np.mean(each), max(each)], 1e-4
    )
    assert means["pooled_rmse"] == pytest.approx(np.sqrt(np.mean(np.square(each))), 1e-4)
    assert 0.99 < means["pooled_r2"] < 1
    text = cli("collect", "--input_dir", out, "--bold").ok().out
    assert f"[{np.mean(each):.3f} +/- 0.000]" in text
    assert "accuracy" not in text.lower()
    cli("evaluate", "--input_dir", out, "--scenario", "skewed").ok()
    cli("report", "--input_dir", out).ok()
    page = (out / "report" / "index.html").read_text()
    assert f"LinearModel has the best average RMSE, {np.mean(each):.3f}." in page
    assert "accura" not in page.lower().partition("<details>")[0]


@pytest.mark.slow
def test_domainbeds_erm_gives_way_to_ours_and_its_others_are_refused(host, tmp_path):
    np.savez(tmp_path / "a.npz", x=FRAME[["age"]], target=FRAME.dose, domain=FRAME.index % 3)
    data = ("ArrayDomains", "--data_dir", tmp_path / "a.npz")
    train(tmp_path / "erm", "ERM", *data, steps=100).ok()
    assert rmse(icrm.load(tmp_path / "erm").predict(TESTED[["age"]].to_numpy())) < 20
    train(tmp_path / "coral", "CORAL", *data).refused("CORAL needs classes")


def test_a_manifest_of_pictures_may_hold_amounts(tmp_path):
    write_pictures(tmp_path)
    paths = sorted(path for path in tmp_path.rglob("*.*") if path.is_file())
    columns = {"path": paths, "domain": np.arange(len(paths)) % 2}
    pd.DataFrame(columns | {"target": 40.5 + np.arange(len(paths))}).to_csv(tmp_path / "m.csv")
    data = icrm.Domains.from_folder(tmp_path / "m.csv", test=1, task="regression")
    model = icrm.fit("ERM", data, preset="quick", steps=2)
    assert 30 < model.predict_labels(paths[:1])[0] < 50 + len(paths)
