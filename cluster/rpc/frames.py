"""What travels between nodes. All that one loop tick sends to a peer makes one msgpack frame.

A frame is an array: a header, then requests `(call id, method, epoch, request)` and replies, which are
`(call id, nil, reply)` or `(call id, failure reason, detail)`.
"""

import struct
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Raw

from cluster.errors import CallFailed
from cluster.placement.ring import NodeId
from cluster.rpc.methods import Message

FRAME_BYTES = 1 << 20  # A frame is closed once it passes this.


class Header(Message):
    cluster_id: str
    sender: NodeId
    boot: int
    sender_address: str
    target: NodeId
    target_name: str
    progress: int = 0  # The sender's count of syncs, once it has made one since it started.
    heard: tuple[int, int] | None = None  # The target's boot and progress, as far as the sender has heard.


class Route(msgspec.Struct, frozen=True, gc=False):
    address: str
    node: NodeId
    bulk: bool


class Envelope(Message):
    """A request or a reply, with the parts that depend on its method still encoded."""

    call_id: int
    label: str | None  # A request's method, or a failure's reason.
    content: Raw  # A request's epoch, a failure's detail, or a reply.
    request: Raw = Raw()


_encode = msgspec.msgpack.Encoder().encode
_decode_frame = msgspec.msgpack.Decoder(list[Raw]).decode
_decode_header = msgspec.msgpack.Decoder(Header).decode
_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
decode_epoch = msgspec.msgpack.Decoder(int).decode
decode_detail = msgspec.msgpack.Decoder(str).decode
_ARRAY_START = struct.Struct(">BI")


def request_message(call_id: int, method: str, epoch: int, request: Message) -> bytes:
    return _encode((call_id, method, epoch, request))


def reply_message(call_id: int, outcome: object) -> bytes:
    if isinstance(outcome, CallFailed):
        return _encode((call_id, str(outcome.reason), outcome.detail))
    return _encode((call_id, None, outcome))


def frames_of(header: Header, messages: Sequence[bytes]) -> Iterator[tuple[bytes, Sequence[bytes]]]:
    """Each frame, with the messages in it."""
    head = _encode(header)
    first = size = 0
    for index, message in enumerate(messages, 1):
        size += len(message)
        if size >= FRAME_BYTES or index == len(messages):
            part = messages[first:index]
            yield b"".join((_ARRAY_START.pack(0xDD, len(part) + 1), head, *part)), part
            first, size = index, 0


def parse_frame(frame: bytes) -> tuple[Header, list[Envelope]]:
    """Raises `ValueError` for a frame that cannot be understood."""
    try:
        head, *messages = _decode_frame(frame)
        return _decode_header(head), list(map(_decode_envelope, messages))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"not a peer frame: {error}") from error


def parse_message(message: bytes) -> Envelope:
    try:
        return _decode_envelope(message)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"not a peer message: {error}") from error
