"""When large messages count as a queue, which makes a node refuse further large requests."""

import asyncio

import pytest

from tests.simulation.world import scenario


@pytest.mark.parametrize("slow_peers", [1, 2])
@scenario(request_timeout_s=5)
async def test_links_are_behind_while_a_large_write_is_late_at_several_peers(world, slow_peers):
    first, *others = await world.found(3)

    async def is_behind(node):
        return node.mesh.peers.links_are_behind()

    for peer in others[:slow_peers]:
        world.network.bytes_per_s[peer.address] = 1 << 19
    writing = asyncio.ensure_future(first.put("large", bytes(1 << 20)))
    await asyncio.sleep(0.2)
    assert not await first.call(is_behind)
    await asyncio.sleep(0.8)
    assert await first.call(is_behind) == (slow_peers > 1)
    await writing
    await asyncio.sleep(1)
    assert not await first.call(is_behind)
