"""Evaluates conditions and filters. An absent value, or one of another type, makes a test false."""

import operator
from collections.abc import Iterator
from decimal import Decimal
from typing import assert_never

from kvstore.tables.data.values import Item, Value, type_of
from kvstore.tables.expressions.paths import value_at
from kvstore.tables.expressions.tree import (
    And,
    Between,
    Call,
    Comparator,
    Comparison,
    Condition,
    Constant,
    In,
    Not,
    Operand,
    Or,
    Path,
    Predicate,
    Size,
)

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def holds(condition: Condition, item: Item) -> bool:
    match condition:
        case Comparison(comparator, left, right):
            return compares(comparator, _value_of(left, item), _value_of(right, item))
        case Call(function, operands):
            return _is_true(function, *(_value_of(operand, item) for operand in operands))
        case And(parts):
            return all(holds(part, item) for part in parts)
        case Or(parts):
            return any(holds(part, item) for part in parts)
        case Not(part):
            return not holds(part, item)
        case Between(subject, low, high):
            value = _value_of(subject, item)
            return compares(">=", value, _value_of(low, item)) and compares(
                "<=", value, _value_of(high, item)
            )
        case In(subject, choices):
            value = _value_of(subject, item)
            return any(compares("=", value, _value_of(choice, item)) for choice in choices)
    assert_never(condition)


def compares(comparator: Comparator, left: Value | None, right: Value | None) -> bool:
    """Python orders strings by their code points, which is the order of their bytes in UTF-8."""
    if comparator in ("=", "<>"):
        return (left is not None and left == right) == (comparator == "=")
    if isinstance(left, str | Decimal | bytes) and isinstance(right, type(left)):
        return bool(_ORDERS[comparator](left, right))
    return False


def paths_in(node: Condition | Operand) -> Iterator[Path]:
    match node:
        case Path():
            yield node
        case Size(part) | Not(part):
            yield from paths_in(part)
        case Comparison(_, left, right):
            yield from (*paths_in(left), *paths_in(right))
        case Between(subject, low, high):
            yield from (*paths_in(subject), *paths_in(low), *paths_in(high))
        case In(subject, choices):
            yield from (path for operand in (subject, *choices) for path in paths_in(operand))
        case Call(_, parts) | And(parts) | Or(parts):
            yield from (path for part in parts for path in paths_in(part))


def _value_of(operand: Operand, item: Item) -> Value | None:
    if isinstance(operand, Constant):
        return operand.value
    if isinstance(operand, Path):
        return value_at(item, operand.parts)
    value = _value_of(operand.of, item)
    if isinstance(value, str):
        return Decimal(len(value.encode("utf-16-le")) // 2)  # DynamoDB counts as Java does.
    return Decimal(len(value)) if isinstance(value, bytes | frozenset | list | dict) else None


def _is_true(function: Predicate, subject: Value | None, operand: Value | None = None) -> bool:
    if function in ("attribute_exists", "attribute_not_exists"):
        return (subject is not None) == (function == "attribute_exists")
    if subject is None or operand is None:
        return False
    if function == "attribute_type":
        return type_of(subject) == operand
    if isinstance(subject, str) and isinstance(operand, str):
        return subject.startswith(operand) if function == "begins_with" else operand in subject
    if isinstance(subject, bytes) and isinstance(operand, bytes):
        return subject.startswith(operand) if function == "begins_with" else operand in subject
    if isinstance(subject, frozenset) and isinstance(operand, list | dict):
        return False
    return function == "contains" and isinstance(subject, frozenset | list) and operand in subject
