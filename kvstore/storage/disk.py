"""The storage engine as the node sees it, and how its one key space is divided."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

Change = tuple[bytes, bytes | None]  # None deletes the key.

DUE = b"d"  # + position: when the record began to have something to purge.
HINTS = b"h"  # + target + position: a record that the target has yet to get.
HINT_TOTALS = b"i"
JOURNAL = b"j"  # + sequence number: changes to the hash tree.
LEAVES = b"l"  # + page number: a part of the hash tree.
RECORDS = b"r"  # + position
STATE = b"s"  # + name. Sorts last, so that all else can be wiped as one range.


def end_of(prefix: bytes) -> bytes:
    """The least key above all those of a one-byte prefix."""
    return bytes([prefix[0] + 1])


class DiskError(Exception):
    """The disk is full or failing. Writes that were not yet synced may be lost."""


class DiskDamaged(DiskError):
    """Stored bytes failed their checksum."""


class DiskStalled(DiskError):
    """The engine is behind with its own work and takes no write for now. Nothing is lost."""


class Disk(Protocol):
    """Writes are atomic and reach the disk in order. Every method may raise `DiskError`."""

    def get(self, key: bytes) -> bytes | None: ...

    def scan(self, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]: ...

    def write(self, changes: Iterable[Change]) -> None: ...

    def delete_range(self, start: bytes, end: bytes) -> None: ...

    def sync(self, done: Callable[[DiskError | None], None]) -> None:
        """Sync all earlier writes off the event loop, then call back on it. One runs at a time."""

    def reopen(self) -> None:
        """Try to take writes again after an error."""

    def reclaim(self) -> None:
        """Start giving the space of deleted keys back to the file system."""
