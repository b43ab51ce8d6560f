"""`/v1/keys`, `/v1/export` and `/v1/import`: the whole key space, a page at a time."""

from kvstore.http.answers import Answer, answer
from kvstore.http.batch import OPERATION_BYTES
from kvstore.http.exchange import Exchange
from kvstore.http.params import cursor_of, cursor_text
from kvstore.http.results import described
from kvstore.model.limits import BATCH_BYTES_MAX, BATCH_OPERATIONS_MAX, SIBLING_BYTES_FACTOR
from kvstore.requests.imports import PARTITIONS_ALLOWED_FOR, Import, run_import
from kvstore.requests.listing import Page
from kvstore.requests.service import Service

PAGE_DEFAULT = 1000


class BulkRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def keys(self, exchange: Exchange) -> Answer:
        items, cursor = await self._page(exchange, values=False)
        return answer({"keys": [key.decode() for key, _ in items], "cursor": cursor_text(cursor)})

    async def export(self, exchange: Exchange) -> Answer:
        items, cursor = await self._page(exchange, values=True)
        records = [
            {"key": key.decode(), "siblings": list(map(described, versions))} for key, versions in items
        ]
        return answer({"records": records, "cursor": cursor_text(cursor)})

    async def import_(self, exchange: Exchange) -> Answer:
        exchange.query()
        largest = self._service.value_bytes_max * SIBLING_BYTES_FACTOR * PARTITIONS_ALLOWED_FOR
        request = await exchange.parsed_body(Import, max(BATCH_BYTES_MAX, largest * 4 // 3), "the import")
        size, count = exchange.held_bytes, min(len(request.records), BATCH_OPERATIONS_MAX)
        async with self._service.admission.large.turn(count, size):
            exchange.hold(count * OPERATION_BYTES)
            return answer(await run_import(self._service, exchange.grant, request))

    async def _page(self, exchange: Exchange, *, values: bool) -> Page:
        query = exchange.query(("prefix", "limit", "cursor"))
        cursor, limit = cursor_of(query.get("cursor", "")), query.get("limit") or PAGE_DEFAULT
        return await self._service.page(exchange.grant, cursor, query.get("prefix", ""), limit, values=values)
