"""Plain counters that the data path updates. They become Prometheus metrics only when scraped."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5)


class Durations:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS_S) + 1)
        self.total_s = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS_S, seconds)] += 1
        self.total_s += seconds


class Recent:
    """The last few durations, as long as they are not old."""

    def __init__(self, count: int, age_s: float) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=count)
        self._age_s = age_s

    def observe(self, now: float, seconds: float) -> None:
        self._samples.append((now, seconds))

    def quantile(self, now: float, share: float, at_least: int = 1) -> float | None:
        durations = sorted(seconds for at, seconds in self._samples if now - at <= self._age_s)
        return durations[int(share * len(durations))] if len(durations) >= at_least else None


class LogLimit:
    """Caps one kind of log line per second, so that a flood cannot fill the disk."""

    def __init__(self, lines_per_s: int) -> None:
        self._lines_per_s = lines_per_s
        self._second = self._lines = 0

    def allows(self, now: float) -> bool:
        self._second, self._lines = int(now), self._lines + 1 if int(now) == self._second else 1
        return self._lines <= self._lines_per_s


@dataclass(slots=True)
class Stats:
    on_sync: Callable[[float], None] = lambda seconds: None
    slow_requests: int = 0
    operations: int = 0
    pages: int = 0
    atomic_operations: int = 0
    atomic_refusals: int = 0
    atomic_handovers: int = 0
    transactions_committed: int = 0
    transactions_refused: int = 0
    transactions_replayed: int = 0
    transaction_conflicts: int = 0
    transaction_retries: int = 0
    locks_settled: int = 0
    replica_operations: int = 0
    quorum_failures: int = 0
    sloppy_answers: int = 0
    sibling_answers: int = 0
    hints_delivered: int = 0
    hints_dropped: int = 0
    read_repairs: int = 0
    anti_entropy_records: int = 0
    expired_records: int = 0
    watch_events: int = 0
    watches_cut_off: int = 0
    purged_records: int = 0
    purges_interrupted: int = 0
    cold_reads: int = 0
    retries: int = 0
    damage_found: int = 0
    rollbacks_found: int = 0
    mended_records: int = 0
    ghosts_dropped: int = 0
    scrubs: int = 0
    item_writes_replayed: int = 0
    items_expired: int = 0
    items_indexed: int = 0
    stale_rows_removed: int = 0
    dropped_records: int = 0
    snapshots_taken: int = 0
    snapshot_failures: int = 0
    snapshot_pause_s: float = 0
