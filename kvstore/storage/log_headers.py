"""Keeps a damaged write-ahead log or manifest from hanging RocksDB.

Both are blocks of records, and each record's header ends with its type. RocksDB 9.8 spins for ever, with the
GIL held, on a type that belongs in a recycled log. Ours are never recycled, so such a type is damage: one
flipped bit makes it. With any other wrong type the record fails its checksum, like all damage.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

BLOCK_BYTES = 32 << 10
RECYCLED_TYPES = frozenset({5, 6, 7, 8, 11})
NO_TYPE = b"\x7f"

_HEADER = struct.Struct("<4xHB")  # A checksum, the length of what follows, and the type.


def defuse(database: Path) -> None:
    for path in [*database.glob("*.log"), *database.glob("MANIFEST-*")]:
        for offset in _recycled_types(path):
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(NO_TYPE)


def _recycled_types(path: Path) -> Iterator[int]:
    """The offsets of such types. RocksDB stops where a file cannot be read too, and reports that itself."""
    with suppress(OSError), path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            start = 0
            while (body := start + _HEADER.size) <= len(block):
                length, record_type = _HEADER.unpack_from(block, start)
                if record_type in RECYCLED_TYPES:
                    yield file.tell() - len(block) + body - 1
                start = body + length
