"""Decides when to ask the disk for the space of deleted and expired values.

The engine then rewrites its upper tables whole. Asking again and again while a large prefix is being deleted
would make the cost grow with the square of its size, so the request waits until the deletes have died down.
"""

FREED_BYTES_MIN = 1 << 20
QUIET_SHARE = 0.125  # Of the most that one interval has freed.


class ReclaimSchedule:
    def __init__(self) -> None:
        self._freed_bytes = self._peak_bytes = 0

    def is_due(self, freed_bytes: int, *, is_urgent: bool = False) -> bool:
        """Call this at even intervals, with the bytes that were freed since the last call."""
        self._freed_bytes += freed_bytes
        self._peak_bytes = max(self._peak_bytes, freed_bytes)
        is_quiet = freed_bytes <= self._peak_bytes * QUIET_SHARE
        if self._freed_bytes < FREED_BYTES_MIN or not (is_quiet or is_urgent):
            return False
        self._freed_bytes = self._peak_bytes = 0
        return True
