"""Lets the long polls of one key share their reads, since a change wakes them all at once."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field

from kvstore.fronts.http.answers import Answer, problem_answer
from kvstore.model.problems import Problem


@dataclass(slots=True)
class _Group:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    callers: int = 0
    reads_started: int = 0
    answer: Answer | None = None
    answered_by: int = 0  # The number of the read that gave `answer`.


class SharedReads:
    def __init__(self) -> None:
        self._groups: dict[Hashable, _Group] = {}

    async def answer(self, request: Hashable, read: Callable[[], Awaitable[Answer]]) -> Answer:
        """Run `read`, or take the answer that an equal request got.

        Only a read that started after this call counts, as an earlier one could miss an acknowledged write.
        """
        group = self._groups.setdefault(request, _Group())
        started_before = group.reads_started
        group.callers += 1
        try:
            async with group.lock:
                if group.answer is None or group.answered_by <= started_before:
                    group.reads_started += 1
                    try:
                        group.answer = await read()
                    except Problem as problem:  # Shared too, or each caller would wait out its own failure.
                        group.answer = problem_answer(problem)
                    group.answered_by = group.reads_started
                return group.answer
        finally:
            group.callers -= 1
            if not group.callers:
                del self._groups[request]
