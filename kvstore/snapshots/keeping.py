"""Frees this member's checkpoints once their snapshots have gone, and tells what the rest hold."""

from contextlib import suppress
from math import inf
from typing import NamedTuple

from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId
from cluster.rpc.methods import NOTHING, Message, Method
from cluster.tasks import outcomes
from kvstore.model.problems import Problem
from kvstore.snapshots.catalog import SNAPSHOTS_CHANGED, SnapshotCatalog
from kvstore.snapshots.drafts import Drafts
from kvstore.snapshots.snapshot import Kind, Snapshot
from kvstore.storage.disk import CheckpointSizes

TICK_S = 0.5
LISTING_EVERY_S = 10.0  # Or a second for each member, since a listing asks them all.

KEPT_BYTES = Method("kept_bytes", Message, dict[bytes, int], timeout_s=1)  # By id: what each alone holds.


class Holding(NamedTuple):
    snapshot: Snapshot
    own_bytes: int
    is_readable: bool


class Keeper:
    def __init__(self, mesh: Mesh, catalog: SnapshotCatalog, drafts: Drafts) -> None:
        self._mesh, self._catalog, self._drafts = mesh, catalog, drafts
        self._listed_at = -inf
        self._lasting: list[Snapshot] = []  # As last listed.
        self.sizes = CheckpointSizes({}, 0)
        mesh.peers.serve(SNAPSHOTS_CHANGED, self._on_changed)
        mesh.peers.serve_slowly(KEPT_BYTES, self._own_bytes)

    @property
    def largest(self) -> str | None:
        """The name of the snapshot whose deletion frees most here. Among equals it is the oldest."""
        held = [it for it in self._lasting if it.id in self.sizes.own_bytes]
        return max(held, key=lambda it: self.sizes.own_bytes[it.id] >> 20).name if held else None

    async def tick(self) -> None:
        membership, now = self._mesh.membership, self._mesh.loop.time()
        is_due = now >= self._listed_at + max(LISTING_EVERY_S, len(membership.topology.nodes))
        if is_due and membership.belongs and (held := self._drafts.ids()):
            self._listed_at = now
            with suppress(Problem):
                wanted = {
                    it.id for it in await self._listed() if it.is_pending or membership.me.id in it.kept
                }
                for snapshot_id in held:
                    if snapshot_id not in wanted:
                        await self._drafts.drop(snapshot_id)
            self.sizes = await self._drafts.checkpoints.sizes()

    async def holdings(self) -> list[Holding]:
        """Of the snapshots that last, the oldest first."""
        await self._listed()
        lasting, ask = self._lasting, self._mesh.peers.ask
        nodes = [it for it in self._mesh.membership.topology.nodes if not self._mesh.is_down(it)]
        replies = await outcomes(*(ask(node, KEPT_BYTES, NOTHING) for node in nodes)) if lasting else []
        sizes = {node: its for node, its in zip(nodes, replies, strict=False) if isinstance(its, dict)}
        return [
            Holding(
                it,
                sum(its.get(it.id, 0) for its in sizes.values()),
                it.cover(node for node, its in sizes.items() if it.id in its) is not None,
            )
            for it in lasting
        ]

    async def lost_without(self, leavers: set[NodeId]) -> list[str]:
        """The names of the snapshots of which only these members have some part."""
        with suppress(Problem):  # As when most members are dead. The last listing is then the best there is.
            await self._listed()
        nodes = self._mesh.membership.topology.nodes
        staying = [node for node in nodes if node not in leavers]
        return [it.name for it in self._lasting if it.cover(nodes) and not it.cover(staying)]

    async def _listed(self) -> list[Snapshot]:
        listed = await self._catalog.all()
        self._lasting = [it for it in listed if not (it.is_pending or it.kind is Kind.TEMPORARY)]
        return listed

    async def _own_bytes(self, _: Message) -> dict[bytes, int]:
        self.sizes = await self._drafts.checkpoints.sizes()
        return self.sizes.own_bytes

    def _on_changed(self, _: Message) -> None:
        self._listed_at = -inf
