"""What a front can ask of keys, and what comes back."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from kvstore.listing.pages import KeyPage
from kvstore.model.attempts import ClientAttempt
from kvstore.model.changes import Change, Effect, Look, Remove, Replace
from kvstore.model.problems import BadRequest, Problem
from kvstore.replication.quorum import MAJORITY
from kvstore.replication.reads import Reading
from kvstore.replication.writes import Written

Mode = Literal["strict", "sloppy", "linearizable"]


class Consistency(NamedTuple):
    """The quorum that a client asks for."""

    size: int = MAJORITY  # A number of nodes, `MAJORITY` or `ALL`.
    mode: Mode | None = None  # None leaves it to the node's --default-quorum.


DEFAULT = Consistency()
STRICT = Consistency(mode="strict")


class Get(Struct, gc=False):
    """Reads a key. Its result is a `Reading`."""

    key: str
    consistency: Consistency = DEFAULT


class Put(Struct, gc=False):
    """Overwrites a key, or replaces what a context has seen of it. Its result is `Written`."""

    key: str
    value: bytes
    consistency: Consistency = DEFAULT
    content_type: str = ""
    content_encoding: str = ""
    context: str | None = None
    attempt: ClientAttempt | None = None
    ttl_ms: int | None = None
    expires_ms: int = 0  # A deadline that was read, and is to be kept.


class Delete(Struct, gc=False):
    """Deletes a key, or what a context has seen of it. Its result is `Written`."""

    key: str
    consistency: Consistency = DEFAULT
    context: str | None = None
    attempt: ClientAttempt | None = None


class Apply(Struct, gc=False):
    """Changes a key atomically. Its result is an `Effect`."""

    key: str
    change: Change
    consistency: Consistency = DEFAULT
    attempt: ClientAttempt | None = None


class Rerun(Struct, forbid_unknown_fields=True):
    """Marks the requests of a client that has lost a race and reads again, so that it does not starve."""

    name: Annotated[str, Meta(min_length=1, max_length=64, description="The same in all of them.")]
    age: Annotated[float, Meta(ge=0, le=3600, description="Seconds since the client first tried.")]
    keep: Annotated[bool, Meta(description="Keep the keys of this read locked for a moment.")] = False


class Transact(Struct, gc=False):
    """Changes of distinct keys that take effect together or not at all. Its result is a `Decision`."""

    changes: Sequence[tuple[str, Change]]
    consistency: Consistency = STRICT
    attempt: ClientAttempt | None = None
    request_id: str | None = None  # A repeat with it gets the first answer.
    once: str | None = None  # Of the transactions with this name, whatever their changes, only one commits.
    rerun: Rerun | None = None
    is_single: bool = False  # Whether it stands for a write of one key.


Request = Get | Put | Delete | Apply
Result = Reading | Written | Effect
Outcome = Result | Problem


def change_of(request: Request) -> Change:
    """The atomic operation that does what the request does, for a transaction."""
    if isinstance(request, Get):
        return Look()
    if isinstance(request, Apply):
        return request.change
    if request.context is not None:
        raise BadRequest("a write with a context cannot be in a transaction, or have an Idempotency-Key")
    if isinstance(request, Delete):
        return Remove()
    return Replace(request.value, request.ttl_ms, request.content_type, request.content_encoding)


def bytes_fetched(outcome: Outcome) -> int:
    """The size of the values that it brings into memory."""
    size = 0
    if isinstance(outcome, (Reading, Effect)):
        for version in outcome.versions:
            size += len(version.value)
    return size


def bytes_in(page: KeyPage) -> int:
    return sum(len(key) + bytes_fetched(reading) for key, reading in page.items)
