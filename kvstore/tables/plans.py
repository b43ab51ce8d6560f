"""Checks a query or a scan against its table, and works out which keys it reads. No I/O."""

from cluster.placement.ring import cell_at, position_of
from kvstore.listing.by_key import Range
from kvstore.model.problems import BadRequest
from kvstore.tables.data.keys import HASHES, after_all_with, check_key, item_key, row_prefix, start_of
from kvstore.tables.data.schema import Index, Layout, Table
from kvstore.tables.data.values import Item, invalid
from kvstore.tables.expressions.conditions import paths_in
from kvstore.tables.expressions.key_conditions import range_of
from kvstore.tables.requests import PageRequest

Plan = tuple[Index | None, Range, int | None]  # The last is the cell of a query's partition.


def plan_for(table: Table, request: PageRequest) -> Plan:
    index = None if request.index_name is None else _checked_index(table, request)
    owner = index or table.layout
    for path in paths_in(request.filter) if request.filter else ():
        if path.steps and path.name in (*table.layout.keys.names, *owner.keys.names):
            raise BadRequest(
                "Key attributes must be scalars; list random access '[]' and map lookup '.' are not allowed: "
                f"{'Key' if path.name in table.layout.keys.names else 'IndexKey'}: {path.name}"
            )
        if request.key_tests and path.name in owner.keys.names:
            raise BadRequest(
                "Filter Expression can only contain non-primary key attributes: Primary key "
                f"attribute: {path.name}"
            )
    if request.key_tests is None:
        low, high = (HASHES * part // request.segments for part in (request.segment, request.segment + 1))
        keys, cell = Range(start_of(owner.id, low), start_of(owner.id, high)), None
    else:
        keys = range_of(request.key_tests, owner.id, owner.keys)._replace(descending=request.is_descending)
        cell = cell_at(position_of(keys.start))
    if request.start_after is not None:
        last = _place_of(table.layout, index, request.start_after)
        if not keys.start <= last < keys.end:
            raise BadRequest(
                "The provided starting key is invalid: Invalid ExclusiveStartKey. Please use "
                f"ExclusiveStartKey with correct Segment. TotalSegments: {request.segments} "
                f"Segment: {request.segment}"
                if cell is None
                else "The provided starting key is outside query boundaries based on provided conditions"
            )
        if names_one_item(table, request):
            raise BadRequest(
                "The provided exclusive start key is invalid: ExclusiveStartKey cannot be given, "
                "since the query can return at most one row"
            )
        keys = keys.beyond(last if keys.descending else after_all_with(last))
    return index, keys, cell


def names_one_item(table: Table, request: PageRequest) -> bool:
    """Such a query has no second page."""
    operators = [operator for operator, _ in (request.key_tests or {}).values()]
    return request.index_name is None and operators == ["="] * len(table.layout.keys.names)


def _checked_index(table: Table, request: PageRequest) -> Index:
    if not (index := table.layout.index(request.index_name or "")):
        raise BadRequest(f"The table does not have the specified index: {request.index_name}")
    if table.is_building(index):
        raise BadRequest(f"Cannot read from backfilling global secondary index: {index.name}")
    names = table.layout.projected_names(index)
    filtered = (
        [path.name for path in paths_in(request.filter)] if request.filter and request.key_tests else []
    )
    if names and (missing := [name for name in dict.fromkeys(filtered) if name not in names]):
        raise invalid(
            f"Secondary index {index.name} does not project one or more filter attributes: "
            f"[{', '.join(missing)}]"
        )
    if index.is_local:
        return index
    if request.is_consistent:
        raise BadRequest("Consistent reads are not supported on global secondary indexes")
    if names:
        if request.select == "ALL_ATTRIBUTES":
            raise invalid(
                f"Select type ALL_ATTRIBUTES is not supported for global secondary index {index.name} "
                "because its projection type is not ALL"
            )
        if missing := [path.name for path in request.projection or () if path.name not in names]:
            raise invalid(f"Global secondary index {index.name} does not project [{', '.join(missing)}]")
    return index


def _place_of(layout: Layout, index: Index | None, key: Item) -> bytes:
    schemas = [layout.keys, index.keys] if index else [layout.keys]
    try:
        if set(key) != {name for keys in schemas for name in keys.names}:
            raise BadRequest("The provided key element does not match the schema")
        for keys in schemas:
            check_key(keys, {name: key[name] for name in keys.names})
    except BadRequest as problem:
        raise BadRequest(f"The provided starting key is invalid: {problem.detail}") from None
    return (index and row_prefix(layout, index, key)) or item_key(layout, key)
