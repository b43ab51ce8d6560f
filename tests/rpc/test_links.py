"""Peer links over real sockets: an idle one stays open, and a silent one is closed."""

import asyncio
from unittest.mock import Mock

import aiohttp
import pytest
from aiohttp.test_utils import RawTestServer

from cluster.rpc import links, streams


@pytest.fixture(params=links.PROTOCOLS)
async def loopback(monkeypatch, request):
    """A network that listens, with the frames that it got and the links that it lost."""
    monkeypatch.setattr(links, "HEARTBEAT_S", 0.5)
    monkeypatch.setattr(links, "SILENCE_S", 1.5)
    monkeypatch.setattr(streams, "HEARTBEAT_S", 0.3)
    monkeypatch.setattr(links, "PROTOCOLS", (request.param,))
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
        session.ws_connect(f"http://{address}{links.PATH}", protocols=links.PROTOCOLS) as socket,
    ):
        await socket.receive_str()
        assert (await socket.receive(10)).type in (aiohttp.WSMsgType.CLOSE, aiohttp.WSMsgType.CLOSED)


async def test_a_frame_over_the_limit_ends_its_link(loopback):
    network, address, frames, lost = loopback
    network.send(address, False, bytes(1001))
    async with asyncio.timeout(10):
        while not lost:  # noqa: ASYNC110 (a list has no event)
            await asyncio.sleep(0.01)
    assert frames.empty()


async def test_frames_come_whole_wherever_the_stream_is_cut():
    sent, transport = [b"a", b"", bytes(300), b"last"], Mock(is_closing=lambda: False)
    for frame in sent:
        streams.FrameStream(transport, print, 0).send(frame)
    data = b"".join(call.args[0] for call in transport.write.call_args_list)
    for size in range(1, len(data)):
        received = []
        stream = streams.FrameStream(transport, received.append, 1000)
        for start in range(0, len(data), size):
            stream.data_received(data[start : start + size])
        assert received == list(filter(None, sent))
