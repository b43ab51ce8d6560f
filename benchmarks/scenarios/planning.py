"""How long the event loop stands still while a join to a large ring is planned and adopted."""

import asyncio
import time
from random import Random
from typing import Annotated

import uvloop
from typer import Option

from benchmarks.options import Rounds
from benchmarks.report import Results, summary, table
from cluster.placement import changes
from cluster.placement.ring import Member
from cluster.placement.topology import Topology

TICK_S = 0.001


def planning(members: Annotated[int, Option(min=1, max=2000)] = 500, rounds: Rounds = 3):
    """The longest stall of the event loop while a join is planned."""
    results = Results("planning")
    founded = changes.found([_member(index) for index in range(members)], 3, Random(0))
    for seed in range(rounds):
        results.add("join", uvloop.run(_watch(founded, _member(members), Random(seed))))
    table(
        ["Members", "Seconds to plan", "Bytes of the topology"],
        [[members, results.spread("join", "seconds"), results.median("join", "bytes")]],
    )
    summary([("Longest stall in ms", max(results.values("join", "stall_ms")))])


def _member(index):
    return Member(id=index + 1, name=f"n{index}", zone="abc"[index % 3], address=f"n{index}:7001")


async def _watch(topology, joiner, rng):
    join = asyncio.create_task(_join(topology, joiner, rng))
    started = last = time.perf_counter()
    stall_s = 0
    while not join.done():
        await asyncio.sleep(TICK_S)
        now = time.perf_counter()
        stall_s, last = max(stall_s, now - last - TICK_S), now
    return {"stall_ms": stall_s * 1000, "seconds": last - started, "bytes": join.result()}


async def _join(topology, joiner, rng):
    """As in a node: edits run in a thread; encoding, decoding and the first look-up run on the loop."""
    joined = await asyncio.to_thread(changes.join, topology, joiner)
    encoded = (await asyncio.to_thread(changes.begin_move, joined, rng)).encode()
    for ring in Topology.decode(encoded).rings:
        ring.owners(0)
    return len(encoded)
