"""What a snapshot costs clients, and how a restore grows with its keys."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

import httpx
from typer import Option

from benchmarks.load import Workload
from benchmarks.machine import BUILD, BenchmarkError, peak_rss_mib, require
from benchmarks.options import Cache, Keys, Rounds
from benchmarks.report import LOAD_COLUMNS, Results, summary, table
from benchmarks.systems.nodes import Nodes, nodes, nodes_holding
from kvstore import Client
from tests.support.processes import kvstore, wait_until

RUN_S = 4
PAUSE = "kvstore_snapshot_pause_seconds_total"
COLUMNS = ["Clients", *LOAD_COLUMNS, "Slowest ms"]


def snapshots(rounds: Rounds = 7, keys: Keys = 1_000_000, cache: Cache = BUILD):
    """Half the full load, with and without a snapshot in it. In the end, a coordinator dies in its pause."""
    require("wrk")
    results, cases = Results("snapshots"), ["No snapshot", "One snapshot", "Its coordinator dies"]
    with nodes_holding(keys, cache) as system, Client(system.cluster[0].url) as client:
        workload = system.at_half_load(Workload(reads=0.5, keys=keys), RUN_S)[1]
        for _ in range(rounds):
            results.add(cases[0], system.measure(workload, RUN_S))
            with system.loaded(workload, RUN_S) as run:
                time.sleep(1)
                started, paused_s = time.monotonic(), system.cluster[0].metric(PAUSE)
                client.create_snapshot()
                facts = {
                    "taken_s": time.monotonic() - started,
                    "kib": client.snapshots().snapshots[-1].bytes >> 10,
                }
                facts["pause_ms"] = 1000 * (system.cluster[0].metric(PAUSE) - paused_s)
                results.add(cases[1], run.finish() | facts)
        results.add(cases[2], _with_a_death(system.cluster, workload))
    table(COLUMNS, ([case, *results.load_cells(case), results.spread(case, "max_ms")] for case in cases))
    summary(
        [
            ("Seconds to take one", results.spread(cases[1], "taken_s")),
            ("The coordinator's pause, ms", results.spread(cases[1], "pause_ms")),
            ("KiB that a new one alone holds, on three nodes", results.spread(cases[1], "kib")),
            ("Slowest request over that without one", results.ratio(cases[1], cases[0], "max_ms")),
        ]
    )


def _with_a_death(cluster, workload):
    """The clients use the other two nodes. The first is killed once they begin their checkpoints."""
    dying, *others = cluster.nodes
    system = Nodes(cluster)
    system.ports, system.pids = system.ports[1:], system.pids[1:]
    paused_s = max(node.metric(PAUSE) for node in others)
    with system.loaded(workload, RUN_S) as run, ThreadPoolExecutor(1) as pool:
        time.sleep(1)
        taking = pool.submit(dying.admin, "snapshot")
        while not (taking.done() or any(any(it.directory.glob("snapshots/*.draft*")) for it in others)):
            time.sleep(0.001)
        dying.kill()
        with suppress(httpx.TransportError):
            taking.result()
        figures = run.finish()
    if max(node.metric(PAUSE) for node in others) < paused_s + 0.5:
        raise BenchmarkError("the coordinator was killed too late; run it again")
    return figures


def restores(keys: Annotated[int, Option(min=1000, help="In the larger run.")] = 200_000):
    """Overwrite all keys, delete half, and restore them with the command; also with a tenth of the keys."""
    table(["Keys", "Seconds", "Peak memory of a node, MiB"], [_restored(keys // 10), _restored(keys)])


def _restored(count):
    names = [f"spoiled/{number}" for number in range(count)]
    with nodes() as system, Client([node.url for node in system.cluster]) as client:
        client.put_many(dict.fromkeys(names, "good"), ttl=3600)
        client.create_snapshot("before")
        client.put_many(dict.fromkeys(names[1::2], "bad"))
        client.delete_many(names[::2])
        for node in system.cluster:  # So that the peak is that of the restore.
            node.stop()
            node.start().wait_ready()
        wait_until(lambda: system.cluster[0].status()["settled"])
        started, url = time.monotonic(), system.cluster[0].url
        ran = kvstore(
            "snapshot", "restore", "before", "--prefix", "spoiled/", "--yes", "--url", url, timeout_s=3600
        )
        row = [count, time.monotonic() - started, max(peak_rss_mib(it.process.pid) for it in system.cluster)]
        pairs = zip(client.items("spoiled/"), client.items("spoiled/", snapshot="before"), strict=True)
        if ran.returncode or any(
            now[0] != old[0] or now[1].siblings != old[1].siblings for now, old in pairs
        ):
            raise BenchmarkError(f"the restore was not exact: {ran.stderr.decode()}")
    return row
