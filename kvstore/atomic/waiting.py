"""Keeps the operations that have met a lock at their proposer, until the lock has ended.

They then run in one proposal with the change that ends it, in the order of `turn_of`, so none starves.
An older transaction has a younger one settled instead of waiting for it, so there is no deadlock.
Time only decides when to settle. Whether that commits or aborts is the ledger's to say.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from cluster.membership.mesh import Mesh
from kvstore.atomic.locks import ResolveLock, TakeLock
from kvstore.atomic.operation import Atomic
from kvstore.model.changes import Effect, Verdict
from kvstore.model.problems import not_applied
from kvstore.model.versions import Clock, Lock

RECHECK_SHARE = 0.025  # Of the request time-out. A lock may end at another proposer, or by an overwrite.


@dataclass(slots=True)
class _Queue:
    lock: Lock
    recheck: asyncio.TimerHandle
    operations: list[Atomic] = field(default_factory=list)


class LockWaits:
    """The waiting operations of one proposer, by key."""

    def __init__(self, mesh: Mesh, timeout_s: float, on_recheck: Callable[[bytes], None]) -> None:
        self._loop, self._clock = mesh.loop, mesh.clock
        self._recheck_s = RECHECK_SHARE * timeout_s
        self._on_recheck = on_recheck
        self.settle: Callable[[bytes, Lock], None] = lambda key, lock: None
        self.queues: dict[bytes, _Queue] = {}
        self.count = 0

    def set_limit(self, operation: Atomic) -> None:
        latest = operation.deadline - 2 * self._recheck_s
        operation.waits_until = min(latest, self._loop.time() + operation.change.wait_s_max)

    def holds_up(self, operation: Atomic) -> bool:
        """Whether it has joined those that wait already, which saves it finding the lock by Paxos."""
        queue = self.queues.get(operation.key)
        if not (queue and operation.change.is_held_up_by(queue.lock)):
            return False
        queue.operations.append(operation)
        self.count += 1
        return True

    def add(self, operation: Atomic, lock: Lock) -> None:
        key = operation.key
        if key not in self.queues:
            self.queues[key] = _Queue(lock, self._loop.call_later(self._recheck_s, self._on_recheck, key))
        self.queues[key].lock = lock
        self.queues[key].operations.append(operation)
        self.count += 1
        if self._has_waited_enough(operation, lock):
            self.settle(key, lock)

    def release(self, key: bytes) -> list[Atomic]:
        """Those of the key that are to run again. The others have had their time, and are answered."""
        queue, now = self.queues.pop(key), self._loop.time()
        queue.recheck.cancel()
        self.count -= len(queue.operations)
        for operation in queue.operations:
            if operation.waits_until <= now:
                self._loop.call_soon(_give_up, operation)
        return [it for it in queue.operations if it.waits_until > now and it.outcome is None]

    def _has_waited_enough(self, operation: Atomic, lock: Lock) -> bool:
        change, holder = operation.change, lock.holder
        assert holder
        is_older = isinstance(change, TakeLock) and change.holder.rank <= holder.rank
        held_ms = abs(self._clock.now_ms() - lock.taken_ms)
        return held_ms >= (1000 * self._recheck_s if is_older else holder.patience_ms)


def turn_of(operation: Atomic) -> tuple[int, ...]:
    """The end of a lock comes first, then all that takes none, and then transactions by their age."""
    change = operation.change
    if isinstance(change, TakeLock):
        return 2, *change.holder.rank
    return (0,) if isinstance(change, ResolveLock) else (1,)


def _give_up(operation: Atomic) -> None:
    if isinstance(operation.change, TakeLock):
        operation.conclude(Effect(Clock(), [], Verdict.LOCKED))
    else:
        operation.conclude(not_applied("a transaction holds the key, and could not be settled in time"))
