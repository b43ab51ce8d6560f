"""How soon a node that was away is whole, and what it costs to find that nothing differs."""

import time
from typing import Annotated

from typer import Option

from benchmarks.datasets import VALUE_BYTES
from benchmarks.machine import BUILD
from benchmarks.options import Cache, Keys, Rounds
from benchmarks.report import Results, summary, table
from benchmarks.systems.nodes import nodes, nodes_holding
from tests.support.processes import wait_until

WAYS = {"with hints": (), "by anti-entropy alone": ("--max-hints", "1")}
REPAIR_METHODS = ("root", "sums", "fetch")
HEAL_S_MAX = 600


def healing(
    writes: Annotated[int, Option(min=1, help="How many writes a node misses.")] = 100_000,
    rounds: Rounds = 1,
    keys: Keys = 1000,
    large_keys: Keys = 1_000_000,
    cache: Cache = BUILD,
):
    """Time for a node to catch up with no reads, and the bytes of a repair round between equal replicas."""
    results = Results("healing")
    for _ in range(rounds):
        for way, flags in WAYS.items():
            results.add(way, {"seconds": _catch_up_s(writes, flags)})
        for size, count in (("small", keys), ("large", large_keys)):
            results.add(size, {"bytes": _round_bytes(cache, count)})
    table(
        ["Keys", "Bytes of a round among three equal nodes"],
        [[keys, results.median("small", "bytes")], [large_keys, results.median("large", "bytes")]],
    )
    rows = [(f"Seconds to regain {writes:,} writes {way}", results.median(way, "seconds")) for way in WAYS]
    rows.append(("Bytes of a round, large over small", results.ratio("large", "small", "bytes")))
    summary(rows)


def _catch_up_s(writes, flags):
    """From the start of the process."""
    with nodes(3, flags) as system:
        absent = system.cluster[2]
        absent.kill()
        system.fill(writes, VALUE_BYTES)
        started = time.monotonic()
        absent.start()
        wait_until(lambda: absent.metric("kvstore_keys") == writes, HEAL_S_MAX, "the node to catch up")
        return time.monotonic() - started


def _round_bytes(cache, keys):
    """The least of three rounds, since a periodic round may fall within one."""
    with nodes_holding(keys, cache) as system:
        return min(_one_round(system) for _ in range(3))


def _one_round(system):
    node = system.cluster[0]

    def finished():
        return not any(member["repair"]["peers_left"] for member in node.status()["members"])

    wait_until(finished, what="earlier repairs to end")
    before = system.sent_bytes(REPAIR_METHODS)
    node.admin("repair").raise_for_status()
    wait_until(finished, what="the repair to end")
    return system.sent_bytes(REPAIR_METHODS) - before
