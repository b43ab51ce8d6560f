"""What each atomic operation does to a key. No I/O.

A result is an overwrite whose dot directly follows that of the state it was computed from, so no plain
overwrite can be ordered between the two. An absent key may have been purged, so it follows the watermark.
"""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvstore.model import items
from kvstore.model.versions import NO_DOT, Clock, Dot, Record, Version, overwritten

KEEP = -1  # As a ttl: leave the deadline as it is.
PAST = -60_000  # As a ttl: expired at once, also for a clock that is behind.
NUMBER_MIN, NUMBER_MAX = -(1 << 63), (1 << 63) - 1

_NUMBER = re.compile(rb"-?[0-9]{1,19}")

Tags = list[int] | Literal["*"]
Ttl = Annotated[int, Meta(ge=PAST, le=1 << 50)]


class Condition(Struct, array_like=True, gc=False):
    if_match: Tags | None = None
    if_none_match: Tags | None = None

    def holds(self, live: Sequence[Version]) -> bool:
        def matches(tags: Tags) -> bool:
            return bool(live) if tags == "*" else len(live) == 1 and live[0].tag in tags

        return (self.if_match is None or matches(self.if_match)) and (
            self.if_none_match is None or not matches(self.if_none_match)
        )


class Change(Struct, array_like=True, gc=False):
    """The last four kinds are Memcached's. A `count` wraps round at 64 bits, and stops at 0."""

    kind: Literal["get", "put", "delete", "increment", "touch", "append", "prepend", "count", "claim"]
    condition: Condition | None = None
    ttl_ms: Ttl = 0  # 0 for no deadline.
    value: bytes = b""
    content_type: str = ""
    content_encoding: str = ""
    by: int = 0
    least: int = NUMBER_MIN
    most: int = NUMBER_MAX  # For an append or a prepend, in bytes.
    is_downwards: bool = False  # For a count, since `by` may need all its 64 bits.
    creation_ttl_ms: Ttl | None = None  # With this, a count or a claim stores `value` in an absent key.
    claim_within_ms: int = 0  # A claim is granted if the deadline is nearer than this.

    @property
    def needs_the_time(self) -> bool:
        return self.ttl_ms not in (0, KEEP) or bool(self.creation_ttl_ms)

    @property
    def stores_a_value(self) -> bool:
        return self.kind not in ("get", "delete", "touch", "claim") or self.creation_ttl_ms is not None

    @property
    def returns_the_value(self) -> bool:
        return self.kind not in ("put", "delete", "append", "prepend")


class Refusal(StrEnum):
    CONDITION = "condition"
    NO_SINGLE_VALUE = "no_single_value"
    NOT_A_NUMBER = "not_a_number"
    OUT_OF_RANGE = "out_of_range"


class Effect(Struct, array_like=True, gc=False):
    """The key just after one operation. Values are left out where the answer has no use for them."""

    clock: Clock
    versions: list[Version]
    refusal: Refusal | None = None
    fence: int = 0
    has_claimed: bool = False  # Or, for a count, has created the key.

    @property
    def strict(self) -> bool:
        return True

    @property
    def dots(self) -> list[Dot]:
        return [version.dot for version in self.versions]


def applied(
    state: Record, changes: Sequence[Change], *, now_ms: int, watermark: int, fence: int
) -> tuple[Record, list[Effect]]:
    """The state after all the changes, and the effect of each. At most one may create the key."""
    if state.versions and not state.visible(now_ms):
        state = without_the_expired(state)
    effects = []
    for change in changes:
        live = state.visible(now_ms)
        result = _result(change, live, now_ms) if change.kind != "get" else None
        if isinstance(result, Refusal):
            shown = live if result == Refusal.NO_SINGLE_VALUE else _without_values(live)
            effects.append(Effect(state.clock, shown, result))
            continue
        if change.kind == "get" or (live and result == live[0] and change.kind == "claim"):
            effects.append(Effect(state.clock, live))
            continue
        state = overwritten(next_dot(state, watermark if not live else None), result)
        creates = change.kind == "put" and change.condition and change.condition.if_none_match == "*"
        shown = list(state.versions) if change.returns_the_value else _without_values(state.versions)
        has_claimed = change.kind == "claim" and _is_claimed(shown) and not _is_claimed(live)
        has_claimed |= change.kind == "count" and not live
        effects.append(Effect(state.clock, shown, None, fence if creates else 0, has_claimed))
    return state, effects


def without_the_expired(state: Record) -> Record:
    """So that no later operation, whose clock may be behind, finds the value alive."""
    return state._replace(versions=())  # Not an overwrite, which would bury a sibling that is on its way.


def next_dot(state: Record, watermark: int | None) -> Dot:
    """Actors are random, so none lies just above another, or near 0."""
    stamp, actor = max(state.clock.last, NO_DOT if watermark is None else (watermark + 1, 0))
    return stamp, actor + 1


def number_in(text: bytes) -> int | None:
    """A signed 64-bit integer in decimal, or None for anything else."""
    return int(text) if _NUMBER.fullmatch(text) and NUMBER_MIN <= int(text) <= NUMBER_MAX else None


def _without_values(versions: Sequence[Version]) -> list[Version]:
    return [version.without_value() for version in versions]


def _result(change: Change, live: list[Version], now_ms: int) -> Version | Refusal | None:
    """What is to be stored; None deletes."""
    if change.kind in ("append", "prepend", "count", "claim"):
        return _item_result(change, live, now_ms)
    if change.kind == "touch" and len(live) != 1:
        return Refusal.NO_SINGLE_VALUE
    if change.condition and not change.condition.holds(live):
        return Refusal.CONDITION
    if len(live) > 1 and (change.kind == "increment" or change.ttl_ms == KEEP):
        return Refusal.NO_SINGLE_VALUE
    if change.ttl_ms == KEEP and not live:
        return Refusal.CONDITION
    expires_ms = live[0].expires_ms if change.ttl_ms == KEEP else change.ttl_ms and now_ms + change.ttl_ms
    match change.kind:
        case "put":
            return Version(
                NO_DOT, 0, change.value, change.content_type, change.content_encoding, now_ms, expires_ms
            )
        case "touch":
            return live[0].touched(expires_ms)
        case "increment":
            zero = Version(NO_DOT, 0, b"0", "text/plain", "", now_ms, expires_ms)
            return _incremented(live[0] if live else zero, change, now_ms)
    return None


def _incremented(old: Version, change: Change, now_ms: int) -> Version | Refusal:
    if (held := number_in(old.value)) is None:
        return Refusal.NOT_A_NUMBER
    number = held + change.by
    # A number that is already past a bound may move toward it.
    is_too_low, is_too_high = (
        number < change.least and change.by <= 0,
        number > change.most and change.by >= 0,
    )
    if is_too_low or is_too_high:
        return Refusal.OUT_OF_RANGE
    return old._replace(attempt=0, value=b"%d" % number, written_ms=now_ms)


def _item_result(change: Change, live: list[Version], now_ms: int) -> Version | Refusal:
    if not live and change.creation_ttl_ms is not None:
        content_type = items.UNTYPED + items.CLAIMED if change.kind == "claim" else ""
        expires_ms = change.creation_ttl_ms and now_ms + change.creation_ttl_ms
        return Version(NO_DOT, 0, change.value, content_type, "", now_ms, expires_ms)
    if len(live) != 1:
        return Refusal.NO_SINGLE_VALUE
    old = live[0]
    if change.kind == "count" and not old.value:
        return Refusal.NOT_A_NUMBER
    if change.condition and not change.condition.holds(live):
        return Refusal.CONDITION
    expires_ms = old.expires_ms if change.ttl_ms == KEEP else change.ttl_ms and now_ms + change.ttl_ms
    if change.kind == "claim":
        if not _is_claimed(live) and 0 < old.expires_ms < now_ms + change.claim_within_ms:
            return old.touched(expires_ms)._replace(
                content_type=(old.content_type or items.UNTYPED) + items.CLAIMED
            )
        return old if expires_ms == old.expires_ms else old.touched(expires_ms)
    if change.kind == "count":
        if (held := items.counter_in(old.value)) is None:
            return Refusal.NOT_A_NUMBER
        value = b"%d" % (
            max(0, held - change.by) if change.is_downwards else (held + change.by) % items.COUNTER_LIMIT
        )
    elif len(old.value) + len(change.value) > change.most:
        return Refusal.OUT_OF_RANGE
    else:
        value = old.value + change.value if change.kind == "append" else change.value + old.value
    content_type = old.content_type.removesuffix(items.CLAIMED)
    return Version(NO_DOT, 0, value, content_type, old.content_encoding, now_ms, expires_ms)


def _is_claimed(live: Sequence[Version]) -> bool:
    return bool(live) and live[0].content_type.endswith(items.CLAIMED)
