"""`Query` and `Scan`."""

from typing import cast, get_args

from msgspec import Raw

from kvstore.fronts.dynamodb.expressions import Parsing, projection_from
from kvstore.fronts.dynamodb.items import raw
from kvstore.fronts.dynamodb.legacy import ABSENT, NULL, Test, condition_from
from kvstore.fronts.dynamodb.operations import (
    Context,
    Json,
    check_choice,
    check_name,
    check_range,
    operation,
    present,
    table_named,
)
from kvstore.fronts.dynamodb.usage import Meter, Metered
from kvstore.model.problems import BadRequest
from kvstore.tables.data.capacity import read_units
from kvstore.tables.data.values import item_from
from kvstore.tables.expressions.condition_parser import parse_condition
from kvstore.tables.expressions.key_conditions import key_tests_in
from kvstore.tables.expressions.tokens import Substitutions
from kvstore.tables.requests import PageRequest, Select

SEGMENTS_MAX = 1_000_000


class _Read(Metered, kw_only=True):
    table_name: str
    index_name: str | None = None
    select: str | None = None
    limit: float | None = None  # DynamoDB drops a fraction.
    consistent_read: bool | None = None
    exclusive_start_key: Raw = ABSENT
    projection_expression: str | None = None
    filter_expression: str | None = None
    expression_attribute_names: dict[str, str] | None = None
    expression_attribute_values: dict[str, Raw] | None = None
    attributes_to_get: list[str] | None = None
    conditional_operator: str | None = None


class Query(_Read, kw_only=True):
    key_condition_expression: str | None = None
    scan_index_forward: bool | None = None
    key_conditions: dict[str, Test] | None = None
    query_filter: dict[str, Test] | None = None


class Scan(_Read, kw_only=True):
    segment: int | None = None
    total_segments: int | None = None
    scan_filter: dict[str, Test] | None = None


@operation
async def query(context: Context, request: Query) -> Json:
    with Parsing(request, request.expression_attribute_names, request.expression_attribute_values) as names:
        if request.key_condition_expression is not None:
            keys = parse_condition("KeyConditionExpression", request.key_condition_expression, names)
        elif older := condition_from(request.key_conditions, None):
            keys = older
        else:
            raise BadRequest(
                "Either the KeyConditions or KeyConditionExpression parameter must be "
                "specified in the request."
            )
        page = _page_request(request, request.query_filter, names)
    page = page._replace(key_tests=key_tests_in(keys), is_descending=request.scan_index_forward is False)
    return await _read(context, request, page)


@operation
async def scan(context: Context, request: Scan) -> Json:
    segment, segments = request.segment, request.total_segments
    check_range("totalSegments", segments, 1, SEGMENTS_MAX)
    check_range("segment", segment, 0, SEGMENTS_MAX - 1)
    if (segment is None) != (segments is None):
        missing, given = ("Segment", "TotalSegments") if segment is None else ("TotalSegments", "Segment")
        raise BadRequest(
            f"The {missing} parameter is required but was not present in the request when {given} "
            "parameter is present"
        )
    if (segment or 0) >= (segments or 1):
        raise BadRequest("The Segment parameter is zero-based and must be less than parameter TotalSegments")
    with Parsing(request, request.expression_attribute_names, request.expression_attribute_values) as names:
        page = _page_request(request, request.scan_filter, names)
    return await _read(context, request, page._replace(segment=segment or 0, segments=segments or 1))


def _page_request(request: _Read, tests: dict[str, Test] | None, names: Substitutions) -> PageRequest:
    check_name("indexName", request.index_name)
    limit = None if request.limit is None else int(request.limit)
    check_range("limit", limit, 1)
    projection = projection_from(request.projection_expression, request.attributes_to_get, names)
    _check_select(request, has_projection=projection is not None)
    text, start = request.filter_expression, request.exclusive_start_key
    return PageRequest(
        table_named(request.table_name),
        request.index_name,
        start_after=None if start in (ABSENT, NULL) else item_from(start),
        limit=limit,
        filter=condition_from(tests, request.conditional_operator)
        if text is None
        else parse_condition("FilterExpression", text, names),
        select=cast(Select | None, request.select),
        projection=projection,
        is_consistent=bool(request.consistent_read),
    )


def _check_select(request: _Read, *, has_projection: bool) -> None:
    select = request.select
    check_choice("select", select, get_args(Select))
    if select == "SPECIFIC_ATTRIBUTES" and not has_projection:
        raise BadRequest(
            "Must specify the AttributesToGet or ProjectionExpression when choosing to "
            "get SPECIFIC_ATTRIBUTES"
        )
    if select not in (None, "SPECIFIC_ATTRIBUTES") and has_projection:
        member = "AttributesToGet" if request.attributes_to_get else "ProjectionExpression"
        raise BadRequest(f"Cannot specify the {member} when choosing to get {select}")
    if select == "ALL_PROJECTED_ATTRIBUTES" and request.index_name is None:
        raise BadRequest("ALL_PROJECTED_ATTRIBUTES can be used only when Querying using an IndexName")


async def _read(context: Context, request: _Read, asked: PageRequest) -> Json:
    page = await context.service.page(context.grant, asked)
    units = read_units(page.scanned_bytes, is_consistent=asked.is_consistent)
    return present(
        Items=None if asked.select == "COUNT" else list(map(Raw, page.items)),
        Count=len(page.items),
        ScannedCount=page.scanned,
        LastEvaluatedKey=raw(page.last_key),
        ConsumedCapacity=Meter(request).add(request.table_name, units, page.index).of_one(),
    )
