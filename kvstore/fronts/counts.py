"""Counts the requests of all fronts for the metrics, and reports the slow ones."""

from collections import Counter, defaultdict
from collections.abc import Callable
from math import inf

from kvstore.model.stats import Durations


class RequestCounts:
    """`log_slow` is told what the request was, how long it took, and how much of that was the client's."""

    def __init__(self, slow_s: float, log_slow: Callable[[str, float, float], None]) -> None:
        self._slow_s, self._log_slow = slow_s or inf, log_slow
        self.requests = Counter[tuple[str, str, int]]()  # By route, method and HTTP status.
        self.seconds = defaultdict[str, Durations](Durations)  # By route.

    def count(self, route: str, method: str, status: int, took_s: float | None, client_s: float = 0) -> None:
        """A request that waits on purpose has no time."""
        self.requests[route, method, status] += 1
        if took_s is not None:
            self.seconds[route].observe(took_s)
            if took_s > self._slow_s:
                self._log_slow(f"{method} {route} ({status})", took_s, client_s)
