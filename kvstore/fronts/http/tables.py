"""`/v1/tables`: what the command line and the dashboard need of tables. Programs use DynamoDB's API."""

from contextlib import suppress
from typing import Annotated, TypedDict

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from kvstore.fronts.dynamodb.definitions import CreateTable
from kvstore.fronts.dynamodb.descriptions import definition_of, share_built
from kvstore.fronts.dynamodb.operations import check_length, check_name, decoded
from kvstore.fronts.http.answers import Encoded, answer
from kvstore.fronts.http.bulk import PAGE_DEFAULT
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.params import key_in_path
from kvstore.fronts.http.shapes import Cursor
from kvstore.model import limits
from kvstore.model.outlines import Outline
from kvstore.model.problems import BadRequest, Problem, TableInUse
from kvstore.service.fields import stated
from kvstore.service.imports import Counts
from kvstore.service.tables import Call
from kvstore.tables.data.values import item_from
from kvstore.tables.expressions.tree import Call as Predicate
from kvstore.tables.expressions.tree import Path
from kvstore.tables.requests import Described, ItemWrite, Kind, PageRequest, WriteOptions

LIST_PARAMETERS = ("cursor", "snapshot")
PAGE_PARAMETERS = ("limit", "cursor", "snapshot")
TABLES_PER_PAGE = 100

_OUTLINE = Outline(items=limits.BATCH_OPERATIONS_MAX)
_Item = Annotated[Raw, stated("An item in DynamoDB's JSON.", type="object")]
_Definition = Annotated[Raw, stated("The request that `CreateTable` would take.", type="object")]


class IndexSummary(TypedDict):
    """An index of a table."""

    name: str
    items: int | None
    share_built: Annotated[float, stated("1 once it can be queried.")]


class TableSummary(TypedDict):
    """A table. Its counts are exact while all copies agree. A snapshot has none."""

    name: str
    keys: list[str]
    items: int | None
    size_bytes: int | None
    ttl_attribute: str | None
    indexes: list[IndexSummary]
    definition: _Definition


class TablePage(TypedDict):
    """A page of the tables that the client may read, by name."""

    tables: list[TableSummary]
    cursor: Cursor


class ItemPage(TypedDict):
    """A page of a table's items."""

    items: list[_Item]
    cursor: Cursor


class ItemImport(msgspec.Struct, forbid_unknown_fields=True):
    """Items to store. With a `definition`, the table is created if it is absent, with `ttl_attribute`."""

    items: Annotated[list[_Item], stated(maxItems=limits.BATCH_OPERATIONS_MAX)] = []
    overwrite: bool = False
    definition: _Definition = msgspec.field(default_factory=Raw)
    ttl_attribute: str | None = None
    exported: Annotated[bool, stated("Also take items whose attributes cannot be an index's key.")] = False


async def list_tables(exchange: Exchange) -> Encoded[TablePage]:
    service, query = exchange.service, exchange.query(LIST_PARAMETERS)
    after = query.get("cursor", "")
    if "snapshot" in query:
        tables = await service.snapshots.tables(exchange.grant, query["snapshot"], after, TABLES_PER_PAGE)
        described = [Described(table, {}) for table in tables]
    else:
        tables = await service.tables.tables(exchange.grant, after, TABLES_PER_PAGE)
        described = await service.tables.with_totals(tables)
    summaries = list(map(_summary, described))
    return answer(
        {"tables": summaries, "cursor": tables[-1].name if len(tables) == TABLES_PER_PAGE else None}
    )


async def list_items(exchange: Exchange) -> Encoded[ItemPage]:
    query = exchange.query(PAGE_PARAMETERS)
    limit = limits.whole_number("limit", query.get("limit") or PAGE_DEFAULT, limits.PAGE_KEYS_MAX)
    try:
        start = item_from(query["cursor"].encode()) if query.get("cursor") else None
    except BadRequest:
        raise BadRequest("the cursor is damaged", "send the one from the last page unchanged") from None
    service, request = exchange.service, PageRequest(_name(exchange), start_after=start, limit=limit)
    if "snapshot" in query:
        page = await service.snapshots.items(exchange.grant, query["snapshot"], request)
    else:
        page = await service.tables.page(exchange.grant, request)
    return answer(
        {"items": list(map(Raw, page.items)), "cursor": page.last_key.decode() if page.last_key else None}
    )


async def import_items(exchange: Exchange) -> Encoded[Counts]:
    exchange.query()
    service, name = exchange.service.tables, _name(exchange)
    if exchange.speaks_msgpack:
        raise BadRequest("items are sent in JSON, and not in msgpack")
    page = await exchange.parsed_body(ItemImport, limits.BATCH_BYTES_MAX, "the import", _OUTLINE)
    if page.definition:
        await _create_if_absent(exchange, name, page)
    elif page.ttl_attribute is not None:
        raise BadRequest("ttl_attribute goes only with a definition")
    key = Path((await service.table(exchange.grant, name)).layout.keys.names[0])
    options = WriteOptions(None if page.overwrite else Predicate("attribute_not_exists", (key,)))
    writes = [_put(name, at, item, options, page.exported) for at, item in enumerate(page.items)]
    skipped = 0
    for outcome in await service.write_each(exchange.grant, writes, Call(), exchange.share):
        if isinstance(outcome, Problem):
            raise outcome
        skipped += bool(outcome.report.failure)
    return answer(Counts(imported=len(writes) - skipped, skipped=skipped, expired=0))


async def _create_if_absent(exchange: Exchange, name: str, page: ItemImport) -> None:
    service = exchange.service.tables
    check_length("ttl_attribute", page.ttl_attribute, 1, 255)
    draft = replace(
        decoded(page.definition, CreateTable).draft(), name=name, ttl_attribute=page.ttl_attribute
    )
    with suppress(TableInUse):
        await service.create(exchange.grant, draft, Call())
    if (await service.table(exchange.grant, name)).layout.keys != draft.layout.keys:
        raise TableInUse(f"the table {name} exists, and has other keys", "delete it first")


def _put(table: str, index: int, json: Raw, options: WriteOptions, was_exported: bool) -> ItemWrite:
    try:
        return ItemWrite(table, Kind.PUT, item_from(json), options, is_older_than_its_indexes=was_exported)
    except BadRequest as problem:
        raise BadRequest(problem.detail, index=index) from None


def _name(exchange: Exchange) -> str:
    check_name("tableName", name := key_in_path(exchange.tail))
    return name


def _summary(described: Described) -> TableSummary:
    table, totals = described
    return TableSummary(
        name=table.name,
        keys=table.layout.keys.names,
        items=totals[table.layout.id].items if totals else None,
        size_bytes=totals[table.layout.id].size_bytes if totals else None,
        ttl_attribute=table.ttl_attribute,
        indexes=[
            IndexSummary(
                name=index.name,
                items=totals[index.id].items if totals else None,
                share_built=share_built(table, index),
            )
            for index in table.layout.indexes
        ],
        definition=Raw(msgspec.json.encode(definition_of(table))),
    )
