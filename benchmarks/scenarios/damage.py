"""Two of three nodes each have one bad block, at different keys."""

import time
from itertools import cycle

from benchmarks.datasets import key_name
from benchmarks.machine import BUILD, BenchmarkError
from benchmarks.options import Cache, Keys
from benchmarks.report import summary
from benchmarks.systems.nodes import nodes_holding
from tests.support.api import batch

BATCH = 1000
MENDING_S_MAX = 600


def damage(keys: Keys = 1_000_000, cache: Cache = BUILD):
    """What a bad block costs: the records fetched again, and the reads that fail meanwhile."""
    with nodes_holding(keys, cache) as system:
        cluster, victims = system.cluster, system.cluster[:2]
        for node, place in zip(victims, (1 / 3, 2 / 3), strict=True):
            node.stop()
            _spoil(max(node.directory.rglob("*.sst"), key=lambda file: file.stat().st_size), place)
            node.start().wait_ready()
        started, mended_s, read, failed = time.monotonic(), None, 0, 0
        cluster[0].admin("repair", scrub=True).raise_for_status()
        for node in cycle(cluster):
            gets = [{"op": "get", "key": key_name((read + index) % keys)} for index in range(BATCH)]
            failed += sum(result["status"] != 200 for result in batch(node.http, *gets))
            read += BATCH
            if mended_s is None and read % (10 * BATCH) == 0 and all(map(_is_mended, victims)):
                mended_s = time.monotonic() - started
            if mended_s and read >= keys:
                break
            if time.monotonic() > started + MENDING_S_MAX:
                raise BenchmarkError("the nodes did not mend")
        fetched = max(node.metric("kvstore_mended_records_total") for node in victims)
        missing = max(keys - node.metric("kvstore_keys") for node in cluster)
    print(f"Both were mended after {mended_s:.0f} s; the worse one fetched {fetched:.0f} records.")
    summary(
        [
            ("Percent of a node's records fetched again", 100 * fetched / keys),
            (f"Failed reads, of {read:,}", failed),
            ("Keys that a node lacks afterwards", missing),
        ]
    )


def _spoil(table_file, place):
    """In a copy, since the data set shares the file."""
    data = bytearray(table_file.read_bytes())
    data[int(len(data) * place)] ^= 0xFF
    table_file.unlink()
    table_file.write_bytes(data)


def _is_mended(node):
    return node.metric("kvstore_damage_found_total") and not node.metric("kvstore_mending")
