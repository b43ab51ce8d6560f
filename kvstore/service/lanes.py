"""One queue of requests. They wait for room before they begin, where waiting wastes no work."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from kvstore.model.problems import overloaded
from kvstore.service.room import Room

# Work is counted in plain operations. This many bytes cost about as much as one.
BYTES_PER_OPERATION = 4 << 10
WAITING_WORK_MAX = 32_768
RUNNING_MIN = 2  # Requests, however large.
STARTS_PER_TURN = 64  # For a client that has sent many requests at once.
HURRIED_STARTS, HURRY_AFTER_S = 4, 2.5  # Shorter turns, so that a long queue goes round within its patience.

STUCK_SHARE = 0.25  # Of the time-out. A request then stops counting, if others are quick.
STUCK_S_EACH = 0.0005  # More for each operation.
PATIENCE_S, LONG_PATIENCE_S = 1.0, 10.0
STANDING_S = 0.2  # A queue stands once its first has waited this long.
RECHECK_S = 0.02
FADE = 0.875  # Each answer leaves this much of the expectation that a larger one raised.


class Ticket(Struct, eq=False, gc=False):
    """The room that one request takes. As a context manager, it gives that back."""

    lane: "Lane"
    work: int
    started: float
    fetched_bytes: int = 0  # For the request to set: what it has brought into memory.

    def __enter__(self) -> "Ticket":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.lane.leave(self, has_failed=failure is not None)


class _Waiter(NamedTuple):
    work: int
    since: float
    on_turn: Callable[[bool], None]


class Lane:
    """Nobody enters while `is_blocked` says so."""

    def __init__(
        self,
        timeout_s: float,
        room_min: int,
        is_a_peer_silent: Callable[[], bool] = bool,
        is_blocked: Callable[[], bool] = bool,
    ) -> None:
        self._is_a_peer_silent = is_a_peer_silent
        self._loop = asyncio.get_running_loop()
        self._stuck_s, self._is_blocked = STUCK_SHARE * timeout_s, is_blocked
        self.room = Room(timeout_s, room_min)
        self._running: dict[Ticket, None] = {}  # The oldest first.
        self._waiting_work = 0
        self._queues = {PATIENCE_S: deque[_Waiter](), LONG_PATIENCE_S: deque[_Waiter]()}  # By their patience.
        self.waiting = 0
        self._starts_left = 0  # For the client whose turn it is.
        self._is_due = self._has_a_timer = False
        # An answer's size is known only once it is in memory, so each is expected to be like the last ones.
        self._expected_bytes = 0.0

    @property
    def has_a_standing_queue(self) -> bool:
        return any(its and self._loop.time() - its[0].since > STANDING_S for its in self._queues.values())

    def enter(self, work: int) -> Ticket | None:
        """None if there is no room, or others wait for it."""
        if (self.waiting and self._starts_left <= 0) or not self._has_room():
            return None
        self._starts_left -= 1
        ticket = Ticket(self, work + int(self._expected_bytes) // BYTES_PER_OPERATION, self._loop.time())
        self._running[ticket] = None
        room = self.room
        room.used += ticket.work
        if room.used > room.peak:
            room.peak = room.used
        return ticket

    def wait(self, work: int, on_turn: Callable[[bool], None], patience_s: float = PATIENCE_S) -> None:
        """`on_turn` is told True when it can `enter`, or False when its time is up. Raises `Overloaded`."""
        if self._waiting_work >= WAITING_WORK_MAX:
            raise overloaded()
        self._queues[patience_s].append(_Waiter(work, self._loop.time(), on_turn))
        self.waiting += 1
        self._waiting_work += work
        self._set_timer()

    async def turn(self, work: int) -> Ticket:
        """Raises `Overloaded` if it does not come in time."""
        if ticket := self.enter(work):
            return ticket
        granted: asyncio.Future[Ticket | None] = self._loop.create_future()

        def on_turn(is_in_time: bool) -> None:
            if not granted.cancelled():
                granted.set_result(self.enter(work) if is_in_time else None)

        self.wait(work, on_turn)
        try:
            ticket = await granted
        except asyncio.CancelledError:
            if not granted.cancelled() and (unused := granted.result()):
                self.leave(unused, has_failed=True)
            raise
        if not ticket:
            raise overloaded()
        return ticket

    def leave(self, ticket: Ticket, *, has_failed: bool = False) -> None:
        self._stop_counting(ticket)
        is_wanted = self.waiting > 0
        self.room.note_end(
            ticket.work, ticket.started, self._loop.time(), has_failed=has_failed, is_wanted=is_wanted
        )
        if not has_failed:
            faded = self._expected_bytes * FADE
            self._expected_bytes = ticket.fetched_bytes if ticket.fetched_bytes > faded else faded
        if is_wanted and not self._is_due:  # Once all that ends in this tick has made room.
            self._is_due = True
            self._loop.call_soon(self._give_turns)

    def _has_room(self) -> bool:
        return (
            self.room.used < self.room.size or len(self._running) < RUNNING_MIN
        ) and not self._is_blocked()

    def _give_turns(self) -> None:
        """The queues take turns, or a crowd of patient clients would use up all the time of the others."""
        self._is_due, now = False, self._loop.time()
        for patience_s, queue in self._queues.items():
            while queue and queue[0].since + patience_s <= now:
                self._call(queue.popleft(), is_in_time=False)
        for _ in range(self.waiting):
            if not (self.waiting and self._has_room()):
                return
            patience_s = next(it for it, queue in self._queues.items() if queue)
            queue = self._queues[patience_s] = self._queues.pop(patience_s)  # To the back.
            self._call(queue.popleft(), is_in_time=True)

    def _call(self, waiter: _Waiter, *, is_in_time: bool) -> None:
        self.waiting -= 1
        self._waiting_work -= waiter.work
        is_hurried = self._loop.time() - waiter.since > HURRY_AFTER_S
        self._starts_left = (HURRIED_STARTS if is_hurried else STARTS_PER_TURN) * is_in_time
        try:
            waiter.on_turn(is_in_time)
        finally:
            self._starts_left = 0

    def _set_timer(self) -> None:
        if self.waiting and not self._has_a_timer:
            self._has_a_timer = True
            self._loop.call_later(RECHECK_S, self._on_timer, self._loop.time() + RECHECK_S)

    def _on_timer(self, due_at: float) -> None:
        self._has_a_timer = False
        self._set_timer()
        self.room.note_lag(self._loop.time() - due_at, is_a_peer_silent=self._is_a_peer_silent())
        if self.room.was_quick:
            self._forget_the_stuck()
        self._give_turns()

    def _forget_the_stuck(self) -> None:
        latest, stuck = self._loop.time() - self._stuck_s, []
        for ticket in self._running:
            if ticket.started > latest:
                break
            if ticket.started + ticket.work * STUCK_S_EACH <= latest:
                stuck.append(ticket)
        for ticket in stuck:
            self._stop_counting(ticket)

    def _stop_counting(self, ticket: Ticket) -> None:
        if ticket in self._running:
            del self._running[ticket]
            self.room.used -= ticket.work
