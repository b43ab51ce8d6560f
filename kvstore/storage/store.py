"""Group commit, and what happens when the disk fails.

All who wait at the end of a loop tick share one sync. After any error, the store refuses writes until
it has been reopened, because a sync that failed once cannot be trusted when it next succeeds.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence

from cluster.errors import CallFailed, Reason
from cluster.ports import SyncCallback
from kvstore.stats import Stats
from kvstore.storage.disk import STATE, Change, Disk, DiskDamaged, DiskError, DiskStalled, end_of

log = logging.getLogger(__name__)

WAITERS_MAX = 20_000
HOT_KEYS_MAX = 4096
HOT_VALUE_BYTES_MAX = 2048
DAMAGE_REMEDY = "empty the data directory and start the node again: it will copy its data from the others"


def stored_state(disk: Disk, name: str) -> bytes:
    """A named value, for use before there is a `Store`."""
    return disk.get(STATE + name.encode()) or b""


class Store:
    def __init__(self, disk: Disk, stats: Stats) -> None:
        self._disk = disk
        self._stats = stats
        self._loop = asyncio.get_running_loop()
        self.failures = 0
        self.problem: str | None = None
        self._damaged = False
        self._state = dict(disk.scan(STATE, end_of(STATE)))
        self._state_unwritten = False
        self._hot: dict[bytes, bytes | None] = {}  # Recent reads. Emptied when full, which costs least.
        self._wipes = self._wipes_syncing = self._wipes_synced = 0
        self._dirty = False
        self._waiting: list[SyncCallback] = []  # For the next sync.
        self._syncing: list[SyncCallback] | None = None  # For the one that runs.
        self._sync_started = 0.0
        self._reloaders: list[Callable[[], None]] = []

    def on_reload(self, reload: Callable[[], None]) -> None:
        """Call `reload` whenever the contents have changed underneath: after a wipe or a reopening."""
        self._reloaders.append(reload)

    def get(self, key: bytes) -> bytes | None:
        if self.problem:
            self._check_readable()
        if key in self._hot:
            return self._hot[key]
        try:
            value = self._disk.get(key)
        except DiskError as error:
            raise self._fail(error) from error
        if len(self._hot) >= HOT_KEYS_MAX:
            self._hot.clear()
        if value is None or len(value) <= HOT_VALUE_BYTES_MAX:
            self._hot[key] = value
        return value

    def scan(
        self, prefix: bytes, start: bytes = b"", end: bytes | None = None
    ) -> Iterator[tuple[bytes, bytes]]:
        """Keys under a prefix, without it. Must not be kept across an `await`."""
        self._check_readable()
        skip = len(prefix)
        try:
            for key, value in self._disk.scan(
                prefix + start, end_of(prefix) if end is None else prefix + end
            ):
                yield key[skip:], value
        except DiskError as error:
            raise self._fail(error) from error

    def write(self, changes: Sequence[Change]) -> None:
        self.check_writable()
        for key, _ in changes:
            self._hot.pop(key, None)
        try:
            if self._state_unwritten:
                self._write_state()
            self._disk.write(changes)
        except DiskError as error:
            raise self._fail(error) from error
        self._dirty = True

    def delete_range(self, start: bytes, end: bytes) -> None:
        self.check_writable()
        self._hot.clear()
        try:
            self._disk.delete_range(start, end)
        except DiskError as error:
            raise self._fail(error) from error
        self._dirty = True

    def check_writable(self) -> None:
        if self.problem:
            raise CallFailed(Reason.STORAGE, self.problem)
        if len(self._waiting) >= WAITERS_MAX:
            raise CallFailed(Reason.BUSY, "its disk is too far behind")

    def wipe(self) -> None:
        """Delete all but the named values. If the disk fails, this is done again when it recovers."""
        self._wipes += 1
        if not self.problem:
            self._restore()

    def reclaim(self) -> None:
        self._disk.reclaim()

    def load(self, name: str) -> bytes | None:
        return self._state.get(STATE + name.encode())

    def save(self, name: str, value: bytes) -> None:
        key = STATE + name.encode()
        self._state[key] = value
        try:
            self.write([(key, value)])
        except CallFailed:
            self._state_unwritten = True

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
        if not self.problem:
            self.after_sync(lambda failure: None)
        elif not self._damaged and self._syncing is None:
            try:
                self._disk.reopen()
            except DiskError as error:
                self._fail(error)
                return
            problem, self.problem = self.problem, None
            self.failures += 1
            self._restore(after=problem)

    def _restore(self, after: str | None = None) -> None:
        self._hot.clear()
        try:
            if self._wipes > self._wipes_synced:
                self._disk.delete_range(b"", STATE)
            self._write_state()
            for reload in self._reloaders:
                reload()
        except DiskError as error:
            self.problem = after
            self._fail(error, even_a_stall=True)
        except CallFailed:
            return
        else:
            if after:
                log.info("the disk works again; taking writes")

    def _write_state(self) -> None:
        self._disk.write(self._state.items())
        self._state_unwritten, self._dirty = False, True

    def _check_readable(self) -> None:
        if self.problem and (self._damaged or self._wipes > self._wipes_synced):
            raise CallFailed(Reason.STORAGE, self.problem)

    def _fail(self, error: DiskError, *, even_a_stall: bool = False) -> CallFailed:
        if isinstance(error, DiskStalled) and not even_a_stall:
            return CallFailed(Reason.BUSY, "its disk is behind with compaction")
        if isinstance(error, DiskDamaged) and not self._damaged:
            self._damaged = True
            self.problem = f"stored data is damaged ({error}); {DAMAGE_REMEDY}"
            log.error("%s", self.problem)
        elif not self.problem:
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
            self._disk.sync(self._on_synced)

    def _on_synced(self, error: DiskError | None) -> None:
        self._stats.sync_seconds.observe(self._loop.time() - self._sync_started)
        failure = self._fail(error, even_a_stall=True) if error else None
        if not error:
            self._wipes_synced = self._wipes_syncing
        callbacks, self._syncing = self._syncing or [], None
        self._start_sync()
        for callback in callbacks:
            callback(failure)
