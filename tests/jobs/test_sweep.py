"""Planning sweeps, and telling the truth about them."""

import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domainbed_icrm.cli.main import parser_of
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.folder import JobFolder, State
from domainbed_icrm.jobs.launchers import local
from domainbed_icrm.jobs.sweep import Job
from domainbed_icrm.runtime.files import subfolders
from tests.helpers import cli, records, sweep


def jobs_in(folder):
    return {job.stored_args()["algorithm"]: job for job in map(JobFolder, subfolders(folder))}


def test_a_fixed_split_gets_one_job_per_draw_and_trial_and_a_dry_run_needs_no_data(tmp_path):
    flags = ("--algorithms", "ICRM", "ERM", "ERM+", "ERM_Plus", "--datasets", "FEMNIST")
    flags += ("--data_dir", "none", "--output_dir", tmp_path / "out", "--n_hparams", 5)
    assert "Would launch 45 jobs" in cli("sweep", "launch", *flags, "--dry_run").ok().out
    cli("sweep", "launch", *flags, "--skip_confirmation").refused("prepare FEMNIST")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--algorithms", "ERM", "Nope"], "Nope"),
        (["--algorithms", "TENT"], "BatchNorm"),
        (["--hparams", '{"n_layers": 1}'], "n_layer"),
        (["--command_launcher", "slrum"], "'slurm'"),
        (["--slurm_options", "partition=a"], "--slurm_options"),
        (["--n_trials", 10**6], "limit"),
        (["--n_hparams_from", 1], "--n_hparams_from"),
    ],
)
def test_bad_input_stops_a_sweep_before_any_job_is_made(flags, word, tmp_path):
    sweep(tmp_path / "out", *flags).refused(word)
    assert not (tmp_path / "out").exists()


def test_a_failed_job_fails_the_sweep_and_the_next_launch_retries_only_it(
    tmp_path, in_process, monkeypatch
):
    with monkeypatch.context() as broken:
        broken.setattr("domainbed_icrm.methods.erm.ERM.update", lambda *_: {"loss": "no number"})
        shown = sweep(tmp_path)
    erm = jobs_in(tmp_path)["ERM"]
    shown.refused("failed: ERM on GaussianShift: ValueError", str(erm.err_log))
    assert "Traceback" in erm.err_log.read_text()
    status = cli("sweep", "status", "--output_dir", tmp_path).refused("ERM")
    assert "2 jobs: 1 done, 0 running, 1 failed" in status.out
    sweep(tmp_path).ok()
    assert len(in_process) == 2 + 1
    assert [record["step"] for record in records(erm.path)] == [0, 2]


def test_the_hosts_missing_data_stops_a_sweep_too_but_not_a_dummy_one(host, tmp_path):
    flags = ("--datasets", "PACS", "--data_dir", tmp_path / "absent", "--single_test_envs")
    sweep(tmp_path / "out", *flags).refused("Cannot load PACS")
    assert not (tmp_path / "out").exists()
    assert sweep(tmp_path / "out", *flags, "--command_launcher", "dummy").out.count("Dummy") == 8
    assert "8 waiting" in cli("sweep", "status", "--output_dir", tmp_path / "out").out


def test_a_launcher_that_runs_nothing_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "launch", lambda commands: None)
    sweep(tmp_path).refused("never started")
    assert "2 waiting" in cli("sweep", "status", "--output_dir", tmp_path).ok().out


def test_a_diverged_job_is_named_in_tables_and_not_run_again(tmp_path, in_process):
    flags = ("--algorithms", "ERM", "--hparams", json.dumps({"preset": "quick", "lr": 1e30}))
    assert "1 diverged" in sweep(tmp_path, *flags).out
    assert "launch 0 jobs" in sweep(tmp_path, *flags).out
    assert "diverged" in cli("collect", "--input_dir", tmp_path).out


def test_delete_incomplete_spares_running_and_finished_jobs(tmp_path, in_process):
    flags = ("--algorithms", "ERM", "IRM", "VREx")
    sweep(tmp_path, *flags).ok()
    jobs = jobs_in(tmp_path)
    for name in ("IRM", "VREx"):
        jobs[name].done.unlink()
        jobs[name].last_model.unlink()
    jobs["ERM"].done.unlink()  # It is finished all the same.
    with jobs["IRM"].claim():
        assert "launch 1 jobs" in sweep(tmp_path, *flags, "--dry_run").out
        sweep(tmp_path, *flags, command="delete_incomplete").ok()
    states = [jobs[name].state() for name in ("ERM", "IRM", "VREx")]
    assert states == [State.DONE, State.INTERRUPTED, State.WAITING]


@given(st.text(st.characters(exclude_characters="\0", codec="utf-8"), min_size=1))
def test_any_text_reaches_a_job_unchanged(text):
    args = {"data_dir": text, "hparams": text, "algorithm": "ERM", "test_envs": [0, 2]}
    command = Job(JobArgs(**args), JobFolder(Path("out"))).command()
    assert local.argv_of(command) == shlex.split(command)
    parsed = parser_of("train").parse_args(shlex.split(command)[4:])
    assert JobArgs.from_mapping(vars(parsed)) == JobArgs(**args, output_dir="out")
