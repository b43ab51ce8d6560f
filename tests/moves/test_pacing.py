"""A transfer rests in proportion to the clients' operations, but never starves."""

import pytest

from cluster.moves.pacing import Pacer
from tests.simulation.world import World


@pytest.mark.parametrize(
    ("operations", "work_s", "rest_s"),
    [(0, 0.01, 0), (10, 0.01, 0.02), (1000, 0.01, 0.1), (1000, 3600, 0.5)],
)
def test_the_rest_after_a_chunk(operations, work_s, rest_s):
    world = World(0)

    async def rest_after_a_chunk():
        pacer = Pacer(iter([0, work_s]).__next__, lambda: operations)
        with pacer.working():
            started = world.now
        await pacer.rest()
        return world.now - started

    assert world.run(rest_after_a_chunk()) == pytest.approx(rest_s, abs=0.001)
