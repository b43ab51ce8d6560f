"""The text protocol. With `noreply` not even an error is sent, or it would pass for a later answer."""

import re
from collections.abc import Generator, Iterator
from functools import partial

from kvstore.fronts.memcached import lines, meta
from kvstore.fronts.memcached.commands import (
    KEY_BYTES_MAX,
    STORES,
    VERSION,
    Command,
    Outcome,
    Parser,
    Status,
    Unread,
)
from kvstore.fronts.memcached.lines import BAD_FORMAT, BadLine, error_line, said, saying
from kvstore.model.problems import Problem

LINE_BYTES_MAX = 8 << 10
GET_LINE_BYTES_MAX = 1 << 20

_USUAL_SET = re.compile(rb"set ([!-~]{1,250}) ([0-9]{1,9}) ([0-9]{1,9}) ([0-9]{1,4})\r\n")
_HTTP = re.compile(rb"[A-Z]+ \S+ HTTP/")
_BAD_EXPTIME = b"CLIENT_ERROR invalid exptime argument"
_RETRIEVALS = (b"get", b"gets", b"gat", b"gats")
_LONG_STARTS = tuple(name + b" " for name in _RETRIEVALS)
_WORD, _LONG_WORD = re.compile(rb"[^ ]+"), re.compile(rb" [^ ]{251}")
_STORES = {op.encode(): op for op in STORES}
# The fewest and the most words of each command.
_LENGTHS = {
    **dict.fromkeys(_STORES, (5, 6)),
    **dict.fromkeys((b"incr", b"decr", b"touch"), (3, 4)),
    b"cas": (6, 7),
    b"delete": (2, 4),
    b"flush_all": (1, 3),
    b"verbosity": (2, 3),
}
_FAILURES = {
    Status.ABSENT: b"NOT_FOUND\r\n",
    Status.CHANGED: b"EXISTS\r\n",
    Status.NOT_STORED: b"NOT_STORED\r\n",
    Status.NOT_A_NUMBER: lines.NOT_A_NUMBER + b"\r\n",
}


def commands(unread: Unread) -> Parser:
    data = unread.data
    while True:
        while not data:
            yield None
        if command := _whole_set(unread):
            yield command
            continue
        end = data.find(b"\n", 0, LINE_BYTES_MAX)
        if end < 0:
            end = yield from _end_of_line(data)
        if end < 0 or (data[0] < ord("a") and _HTTP.match(data)):  # A web page can send lines to any port.
            yield Command("quit", _nothing)
            return
        if end >= LINE_BYTES_MAX:
            yield from _long_retrieval(data, end)
            continue
        words = bytes(data[:end]).removesuffix(b"\r").split(b" ")
        del data[: end + 1]
        if b"" in words:
            words = list(filter(None, words)) or [b""]
        if len(words) == 2 and words[0] == b"get" and len(words[1]) <= KEY_BYTES_MAX:
            yield Command("get", partial(_only_value, words[1]), words[1])
        else:
            yield from _parsed(unread, words)


def _whole_set(unread: Unread) -> Command | None:
    """A short cut for the usual one: small, and all there."""
    data = unread.data
    if not (found := _USUAL_SET.match(data)):
        return None
    start, size = found.end(), int(found[4])
    if not data.startswith(b"\r\n", start + size) or unread.refusal(size):
        return None
    key, value = bytes(found[1]), bytes(data[start : start + size])
    command = Command(
        "set", _STORED, key, value, int(found[2]), int(found[3]), may_log_in=True, is_a_set=True
    )
    del data[: start + size + 2]
    return command


def _long_retrieval(data: bytearray, end: int) -> Iterator[Command]:
    """Its keys are taken as they are needed, since as objects they would take twenty times the memory."""
    left = end - (data[end - 1] == ord("\r"))
    ending = end + 1 - left

    def words() -> Iterator[bytes]:
        nonlocal left
        while found := _WORD.search(data, 0, left):
            word, left = bytes(found[0]), left - found.end()
            del data[: found.end()]
            yield word

    try:
        if _LONG_WORD.search(data, 0, left):
            raise BadLine(BAD_FORMAT)
        yield from _retrieval(next(rest := words()), rest)
    except BadLine as bad:
        yield saying(bad.args[0])
    del data[: left + ending]


def _end_of_line(data: bytearray) -> Generator[None, None, int]:
    """Below 0 if the line is too long."""
    searched = 0
    while True:
        most = GET_LINE_BYTES_MAX if data.startswith(_LONG_STARTS) else LINE_BYTES_MAX
        if (end := data.find(b"\n", searched, most)) >= 0 or len(data) >= most:
            return end
        searched = len(data)
        yield None


def _parsed(unread: Unread, words: list[bytes]) -> Parser:
    name, is_silent = words[0], False
    try:
        if name in _LENGTHS:
            if not _LENGTHS[name][0] <= len(words) <= _LENGTHS[name][1]:
                raise BadLine(b"ERROR")
            is_silent = words[-1] == b"noreply" and (name != b"delete" or len(words) > 2)
            command = _storage(words) if name in _STORES else _short_command(words, is_silent)
            command.answer = _nothing if is_silent else command.answer
            if name in _STORES:
                yield from lines.with_data(unread, command, lines.size(words[4]), is_silent=is_silent)
            else:
                yield command
        elif name in _RETRIEVALS and len(words) > 1:
            yield from _retrieval(name, iter(list(map(_key, words[1:]))))
        elif name in meta.NAMES:
            yield from meta.commands(unread, words)
        elif name == b"stats":
            yield Command("stats", _stats, value=b"".join(words[1:2]))
        elif name == b"quit":
            yield Command("quit", _nothing)
        else:
            yield saying(b"VERSION " + VERSION if name == b"version" else b"ERROR")
    except BadLine as bad:
        yield saying(b"" if is_silent else bad.args[0])


def _storage(words: list[bytes]) -> Command:
    op = _STORES[words[0]]
    return Command(
        op,
        _STORED,
        _key(words[1]),
        flags=lines.unsigned(words[2], 32),
        exptime=lines.exptime(words[3]),
        cas=lines.unsigned(words[5], 64) if op == "cas" else None,
        may_log_in=op == "set",
        is_a_set=op == "set",
    )


def _short_command(words: list[bytes], is_silent: bool) -> Command:
    match words[0]:
        case b"delete":
            if words[2 : len(words) - is_silent] not in ([], [b"0"]):
                raise BadLine(BAD_FORMAT + b".  Usage: delete <key> [noreply]")
            return Command("delete", partial(_verdict, b"DELETED\r\n"), _key(words[1]))
        case b"touch":
            key = _key(words[1])
            return Command(
                "touch", partial(_verdict, b"TOUCHED\r\n"), key, exptime=lines.exptime(words[2], _BAD_EXPTIME)
            )
        case b"flush_all":
            delay = lines.exptime(words[1], _BAD_EXPTIME) if len(words) > 1 + is_silent else 0
            return Command("flush", partial(said, b"OK"), exptime=delay)
        case b"verbosity":
            lines.unsigned(words[1], 32)
            return saying(b"OK")
    key, delta = _key(words[1]), lines.unsigned(words[2], 64, b"CLIENT_ERROR invalid numeric delta argument")
    return Command("incr" if words[0] == b"incr" else "decr", partial(_verdict, b""), key, delta=delta)


def _retrieval(name: bytes, keys: Iterator[bytes]) -> Iterator[Command]:
    touches, values = name.startswith(b"gat"), _Values(with_cas=name.endswith(b"s"))
    exptime = lines.exptime(next(keys, b""), _BAD_EXPTIME) if touches else None
    for key in keys:
        yield Command("touch" if touches else "get", partial(values.one, key), key, exptime=exptime)
    yield Command("say", values.end)


class _Values:
    """The answer to one retrieval. An error ends it, in place of END."""

    def __init__(self, *, with_cas: bool) -> None:
        self._with_cas = with_cas
        self._has_failed = False

    def one(self, key: bytes, outcome: Outcome) -> bytes:
        if self._has_failed:
            return b""
        if isinstance(outcome, Problem):
            self._has_failed = True
            return error_line(outcome)
        if outcome.status is not Status.DONE:
            return b""
        cas = b" %d" % outcome.cas if self._with_cas else b""
        return b"VALUE %b %d %d%b\r\n%b\r\n" % (key, outcome.flags, len(outcome.value), cas, outcome.value)

    def end(self, outcome: Outcome) -> bytes:
        return b"" if self._has_failed else said(b"END", outcome)


def _only_value(key: bytes, outcome: Outcome) -> bytes:
    if isinstance(outcome, Problem):
        return error_line(outcome)
    if outcome.status is not Status.DONE:
        return b"END\r\n"
    return b"VALUE %b %d %d\r\n%b\r\nEND\r\n" % (key, outcome.flags, len(outcome.value), outcome.value)


def _verdict(success: bytes, outcome: Outcome) -> bytes:
    if isinstance(outcome, Problem):
        return error_line(outcome)
    return (
        (success or outcome.value + b"\r\n") if outcome.status is Status.DONE else _FAILURES[outcome.status]
    )


_STORED = partial(_verdict, b"STORED\r\n")


def _stats(outcome: Outcome) -> bytes:
    if isinstance(outcome, Problem):
        return error_line(outcome)
    if outcome.stats is None:
        return b"RESET\r\n" if outcome.status is Status.DONE else b"ERROR\r\n"
    return "".join(f"STAT {name} {value}\r\n" for name, value in outcome.stats.items()).encode() + b"END\r\n"


def _nothing(_: Outcome) -> bytes:
    return b""


def _key(word: bytes) -> bytes:
    if len(word) > KEY_BYTES_MAX:
        raise BadLine(BAD_FORMAT)
    return word
