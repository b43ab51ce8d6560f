"""The connections, requests and bytes that the clients of all fronts hold together."""

from collections import Counter
from dataclasses import dataclass, field

from kvstore.model.problems import Overloaded

SMALL_BYTES_MAX = 64 << 10
HELD_BYTES_MAX = 128 << 20
SMALL_ROOM_BYTES = 16 << 20  # Beyond that, for requests that hold little.
OPERATION_BYTES = 1 << 10  # About what one of a batch takes in memory while it runs, besides its value.


@dataclass(slots=True)
class Load:
    """The totals of one node."""

    connections: int = 0
    requests: int = 0
    held_bytes: int = 0
    released_bytes: int = 0  # All that was ever held and let go.
    abandoned_bytes: int = 0  # Of those, by clients that hung up.
    senders: Counter[int] = field(default_factory=Counter)  # By the id of a large answer that is being sent.
    is_stopping: bool = False

    def check_room(self, size: int, own_bytes: int) -> None:
        """For a client that holds `own_bytes` already. One alone is always let through."""
        room = HELD_BYTES_MAX + (SMALL_ROOM_BYTES if own_bytes + size <= SMALL_BYTES_MAX else 0)
        if self.held_bytes + size > room and self.held_bytes > own_bytes:
            raise Overloaded("the node holds too much data for other requests; try again shortly")


@dataclass(slots=True)
class Share:
    """The bytes that one request holds, counted against the node's limit until it is released."""

    load: Load
    held_bytes: int = 0
    answer: bytes = b""  # Kept here, so that its id stays its own for as long as `load` counts it.

    def hold(self, size: int) -> None:
        self.load.check_room(size, self.held_bytes)
        self.load.held_bytes += size
        self.held_bytes += size

    def hold_answer(self, body: bytes) -> None:
        """Count a large answer once, until the last request that sends these very bytes has ended."""
        if id(body) not in self.load.senders:
            self.load.check_room(len(body), self.held_bytes)
            self.load.held_bytes += len(body)
        self.load.senders[id(body)] += 1
        self.answer = body

    def release(self, *, has_hung_up: bool) -> None:
        load, body, self.answer = self.load, self.answer, b""
        if body:
            load.senders[id(body)] -= 1
            if not load.senders[id(body)]:
                del load.senders[id(body)]
                self.held_bytes += len(body)
        load.held_bytes -= self.held_bytes
        load.released_bytes += self.held_bytes
        load.abandoned_bytes += self.held_bytes * has_hung_up
