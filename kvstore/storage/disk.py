"""The storage engine as the node sees it, and how its one key space is divided."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Protocol

import msgspec

KeyWrite = tuple[bytes, bytes | None]  # None deletes the key.
KeyRange = tuple[bytes, bytes]  # From the first key up to, but not including, the second.

# The key spaces. Each key begins with the byte of its space.
CHANGES = b"c"  # + offset: the keys that one write changed.
PURGEABLE = b"d"  # + position: when the record began to have something to purge.
DEADLINES = b"e"  # + time + the key of a record or a hint that has a value which expires then.
HINTS = b"h"  # + target + position: a record that the target has yet to get.
HINT_TOTALS = b"i"
JOURNAL = b"j"  # + sequence number: changes to the hash tree.
INDEX = b"k"  # + a key that has a value.
LEAVES = b"l"  # + page number: a part of the hash tree.
MARKS = b"m"  # + name: how far the index and the change log reach. Unlike `STATE`, they are lost with them.
RECORDS = b"r"  # + position
STATE = b"s"  # + name: what the node knows of itself and its cluster.
MILESTONES = b"t"  # + number: written by the engine's driver, to show that no file has gone missing.
UNSETTLED = b"u"  # + position: a record with a lock, or a ledger whose transaction has not ended.

AFTER_SPACE = slice(1, None)  # A stored key without the byte of its space.
DERIVED_SPACES = (CHANGES, PURGEABLE, JOURNAL, INDEX, LEAVES, MARKS, UNSETTLED)  # A recount makes them anew.
DATA_SPACES = (*DERIVED_SPACES, DEADLINES, HINTS, HINT_TOTALS, RECORDS)
EVERY_KEY = (b"", b"\xff")
LOSS = STATE + b"loss"


def end_of(prefix: bytes) -> bytes:
    """The least key above all those of a space."""
    return bytes([prefix[0] + 1])


def whole(space: bytes) -> KeyRange:
    return space, end_of(space)


class Loss(msgspec.Struct):
    """What a salvage leaves under `LOSS`. Keys in these ranges may be missing, or have older values."""

    cause: str
    ranges: list[KeyRange]


class DiskError(Exception):
    """The disk is full or failing. Writes that were not yet synced may be lost."""


class DiskDamaged(DiskError):
    """Stored bytes failed their checksum. Other keys can still be read."""


class DiskStalled(DiskError):
    """The engine is behind with its own work and takes no write for now. Nothing is lost."""


class Room(IntEnum):
    """How much space is left, against the reserve that deletes and compaction need."""

    EXHAUSTED = 0  # The rest is only for deletes and the node's own bookkeeping.
    IN_RESERVE = 1  # No new value is taken, but requests under way may end, and reads may write back.
    ENOUGH = 2


OnDone = Callable[[DiskError | None], None]


class Disk(Protocol):
    """Writes are atomic and reach the disk in order. Every method may raise `DiskError`."""

    def get(self, key: bytes) -> bytes | None: ...

    def reads_are_slow(self) -> bool:
        """Whether reads have lately had to wait for the device."""

    def peek(self, key: bytes) -> int | None:
        """The size of the value, or None if reading it may have to wait for the disk. It is only a hint."""

    def warm(self, keys: list[bytes]) -> Awaitable[None]:
        """Bring keys into memory off the event loop. A failure shows when they are read."""

    def is_behind(self) -> bool:
        """Whether the engine is close to refusing writes until it has caught up with its own work."""

    def room(self) -> Room:
        """The room at the last measurement. This neither waits nor raises."""

    def scan(self, start: bytes, end: bytes, descending: bool = False) -> Iterator[tuple[bytes, bytes]]: ...

    def write(self, changes: Sequence[KeyWrite]) -> None: ...

    def delete_ranges(self, ranges: Sequence[KeyRange]) -> None: ...

    def sync(self, done: OnDone, state: Mapping[bytes, bytes] | None) -> None:
        """Sync all earlier writes off the event loop, then call back on it. One runs at a time.

        `state` is all of `STATE`, if that has changed. The disk keeps a second copy of it.
        """

    async def reopen(self) -> None:
        """Try to take writes again after an error."""

    def reclaim(self) -> None:
        """Start giving the space of deleted keys back to the file system."""

    def note_live_bytes(self, live_bytes: int) -> None:
        """How much of what is stored is still needed, so that the disk can tell when to compact."""

    def mark_format(self, version: int) -> None:
        """Durably make releases that do not know this format refuse the data."""

    def salvage(self, reopened: Callable[[], None], done: OnDone) -> None:
        """Replace damaged files with all that can be read, and note the `Loss`. Serving goes on meanwhile.

        Whenever the files may have changed, one of the two is called before anything is read from them.
        """

    async def scrub(self, *, slowly: bool) -> None:
        """Read everything that is stored, past any cache. Raises `DiskDamaged` at the first bad byte."""
