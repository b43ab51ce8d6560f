"""The real disk and the device below it: rot under the page cache, drive caches and long waits."""

import asyncio
import fcntl
import os
import subprocess
import threading

import pytest

from cluster.ports import synced
from kvstore.storage import engine
from tests.storage.test_salvage import ROWS, fill, opened, until_salvaged, vouched_and_kept


@pytest.fixture
def device(tmp_path, missing):
    """An image file, and the folder at which it is mounted."""
    image, folder = tmp_path / "image", tmp_path / "mounted"
    folder.mkdir()
    with image.open("wb") as file:
        file.truncate(64 << 20)
    if subprocess.run(
        ["sh", "-c", 'mkfs.ext4 -q "$0" && mount -o loop "$0" "$1"', image, folder], capture_output=True
    ).returncode:
        missing("mounting an image needs Linux, root and a loop device")
    yield image, folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def rot_below_the_cache(image, table):
    cached = table.read_bytes()
    middle = cached[len(cached) // 2 & ~1023 :][:64]
    with image.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(64), file.read().index(middle))
    assert table.read_bytes() == cached


async def test_the_scrub_finds_rot_that_the_page_cache_hides(device):
    image, folder = device
    with opened(folder / "node") as (_, store, records):
        await fill(store, records)
    with opened(folder / "node") as (_, store, records):
        rot_below_the_cache(image, next(folder.glob("node/db/*.sst")))
        await store.scrub(slowly=False)
        assert "checksum" in store.damage
        await until_salvaged(store)
        assert 0.98 * len(ROWS) < vouched_and_kept(records)[1] < len(ROWS)


async def test_a_sync_on_macos_counts_only_if_the_drive_has_flushed_its_cache(tmp_path, monkeypatch):
    with opened(tmp_path) as (_, store, records):
        await fill(store, records)

        def fail(handle, command):
            raise OSError(f"the drive failed command {command}")

        monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", fail)
        store.write([(b"rkey", b"value")])
        with pytest.raises(Exception, match="the drive failed command 51"):
            await synced(store)
        monkeypatch.undo()
        await until_salvaged(store)
        assert vouched_and_kept(records) == (len(ROWS), len(ROWS))


class Watched:
    """A database that notes the thread of each call that may wait for the disk."""

    def __init__(self, database, calls):
        self._database, self._calls = database, calls

    def __getattr__(self, name):
        if name in ("flush", "flush_wal", "close", "compact_range"):
            self._calls.add((name, threading.current_thread()))
        return getattr(self._database, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


async def test_the_event_loop_never_flushes_closes_or_opens(tmp_path, monkeypatch):
    calls = set()

    def open_database(*arguments, real=engine.open_database, **options):
        calls.add(("open", threading.current_thread()))
        return Watched(real(*arguments, **options), calls)

    monkeypatch.setattr(engine, "open_database", open_database)
    with opened(tmp_path) as (disk, store, records):
        calls.clear()
        await fill(store, records)
        store.reclaim()
        store.problem = store.damage = "planted"
        await until_salvaged(store)
        while "compact_range" not in dict(calls):
            disk.note_live_bytes(1 << 30)
            disk.note_live_bytes(0)
            await asyncio.sleep(0.01)
        assert dict(calls).keys() == {"open", "flush", "flush_wal", "close", "compact_range"}
        assert not [name for name, thread in calls if thread is threading.main_thread()]
