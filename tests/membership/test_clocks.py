"""One wrong clock may win a race. It deletes and hides nothing, and does no harm once it is right."""

import asyncio

import pytest

from kvstore.model.limits import SIBLINGS_MAX
from kvstore.model.problems import Problem, TooManySiblings
from kvstore.replication.quorum import ALL, Quorum
from tests.simulation.clocks import YEAR_S
from tests.simulation.world import STRICT, scenario


@pytest.mark.parametrize("wrong", ["one clock", "every clock"])
@scenario()
async def test_a_stamp_from_the_future_lifts_only_its_own_key(world, wrong):
    nodes = await world.found(6)
    owners = world.owners("k")
    writer = world.outsider("k")
    for offset_s in (10 * YEAR_S, 0):
        for node in [writer] if wrong == "one clock" else nodes:
            node.clock_offset_s = offset_s
        await asyncio.sleep(10)
        await asyncio.gather(writer.put("other", b"v"), writer.put(f"beside it {offset_s}", b"v"))
    world.network.partition(owners, [node for node in nodes if node not in owners])
    assert not (await writer.put("k", b"earlier")).strict
    await owners[0].delete("k", quorum=STRICT)
    world.network.heal()
    await world.settle()
    assert (await writer.get("k", Quorum(ALL))).values == []


@pytest.mark.parametrize("restarted", [False, True])
@scenario()
async def test_one_fast_clock_drops_no_sibling_as_expired(world, restarted):
    fast, other, _ = await world.found(3)
    for index in range(SIBLINGS_MAX):
        await other.put("k", b"%d" % index, "none", Quorum(ALL), ttl_s=600)
    fast.clock_offset_s = 3600
    if restarted:
        fast.restart()
    for _ in range(2):
        with pytest.raises(TooManySiblings):
            await fast.put("k", b"through the fast one", "none")
    assert len((await other.get("k", Quorum(ALL))).values) == SIBLINGS_MAX


@pytest.mark.parametrize("offset_s", [-10 * YEAR_S, -60, 60, 10 * YEAR_S])
@pytest.mark.parametrize("restarted", [False, True])
@scenario(tombstone_grace_s=1)
async def test_one_wrong_clock_neither_shortens_nor_stretches_a_deadline(world, offset_s, restarted):
    nodes = wrong, right, _ = await world.found(3)
    await asyncio.sleep(1)
    wrong.clock_offset_s = offset_s
    if restarted:
        wrong.restart()
    await wrong.put("set there", b"v", ttl_s=20)
    await right.put("judged there", b"v", ttl_s=20)
    for wait_s, expected in ((19, ["judged there", "set there"]), (2, [])):
        await asyncio.sleep(wait_s)
        for node in nodes:
            assert sorted(await node.keys()) == expected
            assert [key for key in ("judged there", "set there") if (await node.get(key)).values] == expected


@scenario()
async def test_a_node_that_cannot_tell_which_clock_is_right_judges_no_deadline(world):
    wrong, right, away = await world.found(3)
    await right.put("brief", b"v", quorum=Quorum(ALL), ttl_s=600)
    await right.put("lasting", b"v", quorum=Quorum(ALL))
    away.lose_power()
    wrong.clock_offset_s = 3600
    assert (await wrong.restart().get("brief")).values == [b"v"]  # The other still knows the time.
    wrong.lose_power(), right.restart(), wrong.start()
    for request in (wrong.get("brief"), wrong.put("new", b"v", ttl_s=5), wrong.keys()):
        with pytest.raises(Problem, match="clock"):
            await request
    assert (await wrong.get("lasting")).values == [b"v"]
    away.start()
    await asyncio.sleep(2)
    assert (await wrong.get("brief")).values == [b"v"]


@scenario(seeds=20, request_timeout_s=0.3, tombstone_grace_s=0)
async def test_no_delay_of_a_hint_revives_a_purged_key(world):
    """An owner that is an epoch behind, and slow to hear of it, holds up the hint that is meant for it."""
    await world.found(4)
    holder = world.outsider("k")
    behind = world.machines[world.machines.index(holder) - 1]  # The owner that the holder asks last.
    owner = next(owner for owner in world.owners("k") if owner is not behind)
    await asyncio.sleep(1 + world.rng.random())
    world.network.mute(behind, b"_topology")
    await owner.admin("throttle", 1 << 20)
    await asyncio.sleep(0.01)
    world.network.heal()
    started = world.now

    def delay(source, to, frame):
        if b"deliver" in frame:
            return 3
        answers_the_pull = (source, to) == (behind.address, holder.address) and world.now < started + 0.02
        pushes = source == holder.address and b"push_topology" in frame
        return 0.48 if pushes or (answers_the_pull and b"other_epoch" not in frame) else 0

    world.network.intercept = delay
    await holder.put("k", b"old", quorum=STRICT)
    await owner.delete("k", quorum=Quorum(ALL))
    await asyncio.sleep(10)
    assert (await owner.get("k", Quorum(ALL))).values == []
