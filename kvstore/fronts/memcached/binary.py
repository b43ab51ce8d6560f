"""The binary protocol."""

import struct
from typing import NamedTuple

from kvstore.fronts.memcached.commands import (
    KEY_BYTES_MAX,
    VERSION,
    Command,
    Op,
    Outcome,
    Parser,
    Result,
    Status,
    Unread,
)
from kvstore.model.problems import Forbidden, Problem, TooLarge, Unauthorized

MAGIC = 0x80
NO_CREATION = 0xFFFFFFFF

_HEADER = struct.Struct(">BBHBBHIIQ")
_Error = tuple[int, bytes]
_ABSENT, _EXISTS = (0x01, b"Not found"), (0x02, b"Data exists for key.")
_INVALID, _UNKNOWN = (0x04, b"Invalid arguments"), (0x81, b"Unknown command")
_ERRORS = {
    Status.ABSENT: _ABSENT,
    Status.CHANGED: _EXISTS,
    Status.NOT_STORED: (0x05, b"Not stored."),
    Status.NOT_A_NUMBER: (0x06, b"Non-numeric server-side value for incr or decr"),
}
_TOO_LARGE, _REFUSED, _FAILED = 0x03, 0x20, 0x84


class _Shape(NamedTuple):
    op: Op
    extras: str = ""  # Their format.
    has_key: bool | None = True  # None if it may have one.
    has_value: bool = False
    returns: str = ""  # Any of f, k and v: the flags, the key and the value.
    text: bytes = b""


_SHAPES = {
    0x00: _Shape("get", returns="fv"),
    0x01: _Shape("set", "II", has_value=True),
    0x02: _Shape("add", "II", has_value=True),
    0x03: _Shape("replace", "II", has_value=True),
    0x04: _Shape("delete"),
    0x05: _Shape("incr", "QQI"),
    0x06: _Shape("decr", "QQI"),
    0x07: _Shape("quit", has_key=False),
    0x08: _Shape("flush", "I", has_key=False),
    0x0A: _Shape("say", has_key=False),
    0x0B: _Shape("say", has_key=False, text=VERSION),
    0x0C: _Shape("get", returns="fkv"),
    0x0E: _Shape("append", has_value=True),
    0x0F: _Shape("prepend", has_value=True),
    0x10: _Shape("stats", has_key=None),
    0x1C: _Shape("touch", "I", returns="f"),
    0x1D: _Shape("touch", "I", returns="fv"),
    0x20: _Shape("say", has_key=False, text=b"PLAIN"),
    0x21: _Shape("auth", has_value=True, text=b"Authenticated"),
    0x22: _Shape("auth", has_value=True, text=b"Authenticated"),
    0x23: _Shape("touch", "I", returns="fkv"),
}
# Each quiet command, with the one that it is a form of.
_QUIET = {0x09: 0x00, 0x0D: 0x0C, 0x19: 0x0E, 0x1A: 0x0F, 0x1E: 0x1D, 0x24: 0x23} | {
    0x10 + it: it for it in range(1, 9)
}


def commands(unread: Unread) -> Parser:
    while True:
        header = _HEADER.unpack((yield from unread.take(_HEADER.size)))
        magic, opcode, key_bytes, extra_bytes, _, _, body_bytes, opaque, cas = header
        value_bytes, shape = body_bytes - key_bytes - extra_bytes, _SHAPES.get(_QUIET.get(opcode, opcode))
        reply = _Reply(opcode, opaque, shape or _Shape("say"))
        if magic != MAGIC:
            yield Command("quit", lambda _: b"")
            return
        if (
            value_bytes < 0
            or key_bytes > KEY_BYTES_MAX
            or (shape and not _fits(shape, key_bytes, extra_bytes, value_bytes))
        ):
            yield reply.always("quit", _UNKNOWN if value_bytes < 0 else _INVALID)
            return
        if shape is None:
            yield reply.always("say", _UNKNOWN)
            yield from unread.skip(body_bytes)
            continue
        head = yield from unread.take(extra_bytes + key_bytes)
        reply.key = head[extra_bytes:]
        command = _command(
            shape, reply, struct.unpack_from(f">{shape.extras}", head) if extra_bytes else (), cas
        )
        if value_bytes and (refusal := unread.refusal(value_bytes)):
            command.refusal = refusal
            yield command
            yield from unread.skip(value_bytes)
        else:
            command.value = (yield from unread.take(value_bytes)) if value_bytes else command.value
            yield command


def _fits(shape: _Shape, key_bytes: int, extra_bytes: int, value_bytes: int) -> bool:
    extras_fit = extra_bytes == struct.calcsize(f">{shape.extras}") or (
        shape.op == "flush" and not extra_bytes
    )
    return extras_fit and shape.has_key in (None, key_bytes > 0) and (shape.has_value or not value_bytes)


def _command(shape: _Shape, reply: "_Reply", extras: tuple[int, ...], cas: int) -> Command:
    command = Command(shape.op, reply.answer, reply.key, cas=cas or None)
    command.is_a_set, command.is_quiet_get = shape.op == "set", bool(shape.returns) and reply.is_quiet
    match shape.op:
        case "set" | "add" | "replace":
            command.flags, command.exptime = extras
            command.op = "cas" if cas else shape.op
        case "incr" | "decr":
            command.delta, command.value = extras[0], b"%d" % extras[1]
            command.creation_exptime = None if extras[2] == NO_CREATION else extras[2]
        case "touch" | "flush":
            command.exptime, command.cas = extras[0] if extras else 0, None
        case "stats":
            command.key, command.value = b"", reply.key
    return command


class _Reply:
    def __init__(self, opcode: int, opaque: int, shape: _Shape) -> None:
        self._opcode, self._opaque, self._shape = opcode, opaque, shape
        self.key, self.is_quiet = b"", opcode in _QUIET

    def always(self, op: Op, error: _Error) -> Command:
        return Command(op, lambda _: self._packet(*error))

    def answer(self, outcome: Outcome) -> bytes:
        shape, is_quiet = self._shape, self.is_quiet
        if isinstance(outcome, TooLarge):
            return self._packet(_TOO_LARGE, b"Too large.")
        if isinstance(outcome, Problem):
            return self._packet(
                _REFUSED if isinstance(outcome, Unauthorized | Forbidden) else _FAILED,
                outcome.detail.encode(),
            )
        if shape.returns:
            return self._retrieved(outcome, is_quiet)
        if outcome.status is Status.NOT_STORED and shape.op in ("add", "replace"):
            return self._packet(*(_EXISTS if shape.op == "add" else _ABSENT))
        if outcome.status is not Status.DONE:
            return self._packet(*_ERRORS[outcome.status])
        if is_quiet:
            return b""
        stats = (
            self._packet(0, str(value).encode(), name.encode())
            for name, value in (outcome.stats or {}).items()
        )
        value = int(outcome.value).to_bytes(8) if shape.op in ("incr", "decr") else shape.text
        return b"".join(stats) + self._packet(0, value, cas=outcome.cas)

    def _retrieved(self, result: Result, is_quiet: bool) -> bytes:
        key = self.key if "k" in self._shape.returns else b""
        if result.status is Status.DONE:
            value = result.value if "v" in self._shape.returns else b""
            return self._packet(0, value, key, result.flags.to_bytes(4), result.cas)
        return b"" if is_quiet else self._packet(_ABSENT[0], b"" if key else _ABSENT[1], key)

    def _packet(
        self, status: int, value: bytes, key: bytes = b"", extras: bytes = b"", cas: int = 0
    ) -> bytes:
        size = len(extras) + len(key) + len(value)
        header = _HEADER.pack(
            MAGIC + 1, self._opcode, len(key), len(extras), 0, status, size, self._opaque, cas
        )
        return b"".join((header, extras, key, value))
