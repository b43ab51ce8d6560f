"""kvstore, with its default settings."""

import base64
import os
import subprocess
from contextlib import contextmanager
from random import Random

from benchmarks import datasets
from benchmarks.load import System
from benchmarks.machine import BenchmarkError, scratch
from tests.support.processes import Cluster

FILL_BYTES = 1 << 20


def filling(keys, value_bytes, per_batch):
    """Batches of keys with their values in base64."""
    rng, step = Random(keys), max(1, min(per_batch, FILL_BYTES // value_bytes))
    for first in range(0, keys, step):
        yield [
            (datasets.key_name(index), base64.b64encode(rng.randbytes(value_bytes)).decode())
            for index in range(first, min(keys, first + step))
        ]


class Nodes(System):
    def __init__(self, cluster):
        self.cluster = cluster
        ports = [int(node.address.rpartition(":")[2]) for node in cluster.nodes]
        super().__init__(cluster.root, ports, [node.process.pid for node in cluster.nodes])

    def fill(self, keys, value_bytes):
        for batch in filling(keys, value_bytes, 1000):
            ops = [{"op": "put", "key": key, "value": value} for key, value in batch]
            answer = self.cluster[0].http.post("/v1/batch", json={"ops": ops}).raise_for_status()
            if failed := [result for result in answer.json()["results"] if result["status"] != 204]:
                raise BenchmarkError(f"kvstore refused a write while it was filled: {failed[0]}")

    def sent_bytes(self, methods):
        return sum(
            node.metric(f'kvstore_peer_sent_bytes_total{{method="{method}"}}')
            for node in self.cluster.nodes
            for method in methods
        )


@contextmanager
def nodes(size=3, flags=(), **options):
    with scratch() as root, Cluster(root, size, flags, **options) as cluster:
        yield Nodes(cluster)


@contextmanager
def capped_nodes(image, **options):
    """Each in a container, where the kernel kills it if it needs more than 1 GiB."""
    with scratch() as root:
        cluster, containers = Cluster(root, **options), []
        for node in cluster:
            containers.append(f"kvstore-bench-{os.getpid()}-{node.name}")
            node.command = ["docker", "run", "--name", containers[-1], "--memory=1g", "--memory-swap=1g"]
            node.command += ["--network=host", f"--user={os.getuid()}", f"--volume={root}:{root}", image]
        try:
            with cluster:
                system = Nodes(cluster)
                pids = subprocess.check_output(["docker", "inspect", "--format={{.State.Pid}}", *containers])
                system.pids = list(map(int, pids.split()))
                yield system
        finally:
            subprocess.run(["docker", "rm", "--force", *containers], capture_output=True)


@contextmanager
def nodes_holding(keys, cache):
    """Three nodes that each hold every key of a data set."""
    with cloned(source := datasets.dataset(cache, keys)) as cluster:
        if (held := {node.metric("kvstore_keys") for node in cluster.nodes}) != {keys}:
            raise BenchmarkError(f"the nodes hold {held} keys, not {keys}; delete {source}")
        yield Nodes(cluster)


@contextmanager
def cloned(source):
    with scratch(source.parent) as root:  # Hard links cannot cross file systems.
        cluster = Cluster(root, 3)
        for node in cluster.nodes:
            datasets.clone(source, node.directory)
        with cluster:
            yield cluster
