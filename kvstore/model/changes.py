"""The atomic operations on one key. Each is a struct with a pure `apply`, and Paxos knows none of them.

To add one, subclass `Change` in any module that every node imports, and give it a route.
"""

from enum import StrEnum
from math import inf
from typing import Annotated, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct, msgpack

from kvstore.model.limits import NUMBER_MAX, NUMBER_MIN, check_value, number_in
from kvstore.model.problems import BadRequest
from kvstore.model.versions import NO_DOT, Clock, Dot, Lock, Version

EXPIRED_TTL_MS = -60_000  # The value expires at once, also for a clock that is behind.

Tags = list[int] | Literal["*"]
TtlMs = Annotated[int, Meta(ge=EXPIRED_TTL_MS, le=1 << 50)]
Ttl = TtlMs | Literal["keep"] | None  # None means no deadline, and "keep" the one that the key has.


class Condition(Struct, array_like=True, gc=False):
    """What the key must be like for a change to happen, as in HTTP's If-Match and If-None-Match."""

    if_match: Tags | None = None
    if_none_match: Tags | None = None
    expires_ms: int | None = None  # The deadline that its one value must have, or 0 for none.

    def holds(self, live: list[Version]) -> bool:
        def matches(tags: Tags) -> bool:
            return bool(live) if tags == "*" else len(live) == 1 and live[0].tag in tags

        if self.expires_ms is not None and [version.expires_ms for version in live] != [self.expires_ms]:
            return False
        return (self.if_match is None or matches(self.if_match)) and (
            self.if_none_match is None or not matches(self.if_none_match)
        )


class Verdict(StrEnum):
    """What a change tells its caller. All but the first three are refusals, which change nothing."""

    DONE = "done"
    WON = "won"  # Done, and of all who asked, this caller is the one who is to fill the key.
    PREPARED = "prepared"  # Done, but it must wait in a lock until its caller has written other keys.
    CONDITION_FAILED = "condition_failed"
    NO_SINGLE_VALUE = "no_single_value"
    NOT_A_NUMBER = "not_a_number"
    OUT_OF_RANGE = "out_of_range"
    LOCKED = "locked"  # A transaction holds the key. No client is told this.


# The key's values after a change, and its verdict. The list that it was given means no write.
Applied = tuple[list[Version], Verdict]
# The same, with what the change tells its caller besides.
Reported = tuple[list[Version], Verdict, bytes]


class Seen(NamedTuple):
    """A state of a key. Every write changes it, also one that deletes what an earlier one created."""

    clock: Clock
    dots: tuple[Dot, ...]

    @staticmethod
    def of(clock: Clock, live: list[Version]) -> "Seen":
        return Seen(clock, tuple(version.dot for version in live))


class Effect(Struct, array_like=True, gc=False):
    """The key just after one change. Its values' bytes are left out where the caller has no use for them."""

    clock: Clock
    versions: list[Version]
    verdict: Verdict = Verdict.DONE
    has_written: bool = False
    fence: int = 0
    seen: Seen | None = None  # What a transaction found, and must find again before it commits.
    lock: Lock | None = None  # The one that was in the way.
    report: bytes = b""  # In a form that only the change and its caller know.

    strict: ClassVar[bool] = True

    @property
    def is_refused(self) -> bool:
        return self.verdict not in (Verdict.DONE, Verdict.WON, Verdict.PREPARED)

    @property
    def dots(self) -> list[Dot]:
        return [version.dot for version in self.versions]


class Change(Struct, array_like=True, gc=False, kw_only=True):
    """An atomic operation. Its name and fields cross the network, so new fields need a new name."""

    condition: Condition | None = None

    kinds: ClassVar[dict[str, type["Change"]]] = {}
    is_read_only: ClassVar[bool] = False
    is_repeatable: ClassVar[bool] = False  # Whether a second run, however late, can do no harm.
    returns_the_value: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        assert cls.__name__ not in Change.kinds, f"two changes are called {cls.__name__}"
        Change.kinds[cls.__name__] = cls

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        """`live` holds the key's values: none, one, or its siblings. The result has one at most."""
        raise NotImplementedError

    def apply_and_report(self, live: list[Version], now_ms: int) -> Reported:
        """A change whose caller needs more than a verdict overrides this in place of `apply`."""
        return *self.apply(live, now_ms), b""

    def for_attempt(self, attempt: int) -> "Change":
        """The change as it is locked by the attempt that has this random number."""
        return self

    def check(self, value_bytes_max: int) -> None:
        """Raise a `Problem` for fields that are past a limit or make no sense."""

    def is_allowed_by(self, live: list[Version]) -> bool:
        return self.condition is None or self.condition.holds(live)

    def is_held_up_by(self, lock: Lock) -> bool:
        return lock.holder is not None and (lock.write is not None or not self.is_read_only)

    def packed(self) -> "Packed":
        return Packed(type(self).__name__, msgpack.encode(self))

    @property
    def wait_s_max(self) -> float:
        """How long it waits for locks, if its deadline allows."""
        return inf

    @property
    def bytes_sent(self) -> int:
        """The size of the value that it carries, which decides how it is admitted."""
        return 0

    @property
    def needs_room(self) -> bool:
        """Whether it is refused while the owners' disks are full."""
        return True

    @property
    def may_remove(self) -> bool:
        """Whether the key can be absent afterwards, though it had a value."""
        return False

    @property
    def takes_a_fence(self) -> bool:
        return False


class Packed(NamedTuple):
    """A change on its way to another node."""

    kind: str  # The name of its class.
    fields: bytes

    def unpacked(self) -> Change:
        return msgpack.decode(self.fields, type=Change.kinds[self.kind])


class Look(Change):
    """Changes nothing. It makes Paxos settle what the key holds, or is a transaction's read."""

    is_read_only = is_repeatable = True
    needs_room = False

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        return live, Verdict.DONE if self.is_allowed_by(live) else Verdict.CONDITION_FAILED


class Check(Look):
    """A condition on a key that its transaction does not write."""

    returns_the_value = False


class Replace(Change):
    """Stores a value if the condition holds, or with the deadline that the key has."""

    value: bytes
    ttl: Ttl = None
    content_type: str = ""
    content_encoding: str = ""

    returns_the_value = False

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        if not self.is_allowed_by(live) or (self.ttl == "keep" and not live):
            return live, Verdict.CONDITION_FAILED
        if self.ttl == "keep" and len(live) > 1:
            return live, Verdict.NO_SINGLE_VALUE
        expires_ms = deadline_ms(self.ttl, live, now_ms)
        return [
            new_version(self.value, now_ms, expires_ms, self.content_type, self.content_encoding)
        ], Verdict.DONE

    def check(self, value_bytes_max: int) -> None:
        check_value(self.value, self.content_type, self.content_encoding, value_bytes_max)

    @property
    def bytes_sent(self) -> int:
        return len(self.value)

    @property
    def may_remove(self) -> bool:
        return self.ttl == EXPIRED_TTL_MS

    @property
    def takes_a_fence(self) -> bool:
        return self.condition is not None and self.condition.if_none_match == "*"


class Remove(Change):
    """Deletes the key if the condition holds."""

    returns_the_value = False
    needs_room = False
    may_remove = True

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        return ([], Verdict.DONE) if self.is_allowed_by(live) else (live, Verdict.CONDITION_FAILED)


class Increment(Change):
    """Adds to a number in decimal text. An absent key counts as 0, and only then does `ttl` apply."""

    by: int = 1
    least: int = NUMBER_MIN
    most: int = NUMBER_MAX
    ttl: TtlMs | None = None

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        if not self.is_allowed_by(live):
            return live, Verdict.CONDITION_FAILED
        if len(live) > 1:
            return live, Verdict.NO_SINGLE_VALUE
        old = (
            live[0] if live else new_version(b"0", now_ms, deadline_ms(self.ttl, live, now_ms), "text/plain")
        )
        if (held := number_in(old.value)) is None:
            return live, Verdict.NOT_A_NUMBER
        number = held + self.by
        # A number that is already past a bound may move toward it.
        if (number < self.least and self.by <= 0) or (number > self.most and self.by >= 0):
            return live, Verdict.OUT_OF_RANGE
        return [
            new_version(b"%d" % number, now_ms, old.expires_ms, old.content_type, old.content_encoding)
        ], Verdict.DONE

    def check(self, value_bytes_max: int) -> None:
        if self.least > self.most:
            raise BadRequest("min is above max")


class Touch(Change):
    """Sets the deadline of the key's one value, which keeps its ETag."""

    ttl: Ttl = None

    needs_room = False

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        if len(live) != 1:
            return live, Verdict.NO_SINGLE_VALUE
        if not self.is_allowed_by(live):
            return live, Verdict.CONDITION_FAILED
        return [live[0].touched(deadline_ms(self.ttl, live, now_ms))], Verdict.DONE

    @property
    def may_remove(self) -> bool:
        return self.ttl == EXPIRED_TTL_MS


def deadline_ms(ttl: Ttl, live: list[Version], now_ms: int) -> int:
    """A version's `expires_ms` for this ttl. "keep" needs a live value."""
    return 0 if ttl is None else live[0].expires_ms if ttl == "keep" else now_ms + ttl


def new_version(
    value: bytes, written_ms: int, expires_ms: int = 0, content_type: str = "", content_encoding: str = ""
) -> Version:
    """A value that is ready to be written, and has no dot yet."""
    return Version(NO_DOT, 0, value, content_type, content_encoding, written_ms, expires_ms)
