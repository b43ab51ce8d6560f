"""Peer links over real sockets: an idle one stays open, and a silent one is closed."""

import asyncio
from unittest.mock import Mock

import aiohttp
import pytest
from aiohttp.test_utils import RawTestServer

from cluster.rpc import links, streams


@pytest.fixture
async def loopback(monkeypatch):
    """A network that listens, with the frames that it got and the links that it lost."""
    monkeypatch.setattr(streams, "HEARTBEAT_S", 0.3)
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
    await asyncio.sleep(2 * (streams.SILENT_BEATS_MAX + 1) * streams.HEARTBEAT_S)
    assert not lost


async def test_a_link_without_pings_is_closed(loopback):
    _, address, _, _ = loopback
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(f"http://{address}{links.PATH}", protocols=[links.PROTOCOL]) as socket,
    ):
        await socket.receive_str()
        assert (await socket.receive(10)).type in (aiohttp.WSMsgType.CLOSE, aiohttp.WSMsgType.CLOSED)


async def test_a_node_of_the_first_release_is_refused(loopback):
    _, address, _, _ = loopback
    async with aiohttp.ClientSession() as session:
        with pytest.raises(aiohttp.WSServerHandshakeError, match="400"):
            await session.ws_connect(f"http://{address}{links.PATH}", protocols=["kvstore.1"])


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


@pytest.fixture
async def pair():
    """A network that sends, one that listens, its address, and the frames and losses of both."""
    sender, receiver = (
        links.WebSocketNetwork(cluster_secrets=["old"], tls=None, frame_bytes_max=1000) for _ in range(2)
    )
    events = asyncio.Queue()
    for network in (sender, receiver):
        network.attach(events.put_nowait, lambda address, cause: events.put_nowait(cause))
    async with RawTestServer(receiver.accept) as server:
        address = f"{server.host}:{server.port}"
        sender.send(address, False, b"first")
        assert await asyncio.wait_for(events.get(), 10) == b"first"
        yield sender, receiver, address, events
        await sender.close()
        await receiver.close()


async def test_a_peer_with_a_withdrawn_secret_is_heard_no_more(pair):
    sender, receiver, address, events = pair
    receiver.use(["new"], None)
    sender.send(address, False, b"second")
    assert await asyncio.wait_for(events.get(), 10) == "the connection closed"


async def test_a_peer_with_a_withdrawn_secret_is_told_no_more(pair):
    sender, _, address, events = pair
    sender.use(["new"], None)
    sender.send(address, False, b"second")
    assert await asyncio.wait_for(events.get(), 10) == "it has another cluster secret"


async def test_a_rotation_in_three_rounds_loses_no_frame(pair):
    sender, receiver, address, events = pair
    for secrets in (["old", "new"], ["new", "old"], ["new"]):
        for network in (sender, receiver):
            sender.send(address, False, b"before")
            network.use(secrets, None)
            sender.send(address, False, b"after")
            await network.wait_replaced()
            assert {await asyncio.wait_for(events.get(), 10) for _ in range(2)} == {b"before", b"after"}
