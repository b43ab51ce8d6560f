"""Refills what damage may have cost, from the other owners, and then vouches for it again.

1. The node counts its records and hints again, since the stored totals may be wrong.
2. It waits out the requests that were running, one of which may have counted on a write that it lost.
3. For each doubted span, it merges the copies of enough sound owners that one of them has every
   acknowledged write. If too few are sound, it merges all that every owner can still read.

Damage can also bring back a *ghost*: an old version whose tombstone was lost here and purged elsewhere.
Where enough owners are sound, a version is dropped if none of them has it and a purge could have passed it.
"""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from functools import partial, reduce
from types import NoneType
from typing import NamedTuple

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.moves.reconcile import Reconciler
from cluster.moves.records import first_batch
from cluster.moves.throttle import Throttle
from cluster.placement.ring import NodeId, Span, joined, majority, overlap, spans_of, without
from cluster.placement.topology import Topology
from cluster.ports import Offload, synced
from cluster.rpc.methods import NOTHING, Message, Method
from cluster.tasks import outcomes
from kvstore.model.encoding import decode, encode
from kvstore.model.stats import Stats
from kvstore.model.versions import EMPTY, Record, merge, without_ghosts
from kvstore.replication.calls import READ, Positions
from kvstore.storage.damage import Damage
from kvstore.storage.hints import Hints
from kvstore.storage.records import Records
from kvstore.storage.store import Store

log = logging.getLogger(__name__)

DOUBTED = Method("doubted", Message, list[Span])
ACCEPT_LOSS = Method("accept_loss", Message, NoneType, durable=True)

RATE = 64 << 20  # Bytes a second. Not the move's throttle, which may be set too low to mend by.
SUSPECTS_PER_CALL = 250
STEP_RECORDS, STEP_BYTES = 2000, 4 << 20


class _Group(NamedTuple):
    """What some doubted spans have in common."""

    owners: tuple[NodeId, ...]  # In the ring that has every acknowledged write: the old one, during a move.
    mine: bool  # Whether this node owns them in any ring. If not, there is nothing to refill.


class Mender:
    def __init__(
        self,
        mesh: Mesh,
        reconciler: Reconciler,
        store: Store,
        damage: Damage,
        records: Records,
        hints: Hints,
        request_timeout_s: float,
        stats: Stats,
        offload: Offload,
    ) -> None:
        self._mesh, self._me = mesh, mesh.membership.me.id
        self._reconciler = reconciler
        self._store, self._damage, self._records, self._hints = store, damage, records, hints
        self._request_timeout_s = request_timeout_s
        self._stats = stats
        self._offload = offload
        self._throttle = Throttle(lambda: RATE)
        self._only_copies: list[Span] = []
        self._awaited: set[str] = set()
        mesh.peers.serve(DOUBTED, lambda _: damage.spans)
        mesh.peers.serve(ACCEPT_LOSS, lambda _: self._accept_loss())

    @property
    def is_stuck(self) -> bool:
        spans = self._damage.spans
        return bool(
            self._store.salvage_problem or (spans and self._awaited) or overlap(spans, self._only_copies)
        )

    @property
    def problem(self) -> str | None:
        """How far the mending is, in words for the operator."""
        damage = self._damage
        if not damage.pending:
            return None
        if self._store.salvage_problem:
            state = f"the salvage fails ({self._store.salvage_problem}); free space, or replace the node"
        elif self._store.damage or damage.uncounted:
            state = "salvaging what can be read"
        elif overlap(damage.spans, self._only_copies):
            state = (
                f"writes to {100 * damage.share_doubted:.3g}% of the ring may be lost, and no other node has "
                "a copy; run `kvstore repair --accept-loss` to serve what is left, then import a backup"
            )
        else:
            waiting = f", waiting for {', '.join(sorted(self._awaited))}" if self._awaited else ""
            state = f"{damage.share_mended:.0%} mended from the other owners{waiting}"
        return f"stored data is damaged ({damage.cause}): {state}"

    def _accept_loss(self) -> None:
        """Vouch for whatever is left of the keys that have no other copy, and wait for no silent witness."""
        self._mesh.continuity.gives_up_waiting = self._mesh.continuity.abstains
        if spans := overlap(self._damage.spans, self._only_copies):
            log.warning("serving what is left of the damaged data, as the operator asked")
            self._damage.vouch_for(spans)

    async def run(self) -> None:
        damage = self._damage
        if self._store.damage or not damage.pending:
            return
        while damage.uncounted:
            await self._recount_some()
            await asyncio.sleep(0.001)
        if not self._mesh.membership.belongs:
            return
        await asyncio.sleep(max(0, self._wait_left_s() + 0.001))
        if self._wait_left_s() > 0:
            return  # More damage came meanwhile.
        before = self.problem
        await self._refill_all(self._mesh.membership.topology)
        if not damage.pending:
            log.info("the damage is mended; %d record(s) were fetched", self._stats.mended_records)
        elif self.problem != before:
            log.warning("%s", self.problem)

    async def _recount_some(self) -> None:
        if self._records.recount_some() and self._hints.recount_some(self._records.watermark):
            await self._keep_the_count()
            self._damage.set_uncounted(False)

    async def _keep_the_count(self) -> None:
        """Sync the recount, since a disk error would lose it and yet keep the note that it is done."""
        failures = self._store.failures
        await synced(self._store)
        if self._store.failures != failures:
            raise CallFailed(Reason.STORAGE, "the disk failed meanwhile")

    def _wait_left_s(self) -> float:
        return self._damage.found_at + self._request_timeout_s - self._mesh.loop.time()

    async def _refill_all(self, topology: Topology) -> None:
        failures = self._store.failures
        groups = await self._offload(partial(_grouped, topology, self._damage.spans, self._me))
        peers = sorted({node for group in groups for node in self._others(topology, group)})
        doubts = dict(zip(peers, await outcomes(*map(self._doubts_of, peers)), strict=True))
        known = {node: spans for node, spans in doubts.items() if isinstance(spans, list)}
        self._awaited = {topology.name_of(node) for node in peers if node not in known}
        self._only_copies = sorted(
            span
            for group, spans in groups.items()
            if self._me in group.owners and not self._others(topology, group)
            for span in spans
        )
        for group, spans in groups.items():
            for sound, part in _by_soundness(spans, self._others(topology, group), known).items():
                with suppress(CallFailed):
                    if await self._refill(topology, group, part, sound, known):
                        await synced(self._store, since=failures)
                        if self._store.failures == failures and self._mesh.membership.topology is topology:
                            self._damage.vouch_for(part)

    async def _refill(
        self,
        topology: Topology,
        group: _Group,
        spans: list[Span],
        sound: tuple[NodeId, ...],
        known: dict[NodeId, list[Span]],
    ) -> bool:
        """Whether enough owners could be merged."""
        others, needed = self._others(topology, group), self._sound_needed(len(group.owners))
        if len(sound) >= needed:
            sources = list(sound[:needed])
            await self._drop_ghosts(sources, spans, topology.epoch)
        elif all(node in known for node in others) and (others or self._me not in group.owners):
            sources = others
        else:
            return False
        for source in sources if group.mine else ():
            self._stats.mended_records += await self._reconciler.pull(
                source, spans, topology.epoch, self._throttle, damaged=source not in sound
            )
        return True

    def _sound_needed(self, owners: int) -> int:
        """How many sound owners it takes to include one of every write quorum."""
        return owners - majority(owners) + 1

    def _others(self, topology: Topology, group: _Group) -> list[NodeId]:
        return [node for node in group.owners if node != self._me and node in topology.nodes]

    async def _doubts_of(self, node: NodeId) -> list[Span]:
        if self._mesh.is_down(node):
            raise CallFailed(Reason.UNREACHABLE)
        return await self._mesh.peers.ask(node, DOUBTED, NOTHING)

    async def _drop_ghosts(self, sources: list[NodeId], spans: list[Span], epoch: int) -> None:
        async for surplus in self._reconciler.surplus(sources[0], spans, epoch):
            cursor = b""
            while rows := first_batch(self._reconciler.scan(surplus, cursor), STEP_RECORDS, STEP_BYTES):
                cursor = rows[-1][0] + b"\0"
                suspects = [position for position, data in rows if self._may_have_ghosts(decode(data))]
                await self._drop_ghosts_among(suspects, sources, epoch)

    async def _drop_ghosts_among(self, suspects: list[bytes], sources: list[NodeId], epoch: int) -> None:
        await asyncio.sleep(0)  # A partition of a table can fill one cell with millions of records.
        while suspects:
            asked = Positions(suspects[:SUSPECTS_PER_CALL])
            replies = [await self._mesh.peers.ask(source, READ, asked, epoch=epoch) for source in sources]
            self._mesh.membership.check_epoch(epoch)
            for position, *copies in zip(suspects, *replies, strict=False):
                self._drop_ghosts_of(position, copies)
            del suspects[: min(map(len, replies))]

    def _may_have_ghosts(self, record: Record) -> bool:
        is_old = any(version.dot[0] <= self._records.watermark for version in record.versions)
        return is_old or bool(record.lock or (record.slot and record.slot.proposal))

    def _drop_ghosts_of(self, position: bytes, copies: list[bytes | None]) -> None:
        data = self._records.get_unvouched(position)
        held = decode(data)
        kept = without_ghosts(held, reduce(merge, map(decode, copies)), self._records.watermark)
        if kept is not held:
            self._stats.ghosts_dropped += 1
            self._records.apply([(position, data, None if kept == EMPTY else encode(kept))])


def _grouped(topology: Topology, doubted: list[Span], me: NodeId) -> dict[_Group, list[Span]]:
    groups: dict[_Group, list[Span]] = defaultdict(list)
    for span in overlap(spans_of(*topology.rings), doubted):
        mine = any(me in ring.owners(span[0]) for ring in topology.rings)
        groups[_Group(tuple(sorted(topology.ring.owners(span[0]))), mine)].append(span)
    return {group: joined(spans) for group, spans in groups.items()}


def _by_soundness(
    spans: list[Span], peers: list[NodeId], doubts: dict[NodeId, list[Span]]
) -> dict[tuple[NodeId, ...], list[Span]]:
    """The spans, split by which of the peers are known to vouch for them."""
    parts: dict[tuple[NodeId, ...], list[Span]] = {(): spans}
    for peer in filter(doubts.__contains__, peers):
        vouched = {(*sound, peer): without(part, doubts[peer]) for sound, part in parts.items()}
        doubted = {sound: overlap(part, doubts[peer]) for sound, part in parts.items()}
        parts = {sound: part for sound, part in (vouched | doubted).items() if part}
    return parts
