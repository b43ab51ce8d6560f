"""Says what each request costs and in which lane it waits, for all protocols.

Kinds of request that take very different times have separate lanes, so that none shuts another out.
"""

from collections.abc import Awaitable, Callable
from functools import partial

from cluster.membership.mesh import Mesh
from kvstore.model.problems import overloaded
from kvstore.service.lanes import BYTES_PER_OPERATION, Lane, Ticket
from kvstore.service.load import OPERATION_BYTES, SMALL_BYTES_MAX, Load, Share
from kvstore.service.requests import Apply, Get, Put, Request

ATOMIC_WORK = PAGE_WORK = 4  # In plain operations.
LEDGER_STEPS, STEPS_PER_KEY = 3, 2  # The atomic operations of a transaction.
SMALL_OPERATIONS_MAX = 16


class Admission:
    """A turn is awaited, and then used as a context manager. The wait raises `Overloaded`."""

    def __init__(self, mesh: Mesh, timeout_s: float, is_behind: Callable[[], bool]) -> None:
        """Large requests wait while the disk or the links are behind, or these would refuse them halfway."""
        self.load = Load()
        lane = partial(Lane, timeout_s, is_a_peer_silent=partial(_is_a_peer_silent, mesh))
        self._reads, self._writes, self._atomic, self._pages = lane(256), lane(256), lane(512), lane(1024)
        self._transactions, self._large = lane(1024), lane(1024, is_blocked=is_behind)

    @property
    def waiting(self) -> int:
        lanes = self._reads, self._writes, self._atomic, self._pages, self._transactions, self._large
        return sum(lane.waiting for lane in lanes)

    def check_room_for(self, body_bytes: int, own_bytes: int) -> None:
        """Ask before reading a body, for a client that holds `own_bytes` already."""
        if body_bytes > SMALL_BYTES_MAX:
            if self._large.has_a_standing_queue:
                raise overloaded()
            self.load.check_room(body_bytes, own_bytes)

    def lane_and_work(self, request: Request) -> tuple[Lane, int]:
        if isinstance(request, Get):
            return self._reads, 1
        if isinstance(request, Apply):
            return self._sized(self._atomic, ATOMIC_WORK, request.change.bytes_sent)
        return self._sized(self._writes, 1, len(request.value) if isinstance(request, Put) else 0)

    def read(self) -> Awaitable[Ticket]:
        return self._reads.turn(1)

    def page(self) -> Awaitable[Ticket]:
        return self._pages.turn(PAGE_WORK)

    def bulk(self, operations: int) -> Awaitable[Ticket]:
        """For a request that makes many writes of its own."""
        return (self._large if operations > SMALL_OPERATIONS_MAX else self._writes).turn(operations)

    def batch(self, operations: int, share: Share) -> Awaitable[Ticket]:
        """`share` holds the request's body."""
        return self._turn(self._atomic, operations, operations, share)

    def changes(self, keys: int, share: Share) -> Awaitable[Ticket]:
        return self._turn(self._atomic, keys, keys * ATOMIC_WORK, share)

    def transaction(self, keys: int, share: Share) -> Awaitable[Ticket]:
        return self._turn(
            self._transactions, keys, (LEDGER_STEPS + keys * STEPS_PER_KEY) * ATOMIC_WORK, share
        )

    async def _turn(self, lane: Lane, keys: int, work: int, share: Share) -> Ticket:
        is_large = keys > SMALL_OPERATIONS_MAX
        lane, work = self._sized(self._large if is_large else lane, work, share.held_bytes)
        ticket = await lane.turn(work)
        if is_large:
            try:
                share.hold(keys * OPERATION_BYTES)
            except BaseException:
                lane.leave(ticket, has_failed=True)
                raise
        return ticket

    def _sized(self, lane: Lane, work: int, size: int) -> tuple[Lane, int]:
        return self._large if size > SMALL_BYTES_MAX else lane, work + size // BYTES_PER_OPERATION


def _is_a_peer_silent(mesh: Mesh) -> bool:
    return not all(map(mesh.is_responsive, mesh.membership.topology.nodes))
