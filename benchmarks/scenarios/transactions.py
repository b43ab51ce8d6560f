"""Transactions beside etcd's, what more keys cost, and what a long run leaves behind."""

import asyncio
import time
from contextlib import ExitStack, closing
from itertools import product
from typing import Annotated

from typer import Option

from benchmarks.load import PUT, WARM_UP_S
from benchmarks.options import Connections, Etcd, Rounds, Seconds
from benchmarks.report import LOAD_COLUMNS, Results, summary, table
from benchmarks.systems.lineup import TITLES, Contender, available, start
from benchmarks.systems.nodes import nodes
from cluster.placement.ring import key_at
from kvstore.model.key_spaces import is_ledger
from kvstore.storage.directory import claimed
from kvstore.storage.disk import AFTER_SPACE, RECORDS, whole
from kvstore.storage.rocks import RocksDisk
from tests.support.processes import memory_bytes

OURS, ETCD = TITLES[Contender.KVSTORE], TITLES[Contender.ETCD]
TWO_KEYS = PUT.but(together=2, if_absent=True)
OWN_JOBS = {
    "2 keys, with an id": TWO_KEYS.but(has_id=True),
    "10 keys, 4 connections": TWO_KEYS.but(together=10, connections=4),
    "100 keys, 4 connections": TWO_KEYS.but(together=100, connections=4),
}
LEDGERS_RUN_S = 20
WINDOW_S = 20
PURGE_INTERVAL_S = 65  # With the two barriers of a purge.
MIB = 1 << 20


def transactions(seconds: Seconds = 2, rounds: Rounds = 5, connections: Connections = 96, etcd: Etcd = None):
    """Transactions that create new keys on the condition that they are absent, beside etcd's gateway."""
    results = Results("transactions")
    with ExitStack() as stack:
        systems = start(stack, available([Contender.KVSTORE, Contender.ETCD]))
        runs = {
            f"{name}: 2 keys": (it, TWO_KEYS.but(connections=connections)) for name, it in systems.items()
        }
        runs |= {f"{OURS}: {job}": (systems[OURS], workload) for job, workload in OWN_JOBS.items()}
        for system in systems.values():
            system.measure(TWO_KEYS, WARM_UP_S)
        for _, (case, (system, workload)) in product(range(rounds), runs.items()):
            results.add(case, system.measure(workload, seconds))
    table(["Run", *LOAD_COLUMNS], ([case, *results.load_cells(case)] for case in results.cases))
    large, small = (f"{OURS}: {count} keys, 4 connections" for count in (100, 10))
    ratios = [
        ("Rate of two keys over etcd's", f"{OURS}: 2 keys", f"{ETCD}: 2 keys", "rate"),
        ("CPU time of 100 keys over that of 10", large, small, "cpu_us"),
        ("Median time of 100 keys over that of 10", large, small, "p50_ms"),
    ]
    summary((measure, results.ratio(*cases)) for measure, *cases in ratios if cases[1] in results)


def ledgers(count: Annotated[int, Option(min=1, help="How many transactions.")] = 100_000):
    """Transactions with ids on 10,000 keys, and what the nodes hold during them and after the window."""
    workload, rows = PUT.but(together=2, has_id=True, new_keys=False, keys=10_000, connections=48), []
    with nodes(flags=["--idempotency-window", f"{WINDOW_S}s"]) as system:
        cluster = system.cluster

        def total(metric):
            return round(sum(node.metric(f"kvstore_{metric}") for node in cluster))

        def stored_bytes():
            return max(member["bytes"] for member in cluster[0].status()["members"])

        def note(moment):
            held = [total(name) for name in ("transactions_committed_total", "unsettled_records")]
            rows.append([moment, *held, stored_bytes() / MIB, max(map(memory_bytes, cluster)) / MIB])

        system.fill(workload.keys, workload.value_bytes)
        while total("transactions_committed_total") < count:
            system.measure(workload, LEDGERS_RUN_S)
            note(f"After run {len(rows) + 1}")
        time.sleep(WINDOW_S + 2 * PURGE_INTERVAL_S)
        note("After the window")
        for node in cluster:
            node.stop()
        left = sum(asyncio.run(_ledgers_in(node.directory)) for node in cluster)
    table(["When", "Committed", "Locks and open ledgers", "Records, MiB", "Memory, MiB"], rows)
    summary([("Copies of ledgers left on all disks", left)])


async def _ledgers_in(path):
    with claimed(path) as directory, closing(RocksDisk(directory)) as disk:
        return sum(is_ledger(key_at(key[AFTER_SPACE])) for key, _ in disk.scan(*whole(RECORDS)))
