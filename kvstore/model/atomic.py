"""What each atomic operation does to a key. No I/O.

A result is an overwrite whose dot directly follows that of the state it was computed from, so no plain
overwrite can be ordered between the two. An absent key may have been purged, so it follows the watermark.
"""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvstore.model.versions import NO_DOT, Clock, Dot, Record, Version, overwritten

KEEP = -1  # As a ttl: leave the deadline as it is.
NUMBER_MIN, NUMBER_MAX = -(1 << 63), (1 << 63) - 1

_NUMBER = re.compile(rb"-?[0-9]{1,19}")

Tags = list[int] | Literal["*"]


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
    kind: Literal["get", "put", "delete", "increment", "touch"]
    condition: Condition | None = None
    ttl_ms: Annotated[int, Meta(ge=KEEP, le=1 << 50)] = 0  # 0 for no deadline.
    value: bytes = b""
    content_type: str = ""
    content_encoding: str = ""
    by: int = 0
    least: int = NUMBER_MIN
    most: int = NUMBER_MAX

    @property
    def returns_the_value(self) -> bool:
        return self.kind not in ("put", "delete")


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
        if change.kind == "get":
            effects.append(Effect(state.clock, live))
            continue
        state = overwritten(next_dot(state, watermark if not live else None), result)
        creates = change.kind == "put" and change.condition and change.condition.if_none_match == "*"
        shown = list(state.versions) if change.returns_the_value else _without_values(state.versions)
        effects.append(Effect(state.clock, shown, None, fence if creates else 0))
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
    if not change.least <= number <= change.most:
        return Refusal.OUT_OF_RANGE
    return old._replace(attempt=0, value=b"%d" % number, written_ms=now_ms)
