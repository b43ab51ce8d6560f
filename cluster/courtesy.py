"""Keeps transfers to a small share of a node's time while it serves clients."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SHARE = 0.2
WORK_S_MAX = 0.05  # Longer than any chunk takes, so that a freeze or a clock jump earns no long rest.


class Courtesy:
    """It reads the wall clock, because the event loop's stands still within a callback."""

    def __init__(self, wall_clock: Callable[[], float], client_operations: Callable[[], int]) -> None:
        self._wall_clock = wall_clock
        self._client_operations = client_operations
        self._loop = asyncio.get_running_loop()
        self._operations_seen = 0
        self._resting_until = 0.0

    @contextmanager
    def working(self) -> Iterator[None]:
        started = self._wall_clock()
        yield
        operations = self._client_operations()
        if operations != self._operations_seen:
            self._operations_seen = operations
            work_s = min(max(0, self._wall_clock() - started), WORK_S_MAX)
            self._resting_until = max(self._resting_until, self._loop.time()) + work_s / SHARE

    async def rest(self) -> None:
        if (left_s := self._resting_until - self._loop.time()) > 0:
            await asyncio.sleep(left_s)
