"""Many keys beside fewer, with uniform access."""

import time
from contextlib import ExitStack
from itertools import product
from typing import Annotated

from typer import Option

from benchmarks.datasets import dataset, empty_page_cache, fill_page_cache
from benchmarks.load import GET, Workload
from benchmarks.machine import BUILD, peak_rss_mib, require
from benchmarks.options import Cache, Keys, Rounds, Seconds
from benchmarks.report import LOAD_COLUMNS, Results, summary, table
from benchmarks.systems.nodes import nodes_holding

WORKLOADS = {"GET": GET, "PUT": Workload(reads=0)}
COLD = "GET, page cache emptied"


def prepare(
    keys: Annotated[list[int], Option(min=1, help="The size of a data set; may be repeated.")] = (
        1_000_000,
        3_000_000,
        10_000_000,
    ),
    cache: Cache = BUILD,
):
    """Write the large data sets beforehand."""
    for count in keys:
        dataset(cache, count)


def scale(
    seconds: Seconds = 3,
    rounds: Rounds = 3,
    keys: Keys = 1_000_000,
    large_keys: Keys = 10_000_000,
    cache: Cache = BUILD,
):
    """Rates, memory and time to restart with ten million keys beside one million."""
    require("wrk")
    results, counts = Results("scale"), {"small": keys, "large": large_keys}
    with ExitStack() as stack:
        systems = {size: stack.enter_context(nodes_holding(count, cache)) for size, count in counts.items()}
        for size, system in systems.items():
            fill_page_cache(system.directory)
            system.measure(GET.but(keys=counts[size]), seconds)  # Warms the node's own cache.
        for _, operation, size in product(range(rounds), WORKLOADS, systems):
            workload = WORKLOADS[operation].but(keys=counts[size])
            fill_page_cache(systems[size].directory)
            results.add(f"{operation} {size}", systems[size].measure(workload, seconds))
        for _, size in product(range(rounds), systems):
            empty_page_cache(systems[size].directory)
            results.add(f"{COLD} {size}", systems[size].measure(GET.but(keys=counts[size]), seconds))
        for size, system in systems.items():
            rss_mib = max(map(peak_rss_mib, system.pids))
            results.add(size, {"rss_mib": rss_mib, "restart_s": _restart_s(system.cluster[0])})
    table(
        ["Keys", "Request", *LOAD_COLUMNS],
        (
            [counts[size], op, *results.load_cells(f"{op} {size}")]
            for op in (*WORKLOADS, COLD)
            for size in counts
        ),
    )
    rows = [
        (f"{op} rate, large over small", results.ratio(f"{op} large", f"{op} small", "rate"))
        for op in WORKLOADS
    ]
    for size, count in counts.items():
        rows += [
            (f"Peak MiB of a node, {count:,} keys", results.median(size, "rss_mib")),
            (f"Seconds to ready after `kill -9`, {count:,} keys", results.median(size, "restart_s")),
        ]
    summary(rows)


def _restart_s(node):
    node.kill()
    started = time.monotonic()
    node.start().wait_ready()
    return time.monotonic() - started
