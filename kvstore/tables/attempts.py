"""Tries a write again while its outcome is in doubt. Its receipt makes that safe."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from kvstore.model.problems import AnswerForgotten, Problem, TableNotFound
from kvstore.tables.data.receipts import Attempt
from kvstore.tables.registers import Registers
from kvstore.transactions.coordinator import is_in_doubt

TRIES_MAX = 3

T = TypeVar("T")


async def until_known(
    registers: Registers, attempt: Attempt | None, write: Callable[[Attempt | None], Awaitable[T]]
) -> T:
    """Once a try has been left in doubt, no later failure may claim that nothing was changed."""
    deadline, doubts = registers.deadline(), list[Problem]()
    while True:
        try:
            return await write(attempt)
        except (AnswerForgotten, TableNotFound):
            raise
        except Problem as problem:
            if not is_in_doubt(problem):
                raise (doubts[0] if doubts else problem) from None
            doubts.append(problem)
        if not attempt or len(doubts) >= TRIES_MAX or registers.mesh.loop.time() >= deadline:
            raise doubts[0]
        attempt = replace(attempt, is_repeat=True, now_ms=max(attempt.now_ms, registers.mesh.clock.now_ms()))
