"""No commands and deaths, without --force, leave fewer copies or zones, or destroy a copy that is needed."""

import asyncio

import pytest

from cluster.errors import ChangeRefused
from kvstore.model.problems import Problem
from kvstore.replication.quorum import Quorum
from tests.moves.test_ring_changes import KEYS, check_placed, loaded, names
from tests.simulation.world import STRICT, scenario


async def swapping(world, old):
    """A slow move in which three new nodes take over from `old`."""
    joiners = [world.machine(node.settings.zone).start() for node in old]
    await world.until(lambda: all(joiner.ready for joiner in joiners), step_s=0.01)
    for node in old:
        await node.admin("leave", node.name)
    return joiners


@scenario(rebalance_rate=500, give_up_move_after_s=3)
async def test_leaves_wait_when_the_joiners_that_allowed_them_die(world):
    old = await loaded(world, 3)
    survivor, *dead = await swapping(world, old)
    await world.until(survivor.stored_keys)
    for joiner in dead:
        joiner.lose_power()
    await asyncio.sleep(10)
    await survivor.admin("throttle", 1 << 20)
    await world.until(lambda: survivor.topology.stable)
    assert names(survivor) == ["n2", "n3", "n4"]
    found = (await survivor.status())["warning_details"]
    warnings = [warning["detail"] for warning in found if warning["code"] == "leave_waits"]
    assert [("n2" in line, "n3" in line, "zone" in line) for line in warnings] == [
        (True, False, True),
        (False, True, True),
    ]
    for joiner in dead:
        joiner.start()
    await world.until(lambda: names(survivor) == ["n4", "n5", "n6"])
    await check_placed(world)


@scenario(rebalance_rate=2000)
async def test_a_move_that_is_planned_again_wipes_no_last_copy(world):
    nodes = await loaded(world, 6)
    old, stayer = nodes[:3], nodes[3]
    joiners = await swapping(world, old)
    theirs = [key for key in KEYS if set(world.owners(key)) == set(old)]
    await world.until(lambda: any(joiner.record(key) for joiner in joiners for key in theirs))
    copied = [key for key in theirs if any(joiner.record(key) for joiner in joiners)]
    for node in old:
        node.lose_power()
    await stayer.admin("remove", [node.name for node in old], force=True)
    await asyncio.sleep(2 * stayer.settings.repair_interval_s)  # Only anti-entropy spreads such a copy.
    await check_placed(world, keys=copied)


@scenario()
async def test_removed_nodes_learn_it_from_members_that_they_never_knew(world):
    survivor, *removed = await loaded(world, 3)
    for node in removed:
        node.lose_power()
    await survivor.admin("remove", ["n2", "n3"], force=True)
    living = [world.machine(zone, join=(survivor.address,)).start() for zone in "bc"]
    await world.settle()
    survivor.lose_power()
    world.machine("a", replace="n1", join=(living[0].address,)).start()
    await world.settle()
    for node in removed:
        node.start(join=tuple(node.address for node in living))
    await world.until(lambda: not any(node.ready for node in removed), timeout_s=1)
    with pytest.raises(Problem, match="removed"):
        await removed[0].get("k0")


@pytest.mark.parametrize("ended_by", ["abort", "death"])
@scenario(rebalance_rate=500, give_up_move_after_s=3)
async def test_a_replacement_that_fails_does_not_shrink_the_cluster(world, ended_by):
    first, _, lost = await loaded(world, 3)
    lost.empty()
    await world.until(lost.start().stored_keys)
    if ended_by == "abort":
        with pytest.raises(ChangeRefused, match="2 member"):
            await first.admin("abort")
    lost.empty()
    await asyncio.sleep(15)
    assert len(first.topology.members) == 3
    lost.start(rebalance_rate=1 << 20)
    await check_placed(world)
    assert names(first) == ["n1", "n2", "n3"]


@pytest.mark.parametrize("at_once", [True, False])
@scenario(rebalance_rate=100)
async def test_removing_two_owners_of_a_key_needs_force(world, at_once):
    await loaded(world, 6)
    outsider, gone = world.outsider("k0"), world.owners("k0")[:2]
    for owner in gone:
        owner.lose_power()
    if not at_once:
        await outsider.admin("remove", [gone.pop().name])
    with pytest.raises(ChangeRefused, match=r"\d% of the keys.*--force"):
        await outsider.admin("remove", [owner.name for owner in gone])
    assert (await outsider.admin("remove", [owner.name for owner in gone], dry_run=True)).needs_force


@scenario()
async def test_a_replacement_in_another_zone_may_not_cost_a_zone(world):
    first, _, lost = await loaded(world, 3)
    lost.lose_power()
    heir = world.machine("a", replace="n3").start()
    await asyncio.sleep(10)
    assert names(first) == ["n1", "n2", "n3"]
    assert "2 zone(s)" in (await heir.status())["problem"]


@scenario(rebalance_rate=100)
async def test_a_write_never_has_fewer_copies_than_it_asked_for(world):
    first, _, lost = await loaded(world, 3)
    lost.lose_power()
    await first.admin("remove", ["n3"], force=True)
    while not first.topology.stable:
        with pytest.raises(Problem):
            await first.put("k", b"v", quorum=Quorum(3))
        await asyncio.sleep(0.05)


@pytest.mark.parametrize("index", range(4))
@scenario(give_up_move_after_s=3, rebalance_rate=1 << 20)
async def test_a_join_ends_or_aborts_whichever_member_is_down(world, index):
    """A third zone takes copies from the first two, whose members then pass arcs among themselves."""
    nodes = await loaded(world, 4, zones="ab")
    down = nodes.pop(index)
    down.lose_power()
    joiner = world.machine("c").start()
    await world.until(lambda: nodes[0].topology.move)
    await world.until(lambda: nodes[0].topology.stable, timeout_s=30)
    await asyncio.sleep(10)
    if joiner.name not in names(nodes[0]):
        assert (await nodes[0].status())["last_abort"] == f"{down.name} stayed down"
        assert down.name in (await joiner.status())["problem"]
    down.start()
    await world.until(lambda: joiner.name in names(nodes[0]))
    await check_placed(world)


@scenario(rebalance_rate=100)
async def test_an_abort_stops_a_move_that_a_later_request_would_undo(world):
    first, *_ = await loaded(world, 4)
    members = first.topology.members
    await first.admin("reweight", "n1", 3.0)
    await world.until(lambda: first.topology.move)
    await first.admin("reweight", "n1", 1.0)
    await first.admin("abort")
    assert (first.topology.stable, first.topology.members) == (True, members)


@pytest.mark.parametrize(("bits_per_s", "size"), [(5_000_000, 4 << 20), (100_000, 100_000)])
@scenario()
async def test_a_join_ends_over_any_link_that_makes_progress(world, bits_per_s, size):
    first, *_ = await world.found(3)
    keys, value = KEYS[:8], world.rng.randbytes(size)
    for key in keys:
        await first.put(key, value, quorum=Quorum(3))
    joiner = world.machine("a", weight=4)
    world.network.bytes_per_s[joiner.address] = bits_per_s / 8
    joiner.start()
    await world.until(lambda: joiner.name in names(first), timeout_s=1.5 * 8 * size * 8 / bits_per_s)
    await check_placed(world, value, keys)


@scenario()
async def test_halves_that_removed_each_other_both_say_so_when_they_meet(world, caplog):
    nodes = await loaded(world, 4, zones="abcd")
    left, right = nodes[:2], nodes[2:]
    world.network.partition(left, right)
    await left[0].admin("remove", ["n3", "n4"], force=True)
    await right[0].admin("remove", ["n1", "n2"], force=True)
    await asyncio.sleep(10)
    world.network.heal()
    await asyncio.sleep(30)
    for node in nodes:
        assert "cluster_split" in [warning["code"] for warning in (await node.status())["warning_details"]]
    assert any(record.levelname == "ERROR" and "split" in record.message for record in caplog.records)
    for node in right:
        node.lose_power()
    await asyncio.sleep(120)
    assert not any("split" in warning for warning in (await left[0].status())["warnings"])


@pytest.mark.parametrize(("replicas", "named"), [(4, "2 of the 4 copies"), (2, "1 of the 2 copies")])
@scenario()
async def test_a_layout_in_which_one_zone_can_cost_a_quorum_is_named(world, caplog, replicas, named):
    nodes = await world.found(6, replicas=replicas)
    assert [named in warning for warning in (await nodes[0].status())["warnings"]] == [True]
    assert any(record.levelname == "WARNING" and named in record.message for record in caplog.records)


@scenario(replicas=5)
async def test_a_layout_that_survives_any_zone_is_not(world):
    nodes = await world.found(6)
    assert (await nodes[0].status())["warnings"] == []
    for node in nodes[::3]:
        node.lose_power()
    assert (await nodes[1].get("absent", STRICT)).values == []
