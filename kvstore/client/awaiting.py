"""`AsyncClient`'s transport: a session of aiohttp for each event loop and process that uses it."""

import asyncio
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from functools import lru_cache, partial

import aiohttp
from yarl import URL

from kvstore.client.headers import CommonHeaders
from kvstore.client.steps import (
    CONNECT_TIMEOUT_S,
    EVENTS,
    SLICE_BYTES,
    Reply,
    Request,
    no_answer,
    unreachable,
)

CONNECTIONS_MAX = 128  # To each node. Further calls wait their turn, which says nothing about the node.

_inherited: list[aiohttp.ClientSession] = []  # A forked child must not close these, even by collecting them.


class AsyncTransport:
    """Sends one request to one node with aiohttp, and raises `Unavailable` if no answer comes."""

    def __init__(self, headers: CommonHeaders, tls: ssl.SSLContext | None) -> None:
        self._headers = headers
        self._tls = tls
        self._sessions: dict[tuple[asyncio.AbstractEventLoop, bool], aiohttp.ClientSession] = {}
        self._process = os.getpid()

    async def send(self, url: str, request: Request, timeout_s: float) -> Reply:
        try:
            if request.body is None or len(request.body) <= SLICE_BYTES:
                return await self._exchange(url, request, request.headers, request.body, timeout_s)
            async with asyncio.timeout(None) as silence:
                headers = {**request.headers, "Content-Length": str(len(request.body))}
                slices = _slices(request.body, silence, timeout_s)
                return await self._exchange(url, request, headers, slices, timeout_s)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise unreachable(url, error) from error
        except (aiohttp.ClientError, OSError) as error:
            raise no_answer(url, error) from error

    async def close(self) -> None:
        self._drop_sessions_after_fork()
        for waits in (False, True):
            if session := self._sessions.pop((asyncio.get_running_loop(), waits), None):
                await session.close()

    async def _exchange(
        self,
        url: str,
        request: Request,
        headers: Mapping[str, str],
        body: bytes | AsyncIterator[bytes] | None,
        timeout_s: float,
    ) -> Reply:
        answer = await self._session(request.waits).request(
            request.method,
            URL(url + request.target, encoded=True),
            headers={**{name: value.decode() for name, value in self._headers().items()}, **headers},
            data=body,
            timeout=_timeout_of(timeout_s),
            allow_redirects=False,
            middlewares=(partial(_send_once, url),) if request.is_atomic else None,
            skip_auto_headers=None if body is None else ("Content-Type",),
        )
        if request.headers.get("Accept") == answer.content_type == EVENTS:
            return Reply(url, answer.status, answer.headers, b"", _chunks(url, answer))
        async with answer:
            return Reply(url, answer.status, answer.headers, await answer.read())

    def _session(self, waits: bool) -> aiohttp.ClientSession:
        """Requests that wait, such as watches, have their own session, or they would take all connections."""
        self._drop_sessions_after_fork()
        name = asyncio.get_running_loop(), waits
        if name not in self._sessions:
            for ended in [other for other in list(self._sessions) if other[0].is_closed()]:
                self._sessions.pop(ended, None)
            self._sessions[name] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0, limit_per_host=0 if waits else CONNECTIONS_MAX, ssl=self._tls or True
                ),
                auto_decompress=False,  # A value that was stored compressed comes back as it is.
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._sessions[name]

    def _drop_sessions_after_fork(self) -> None:
        if self._process != os.getpid():
            _inherited.extend(self._sessions.values())
            self._sessions, self._process = {}, os.getpid()


async def _chunks(url: str, answer: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    try:
        while chunk := await answer.content.readany():
            yield chunk
    except (aiohttp.ClientError, OSError) as error:
        raise no_answer(url, error) from error
    finally:
        answer.close()


async def _send_once(
    url: str, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp repeats a PUT or a DELETE whose connection breaks, unless the error is none of its own."""
    try:
        return await send(request)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
        raise
    except (aiohttp.ClientError, OSError) as error:
        raise no_answer(url, error) from error


@lru_cache(maxsize=64)
def _timeout_of(silence_s: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(sock_connect=min(silence_s, CONNECT_TIMEOUT_S), sock_read=silence_s)


async def _slices(body: bytes, silence: asyncio.Timeout, timeout_s: float) -> AsyncIterator[bytes]:
    """aiohttp times the answer only, so a node that stops taking a large body is timed here."""
    for start in range(0, len(body), SLICE_BYTES):
        silence.reschedule(asyncio.get_running_loop().time() + timeout_s)
        yield body[start : start + SLICE_BYTES]
    silence.reschedule(None)
