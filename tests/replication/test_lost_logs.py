"""When lost change logs end a watch and when they do not, in the simulator."""

import asyncio
from contextlib import aclosing
from unittest.mock import Mock

import pytest

from cluster.errors import CallFailed
from kvstore.fronts.http.watch import WatchRoutes
from kvstore.model.grants import EVERYTHING
from kvstore.model.problems import CursorExpired, NotReady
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
    await asyncio.sleep(2)
    for machine in absent:
        machine.start()
    await world.settle()
    return watch, seen


async def cursor_at_ready(via, cursor=None):
    """It tries again at once, as a client does whose node has just started."""

    async def follow(node):
        text = node.service.cursor_text(cursor).decode() if cursor else ""
        async with aclosing(node.service.watch(EVERYTHING, "", text, heartbeat_s=1)) as updates:
            while not (update := await anext(updates)).is_ready:
                pass
            return update.cursor

    for _ in range(1000):
        try:
            return await via.call(follow)
        except NotReady:
            await asyncio.sleep(0.01)
    pytest.fail("the watch never got ready")


async def add_ballast(via, kilobytes):
    """So that a throttled move takes a while."""
    await asyncio.gather(*(via.put(f"ballast/{index}", bytes(1000)) for index in range(kilobytes)))


async def die_while_joining(world):
    joiner = world.machine("a").start()
    await world.until(joiner.stored_keys)
    joiner.lose_power()
    return joiner


@scenario(seeds=3)
async def test_a_new_watch_waits_for_a_member_that_is_only_slow(world):
    via, slow, _ = await world.found(3)
    world.network.intercept = lambda source, _, __: 0.3 * (source == slow.address)
    assert None not in (await cursor_at_ready(via)).offsets.values()


@scenario(rebalance_rate=1000, give_up_move_after_s=2)
async def test_a_joiner_that_was_dropped_and_wiped_has_lost_no_log(world):
    via, *_ = await world.found(3)
    await add_ballast(via, 20)
    cursor = await cursor_at_ready(via)
    joiner = await die_while_joining(world)
    first_origin = world.nodes[-1].records.changes.origin
    await world.until(lambda: via.topology.stable)
    joiner.start()
    await world.settle()
    assert joiner.node.records.changes.floor > first_origin
    assert not (await cursor_at_ready(via, cursor)).lost


@scenario()
async def test_a_log_that_begins_on_a_full_disk_has_lost_nothing(world):
    (lone,) = await world.found(1)

    async def wipe_and_begin(node):
        log = node.records.changes
        node.records.wipe()
        lone.disk.full = True
        with pytest.raises(CallFailed):
            log.entry([b"k"])
        lone.disk.full = False
        await asyncio.sleep(2)
        return log.floor, log.origin

    floor, origin = await lone.call(wipe_and_begin)
    assert floor == origin > 0


@scenario(seeds=5, change_retention_s=5)
async def test_a_node_that_missed_joins_keeps_the_joiners_in_a_cursor(world):
    via, _, stale = await world.found(3)
    cursor = await cursor_at_ready(via)
    stale.lose_power()
    joiners = [world.machine(zone).start() for zone in "ab"]
    for index in range(40):
        await via.put(f"k{index}", b"v")
        await asyncio.sleep(0.5)
        cursor = await cursor_at_ready(via, cursor)
    logs = [joiner.node.records.changes for joiner in joiners]
    assert all(log.floor > log.origin for log in logs)
    stale.start()
    cursor = await cursor_at_ready(stale, cursor)
    assert not (await cursor_at_ready(via, cursor)).lost


@scenario()
async def test_a_cursor_is_not_judged_too_old_by_a_node_that_does_not_know_the_time(world, monkeypatch):
    via, *_ = await world.found(5, "abcde")
    cursor = await cursor_at_ready(via)
    for name in ("n4", "n5"):
        await via.admin("leave", name)
        await world.settle()
    clock = via.node.clock
    monkeypatch.setattr(type(clock), "known", property(lambda _, at=world.now + 2: world.now > at))
    assert not (await cursor_at_ready(via, cursor)).lost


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
    await add_ballast(via, 100)
    watch, _ = await watch_without(world, via, [one, other])
    assert not watch.done()
    await via.admin("leave", leaver.name, force=True)
    await world.until(watch.done)
    assert via.topology.move
    with pytest.raises(CursorExpired):
        watch.result()


@scenario(rebalance_rate=1000, give_up_move_after_s=5)
async def test_a_joiner_that_was_dropped_is_no_longer_a_lost_log(world):
    via, *_ = await world.found(3)
    await add_ballast(via, 20)
    await die_while_joining(world)
    cursor = await cursor_at_ready(via, await cursor_at_ready(via))
    assert cursor.lost
    await world.until(lambda: via.topology.stable)
    assert not (await cursor_at_ready(via, cursor)).lost


@scenario()
async def test_a_removal_counts_against_a_cursor_until_its_move_has_ended(world):
    """The last entry of a write may be made by the move, in the log of an owner that leaves next."""
    via, dead, leaver = await world.found(3)
    world.network.mute(leaver, b"late key")
    await via.put("late key", b"v", quorum=STRICT)
    cursor = await cursor_at_ready(via)
    dead.lose_power()
    await asyncio.sleep(5)
    await via.admin("remove", [dead.name], force=True)
    await asyncio.sleep(8)
    cursor = await cursor_at_ready(via, cursor)
    assert via.topology.move
    world.network.heal()
    await world.settle()
    await via.admin("leave", leaver.name, force=True)
    await world.settle()
    with pytest.raises(CursorExpired):
        await cursor_at_ready(via, cursor)


@scenario()
async def test_a_cursor_from_an_epoch_that_was_lost_with_a_majority_gets_an_answer(world):
    via, other, survivor = await world.found(3)
    cursor = await cursor_at_ready(via)
    survivor.lose_power()
    for rate in range(1, 9):
        await via.admin("throttle", rate << 20)
    await asyncio.sleep(1)
    cursor = await cursor_at_ready(via, cursor)
    for machine in (via, other):
        machine.lose_power()
    survivor.start()
    await asyncio.sleep(20)
    await survivor.admin("remove", [via.name, other.name], force=True)
    await world.settle()
    assert cursor.epoch > survivor.topology.epoch
    with pytest.raises(CursorExpired):
        await cursor_at_ready(survivor, cursor)


@scenario()
async def test_a_removal_that_may_lose_writes_ends_every_earlier_watch(world):
    await world.found(5, "abcde")
    *holders, survivor = world.owners("k")
    cursor = await cursor_at_ready(survivor)
    for machine in holders:
        machine.lose_power()
    await asyncio.sleep(5)
    await survivor.admin("remove", [machine.name for machine in holders], force=True)
    await world.settle()
    with pytest.raises(CursorExpired, match="forced removal"):
        await cursor_at_ready(survivor, cursor)
    assert await cursor_at_ready(survivor, await cursor_at_ready(survivor))


@scenario()
async def test_a_long_poll_has_no_cursor_to_lose(world, monkeypatch):
    one, via, leaver, other = await world.found(4)
    monkeypatch.setattr("kvstore.fronts.http.watch.grant_of", lambda *_: EVERYTHING)
    exchange = Mock(grant=EVERYTHING, tail="k", query=lambda _: {"wait": "300"})
    exchange.headers.if_none_match = ""

    async def get(_):
        return Mock(status=200 if via.values("k") else 404)

    for machine in (one, other):
        machine.lose_power()
    poll = asyncio.ensure_future(via.call(lambda node: WatchRoutes(node.service, None).polled(get, exchange)))
    await asyncio.sleep(2)
    for machine in (one, other):
        machine.start()
    await world.settle()
    await via.admin("leave", leaver.name, force=True)
    await world.settle()
    await via.put("k", b"v", quorum=STRICT)
    assert (await poll).status == 200
