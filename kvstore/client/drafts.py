"""What one run of a transaction's function has read and wants to write. No I/O.

A transaction has one operation for each key. So where the function reads what it has written, or writes a key
twice, the writes are worked out here, on the value that was read.
"""

import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from kvstore.client.errors import ConditionFailed
from kvstore.client.models import NO_CONTEXT, Entry
from kvstore.client.ops import NUMBER_MAX, NUMBER_MIN, Op
from kvstore.client.results import UNTYPED

_NUMBER = re.compile(rb"-?[0-9]{1,19}")
_WEAK_TAG = re.compile(r'W/"[^"]*"')
_GUARDS = ("if_match", "if_none_match")


class _State(NamedTuple):
    entry: Entry | None
    ttl: float | str | None  # As a put would have to give it.


class Draft:
    """Its methods raise `ConditionFailed` for a write that what it has read rules out."""

    def __init__(self) -> None:
        self.read: dict[str, Entry | None] = {}
        self.writes: dict[str, list[Op]] = {}
        self.lease_checks: dict[str, Op] = {}
        self.has_ended = False

    def needs_reading(self, key: str) -> bool:
        """Whether `entry` has to know what is stored."""
        first = self.writes.get(key, [{}])[0]
        is_replaced = first.get("op") in ("put", "delete") and first.get("ttl") != "keep"
        return key not in self.read and not (is_replaced and first.keys().isdisjoint(_GUARDS))

    def entry(self, key: str) -> Entry | None:
        return self._state(key).entry

    def checks(self) -> dict[str, Op]:
        """Operations that fail if anything that was read has changed."""
        return {key: {"op": "check", "key": key} | self._as_read(key) for key in self.read}

    def operations(self) -> dict[str, Op]:
        """One for each key that was read or written. Those that were written twice must have been read."""
        return self.checks() | {key: self._write(key) for key in self.writes}

    def _write(self, key: str) -> Op:
        *earlier, last = self.writes[key]
        if not (earlier or key in self.read):
            return last
        entry, ttl = self._state(key)
        if not earlier or all(op["op"] == "touch" for op in self.writes[key]):
            op = {name: field for name, field in last.items() if name not in _GUARDS}
        elif entry is None:
            op = {"op": "delete", "key": key}
        else:
            labels = {"content_type": entry.content_type, "content_encoding": entry.content_encoding}
            op = {"op": "put", "key": key, "value": entry.value, "ttl": ttl, **labels}
        return op | self._as_read(key) if key in self.read else op

    def _as_read(self, key: str) -> Op:
        """The deadline needs a condition of its own, since a touch keeps the ETag."""
        if not (entry := self.read[key]):
            return {"if_none_match": "*"}
        return {
            "if_match": entry.etag,
            "if_expires_at": entry.expires_at.isoformat() if entry.expires_at else "none",
        }

    def _state(self, key: str) -> _State:
        state = _State(self.read.get(key), "keep")
        for op in self.writes.get(key, ()):
            state = _after(state, op)
        return state


def _after(state: _State, op: Op) -> _State:
    entry, ttl = state.entry, op.get("ttl")
    needs_a_value = "if_match" in op or op["op"] == "touch" or ttl == "keep"
    if (needs_a_value and not entry) or (entry and not _matches(entry, op)):
        raise _refusal(
            op, f"the key {'has a value' if entry else 'is absent'}, and the condition does not hold"
        )
    if op["op"] == "delete":
        return _State(None, None)
    if op["op"] == "put":
        new = _unwritten(op["value"], op.get("content_type", UNTYPED), op.get("content_encoding"))
    elif op["op"] == "increment":
        old = entry or _unwritten(b"0", "text/plain", None)
        new = _unwritten(b"%d" % _sum(old.value, op), old.content_type, old.content_encoding)
        ttl = "keep" if entry else ttl
    else:
        assert entry
        new, ttl = entry, None if ttl == "none" else ttl
    if ttl == "keep":
        return _State(replace(new, expires_at=entry and entry.expires_at), state.ttl)
    return _State(replace(new, expires_at=ttl and datetime.now(UTC) + timedelta(seconds=ttl)), ttl)


def _matches(entry: Entry, op: Op) -> bool:
    wanted = op.get("if_match", "*")
    is_wanted = wanted == "*" or (
        entry.etag is not None and entry.etag.strip('"') in _WEAK_TAG.sub("", wanted)
    )
    return is_wanted and "if_none_match" not in op


def _sum(value: bytes, op: Op) -> int:
    if not (_NUMBER.fullmatch(value) and NUMBER_MIN <= int(value) <= NUMBER_MAX):
        raise _refusal(op, "the value is not a whole number of 64 bits in decimal text")
    number: int = int(value) + op["by"]
    is_too_low = number < op.get("min", NUMBER_MIN) and op["by"] <= 0
    if is_too_low or (number > op.get("max", NUMBER_MAX) and op["by"] >= 0):
        raise _refusal(op, "the result would pass a bound, or 64 bits")
    return number


def _unwritten(value: bytes, content_type: str | None, content_encoding: str | None) -> Entry:
    return Entry(value, content_type, content_encoding, context=NO_CONTEXT, strict=True)


def _refusal(op: Op, cause: str) -> ConditionFailed:
    return ConditionFailed(
        f"the {op['op']} of {op['key']!r} is refused: {cause}; nothing was changed",
        "transaction_refused",
        {"key": op["key"]},
    )
