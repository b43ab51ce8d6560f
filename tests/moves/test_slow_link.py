"""A join on real processes, through a link that needs longer for one value than any time-out allows."""

import asyncio
from contextlib import suppress
from random import Random

import pytest

from tests.support.processes import Cluster, free_port

pytestmark = pytest.mark.slow

BYTES_PER_S = 5_000_000 // 8


async def slow_link_to(address, connections):
    """A server whose connections all share the link's rate."""
    link = asyncio.Lock()

    async def carry(reader, writer):
        with suppress(OSError):
            while data := await reader.read(16 << 10):
                async with link:
                    await asyncio.sleep(len(data) / BYTES_PER_S)
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        connections.append(asyncio.current_task())
        try:
            far_reader, far_writer = await asyncio.open_connection(*address.split(":"))
        except OSError:
            writer.close()
        else:
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    return await asyncio.start_server(relay, "127.0.0.1", free_port())


async def test_a_join_over_five_megabits_with_values_of_four_mebibytes_finishes(tmp_path):
    data, connections = {f"k{index}": Random(index).randbytes(4 << 20) for index in range(2)}, []
    with Cluster(tmp_path, 2) as cluster:
        for key, value in data.items():
            cluster[0].http.put(f"/v1/kv/{key}?w=all", content=value).raise_for_status()
        joiner = cluster.new_node()
        link = await slow_link_to(joiner.address, connections)
        try:
            joiner.start("--advertise", "{}:{}".format(*link.sockets[0].getsockname()))
            await asyncio.to_thread(cluster.wait_settled, timeout_s=120)
            assert {key: joiner.http.get(f"/v1/local/{key}").content for key in data} == data
        finally:
            link.close()
            cluster.close()
            await asyncio.gather(*connections)
