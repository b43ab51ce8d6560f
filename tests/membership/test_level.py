"""The feature level rises once every member has marked its directory, and never falls."""

import asyncio

from tests.simulation.world import scenario


def levels(nodes):
    return [(node.topology.level, node.disk.format) for node in nodes]


@scenario()
async def test_a_new_cluster_starts_at_the_highest_level_and_stays_there(world):
    nodes = await world.found(3)
    await nodes[0].put("k", b"v")
    joiner = world.machine("a", hold_level=True).start()
    await world.settle()
    assert levels([*nodes, joiner]) == [(3, 3)] * 4


@scenario()
async def test_one_member_holds_the_level_down_and_no_directory_is_marked(world):
    *others, holder = nodes = await world.found(3, hold_level=True)
    for node in others:
        node.restart(hold_level=False)
    await asyncio.sleep(10)
    assert levels(nodes) == [(2, 2)] * 3
    assert [member["level"] for member in (await holder.status())["members"]] == [3, 3, 2]
    holder.restart(hold_level=False)
    await world.until(lambda: levels(nodes) == [(3, 3)] * 3, timeout_s=10)


@scenario()
async def test_the_level_waits_for_a_member_that_cannot_mark_its_directory(world):
    nodes = await world.found(3, hold_level=True)
    await asyncio.sleep(2)
    for node in nodes:
        node.restart(hold_level=False)
    await asyncio.sleep(0.5)
    nodes[2].disk.full = True
    await asyncio.sleep(10)
    assert {node.topology.level for node in nodes} == {2}
    nodes[2].disk.full = False
    await world.until(lambda: levels(nodes) == [(3, 3)] * 3, timeout_s=10)
