"""Who is seen as up, and how soon."""

import asyncio

import pytest

from cluster.membership.gossip import ROUND_S
from tests.simulation.gossip_scale import measure
from tests.simulation.world import scenario


def views(observers, subjects):
    return {a.node.gossip.health(b.id) for a in observers for b in subjects if a is not b}


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@scenario(seeds=10)
async def test_a_lost_node_is_down_everywhere_within_five_seconds(world, fault):
    victim, *others = await world.found(6)
    await asyncio.sleep(1 + world.rng.random())
    node = victim.id
    victim.lose_power() if fault == "kill" else victim.loop.freeze()
    await world.until(lambda: all(other.node.gossip.health(node) == "down" for other in others), timeout_s=5)


@scenario(seeds=3)
async def test_a_node_that_flapped_is_up_again_with_its_clock_a_day_back(world):
    flapper, *others = await world.found(5)
    for _ in range(5):
        flapper.loop.freeze()
        await world.until(lambda: views(others, [flapper]) == {"down"})
        flapper.loop.thaw()
        await world.until(lambda: views(others, [flapper]) == {"up"})
    flapper.lose_power()
    await asyncio.sleep(6)
    flapper.clock_offset_s = -24 * 3600
    flapper.start()
    await world.until(lambda: views(others, [flapper]) == {"up"}, timeout_s=4 * ROUND_S)


@pytest.mark.parametrize("one_way", [False, True])
@scenario(seeds=2)
async def test_a_long_partition_heals_and_never_changes_the_ring(world, one_way):
    nodes = await world.found(6)
    topology = nodes[0].topology
    world.network.partition(nodes[:2], nodes[2:], one_way=one_way)
    await asyncio.sleep(50)
    assert views(nodes[2:], nodes[:2]) <= {"down", "suspect"}
    world.network.heal()
    await world.until(lambda: views(nodes, nodes) == {"up"}, timeout_s=5)
    assert all(node.topology == topology for node in nodes)


@scenario(seeds=3)
async def test_a_node_that_keeps_freezing_gets_no_healthy_node_declared_down(world):
    sick, *healthy = nodes = await world.found(5)
    for _ in range(5):
        for change, duration_s in ((sick.loop.freeze, 10), (sick.loop.thaw, 3 * world.rng.random())):
            change()
            for _ in range(int(duration_s * 10)):
                await asyncio.sleep(0.1)
                assert "down" not in views(nodes, healthy)


@scenario()
async def test_a_whole_cluster_restarts_at_new_addresses(world):
    nodes = await world.found(4)
    await nodes[0].put("k", b"v")
    for node in nodes:
        node.lose_power()
    for node in nodes:
        node.start(address=f"moved-{node.name}:2", join=("moved-n1:2",))
    await world.settle()
    assert (await nodes[3].get("k")).values == [b"v"]


@pytest.mark.slow
def test_news_reaches_two_hundred_nodes_within_ten_rounds():
    figures = measure(200)
    assert figures.rumour_rounds <= 10
    assert figures.epoch_rounds <= 10
