"""What snapshots promise besides their consistency: their life, their cost to clients, and restores."""

import asyncio
from functools import partial

import pytest

from cluster.errors import CallFailed
from kvstore.admin.vitals import Vitals, concerns_of
from kvstore.listing.pages import Listing
from kvstore.model.grants import EVERYTHING, Grant, Role
from kvstore.model.problems import (
    CursorExpired,
    NotImplementedYet,
    QuorumFailed,
    Refused,
    SnapshotNotFound,
    TableInUse,
    TableNotFound,
)
from kvstore.service.snapshots import Restore
from kvstore.service.tables import Call
from kvstore.snapshots import catalog, merging, restoring, taking
from kvstore.snapshots.drafts import CUT, GET_READY, Cut, GetReady
from kvstore.snapshots.schedule import Schedule
from kvstore.storage.disk import Room
from kvstore.tables import definitions
from kvstore.tables.data.schema import KeySchema, Layout, Table
from kvstore.tables.requests import Kind, PageRequest
from tests.simulation.table_load import INDEX, KEYS
from tests.simulation.world import STRICT, scenario
from tests.tables.test_simulated import NAME, alter, ask, create, founded, item, numbers, write

VALUES = {f"k/{number:02}": b"%d" % number for number in range(40)}


def snapshots(machine, method, *arguments):
    return machine.call(lambda node: getattr(node.service.snapshots, method)(EVERYTHING, *arguments))


def page(machine, listing, cursor="", limit=7):
    return machine.call(lambda node: node.service.page(EVERYTHING, listing, cursor, limit))


async def put_all(machine, values):
    await asyncio.gather(*(machine.put(key, value, quorum=STRICT) for key, value in values.items()))


async def contents(machine, cursor="", **listing):
    found = []
    while cursor is not None:
        items, cursor = await page(machine, Listing(values=True, **listing), cursor)
        found += [(key.decode(), its.versions[0].value) for key, its in items]
    assert len(dict(found)) == len(found)
    return dict(found)


async def listed(machine):
    return {it.snapshot.name: it.is_readable for it in (await snapshots(machine, "holdings"))[0]}


def checkpoints(world):
    return sum(len(m.disk.checkpoints.kept) + len(m.disk.checkpoints.drafts) for m in world.machines)


async def restore(machine, steps=10_000, **request):
    total, cursor = [0, 0, 0, {}], None
    for _ in range(steps):
        asked = Restore(**{"name": "before"} | request, cursor=cursor)
        it, cursor = await machine.call(
            lambda node, asked=asked: node.service.restore(EVERYTHING, asked, None)
        )
        total = [total[0] + it.created, total[1] + it.changed, total[2] + it.deleted, total[3] | it.tables]
        if not cursor:
            break
    return total


@scenario(seeds=2, tombstone_grace_s=0)
async def test_it_reads_the_same_after_restarts_a_join_purges_and_the_loss_of_a_node(world):
    machines = await founded(world, 4)
    await put_all(machines[0], VALUES)
    await snapshots(machines[1], "create", "before")
    await put_all(machines[0], dict.fromkeys(VALUES))
    await world.until(lambda: not any(m.record(key) for m in machines for key in VALUES))
    for machine in machines:
        machine.restart()
    joiner = world.machine("b").start()
    await asyncio.sleep(3)
    await world.settle()
    machines[2].empty()
    await joiner.admin("remove", [machines[2].name], force=True)
    await world.settle()
    assert await contents(joiner) == {} and await listed(joiner) == {"before": True}
    assert await contents(joiner, snapshot="before") == VALUES
    backwards = await contents(joiner, snapshot="before", prefix="k/1", descending=True, is_sorted=True)
    assert list(backwards) == [f"k/1{digit}" for digit in "9876543210"]


@scenario()
async def test_keepers_that_were_far_apart_each_give_all_of_it(world, monkeypatch, healing_only_by):
    healing_only_by()
    monkeypatch.setattr(merging, "STEP_RECORDS", 3)
    first, second, stale = await founded(world)
    await create(first)
    await write(first, [item(number, "one") for number in range(0, 30, 2)])
    stale.lose_power()
    await put_all(first, VALUES)
    await write(first, [item(number, "one") for number in range(1, 30, 2)])
    stale.start()
    await asyncio.sleep(3)
    assert len((await snapshots(first, "create", "before")).kept) == 3
    first.disk.checkpoints.kept.clear()
    second.disk.checkpoints.kept.clear()
    assert await contents(first, snapshot="before") == VALUES
    assert len((await snapshots(first, "items", "before", PageRequest(NAME, limit=99))).items) == 30
    stale.lose_power()
    await asyncio.sleep(3)
    assert await listed(first) == {"before": False}
    with pytest.raises(QuorumFailed, match="on no member that answers"):
        await contents(first, snapshot="before")


@scenario()
async def test_one_that_lacks_a_majority_says_so_and_leaves_nothing(world):
    first, *others = await founded(world)
    for machine in others:
        world.network.mute(machine, b"snapshot_resume")
    with pytest.raises(QuorumFailed, match="no snapshot was taken") as failure:
        await snapshots(first, "create", "name")
    assert failure.value.facts["maybe_applied"] is False and await listed(first) == {}
    await world.until(lambda: not checkpoints(world), 2)
    world.network.heal()
    await snapshots(first, "create", "name")
    with pytest.raises(Refused, match="already"):
        await snapshots(others[0], "create", "name")


@scenario(seeds=2)
async def test_a_coordinator_that_dies_in_the_pause_fails_no_write_and_leaves_nothing(world):
    dying, other, *_ = await founded(world, 6)
    world.network.intercept = lambda _, __, frame: 99 * (b"snapshot_resume" in frame)
    taking = asyncio.ensure_future(snapshots(dying, "create", "name"))
    await world.until(lambda: other.node.peers.withhold, step_s=0.001)
    dying.lose_power()
    started = world.now
    await put_all(other, VALUES)
    assert 0.5 < world.now - started < 1
    await asyncio.wait([taking])
    assert taking.exception() and await listed(other) == {}
    await world.until(lambda: not checkpoints(world), 45, 1)


@scenario()
async def test_it_is_taken_with_a_zone_down_and_freed_on_a_member_that_was_down(world):
    machines = await founded(world, 6)
    await put_all(machines[1], VALUES)
    await snapshots(machines[1], "create", "whole")
    for machine in machines[::3]:
        machine.lose_power()
    await snapshots(machines[1], "create", "partial")
    await snapshots(machines[1], "drop", "whole")
    with pytest.raises(SnapshotNotFound):
        await snapshots(machines[2], "get", "whole", "k/01")
    for machine in machines[::3]:
        machine.start()
    await world.until(lambda: checkpoints(world) == 4, 15)
    assert await contents(machines[0], snapshot="partial") == VALUES


@scenario()
async def test_a_plan_names_the_snapshots_that_it_would_make_unreadable(world):
    first, _, third = await founded(world)
    await snapshots(first, "create", "everywhere")
    third.lose_power()
    await snapshots(first, "create", "two")
    third.start()
    await asyncio.sleep(3)
    plans = [await third.admin("plan", [], names) for names in (["n1"], ["n1", "n2"])]
    assert [[it for it in plan.warnings if "snapshot" in it] for plan in plans] == [
        [],
        ["the snapshot(s) two could no longer be read; export what you need of them first"],
    ]


@scenario()
async def test_a_consistent_listing_keeps_its_snapshot_while_it_is_read(world, monkeypatch):
    monkeypatch.setattr(catalog, "UNUSED_MS", 8000)
    first, second, _ = await founded(world)
    await put_all(first, VALUES)
    assert (await page(first, Listing(is_consistent=True), limit=99)).cursor is None
    await world.until(lambda: not checkpoints(world), 2)
    items, cursor = await page(first, Listing(is_consistent=True))
    await put_all(first, dict.fromkeys(VALUES, b"later"))
    for _ in range(3):
        await asyncio.sleep(7)
        assert await contents(second, cursor) == dict(list(VALUES.items())[len(items) :])
    await asyncio.sleep(14)
    with pytest.raises(CursorExpired):
        await contents(second, cursor)
    await world.until(lambda: not checkpoints(world), 12)


@scenario()
async def test_temporary_ones_give_way_and_may_use_the_reserve(world, monkeypatch):
    monkeypatch.setattr(taking, "TEMPORARY_SNAPSHOTS_MAX", 3)
    [machine] = await founded(world, 1)
    machine.disk.room_left = Room.IN_RESERVE
    with pytest.raises(QuorumFailed, match="disk is full"):
        await snapshots(machine, "create", "name")
    other = Grant([(Role.READ, b"")])
    other.identity = b"other"
    oldest = await machine.call(lambda node: node.service.snapshots.create_temporary(other))
    flood = [await snapshots(machine, "create_temporary") for _ in range(5)]
    await asyncio.sleep(1)
    assert set(machine.disk.checkpoints.kept) == {it.id for it in (oldest, *flood[-2:])}


@scenario()
async def test_it_waits_a_moment_for_a_sloppy_write_that_only_stand_ins_have(world):
    await founded(world, 5)
    owners, outsider = world.owners("cart"), world.outsider("cart")
    for owner in owners:
        world.network.mute(owner, b"store_new", b"stamp_each")
    assert not (await outsider.put("cart", b"milk")).strict
    world.network.heal()
    await snapshots(outsider, "create", "name")
    assert await contents(outsider, snapshot="name") == {"cart": b"milk"}


@scenario()
async def test_below_level_3_an_export_still_reads_and_a_snapshot_waits(world):
    machine, *_ = await world.found(3, hold_level=True)
    await put_all(machine, VALUES)
    assert await contents(machine, is_consistent=None) == VALUES
    with pytest.raises(NotImplementedYet, match="level 3"):
        await contents(machine, is_consistent=True)


@scenario()
async def test_the_schedule_outlives_its_leader_keeps_the_last_and_warns_of_a_failure(world):
    machines = await founded(world)
    await snapshots(machines[0], "create", "mine")
    await snapshots(machines[0], "set_schedule", Schedule(4, 2))
    await asyncio.sleep(10.5)
    [leader] = [m for m in machines if m.node.stats.snapshots_taken >= 3]
    earlier, (one, other) = await listed(leader), [m for m in machines if m is not leader]
    leader.lose_power()
    await asyncio.sleep(12)
    assert len(later := await listed(one)) == len(earlier) == 3 and later.keys() & earlier == {"mine"}
    one.disk.room_left = Room.IN_RESERVE
    await asyncio.sleep(7)
    warnings = {it["code"]: it["detail"] for it in (await other.status())["warning_details"]}
    assert "full" in warnings["snapshot_failed"]
    await snapshots(one, "set_schedule", Schedule(4, 1))
    await asyncio.sleep(3)
    assert len(await listed(one)) == 2
    await snapshots(one, "set_schedule", None)
    await asyncio.sleep(2)
    assert not any("scheduled snapshot" in it for it in (await other.status())["warnings"])


@pytest.mark.parametrize(("free_gib", "warns"), [(15, False), (13, True)])
def test_a_disk_that_snapshots_could_fill_names_the_one_to_delete(free_gib, warns):
    sizes = {"disk_used_bytes": 10 << 30, "disk_reserve_bytes": 2 << 30, "disk_free_bytes": free_gib << 30}
    found = dict(concerns_of(Vitals(largest_snapshot="monday", **sizes)))
    assert ("snapshot delete monday" in found.get("snapshots_filling", "")) == warns
    assert not list(concerns_of(Vitals(**sizes)))


@scenario(seeds=2)
async def test_a_restore_that_is_cut_off_and_run_again_changes_only_its_prefix(world, monkeypatch):
    monkeypatch.setattr(restoring, "STEP_KEYS", 3)
    first, second, *_ = await founded(world, 4)
    await put_all(first, VALUES | {"j": b"old", "l": b"old"})
    await snapshots(first, "create", "before")
    newer = {f"k/05/{number}": b"new" for number in range(20)} | {"k/zz": b"new"}
    await put_all(first, dict.fromkeys(list(VALUES)[:30], b"bad") | newer | {"j": None, "l": b"new"})
    await put_all(first, dict.fromkeys(list(VALUES)[::2]))
    spoiled = await contents(first)
    assert await restore(first, prefix="k/", dry_run=True) == [20, 15, 21, {}]
    assert await contents(first) == spoiled
    await restore(first, 5, prefix="k/")
    assert spoiled != await contents(first) != VALUES | {"l": b"new"}
    await restore(second, prefix="k/")
    assert await contents(first) == VALUES | {"l": b"new"}
    assert await restore(second, prefix="k/") == [0, 0, 0, {}]


@scenario()
async def test_a_table_gets_back_its_items_its_indexes_and_its_settings(world, monkeypatch):
    monkeypatch.setattr(restoring, "STEP_ITEMS", 4)
    first, second, _ = await founded(world)
    await create(first)
    await write(first, [*map(item, range(20)), item(20, g=b"not text")])
    await alter(first, partial(definitions.with_index, draft=INDEX, index_id=b"an index"))
    await snapshots(first, "create", "before")
    await alter(first, partial(definitions.without_index, name=INDEX.name))
    await alter(first, partial(definitions.with_ttl, "ends", True))
    await write(first, list(map(item, range(5))), Kind.DELETE)
    await write(first, [item(number, g="bad") for number in range(15, 40)])
    assert await restore(second, table=NAME) == [5, 6, 19, {NAME: "altered"}]
    assert (await ask(first, "table", NAME)).ttl_attribute is None
    assert await numbers(first) == list(range(21)) and await numbers(first, INDEX.name) == list(range(20))

    await ask(first, "delete", NAME, Call())
    await ask(first, "create", Table(NAME, Layout(b"", KeySchema(KEYS.sort))), Call())
    await ask(first, "create", Table("newer", Layout(b"", KEYS)), Call())
    with pytest.raises(TableInUse):
        await restore(second, table=NAME, new_name="newer")
    with pytest.raises(TableNotFound):
        await restore(second, table="mistyped")
    for expected in ([21, 0, 0, {"copy": "created"}], [0, 0, 0, {}]):
        assert await restore(second, table=NAME, new_name="copy") == expected
    fates = {"copy": "deleted", "newer": "deleted", NAME: "replaced"}
    assert (
        await restore(second, all=True, dry_run=True) == await restore(second, all=True) == [21, 0, 21, fates]
    )
    assert [it.name for it in await ask(first, "tables", "", 9)] == [NAME]
    assert await numbers(first, INDEX.name) == list(range(20))


@scenario()
async def test_a_member_cannot_get_ready_while_it_works_out_its_open_proposals_again(world):
    machine, *_ = await world.found(3)

    async def cut_after_a_recount(node):
        ask = partial(node.mesh.peers.ask, node.mesh.membership.me.id)
        node.damage.set_uncounted(True)
        with pytest.raises(CallFailed, match="mending"):
            await ask(GET_READY, GetReady(False))
        node.damage.set_uncounted(False)
        await ask(CUT, Cut(bytes(8), node.mesh.membership.topology.epoch))

    with pytest.raises(CallFailed, match="not yet committed"):
        await machine.call(cut_after_a_recount)
