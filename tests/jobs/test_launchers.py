"""Each launcher, and torchrun, gives what one plain process gives."""

import importlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time

import pytest
import torch

import domainbed_icrm as icrm
from domainbed_icrm.errors import UserError
from domainbed_icrm.jobs.launchers import on_ray, on_slurm
from domainbed_icrm.jobs.launchers.local import LaunchOptions, RemoteCommand
from domainbed_icrm.jobs.launchers.parallel import plan_slots
from tests.forks import write_plugin
from tests.helpers import (
    ROOT,
    cli,
    outcome,
    python,
    records,
    sampled,
    sweep,
    sweep_flags,
    tiny,
    train,
)
from tests.plugins import example, plugged_in

AWKWARD = "it's $(touch x); `y` & *"
#: Long enough to lose a node in the middle.
STEPS = 600


def outcomes(folder):
    return {done.parent.name: outcome(done.parent) for done in folder.glob("*/done")}


@pytest.fixture(scope="module")
def under_local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local") / AWKWARD
    cli("sweep", "launch", *sweep_flags(folder, STEPS)).ok()
    assert len(outcomes(folder)) == 2
    return outcomes(folder)


@pytest.mark.slow
def test_two_parallel_launches_on_one_folder_run_each_job_once(under_local, tmp_path):
    folder = tmp_path / AWKWARD
    flags = [*map(str, sweep_flags(folder, STEPS)), "--command_launcher", "parallel"]
    command = [sys.executable, "-m", "domainbed_icrm", "sweep", "launch", *flags]
    launches = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
    assert [launch.wait() for launch in launches] == [0, 0]
    assert outcomes(folder) == under_local
    assert all(log.read_text().count("hparams:") == 1 for log in folder.glob("*/out.txt"))
    assert os.listdir(tmp_path) == [AWKWARD]


@pytest.mark.release
def test_ray_finishes_the_sweep_when_a_node_is_killed(under_local, tmp_path):
    pytest.importorskip("ray")
    folder = tmp_path / AWKWARD
    flags = [*sweep_flags(folder, STEPS), "--command_launcher", "ray"]
    shown = python(ROOT / "tests" / "ray_node_loss.py", *flags, cwd=tmp_path).ok()
    assert "killing a node" in shown.out, shown.err
    assert any("Resuming" in log.read_text() for log in folder.glob("*/out.txt"))
    assert outcomes(folder) == under_local


@pytest.mark.parametrize("name", ["HUP", "TERM", "KILL"])
def test_ray_retries_a_job_that_a_signal_ended(name):
    code = f"import signal as s; s.signal(s.SIGHUP, s.SIG_DFL); s.raise_signal(s.SIG{name})"
    job = RemoteCommand(f"exec {shlex.join([sys.executable, '-c', code])}")  # Even under nohup.
    with pytest.raises(InterruptedError):
        on_ray._run_one(job, 1)


def test_slurm_tasks_run_under_submitits_local_executor(tmp_path):
    submitit = pytest.importorskip("submitit")
    target = tmp_path / AWKWARD
    commands = [f"echo $OMP_NUM_THREADS >> {shlex.quote(str(target))}"] * 2
    executor = submitit.LocalExecutor(tmp_path / "logs")
    executor.update_parameters(timeout_min=10)
    on_slurm.run_arrays(executor, commands, LaunchOptions(threads_per_job=3))
    assert target.read_text() == "3\n3\n"


@pytest.mark.skipif(
    not (os.environ.get("ICRM_TEST_SLURM") and shutil.which("sbatch")),
    reason="ICRM_TEST_SLURM=1 allows submitting to this machine's Slurm",
)
def test_real_slurm_runs_an_array_and_resumes_a_requeued_job(under_local, tmp_path):
    folder = tmp_path / AWKWARD
    flags = [*map(str, sweep_flags(folder, STEPS)), "--command_launcher", "slurm"]
    flags += ["--max_parallel", "1", "--slurm_options", json.dumps({"job_name": tmp_path.name})]
    launch = subprocess.Popen([sys.executable, "-m", "domainbed_icrm", "sweep", "launch", *flags])
    while not list(folder.glob("*/resume.pt")):
        assert launch.poll() is None
        time.sleep(0.01)
    listing = ["squeue", "-h", "-t", "R", "-o", "%i", "-n", tmp_path.name]
    (running,) = subprocess.check_output(listing, text=True).split()
    subprocess.run(["scancel", "--signal=USR2", running], check=True)  # Pre-emption's warning.
    assert launch.wait() == 0
    assert any("Resuming" in log.read_text() for log in folder.glob("*/out.txt"))
    assert outcomes(folder) == under_local


@pytest.mark.parametrize(("launcher", "module"), [("ray", "ray"), ("slurm", "submitit")])
def test_a_missing_extra_gives_the_install_command(launcher, module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    sweep(tmp_path, "--command_launcher", launcher).refused(f"'domainbed-icrm[{launcher}]'")


def test_the_pool_shares_out_gpus_and_threads():
    def slots(n_jobs, gpus, **options):
        planned = plan_slots(n_jobs, gpus, 8, LaunchOptions(**options))
        return [(slot["CUDA_VISIBLE_DEVICES"], slot["OMP_NUM_THREADS"]) for slot in planned]

    assert slots(9, []) == [("", "1")] * 8
    assert slots(2, []) == [("", "4")] * 2
    assert slots(9, ["3", "5"]) == [("3", "4"), ("5", "4")]
    assert slots(9, ["3", "5"], max_parallel=4) == [("3", "2"), ("5", "2")] * 2
    assert slots(9, ["0", "1", "2"], gpus_per_job=2) == [("0,1", "8")]
    assert slots(9, ["3", "5"], gpus_per_job=0.25) == [("3", "1"), ("5", "1")] * 4
    assert slots(9, ["3"], gpus_per_job=0.4) == [("3", "4")] * 2
    for share in (1, 0.5):
        with pytest.raises(UserError, match="visible"):
            slots(1, [], gpus_per_job=share)


def test_a_share_of_a_gpu_is_refused_where_it_would_be_ignored(tmp_path):
    for launcher in ("local", "slurm"):
        shown = sweep(tmp_path, "--command_launcher", launcher, "--gpus_per_job", 0.25)
        shown.refused("part of a GPU")
    for share in ("1.5", "-1", "nan", "0.001", "x"):
        sweep(tmp_path, "--gpus_per_job", share).refused("neither a whole number")


OWN_UPDATE = """
from domainbed_icrm.methods.icrm import ICRM

class Doubled(ICRM):
    def update(self, minibatches, unlabeled=None):
        return super().update([(2 * x, y) for x, y in minibatches])

@hookimpl
def domainbed_algorithms():
    return [AlgorithmEntry("Doubled", Doubled, extends="ICRM")]
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(["SmoothICRM", "ERM", "Doubled"], 3))
def test_two_gloo_processes_match_one(name, tmp_path, monkeypatch):
    write_plugin(tmp_path, "doubled", OWN_UPDATE)
    write_plugin(tmp_path, "smooth", "from smooth_icrm.plugin import *")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples" / "smooth_icrm"))
    monkeypatch.syspath_prepend(tmp_path)
    with example("smooth_icrm", monkeypatch), plugged_in(importlib.import_module("doubled")):
        check_two_processes_match_one(name, tmp_path)


# A thread of Gloo's that outlives Python now and then aborts a process whose job is done.
LISTS_THREADS = """
import atexit
from pathlib import Path
from domainbed_icrm.cli.main import main

tasks = Path("/proc/self/task")
atexit.register(lambda: print([file.read_text() for file in tasks.glob("*/comm")]))
raise SystemExit(main())
"""


def check_two_processes_match_one(name, tmp_path):
    # Five sequences: the shares are uneven, and so are ICRM's numbers of passes.
    chosen = {"envs_per_step": 5, "batch_size": 7, "sequences_per_pass": 1}
    train(tmp_path / "one", name, steps=8, **chosen).ok()
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = ["--algorithm", name, "--dataset", "GaussianShift", "--steps", 8, "--output_dir", "two"]
    job += ["--hparams", tiny(**chosen), "--device", "cpu"]
    env = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    (tmp_path / "command.py").write_text(LISTS_THREADS)
    shown = python(*torchrun, "command.py", "train", *job, cwd=tmp_path, env=env).ok()
    assert "pt_gloo" not in shown.out
    one, two = (tmp_path / folder for folder in ("one", "two"))
    assert "cpu x 2" in (two / "out.txt").read_text()
    assert [r["loss"] for r in records(two)] == pytest.approx([r["loss"] for r in records(one)])
    weights = [icrm.load(folder, "last").state_dict() for folder in (one, two)]
    for key, tensor in (item for state in weights for item in state.items()):
        if key.endswith("c_attn.bias"):  # The keys' bias has no effect, so Adam follows noise.
            tensor.view(3, -1)[1] = 0
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)
