"""How RocksDB is set up and opened. rocksdict raises plain `Exception` for every failure."""

import shutil
from collections.abc import Iterator
from pathlib import Path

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
)

from kvstore.storage import log_headers
from kvstore.storage.disk import DiskDamaged, DiskError, DiskStalled

CACHE_BYTES = 128 << 20
MEMTABLE_BYTES = 32 << 20
MEMTABLE_BYTES_MIN = 1 << 20
MEMTABLES_PER_VOLUME = 64
CHECKPOINT_CACHE_BYTES = 16 << 20
CHECKPOINT_MEMTABLE_BYTES = 2 << 20  # Each opening replays up to this much.
CHECKPOINT_FILES_MAX = 64

# What opening does with a bad spot in the write-ahead log.
STOP_AT_IT = DBRecoveryMode.point_in_time()
FAIL_UNLESS_AT_THE_END = DBRecoveryMode.tolerate_corrupted_tail_records()
SKIP_IT = DBRecoveryMode.skip_any_corrupted_record()


def engine_options(*, filters: bool = True, cache_bytes: int = CACHE_BYTES) -> Options:
    """Without `filters`, a table opens even if its filter is damaged."""
    table = BlockBasedOptions()
    table.set_block_cache(Cache(cache_bytes))
    if filters:
        table.set_bloom_filter(10, False)
    # Indexes and filters live in the cache, in small parts, so memory does not grow with the data.
    table.set_cache_index_and_filter_blocks(True)
    table.set_index_type(BlockBasedIndexType.two_level_index_search())
    table.set_partition_filters(filters)
    table.set_pin_l0_filter_and_index_blocks_in_cache(True)
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(table)
    options.set_write_buffer_size(MEMTABLE_BYTES)
    options.set_max_write_buffer_number(4)
    # A compaction that has no room must not hold up the deletes that would make some. See `upkeep.py`.
    options.set_level_zero_slowdown_writes_trigger(256)
    options.set_level_zero_stop_writes_trigger(256)
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_memtable_whole_key_filtering(True)
    options.set_compression_type(DBCompressionType.lz4())
    options.set_keep_log_file_num(2)
    options.set_max_log_file_size(1 << 20)
    options.set_manifest_preallocation_size(64 << 10)
    # Tables that are dense with deletions get compacted, which is what frees their space.
    options.add_compact_on_deletion_collector_factory(1000, 100, 0.1)
    return options


def _fit_to_volume(options: Options, volume_bytes: int) -> None:
    """A compaction needs room for all that it rewrites, so on a small volume every part must be small."""
    unit = max(MEMTABLE_BYTES_MIN, volume_bytes // MEMTABLES_PER_VOLUME)
    options.set_write_buffer_size(min(unit, MEMTABLE_BYTES))
    options.set_target_file_size_base(min(unit // 2, 64 << 20))
    options.set_max_bytes_for_level_base(min(3 * unit, 256 << 20))
    options.set_max_compaction_bytes(min(4 * unit, 1 << 30))


def open_database(
    path: Path,
    *,
    writable: bool,
    bad_log: DBRecoveryMode = STOP_AT_IT,
    compacting: bool = True,
    filters: bool = True,
) -> Rdict:
    options = engine_options(filters=filters)
    options.set_wal_recovery_mode(bad_log)
    options.set_disable_auto_compactions(not compacting)
    try:
        _fit_to_volume(options, shutil.disk_usage(path.parent).total)
    except OSError as error:
        raise translated(error) from error
    return _open(path, options, writable=writable)


def open_checkpoint(path: Path, *, writable: bool) -> Rdict:
    options = engine_options(cache_bytes=CHECKPOINT_CACHE_BYTES)
    options.create_if_missing(False)
    options.set_disable_auto_compactions(True)  # They would copy the tables that it shares.
    options.set_write_buffer_size(CHECKPOINT_MEMTABLE_BYTES)
    options.set_max_open_files(CHECKPOINT_FILES_MAX)
    return _open(path, options, writable=writable)


def _open(path: Path, options: Options, *, writable: bool) -> Rdict:
    access = AccessType.read_write() if writable else AccessType.read_only(False)
    try:
        log_headers.defuse(path)
        # Unless its column family is named, an existing database gets its stored options and an 8 MiB cache.
        return Rdict(str(path), options, column_families={"default": options}, access_type=access)
    except Exception as error:
        raise translated(error) from error


def repair(path: Path, *, filters: bool = True) -> None:
    """Make a database of the sound tables and log records. A table with a bad block is set aside."""
    log_headers.defuse(path)
    Rdict.repair(str(path), engine_options(filters=filters))


def scan(
    database: Rdict, start: bytes, end: bytes, descending: bool = False
) -> Iterator[tuple[bytes, bytes]]:
    bounds = ReadOptions()
    bounds.set_iterate_upper_bound(end)
    try:
        cursor = database.iter(bounds)
        try:
            cursor.seek_to_last() if descending else cursor.seek(start)
            while cursor.valid() and (key := cursor.key()) >= start:  # rocksdict ignores a lower bound.
                yield key, cursor.value()
                cursor.prev() if descending else cursor.next()
            cursor.status()  # Without this, a damaged block would look like the end.
        finally:
            del cursor  # A traceback that kept it would keep the database open.
    except Exception as error:
        raise translated(error) from error


def translated(error: Exception) -> DiskError:
    if isinstance(error, DiskError):
        return type(error)(str(error))
    text = str(error)
    if text.startswith("Corruption") or "While pread" in text:  # The second is a sector that cannot be read.
        return DiskDamaged(text)
    return DiskStalled(text) if text.startswith("Result incomplete") else DiskError(text)
