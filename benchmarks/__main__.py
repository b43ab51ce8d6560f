import signal
import sys
from functools import partial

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
    siblings,
    snapshots,
    tables,
    transactions,
    versus,
    watchers,
)

app = typer.Typer(
    help="Benchmarks on loopback. The default is `versus` and `memcached`.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    versus.versus,
    peers.peers,
    chart,
    atomic.atomic,
    transactions.transactions,
    transactions.ledgers,
    tables.queries,
    tables.indexed_writes,
    tables.index_build,
    tables.partition_move,
    snapshots.snapshots,
    snapshots.restores,
    listing.listing,
    watchers.watchers,
    memcached.memcached,
    mixes.mixes,
    overload.overload,
    siblings.siblings,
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
arguments, run = sys.argv[1:], partial(app, prog_name="python -m benchmarks")
try:
    if not arguments:
        if status := run(["versus"], standalone_mode=False):  # As after Ctrl-C.
            sys.exit(status)
        memcached.memcached()
    else:
        run(arguments)
except typer.TyperException as error:
    sys.exit(f"error: {error.format_message()}")
except BenchmarkError as error:
    sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))
