"""The hash tree, its journal and group commit, on a disk that can lose power."""

import asyncio
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.errors import CallFailed
from cluster.moves.hashtree import SpanSums, digest_of
from cluster.placement.ring import CELLS, cell_at, cell_start, position_of
from cluster.ports import synced
from kvstore.model.encoding import decode, encode
from kvstore.model.stats import Stats
from kvstore.model.versions import NO_DOT, Version, overwritten
from kvstore.storage import engine, treelog
from kvstore.storage.damage import Damage
from kvstore.storage.disk import JOURNAL, end_of
from kvstore.storage.records import Records
from kvstore.storage.store import Store
from tests.simulation.disk import SimulatedDisk

cells = st.one_of(st.integers(0, CELLS - 1), st.sampled_from([0, 127, 128, 16383, 16384, CELLS - 1]))


def entry(key, stamp, value=b"v"):
    version = None if value is None else Version(NO_DOT, 0, value, "", "", 0, 0)
    return position_of(key.encode()), encode(overwritten((stamp, 1), version))


def open_on(disk):
    disk.loop = asyncio.get_running_loop()
    stats = Stats()
    syncs = []
    stats.on_sync = syncs.append
    store = Store(disk, stats)
    return store, Records(store, Damage(store, stats, lambda: 0), lambda: 0, lambda: True), syncs


@given(st.lists(st.tuples(cells, st.integers(0, 2**64 - 1)), max_size=20), cells, cells)
def test_a_span_sums_exactly_its_cells(additions, one, other):
    sums = SpanSums()
    for cell, amount in additions:
        sums.add(cell, amount)
    start, end = min(one, other), max(one, other) + 1
    assert sums.over((start, end)) == sum(n for cell, n in additions if start <= cell < end) % 2**64


async def test_the_tree_matches_the_records_after_any_loss_of_power(monkeypatch):
    monkeypatch.setattr(treelog, "CHANGES_PER_PAGE", 10)
    rng = Random(1)
    disk = SimulatedDisk(rng)
    for life in range(12):
        store, records, _ = open_on(disk)
        held = list(records.scan(b"", cell_start(CELLS)))
        for span in [(0, CELLS), *(sorted(rng.sample(range(CELLS), 2)) for _ in range(20))]:
            inside = [(at, record) for at, record in held if span[0] <= cell_at(at) < span[1]]
            assert records.tree.digests.over(span) == sum(digest_of(*one) for one in inside) % 2**64
            assert records.tree.sizes.over(span) == sum(len(at) + len(record) for at, record in inside)
        assert records.live_keys == sum(bool(decode(record).versions) for _, record in held)
        records.discard(held[:3])
        for step in range(60):
            values = (rng.choice([None, rng.randbytes(rng.randrange(50))]) for _ in range(5))
            records.merge([entry(str(rng.randrange(300)), life * 100 + step + 1, value) for value in values])
            if step == 40:
                await synced(store)
        disk.lose_power()
    assert len(held) > 200
    assert len(list(disk.scan(JOURNAL, end_of(JOURNAL)))) < 12 * 40 * 0.7


async def test_the_writes_of_one_tick_share_one_sync():
    store, records, syncs = open_on(SimulatedDisk(Random(1)))

    async def write(index):
        records.merge([entry(str(index), 1)])
        await synced(store)

    await asyncio.gather(*map(write, range(100)))
    assert len(syncs) == 1


async def test_a_write_made_during_a_sync_waits_for_the_next():
    disk = SimulatedDisk(Random(1))
    store, records, syncs = open_on(disk)
    records.merge([entry("first", 1)])
    store.after_sync(lambda failure: None)
    await asyncio.sleep(0)
    records.merge([entry("second", 1)])
    await synced(store)
    assert len(syncs) == 2


async def test_a_batch_with_one_unreadable_record_stores_nothing():
    _, records, _ = open_on(SimulatedDisk(Random(1)))
    with pytest.raises(CallFailed, match="unknown record format"):
        records.merge([entry("good", 1), (position_of(b"bad"), b"\x09 a later format")])
    assert records.live_keys == 0


async def test_a_read_never_outlives_a_write_a_wipe_or_a_loss_of_unsynced_data():
    disk = SimulatedDisk(Random(1))
    store, records, _ = open_on(disk)
    position, record = entry("key", 1)
    assert records.get(position) is None
    records.merge([(position, record)])
    assert records.get(position) == record
    records.wipe()
    assert records.get(position) is None
    records.merge([(position, record)])
    assert records.get(position) == record

    disk.full = True
    with pytest.raises(CallFailed):
        records.merge([entry("other", 1)])
    disk.full = False
    disk.lose_power()
    disk.data.clear()
    await store.maintain()
    assert records.get(position) is None


def test_a_reopened_database_keeps_the_size_of_its_cache(tmp_path):
    for _ in range(2):
        with engine.open_database(tmp_path, writable=True) as database:
            assert database.property_int_value("rocksdb.block-cache-capacity") == engine.CACHE_BYTES
