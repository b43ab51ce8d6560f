"""`/v1/keys`, `/v1/export` and `/v1/import`: the whole key space, a page at a time."""

from collections import Counter
from datetime import datetime, timedelta
from typing import Annotated

import msgspec
from aiohttp import web

from cluster.placement.ring import key_at
from kvstore.http.batch import BYTES_MAX, OPERATION_BYTES, OPERATIONS_MAX
from kvstore.http.exchange import Exchange, answer, problem_answer
from kvstore.http.params import cursor_of, cursor_text, whole_number
from kvstore.http.values import EPOCH, Values, described
from kvstore.model.limits import checked_key
from kvstore.model.problems import BadRequest, Problem, TooLarge
from kvstore.model.versions import Clock, Version
from kvstore.node.assembly import Node
from kvstore.requests.listing import Page
from kvstore.requests.quorum import Quorum
from kvstore.requests.reads import Read
from kvstore.requests.writes import Write
from kvstore.settings import SIBLING_BYTES_FACTOR, SIBLINGS_MAX

PAGE_DEFAULT = 1000
PAGE_MAX = 10_000
PARTITIONS_ALLOWED_FOR = 4  # Each side of a partition can fill a key, and an export keeps the union.
EXISTENCE_CHECKS_AT_ONCE = 100
AFTER_EVERY_KEY = b"\xff"  # UTF-8 has no such byte.

_STRICT = Quorum(strict=True)
_Moment = Annotated[datetime, msgspec.Meta(tz=True)]


class Sibling(msgspec.Struct, forbid_unknown_fields=True):
    value: bytes
    content_type: str | None = None
    content_encoding: str | None = None
    written_at: _Moment | None = None
    expires_at: _Moment | None = None


class Imported(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    siblings: Annotated[
        list[Sibling], msgspec.Meta(min_length=1, max_length=SIBLINGS_MAX * PARTITIONS_ALLOWED_FOR)
    ]


class Import(msgspec.Struct, forbid_unknown_fields=True):
    records: list[Imported]
    overwrite: bool = False


class BulkRoutes:
    def __init__(self, node: Node, values: Values) -> None:
        self._node = node
        self._values = values

    async def keys(self, exchange: Exchange) -> web.Response:
        items, cursor = await self._page(exchange, values=False)
        return answer({"keys": [key.decode() for key, _ in items], "cursor": cursor_text(cursor)})

    async def export(self, exchange: Exchange) -> web.Response:
        items, cursor = await self._page(exchange, values=True)
        records = [
            {"key": key.decode(), "siblings": list(map(described, versions))} for key, versions in items
        ]
        return answer({"records": records, "cursor": cursor_text(cursor)})

    async def import_(self, exchange: Exchange) -> web.Response:
        """A record that is refused fails the request, with its `index`, before anything is written."""
        exchange.query()
        largest = self._node.settings.value_bytes_max * SIBLING_BYTES_FACTOR * PARTITIONS_ALLOWED_FOR
        request = await exchange.parsed_body(Import, max(BYTES_MAX, largest * 4 // 3), "the import")
        if len(request.records) > OPERATIONS_MAX:
            raise TooLarge(f"send at most {OPERATIONS_MAX} records at a time")
        exchange.hold(len(request.records) * OPERATION_BYTES)
        records = self._checked(exchange, request.records)
        counts = Counter(imported=0, skipped=0, expired=sum(not versions for versions in records.values()))
        keys = [key for key, versions in records.items() if versions]
        seen = dict.fromkeys(keys) if request.overwrite else await self._absent(keys)
        writes = [self._node.writes.submit(Write(key, _STRICT, records[key], seen[key])) for key in seen]
        for write in writes:
            if isinstance(outcome := await write.outcome, Problem):
                return problem_answer(outcome)
        counts.update(imported=len(writes), skipped=len(keys) - len(writes))
        return answer(dict(counts))

    async def _page(self, exchange: Exchange, *, values: bool) -> Page:
        query = exchange.query(("prefix", "limit", "cursor"))
        items, cursor = await self._node.lister.page(
            cursor_of(query.get("cursor", "")),
            exchange.grant.narrowed(query.get("prefix", "").encode()),
            whole_number("limit", query.get("limit") or PAGE_DEFAULT, PAGE_MAX),
            values=values,
        )
        return Page(items, cursor and _without_foreign_key(cursor, exchange.grant.prefix))

    def _checked(self, exchange: Exchange, records: list[Imported]) -> dict[bytes, list[Version]]:
        checked: dict[bytes, list[Version]] = {}
        now_ms = self._node.now_ms()
        for index, record in enumerate(records):
            try:
                key = exchange.grant.check_key(checked_key(record.key))
                if key in checked:
                    raise BadRequest("the key appears twice")
                checked[key] = [v for v in map(self._version, record.siblings) if not v.expired(now_ms)]
            except Problem as problem:
                problem.facts["index"] = index
                raise
        return checked

    def _version(self, sibling: Sibling) -> Version:
        version = self._values.version(
            sibling.value, sibling.content_type or "", sibling.content_encoding or "", None
        )
        written_ms = _ms(sibling.written_at) if sibling.written_at else version.written_ms
        return Version(*version[:5], written_ms, _ms(sibling.expires_at) if sibling.expires_at else 0)

    async def _absent(self, keys: list[bytes]) -> dict[bytes, Clock | None]:
        """Each with its context, so that a client's write in the meantime survives the import."""
        absent: dict[bytes, Clock | None] = {}
        for first in range(0, len(keys), EXISTENCE_CHECKS_AT_ONCE):
            part = keys[first : first + EXISTENCE_CHECKS_AT_ONCE]
            for key, read in [(key, self._node.reads.submit(Read(key, _STRICT))) for key in part]:
                if isinstance(reading := await read.outcome, Problem):
                    raise type(reading)(reading.detail, **reading.facts)
                if not reading.versions:
                    absent[key] = reading.clock
        return absent


def _without_foreign_key(position: bytes, prefix: bytes) -> bytes:
    """A scan stops at any key, also one that the caller may not see. This is the same place among its own."""
    key = key_at(position)
    if key.startswith(prefix):
        return position
    return position.removesuffix(key) + (prefix if key < prefix else AFTER_EVERY_KEY)


def _ms(moment: datetime) -> int:
    if moment.year > 9000:
        raise BadRequest("a time must be before the year 9000")
    return max(1, (moment - EPOCH) // timedelta(milliseconds=1))
