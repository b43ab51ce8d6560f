"""What a coordinator is asked, and what it answers."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from kvstore.model.changes import Change, Effect
from kvstore.replication.quorum import LINEARIZABLE, Quorum


class Turn(NamedTuple):
    """Ties together the requests of a client that reads, computes and commits, once it has lost a race."""

    run: int
    age_ms: int  # It goes before transactions that are younger.
    keeps_locks: bool  # For the next request of the run. They are settled like any lock that is left behind.


class Transaction(NamedTuple):
    """Changes of distinct keys, which have been checked against the limits and the grant."""

    changes: dict[bytes, Change]
    quorum: Quorum = LINEARIZABLE  # That its locks and its commit must reach.
    ledger: bytes = b""  # The key that its request id names, if it has one.
    fingerprint: bytes = b""  # Of its request, if that has an id.
    rerun: Turn | None = None
    window_ms: int = 0  # For how long its id is known, if that is not the node's setting.
    records_a_refusal: bool = True  # If not, its id may be used again after one.
    # Runs in each attempt once the effects are certain and the keys are locked. A `Problem` aborts.
    before_deciding: Callable[[Mapping[bytes, Effect]], Awaitable[None]] | None = None


class Decision(NamedTuple):
    """The effect of each change. If any is refused, none has taken effect."""

    effects: list[Effect]
    is_replayed: bool = False
    is_name_taken: bool = False  # Whether it was refused because its name may commit only once.

    @property
    def is_refused(self) -> bool:
        return self.is_name_taken or any(effect.is_refused for effect in self.effects)
