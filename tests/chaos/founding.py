"""Three real nodes with `--expect 3` start at once behind one name, while they are killed and cut off."""

import shutil
import time
from contextlib import ExitStack, suppress
from random import Random

import httpx

from tests.support.names import own_names
from tests.support.processes import Cluster, free_port

IPS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
NOWHERE = ["127.0.0.5"]
FAULTY_S = 3.0


def found_under_faults(root, seed, missing):
    """Returns the ids of all clusters that a node has shown, and the faults."""
    rng, cluster, port = Random(seed), Cluster(root, 3, ["--expect", 3]), free_port()
    ids, faults, losses_left = set(), [], 1
    with ExitStack() as stack:
        stack.callback(cluster.close)
        names = {
            node: stack.enter_context(own_names(root / f"{node.name}.names", missing)) for node in cluster
        }
        ips = dict(zip(cluster, IPS, strict=True))

        def show(node, reached):
            """A node that is cut off is missing behind the shared name, and its own name leads nowhere."""
            own = {f"{it.name}.test": [ip] if it in reached else NOWHERE for it, ip in ips.items()}
            names[node].set({"kv.test": [ips[it] for it in reached], **own})

        for node in rng.sample(cluster.nodes, 3):
            node.address, node.join, node.command = (
                f"{ips[node]}:{port}",
                [f"kv.test:{port}"],
                names[node].command,
            )
            node.flags += ["--advertise", f"{node.name}.test:{port}"]
            show(node, [it for it in cluster if it is node or rng.random() < 0.7])
            node.start()
        ends_at = time.monotonic() + FAULTY_S
        while time.monotonic() < ends_at:
            time.sleep(rng.expovariate(5))
            ids |= _cluster_ids(cluster)
            node, fault = (
                rng.choice(cluster.nodes),
                rng.choice(["kill", "freeze", "cut", "heal", "heal", "empty"]),
            )
            faults.append(fault)
            if fault in ("cut", "heal"):
                show(node, [it for it in cluster if it is node or fault == "heal" or rng.random() < 0.5])
            elif fault == "freeze":
                node.freeze()
                time.sleep(0.3 * rng.random())
                node.thaw()
            else:
                node.kill()
                if fault == "empty" and losses_left:
                    losses_left -= 1
                    shutil.rmtree(node.directory, ignore_errors=True)
                node.start()
        for node in cluster:
            show(node, cluster.nodes)
        cluster.wait_settled()
        return ids | _cluster_ids(cluster), faults


def _cluster_ids(cluster):
    ids = set()
    for node in cluster:
        with suppress(httpx.TransportError):
            ids.add(node.http.get("/v1/status", timeout=0.3).json()["cluster_id"])
    return ids - {None}
