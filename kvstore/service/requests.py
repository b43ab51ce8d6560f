"""What a front can ask of one key, and what comes back."""

from typing import Literal, NamedTuple

from msgspec import Struct

from kvstore.model.attempts import ClientAttempt
from kvstore.model.changes import Change, Effect
from kvstore.model.problems import Problem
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


Request = Get | Put | Delete | Apply
Result = Reading | Written | Effect
Outcome = Result | Problem


def bytes_fetched(outcome: Outcome) -> int:
    """The size of the values that it brings into memory."""
    size = 0
    if isinstance(outcome, (Reading, Effect)):
        for version in outcome.versions:
            size += len(version.value)
    return size
