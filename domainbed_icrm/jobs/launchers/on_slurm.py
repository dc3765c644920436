"""Jobs as Slurm arrays, through submitit."""

import getpass
import json
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from domainbed_icrm.errors import UserError, import_extra
from domainbed_icrm.jobs.launchers.local import DEFAULTS, LaunchOptions, RemoteCommand
from domainbed_icrm.runtime.files import read_versioned, write_text

FORMAT = 1
SUBMITTED = "submitted.json"
DEFAULT_MINUTES = 24 * 60
#: How often a job that reaches its time limit goes back into the queue.
TIME_LIMIT_REQUEUES = 20
POLL_SECONDS, QUEUE_POLL_SECONDS = 2, 30
#: Longer than Slurm's usual wait between SIGTERM and SIGKILL.
LINGER_SECONDS = 120


def job_of(command: str) -> str:
    """The name of its folder, which flags such as --workers do not change."""
    words = shlex.split(command)
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, _, attached = word.partition("=")
        if flag == "--output_dir":
            return Path(attached or following).name
    return command


def in_queue() -> set[str]:
    """The ids of this user's waiting and running jobs."""
    asking = ["squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    try:
        return set(subprocess.check_output(asking, stderr=subprocess.PIPE, text=True).split())
    except (OSError, subprocess.CalledProcessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip()
        raise UserError(f"Cannot ask squeue which jobs are in the queue: {cause}") from error


def submitted(logs: Path) -> dict[str, str]:
    """Each job's latest id."""
    path = logs / SUBMITTED
    ids = read_versioned(path, FORMAT).get("ids")
    if path.exists() and not isinstance(ids, dict):
        raise UserError(f"{path} is damaged. Delete it once none of its jobs is queued.")
    return ids or {}


class SlurmTask:
    """One job. submitit calls `checkpoint` at pre-emption or the time limit, and requeues."""

    def __init__(self, job: RemoteCommand, threads: int | None) -> None:
        self.job, self.threads = job, threads

    def __call__(self) -> int:
        self.process = self.job.start(self.threads)
        while self.process.poll() is None:  # Not `wait`: `checkpoint` runs in a signal handler.
            time.sleep(0.2)
        if self.process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM):
            time.sleep(LINGER_SECONDS)  # To end now would tell Slurm that the job is complete.
        return self.process.returncode

    def checkpoint(self) -> Any:
        self.process.terminate()
        self.process.wait()
        submitit = import_extra("submitit", "slurm")
        return submitit.helpers.DelayedSubmission(SlurmTask(self.job, self.threads))


def launch(commands: Sequence[str], options: LaunchOptions = DEFAULTS) -> None:
    submitit = import_extra("submitit", "slurm")
    if not shutil.which("sbatch"):
        raise UserError("sbatch is not on PATH. Launch from a machine that can submit to Slurm.")
    logs = options.output_dir.resolve() / "slurm_logs"
    if "%" in str(logs) or '"' in str(logs):
        raise UserError(
            f'Slurm gives % and " a meaning in log paths; choose a folder without: {logs}'
        )
    executor = submitit.SlurmExecutor(logs, max_num_timeout=TIME_LIMIT_REQUEUES)
    parameters = {
        "job_name": "domainbed",
        "time": DEFAULT_MINUTES,
        "cpus_per_task": options.threads_per_job,
        "gpus_per_node": options.gpus_per_job or None,
    }
    try:
        given = {name: value for name, value in parameters.items() if value is not None}
        executor.update_parameters(**given | options.slurm_options)
    except (ValueError, TypeError, NameError) as error:
        raise UserError(f"--slurm_options: {error}") from error
    ids = submitted(logs)
    queued = in_queue() if ids else set()
    new = [command for command in commands if ids.get(job_of(command)) not in queued]
    if len(new) < len(commands):
        print(f"{len(commands) - len(new)} jobs are still in the queue, and are left there.")
    try:
        run_arrays(executor, new, options)
    except submitit.core.utils.FailedJobError as error:
        raise UserError(
            f"Slurm refused the jobs: {error} Any that it took go on. If an array was too large, "
            "lower --slurm_array_size."
        ) from error
    earlier = queued.intersection(map(ids.get, map(job_of, commands)))
    while earlier and earlier & in_queue():
        time.sleep(QUEUE_POLL_SECONDS)


def run_arrays(executor: Any, commands: Sequence[str], options: LaunchOptions = DEFAULTS) -> None:
    """Submit every array, then wait. If the wait is interrupted, the jobs go on."""
    size, threads = options.slurm_array_size, options.threads_per_job
    latest = submitted(executor.folder)
    arrays = [commands[start : start + size] for start in range(0, len(commands), size)]
    limit = options.slurm_options.get("array_parallelism", options.max_parallel)
    jobs: list[Any] = []
    ids: list[str] = []
    for number, array in enumerate(arrays):
        if limit:  # Slurm limits each array by itself, so they share it, or take turns.
            lanes = min(limit, len(arrays))
            executor.update_parameters(
                array_parallelism=(limit + lanes - 1 - number % lanes) // lanes
            )
            if number >= lanes:
                executor.update_parameters(dependency=f"afterany:{ids[number - lanes]}")
        with executor.batch():
            own = [executor.submit(SlurmTask(RemoteCommand(c), threads)) for c in array]
        latest |= {job_of(c): job.job_id for c, job in zip(array, own, strict=True)}
        write_text(executor.folder / SUBMITTED, json.dumps({"format": FORMAT, "ids": latest}))
        jobs += own
        ids.append(own[0].job_id.partition("_")[0])
        print(f"Submitted {len(own)} jobs as {ids[-1]}.", flush=True)
    with tqdm(total=len(jobs), unit="job", disable=None) as bar:
        while jobs:
            time.sleep(POLL_SECONDS)
            unfinished = [job for job in jobs if not job.done()]
            bar.update(len(jobs) - len(unfinished))
            jobs = unfinished
