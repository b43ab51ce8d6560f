"""Finds the proposals, locks and ledgers here that have outlived their request, and has them settled."""

from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from cluster.errors import CallFailed
from cluster.membership.mesh import Mesh
from cluster.placement.ring import cell_at, key_at
from kvstore.model.encoding import decode
from kvstore.model.versions import Record
from kvstore.storage.records import Records
from kvstore.transactions.ledger import ledger_in
from kvstore.transactions.settling import Settler

STEP_RECORDS = 256
STEP_BYTES = 16 << 20
SWEEPS_PER_TIMEOUT = 8
PROPOSAL_SHARE = 0.25  # Of the wait for a lock. Watchers hear of a write only once it is committed.
NEXT_OWNER_SHARE = 0.5  # Of the time-out: each owner leaves the one before it this long to act.


class _Sighting(NamedTuple):
    attempt: int  # Or a ballot.
    first_at: float
    due_at: float


class Sweeper:
    """Goes by its own monotonic clock, so a wrong time anywhere cannot keep a key locked."""

    def __init__(self, mesh: Mesh, records: Records, settler: Settler, timeout_s: float) -> None:
        self._mesh, self._records, self._settler, self._timeout_s = mesh, records, settler, timeout_s
        self._sightings: dict[bytes, _Sighting] = {}
        self.interval_s = max(0.1, timeout_s / SWEEPS_PER_TIMEOUT)

    @property
    def oldest_s(self) -> float:
        """For how long the oldest of them has been here."""
        now, unsettled = self._mesh.loop.time(), self._records.unsettled
        return max((now - it.first_at for at, it in self._sightings.items() if at in unsettled), default=0)

    async def run(self) -> None:
        unsettled, size = self._records.unsettled, 0
        self._sightings = {at: it for at, it in self._sightings.items() if at in unsettled}
        if not self._mesh.membership.belongs:
            return
        for position in list(islice(unsettled, STEP_RECORDS)):
            unsettled[position] = unsettled.pop(position)  # To the back, so that the others get their turn.
            with suppress(CallFailed):
                data = self._records.get(position)
                self._look_at(position, decode(data))
                if (size := size + len(data or b"")) >= STEP_BYTES:
                    return

    def _look_at(self, position: bytes, record: Record) -> None:
        if record.slot and record.has_an_open_proposal:
            if self._is_due(position, record.slot.ballot, PROPOSAL_SHARE):
                self._settler.commit_proposal(key_at(position), record.slot.ballot)
        elif record.lock and record.lock.holder:
            if self._is_due(position, record.lock.holder.attempt):
                self._settler.settle_lock(key_at(position), record.lock)
        elif (ledger := ledger_in(list(record.versions))) and self._is_due(position, ledger.holder.attempt):
            self._settler.settle_attempt(ledger.holder)

    def _is_due(self, position: bytes, attempt: int, share: float = 1) -> bool:
        now, sighting = self._mesh.loop.time(), self._sightings.get(position)
        if not sighting or sighting.attempt != attempt:
            self._sightings[position] = _Sighting(attempt, now, now + share * self._wait_s(position))
        elif now >= sighting.due_at:
            self._sightings[position] = sighting._replace(due_at=now + self._timeout_s)
            return True
        return False

    def _wait_s(self, position: bytes) -> float:
        owners, me = (
            self._mesh.membership.topology.ring.owners(cell_at(position)),
            self._mesh.membership.me.id,
        )
        return self._timeout_s * (1 + NEXT_OWNER_SHARE * (owners.index(me) if me in owners else len(owners)))
