"""Remembers a number for each key that has been used in the last second or two."""

from collections.abc import Callable, Iterable

GENERATION_S = 1.0
GENERATION_KEYS_MAX = 20_000


class RecentKeys:
    """It may forget any key at any time, so only speed can depend on it."""

    def __init__(self, now_s: Callable[[], float]) -> None:
        self._now_s = now_s
        self._newer: dict[bytes, int] = {}
        self._older: dict[bytes, int] = {}
        self._turns_at = 0.0

    def note(self, positions: Iterable[bytes], number: int) -> None:
        self._turn()
        for position in positions:
            self._newer[position] = number

    def get(self, position: bytes) -> int | None:
        self._turn()
        return self._newer.get(position) or self._older.get(position)

    def _turn(self) -> None:
        if (now := self._now_s()) >= self._turns_at or len(self._newer) >= GENERATION_KEYS_MAX:
            self._older = self._newer if now < self._turns_at + GENERATION_S else {}
            self._newer, self._turns_at = {}, now + GENERATION_S
