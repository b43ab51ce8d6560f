"""A link after its handshake: each frame is its length and its bytes. An empty one is a heartbeat.

It takes the connection over from aiohttp, whose WebSockets wake a task at each end for every frame.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import cast

log = logging.getLogger(__name__)

HEARTBEAT_S = 2.0
SILENT_BEATS_MAX = 3  # Counted, not timed, so that a node's own freeze ends no link.
_LENGTH_BYTES = 4


class FrameStream(asyncio.Protocol):
    def __init__(
        self, transport: asyncio.Transport, on_frame: Callable[[bytes], None], frame_bytes_max: int
    ) -> None:
        self._transport = transport
        self._on_frame = on_frame
        self._frame_bytes_max = frame_bytes_max
        self._chunks: list[bytes] = []
        self._missing = 0  # Bytes that must still come before the chunks are worth joining.
        self._silent_beats = 0
        self._closed = asyncio.get_running_loop().create_future()
        self._former = cast(asyncio.Protocol, transport.get_protocol())
        transport.set_protocol(self)

    @property
    def backlog_bytes(self) -> int:
        return 0 if self._closed.done() else self._transport.get_write_buffer_size()

    def send(self, frame: bytes) -> None:
        if not (self._closed.done() or self._transport.is_closing()):
            self._transport.write(len(frame).to_bytes(_LENGTH_BYTES) + frame)

    async def run(self, *, speaks_first: bool) -> None:
        """Until the connection ends or falls silent, as it does when a partition has broken it."""
        self._silent_beats = 1
        try:
            while self._silent_beats <= SILENT_BEATS_MAX and not self._closed.done():
                if speaks_first or not self._silent_beats:
                    self.send(b"")
                self._silent_beats += 1
                await asyncio.wait([self._closed], timeout=HEARTBEAT_S)
        finally:
            self._abort()

    def data_received(self, data: bytes) -> None:
        self._silent_beats = 0
        if self._chunks:
            self._chunks.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return
            data, self._chunks = b"".join(self._chunks), []
        try:
            self._deliver(data)
        except ValueError as error:
            log.debug("closed a peer link: %r", error)
            self._abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._chunks = []
        self._closed.set_result(None)
        self._former.connection_lost(exc)

    def _deliver(self, data: bytes) -> None:
        at, end = 0, len(data)
        while at < end:
            start = at + _LENGTH_BYTES
            size = int.from_bytes(data[at:start]) if start <= end else 0
            if size > self._frame_bytes_max:
                raise ValueError("a frame is too large")
            if start + size > end:
                self._chunks, self._missing = [data[at:]], start + size - end
                return
            at = start + size
            if size:
                self._on_frame(data[start:at])

    def _abort(self) -> None:
        if not self._closed.done():
            self._transport.abort()
