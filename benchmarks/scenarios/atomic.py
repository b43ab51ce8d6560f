"""Atomic operations beside etcd's transactions."""

from contextlib import ExitStack
from itertools import product

from benchmarks.load import PUT, WARM_UP_S
from benchmarks.options import Connections, Etcd, Rounds, Seconds
from benchmarks.report import LOAD_COLUMNS, Results, summary, table
from benchmarks.systems.lineup import Contender, available, start

JOBS = {
    "compare-and-set on distinct keys": PUT.but(if_absent=True),
    "one hot counter": PUT.but(counts=True, keys=1),
}


def atomic(seconds: Seconds = 2, rounds: Rounds = 5, connections: Connections = 96, etcd: Etcd = None):
    """Conditional writes and a hot counter, beside etcd's gateway. A lost comparison counts as an error."""
    results = Results("atomic")
    with ExitStack() as stack:
        systems = start(stack, available([Contender.KVSTORE, Contender.ETCD]))
        for system in systems.values():
            system.measure(PUT, WARM_UP_S)
        for _, job, name in product(range(rounds), JOBS, systems):
            workload = JOBS[job].but(connections=connections)
            results.add(f"{name}: {job}", systems[name].measure(workload, seconds))
    table(["Run", *LOAD_COLUMNS], ([case, *results.load_cells(case)] for case in results.cases))
    summary(
        (f"Rate over etcd's: {job}", results.ratio(f"kvstore: {job}", f"etcd gateway: {job}", "rate"))
        for job in JOBS
        if len(systems) > 1
    )
