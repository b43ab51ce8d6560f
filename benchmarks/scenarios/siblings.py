"""What one key with many siblings costs the others."""

import asyncio
import re
import statistics
import time
from contextlib import asynccontextmanager
from itertools import count, product
from random import Random

import uvloop

from benchmarks.options import Rounds, Seconds
from benchmarks.report import Results, summary, table
from benchmarks.systems.nodes import nodes

WRITERS = 200
VALUE = Random(0).randbytes(10_000)
RAMP_S = 1
CASES = {"Writers on 200 keys": WRITERS, "Writers on one key": 1}

_LENGTH, _CONTEXT = re.compile(rb"Content-Length: (\d+)"), re.compile(rb"KV-Context: (\S+)")


def siblings(seconds: Seconds = 3, rounds: Rounds = 3):
    """The time of a PUT beside 200 clients that each read a key, and write 10 KB with its context."""
    results = Results("siblings")
    for _, (case, keys) in product(range(rounds), CASES.items()):
        with nodes() as system:
            results.add(case, uvloop.run(_measure(system.ports, keys, seconds)))
    names = ("rate", "p50_ms", "p99_ms")
    table(
        ["Beside", "Their writes a second", "A PUT's p50 ms", "Its p99 ms"],
        ([case, *(results.spread(case, name) for name in names)] for case in CASES),
    )
    summary([("Median time beside one key over that beside 200", results.ratio(*reversed(CASES), "p50_ms"))])


@asynccontextmanager
async def _connection(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=4 << 20)

    async def ask(method, key, headers=b"", body=b""):
        line = b"%b /v1/kv/%b HTTP/1.1\r\nHost: localhost\r\n" % (method, key)
        writer.write(b"%b%bContent-Length: %d\r\n\r\n%b" % (line, headers, len(body), body))
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(found[1]) if (found := _LENGTH.search(head)) else 0)
        return int(head.split()[1]), head

    try:
        yield ask
    finally:
        writer.transport.abort()


async def _measure(ports, keys, seconds):
    written, times_ms = [], []

    async def write(number):
        async with _connection(ports[number % len(ports)]) as ask:
            key = b"shared%d" % (number % keys)
            while True:
                if context := _CONTEXT.search((await ask(b"GET", key))[1]):
                    status, _ = await ask(b"PUT", key, b"KV-Context: %b\r\n" % context[1], VALUE)
                    written.append(status == 204)

    async with asyncio.TaskGroup() as group, _connection(ports[0]) as ask:
        writers = [group.create_task(write(number)) for number in range(WRITERS)]
        await asyncio.sleep(RAMP_S)
        written.clear()
        began = time.perf_counter()
        for number in count():
            sent = time.perf_counter()
            status, _ = await ask(b"PUT", b"other%d" % number, body=VALUE[:256])
            times_ms.append(1000 * (time.perf_counter() - sent) if status == 204 else float("inf"))
            if (took_s := time.perf_counter() - began) > seconds:
                break
        for writer in writers:
            writer.cancel()
    return {
        "rate": sum(written) / took_s,
        "p50_ms": statistics.median(times_ms),
        "p99_ms": sorted(times_ms)[int(0.99 * len(times_ms))],
    }
