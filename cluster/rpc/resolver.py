"""Looks host names up, each in a thread of its own.

A lookup cannot be cancelled, and the event loop has only a few threads for all of them. Retries of one name
on which the name server is silent would soon hold those threads, and no other name would be resolved.
"""

import asyncio
import socket
import threading
from contextlib import suppress

from aiohttp.abc import AbstractResolver, ResolveResult

LOOKUPS_MAX = 1024

_Found = list[tuple[socket.AddressFamily, str]]


class Resolver(AbstractResolver):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lookups: dict[str, asyncio.Future[_Found | str]] = {}  # A string is the cause of a failure.

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        """Callers share a lookup that is still running. Nothing is cached beyond that."""
        if host not in self._lookups:
            self._start(host)
        found = await asyncio.shield(self._lookups[host])
        if isinstance(found, str):
            raise OSError(None, f"cannot resolve {host}: {found}")
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(hostname=host, host=ip, port=port, family=its_family, proto=0, flags=flags)
            for its_family, ip in found
            if family in (socket.AF_UNSPEC, its_family)
        ]

    async def close(self) -> None:
        """The threads are daemons, so that a silent name server cannot delay the end of the process."""

    def _start(self, host: str) -> None:
        if len(self._lookups) >= LOOKUPS_MAX:
            raise OSError(None, "too many host names are being looked up")
        try:
            threading.Thread(target=self._look_up, args=[host], daemon=True).start()
        except RuntimeError as error:  # The process may have no more threads.
            raise OSError(None, str(error)) from error
        self._lookups[host] = self._loop.create_future()

    def _look_up(self, host: str) -> None:
        found: _Found | str
        try:
            entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            found = list(dict.fromkeys((family, str(place[0])) for family, *_, place in entries))
        except (OSError, UnicodeError) as error:
            found = str(error)
        with suppress(RuntimeError):  # The event loop has closed meanwhile.
            self._loop.call_soon_threadsafe(lambda: self._lookups.pop(host).set_result(found))
