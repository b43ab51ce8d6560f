"""RocksDB as the node's disk.

rocksdict holds the GIL through a synced write but releases it in `flush_wal`. So batches are written
unsynced on the event loop, and one thread syncs them. It raises plain `Exception` for every failure.
"""

import asyncio
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from rocksdict import (
    AccessType,
    BlockBasedIndexType,
    BlockBasedOptions,
    Cache,
    DBCompressionType,
    DBRecoveryMode,
    Options,
    Rdict,
    ReadOptions,
    WriteBatch,
    WriteOptions,
)

from kvstore.storage.disk import Change, DiskDamaged, DiskError, DiskStalled

CACHE_BYTES = 128 << 20
MEMTABLE_BYTES = 32 << 20
REOPEN_FREE_BYTES = 1 << 20  # Besides room for the log, which opening turns into a table.

# Rewriting everything costs at most three times the space that it frees.
COMPACT_AFTER_SHARE = 0.25
COMPACT_AFTER_BYTES = 256 << 10

SyncDone = Callable[[DiskError | None], None]


def _options() -> Options:
    table = BlockBasedOptions()
    table.set_block_cache(Cache(CACHE_BYTES))
    table.set_bloom_filter(10, False)
    # Indexes and filters live in the cache, in small parts, so memory does not grow with the data.
    table.set_cache_index_and_filter_blocks(True)
    table.set_index_type(BlockBasedIndexType.two_level_index_search())
    table.set_partition_filters(True)
    table.set_pin_l0_filter_and_index_blocks_in_cache(True)
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(table)
    options.set_write_buffer_size(MEMTABLE_BYTES)
    options.set_max_write_buffer_number(4)
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_memtable_whole_key_filtering(True)
    options.set_compression_type(DBCompressionType.lz4())
    options.set_keep_log_file_num(2)
    options.set_max_log_file_size(1 << 20)
    options.set_manifest_preallocation_size(64 << 10)
    # The default would silently drop everything after a damaged spot in the log.
    options.set_wal_recovery_mode(DBRecoveryMode.tolerate_corrupted_tail_records())
    # Tables that are dense with deletions get compacted, which is what frees their space.
    options.add_compact_on_deletion_collector_factory(1000, 100, 0.1)
    return options


def open_database(path: Path, access: AccessType) -> Rdict:
    # Unless its column family is named, an existing database gets its stored options and an 8 MiB cache.
    options = _options()
    return Rdict(str(path), options, column_families={"default": options}, access_type=access)


def _translated(error: Exception) -> DiskError:
    text = str(error)
    if text.startswith("Corruption"):
        return DiskDamaged(text)
    return DiskStalled(text) if text.startswith("Result incomplete") else DiskError(text)


class RocksDisk:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._loop = asyncio.get_running_loop()
        self._refusal: DiskError | None = None
        self._write_options = WriteOptions()
        self._write_options.no_slowdown = True  # A stall would freeze the whole node.
        self._compactor: threading.Thread | None = None
        self._open()
        self._live_bytes_peak = self.used_bytes() // 2  # A guess, for what was deleted before a restart.
        self._syncs: SimpleQueue[SyncDone | None] = SimpleQueue()
        self._syncer = threading.Thread(target=self._sync_forever, name="sync", daemon=True)
        self._syncer.start()

    def get(self, key: bytes) -> bytes | None:
        try:
            return self._db.get(key)
        except Exception as error:
            raise _translated(error) from error

    def scan(self, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        bounds = ReadOptions()
        bounds.set_iterate_upper_bound(end)
        try:
            cursor = self._db.iter(bounds)
            cursor.seek(start)
            while cursor.valid():
                yield cursor.key(), cursor.value()
                cursor.next()
            cursor.status()  # Without this, a damaged block would look like the end.
        except Exception as error:
            raise _translated(error) from error

    def write(self, changes: Iterable[Change]) -> None:
        batch = WriteBatch(raw_mode=True)
        for key, value in changes:
            if value is None:
                batch.delete(key)
            else:
                batch.put(key, value)
        self._commit(batch)

    def delete_range(self, start: bytes, end: bytes) -> None:
        batch = WriteBatch(raw_mode=True)
        batch.delete_range(start, end)
        self._commit(batch)

    def sync(self, done: SyncDone) -> None:
        self._syncs.put(done)

    def reopen(self) -> None:
        """RocksDB refuses writes after a full disk until it is opened again."""
        needed = REOPEN_FREE_BYTES + sum(log.stat().st_size for log in self._path.glob("*.log"))
        if shutil.disk_usage(self._path).free < needed:
            raise DiskError("No space left on device")
        self._close_db()
        self._open()

    def reclaim(self) -> None:
        with suppress(Exception):  # A failing disk shows in the next write.
            self._db.flush(wait=False)

    def note_live_bytes(self, live_bytes: int) -> None:
        """Compact once the data has shrunk. Left alone, RocksDB would wait for new writes to do so."""
        peak = self._live_bytes_peak = max(self._live_bytes_peak, live_bytes)
        if peak - live_bytes < max(COMPACT_AFTER_BYTES, peak * COMPACT_AFTER_SHARE):
            return
        if (self._compactor and self._compactor.is_alive()) or self.free_bytes() < live_bytes:
            return
        self._live_bytes_peak = live_bytes
        self._compactor = threading.Thread(target=self._compact, name="compact", daemon=True)
        self._compactor.start()

    def used_bytes(self) -> int:
        total = 0
        for file in self._path.iterdir():
            with suppress(FileNotFoundError):  # Compaction deletes files at any time.
                total += file.stat().st_size
        return total

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._path).free

    def close(self) -> None:
        self._syncs.put(None)
        self._syncer.join()
        self._close_db()

    def _open(self) -> None:
        try:
            self._db = open_database(self._path, AccessType.read_write())
        except Exception as error:
            failure = _translated(error)
            if isinstance(failure, DiskDamaged):
                raise failure from error
            try:  # A full disk can still serve reads.
                self._db = open_database(self._path, AccessType.read_only(False))
            except Exception:
                raise failure from error
            self._refusal = failure
        else:
            self._refusal = None

    def _compact(self) -> None:
        with suppress(Exception):  # A failing disk shows in the next write.
            self._db.compact_range(None, None)

    def _close_db(self) -> None:
        if self._compactor and self._compactor.is_alive():
            self._db.cancel_all_background(True)
            self._compactor.join()
        with suppress(Exception):  # It repeats any earlier write error, but closes all the same.
            self._db.close()

    def _commit(self, batch: WriteBatch) -> None:
        if self._refusal:
            raise DiskError(str(self._refusal))
        try:
            self._db.write(batch, self._write_options)
        except Exception as error:
            raise _translated(error) from error

    def _sync_forever(self) -> None:
        while done := self._syncs.get():
            failure = None
            try:
                self._db.flush_wal(True)
            except Exception as error:
                failure = _translated(error)
            self._loop.call_soon_threadsafe(done, failure)
