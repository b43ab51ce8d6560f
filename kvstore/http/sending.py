"""Sends a large answer at the client's pace, so that it counts as held for as long as it is in memory."""

import asyncio
import socket
from contextlib import suppress
from typing import cast

from aiohttp import web

from kvstore.http.exchange import CLIENT_PATIENCE_S
from kvstore.http.small_answers import Answer

SLICE_BYTES = 128 << 10
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # conda's Python lacks Linux's name for it.


def limit_buffers(transport: asyncio.Transport) -> None:
    """Or the kernel would take megabytes for a client that does not read, and TLS half of one."""
    transport.set_write_buffer_limits(SLICE_BYTES // 2)
    with suppress(OSError):  # The client may be gone already.
        # Unlike a small send buffer, this leaves the bytes in flight free to fill a long path.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, SLICE_BYTES)


async def send_in_slices(request: web.BaseRequest, response: Answer) -> None:
    body = b"" if request.method == "HEAD" else cast(bytes, response.body)
    try:
        async with asyncio.timeout(CLIENT_PATIENCE_S):
            await response.prepare(request)
            # Copies, because the unsent end of a view would keep the whole body alive.
            for start in range(0, len(body), SLICE_BYTES):
                await response.write(body[start : start + SLICE_BYTES])
    except OSError:
        if request.transport:
            request.transport.abort()
    response.body = None  # Or aiohttp would send it again as it ends the answer, and keep it while idle.
