"""Paces the requests of one kind whose answers have lately been large.

The size of an answer is known only once it is in memory, which is too late to refuse it. So the budget
expects each to be like the recent ones, and lets as many be fetched at once as fit.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from kvstore.model.problems import Overloaded

FETCH_BYTES_MAX = 16 << 20  # Half of what a peer queues for this node before it drops replies.
FADE = 0.875  # Each answer leaves this much of the expectation that a larger one raised.
TRICKLE_S = 0.05  # One more gets in this often, so that stuck requests cannot shut out the rest.


@dataclass(slots=True)
class Fetched:
    """The bytes that a request brought into memory."""

    size: int = 0


class FetchBudget:
    """Counts the requests that are fetching, and holds further ones back for up to `patience_s`."""

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._inside = 0
        self._expected_bytes = 0.0
        self._waiting: deque[tuple[asyncio.Future[bool], float]] = deque()  # Each with its deadline.
        self._trickling = False

    @asynccontextmanager
    async def place(self) -> AsyncIterator[Fetched]:
        if not self.enter():
            await self.wait()
        fetched = Fetched()
        try:
            yield fetched
        finally:
            self.leave(fetched.size)

    def enter(self) -> bool:
        """Take a place if one is free. Otherwise the caller can `wait` for one."""
        if self._inside * self._expected_bytes >= FETCH_BYTES_MAX:
            return False
        self._inside += 1
        return True

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        self._waiting.append((turn, loop.time() + self._patience_s))
        if not self._trickling:
            self._trickling = True
            loop.call_later(TRICKLE_S, self._trickle)
        if not await turn:
            raise Overloaded("the node is fetching as many large values as it can; try again shortly")

    def leave(self, answer_bytes: int) -> None:
        self._inside -= 1
        faded = self._expected_bytes * FADE
        self._expected_bytes = answer_bytes if answer_bytes > faded else faded
        while self._waiting and self.enter():
            self._end_wait(admitted=True)

    def _trickle(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting and self._waiting[0][1] <= loop.time():
            self._end_wait(admitted=False)
        self._trickling = bool(self._waiting)
        if self._trickling:
            self._inside += 1
            self._end_wait(admitted=True)
            loop.call_later(TRICKLE_S, self._trickle)

    def _end_wait(self, *, admitted: bool) -> None:
        turn, _ = self._waiting.popleft()
        if not turn.cancelled():  # Only a node that is stopping cancels requests.
            turn.set_result(admitted)
