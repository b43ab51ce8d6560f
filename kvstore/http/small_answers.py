"""A cheaper response for the commonest answers: a small value, or the 204 of a write.

aiohttp's general one would take about an eighth of a node's time for a GET.
"""

from email.utils import formatdate
from functools import lru_cache
from time import time

from aiohttp import HttpVersion11, web

SMALL_ANSWER_BYTES = 32 << 10  # The socket takes this much at once, however slow the client is.


class SmallAnswer(web.StreamResponse):
    """`fields` go out unchecked. Those that came from a client were held to printable ASCII when stored."""

    def __init__(self, fields: dict[str, str], body: bytes | None = None) -> None:
        super().__init__(status=204 if body is None else 200)
        self.body = body
        self._fields = fields

    def suits(self, request: web.BaseRequest) -> bool:
        """If not, send it `in_full`."""
        return (
            request.keep_alive
            and request.version == HttpVersion11
            and (self.body is None or (request.method == "GET" and len(self.body) <= SMALL_ANSWER_BYTES))
        )

    def in_full(self) -> web.Response:
        return web.Response(status=self.status, headers=self._fields, body=self.body)

    @property
    def keep_alive(self) -> bool:
        return True

    async def prepare(self, request: web.BaseRequest) -> None:
        body = self.body
        start = "204 No Content" if body is None else f"200 OK\r\nContent-Length: {len(body)}"
        fields = "\r\n".join(map(": ".join, self._fields.items()))
        head = f"HTTP/1.1 {start}\r\nDate: {_date(int(time()))}\r\n{fields}\r\n\r\n".encode()
        await request.writer.write_eof(head + body if body else head)

    async def write_eof(self, data: bytes = b"") -> None:
        """`prepare` has sent it all."""


Answer = web.Response | SmallAnswer


@lru_cache(maxsize=1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)
