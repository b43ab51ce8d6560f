"""Every common operation beside its counterpart in etcd, in one run."""

from contextlib import ExitStack
from itertools import product
from typing import Annotated, NamedTuple

from typer import Option

from benchmarks.load import GET, PUT, WARM_UP_S, Workload
from benchmarks.machine import BenchmarkError
from benchmarks.options import Connections, Etcd, Rounds, Seconds
from benchmarks.report import LOAD_COLUMNS, Results, table
from benchmarks.systems.lineup import TITLES, Contender, available, start
from benchmarks.systems.tables import GET_ITEM, PUT_ITEM, with_table

OURS, SIX, ETCD = (TITLES[it] for it in (Contender.KVSTORE, Contender.SIX, Contender.ETCD))
WORKLOADS = {
    "GET": GET,
    "PUT": PUT,
    "lone PUT": PUT.but(connections=1),
    "conditional create": PUT.but(if_absent=True),
    "transaction of two keys": PUT.but(together=2, if_absent=True),
    "GetItem": GET_ITEM,
    "PutItem": PUT_ITEM,
    "GET in batches of 100": GET.but(batch=100, connections=12),
    "PUT in batches of 100": PUT.but(batch=100, connections=12),
}


class Comparison(NamedTuple):
    """Two runs, each a system and a workload, and the figure whose ratio counts."""

    ours: tuple[str, str]
    other: tuple[str, str]
    figure: str = "rate"


COMPARISONS = [
    Comparison((OURS, "GET"), (ETCD, "GET")),
    Comparison((SIX, "GET"), (ETCD, "GET")),
    Comparison((OURS, "GetItem"), (ETCD, "GET")),
    Comparison((OURS, "GET in batches of 100"), (OURS, "GET"), "cpu_us"),
    Comparison((OURS, "PUT"), (ETCD, "PUT")),
    Comparison((SIX, "PUT"), (ETCD, "PUT")),
    Comparison((OURS, "PutItem"), (ETCD, "PUT")),
    Comparison((OURS, "PUT in batches of 100"), (OURS, "PUT"), "cpu_us"),
    Comparison((OURS, "lone PUT"), (ETCD, "lone PUT"), "p50_ms"),
    Comparison((OURS, "conditional create"), (ETCD, "conditional create")),
    Comparison((OURS, "transaction of two keys"), (ETCD, "transaction of two keys")),
]
FIGURES = {"rate": "Rate", "cpu_us": "CPU time for a key", "p50_ms": "Median time"}


def versus(
    only: Annotated[list[str], Option(help="A workload to measure. The default is all.")] = (),
    six: Annotated[bool, Option(help="Whether to measure six nodes too.")] = True,
    seconds: Seconds = 2,
    rounds: Rounds = 5,
    connections: Connections = 96,
    etcd: Etcd = None,
):
    """Reads, writes, atomic operations, transactions and items, as ratios to etcd's gateway."""
    if unknown := set(only) - WORKLOADS.keys():
        raise BenchmarkError(f"there is no workload {unknown.pop()!r}; choose from: {', '.join(WORKLOADS)}")
    results = Results("versus")
    comparisons = [it for it in COMPARISONS if it.ours[1] in (only or WORKLOADS)]
    with ExitStack() as stack:
        systems = start(stack, available([Contender.KVSTORE, Contender.ETCD, *[Contender.SIX] * six]))
        systems[OURS] = with_table(systems[OURS].cluster, GET.keys)
        runs = [
            run for run in dict.fromkeys(run for it in comparisons for run in it[:2]) if run[0] in systems
        ]
        for system in systems.values():
            system.fill(GET.keys, GET.value_bytes)
            system.measure(PUT, WARM_UP_S)
        for _, (name, job) in product(range(rounds), runs):
            results.add(f"{name} {job}", systems[name].measure(_sized(WORKLOADS[job], connections), seconds))
    table(["Run", *LOAD_COLUMNS], ([case, *results.load_cells(case)] for case in results.cases))
    table(
        ["Of", "Over", "Figure", "Ratio"],
        (
            [
                " ".join(ours),
                " ".join(other),
                FIGURES[figure],
                results.paired(*map(" ".join, (ours, other)), figure),
            ]
            for ours, other, figure in comparisons
            if ours in runs and other in runs
        ),
    )


def _sized(workload: Workload, connections):
    return workload.but(connections=connections) if workload.connections == GET.connections else workload
