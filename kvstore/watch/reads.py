"""Reads whose result a majority has synced before it is given out, so that no later read goes back."""

from functools import partial, reduce

from cluster.membership.mesh import Mesh
from kvstore.atomic.phases import Attempt, Committing
from kvstore.atomic.reads import SyncedReader
from kvstore.atomic.routing import AtomicRouter
from kvstore.model.encoding import decode, encode, merge_encoded
from kvstore.model.problems import Problem
from kvstore.model.stats import Stats
from kvstore.model.versions import RELEASED, Record, released
from kvstore.replication.reads import Copy, Read, Reading
from kvstore.replication.tally import Tally


class SettledReader(SyncedReader):
    """Reads for watchers. Nodes differ a little on the time, so a value counts until it is released."""

    def __init__(self, mesh: Mesh, stats: Stats, router: AtomicRouter) -> None:
        super().__init__(mesh, stats, router)
        self._committing = Committing(mesh, stats)

    def decided(self, tallies: list[Tally[Read, Copy]]) -> None:
        passed_ms = self.mesh.clock.passed_ms()
        for tally in tallies:
            read, copies = tally.subject, list(tally.answers.values())
            merged = reduce(merge_encoded, filter(None, copies)) if any(copies) else None
            if not self._charge_or_refuse(read, len(merged or b"")):
                continue
            held = decode(merged)
            record = released(held, passed_ms)
            if record.may_be_outdated or self._has_expired(record):
                self._read_through_paxos(read)
            elif record == held and self._agree(copies):
                _conclude(read, record, True)
            else:
                write_back = Attempt(read.key, read.deadline, 0, 0)
                write_back.carry(encode(record))
                write_back.on_done = partial(_conclude, read, record)
                self._committing.submit(write_back)

    def _has_expired(self, record: Record) -> bool:
        """Whether all versions are released. An accepted touch could still save one, so Paxos decides."""
        return bool(record.versions) and not record.visible(RELEASED)

    def _agree(self, copies: list[Copy]) -> bool:
        return copies.count(copies[0]) == len(copies)


def _conclude(read: Read, record: Record, outcome: bool | Problem) -> None:
    read.conclude(
        outcome if isinstance(outcome, Problem) else Reading(record.clock, record.visible(RELEASED), True)
    )
