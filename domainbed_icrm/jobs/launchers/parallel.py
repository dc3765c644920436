"""A pool of jobs on this machine. Each is forked from a server that has done the imports."""

import importlib
import math
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from joblib import cpu_count
from tqdm import tqdm

from domainbed_icrm.errors import SignalledError, UserError
from domainbed_icrm.jobs.launchers.local import DEFAULTS, POLL_SECONDS, LaunchOptions, argv_of
from domainbed_icrm.jobs.sweep import TRAIN
from domainbed_icrm.runtime.process import StopSignal

CAN_FORK = sys.platform == "linux"


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in listed.split(",") if name.strip()]
        return [] if "-1" in names else names
    import torch

    return [str(index) for index in range(torch.cuda.device_count())]


def plan_slots(
    n_jobs: int, gpus: Sequence[str], cores: int, options: LaunchOptions
) -> list[dict[str, str]]:
    """The environment variables of each place in the pool."""
    per_job = (1 if gpus else 0) if options.gpus_per_job is None else options.gpus_per_job
    if per_job > len(gpus):
        raise UserError(f"--gpus_per_job is {per_job}, but {len(gpus)} GPUs are visible.")
    cards, jobs_per_card = math.ceil(per_job), int(1 / per_job) if 0 < per_job < 1 else 1
    groups = [gpus[i * cards : (i + 1) * cards] for i in range(len(gpus) // (cards or 1))]
    natural = (
        len(groups) * jobs_per_card if per_job else max(1, cores // (options.threads_per_job or 1))
    )
    count = min(n_jobs, options.max_parallel or natural)
    threads = str(options.threads_per_job or max(1, cores // max(1, count)))
    return [
        {
            "OMP_NUM_THREADS": threads,
            "CUDA_VISIBLE_DEVICES": ",".join(groups[slot % len(groups)]) if per_job else "",
        }
        for slot in range(count)
    ]


def launch(commands: Sequence[str], options: LaunchOptions = DEFAULTS) -> None:
    # Windows cannot fork, and on macOS a child crashes if its parent has touched the GPU.
    context: Any = multiprocessing.get_context("forkserver" if CAN_FORK else "spawn")
    context.set_forkserver_preload(["domainbed_icrm.jobs.launchers.preload"])
    free = plan_slots(len(commands), visible_gpus(), cpu_count(), options)
    queue = deque(commands)
    running: dict[BaseProcess, dict[str, str]] = {}
    with StopSignal() as stop, tqdm(total=len(commands), unit="job", disable=None) as bar:
        try:
            while (queue or running) and not stop.received():
                while queue and free:
                    slot = free.pop()
                    job = context.Process(target=_run, args=(queue.popleft(), os.environ | slot))
                    job.start()
                    running[job] = slot
                wait([job.sentinel for job in running], POLL_SECONDS)
                for job in [job for job in running if not job.is_alive()]:
                    free.append(running.pop(job))
                    bar.update()
        finally:
            for job in running:
                job.terminate()  # It saves first.
            for job in running:
                job.join()
        if stop.received():
            raise SignalledError(stop.number)


def _run(command: str, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    argv = argv_of(command)
    if tuple(argv[1:4]) != TRAIN:
        os.execvp(argv[0], argv)
    # The job's output is in its own out.txt and err.txt; on one screen it would be a jumble.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    threads = ["--threads", environment["OMP_NUM_THREADS"]]
    sys.exit(importlib.import_module("domainbed_icrm.cli.main").main([*argv[3:], *threads]))
