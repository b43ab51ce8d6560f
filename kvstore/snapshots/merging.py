"""Makes the drafts of a snapshot equal: each keeper fetches what the others have and it lacks.

They differ in the writes that were on their way, and in those that an owner had missed. Afterwards any one
keeper of an arc gives the same answers. The digests stay those of the cut, since where they were equal then,
that peer had nothing to add.
"""

import asyncio
from collections.abc import Iterator
from types import NoneType

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.moves.hashtree import digest_of, split
from cluster.moves.pacing import Pacer
from cluster.moves.reconcile import Spans
from cluster.moves.records import Row, first_batch
from cluster.placement.ring import CELLS, NodeId, Span, cell_start, key_at, overlap
from cluster.rpc.methods import Message, Method
from cluster.tasks import Tasks
from kvstore.model.encoding import FLAGS_AT, merge_encoded
from kvstore.model.key_spaces import is_ledger
from kvstore.snapshots.drafts import Drafts, as_failed_call
from kvstore.snapshots.snapshot import Kept
from kvstore.storage.disk import AFTER_SPACE, INDEX, RECORDS, KeyWrite
from kvstore.storage.index import entry_for
from kvstore.storage.records import check_rows

NOT_YET_S = 1.0
SPANS_PER_CALL = 512
LISTED_CELLS = 16  # A span of no more is compared record by record.
STEP_RECORDS = 1000
STEP_BYTES = 1 << 20


class Merge(Message):
    id: bytes
    kept: Kept


class Merged(Message):
    is_done: bool  # If not, it is to be asked again.
    failed_peer: NodeId | None = None


class Seal(Message):
    id: bytes


class DraftSums(Message):
    id: bytes
    spans: Spans


class DraftRows(Message):
    id: bytes
    spans: Spans
    start: bytes
    end: bytes
    digests_held: list[int]


class Lacking(Message):
    rows: list[Row]
    end: bytes  # How far it has looked.


MERGE = Method("snapshot_merge", Merge, Merged, waits=True, timeout_s=NOT_YET_S + 2)
SEAL = Method("snapshot_seal", Seal, NoneType, waits=True, timeout_s=5)
DRAFT_SUMS = Method("draft_sums", DraftSums, list[int])
DRAFT_ROWS = Method("draft_rows", DraftRows, Lacking, bulk=True)


class _PeerFailed(CallFailed):
    def __init__(self, peer: NodeId, failure: CallFailed) -> None:
        super().__init__(failure.reason, failure.detail)
        self.peer = peer


class Merger:
    def __init__(self, mesh: Mesh, drafts: Drafts, pacer: Pacer, tasks: Tasks) -> None:
        self._peers, self._me = mesh.peers, mesh.membership.me.id
        self._drafts, self._pacer, self._tasks = drafts, pacer, tasks
        mesh.peers.serve_slowly(MERGE, self._on_merge)
        mesh.peers.serve_slowly(SEAL, lambda seal: drafts.seal(seal.id))
        mesh.peers.serve(DRAFT_SUMS, lambda it: list(map(drafts.draft(it.id).digests.over, it.spans)))
        mesh.peers.serve(DRAFT_ROWS, self._lacking)

    async def _on_merge(self, merge: Merge) -> Merged:
        draft = self._drafts.draft(merge.id)
        draft.merging = task = draft.merging or self._tasks.spawn(self._merge(merge))
        await asyncio.wait([task], timeout=NOT_YET_S)
        if task.cancelled():
            raise CallFailed(Reason.STORAGE, "it has dropped its draft of the snapshot")
        try:
            return Merged(task.done() and task.result() is None)
        except _PeerFailed as failure:
            return Merged(False, failure.peer)

    async def _merge(self, merge: Merge) -> None:
        for peer, spans in merge.kept.items():
            unknown = overlap(spans, merge.kept[self._me])[::-1] if peer != self._me else []
            while unknown:
                batch, unknown = sorted(unknown[-SPANS_PER_CALL:]), unknown[:-SPANS_PER_CALL]
                differing = await self._differing(merge.id, peer, batch)
                unknown += (part for it in differing if it[1] - it[0] > LISTED_CELLS for part in split(it))
                await self._fetch(merge.id, peer, [it for it in differing if it[1] - it[0] <= LISTED_CELLS])

    async def _differing(self, snapshot_id: bytes, peer: NodeId, spans: list[Span]) -> list[Span]:
        try:
            theirs = await self._peers.ask(peer, DRAFT_SUMS, DraftSums(snapshot_id, spans))
        except CallFailed as failure:
            raise _PeerFailed(peer, failure) from None
        own = self._drafts.draft(snapshot_id).digests
        return [span for span, digest in zip(spans, theirs, strict=True) if digest not in (0, own.over(span))]

    async def _fetch(self, snapshot_id: bytes, peer: NodeId, spans: list[Span]) -> None:
        start, last = b"", cell_start(CELLS)
        while spans and start < last:
            await self._pacer.rest()
            held, end = self._step(snapshot_id, spans, start, last)
            asked = DraftRows(snapshot_id, spans, start, end, [digest_of(*row) for row in held])
            try:
                lacking = await self._peers.ask(peer, DRAFT_ROWS, asked)
            except CallFailed as failure:
                raise _PeerFailed(peer, failure) from None
            with self._pacer.working():
                self._store(snapshot_id, lacking.rows)
            start = lacking.end

    def _lacking(self, asked: DraftRows) -> Lacking:
        rows, end = self._step(asked.id, asked.spans, asked.start, asked.end)
        held = set(asked.digests_held)
        return Lacking([row for row in rows if digest_of(*row) not in held], end)

    def _step(
        self, snapshot_id: bytes, spans: list[Span], start: bytes, end: bytes
    ) -> tuple[list[Row], bytes]:
        """The next records in the spans between two positions, and the position that they reach up to."""

        def rows() -> Iterator[Row]:
            for first, after in spans:
                low, high = max(start, cell_start(first)), min(end, cell_start(after))
                for key, record in draft.scan(RECORDS + low, RECORDS + high) if low < high else ():
                    yield key[AFTER_SPACE], record

        self._drafts.draft(snapshot_id)
        with as_failed_call():
            draft, scan = self._drafts.checkpoints.opened(snapshot_id), rows()
            return first_batch(scan, STEP_RECORDS, STEP_BYTES), next(scan, (end,))[0]

    def _store(self, snapshot_id: bytes, rows: list[Row]) -> None:
        check_rows(rows)
        self._drafts.draft(snapshot_id)
        changes: list[KeyWrite] = []
        with as_failed_call():
            draft = self._drafts.checkpoints.opened(snapshot_id)
            for position, record in rows:
                old = draft.get(RECORDS + position)
                if (new := merge_encoded(old, record)) != old:
                    changes.append((RECORDS + position, new))
                    if not is_ledger(key := key_at(position)):
                        changes.append((INDEX + key, entry_for(new[FLAGS_AT])))
            draft.write(changes)
