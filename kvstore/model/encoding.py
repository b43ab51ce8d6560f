"""Records as bytes, on disk and between nodes. Equal bytes mean equal state.

    format (1) | type (1) | flags (1) | highest stamp (8) | the record as msgpack arrays

The header lets the common cases skip decoding. The type leaves room for counters and sets. Only
atomic operations make records of format 2, which have a slot, and of format 3, which adds locks and more.
"""

import struct

import msgspec

from kvstore.model import versions
from kvstore.model.versions import (
    FIRST_ACTOR,
    RELEASED,
    REMNANT,
    Gap,
    Lock,
    Record,
    Slot,
    Version,
    proposed_state,
)

FORMAT, FORMAT_WITH_SLOT, FORMAT_WITH_LOCKS = 1, 2, 3
REGISTER = 0

LIVE = 1  # Has a value, though that may have expired.
PLAIN = 2  # Is nothing but an overwrite.
HAS_PURGEABLE = 4  # Has, or will have, something to purge.
LOCKED = 8  # Is held by a transaction.
VACANT = 16  # Its value is a remnant, which no listing needs to pass.
PROPOSED = 32  # Has an open proposal.
HELD = LOCKED | PROPOSED  # Somebody has yet to end one of the two.

SPARE_ENTRIES_MAX = 8  # A clock with no more dead entries than this is not worth a purge.

_HEADER = struct.Struct(">BBBQ")
_FORMAT_AT, FLAGS_AT = 0, 2
_STAMP, _BODY = slice(FLAGS_AT + 1, _HEADER.size), slice(_HEADER.size, None)
_BEFORE_GAPS = slice(Slot._fields.index("gaps"))  # The fields of a slot that format 2 has.
_PREFIXES = tuple(bytes([format_, REGISTER]) for format_ in (FORMAT, FORMAT_WITH_SLOT, FORMAT_WITH_LOCKS))
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode


def encode(record: Record) -> bytes:
    clock, cancelled, live, slot, lock = record
    flags = 0 if live else HAS_PURGEABLE
    if clock.vector or clock.dots or cancelled:
        highest = clock.highest
        if has_dead_entries(record):
            flags |= HAS_PURGEABLE
    else:
        highest = clock.floor[0]
        flags |= PLAIN
    for version in live:
        if version.expires_ms:
            flags |= HAS_PURGEABLE | VACANT if version.content_type == REMNANT else HAS_PURGEABLE
        if version.expires_ms != RELEASED:
            flags |= LIVE
    if slot is None and lock is None:
        return _HEADER.pack(FORMAT, REGISTER, flags, highest) + _encode((clock, cancelled, live))
    flags = flags & ~PLAIN | (LOCKED if lock and lock.holder else 0)
    flags |= PROPOSED if slot and slot.may_be_answered else 0
    highest = max(highest, slot.dot[0] if slot else 0, lock.dot[0] if lock else 0)
    if slot and not (lock or slot.gaps or slot.lock or slot.may_be_answered):
        body = _encode((clock, cancelled, live, slot[_BEFORE_GAPS]))
        return _HEADER.pack(FORMAT_WITH_SLOT, REGISTER, flags, highest) + body
    return _HEADER.pack(FORMAT_WITH_LOCKS, REGISTER, flags, highest) + _encode(record)


def is_occupied(flags: int) -> bool:
    """Whether a record with these flags has a value that is more than a remnant."""
    return flags & (LIVE | VACANT) == LIVE


def is_lasting_overwrite(data: bytes) -> bool:
    """Whether the record is one value with no deadline, and nothing else."""
    return data[FLAGS_AT] == LIVE | PLAIN


def gaps_in(data: bytes) -> tuple[Gap, ...]:
    slot = decode(data).slot if data.startswith(_PREFIXES[-1]) else None
    return slot.gaps if slot else ()


def has_dead_entries(record: Record) -> bool:
    clock, cancelled, live, _, _ = record
    return bool(cancelled) or len(clock.vector) + len(clock.dots) > len(live) + SPARE_ENTRIES_MAX


def decode(data: bytes | None) -> Record:
    """Raises `ValueError` for anything but a record of a known format."""
    if data is None:
        return versions.EMPTY
    if not data.startswith(_PREFIXES):
        raise ValueError("unknown record format")
    return _decode(data[_BODY] if len(data) < 4096 else memoryview(data)[_BODY])


def holds_a_value(data: bytes) -> bool:
    """Whether the record has an unreleased value: as a version, in its lock, or in its slot's proposal."""
    if data[FLAGS_AT] & LIVE or data[_FORMAT_AT] == FORMAT:
        return bool(data[FLAGS_AT] & LIVE)
    record = decode(data)
    proposed = record.slot.proposed if record.slot else versions.EMPTY
    pending = [version for lock in (record.lock, proposed.lock) if lock for version in lock.write or ()]
    return any(version.expires_ms != RELEASED for version in (*proposed.versions, *pending))


def is_news(old: bytes | None, new: bytes, is_from_paxos: bool) -> bool:
    """Whether a watcher must look at the key again. A ballot, a proposal or a lock is no reason to."""
    if new[_FORMAT_AT] == FORMAT:
        return True
    before, after = decode(old), decode(new)
    if (
        before.slot
        and before.slot.proposed.versions
        and not (after.versions or proposed_state(after).versions)
    ):
        return True  # A write that was answered may have expired before its commit.
    if is_from_paxos and not (before.versions or after.versions) and after.clock.floor[1] == FIRST_ACTOR:
        return False  # The tombstone with which a lock on an absent key steps over the watermark.
    return (before.clock, before.cancelled, before.versions) != (after.clock, after.cancelled, after.versions)


def without_values(data: bytes) -> bytes:
    """The record without the bytes of any value. Its ballot stays, to outrank a proposal that has lost."""
    clock, cancelled, live, slot, lock = decode(data)
    if slot and slot.proposal and slot.may_be_answered:
        proposal = slot.proposal[0], slot.proposal[1], _emptied(slot.proposal[2])
        slot = slot._replace(proposal=proposal, lock=_emptied_lock(slot.lock))
    elif slot:
        slot = Slot(slot.ballot, slot.dot, ())
    return encode(Record(clock, cancelled, _emptied(live), slot, _emptied_lock(lock)))


def _emptied(live: tuple[Version, ...]) -> tuple[Version, ...]:
    return tuple(version.without_value() for version in live)


def _emptied_lock(lock: Lock | None) -> Lock | None:
    return lock._replace(write=_emptied(lock.write)) if lock and lock.write else lock


def first_deadline(data: bytes | None) -> int:
    """The earliest deadline among the values that have not been released, or 0 if there is none."""
    if data is None or ~data[FLAGS_AT] & (LIVE | HAS_PURGEABLE):
        return 0
    return min((v.expires_ms for v in decode(data).versions if v.expires_ms > RELEASED), default=0)


def highest_stamp(data: bytes) -> int:
    return int.from_bytes(data[_STAMP])


def merge_encoded(a: bytes | None, b: bytes) -> bytes:
    if a is None or a == b:
        return b
    if a[FLAGS_AT] & b[FLAGS_AT] & PLAIN and a[_STAMP] != b[_STAMP]:
        return a if a[_STAMP] > b[_STAMP] else b
    first, second = decode(a), decode(b)
    merged = versions.merge(first, second)
    return b if merged == second else a if merged == first else encode(merged)
