"""The operations of batches and transactions, as the dicts that those routes take and give."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec

from kvstore.client.arguments import LEFT_OUT, body_of, conditions_of, seconds_of
from kvstore.client.errors import Rejected
from kvstore.client.leases import Lease
from kvstore.client.models import Ttl
from kvstore.client.steps import Reply

Op = dict[str, Any]
Result = dict[str, Any]

MSGPACK = {"Content-Type": "application/msgpack"}
GUARD_FIELDS = ("if_match", "if_none_match", "if_expires_at", "context")
# These repeat kvstore.model.limits, since a function's writes may be worked out before any node sees them.
NUMBER_MIN, NUMBER_MAX = -(1 << 63), (1 << 63) - 1
TTL_MAX_S = 100 * 365 * 24 * 3600


class _Answer(msgspec.Struct):
    """The body of the answer to a batch or a transaction."""

    results: list[Result]


def results_in(reply: Reply) -> list[Result]:
    if error := reply.error():
        raise error
    return reply.parsed(_Answer).results


def body_for(ops: Iterable[Mapping[str, Any]], **fields: object) -> bytes:
    try:
        return msgspec.msgpack.encode(_given({"ops": list(map(_as_sent, ops)), **fields}))
    except (UnicodeError, OverflowError) as error:
        raise Rejected(f"the operations cannot be sent: {error}", "bad_request") from None


def may_be_repeated(op: Mapping[str, Any]) -> bool:
    is_plain = op.get("ttl") != "keep" and not op.keys() & {"if_match", "if_none_match"}
    return op.get("op") == "get" or (op.get("op") in ("put", "delete") and is_plain)


def put_op(
    key: str,
    value: bytes,
    ttl: Ttl | Literal["keep"] | None,
    content_type: str | None,
    content_encoding: str | None,
    conditions: Mapping[str, str],
) -> Op:
    labels = {"content_type": content_type, "content_encoding": content_encoding}
    return _op("put", key, conditions, value=value, ttl=ttl if ttl == "keep" else _seconds(ttl), **labels)


def delete_op(key: str, if_match: str) -> Op:
    return _op("delete", key, conditions_of(if_match))


def increment_op(key: str, by: int, least: int | None, most: int | None, ttl: Ttl | None) -> Op:
    for name, number in {"by": by, **_given({"min": least, "max": most})}.items():
        if type(number) is not int or not NUMBER_MIN <= number <= NUMBER_MAX:
            raise Rejected(f"{name} must be a whole number that fits 64 bits, not {number!r}", "bad_request")
    if least is not None and most is not None and least > most:
        raise Rejected("min is above max", "bad_request")
    return _op("increment", key, {}, by=by, min=least, max=most, ttl=_seconds(ttl))


def touch_op(key: str, ttl: Ttl | None, if_match: str) -> Op:
    return _op("touch", key, conditions_of(if_match), ttl="none" if ttl is None else _seconds(ttl))


def check_op(lease: Lease) -> Op:
    if not isinstance(lease, Lease):
        raise TypeError(f"a lease is what `lock` gives, not {type(lease).__name__}")
    return {"op": "check", "key": lease._key, "if_match": lease._etag}


def _seconds(ttl: Ttl | str | None) -> int | None:
    if (seconds := seconds_of(ttl)) is None:
        return None
    if not (isinstance(seconds, int | float) and 1 <= seconds <= TTL_MAX_S and seconds == int(seconds)):
        raise Rejected(f"ttl must be whole seconds from 1 to {TTL_MAX_S}, not {ttl!r}", "bad_request")
    return int(seconds)


def _op(kind: str, key: str, conditions: Mapping[str, str], **fields: object) -> Op:
    guards = {name.lower().replace("-", "_"): text for name, text in conditions.items()}
    return _given({"op": kind, "key": key, **guards, **fields})


def _as_sent(op: Mapping[str, Any]) -> Op:
    """A value may also be text or `json`, and a ttl a timedelta, as in the calls for one key."""
    if not isinstance(op, Mapping):
        raise TypeError(f"an operation is a dict, not {type(op).__name__}")
    sent = dict(op)
    for guard in GUARD_FIELDS:
        if sent.get(guard, "") is None:
            raise TypeError(f"{guard} is None, which would guard nothing; for no condition, leave it out")
    if "json" in sent or isinstance(sent.get("value"), str):
        given = sent.get("value", LEFT_OUT), sent.pop("json", LEFT_OUT), sent.get("content_type")
        sent["value"], sent["content_type"] = body_of(*given)
    return _given(sent | {"ttl": seconds_of(sent.get("ttl"))})


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: field for name, field in fields.items() if field is not None}
