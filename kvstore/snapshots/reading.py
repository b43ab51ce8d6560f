"""Reads keys as a snapshot has them, from any one keeper of each.

Only what has been committed counts. A proposal does not, and a lock's write only if the ledger in the same
snapshot says so. Neither had been acknowledged otherwise (`committing.py`), and either may have been
refused since.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from cluster.errors import CallFailed
from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId, cell_at, cell_of_bound, cell_start, position_of
from cluster.rpc.methods import Method, Reply, Request
from cluster.tasks import together
from kvstore.atomic.applying import resolved
from kvstore.atomic.locks import ResolveLock
from kvstore.listing.by_key import Range
from kvstore.model.encoding import decode
from kvstore.model.problems import QuorumFailed
from kvstore.model.versions import Holder, Record
from kvstore.replication.reads import Reading
from kvstore.snapshots.serving import READ_KEPT, SCAN_KEPT, SCAN_KEPT_RING, ReadKept, ScanKept, ScanKeptRing
from kvstore.snapshots.snapshot import Snapshot
from kvstore.transactions.ledger import ledger_in

Readings = dict[bytes, Reading]  # By key, in the order of the scan.


class SnapshotReader:
    """Serves one request, and does not ask a keeper again that has failed it. Raises `QuorumFailed`."""

    def __init__(self, mesh: Mesh, snapshot: Snapshot) -> None:
        self.mesh, self.snapshot = mesh, snapshot
        self._failures: dict[NodeId, CallFailed] = {}

    async def get(self, key: bytes) -> Reading:
        return (await self._readings(await self._records([key])))[key]

    async def stretch(
        self, keys: Range, wanted: int, *, values: bool = True
    ) -> tuple[Readings, bytes | None]:
        """The next keys that have a value, and the edge from which to go on, if there may be more."""
        while shares := self.snapshot.cover(self._keepers()):
            limit = min(wanted, 2 * wanted // len(shares) + 16)
            scans = {
                node: ScanKept(self.snapshot.id, keys, its, limit, values) for node, its in shares.items()
            }
            with suppress(CallFailed):
                replies = await together(*(self._ask(node, SCAN_KEPT, scan) for node, scan in scans.items()))
                edges = [reply.edge for reply in replies if reply.edge is not None]
                edge = (max if keys.descending else min)(edges, default=None)
                left = Range(b"", b"") if edge is None else keys.beyond(edge)
                rows = [row for it in replies for row in it.rows if not left.start <= row[0] < left.end]
                return await self._present(dict(sorted(rows, reverse=keys.descending))), edge
        raise self._unreadable()

    async def stretch_of_the_ring(self, start: bytes, wanted: int) -> tuple[Readings, bytes]:
        """The next plain keys that have a value, in ring order, and the position from which to go on."""
        for keeper in self._keepers():
            if span := self.snapshot.span_at(keeper, cell_of_bound(start)):
                with suppress(CallFailed):
                    scan = ScanKeptRing(self.snapshot.id, start, cell_start(span[1]), wanted)
                    reply = await self._ask(keeper, SCAN_KEPT_RING, scan)
                    return await self._present(dict(reply.rows)), reply.edge or scan.end
        raise self._unreadable()

    async def _present(self, records: Mapping[bytes, bytes | None]) -> Readings:
        return {key: its for key, its in (await self._readings(records)).items() if its.versions}

    async def _readings(self, records: Mapping[bytes, bytes | None]) -> Readings:
        states = {key: committed_state(data) for key, data in records.items()}
        holders = {key: it.holder for key, it in states.items() if it.holder and it.has_a_pending_write}
        ledgers = await self._records(
            [*{holder.ledger: None for holder in holders.values() if holder.ledger}]
        )
        for key, holder in holders.items():
            is_committed = has_committed(holder, committed_state(ledgers.get(holder.ledger)))
            states[key] = resolved(states[key], ResolveLock(holder.attempt, is_committed))
        return {
            key: Reading(it.clock, it.visible(self.snapshot.taken_ms), True) for key, it in states.items()
        }

    async def _records(self, keys: Sequence[bytes]) -> dict[bytes, bytes | None]:
        records: dict[bytes, bytes | None] = {}
        while unread := [key for key in keys if key not in records]:
            keeper = next((node for node in self._keepers() if self._keeps(node, unread[0])), None)
            if keeper is None:
                raise self._unreadable()
            its = [key for key in unread if self._keeps(keeper, key)]
            with suppress(CallFailed):
                reply = await self._ask(
                    keeper, READ_KEPT, ReadKept(self.snapshot.id, [*map(position_of, its)])
                )
                records.update(zip(its, reply, strict=False))
        return records

    def _keeps(self, keeper: NodeId, key: bytes) -> bool:
        return self.snapshot.span_at(keeper, cell_at(position_of(key))) is not None

    def _keepers(self) -> list[NodeId]:
        """In the order of asking."""
        me, is_responsive = self.mesh.membership.me.id, self.mesh.is_responsive
        nodes = self.mesh.membership.topology.nodes
        left = [node for node in self.snapshot.kept if node in nodes and node not in self._failures]
        return sorted(left, key=lambda node: (node != me, not is_responsive(node)))

    async def _ask(self, keeper: NodeId, method: Method[Request, Reply], request: Request) -> Reply:
        try:
            return await self.mesh.peers.ask(keeper, method, request)
        except CallFailed as failure:
            self._failures[keeper] = failure
            raise

    def _unreadable(self) -> QuorumFailed:
        name_of = self.mesh.membership.topology.name_of
        failed = {name_of(node): str(failure) for node, failure in self._failures.items()}
        causes = "; ".join(map(": ".join, failed.items())) or "they have left the cluster"
        return QuorumFailed(
            f"a part of the snapshot {self.snapshot.name} is on no member that answers ({causes})",
            "bring its members back, or use another",
            failed=failed,
        )


def committed_state(record: bytes | None) -> Record:
    return decode(record).without_slot()


def has_committed(holder: Holder, ledger_record: Record) -> bool:
    ledger = ledger_in([version for version in ledger_record.versions if version.value])
    return bool(ledger and ledger.commits(holder.attempt))
