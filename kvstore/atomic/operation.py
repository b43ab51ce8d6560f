"""One atomic operation, from its start to its outcome."""

from collections.abc import Callable
from typing import NamedTuple

from kvstore.model.changes import Change, Effect, Look
from kvstore.model.problems import Problem, maybe_applied
from kvstore.model.versions import Lock
from kvstore.replication.operations import Operation
from kvstore.replication.quorum import Quorum

KEYS_AT_ONCE = 32  # For work on many keys, since Paxos brings their values into memory.


class CommitProposal(Look):
    """Commits what the key's proposal may have chosen, and ends only once a majority has that."""

    returns_the_value = False

    def is_held_up_by(self, lock: Lock) -> bool:
        return False


class FirstTry(NamedTuple):
    """A proposal that lost at another node. A rival may have adopted it all the same."""

    ballot: int
    effect: Effect


class Atomic(Operation[Effect]):
    """One client's change of one key."""

    __slots__ = ("change", "first_try", "hand_over", "waits_until")

    waits_until: float  # For locks. Its proposer sets it.

    def __init__(self, key: bytes, quorum: Quorum, deadline: float, change: Change) -> None:
        Operation.__init__(self, key, quorum, deadline)
        self.change = change
        # If this is set, its proposer tries once, and calls this if it meets a rival or a lock.
        self.hand_over: Callable[[Atomic], None] | None = None
        self.first_try: FirstTry | None = None  # Until it is known whether that took effect.

    def conclude(self, outcome: Effect | Problem) -> None:
        if self.first_try and self.first_try.effect.has_written and isinstance(outcome, Problem):
            outcome = maybe_applied(outcome.cause, **outcome.facts)
        Operation.conclude(self, outcome)
