"""Notices that this process has stood still. The requests that it reads next may be of any age.

Their SDKs may have repeated them elsewhere long ago, and the receipts of that may have gone with their table.
"""

from collections.abc import Callable
from math import inf

from kvstore.model.problems import not_applied

TICK_S = 1.0
PAUSE_S = 3.0
CATCHING_UP_S = 1.0  # For reading what has waited in the sockets.


class Pauses:
    def __init__(self, now_s: Callable[[], float], loop_time: Callable[[], float]) -> None:
        """`now_s` must also count a suspend."""
        self._now_s, self._loop_time = now_s, loop_time
        self._seen_s, self._caught_up_at = inf, -inf

    async def tick(self) -> None:
        self._look()

    def check_none_is_recent(self) -> None:
        self._look()
        if self._loop_time() < self._caught_up_at:
            raise not_applied("this node has just stood still, so it cannot tell how old the request is")

    def _look(self) -> None:
        before_s, self._seen_s = self._seen_s, self._now_s()
        if self._seen_s - before_s > PAUSE_S:
            self._caught_up_at = self._loop_time() + CATCHING_UP_S
