"""The answers to `stats`. They count this node's commands, as the metrics do."""

import os
import time
from collections import Counter

from cluster.placement.ring import CELLS
from kvstore.fronts.memcached.commands import STORES, VERSION, Op, Outcome, Result, Status
from kvstore.model.problems import Problem
from kvstore.process.node import Node

ROUTE = "memcached"
HIT, MISS, CHANGED = 200, 404, 412  # The metrics give the status that HTTP would.


class Statistics:
    def __init__(self, node: Node) -> None:
        self._node, self._latency = node, node.latency
        self._requests, self._durations = node.stats.requests, node.stats.request_seconds[ROUTE]
        self._started = time.monotonic()
        self._at_reset: Counter[tuple[str, str, int]] = Counter()
        self.connections = self.total_connections = self.bytes_read = self.bytes_written = 0

    def count(self, op: Op, outcome: Outcome, took_s: float) -> None:
        if isinstance(outcome, Problem):
            status = outcome.status
        else:
            status = (
                HIT if outcome.status is Status.DONE else MISS if outcome.status is Status.ABSENT else CHANGED
            )
        self._requests[ROUTE, op, status] += 1
        self._durations.observe(took_s)
        if took_s > self._latency.slow_request_s:
            self._latency.log_slow_request(f"the Memcached command {op} ({status})", took_s)

    def report(self, group: bytes) -> Result:
        match group:
            case b"":
                return Result(stats=self._general())
            case b"settings":
                size = self._node.settings.value_bytes_max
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
        counts, records, times = self._requests - self._at_reset, self._node.records, os.times()

        def total(*ops: str, status: int = 0) -> int:
            return sum(
                n
                for (route, op, its), n in counts.items()
                if route == ROUTE and op in ops and status in (0, its)
            )

        return {
            "pid": os.getpid(),
            "uptime": int(time.monotonic() - self._started),
            "time": int(self._node.clock.now_s()),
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
            "bytes": records.tree.size([(0, CELLS)]),
            "curr_items": records.live_keys,
            "total_items": total(*STORES, status=HIT),
            "evictions": 0,
        }
