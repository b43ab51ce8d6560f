"""All that a node needs from the outside world. The simulator hands in its own versions.

Timers run on the running event loop, which the simulator replaces too.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol, TypeVar

from cluster.errors import CallFailed, Reason

T = TypeVar("T")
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


async def _as_given(addresses: Sequence[str]) -> dict[str, list[list[str]]]:
    return {address: [[address]] for address in addresses}


@dataclass(frozen=True)
class Environment:
    wall_clock: Callable[[], float]  # This machine's idea of the time, which may be wrong and may jump.
    monotonic_clock: Callable[[], float]  # Unlike the event loop's, it also runs within a callback.
    rng: Random
    network: Network
    offload: Offload
    # For each address, all the endpoints that its host name stands for, in one list for each IP version.
    resolve: Callable[[Sequence[str]], Awaitable[dict[str, list[list[str]]]]] = _as_given


class StateStore(Protocol):
    """Small named values. They reach the disk in order with the records, and outlive damage to it."""

    @property
    def failures(self) -> int:
        """How often the disk has failed. Each time, writes that were not yet synced may have been lost."""

    @property
    def progress(self) -> int:
        """Rises with each sync, and is stored by it. Only an older copy of the data has less."""

    def load(self, name: str) -> bytes | None: ...

    def save(self, name: str, value: bytes) -> None:
        """Store a named value. This never raises: a failure shows in the next `after_sync`."""

    def note(self, name: str, value: bytes) -> None:
        """Save a value that may be lost, and whose sync is no `progress`. Never raises."""

    def mark_level(self, level: int) -> None:
        """Before any later write, make releases below this feature level refuse the data. Never raises."""

    def after_sync(self, callback: SyncCallback) -> None:
        """Call back once everything written so far is on disk, or cannot be."""


async def synced(state: StateStore, *, since: int | None = None) -> None:
    """Wait for a sync. `since` is the count of failures before the first of the writes that matter."""
    if since not in (None, state.failures):
        raise CallFailed(Reason.STORAGE, "the disk failed meanwhile")
    done: asyncio.Future[CallFailed | None] = asyncio.get_running_loop().create_future()
    state.after_sync(lambda failure: None if done.done() else done.set_result(failure))
    if failure := await done:
        raise CallFailed(failure.reason, failure.detail)
