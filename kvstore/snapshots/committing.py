"""Sees to it that every atomic write which has been answered before a cut is committed by then.

A snapshot cannot tell a proposal that was chosen from one that was not, so it leaves both out.
"""

import asyncio

from cluster.errors import CallFailed, Reason
from cluster.placement.ring import key_at
from cluster.tasks import all_ended
from kvstore.atomic.acceptor import Acceptor
from kvstore.atomic.operation import KEYS_AT_ONCE, CommitProposal
from kvstore.model.encoding import FLAGS_AT, PROPOSED
from kvstore.model.problems import Problem
from kvstore.storage.damage import Damage
from kvstore.storage.records import Records
from kvstore.tables.registers import Registers

HOLD_S = 15.0  # A cut that comes later than this is refused.
COMMIT_WAIT_S = 0.03  # Most proposals are committed by then, with no help.


class OpenProposals:
    def __init__(self, registers: Registers, acceptor: Acceptor, records: Records, damage: Damage) -> None:
        self._registers, self._acceptor, self._records, self._damage = registers, acceptor, records, damage
        self._now = registers.mesh.loop.time
        self._committed_until, self._committed_in = 0.0, self._era()

    async def commit_all(self) -> None:
        """From now on this owner has proposers wait for their commit. It commits those that came before."""
        self._damage.check_counted()  # The list of open proposals is derived too.
        era, until = self._era(), self._now() + HOLD_S
        self._acceptor.wants_commits_until = until
        if positions := list(self._records.unsettled):
            await asyncio.sleep(COMMIT_WAIT_S)
        for first in range(0, len(positions), KEYS_AT_ONCE):
            await self._commit(positions[first : first + KEYS_AT_ONCE])
        self._committed_until, self._committed_in = until, era

    def check_all_committed(self) -> None:
        if self._now() >= self._committed_until or self._committed_in != self._era():
            raise CallFailed(Reason.BUSY, "it has atomic writes that are not yet committed")

    async def _commit(self, positions: list[bytes]) -> None:
        still_open = [at for at in positions if (it := self._records.get(at)) and it[FLAGS_AT] & PROPOSED]
        commits = [self._registers.apply(key_at(position), CommitProposal()) for position in still_open]
        for outcome in await all_ended(Problem, commits):
            if isinstance(outcome, Problem):
                raise CallFailed(Reason.BUSY, f"it could not commit an atomic write: {outcome.cause}")

    def _era(self) -> tuple[int, int]:
        """A lost commit opens its proposal again, and mending brings in those of other owners."""
        return self._records.reloads, self._damage.spans_mended
