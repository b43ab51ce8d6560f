"""The ten types of attribute values: as Python values, as DynamoDB's JSON, and their sizes.

Two values are equal in Python exactly when DynamoDB takes them for equal.
"""

import binascii
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from enum import Enum
from typing import TypeAlias, TypeVar

import msgspec

from kvstore.model.problems import BadRequest, Malformed
from kvstore.tables.data.numbers import number_from, size_of_number, text_of

ITEM_BYTES_MAX = 400 << 10
JSON_BYTES_MAX = 8 * ITEM_BYTES_MAX  # No item within the limit takes more, short of padding.
NAME_BYTES_MAX = 65535
DEPTH_MAX = 32
TOO_DEEP = (
    "Nesting Levels have exceeded supported limits: "
    "Attributes in the item have nested levels beyond supported limit"
)
TYPE_NAMES = frozenset({"S", "N", "B", "SS", "NS", "BS", "M", "L", "NULL", "BOOL"})

T = TypeVar("T")


class Atom(Enum):
    """Python's own would not do: True equals the number 1, and None is wanted for an absent value."""

    NULL = "NULL"
    TRUE = "TRUE"
    FALSE = "FALSE"


Scalar: TypeAlias = str | Decimal | bytes
Value: TypeAlias = Scalar | Atom | frozenset[Scalar] | list["Value"] | dict[str, "Value"]
Item: TypeAlias = dict[str, Value]

_TYPES = {str: "S", Decimal: "N", bytes: "B", list: "L", dict: "M"}
_EMPTY_SETS = {
    "SS": "An string set  may not be empty",
    "NS": "An number set  may not be empty",
    "BS": "Binary sets should not be empty",
}
_decode_attributes = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode: Callable[[bytes | msgspec.Raw], object] = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder(order="deterministic").encode  # Equal values give equal bytes.


def invalid(cause: str, kind: type[BadRequest] = BadRequest) -> BadRequest:
    """DynamoDB's messages are kept word for word here and elsewhere, since programs match them."""
    return kind(f"One or more parameter values were invalid: {cause}")


def checked_name(name: str) -> str:
    if not name:
        raise invalid("Empty attribute name")
    if len(name) > NAME_BYTES_MAX // 4 and len(name.encode()) > NAME_BYTES_MAX:
        raise invalid(f"Attribute name is too large, must be less than {NAME_BYTES_MAX + 1} bytes")
    return name


def type_of(value: Value) -> str:
    if isinstance(value, frozenset):
        return _TYPES[type(next(iter(value)))] + "S"
    if isinstance(value, Atom):
        return "NULL" if value is Atom.NULL else "BOOL"
    return _TYPES[type(value)]


def item_from(json: bytes | msgspec.Raw) -> Item:
    """Raises `BadRequest` for all that DynamoDB refuses, except for the item's size."""
    return _map_from(_parsed(json), 1)


def value_from(json: bytes | msgspec.Raw) -> Value:
    return _value_from(_parsed(json), 1)


def attributes_in(json: bytes, names: Collection[str]) -> Item:
    """Those of the named attributes that a stored item has. The others are not decoded."""
    attributes = _decode_attributes(json)
    return {name: _value_from(_decode(attributes[name]), 1) for name in names if name in attributes}


def json_of_item(item: Mapping[str, Value]) -> bytes:
    return _encode({name: _tagged(value) for name, value in item.items()})


def json_of_value(value: Value) -> bytes:
    return _encode(_tagged(value))


def size_of_item(item: Mapping[str, Value]) -> int:
    return sum(len(name.encode()) + size_of(value) for name, value in item.items())


def size_of(value: Value) -> int:
    """By DynamoDB's arithmetic, on which its limits and its capacity units rest."""
    if isinstance(value, str):
        return len(value.encode())
    if isinstance(value, Decimal):
        return size_of_number(value)
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, dict):
        return 3 + len(value) + size_of_item(value)
    if isinstance(value, list):
        return 3 + len(value) + sum(map(size_of, value))
    return sum(map(size_of, value)) if isinstance(value, frozenset) else 1


def depth_of(value: Value) -> int:
    if not isinstance(value, dict | list):
        return 1
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


def _parsed(json: bytes | msgspec.Raw) -> object:
    if len(json) > JSON_BYTES_MAX:
        raise BadRequest("Item size has exceeded the maximum allowed size")
    try:
        return _decode(json)
    except RecursionError:
        raise BadRequest(TOO_DEEP) from None
    except ValueError as error:
        raise Malformed(str(error)) from None


def _expected(kind: type[T], found: object, where: str) -> T:
    if not isinstance(found, kind):
        names = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}
        raise Malformed(f"{where} must be {names[kind]} in JSON")
    return found


def _map_from(tagged: object, depth: int) -> Item:
    attributes = _expected(dict, tagged, "A map of attributes")
    return {checked_name(name): _value_from(value, depth) for name, value in attributes.items()}


def _value_from(tagged: object, depth: int) -> Value:
    if depth > DEPTH_MAX:
        raise BadRequest(TOO_DEEP)
    kind, content = _only_member(tagged)
    if kind in ("S", "N", "B"):
        return _scalar_from(kind, content)
    if kind == "M":
        return _map_from(content, depth + 1)
    if kind == "L":
        return [_value_from(element, depth + 1) for element in _expected(list, content, kind)]
    if kind == "BOOL":
        return Atom.TRUE if _expected(bool, content, kind) else Atom.FALSE
    if kind == "NULL":
        if not _expected(bool, content, kind):
            raise invalid("Null attribute value types must have the value of true")
        return Atom.NULL
    return _set_from(kind, _expected(list, content, kind))


def _only_member(tagged: object) -> tuple[str, object]:
    """Some SDKs send the other types too, as null."""
    members = _expected(dict, {} if tagged is None else tagged, "An AttributeValue")
    given = [(kind, content) for kind, content in members.items() if content is not None]
    if len(given) == 1 and given[0][0] in TYPE_NAMES:
        return given[0]
    fault = "has more than one datatypes set" if len(given) > 1 else "is empty"
    raise BadRequest(f"Supplied AttributeValue {fault}, must contain exactly one of the supported datatypes")


def _scalar_from(kind: str, content: object) -> Scalar:
    text = _expected(str, content, kind)
    if kind != "B":
        return text if kind == "S" else number_from(text)
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError as error:
        raise Malformed(f"B must be in base64: {error}") from None


def _set_from(kind: str, elements: list[object]) -> frozenset[Scalar]:
    if not elements:
        raise invalid(_EMPTY_SETS[kind])
    members = frozenset(_scalar_from(kind[0], element) for element in elements)
    if len(members) < len(elements):
        raise invalid(f"Input collection [{', '.join(map(str, elements))[:500]}] contains duplicates.")
    return members


def _tagged(value: Value) -> dict[str, object]:
    """msgspec writes bytes in base64."""
    if isinstance(value, str):
        return {"S": value}
    if isinstance(value, Decimal):
        return {"N": text_of(value)}
    if isinstance(value, bytes):
        return {"B": value}
    if isinstance(value, dict):
        return {"M": {name: _tagged(element) for name, element in value.items()}}
    if isinstance(value, list):
        return {"L": list(map(_tagged, value))}
    if isinstance(value, Atom):
        return {type_of(value): value is not Atom.FALSE}
    return {type_of(value): [text_of(it) if isinstance(it, Decimal) else it for it in sorted(value)]}
