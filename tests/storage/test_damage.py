"""Damage is noticed, and work is kept."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import domainbed_icrm as icrm
from domainbed_icrm.runtime.files import subfolders
from domainbed_icrm.storage import checkpoints
from tests.data.layouts import snapshot
from tests.forks import ALGORITHMS, DATASETS
from tests.helpers import ROOT, cli, python, records, sampled, sweep, sweep_flags, train
from tests.jobs.test_job_identity import stopped_at
from tests.pictures import train_on, write_pictures
from tests.report.sweeps import collect, means, text


def flip(path, position=None, count=64):
    contents = bytearray(path.read_bytes())
    start = len(contents) // 2 if position is None else position % len(contents)
    contents[start : start + count] = bytes(byte ^ 1 for byte in contents[start : start + count])
    path.write_bytes(contents)


def test_a_damaged_resume_point_or_model_is_refused_and_left(tmp_path):
    stopped_at(1, lambda: train(tmp_path))
    for name in ("resume.pt", "selected.pkl"):
        flip(tmp_path / name)
    before = snapshot(tmp_path)
    train(tmp_path).refused("resume.pt is damaged")
    with pytest.raises(icrm.UserError, match=r"selected\.pkl is damaged"):
        icrm.load(tmp_path)
    assert snapshot(tmp_path) == before


def test_damage_to_an_earlier_releases_model_is_noticed_too(tmp_path):
    job = shutil.copytree(ROOT / "tests/stored/v1/finished", tmp_path / "job")
    flip(job / "selected.pkl")
    with pytest.raises(icrm.UserError, match="damaged"):
        icrm.load(job)


@given(st.integers(0, 10**6))
def test_no_flipped_bit_changes_what_loads(tmp_path_factory, position):
    path = tmp_path_factory.mktemp("flip") / "file"
    checkpoints.save(path, {"weights": torch.arange(50.0)})
    assert torch.load(path, weights_only=True)["weights"][-1] == 49
    flip(path, position, 1)
    try:
        loaded = checkpoints.load(path)
    except icrm.UserError:
        return
    assert torch.equal(loaded["weights"], torch.arange(50.0))


def test_a_tiny_test_domain_lacks_only_the_oracles_number(tmp_path):
    write_pictures(tmp_path / "data", 2, "a")
    write_pictures(tmp_path / "data", 5, "b", seed=1)
    train_on(tmp_path / "data", tmp_path / "job").ok()
    accuracy = 100 * icrm.load(tmp_path / "job").record["env0_in_acc"]
    found = means(tmp_path / "job", by="selection", metric="env", context=0)
    assert found == {"training-domain": accuracy}
    assert "too small to hold out" in text(tmp_path / "job")


@pytest.mark.slow
def test_a_lost_done_file_is_restored(tmp_path, in_process):
    train(tmp_path / "job").ok()
    sweep(tmp_path / "sweep").ok()
    before = snapshot(tmp_path)
    for done in list(tmp_path.rglob("done")):
        done.unlink()
    assert "done already" in train(tmp_path / "job").ok().out
    assert "launch 0 jobs" in sweep(tmp_path / "sweep").ok().out
    assert snapshot(tmp_path) == before


def test_records_that_cannot_be_continued_are_kept_each_time(tmp_path):
    train(tmp_path).ok()
    for aside in ("results.jsonl.old", "results.jsonl.old1"):
        before = records(tmp_path)
        for name in ("done", "model.pkl"):
            (tmp_path / name).unlink()
        assert f"kept in {aside}." in train(tmp_path).ok().err
        assert records(tmp_path, aside) == before


def test_records_that_were_lost_before_a_resume_are_missed_aloud(tmp_path):
    def job():
        return train(tmp_path, "ERM", "GaussianShift", "--checkpoint_freq", 1, steps=5)

    stopped_at(3, job)
    (tmp_path / "results.jsonl").write_text('{"args": {"algo')
    job().ok()
    assert "lacks the records of 2 checkpoint(s)" in collect(tmp_path).ok().err
    assert "Total records: 3" in text(tmp_path)


def test_a_damaged_plan_is_named_and_a_newer_one_is_refused(tmp_path, in_process):
    sweep(tmp_path).ok()
    plan, status = tmp_path / "sweep.json", ("sweep", "status", "--output_dir", tmp_path)
    good = plan.read_text()
    plan.write_text(good[:20])
    for shown in (cli(*status), collect(tmp_path), sweep(tmp_path)):
        assert f"warning: {plan} is damaged" in shown.ok().err
    assert plan.read_text() == good
    plan.write_text('{"format": 99, "plan": []}')
    before = snapshot(tmp_path)
    for shown in (cli(*status), collect(tmp_path), sweep(tmp_path, "--n_trials", 2)):
        shown.refused("sweep.json is from a newer", "Upgrade")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("kind", ["torch.utils.data.TensorDataset", "Lazy"])
@pytest.mark.parametrize("where", ["a", "b"], ids=["test", "train"])
def test_nan_in_the_inputs_is_bad_input(fork, tmp_path, kind, where):
    code = DATASETS.replace("for _ in", "for name in").replace(
        "torch.utils.data.TensorDataset", kind
    )
    code = code.replace("torch.randn(20, 2)", f"torch.randn(20, 2) / (name != {where!r})")
    fork({"datasets.py": code + "class Lazy(torch.utils.data.TensorDataset): pass"})
    shown = train(tmp_path / "job", "ERM", "Debug2").refused(f"environment {where} holds NaN")
    assert shown.code == 2
    assert "lower lr" not in shown.err


def test_a_method_that_takes_nan_for_missing_is_only_warned(fork, tmp_path):
    filling = ALGORITHMS.replace("self.featurizer(x)", "self.featurizer(x.nan_to_num())")
    fork({"algorithms.py": filling, "datasets.py": DATASETS.replace("20, 2)", "20, 2).log()")})
    assert "holds NaN" in train(tmp_path / "job", "ERM", "Debug2").ok().err


@pytest.mark.release
def test_a_read_only_folder_gives_a_clear_error(tmp_path, in_process):
    as_user = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if os.geteuid():
        as_user = ["env"]
    elif not shutil.which("setpriv") or subprocess.run([*as_user, "true"]).returncode:
        pytest.skip("root can write anywhere, and setpriv cannot take that away here")
    sweep(tmp_path).ok()
    for name in ("done", "model.pkl"):
        (subfolders(tmp_path)[0] / name).unlink()
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    before = snapshot(tmp_path)
    delete = ["sweep", "delete_incomplete", *sweep_flags(tmp_path)]
    for command in (["evaluate", "--input_dir", tmp_path], delete):
        words = [*as_user[1:], sys.executable, "-m", "domainbed_icrm", *command]
        assert (
            python(*words, cwd=tmp_path, executable=shutil.which(as_user[0]))
            .refused("Cannot write")
            .code
            == 2
        )
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
    assert snapshot(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("launcher", sampled(["local", "parallel"], 2))
def test_a_sweep_that_sigterm_ends_says_so_in_its_status(tmp_path, launcher):
    flags = [*sweep_flags(tmp_path, 10**6), "--algorithms", "ERM", "--command_launcher", launcher]
    command = [sys.executable, "-m", "domainbed_icrm", "sweep", "launch", *map(str, flags)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        while not any(tmp_path.glob("*/results.jsonl")):
            assert process.poll() is None
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
