"""Sorted pages under faults, and the building of the index, in the simulator."""

import asyncio

import pytest

from kvstore.listing.pages import Listing
from kvstore.model.grants import EVERYTHING
from kvstore.model.problems import NotImplementedYet
from kvstore.storage import index
from tests.simulation.world import STRICT, scenario

KEYS = [f"k{number:04}" for number in range(600)]


def page(machine, cursor="", **listing):
    return machine.call(lambda node: node.service.page(EVERYTHING, Listing(**listing), cursor, 20))


async def write_all(machine, keys, value):
    await asyncio.gather(*(machine.put(key, value, quorum=STRICT) for key in keys))


@scenario(repair_interval_s=1000, hint_bytes_max=1)
async def test_a_page_is_full_past_deleted_keys_that_a_stale_owner_still_has(world):
    sound, other, stale = await world.found(3)
    await write_all(sound, KEYS, b"v")
    world.network.partition([stale], [sound, other])
    world.network.mute(stale, b"root")
    await write_all(sound, KEYS[5:500], None)
    before = world.network.ports[other.address].bytes_sent
    assert [key.decode() for key, _ in (await page(sound)).items] == KEYS[:5] + KEYS[500:515]
    assert world.network.ports[other.address].bytes_sent - before < 4000
    world.network.cut = set()
    other.lose_power()
    assert stale.values(KEYS[100])
    assert [key.decode() for key, _ in (await page(stale)).items] == KEYS[:5] + KEYS[500:515]


@scenario(seeds=2)
async def test_pages_are_right_throughout_a_move(world):
    first, *_ = await world.found(4)
    await write_all(first, KEYS, b"v")
    joiner = world.machine("b", rebalance_rate=4000).start()
    await world.until(lambda: joiner.ready and first.topology.move)
    await first.admin("leave", "n4")
    listings = 0
    while not first.topology.stable:
        assert await joiner.keys(limit=70, descending=True, is_sorted=True) == KEYS[::-1]
        listings += 1
        await asyncio.sleep(0.5)
    assert listings > 5


@scenario()
async def test_existing_data_is_indexed_in_the_background_and_listed_meanwhile(world, monkeypatch):
    monkeypatch.setattr(index, "BUILD_RECORDS", 1)
    machines = await world.found(3, hold_level=True)
    first = machines[0]
    await write_all(first, KEYS, b"v")
    await first.put("expiring", b"v", ttl_s=3)
    ring_cursor = (await page(first)).cursor
    for machine in machines:
        machine.restart(hold_level=False)
    await world.until(lambda: first.node.records.index.share_built > 0.1)
    assert 0.1 < (await first.status())["members"][0]["share_indexed"] < 1
    with pytest.raises(NotImplementedYet, match="key index"):
        await page(first, is_sorted=True)
    in_ring_order = [key for key in await first.keys() if key != "expiring"]
    assert sorted(in_ring_order) == KEYS != in_ring_order

    first.restart()
    await write_all(first, KEYS[:50], None)
    await world.until(lambda: all(machine.node.records.index.share_built == 1 for machine in machines))
    await world.until(lambda: all(machine.node.records.live_keys == 550 for machine in machines))
    assert await first.keys() == KEYS[50:]
    rest = [key.decode() for key, _ in (await page(first, ring_cursor)).items]
    assert rest and rest == [key for key in in_ring_order if key in rest] != sorted(rest)
