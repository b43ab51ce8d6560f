"""One request for one key, from its start to its outcome."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

from cluster.placement.ring import cell_at, key_at, position_of
from kvstore.model.problems import Problem
from kvstore.replication.cadence import Wave
from kvstore.replication.quorum import Quorum

Result = TypeVar("Result")


class Operation(Generic[Result]):
    """A request that the node owns, so a client that hangs up cancels nothing. It ends by its deadline."""

    __slots__ = ("cell", "deadline", "followers", "on_done", "outcome", "position", "quorum", "size", "wave")

    def __init__(self, key: bytes, quorum: Quorum, deadline: float, size: int = 0) -> None:
        self.position = position = position_of(key)
        self.cell = cell_at(position)
        self.quorum = quorum
        self.deadline = deadline
        self.size = size  # The bytes that it sends.
        self.wave: Wave | None = None
        self.outcome: Result | Problem | None = None
        self.followers: tuple[Operation[Result], ...] = ()  # They get the same outcome.
        # It is set after the start, so nothing may conclude an operation in the tick that starts it.
        self.on_done: Callable[[Result | Problem], None] | None = None

    @property
    def key(self) -> bytes:
        return key_at(self.position)

    def conclude(self, outcome: Result | Problem) -> None:
        if self.outcome is None:
            self.outcome = outcome
            if wave := self.wave:
                self.wave = None
                wave.leave()
            for follower in self.followers:  # Each by itself, so that no caller's failure leaves one waiting.
                asyncio.get_running_loop().call_soon(follower.conclude, outcome)
            if on_done := self.on_done:
                self.on_done = None
                on_done(outcome)

    def leave_its_wave(self) -> None:
        """Hold up no other operation while this one waits."""
        if wave := self.wave:
            self.wave = None
            wave.leave()

    async def ended(self) -> Result | Problem:
        if self.outcome is not None:
            return self.outcome
        end: asyncio.Future[Result | Problem] = asyncio.get_running_loop().create_future()
        self.on_done = lambda outcome: None if end.done() else end.set_result(outcome)
        return await end

    async def result(self) -> Result:
        """Wait for the outcome, and raise it if it is a problem."""
        outcome = await self.ended()
        if isinstance(outcome, Problem):
            raise outcome.copy()
        return outcome
