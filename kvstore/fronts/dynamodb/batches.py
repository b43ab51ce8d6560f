"""The operations on many items: batches and transactions."""

from msgspec import Raw
from msgspec.structs import replace

from kvstore.fronts.dynamodb.errors import Cancelled
from kvstore.fronts.dynamodb.expressions import Parsing, mixed_parameters, projection_from
from kvstore.fronts.dynamodb.items import CONDITION_FAILED, attributes_from, raw, wants_the_refusing_item
from kvstore.fronts.dynamodb.operations import (
    Context,
    Json,
    Shape,
    check_length,
    operation,
    present,
    table_named,
)
from kvstore.fronts.dynamodb.usage import Meter, Metered, MeteredWrite, collection_metrics
from kvstore.model.problems import AnswerForgotten, BadRequest, Problem, TableNotFound
from kvstore.tables.data.capacity import WRITE_UNIT_BYTES, read_units
from kvstore.tables.data.values import size_of
from kvstore.tables.expressions.condition_parser import parse_condition
from kvstore.tables.expressions.update_parser import parse_update
from kvstore.tables.requests import (
    Failure,
    ItemGet,
    ItemWrite,
    KeysRefused,
    Kind,
    Report,
    WriteOptions,
    Written,
)

GETS_MAX, WRITES_MAX, TRANSACTION_ITEMS_MAX = 100, 25, 100
TOKEN_LENGTH_MAX = 36
TRANSACTION_FACTOR = 2  # DynamoDB charges for each item twice.


class KeysAndAttributes(Shape, kw_only=True):
    keys: list[Raw]
    consistent_read: bool | None = None
    projection_expression: str | None = None
    expression_attribute_names: dict[str, str] | None = None
    attributes_to_get: list[str] | None = None


class BatchGetItem(Metered, kw_only=True):
    request_items: dict[str, KeysAndAttributes]


class PutRequest(Shape):
    item: Raw


class DeleteRequest(Shape):
    key: Raw


class WriteRequest(Shape):
    put_request: PutRequest | None = None
    delete_request: DeleteRequest | None = None

    def write_in(self, table: str, options: WriteOptions) -> ItemWrite:
        if self.put_request and not self.delete_request:
            return ItemWrite(table, Kind.PUT, attributes_from("item", self.put_request.item), options)
        if self.delete_request and not self.put_request:
            return ItemWrite(table, Kind.DELETE, attributes_from("key", self.delete_request.key), options)
        raise BadRequest("A WriteRequest must contain exactly one of PutRequest and DeleteRequest")


class BatchWriteItem(MeteredWrite, kw_only=True):
    request_items: dict[str, list[WriteRequest]]


class Get(Shape, kw_only=True):
    table_name: str
    key: Raw
    projection_expression: str | None = None
    expression_attribute_names: dict[str, str] | None = None


class TransactGetItem(Shape):
    get: Get


class TransactGetItems(Metered, kw_only=True):
    transact_items: list[TransactGetItem]


class _Step(Shape, kw_only=True):
    table_name: str
    condition_expression: str | None = None
    expression_attribute_names: dict[str, str] | None = None
    expression_attribute_values: dict[str, Raw] | None = None
    return_values_on_condition_check_failure: str | None = None


class Put(_Step, kw_only=True):
    item: Raw


class Delete(_Step, kw_only=True):
    key: Raw


class Update(_Step, kw_only=True):
    key: Raw
    update_expression: str


class ConditionCheck(_Step, kw_only=True):
    key: Raw
    condition_expression: str


class TransactWriteItem(Shape):
    put: Put | None = None
    delete: Delete | None = None
    update: Update | None = None
    condition_check: ConditionCheck | None = None

    @property
    def step(self) -> Put | Delete | Update | ConditionCheck:
        given = [step for step in (self.put, self.delete, self.update, self.condition_check) if step]
        if len(given) != 1:
            raise BadRequest("TransactItems can only contain one of Check, Put, Update or Delete")
        return given[0]


class TransactWriteItems(MeteredWrite, kw_only=True):
    transact_items: list[TransactWriteItem]
    client_request_token: str | None = None


_KINDS = {Put: Kind.PUT, Delete: Kind.DELETE, Update: Kind.UPDATE, ConditionCheck: Kind.CHECK}


@operation
async def batch_get_item(context: Context, request: BatchGetItem) -> Json:
    _check_counts("BatchGetItem", [part.keys for part in request.request_items.values()], GETS_MAX)
    parts = request.request_items.values()
    if any(it.attributes_to_get for it in parts) and any(it.projection_expression for it in parts):
        raise mixed_parameters(["AttributesToGet"], ["ProjectionExpression"])
    asked = [(name, part, key) for name, part in request.request_items.items() for key in part.keys]
    gets = [get for name, part in request.request_items.items() for get in _gets_of(name, part)]
    responses: dict[str, list[Raw]] = {name: [] for name in request.request_items}
    unprocessed: dict[str, KeysAndAttributes] = {}
    meter, results = Meter(request), await context.service.get_each(context.grant, gets, context.share)
    for (name, part, key), found in zip(asked, results, strict=True):
        if found is None:
            unprocessed.setdefault(name, replace(part, keys=[])).keys.append(key)
            continue
        meter.add(name, read_units(found.size, is_consistent=bool(part.consistent_read)))
        if found.json:
            responses[name].append(Raw(found.json))
    return present(Responses=responses, UnprocessedKeys=unprocessed, ConsumedCapacity=meter.of_each())


@operation
async def batch_write_item(context: Context, request: BatchWriteItem) -> Json:
    _check_counts("BatchWriteItem", list(request.request_items.values()), WRITES_MAX)
    asked = [(name, each) for name, its in request.request_items.items() for each in its]
    options = WriteOptions(counts_index_units=request.is_metered)
    writes = [each.write_in(table_named(name), options) for name, each in asked]
    outcomes = await context.service.write_each(context.grant, writes, context.call, context.share)
    _check_only_safe_failures(outcomes, is_repeat=context.call.is_repeat)
    unprocessed: dict[str, list[WriteRequest]] = {}
    meter = Meter(request)
    for (name, each), outcome in zip(asked, outcomes, strict=True):
        if isinstance(outcome, Problem):
            unprocessed.setdefault(name, []).append(each)
        else:
            meter.add_write(name, outcome)
    done = [(write, it) for write, it in zip(writes, outcomes, strict=True) if not isinstance(it, Problem)]
    metrics = await collection_metrics(context, request, done)
    return present(
        UnprocessedItems=unprocessed, ConsumedCapacity=meter.of_each(), ItemCollectionMetrics=metrics
    )


@operation
async def transact_get_items(context: Context, request: TransactGetItems) -> Json:
    check_length("transactItems", request.transact_items, 1, TRANSACTION_ITEMS_MAX)
    asked, gets, meter = [item.get for item in request.transact_items], [], Meter(request)
    for get in asked:
        with Parsing(get, get.expression_attribute_names) as names:
            projection = projection_from(get.projection_expression, None, names)
        gets.append(ItemGet(table_named(get.table_name), attributes_from("key", get.key), projection))
    try:
        results = await context.service.get_together(context.grant, gets, context.share)
    except KeysRefused as refusal:
        raise _cancellation(refusal.reports) from None
    for get, found in zip(asked, results, strict=True):
        meter.add(get.table_name, TRANSACTION_FACTOR * read_units(found.size, is_consistent=True))
    responses = [{} if found.json in (None, b"{}") else {"Item": raw(found.json)} for found in results]
    return present(Responses=responses, ConsumedCapacity=meter.of_each("ReadCapacityUnits"))


@operation
async def transact_write_items(context: Context, request: TransactWriteItems) -> Json:
    check_length("transactItems", request.transact_items, 1, TRANSACTION_ITEMS_MAX)
    check_length("clientRequestToken", request.client_request_token, 1, TOKEN_LENGTH_MAX)
    steps, token = [item.step for item in request.transact_items], request.client_request_token
    writes = [_write_of(step, is_metered=request.is_metered) for step in steps]
    try:
        done = await context.service.write_together(context.grant, writes, context.call, token, context.share)
    except KeysRefused as refusal:
        raise _cancellation(refusal.reports) from None
    if any(written.report.failure for written in done):
        raise _cancellation([written.report for written in done])
    meter, is_replayed = Meter(request), done[0].report.is_replayed
    for step, written in zip(steps, done, strict=True):
        if is_replayed:
            size = written.report.units * WRITE_UNIT_BYTES
            meter.add(step.table_name, TRANSACTION_FACTOR * read_units(size, is_consistent=True))
        else:
            meter.add_write(step.table_name, written, TRANSACTION_FACTOR)
    changed = [(write, it) for write, it in zip(writes, done, strict=True) if write.kind is not Kind.CHECK]
    return present(
        ConsumedCapacity=meter.of_each("ReadCapacityUnits" if is_replayed else "WriteCapacityUnits"),
        ItemCollectionMetrics=await collection_metrics(context, request, changed),
    )


def _check_counts(name: str, by_table: list[list[Raw]] | list[list[WriteRequest]], most: int) -> None:
    check_length("requestItems", by_table, 1)
    for requests in by_table:
        check_length("requestItems.member", requests, 1, most)
    if sum(map(len, by_table)) > most:
        raise BadRequest(f"Too many items requested for the {name} call")


def _gets_of(name: str, part: KeysAndAttributes) -> list[ItemGet]:
    with Parsing(part, part.expression_attribute_names) as names:
        projection = projection_from(part.projection_expression, part.attributes_to_get, names)
    return [ItemGet(table_named(name), attributes_from("keys", key), projection) for key in part.keys]


def _check_only_safe_failures(outcomes: list[Written | Problem], *, is_repeat: bool) -> None:
    """A client sends unprocessed items as a new call, so only those that were surely not written may be."""
    problems = [outcome for outcome in outcomes if isinstance(outcome, Problem)]
    for problem in problems:
        if problem.facts.get("maybe_applied") or isinstance(
            problem, AnswerForgotten | BadRequest | TableNotFound
        ):
            raise problem
    if problems and (
        is_repeat or len(problems) == len(outcomes)
    ):  # An earlier attempt may have written them.
        raise problems[0]


def _write_of(step: Put | Delete | Update | ConditionCheck, *, is_metered: bool) -> ItemWrite:
    attributes = (
        attributes_from("item", step.item) if isinstance(step, Put) else attributes_from("key", step.key)
    )
    with Parsing(step, step.expression_attribute_names, step.expression_attribute_values) as names:
        actions = parse_update(step.update_expression, names) if isinstance(step, Update) else ()
        text = step.condition_expression
        requires = None if text is None else parse_condition("ConditionExpression", text, names)
    wants_item = wants_the_refusing_item(step.return_values_on_condition_check_failure)
    options = WriteOptions(requires, actions, "NONE", wants_item, is_metered)
    return ItemWrite(
        table_named(step.table_name),
        _KINDS[type(step)],
        attributes,
        options,
        sum(map(size_of, names.values.values())),
    )


def _cancellation(reports: list[Report]) -> Cancelled:
    reasons: list[Json] = [
        present(Code="ConditionalCheckFailed", Message=CONDITION_FAILED, Item=raw(report.attributes))
        if report.failure is Failure.CONDITION
        else {"Code": "ValidationError", "Message": report.message}
        if report.failure
        else {"Code": "None"}
        for report in reports
    ]
    codes = ", ".join(str(reason["Code"]) for reason in reasons)
    return Cancelled(
        f"Transaction cancelled, please refer cancellation reasons for specific reasons [{codes}]",
        CancellationReasons=reasons,
    )
