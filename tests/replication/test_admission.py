"""Who may start, and when the next round does."""

import asyncio
from types import SimpleNamespace

import pytest

from kvstore.model.problems import Overloaded
from kvstore.replication import cadence
from kvstore.service import admission
from kvstore.service.admission import LargeRequests, SmallRequests
from tests.simulation.world import scenario


def room_of(queue):
    before = queue.running
    while queue.running < queue.limit:
        queue.running += 1
    room, queue.running = queue.running - before, before
    return room


def serve(queue, *, start_s, seconds, per_s, took_s):
    for index in range(seconds * per_s):
        queue.running += 1
        queue.leave(took_s(index), start_s + index / per_s)


def test_small_requests_are_limited_only_while_even_the_quickest_is_slow():
    queue = SmallRequests()
    serve(queue, start_s=1, seconds=1, per_s=5000, took_s=lambda index: 2 if index % 100 else 0.001)
    assert room_of(queue) == admission.SMALL_RUNNING_MAX
    serve(queue, start_s=2, seconds=1, per_s=5000, took_s=lambda _: 1)
    assert room_of(queue) == pytest.approx(5000 * admission.TARGET_S, rel=0.05)
    serve(queue, start_s=3, seconds=3, per_s=5000, took_s=lambda _: 0.01)
    assert room_of(queue) == admission.SMALL_RUNNING_MAX


@scenario()
async def test_large_requests_take_turns_and_the_rest_is_refused_before_its_work(world):
    large, served = LargeRequests(lambda: False), []

    async def batch(number):
        async with large.turn(1000, 0):
            served.append(number)
            await asyncio.sleep(0.3)

    batches = asyncio.gather(*map(batch, range(20)), return_exceptions=True)
    await asyncio.sleep(0.25)
    assert served == [0, 1]
    with pytest.raises(Overloaded):
        large.check_room()
    async with large.turn(3, 100):
        assert served == [0, 1]
    assert [isinstance(end, Overloaded) for end in await batches] == [False] * 8 + [True] * 12
    assert served == list(range(8))


@scenario()
async def test_operations_wait_for_a_wave_but_not_for_a_lone_or_stalled_one(world):
    starts = []
    leading = cadence.FirstRoundCadence(world.loop, lambda: starts.append(world.now))

    async def wait_of(count, ends_after_s):
        operations, began, rounds = [SimpleNamespace(wave=None) for _ in range(count)], world.now, len(starts)
        for operation in operations:
            leading.add(operation)
        await world.until(lambda: len(starts) > rounds, step_s=0.0001)
        for operation in operations:
            world.loop.call_later(ends_after_s, operation.wave.leave)
        return starts[-1] - began

    assert await wait_of(1, 0.01) + await wait_of(10, 0.004) < 0.001
    assert 0.004 <= await wait_of(10, 5) < 0.007
    assert await wait_of(10, 5) == pytest.approx(cadence.GATHER_S_MAX, abs=0.001)
    await asyncio.sleep(cadence.STALLED_S)
    assert await wait_of(10, 5) + await wait_of(10, 5) < 0.001
