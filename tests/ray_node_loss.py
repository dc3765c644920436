"""Runs a sweep on two Ray nodes on loopback, and kills one in the middle of its job.

Run as a script, with the sweep's flags: Ray reads its settings on import. Needs Linux.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

from domainbed_icrm.cli.main import main
from domainbed_icrm.jobs.launchers.on_ray import private_cluster_settings


def descendants(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield child
            yield from descendants(child)


def job_under_way(node):
    with contextlib.suppress(OSError):  # A process ended during the look.
        for pid in descendants(node.all_processes["raylet"][0].process.pid):
            words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
            if "--output_dir" in words:
                folder = Path(words[words.index("--output_dir") + 1])
                return int(pid) if (folder / "resume.pt").exists() else None
    return None


def kill_in_mid_job(cluster, node):
    while not (job := job_under_way(node)):
        time.sleep(0.05)
    os.kill(job, signal.SIGSTOP)  # Or it might finish while its node goes down.
    print("killing a node", flush=True)
    try:
        cluster.remove_node(node, allow_graceful=False)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(job, signal.SIGKILL)


if __name__ == "__main__":
    with private_cluster_settings():
        from ray.cluster_utils import Cluster

        small = {"num_cpus": 1, "object_store_memory": 80 * 2**20}
        cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
        try:
            assert cluster.address.startswith("127.")
            watch = (cluster, cluster.add_node(**small))
            threading.Thread(target=kill_in_mid_job, args=watch, daemon=True).start()
            status = main(["sweep", "launch", *sys.argv[1:], "--ray_address", cluster.address])
        finally:
            cluster.shutdown()
    sys.exit(status)
