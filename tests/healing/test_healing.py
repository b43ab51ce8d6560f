"""Stand-ins, hints, read repair, anti-entropy, purging and failing disks."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest

from cluster.errors import ChangeRefused
from kvstore.model.encoding import decode
from kvstore.model.limits import SIBLINGS_MAX
from kvstore.model.problems import QuorumFailed, TooManySiblings
from kvstore.replication.quorum import ALL, MAJORITY, Quorum
from tests.simulation.world import STRICT, scenario
from tests.support.processes import ENVIRONMENT

KEYS = [f"k{index}" for index in range(40)]


def whole(world, keys=KEYS):
    return all(len({owner.record(key) for owner in world.owners(key)}) == 1 for key in keys)


def repair_bytes(nodes):
    return {
        method: sum(n.node.peers.bytes_sent[method] for n in nodes) for method in ("root", "sums", "fetch")
    }


async def repair(world):
    await world.members()[0].admin("repair")
    await asyncio.sleep(3)


@pytest.mark.parametrize("fault", ["restart", "freeze"])
@scenario()
async def test_a_node_reports_catching_up_until_it_is_whole(world, healing_only_by, fault):
    healing_only_by("anti-entropy")
    first, _, away = await world.found(3)

    async def catching_up():
        return any(member["repair"]["catching_up"] for member in (await away.status())["members"])

    await asyncio.sleep(3)
    await first.admin("repair")
    assert not await catching_up()  # A routine round is no reason to hold up a rolling restart.
    leave, come_back = (
        (away.lose_power, away.start) if fault == "restart" else (away.loop.freeze, away.loop.thaw)
    )
    leave()
    for key in KEYS:
        await first.put(key, b"v")
    await asyncio.sleep(10)
    come_back()
    await world.until(lambda: first.node.gossip.is_up(away.id), step_s=0.01)
    for _ in range(500):
        if not await catching_up():
            break
        await asyncio.sleep(0.01)
    assert whole(world) and not await catching_up()


@scenario()
async def test_stand_ins_never_make_a_key_look_absent(world):
    nodes = await world.found(6)
    await nodes[0].put("k", b"v")
    survivor, *stopped = world.owners("k")
    for owner in stopped:
        owner.lose_power()
    outsider = world.outsider("k")
    for size in (1, 2, 3, MAJORITY, ALL):
        assert (await outsider.get("k", Quorum(size))).values == [b"v"]
    survivor.lose_power()
    for size in (1, 2, 3, MAJORITY, ALL):
        with pytest.raises(QuorumFailed):
            await outsider.get("k", Quorum(size))


@pytest.mark.parametrize("context", [None, "none"])
@scenario()
async def test_a_sloppy_write_says_so_and_reaches_its_owners(world, healing_only_by, context):
    healing_only_by("hints")
    nodes = await world.found(6)
    owners = world.owners("k")
    outsiders = [node for node in nodes if node not in owners]
    for owner in owners:
        owner.lose_power()
    with pytest.raises(QuorumFailed):
        await outsiders[0].put("k", b"refused", context, STRICT)
    assert not (await outsiders[0].put("k", b"v", context)).strict
    for node in outsiders:
        node.restart()
    read = await outsiders[1].get("k")
    assert (read.values, read.strict) == ([b"v"], False)
    for owner in owners:
        owner.start()
    await world.settle()
    assert [owner.values("k") for owner in owners] == [[b"v"]] * 3
    assert not any(node.hint_count() or node.stored_keys() for node in outsiders)


@scenario()
async def test_hints_survive_their_holder_and_drain_while_writes_go_on(world, healing_only_by):
    healing_only_by("hints")
    holder, writer, absent = await world.found(3)
    absent.lose_power()
    for index in range(1000):
        await holder.put(f"k{index}", b"v")
    await asyncio.sleep(2)
    holder.restart()
    assert holder.hint_count() == 1000
    absent.start()
    started = world.now
    while holder.hint_count():
        await writer.put(f"later{world.now}", b"v")
        assert world.now - started < 5
    assert all(absent.values(f"k{index}") == [b"v"] for index in range(1000))


@scenario(hint_bytes_max=2000)
async def test_hints_are_bounded_and_anti_entropy_brings_the_rest(world):
    holder, _, absent = await world.found(3)
    absent.lose_power()
    for key in KEYS:
        await holder.put(key, bytes(200))
    await asyncio.sleep(1)
    assert 0 < holder.hint_count() < 10
    absent.start()
    await world.until(lambda: whole(world), timeout_s=5)


@scenario()
async def test_a_read_repairs_the_stale_owner_that_it_meets(world, healing_only_by):
    healing_only_by("read repair")
    a, _, stale = await world.found(3)
    await a.put("deleted", b"v")
    stale.lose_power()
    await a.put("written", b"v")
    await a.delete("deleted")
    stale.start()
    await asyncio.sleep(5)
    assert (stale.values("written"), stale.values("deleted")) == ([], [b"v"])
    assert ((await stale.get("written")).values, (await stale.get("deleted")).values) == ([b"v"], [])
    assert whole(world, ["written", "deleted"])


@scenario(seeds=2)
async def test_a_node_catches_up_with_no_reads_and_no_hints(world, healing_only_by):
    healing_only_by("anti-entropy")
    nodes = await world.found(5)
    for key in KEYS[:20]:
        await nodes[0].put(key, bytes(5000))
    nodes[1].lose_power()
    for key in KEYS[10:]:
        await (nodes[0].delete(key) if key.endswith("1") else nodes[0].put(key, b"new"))
    nodes[1].start()
    assert not whole(world)
    await world.until(lambda: whole(world), timeout_s=5)


@scenario()
async def test_siblings_past_the_limit_after_a_partition_are_readable_and_resolvable(world):
    a, b, c = await world.found(3)
    world.network.partition([a], [b, c])
    for node in (a, b):
        for index in range(SIBLINGS_MAX):
            await node.put("k", f"{node}{index}".encode(), "none", Quorum(1))
        with pytest.raises(TooManySiblings):
            await node.put("k", b"one too many", "none", Quorum(1))
    world.network.heal()
    await world.settle()
    union = await c.get("k")
    assert len(union.values) == 2 * SIBLINGS_MAX
    await a.put("k", b"resolved", union.context)
    assert (await b.get("k")).values == [b"resolved"]


@scenario(seeds=3)
async def test_a_second_round_of_anti_entropy_moves_nothing(world, healing_only_by):
    healing_only_by("anti-entropy")
    nodes = await world.found(3)
    world.network.stragglers, world.network.straggle_s, world.network.duplication = 0.5, 0.1, 0.2
    for _ in range(10):
        writes = [
            world.rng.choice(nodes).put(key, b"%f" % world.now, world.rng.choice([None, "none"]), Quorum(1))
            for key in world.rng.choices(KEYS[:8], k=20)
        ]
        await asyncio.gather(*writes)
        world.rng.choice(nodes).restart()
    world.network.heal()
    await repair(world)
    before = repair_bytes(nodes)
    await repair(world)
    after = repair_bytes(nodes)
    assert whole(world)
    assert after["root"] > before["root"]
    assert (after["sums"], after["fetch"]) == (before["sums"], before["fetch"])


def test_stored_bytes_and_trees_do_not_depend_on_the_hash_seed():
    program = (
        "from tests.simulation.random_run import RandomRun; run = RandomRun(5); run.run();"
        "print([list(machine.disk.data.items()) for machine in run.world.machines])"
    )
    disks = {
        subprocess.check_output(
            [sys.executable, "-c", program],
            env=ENVIRONMENT | {"PYTHONHASHSEED": seed},
            stderr=subprocess.DEVNULL,
        )
        for seed in "12"
    }
    assert len(disks) == 1


@scenario(repair_interval_s=3600)
async def test_a_round_between_equal_replicas_costs_the_same_at_any_size(world):
    nodes = await world.found(3)
    costs = []
    for count in (10, 3000):
        await asyncio.gather(*(nodes[0].put(f"k{index}", b"v") for index in range(count)))
        await repair(world)
        before = sum(repair_bytes(nodes).values())
        await repair(world)
        costs.append(sum(repair_bytes(nodes).values()) - before)
    assert 0 < costs[0] == costs[1]


@scenario(tombstone_grace_s=2)
async def test_tombstones_and_expired_keys_are_purged_from_every_disk(world):
    nodes = await world.found(4)
    for key in KEYS:
        await nodes[0].put(key, b"v", ttl_s=1 if key.endswith("1") else None)
        if not key.endswith("1"):
            await nodes[1].delete(key)
    await nodes[0].put("kept", b"v")
    await world.until(lambda: {key for node in nodes for key in node.stored_keys()} == {"kept"}, timeout_s=20)
    assert sum(member["keys"] for member in (await nodes[0].status())["members"]) == 3


@scenario(tombstone_grace_s=2)
async def test_a_deleted_key_stays_deleted_however_long_an_owner_was_away(world):
    a, _, away = await world.found(3)
    await a.put("k", b"v", quorum=Quorum(ALL))
    away.lose_power()
    await a.delete("k")
    await asyncio.sleep(100)
    away.start()
    await world.until(lambda: not any(node.stored_keys() for node in world.machines), timeout_s=20)
    assert (await away.get("k", Quorum(ALL))).values == []


@pytest.mark.parametrize("context", [None, "none"])
@scenario(tombstone_grace_s=1)
async def test_a_key_written_after_a_delete_survives_old_hints_and_purges(world, context):
    await world.found(5)
    away, owner, _ = owners = world.owners("k")
    holder = world.outsider("k")
    away.lose_power()
    await holder.put("k", b"old")
    await asyncio.sleep(2)
    holder.lose_power()
    assert holder.hint_count()
    await owner.delete("k")
    away.start()
    await asyncio.sleep(30)
    await owner.put("k", b"new", context)
    holder.start()
    await world.settle()
    await asyncio.sleep(10)
    assert [owner.values("k") for owner in owners] == [[b"new"]] * 3


@scenario(tombstone_grace_s=1)
async def test_a_tombstone_waits_for_the_hints_of_a_member_that_is_no_owner(world, healing_only_by):
    healing_only_by("anti-entropy")
    nodes = await world.found(5)
    away, owner, _ = world.owners("k")
    holder = world.outsider("k")
    away.lose_power()
    await holder.put("k", b"old")
    away.start()
    await owner.delete("k")
    await asyncio.sleep(30)
    assert holder.hint_count()
    healing_only_by("hints", "anti-entropy")
    for node in nodes:
        node.restart()
    await world.until(lambda: not any(node.stored_keys() or node.hint_count() for node in nodes))
    assert (await owner.get("k", Quorum(ALL))).values == []


@scenario(tombstone_grace_s=1)
async def test_a_write_that_was_on_its_way_during_a_purge_is_refused(world):
    a, _, c = nodes = await world.found(3)
    world.network.intercept = lambda source, to, frame: 40 if to == c.address and b"old" in frame else 0
    await a.put("k", b"old")
    world.network.intercept = None
    await a.delete("k")
    await world.until(lambda: not any(node.stored_keys() for node in nodes), timeout_s=30)
    await asyncio.sleep(45)
    assert (await a.get("k", Quorum(ALL))).values == []


@scenario(tombstone_grace_s=1)
async def test_a_tombstone_that_one_owner_has_yet_to_purge_buries_no_new_write(world):
    nodes = await world.found(3)
    leader, slow_clock, lagging = world.owners("k")
    slow_clock.clock_offset_s = -3600
    await leader.delete("k")
    world.network.mute(lagging, b"purge")
    await world.until(lambda: not leader.record("k") and not slow_clock.record("k"), step_s=0.01)
    lagging.lose_power()
    leader.restart()
    await slow_clock.restart().put("k", b"new")
    assert lagging.record("k")
    lagging.start()
    await world.settle()
    assert [node.values("k") for node in nodes] == [[b"new"]] * 3


@scenario(tombstone_grace_s=1)
async def test_a_clock_is_pruned_only_when_a_tombstone_could_be_purged(world):
    a, b, away = await world.found(3)
    await a.put("k", b"first", "none", Quorum(ALL))
    away.lose_power()
    for turn in range(20):
        await a.restart().put("k", b"%d" % turn, (await a.get("k")).context)
    await asyncio.sleep(20)
    grown = len(b.record("k"))
    away.start()
    await world.until(lambda: len(b.record("k")) < grown / 3 and whole(world, ["k"]), timeout_s=30)
    assert (await away.get("k", Quorum(ALL))).values == [b"19"]


@scenario(seeds=3)
async def test_a_full_disk_acknowledges_nothing_says_why_and_recovers(world):
    a, full, c = await world.found(3)
    await full.put("before", b"v", quorum=Quorum(ALL))
    full.disk.full = True
    for key in KEYS:
        await full.put(key, b"v")
    full.restart()
    c.lose_power()
    with pytest.raises(QuorumFailed, match="No space left"):
        await a.put("refused", b"v")
    assert "No space left" in (await a.status())["members"][1]["problem"]
    full.disk.full = False
    await world.until(lambda: all(full.values(key) == [b"v"] for key in KEYS), timeout_s=10)
    assert (await a.put("accepted", b"v")).strict


@scenario(seeds=5)
async def test_no_acknowledged_write_is_lost_when_all_lose_power(world):
    nodes = await world.found(3)
    acknowledged = []

    async def write(key):
        await asyncio.sleep(world.rng.random() * 0.1)
        with suppress(Exception):
            await world.rng.choice(nodes).put(key, b"v")
            acknowledged.append(key)

    writes = asyncio.gather(*map(write, KEYS))
    await asyncio.sleep(0.05)
    for node in nodes:
        node.lose_power()
    await writes
    assert 0 < len(acknowledged) < len(KEYS)
    assert all(sum(node.values(key) == [b"v"] for node in nodes) >= 2 for key in acknowledged)


@scenario(tombstone_grace_s=20)
async def test_a_key_that_is_written_within_every_grace_period_is_still_pruned(world):
    node, *_ = await world.found(3)
    for _ in range(12):
        await node.restart().put("k", b"v", (await node.get("k")).context)
    for _ in range(4):
        await asyncio.sleep(15)
        await node.put("k", b"v", (await node.get("k")).context)
    assert len(decode(node.record("k")).clock.vector) == 1


@scenario()
async def test_removing_the_only_sound_copy_of_a_write_needs_force(world):
    await world.found(4)
    damaged, sound, stale = world.owners("k")
    stale.lose_power()
    await sound.put("k", b"v", quorum=STRICT)
    sound.lose_power(), damaged.lose_power()
    damaged.disk.lose_files()
    damaged.start(), stale.start()
    await asyncio.sleep(5)
    problems = {member["name"]: member["problem"] for member in (await damaged.status())["members"]}
    assert f"waiting for {sound.name}" in problems[damaged.name]
    with pytest.raises(ChangeRefused, match="mending"):
        await stale.admin("remove", [sound.name])
    sound.start()
    await world.until(lambda: not damaged.mending and whole(world, ["k"]))
    assert damaged.values("k") == [b"v"]
