"""What a cluster serves when it is offered more than it can."""

import asyncio
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from itertools import count
from threading import Event
from typing import Annotated

import uvloop
from typer import Option

from benchmarks.datasets import key_name
from benchmarks.load import GET, PUT, Workload
from benchmarks.machine import describe, peak_rss_mib, require
from benchmarks.options import Rounds, Seconds, choices
from benchmarks.report import Results, summary, table
from benchmarks.systems.nodes import capped_nodes, nodes
from benchmarks.systems.tables import BATCH_WRITE_ITEM, PUT_ITEM, with_table

UNWAITING_CONNECTIONS = 12_000  # So many that the pause, and not the answer, sets the rate.
OFFERED_SHARES = (0.5, 2.2)  # Slow answers lower the rate a little.
RAMP_S = 3  # For the connections to open, which is no part of the rate.
PROBE_S = 0.2
COMMANDS = 100
PREFIX = key_name(0)[0]  # So that Memcached clients find the keys that are filled in over HTTP.
VALUE = b"v" * 256


class Flood(StrEnum):
    RATE = "rate"
    PUTS = "puts"
    GET_BATCHES = "get-batches"
    PUT_BATCHES = "put-batches"
    LARGE_BATCHES = "large-batches"
    UPLOADS = "uploads"
    INCREMENTS = "increments"
    TRANSACTIONS = "transactions"
    ITEMS = "items"
    ITEM_BATCHES = "item-batches"
    MEMCACHED_GETS = "memcached-gets"
    MEMCACHED_SETS = "memcached-sets"


def _gets(number):
    return b"get %b\r\n" % b" ".join(
        key_name((number + at) % GET.keys).removeprefix(PREFIX).encode() for at in range(COMMANDS)
    )


def _sets(number):
    return b"".join(b"set n%d.%d 0 0 256\r\n%b\r\n" % (number, at, VALUE) for at in range(COMMANDS))


# Each has a name, what is sent, and the numbers of connections. For Memcached, what is sent is a maker of
# requests, the start of a line that means success, and that of the last line, if there is one.
CROWDS = {
    Flood.PUTS: ("Small PUTs", PUT, (96, 2000)),
    Flood.GET_BATCHES: ("Batches of 100 gets", GET.but(batch=100), (6, 900)),
    Flood.PUT_BATCHES: ("Batches of 100 puts", PUT.but(batch=100), (6, 300)),
    Flood.LARGE_BATCHES: ("Batches of 1,000 puts", PUT.but(batch=1000), (6, 240)),
    Flood.UPLOADS: ("Values of 4 MiB", PUT.but(value_bytes=4 << 20, new_keys=False, keys=50), (3, 51)),
    Flood.INCREMENTS: ("Increments", PUT.but(counts=True, keys=100_000), (96, 2000)),
    Flood.TRANSACTIONS: ("Transactions", PUT.but(together=2, if_absent=True), (96, 2000)),
    Flood.ITEMS: ("PutItem", PUT_ITEM, (96, 2000)),
    Flood.ITEM_BATCHES: ("BatchWriteItem of 25", BATCH_WRITE_ITEM, (6, 300)),
    Flood.MEMCACHED_GETS: ("Memcached gets of 100 keys", (_gets, b"VALUE ", b"END\r\n"), (6, 300, 900)),
    Flood.MEMCACHED_SETS: ("Memcached pipelines of 100 sets", (_sets, b"STORED\r\n", None), (6, 120, 300)),
}


def overload(
    floods: Annotated[list[Flood], choices("--part", "What to offer")] = tuple(Flood),
    seconds: Seconds = 4,
    rounds: Rounds = 3,
    image: Annotated[str | None, Option(help="Run each node in this Docker image, capped at 1 GiB.")] = None,
):
    """The rate served as the load grows, with the time of /readyz and the nodes' memory."""
    require("wrk")
    describe(["wrk"])
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    results, rows = Results("overload"), []
    for flood in floods:
        cases = {}
        for _ in range(rounds):
            for case, figures in (
                _unwaiting(seconds, image) if flood == Flood.RATE else _crowd(*CROWDS[flood], seconds, image)
            ):
                results.add(case, figures)
                cases[case] = None
        best = max(results.median(case, "rate") for case in cases)
        rows += [
            [
                case,
                results.median(case, "rate"),
                results.median(case, "rate") / best,
                *(max(results.values(case, name)) for name in ("failures", "readyz_ms", "peak_mib")),
            ]
            for case in cases
        ]
    table(
        ["Load", "Served a second", "Over the best", "Quorum failures", "Slowest /readyz, ms", "Peak MiB"],
        rows,
    )
    summary(
        [
            (
                "Healthy nodes declared down",
                sum(sum(results.values(it, "declared_down")) for it in results.cases),
            )
        ]
    )


def _unwaiting(seconds, image):
    saturated = _paced(PUT, seconds, image)
    yield "Small PUTs, saturating", saturated
    for share in OFFERED_SHARES:
        pause_ms = 1000 * UNWAITING_CONNECTIONS / (share * saturated["rate"])
        workload = PUT.but(connections=UNWAITING_CONNECTIONS, pause_ms=pause_ms)
        yield f"Small PUTs, paced for {share:g} times that", _paced(workload, seconds, image)


def _paced(workload, seconds, image):
    with _observed(image) as (system, figures), system.loaded(workload, RAMP_S + seconds + 60) as run:
        time.sleep(RAMP_S)
        before = _writes_served(system)
        time.sleep(seconds)
        took_s, served = (now - was for now, was in zip(_writes_served(system), before, strict=True))
        figures |= run.interrupt() | {"rate": served / took_s}
    return figures


def _crowd(name, load, sizes, seconds, image):
    for size in sizes:
        with _observed(image) as (system, figures):
            if isinstance(load, Workload):
                figures |= system.measure(load.but(connections=size, waits=True), seconds)
            else:
                ports = [node.memcached_port for node in system.cluster]
                figures |= uvloop.run(_memcached_crowd(ports, size, seconds, *load))
        yield f"{name}, {size:,} connections", figures


@contextmanager
def _observed(image):
    """A new cluster, so that no run pays for the data of another, and what is seen of it from outside."""
    figures, is_over = {}, Event()

    def slowest_probe_s():
        slowest_s = 0
        while not is_over.wait(PROBE_S):
            started = time.monotonic()
            system.cluster[0].http.get("/readyz").raise_for_status()
            slowest_s = max(slowest_s, time.monotonic() - started)
        return slowest_s

    start = partial(capped_nodes, image) if image else nodes
    with start(flags=["--memcached-prefix", PREFIX], memcached=True) as plain, ThreadPoolExecutor() as pool:
        system = with_table(plain.cluster, 0)
        system.pids = plain.pids
        system.fill(GET.keys, GET.value_bytes)
        probing = pool.submit(slowest_probe_s)
        try:
            yield system, figures
        finally:
            is_over.set()
        figures |= {
            "readyz_ms": 1000 * probing.result(),
            "failures": _total(_metrics(system), "quorum_failures_total"),
            "peak_mib": max(map(peak_rss_mib, system.pids)),
            "declared_down": sum(node.log().count(" is down") for node in system.cluster),
        }


async def _memcached_crowd(ports, size, seconds, request, success, last):
    """It counts the keys that are answered, since few whole requests of a crowd end within a short run."""
    numbers, figures = count(), {"rate": 0, "errors": 0}

    class Client(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.unread = transport, b""

        def send(self):
            self.left = COMMANDS
            self.transport.write(request(next(numbers)))

        def data_received(self, data):
            lines, end, self.unread = (self.unread + data).rpartition(b"\r\n")
            lines += end
            served, failed = lines.count(success), lines.count(b"SERVER_ERROR")
            figures["rate"] += served / seconds
            figures["errors"] += failed
            self.left -= served + failed
            if (failed or lines.endswith(last)) if last else not self.left:
                self.send()

    loop = asyncio.get_running_loop()
    clients = [
        (await loop.create_connection(Client, "127.0.0.1", ports[at % len(ports)]))[1] for at in range(size)
    ]
    for client in clients:
        client.send()
    await asyncio.sleep(seconds)
    for client in clients:
        client.transport.abort()
    return figures


def _writes_served(system):
    """The time, and the writes that have not failed."""
    started, text = time.monotonic(), _metrics(system)
    return (started + time.monotonic()) / 2, _total(text, "operations_total") - _total(
        text, "quorum_failures_total"
    )


def _metrics(system):
    return "".join(node.http.get("/metrics").raise_for_status().text for node in system.cluster)


def _total(text, sample):
    return sum(map(float, re.findall(rf"^kvstore_{sample} (\S+)$", text, re.MULTILINE)))
