"""Decides when the change logs that a watch has lost could hide a write from it.

A log in which the watch has passed over entries is followed again, but never counts again. Reading the others
to their end would not make up for it, since one write may reach its owners far apart. The log of a removed
member is gone too, but its successors log the keys anew, also those that they held already.
"""

from collections.abc import Mapping

from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId, majority
from kvstore.model.problems import time_unknown
from kvstore.replication.quorum import CurrentPlacements
from kvstore.watch.cursors import Checkpoint, Cursor, expired

PURGE_MARGIN_S = 60.0  # For the lag of a release, of a checkpoint, and of the clocks.


class Losses:
    def __init__(self, mesh: Mesh, tombstone_grace_s: float) -> None:
        self._membership, self._clock = mesh.membership, mesh.clock
        self._placements = CurrentPlacements(mesh.membership)
        self._tombstone_grace_s = tombstone_grace_s

    def noted(self, cursor: Cursor, offsets: Mapping[NodeId, int | None]) -> Cursor:
        """Adds the logs that have no offset to the cursor's lost ones. Raises if that makes too many."""
        topology, checkpoint = self._membership.topology, cursor.checkpoint
        if self._is_from_before_a_write_loss(cursor):
            raise expired("a forced removal may have cost writes that the watch has seen")
        lost = {*cursor.lost, *(node for node, offset in offsets.items() if offset is None)}
        if topology.epoch >= cursor.epoch:  # A node that is behind cannot tell who has gone.
            lost.intersection_update(topology.nodes)
        if lost and not self._is_a_minority_of_every_arc(lost):
            raise expired("changes that the watch missed are older than --change-retention, or were damaged")
        if topology.epoch > checkpoint.epoch:
            gone = len(lost) + len(topology.removed) - checkpoint.removed
            if gone > 1 and self._lacks_successors():
                raise expired("members have gone since the cursor, and no others took their place")
            # A delete that has been purged is only in the logs of those that owned the key then.
            if gone > _spare(topology.ring.copies) and not self._is_young(checkpoint):
                raise expired("members have gone since the cursor, and their deletes may be purged")
        return cursor._replace(lost=tuple(sorted(lost)))

    def _is_from_before_a_write_loss(self, cursor: Cursor) -> bool:
        """The epoch alone would not tell, since the lost members may have agreed on later ones."""
        loss = self._membership.topology.last_write_loss
        return loss is not None and (
            cursor.epoch < loss.epoch or any(it in cursor.offsets for it in loss.members)
        )

    def _is_a_minority_of_every_arc(self, lost: set[NodeId]) -> bool:
        placements = self._placements()
        return all(
            len(lost.intersection(owners)) <= _spare(ring.copies)
            for needs in placements.first_cells
            for owners, ring in zip(needs.placement.groups, placements.topology.rings, strict=True)
        )

    def _lacks_successors(self) -> bool:
        return len(self._membership.topology.nodes) < self._membership.topology.replicas

    def _is_young(self, checkpoint: Checkpoint) -> bool:
        if not self._clock.known:
            raise time_unknown()
        return abs(self._clock.now_s() - checkpoint.at_ms / 1000) + PURGE_MARGIN_S < self._tombstone_grace_s


def _spare(copies: int) -> int:
    return copies - majority(copies)
