"""Peer links over real sockets: an idle one stays open, and a silent one is closed."""

import asyncio

import aiohttp
import pytest
from aiohttp.test_utils import RawTestServer

from cluster.rpc import links


@pytest.fixture
async def loopback(monkeypatch):
    """A network that listens, with the frames that it got and the links that it lost."""
    monkeypatch.setattr(links, "HEARTBEAT_S", 0.5)
    monkeypatch.setattr(links, "SILENCE_S", 1.5)
    network = links.WebSocketNetwork(cluster_secrets=(), tls=None, frame_bytes_max=1000)
    frames, lost = asyncio.Queue(), []
    network.attach(frames.put_nowait, lambda address, cause: lost.append(cause))
    async with RawTestServer(network.accept) as server:
        yield network, f"{server.host}:{server.port}", frames, lost
        await network.close()


async def test_pings_keep_an_idle_link_open(loopback):
    network, address, frames, lost = loopback
    network.send(address, False, b"frame")
    assert await asyncio.wait_for(frames.get(), 10) == b"frame"
    await asyncio.sleep(2 * links.SILENCE_S)
    assert not lost


async def test_a_link_without_pings_is_closed(loopback):
    _, address, _, _ = loopback
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(f"http://{address}{links.PATH}", protocols=[links.PROTOCOL]) as socket,
    ):
        await socket.receive_str()
        assert (await socket.receive(10)).type is aiohttp.WSMsgType.CLOSE
