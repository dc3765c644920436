"""Jobs that are stopped, killed or run out of disk."""

import copy
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import domainbed_icrm as icrm
from domainbed_icrm.hooks import hookimpl
from domainbed_icrm.jobs.folder import BUSY, JobFolder, State
from domainbed_icrm.storage import checkpoints
from domainbed_icrm.train.loop import Loop
from domainbed_icrm.train.training import Training
from tests.builders import same
from tests.helpers import cli, outcome, records, sampled, train
from tests.plugins import plugged_in

STEPS = 120


def job(folder, name="ICRM_Mix", steps=STEPS):
    flags = ("--checkpoint_freq", 5, "--threads", 1, "--holdout_fraction", 0)
    return train(folder, name, "GaussianShift", *flags, steps=steps, context_sizes=[0])


def child(folder, name, ready, die_in_write, size_limit):
    """`die_in_write`: SIGKILL when the nth file is half-written."""
    writes, fsync = iter(range(1, 10**6)), os.fsync

    def half_write(descriptor):
        if next(writes) == die_in_write:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    os.fsync = half_write
    if size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))
    ready.set()
    sys.exit(job(folder, name).code)


def start(folder, name="ICRM_Mix", die_in_write=0, size_limit=0):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["domainbed_icrm.jobs.launchers.preload"])
    ready = context.Event()
    process = context.Process(target=child, args=(folder, name, ready, die_in_write, size_limit))
    process.start()
    assert ready.wait(300)
    return process


def wait_for(path, process):
    while not path.exists():
        assert process.is_alive()
        time.sleep(0.005)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    job(folder).ok()
    return folder


def assert_same_job(first, second):
    assert outcome(first) == outcome(second)
    for checkpoint in ("last", "selected"):
        assert same(*(icrm.load(job, checkpoint).state_dict() for job in (first, second)))
    assert sorted(os.listdir(first)) == sorted(os.listdir(second))


@pytest.mark.release
@pytest.mark.parametrize("name", ["ICRM_Mix", "VREx_MAP"])
def test_twenty_kills_change_nothing(name, tmp_path):
    calm, killed, chance = tmp_path / "calm", tmp_path / "killed", random.Random(0)
    start(calm, name).join()
    step_time = records(calm)[-1]["step_time"]
    for kill in range(20):
        # No attempt outlives its fifth write, so none passes two checkpoints or ends the job.
        process = start(killed, name, die_in_write=chance.randint(1, 4) if kill % 2 else 5)
        if not kill % 2:
            process.join(chance.uniform(5, 30) * step_time)
            process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert JobFolder(killed).state() in (State.INTERRUPTED, State.WAITING)
        if kill % 5 == 4:
            killed = killed.rename(tmp_path / f"moved {kill}")
    assert JobFolder(killed).resume_point.exists()
    start(killed, name).join()
    assert_same_job(calm, killed)
    assert cli("collect", "--input_dir", killed) == cli("collect", "--input_dir", calm)


@pytest.mark.slow
@pytest.mark.parametrize("number", sampled([signal.SIGTERM, signal.SIGINT], 2))
def test_a_signal_saves_and_stops_and_a_running_job_is_not_run_twice(number, undisturbed, tmp_path):
    stopped = JobFolder(tmp_path / "stopped")
    process = start(stopped.path)
    wait_for(stopped.results, process)
    os.kill(process.pid, signal.SIGSTOP)
    assert stopped.state() == State.RUNNING
    assert job(stopped.path).code == BUSY
    os.kill(process.pid, number)
    os.kill(process.pid, signal.SIGCONT)
    process.join()
    assert process.exitcode == 128 + number
    assert "Resuming" in job(stopped.path).ok().out
    assert_same_job(undisturbed, stopped.path)


@pytest.mark.slow
def test_a_write_that_fails_is_a_clear_error_and_spares_the_last_checkpoint(undisturbed, tmp_path):
    full = JobFolder(tmp_path / "full")
    start(full.path, die_in_write=5).join()
    good = full.resume_point.read_bytes()
    process = start(full.path, size_limit=len(good) // 2)
    process.join()
    assert (process.exitcode, full.state()) == (2, State.FAILED)
    assert "Cannot write" in full.status()["cause"]
    assert full.resume_point.read_bytes() == good
    job(full.path).ok()
    assert_same_job(undisturbed, full.path)


@pytest.mark.slow
def test_a_job_does_not_resume_on_other_data(tmp_path):
    start(tmp_path, die_in_write=5).join()
    saved = checkpoints.load(Path(tmp_path, "resume.pt"))
    saved["setting"]["the data"] = "other"
    checkpoints.save(Path(tmp_path, "resume.pt"), saved)
    job(tmp_path).refused("the data changed")


def test_steps_go_on_while_a_checkpoint_is_written_and_it_holds_its_own_step(tmp_path, monkeypatch):
    save, step, stepped = checkpoints.save, Training.step, threading.Event()

    weights, checkpoint = [], Loop._checkpoint

    def noting_the_weights(loop, seconds_left):
        weights.append(copy.deepcopy(loop.training.algorithm.state_dict()))
        checkpoint(loop, seconds_left)

    def slow_save(path, contents):
        assert stepped.wait(60)
        save(path, contents)
        shutil.copy(path, tmp_path / f"{len(list(tmp_path.glob('*.pt')))}.pt")

    monkeypatch.setattr(checkpoints, "save", slow_save)
    monkeypatch.setattr(Training, "step", lambda t, n: (n == 3 and stepped.set()) or step(t, n))
    monkeypatch.setattr(Loop, "_checkpoint", noting_the_weights)
    shown = job(tmp_path / "slow", steps=6).ok().out
    resume_point, selected = (checkpoints.load(tmp_path / f"{n}.pt") for n in (0, 1))
    assert same(resume_point["algorithm"]["weights"], weights[0])
    assert same(selected["model_dict"], weights[0])
    assert not same(weights[0], weights[1])
    assert shown.index("step 0/5") < shown.index("step 5/5")


def test_a_hook_meets_the_written_record_and_that_steps_weights(tmp_path):
    met = []

    class Plugin:
        @hookimpl
        def domainbed_checkpoint(self, job_dir, record, algorithm):
            stored = checkpoints.load(job_dir / "resume.pt")["algorithm"]["weights"]
            met.append(
                records(job_dir)[-1]["step"] == record["step"]
                and same(stored, algorithm.state_dict())
            )

    with plugged_in(Plugin()):
        job(tmp_path, steps=11).ok()
    assert met == [True] * 3
