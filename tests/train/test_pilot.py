"""The defaults for tables and vectors: their steps, early stopping and calibration."""

import copy
import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm import Domains
from domainbed_icrm.train import loop, pilot
from domainbed_icrm.train.training import Training
from tests.builders import experiment_of, same
from tests.helpers import cli, outcome, records, sampled

RNG = np.random.default_rng(0)
SITE, Y = np.arange(600) // 100, RNG.integers(2, size=600)
#: Each site shows the label plainly in a column of its own, and all show it faintly in the first.
X = RNG.normal(size=(600, 7)) + Y[:, None] * np.c_[np.full(600, 0.7), 6 * np.eye(6)[SITE]]
X[:, 1:] -= 3 * np.eye(6)[SITE]


@pytest.fixture(scope="module")
def data():
    return Domains.from_arrays(X, Y, SITE, test=5)


@pytest.fixture
def short(monkeypatch):
    for name, value in (("MIN_STEPS", 10), ("SHORTEST_ROUND", 5), ("STEPS_PER_ROOT", 1)):
        monkeypatch.setattr(pilot, name, value)


def found(model):
    return model.record["icrm"]["pilot"]


def built(data, name="ERM", **chosen):
    return Training(experiment_of(data, name, chosen), torch.device("cpu"))


@pytest.mark.parametrize(
    ("dataset", "chosen", "preset", "stops"),
    [
        ("TableDomains", {}, "tuned", True),
        ("TableDomains", {"preset": "quick"}, "quick", False),
        ("TextDomains", {}, "paper", False),
        ("TextDomains", {"freeze_backbone": True}, "tuned", True),
        ("ImageDomains", {"freeze_backbone": True}, "paper", False),
        ("ImageDomains", {"freeze_backbone": True, "backbone": "an/encoder"}, "tuned", True),
        ("GaussianShift", {}, "paper", False),
        ("FEMNIST", {"preset": "tuned"}, "tuned", False),
    ],
)
def test_tuned_is_the_default_for_a_users_vectors_alone(dataset, chosen, preset, stops):
    values = icrm.default_hparams("ICRM", dataset, **chosen)
    assert values["preset"] == preset
    assert values["early_stopping"] == values["extended_inputs"] == stops


def test_a_file_of_vectors_gets_the_defaults_that_they_get_in_python(data, tmp_path):
    np.savez(tmp_path / "d.npz", x=X, label=Y, domain=SITE)
    in_file = built(Domains.from_name("ArrayDomains", tmp_path / "d.npz", test=5), "ICRM")
    given = built(data, "ICRM")
    for training in (in_file, given):
        torch.manual_seed(0)
        training.step(0)
    assert same(in_file.algorithm.state_dict(), given.algorithm.state_dict())


@pytest.mark.slow
def test_a_model_that_is_sure_of_its_own_sites_is_not_sure_of_a_new_one(data):
    model = icrm.fit("ERM", data)
    logits, y = model.predict(X[SITE == 5]), torch.tensor(Y[SITE == 5])
    raw, calibrated = (
        torch.nn.functional.cross_entropy(logits * factor, y)
        for factor in (found(model)["temperature"], 1)
    )
    assert calibrated < np.log(2) + 0.02 < raw


@pytest.mark.parametrize("name", ["ERM", "ICRM", "ARM_CML", "VREx"])
def test_the_job_is_a_plain_one_of_the_pilots_steps_divided_by_its_temperature(
    short, data, name, monkeypatch
):
    planned = {"planned": 40, "steps": 12, "temperature": 2.5, "losses": []}
    monkeypatch.setattr(loop, "run_pilot", lambda *_: dict(planned))
    model, plain = icrm.fit(name, data), icrm.fit(name, data, steps=12)
    assert "pilot" not in plain.record["icrm"]
    assert (found(model), model.record["step"]) == (planned, 11)
    assert_close(model.predict(X[:9], X[9:30]) * 2.5, plain.predict(X[:9], X[9:30]))


@pytest.mark.parametrize(
    ("losses", "best", "steps"),
    [
        ([9, 8, 7, 6], 3, 40),
        ([9, 8, 7, 7.1], 2, 20),
        ([9, 9.2], 0, 10),
        ([9, 9.01, 9.02, 5], 3, 40),
        ([9, np.nan, 9.2], 0, 10),
    ],
)
def test_the_job_goes_on_from_the_best_round_and_a_plateau_ends_nothing(
    short, data, monkeypatch, losses, best, steps
):
    monkeypatch.setattr(pilot, "STEPS_PER_ROOT", 2)
    monkeypatch.setattr(pilot, "FIRST_EPOCHS", 0)
    answers, weights = iter(zip(losses, range(1, 5), strict=False)), []
    monkeypatch.setattr(type(data.task), "calibrated", lambda *_: next(answers))
    rounds = pilot._rounds

    def watched(*args):
        for result in rounds(*args):
            weights.append(copy.deepcopy(dict(result[1].named_parameters())))
            yield result

    monkeypatch.setattr(pilot, "_rounds", watched)
    training = built(data)
    planned = pilot.run_pilot(training, bool, False)
    assert (planned["steps"], planned["temperature"]) == (steps, len(losses))
    np.testing.assert_equal(planned["losses"], losses)
    kept = dict(training.algorithm.named_parameters())
    assert [same(kept, own) for own in weights] == [n == best for n in range(len(losses))]


def test_the_pilot_leaves_the_job_its_statistics_and_its_frozen_weights(short, data):
    training = built(data, "ICRM")
    frozen = training.algorithm.featurizer.requires_grad_(False)
    kept = dict(training.algorithm.named_buffers()) | dict(frozen.named_parameters())
    before = copy.deepcopy(kept)
    pilot.run_pilot(training, bool, False)
    assert same(kept, before)


def test_steps_grow_with_the_data_and_leave_a_penalty_time_to_act(short, data):
    many = Domains.from_arrays(RNG.normal(size=(4500, 2)), np.arange(4500) % 2, np.arange(4500) % 5)
    few, more = (pilot.run_pilot(built(given), bool, False) for given in (data, many))
    assert (few["planned"], more["planned"]) == (32, 120)
    assert (
        pilot.run_pilot(built(data, "IRM", irm_penalty_anneal_iters=30), bool, False)["steps"] == 60
    )


def test_a_large_table_is_not_judged_before_it_has_been_read_a_few_times():
    rows = np.arange(48_000)
    large = Domains.from_arrays(RNG.normal(size=(len(rows), 2)), rows % 2, rows % 5)
    training = built(large, train_holdout=False)
    first, *_ = pilot._ends_of_rounds(training, pilot.MIN_STEPS)
    assert first * training.examples_per_step > 3 * len(rows)


def test_the_pilot_holds_out_whole_training_domains_and_never_reads_the_test(short, data):
    roles = pilot._with_validation(built(data)).roles
    assert (roles.count("val"), roles[5]) == (1, "test")
    other = Domains.from_arrays(X + 5 * (SITE == 5)[:, None], Y ^ (SITE == 5), SITE, test=5)
    first, second = (icrm.fit("ERM", given) for given in (data, other))
    assert found(first) == found(second)
    assert same(first.state_dict(), second.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    sampled(
        ["ERM", "ERM_MAP", "ICRM_MAP", "Fish", "GroupDRO", "DANN", "MTL", "CORAL", "SagNet"], 4
    ),
)
def test_the_hosts_algorithms_and_map_are_calibrated_too(short, host, data, name, monkeypatch):
    def fit(temperature):
        monkeypatch.setattr("domainbed_icrm.core.task.TEMPERATURES", (temperature,))
        monkeypatch.setattr(pilot, "_ends_of_rounds", lambda *_: [10])
        return icrm.fit(name, data)

    plain, cooled = fit(1.0), fit(2.0)
    assert found(cooled)["temperature"] == 2
    assert_close(2 * cooled.predict(X[:9]), plain.predict(X[:9]))


@pytest.mark.parametrize(("name", "n_train"), [("ICRM", 1), ("ICRM", 2), ("ICRM_Gaussian", 2)])
def test_one_or_two_training_domains_are_enough(short, name, n_train):
    kept = n_train >= SITE
    model = icrm.fit(name, Domains.from_arrays(X[kept], Y[kept], SITE[kept], test=n_train))
    assert len(found(model)["losses"]) == 2


def test_a_stopped_job_keeps_its_pilot_and_jobs_that_stop_apart_share_a_row(
    short, tmp_path, monkeypatch
):
    np.savez(file := tmp_path / "d.npz", x=X, label=Y, domain=SITE)

    def train(folder, trial=0):
        flags = ("--dataset", "ArrayDomains", "--data_dir", file, "--trial_seed", trial)
        flags += ("--hparams", json.dumps({"checkpoint_freq": 5}))
        return cli("train", "--algorithm", "ICRM", *flags, "--output_dir", tmp_path / folder)

    train("sweep/calm").ok()
    step = Training.step
    with monkeypatch.context() as patch:
        patch.setattr(
            Training, "step", lambda t, n: 1 / (n != 8 or "val" in t.data.roles) and step(t, n)
        )
        with pytest.raises(ZeroDivisionError):
            train("stopped")
    with monkeypatch.context() as patch:
        patch.delattr(loop, "run_pilot")
        assert "Resuming" in train("stopped").ok().out
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "sweep/calm")
    monkeypatch.setattr(pilot, "MIN_STEPS", 50)
    train("sweep/longer", trial=1).ok()
    assert records(tmp_path / "sweep/longer")[-1]["step"] == 49
    assert set(icrm.results(tmp_path / "sweep").n_trials) == {2}
