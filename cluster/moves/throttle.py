"""A token bucket that is paid after the fact, so that a record of any size gets through."""

import asyncio
from collections.abc import Callable

BURST_S = 0.2
RECHECK_S = 0.1  # How soon a changed rate takes effect.
CHUNKS_PER_S = 40
CHUNK_BYTES_MAX = 128 << 10  # A source serves no client while it reads a chunk.


class Throttle:
    def __init__(self, rate: Callable[[], int]) -> None:
        self.rate = rate
        self.bytes_transferred = 0
        self._loop = asyncio.get_running_loop()
        self._credit = 0.0
        self._refilled_at = self._loop.time()

    def chunk_bytes(self) -> int:
        return min(CHUNK_BYTES_MAX, self.rate() // CHUNKS_PER_S + 1)

    def pay(self, size: int) -> None:
        self._refill()
        self._credit -= size
        self.bytes_transferred += size

    async def wait(self) -> None:
        self._refill()
        while self._credit < 0:
            await asyncio.sleep(min(RECHECK_S, 0.001 - self._credit / self.rate()))
            self._refill()

    def _refill(self) -> None:
        now, rate = self._loop.time(), self.rate()
        self._credit = min(rate * BURST_S, self._credit + (now - self._refilled_at) * rate)
        self._refilled_at = now
