"""Group commit, and what happens when the disk fails.

All who wait at the end of a loop tick share one sync. After any error, the store refuses writes until
it has been reopened, because a sync that failed once cannot be trusted when it next succeeds. A bad
block is different: only the reads that meet it fail, while the disk salvages the rest.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import msgspec

from cluster.errors import CallFailed, Reason
from cluster.ports import SyncCallback
from kvstore.model.stats import Stats
from kvstore.storage.disk import (
    DATA_SPACES,
    EVERY_KEY,
    LOSS,
    STATE,
    Disk,
    DiskDamaged,
    DiskError,
    DiskStalled,
    KeyRange,
    KeyWrite,
    Loss,
    Room,
    end_of,
    whole,
)

log = logging.getLogger(__name__)

WAITERS_MAX = 20_000
UNSYNCED_KEYS_MAX = 1_000_000
HOT_KEYS_MAX = 4096
HOT_VALUE_BYTES_MAX = 2048
PEEKED_BYTES_MAX = 16 << 10
SALVAGE_PAUSE_S = 10.0  # After one that failed.
NO_ROOM = (
    "the disk is full but for a reserve, so it takes only deletes; delete keys or snapshots, or free space"
)

_PROGRESS = STATE + b"progress"


def stored_state(disk: Disk, name: str) -> bytes:
    """A named value, for use before there is a `Store`."""
    return disk.get(STATE + name.encode()) or b""


class Store:
    """The disk as the rest of the node uses it, with shared syncs, named values and a small cache."""

    def __init__(self, disk: Disk, stats: Stats) -> None:
        self._disk = disk
        self._stats = stats
        self._loop = asyncio.get_running_loop()
        self.failures = 0
        self.problem: str | None = None
        self.damage: str | None = None  # What is wrong with the files, until they are salvaged.
        self.salvage_problem: str | None = None
        self._salvage_at = 0.0  # Infinite while one runs.
        self._format = 1
        self._state = dict(disk.scan(STATE, end_of(STATE)))
        self._state_unwritten = False
        self._state_uncopied = bool(self._state)  # The second copy may be missing or old.
        self._hot: dict[bytes, bytes | None] = {}  # Recent reads. Emptied when full, which costs least.
        self._wipes = self._wipes_syncing = self._wipes_synced = 0
        self._dirty = False
        self.progress = int.from_bytes(self._state.get(_PROGRESS, b""))  # The syncs that have ever ended.
        self._progress_syncing = self.progress
        self._keys_waiting: set[bytes] = set()  # Written since the last sync began.
        self._keys_syncing: set[bytes] = set()
        self._waiting: list[SyncCallback] = []  # For the next sync.
        self._syncing: list[SyncCallback] | None = None  # For the one that runs.
        self._sync_started = 0.0
        self._reloaders: list[Callable[[], None]] = []

    def on_reload(self, reload: Callable[[], None]) -> None:
        """Call `reload` when the contents change underneath: after a wipe, a reopening or a salvage."""
        self._reloaders.append(reload)

    def get(self, key: bytes) -> bytes | None:
        if self.problem:
            self._check_readable()
        if key in self._hot:
            return self._hot[key]
        try:
            value = self._disk.get(key)
        except DiskError as error:
            raise self._fail_read(error) from error
        if len(self._hot) >= HOT_KEYS_MAX:
            self._hot.clear()
        if value is None or len(value) <= HOT_VALUE_BYTES_MAX:
            self._hot[key] = value
        return value

    def are_synced(self, keys: Iterable[bytes]) -> bool:
        """Whether what `get` returns for these keys would outlast a loss of power."""
        if not (self._keys_waiting or self._keys_syncing):
            return True
        keys = list(keys)
        return self._keys_waiting.isdisjoint(keys) and self._keys_syncing.isdisjoint(keys)

    def warm(self, keys: Iterable[bytes]) -> Awaitable[None] | None:
        """Something to wait for, unless `get` can have all these keys without waiting for the disk."""
        if not self._disk.reads_are_slow():
            return None
        hot, peek, cold = self._hot, self._disk.peek, []
        for key in keys:
            if key not in hot:
                if (size := peek(key)) is None:
                    cold.append(key)
                elif size > PEEKED_BYTES_MAX:
                    break  # Values this large fill a reply soon, so the later keys may never be read.
        if not cold:
            return None
        self._stats.cold_reads += 1
        return self._disk.warm(cold)

    def scan(
        self, prefix: bytes, start: bytes = b"", end: bytes | None = None, descending: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        """Keys under a prefix, without it. Must not be kept across an `await`."""
        self._check_readable()
        skip = len(prefix)
        try:
            for key, value in self._disk.scan(
                prefix + start, end_of(prefix) if end is None else prefix + end, descending
            ):
                yield key[skip:], value
        except DiskError as error:
            raise self._fail_read(error) from error

    def write(self, changes: Sequence[KeyWrite]) -> None:
        self.check_writable()
        if changes and len(self._keys_waiting) >= UNSYNCED_KEYS_MAX:
            raise CallFailed(Reason.BUSY, "its disk is too far behind")
        for key, _ in changes:
            self._hot.pop(key, None)
            self._keys_waiting.add(key)
        try:
            if self._state_unwritten:
                self._write_state()
            self._disk.write(changes)
        except DiskError as error:
            raise self._fail(error) from error
        self._dirty = True

    def delete_ranges(self, ranges: Sequence[KeyRange]) -> None:
        self.check_writable()
        self._hot.clear()
        try:
            if self._state_unwritten:
                self._write_state()
            self._disk.delete_ranges(ranges)
        except DiskError as error:
            raise self._fail(error) from error
        self._dirty = True

    def check_writable(self) -> None:
        if self.problem:
            raise CallFailed(Reason.STORAGE, self.problem)
        if len(self._waiting) >= WAITERS_MAX:
            raise CallFailed(Reason.BUSY, "its disk is too far behind")

    def room(self) -> Room:
        return self._disk.room()

    def is_full(self) -> bool:
        return self._disk.room() is not Room.ENOUGH

    def wipe(self) -> None:
        """Delete all but the named values. If the disk fails, this is done again when it recovers."""
        self._wipes += 1
        if not self.problem:
            self._restore()

    def reclaim(self) -> None:
        self._disk.reclaim()

    def note_live_bytes(self, live_bytes: int) -> None:
        try:
            if not self.problem:
                self._disk.note_live_bytes(live_bytes)
        except DiskError as error:
            self._fail(error)

    def load(self, name: str) -> bytes | None:
        return self._state.get(STATE + name.encode())

    def save(self, name: str, value: bytes) -> None:
        key = STATE + name.encode()
        self._state[key], self._state_uncopied = value, True
        try:
            self.write([(key, value)])
        except CallFailed:
            self._state_unwritten = True

    def note(self, name: str, value: bytes) -> None:
        """Save a value that may be lost. Its sync is no `progress`, so members can note each other's."""
        if not self.problem:
            self._write_aside(STATE + name.encode(), value)
            self._dirty = True

    def declare_all_lost(self, cause: str) -> None:
        """Treat every key as one that damage may have cost."""
        self.save("loss", msgspec.msgpack.encode(Loss(cause, [EVERY_KEY])))
        self.failures += 1
        self._reload()

    def mark_level(self, level: int) -> None:
        if level > self._format:  # Each level has the format of its number.
            self._format, self._state_unwritten, self._state_uncopied = level, True, True

    async def scrub(self, *, slowly: bool) -> None:
        try:
            await self._disk.scrub(slowly=slowly)
        except DiskDamaged as error:
            self._note_damage(error)
        except DiskError as error:
            raise CallFailed(Reason.STORAGE, str(error)) from error

    def after_sync(self, callback: SyncCallback) -> None:
        try:
            self.check_writable()
            if self._state_unwritten:
                self.write([])
        except CallFailed as failure:
            callback(failure)
            return
        if self._dirty:
            if not self._waiting and self._syncing is None:
                self._loop.call_soon(self._start_sync)
            self._waiting.append(callback)
        elif self._syncing is not None:
            self._syncing.append(callback)
        else:
            callback(None)

    async def maintain(self) -> None:
        """Sync writes that nobody waits for, and try to recover from a failure."""
        if self.damage and self._loop.time() >= self._salvage_at:
            self._start_salvage()
        if not self.problem:
            self.after_sync(lambda failure: None)
        elif self._syncing is None:
            try:
                await self._disk.reopen()
            except DiskError as error:
                self._fail(error)
                return
            problem, self.problem = self.problem, None
            self.failures += 1
            self._restore(after=problem)

    def _start_salvage(self) -> None:
        self._salvage_at = float("inf")
        self._disk.salvage(self._reload_after_a_loss, self._on_salvaged)

    def _on_salvaged(self, error: DiskError | None) -> None:
        self._salvage_at = self._loop.time() + (SALVAGE_PAUSE_S if error else 0)
        if error and self.salvage_problem != str(error):
            log.error("the salvage failed, and will be tried again: %s", error)
        self.damage, self.salvage_problem = (self.damage, str(error)) if error else (None, None)
        self._reload_after_a_loss()

    def _reload_after_a_loss(self) -> None:
        """Reload if a salvage has replaced the files, which it may have done even if it then failed."""
        try:
            if self._take_loss():
                self.failures += 1
                self._hot.clear()
                self._reload()
        except DiskError as error:
            self._fail(error)

    def _take_loss(self) -> bool:
        """Follows every opening of the disk, so that salvaged files are never served without their doubts."""
        if loss := self._disk.get(LOSS):
            self._state[LOSS] = loss
        return bool(loss)

    def _reload(self) -> None:
        with suppress(CallFailed):  # The disk has failed, and its recovery reloads again.
            for reload in self._reloaders:
                reload()

    def _restore(self, after: str | None = None) -> None:
        self._hot.clear()
        try:
            self._take_loss()
            if self._wipes > self._wipes_synced:
                self._disk.delete_ranges([whole(space) for space in DATA_SPACES])
            self._write_state()
        except DiskError as error:
            self.problem = after
            self._fail(error, even_a_stall=True)
            if self.load("loss"):
                self._reload()
        else:
            self._reload()
            if after and not self.problem:
                log.info("the disk works again; taking writes")

    def _write_state(self) -> None:
        self._disk.mark_format(self._format)
        self._disk.write(list(self._state.items()))
        self._state_unwritten, self._dirty = False, True

    def _check_readable(self) -> None:
        if self.problem and self._wipes > self._wipes_synced:
            raise CallFailed(Reason.STORAGE, self.problem)

    def _fail_read(self, error: DiskError) -> CallFailed:
        if not isinstance(error, DiskDamaged):
            return self._fail(error)
        self._note_damage(error)
        return CallFailed(Reason.DAMAGED, "that part of its data is damaged")

    def _note_damage(self, error: DiskDamaged) -> None:
        if not self.damage:
            self.damage = str(error)
            self._stats.damage_found += 1
            log.error("stored data is damaged (%s); salvaging what can be read", error)

    def _fail(self, error: DiskError, *, even_a_stall: bool = False) -> CallFailed:
        if isinstance(error, DiskStalled) and not even_a_stall:
            return CallFailed(Reason.BUSY, "its disk is behind with its own work")
        if isinstance(error, DiskDamaged):
            self._note_damage(error)
        if not self.problem:
            self.problem = f"the disk takes no writes ({error}); free space or mend it, and the node recovers"
            log.error("%s", self.problem)
        self.failures += 1
        failure = CallFailed(Reason.STORAGE, self.problem or "")
        waiting, self._waiting = self._waiting, []
        for callback in waiting:
            self._loop.call_soon(callback, failure)
        return failure

    def _start_sync(self) -> None:
        if self._waiting and self._syncing is None:
            self._syncing, self._waiting, self._dirty = self._waiting, [], False
            self._sync_started, self._wipes_syncing = self._loop.time(), self._wipes
            if self._keys_waiting or self._state_uncopied:
                self._write_progress()
            self._keys_syncing |= self._keys_waiting
            self._keys_waiting = set()
            state = dict(self._state) if self._state_uncopied and not self._state_unwritten else None
            self._state_uncopied &= state is None
            self._disk.sync(self._on_synced, state)

    def _write_progress(self) -> None:
        """Count this sync. An older copy of the directory has a lower count, which others can tell."""
        if self._write_aside(_PROGRESS, (self._progress_syncing + 1).to_bytes(8)):
            self._progress_syncing += 1

    def _write_aside(self, key: bytes, value: bytes) -> bool:
        """Write a named value that changes too often to be worth its second copy."""
        try:
            self._disk.write([(key, value)])
        except DiskError as error:
            self._fail(error)
            return False
        self._state[key] = value
        return True

    def _on_synced(self, error: DiskError | None) -> None:
        self._stats.on_sync(self._loop.time() - self._sync_started)
        failure = self._fail(error, even_a_stall=True) if error else None
        if not error:
            self._wipes_synced, self.progress = self._wipes_syncing, self._progress_syncing
            self._keys_syncing = set()
        else:
            self._state_uncopied = True
        callbacks, self._syncing = self._syncing or [], None
        self._start_sync()
        for callback in callbacks:
            callback(failure)
