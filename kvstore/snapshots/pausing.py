"""Holds back this member's replies about data, from its checkpoint until all others have theirs.

It goes on storing meanwhile. But nothing that its checkpoint lacks is acknowledged, or shown to a reader.
"""

import asyncio
from collections.abc import Callable

from cluster.rpc.peers import Peers
from kvstore.model.stats import Stats

PAUSE_S_MAX = 0.8
PAUSE_SHARE_MAX = 0.4  # Of the time-out of requests, so that they outlast it.
REPLIES_MAX = 20_000

_Send = Callable[[object], None]


def longest_pause_s(request_timeout_s: float) -> float:
    return min(PAUSE_S_MAX, PAUSE_SHARE_MAX * request_timeout_s)


class Pause:
    """Snapshots that overlap share one pause, and its limit."""

    def __init__(self, peers: Peers, stats: Stats, request_timeout_s: float) -> None:
        self._peers, self._stats, self._limit_s = peers, stats, longest_pause_s(request_timeout_s)
        self._loop = asyncio.get_running_loop()
        self._holders: set[int] = set()
        self._replies: list[tuple[_Send, object]] = []
        self._timer: asyncio.Handle | None = None
        self._began = 0.0

    def begin(self, holder: int) -> None:
        if not self._holders:
            self._peers.withhold, self._began = self._withhold, self._loop.time()
            self._timer = self._loop.call_soon(self._start_timer)  # The loop's clock has stood still.
        self._holders.add(holder)

    def end(self, holder: int) -> bool:
        """Whether the pause has lasted from this holder's `begin` until now."""
        if holder not in self._holders:
            return False
        self._holders.remove(holder)
        if not self._holders:
            self._go_on()
        return True

    def _start_timer(self) -> None:
        self._timer = self._loop.call_later(self._limit_s, self._go_on)

    def _withhold(self, send: _Send, reply: object) -> None:
        self._replies.append((send, reply))
        if not self._holders or len(self._replies) >= REPLIES_MAX:
            self._go_on()

    def _go_on(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._stats.snapshot_pause_s += self._loop.time() - self._began
        self._peers.withhold = self._timer = None
        self._holders.clear()
        replies, self._replies = self._replies, []
        for send, reply in replies:
            send(reply)
