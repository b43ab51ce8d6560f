"""Accepts connections, and closes the idlest when descriptors run short.

It accepts them itself, because the event loop's server hides a connection until its TLS handshake ends.
"""

import asyncio
import errno
import resource
import socket
import ssl
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from cluster.tasks import Tasks
from kvstore.service.load import Load
from kvstore.system.addresses import split_address

CONNECTIONS_MAX = 8192
BACKLOG = 4096
ACCEPTS_PER_TICK = 64
HANDSHAKE_S = 10.0
NEW_S = 0.2
SWEEP_S = 0.5
SWEEP_S_EACH = 0.001  # More for each connection, so that thousands of idle ones cost little.
CLOSED_AT_ONCE = 1 / 16  # Of the limit, so that the search for the idlest is rare.
STUCK_S = 1.0  # A request that has run this long may be cut off too, if no connection is idle.

_SO_BINDTOIFINDEX, _NO_INTERFACE = 62, (1 << 31) - 1


class Connection(asyncio.Protocol, ABC):
    is_busy = False
    active_at: float  # When a request last began or ended.

    @property
    def is_peer_link(self) -> bool:
        return False

    @abstractmethod
    def abort(self) -> None: ...

    @abstractmethod
    def check_patience(self, now: float) -> None:
        """Give up on a client that has stalled."""


Front = Callable[[Callable[[Connection], None]], Connection]  # It is given what to call once it has closed.


class Listener:
    def __init__(self, load: Load, tls: ssl.SSLContext | None) -> None:
        self._load = load
        self._accepted_at = 0.0
        self.tls = tls
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._sockets: dict[socket.socket, Front] = {}
        # With the task that is opening it.
        self._connections: dict[Connection, asyncio.Task[None] | None] = {}
        # The other half is for the database and the links to peers, which clients must not starve.
        self._connections_max = _raise_file_limit(2 * CONNECTIONS_MAX) // 2
        self._tasks.every(SWEEP_S, self._sweep)

    @property
    def share_used(self) -> float:
        return len(self._connections) / self._connections_max

    @property
    def has_newcomers(self) -> bool:
        """Whether a connection is so new that its request may still be on its way."""
        return bool(self._connections) and monotonic() - self._accepted_at < NEW_S

    def start(self, address: str, front: Front) -> None:
        """Raises `OSError` if the address cannot be had."""
        found = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
        places, lacking = dict.fromkeys((family, place) for family, *_, place in found), 0
        for family, place in places:
            try:
                listening = socket.create_server(place, family=family, backlog=BACKLOG)
            except OSError as error:
                # A name may have addresses that this machine lacks, as localhost has ::1 where IPv6 is off.
                lacking += 1
                if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT) and lacking < len(places):
                    continue
                raise
            self._sockets[listening] = front
            listening.setblocking(False)
            self._watch(listening)

    def stop_accepting(self) -> None:
        """Closing a socket resets a connection that has just come, and its client cannot tell what was done.

        So on Linux it is bound to no interface instead: new clients are refused, and those are still served.
        """
        for listening in list(self._sockets):
            if sys.platform == "linux":
                with suppress(OSError):  # Before Linux 5.7 this needs a privilege.
                    listening.setsockopt(socket.SOL_SOCKET, _SO_BINDTOIFINDEX, _NO_INTERFACE)
                    continue
            self._accept(listening)
            self._close_socket(listening)

    async def close(self) -> None:
        for listening in list(self._sockets):
            self._close_socket(listening)
        await self._tasks.close()
        for connection in list(self._connections):
            connection.abort()

    def _close_socket(self, listening: socket.socket) -> None:
        del self._sockets[listening]
        self._loop.remove_reader(listening)
        listening.close()

    def _watch(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(min(ACCEPTS_PER_TICK, self._connections_max // 8 + 1)):
            try:
                accepted, _ = listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # Out of descriptors after all.
                self._close_the_idlest()
                self._loop.remove_reader(listening)
                self._loop.call_later(0.05, self._watch, listening)
                return
            if len(self._connections) >= self._connections_max and not self._close_the_idlest():
                accepted.close()
                continue
            self._accepted_at = monotonic()
            connection = self._sockets[listening](self._forget)
            self._connections[connection] = opening = self._tasks.spawn(self._open(connection, accepted))
            opening.add_done_callback(partial(_close_if_cancelled, accepted))
            self._load.connections = len(self._connections)

    async def _open(self, connection: Connection, accepted: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(
                lambda: connection,
                accepted,
                ssl=self.tls,
                ssl_handshake_timeout=HANDSHAKE_S if self.tls else None,
            )
        except OSError:
            accepted.close()
            self._forget(connection)
        if connection in self._connections:
            self._connections[connection] = None

    def _forget(self, connection: Connection) -> None:
        self._connections.pop(connection, None)
        self._load.connections = len(self._connections)

    def _close_the_idlest(self) -> bool:
        stuck_since = monotonic() - STUCK_S
        spare = [
            c
            for c in self._connections
            if not c.is_busy or (c.active_at < stuck_since and not c.is_peer_link)
        ]
        # One that has only just come may not have been read yet, so it goes after those that are stuck.
        spare.sort(key=lambda c: (c.active_at >= stuck_since, c.is_busy, c.active_at))
        for connection in spare[: int(self._connections_max * CLOSED_AT_ONCE) + 1]:
            if opening := self._connections[connection]:
                opening.cancel()
            connection.abort()
            self._forget(connection)
        return bool(spare)

    async def _sweep(self) -> None:
        now = monotonic()
        for connection in list(self._connections):
            connection.check_patience(now)
        await asyncio.sleep(len(self._connections) * SWEEP_S_EACH)


def _close_if_cancelled(accepted: socket.socket, opening: asyncio.Task[None]) -> None:
    """It may have been cancelled before it began."""
    if opening.cancelled():
        accepted.close()


def _raise_file_limit(wanted: int) -> int:
    """How many of the wanted descriptors the process may now have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses less than it calls its hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else max(soft, wanted), hard))
    return min(wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
