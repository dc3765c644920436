"""A job is its content, not its spelling."""

import json
import shutil
import subprocess

import pytest

from domainbed_icrm import registry
from domainbed_icrm.host.domainbed import checkout
from domainbed_icrm.jobs import provenance
from domainbed_icrm.runtime.files import subfolders
from domainbed_icrm.storage import checkpoints
from domainbed_icrm.train.training import Training
from tests.forks import ALGORITHMS, HPARAMS
from tests.helpers import cli, forget_host, records, sweep, tiny, train
from tests.pictures import train_on, write_pictures
from tests.report.sweeps import arguments, collect, means, record, text, tidy, write_job


def stopped_at(step, job):
    """Runs `job` until it fails at that step, past a checkpoint."""
    usual = Training.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Training, "step", lambda self, n: usual(self, n) if n < step else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            job()


@pytest.mark.slow
def test_a_job_that_moved_and_is_respelt_gives_the_calm_table(tmp_path):
    def job(folder, indent=None):
        flags = ("--checkpoint_freq", 2, "--hparams", json.dumps(json.loads(tiny()), indent=indent))
        return train(folder, "ERM", "GaussianShift", *flags, steps=8)

    job(tmp_path / "calm").ok()
    stopped_at(5, lambda: job(tmp_path / "before"))
    (tmp_path / "before").rename(tmp_path / "after")
    job(f"{tmp_path}/after/", indent=2).ok()
    assert collect(tmp_path / "after") == collect(tmp_path / "calm")


def test_records_that_an_earlier_release_left_under_two_spellings_are_one_run(tmp_path):
    best = record(arguments(output_dir="out"), step=0, val=0.9, test=((0.5, 0.5),) * 2, n_steps=2)
    write_job(
        tmp_path, best, record(arguments(output_dir="/a/out/", data_dir="d"), step=1, n_steps=2)
    )
    assert means(tmp_path, metric="worst", context=0) == {"ICRM": 50}
    assert "warning" not in collect(tmp_path).err


def test_other_data_under_the_same_path_is_not_done(tmp_path, in_process):
    data = tmp_path / "data"
    write_pictures(data)
    flags = ("--datasets", "ImageDomains", "--data_dir", data, "--algorithms", "ERM")
    train_on(data, tmp_path / "job").ok()
    sweep(tmp_path / "sweep", *flags).ok()
    shutil.rmtree(data)
    assert "done already" in train_on(data, tmp_path / "job").ok().out
    write_pictures(data, seed=1)
    then = records(tmp_path / "job")[0]["icrm"]["fingerprint"]
    now = cli("prepare", "ImageDomains", "--data_dir", data).out.split("fingerprint: ")[1][:12]
    train_on(data, tmp_path / "job").refused(then, now)
    sweep(tmp_path / "sweep", *flags).refused(then, now)


@pytest.mark.slow
def test_a_sweep_finds_its_jobs_after_a_move_but_not_for_other_data(tmp_path, in_process):
    def launch(data, *more):
        flags = ("--datasets", "ImageDomains", "--data_dir", data, "--algorithms", "ERM", *more)
        return sweep(tmp_path / "out", *flags).ok().out

    write_pictures(tmp_path / "data")
    assert "launch 2 jobs" in launch(tmp_path / "data")
    assert "launch 0 jobs" in launch(f"{tmp_path}/data/", "--hparams", tiny().replace(" ", ""))
    (tmp_path / "data").rename(tmp_path / "moved")
    assert "launch 2 jobs" in launch(tmp_path / "moved", "--n_trials", 2)
    assert len(subfolders(tmp_path / "out")) == 4
    write_pictures(tmp_path / "other", seed=1)
    assert "launch 2 jobs" in launch(tmp_path / "other")


def git(*words):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], check=True)


def new_process():
    """Forget what was imported and read, as the next job's Python would have."""
    forget_host()
    checkout._checkout.cache_clear()
    registry._host.cache_clear()


HELPED = ALGORITHMS.replace("loss.backward()", "(SCALE * helper(loss)).backward()")
HELPED += "from domainbed.constants import SCALE\ndef helper(loss):\n    return loss\n"


@pytest.mark.parametrize("committed", [False, True])
@pytest.mark.parametrize(
    ("file", "code", "pooled"),
    [
        ("algorithms.py", HELPED.replace("loss = torch", "loss = -torch"), False),
        ("algorithms.py", HELPED.replace("return loss\n", "return -loss\n"), False),
        ("constants.py", "SCALE = -1", False),
        ("hparams_registry.py", HPARAMS.format(more='"class_balanced": True'), False),
        ("unrelated.py", "SCALE = -1", True),
        ("hparams_registry.py", HPARAMS.format(more='"other_lambda": 1'), True),
    ],
    ids=["loss", "helper", "constant", "default", "other file", "other default"],
)
def test_trials_are_pooled_unless_the_methods_code_differs(
    fork, tmp_path, monkeypatch, file, code, pooled, committed
):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    root, out = fork({"algorithms.py": HELPED, "constants.py": "SCALE = 1"}), tmp_path / "out"
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "a"]):
        git(*words)
    train(out / "0", "ERM", "Debug2", steps=1).ok()
    (root / "domainbed" / file).write_text(code)
    git("add", ".")
    if committed:
        git("commit", "-qam", "b")
    new_process()
    train(out / "1", "ERM", "Debug2", "--trial_seed", 1, steps=1).ok()
    where = {"selection": "oracle", "metric": "env", "context": 0}
    assert [row["n_trials"] for row in tidy(out, **where)] == (["2"] if pooled else ["1", "1"])
    assert [row["n_trials"] for row in tidy(out, "--pool_code", **where)] == ["2"]
    assert ("uncommitted edits" in text(out)) == (not committed)
    assert ("--pool_code" in text(out)) == ("different code" in text(out, "--pool_code")) != pooled
    assert ("has changed since" in train(out / "0", "ERM", "Debug2", steps=1).err) != pooled


def test_older_records_join_their_commit_and_a_flag_pools_commits(tmp_path):
    ran = {"code": "c", "own_code": "o", "host_edited": False, "libraries": {}}
    write_job(tmp_path, record(host="aaa"))
    write_job(tmp_path, record(arguments(trial=1), host="aaa", origin=ran))
    write_job(tmp_path, record(arguments(trial=2), host="bbb"))
    found = {r["algorithm"]: r["n_trials"] for r in tidy(tmp_path, metric="avg", context=0)}
    assert found == {"ICRM [host=aaa]": "2", "ICRM [host=bbb]": "1"}
    assert [r["n_trials"] for r in tidy(tmp_path, "--pool_code", metric="avg", context=0)] == ["3"]


def test_other_libraries_are_noted_and_split_nothing(tmp_path, monkeypatch):
    train(tmp_path / "0", steps=1).ok()
    assert "different versions" not in text(tmp_path)
    usual = provenance._libraries()
    monkeypatch.setattr(provenance, "_libraries", lambda: usual | {"torch": "1.0"})
    train(tmp_path / "1", "ICRM", "GaussianShift", "--trial_seed", 1, steps=1).ok()
    assert f"versions of torch: 1.0 (ICRM), {usual['torch']} (ICRM)" in text(tmp_path)
    assert "over 2 trials" in text(tmp_path)


def test_a_resumed_job_keeps_the_defaults_that_it_began_with(tmp_path):
    stopped_at(1, lambda: train(tmp_path))
    saved = checkpoints.load(tmp_path / "resume.pt")
    saved["setting"]["freeze_bn"] = True
    checkpoints.save(tmp_path / "resume.pt", saved)
    assert "freeze_bn stays True" in train(tmp_path).ok().err
    assert records(tmp_path)[-1]["hparams"]["freeze_bn"]
