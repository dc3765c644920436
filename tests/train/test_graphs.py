"""Steps as graphs. Without a GPU, a recording of torch's operations stands in for CUDA's."""

import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from domainbed_icrm import notices
from domainbed_icrm.core.devices import choose_precision
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.methods.penalised import VREx
from domainbed_icrm.train import graphs
from domainbed_icrm.train.loop import Loop
from domainbed_icrm.train.training import Training
from tests.builders import experiment_of, of_patients, patients, same
from tests.devices import needs_gpu, record_on_cpu, training_on
from tests.helpers import train
from tests.jobs.test_resume import assert_same_job
from tests.plugins import ALGORITHMS, offering

JOB = {"steps": 7, "lr": 1e-3, "vrex_penalty_anneal_iters": 3, "irm_penalty_anneal_iters": 3}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        if torch.__version__ < "2.4":
            pytest.skip("this torch has capturable optimizers only on a GPU")
        adam = sys.modules["torch.optim.adam"]
        monkeypatch.setattr(adam, "_get_capturable_supported_devices", lambda **_: ["cpu"])
        monkeypatch.setattr(graphs, "can_record", lambda device: True)
        monkeypatch.setattr(graphs, "record", record_on_cpu)
    notices.forget()
    return request.param


def run(device, name, **hparams):
    """The losses, the training, and the steps that ran Python's `loss`."""
    training, calls = training_on(device, name, **JOB | hparams), []
    losses, kind = [], type(training.algorithm)
    loss = kind.loss
    with training.running(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "loss", lambda *a: calls.append(len(losses)) or loss(*a))
        for step in range(7):
            losses.append(float(training.step(step)["loss"]))
    return losses, training, sorted(set(calls))


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.slow
def test_replays_take_the_ordinary_steps(name, device, printed):
    ordinary = run(device, name, feature_dropout=0.2)[0]
    replayed, graphed, in_python = run(device, name, feature_dropout=0.2, cuda_graph=True)
    assert "CUDA graph" not in printed.readouterr().err
    # A penalty's jump restarts the optimizer, so the step is captured again.
    assert in_python == ([0, 1, 3, 4] if graphed.algorithm.phase() else [0, 1])
    assert replayed == pytest.approx(ordinary, rel=2e-3)
    assert graphed.algorithm.optimizer.param_groups[0]["lr"] == JOB["lr"]
    assert not graphed.algorithm.optimizer.param_groups[0]["capturable"]


def test_replays_follow_the_schedule_and_accumulate(device):
    chosen = {"dataset": "GaussianShift", "sequences_per_pass": 3, "lr": 0.01}
    cycle, constant = (
        [run(device, "ICRM", **chosen, lr_schedule=s, cuda_graph=g)[0] for g in (False, True)]
        for s in ("one_cycle", "constant")
    )
    assert cycle[1] == pytest.approx(cycle[0], rel=1e-4)
    assert constant[1] == pytest.approx(constant[0], rel=1e-4)
    assert cycle[1] != pytest.approx(constant[1], rel=1e-3)


class Counting(ERM):
    calls = 0

    def loss(self, batch):
        self.calls += 1
        return super().loss(batch) * (1 + (self.calls > 4))


class Averaging(ERM):
    mean = 0.0

    def loss(self, batch):
        self.mean = 0.9 * self.mean + 0.1 * batch.x.mean()
        return super().loss(batch) * (1 + self.mean)


class Mixing(ERM):
    def loss(self, batch):
        return super().loss(batch) * np.random.rand()  # noqa: NPY002


class Reading(ERM):
    def loss(self, batch):
        return super().loss(batch) / batch.x.max().item()


class Ramping(VREx):
    def risk_and_penalty(self, outputs):
        risk, penalty = super().risk_and_penalty(outputs)
        return risk, penalty * self.steps_begun


class Stepping(ERM):
    def update(self, minibatches, unlabeled=None):
        return super().update(minibatches)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Counting, "changes Python values"),
        (Averaging, "changes Python values"),
        (Mixing, "random numbers on the CPU"),
        (Reading, "synchronizing"),
        (Ramping, "defines no phase"),
        (Stepping, "an update or a trainer of its own"),
    ],
)
def test_a_step_that_cannot_be_captured_runs_as_before_with_one_line(kind, reason, device, printed):
    parent = "VREx" if issubclass(kind, VREx) else "ERM"
    with offering(algorithms=[AlgorithmEntry("Mine", kind, extends=parent)]):
        plain, graphed = (run(device, "Mine", cuda_graph=on)[1] for on in (False, True))
    (line,) = printed.readouterr().err.splitlines()
    assert reason in line
    assert same(plain.algorithm.state_dict(), graphed.algorithm.state_dict())


def test_a_replay_that_differs_is_never_used(device, monkeypatch, printed):
    def with_a_stale_rate(work, place, record=graphs.record):
        for group in graphed.algorithm.optimizer.param_groups:
            group["lr"] = group["lr"] + 1
        return record(work, place)

    monkeypatch.setattr(graphs, "record", with_a_stale_rate)
    plain, graphed = (training_on(device, "ERM", **JOB, cuda_graph=on) for on in (False, True))
    for step in range(4):
        assert_close(plain.step(step), graphed.step(step))
    assert "differed from an ordinary step" in printed.readouterr().err


def test_short_minibatches_take_ordinary_steps_between_the_replays(device, printed):
    chosen = {"dataset": "GaussianShift", "envs_per_step": 1}
    trainings = [
        training_on(device, "ICRM_Supervised", **chosen, cuda_graph=g) for g in (False, True)
    ]
    for training in trainings:
        training.feeds[0].sizes[::2] = 5
    for step in range(10):
        assert_close(*(training.step(step) for training in trainings), rtol=1e-3, atol=1e-5)
    assert trainings[1].trainer.graphed._replay
    assert "short minibatch" in printed.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ICRM", "VREx"])
def test_resume_is_exact(name, device, tmp_path, monkeypatch):
    def job(folder):
        flags = ("--device", device, "--checkpoint_freq", 2)
        chosen = JOB | {"cuda_graph": True, "feature_dropout": 0.2, "context_sizes": [0]}
        return train(tmp_path / folder, name, "GaussianShift", *flags, **chosen)

    assert "CUDA graph" not in job("calm").ok().err
    step = Loop._step
    for last in (1, 3, 4, 5):
        with monkeypatch.context() as patch:
            patch.setattr(
                Loop,
                "_step",
                lambda s, n=last: s._stop() if s.progress.steps_done == n else step(s),
            )
            assert job("stopped").code == 143
    job("stopped").ok()
    assert_same_job(tmp_path / "calm", tmp_path / "stopped")


def test_on_a_cpu_it_says_so(tmp_path):
    shown = train(tmp_path, "ICRM", "GaussianShift", "--device", "cpu", cuda_graph=True).ok()
    assert shown.err.count("without a CUDA graph: the device is cpu") == 1


def test_by_default_a_graph_is_used_where_it_can_be_and_nothing_is_said_elsewhere(device, printed):
    class Mine(ERM):
        pass

    assert run(device, "ICRM")[1].trainer.graphed._replay
    with offering(algorithms=[AlgorithmEntry("Mine", Mine)]):
        assert run(device, "Mine")[1].trainer.graphed is None
    assert training_on(device, "VREx_MAP").trainer.graphed is None
    assert "graph" not in printed.readouterr().err


@pytest.mark.parametrize(
    ("chosen", "earlier", "expected"),
    [
        ({}, None, ("auto", "bf16")),
        ({"preset": "quick"}, None, ("auto", "fp32")),
        ({}, {"job_format": 2, "precision": "fp32"}, (False, "fp32")),
    ],
)
def test_tuned_takes_bf16_on_a_card_but_a_job_resumes_as_it_began(
    monkeypatch, chosen, earlier, expected
):
    def on_a_card(asked, device):
        return choose_precision(asked, torch.device("cuda"))

    monkeypatch.setattr("domainbed_icrm.core.devices.has_fast_bf16", lambda device: True)
    monkeypatch.setattr("domainbed_icrm.train.training.choose_precision", on_a_card)
    experiment = experiment_of(of_patients(patients()), "ICRM", chosen)
    hparams = Training(experiment, torch.device("cpu"), earlier=earlier).hparams
    assert (hparams["cuda_graph"], hparams["precision"]) == expected
    assert choose_precision("auto_gpu", torch.device("cpu")) == "fp32"
    for name, label in (("ICRM", "dose"), ("LinearModel", "outcome")):
        exact = experiment_of(of_patients(patients(), label), name, chosen)
        assert Training(exact, torch.device("cpu")).hparams["precision"] == "fp32"
