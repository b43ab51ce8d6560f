"""Plain counters that the data path updates. They become Prometheus metrics only when scraped."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5)


class Durations:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS_S) + 1)
        self.total_s = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS_S, seconds)] += 1
        self.total_s += seconds


@dataclass(slots=True)
class Stats:
    requests: Counter[tuple[str, str, int]] = field(default_factory=Counter)  # By route, method and status.
    request_seconds: defaultdict[str, Durations] = field(default_factory=lambda: defaultdict(Durations))
    sync_seconds: Durations = field(default_factory=Durations)
    loop_lag_seconds: Durations = field(default_factory=Durations)
    operations: int = 0
    pages: int = 0
    atomic_operations: int = 0
    atomic_refusals: int = 0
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
    mended_records: int = 0
    ghosts_dropped: int = 0
    scrubs: int = 0
