"""One atomic operation, from its start to its outcome."""

from kvstore.model.changes import Change, Effect
from kvstore.replication.operations import Operation
from kvstore.replication.quorum import Quorum


class Atomic(Operation[Effect]):
    """One client's change of one key."""

    __slots__ = ("change", "waits_until")

    waits_until: float  # For locks. Its proposer sets it.

    def __init__(self, key: bytes, quorum: Quorum, deadline: float, change: Change) -> None:
        Operation.__init__(self, key, quorum, deadline)
        self.change = change
