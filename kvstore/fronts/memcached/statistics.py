"""The answers to `stats`. They count this node's commands, as the metrics do."""

import os
import time
from collections import Counter

from kvstore.fronts.counts import RequestCounts
from kvstore.fronts.memcached.commands import STORES, VERSION, Op, Outcome, Result, Status
from kvstore.fronts.statuses import status_of
from kvstore.model.problems import Problem
from kvstore.service import Service

ROUTE = "memcached"
HIT, MISS, CHANGED = 200, 404, 412  # The metrics give the status that HTTP would.


class Statistics:
    """Counts commands, connections and bytes."""

    def __init__(self, service: Service, counts: RequestCounts) -> None:
        self._service, self._counts, self._requests = service, counts, counts.requests
        self._started = time.monotonic()
        self._at_reset: Counter[tuple[str, str, int]] = Counter()
        self.connections = self.total_connections = self.bytes_read = self.bytes_written = 0

    def count(self, op: Op, outcome: Outcome, took_s: float) -> None:
        if isinstance(outcome, Problem):
            status = status_of(outcome)
        else:
            status = (
                HIT if outcome.status is Status.DONE else MISS if outcome.status is Status.ABSENT else CHANGED
            )
        self._counts.count(ROUTE, op, status, took_s)

    def report(self, group: bytes) -> Result:
        match group:
            case b"":
                return Result(stats=self._general())
            case b"settings":
                size = self._service.value_bytes_max
                return Result(
                    stats={"item_size_max": size, "evictions": "off", "cas_enabled": "yes", "num_threads": 1}
                )
            case b"items" | b"slabs" | b"sizes" | b"conns":  # Monitors ask for these, and stop at an error.
                return Result(stats={})
            case b"reset":
                self._at_reset = self._requests.copy()
                self.total_connections = self.bytes_read = self.bytes_written = 0
                return Result()
        return Result(Status.ABSENT)

    def _general(self) -> dict[str, object]:
        counts, times = self._requests - self._at_reset, os.times()
        keys, stored_bytes = self._service.cluster.holdings()

        def total(*ops: str, status: int = 0) -> int:
            return sum(
                n
                for (route, op, its), n in counts.items()
                if route == ROUTE and op in ops and status in (0, its)
            )

        return {
            "pid": os.getpid(),
            "uptime": int(time.monotonic() - self._started),
            "time": self._service.cluster.now_ms() // 1000,
            "version": VERSION.decode(),
            "pointer_size": 64,
            "rusage_user": f"{times.user:.6f}",
            "rusage_system": f"{times.system:.6f}",
            "curr_connections": self.connections,
            "total_connections": self.total_connections,
            "cmd_set": total(*STORES),
            **{f"cmd_{op}": total(op) for op in ("get", "flush", "touch")},
            **{
                f"{op}_{name}": total(op, status=status)
                for op in ("get", "delete", "incr", "decr", "cas", "touch")
                for name, status in (("hits", HIT), ("misses", MISS))
            },
            "cas_badval": total("cas", status=CHANGED),
            "auth_cmds": total("auth"),
            "auth_errors": total("auth", status=401),
            "bytes_read": self.bytes_read,
            "bytes_written": self.bytes_written,
            "limit_maxbytes": 0,
            "accepting_conns": 1,
            "threads": 1,
            "bytes": stored_bytes,
            "curr_items": keys,
            "total_items": total(*STORES, status=HIT),
            "evictions": 0,
        }
