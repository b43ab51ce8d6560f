"""What default requests cost and promise, in stories on the simulator."""

import asyncio
import os
import shutil
from itertools import count

import pytest

from cluster.rpc import frames
from kvstore.model.attempts import LIFT_US_MAX, ClientAttempt, parse
from kvstore.model.changes import Change, Increment
from kvstore.model.encoding import decode
from kvstore.model.problems import BadRequest, LateAttempt, Problem, QuorumFailed
from kvstore.replication.quorum import Quorum
from kvstore.storage.directory import DataDirectory
from kvstore.storage.disk import DiskError
from kvstore.storage.origin import DirectoryOrigin
from tests.simulation.disk import SYNC_S
from tests.simulation.world import EVERY_OWNER, STRICT, WALL_START_S, scenario


def methods_sent(node):
    return {name for name, size in node.node.peers.bytes_sent.items() if size}


def now_us(world):
    return int((WALL_START_S + world.now) * 1e6)


@scenario(tombstone_grace_s=0, request_timeout_s=0.3)
async def test_a_read_whose_owners_agree_takes_one_round_also_below_the_watermark(world):
    first, *_ = nodes = await world.found(3)
    await first.put("old", b"v", quorum=EVERY_OWNER)
    await first.put("lasting", b"v", quorum=EVERY_OWNER, ttl_s=900)
    await first.delete("purged")
    stamp = decode(first.record("lasting")).clock.highest
    await world.until(lambda: all(node.node.records.watermark > stamp for node in nodes))
    for node in nodes:
        node.node.peers.bytes_sent.clear()
    for node in nodes:
        assert [(await node.get(key, STRICT)).values for key in ("old", "lasting")] == [[b"v"]] * 2
    sent = set().union(*map(methods_sent, nodes))
    assert "read_synced" in sent and sent.isdisjoint({"store_new", "prepare_keys", "apply_change"})


@scenario()
async def test_a_read_whose_owners_differ_writes_back_without_paxos(world, healing_only_by):
    healing_only_by()
    first, second, stale = await world.found(3)
    world.network.partition([stale], [first, second])
    await first.put("k", b"v", quorum=STRICT)
    world.network.heal()
    second.lose_power()
    assert (await stale.get("k", STRICT)).values == [b"v"] and stale.has_synced("k")
    assert methods_sent(stale).isdisjoint({"prepare_keys", "apply_change"})
    assert stale.node.stats.read_repairs == 1


@scenario()
async def test_a_read_waits_for_no_sync_of_other_keys(world):
    nodes = await world.found(3)
    await nodes[0].put("k", b"v", quorum=EVERY_OWNER)
    for node in nodes:
        node.disk.sync_s, node.disk.peek = 30, lambda key: 0
    writing = asyncio.ensure_future(nodes[0].put("other", b"v"))
    await asyncio.sleep(0.1)
    assert (await nodes[0].get("k", STRICT)).values == [b"v"]
    for unsynced in (nodes[0].get("other", STRICT), writing):
        with pytest.raises(QuorumFailed):
            await unsynced


@scenario()
async def test_an_attempt_is_stamped_within_its_limits_or_refused(world):
    (node,) = await world.found(1)
    now = now_us(world)
    for attempt in (ClientAttempt(now - 1), ClientAttempt(now + 3 * LIFT_US_MAX, now + 2 * LIFT_US_MAX)):
        with pytest.raises(LateAttempt) as refusal:
            await node.put("k", b"v", quorum=STRICT, attempt=attempt)
        assert now <= refusal.value.facts["stamp"] < now + 10**6 and node.record("k") is None
    await node.put("k", b"v", quorum=STRICT, attempt=ClientAttempt(now + 9 * 10**6, now + 5 * 10**6))
    assert decode(node.record("k")).clock.highest == now + 5 * 10**6 + 1
    with pytest.raises(LateAttempt):
        await node.apply("n", Increment(), ClientAttempt(now))


@pytest.mark.parametrize(
    "text", ["", "until=", "until=5, after=5", "after=1, until=5", "until=5, call=a", f"until={10**18}"]
)
def test_a_malformed_attempt_is_refused(text):
    with pytest.raises(BadRequest, match="KV-Attempt"):
        parse(text)


@scenario()
async def test_an_owner_that_was_frozen_leaves_a_forwarded_operation_undone(world):
    await world.found(3)
    runner, other, _ = world.owners("n")
    await asyncio.sleep(1)
    await runner.apply("n", Increment())  # A key that is in use goes to its first owner.
    await asyncio.sleep(0.01)
    runner.loop.freeze()
    with pytest.raises(QuorumFailed):
        await other.apply("n", Increment())
    await asyncio.sleep(3)
    runner.loop.thaw()
    await asyncio.sleep(1)
    assert (await other.get("n", STRICT)).values == [b"1"]


@scenario()
async def test_a_quiet_key_takes_two_rounds_at_any_owner(world):
    await world.found(3)
    _, other, _ = world.owners("n")
    await other.apply("another", Increment())
    await asyncio.sleep(1)
    calls = []

    def note(source, _, frame):
        if source == other.address and b"the key" in frame:
            calls.extend(it.label for it in frames.parse_frame(frame)[1])
        return 60 * (b"commit_keys" in frame)

    world.network.intercept = note
    await other.apply(
        next(key for n in count() if world.owners(key := f"the key {n}")[1] is other), Increment()
    )
    assert [it for it in calls if it != "commit_keys"] == ["prepare_keys", "accept_keys"]


@scenario()
async def test_a_sloppy_read_of_a_majority_sees_an_atomic_write_before_its_commit(world):
    await world.found(3)
    first, _, third = world.owners("n")
    world.network.mute(first, b"commit_keys")
    await first.apply("n", Increment())
    world.network.partition([first], [third])
    assert (await third.get("n", Quorum(2))).values == [b"1"]


@pytest.mark.parametrize("sleepers", [1, 3])
@scenario()
async def test_a_deadline_that_is_set_on_waking_lasts(world, sleepers):
    nodes = await world.found(3)
    await asyncio.sleep(3)
    for node in nodes[:sleepers]:
        node.loop.suspend()
    await asyncio.sleep(25)
    for node in nodes:
        node.loop.thaw()
    await nodes[0].put("k", b"v", quorum=STRICT, ttl_s=20)
    await asyncio.sleep(19)
    assert [(await node.get("k", STRICT)).values for node in nodes] == [[b"v"]] * 3
    await asyncio.sleep(1.5)
    assert (await nodes[0].get("k", STRICT)).values == []


def roll_back(machine, data, *, is_copy=False):
    machine.lose_power()
    machine.disk.data, machine.origin.is_copy, machine.is_from_the_past = data, is_copy, True


@scenario()
async def test_nodes_that_restart_beside_a_dead_one_serve_at_once(world):
    *living, dead = await world.found(3)
    await dead.put("k", b"v", quorum=EVERY_OWNER)
    for node in (*living, dead):
        node.lose_power()
    for node in living:
        node.start()
    assert (await living[0].get("k", STRICT)).values == [b"v"]
    dead.start()
    await asyncio.sleep(5)
    assert not any(node.stats.rollbacks_found for node in world.nodes)


@scenario(seeds=3)
async def test_a_cluster_restored_from_volumes_of_different_moments_mends_itself(world):
    nodes, volumes = await world.found(3), []
    for number, node in enumerate(nodes):
        await node.put(f"k{number}", b"v", quorum=EVERY_OWNER)
        await asyncio.sleep(2)
        await node.put("sync", b"v", quorum=EVERY_OWNER)
        volumes.append(node.disk.data.copy())
    for node, volume in zip(nodes, volumes, strict=True):
        roll_back(node, volume)
    for node in nodes:
        node.start()
    await world.until(lambda: not any(node.mending for node in nodes[:2]))
    assert all(node.values(f"k{number}") == [b"v"] for node in nodes for number in range(3))


@scenario()
async def test_a_past_directory_waits_for_a_dead_member_until_the_operator_gives_it_up(world):
    victim, sound, dead = await world.found(3)
    volume = victim.disk.data.copy()
    await sound.put("k", b"v", quorum=EVERY_OWNER)
    await asyncio.sleep(2)
    dead.lose_power()
    roll_back(victim, volume)
    victim.start()
    await asyncio.sleep(10)
    with pytest.raises(Problem, match="from the past"):
        await sound.get("k", STRICT)
    assert any("until n3 can be asked" in warning for warning in (await sound.status())["warnings"])
    await sound.admin("repair", accept_loss=True)
    await world.until(lambda: not victim.node.mesh.continuity.abstains)
    await sound.admin("remove", [dead.name], force=True)
    await world.until(lambda: not victim.mending)
    assert victim.values("k") == [b"v"]


@scenario(tombstone_grace_s=0, request_timeout_s=0.3)
async def test_a_past_directory_is_heard_though_its_forgotten_life_had_a_clock_from_the_future(world):
    victim, *others = await world.found(3)
    await asyncio.sleep(1)
    volume, victim.clock_offset_s = victim.disk.data.copy(), 3600
    victim.restart()
    await others[0].delete("purged", quorum=EVERY_OWNER)
    await world.until(lambda: not others[0].record("purged"))
    victim.clock_offset_s = 0
    roll_back(victim, volume)
    victim.start()
    await world.until(lambda: not victim.mending)
    assert (await victim.put("k", b"v", quorum=EVERY_OWNER)).strict
    assert victim.node.peers.barrier.keys() == {node.id for node in world.machines}


@scenario()
async def test_a_past_directory_gives_out_no_offset_of_its_change_log_twice(world):
    victim, other, _ = await world.found(3)
    await asyncio.sleep(1)
    volume = victim.disk.data.copy()
    victim.lose_power()
    victim.disk.lose_files()
    victim.start()
    await world.until(lambda: not victim.mending)
    await other.put("k", b"v", quorum=EVERY_OWNER)
    await asyncio.sleep(1)
    given_out = victim.node.records.changes.end
    roll_back(victim, volume)
    victim.start()
    await world.until(lambda: not victim.mending)
    assert victim.node.records.changes.floor > given_out


@scenario()
async def test_a_machine_that_is_restored_with_its_memory_is_noticed(world):
    victim, other, _ = await world.found(3)
    await asyncio.sleep(1)
    store, volume = victim.node.store, victim.disk.data.copy()
    progress = store.progress
    await other.put("k", b"v", quorum=EVERY_OWNER)
    await asyncio.sleep(1)
    victim.disk.data, victim.is_from_the_past = volume, True
    store._hot.clear()
    store.progress = store._progress_syncing = progress
    await world.until(lambda: not victim.mending, timeout_s=10)
    assert victim.values("k") == [b"v"] and victim.node.stats.rollbacks_found == 1


@scenario(tombstone_grace_s=0, request_timeout_s=0.3)
async def test_a_copy_with_a_cut_log_is_not_taken_for_mere_damage(world):
    victim, other, _ = await world.found(3)
    await asyncio.sleep(1)
    copy = victim.disk.data.copy()
    await other.put("k", b"v", quorum=EVERY_OWNER)
    await asyncio.sleep(1)
    roll_back(victim, copy, is_copy=True)
    victim.disk.lose_files()
    victim.start()
    await world.until(lambda: not victim.mending, timeout_s=10)


@scenario(seeds=4)
async def test_a_witness_that_loses_power_remembers_and_idle_members_make_no_syncs(world):
    victim, witness, down = await world.found(3)
    await asyncio.sleep(2)
    down.lose_power()
    volume = victim.disk.data.copy()
    await victim.put("k", b"v", quorum=STRICT)
    await asyncio.sleep(5)
    syncs = [node.disk._writes for node in (victim, witness)]
    await asyncio.sleep(5)
    assert syncs == [node.disk._writes for node in (victim, witness)]
    witness.lose_power()
    roll_back(victim, volume)
    for node in (witness, down, victim):
        node.start()
    await world.until(lambda: not victim.mending, timeout_s=10)


@scenario()
async def test_a_store_with_too_many_unsynced_keys_takes_writes_again_after_a_disk_error(world, monkeypatch):
    monkeypatch.setattr("kvstore.storage.store.UNSYNCED_KEYS_MAX", 10)
    (node,) = await world.found(1)
    node.disk.sync_s, node.disk.peek = 3, lambda key: 0
    for number in range(10):
        asyncio.ensure_future(node.put(f"k{number}", b"v")).add_done_callback(lambda it: it.exception())
        await asyncio.sleep(0.05)
    node.disk.full = True
    node.node.store._fail(DiskError("Input/output error"))
    await asyncio.sleep(5)
    node.disk.sync_s, node.disk.full = SYNC_S, False
    await asyncio.sleep(5)
    assert (await node.put("k", b"v")).strict


def test_a_directory_is_a_copy_once_it_has_been_copied_and_not_after_a_chown(tmp_path):
    def origin(name):
        return DirectoryOrigin(DataDirectory(tmp_path / name))

    (tmp_path / "data").mkdir()
    origin("data").claim()
    for file in (tmp_path / "data").iterdir():
        os.chown(file, os.getuid(), os.getgid())
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    (tmp_path / "data").rename(tmp_path / "moved")
    assert (origin("moved").is_copy, origin("copy").is_copy) == (False, True)
    origin("copy").claim()
    assert not origin("copy").is_copy


@scenario()
async def test_a_change_that_its_owner_does_not_know_runs_where_it_came_in(world, monkeypatch):
    await world.found(3)
    _, other, _ = world.owners("n")
    monkeypatch.delitem(Change.kinds, "Increment")
    assert (await other.apply("n", Increment(5))).versions[0].value == b"5"
