"""A client's connection. Its first byte says whether it speaks text or binary."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import cast

from kvstore.fronts.listener import Connection
from kvstore.fronts.memcached import binary, text
from kvstore.fronts.memcached.backend import Backend
from kvstore.fronts.memcached.commands import Command, Parser, Unread
from kvstore.fronts.memcached.pipeline import Pipeline
from kvstore.model.problems import Overloaded, TooLarge, Unauthorized
from kvstore.service.load import SMALL_BYTES_MAX

UNREAD_BYTES_MAX = 128 << 10  # Of commands that must wait, before the node stops reading.
WRITE_BYTES = 64 << 10
LOG_IN_BYTES_MAX = 4 << 10
COMMANDS_PER_TICK = 512
PATIENCE_S = 30.0


class MemcachedConnection(Connection):
    """What has been received is carried out also after the client has gone, as `noreply` needs."""

    _transport: asyncio.Transport
    _pipeline: Pipeline

    def __init__(self, backend: Backend, on_closed: Callable[[Connection], None]) -> None:
        self._backend, self._statistics, self._on_closed = backend, backend.statistics, on_closed
        self._unread = Unread(self._check_size)
        self._parser: Parser | None = None
        self._waiting: Command | None = None
        self._held_bytes = 0
        self._reserved_bytes = 0  # For a large value that is on its way.
        self._stalled_at = 0.0  # When the client stopped taking answers.
        self._is_open = self._is_ending = self._has_quit = self._reading_paused = False
        self.active_at = monotonic()

    def abort(self) -> None:
        if self._is_open:
            self._has_quit = True
            self._transport.abort()

    def check_patience(self, now: float) -> None:
        """An idle connection stays, since these clients keep theirs and seldom expect them to close."""
        is_half_sent = self._is_open and (self._unread.data or self._reserved_bytes) and not self.is_busy
        if now - (self._stalled_at or (self.active_at if is_half_sent else now)) > PATIENCE_S:
            self.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._is_open = cast(asyncio.Transport, transport), True
        self._transport.set_write_buffer_limits(WRITE_BYTES)
        client = (transport.get_extra_info("peername") or ["?"])[0]
        self._pipeline = Pipeline(self._backend, client, self._unread, self._serve)
        self._statistics.connections += 1
        self._statistics.total_connections += 1

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_open, self._is_ending, self._stalled_at = False, True, 0.0
        self._statistics.connections -= 1
        self._on_closed(self)
        self._serve()

    def eof_received(self) -> bool:
        self._is_ending = True
        self._serve()
        return self._transport.get_extra_info("ssl_object") is None  # TLS cannot answer after that.

    def pause_writing(self) -> None:
        self._stalled_at = monotonic()

    def resume_writing(self) -> None:
        self._stalled_at = 0.0
        asyncio.get_running_loop().call_soon(self._serve)

    def data_received(self, data: bytes) -> None:
        unread = self._unread.data
        if not unread:
            self.active_at = monotonic()
        self._statistics.bytes_read += len(data)
        if not self._has_quit:
            unread += data
            self._parser = self._parser or (binary if data[0] == binary.MAGIC else text).commands(
                self._unread
            )
            self._pipeline.check_grant()
            self._serve()
        # A long line.
        if len(unread) > SMALL_BYTES_MAX and not (self._reserved_bytes or self.is_busy or self._stalled_at):
            try:
                self._backend.load.check_room(0, self._held_bytes)
            except Overloaded:
                self.abort()

    def _serve(self) -> None:
        pipeline, budget = self._pipeline, COMMANDS_PER_TICK
        while True:
            if pipeline.jobs:
                self._send_answers()
            started = self._start_commands(budget)
            if not (started and pipeline.jobs[0].outcome):
                break
            if not (budget := budget - started):  # Commands that end at once must not keep the loop.
                asyncio.get_running_loop().call_soon(self._serve)
                break
        self.is_busy = bool(pipeline.jobs) or pipeline.is_waiting
        if self._is_ending or self._backend.load.is_stopping:
            self._close_if_done()
        if (
            self._held_bytes
            or self._stalled_at
            or self._reserved_bytes
            or pipeline.held_bytes
            or len(self._unread.data) > SMALL_BYTES_MAX
        ):
            self._account()

    def _start_commands(self, most: int) -> int:
        parser, offer, started = self._parser, self._pipeline.offer, 0
        while started < most and parser and not (self._has_quit or self._stalled_at):
            command = self._waiting or next(parser)
            if command and not self._is_open and command.op == "get":  # Nobody waits for it.
                command.op = "say"
                command.key = b""
            self._waiting = None if command is None or offer(command) else command
            if command is not None:
                self._reserved_bytes = 0
            if command is None or self._waiting:
                break
            started += 1
            if command.op == "quit":
                self._has_quit = self._is_ending = True
        return started

    def _send_answers(self) -> None:
        pipeline, answers, size = self._pipeline, [], 0
        while pipeline.jobs and not self._stalled_at and (answer := pipeline.next_answer()) is not None:
            answers.append(answer)
            size += len(answer)
            if size >= WRITE_BYTES:
                self._write(b"".join(answers))
                answers, size = [], 0
        if answers:
            self.active_at = monotonic()
            self._write(b"".join(answers))

    def _write(self, data: bytes) -> None:
        if data and self._is_open and not self._transport.is_closing():
            self._statistics.bytes_written += len(data)
            self._transport.write(data)

    def _close_if_done(self) -> None:
        is_ending = self._is_ending or not self._unread.data
        if is_ending and not (self.is_busy or self._stalled_at):
            self._has_quit = True
            self._unread.data.clear()
            self._waiting, self._reserved_bytes = None, 0
            if self._is_open:
                self._write(self._pipeline.take_held_error())
                self._transport.close()

    def _account(self) -> None:
        """For the node's limit on memory, and the pace of reading."""
        unread_bytes, load = len(self._unread.data), self._backend.load
        held_bytes = self._pipeline.held_bytes + max(
            self._reserved_bytes, unread_bytes * (unread_bytes > SMALL_BYTES_MAX)
        )
        held_bytes += self._transport.get_write_buffer_size() if self._stalled_at else 0
        held_bytes += len(self._waiting.value) if self._waiting else 0
        load.held_bytes += held_bytes - self._held_bytes
        load.released_bytes += max(0, self._held_bytes - held_bytes)
        self._held_bytes = held_bytes
        must_pause = unread_bytes > UNREAD_BYTES_MAX and bool(
            self._waiting or self._stalled_at or self.is_busy
        )
        if must_pause != self._reading_paused and self._is_open and not self._transport.is_closing():
            self._reading_paused = must_pause
            self._transport.pause_reading() if must_pause else self._transport.resume_reading()

    def _check_size(self, size: int) -> None:
        if size > self._backend.service.value_bytes_max:
            raise TooLarge("the value is over the node's --max-value")
        if size > LOG_IN_BYTES_MAX and not self._pipeline.grant:
            raise Unauthorized("unauthenticated")
        if size > SMALL_BYTES_MAX:
            self._backend.service.check_room_for(size, self._held_bytes)
            self._reserved_bytes = size
