"""A keeper's side of reading a snapshot."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from cluster.membership.mesh import Mesh
from cluster.moves.reconcile import Spans
from cluster.moves.records import Row
from cluster.placement.ring import cell_at, key_at, overlap, position_of
from cluster.rpc.methods import Message, Method
from kvstore.listing.by_key import Range
from kvstore.model.encoding import FLAGS_AT, without_values
from kvstore.model.key_spaces import is_hidden
from kvstore.replication.calls import Position
from kvstore.snapshots.drafts import as_failed_call
from kvstore.storage.disk import AFTER_SPACE, INDEX, RECORDS, Checkpoint, Checkpoints, DiskError
from kvstore.storage.index import entry_for

SCAN_KEYS = 500  # Their records lie scattered, and the event loop waits for each.
SCAN_RECORDS = 2000
REPLY_BYTES = 1 << 20


class ReadKept(Message):
    id: bytes
    positions: list[Position]


class ScanKept(Message):
    id: bytes
    keys: Range
    spans: Spans  # Other keepers are asked for the keys outside them.
    limit: Annotated[int, Meta(ge=1)]
    with_values: bool


class ScanKeptRing(Message):
    id: bytes
    start: bytes
    end: bytes
    limit: Annotated[int, Meta(ge=1)]


class KeptRows(Message):
    rows: list[Row]  # By key, not by position.
    edge: bytes | None  # Where it was cut short.


READ_KEPT = Method("read_kept", ReadKept, list[bytes | None], bulk=True)  # It ends early if it grows large.
SCAN_KEPT = Method("scan_kept", ScanKept, KeptRows, bulk=True)
SCAN_KEPT_RING = Method("scan_kept_ring", ScanKeptRing, KeptRows, bulk=True)


class SnapshotServer:
    def __init__(self, mesh: Mesh, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        mesh.peers.serve(READ_KEPT, self._read)
        mesh.peers.serve(SCAN_KEPT, self._scan)
        mesh.peers.serve(SCAN_KEPT_RING, self._scan_ring)

    def _sealed(self, snapshot_id: bytes) -> Checkpoint:
        if snapshot_id not in self._checkpoints.sealed:
            raise DiskError("it has no copy of the snapshot")
        return self._checkpoints.opened(snapshot_id)

    @as_failed_call()
    def _read(self, asked: ReadKept) -> list[bytes | None]:
        checkpoint, records, size = self._sealed(asked.id), list[bytes | None](), 0
        for position in asked.positions[:SCAN_KEYS]:
            records.append(record := checkpoint.get(RECORDS + position))
            if (size := size + len(record or b"")) >= REPLY_BYTES:
                break
        return records

    @as_failed_call()
    def _scan(self, asked: ScanKept) -> KeptRows:
        checkpoint, (start, end, descending) = self._sealed(asked.id), asked.keys
        rows, size = list[Row](), 0
        for scanned, key in enumerate(_keys_in(checkpoint.scan(INDEX + start, INDEX + end, descending))):
            if scanned >= min(asked.limit, SCAN_KEYS) or size >= REPLY_BYTES:
                return KeptRows(rows, asked.keys.edge_before(key))
            cell = cell_at(position := position_of(key))
            if overlap([(cell, cell + 1)], asked.spans) and (record := checkpoint.get(RECORDS + position)):
                rows.append((key, record if asked.with_values else without_values(record)))
                size += len(record)
        return KeptRows(rows, None)

    @as_failed_call()
    def _scan_ring(self, asked: ScanKeptRing) -> KeptRows:
        rows, size = list[Row](), 0
        records = self._sealed(asked.id).scan(RECORDS + asked.start, RECORDS + asked.end)
        for scanned, (stored_at, record) in enumerate(records):
            if len(rows) >= asked.limit or scanned >= SCAN_RECORDS or size >= REPLY_BYTES:
                return KeptRows(rows, stored_at[AFTER_SPACE])
            size += len(record)
            if (
                not is_hidden(key := key_at(stored_at[AFTER_SPACE]))
                and entry_for(record[FLAGS_AT]) is not None
            ):
                rows.append((key, record))
        return KeptRows(rows, None)


def _keys_in(entries: Iterator[tuple[bytes, bytes]]) -> Iterator[bytes]:
    return (entry[AFTER_SPACE] for entry, _ in entries)
