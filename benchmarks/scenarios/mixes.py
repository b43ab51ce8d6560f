"""Workloads, value sizes and cluster sizes, beside etcd's gateway."""

from contextlib import ExitStack
from enum import StrEnum
from itertools import product
from typing import Annotated

from humanfriendly import format_size
from typer import Option

from benchmarks.load import WARM_UP_S, WORKLOADS
from benchmarks.options import Connections, Etcd, Keys, Rounds, Seconds, choices
from benchmarks.report import Results, number, table
from benchmarks.systems.lineup import TITLES, Contender, available, start

DATA_BYTES_MAX = 16 << 20  # Larger values get fewer keys, and fewer connections.
IN_FLIGHT_BYTES_MAX = 12 << 20

Mix = StrEnum("Mix", {name: name for name in WORKLOADS})
Store = StrEnum("Store", [Contender.KVSTORE.name, Contender.ETCD.name])
Sizes = Annotated[list[int], Option("--nodes", min=3, help="The size of a cluster; may be repeated.")]
ValueBytes = Annotated[list[int], Option(min=1, max=1 << 20, help="The size of a value; may be repeated.")]


def mixes(
    stores: Annotated[list[Store], choices("--system", "What to measure")] = tuple(Store),
    chosen: Annotated[list[Mix], choices("--workload", "What to ask")] = tuple(Mix),
    sizes: Sizes = (3, 6),
    value_bytes: ValueBytes = (256, 4096, 1 << 20),
    seconds: Seconds = 1,
    rounds: Rounds = 3,
    connections: Connections = 96,
    keys: Keys = 10_000,
    etcd: Etcd = None,
):
    """GET, PUT and YCSB's A, B and F, by size of value and of cluster, beside etcd's gateway."""
    contenders, results = available(stores), Results("mixes")
    names = [TITLES[contender] for contender in contenders]
    for size in sizes:
        for length in value_bytes:
            shape = {
                "value_bytes": length,
                "keys": min(keys, DATA_BYTES_MAX // length),
                "connections": min(connections, IN_FLIGHT_BYTES_MAX // length),
            }
            # New clusters, so that no size of value pays for the data that another left behind.
            with ExitStack() as stack:
                systems = start(stack, contenders, size)
                for system in systems.values():
                    system.fill(shape["keys"], length)
                    system.measure(WORKLOADS[chosen[0]].but(**shape), WARM_UP_S)
                for _, mix, name in product(range(rounds), chosen, names):
                    figures = systems[name].measure(WORKLOADS[mix].but(**shape), seconds)
                    results.add(f"{name} {size} {length} {mix}", figures)
        _report(results, names, size, product(value_bytes, chosen))


def _report(results, names, size, shapes):
    rates = [f"{name} a second" for name in names] + ["Ratio"] * (len(names) - 1)
    table(
        ["Nodes", "Value", "Workload", *rates, "p99 ms", "CPU µs each", "Errors"],
        (
            [
                *(size, format_size(length, binary=True), mix),
                *_cells(results, [f"{name} {size} {length} {mix}" for name in names]),
            ]
            for length, mix in shapes
        ),
    )


def _cells(results, cases):
    yield from (results.spread(case, "rate") for case in cases)
    yield from (results.ratio(cases[0], other, "rate") for other in cases[1:])
    for name in ("p99_ms", "cpu_us"):
        yield " / ".join(number(results.median(case, name)) for case in cases)
    yield " / ".join(number(results.errors(case)) for case in cases)
