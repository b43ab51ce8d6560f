"""What the cluster notes of a snapshot, and which of its keepers can be asked for what. No I/O."""

import re
from collections.abc import Container, Iterable
from enum import StrEnum

from msgspec import Struct

from cluster.placement.ring import CELLS, NodeId, Span, joined, overlap, spans_of, without
from cluster.placement.topology import Topology
from kvstore.model.limits import SNAPSHOT_NAME
from kvstore.model.problems import BadRequest

TEMPORARY_MARK = "~"  # The first character of a temporary snapshot's name.

Kept = dict[NodeId, list[Span]]  # The spans that each keeper has.

_NAME = re.compile(SNAPSHOT_NAME)


class Kind(StrEnum):
    NAMED = "named"
    SCHEDULED = "scheduled"
    TEMPORARY = "temporary"  # For one export or listing. It ends once that no longer reads it.


class Snapshot(Struct, frozen=True, omit_defaults=True):
    """It is stored by field names, so fields can be added."""

    name: str
    id: bytes  # Random, and the name of its checkpoints.
    kind: Kind
    taken_ms: int = 0  # The time by which its deadlines are judged.
    kept: Kept = {}
    reader: bytes = b""  # Of a temporary one: the identity of the token that asked for it.

    @property
    def is_pending(self) -> bool:
        return not self.kept

    def cover(self, keepers: Iterable[NodeId]) -> Kept | None:
        """Share the ring out among the first of these keepers, or return None if they do not have all."""
        shares: Kept = {}
        left = [(0, CELLS)]
        for keeper in keepers:
            if share := overlap(left, self.kept.get(keeper, [])):
                shares[keeper], left = share, without(left, share)
        return None if left else shares

    def span_at(self, keeper: NodeId, cell: int) -> Span | None:
        """What the keeper has from this cell on without a gap."""
        first = next(iter(overlap([(cell, CELLS)], self.kept[keeper])), None)
        return first if first and first[0] == cell else None


def kept_by(counted: Container[NodeId], topology: Topology) -> Kept:
    """During a move the old owners keep it, since the new ones may still be fetching their data."""
    kept: Kept = {}
    for span in spans_of(*topology.rings):
        for owner in next(filter(None, topology.owner_groups(span[0])), ()):
            if owner in counted:
                kept.setdefault(owner, []).append(span)
    return {keeper: joined(spans) for keeper, spans in kept.items()}


def checked_name(name: str, *, may_be_temporary: bool = False) -> str:
    if not _NAME.fullmatch(name.removeprefix(TEMPORARY_MARK) if may_be_temporary else name):
        raise BadRequest(
            "a snapshot's name has 1 to 64 letters, digits, dots, dashes and underscores, "
            "and begins with a letter or a digit"
        )
    return name
