"""No launcher or tracker writes a secret, and settings that are none reach the nodes."""

import json
import shlex

import pytest

from domainbed_icrm.jobs.launchers import on_slurm
from domainbed_icrm.jobs.launchers.local import RemoteCommand
from tests.helpers import TINY, python, sampled, sweep_flags

MADE_UP = "0123456789abcdef0123456789abcdef0badc0de"
NAMES = ("HF_TOKEN", "HF_PAT", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY")
SECRETS = dict.fromkeys(NAMES, MADE_UP) | {"HF_ENDPOINT": f"http://me:{MADE_UP}@127.0.0.1:9"}
SETTINGS = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}


def holding_it(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path for path in files if MADE_UP.encode() in path.read_bytes()]


@pytest.fixture
def environment(monkeypatch):
    for name, value in (SECRETS | SETTINGS).items():
        monkeypatch.setenv(name, value)


def test_a_job_for_a_node_carries_settings_and_no_secret(environment):
    job = RemoteCommand("true")
    assert job.settings.items() >= SETTINGS.items()
    assert MADE_UP not in repr(job)


def test_slurms_files_hold_no_secret_and_its_jobs_still_inherit_one(environment, tmp_path):
    executor = pytest.importorskip("submitit").LocalExecutor(tmp_path / "logs")
    executor.update_parameters(timeout_min=10)
    on_slurm.run_arrays(executor, [f"echo ${{#HF_TOKEN}} > {shlex.quote(str(tmp_path))}/n"])
    assert (tmp_path / "n").read_text() == "40\n"
    assert list(tmp_path.glob("logs/*.pkl"))
    assert not holding_it(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", sampled(["parallel", "local", "ray"], 3))
def test_a_tracked_sweep_writes_no_secret(launcher, tmp_path):
    for module in ("wandb", "tensorboard", *["ray"] * (launcher == "ray")):
        pytest.importorskip(module)
    flags = [*sweep_flags(tmp_path / "sweep", 2), "--algorithms", "ERM"]
    flags += ["--hparams", json.dumps(TINY | {"wandb": "study", "tensorboard": True})]
    command = ("-m", "domainbed_icrm", "sweep", "launch", *flags, "--command_launcher", launcher)
    shown = python(*command, cwd=tmp_path, env=SECRETS | SETTINGS | {"HOME": str(tmp_path)}).ok()
    assert list(tmp_path.glob("sweep/*/wandb/offline-run-*"))
    assert not holding_it(tmp_path)
    assert MADE_UP not in shown.out + shown.err
