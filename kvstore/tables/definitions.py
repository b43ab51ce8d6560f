"""The edits of a table's definition. Each raises a `Problem` for what DynamoDB refuses. No I/O."""

from collections.abc import Callable, Mapping
from random import Random

from msgspec.structs import replace

from kvstore.model.problems import BadRequest, TableInUse, TableNotFound, TooManyChanges
from kvstore.tables.data.keys import ID_BYTES, start_of
from kvstore.tables.data.schema import Build, Capacity, Index, Table
from kvstore.tables.data.values import invalid

LOCAL_INDEXES_MAX, GLOBAL_INDEXES_MAX = 5, 20
INCLUDED_MAX = 100
TAGS_MAX = 50
ONE_AT_A_TIME = (
    "Subscriber limit exceeded: Only 1 online index can be created or deleted simultaneously per table"
)

Alteration = Callable[[Table], Table]


def created(draft: Table, rng: Random, now_ms: int, existing: Table | None) -> Table:
    """`draft` has no ids yet."""
    if existing:
        raise TableInUse(f"Table already exists: {draft.name}")
    indexes = tuple(replace(index, id=rng.randbytes(ID_BYTES)) for index in draft.layout.indexes)
    layout = replace(draft.layout, id=rng.randbytes(ID_BYTES), indexes=indexes)
    return checked(replace(draft, layout=layout, created_ms=now_ms))


def deleted(table: Table | None) -> None:
    if table and table.is_protected:
        raise BadRequest(
            "Resource cannot be deleted as it is currently protected against deletion. "
            "Disable deletion protection first."
        )


def with_index(table: Table, draft: Index, index_id: bytes) -> Table:
    layout = table.layout
    if layout.index(draft.name):
        raise BadRequest("Attempting to create an index which already exists")
    if table.build:
        raise TooManyChanges(ONE_AT_A_TIME)
    if table.capacity.provisioned and not draft.capacity.provisioned:
        raise invalid(
            f"Both ReadCapacityUnits and WriteCapacityUnits must be specified for index: {draft.name}"
        )
    if draft.capacity.provisioned and not table.capacity.provisioned:
        raise invalid(
            f"Neither ReadCapacityUnits nor WriteCapacityUnits can be specified for index: {draft.name} "
            "when BillingMode is PAY_PER_REQUEST"
        )
    for attribute in draft.keys.attributes:
        if layout.attribute_types.get(attribute.name, attribute.type) != attribute.type:
            raise invalid(
                "Attributes cannot be redefined. Please check that your attribute has the same type as "
                f"previously defined: {attribute.name}"
            )
    indexes = (*layout.indexes, replace(draft, id=index_id))
    layout = replace(layout, indexes=indexes, generation=layout.generation + 1)
    return replace(table, layout=layout, build=Build(index_id, start_of(layout.id)))


def without_index(table: Table, name: str) -> Table:
    dropped, layout = _global_index(table, name), table.layout
    indexes = tuple(index for index in layout.indexes if index is not dropped)
    layout = replace(layout, indexes=indexes, generation=layout.generation + 1)
    return replace(table, layout=layout, build=None if table.is_building(dropped) else table.build)


def with_index_capacity(table: Table, name: str, given: Capacity) -> Table:
    changed = _global_index(table, name)
    indexes = tuple(
        replace(index, capacity=merged(index.capacity, given)) if index is changed else index
        for index in table.layout.indexes
    )
    return replace(table, layout=replace(table.layout, indexes=indexes))


def billed_by_request(table: Table) -> Table:
    indexes = tuple(
        replace(it, capacity=replace(it.capacity, provisioned=None)) for it in table.layout.indexes
    )
    capacity = replace(table.capacity, provisioned=None)
    return replace(table, capacity=capacity, layout=replace(table.layout, indexes=indexes))


def merged(held: Capacity, given: Capacity) -> Capacity:
    """A limit of -1 removes the one that is held."""
    pairs = []
    for old, new in ((held.on_demand, given.on_demand), (held.warm, given.warm)):
        reads, writes = (
            a if b is None else None if b < 0 else b
            for a, b in zip(old or (None, None), new or (None, None), strict=True)
        )
        pairs.append((reads, writes) if reads or writes else None)
    return Capacity(given.provisioned or held.provisioned, *pairs)


def with_ttl(attribute: str, is_enabled: bool, table: Table) -> Table:
    if table.ttl_attribute not in (None, attribute):
        raise BadRequest(
            "TimeToLive is active on a different AttributeName: current AttributeName is "
            f"{table.ttl_attribute}"
        )
    if is_enabled == bool(table.ttl_attribute):
        raise BadRequest(f"TimeToLive is already {'enabled' if is_enabled else 'disabled'}")
    return replace(table, ttl_attribute=attribute if is_enabled else None)


def with_tags(tags: Mapping[str, str | None], table: Table) -> Table:
    """None removes a tag."""
    kept = {**dict(table.tags), **tags}
    return replace(table, tags=tuple((key, value) for key, value in kept.items() if value is not None))


def checked(table: Table) -> Table:
    """The limits and rules that span the parts of a definition."""
    indexes = table.layout.indexes
    if sum(index.is_local for index in indexes) > LOCAL_INDEXES_MAX:
        raise invalid(f"Number of LocalSecondaryIndexes exceeds per-table limit of {LOCAL_INDEXES_MAX}")
    if sum(not index.is_local for index in indexes) > GLOBAL_INDEXES_MAX:
        raise invalid(f"GlobalSecondaryIndex count exceeds the per-table limit of {GLOBAL_INDEXES_MAX}")
    if sum(len(index.included) for index in indexes) > INCLUDED_MAX:
        raise invalid(f"Number of projected attributes in all indexes exceeds limit of {INCLUDED_MAX}")
    if len(table.tags) > TAGS_MAX:
        raise invalid(f"Too many tags: a table can have {TAGS_MAX}")
    if table.capacity.provisioned and table.capacity.on_demand:
        raise invalid("OnDemandThroughput cannot be specified when the table BillingMode is PROVISIONED")
    for index in indexes:
        if sum(other.name == index.name for other in indexes) > 1:
            raise invalid(f"Duplicate index name: {index.name}")
        if index.capacity.provisioned and not table.capacity.provisioned:
            raise invalid(
                f"ProvisionedThroughput should not be specified for index: {index.name} "
                "when BillingMode is PAY_PER_REQUEST"
            )
        if table.capacity.provisioned and not (index.capacity.provisioned or index.is_local):
            raise invalid(f"ProvisionedThroughput is not specified for index: {index.name}")
    return table


def _global_index(table: Table, name: str) -> Index:
    if not (index := table.layout.index(name)) or index.is_local:
        raise TableNotFound(f"Requested resource not found: Index {name} for table {table.name}")
    return index
