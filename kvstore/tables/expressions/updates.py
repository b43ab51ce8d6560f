"""Carries out an update. Every operand and every index of a list refers to the item as it was before."""

from collections.abc import Sequence
from decimal import Decimal
from typing import assert_never

from kvstore.model.problems import BadRequest
from kvstore.tables.data.numbers import added
from kvstore.tables.data.values import (
    DEPTH_MAX,
    ITEM_BYTES_MAX,
    TOO_DEEP,
    Item,
    Value,
    depth_of,
    invalid,
    size_of,
    type_of,
)
from kvstore.tables.expressions.paths import sort_key, value_at
from kvstore.tables.expressions.tree import (
    Action,
    Add,
    Arithmetic,
    Constant,
    Delete,
    IfNotExists,
    ListAppend,
    Path,
    Remove,
    Set,
    Term,
)

TOO_LARGE = "Item size to update has exceeded the maximum allowed size"

_WRONG_TYPE = "An operand in the update expression has an incorrect data type"
_Edit = tuple[tuple[str | int, ...], Value | None]  # None removes what is at the path.


def updated(item: Item, actions: Sequence[Action]) -> Item:
    """A new item, which shares with the old one all that has not changed. Raises `BadRequest`."""
    edits: list[_Edit] = []
    bytes_left = ITEM_BYTES_MAX  # So that copies of a large attribute are refused before they add up.
    for action in sorted(actions, key=lambda action: sort_key(action.path)):
        if (value := _result_of(action, item)) is not None:
            if (bytes_left := bytes_left - size_of(value)) < 0:
                raise BadRequest(TOO_LARGE)
            if len(action.path.steps) + depth_of(value) > DEPTH_MAX:
                raise BadRequest(TOO_DEEP)
        edits.append((action.path.parts, value))
    result = _edited(item, edits) if edits else item
    assert isinstance(result, dict)
    return result


def _edited(value: Value | None, edits: list[_Edit]) -> Value | None:
    if not edits[0][0]:
        return edits[0][1]
    below: dict[str | int, list[_Edit]] = {}
    for parts, new in edits:
        below.setdefault(parts[0], []).append((parts[1:], new))
    if isinstance(value, dict) and isinstance(edits[0][0][0], str):
        entries: dict[str, Value | None] = {**value}
        entries |= {str(name): _edited(value.get(str(name)), its) for name, its in below.items()}
        return {name: entry for name, entry in entries.items() if entry is not None}
    if isinstance(value, list) and isinstance(edits[0][0][0], int):
        elements: dict[int, Value | None] = dict(enumerate(value))
        elements |= {int(index): _edited(elements.get(int(index)), its) for index, its in below.items()}
        return [element for element in elements.values() if element is not None]
    raise BadRequest("The document path provided in the update expression is invalid for update")


def _result_of(action: Action, item: Item) -> Value | None:
    match action:
        case Set(_, to):
            return _value_of(to, item)
        case Remove():
            return None
        case Add(path, operand) | Delete(path, operand):
            held, given = value_at(item, path.parts), operand.value
            if held is None:
                return given if isinstance(action, Add) else None
            if type_of(held) != type_of(given):
                raise (
                    invalid("Type mismatch for attribute to update")
                    if action.is_legacy
                    else BadRequest(_WRONG_TYPE)
                )
            if isinstance(held, frozenset) and isinstance(given, frozenset):
                return held | given if isinstance(action, Add) else held - given or None
            return _joined(held, given) if isinstance(held, list) else _sum(held, given, is_difference=False)
    assert_never(action)


def _value_of(term: Term | Arithmetic, item: Item) -> Value:
    match term:
        case Constant():
            return term.value
        case Path():
            if (value := value_at(item, term.parts)) is None:
                raise BadRequest(
                    "The provided expression refers to an attribute that does not exist in the item"
                )
            return value
        case IfNotExists(path, otherwise):
            value = value_at(item, path.parts)
            return _value_of(otherwise, item) if value is None else value
        case ListAppend(first, second):
            return _joined(_value_of(first, item), _value_of(second, item))
        case Arithmetic(operator, left, right):
            return _sum(_value_of(left, item), _value_of(right, item), is_difference=operator == "-")
    assert_never(term)


def _joined(first: Value, second: Value) -> list[Value]:
    if not (isinstance(first, list) and isinstance(second, list)):
        raise BadRequest(_WRONG_TYPE)
    if len(first) + len(second) > ITEM_BYTES_MAX:
        raise BadRequest(TOO_LARGE)
    return first + second


def _sum(left: Value, right: Value, *, is_difference: bool) -> Decimal:
    if not (isinstance(left, Decimal) and isinstance(right, Decimal)):
        raise BadRequest(_WRONG_TYPE)
    return added(left, right.copy_negate() if is_difference else right)
