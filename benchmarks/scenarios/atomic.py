"""Atomic operations beside etcd's transactions."""

from contextlib import ExitStack
from itertools import product

from benchmarks.load import PUT, WARM_UP_S
from benchmarks.options import Connections, Etcd, Rounds, Seconds
from benchmarks.report import LOAD_COLUMNS, TARGET_COLUMNS, Results, at_least, table
from benchmarks.systems.lineup import Contender, available, start

# Each with the least ratio that it aims at.
JOBS = {
    "compare-and-set on distinct keys": (PUT.but(if_absent=True), 1),
    "one hot counter": (PUT.but(counts=True), 10),
}


def atomic(seconds: Seconds = 2, rounds: Rounds = 5, connections: Connections = 96, etcd: Etcd = None):
    """Conditional writes and a hot counter, beside etcd's gateway. A lost comparison counts as an error."""
    results = Results("atomic")
    with ExitStack() as stack:
        systems = start(stack, available([Contender.KVSTORE, Contender.ETCD]))
        for system in systems.values():
            system.measure(PUT, WARM_UP_S)
        for _, job, name in product(range(rounds), JOBS, systems):
            results.add(
                f"{name}: {job}", systems[name].measure(JOBS[job][0].but(connections=connections), seconds)
            )
    table(["Run", *LOAD_COLUMNS], ([case, *results.load_cells(case)] for case in results.cases))
    table(
        TARGET_COLUMNS,
        (
            at_least(
                f"Rate over etcd's: {job}",
                results.ratio(f"kvstore: {job}", f"etcd gateway: {job}", "rate"),
                aim,
            )
            for job, (_, aim) in JOBS.items()
            if len(systems) > 1
        ),
    )
