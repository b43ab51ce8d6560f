"""Reads and writes through any node, with owners slow, frozen or wrong about the time."""

import asyncio

import pytest

from cluster.placement.ring import position_of
from kvstore.model import contexts
from kvstore.model.changes import new_version
from kvstore.model.encoding import decode
from kvstore.model.grants import EVERYTHING
from kvstore.model.limits import SIBLINGS_MAX
from kvstore.model.problems import QuorumFailed, TooManySiblings
from kvstore.model.versions import Clock
from kvstore.replication import calls
from kvstore.replication.quorum import ALL, Quorum
from kvstore.service.requests import Put
from tests.simulation.world import STRICT, scenario


@scenario()
async def test_a_small_write_does_not_wait_for_a_large_one_in_its_round(world):
    first, *others = await world.found(3)
    world.network.bytes_per_s = {other.address: 100_000 for other in others}

    async def both(node):
        small, large = (node.keys.start(EVERYTHING, Put(str(n), bytes(n))) for n in (1, 1 << 20))
        return await small.result(), large.outcome

    written, large_outcome = await first.call(both)
    assert written.strict and large_outcome is None


@scenario()
async def test_two_writers_that_never_read_make_two_siblings_and_small_contexts(world):
    nodes = await world.found(5)
    held = ["none", "none"]
    for turn in range(500):
        held[turn % 2] = (await world.rng.choice(nodes).put("k", b"%d" % turn, held[turn % 2])).context
        if turn % 50 == 49:
            assert (await nodes[0].get("k")).values == sorted([b"%d" % (turn - 1), b"%d" % turn])
        assert len(held[turn % 2]) < 300


@scenario()
async def test_a_context_stays_small_across_hundreds_of_restarts(world):
    nodes = await world.found(3)
    for turn in range(300):
        node = nodes[turn % 3].restart()
        read = await node.get("k")
        assert read.values == ([b"%d" % (turn - 1)] if turn else [])
        assert len(read.context) < contexts.LENGTH_MAX / 10
        await node.put("k", b"%d" % turn, read.context)


@pytest.mark.parametrize("delete_with_context", [False, True])
@pytest.mark.parametrize("write", ["overwrite", "with the context", "with none seen"])
@scenario()
async def test_a_key_written_after_its_delete_has_one_value(world, delete_with_context, write):
    a, b, c = await world.found(3)
    first = await a.put("k", b"old")
    deleted = await b.delete("k", first.context if delete_with_context else None)
    assert (await c.get("k")).values == []
    context = {"overwrite": None, "with the context": deleted.context, "with none seen": "none"}[write]
    await c.put("k", b"new", context)
    assert (await a.get("k")).values == [b"new"]


@scenario()
async def test_a_concurrent_delete_and_put_leave_the_put(world):
    a, b, c = await world.found(3)
    seen = (await a.put("k", b"old")).context
    await b.put("k", b"new", seen)
    await c.delete("k", seen)
    assert (await a.get("k")).values == [b"new"]


@scenario()
async def test_strict_requests_fail_in_time_when_two_owners_freeze(world):
    await world.found(5)
    awake, *frozen = world.owners("k")
    for owner in frozen:
        owner.loop.freeze()
    started = world.now
    failures = await asyncio.gather(
        awake.put("k", b"v", quorum=STRICT), awake.get("k", STRICT), return_exceptions=True
    )
    assert [(type(failure), failure.facts["answered"]) for failure in failures] == [
        (QuorumFailed, [awake.name])
    ] * 2
    assert world.now - started < awake.settings.request_timeout_s + 0.01


@scenario(seeds=3)
async def test_a_write_stuck_at_a_frozen_owner_does_not_outlive_its_replacement(world):
    await world.found(5)
    owners = world.owners("k")
    outsider = world.outsider("k")
    frozen = []

    def freeze_the_first_to_mint(source, destination, frame):
        if b"mint" in frame and not frozen:
            frozen.append(next(owner for owner in owners if owner.address == destination))
            frozen[0].loop.freeze()

    world.network.intercept = freeze_the_first_to_mint
    first = await outsider.put("k", b"first", "none")
    await outsider.put("k", b"update", first.context)
    frozen[0].loop.thaw()
    await world.settle()
    await outsider.get("k", Quorum(ALL))
    await asyncio.sleep(1)
    assert [owner.values("k") for owner in owners] == [[b"update"]] * 3


@pytest.mark.parametrize("context", [None, "none"])
@scenario()
async def test_the_later_write_wins_with_clocks_an_hour_apart(world, context):
    nodes = await world.found(5)
    for index, node in enumerate(nodes):
        node.clock_offset_s = -3600 * index
    for key in map(str, range(10)):
        await nodes[0].put(key, b"earlier, by a fast clock", context)
        await nodes[-1].put(key, b"later, by a slow clock")
        assert (await nodes[2].get(key)).values == [b"later, by a slow clock"]


@scenario(seeds=3)
async def test_a_write_that_was_read_and_replaced_does_not_come_back(world):
    """Restamping after a conflict would lift the first write above its replacement."""
    a, b, c = await world.found(3)
    c.clock_offset_s = 3600
    await c.put("k", b"zero")
    a.disk.sync_s = b.disk.sync_s = c.disk.sync_s = 0.2
    slow = asyncio.ensure_future(a.put("k", b"first"))
    await world.until(lambda: b.values("k") == [b"first"], step_s=0.001)
    await b.put("k", b"second", (await b.get("k")).context)
    await slow
    await world.settle()
    assert (await c.get("k")).values == [b"second"]


@scenario()
async def test_an_acknowledgement_waits_for_the_sync_even_if_nothing_changed(world):
    nodes = await world.found(3)
    seen = (await nodes[0].put("k", b"v")).context
    for node in nodes:
        node.disk.sync_s = 0.8  # Each sync takes at least half of this.
    started = world.now
    first = asyncio.ensure_future(nodes[0].delete("k", seen))
    await asyncio.sleep(0.05)
    await nodes[1].delete("k", seen)
    assert world.now - started >= 0.4
    await first


@pytest.mark.parametrize("fault", ["kill", "freeze", "cut"])
@scenario()
async def test_a_lost_zone_delays_no_request_for_long(world, fault):
    nodes = await world.found(6)
    zone = [node for node in nodes if node.settings.zone == "a"]
    others = [node for node in nodes if node not in zone]
    for node in zone:
        {"kill": node.lose_power, "freeze": node.loop.freeze, "cut": lambda: None}[fault]()
    if fault == "cut":
        world.network.partition(zone, others)
    for turn in range(200):
        started, key = world.now, f"k{turn}"
        written = await world.rng.choice(others).put(key, b"v", world.rng.choice([None, "none"]))
        read = await world.rng.choice(others).get(key)
        assert (written.strict, read.strict, read.values) == (True, True, [b"v"])
        assert world.now - started < 0.25


@scenario()
async def test_an_expired_key_reads_and_lists_as_absent(world):
    a, b, c = await world.found(3)
    await a.put("brief", b"old")
    await a.put("brief", b"v", ttl_s=5)
    await a.put("renewed", b"v", ttl_s=5)
    await a.put("renewed", b"v")
    assert sorted(await b.keys()) == ["brief", "renewed"]
    await asyncio.sleep(5)
    assert ((await c.get("brief")).values, await b.keys()) == ([], ["renewed"])


@scenario()
async def test_a_listing_is_right_with_a_node_down_and_another_stale(world, healing_only_by):
    healing_only_by()
    nodes = await world.found(5)
    for index in range(60):
        await nodes[0].put(f"a/{index}", b"v")
    nodes[1].lose_power()
    for index in range(30):
        await nodes[0].delete(f"a/{index}")
        await nodes[0].put(f"b/{index}", b"v")
    nodes[1].start()
    nodes[2].lose_power()
    assert sorted(await nodes[1].keys("a/", limit=7)) == [f"a/{index}" for index in range(30, 60)]
    assert len(await nodes[1].keys(limit=7)) == 60


@scenario()
async def test_an_attempt_that_arrives_after_its_cancellation_stores_nothing(world):
    await world.found(4)
    outsider, delays = world.outsider("k"), iter([1.0])
    world.network.intercept = lambda source, to, frame: b"mint" in frame and next(delays, 0)
    await outsider.put("k", b"v", "none")
    await outsider.delete("k")
    for _ in range(200):
        await asyncio.sleep(0.01)
        assert not any(owner.values("k") for owner in world.owners("k"))


@scenario()
async def test_slow_owners_still_hold_a_key_to_the_sibling_limit(world):
    await world.found(4)
    outsider = world.outsider("k")
    world.network.intercept = lambda source, to, frame: 0.21 if b"mint" in frame else 0
    for _ in range(SIBLINGS_MAX):
        await outsider.put("k", b"v", "none")
    with pytest.raises(TooManySiblings):
        await outsider.put("k", b"v", "none")


@scenario(value_bytes_max=1000)
async def test_expired_siblings_do_not_pile_up(world):
    nodes = await world.found(3)
    for _ in range(30):
        await world.rng.choice(nodes).put("k", bytes(1000), "none", ttl_s=1)
        await asyncio.sleep(0.5)
    assert all(0 < sum(map(len, node.values("k"))) <= 6000 for node in nodes)
    for _ in range(2 * SIBLINGS_MAX):
        await world.rng.choice(nodes).put("k", b"v", "none", ttl_s=1)
        await asyncio.sleep(0.1)
    assert all(len(node.values("k")) <= SIBLINGS_MAX + 2 for node in nodes)


@scenario(request_timeout_s=30)
async def test_a_write_waits_for_slow_owners_as_long_as_the_request_time_out_allows(world):
    nodes = await world.found(3)
    for node in nodes:
        node.disk.sync_s = 5
    assert (await nodes[0].put("key", b"value", quorum=STRICT)).strict


def sent_bytes(nodes):
    return sum(sum(machine.node.peers.bytes_sent.values()) for machine in nodes)


@pytest.mark.parametrize("size", [3, 5])
@scenario()
async def test_requests_that_come_together_for_one_key_send_its_siblings_once(world, size):
    nodes, values = await world.found(size), [bytes([number]) * 5000 for number in range(40)]
    for machine in nodes:
        key, before = machine.name, sent_bytes(nodes)
        written = await asyncio.gather(*(machine.put(key, value, "none") for value in values))
        reads = await asyncio.gather(*(machine.get(key) for _ in values))
        assert all(sorted(read.values) == values for read in reads)
        assert sent_bytes(nodes) - before < 10 * sum(map(len, values))
        await machine.put(key, b"new", written[7].context)
        assert sorted((await machine.get(key)).values) == sorted([*values[:7], *values[8:], b"new"])


@scenario()
async def test_a_read_does_not_share_one_that_began_before_it(world):
    reader, writer, _ = await world.found(3)
    await writer.put("k", b"old")
    await asyncio.sleep(0.1)
    world.network.intercept = lambda source, to, frame: 0.04 if to == reader.address else 0
    earlier = asyncio.ensure_future(reader.get("k"))
    await asyncio.sleep(0.01)
    await writer.put("k", b"new")
    assert not earlier.done()
    assert ((await reader.get("k")).values, (await earlier).values) == ([b"new"], [b"old"])


@scenario()
async def test_a_node_of_the_release_before_gets_each_record_as_it_was_minted(world):
    [machine], values = await world.found(1), [b"v"] * 40 + [bytes(1 << 20)]
    updates = [calls.Update(position_of(b"k"), Clock(), new_version(value, 0), ()) for value in values]
    request, me = calls.Mint(updates, 0, 1, True), machine.node.membership
    results = await machine.call(
        lambda node: node.peers.ask(me.me.id, calls.MINT, request, epoch=me.topology.epoch)
    )
    assert [len(decode(minted.record).versions) for minted in results] == list(range(1, 42))
