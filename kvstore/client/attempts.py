"""Keeps an attempt that was given up from taking effect after its call has returned. No I/O.

Each attempt tells the node the last stamp that it may get, and the next one is stamped above that. The
cluster's time only sets those limits. If it is wrong, a node refuses the attempt and names the stamp.
"""

import secrets
import time

from kvstore.client.errors import Error
from kvstore.client.steps import Pause, Reply, Request
from kvstore.system.uptime import uptime_s

SECOND = 10**6  # Stamps are microseconds.
WINDOW_S, PAGE_WINDOW_S, WINDOW_S_MAX = 1.0, 8.0, 300.0  # For an attempt to arrive and be stamped.
LIMIT_STEP = SECOND // 4  # Limits are rounded up, so that a node need not parse every request's headers anew.
SLOW_BYTES_PER_S = 1 << 20
CLOCK_MAX_AGE_S = 60.0
CLOCK_MARGIN_S = 0.5  # Nodes may differ by this much in the time that they agree on.
NUMBER_MAX = 99


class ClusterClock:
    """Estimates the cluster's time from the last answer that gave it, and until then from this machine."""

    def __init__(self) -> None:
        self._offset_s = time.time() - uptime_s()
        self._stale_at = 0.0

    @property
    def is_stale(self) -> bool:
        return uptime_s() >= self._stale_at

    def now(self) -> int:
        return int((uptime_s() + self._offset_s) * SECOND)

    def learn(self, reply: Reply) -> None:
        text = reply.headers.get("kv-time", "")
        if text.isascii() and text.isdigit() and len(text) < 19:
            self._offset_s = int(text) / SECOND - uptime_s()
        self._stale_at = uptime_s() + CLOCK_MAX_AGE_S

    def mark_stale(self) -> None:
        self._stale_at = 0.0


class Attempts:
    """Numbers the attempts of one call, and sets the range of stamps that each may get."""

    def __init__(self) -> None:
        self.in_doubt = 0  # How many have failed and may have taken effect, or may still.
        self._until = self._after = self._least = 0
        self._window_factor = 1
        self._call = ""

    def prepare_next(self, request: Request, clock: ClusterClock) -> Request:
        """Returns the request with the `KV-Attempt` header of its next attempt."""
        sending_s = len(request.body or b"") / SLOW_BYTES_PER_S
        window_s = (PAGE_WINDOW_S if request.is_slow else WINDOW_S) + sending_s
        starts = max(clock.now(), self._least, self._after)
        ends = starts + min(window_s * self._window_factor, WINDOW_S_MAX) * SECOND
        self._until = (int(ends) // LIMIT_STEP + 1) * LIMIT_STEP
        text = f"until={self._until}, after={self._after}" if self._after else f"until={self._until}"
        if request.method == "POST" or "KV-Context" in request.headers:
            self._call = self._call or secrets.token_hex(8)
            text += f", call={self._call}, number={self.in_doubt}"
        return request._replace(headers={**request.headers, "KV-Attempt": text})

    def note_doubt(self, *, has_id: bool = False) -> None:
        """Records that the last attempt may have taken effect, or may still."""
        if has_id:  # The next is then only a repeat, which need not outrank it.
            self.in_doubt = 1
        else:
            self._after = self._until
            self.in_doubt += 1

    def note_refusal(self, late: Error) -> None:
        """Records a `late_attempt`: it took too long, or the key's stamps are ahead of the clock."""
        self._least = max(self._least, late.facts.get("stamp", 0))
        self._window_factor *= 2

    @property
    def are_used_up(self) -> bool:
        return self.in_doubt > NUMBER_MAX

    def pause_until_earlier_ones_expire(self, request: Request, clock: ClusterClock) -> Pause | None:
        """An earlier attempt of a page may touch other keys than the last did, so the call waits it out.

        A later write that is sloppy, and so goes by the clock, then also lies above the last attempt.
        """
        left_s = (self._after - clock.now()) / SECOND + (CLOCK_MARGIN_S if request.is_slow else 0)
        return Pause(min(left_s, WINDOW_S_MAX)) if left_s > 0 else None
