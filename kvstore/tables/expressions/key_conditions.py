"""Turns the key condition of a query into a range of keys."""

from kvstore.listing.by_key import Range
from kvstore.model.problems import BadRequest
from kvstore.tables.data.keys import (
    after_all_with,
    emptiness,
    encoded,
    encoded_start,
    excess_in,
    partition_prefix,
)
from kvstore.tables.data.schema import KeySchema
from kvstore.tables.data.values import Value, invalid, type_of
from kvstore.tables.expressions.tree import And, Between, Call, Comparison, Condition, Constant, Path

_MIRRORED = {"=": "=", "<": ">", "<=": ">=", ">": "<", ">=": "<=", "<>": "<>"}
_OPERATORS = ("=", "<", "<=", ">", ">=", "BETWEEN", "begins_with")
_NOT_SUPPORTED = "Query key condition not supported"

KeyTests = dict[str, tuple[str, list[Value]]]  # By attribute: an operator and its operands.


def key_tests_in(condition: Condition) -> KeyTests:
    tests: KeyTests = {}
    for part in condition.parts if isinstance(condition, And) else [condition]:
        name, operator, values = _test_in(part)
        if name in tests:
            raise BadRequest("KeyConditionExpressions must only contain one condition per key")
        tests[name] = operator, values
    return tests


def range_of(tests: KeyTests, owner_id: bytes, keys: KeySchema) -> Range:
    """The partition must be named whole. Of the sort attributes, only the last one named can be a range."""
    names, partition = keys.names, len(keys.partition)
    if len(tests) > max(2, len(names)):
        raise BadRequest("Conditions can be of length 1 or 2 only")
    for name in names[: max(partition, len(tests))]:
        if name not in tests:
            raise BadRequest(f"Query condition missed key schema element: {name}")
    if len(tests) > len(names):
        raise BadRequest(_NOT_SUPPORTED)
    _check_operands(tests, keys)
    ordered = [tests[name] for name in names[: len(tests)]]
    equal = ordered if ordered[-1][0] == "=" or len(ordered) == partition else ordered[:-1]
    if any(operator != "=" for operator, _ in equal):
        raise BadRequest(_NOT_SUPPORTED)
    values = [value for _, (value,) in equal]
    prefix = partition_prefix(owner_id, encoded(values[:partition])) + encoded(values[partition:])
    return Range(prefix, after_all_with(prefix)) if equal is ordered else _within(prefix, *ordered[-1])


def _within(prefix: bytes, operator: str, values: list[Value]) -> Range:
    if operator == "begins_with":
        return Range(start := prefix + encoded_start(values[0]), after_all_with(start))
    low, high = prefix + encoded(values[:1]), prefix + encoded(values[-1:])
    starts = {"<": prefix, "<=": prefix, ">": after_all_with(low)}
    ends = {"<": high, ">": after_all_with(prefix), ">=": after_all_with(prefix)}
    return Range(starts.get(operator, low), ends.get(operator, after_all_with(high)))


def _check_operands(tests: KeyTests, keys: KeySchema) -> None:
    for attribute in keys.attributes[: len(tests)]:
        for value in tests[attribute.name][1]:
            if type_of(value) != attribute.type:
                raise invalid("Condition parameter type does not match schema type")
            if empty := emptiness(value):
                raise BadRequest(f"One or more parameter values are not valid. {empty} Key: {attribute.name}")
            if excess := excess_in(keys, {attribute.name: value}):
                raise excess


def _test_in(condition: Condition) -> tuple[str, str, list[Value]]:
    match condition:
        case Comparison(comparator, Constant() as left, right):
            operator, operands = _MIRRORED[comparator], [right, left]
        case Comparison(comparator, left, right):
            operator, operands = comparator, [left, right]
        case Between(subject, low, high):
            operator, operands = "BETWEEN", [subject, low, high]
        case Call(function, arguments):
            operator, operands = function, list(arguments)
        case _:
            operator, operands = type(condition).__name__.upper(), []
    if operator not in _OPERATORS:
        raise BadRequest(f"Invalid operator used in KeyConditionExpression: {operator}")
    subject, values = operands[0], [operand.value for operand in operands if isinstance(operand, Constant)]
    if not isinstance(subject, Path) or len(values) != len(operands) - 1:
        raise BadRequest(
            "Invalid condition in KeyConditionExpression: it must compare a key attribute with values"
        )
    if subject.steps:
        raise BadRequest("KeyConditionExpressions cannot have conditions on nested attributes")
    return subject.name, operator, values
