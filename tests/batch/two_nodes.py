"""two_nodes.py actor|node ARGUMENTS: runs tallow on two local Ray nodes, and kills a part of them midway."""

import subprocess
import sys
import time
from pathlib import Path

from tallow.batch.cluster import kept_to_loopback


def actors_of(node):
    import psutil

    workers = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
    return [worker for worker in workers if "MapWorker" in " ".join(worker.cmdline())]


def is_working(actor):
    """Whether it has mapped generated code."""
    return any((each.path, each.perms) == ("[anon]", "r-xp") for each in actor.memory_maps(grouped=False))


def main(victim, *arguments):
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 2, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        second = cluster.add_node(**node)
        job = subprocess.Popen([sys.executable, "-m", "tallow", *arguments, "--ray", cluster.address])
        while not (any(Path("out").glob("[!.]*")) and any(map(is_working, actors_of(second)))):
            assert job.poll() is None, "the job ended before the second node worked"
            time.sleep(0.05)
        for actor in actors_of(second):
            actor.kill()
        if victim == "node":
            cluster.remove_node(second, allow_graceful=False)
        at_the_kill = len(list(Path("out").iterdir()))
        assert job.wait() == 0
        assert at_the_kill < len(list(Path("out").iterdir())), "the kill came too late"
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    with kept_to_loopback():
        main(*sys.argv[1:])
