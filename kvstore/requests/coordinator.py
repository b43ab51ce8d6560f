"""Serves any key on any node. Operations of one loop tick that share their owners travel together."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

from cluster.placement.ring import cell_at, position_of
from cluster.tasks import Tasks
from kvstore.model.problems import NotReady, Problem, QuorumFailed
from kvstore.requests.quorum import Placement, Placements, Quorum, shortfall
from kvstore.requests.rounds import Audience, Links, Superseded
from kvstore.stats import Stats

GROUP_OPERATIONS = 500
GROUP_BYTES = 1 << 20

# A round costs as much as a dozen operations in it. So while this many groups run, new operations
# gather until one ends, but no longer than this.
GROUPS_BUSY = 2
GATHER_S = 0.005

Result = TypeVar("Result")


class Operation(Generic[Result]):
    __slots__ = ("cell", "outcome", "position", "quorum", "size")

    outcome: asyncio.Future[Result | Problem]

    def __init__(self, key: bytes, quorum: Quorum, size: int = 0) -> None:
        self.position = position = position_of(key)
        self.cell = cell_at(position)
        self.quorum = quorum
        self.size = size

    def conclude(self, outcome: Result | Problem) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


Op = TypeVar("Op", bound=Operation[Any])


class Coordinator(Generic[Op]):
    """Groups operations for `serve`, and submits again whichever it leaves without an outcome.

    The work belongs to the node, so a client that hangs up cancels none of it.
    """

    def __init__(
        self,
        serve: Callable[[Audience, list[Op]], Coroutine[Any, Any, None]],
        links: Links,
        tasks: Tasks,
        stats: Stats,
        timeout_s: float,
    ) -> None:
        self._serve = serve
        self._links = links
        self._loop = links.loop
        self._tasks = tasks
        self._stats = stats
        self._timeout_s = timeout_s
        self._queue: list[Op] = []
        self._queue_deadline = 0.0
        self._groups_running = 0
        self._gathering: asyncio.TimerHandle | None = None
        self._placements = Placements(links.membership.topology, links.membership.me.id)

    def submit(self, operation: Op) -> Op:
        """Start an operation. Its `outcome` ends within the request time-out."""
        operation.outcome = self._loop.create_future()
        if not self._queue:
            self._queue_deadline = self._loop.time() + self._timeout_s
            if self._groups_running < GROUPS_BUSY:
                self._loop.call_soon(self._flush)
            else:
                self._gathering = self._loop.call_later(GATHER_S, self._flush)
        self._queue.append(operation)
        return operation

    def _flush(self) -> None:
        operations, self._queue, self._gathering = self._queue, [], None
        self._stats.operations += len(operations)
        self._dispatch(operations, self._queue_deadline)

    def _dispatch(self, operations: list[Op], deadline: float) -> None:
        membership = self._links.membership
        if obstacle := membership.why_not_ready():
            self._fail(operations, NotReady(obstacle))
            return
        if self._placements.topology is not membership.topology:
            self._placements = Placements(membership.topology, membership.me.id)
        placement_at = self._placements.at
        groups: dict[tuple[Placement, Quorum], list[Op]] = defaultdict(list)
        for operation in operations:
            groups[placement_at(operation.cell), operation.quorum].append(operation)
        for (placement, quorum), group in groups.items():
            for part in self._by_stand_ins(placement, quorum, group):
                for batch in _bounded(part):
                    self._groups_running += 1
                    self._tasks.spawn(self._run(Audience(placement, batch[0].cell, quorum, deadline), batch))

    def _by_stand_ins(self, placement: Placement, quorum: Quorum, group: list[Op]) -> list[list[Op]]:
        """Keys with the same owners can have different stand-ins, which matters once owners are missing."""
        if len(group) == 1 or not shortfall(
            placement.needs(quorum), [*filter(self._links.responsive, placement.owners)]
        ):
            return [group]
        parts: dict[object, list[Op]] = defaultdict(list)
        for operation in group:
            parts[placement.stand_ins(operation.cell)].append(operation)
        return list(parts.values())

    async def _run(self, audience: Audience, operations: list[Op]) -> None:
        try:
            await self._serve(audience, operations)
        except Superseded:
            pass
        except Problem as problem:
            self._fail(operations, problem)
        except BaseException:
            self._fail(operations, NotReady("the node is stopping, or failed; try another"))
            raise
        finally:
            self._groups_running -= 1
        if self._gathering and self._groups_running < GROUPS_BUSY:
            self._gathering.cancel()
            self._flush()
        if unfinished := [operation for operation in operations if not operation.outcome.done()]:
            self._dispatch(unfinished, audience.deadline)

    def _fail(self, operations: Sequence[Op], problem: Problem) -> None:
        for operation in operations:
            self._stats.quorum_failures += isinstance(problem, QuorumFailed) and not operation.outcome.done()
            operation.conclude(problem.with_traceback(None))


def _bounded(operations: list[Op]) -> list[list[Op]]:
    batches = []
    first = size = 0
    for index, operation in enumerate(operations, 1):
        size += operation.size
        if size >= GROUP_BYTES or index - first >= GROUP_OPERATIONS or index == len(operations):
            batches.append(operations[first:index])
            first, size = index, 0
    return batches
