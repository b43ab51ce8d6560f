"""What the holder of a lock knows of it."""

import mmap

from kvstore.system.uptime import uptime_s

RENEW_S_MIN = 0.2


class Lease:
    """A held lock. `token` rises with every grant of the lock, so pass it to whatever the lock guards."""

    def __init__(self, token: int, valid_until: float, key: str, etag: str) -> None:
        self.token = token
        self._key, self._etag = key, etag  # The lock is held for as long as its key has this ETag.
        # In shared memory, so that a forked child sees the renewals and the release.
        self._valid_until = memoryview(mmap.mmap(-1, 8)).cast("d")
        self._valid_until[0] = valid_until
        self._has_ended = False

    @property
    def lost(self) -> bool:
        """Whether the lock is gone. It turns true before another can be granted the lock, and stays so."""
        return not self.remaining_s

    @property
    def remaining_s(self) -> float:
        """The seconds until it is lost, unless it is renewed."""
        seconds = self._valid_until[0] - uptime_s()
        if seconds <= 0:
            self._has_ended = True
        return 0 if self._has_ended else seconds

    @property
    def _renew_in_s(self) -> float:
        """After a renewal has failed, the next ones follow ever sooner."""
        return max(self.remaining_s / 4, RENEW_S_MIN)

    def _extend(self, valid_until: float) -> None:
        if not self.lost:
            self._valid_until[0] = valid_until

    def _end(self) -> None:
        self._has_ended, self._valid_until[0] = True, 0
