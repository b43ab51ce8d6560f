"""Who may start, who waits, and who is refused."""

import asyncio
from collections import Counter
from functools import partial

import pytest

from kvstore.model.problems import Overloaded
from kvstore.service import lanes
from kvstore.service.lanes import Lane
from kvstore.service.room import BUSY_SIZE_MAX, SIZE_MAX, Room
from tests.simulation.world import scenario

TIMEOUT_S = 2


class Server:
    """Works on all its requests at once, as a node does. So each takes as long as all of them need."""

    def __init__(self, loop, lane, per_s, delay_s):
        self._loop, self._lane, self.per_s, self._delay_s = loop, lane, per_s, delay_s
        self._running = 0
        self.ends = Counter()

    async def client(self, work, until):
        while self._loop.time() < until:
            try:
                with await self._lane.turn(work):
                    self._running += work
                    await asyncio.sleep(0.001)
                    await asyncio.sleep(took_s := max(self._delay_s, self._running / self.per_s))
                    self._running -= work
                self.ends["late" if took_s > TIMEOUT_S else "served"] += work
            except Overloaded:
                self.ends["refused"] += work
                await asyncio.sleep(0.01)

    async def serve(self, clients, work, seconds):
        self.ends.clear()
        until = self._loop.time() + seconds
        await asyncio.gather(*(self.client(work, until) for _ in range(clients)))


@pytest.mark.parametrize(("clients", "work", "seconds"), [(3000, 1, 4), (100, 100, 120)])
@scenario()
async def test_what_is_admitted_ends_in_time_however_much_is_offered(world, clients, work, seconds):
    server = Server(world.loop, Lane(TIMEOUT_S, 256), per_s=1000, delay_s=0.01)
    await server.serve(clients, work, seconds)
    assert (
        server.ends["served"] >= 0.8 * seconds * 1000 and server.ends["refused"] and not server.ends["late"]
    )


@scenario()
async def test_the_room_grows_while_requests_are_quick_and_shrinks_when_they_slow_down(world):
    lane = Lane(TIMEOUT_S, 256)
    server = Server(world.loop, lane, per_s=100_000, delay_s=0.1)
    serving = asyncio.create_task(server.serve(300, 10, 8))
    await asyncio.sleep(2)
    assert not lane.waiting and lane.room.size >= 2990
    server.per_s = 2000
    await asyncio.sleep(4)
    assert lane.room.size < 2000
    await serving
    assert not server.ends["late"]


def test_only_a_node_with_time_to_spare_has_the_largest_room():
    room = Room(TIMEOUT_S, 256)
    for lag_s, size in [(0, SIZE_MAX), (0.02, BUSY_SIZE_MAX), (0, SIZE_MAX)]:
        for _ in range(100):
            room.note_lag(lag_s, is_a_peer_silent=False)
            room.note_end(200, 0, 0.01, has_failed=False, is_wanted=True)
        assert room.size == size


@scenario()
async def test_turns_go_in_order_and_nobody_waits_for_long(world):
    lane, served = Lane(TIMEOUT_S, SIZE_MAX), []

    async def batch(number):
        with await lane.turn(SIZE_MAX):
            served.append(number)
            await asyncio.sleep(0.3)

    batches = asyncio.gather(*map(batch, range(10)), return_exceptions=True)
    await asyncio.sleep(0.25)
    assert served == [0, 1] and lane.has_a_standing_queue and not lane.enter(1)
    assert [isinstance(end, Overloaded) for end in await batches] == [False] * 8 + [True] * 2
    assert served == list(range(8))


@scenario()
async def test_a_full_queue_refuses_at_once(world):
    lane = Lane(TIMEOUT_S, 256, is_blocked=lambda: True)
    lane.wait(lanes.WAITING_WORK_MAX, lambda _: None)
    with pytest.raises(Overloaded):
        lane.wait(1, lambda _: None)


@pytest.mark.parametrize(("is_a_peer_silent", "wait_s_max"), [(True, 0.2), (False, 0.6)])
@scenario()
async def test_stuck_requests_shut_out_no_other(world, is_a_peer_silent, wait_s_max):
    lane, began = Lane(TIMEOUT_S, 256, lambda: is_a_peer_silent), world.now
    await asyncio.gather(*(lane.turn(1) for _ in range(500)))
    assert world.now - began < wait_s_max


@scenario()
async def test_requests_that_are_slow_by_nature_are_not_taken_for_a_load(world):
    server = Server(world.loop, Lane(TIMEOUT_S, 1024), per_s=10**9, delay_s=0.66)
    await server.serve(100, 36, 3)
    await server.serve(100, 36, 4)
    assert not server.ends["refused"] and server.ends["served"] >= 36 * 500


@scenario()
async def test_patient_clients_keep_their_places_and_hold_up_no_other(world):
    is_blocked, turns = [True], []
    lane = Lane(TIMEOUT_S, 256, is_blocked=lambda: is_blocked[0])
    for number in range(3):
        lane.wait(1, lambda is_in_time, it=number: turns.append((it, is_in_time)), lanes.LONG_PATIENCE_S)
        await asyncio.sleep(0.7)
    for name in "ab":
        lane.wait(1, lambda is_in_time, it=name: turns.append((it, is_in_time)))
    is_blocked[0] = False
    await asyncio.sleep(0.1)
    assert turns == [(it, True) for it in ("a", 0, "b", 1, 2)]


@scenario()
async def test_few_run_at_once_while_answers_are_large(world):
    lane = Lane(TIMEOUT_S, 256)

    def room():
        tickets = list(iter(lambda: lane.enter(1), None))
        for ticket in tickets:
            lane.leave(ticket, has_failed=True)
        return len(tickets)

    with await lane.turn(1) as ticket:
        ticket.fetched_bytes = 4 << 20
    assert room() == lanes.RUNNING_MIN
    for _ in range(100):
        lane.leave(await lane.turn(1))
    assert room() == 256


@scenario()
async def test_a_client_with_many_requests_gets_a_few_in_each_turn(world):
    is_blocked, started = [True], []
    lane = Lane(TIMEOUT_S, 256, is_blocked=lambda: is_blocked[0])
    for _ in range(3):
        lane.wait(1, lambda _: started.append(len(list(iter(lambda: lane.enter(1), None)))))
    is_blocked[0] = False
    await asyncio.sleep(0.1)
    assert started == [lanes.STARTS_PER_TURN] * 2 + [256 - 2 * lanes.STARTS_PER_TURN]


@scenario()
async def test_turns_get_shorter_so_that_a_slow_node_refuses_none_of_a_patient_crowd(world):
    lane, left, refused = Lane(TIMEOUT_S, 256), [100] * 150, []

    def take_turn(client, is_in_time):
        refused.extend([client] * (not is_in_time))
        while left[client] and (ticket := lane.enter(1)):
            left[client] -= 1
            world.loop.call_later(1, lane.leave, ticket)
        if left[client]:
            lane.wait(1, partial(take_turn, client), lanes.LONG_PATIENCE_S)

    for client in range(len(left)):
        take_turn(client, True)
    await world.until(lambda: not any(left), 100)
    assert not refused
