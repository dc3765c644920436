"""Slurm's arrays, against an `sbatch` and a `squeue` that only take notes."""

import os
import re
from types import SimpleNamespace

import pytest

from domainbed_icrm.jobs.launchers import on_slurm
from tests.helpers import sweep

pytest.importorskip("submitit")

SBATCH = """#!/bin/sh
n=$(( $(ls {folder}/*.sh 2>/dev/null | wc -l) + 1 ))
cp "$1" {folder}/$n.sh
echo "Submitted batch job $n"
"""


class WaitingError(Exception):
    pass


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Launches a sweep of 6 jobs up to its first wait, and gives each new array's script."""
    folder = tmp_path / "bin"
    folder.mkdir()
    programs = {"sbatch": SBATCH, "squeue": "#!/bin/sh\ncat {folder}/queue", "srun": "#!/bin/sh"}
    for name, text in programs.items():
        (folder / name).write_text(text.format(folder=folder))
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def wait(_):
        raise WaitingError

    monkeypatch.setattr(on_slurm, "time", SimpleNamespace(sleep=wait))

    def launch(*flags, queue=""):
        (folder / "queue").write_text(queue)
        before = set(folder.glob("*.sh"))
        with pytest.raises(WaitingError):
            sweep(tmp_path / "out", "--command_launcher", "slurm", "--n_trials", 3, *flags).ok()
        return [path.read_text() for path in sorted(set(folder.glob("*.sh")) - before)]

    return launch


def option(script, name):
    found = re.search(rf"--{name}=(\S+)", script)
    return found and found[1]


def test_all_arrays_are_submitted_at_once_and_queued_jobs_not_again(slurm):
    arrays = slurm("--slurm_array_size", 4)
    assert [option(script, "array").partition("%")[0] for script in arrays] == ["0-3", "0-1"]
    [again] = slurm("--workers", 0, queue="1_0\n1_1\n1_3\n77_2\n")
    assert option(again, "array").partition("%")[0] == "0-2"
    assert slurm(queue="1_0 1_1 1_3 3_0 3_1 3_2") == []


def test_arrays_share_the_limit_on_parallel_jobs(slurm):
    arrays = slurm("--slurm_array_size", 2, "--max_parallel", 2)
    assert [option(script, "array") for script in arrays] == ["0-1%1"] * 3
    assert [option(script, "dependency") for script in arrays] == [None, None, "afterany:1"]


def test_a_damaged_list_of_submitted_jobs_is_refused(slurm, tmp_path):
    slurm()
    (tmp_path / "out/slurm_logs/submitted.json").write_text("{")
    sweep(tmp_path / "out", "--command_launcher", "slurm").refused("submitted.json", "Delete it")


def test_no_file_of_a_submission_holds_a_token(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    assert slurm()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {".pkl", ".sh"} <= {path.suffix for path in files}
    assert not [path for path in files if b"hf_made_up" in path.read_bytes()]
