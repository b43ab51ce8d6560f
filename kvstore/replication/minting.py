"""Between the two rounds of a write with a context, an owner gives it its dot.

Writes of one key that get their dots together are stored as one record, since that has all its siblings.
"""

from random import Random
from typing import NamedTuple

from cluster.errors import CallFailed
from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId
from kvstore.model.encoding import decode, encode
from kvstore.model.limits import SIBLINGS_MAX
from kvstore.model.problems import QuorumFailed, TooManySiblings
from kvstore.model.stats import Stats
from kvstore.model.versions import CONFIRMED, Clock, Dot
from kvstore.replication import calls
from kvstore.replication.calls import Mint, Minted, Update
from kvstore.replication.replica import Replica
from kvstore.replication.writes import Storer, Write, Written

MINT_BYTES = 1 << 20


class Minters(NamedTuple):
    """The nodes that have just answered for some writes, any of which can give them their dots."""

    owners: tuple[NodeId, ...]
    stand_ins: tuple[NodeId, ...]
    epoch: int
    above: int  # The stamp of a write's spare dot. One that an owner gives it is higher.


class Minter:
    def __init__(self, mesh: Mesh, replica: Replica, storer: Storer, stats: Stats, rng: Random) -> None:
        self._mesh, self._replica, self._storer, self._stats, self._rng = mesh, replica, storer, stats, rng

    async def mint_all(self, minters: Minters, writes: list[Write]) -> None:
        first = size = 0
        for index, write in enumerate(writes, 1):
            size += len(write.versions[0].value)
            if size >= MINT_BYTES or index == len(writes):
                await self._mint(minters, writes[first:index])
                first, size = index, 0

    async def _mint(self, minters: Minters, writes: list[Write]) -> None:
        """An owner gives the dots. If it falls silent, the others store the writes under their spare ones."""
        deadline = min(write.deadline for write in writes)
        for tries, node in enumerate((*minters.owners, *minters.stand_ins, None), 1):
            if self._mesh.loop.time() >= deadline:
                break
            updates = [self._update(write, minters, node) for write in writes]
            attempt, as_owner = self._rng.getrandbits(63) + 1, node in minters.owners
            mint = Mint(updates, minters.above, attempt, as_owner, shares_records=True)
            # Only an owner can hold a key to the sibling limit, so the last one may take its time.
            patient_until = deadline if tries == len(minters.owners) else 0
            try:
                if node is None:
                    results = self._replica.mint(mint)
                else:
                    results = await self._mesh.peers.ask(
                        node, calls.MINT, mint, epoch=minters.epoch, deadline=patient_until
                    )
            except CallFailed:
                # It may yet be minted there, perhaps after this write has been replaced.
                for write in writes:
                    write.cancelled += (write.attempt_id or mint.attempt,)
                continue
            self._store(writes, results, strict=not minters.stand_ins)
            if rest := writes[len(results) :]:
                await self._mint(minters, rest)
            return
        for write in writes:
            self._stats.quorum_failures += 1
            write.conclude(
                QuorumFailed(
                    "no owner took the write in time; try again, it may still take effect", maybe_applied=True
                )
            )

    def _update(self, write: Write, minters: Minters, node: NodeId | None) -> Update:
        """Whatever covers or buries an unconfirmed dot does so to the spare one too, which is lower."""
        version, attempt = write.versions[0], write.attempt_id
        if attempt and (attempt in write.cancelled or node not in minters.owners):
            version = version._replace(dot=(minters.above, attempt), attempt=attempt | CONFIRMED)
        elif attempt:
            cannot_fall_silent = node == self._mesh.membership.me.id
            version = version._replace(attempt=attempt | CONFIRMED if cannot_fall_silent else attempt)
        return Update(write.position, write.seen or Clock(), version, write.cancelled)

    def _store(self, writes: list[Write], results: list[Minted | None], *, strict: bool) -> None:
        sharing: list[tuple[bytes, list[Write]]] = []
        latest: dict[bytes, list[Write]] = {}
        for write, minted in zip(writes, results, strict=False):
            if not minted:
                write.conclude(_too_many_siblings())
                continue
            if minted.record:
                latest[write.position] = []
                sharing.append((minted.record, latest[write.position]))
            clock = (write.seen or Clock()).join(Clock(dots=(minted.dot,)))
            write.written = Written(clock, [minted.dot], strict)
            latest[write.position].append(write)
        for record, its in sharing:
            dots = {dot for write in its if write.attempt_id for dot in write.written.dots}
            self._storer.store_together(its, _confirmed(record, dots) if dots else record)


def _too_many_siblings() -> TooManySiblings:
    return TooManySiblings(
        f"the key is at its limit of {SIBLINGS_MAX} siblings or of their total size; "
        "read it, merge them, and write the result with that context"
    )


def _confirmed(data: bytes, dots: set[Dot]) -> bytes:
    record = decode(data)
    live = tuple(v._replace(attempt=v.attempt | CONFIRMED) if v.dot in dots else v for v in record.versions)
    return data if live == record.versions else encode(record._replace(versions=live))
