"""Joins, leaves, removals and replacements, and the faults that meet them half-way."""

import asyncio

import pytest

from cluster.errors import ChangeRefused, NoMajority
from cluster.placement.ring import CELLS
from kvstore.model.encoding import decode
from kvstore.model.problems import Problem, QuorumFailed
from kvstore.replication.quorum import ALL, Quorum
from tests.simulation.world import STRICT, scenario

KEYS = [f"k{index}" for index in range(60)]
VALUE = bytes(1000)


async def loaded(world, size, keys=KEYS, zones="abc"):
    nodes = await world.found(size, zones)
    await asyncio.gather(*(nodes[0].put(key, VALUE, quorum=Quorum(ALL)) for key in keys))
    return nodes


def held_bytes(machine):
    return machine.node.records.tree.size([(0, CELLS)])


def names(machine):
    return sorted(member.name for member in machine.topology.members)


async def check_placed(world, value=VALUE, keys=KEYS):
    await world.settle()
    for key in keys:
        holders = [node for node in world.members() if node.record(key)]
        assert {node: node.values(key) for node in holders} == {owner: [value] for owner in world.owners(key)}
    assert len({node.topology.encode() for node in world.members()}) == 1


@scenario(seeds=2, rebalance_rate=3000)
@pytest.mark.slow
async def test_reads_stay_fresh_while_three_empty_nodes_join(world, healing_only_by):
    healing_only_by()
    nodes = await loaded(world, 3)
    latest = dict.fromkeys(KEYS, VALUE)
    for zone in "abc":
        world.machine(zone).start()
    turns = 0
    while turns < 20 or not all(len(node.topology.members) == 6 for node in nodes):
        turns += 1
        key, other = world.rng.sample(KEYS, 2)
        assert (await world.rng.choice(world.members()).get(key)).values == [latest[key]]
        if turns % 20 == 0:
            latest[other] = VALUE + b"%d" % turns
            await world.rng.choice(world.members()).put(other, latest[other])
    assert turns > 500


@scenario(seeds=3)
async def test_a_coordinator_that_missed_a_whole_join_writes_to_the_current_owners(world, healing_only_by):
    healing_only_by()
    *nodes, stale = await world.found(4)
    old = {key: world.owners(key) for key in KEYS}
    world.network.mute(stale, b"ping", b"_topology")
    for zone in "abc":
        world.machine(zone, weight=4, join=(nodes[0].address,)).start()
    await world.until(lambda: len(nodes[0].topology.members) == 7)
    key = next(key for key in KEYS if len({*old[key]} & {*world.owners(key)}) < 2)
    world.network.heal()
    world.network.mute(stale, b"ping")
    assert stale.topology.epoch == 1
    assert (await stale.put(key, b"v", quorum=STRICT)).strict
    assert sum(owner.values(key) == [b"v"] for owner in world.owners(key)) >= 2


@pytest.mark.parametrize("partitioned", [False, True])
@scenario(seeds=3)
async def test_simultaneous_changes_through_different_members_make_one_ring(world, partitioned):
    nodes = await loaded(world, 5)
    joiners = [world.machine("b", join=(nodes[0].address,)), world.machine("c", join=(nodes[4].address,))]
    if partitioned:
        world.network.partition([*nodes[:2], joiners[0]], [*nodes[2:], joiners[1]])
    for joiner in joiners:
        joiner.start()
    await nodes[2].admin("leave", "n4")
    await asyncio.sleep(10)
    world.network.heal()
    await check_placed(world)
    assert names(nodes[0]) == ["n1", "n2", "n3", "n5", "n6", "n7"]
    assert not nodes[3].stored_keys()


@pytest.mark.parametrize("victim", ["joiner", "source"])
@pytest.mark.parametrize("restarted", [True, False])
@scenario(rebalance_rate=3000, give_up_move_after_s=10)
async def test_a_move_resumes_or_aborts_when_an_end_is_killed(world, victim, restarted):
    nodes = await loaded(world, 3)
    joiner = world.machine("a").start()
    await world.until(lambda: len(joiner.stored_keys()) > 10)
    killed = joiner if victim == "joiner" else nodes[0]
    killed.lose_power()
    for key in KEYS:
        await nodes[1].put(key, VALUE, quorum=STRICT)
    if restarted:
        killed.start()
        await check_placed(world)
    await world.until(lambda: nodes[1].topology.stable)
    aborted = victim == "joiner" and not restarted
    assert ("n4" in names(nodes[1]), nodes[1].topology.last_abort) == (
        not aborted,
        "n4 stayed down" if aborted else None,
    )
    assert all([(await nodes[2].get(key, STRICT)).values == [VALUE] for key in KEYS])


@scenario(rebalance_rate=20_000)
async def test_a_joiner_that_is_killed_fetches_little_again(world):
    keys = [f"k{index}" for index in range(1000)]
    nodes = await loaded(world, 3, keys)
    joiner = world.machine("a").start()
    await world.until(lambda: held_bytes(joiner) > 300_000)
    fetched = joiner.node.throttle.bytes_transferred
    joiner.restart()
    await check_placed(world, keys=keys)
    assert fetched + joiner.node.throttle.bytes_transferred <= 1.05 * held_bytes(joiner)
    assert [node.node.throttle.bytes_transferred for node in nodes] == [0, 0, 0]


@scenario(rebalance_rate=10_000)
async def test_a_move_keeps_to_the_throttle_and_to_a_new_one_at_once(world):
    nodes = await loaded(world, 3, [f"k{index}" for index in range(1000)])
    joiner = world.machine("a").start()
    await world.until(joiner.stored_keys)
    for rate in (10_000, 25_000):
        await nodes[1].admin("throttle", rate)
        before = held_bytes(joiner)
        await asyncio.sleep(10)
        assert 0.8 <= (held_bytes(joiner) - before) / 10 / rate <= 1.1
    move = (await nodes[2].status())["move"]
    assert 0 < move["bytes_done"] < move["bytes_total"]
    assert await world.until(lambda: joiner.topology.stable) == pytest.approx(move["eta_s"], abs=1.5)
    assert nodes[0].restart().node.throttle.rate() == 25_000


@scenario(rebalance_rate=5000)
async def test_a_stream_that_falls_silent_times_out_and_resumes(world):
    nodes = await loaded(world, 3)
    joiner = world.machine("a", weight=8).start()
    for index in range(3):
        await nodes[0].put(f"larger than a burst {index}", bytes(20_000))
    await world.until(joiner.stored_keys)
    world.network.mute(joiner, b"fetch")
    await asyncio.sleep(12)
    assert "timeout" in (await nodes[0].status())["move"]["last_error"]
    world.network.heal()
    await check_placed(world)
    await check_placed(world, bytes(20_000), [f"larger than a burst {index}" for index in range(3)])


@scenario(seeds=2, tombstone_grace_s=1)
async def test_nothing_returns_from_a_former_owner(world):
    nodes = await loaded(world, 3)
    joiner = world.machine("a").start()
    await world.until(lambda: "n4" in names(nodes[0]))
    await asyncio.gather(*(nodes[1].delete(key) for key in KEYS))
    await world.until(lambda: not any(node.stored_keys() for node in world.machines))
    joiner.lose_power()
    await nodes[1].admin("remove", ["n4"])
    await world.settle()
    assert await nodes[0].keys() == []


@pytest.mark.parametrize("cut_s", [0, 2])
@scenario()
async def test_a_hand_over_ends_however_long_the_throttle_makes_it(world, cut_s):
    *stayers, leaver = await loaded(world, 4)
    world.network.mute(leaver, b"absorb")
    await stayers[0].admin("leave", leaver.name)
    await world.until(lambda: leaver.name not in names(stayers[0]))
    # Its copies are now stale, so they differ from the owners' on every attempt.
    await asyncio.gather(*(stayers[0].put(key, b"new") for key in KEYS))
    await stayers[0].admin("throttle", held_bytes(leaver) // 60)
    started = world.now
    while not leaver.node.membership.removed:
        assert world.now - started < 150
        world.network.partition([leaver], stayers)
        await asyncio.sleep(cut_s)
        world.network.heal()
        await asyncio.sleep(20)
    assert world.now - started > 50


@scenario(tombstone_grace_s=1, rebalance_rate=3000, give_up_move_after_s=3)
async def test_a_joiner_reuses_nothing_from_a_move_that_gave_up_on_it(world):
    nodes = await loaded(world, 3)
    joiner = world.machine("a").start()
    await world.until(lambda: len(joiner.stored_keys()) > 10)
    await asyncio.sleep(1)
    joiner.lose_power()
    await world.until(lambda: nodes[0].topology.stable)
    await asyncio.gather(*(nodes[0].delete(key) for key in KEYS[:30]))
    await asyncio.gather(*(nodes[0].put(key, b"new") for key in KEYS[30:]))
    await world.until(lambda: all(len(node.stored_keys()) == 30 for node in nodes))
    joiner.start()
    await check_placed(world, b"new", KEYS[30:])
    assert sorted(await joiner.keys()) == sorted(KEYS[30:])


@pytest.mark.parametrize("change", ["remove the target", "drain the holder"])
@scenario()
async def test_hints_reach_the_current_owners(world, healing_only_by, change):
    healing_only_by("hints")
    nodes = await world.found(6)
    *absent, present = owners = world.owners("k")
    holder, *outsiders = [node for node in nodes if node not in owners]
    for node in owners + outsiders:
        node.lose_power()
    await holder.put("k", b"only in hints", quorum=Quorum(1))
    for node in [*outsiders, present]:
        node.start()
    if change == "remove the target":
        absent.pop().start()
        await holder.admin("remove", [absent[0].name])
    else:
        await present.admin("leave", holder.name)
        await asyncio.sleep(5)
        assert holder.ready
        for node in absent:
            node.start()
    await check_placed(world, b"only in hints", ["k"])
    assert not holder.hint_count()


@scenario(seeds=3)
async def test_a_removed_node_never_returns_even_through_one_that_missed_the_removal(world):
    *nodes, away, removed = await loaded(world, 5)
    away.lose_power()
    removed.lose_power()
    await nodes[0].admin("remove", [removed.name])
    world.network.partition([away, removed], nodes)
    away.start(), removed.start()
    await asyncio.sleep(10)
    world.network.heal()
    await check_placed(world)
    assert names(away) == ["n1", "n2", "n3", "n4"]
    assert "removed" in (await removed.restart().status())["problem"]
    with pytest.raises(Problem, match="removed"):
        await removed.get("k0")


@scenario(seeds=3)
async def test_an_emptied_first_node_replaces_itself_under_a_new_id(world):
    first, second, _ = await loaded(world, 3)
    before, cluster_id = first.topology.members[0], first.topology.cluster_id
    first.empty()
    first.start(rebalance_rate=20_000)
    await world.until(first.stored_keys)
    assert (await second.status())["members"][0]["state"] == "joining"
    await check_placed(world)
    after = next(member for member in second.topology.members if member.name == "n1")
    assert (first.topology.cluster_id, after.tokens) == (cluster_id, before.tokens)
    assert after.id != before.id


@scenario()
async def test_a_dead_node_is_replaced_by_name_but_a_live_one_is_not(world):
    nodes = await loaded(world, 4)
    tokens = next(member.tokens for member in nodes[0].topology.members if member.name == "n2")
    heir = world.machine("b", replace="n2").start()
    await asyncio.sleep(5)
    assert "still answers" in (await heir.status())["problem"]
    nodes[1].lose_power()
    await world.until(lambda: "n5" in names(nodes[0]))
    await check_placed(world)
    assert [member.tokens for member in heir.topology.members if member.name in ("n2", "n5")] == [tokens]


@scenario(seeds=5)
async def test_when_owners_get_fewer_those_that_stay_merge_what_they_missed(world, healing_only_by):
    healing_only_by()
    a, b, stale = await world.found(3)
    stale.lose_power()
    await a.put("k", b"v")
    stale.start()
    await asyncio.gather(a.admin("leave", "n1", force=True), b.admin("leave", "n2", force=True))
    await world.until(lambda: names(stale) == ["n3"], step_s=0.001)
    assert (await stale.get("k", STRICT)).values == [b"v"]


@scenario()
async def test_a_cluster_grows_from_one_node_and_shrinks_back(world):
    await loaded(world, 1)
    for zones in ("b", "cab", "c"):
        for zone in zones:
            world.machine(zone).start()
        await check_placed(world)
    last = world.machines[-1]
    await last.admin("reweight", last.name, 2.0)
    await check_placed(world)
    for node in world.machines[:-1]:
        await last.admin("leave", node.name, force=True)
        await check_placed(world)
    assert (names(last), sorted(last.stored_keys())) == (["n6"], sorted(KEYS))


@scenario(rebalance_rate=2000)
async def test_an_abort_restores_the_ring_and_keeps_the_writes_made_meanwhile(world):
    nodes = await loaded(world, 3)
    members = nodes[0].topology.members
    joiner = world.machine("a").start()
    await world.until(joiner.stored_keys)
    await asyncio.gather(*(joiner.put(key, b"new") for key in KEYS))
    await nodes[1].admin("abort")
    await check_placed(world, b"new")
    assert (nodes[0].topology.members, joiner.ready) == (members, False)


@scenario()
async def test_risky_changes_need_force_and_a_lost_majority_can_be_recovered(world):
    a, b, c = await loaded(world, 3)
    with pytest.raises(ChangeRefused, match="--force"):
        await a.admin("leave", "n2")
    with pytest.raises(ChangeRefused, match="still answers"):
        await a.admin("remove", ["n2"], force=True)
    b.lose_power(), c.lose_power()
    with pytest.raises(NoMajority):
        await a.admin("throttle", 1)
    assert (await a.admin("remove", ["n2", "n3"], force=True, dry_run=True)).share_at_risk == 1
    await a.admin("remove", ["n2", "n3"], force=True)
    await world.until(lambda: a.topology.stable)
    assert (await a.get("k0", STRICT)).values == [VALUE]
    b.start(), c.start()
    await world.until(lambda: not b.ready and not c.ready)


@pytest.mark.parametrize(("size", "lost"), [(6, 2), (9, 3)])
@scenario()
async def test_removed_owners_never_lower_the_copies_of_a_write(world, size, lost):
    await world.found(size)
    outsider, gone = world.outsider("k"), world.owners("k")[:lost]
    for owner in gone:
        owner.lose_power()
    await outsider.admin("remove", [owner.name for owner in gone], force=True)
    assert not outsider.topology.move
    for request in (outsider.put("k", b"refused", quorum=STRICT), outsider.get("k")):
        with pytest.raises(QuorumFailed):
            await request
    assert not (await outsider.put("k", b"v")).strict
    assert sum(bool(node.record("k") or node.hint_count()) for node in world.members()) >= 2
    await check_placed(world, b"v", ["k"])


@scenario(rebalance_rate=1)
async def test_a_forced_removal_ousts_nodes_that_had_made_removals_of_their_own(world):
    a, b, c = await loaded(world, 3)
    a.lose_power()
    joiner = world.machine("a").start()
    await world.until(lambda: b.topology.move)
    await b.admin("abort")
    await asyncio.sleep(3)
    for node in (joiner, b, c):
        node.lose_power()
    await a.start().admin("remove", ["n2", "n3"], force=True)
    b.start(), c.start()
    await world.until(lambda: world.members() == [a], timeout_s=10)


@scenario()
async def test_a_change_that_was_half_agreed_does_not_wait_for_the_next(world):
    nodes = await world.found(3)
    world.network.mute(nodes[0], b"accept")
    with pytest.raises(NoMajority):
        await nodes[0].admin("throttle", 1234)
    world.network.heal()
    await world.until(lambda: all(node.topology.rate == 1234 for node in nodes), timeout_s=10)


@scenario(vnodes=128)
async def test_a_join_adds_few_entries_to_the_clock_of_a_busy_key(world):
    node, *_ = await loaded(world, 3, [f"k{index}" for index in range(1000)])
    joiner = world.machine("a").start()
    while not (joiner.ready and node.topology.stable and node.node.records.live_keys < 600):
        for key in "abcd":
            await node.put(key, b"v", (await node.get(key)).context)
    assert all(len(decode(world.owners(key)[0].record(key)).clock.vector) <= 6 for key in "abcd")
