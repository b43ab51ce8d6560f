"""Rules that random runs seldom put to the test, each in a story of its own."""

import asyncio

import pytest

from cluster.errors import CallFailed, Reason
from cluster.placement.ring import position_of
from kvstore.atomic.acceptor import ACCEPT, COMMIT, PREPARE, READ_SYNCED, Accept, Prepare
from kvstore.model.changes import Increment
from kvstore.model.encoding import decode
from kvstore.model.problems import QuorumFailed
from kvstore.replication import calls
from kvstore.replication.writes import all_written
from kvstore.storage.disk import STATE
from tests.simulation.world import EVERY_OWNER, STRICT, scenario

AT = position_of(b"k")

CALLS_FOR_KEYS = {
    PREPARE: Prepare([], 0),
    ACCEPT: Accept([], []),
    COMMIT: calls.Rows([]),
    READ_SYNCED: calls.Positions([AT]),
    calls.READ_EACH: calls.Lookup([AT], False),
    calls.STAMP_EACH: calls.Lookup([AT], False),
    calls.STORE: calls.Rows([]),
    calls.STORE_AND_GET_WATERMARK: calls.Rows([]),
    calls.STORE_HINTS: calls.RowsFor([], []),
    calls.MINT: calls.Mint([], 0, 1, True),
}


def ballot_of(machine, key):
    slot = decode(machine.record(key)).slot
    return slot and slot.ballot


@pytest.mark.parametrize("method", CALLS_FOR_KEYS, ids=lambda method: method.name)
@scenario()
async def test_an_owner_serves_a_call_only_in_the_epoch_that_it_names(world, method):
    caller, owner, _ = await world.found(3)

    def ask(epoch):
        return caller.call(lambda node: node.peers.ask(owner.id, method, CALLS_FOR_KEYS[method], epoch=epoch))

    await ask(caller.topology.epoch)
    with pytest.raises(CallFailed) as refused:
        await ask(caller.topology.epoch + 1)
    assert refused.value.reason == Reason.OTHER_EPOCH


@scenario()
async def test_writes_whose_records_fill_more_than_one_reply_all_get_their_dots(world):
    (node,) = await world.found(1)
    keys = "abc"
    for key in keys:
        await node.put(key, bytes(3 << 20), "none")
    await asyncio.gather(*(node.put(key, b"small", "none") for key in keys))
    assert [len(node.values(key)) for key in keys] == [2, 2, 2]


@scenario()
async def test_an_overwrite_at_the_watermark_is_not_acknowledged(world):
    (node,) = await world.found(1)
    records, merge = node.node.records, node.node.records.merge

    def merge_after_a_purge(rows):
        records.raise_watermark(decode(rows[0][1]).clock.highest)
        merge(rows)

    records.merge = merge_after_a_purge
    with pytest.raises(QuorumFailed, match="a purge has overtaken"):
        await node.put("k", b"v", quorum=STRICT)


@scenario(tombstone_grace_s=0, request_timeout_s=0.3)
async def test_a_value_with_a_context_is_read_through_paxos_once_below_the_watermark(world):
    (node,) = await world.found(1)
    await node.put("k", b"v", "none")
    await node.delete("purged")
    await world.until(lambda: not node.record("purged"))
    ballots = []
    for _ in range(2):
        assert (await node.get("k", STRICT)).values == [b"v"]
        ballots.append(ballot_of(node, "k"))
    assert ballots[0] and ballots[0] == ballots[1]


@scenario()
async def test_operations_that_wait_for_a_key_share_a_proposal(world):
    (node,) = await world.found(1)
    await node.apply("n", Increment())
    before = ballot_of(node, "n")
    await asyncio.gather(*(node.apply("n", Increment()) for _ in range(20)))
    assert node.values("n") == [b"21"] and ballot_of(node, "n") <= before + 2


@scenario(tombstone_grace_s=20, request_timeout_s=0.3)
async def test_a_tombstone_stays_for_its_grace_period(world):
    nodes = await world.found(3)
    await nodes[0].delete("k", quorum=EVERY_OWNER)
    assert await world.until(lambda: not any(node.record("k") for node in nodes)) >= 20


@scenario(tombstone_grace_s=0, request_timeout_s=0.3)
async def test_purging_goes_on_under_a_watermark_from_the_future(world):
    (node,) = await world.found(1)
    node.node.records.raise_watermark(1 << 60)
    await node.delete("k")
    assert node.record("k")
    await world.until(lambda: not node.record("k"))


@scenario(request_timeout_s=0.3)
async def test_a_write_without_a_majority_changes_nothing_but_one_of_many_cannot_say_so(world):
    first, *others = await world.found(3)
    for other in others:
        other.lose_power()
    with pytest.raises(QuorumFailed) as alone:
        await first.put("k", b"v", quorum=STRICT)
    with pytest.raises(QuorumFailed) as among_many:
        await first.call(lambda node: all_written([node.keys.write(b"k", STRICT, (), None, None)]))
    assert (alone.value.facts["maybe_applied"], among_many.value.facts["maybe_applied"]) == (False, True)
    assert not first.record("k")


@scenario()
async def test_a_witness_that_has_forgotten_a_member_follows_it_again(world):
    member, witness, _ = await world.found(3)
    await asyncio.sleep(2)
    witness_id = witness.id
    witness.lose_power()
    await world.until(lambda: member.node.mesh.is_down(witness_id))
    del witness.disk.data[STATE + b"witnessed"]
    witness.start()
    await world.until(lambda: witness.node.peers.progress_heard_of(member.id), 10)


@scenario()
async def test_no_operation_is_sent_to_an_owner_whose_link_was_lost(world):
    await world.found(3)
    first, other, _ = world.owners("n")
    await other.apply("n", Increment())
    first.lose_power()
    other.loop.call_soon(other.port.lost, first.address, "the connection closed")
    assert (await other.apply("n", Increment())).versions[0].value == b"2"


@scenario()
async def test_a_request_outlasts_an_introduction_that_was_lost_before_it_came(world):
    restarted, _ = await world.found(2)
    world.network.mute(restarted, b"introduce")
    restarted.restart()
    await world.until(lambda: restarted.ready and not restarted.mending)
    await world.until(lambda: restarted.node.mesh.continuity._introductions)
    world.network.heal()
    assert (await restarted.get("k", STRICT)).values == []


@pytest.mark.parametrize("trouble", ["frozen", "cut off from the others"])
@scenario(request_timeout_s=0.3)
async def test_a_read_that_needs_paxos_does_not_depend_on_the_first_owner(world, trouble):
    await world.found(4)
    (first, *others), outsider = world.owners("k"), world.outsider("k")
    await outsider.put("k", b"v", quorum=EVERY_OWNER, ttl_s=1)
    await asyncio.sleep(0.95)
    first.loop.freeze() if trouble == "frozen" else world.network.partition([first], others)
    assert (await outsider.get("k", STRICT)).values == []
