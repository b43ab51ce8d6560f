"""Keeps fences rising when data moves to another cluster.

A fence leads with the epoch, so before an import the cluster skips to an epoch above those of the cluster
that the data came from. Two things say how far:

- The export's epoch, with a margin for the ring changes that followed it.
- The clock. It covers exports that name no epoch, and an earlier cluster that was restored from the same
  export. It also bounds the skip, so that no number of imports can use the epochs up.
"""

import asyncio
from functools import partial
from typing import Annotated

import msgspec

from cluster.errors import NoMajority
from cluster.membership.agreement import Agreement
from cluster.membership.mesh import Mesh
from cluster.placement import changes
from kvstore.model.grants import Grant, Role
from kvstore.model.problems import BadRequest, Forbidden, QuorumFailed

CLOCK_START_S = 1_767_225_600  # The start of 2026.
CLOCK_TICK_S = 15 * 60
CLOCK_TICKS_MAX = 1 << 20  # Half of all epochs, and 29 years. A clock that is far ahead takes no more.
MARGIN = 1024  # A ring change takes about four epochs.
STEP = 64  # Skips are rounded up to this, so that a client cannot ask for one after another without end.
LEAD_MAX, ADMIN_LEAD_MAX = 1 << 16, 1 << 19  # How far an export's epoch may be ahead of the clock's.


class Source(msgspec.Struct, forbid_unknown_fields=True):
    """The cluster that an export was taken from, and its epoch at that time."""

    cluster_id: str = ""
    epoch: Annotated[int, msgspec.Meta(ge=0)] = 0


class Fences:
    """Skips the cluster to a higher epoch before an import."""

    def __init__(self, mesh: Mesh, agreement: Agreement) -> None:
        self._mesh = mesh
        self._agreement = agreement

    def source(self) -> Source:
        topology = self._mesh.membership.topology
        return Source(topology.cluster_id, topology.epoch)

    async def raise_above(self, source: Source, grant: Grant) -> None:
        membership = self._mesh.membership
        epoch = epoch_above(source, self.source(), self._mesh.clock.now_s(), grant)
        if epoch <= membership.topology.epoch:
            return
        try:
            await self._agreement.change(partial(changes.skip_to, epoch=epoch))
        except NoMajority as error:
            raise QuorumFailed(
                f"an import first raises the fences of locks, for which {error}; bring members back"
            ) from error
        # Owners that have yet to hear of the epoch could still grant a low fence.
        if others := [node for node in membership.topology.nodes if node != membership.me.id]:
            await asyncio.wait([self._mesh.spread.agree_with(node) for node in others])


def epoch_above(source: Source, own: Source, now_s: float, grant: Grant) -> int:
    """The epoch that the cluster `own` must have reached before it takes data of `source`."""
    by_clock = MARGIN + min(CLOCK_TICKS_MAX, max(0, int(now_s - CLOCK_START_S) // CLOCK_TICK_S))
    if source.cluster_id == own.cluster_id and source.epoch <= own.epoch:
        return by_clock
    by_source = (source.epoch + MARGIN + STEP) // STEP * STEP
    if by_source > own.epoch:
        if by_source > by_clock + ADMIN_LEAD_MAX:
            raise BadRequest(
                f"the export's epoch, {source.epoch}, is further ahead than the date allows; "
                "check the export and the nodes' clocks"
            )
        if by_source > by_clock + LEAD_MAX and grant.everywhere < Role.ADMIN:
            raise Forbidden(
                f"the export's epoch, {source.epoch}, is so far ahead that only an admin may import it"
            )
    return max(by_clock, by_source)
