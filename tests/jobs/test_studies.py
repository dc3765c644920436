"""Grids, sweeps in a file, longer jobs and trackers."""

import json

import pytest
import torch

import domainbed_icrm as icrm
from domainbed_icrm.jobs import trackers
from domainbed_icrm.jobs.sweep import texts_by_algorithm
from tests.data.layouts import put
from tests.helpers import TINY, cli, python, sweep, tiny, train


@pytest.mark.slow
def test_a_longer_job_continues_a_finished_one_exactly(tmp_path):
    options = {"lr_schedule": "constant", "env_augmentation": 1, "context_variety": 0.5}

    def job(name, steps, *flags, **more):
        return train(
            tmp_path / name,
            "ICRM",
            "GaussianShift",
            "--checkpoint_freq",
            2,
            *flags,
            steps=steps,
            **options | more,
        )

    job("short", 5).ok()
    job("whole", 9).ok()
    assert "Resuming after 5" in job("longer", 9, "--continue_from", tmp_path / "short").ok().out
    for which in ("last", "selected"):
        whole, longer = (icrm.load(tmp_path / name, which) for name in ("whole", "longer"))
        torch.testing.assert_close(longer.state_dict(), whole.state_dict(), rtol=0, atol=0)
        assert longer.args | {"output_dir": 0} == whole.args | {"output_dir": 0}
    assert icrm.results(tmp_path / "longer").equals(icrm.results(tmp_path / "whole"))
    assert json.loads((tmp_path / "short/job.json").read_text())["args"]["steps"] == 5
    job("short", 9).refused("--continue_from")
    job("x", 9, "--continue_from", tmp_path / "short", lr=0.5).refused("the same arguments")
    job("x", 5, "--continue_from", tmp_path / "short").refused("fewer than 5")
    for name, more in (("lr_schedule", "one_cycle"), ("keep_optimizer", False)):
        job(name, 3, **{name: more}).ok()
        job("x", 9, "--continue_from", tmp_path / name, **{name: more}).refused(name)
    assert not (tmp_path / "x").exists()


@pytest.mark.slow
def test_a_sweep_continues_another(tmp_path, in_process):
    flags = ("--hparams", tiny(lr_schedule="constant"))
    sweep(tmp_path / "short", *flags).ok()
    longer = (*flags, "--steps", 5, "--continue_from", tmp_path / "short")
    sweep(tmp_path / "long", *longer).ok()
    logs = [log.read_text() for log in (tmp_path / "long").glob("*/out.txt")]
    assert ["Resuming after 3 steps" in log for log in logs] == [True, True]
    sweep(tmp_path / "more", *longer, "--n_trials", 2).refused("no finished job")


@pytest.mark.slow
def test_a_grid_gives_a_row_for_each_point_that_a_method_reads(tmp_path, in_process):
    grid = [{"lr": [0.01, 0.1], "n_head": [1, 2]}, {"lr": [0.1], "weight_decay": [0.5]}]
    sweep(tmp_path, "--grid", json.dumps(grid)).ok()
    assert sorted(set(icrm.results(tmp_path).algorithm)) == [
        "ERM [lr=0.01, weight_decay=default]",
        "ERM [lr=0.1, weight_decay=0.5]",
        "ERM [lr=0.1, weight_decay=default]",
        "ICRM [lr=0.01, n_head=1]",
        "ICRM [lr=0.01, n_head=2]",
        "ICRM [lr=0.1, n_head=1]",
        "ICRM [lr=0.1, n_head=2]",
        "ICRM [lr=0.1, n_head=default]",
    ]
    sweep(tmp_path, "--grid", '{"n_head": [2], "lr": [0.1, 0.2]}').ok()
    assert len(in_process) == 8 + 2


@pytest.mark.parametrize(
    ("grid", "words"),
    [
        ('{"lr": 0.1}', "list of values for 'lr'"),
        ('{"lrr": [0.1]}', "Did you mean 'lr'"),
        ('{"lr": [0.1, "x", 0.2]}', "lr must be"),
        ('{"n_layer": [2]}', "both --hparams and --grid"),
        ("[1]", "JSON object"),
        ("{lr}", "not valid JSON"),
        (json.dumps(dict.fromkeys("abc", (0,) * 30)), "27,000 combinations"),
    ],
)
def test_a_bad_grid_stops_before_any_job(tmp_path, grid, words):
    sweep(tmp_path / "out", "--grid", grid).refused(words)
    assert not (tmp_path / "out").exists()


STUDY = """
algorithms = ["ERM", "ICRM"]
datasets = "GaussianShift"
n_trials = 2
dry_run = true
single_test_envs = false

[hparams]
preset = "quick"

[grid]
lr = [1e-3, 1e-2]
"""


def test_a_point_that_spells_out_the_defaults_is_not_run_beside_the_empty_one():
    text, points = '{"preset": "tuned"}', [{"context_variety": 0}, {"lr": 5e-3}, {}]
    found = texts_by_algorithm(text, points, ["ICRM", "ERM"], "FEMNIST")
    # The rate is the default too, but stating it keeps a random search from drawing it.
    assert [list(json.loads(t)) for t in found["ERM"]] == [["lr", "preset"], ["preset"]]
    assert len(found["ICRM"]) == 3
    assert len(texts_by_algorithm(text, points[:2], ["ERM"], "FEMNIST")["ERM"]) == 2


def test_a_file_plans_what_its_flags_do_and_the_command_line_wins(tmp_path, monkeypatch):
    monkeypatch.setattr("domainbed_icrm.jobs.memory.memory_by_job", lambda jobs: [None] * len(jobs))
    path = put(tmp_path / "study.toml", STUDY.replace("\n", "\r\n").encode("utf-8-sig"))
    flags = ["--algorithms", "ERM", "ICRM", "--datasets", "GaussianShift", "--n_trials", 2]
    flags += ["--hparams", '{"preset": "quick"}', "--grid", '{"lr": [0.001, 0.01]}', "--dry_run"]
    shown = cli("sweep", "launch", "--config", path).ok().out
    assert shown == cli("sweep", "launch", *flags).ok().out
    assert "launch 8 jobs" in shown
    assert "launch 4 jobs" in cli("sweep", "launch", "--n_trials", 1, "--config", path).ok().out
    for text, words in (
        ("n_trails = 2", "'n_trials'"),
        ("dry_run = 1", "true or false"),
        ("steps = ", "line 1"),
        ("# steps = 3", "is empty"),
    ):
        cli("sweep", "launch", "--config", put(path, text + "\n")).refused("study.toml", words)


@pytest.mark.slow
def test_wandb_gets_each_checkpoint_offline(tmp_path):
    pytest.importorskip("wandb")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    job = ("--dataset", "GaussianShift", "--algorithm", "ICRM", "--steps", 3, "--output_dir", "job")
    hparams = json.dumps(TINY | {"wandb": "study"})
    python("-m", "domainbed_icrm", "train", *job, "--hparams", hparams, cwd=tmp_path, env=env).ok()
    [log] = (tmp_path / "job/wandb").glob("offline-run-*/*.wandb")
    assert log.read_bytes().count(b"test_worst/context_4") >= 2
    assert b"ICRM on GaussianShift" in log.read_bytes()
    train(tmp_path / "plain").ok()
    logged, plain = (icrm.load(tmp_path / name).state_dict() for name in ("job", "plain"))
    torch.testing.assert_close(logged, plain, rtol=0, atol=0)


def test_wandb_gets_a_new_run_for_a_job_that_starts_again_and_the_same_on_resume(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(pytest.importorskip("wandb"), "init", lambda **given: given["id"])
    job = {"args": dict.fromkeys(("algorithm", "dataset", "hparams_seed", "trial_seed"))}
    first, resumed, again = (
        trackers._start("study", tmp_path, job | {"step": step, "hparams": {}})
        for step in (0, 5, 0)
    )
    assert first == resumed != again
