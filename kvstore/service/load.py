"""What the clients of all fronts hold together."""

from collections import Counter
from dataclasses import dataclass, field

from kvstore.model.problems import Overloaded
from kvstore.service.admission import SMALL_BYTES_MAX

HELD_BYTES_MAX = 128 << 20
SMALL_ROOM_BYTES = 16 << 20  # Beyond that, for requests that hold little.


@dataclass(slots=True)
class Load:
    connections: int = 0
    requests: int = 0
    held_bytes: int = 0
    released_bytes: int = 0  # All that was ever held and let go.
    abandoned_bytes: int = 0  # Of those, by clients that hung up.
    is_stopping: bool = False
    # By the id of each large answer's body: how many requests are sending it. It counts as held only once.
    senders: Counter[int] = field(default_factory=Counter)

    def check_room(self, size: int, own_bytes: int) -> None:
        """For a client that holds `own_bytes` already. One alone is always let through."""
        room = HELD_BYTES_MAX + (SMALL_ROOM_BYTES if own_bytes + size <= SMALL_BYTES_MAX else 0)
        if self.held_bytes + size > room and self.held_bytes > own_bytes:
            raise Overloaded("the node holds too much data for other requests; try again shortly")
