"""Drives a system with wrk, and sums the run up."""

import base64
import json
import math
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from random import Random

from benchmarks.machine import ENVIRONMENT, BenchmarkError, cpu_s, cpu_s_once_quiet, running

SCRIPT = Path(__file__).with_name("requests.lua")
POOL_BYTES = 6 << 20  # Values are cut from this much random data.
TIMEOUT_S = 10
WARM_UP_S = 1

_runs = count(1)


@dataclass(frozen=True)
class Workload:
    reads: float  # The fraction of operations that only read.
    keys: int = 1000  # How many exist.
    groups: int = 1  # How many partitions a table has.
    new_keys: bool = False
    read_first: bool = False
    if_absent: bool = False
    counts: bool = False  # Whether every request adds to one of the keys.
    together: int = 0  # How many keys each request writes in one transaction.
    has_id: bool = False  # Whether such a request has an Idempotency-Key.
    zipfian: bool = False
    value_bytes: int = 256
    connections: int = 96
    batch: int = 1
    pause_ms: float = 0  # The mean wait of a connection between an answer and its next request.
    waits: bool = False  # Whether a connection that is refused waits out Retry-After.
    template: str = ""  # A DynamoDB operation and its body, in place of all other requests.

    def but(self, **changes):
        return replace(self, **changes)


PUT = Workload(reads=0, new_keys=True)
GET = Workload(reads=1)
WORKLOADS = {
    "GET": GET,
    "PUT": PUT,
    "A": Workload(reads=0.5, zipfian=True),
    "B": Workload(reads=0.95, zipfian=True),
    "F": Workload(reads=0.5, zipfian=True, read_first=True),
}


class System:
    """Running servers, made by a context manager that starts and stops them."""

    dialect = "kvstore"

    def __init__(self, directory, ports, pids):
        self.directory, self.ports, self.pids = directory, ports, pids
        pool = Random(0).randbytes(POOL_BYTES)
        (directory / "values").write_bytes(pool)
        (directory / "values.base64").write_bytes(base64.b64encode(pool))

    def threads(self, workload):
        """Each thread of wrk keeps to one node."""
        return min(len(self.ports), workload.connections)

    def fill(self, keys, value_bytes):
        """Store keys 0 to `keys` - 1. A server that answers a constant needs none."""

    def measure(self, workload, seconds):
        with self.loaded(workload, seconds) as run:
            return run.finish()

    def at_half_load(self, workload, seconds):
        """The figures at full load, and the workload with the pauses that halve its rate."""
        full = self.measure(workload, seconds)
        # A connection makes one request for each pause and answer, so the pause sets the rate.
        cycle_ms = 1000 * workload.connections / (full["rate"] / 2)
        trial = self.measure(workload.but(pause_ms=cycle_ms), 1)
        answer_ms = 1000 * workload.connections / trial["rate"] - cycle_ms
        return full, workload.but(pause_ms=max(cycle_ms / 2, cycle_ms - answer_ms))

    @contextmanager
    def loaded(self, workload, seconds):
        settings = {name: float(value) for name, value in asdict(workload).items() if name != "template"}
        dialect = "dynamodb" if workload.template else "batch" if workload.batch > 1 else self.dialect
        (self.directory / "template").write_text(workload.template)
        settings |= {"dialect": dialect, "directory": self.directory, "run": next(_runs)}
        command = [
            *("wrk", "-t", self.threads(workload), "-c", workload.connections, "-d", seconds),
            *("--timeout", TIMEOUT_S, "-s", SCRIPT, f"http://127.0.0.1:{self.ports[0]}", "--"),
            *(f"{name}={value}" for name, value in settings.items()),
        ]
        environment = ENVIRONMENT | {"BENCH_PORTS": " ".join(map(str, self.ports))}
        with running(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as wrk:
            yield Run(wrk, self.pids, workload.batch, seconds)


class Run:
    def __init__(self, wrk, pids, batch, seconds):
        self._wrk, self._pids, self._batch, self._seconds = wrk, pids, batch, seconds
        self._cpu_before_s = cpu_s(pids)
        self.reused_signatures = False

    def interrupt(self):
        self._wrk.send_signal(signal.SIGINT)
        return self._summary(cpu_s)

    def finish(self):
        return self._summary(cpu_s_once_quiet)

    def _summary(self, read_cpu_s):
        output, complaint = self._wrk.communicate(timeout=self._seconds + 60)
        if self._wrk.returncode or complaint:
            raise BenchmarkError(f"wrk failed: {(complaint or output).decode()}")
        raw = json.loads(output.splitlines()[-1])
        self.reused_signatures = raw["reused"]
        failed = raw["refused"] * self._batch + raw["failed_operations"]
        return figures(
            succeeded=raw["answered"] * self._batch - failed,
            errors=failed + raw["lost"] * self._batch,
            seconds=raw["us"] / 1e6,
            used_s=read_cpu_s(self._pids) - self._cpu_before_s,
            p50_us=raw["p50_us"],
            p99_us=raw["p99_us"],
        ) | {"max_ms": raw["max_us"] / 1000}


def figures(*, succeeded, errors, seconds, used_s, p50_us, p99_us):
    """A failure adds nothing to the rate."""
    return {
        "rate": succeeded / seconds,
        "p50_ms": p50_us / 1000,
        "p99_ms": p99_us / 1000,
        "cpu_us": used_s * 1e6 / succeeded if succeeded else math.nan,
        "errors": errors,
    }
