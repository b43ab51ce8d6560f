"""What all operations share: their table, their context, and DynamoDB's constraints on parameters."""

import re
from collections.abc import Awaitable, Callable, Collection, Sized
from typing import TypeVar, get_type_hints

import msgspec

from kvstore.model.grants import Grant
from kvstore.model.limits import TABLE_NAME
from kvstore.model.problems import BadRequest, Malformed
from kvstore.service.load import Share
from kvstore.service.tables import Call, TableService

ACCOUNT = "000000000000"

Json = dict[str, object]

_NAME = re.compile(TABLE_NAME)
_ARN = re.compile(r"arn:aws[\w-]*:dynamodb:[\w-]*:\d*:table/([^/]+)")
_FIELD_FAULT = re.compile(
    r"Object (missing required|contains unknown) field `(.*?)`(?: - at `\$\.?(.*)`)?$", re.DOTALL
)
_NULL = re.compile(r"Expected `[^`]*`, got `null` - at `\$\.(.*)`$")


class Shape(msgspec.Struct, rename="pascal", forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    """A request, or a part of one. A parameter that it does not declare is refused by name."""


class Context(msgspec.Struct, frozen=True):
    """Who asks, and how they reached this node."""

    service: TableService
    grant: Grant
    call: Call
    share: Share
    region: str
    host: str

    def arn_of(self, table: str) -> str:
        return f"arn:aws:dynamodb:{self.region}:{ACCOUNT}:table/{table}"


Request = TypeVar("Request", bound=Shape)
Handler = Callable[[Context, Request], Awaitable[Json]]

OPERATIONS: dict[str, Callable[[Context, bytes], Awaitable[Json]]] = {}


def operation(handler: Handler[Request]) -> Handler[Request]:
    """Serves the operation that the handler's `request` is named after."""
    shape: type[Request] = get_type_hints(handler)["request"]
    OPERATIONS[shape.__name__] = lambda context, body: handler(context, decoded(body, shape))
    return handler


def decoded(body: bytes | msgspec.Raw, shape: type[Request]) -> Request:
    try:
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError) as error:
        text = str(error)
    if found := _FIELD_FAULT.match(text):
        path = ".".join(filter(None, (found[3], found[2])))
        if found[1] == "contains unknown":
            raise BadRequest(f"kvstore does not support the parameter {path[:200]}")
        raise violation(path, None, "not be null")
    raise violation(found[1], None, "not be null") if (found := _NULL.match(text)) else Malformed(text)


def violation(member: str, value: object, rule: str) -> BadRequest:
    shown = "null" if value is None else f"'{str(value)[:300]}'"
    member = ".".join(part[:1].lower() + part[1:] for part in member.split("."))
    return BadRequest(
        f"1 validation error detected: Value {shown} at '{member}' failed to satisfy "
        f"constraint: Member must {rule}"
    )


def check_length(member: str, value: Sized | None, least: int, most: int | None = None) -> None:
    if value is not None and not least <= len(value) <= (most or len(value)):
        bound = f"greater than or equal to {least}" if len(value) < least else f"less than or equal to {most}"
        raise violation(
            member, value if isinstance(value, str) else "[...]" if value else "[]", f"have length {bound}"
        )


def check_range(member: str, value: int | None, least: int, most: int = (1 << 63) - 1) -> None:
    if value is not None and not least <= value <= most:
        bound = f"greater than or equal to {least}" if value < least else f"less than or equal to {most}"
        raise violation(member, value, f"have value {bound}")


def check_choice(member: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise violation(member, value, f"satisfy enum value set: [{', '.join(choices)}]")


def check_name(member: str, name: str | None) -> None:
    check_length(member, name, 3, 255)
    if name is not None and not _NAME.fullmatch(name):
        raise violation(member, name, "satisfy regular expression pattern: [a-zA-Z0-9_.-]+")


def table_named(text: str) -> str:
    """A table can also be given by its ARN, in any region and account."""
    name = found[1] if (found := _ARN.fullmatch(text)) else text
    check_name("tableName", name)
    return name


def table_at(arn: str) -> str:
    if not arn.startswith("arn:"):
        raise BadRequest(f"One or more parameter values were invalid: ARNs must start with 'arn:': {arn}")
    if not _ARN.fullmatch(arn):
        raise BadRequest(f"Invalid TableArn: Invalid ResourceArn provided as input {arn}")
    return table_named(arn)


def present(**fields: object) -> Json:
    """An answer leaves out what it does not have."""
    return {name: value for name, value in fields.items() if value is not None}
