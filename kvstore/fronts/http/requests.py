"""Turns what a client wrote, in a URL or in a batch, into the service's typed requests."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Literal, get_args

import msgspec

from kvstore.fronts.statuses import ContextRequired
from kvstore.model.attempts import ClientAttempt
from kvstore.model.changes import Change, Condition, Increment, Remove, Replace, Touch
from kvstore.model.limits import COPIES_MAX, NUMBER_MAX, NUMBER_MIN, TTL_MAX_S, number_in, whole_number
from kvstore.model.problems import BadRequest
from kvstore.service import ALL, MAJORITY
from kvstore.service.requests import DEFAULT, Apply, Consistency, Delete, Mode, Put

Number = str | int | None  # As text in a query, or as itself in a batch.
Seconds = str | float | None

_NAMED_SIZES = {None: MAJORITY, "one": 1, "majority": MAJORITY, "all": ALL}
_MODES: dict[str | None, Mode | None] = {None: None, **{mode: mode for mode in get_args(Mode)}}
_DEADLINE_MS_MAX = datetime(9999, 1, 1, tzinfo=UTC).timestamp() * 1000  # A later one could not be shown.


class WriteOptions(msgspec.Struct, gc=False):
    """What every kind of write may come with."""

    consistency: Consistency = DEFAULT
    condition: Condition | None = None
    context: str | None = None
    needs_context: bool = False
    attempt: ClientAttempt | None = None


def consistency_of(name: Literal["r", "w"], size: Number, mode: str | None) -> Consistency:
    if mode not in _MODES:
        raise BadRequest("quorum must be sloppy, strict or linearizable")
    if size is None or size in _NAMED_SIZES:
        return Consistency(_NAMED_SIZES[size and str(size)], _MODES[mode])
    return Consistency(whole_number(f"{name}, if not one, majority or all,", size, COPIES_MAX), _MODES[mode])


def put(
    key: str, value: bytes, content_type: str, encoding: str, ttl: Seconds, options: WriteOptions
) -> Put | Apply:
    if options.condition or ttl == "keep":
        lifetime: int | Literal["keep"] | None = "keep" if ttl == "keep" else ttl_ms(ttl)
        return _atomic(
            key, Replace(value, lifetime, content_type, encoding, condition=options.condition), options
        )
    return Put(
        key,
        value,
        options.consistency,
        content_type,
        encoding,
        _context(options),
        options.attempt,
        ttl_ms(ttl),
    )


def delete(key: str, options: WriteOptions) -> Delete | Apply:
    if options.condition:
        return _atomic(key, Remove(condition=options.condition), options)
    return Delete(key, options.consistency, _context(options), options.attempt)


def increment(
    key: str, by: Number, least: Number, most: Number, ttl: Seconds, options: WriteOptions
) -> Apply:
    numbers = _signed("by", by, 1), _signed("min", least, NUMBER_MIN), _signed("max", most, NUMBER_MAX)
    return _atomic(key, Increment(*numbers, ttl_ms(ttl), condition=options.condition), options)


def touch(key: str, ttl: Seconds, options: WriteOptions) -> Apply:
    if ttl is None:
        raise BadRequest("a touch needs a ttl: seconds, or none")
    return _atomic(key, Touch(None if ttl == "none" else ttl_ms(ttl), condition=options.condition), options)


def ttl_ms(ttl: Seconds) -> int | None:
    """From whole seconds. A program that works a ttl out often has it as a float."""
    if ttl is None:
        return None
    whole, point, fraction = str(ttl).partition(".")
    return 1000 * whole_number(
        "ttl, in seconds,", whole if point and set(fraction) == {"0"} else str(ttl), TTL_MAX_S
    )


def deadline_ms(name: str, text: str) -> int:
    """From a deadline that a client has read, and sends back."""
    with suppress(msgspec.ValidationError):
        moment: datetime = msgspec.convert(text, Annotated[datetime, msgspec.Meta(tz=True)])
        if 0 < (ms := round(moment.timestamp() * 1000)) <= _DEADLINE_MS_MAX:
            return ms
    raise BadRequest(f"{name} must be a time in RFC 3339 with a zone, as a read gives it")


def _atomic(key: str, change: Change, options: WriteOptions) -> Apply:
    if options.context is not None:
        raise BadRequest("an atomic write takes no context; send its condition or KV-Context, not both")
    return Apply(key, change, options.consistency, options.attempt)


def _context(options: WriteOptions) -> str | None:
    if options.needs_context and options.context is None:
        raise ContextRequired("this write needs a context: send the KV-Context of a read, or 'none'")
    return options.context


def _signed(name: str, text: Number, default: int) -> int:
    number = default if text is None else number_in(str(text).encode(errors="replace"))
    if number is None:
        raise BadRequest(f"{name} must be a whole number that fits 64 bits, not {str(text)[:40]!r}")
    return number
