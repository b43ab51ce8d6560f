"""What the Python clients cost, beside the libraries under them."""

import asyncio
import http.client
from itertools import cycle
from time import process_time

import aiohttp

import kvstore
from benchmarks.datasets import VALUE_BYTES, key_name
from benchmarks.machine import describe
from benchmarks.options import Rounds
from benchmarks.report import Results, summary, table
from benchmarks.systems.nodes import nodes

KEYS = [key_name(index) for index in range(1000)]
TASKS = 96
CALLS = 3000


def clients(rounds: Rounds = 7):
    """CPU time of a GET in `Client` and `AsyncClient`."""
    describe([])
    results = Results("clients")
    ways = {"http.client": _plain, "Client": _ours, "aiohttp": _plain_async, "AsyncClient": _ours_async}
    with nodes() as system:
        system.fill(len(KEYS), VALUE_BYTES)
        for _ in range(rounds):
            for name, way in ways.items():
                results.add(name, {"cpu_us": way(system.cluster) * 1e6 / CALLS})
    table(["Client", "CPU µs a GET"], ([name, results.spread(name, "cpu_us")] for name in ways))
    summary(
        (f"{ours} over {plain}", results.ratio(ours, plain, "cpu_us"))
        for ours, plain in (("Client", "http.client"), ("AsyncClient", "aiohttp"))
    )


def _plain(cluster):
    """It takes the nodes in turn, since the clients spread their requests too."""
    connections = cycle([http.client.HTTPConnection(node.address) for node in cluster])

    def get(key):
        connection = next(connections)
        connection.request("GET", f"/v1/kv/{key}")
        return connection.getresponse().read()

    return _cpu_s(get)


def _ours(cluster):
    with kvstore.Client(cluster[0].url) as client:
        return _cpu_s(client.get)


def _plain_async(cluster):
    urls = cycle([node.url for node in cluster])

    async def run():
        async def get(key):
            async with session.get(f"{next(urls)}/v1/kv/{key}") as answer:
                return await answer.read()

        async with aiohttp.ClientSession() as session:
            return await _async_cpu_s(get)

    return asyncio.run(run())


def _ours_async(cluster):
    async def run():
        async with kvstore.AsyncClient(cluster[0].url) as client:
            return await _async_cpu_s(client.get)

    return asyncio.run(run())


def _cpu_s(get):
    for calls in (len(KEYS), CALLS):  # The first pass opens connections and learns the ring.
        started = process_time()
        for index in range(calls):
            get(KEYS[index % len(KEYS)])
    return process_time() - started


async def _async_cpu_s(get):
    async def work(indexes):
        for index in indexes:
            await get(KEYS[index % len(KEYS)])

    for calls in (len(KEYS), CALLS):
        started, indexes = process_time(), iter(range(calls))
        await asyncio.gather(*(work(indexes) for _ in range(TASKS)))
    return process_time() - started
