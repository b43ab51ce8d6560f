"""Keeps the operations that have met a lock at their proposer, until the lock has ended.

They then run in one proposal with the change that ends it, in the order of `turn_of`, so none starves.
An older transaction has a younger one settled instead of waiting for it, so there is no deadlock.
Time only decides when to settle. Whether that commits or aborts is the ledger's to say.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from cluster.membership.mesh import Mesh
from kvstore.atomic.locks import LockIfNeeded, ResolveLock, TakeLock
from kvstore.atomic.operation import Atomic
from kvstore.model.changes import Effect, Verdict
from kvstore.model.problems import not_applied
from kvstore.model.versions import Clock, Lock

# Shares of the request time-out.
RECHECK_SHARE = 0.05  # A lock may end at another proposer, or by an overwrite.
PRECEDENCE_SHARE = 0.0075  # A younger transaction that keeps an older one waiting for longer is settled.


@dataclass(slots=True)
class _Queue:
    lock: Lock
    recheck: asyncio.TimerHandle
    operations: list[Atomic] = field(default_factory=list)
    settling: asyncio.TimerHandle | None = None
    settles_at: float = inf


class LockWaits:
    """The waiting operations of one proposer, by key."""

    def __init__(self, mesh: Mesh, timeout_s: float, on_recheck: Callable[[bytes], None]) -> None:
        self._loop, self._clock = mesh.loop, mesh.clock
        self._recheck_s, self._precedence_s = RECHECK_SHARE * timeout_s, PRECEDENCE_SHARE * timeout_s
        self._on_recheck = on_recheck
        self.settle: Callable[[bytes, Lock], None] = lambda key, lock: None
        self.queues: dict[bytes, _Queue] = {}
        self.count = 0

    def set_limit(self, operation: Atomic) -> None:
        latest = operation.deadline - 1.5 * self._recheck_s  # So that a recheck answers it in time.
        operation.waits_until = min(latest, self._loop.time() + operation.change.wait_s_max)

    def holds_up(self, operation: Atomic) -> bool:
        """Whether it has joined those that wait already, which saves it finding the lock by Paxos."""
        queue = self.queues.get(operation.key)
        if not (queue and operation.change.is_held_up_by(queue.lock)):
            return False
        self.add(operation, queue.lock)
        return True

    def add(self, operation: Atomic, lock: Lock) -> None:
        key = operation.key
        if key not in self.queues:
            self.queues[key] = _Queue(lock, self._loop.call_later(self._recheck_s, self._on_recheck, key))
        queue = self.queues[key]
        queue.lock = lock
        queue.operations.append(operation)
        self.count += 1
        if (settles_at := self._loop.time() + self._patience_left_s(operation, lock)) < queue.settles_at:
            if queue.settling:
                queue.settling.cancel()
            queue.settling, queue.settles_at = (
                self._loop.call_at(settles_at, self.settle, key, lock),
                settles_at,
            )

    def release(self, key: bytes) -> list[Atomic]:
        """Those of the key that are to run again. The others have had their time, and are answered."""
        queue, now = self.queues.pop(key), self._loop.time()
        for timer in filter(None, (queue.recheck, queue.settling)):
            timer.cancel()
        self.count -= len(queue.operations)
        for operation in queue.operations:
            if operation.waits_until <= now:
                self._loop.call_soon(_give_up, operation)
        return [it for it in queue.operations if it.waits_until > now and it.outcome is None]

    def _patience_left_s(self, operation: Atomic, lock: Lock) -> float:
        change, holder = operation.change, lock.holder
        assert holder
        is_older = isinstance(change, TakeLock) and change.holder.rank <= holder.rank
        is_older &= not isinstance(change, LockIfNeeded)  # With no other lock, it is in no deadlock.
        held_s = abs(self._clock.now_ms() - lock.taken_ms) / 1000
        return max(0, (self._precedence_s if is_older else holder.patience_ms / 1000) - held_s)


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
        operation.conclude(not_applied("a transaction holds the key, and has not ended in time", locked=True))
