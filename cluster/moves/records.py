"""What a move needs of the stored records, without knowing what is in them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from cluster.moves.hashtree import HashTree
from cluster.placement.ring import Span

Row = tuple[bytes, bytes]  # A position and the record stored there.


class RecordStore(Protocol):
    """Records that can be merged, in ring order. Each method may raise `CallFailed`."""

    @property
    def tree(self) -> HashTree: ...

    @property
    def watermark(self) -> int:
        """A number that must travel with the records: a receiver keeps the highest that it has seen."""

    def raise_watermark(self, watermark: int) -> None: ...

    def check_vouched(self, spans: Sequence[Span]) -> None:
        """Raise unless the tree is right, and damage has cost no record in these spans."""

    def scan(self, start: bytes, end: bytes) -> Iterator[Row]: ...

    def merge(self, rows: Sequence[Row]) -> None: ...

    def announce(self, rows: Sequence[Row]) -> None:
        """Tell those who follow this node's changes of these records, as if they had just been merged."""

    def discard(self, rows: Sequence[Row]) -> None:
        """Forget records that were just scanned."""

    def wipe(self) -> None: ...


def first_batch(rows: Iterable[Row], records_max: int, bytes_max: int) -> list[Row]:
    """The start of a scan, through the row that reaches either limit."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += len(row[1])
        if len(batch) >= records_max or size >= bytes_max:
            break
    return batch
