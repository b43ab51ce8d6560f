"""Recent request rates and the hottest keys, from a sample and in bounded memory."""

from random import Random

from kvstore.model.key_spaces import is_hidden
from kvstore.model.stats import Stats

SAMPLE_EVERY = 16
KEYS_TRACKED = 128
KEYS_REPORTED = 10
WINDOW_S = 3.0


class Traffic:
    """Measures this node's request rates, and finds its hottest keys in a sample of the requests.

    It counts with the Misra-Gries sketch, which never overstates a key and keeps any that is truly hot.
    """

    def __init__(self, stats: Stats, rng: Random, now: float) -> None:
        self._stats = stats
        self._rng = rng
        self._skip = 0
        self._counts: dict[bytes, int] = {}
        self._window = (now, 0, 0)
        self.requests_per_s = self.replica_operations_per_s = 0.0
        self.hot_keys: list[tuple[bytes, float]] = []  # Each with its requests a second.

    def note(self, key: bytes) -> None:
        """Count one client operation on the key."""
        self._stats.operations += 1
        if self._skip:
            self._skip -= 1
            return
        self._skip = self._rng.randrange(2 * SAMPLE_EVERY - 1)
        if is_hidden(key):
            return
        if key in self._counts or len(self._counts) < KEYS_TRACKED:
            self._counts[key] = self._counts.get(key, 0) + 1
        else:
            self._counts = {other: count - 1 for other, count in self._counts.items() if count > 1}

    def end_window(self, now: float) -> None:
        started, operations, replica_operations = self._window
        self._window = (now, self._stats.operations, self._stats.replica_operations)
        seconds = now - started
        self.requests_per_s = (self._stats.operations - operations) / seconds
        self.replica_operations_per_s = (self._stats.replica_operations - replica_operations) / seconds
        hottest = sorted(self._counts.items(), key=lambda item: -item[1])[:KEYS_REPORTED]
        # A key that was sampled once may be there by chance.
        self.hot_keys = [(key, count * SAMPLE_EVERY / seconds) for key, count in hottest if count > 1]
        self._counts = {}
