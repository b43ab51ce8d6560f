"""All that a node needs from the outside world. The simulator hands in its own versions.

Durations are measured on the running event loop, which the simulator replaces too.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol, TypeVar

from cluster.errors import CallFailed, Reason
from cluster.moves.hashtree import HashTree

T = TypeVar("T")
Entry = tuple[bytes, bytes]  # A position and the record stored there.
SyncCallback = Callable[[CallFailed | None], None]


class Network(Protocol):
    """Carries frames one way. It may lose, delay, reorder and repeat them."""

    def attach(self, receive: Callable[[bytes], None], lost: Callable[[str, str], None]) -> None:
        """Name who gets incoming frames, and who hears that frames to an address were lost, and why."""

    def send(self, address: str, bulk: bool, frame: bytes) -> bool:
        """Queue a frame; false if too much already waits for that address."""


class Offload(Protocol):
    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]:
        """Run a long computation without stalling the event loop."""


@dataclass(frozen=True)
class Environment:
    wall_clock: Callable[[], float]
    rng: Random
    network: Network
    offload: Offload


class StateStore(Protocol):
    """Small named values. They reach the disk in order with the records."""

    @property
    def failures(self) -> int:
        """How often the disk has failed. Each time, writes that were not yet synced may have been lost."""

    def load(self, name: str) -> bytes | None: ...

    def save(self, name: str, value: bytes) -> None:
        """Never raises: a failure shows in the next `after_sync`."""

    def after_sync(self, callback: SyncCallback) -> None:
        """Call back once everything written so far is on disk, or cannot be."""


class RecordStore(Protocol):
    """Records that can be merged, in ring order. Each method may raise `CallFailed`."""

    @property
    def tree(self) -> HashTree: ...

    @property
    def watermark(self) -> int:
        """A number that must travel with the records: a receiver keeps the highest that it has seen."""

    def raise_watermark(self, watermark: int) -> None: ...

    def scan(self, start: bytes, end: bytes) -> Iterator[Entry]: ...

    def merge(self, entries: Sequence[Entry]) -> None: ...

    def discard(self, entries: Sequence[Entry]) -> None:
        """Forget records that were just scanned."""

    def wipe(self) -> None: ...


async def synced(state: StateStore, *, since: int | None = None) -> None:
    """Wait for a sync. `since` is the count of failures before the first of the writes that matter."""
    if since not in (None, state.failures):
        raise CallFailed(Reason.STORAGE, "the disk failed meanwhile")
    done: asyncio.Future[CallFailed | None] = asyncio.get_running_loop().create_future()
    state.after_sync(lambda failure: None if done.done() else done.set_result(failure))
    if failure := await done:
        raise CallFailed(failure.reason, failure.detail)


def first_batch(entries: Iterable[Entry], records_max: int, bytes_max: int) -> list[Entry]:
    """The start of a scan, through the entry that reaches either limit."""
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        size += len(entry[1])
        if len(batch) >= records_max or size >= bytes_max:
            break
    return batch
