import signal
import sys

import typer

from benchmarks.chart import chart
from benchmarks.machine import BenchmarkError
from benchmarks.scenarios import (
    atomic,
    clients,
    damage,
    healing,
    idle,
    listing,
    memcached,
    mixes,
    moves,
    overload,
    peers,
    planning,
    scale,
    watchers,
)

app = typer.Typer(
    help="Benchmarks on loopback, with tables on standard output. The default is `memcached` and `peers`.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    peers.peers,
    chart,
    atomic.atomic,
    listing.listing,
    watchers.watchers,
    memcached.memcached,
    mixes.mixes,
    overload.overload,
    clients.clients,
    scale.prepare,
    scale.scale,
    moves.moves,
    healing.healing,
    damage.damage,
    idle.idle,
    planning.planning,
):
    app.command()(command)

signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the servers would outlive this process.
arguments = sys.argv[1:]
try:
    if not arguments or (arguments[0].startswith("-") and arguments[0] != "--help"):
        if not {"--system", "--workload", "--clients"} & set(arguments):  # These narrow the run.
            memcached.memcached()
        arguments.insert(0, "peers")
    app(arguments, prog_name="python -m benchmarks")
except BenchmarkError as error:
    sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))
