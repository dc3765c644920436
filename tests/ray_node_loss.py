"""Runs a sweep on two Ray nodes on loopback, and kills one in the middle of its job.

Run as a script, with the sweep's folder and then its flags: Ray reads its settings on import.
"""

import sys
import threading
import time
from pathlib import Path

from domainbed_icrm.cli.main import main
from domainbed_icrm.run.launchers.on_ray import private_cluster_settings


def kill_when_both_jobs_run(cluster, node, folder):
    while len(list(folder.glob("*/resume.pt"))) < 2:
        time.sleep(0.01)
    cluster.remove_node(node, allow_graceful=False)
    print("killed a node", flush=True)


if __name__ == "__main__":
    with private_cluster_settings():
        from ray.cluster_utils import Cluster

        small = {"num_cpus": 1, "object_store_memory": 80 * 2**20}
        cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
        try:
            assert cluster.address.startswith("127.")
            node = cluster.add_node(**small)
            watch = (cluster, node, Path(sys.argv[1]))
            threading.Thread(target=kill_when_both_jobs_run, args=watch, daemon=True).start()
            status = main(["sweep", "launch", *sys.argv[2:], "--ray_address", cluster.address])
        finally:
            cluster.shutdown()
    sys.exit(status)
