"""Steps as graphs. Without a GPU, a recording of torch's operations stands in for CUDA's."""

import gc
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm import notices
from domainbed_icrm.entries import AlgorithmEntry, BackboneEntry
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.methods.penalised import VREx
from domainbed_icrm.networks.small import mlp
from domainbed_icrm.registry import presets
from domainbed_icrm.runtime.devices import choose_precision
from domainbed_icrm.settings import Hparam
from domainbed_icrm.storage import checkpoints
from domainbed_icrm.train import graphs
from domainbed_icrm.train.experiment import set_up
from domainbed_icrm.train.loop import Loop
from tests.builders import experiment_of, of_patients, patients, same
from tests.devices import Recording, needs_gpu, record_on_cpu, training_on
from tests.helpers import sampled, train
from tests.jobs.test_job_identity import stopped_at
from tests.jobs.test_resume import assert_same_job
from tests.plugins import ALGORITHMS, offering

JOB = {"steps": 7, "lr": 1e-3, "vrex_penalty_anneal_iters": 3, "irm_penalty_anneal_iters": 3}


REAL_RECORD = graphs.record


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


@pytest.mark.parametrize("name", sampled(ALGORITHMS, 2))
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
    assert trainings[1].trainer.graphed.n_replays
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

    assert run(device, "ICRM")[1].trainer.graphed.n_replays == 6
    with offering(algorithms=[AlgorithmEntry("Mine", Mine)]):
        assert run(device, "Mine")[1].trainer.graphed is None
    assert training_on(device, "VREx_MAP").trainer.graphed is None
    assert "graph" not in printed.readouterr().err


@pytest.mark.usefixtures("precision_of_a_card")
def test_tuned_takes_bf16_on_a_card_where_no_digit_matters():
    assert precision_of("ICRM") == "bf16"
    assert precision_of("ICRM", preset="quick") == precision_of("LinearModel") == "fp32"
    assert precision_of("ICRM", label="dose") == "fp32"


def test_a_job_resumes_in_its_precision_and_without_a_graph_if_it_began_so(tmp_path, request):
    x = np.random.default_rng(0).normal(size=(60, 2))
    data = icrm.Domains.from_arrays(x, x[:, 0] > 0, np.arange(60) % 3, test=2)

    def fit():
        return icrm.fit("ICRM", data, steps=3, checkpoint_freq=1, output_dir=tmp_path)

    stopped_at(2, fit)
    saved = checkpoints.load(tmp_path / "resume.pt")
    del saved["setting"]["cuda_graph"]
    checkpoints.save(tmp_path / "resume.pt", saved)
    request.getfixturevalue("precision_of_a_card")
    hparams = fit().hparams
    assert (hparams["cuda_graph"], hparams["precision"]) == (False, "fp32")


@pytest.fixture
def precision_of_a_card(monkeypatch):
    def on_a_card(asked, device):
        return choose_precision(asked, torch.device("cuda"))

    monkeypatch.setattr("domainbed_icrm.runtime.devices.has_fast_bf16", lambda device: True)
    monkeypatch.setattr("domainbed_icrm.train.experiment.choose_precision", on_a_card)


def precision_of(name, label="outcome", **chosen):
    experiment = experiment_of(of_patients(patients(), label), name, chosen)
    return set_up(experiment, torch.device("cpu")).hparams["precision"]


@pytest.mark.usefixtures("precision_of_a_card")
def test_a_plugins_code_gets_bf16_only_on_request():
    backbones = [BackboneEntry("mine", lambda shape, hparams: mlp(shape, hparams))]
    with offering(algorithms=[AlgorithmEntry("Mine", Counting)], backbones=backbones):
        assert precision_of("Mine") == "fp32"
        assert precision_of("ICRM", backbone="mine", feature_dropout=0) == "fp32"
        assert precision_of("ICRM", backbone="mlp") == "bf16"
        assert precision_of("Mine", precision="auto_gpu") == "bf16"


def test_a_presets_auto_is_bf16_on_a_cpu_that_has_it_and_for_our_code_alone(monkeypatch):
    monkeypatch.setattr("domainbed_icrm.runtime.devices.has_fast_bf16", lambda device: True)
    assert icrm.default_hparams("ICRM", "CIFAR10C", preset="tuned")["precision"] == "auto"
    monkeypatch.setitem(presets.TUNED_VECTORS, "precision", Hparam("auto"))
    with offering(algorithms=[AlgorithmEntry("Mine", Counting)]):
        assert [precision_of(name) for name in ("ICRM", "Mine")] == ["bf16", "fp32"]


@pytest.mark.usefixtures("precision_of_a_card", "host")
def test_domainbeds_code_gets_fp32():
    assert [precision_of(name) for name in ("RSC", "RDM", "ICRM")] == ["fp32", "fp32", "bf16"]


@pytest.fixture
def cuda(device, monkeypatch):
    """Stand-ins for torch.cuda's streams and graphs, which fail in the way that torch's do."""
    if device == "cuda":
        pytest.skip("this watches stand-ins")
    state = SimpleNamespace(stream="default", alive=[], captures=[], fails=False)

    class Graph(Recording):
        def reset(self):
            state.alive.remove(self)

    @contextmanager
    def on_stream(stream):
        before, state.stream = state.stream, stream
        try:
            yield
        finally:
            state.stream = before

    @contextmanager
    def capture(graph, stream, capture_error_mode):
        seen = {"stream": stream, "others": len(state.alive), "collecting": gc.isenabled()}
        state.captures.append(seen)
        state.alive.append(graph)
        before, state.stream = state.stream, stream
        with graph:
            yield
        if state.fails and graph.calls:
            raise RuntimeError("operation failed due to a previous error during capture")
        state.stream = before

    def new_stream(device):
        return SimpleNamespace(wait_stream=lambda other: None)

    stand_ins = {"Stream": new_stream, "current_stream": new_stream, "stream": on_stream}
    stand_ins |= {"CUDAGraph": Graph, "graph": capture}
    stand_ins |= {"get_sync_debug_mode": int, "set_sync_debug_mode": str}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(graphs, "record", REAL_RECORD)
    return state


def test_graphs_end_with_their_fit_and_share_no_stream(cuda):
    data = of_patients(patients())
    icrm.fit("ICRM", data, steps=3, early_stopping=True, progress=False, device="cpu")
    assert run("cpu", "VREx")[1].trainer.graphed.n_replays == 5
    assert len(cuda.captures) >= 4  # A pilot, its job, and both of VREx's phases.
    assert len({id(capture["stream"]) for capture in cuda.captures}) == len(cuda.captures)
    assert not any(capture["others"] or capture["collecting"] for capture in cuda.captures)
    assert (cuda.alive, gc.isenabled()) == ([], True)


def test_a_failed_capture_is_undone(cuda, printed):
    cuda.fails = True
    plain, graphed = (run("cpu", "ICRM", cuda_graph=on)[0] for on in (False, True))
    assert graphed == plain
    assert "its capture failed" in printed.readouterr().err
    assert (cuda.stream, cuda.alive, gc.isenabled()) == ("default", [], True)


class Spoiling(ERM):
    def loss(self, batch):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()
        return super().loss(batch)


@needs_gpu
def test_cuda_draws_and_captures_again_after_a_spoilt_capture(printed):
    with offering(algorithms=[AlgorithmEntry("Mine", Spoiling, extends="ERM")]):
        plain, graphed = (
            run("cuda", "Mine", cuda_graph=on, feature_dropout=0.2)[0] for on in (False, True)
        )
    assert graphed == pytest.approx(plain, rel=1e-4)
    assert "its capture failed" in printed.readouterr().err
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert run("cuda", "ICRM")[1].trainer.graphed.n_replays == 6


def test_the_warm_up_keeps_weights_that_get_no_gradient_finite(device, monkeypatch):
    def checked(work, place, record=graphs.record):
        work()
        finite.append(all(p.isfinite().all() for p in training.algorithm.parameters()))
        return record(work, place)

    monkeypatch.setattr(graphs, "record", checked)
    training, finite = training_on(device, "ERM", **JOB, weight_decay=0.0), []
    next(training.algorithm.parameters()).register_hook(torch.zeros_like)
    with training.running():
        training.step(0)
        training.step(1)
    assert finite == [True]
