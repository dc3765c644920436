"""One job: its files, bad input, what it learns, and scoring it again."""

import os
import pickle
from statistics import fmean

import pytest
import torch

import domainbed_icrm as icrm
from domainbed_icrm.core.records import selection_score
from domainbed_icrm.jobs.folder import JobFolder, State
from domainbed_icrm.sources.gaussian_shift import GaussianShift
from tests.builders import same
from tests.helpers import cli, records, train


def curve(record):
    details = record["icrm"]
    columns = zip(*details["context_acc"].values(), strict=True)
    return dict(zip(details["context_sizes"], map(fmean, columns), strict=True))


@pytest.mark.slow
def test_icrm_reaches_the_bayes_accuracy_through_context_alone(tmp_path):
    flags = ("--dataset", "GaussianShift", "--algorithm", "ICRM", "--output_dir", tmp_path)
    cli("train", *flags, "--hparams", '{"preset": "quick"}').ok()
    accuracy = curve(records(tmp_path)[-1])
    assert abs(accuracy[100] - GaussianShift.BAYES_ACCURACY) < 0.02
    assert accuracy[100] - accuracy[0] >= 0.20

    cli("evaluate", "--input_dir", tmp_path, "--scenario", "other").ok()
    assert curve(records(tmp_path, "evaluations.jsonl")[0])[100] < accuracy[0]


def test_a_job_leaves_the_hosts_files_and_a_record_that_explains_itself(tmp_path):
    shown = train(tmp_path, "ERM+", "GaussianShift", "--checkpoint_freq", 2, steps=4).ok().out
    assert {"results.jsonl", "out.txt", "err.txt", "model.pkl", "done"} <= set(os.listdir(tmp_path))
    assert not (tmp_path / "resume.pt").exists()
    assert shown == (tmp_path / "out.txt").read_text()
    assert max(len(line) for line in shown.splitlines() if line.startswith("step")) < 100
    written = records(tmp_path)
    assert [record["step"] for record in written] == [0, 2, 3]
    record, details = written[-1], written[-1]["icrm"]
    assert record["args"]["algorithm"] == "ERM_Plus"
    assert (details["format"], details["host"], details["preset"]) == (1, None, "quick")
    assert details["roles"].count("test") == len(details["context_acc"]) == 8
    assert all(record[f"env{i}_in_acc"] == row[-1] for i, row in details["context_acc"].items())
    assert len(set(curve(record).values())) == 1
    assert icrm.load(tmp_path).record == max(written, key=selection_score)
    assert icrm.load(tmp_path, "last").record == record


def test_the_checkpoint_frequency_changes_no_result(tmp_path):
    for every in (1, 100):
        train(tmp_path / str(every), "ICRM_Mix", "GaussianShift", "--checkpoint_freq", every).ok()
    often, seldom = (icrm.load(tmp_path / name, "last") for name in ("1", "100"))
    assert same(often.state_dict(), seldom.state_dict())
    assert curve(often.record) == curve(seldom.record)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--algorithm", "IRCM"], ["Unknown algorithm", "Did you mean"]),
        (["--algorithm", "CORAL"], ["PYTHONPATH"]),
        (["--dataset", "FEMNIS"], ["'FEMNIST'"]),
        (["--dataset", "FEMNIST"], ["--data_dir"]),
        (["--dataset", "FEMNIST", "--data_dir", "nowhere"], ["prepare FEMNIST"]),
        (["--hparams", "{preset: quick}"], ["not valid JSON"]),
        (["--hparams", "[1]"], ["JSON object"]),
        (["--hparams", '{"lr": 1, "lr": 2}'], ["twice"]),
        (["--hparams", '{"n_layers": 2}'], ["Unknown hyperparameter", "'n_layer'"]),
        (["--hparams", '{"lr": "0.1"}'], ["lr must be"]),
        (["--hparams", '{"preset": "fast"}'], ["quick"]),
        (["--hparams", '{"context_sizes": [0, 101]}'], ["positions"]),
        (["--hparams", '{"batch_size": 32}'], ["positions"]),
        (["--hparams", '{"n_head": 3}'], ["multiple"]),
        (["--hparams", '{"backbone": "convnett"}'], ["'convnet'"]),
        (["--hparams", '{"backbone": "convnet"}'], ["needs images"]),
        (["--hparams", '{"backbone": "host"}'], ["PYTHONPATH"]),
        (["--test_envs", "47"], ["out of range", "0 to 46"]),
        (["--steps", "0"], ["--steps"]),
        (["--holdout_fraction", "1"], ["--holdout_fraction"]),
        (["--task", "domain_adaptation"], ["--uda_holdout_fraction"]),
        (["--device", "tpu"], ["--device"]),
    ],
)
def test_bad_input_is_named_and_leaves_no_job(flags, words, tmp_path):
    job = ("--dataset", "GaussianShift", "--algorithm", "ICRM", "--output_dir", tmp_path / "job")
    cli("train", *job, *flags).refused(*words)
    assert not (tmp_path / "job").exists()


def test_a_folder_is_never_mixed_with_another_job_or_run_twice(tmp_path):
    train(tmp_path).ok()
    before = records(tmp_path)
    assert "done already" in train(tmp_path).ok().out
    train(tmp_path, "ERM").refused("another algorithm")
    assert records(tmp_path) == before


def test_a_loss_that_is_not_finite_marks_the_job(tmp_path):
    train(tmp_path, "ERM", steps=20, lr=1e30, lr_schedule="constant").refused("diverged")
    assert JobFolder(tmp_path).state() == State.DIVERGED


def test_domain_adaptation_passes_unlabeled_examples_that_are_not_scored_as_test(tmp_path):
    flags = ("--task", "domain_adaptation", "--uda_holdout_fraction", 0.5)
    train(tmp_path, "ERM", "GaussianShift", *flags).ok()
    assert "env46_uda_acc" in records(tmp_path)[-1]


def test_bf16_is_recorded_and_stays_close(tmp_path):
    for precision in ("fp32", "bf16"):
        train(tmp_path / precision, precision=precision, steps=1).ok()
    full, half = (records(tmp_path / precision)[0] for precision in ("fp32", "bf16"))
    assert half["icrm"]["precision"] == "bf16"
    assert 0 < abs(full["loss"] - half["loss"]) < 0.02


def test_tensorboard_gets_each_checkpoint(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, tensorboard=True).ok()
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    expected = [curve(record)[4] for record in records(tmp_path)]
    assert [e.value for e in logged.Scalars("test_avg/context_4")] == pytest.approx(expected)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_never_executes_pickled_code(tmp_path):
    torch.save({"model_dict": Trap(tmp_path / "sprung")}, tmp_path / "selected.pkl")
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(Trap(tmp_path / "sprung"), protocol=2))
    for checkpoint in ("selected", "last"):
        with pytest.raises(icrm.UserError, match="not loaded"):
            icrm.load(tmp_path, checkpoint)
    assert not (tmp_path / "sprung").exists()


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"icrm": {"format": 2}}, tmp_path / "selected.pkl")
    with pytest.raises(icrm.UserError, match="newer"):
        icrm.load(tmp_path)


@pytest.mark.slow
def test_evaluate_adds_sizes_that_agree_with_the_logged_ones(tmp_path):
    train(tmp_path).ok()
    logged = curve(icrm.load(tmp_path).record)
    for _ in range(2):
        cli("evaluate", "--input_dir", tmp_path, "--context_sizes", 0, 2, 4, 50).ok()
    (again,) = records(tmp_path, "evaluations.jsonl")
    assert logged.items() < curve(again).items()
    cli("evaluate", "--input_dir", tmp_path, "--algorithms", "BN_Adapt").refused("BatchNorm")
    cli("evaluate", "--input_dir", tmp_path, "--hparams", '{"lr": 1}').refused("cannot change")


@pytest.mark.release
def test_evaluate_adapts_finished_erm_jobs_and_collect_shows_the_rows(tmp_path):
    train(tmp_path / "job", "ERM", "RotatedDigits", steps=1).ok()
    names = ["TENT", "BN_Adapt", "Bayesian_BN_Adapt"]
    flags = ("--input_dir", tmp_path, "--hparams", '{"tent_steps": 1}')
    cli("evaluate", *flags, "--algorithms", *names).ok()
    erm = curve(records(tmp_path / "job")[0])
    for record in records(tmp_path / "job", "evaluations.jsonl"):
        assert curve(record)[0] == erm[0] != curve(record)[4]
    table = cli("collect", "--input_dir", tmp_path, "--format", "csv").ok().out
    assert all(f"RotatedDigits,{name}" in table for name in names)
