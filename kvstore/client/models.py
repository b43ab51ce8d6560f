"""What the client's calls return."""

from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict

import msgspec

NO_CONTEXT = "none"  # The context of a writer that has seen nothing.

Ttl = float | timedelta  # Whole seconds.
QuorumSize = int | Literal["one", "majority", "all"]


class Quorums(TypedDict, total=False):
    """How many owners must answer a read or sync a write, and whether only owners count.

    None, like leaving one out, keeps the client's setting, or failing that the node's default.
    """

    r: QuorumSize | None
    w: QuorumSize | None
    strict: bool | None


class KeyRange(TypedDict, total=False):
    """The bounds and order of a listing. It covers `start` up to but not including `end`, in either order.

    It reads as of a `snapshot`, or with `consistent` from one of its own.
    """

    start: str | None
    end: str | None
    order: Literal["asc", "desc"] | None
    snapshot: str | None
    consistent: bool | None


class _Stored(msgspec.Struct, frozen=True):
    """A value with its content type, encoding and deadline."""

    value: bytes
    content_type: str | None = None
    content_encoding: str | None = None
    expires_at: datetime | None = None

    @property
    def text(self) -> str:
        return self.value.decode()

    def json(self) -> Any:
        return msgspec.json.decode(self.value)


class Sibling(_Stored, frozen=True, forbid_unknown_fields=True):
    """One of a key's concurrent values. A single read of a lone value does not say when it was written."""

    written_at: datetime | None = None


class Entry(_Stored, frozen=True, kw_only=True):
    """A key's only value."""

    context: str
    strict: bool
    etag: str | None = None  # None for a merge of siblings.


class Reading(msgspec.Struct, frozen=True):
    """All that a key holds: no value, one, or several."""

    siblings: tuple[Sibling, ...]
    context: str
    strict: bool
    etag: str | None = None  # Of a lone value.


class Written(msgspec.Struct, frozen=True):
    """The answer to a write. Pass its `context` or `etag` to a later write that builds on it."""

    context: str
    strict: bool
    etag: str | None = None
    fence: int | None = None  # After `if_absent`: above that of every earlier such write of the key.


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A key as it is exported and imported."""

    key: str
    siblings: tuple[Sibling, ...]


class KeyPage(msgspec.Struct, frozen=True):
    """One page of a listing of keys. The last page has no cursor."""

    keys: list[str]
    cursor: str | None


class ItemPage(msgspec.Struct, frozen=True):
    """One page of a listing of keys with their values. The last page has no cursor."""

    items: list[tuple[str, Reading]]
    cursor: str | None


class DeletedPage(msgspec.Struct, frozen=True):
    """How many keys one request of `delete_prefix` deleted, and where the next one goes on."""

    deleted: int
    cursor: str | None


class Event(msgspec.Struct, frozen=True):
    """A key's new state, or with the type "ready" the news that a watch is live."""

    type: Literal["put", "delete", "ready"]
    key: str = ""
    siblings: tuple[Sibling, ...] = ()
    etag: str | None = None  # Of a lone value.
    cursor: str | None = None  # Resumes the watch after this event. None among the existing keys.

    @property
    def value(self) -> bytes | None:
        """None for a delete. Of several siblings, it is the one written last."""
        return max(self.siblings, key=lambda it: it.written_at or 0).value if self.siblings else None


class Source(msgspec.Struct, frozen=True):
    """The cluster that records were exported from, and its epoch at that time."""

    cluster_id: str = ""
    epoch: int = 0


class RecordPage(msgspec.Struct, frozen=True):
    """One page of an export. The last page has no cursor, and a node of release 0.2.0 gives no source."""

    records: list[Record]
    cursor: str | None
    source: Source | None = None


class ImportCounts(msgspec.Struct, frozen=True):
    """How many records an import stored, left alone because their keys exist, or found expired."""

    imported: int
    skipped: int
    expired: int


class IndexSummary(msgspec.Struct, frozen=True):
    """An index of a table. It can be queried once `share_built` is 1."""

    name: str
    items: int | None
    share_built: float


class TableSummary(msgspec.Struct, frozen=True):
    """A table of the DynamoDB API. Its `definition` is the request that `CreateTable` would take."""

    name: str
    keys: list[str]
    items: int | None  # None in a snapshot.
    size_bytes: int | None
    ttl_attribute: str | None
    indexes: list[IndexSummary]
    definition: dict[str, Any]


class TableList(msgspec.Struct, frozen=True):
    tables: list[TableSummary]
    cursor: str | None


class TablePage(msgspec.Struct, frozen=True):
    """One page of a table's items, each in DynamoDB's JSON. The last page has no cursor."""

    items: list[msgspec.Raw]
    cursor: str | None


class Snapshot(msgspec.Struct, frozen=True):
    """A snapshot of the whole cluster."""

    name: str
    taken_at: datetime


class ListedSnapshot(Snapshot, frozen=True):
    """A snapshot, with the bytes that it alone holds, and whether the members that answer have all of it."""

    bytes: int
    readable: bool


class Schedule(msgspec.Struct, frozen=True):
    every_s: int
    keep: int


class SnapshotList(msgspec.Struct, frozen=True):
    """The snapshots, the oldest first."""

    snapshots: list[ListedSnapshot]
    schedule: Schedule | None


class Changes(msgspec.Struct, frozen=True):
    """What a restore does: the counts of keys and items, and the fate of each table that it redefines."""

    created: int = 0
    changed: int = 0
    deleted: int = 0
    unchanged: int = 0
    expired: int = 0
    tables: dict[str, str] = {}

    def __add__(self, other: "Changes") -> "Changes":
        return Changes(
            self.created + other.created,
            self.changed + other.changed,
            self.deleted + other.deleted,
            self.unchanged + other.unchanged,
            self.expired + other.expired,
            self.tables | other.tables,
        )


class RestorePage(msgspec.Struct, frozen=True):
    """One step of a restore. The last has no cursor."""

    changes: Changes
    cursor: str | None
