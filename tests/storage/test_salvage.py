"""The salvage on real RocksDB, when several things go wrong at once. It keeps all that can be read."""

import asyncio
from contextlib import contextmanager
from pathlib import Path
from random import Random
from time import monotonic

import pytest

from cluster.errors import CallFailed
from cluster.ports import synced
from kvstore.model.stats import Stats
from kvstore.storage.damage import Damage
from kvstore.storage.directory import claimed
from kvstore.storage.disk import DiskDamaged
from kvstore.storage.records import Records
from kvstore.storage.rocks import RocksDisk
from kvstore.storage.store import Store
from tests.storage.test_damage import flip
from tests.storage.test_storage import entry

ROWS = [entry(f"k{index}", 1, Random(index).randbytes(150)) for index in range(5000)]


@contextmanager
def opened(path):
    with claimed(path) as directory:
        disk, stats = RocksDisk(directory), Stats()
        try:
            store = Store(disk, stats)
            damage = Damage(store, stats, monotonic)
            yield disk, store, Records(store, damage, lambda: 0, lambda: True)
        finally:
            disk.close()


async def fill(store, records):
    store.save("identity", b"me")
    for first in range(0, len(ROWS), 100):
        records.merge(ROWS[first : first + 100])
    await synced(store)


@pytest.fixture
async def table(tmp_path):
    with opened(tmp_path) as (_, store, records):
        await fill(store, records)
    return next(tmp_path.glob("db/*.sst"))


def vouched_and_kept(records):
    """How many rows the node vouches for, and how many it has. It vouches for none that it lacks."""
    vouched = kept = 0
    for position, record in ROWS:
        try:
            kept += records.get_unvouched(position) == record
            assert records.get(position) == record
            vouched += 1
        except CallFailed:
            pass
    return vouched, kept


async def until_salvaged(store):
    async with asyncio.timeout(30):
        while store.damage or store.problem:
            await store.maintain()
            await asyncio.sleep(0.05)


async def test_a_damaged_filter_costs_no_record(tmp_path, table):
    flip(table, table.stat().st_size - 10_000)
    with opened(tmp_path) as (_, store, records):
        await store.scrub(slowly=False)
        await until_salvaged(store)
        assert vouched_and_kept(records) == (len(ROWS), len(ROWS))


async def test_a_lost_file_does_not_cost_the_sound_blocks_of_a_damaged_table(tmp_path, table):
    flip(table, table.stat().st_size // 2)
    (tmp_path / "db" / "CURRENT").unlink()
    with opened(tmp_path) as (_, _, records):
        vouched, kept = vouched_and_kept(records)
        assert vouched == 0 and 0.99 * len(ROWS) < kept < len(ROWS)
        assert [file.name for file in (tmp_path / "damaged").iterdir()] == [table.name]


async def test_a_directory_that_an_earlier_release_marked_as_mending_opens(tmp_path, table):
    (tmp_path / "FORMAT").write_text("1 mending\n")
    (tmp_path / "NODE").unlink(missing_ok=True)  # It would make up for a format that cannot be read.
    with opened(tmp_path) as (_, _, records):
        assert vouched_and_kept(records) == (len(ROWS), len(ROWS))


async def test_reopening_after_an_error_does_not_cover_up_a_damaged_log(tmp_path, monkeypatch):
    with opened(tmp_path) as (disk, store, records):
        await fill(store, records)
        files = {file: file.read_bytes() for file in (tmp_path / "db").iterdir()}

        def close_without_a_flush(close=disk._close_db, **how):
            close(**how)
            monkeypatch.undo()
            for file in (tmp_path / "db").iterdir():
                file.unlink()
            for file, content in files.items():
                file.write_bytes(content)
            flip(next(tmp_path.glob("db/*.log")))

        monkeypatch.setattr(disk, "_close_db", close_without_a_flush)
        with pytest.raises(DiskDamaged, match="acknowledged"):
            await disk.reopen()


async def test_a_swap_that_fails_half_way_loses_nothing(tmp_path, table, monkeypatch):
    flip(table, table.stat().st_size // 2)
    with opened(tmp_path) as (_, store, records):
        await store.scrub(slowly=False)
        failures = iter([True, True])

        def rename(self, target, rename=Path.rename):
            if self.name == "db.next" and next(failures, False):
                raise OSError("Input/output error")
            return rename(self, target)

        monkeypatch.setattr(Path, "rename", rename)
        monkeypatch.setattr("kvstore.storage.store.SALVAGE_PAUSE_S", 0.2)
        await until_salvaged(store)
        vouched, kept = vouched_and_kept(records)
        assert 0.98 * len(ROWS) < vouched <= kept < len(ROWS)
        assert next(failures, None) is None and not list(tmp_path.glob("workshop-*"))
