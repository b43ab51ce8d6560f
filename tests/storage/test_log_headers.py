"""No byte in a record's type hangs RocksDB, by whichever way a database is opened."""

import shutil
from contextlib import suppress
from multiprocessing import get_context

import pytest

from kvstore.storage import engine, log_headers
from kvstore.storage.disk import DiskDamaged

ROWS = {b"k%03d" % index: b"\5\6\7\10\13" * 200 for index in range(100)}  # Four blocks of the log.
TYPE_OFFSET = 6
TYPES = [*range(16), *range(128, 136), 255]  # All that RocksDB has, and their neighbours.


@pytest.fixture
def crashed(tmp_path):
    with engine.open_database(tmp_path / "running", writable=True) as database:
        for key, value in ROWS.items():
            database.put(key, value)
        return shutil.copytree(tmp_path / "running", tmp_path / "crashed")


def repaired(path):
    engine.repair(path)
    return engine.open_database(path, writable=False)


OPENINGS = {
    "a database": lambda path: engine.open_database(path, writable=False),
    "a salvage": lambda path: engine.open_database(path, writable=False, bad_log=engine.SKIP_IT),
    "a checkpoint": lambda path: engine.open_checkpoint(path, writable=False),
    "a repair": repaired,
}


def open_with_each_type(crashed, opening):
    for pattern in ("*.log", "MANIFEST-*"):
        for record_type in TYPES:
            path = shutil.copytree(crashed, crashed.with_name("damaged"))
            file = max(path.glob(pattern))
            content = bytearray(file.read_bytes())
            if pattern == "*.log":
                content[2 * log_headers.BLOCK_BYTES + TYPE_OFFSET] = record_type
            else:
                content += bytes([0, 0, 0, 0, 9, 0, record_type, *bytes(9)])
            file.write_bytes(content)
            with suppress(DiskDamaged), OPENINGS[opening](path) as database:
                rows = dict(database.items())
                assert len(rows) > len(ROWS) / 2 and rows.items() <= ROWS.items()
            shutil.rmtree(path)


@pytest.mark.parametrize("opening", OPENINGS)
def test_opening_ends_and_keeps_what_comes_before_the_damage(crashed, opening):
    process = get_context("spawn").Process(target=open_with_each_type, args=(crashed, opening))
    process.start()  # A hang holds the GIL, so only another process can end it.
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_sound_files_are_left_alone(crashed):
    before = {file: file.read_bytes() for file in crashed.iterdir()}
    log_headers.defuse(crashed)
    assert {file: file.read_bytes() for file in crashed.iterdir()} == before
