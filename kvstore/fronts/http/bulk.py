"""`/v1/keys`, `/v1/export` and `/v1/import`: many keys, a page at a time."""

from kvstore.fronts.http.answers import Answer, answer
from kvstore.fronts.http.batch import OPERATION_BYTES
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.params import is_true
from kvstore.fronts.http.results import described, item_of
from kvstore.listing.pages import KeyPage, Listing
from kvstore.model.limits import (
    BATCH_BYTES_MAX,
    BATCH_OPERATIONS_MAX,
    IMPORTED_SIBLINGS_MAX,
    PARTITIONS_ALLOWED_FOR,
    SIBLING_BYTES_FACTOR,
)
from kvstore.model.outlines import Outline
from kvstore.model.problems import BadRequest
from kvstore.model.stats import Stats
from kvstore.service.fences import Fences
from kvstore.service.imports import Import, run_import
from kvstore.service.service import Service

PAGE_DEFAULT = 1000
_RANGE_PARAMETERS = ("prefix", "start", "end", "limit", "cursor")
_IMPORT_OUTLINE = Outline(records=BATCH_OPERATIONS_MAX, siblings=IMPORTED_SIBLINGS_MAX)


class BulkRoutes:
    def __init__(self, service: Service, fences: Fences, stats: Stats) -> None:
        self._service = service
        self._fences = fences
        self._stats = stats

    async def keys(self, exchange: Exchange) -> Answer:
        query = exchange.query((*_RANGE_PARAMETERS, "order", "values"))
        listing = _listing(query)
        items, cursor = await self._page(exchange, listing, query)
        page: dict[str, object] = {"keys": [key.decode() for key, _ in items], "cursor": cursor}
        if listing.values:
            page["items"] = [
                {"key": key.decode(), **item_of(its, self._service.context(key, its), "strict", self._stats)}
                for key, its in items
            ]
        return answer(page)

    async def delete(self, exchange: Exchange) -> Answer:
        query = exchange.query((*_RANGE_PARAMETERS, "all", "w"))
        if not (is_true(query, "all") or query.get("prefix")):
            raise BadRequest("name a prefix, or pass all=true to delete keys of every prefix")
        deleted, cursor = await self._service.delete_page(
            exchange.grant,
            _listing(query),
            query.get("cursor", ""),
            query.get("limit") or PAGE_DEFAULT,
            self._service.quorum("w", query.get("w"), "strict"),
            exchange.headers.attempt,
        )
        return answer({"deleted": deleted, "cursor": cursor})

    async def export(self, exchange: Exchange) -> Answer:
        query = exchange.query(("prefix", "limit", "cursor"))
        items, cursor = await self._page(exchange, Listing(query.get("prefix", ""), values=True), query)
        records = [
            {"key": key.decode(), "siblings": list(map(described, its.versions))} for key, its in items
        ]
        return answer({"records": records, "cursor": cursor, "source": self._fences.source()})

    async def import_(self, exchange: Exchange) -> Answer:
        exchange.query()
        largest = self._service.value_bytes_max * SIBLING_BYTES_FACTOR * PARTITIONS_ALLOWED_FOR
        limit = max(BATCH_BYTES_MAX, largest * 4 // 3)
        request = await exchange.parsed_body(Import, limit, "the import", _IMPORT_OUTLINE)
        size, count = exchange.held_bytes, len(request.records)
        async with self._service.admission.large.turn(count, size):
            exchange.hold(count * OPERATION_BYTES)
            attempt = exchange.headers.attempt
            return answer(await run_import(self._service, self._fences, exchange.grant, request, attempt))

    async def _page(self, exchange: Exchange, listing: Listing, query: dict[str, str]) -> KeyPage:
        cursor, limit = query.get("cursor", ""), query.get("limit") or PAGE_DEFAULT
        return await self._service.page(exchange.grant, listing, cursor, limit)


def _listing(query: dict[str, str]) -> Listing:
    if query.get("order", "asc") not in ("asc", "desc"):
        raise BadRequest("order must be asc or desc")
    prefix, start, end = (query.get(name, "") for name in ("prefix", "start", "end"))
    values = is_true(query, "values")
    return Listing(
        prefix,
        start,
        end,
        query.get("order") == "desc",
        values,
        bool(start or end or values or "order" in query),
    )
