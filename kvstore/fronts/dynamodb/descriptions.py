"""A table's definition as an answer or an export gives it."""

from uuid import UUID

from kvstore.fronts.dynamodb.operations import Json, present
from kvstore.tables.data.keys import share_before
from kvstore.tables.data.schema import Capacity, Index, KeySchema, Table
from kvstore.tables.requests import Described, Totals

WARM_UNITS = (12_000, 4000)  # DynamoDB reports these if none are set, and Terraform waits for them.


def definition_of(table: Table) -> Json:
    """The request with which `CreateTable` makes the same table."""

    def indexes(*, is_local: bool) -> list[Json] | None:
        chosen = [index for index in table.layout.indexes if index.is_local == is_local]
        return [_index_definition(index) | _capacity(index.capacity) for index in chosen] or None

    types = table.layout.attribute_types
    return _capacity(table.capacity) | present(
        TableName=table.name,
        AttributeDefinitions=[{"AttributeName": name, "AttributeType": kind} for name, kind in types.items()],
        KeySchema=_key_schema(table.layout.keys),
        LocalSecondaryIndexes=indexes(is_local=True),
        GlobalSecondaryIndexes=indexes(is_local=False),
        BillingMode=billing_mode_of(table),
        TableClass=table.table_class,
        DeletionProtectionEnabled=table.is_protected,
        Tags=tags_of(table) or None,
    )


def description_of(described: Described, arn: str, status: str = "ACTIVE") -> Json:
    table, totals = described

    def indexes(*, is_local: bool) -> list[Json] | None:
        chosen = [index for index in table.layout.indexes if index.is_local == is_local]
        return [_index_description(table, it, totals.get(it.id, Totals()), arn) for it in chosen] or None

    definition, own = definition_of(table), totals.get(table.layout.id, Totals())
    by_request = {
        "BillingMode": "PAY_PER_REQUEST",
        "LastUpdateToPayPerRequestDateTime": table.created_ms / 1000,
    }
    return _reported(table.capacity) | present(
        **{name: definition[name] for name in ("TableName", "AttributeDefinitions", "KeySchema")},
        TableStatus=status,
        TableArn=arn,
        TableId=str(UUID(bytes=table.layout.id * 2)),
        CreationDateTime=table.created_ms / 1000,
        ItemCount=own.items,
        TableSizeBytes=own.size_bytes,
        BillingModeSummary=None if table.capacity.provisioned else by_request,
        TableClassSummary=table.table_class and {"TableClass": table.table_class},
        DeletionProtectionEnabled=table.is_protected,
        LocalSecondaryIndexes=indexes(is_local=True),
        GlobalSecondaryIndexes=indexes(is_local=False),
    )


def billing_mode_of(table: Table) -> str:
    return "PROVISIONED" if table.capacity.provisioned else "PAY_PER_REQUEST"


def tags_of(table: Table) -> list[Json]:
    return [{"Key": key, "Value": value} for key, value in table.tags]


def share_built(table: Table, index: Index) -> float:
    return min(0.9999, share_before(table.build.cursor)) if table.build and table.is_building(index) else 1.0


def _key_schema(keys: KeySchema) -> list[Json]:
    roles = (("HASH", keys.partition), ("RANGE", keys.sort))
    return [{"AttributeName": it.name, "KeyType": role} for role, attributes in roles for it in attributes]


def _index_definition(index: Index) -> Json:
    projection = present(ProjectionType=index.projection, NonKeyAttributes=index.included or None)
    return {"IndexName": index.name, "KeySchema": _key_schema(index.keys), "Projection": projection}


def _index_description(table: Table, index: Index, totals: Totals, arn: str) -> Json:
    sizes = {
        "ItemCount": totals.items,
        "IndexSizeBytes": totals.size_bytes,
        "IndexArn": f"{arn}/index/{index.name}",
    }
    if index.is_local:
        return _index_definition(index) | sizes
    state: Json = {"IndexStatus": "ACTIVE"}
    if table.is_building(index):  # The last field is our own, and SDKs pass over it.
        state = {
            "IndexStatus": "CREATING",
            "Backfilling": True,
            "BackfillProgress": share_built(table, index),
        }
    return _index_definition(index) | sizes | _reported(index.capacity) | state


def _capacity(capacity: Capacity) -> Json:
    def pair(units: tuple[int | None, int | None] | None, name: str) -> Json | None:
        return units and present(**{name.format("Read"): units[0], name.format("Write"): units[1]})

    return present(
        ProvisionedThroughput=pair(capacity.provisioned, "{}CapacityUnits"),
        OnDemandThroughput=pair(capacity.on_demand, "Max{}RequestUnits"),
        WarmThroughput=pair(capacity.warm, "{}UnitsPerSecond"),
    )


def _reported(capacity: Capacity) -> Json:
    reads, writes = capacity.provisioned or (0, 0)
    provisioned = {"NumberOfDecreasesToday": 0, "ReadCapacityUnits": reads, "WriteCapacityUnits": writes}
    usual, given = capacity.provisioned or WARM_UNITS, capacity.warm or (None, None)
    warm = {"ReadUnitsPerSecond": given[0] or usual[0], "WriteUnitsPerSecond": given[1] or usual[1]}
    return _capacity(capacity) | {
        "ProvisionedThroughput": provisioned,
        "WarmThroughput": {**warm, "Status": "ACTIVE"},
    }
