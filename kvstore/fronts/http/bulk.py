"""`/v1/keys`, `/v1/export` and `/v1/import`: many keys, a page at a time."""

from kvstore.fronts.http.answers import Encoded, answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.params import is_true
from kvstore.fronts.http.requests import consistency_of
from kvstore.fronts.http.results import described, item_of
from kvstore.fronts.http.shapes import Deleted, Exported, ExportPage, KeyPage
from kvstore.model import limits
from kvstore.model.outlines import Outline
from kvstore.model.problems import BadRequest
from kvstore.service import Listing
from kvstore.service.imports import Counts, Import

PAGE_DEFAULT = 1000
_RANGE_PARAMETERS = ("prefix", "start", "end", "limit", "cursor")
LIST_PARAMETERS = (*_RANGE_PARAMETERS, "order", "values", "snapshot", "consistent")
DELETE_PARAMETERS = (*_RANGE_PARAMETERS, "all", "w")
EXPORT_PARAMETERS = ("prefix", "limit", "cursor", "snapshot", "consistent")
_IMPORT_OUTLINE = Outline(records=limits.BATCH_OPERATIONS_MAX, siblings=limits.IMPORTED_SIBLINGS_MAX)


async def list_keys(exchange: Exchange) -> Encoded[KeyPage]:
    service, query = exchange.service, exchange.query(LIST_PARAMETERS)
    listing = _listing(query)
    items, cursor = await service.page(exchange.grant, listing, *_cursor_and_limit(query))
    page: KeyPage = {"keys": [key.decode() for key, _ in items], "cursor": cursor}
    if listing.values:
        page["items"] = [
            {"key": key.decode(), **item_of(its, service.context(key, its), "strict", service.stats)}
            for key, its in items
        ]
    return answer(page)


async def delete_keys(exchange: Exchange) -> Encoded[Deleted]:
    query = exchange.query(DELETE_PARAMETERS)
    if not (is_true(query, "all") or query.get("prefix")):
        raise BadRequest("name a prefix, or pass all=true to delete keys of every prefix")
    consistency = consistency_of("w", query.get("w"), "strict")
    deleted, cursor = await exchange.service.delete_page(
        exchange.grant, _listing(query), *_cursor_and_limit(query), consistency, exchange.headers.attempt
    )
    return answer({"deleted": deleted, "cursor": cursor})


async def export_page(exchange: Exchange) -> Encoded[ExportPage]:
    service, query = exchange.service, exchange.query(EXPORT_PARAMETERS)
    is_consistent = is_true(query, "consistent") if "consistent" in query else None
    listing = Listing(
        query.get("prefix", ""), values=True, snapshot=query.get("snapshot"), is_consistent=is_consistent
    )
    items, cursor = await service.page(exchange.grant, listing, *_cursor_and_limit(query))
    records = [Exported(key=key.decode(), siblings=list(map(described, its.versions))) for key, its in items]
    return answer({"records": records, "cursor": cursor, "source": service.export_source()})


async def import_page(exchange: Exchange) -> Encoded[Counts]:
    exchange.query()
    service = exchange.service
    largest = service.value_bytes_max * limits.SIBLING_BYTES_FACTOR * limits.PARTITIONS_ALLOWED_FOR
    body_bytes_max = max(limits.BATCH_BYTES_MAX, largest * 4 // 3)
    page = await exchange.parsed_body(Import, body_bytes_max, "the import", _IMPORT_OUTLINE)
    return answer(await service.import_page(exchange.grant, page, exchange.share, exchange.headers.attempt))


def _cursor_and_limit(query: dict[str, str]) -> tuple[str, int]:
    limit = limits.whole_number("limit", query.get("limit") or PAGE_DEFAULT, limits.PAGE_KEYS_MAX)
    return query.get("cursor", ""), limit


def _listing(query: dict[str, str]) -> Listing:
    if query.get("order", "asc") not in ("asc", "desc"):
        raise BadRequest("order must be asc or desc")
    prefix, start, end = (query.get(name, "") for name in ("prefix", "start", "end"))
    values = is_true(query, "values")
    is_sorted = bool(start or end or values or "order" in query)
    as_of = query.get("snapshot"), is_true(query, "consistent")
    return Listing(prefix, start, end, query.get("order") == "desc", values, is_sorted, *as_of)
