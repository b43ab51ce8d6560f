"""What tables promise besides their order: TTL, builds, freeing, and what a query or a repair costs."""

import asyncio
import json
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import count

import pytest

from kvstore.fronts.dynamodb.batches import BatchWriteItem, batch_write_item
from kvstore.fronts.dynamodb.operations import Context, decoded
from kvstore.model.grants import EVERYTHING
from kvstore.model.problems import AnswerForgotten, NotImplementedYet, Problem, QuorumFailed, TableNotFound
from kvstore.service.load import Share
from kvstore.service.tables import Call
from kvstore.storage.disk import ITEM_DEADLINES, RECORDS
from kvstore.tables import building, definitions
from kvstore.tables.catalog import key_of
from kvstore.tables.data import receipts
from kvstore.tables.data.keys import item_key
from kvstore.tables.data.schema import Index, KeyAttribute, KeySchema, Layout, Table
from kvstore.tables.data.values import item_from
from kvstore.tables.requests import ItemWrite, Kind, PageRequest, WriteOptions
from tests.simulation.random_run import RandomRun
from tests.simulation.table_load import INDEX, KEYS
from tests.simulation.table_races import FIRST_STEPS, delaying
from tests.simulation.world import WALL_START_S, scenario, text_of

NAME = "orders"


def ask(machine, method, *arguments):
    return machine.call(lambda node: getattr(node.service.tables, method)(EVERYTHING, *arguments))


def create(machine, *indexes):
    return ask(machine, "create", Table(NAME, Layout(b"", KEYS, indexes)), Call())


def alter(machine, alteration):
    return ask(machine, "alter", NAME, alteration, Call())


def item(number, pk=None, **more):
    return {"pk": pk or str(number), "sk": f"{number:06}", "g": "g", "v": Decimal(number), **more}


async def write(machine, items, kind=Kind.PUT):
    writes = [
        ItemWrite(NAME, kind, it if kind is Kind.PUT else {name: it[name] for name in KEYS.names})
        for it in items
    ]
    done = await machine.call(
        lambda node: node.service.tables.write_each(EVERYTHING, writes, Call(), Share(node.service.load))
    )
    assert not any(it.report.failure for it in done)


async def numbers(machine, index=None, **more):
    page = await ask(machine, "page", PageRequest(NAME, index, **more))
    return sorted(int(item_from(it)["v"]) for it in page.items)


def held_by(world, owner_id):
    return sum(
        key.startswith(RECORDS) and key[10:18] == owner_id for m in world.members() for key in m.disk.data
    )


async def founded(world, size=3):
    machines = await world.found(size)
    await world.until(lambda: all(machine.knows_the_time for machine in machines))
    return machines


@scenario()
async def test_items_go_within_a_minute_of_their_ttl_also_older_ones_and_with_an_owner_down(world):
    first, second, third = await founded(world)
    table, now_s = await create(first, INDEX), WALL_START_S
    ends = [
        Decimal(now_s + 20),
        Decimal(now_s - 60),
        Decimal(now_s + 9000),
        Decimal(1),
        str(now_s),
        Decimal(1000 * now_s),
    ]
    await write(first, [item(number, ends=ends[number % 6]) for number in range(24)])
    await alter(second, partial(definitions.with_ttl, "ends", True))
    await write(first, [item(0, ends=ends[2]), item(24, ends=ends[0])])
    third.lose_power()
    await asyncio.sleep(15)
    assert await numbers(second) == [it for it in range(25) if it % 6 != 1]
    await asyncio.sleep(20)
    assert (
        await numbers(second)
        == await numbers(first, INDEX.name)
        == [0, *(it for it in range(24) if it % 6 > 1)]
    )
    await alter(second, partial(definitions.with_ttl, "ends", False))
    await world.until(
        lambda: not any(key.startswith(ITEM_DEADLINES + table.layout.id) for key in first.disk.data)
    )


@scenario(seeds=2)
async def test_tables_come_and_go_with_a_zone_down_and_their_space_is_freed_everywhere(world):
    machines = await founded(world, 6)
    old = await create(machines[0], INDEX)
    await write(machines[1], list(map(item, range(50))))
    down, up = machines[::3], [m for m in machines if m not in machines[::3]]
    for machine in down:
        machine.lose_power()
    await asyncio.sleep(3)
    await ask(up[0], "delete", NAME, Call())
    for machine in up:
        with pytest.raises(TableNotFound):
            await numbers(machine)
    await create(up[1], INDEX)
    await write(up[2], [item(7)])
    for machine in down:
        machine.start()
    await world.until(
        lambda: not any(held_by(world, owner_id) for owner_id in old.layout.ids) and len(world.members()) == 6
    )
    for machine in machines:
        assert await numbers(machine) == await numbers(machine, INDEX.name) == [7]


@scenario()
async def test_a_write_that_outlives_its_table_is_not_acknowledged_and_reaches_no_new_one(world):
    first, second, _ = await founded(world)
    await create(first)
    put = ItemWrite(NAME, Kind.PUT, item(1))
    late = asyncio.ensure_future(
        first.call(
            lambda node: delaying(FIRST_STEPS, 1.5)(node.service.tables).write(
                EVERYTHING, put, Call(), Share(node.service.load)
            )
        )
    )
    await asyncio.sleep(0.1)
    await ask(second, "delete", NAME, Call())
    await create(second)
    with pytest.raises(TableNotFound):
        await late
    assert await numbers(second) == []


@scenario()
async def test_a_table_that_is_created_during_a_listing_is_not_freed(world):
    (machine,) = await founded(world, 1)
    await ask(machine, "create", Table("other", Layout(b"", KEYS)), Call())
    catalog, listed = machine.node.tables.catalog, world.loop.create_future()

    async def slowly(listing=catalog.tables):
        tables = [table async for table in listing()]
        world.loop.call_soon(lambda: listed.done() or listed.set_result(None))
        await asyncio.sleep(1)
        for table in tables:
            yield table

    catalog.tables = slowly
    await listed
    await create(machine)
    await write(machine, [item(1)])
    await asyncio.sleep(10)
    assert await numbers(machine) == [1]


@scenario()
async def test_a_build_goes_on_from_its_place_when_its_node_dies_and_a_dropped_index_is_freed(
    world, monkeypatch
):
    monkeypatch.setattr(building, "STEP_ITEMS", 2)
    machines = await founded(world)
    await create(machines[0])
    await write(machines[0], list(map(item, range(200))))
    builder, other, _ = world.owners(text_of(key_of(NAME)))
    await alter(other, partial(definitions.with_index, draft=INDEX, index_id=b"an index"))
    await world.until(lambda: builder.node.stats.items_indexed > 100)
    builder.lose_power()
    assert (await ask(other, "table", NAME)).build
    for _ in range(60):
        await asyncio.sleep(0.5 * bool((await ask(other, "table", NAME)).build))
    assert await numbers(other, INDEX.name) == list(range(200))
    await alter(other, partial(definitions.without_index, name=INDEX.name))
    builder.start()
    await world.until(lambda: builder.ready and not held_by(world, b"an index"))


@scenario()
async def test_a_query_passes_no_deleted_item_and_asks_only_its_owners(world):
    machines = await founded(world, 6)
    await create(machines[0])
    items = [item(number, "queue") for number in range(300)]
    await write(machines[0], items)
    await write(machines[0], items[:290], Kind.DELETE)
    await asyncio.sleep(1)

    def sent():
        return [m.node.peers.bytes_sent["scan_index"] + m.node.stats.replica_operations for m in machines]

    before = sent()
    assert await numbers(machines[0], key_tests={"pk": ("=", ["queue"])}, limit=2) == [290, 291]
    assert sum(sent()) - sum(before) < 3000


@scenario(repair_interval_s=2)
async def test_the_repair_of_a_large_partition_fetches_only_what_differs(world, monkeypatch):
    monkeypatch.setattr("cluster.moves.reconcile.LISTED_RECORDS_MAX", 100)
    monkeypatch.setattr("cluster.moves.reconcile.SCAN_RECORDS_MAX", 50)
    first, _, third = await founded(world)
    await create(first)
    await write(first, [item(number, "one") for number in range(600)])
    await asyncio.sleep(1)
    third.lose_power()
    await asyncio.sleep(3)
    await write(first, [item(599, "one", more="")])
    third.start()
    await world.until(lambda: third.node.stats.anti_entropy_records)
    await asyncio.sleep(5)
    assert third.node.stats.anti_entropy_records < 5


@scenario(hold_level=True)
async def test_tables_wait_for_the_level(world):
    (machine,) = await founded(world, 1)
    with pytest.raises(NotImplementedYet, match="tables wait for level 3"):
        await create(machine)


def test_an_item_with_no_room_for_receipts_still_takes_no_write_twice(monkeypatch):
    monkeypatch.setattr(receipts, "RECEIPTS_MAX", 1)
    for seed in range(4):
        assert not RandomRun(seed, ["repeat_after_a_delete"], only_tables=True).run().violations


FIRST, REPEAT = Call(b"call"), Call(b"call", is_repeat=True)


def send(machine, method, writes, *call, tamper=lambda it: it):
    return machine.call(
        lambda node: getattr(tamper(node.service.tables), method)(
            EVERYTHING, writes, *call, Share(node.service.load)
        )
    )


@scenario()
async def test_a_delete_that_comes_after_its_refused_repeat_spares_the_new_table(world):
    first, second, _ = await founded(world)
    for _ in range(2):
        with pytest.raises(TableNotFound):
            await ask(second, "delete", NAME, REPEAT)
    await create(second)
    await write(second, [item(1)])
    with pytest.raises(AnswerForgotten):
        await ask(first, "delete", NAME, FIRST)
    assert await numbers(second) == [1]


@pytest.mark.parametrize("in_a_transaction", [False, True])
@scenario()
async def test_a_write_that_waited_in_a_frozen_node_stays_out_of_a_new_table(world, in_a_transaction):
    frozen, other, _ = await founded(world)
    await create(other)
    await asyncio.sleep(2)
    put = ItemWrite(NAME, Kind.PUT, item(1))
    request = ("write_together", [put], FIRST, None) if in_a_transaction else ("write", put, FIRST)
    frozen.loop.freeze()
    late = asyncio.ensure_future(send(frozen, *request))
    await asyncio.sleep(5)
    await ask(other, "delete", NAME, Call())
    await create(other)
    frozen.loop.thaw()
    with pytest.raises(QuorumFailed, match="stood still"):
        await late
    assert await numbers(other) == []
    await asyncio.sleep(1)
    await send(frozen, *request)
    assert await numbers(other) == [1]


@scenario()
async def test_a_repeated_batch_returns_no_item_to_be_written_again(world):
    machines = await founded(world, 6)
    layout, catalog = (await create(machines[0])).layout, world.owners(text_of(key_of(NAME)))
    owners = (world.owners(text_of(item_key(layout, item(number)))) for number in range(12))
    down = next(its[:2] for its in ([m for m in each if m not in catalog] for each in owners) if its[1:])
    puts = [{"PutRequest": {"Item": {name: {"S": item(n)[name]} for name in KEYS.names}}} for n in range(12)]

    def batch(call, node):
        context = Context(node.service.tables, EVERYTHING, call, Share(node.service.load), "", "")
        return batch_write_item(context, decoded(json.dumps({"RequestItems": {NAME: puts}}), BatchWriteItem))

    await catalog[0].call(partial(batch, FIRST))
    for machine in down:
        machine.lose_power()
    await asyncio.sleep(4)
    assert (await catalog[0].call(partial(batch, Call(b"other"))))["UnprocessedItems"]
    with pytest.raises(QuorumFailed):
        await catalog[0].call(partial(batch, REPEAT))


@scenario()
async def test_an_empty_answer_is_repeated_and_a_large_one_goes_with_the_next_write(world):
    machine, *_ = await founded(world)
    table, old = await create(machine), WriteOptions(returns="ALL_OLD")
    for call in (FIRST, REPEAT):
        put = ItemWrite(NAME, Kind.PUT, item(1, large="x" * 100_000), old)
        assert (await send(machine, "write", put, call)).report.attributes == b""
    await send(machine, "write", ItemWrite(NAME, Kind.DELETE, {"pk": "1", "sk": "000001"}, old), Call())
    await write(machine, [item(1)])
    await asyncio.sleep(1)
    assert len(machine.record(text_of(item_key(table.layout, item(1))))) < 1000


@scenario()
async def test_an_item_that_moves_on_during_a_query_is_on_its_page_once(world):
    machine, other, _ = await founded(world)
    await create(machine, INDEX)
    await write(machine, list(map(item, range(300))))
    lister, tables = machine.node.tables.registers.lister, machine.node.tables

    async def move_after(*arguments, stretch=lister.stretch, **options):
        if options.get("cell") is not None and next(stretches) == 1:
            await tables.writer.write(ItemWrite(NAME, Kind.PUT, item(0, v=Decimal(2000))), None)
        return await stretch(*arguments, **options)

    lister.stretch, stretches = move_after, count()
    assert await numbers(machine, INDEX.name, key_tests={"g": ("=", ["g"])}) == list(range(300))
    assert (await numbers(other))[-1] == 2000


@scenario()
async def test_an_item_that_one_index_has_shown_is_in_the_newer_one_too(world):
    dying, other, _ = await founded(world)
    await create(other, INDEX)
    await write(other, [item(1)])
    put, newer = ItemWrite(NAME, Kind.PUT, item(1, h="h")), KeySchema((KeyAttribute("h", "S"),))
    late = asyncio.ensure_future(
        send(dying, "write", put, Call(), tamper=delaying(FIRST_STEPS, 3, dies_after=True))
    )
    await asyncio.sleep(0.1)
    draft = Index(b"", "newer", newer, False, "ALL")
    await alter(other, partial(definitions.with_index, draft=draft, index_id=b"an index"))
    with suppress(Problem):
        await late
    await asyncio.sleep(10)
    assert await numbers(other, INDEX.name) == await numbers(other, "newer") == [1]


@scenario(replicas=1)
async def test_a_query_of_a_partition_whose_owners_were_all_removed_fails_for_its_quorum(world):
    machines = await founded(world)
    await create(machines[0])
    [survivor] = world.owners(text_of(key_of(NAME)))
    lost = [machine for machine in machines if machine is not survivor]
    for machine in lost:
        machine.lose_power()
    await survivor.admin("remove", [machine.name for machine in lost], force=True)
    queries = [ask(survivor, "page", PageRequest(NAME, None, {"pk": ("=", [pk])})) for pk in "abcdefgh"]
    failures = [
        it for it in await asyncio.gather(*queries, return_exceptions=True) if isinstance(it, Exception)
    ]
    assert failures and all(isinstance(it, QuorumFailed) for it in failures)
