"""Databases of millions of keys, written once through the storage layer and cloned for each run."""

import asyncio
import os
import shutil
import time
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from random import Random

import numpy

from cluster.errors import CallFailed, Reason
from cluster.placement.ring import position_of, token_of
from cluster.ports import synced
from kvstore.model.encoding import encode
from kvstore.model.stats import Stats
from kvstore.model.versions import Version, overwritten
from kvstore.storage.damage import Damage
from kvstore.storage.directory import claimed
from kvstore.storage.records import Records
from kvstore.storage.rocks import RocksDisk
from kvstore.storage.store import Store
from kvstore.tables.holdings import Holdings

VALUE_BYTES = 256
BATCH = 1000
STALL_S_MAX = 120
QUIET_S = 3


def key_name(index):
    """As in requests.lua. It is also valid base64, so it can go to etcd's gateway as it is."""
    return f"k{index:015d}"


def dataset(cache, keys):
    """A data directory that holds keys 0 to `keys` - 1 and belongs to no node."""
    return written(Path(cache) / str(keys), _entries(keys))


def written(path, entries):
    """Unless the directory exists, make it from pairs of a position and a record."""
    if not path.exists():
        print(f"Writing {path}", flush=True)
        draft = path.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        with claimed(draft) as directory:
            asyncio.run(_fill(directory, entries))
            draft.rename(path)
    return path


def clone(source, target):
    """RocksDB never changes a table file, so clones can share them."""

    def place(file, copy):
        (os.link if file.endswith(".sst") else shutil.copy)(file, copy)

    shutil.copytree(source, target, copy_function=place)


def fill_page_cache(directory):
    """Before every run, since a kernel may drop idle pages even with memory to spare."""
    for table_file in _table_files(directory):
        while table_file.read(1 << 20):
            pass


def empty_page_cache(directory):
    for table_file in _table_files(directory):
        os.posix_fadvise(table_file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _table_files(directory):
    """Each once, though several nodes link to it."""
    seen = set()
    for path in directory.rglob("*.sst"):
        with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:  # Compaction deletes some.
            if (inode := os.fstat(file.fileno()).st_ino) not in seen:
                seen.add(inode)
                yield file


async def _fill(directory, entries):
    disk = RocksDisk(directory)
    try:
        store = Store(disk, Stats())
        damage = Damage(store, Stats(), time.monotonic)
        records = Records(store, damage, lambda: time.time_ns() // 1_000_000, lambda: True)
        records.index.build_some()  # It is whole from the start, as in a new cluster.
        Holdings(store, records)  # It keeps the totals of tables.
        while batch := list(islice(entries, BATCH)):
            await _merge(records, batch)
            await synced(store)  # A store takes only so many keys that are not synced.
        store.reclaim()
        await _wait_compacted(disk)
    finally:
        disk.close()


def _entries(keys):
    """Nine tenths go in ring order, which is quick. The rest land all over it and fill the upper levels."""
    rng, now_us, ordered = Random(keys), time.time_ns() // 1000, keys * 9 // 10
    tokens = numpy.fromiter((token_of(key_name(i).encode()) for i in range(ordered)), numpy.uint64, ordered)
    dot = (now_us, 1)
    for index in chain(map(int, tokens.argsort()), range(ordered, keys)):
        version = Version(dot, 0, rng.randbytes(VALUE_BYTES), "", "", now_us // 1000, 0)
        yield position_of(key_name(index).encode()), encode(overwritten(dot, version))


async def _merge(records, batch):
    async with asyncio.timeout(STALL_S_MAX):
        while True:
            try:
                return records.merge(batch)
            except CallFailed as failure:
                if failure.reason != Reason.BUSY:
                    raise
            await asyncio.sleep(0.1)


async def _wait_compacted(disk):
    """Work left undone here would be done by every clone, during its measurement."""
    async with asyncio.timeout(STALL_S_MAX):
        while True:
            before = disk.space.used
            await asyncio.sleep(QUIET_S)
            if disk.space.used == before:
                return
