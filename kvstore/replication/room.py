"""Refuses a value before any owner has stored it, if too many of their disks are full."""

from cluster.membership.mesh import Mesh
from cluster.placement.ring import cell_at, position_of
from kvstore.model.problems import DiskFull
from kvstore.replication.quorum import CurrentPlacements, Quorum


class RoomCheck:
    def __init__(self, mesh: Mesh) -> None:
        self._disks, self._membership = mesh.disks, mesh.membership
        self._placements = CurrentPlacements(mesh.membership)

    def __call__(self, key: bytes, quorum: Quorum) -> None:
        if not (full := self._disks.full()) or self._membership.why_not_ready():
            return
        cell = cell_at(position_of(key))
        needs = self._placements().needs(cell, quorum)
        owners = needs.placement.owners
        stand_ins = () if needs.strict else needs.placement.stand_ins(cell)
        missing = needs.shortfall([node for node in owners if node not in full])
        names = sorted(self._membership.topology.name_of(node) for node in owners if node in full)
        if names and missing > sum(node not in full for node in stand_ins):
            raise DiskFull(
                f"the disk is full on {', '.join(names)}",
                "nothing was changed; reads and deletes still work, so delete keys or snapshots, "
                "or add space or nodes",
                full=names,
                maybe_applied=False,
            )
