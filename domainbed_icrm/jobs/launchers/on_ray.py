"""Jobs as Ray tasks, on an existing cluster or on a private one on this machine."""

import os
import signal
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from joblib import cpu_count
from tqdm import tqdm

from domainbed_icrm.errors import UserError, import_extra
from domainbed_icrm.jobs.folder import BUSY
from domainbed_icrm.jobs.launchers.local import DEFAULTS, LaunchOptions, RemoteCommand

#: How often a job is started again, from its resume point, after losing its node.
RETRIES = 10
#: A retry may find the lost node's process still saving.
BUSY_RETRIES, BUSY_SECONDS = 2, 5
#: Statuses. Windows has only the last of these signals.
ENDED_FROM_OUTSIDE = {128 + signal.SIGTERM} | {
    -getattr(signal, name, signal.SIGTERM) for name in ("SIGHUP", "SIGKILL", "SIGTERM")
}


@contextmanager
def private_cluster_settings() -> Iterator[None]:
    """A Ray that is imported and started under these stays on loopback and contacts nobody.

    Even with usage statistics off, Ray asks the clouds' metadata addresses where it is running,
    unless it finds a bootstrap file in its home folder.
    """
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        user_site = {
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))
        }
        with mock.patch.dict(os.environ, quiet | user_site, HOME=home):
            yield


def launch(commands: Sequence[str], options: LaunchOptions = DEFAULTS) -> None:
    jobs = [RemoteCommand(command) for command in commands]
    if address := options.ray_address or os.environ.get("RAY_ADDRESS"):
        return _run_on(jobs, options, address=address)
    with private_cluster_settings():
        _run_on(jobs, options, address="local", include_dashboard=False, num_cpus=cpu_count())


def _run_on(jobs: Sequence[RemoteCommand], options: LaunchOptions, **cluster: Any) -> None:
    ray = import_extra("ray", "ray")
    try:
        ray.init(**cluster, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot reach Ray at {cluster['address']}: {error}") from error
    try:
        has_gpus = bool(ray.cluster_resources().get("GPU"))
        gpus = int(has_gpus) if options.gpus_per_job is None else options.gpus_per_job
        threads = options.threads_per_job or 1
        _check_fit(ray.nodes(), threads, gpus)
        retry = {"max_retries": RETRIES, "retry_exceptions": [InterruptedError]}
        task = ray.remote(num_cpus=threads, num_gpus=gpus, **retry)(_run_one)
        queue, running = deque(jobs), list[Any]()
        with tqdm(total=len(jobs), unit="job", disable=None) as bar:
            while queue or running:
                while queue and len(running) < (options.max_parallel or len(jobs)):
                    running.append(task.remote(queue.popleft(), threads))
                (finished,), running = ray.wait(running)
                try:
                    ray.get(finished)
                except ray.exceptions.RayError as error:  # The sweep names the unfinished job.
                    bar.write(f"Ray could not run a job: {error}")
                bar.update()
    finally:
        ray.shutdown()


def _check_fit(nodes: Sequence[dict[str, Any]], cpus: int, gpus: float) -> None:
    """Ray would wait for ever. A cluster without worker nodes may be about to scale up."""
    sizes = [node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("CPU")]
    if sizes and not any(size["CPU"] >= cpus and size.get("GPU", 0) >= gpus for size in sizes):
        raise UserError(
            f"No Ray node has {cpus} CPUs and {gpus} GPUs. "
            "Lower --threads_per_job or --gpus_per_job."
        )


def _run_one(job: RemoteCommand, threads: int) -> None:
    for _ in range(BUSY_RETRIES):
        status = job.start(threads).wait()
        if status in ENDED_FROM_OUTSIDE:
            # A node that is going down may end the job before it ends this task.
            raise InterruptedError(f"the job was ended by a signal (status {status})")
        if status != BUSY:
            return
        time.sleep(BUSY_SECONDS)
