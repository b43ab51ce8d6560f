"""The Memcached protocol beside our own HTTP, and beside a real memcached."""

import asyncio
import statistics
import time
from contextlib import ExitStack
from itertools import count
from random import Random

import uvloop

from benchmarks.load import figures
from benchmarks.machine import cpu_s, cpu_s_once_quiet, installed
from benchmarks.options import Connections, Rounds, Seconds
from benchmarks.report import LOAD_COLUMNS, Results, summary, table
from benchmarks.systems.nodes import nodes
from tests.support.memcached import Wire, real_memcached

KEYS = 1000
MANY = 100
MANY_CONNECTIONS = 12
VALUE = Random(0).randbytes(128).hex().encode()
REAL = "memcached (one copy, in memory)"

_new_keys, _rng = count(KEYS), Random(0)
_MANY_KEYS = [b" ".join(b"k%d" % key for key in _rng.sample(range(KEYS), MANY)) for _ in range(64)]
_HTTP = b" HTTP/1.1\r\nHost: localhost\r\n"
# Each with its request, how a good answer ends, and its keys.
JOBS = {
    "HTTP GET": (lambda: b"GET /v1/kv/memcached/k%d%b\r\n" % (_rng.randrange(KEYS), _HTTP), VALUE, 1),
    "HTTP PUT": (
        lambda: b"PUT /v1/kv/memcached/k%d%bContent-Length: 256\r\n\r\n%b" % (next(_new_keys), _HTTP, VALUE),
        b"\r\n\r\n",
        1,
    ),
    "get": (lambda: b"get k%d\r\n" % _rng.randrange(KEYS), VALUE + b"\r\nEND\r\n", 1),
    "set": (lambda: b"set k%d 0 0 256\r\n%b\r\n" % (next(_new_keys), VALUE), b"STORED\r\n", 1),
    "get of 100 keys": (lambda: b"get %b\r\n" % _rng.choice(_MANY_KEYS), VALUE + b"\r\nEND\r\n", MANY),
}
COMPARED = [("get", "HTTP GET"), ("set", "HTTP PUT"), ("get of 100 keys", "get")]


def memcached(seconds: Seconds = 2, rounds: Rounds = 4, connections: Connections = 96):
    """One client sends all of it, since wrk speaks only HTTP. Rates are in keys a second."""
    results = Results("memcached")
    with ExitStack() as stack:
        system = stack.enter_context(nodes(3, memcached=True))
        ports = [node.memcached_port for node in system.cluster]
        runs = [
            (f"kvstore {job}", job, system.ports if "HTTP" in job else ports, system.pids) for job in JOBS
        ]
        if installed("memcached", REAL):
            port, pid = stack.enter_context(real_memcached("-m", "1024"))
            runs += [(f"{REAL} {job}", job, [port], [pid]) for job in JOBS if "HTTP" not in job]
        for port in {its[0] for _, job, its, _ in runs if job == "set"}:
            with Wire(port) as wire:
                wire.text(b"".join(b"set k%d 0 0 256\r\n%b\r\n" % (key, VALUE) for key in range(KEYS)))
        for _ in range(rounds):
            for case, job, its, pids in runs:
                clients = MANY_CONNECTIONS if JOBS[job][2] > 1 else connections
                results.add(case, uvloop.run(_measure(JOBS[job], its, pids, clients, seconds)))
            runs.reverse()  # The store grows, so the later of two writers is slower.
    table(["Run", *LOAD_COLUMNS], ([case, *results.load_cells(case)] for case in results.cases))
    summary(
        (f"Rate of {ours} over {other}", results.ratio(f"kvstore {ours}", f"kvstore {other}", "rate"))
        for ours, other in COMPARED
    )


class _Client(asyncio.Protocol):
    def __init__(self, job, times_s, errors):
        self._request, self._ending, _ = job
        self._times_s, self._errors, self._answer = times_s, errors, b""

    def connection_made(self, transport):
        self.transport = transport

    def send(self):
        self._answer, self._sent_at = b"", time.perf_counter()
        self.transport.write(self._request())

    def data_received(self, data):
        answer = self._answer = self._answer + data
        if answer.endswith(self._ending):
            self._times_s.append(time.perf_counter() - self._sent_at)
            self.send()
        elif b"ERROR" in answer or answer.endswith(b"}\n"):
            self._errors.append(answer)
            self.send()


async def _measure(job, ports, pids, connections, seconds):
    loop, times_s, errors = asyncio.get_running_loop(), [], []
    clients = [_Client(job, times_s, errors) for _ in range(connections)]
    for index, client in enumerate(clients):
        await loop.create_connection(lambda client=client: client, "127.0.0.1", ports[index % len(ports)])
    before_s = cpu_s(pids)
    for client in clients:
        client.send()
    await asyncio.sleep(seconds)
    for client in clients:
        client.transport.abort()
    used_s, percentiles = cpu_s_once_quiet(pids) - before_s, statistics.quantiles(times_s, n=100)
    return figures(
        succeeded=len(times_s) * job[2],
        errors=len(errors),
        seconds=seconds,
        used_s=used_s,
        p50_us=1e6 * percentiles[49],
        p99_us=1e6 * percentiles[98],
    )
