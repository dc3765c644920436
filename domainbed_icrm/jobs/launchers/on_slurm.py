"""Jobs as Slurm arrays, through submitit."""

import shutil
import signal
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from domainbed_icrm.errors import UserError, import_extra
from domainbed_icrm.jobs.launchers.options import DEFAULTS, LaunchOptions
from domainbed_icrm.jobs.launchers.remote import RemoteCommand

#: Slurm's default MaxArraySize is 1001. A longer sweep goes as one array after another.
ARRAY_SIZE = 1000
DEFAULT_MINUTES = 24 * 60
#: How often a job that reaches its time limit goes back into the queue.
TIME_LIMIT_REQUEUES = 20
POLL_SECONDS = 2
#: Longer than Slurm's usual wait between SIGTERM and SIGKILL.
LINGER_SECONDS = 120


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
        "array_parallelism": options.max_parallel,
        "cpus_per_task": options.threads_per_job,
        "gpus_per_node": options.gpus_per_job or None,
    }
    try:
        given = {name: value for name, value in parameters.items() if value is not None}
        executor.update_parameters(**given | options.slurm_options)
    except (ValueError, TypeError, NameError) as error:
        raise UserError(f"--slurm_options: {error}") from error
    try:
        run_arrays(executor, commands, options.threads_per_job)
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the jobs: {error}") from error


def run_arrays(executor: Any, commands: Sequence[str], threads: int | None) -> None:
    """Submit and wait. If the wait is interrupted, the submitted jobs go on."""
    tasks = [SlurmTask(RemoteCommand(command), threads) for command in commands]
    with tqdm(total=len(tasks), unit="job", disable=None) as bar:
        for start in range(0, len(tasks), ARRAY_SIZE):
            with executor.batch():
                jobs = [executor.submit(task) for task in tasks[start : start + ARRAY_SIZE]]
            bar.write(f"Submitted {len(jobs)} jobs as {jobs[0].job_id.partition('_')[0]}.")
            while jobs:
                time.sleep(POLL_SECONDS)
                unfinished = [job for job in jobs if not job.done()]
                bar.update(len(jobs) - len(unfinished))
                jobs = unfinished
