"""The atomic operations that only Memcached has."""

from kvstore.fronts.memcached import items
from kvstore.model.changes import EXPIRED_TTL_MS, Applied, Change, Ttl, Verdict, deadline_ms, new_version
from kvstore.model.versions import Version


class Append(Change):
    """Adds bytes to the end of an item, or to its start."""

    value: bytes
    is_prefix: bool
    bytes_max: int

    returns_the_value = False

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        if len(live) != 1:
            return live, Verdict.NO_SINGLE_VALUE
        if not self.is_allowed_by(live):
            return live, Verdict.CONDITION_FAILED
        (old,) = live
        if len(old.value) + len(self.value) > self.bytes_max:
            return live, Verdict.OUT_OF_RANGE
        value = self.value + old.value if self.is_prefix else old.value + self.value
        return [_refilled(old, value, now_ms, old.expires_ms)], Verdict.DONE

    @property
    def bytes_sent(self) -> int:
        return len(self.value)


class CreatingChange(Change, kw_only=True):
    """The base of the changes that can create an absent item, as the meta commands' flag N asks."""

    ttl: Ttl = "keep"
    creates: bool = False
    initial_ttl: Ttl = None

    @property
    def may_remove(self) -> bool:
        return EXPIRED_TTL_MS in (self.ttl, self.initial_ttl)


class Count(CreatingChange):
    """Adds to an unsigned number, which wraps round at 64 bits, or subtracts from it, and stops at 0."""

    by: int
    is_downwards: bool
    initial_value: bytes

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        if self.creates and not live:
            return [
                new_version(self.initial_value, now_ms, deadline_ms(self.initial_ttl, live, now_ms))
            ], Verdict.WON
        if len(live) != 1:
            return live, Verdict.NO_SINGLE_VALUE
        (old,) = live
        if old.value and not self.is_allowed_by(live):
            return live, Verdict.CONDITION_FAILED
        if (held := items.counter_in(old.value)) is None:
            return live, Verdict.NOT_A_NUMBER
        number = max(0, held - self.by) if self.is_downwards else (held + self.by) % items.COUNTER_LIMIT
        return [_refilled(old, b"%d" % number, now_ms, deadline_ms(self.ttl, live, now_ms))], Verdict.DONE


class Claim(CreatingChange):
    """Reads an item. If it is absent or expires within `within_ms`, one caller is told to fetch it anew."""

    within_ms: int

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        if self.creates and not live:
            expires_ms = deadline_ms(self.initial_ttl, live, now_ms)
            return [new_version(b"", now_ms, expires_ms, items.UNTYPED + items.CLAIMED)], Verdict.WON
        if len(live) != 1:
            return live, Verdict.NO_SINGLE_VALUE
        (old,) = live
        touched = old.touched(deadline_ms(self.ttl, live, now_ms))
        if 0 < old.expires_ms < now_ms + self.within_ms and not old.content_type.endswith(items.CLAIMED):
            return [
                touched._replace(content_type=(old.content_type or items.UNTYPED) + items.CLAIMED)
            ], Verdict.WON
        return live if touched.expires_ms == old.expires_ms else [touched], Verdict.DONE

    @property
    def needs_room(self) -> bool:
        return self.creates


def _refilled(old: Version, value: bytes, now_ms: int, expires_ms: int) -> Version:
    """A new value for an item. It keeps the flags, and ends any claim."""
    content_type = old.content_type.removesuffix(items.CLAIMED)
    return new_version(value, now_ms, expires_ms, content_type, old.content_encoding)
