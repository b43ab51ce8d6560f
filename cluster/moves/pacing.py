"""Makes transfers rest while the node serves clients: the more it serves, the longer."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

REST_PER_OPERATION_S = 0.002
SHARE_MIN = 0.1  # Of the node's time, which transfers get under any load.
WORK_S_MAX = 0.05  # Longer than any chunk takes, so that a freeze earns no long rest.


class Pacer:
    """Times the rests. It is handed a clock, because the event loop's stands still within a callback."""

    def __init__(self, clock: Callable[[], float], client_operations: Callable[[], int]) -> None:
        self._clock = clock
        self._client_operations = client_operations
        self._loop = asyncio.get_running_loop()
        self._operations_seen = 0
        self._resting_until = 0.0

    @contextmanager
    def working(self) -> Iterator[None]:
        started = self._clock()
        yield
        operations = self._client_operations()
        served, self._operations_seen = operations - self._operations_seen, operations
        work_s = min(self._clock() - started, WORK_S_MAX)
        rest_s = min(served * REST_PER_OPERATION_S, work_s / SHARE_MIN)
        self._resting_until = max(self._resting_until, self._loop.time()) + rest_s

    async def rest(self) -> None:
        if (left_s := self._resting_until - self._loop.time()) > 0:
            await asyncio.sleep(left_s)
