"""What the client's calls return."""

from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict

import msgspec

NO_CONTEXT = "none"  # The context of a writer that has seen nothing.

Ttl = int | timedelta
QuorumSize = int | Literal["one", "majority", "all"]


class Quorums(TypedDict, total=False):
    """How many owners must answer a read or sync a write, and whether only owners count."""

    r: QuorumSize | None
    w: QuorumSize | None
    strict: bool


class _Stored(msgspec.Struct, frozen=True):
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
    context: str
    strict: bool
    etag: str | None = None
    fence: int | None = None  # After `if_absent`: above that of every earlier such write of the key.


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A key as it is exported and imported."""

    key: str
    siblings: tuple[Sibling, ...]


class KeyPage(msgspec.Struct, frozen=True):
    keys: list[str]
    cursor: str | None


class RecordPage(msgspec.Struct, frozen=True):
    records: list[Record]
    cursor: str | None


class ImportCounts(msgspec.Struct, frozen=True):
    imported: int
    skipped: int
    expired: int
