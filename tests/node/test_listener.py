"""A node that stops either serves a connection or refuses it, so a proxy knows what it may send again."""

import asyncio
import socket
import sys

import pytest

from kvstore.fronts.listener import Connection, Listener
from kvstore.service.load import Load
from tests.support.processes import free_port


class Greeter(Connection):
    def connection_made(self, transport):
        transport.write(b"hello")
        transport.close()

    def abort(self):
        pass

    def check_patience(self, now):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the socket is closed")
async def test_every_waiting_connection_is_served_and_later_ones_are_refused():
    listener, address = Listener(Load(), None), ("127.0.0.1", free_port())
    listener.start(f"127.0.0.1:{address[1]}", lambda _: Greeter())
    waiting = [socket.create_connection(address, 10) for _ in range(100)]  # More than one tick accepts.
    try:
        listener.stop_accepting()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address, 10).close()
        assert {await asyncio.to_thread(client.recv, 5) for client in waiting} == {b"hello"}
    finally:
        for client in waiting:
            client.close()
        await listener.close()
