"""Where a watcher is in every member's change log.

format (1) | cluster (4) | the cursor as msgpack | checksum (4)
"""

import base64
from collections.abc import Mapping
from typing import NamedTuple
from zlib import crc32

import msgspec

from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId
from kvstore.model.problems import BadRequest, CursorExpired
from kvstore.watch.logs import Offset

FORMAT = b"\x04"  # Listings have the lower numbers.
_CHECKSUM_BYTES = 4
_CLUSTER = slice(len(FORMAT), len(FORMAT) + _CHECKSUM_BYTES)
_CURSOR = slice(_CLUSTER.stop, -_CHECKSUM_BYTES)


class Checkpoint(NamedTuple):
    """A moment at which every member's log had been read to its end."""

    at_ms: int
    epoch: int
    removed: int  # How many members had been removed by then, and their keys moved to others.


NEVER = Checkpoint(0, 0, 0)


def checkpoint_now(mesh: Mesh) -> Checkpoint:
    """A checkpoint that holds once calls that start after this have read the logs to their end."""
    topology = mesh.membership.topology
    in_the_ring = len(topology.members) - len(topology.voters)
    at_ms = mesh.clock.now_ms() if mesh.clock.known else 0
    return Checkpoint(at_ms, topology.epoch, len(topology.removed) - in_the_ring)


class Cursor(NamedTuple):
    # None stands for a log that cannot be caught up with. A member that is missing has joined since.
    offsets: Mapping[NodeId, Offset | None]
    checkpoint: Checkpoint
    epoch: int = 0  # A node that has reached it knows all these members.
    lost: tuple[NodeId, ...] = ()  # Whose entries the watch has passed over, at any time since it began.


def text_of(cursor: Cursor, cluster_id: str) -> bytes:
    data = FORMAT + _checksum(cluster_id.encode()) + msgspec.msgpack.encode(cursor)
    return base64.urlsafe_b64encode(data + _checksum(data)).rstrip(b"=")


def parse(text: str, cluster_id: str) -> Cursor:
    try:
        data = base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
        if not data.startswith(FORMAT) or not data.endswith(_checksum(data[:-_CHECKSUM_BYTES])):
            raise ValueError
        cursor = msgspec.msgpack.decode(data[_CURSOR], type=Cursor)
    except ValueError:
        raise BadRequest("the cursor is damaged; send the id of an event unchanged") from None
    if data[_CLUSTER] != _checksum(cluster_id.encode()):
        raise expired("the cursor is from another cluster")
    return cursor


def expired(cause: str) -> CursorExpired:
    return CursorExpired(f"{cause}; start again without it, and with initial=true")


def _checksum(data: bytes) -> bytes:
    return crc32(data).to_bytes(_CHECKSUM_BYTES)
