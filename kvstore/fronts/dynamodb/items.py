"""The operations on one item."""

from typing import cast, get_args

from msgspec import Raw

from kvstore.fronts.dynamodb.errors import ConditionFailed
from kvstore.fronts.dynamodb.expressions import Parsing, projection_from
from kvstore.fronts.dynamodb.legacy import ABSENT, NULL, AttributeUpdate, Expectation, condition_from
from kvstore.fronts.dynamodb.operations import (
    Context,
    Json,
    check_choice,
    operation,
    present,
    table_named,
    violation,
)
from kvstore.fronts.dynamodb.usage import Meter, Metered, MeteredWrite, collection_metrics
from kvstore.model.problems import BadRequest
from kvstore.tables.data.capacity import read_units
from kvstore.tables.data.values import Item, item_from
from kvstore.tables.expressions.condition_parser import parse_condition
from kvstore.tables.expressions.tree import Action, Condition
from kvstore.tables.expressions.update_parser import parse_update
from kvstore.tables.requests import Failure, ItemGet, ItemWrite, Kind, Returns, WriteOptions

CONDITION_FAILED = "The conditional request failed"


class GetItem(Metered, kw_only=True):
    table_name: str
    key: Raw
    consistent_read: bool | None = None
    projection_expression: str | None = None
    expression_attribute_names: dict[str, str] | None = None
    attributes_to_get: list[str] | None = None


class _Write(MeteredWrite, kw_only=True):
    table_name: str
    condition_expression: str | None = None
    expression_attribute_names: dict[str, str] | None = None
    expression_attribute_values: dict[str, Raw] | None = None
    return_values: str | None = None
    return_values_on_condition_check_failure: str | None = None
    expected: dict[str, Expectation] | None = None
    conditional_operator: str | None = None


class PutItem(_Write, kw_only=True):
    item: Raw


class DeleteItem(_Write, kw_only=True):
    key: Raw


class UpdateItem(_Write, kw_only=True):
    key: Raw
    update_expression: str | None = None
    attribute_updates: dict[str, AttributeUpdate] | None = None


@operation
async def get_item(context: Context, request: GetItem) -> Json:
    table, key = table_named(request.table_name), attributes_from("key", request.key)
    with Parsing(request, request.expression_attribute_names) as names:
        projection = projection_from(request.projection_expression, request.attributes_to_get, names)
    found = await context.service.get(context.grant, ItemGet(table, key, projection))
    units = read_units(found.size, is_consistent=bool(request.consistent_read))
    return present(
        Item=raw(found.json), ConsumedCapacity=Meter(request).add(request.table_name, units).of_one()
    )


@operation
async def put_item(context: Context, request: PutItem) -> Json:
    return await _write(context, request, Kind.PUT, attributes_from("item", request.item))


@operation
async def delete_item(context: Context, request: DeleteItem) -> Json:
    return await _write(context, request, Kind.DELETE, attributes_from("key", request.key))


@operation
async def update_item(context: Context, request: UpdateItem) -> Json:
    return await _write(context, request, Kind.UPDATE, attributes_from("key", request.key))


def attributes_from(member: str, json: Raw) -> Item:
    if json in (ABSENT, NULL):
        raise violation(member, None, "not be null")
    return item_from(json)


def raw(json: bytes | None) -> Raw | None:
    return Raw(json) if json else None


def wants_the_refusing_item(choice: str | None) -> bool:
    check_choice("returnValuesOnConditionCheckFailure", choice, ("ALL_OLD", "NONE"))
    return choice == "ALL_OLD"


async def _write(context: Context, request: _Write, kind: Kind, attributes: Item) -> Json:
    table, options = table_named(request.table_name), _options_of(request)
    write = ItemWrite(table, kind, attributes, options)
    written = await context.service.write(context.grant, write, context.call, context.share)
    report = written.report
    if report.failure is Failure.CONDITION:
        raise ConditionFailed(CONDITION_FAILED, **present(Item=raw(report.attributes)))
    if report.failure:
        raise BadRequest(report.message)
    metrics = await collection_metrics(context, request, [(write, written)])
    return present(
        Attributes=raw(report.attributes),
        ConsumedCapacity=Meter(request).add_write(request.table_name, written).of_one(),
        ItemCollectionMetrics=metrics and metrics[table][0],
    )


def _options_of(request: _Write) -> WriteOptions:
    check_choice("returnValues", request.return_values, get_args(Returns))
    if not isinstance(request, UpdateItem) and request.return_values not in (None, "NONE", "ALL_OLD"):
        raise BadRequest("ReturnValues can only be ALL_OLD or NONE")
    actions: tuple[Action, ...] = ()
    requires: Condition | None
    with Parsing(request, request.expression_attribute_names, request.expression_attribute_values) as names:
        if isinstance(request, UpdateItem) and request.update_expression is not None:
            actions = parse_update(request.update_expression, names)
        elif isinstance(request, UpdateItem):
            actions = tuple(it.action_on(name) for name, it in (request.attribute_updates or {}).items())
        if request.condition_expression is not None:
            requires = parse_condition("ConditionExpression", request.condition_expression, names)
        else:
            requires = condition_from(request.expected, request.conditional_operator)
    return WriteOptions(
        requires,
        actions,
        cast(Returns, request.return_values or "NONE"),
        wants_the_refusing_item(request.return_values_on_condition_check_failure),
        request.is_metered,
    )
