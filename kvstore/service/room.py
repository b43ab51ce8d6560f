"""How much work a lane may run at once. No I/O.

A fixed limit lets in more than can end in time, and then all of it fails. So the room follows the time that
requests take, as TCP's window does.
"""

from math import inf

SIZE_MAX = 4096  # As bytes, that is half of what a peer queues for this node before it drops replies.
BUSY_SIZE_MAX = 1024  # Once the CPU is the limit, more only crowds its caches.
GROWTH, IDLE_GROWTH = 0.5, 0.125  # In one round of requests, and at each check while a peer is silent.

# Shares of the time-out. If even the quickest request takes longer than the target, too many run.
TARGET_SHARE, TARGET_SHARE_MAX = 0.1, 0.4
IDLE_LAG_S_MAX = 0.002  # How late the timer of a node with time to spare is, on average.
LAG_WEIGHT = 0.125
DRIFT = 1.01  # Lets the least time rise, since the network or the disks may have become slower.


class Room:
    def __init__(self, timeout_s: float, size_min: int) -> None:
        self._least_target_s, self._most_target_s = TARGET_SHARE * timeout_s, TARGET_SHARE_MAX * timeout_s
        self._target_s, self._size_min = self._least_target_s, size_min
        self.size: float = size_min
        self.used = self.peak = 0
        self.was_quick = True  # The last request that succeeded.
        self._lag_s, self._is_idle = 0.0, True
        self._least_s = self._quickest_s = inf  # Of all requests, and of those since the last judgement.
        self._judged_at = self._shrunk_at = 0.0

    def note_end(self, work: int, started: float, now: float, *, has_failed: bool, is_wanted: bool) -> None:
        """`is_wanted` says whether others wait for room."""
        took_s = now - started
        if not has_failed:
            if took_s < self._least_s:
                self._least_s = took_s
                self._set_target()
            self.was_quick = took_s <= self._least_target_s
            if is_wanted and took_s <= self._target_s:
                self.size = min(SIZE_MAX if self._is_idle else BUSY_SIZE_MAX, self.size + work * GROWTH)
        elif took_s <= self._target_s:  # It may have been refused before any of its work.
            return
        if took_s < self._quickest_s and started >= self._shrunk_at:
            self._quickest_s = took_s
        if now - self._judged_at >= self._least_target_s:
            self._judge(now)

    def note_lag(self, lag_s: float, *, is_a_peer_silent: bool) -> None:
        """While others wait. The running requests of an idle node may only be waiting for that peer."""
        self._lag_s += LAG_WEIGHT * (lag_s - self._lag_s)
        self._is_idle = self._lag_s <= IDLE_LAG_S_MAX
        self._set_target()
        if is_a_peer_silent and self._is_idle and self.was_quick and self.used >= self.size:
            self.size = min(SIZE_MAX, self.size * (1 + IDLE_GROWTH))

    def _set_target(self) -> None:
        """An idle node allows for requests that are slow by nature, as on a slow network."""
        usual_s = 2 * self._least_s if self._is_idle else 0
        self._target_s = min(self._most_target_s, max(self._least_target_s, usual_s))

    def _judge(self, now: float) -> None:
        if self._target_s < self._quickest_s < inf:
            self.size, self._shrunk_at = self.size * self._target_s / self._quickest_s, now
        # Room that cheap requests have earned may be too much for the next ones.
        self.size = max(self._size_min, min(self.size, 2 * self.peak))
        self._judged_at, self._quickest_s, self.peak = now, inf, self.used
        self._least_s *= DRIFT
