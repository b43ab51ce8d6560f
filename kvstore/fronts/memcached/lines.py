"""The numbers, data blocks and errors of the text and meta protocols. Clients match these words."""

import re
from functools import partial

from kvstore.fronts.memcached.commands import Command, Outcome, Parser, Unread
from kvstore.model.problems import BadRequest, Forbidden, Problem, TooLarge, Unauthorized

BAD_FORMAT = b"CLIENT_ERROR bad command line format"
NOT_A_NUMBER = b"CLIENT_ERROR cannot increment or decrement non-numeric value"

_NUMBER = re.compile(rb"[+-]?0*[0-9]{1,20}")


class BadLine(Exception):
    """Its argument is the answer."""


def number(word: bytes, least: int, most: int, error: bytes = BAD_FORMAT) -> int:
    if not (len(word) < 64 and (word.isdigit() or _NUMBER.fullmatch(word)) and least <= int(word) <= most):
        raise BadLine(error)
    return int(word)


def exptime(word: bytes, error: bytes = BAD_FORMAT) -> int:
    return number(word, -(1 << 31), (1 << 32) - 1, error)


def unsigned(word: bytes, bits: int, error: bytes = BAD_FORMAT) -> int:
    return number(word, 0, (1 << bits) - 1, error)


def size(word: bytes) -> int:
    return number(word, 0, (1 << 31) - 3)


def saying(line: bytes) -> Command:
    return Command("say", partial(said, line))


def said(line: bytes, outcome: Outcome) -> bytes:
    return error_line(outcome) if isinstance(outcome, Problem) else line and line + b"\r\n"


def error_line(problem: Problem) -> bytes:
    if isinstance(problem, TooLarge):
        return b"SERVER_ERROR object too large for cache\r\n"
    if isinstance(problem, Unauthorized):
        return b"CLIENT_ERROR %b\r\n" % problem.detail.encode()
    side = "CLIENT" if isinstance(problem, BadRequest | Forbidden) else "SERVER"
    return f"{side}_ERROR {problem.code}: {' '.join(problem.detail.split())[:400]}\r\n".encode()


def with_data(unread: Unread, command: Command, value_bytes: int, *, is_silent: bool = False) -> Parser:
    if refusal := unread.refusal(value_bytes):
        command.refusal = refusal
        yield command
        yield from unread.skip(value_bytes + 2)
        return
    while len(unread.data) < value_bytes + 2:  # Until then its bytes stay where the limits see them.
        yield None
    command.value = yield from unread.take(value_bytes)
    is_whole = (yield from unread.take(2)) == b"\r\n"
    yield command if is_whole else saying(b"" if is_silent else b"CLIENT_ERROR bad data chunk")
