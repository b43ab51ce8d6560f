"""The operations on tables as a whole."""

from functools import partial

from msgspec.structs import replace

from kvstore.fronts.dynamodb.definitions import (
    CreateTable,
    GlobalSecondaryIndex,
    TableSettings,
    Tag,
    WithCapacity,
    index_from,
)
from kvstore.fronts.dynamodb.descriptions import description_of, tags_of
from kvstore.fronts.dynamodb.errors import NoBackups
from kvstore.fronts.dynamodb.operations import (
    Context,
    Json,
    Shape,
    check_length,
    check_name,
    check_range,
    operation,
    present,
    table_at,
    table_named,
)
from kvstore.model.problems import BadRequest, TableNotFound, TooManyChanges
from kvstore.tables import definitions
from kvstore.tables.data.schema import Table
from kvstore.tables.data.values import invalid
from kvstore.tables.requests import Described

LISTED_MAX = 100
ACCOUNT_UNITS, TABLE_UNITS = 80_000, 40_000  # DynamoDB's default quotas, by which tools size their requests.
ENDPOINT_CACHE_MINUTES = 1440

_GONE_WITH_A_TABLE = (
    "CreationDateTime",
    "KeySchema",
    "AttributeDefinitions",
    "LocalSecondaryIndexes",
    "GlobalSecondaryIndexes",
)


class _OfTable(Shape):
    table_name: str


class DescribeTable(_OfTable):
    pass


class DeleteTable(_OfTable):
    pass


class DescribeTimeToLive(_OfTable):
    pass


class DescribeContinuousBackups(_OfTable):
    pass


class DescribeLimits(Shape):
    pass


class DescribeEndpoints(Shape):
    pass


class ListTables(Shape):
    exclusive_start_table_name: str | None = None
    limit: int | None = None


class IndexUpdate(WithCapacity, kw_only=True):
    index_name: str


class IndexDeletion(Shape):
    index_name: str


class GlobalSecondaryIndexUpdate(Shape):
    create: GlobalSecondaryIndex | None = None
    update: IndexUpdate | None = None
    delete: IndexDeletion | None = None


class UpdateTable(TableSettings, kw_only=True):
    global_secondary_index_updates: list[GlobalSecondaryIndexUpdate] | None = None


class TimeToLiveSpecification(Shape):
    enabled: bool
    attribute_name: str


class UpdateTimeToLive(_OfTable):
    time_to_live_specification: TimeToLiveSpecification


class TagResource(Shape):
    resource_arn: str
    tags: list[Tag]


class UntagResource(Shape):
    resource_arn: str
    tag_keys: list[str]


class ListTagsOfResource(Shape):
    resource_arn: str
    next_token: str | None = None


@operation
async def create_table(context: Context, request: CreateTable) -> Json:
    table = await context.service.create(context.grant, request.draft(), context.call)
    return {"TableDescription": description_of(Described(table, {}), context.arn_of(table.name))}


@operation
async def describe_table(context: Context, request: DescribeTable) -> Json:
    return {"Table": await _described(context, await _table(context, request))}


@operation
async def delete_table(context: Context, request: DeleteTable) -> Json:
    table = await context.service.delete(context.grant, table_named(request.table_name), context.call)
    description = await _described(context, table, "DELETING")
    return {
        "TableDescription": {name: it for name, it in description.items() if name not in _GONE_WITH_A_TABLE}
    }


@operation
async def list_tables(context: Context, request: ListTables) -> Json:
    check_name("exclusiveStartTableName", request.exclusive_start_table_name)
    check_range("limit", request.limit, 1, LISTED_MAX)
    limit, after = request.limit or LISTED_MAX, request.exclusive_start_table_name or ""
    names = [table.name for table in await context.service.tables(context.grant, after, limit + 1)]
    return present(
        TableNames=names[:limit], LastEvaluatedTableName=names[limit - 1] if names[limit:] else None
    )


@operation
async def update_table(context: Context, request: UpdateTable) -> Json:
    name = table_named(request.table_name)
    updates = request.global_secondary_index_updates or None
    if replace(request, attribute_definitions=None, global_secondary_index_updates=updates) == UpdateTable(
        table_name=request.table_name
    ):
        raise BadRequest(
            "At least one of ProvisionedThroughput, BillingMode, UpdateStreamEnabled, "
            "GlobalSecondaryIndexUpdates, SSESpecification, DeletionProtectionEnabled, OnDemandThroughput, "
            "WarmThroughput or TableClass is required"
        )
    _check_index_updates(updates)
    alteration = partial(_updated, request, context.service.new_id())
    return {
        "TableDescription": await _described(
            context, await context.service.alter(context.grant, name, alteration, context.call)
        )
    }


@operation
async def update_time_to_live(context: Context, request: UpdateTimeToLive) -> Json:
    wanted = request.time_to_live_specification
    check_length("timeToLiveSpecification.attributeName", wanted.attribute_name, 1, 255)
    alteration = partial(definitions.with_ttl, wanted.attribute_name, wanted.enabled)
    await context.service.alter(context.grant, table_named(request.table_name), alteration, context.call)
    return {"TimeToLiveSpecification": wanted}


@operation
async def describe_time_to_live(context: Context, request: DescribeTimeToLive) -> Json:
    attribute = (await _table(context, request)).ttl_attribute
    status = "ENABLED" if attribute else "DISABLED"
    return {"TimeToLiveDescription": present(TimeToLiveStatus=status, AttributeName=attribute)}


@operation
async def tag_resource(context: Context, request: TagResource) -> Json:
    return await _retag(context, request.resource_arn, {tag.key: tag.value for tag in request.tags})


@operation
async def untag_resource(context: Context, request: UntagResource) -> Json:
    return await _retag(context, request.resource_arn, dict.fromkeys(request.tag_keys))


@operation
async def list_tags_of_resource(context: Context, request: ListTagsOfResource) -> Json:
    if request.next_token is not None:
        raise BadRequest("Invalid NextToken: all tags come in one page")
    return {"Tags": tags_of(await context.service.table(context.grant, table_at(request.resource_arn)))}


@operation
async def describe_continuous_backups(context: Context, request: DescribeContinuousBackups) -> Json:
    try:
        await _table(context, request)
    except TableNotFound:
        raise NoBackups(f"Table not found: {request.table_name}") from None
    recovery = {"PointInTimeRecoveryStatus": "DISABLED"}
    backups = {"ContinuousBackupsStatus": "DISABLED", "PointInTimeRecoveryDescription": recovery}
    return {"ContinuousBackupsDescription": backups}


@operation
async def describe_limits(context: Context, request: DescribeLimits) -> Json:
    quotas = (("Account", ACCOUNT_UNITS), ("Table", TABLE_UNITS))
    return {f"{scope}Max{kind}CapacityUnits": units for scope, units in quotas for kind in ("Read", "Write")}


@operation
async def describe_endpoints(context: Context, request: DescribeEndpoints) -> Json:
    return {"Endpoints": [{"Address": context.host, "CachePeriodInMinutes": ENDPOINT_CACHE_MINUTES}]}


async def _table(context: Context, request: _OfTable) -> Table:
    return await context.service.table(context.grant, table_named(request.table_name))


async def _described(context: Context, table: Table, status: str = "ACTIVE") -> Json:
    (described,) = await context.service.with_totals([table])
    return description_of(described, context.arn_of(table.name), status)


async def _retag(context: Context, arn: str, tags: dict[str, str | None]) -> Json:
    if not tags:
        raise BadRequest("At least one tag needs to be provided as input")
    await context.service.alter(
        context.grant, table_at(arn), partial(definitions.with_tags, tags), context.call
    )
    return {}


def _check_index_updates(updates: list[GlobalSecondaryIndexUpdate] | None) -> None:
    check_length("globalSecondaryIndexUpdates", updates, 1, 2 * definitions.GLOBAL_INDEXES_MAX)
    names = []
    for update in updates or ():
        if len(actions := [it for it in (update.create, update.update, update.delete) if it]) != 1:
            raise invalid("A GlobalSecondaryIndexUpdate must have exactly one of Update, Create and Delete")
        check_name("indexName", name := actions[0].index_name)
        if name in names:
            raise invalid(
                f"Only one global secondary index update per index is allowed simultaneously. Index: {name}"
            )
        names.append(name)
    if sum(not update.update for update in updates or ()) > 1:
        raise TooManyChanges(definitions.ONE_AT_A_TIME)


def _updated(request: UpdateTable, index_id: bytes, table: Table) -> Table:
    if request.billing_mode == "PAY_PER_REQUEST":
        table = definitions.billed_by_request(table)
    elif request.billing_mode and not request.provisioned_throughput and not table.capacity.provisioned:
        raise invalid("ProvisionedThroughput must be specified when BillingMode is PROVISIONED")
    elif request.provisioned_throughput and not (request.billing_mode or table.capacity.provisioned):
        raise invalid(
            "Neither ReadCapacityUnits nor WriteCapacityUnits can be specified when "
            "BillingMode is PAY_PER_REQUEST"
        )
    elif request.billing_mode:
        table = replace(table, capacity=replace(table.capacity, on_demand=None))
    is_protected = request.deletion_protection_enabled
    table = replace(
        table,
        capacity=definitions.merged(table.capacity, request.capacity),
        table_class=request.table_class or table.table_class,
        is_protected=table.is_protected if is_protected is None else is_protected,
    )
    types = request.attribute_types
    for update in request.global_secondary_index_updates or ():
        if update.create:
            table = definitions.with_index(table, index_from(update.create, types), index_id)
        elif update.delete:
            table = definitions.without_index(table, update.delete.index_name)
        elif update.update:
            table = definitions.with_index_capacity(table, update.update.index_name, update.update.capacity)
    return table
