"""What a cluster serves when it is offered more than it can."""

import re
import resource
import time
from enum import StrEnum
from typing import Annotated

from benchmarks.load import PUT
from benchmarks.machine import describe, peak_rss_mib, require, rss_mib
from benchmarks.options import Rounds, Seconds, choices
from benchmarks.report import Results, summary, table
from benchmarks.systems.nodes import nodes

UNWAITING_CONNECTIONS = 12_000  # So many that the pause, and not the answer, sets the rate.
OFFERED_SHARES = (0.5, 1, 2.2)  # Slow answers lower the rate a little.
RAMP_S = 3  # For the connections to open, which is no part of the rate.
REST_S = 2.5


class Flood(StrEnum):
    RATE = "rate"
    CONNECTIONS = "connections"
    BATCHES = "batches"
    UPLOADS = "uploads"


CROWDS = {
    Flood.CONNECTIONS: ("Small PUTs", PUT, (96, 960)),
    Flood.BATCHES: ("Batches of 1,000", PUT.but(batch=1000), (6, 240)),
    Flood.UPLOADS: ("Values of 4 MiB", PUT.but(value_bytes=4 << 20, new_keys=False, keys=50), (3, 51)),
}


def overload(
    floods: Annotated[list[Flood], choices("--part", "What to offer")] = tuple(Flood),
    seconds: Seconds = 4,
    rounds: Rounds = 3,
):
    """The rate served and the p99, against the load offered."""
    require("wrk")
    describe(["wrk"])
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    results, rows = Results("overload"), []
    for flood in floods:
        cases = []
        for _ in range(rounds):
            runs = _unwaiting(seconds) if flood == Flood.RATE else _crowd(*CROWDS[flood], seconds)
            for case, figures in runs:
                results.add(case, figures)
                cases.append(case)
        rates = [results.median(case, "rate") for case in cases]
        rows.append((f"{cases[-1]}: rate over the best", rates[-1] / max(rates)))
    names = ("offered", "rate", "p99_ms", "peak_mib", "after_mib")
    table(
        ["Load", "Offered a second", "Served a second", "p99 ms", "Peak MiB", "MiB afterwards"],
        ([case, *(results.median(case, name) for name in names)] for case in results.cases),
    )
    downs = sum(sum(results.values(case, "declared_down")) for case in results.cases)
    summary([*rows, ("Healthy nodes declared down", downs)])


def _unwaiting(seconds):
    saturated = _measured(PUT, seconds)
    yield "Small PUTs, saturating", saturated
    for share in OFFERED_SHARES:
        pause_ms = 1000 * UNWAITING_CONNECTIONS / (share * saturated["rate"])
        workload = PUT.but(connections=UNWAITING_CONNECTIONS, pause_ms=pause_ms)
        yield f"Small PUTs, paced for {share:g} times that", _measured(workload, seconds)


def _crowd(name, workload, sizes, seconds):
    for size in sizes:
        yield f"{name}, {size:,} connections", _measured(workload.but(connections=size, waits=True), seconds)


def _measured(workload, seconds):
    """On a new cluster, so that no run pays for the data of another."""
    with nodes() as system:
        with system.loaded(workload, RAMP_S + seconds + 60) as run:
            time.sleep(RAMP_S)
            before = _counts(system)
            time.sleep(seconds)
            took_s, served, refused = (now - was for now, was in zip(_counts(system), before, strict=True))
            figures = run.interrupt()
        time.sleep(REST_S)
        return figures | {
            "rate": served / took_s,
            "offered": (served + refused * workload.batch) / took_s,
            "peak_mib": max(map(peak_rss_mib, system.pids)),
            "after_mib": max(map(rss_mib, system.pids)),
            "declared_down": sum(node.log().count(" is down") for node in system.cluster),
        }


def _counts(system):
    """The time, the writes that have not failed, and the refusals."""
    started = time.monotonic()
    text = "".join(node.http.get("/metrics").raise_for_status().text for node in system.cluster)

    def total(sample):
        return sum(map(float, re.findall(rf"^kvstore_{sample} (\S+)$", text, re.MULTILINE)))

    failed, refused = total("quorum_failures_total"), total('requests_total{.*status="503"}')
    return (started + time.monotonic()) / 2, total("operations_total") - failed, refused
