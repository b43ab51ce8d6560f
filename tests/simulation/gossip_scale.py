"""How fast news spreads, and what gossip costs: `python -m tests.simulation.gossip_scale`."""

import asyncio
import logging
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from cluster.membership.gossip import ROUND_S
from cluster.placement import changes
from cluster.rpc.frames import parse_frame
from kvstore.admin.monitor import INTERVAL_S, INTERVAL_S_EACH
from tests.simulation.world import World

IDLE_S = 3


class Figures(NamedTuple):
    rumour_rounds: float  # Until all know a member's new address.
    epoch_rounds: float  # Until all have a topology that one node alone had.
    idle_bytes_per_s: float  # Sent by the average node.


def measure(size, seed=0):
    world = World(seed, vnodes=1)
    return world.run(_measure(world, size))


def idle_messages_per_s(size):
    """The average member's calls and replies, and their bytes, with all its background work running."""
    world = World(0, vnodes=8)
    return world.run(_count_messages(world, size))


async def _count_messages(world, size):
    for machine in await _founded(world, size):
        machine.loop.call_soon(machine.node.tasks.every, INTERVAL_S, machine.node.warning_monitor.run)
    await asyncio.sleep(period_s := INTERVAL_S + INTERVAL_S_EACH * size)
    sizes = []
    world.network.intercept = lambda _, __, frame: sizes.append((len(parse_frame(frame)[1]), len(frame)))
    await asyncio.sleep(seconds := period_s * ceil(30 / period_s))
    return [sum(column) / seconds / size for column in zip(*sizes, strict=True)]


async def _founded(world, size):
    nodes = []
    for index in range(size):
        nodes.append(world.machine("abc"[index % 3], join=("nobody:1",)).start())
        await asyncio.sleep(ROUND_S / size)
    # Handing out the first topology spares every founder a handshake with every other.
    topology = changes.found([node.node.membership.me for node in nodes], 3, world.rng)
    for node in nodes:
        await node.call(lambda running: _adopt(running, topology))
    await asyncio.sleep(2 * IDLE_S)
    return nodes


async def _measure(world, size):
    nodes = await _founded(world, size)
    sent = sum(node.port.bytes_sent for node in nodes)
    await asyncio.sleep(IDLE_S)
    idle_bytes_per_s = (sum(node.port.bytes_sent for node in nodes) - sent) / IDLE_S / size

    moved = nodes[0].restart(address="elsewhere:1", join=())
    rumour_s = await world.until(
        lambda: all(node.node.membership.address_of(moved.id) == moved.address for node in nodes),
        step_s=0.025,
    )
    await nodes[1].call(lambda running: _adopt(running, replace(nodes[1].topology, epoch=2)))
    epoch_s = await world.until(lambda: all(node.topology.epoch == 2 for node in nodes), step_s=0.025)
    return Figures(rumour_s / ROUND_S, epoch_s / ROUND_S, idle_bytes_per_s)


async def _adopt(node, topology):
    node.membership.adopt(topology)


if __name__ == "__main__":
    logging.disable()
    for size in (20, 200):
        rumour, epoch, _ = map(max, zip(*(measure(size, seed) for seed in range(3)), strict=True))
        print(f"{size} nodes: rumour {rumour:.1f} rounds, epoch {epoch:.1f} rounds")
        print(
            "an idle one sends {:.1f} messages and {:,.0f} bytes a second".format(*idle_messages_per_s(size))
        )
