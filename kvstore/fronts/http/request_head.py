"""Reads the head of a request, far enough to say which way it is served and where it ends."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import httptools

from kvstore.fronts.http.headers import Headers, headers_of
from kvstore.model.problems import Problem
from kvstore.service.load import SMALL_BYTES_MAX

HEAD_BYTES_MAX = 8000
HEADERS_MAX = 32

# Only what leaves no room for two readings. All else is aiohttp's to accept or refuse.
_PATH, _QUERY, _END = rb"[!\"$->@-~]+", rb"[!\"$-~]*", rb" HTTP/1\.1\r\n"
KEY_LINE = re.compile(rb"(GET|PUT|DELETE) /v1/kv/(%b)(?:\?(%b))?%b" % (_PATH, _QUERY, _END))
# The other common routes. None of them waits for changes, or streams its answer.
_POSTS = rb"POST /(?:|v1/batch|v1/transaction|v1/(?:increment|touch)/%b)" % _PATH
ROUTED_LINE = re.compile(rb"(?:%b|GET /(?:v1/keys|healthz|readyz))(?:\?%b)?%b" % (_POSTS, _QUERY, _END))
_PLAIN_LINES = re.compile(rb"(?:[A-Za-z0-9-]+:[ -~]*\r\n)+\r\n")
_NOT_FAST = {b"expect", b"origin", b"proxy-connection"}


class Head(NamedTuple):
    body_bytes: int | None  # None if only aiohttp can tell where the request ends.
    headers: Headers | None = None  # None unless the fast path may serve it.
    lines: Sequence[tuple[bytes, bytes]] = ()


class _Collector:
    def __init__(self) -> None:
        self.lines: list[tuple[bytes, bytes]] = []
        self.is_complete = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.lines.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        self.is_complete = True


def _collected(data: bytes) -> _Collector | None:
    collector = _Collector()
    try:
        httptools.HttpRequestParser(collector).feed_data(data)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    return collector


def may_become_a_head(start: bytes) -> bool:
    collector = _collected(start) if len(start) < HEAD_BYTES_MAX else None
    return collector is not None and not collector.is_complete


def parse_head(head: bytes) -> Head:
    collector = _collected(head) if len(head) <= HEAD_BYTES_MAX else None
    if collector is None or not collector.is_complete:
        return Head(None)
    values = dict(collector.lines)
    if b"transfer-encoding" in values or b"upgrade" in values:
        return Head(None)
    body_bytes = int(values.get(b"content-length", 0))
    if (
        body_bytes > SMALL_BYTES_MAX
        or not len(collector.lines) == len(values) <= HEADERS_MAX
        or b"host" not in values
        or not _NOT_FAST.isdisjoint(values)
        or values.get(b"connection", b"keep-alive").lower() != b"keep-alive"
        or not _PLAIN_LINES.fullmatch(head, head.index(b"\n") + 1)
    ):
        return Head(body_bytes)
    try:
        return Head(body_bytes, headers_of(collector.lines), collector.lines)
    except Problem:
        return Head(body_bytes)
