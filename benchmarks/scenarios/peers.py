"""kvstore beside etcd, Garage and a bare aiohttp handler."""

from contextlib import ExitStack
from enum import StrEnum
from itertools import product
from typing import Annotated

from benchmarks.load import GET, WARM_UP_S, WORKLOADS
from benchmarks.machine import BenchmarkError
from benchmarks.options import Connections, Etcd, Keys, Rounds, Seconds, choices
from benchmarks.report import LOAD_COLUMNS, Results, summary, table
from benchmarks.systems.lineup import TITLES, Contender, available, start


class Operation(StrEnum):
    GET = "GET"
    PUT = "PUT"


class Clients(StrEnum):
    MANY = "many"
    ONE = "one"
    BATCHES = "batches"


BATCH = 100
BATCH_CONNECTIONS = 12
OURS, SIX, CEILING = TITLES[Contender.KVSTORE], TITLES[Contender.SIX], TITLES[Contender.AIOHTTP]
ALONE, BATCHED = ", 1 connection", f", batches of {BATCH}"
# Each has a description, the two runs that it compares, and their figure.
RATIOS = [
    ("PUT rate over etcd's gateway", "kvstore PUT", "etcd gateway PUT", "rate"),
    ("PUT rate over etcd's gRPC", "kvstore PUT", "etcd gRPC PUT", "rate"),
    ("GET rate over etcd's gateway", "kvstore GET", "etcd gateway GET", "rate"),
    ("PUT rate of six nodes over etcd's gateway", f"{SIX} PUT", "etcd gateway PUT", "rate"),
    ("GET rate of six nodes over etcd's gateway", f"{SIX} GET", "etcd gateway GET", "rate"),
    ("GET rate over Garage's", "kvstore GET", "Garage K2V GET", "rate"),
    *(
        (f"{op} {measure}", f"kvstore {op}{ours}", f"{other} {op}{theirs}", name)
        for measure, ours, other, theirs, name in [
            ("p99 over etcd's gateway", "", "etcd gateway", "", "p99_ms"),
            (f"median over etcd's gateway{ALONE}", ALONE, "etcd gateway", ALONE, "p50_ms"),
            ("keys a second, batches over single requests", BATCHED, "kvstore", "", "rate"),
        ]
        for op in ("PUT", "GET")
    ),
]


def peers(
    contenders: Annotated[list[Contender], choices("--system", "What to measure")] = tuple(Contender),
    operations: Annotated[list[Operation], choices("--workload", "What to ask")] = tuple(Operation),
    clients: Annotated[list[Clients], choices("--clients", "How to ask")] = tuple(Clients),
    seconds: Seconds = 3,
    rounds: Rounds = 3,
    connections: Connections = 96,
    keys: Keys = 1000,
    etcd: Etcd = None,
):
    """PUTs of new keys and GETs of existing ones, beside etcd and Garage."""
    results = Results("peers")
    workloads = {name: WORKLOADS[name].but(connections=connections, keys=keys) for name in operations}
    with ExitStack() as stack:
        systems = start(stack, available(contenders))
        if not (runs := list(_round(systems, workloads, clients, seconds))):
            raise BenchmarkError("--clients does not suit any of the chosen systems")
        for system in systems.values():
            system.fill(keys, GET.value_bytes)
            for workload in workloads.values():
                system.measure(workload, WARM_UP_S)
        for _, (case, system, workload, length_s) in product(range(rounds), runs):
            results.add(case, system.measure(workload, length_s))
        _report(results, systems)


def _round(systems, workloads, clients, seconds):
    """Runs that are compared follow one another. A single connection gives a steady median in less time."""
    short_s = max(1, seconds // 3)
    for operation, workload in workloads.items():
        if Clients.BATCHES in clients and OURS in systems:
            batched = workload.but(batch=BATCH, connections=BATCH_CONNECTIONS)
            yield f"{OURS} {operation}{BATCHED}", systems[OURS], batched, seconds
        if Clients.MANY in clients:
            for name, system in systems.items():
                yield f"{name} {operation}", system, workload, short_s if name == CEILING else seconds
        if Clients.ONE in clients:
            for name, system in systems.items():
                if name not in (SIX, CEILING):
                    yield f"{name} {operation}{ALONE}", system, workload.but(connections=1), short_s


def _report(results, names):
    for suffix in ("", ALONE, BATCHED):
        cases = [f"{name} {operation}{suffix}" for operation in ("PUT", "GET") for name in names]
        table(
            ["Run", *LOAD_COLUMNS], ([case, *results.load_cells(case)] for case in cases if case in results)
        )
    summary(
        (measure, results.ratio(ours, other, name))
        for measure, ours, other, name in RATIOS
        if ours in results and other in results
    )
