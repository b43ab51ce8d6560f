"""The types of what clients send and get. Answers are plain dicts at run time, so they cost nothing."""

from typing import Annotated, NotRequired, Required, TypedDict, get_args

from kvstore.model import contexts, limits
from kvstore.model.grants import Role
from kvstore.service.fences import Source
from kvstore.service.fields import stated
from kvstore.service.requests import Mode

Int64 = Annotated[int, stated(format="int64")]
Time = Annotated[str, stated(format="date-time")]
Ttl = Annotated[int, stated(minimum=1, maximum=limits.TTL_MAX_S)]
QuorumMode = Annotated[str, stated(enum=get_args(Mode))]
QuorumSize = (
    Annotated[int, stated(minimum=1, maximum=limits.COPIES_MAX)]
    | Annotated[str, stated(enum=["one", "majority", "all"])]
)
Context = Annotated[
    str,
    stated("Opaque. A write with it replaces only what its answer showed.", maxLength=contexts.LENGTH_MAX),
]
RoleName = Annotated[str, stated(enum=[role.name.lower() for role in Role if role])]
Cursor = Annotated[str | None, stated("Send it back until it is null. A page before the last may be empty.")]


class Value(TypedDict):
    """One value of a key."""

    value: bytes
    content_type: str | None
    content_encoding: str | None
    written_at: Time
    expires_at: Time | None


class Facts(TypedDict, total=False):
    """What a problem may come with, for a program to act on."""

    context: Context
    etag: str
    siblings: list[Value]
    needed: int
    answered: list[str]
    failed: dict[str, str]
    index: Annotated[
        int, stated("The record of an import, or the operation of a transaction, that is at fault.")
    ]
    stamp: Annotated[int, stated("The stamp that a late attempt would have needed.")]
    locked: Annotated[bool, stated("Whether a transaction kept the request from its key.")]
    maybe_applied: Annotated[bool, stated("Whether a failed write can still take effect.")]


class Failure(Facts):
    """A problem, whether of a whole request or of one operation."""

    status: int
    code: Annotated[str, stated("Stable; programs should go by it.")]
    detail: Annotated[str, stated("The cause and the remedy.")]


class Result(Facts, total=False):
    """The outcome for one key, with the status that a single request would get."""

    status: Required[int]
    code: str
    detail: str
    quorum: QuorumMode
    fence: Int64
    value: bytes
    content_type: str | None
    content_encoding: str | None
    written_at: Time
    expires_at: Time | None


class ProblemDetails(Failure):
    """The body of an error, as RFC 9457 lays it out."""

    type: str
    title: str
    results: NotRequired[Annotated[list[Result], stated("Of a refused transaction, by operation.")]]


class Results(TypedDict):
    """One result for each operation, in order."""

    results: list[Result]


class Item(Result):
    """A listed key, and the result of reading it."""

    key: str


class KeyPage(TypedDict, total=False):
    """A page of a listing."""

    keys: Required[list[str]]
    cursor: Required[Cursor]
    items: list[Item]


class Deleted(TypedDict):
    """How many keys one page of a deletion held."""

    deleted: int
    cursor: Cursor


class Exported(TypedDict):
    """A key with all its values."""

    key: str
    siblings: list[Value]


class ExportPage(TypedDict):
    """A page of an export. An import that is given its source raises fences above those of that epoch."""

    records: list[Exported]
    cursor: Cursor
    source: Source


class Granted(TypedDict):
    """A role, with the prefix that it covers."""

    role: RoleName
    prefix: str


class GrantedTable(TypedDict):
    """A role on one table."""

    role: RoleName
    table: str


class Token(TypedDict):
    """What a client may do. A role with an empty prefix covers every table too."""

    grants: list[Granted]
    tables: NotRequired[list[GrantedTable]]


class Probe(TypedDict):
    """The answer of a probe that passes."""

    status: str
