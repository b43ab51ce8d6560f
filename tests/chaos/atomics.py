"""Atomic operations and locks on real processes, while nodes and holders are killed and frozen."""

import asyncio
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from random import Random

from tests.chaos.requests import Failed, perform_atomic, session
from tests.support.linearizability import AtomicHistory
from tests.support.processes import wait_until

CLIENTS = 6
TTL_S = 3
HOLDERS = 5

# Each line has a token, and a time at which `lost` was still false.
HOLDER = f"""
import random, sys, time, kvstore
client = kvstore.Client(sys.argv[1])
while True:
    with client.lock("contended", ttl={TTL_S}, wait=None) as lease:
        for _ in range(random.choice([5, 20, 100])):
            now = time.monotonic()
            if lease.lost:
                break
            print(lease.token, now, flush=True)
            time.sleep(0.01)
    time.sleep(0.2)
"""


@dataclass
class Beside:
    calls: int
    slowest_s: float
    open_after_s: list  # For each write that was left open: how long after the fault it began.
    violations: list


def beside_a_silent_owner(cluster, fault, seconds):
    """The first node owns every key, and runs the operations on a third of them."""
    victim, *others = cluster
    history, rng, times_s = AtomicHistory(time.monotonic), Random(0), []

    async def client(http, until):
        while time.monotonic() < until:
            call = history.begin("increment", f"{fault}/{len(times_s) // 100}/{rng.randrange(10)}")
            with suppress(Failed):
                await perform_atomic(http, rng.choice(others).url, history, call)
            times_s.append(time.monotonic() - call.start)
            await asyncio.sleep(0.005)

    async def run():
        async with session() as http:
            clients = asyncio.gather(
                *(client(http, time.monotonic() + 0.5 + seconds) for _ in range(CLIENTS))
            )
            await asyncio.sleep(0.5)
            getattr(victim, fault)()
            struck_at = time.monotonic()
            await clients
        return struck_at

    struck_at = asyncio.run(run())
    victim.thaw() if fault == "freeze" else victim.start()
    cluster.wait_settled()
    open_after_s = [call.start - struck_at for call in history.calls if call.end == inf]
    refused = ["unavailable: a call was refused"] * (len(history.calls) < len(times_s))
    return Beside(len(times_s), max(times_s), open_after_s, history.violations() + refused)


@dataclass
class Contended:
    grants: int
    faults: Counter
    longest_gap_s: float
    violations: list


def contend_for_a_lock(cluster, seed, seconds):
    """Lasts at least until each kind of fault has struck."""
    rng, faults, holders = Random(seed), Counter(), {}
    urls = ",".join(node.url for node in cluster)

    def start_holder():
        path = cluster.root / f"holder-{len(holders)}"
        with path.open("w") as out:
            holders[path] = subprocess.Popen([sys.executable, "-c", HOLDER, urls], stdout=out)

    def held():
        """By token: the first and the last time at which it was not lost, and its holder."""
        spans = {}
        for path, process in holders.items():
            for line in path.read_text().split("\n")[:-1]:
                token, at = int(line.split()[0]), float(line.split()[1])
                first, _, holder = spans.get(token, (at, at, process))
                spans[token] = (first, at, process if holder is process else None)
        return spans

    def next_holder():
        count = len(held())
        wait_until(lambda: len(held()) > count, 60, "the next grant")
        return max(held().items())[1][2]

    def strike(kind):
        node, holder = rng.choice(cluster.nodes), next_holder()
        faults[kind] += 1
        match kind:
            case "holder killed":
                holder.kill()
                start_holder()
            case "holder frozen":
                holder.send_signal(signal.SIGSTOP)
                next_holder()
                holder.send_signal(signal.SIGCONT)
            case "node frozen":
                node.freeze()
                next_holder(), next_holder()
                node.thaw()
            case _:
                node.kill()
                next_holder()
                if kind == "node replaced":
                    node.empty()
                node.start().wait_ready()
        cluster.wait_settled()

    kinds = ["holder killed", "holder frozen", "node frozen", "node killed", "node replaced"]
    end = time.monotonic() + seconds
    try:
        for _ in range(HOLDERS):
            start_holder()
        while len(faults) < len(kinds) or time.monotonic() < end:
            for kind in rng.sample(kinds, len(kinds)):
                strike(kind)
        next_holder()
    finally:
        for process in holders.values():
            process.kill()
            process.wait()
    spans = sorted(held().items())
    violations = [f"shared: the token {token} was granted twice" for token, span in spans if not span[2]]
    gaps_s = {token: later[0] - earlier[1] for (_, earlier), (token, later) in pairwise(spans)}
    violations += [
        f"overlap: {token} was held before a lower one was lost" for token, s in gaps_s.items() if s <= 0
    ]
    return Contended(len(spans), faults, max(gaps_s.values()), violations)
