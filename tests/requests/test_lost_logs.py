"""When lost change logs end a watch and when they do not, in the simulator."""

import asyncio

import pytest

from kvstore.model.grants import EVERYTHING
from kvstore.model.problems import CursorExpired
from tests.simulation.world import STRICT, scenario


async def watch_without(world, via, absent):
    """A watch that begins while some members are down, and goes on once they are back."""
    seen = []

    async def follow(node):
        async for update in node.service.watch(EVERYTHING, "seen/", heartbeat_s=1):
            seen.extend(event.key for event in update.events)

    for machine in absent:
        machine.lose_power()
    watch = asyncio.ensure_future(via.call(follow))
    await asyncio.sleep(1)
    for machine in absent:
        machine.start()
    await world.settle()
    return watch, seen


@scenario(seeds=2)
async def test_a_watch_with_a_lost_log_outlasts_an_outage_and_the_replacement_of_another_member(world):
    via, late, _, _ = await world.found(4, "abcd")
    watch, seen = await watch_without(world, via, [late])
    for name in ("n3", "n4"):
        world.machine("e" + name).start()
        await world.settle()
        next(machine for machine in world.machines if machine.name == name).lose_power()
        await asyncio.sleep(5)
        await via.admin("remove", [name])
        await world.settle()
        await via.put(f"seen/{name}", b"v", quorum=STRICT)
    await world.until(lambda: watch.done() or b"seen/n4" in seen)
    assert not watch.done(), watch.result()
    assert set(seen) == {b"seen/n3", b"seen/n4"}


@scenario(rebalance_rate=1000)
async def test_a_watch_ends_as_soon_as_two_lost_logs_come_to_share_an_arc(world):
    one, via, leaver, other = await world.found(4)
    await asyncio.gather(*(via.put(f"ballast/{index}", bytes(1000)) for index in range(100)))
    watch, _ = await watch_without(world, via, [one, other])
    assert not watch.done()
    await via.admin("leave", leaver.name, force=True)
    await world.until(watch.done)
    assert via.topology.move
    with pytest.raises(CursorExpired):
        watch.result()
