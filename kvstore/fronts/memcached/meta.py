"""The meta commands, which share the text protocol's connection."""

import binascii
from collections.abc import Callable
from functools import partial

from kvstore.fronts.memcached import lines
from kvstore.fronts.memcached.commands import (
    KEY_BYTES_MAX,
    Command,
    Op,
    Outcome,
    Parser,
    Result,
    Status,
    Unread,
)
from kvstore.fronts.memcached.lines import BAD_FORMAT, BadLine, saying
from kvstore.model.problems import Problem

NAMES = (b"mg", b"ms", b"md", b"ma", b"mn")
WORDS_MAX = 19
OPAQUE_BYTES_MAX = 31

_BAD_TOKEN = b"CLIENT_ERROR bad token in command line format"
_NUMBERS: dict[str, Callable[[bytes], int]] = {
    **dict.fromkeys("NRT", partial(lines.exptime, error=_BAD_TOKEN)),
    "C": partial(lines.unsigned, bits=64, error=_BAD_TOKEN),
    "D": partial(lines.unsigned, bits=64, error=b"CLIENT_ERROR invalid numeric delta value"),
    "F": partial(lines.unsigned, bits=32),
    "J": partial(lines.unsigned, bits=64, error=b"CLIENT_ERROR invalid numeric initial value"),
}
_KNOWN = {*_NUMBERS, *"bcfkqstvLMOP"}  # Not those for the LRU, access times and stale items: u, h, l and I.
_SET_MODES: dict[bytes, Op] = {b"S": "set", b"E": "add", b"R": "replace", b"A": "append", b"P": "prepend"}
_COUNT_MODES: dict[bytes, Op] = {b"I": "incr", b"+": "incr", b"D": "decr", b"-": "decr"}
_CODES = {Status.DONE: b"HD", Status.ABSENT: b"NF", Status.CHANGED: b"EX", Status.NOT_STORED: b"NS"}
# The flags that each command gives back: when it succeeds, and when not.
_RETURNED = {b"mg": ("cfkstO", "kO"), b"ms": ("ckO", "ckO"), b"md": ("kO", "kO"), b"ma": ("cktO", "kO")}


def commands(unread: Unread, words: list[bytes]) -> Parser:
    """Raises `BadLine`."""
    name = words[0]
    if name == b"mn":
        yield saying(b"MN")
        return
    if len(words) < 2:
        raise BadLine(b"ERROR")
    if len(words[1]) > KEY_BYTES_MAX or (name == b"ms" and len(words) < 3):
        raise BadLine(BAD_FORMAT)
    if len(words) > WORDS_MAX:
        raise BadLine(b"CLIENT_ERROR options flags %btoo long" % (b"are " if name == b"mg" else b""))
    if name != b"ms":
        yield _Request(name, words[1], words[2:]).command()
        return
    value_bytes = lines.size(words[2])
    try:
        command = _Request(name, words[1], words[3:]).command()
    except BadLine as bad:
        yield saying(bad.args[0])
        yield from unread.skip(value_bytes + 2)
    else:
        yield from lines.with_data(unread, command, value_bytes)


class _Request:
    def __init__(self, name: bytes, key: bytes, words: list[bytes]) -> None:
        self._name, self._key = name, key
        self._flags: dict[str, bytes] = {}
        self._numbers: dict[str, int] = {}
        try:
            for word in words:
                self._add(chr(word[0]), word[1:])
        except BadLine as bad:
            raise (
                BadLine(b"CLIENT_ERROR invalid or duplicate flag") if name in (b"md", b"ma") else bad
            ) from None
        if len(self._flags.get("O", b"")) > OPAQUE_BYTES_MAX:
            raise BadLine(b"CLIENT_ERROR opaque token too long")

    def command(self) -> Command:
        numbers = self._numbers
        command = Command("get", self._answer, self._key, exptime=numbers.get("T"), cas=numbers.get("C"))
        command.creation_exptime = numbers.get("N")
        if "N" in numbers and "T" in numbers and self._comes_before("N", "T"):
            command.creation_exptime = numbers["T"]
        match self._name:
            case b"mg":
                command.op = (
                    "claim" if "N" in numbers or "R" in numbers else "touch" if "T" in numbers else "get"
                )
                command.cas, command.claim_within_s = None, numbers.get("R", 0)
                command.is_quiet_get = "q" in self._flags
            case b"md":
                command.op = "delete"
            case b"ms":
                command.op, command.flags = self._mode(_SET_MODES, b"S"), numbers.get("F", 0)
                command.is_a_set = command.op in ("set", "replace")
                command.op = "cas" if "C" in numbers and command.is_a_set else command.op
            case b"ma":
                command.op, command.delta = self._mode(_COUNT_MODES, b"I"), numbers.get("D", 1)
                command.value = b"%d" % numbers.get("J", 0)
        return command

    def _add(self, flag: str, token: bytes) -> None:
        if flag in self._flags or not flag.isascii():
            raise BadLine(b"CLIENT_ERROR duplicate flag")
        if flag not in _KNOWN:
            raise BadLine(b"CLIENT_ERROR invalid flag")
        self._flags[flag] = token
        if flag in _NUMBERS:
            self._numbers[flag] = _NUMBERS[flag](token)
        elif flag == "M" and len(token) != 1:
            raise BadLine(b"CLIENT_ERROR incorrect length for M token")
        elif flag == "b":
            try:
                self._key = binascii.a2b_base64(self._key, strict_mode=True)
            except binascii.Error:
                raise BadLine(b"CLIENT_ERROR error decoding key") from None

    def _comes_before(self, one: str, other: str) -> bool:
        return list(self._flags).index(one) < list(self._flags).index(other)

    def _mode(self, modes: dict[bytes, Op], default: bytes) -> Op:
        if (mode := self._flags.get("M", default)) not in modes:
            raise BadLine(b"CLIENT_ERROR invalid mode for %b M token" % self._name)
        return modes[mode]

    def _answer(self, outcome: Outcome) -> bytes:
        if isinstance(outcome, Problem):
            return lines.error_line(outcome)
        if outcome.status is Status.NOT_A_NUMBER:
            return lines.NOT_A_NUMBER + b"\r\n"
        is_get, is_done = self._name == b"mg", outcome.status is Status.DONE
        if "q" in self._flags and is_done != is_get and not outcome.claim:  # A new counter is never quiet.
            return b""
        wanted = _RETURNED[self._name][not is_done]
        returned = b"".join(b" " + self._returned(flag, outcome) for flag in self._flags if flag in wanted)
        returned += b" " + outcome.claim if is_get and outcome.claim else b""
        if is_done and "v" in self._flags and self._name in (b"mg", b"ma"):
            return b"VA %d%b\r\n%b\r\n" % (len(outcome.value), returned, outcome.value)
        return b"%b%b\r\n" % (b"EN" if is_get and not is_done else _CODES[outcome.status], returned)

    def _returned(self, flag: str, result: Result) -> bytes:
        if flag == "O":
            return b"O" + self._flags["O"]
        if flag == "k":
            return b"k" + (
                binascii.b2a_base64(self._key, newline=False) + b" b" if "b" in self._flags else self._key
            )
        number = {"c": result.cas, "f": result.flags, "s": len(result.value), "t": result.ttl_s}[flag]
        return b"%b%d" % (flag.encode(), number)
