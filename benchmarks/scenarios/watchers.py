"""How soon watchers hear of a write, beside etcd's gateway, and what idle ones cost."""

import asyncio
import json
import re
import resource
import statistics
import time
from base64 import b64encode
from contextlib import ExitStack, asynccontextmanager
from itertools import product
from typing import Annotated

import aiohttp
import psutil
import uvloop
from typer import Option

from benchmarks.machine import cpu_s
from benchmarks.options import Etcd, Rounds
from benchmarks.report import Results, summary, table
from benchmarks.systems.lineup import Contender, available, start

IDLE_WATCHERS = 5000
IDLE_S = 45  # One heartbeat for each.
BASE_S = 10
# Each with its number of writes, and whether all watch the same key.
SHAPES = {"a key each": (500, False), "all on one key": (15, True)}
LIVE = re.compile(rb'event: ready|"created":true')


def watchers(
    count: Annotated[int, Option("--watchers", min=1)] = 1000, rounds: Rounds = 3, etcd: Etcd = None
):
    """The time from a write's acknowledgement to its event. All watchers are on one node."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    results = Results("watchers")
    with ExitStack() as stack:
        systems = start(stack, available([Contender.KVSTORE, Contender.ETCD]))
        percent, mebibytes = uvloop.run(_idle(systems["kvstore"]))
        for _, shape, name in product(range(rounds), SHAPES, systems):
            results.add(f"{name}: {shape}", uvloop.run(_delays(systems[name], count, *SHAPES[shape])))
    names = ("p50_ms", "p99_ms", "from_start_p99_ms")
    columns = ["Run", "p50 ms", "p99 ms", "p99 ms from the write's start"]
    table(columns, ([case, *(results.spread(case, name) for name in names)] for case in results.cases))
    rows = [
        (f"p99 over etcd's: {it}", results.ratio(f"kvstore: {it}", f"etcd gateway: {it}", "p99_ms"))
        for it in SHAPES
        if len(systems) > 1
    ]
    rows.append((f"Percent of a core for {IDLE_WATCHERS:,} idle watchers", percent))
    summary([*rows, ("MiB for them", mebibytes)])


class _Watcher(asyncio.Protocol):
    """A bare socket, so that the client's own work is no part of the delay."""

    def __init__(self, request):
        self._request = request
        self.live = asyncio.Event()
        self.on_event = None

    def connection_made(self, transport):
        self.transport = transport
        transport.write(self._request)

    def data_received(self, data):
        if self.on_event and b'"key"' in data:
            on_event, self.on_event = self.on_event, None
            on_event(time.perf_counter())
        elif LIVE.search(data):
            self.live.set()


def _watch_request(system, key):
    if system.dialect != "etcd":
        return f"GET /v1/watch?prefix={key} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    body = json.dumps({"create_request": {"key": b64encode(key.encode()).decode()}})
    return f"POST /v3/watch HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


@asynccontextmanager
async def _watching(system, keys):
    loop, opened = asyncio.get_running_loop(), []
    try:
        for key in keys:
            opened.append(watcher := _Watcher(_watch_request(system, key)))
            await loop.create_connection(lambda watcher=watcher: watcher, "127.0.0.1", system.ports[0])
        async with asyncio.timeout(60):
            for watcher in opened:
                await watcher.live.wait()
        yield opened
    finally:
        for watcher in opened:
            watcher.transport.close()


async def _write(http, system, key):
    url, value = f"http://127.0.0.1:{system.ports[1]}", bytes(256)
    if system.dialect == "etcd":
        fields = {"key": b64encode(key.encode()).decode(), "value": b64encode(value).decode()}
        await (await http.post(f"{url}/v3/kv/put", json=fields)).read()
    else:
        await (await http.put(f"{url}/v1/kv/{key}", data=value)).read()


async def _delays(system, count, writes, is_shared):
    keys = [f"watched/{0 if is_shared else index:06}" for index in range(count)]
    from_answer_s, from_start_s = [], []
    async with _watching(system, keys) as opened, aiohttp.ClientSession(raise_for_status=True) as http:
        for turn in range(writes):
            await asyncio.sleep(0.1 if is_shared else 0.003)
            audience, heard = opened if is_shared else [opened[turn % count]], asyncio.Queue()
            for watcher in audience:
                watcher.on_event = heard.put_nowait
            started = time.perf_counter()
            await _write(http, system, keys[turn % count])
            answered = time.perf_counter()
            async with asyncio.timeout(30):
                times = [await heard.get() for _ in audience]
            from_answer_s += [max(0, at - answered) for at in times]
            from_start_s += [at - started for at in times]
    percentiles = statistics.quantiles(from_answer_s, n=100)
    return {
        "p50_ms": 1000 * percentiles[49],
        "p99_ms": 1000 * percentiles[98],
        "from_start_p99_ms": 1000 * statistics.quantiles(from_start_s, n=100)[98],
    }


async def _idle(system):
    """What the watchers add to a node that does nothing else."""
    node = psutil.Process(system.pids[0])
    before_bytes, before_s = node.memory_info().rss, cpu_s([node.pid])
    await asyncio.sleep(BASE_S)
    base = (cpu_s([node.pid]) - before_s) / BASE_S
    async with _watching(system, [f"idle/{index}/" for index in range(IDLE_WATCHERS)]):
        before_s = cpu_s([node.pid])
        await asyncio.sleep(IDLE_S)
        return 100 * ((cpu_s([node.pid]) - before_s) / IDLE_S - base), (
            node.memory_info().rss - before_bytes
        ) / 2**20
