"""What is refused, and what still works, while disks are full."""

import asyncio

import pytest

from kvstore.model.problems import DiskFull, QuorumFailed
from kvstore.storage.disk import Room
from tests.simulation.world import SLOPPY, STRICT, scenario

KEYS = [f"k{index}" for index in range(20)]


async def fill(*machines, room=Room.EXHAUSTED):
    for machine in machines:
        machine.disk.room_left = room
    await asyncio.sleep(1)


@pytest.mark.parametrize("quorum", [STRICT, SLOPPY])
@scenario()
async def test_a_refused_value_is_stored_nowhere(world, quorum):
    via, *full = machines = await world.found(3)
    await fill(*full, room=Room.IN_RESERVE)
    with pytest.raises(DiskFull, match="full on n2, n3"):
        await via.put("key", b"value", quorum=quorum)
    assert "full or failing on n2, n3" in (await via.status())["problem"]
    await fill(*full, room=Room.ENOUGH)
    assert not any(machine.record("key") or machine.hint_count() for machine in machines)
    await via.put("key", b"value", quorum=quorum)
    assert (await via.status())["ready"]


@scenario()
async def test_a_delete_does_not_fail_with_the_values_of_its_round(world):
    via, full, down = await world.found(3)
    for key in KEYS:
        await via.put(key, b"value")
    down.lose_power()
    await fill(full)
    puts = [via.put(f"new-{key}", b"value", quorum=STRICT) for key in KEYS]
    deletes = [via.delete(key, quorum=STRICT) for key in KEYS]
    answers = await asyncio.gather(*puts, *deletes, return_exceptions=True)
    assert [isinstance(it, QuorumFailed) for it in answers] == [True] * len(KEYS) + [False] * len(KEYS)
    assert "n2: storage: the disk is full" in answers[0].detail


@pytest.mark.parametrize("way", ["hints", "anti-entropy"])
@scenario()
async def test_a_full_node_gets_the_deletes_that_it_missed_and_later_the_values(world, healing_only_by, way):
    healing_only_by(way)
    via, _, full = await world.found(3)
    for key in KEYS:
        await via.put(key, b"value")
    await asyncio.sleep(1)
    full.lose_power()
    for key in KEYS:
        await via.put(f"new-{key}", bytes(100_000))
        await via.delete(key)
    full.disk.room_left = Room.EXHAUSTED
    full.start()
    await world.until(lambda: not any(map(full.values, KEYS)))
    assert not any(full.record(f"new-{key}") for key in KEYS)
    await fill(full, room=Room.ENOUGH)
    await world.until(lambda: all(full.values(f"new-{key}") for key in KEYS), 10)


@pytest.mark.parametrize("tenths", range(10))
@scenario(repair_interval_s=600)
async def test_a_node_that_was_full_for_a_moment_catches_up(world, tenths):
    via, _, full = await world.found(3)
    await asyncio.sleep(5 + tenths / 10)
    full.disk.room_left = Room.EXHAUSTED
    await world.until(via.node.mesh.disks.full, step_s=0.01)
    await via.put("key", b"value")
    await asyncio.sleep(0.05)
    assert not full.record("key") and not via.hint_count()
    full.disk.room_left = Room.ENOUGH
    await world.until(lambda: full.values("key"), 5)


@scenario(repair_interval_s=600)
async def test_a_node_catches_up_on_what_it_is_not_sent_while_others_still_think_it_full(world):
    via, _, full = await world.found(3)
    await asyncio.sleep(5)
    await fill(full)
    world.network.mute(full, b"disk_news")
    full.disk.room_left = Room.ENOUGH
    keys = []
    while via.node.mesh.disks.full():
        keys.append(f"k{len(keys)}")
        await via.put(keys[-1], b"value")
        await asyncio.sleep(0.1)
    assert len(keys) > 15 and not via.hint_count()
    await world.until(lambda: all(map(full.values, keys)), 5)


@scenario()
async def test_a_large_change_log_gives_way_on_a_full_disk(world):
    [only] = await world.found(1)
    for _ in range(1200):
        await only.put("k" * 1000, b"")
    await asyncio.sleep(30)
    assert only.node.records.changes.size_bytes > 1 << 20
    await fill(only)
    await world.until(lambda: only.node.records.changes.size_bytes < 1 << 20, 30)
