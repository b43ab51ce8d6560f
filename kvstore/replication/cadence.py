"""Says when a step's next round starts.

A round costs about as much for one key as for twenty. So under load, operations go in waves, as writes
do to a sync: new ones gather until the last wave has ended, and until most of its clients are back with
their next request. A wave of few operations holds up nobody, nor does any while an earlier one is stalled.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Protocol

WAVE_MIN = 4  # Fewer operations than this hold up nobody.
GATHER_S_MAX = 0.02
FOLLOW_S_MAX = 0.01
STALLED_S = 0.1
RETURNING_SHARE = 0.75
LINGER_SHARE = 0.5  # Of the last wave's time.
LINGER_S_MAX = 0.005


@dataclass(slots=True)
class Wave:
    on_ended: Callable[["Wave"], None]
    size: int = 0
    left: int = 0  # Those of its operations that have not ended.
    followed: int = 0  # Those that have come to their next round.
    began: float = inf
    holds_others: bool = False

    def leave(self) -> None:
        self.left -= 1
        if not self.left:
            self.on_ended(self)


class WaveMember(Protocol):
    """What a cadence needs of an operation."""

    wave: Wave | None


class Cadence(ABC):
    def __init__(self, loop: asyncio.AbstractEventLoop, start: Callable[[], None]) -> None:
        self._loop = loop
        self._start = start
        self._timer: asyncio.TimerHandle | None = None
        self._is_due = False

    @abstractmethod
    def add(self, operation: WaveMember) -> None:
        """Note that one more operation waits for the next round."""

    def _begin_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._begin)

    def _begin_at(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(when, self._begin_soon)

    def _begin(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._is_due = None, False
        self._start()


class FirstRoundCadence(Cadence):
    """Gathers new operations into waves, and starts each wave's first round."""

    def __init__(self, loop: asyncio.AbstractEventLoop, start: Callable[[], None]) -> None:
        super().__init__(loop, start)
        self._next = Wave(self._on_ended)
        self._last = self._oldest = Wave(self._on_ended)
        self._enough = 0.0  # With this many gathered, the next wave starts.
        self._hold_until = 0.0

    def add(self, operation: WaveMember) -> None:
        if operation.wave:
            operation.wave.leave()
        wave = operation.wave = self._next
        wave.size += 1
        wave.left += 1
        if self._is_due:
            return
        if wave.size >= self._enough or (not self._timer and self._loop.time() >= self._hold_until):
            self._begin_soon()
        elif not self._timer:
            self._begin_at(self._hold_until)

    def _on_ended(self, wave: Wave) -> None:
        if wave is self._last and wave.holds_others:
            now = self._loop.time()
            self._enough = self._next.size + wave.size * RETURNING_SHARE
            self._hold_until = now + min(LINGER_S_MAX, LINGER_SHARE * (now - wave.began))
            if self._timer:
                self._begin_at(self._hold_until)

    def _begin(self) -> None:
        wave = self._last = self._next
        self._next, wave.began = Wave(self._on_ended), self._loop.time()
        if not self._oldest.left:
            self._oldest = wave
        wave.holds_others = wave.size >= WAVE_MIN and wave.began - self._oldest.began < STALLED_S
        self._enough, self._hold_until = inf if wave.holds_others else 0, wave.began + GATHER_S_MAX
        super()._begin()


class LaterRoundCadence(Cadence):
    """Starts a wave's later round all together, though the round before ends peer by peer."""

    def add(self, operation: WaveMember) -> None:
        if wave := operation.wave:
            wave.followed += 1
        if not (wave and wave.holds_others and wave.followed < wave.left):
            if wave:
                wave.followed = 0  # For a round after this one.
            self._begin_soon()
        elif not self._timer:
            self._begin_at(self._loop.time() + FOLLOW_S_MAX)
