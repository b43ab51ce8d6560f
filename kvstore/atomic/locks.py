"""The changes that act on a key's lock and not on its values. `applying.py` carries them out."""

from kvstore.model.changes import Change, Packed
from kvstore.model.versions import Holder, Lock


class TakeLock(Change):
    """Works out what `change` would do, and keeps that write in a lock until the transaction has ended."""

    holder: Holder
    change: Packed
    wait_s: float

    def is_held_up_by(self, lock: Lock) -> bool:
        """It takes over a lock that its own transaction has kept from a read."""
        return lock.holder is not None and (lock.write is not None or lock.holder.run != self.holder.run)

    @property
    def wait_s_max(self) -> float:
        return self.wait_s


class LockIfNeeded(TakeLock):
    """Makes the change at once, unless its verdict is `PREPARED`. Its holder has no ledger."""


class ResolveLock(Change):
    """Ends an attempt's lock, if the key still has it. The write in it is made only if it has committed."""

    attempt: int
    is_committed: bool

    is_repeatable = True
    returns_the_value = False

    def is_held_up_by(self, lock: Lock) -> bool:
        return False

    def ends(self, lock: Lock) -> bool:
        return lock.holder is not None and lock.holder.attempt == self.attempt


class CommitLock(ResolveLock):
    """Commits a lock that has no ledger. It is refused if somebody has ended the lock first."""

    is_repeatable = False  # A second run would report a refusal.
