"""Decides whether a request may start, before any of its work is done.

A limit on counts or bytes lets in more than can end in time, and then all of it fails. So both kinds of
request are admitted by delay, as CoDel does. They have separate room, so neither shuts the other out.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from kvstore.model.problems import overloaded

INTERVAL_S = 0.1
TARGET_S = 0.2  # A delay that even the quickest request of an interval has is a standing queue.
SMALL_RUNNING_MIN, SMALL_RUNNING_MAX = 256, 8192

# Work is counted in operations. This many bytes cost about as much as one.
BYTES_PER_OPERATION = 4 << 10
SMALL_WORK_MAX = 16
SMALL_BYTES_MAX = SMALL_WORK_MAX * BYTES_PER_OPERATION
LARGE_WORK_MAX = 2100  # Running at once: two full batches, or two values of 4 MiB.
LARGE_WAITING_MAX = 256
LARGE_PATIENCE_S = 1.0
TURN_S = 1.0  # After this a request stops counting, so that one with an unreachable key delays no other.
RECHECK_S = 0.02


class SmallRequests:
    """Limits how many run at once, but only while a queue stands. Reads and writes each have one."""

    def __init__(self) -> None:
        self.running = 0
        self.limit = SMALL_RUNNING_MAX
        self._interval_began = 0.0
        self._ended = 0
        self._quickest_s = float("inf")

    def leave(self, took_s: float, now: float) -> None:
        self.running -= 1
        self._ended += 1
        if took_s < self._quickest_s:
            self._quickest_s = took_s
        if now - self._interval_began >= INTERVAL_S:
            if self._quickest_s > TARGET_S:  # As many as end within the target, at the present rate.
                self.limit = int(self._ended * TARGET_S / (now - self._interval_began))
            else:
                self.limit += self.limit // 8
            self.limit = max(SMALL_RUNNING_MIN, min(SMALL_RUNNING_MAX, self.limit))
            self._interval_began, self._ended, self._quickest_s = now, 0, float("inf")


@dataclass(slots=True, eq=False)
class _Turn:
    work: int
    asked_at: float
    granted: asyncio.Future[None]
    counts: bool = False


class LargeRequests:
    """Batches, imports and large values take turns, in the order of their coming."""

    def __init__(self, is_behind: Callable[[], bool]) -> None:
        self._is_behind = is_behind
        self._loop = asyncio.get_running_loop()
        self._work = 0
        self._waiting: deque[_Turn] = deque()
        self._recheck: asyncio.TimerHandle | None = None

    def check_room(self) -> None:
        """Ask before reading a large request. It is refused while a queue stands."""
        waiting = self._waiting
        if waiting and (
            self._loop.time() - waiting[0].asked_at > TARGET_S or len(waiting) >= LARGE_WAITING_MAX
        ):
            raise overloaded()

    @asynccontextmanager
    async def turn(self, operations: int, size: int) -> AsyncIterator[None]:
        """Raises `Overloaded` if it does not come in time. Little work needs none."""
        work = operations + size // BYTES_PER_OPERATION
        if work <= SMALL_WORK_MAX + 1:
            yield
            return
        turn = _Turn(work, self._loop.time(), self._loop.create_future())
        self._waiting.append(turn)
        self._grant()
        timer = None
        try:
            if not turn.counts:
                await asyncio.wait([turn.granted], timeout=LARGE_PATIENCE_S)
            if not turn.counts:
                raise overloaded()
            timer = self._loop.call_later(TURN_S, self._end, turn)
            yield
        finally:
            if timer:
                timer.cancel()
            self._end(turn)

    def _end(self, turn: _Turn) -> None:
        if turn.counts:
            turn.counts = False
            self._work -= turn.work
        elif not turn.granted.done():
            self._waiting.remove(turn)
        self._grant()

    def _grant(self) -> None:
        while self._waiting and (not self._work or self._work + self._waiting[0].work <= LARGE_WORK_MAX):
            # Were the disk or the links to fall further behind, they would refuse what has been admitted.
            if self._is_behind():
                if self._recheck:
                    self._recheck.cancel()
                self._recheck = self._loop.call_later(RECHECK_S, self._grant)
                return
            turn = self._waiting.popleft()
            turn.counts = True
            self._work += turn.work
            turn.granted.set_result(None)
