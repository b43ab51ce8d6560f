"""When the next round starts."""

import asyncio
from types import SimpleNamespace

import pytest

from kvstore.replication import cadence
from tests.simulation.world import scenario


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
