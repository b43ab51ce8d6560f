"""The storage engine as the node sees it, and how its one key space is divided."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence, Set
from enum import IntEnum
from typing import NamedTuple, Protocol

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
MARKS = b"m"  # + name: how far the indexes and the change log reach. Unlike `STATE`, they are lost with them.
TABLE_TOTALS = b"n"  # + the id of a table or an index: how much of it is stored here.
RECORDS = b"r"  # + position
STATE = b"s"  # + name: what the node knows of itself and its cluster.
MILESTONES = b"t"  # + number: written by the engine's driver, to show that no file has gone missing.
UNSETTLED = b"u"  # + position: a record with a lock, or a ledger whose transaction has not ended.
ITEM_DEADLINES = b"x"  # + a table's id + time + the key of an item whose TTL attribute names that time.

AFTER_SPACE = slice(1, None)  # A stored key without the byte of its space.
# A recount makes these anew.
DERIVED_SPACES = (CHANGES, PURGEABLE, JOURNAL, INDEX, LEAVES, MARKS, TABLE_TOTALS, UNSETTLED, ITEM_DEADLINES)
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


class Checkpoint(Protocol):
    """A copy of all keys as they were. It must not be kept across an `await`."""

    def get(self, key: bytes) -> bytes | None: ...

    def scan(self, start: bytes, end: bytes, descending: bool = False) -> Iterator[tuple[bytes, bytes]]: ...

    def write(self, changes: Sequence[KeyWrite]) -> None:
        """Only until it is sealed."""


class CheckpointSizes(NamedTuple):
    own_bytes: dict[bytes, int]  # For each sealed one, what only it holds.
    total_bytes: int  # What all of them hold that the database does not.


class Checkpoints(Protocol):
    """Each has a name of 8 bytes. Only a sealed one outlasts a stop. A method may raise `DiskError`."""

    @property
    def sealed(self) -> Set[bytes]: ...

    async def prepare(self) -> None:
        """Do ahead what would make `take` slow."""

    def take(self, name: bytes) -> None:
        """It has every write so far, synced or not."""

    def opened(self, name: bytes) -> Checkpoint: ...

    async def seal(self, name: bytes) -> None: ...

    async def drop(self, name: bytes) -> None:
        """This never raises."""

    async def sizes(self) -> CheckpointSizes: ...


class Disk(Protocol):
    """Writes are atomic and reach the disk in order. Every method may raise `DiskError`."""

    @property
    def checkpoints(self) -> Checkpoints: ...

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
