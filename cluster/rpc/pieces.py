"""Carries a large message in pieces, each acknowledged, so that a call can time out on lack of progress.

Pieces use the bulk link, so no probe or small call waits behind a large value. Their size follows the
link's speed: it doubles while they are acknowledged quickly, and halves when they are not.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import NoneType

from cluster.errors import CallFailed, Reason
from cluster.placement.ring import NodeId
from cluster.rpc.frames import Route
from cluster.rpc.methods import Message, Method

PIECE_BYTES_MIN, PIECE_BYTES_FIRST, PIECE_BYTES_MAX = 4 << 10, 16 << 10, 1 << 20
QUICK_S, SLOW_S = 0.3, 0.6
PIECES_UNDER_WAY = 2  # For each message.
SENDING_BYTES_MAX = 32 << 20  # To one address; one more message may start while less than this waits.
RECEIVING_BYTES_MAX = 128 << 20
IDLE_S = 10.0
ALIVE_S = 2.0
LATE_S = 0.5  # Messages share a link, so each further one would make this one later still.
ADDRESSES_MAX = 4096


class Piece(Message):
    call_id: int
    is_reply: bool
    message_bytes: int
    offset: int
    data: bytes


PIECE = Method("piece", Piece, NoneType, bulk=True, for_strangers=True, timeout_s=IDLE_S)

OnAcknowledged = Callable[[NodeId, CallFailed | None], None]


@dataclass(slots=True, eq=False)
class Outgoing:
    route: Route
    call_id: int
    is_reply: bool
    message: bytes
    on_progress: Callable[[], bool]  # Returns whether the rest is still wanted.
    on_failure: Callable[[CallFailed], None]
    sent_bytes: int = 0
    under_way: int = 0


class Splitter:
    def __init__(self, send: Callable[[Route, Piece, OnAcknowledged], None]) -> None:
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._piece_bytes: dict[str, int] = {}
        self._heard_at: dict[str, float] = {}
        self._sending_bytes: Counter[str] = Counter()
        self._started_at: dict[Outgoing, float] = {}  # Those that have not ended.

    def is_behind(self) -> bool:
        """Whether pieces queue for several peers. One slow peer alone must hold up nobody."""
        now = self._loop.time()
        crowded = {address for address, size in self._sending_bytes.items() if size > SENDING_BYTES_MAX // 2}
        late = (outgoing for outgoing, since in self._started_at.items() if now - since > LATE_S)
        # A move travels in replies, and must not shut out clients.
        crowded.update(outgoing.route.address for outgoing in late if not outgoing.is_reply)
        return sum(self._heard_at.get(address, 0) > now - ALIVE_S for address in crowded) > 1

    def start(self, outgoing: Outgoing) -> None:
        address = outgoing.route.address
        if self._sending_bytes[address] > SENDING_BYTES_MAX:
            failure = CallFailed(Reason.BUSY, "too much already waits to be sent to it")
            self._loop.call_soon(outgoing.on_failure, failure)
            return
        if len(self._piece_bytes) >= ADDRESSES_MAX:
            self._piece_bytes.clear()
            self._heard_at.clear()
        self._sending_bytes[address] += len(outgoing.message)
        self._started_at[outgoing] = self._loop.time()
        self._send_more(outgoing)

    def _send_more(self, outgoing: Outgoing) -> None:
        message, size = outgoing.message, self._piece_bytes.get(outgoing.route.address, PIECE_BYTES_FIRST)
        while outgoing.under_way < PIECES_UNDER_WAY and outgoing.sent_bytes < len(message):
            offset = outgoing.sent_bytes
            piece = Piece(
                outgoing.call_id, outgoing.is_reply, len(message), offset, message[offset : offset + size]
            )
            outgoing.sent_bytes += size
            outgoing.under_way += 1
            on_acknowledged = partial(self._on_acknowledged, outgoing, len(piece.data), self._loop.time())
            self._send(outgoing.route, piece, on_acknowledged)

    def _on_acknowledged(
        self, outgoing: Outgoing, size: int, sent_at: float, _: NodeId, failure: CallFailed | None
    ) -> None:
        self._adapt(outgoing.route.address, size, self._loop.time() - sent_at, failure)
        if not failure:
            self._heard_at[outgoing.route.address] = self._loop.time()
        outgoing.under_way -= 1
        if outgoing not in self._started_at:
            return
        if failure:
            outgoing.on_failure(failure)
        elif outgoing.on_progress():
            self._send_more(outgoing)
            if outgoing.under_way:
                return
        self._started_at.pop(outgoing, None)
        self._sending_bytes -= Counter({outgoing.route.address: len(outgoing.message)})

    def _adapt(self, address: str, size: int, took_s: float, failure: CallFailed | None) -> None:
        now = self._piece_bytes.get(address, PIECE_BYTES_FIRST)
        if took_s > SLOW_S:
            self._piece_bytes[address] = max(PIECE_BYTES_MIN, min(now, int(size * QUICK_S / took_s)))
        elif took_s < QUICK_S and not failure:
            self._piece_bytes[address] = min(PIECE_BYTES_MAX, max(now, 2 * size))


@dataclass(slots=True)
class _Incoming:
    heard_at: float
    parts: dict[int, bytes] = field(default_factory=dict)  # By offset.
    size: int = 0


class Assembler:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._incoming: dict[tuple[NodeId, int, bool], _Incoming] = {}
        self._sweeping = False

    def add(self, sender: NodeId, piece: Piece) -> bytes | None:
        """The whole message, if this piece completes it."""
        if len(piece.data) == piece.message_bytes:
            return piece.data
        name = (sender, piece.call_id, piece.is_reply)
        incoming = self._incoming.get(name) or self._begin(name)
        incoming.heard_at = self._loop.time()
        if piece.offset not in incoming.parts:
            incoming.parts[piece.offset] = piece.data
            incoming.size += len(piece.data)
        if incoming.size < piece.message_bytes:
            return None
        del self._incoming[name]
        return b"".join([incoming.parts[offset] for offset in sorted(incoming.parts)])

    def _begin(self, name: tuple[NodeId, int, bool]) -> _Incoming:
        if sum(incoming.size for incoming in self._incoming.values()) > RECEIVING_BYTES_MAX:
            raise CallFailed(Reason.BUSY, "it is receiving too many large messages")
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(IDLE_S, self._drop_the_idle)
        return self._incoming.setdefault(name, _Incoming(self._loop.time()))

    def _drop_the_idle(self) -> None:
        since = self._loop.time() - IDLE_S
        self._incoming = {name: each for name, each in self._incoming.items() if each.heard_at > since}
        self._sweeping = bool(self._incoming)
        if self._sweeping:
            self._loop.call_later(IDLE_S, self._drop_the_idle)
