"""What the three protocols have in common."""

import re
from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import Literal, get_args

from msgspec import Struct

from kvstore.model.problems import DiskFull, Problem, TooLarge

VERSION = b"1.6.18"  # Clients go by it.
KEY_BYTES_MAX = 250

Store = Literal["set", "add", "replace", "cas", "append", "prepend"]
Op = (
    Store
    | Literal["get", "touch", "claim", "delete", "incr", "decr", "flush", "stats", "auth", "say", "quit"]
)
STORES: tuple[Store, ...] = get_args(Store)

_NEEDS_ESCAPES = re.compile("[%\x00-\x1f\x7f-\x9f\udc80-\udcff]")


class Status(Enum):
    DONE = auto()
    ABSENT = auto()
    CHANGED = auto()  # Its cas value is another.
    NOT_STORED = auto()
    NOT_A_NUMBER = auto()


class Result(Struct, gc=False):
    status: Status = Status.DONE
    value: bytes = b""
    flags: int = 0
    cas: int = 0
    ttl_s: int = -1
    claim: bytes = b""  # W if this client is to fetch the value anew, and Z if another is.
    stats: dict[str, object] | None = None


Outcome = Result | Problem


class Command(Struct, gc=False):
    """`say` only answers, and `quit` then closes the connection."""

    op: Op
    answer: Callable[[Outcome], bytes]
    key: bytes = b""
    value: bytes = b""
    flags: int = 0
    exptime: int | None = None  # None leaves the deadline as it is.
    cas: int | None = None
    delta: int = 0
    creation_exptime: int | None = None  # With this, an absent key is created with `value`.
    claim_within_s: int = 0
    refusal: Problem | None = None  # Its value was not taken.
    may_log_in: bool = False  # The text protocol's `set` carries the token, until the client has shown one.
    is_quiet_get: bool = False  # Part of a multi-get, which the next command with an answer ends.
    is_a_set: bool = False  # By its name in the protocol, also where a condition makes `op` another.

    @property
    def deletes_the_old_value(self) -> bool:
        """As in memcached, a `set` that has no room must not leave the value that it was to replace."""
        return self.is_a_set and isinstance(self.refusal, TooLarge | DiskFull)


Parser = Generator[Command | None, None, None]  # None asks for more input.


class Unread:
    """The bytes that have come. `check_size` raises a `Problem` for a value that is not to be read."""

    def __init__(self, check_size: Callable[[int], None]) -> None:
        self.data = bytearray()
        self._check_size = check_size

    def take(self, size: int) -> Generator[None, None, bytes]:
        while len(self.data) < size:
            yield None
        taken = bytes(memoryview(self.data)[:size])
        del self.data[:size]
        return taken

    def skip(self, size: int) -> Generator[None, None, None]:
        while len(self.data) < size:
            size -= len(self.data)
            self.data.clear()
            yield None
        del self.data[:size]

    def refusal(self, value_bytes: int) -> Problem | None:
        try:
            self._check_size(value_bytes)
        except Problem as problem:
            return problem.with_traceback(None)
        return None


def stored_key(key: bytes) -> str:
    text = key.decode("utf-8", "surrogateescape")
    return text if text.isprintable() and "%" not in text else _NEEDS_ESCAPES.sub(_escaped, text)


def _escaped(found: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in found[0].encode(errors="surrogateescape"))
