"""Makes background work rest while the node serves clients: the more it serves, the longer."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

REST_PER_OPERATION_S = 0.002
SHARE_MIN = 0.1  # Of the node's time, which the work gets under any load.
WORK_S_MAX = 0.05  # Longer than any chunk takes, so that a freeze earns no long rest.
REST_S_MAX = 1.0  # However many jobs share the pacer.


class Pacer:
    """Times the rests. It is handed a clock, because the event loop's stands still within a callback."""

    def __init__(
        self,
        clock: Callable[[], float],
        client_operations: Callable[[], int],
        rest_per_operation_s: float = REST_PER_OPERATION_S,
    ) -> None:
        self._rest_per_operation_s = rest_per_operation_s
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
        rest_s = min(served * self._rest_per_operation_s, work_s / SHARE_MIN)
        now = self._loop.time()
        self._resting_until = min(max(self._resting_until, now) + rest_s, now + REST_S_MAX)

    async def rest(self) -> None:
        if (left_s := self._resting_until - self._loop.time()) > 0:
            await asyncio.sleep(left_s)
