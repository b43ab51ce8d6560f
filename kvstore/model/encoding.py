"""Records as bytes, on disk and between nodes. Equal bytes mean equal state.

    format (1) | type (1) | flags (1) | highest stamp (8) | the record as msgpack arrays

The header lets the common cases skip decoding. The type leaves room for counters and sets.
"""

import struct

import msgspec

from kvstore.model import versions
from kvstore.model.versions import Record

FORMAT = 1
REGISTER = 0

LIVE = 1  # Has a version, though it may have expired.
PLAIN = 2  # Is nothing but an overwrite.
HAS_PURGEABLE = 4  # Has, or will have, something to purge.

SPARE_ENTRIES_MAX = 8  # A clock with no more dead entries than this is not worth a purge.

_HEADER = struct.Struct(">BBBQ")
_PREFIX = bytes([FORMAT, REGISTER])
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode


def encode(record: Record) -> bytes:
    clock, cancelled, live = record
    flags = LIVE if live else HAS_PURGEABLE
    if clock.vector or clock.dots or cancelled:
        highest = clock.highest
        if has_dead_entries(record):
            flags |= HAS_PURGEABLE
    else:
        highest = clock.floor[0]
        flags |= PLAIN
    for version in live:
        if version.expires_ms:
            flags |= HAS_PURGEABLE
    return _HEADER.pack(FORMAT, REGISTER, flags, highest) + _encode(record)


def has_dead_entries(record: Record) -> bool:
    clock, cancelled, live = record
    return bool(cancelled) or len(clock.vector) + len(clock.dots) > len(live) + SPARE_ENTRIES_MAX


def decode(data: bytes | None) -> Record:
    """Raises `ValueError` for anything but a record of a known format."""
    if data is None:
        return versions.EMPTY
    if not data.startswith(_PREFIX):
        raise ValueError("unknown record format")
    return _decode(data[11:] if len(data) < 4096 else memoryview(data)[11:])


def highest_stamp(data: bytes) -> int:
    return int.from_bytes(data[3:11])


def merge_encoded(a: bytes | None, b: bytes) -> bytes:
    if a is None or a == b:
        return b
    if a[2] & b[2] & PLAIN and a[3:11] != b[3:11]:
        return a if a[3:11] > b[3:11] else b
    return encode(versions.merge(decode(a), decode(b)))
