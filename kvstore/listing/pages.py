"""What a client asks of a listing, its cursors, and the choice between the two orders."""

import base64
from typing import NamedTuple, Protocol

from cluster.placement.ring import TOKEN_BYTES, key_at
from kvstore.listing.by_key import AFTER_EVERY_KEY, Range
from kvstore.listing.by_ring import Page
from kvstore.model.key_spaces import FIRST_PLAIN_KEY, is_hidden
from kvstore.model.limits import KEY_BYTES_MAX
from kvstore.model.problems import BadRequest, NotImplementedYet
from kvstore.replication.reads import Reading

BY_RING, ASCENDING, DESCENDING = b"\x01", b"\x02", b"\x03"  # The first byte of a cursor.
IN_A_SNAPSHOT = b"\x05"


class Listing(NamedTuple):
    prefix: str = ""
    start: str = ""
    end: str = ""
    descending: bool = False
    values: bool = False
    is_sorted: bool = False  # If not, ring order will do until the index is whole.
    snapshot: str | None = None
    is_consistent: bool | None = False  # None: where the cluster's level and the cursor allow.


class KeyPage(NamedTuple):
    items: list[tuple[bytes, Reading]]
    cursor: str | None


class ByKey(Protocol):
    async def page(self, ranges: list[Range], limit: int, *, values: bool) -> Page: ...


class ByRing(Protocol):
    async def page(self, cursor: bytes, prefix: bytes, limit: int, *, values: bool = False) -> Page: ...


class Pages:
    def __init__(self, by_key: ByKey, by_ring: ByRing) -> None:
        self._by_key, self._by_ring = by_key, by_ring

    async def page(self, listing: Listing, prefixes: tuple[bytes, ...], cursor: str, limit: int) -> KeyPage:
        """`prefixes` are the parts of the listing's own that the client may see."""
        order = DESCENDING if listing.descending else ASCENDING
        kind, place = _parsed(cursor) if cursor else (order, None)
        if kind != order and (kind != BY_RING or listing.is_sorted):
            raise BadRequest("the cursor is for another order; send it with the parameters of its first page")
        # For all values, a scan of the ring reads the disk in order.
        if kind == BY_RING or (listing.values and not (listing.is_sorted or cursor or any(prefixes))):
            return await self._ring_page(listing, prefixes, place or b"", limit)
        try:
            items, edge = await self._by_key.page(
                _ranges(listing, prefixes, place), limit, values=listing.values
            )
        except NotImplementedYet:
            if listing.is_sorted or cursor:
                raise
            return await self._ring_page(listing, prefixes, b"", limit)
        return KeyPage(items, None if edge is None else cursor_text(kind + edge))

    async def _ring_page(
        self, listing: Listing, prefixes: tuple[bytes, ...], start: bytes, limit: int
    ) -> KeyPage:
        shared = prefixes[0] if len(prefixes) == 1 else listing.prefix.encode()
        items, end = await self._by_ring.page(start, shared, limit, values=listing.values)
        items = [item for item in items if item[0].startswith(prefixes)]
        return KeyPage(
            items, None if end is None else cursor_text(BY_RING + _without_foreign_key(end, prefixes))
        )


def _ranges(listing: Listing, prefixes: tuple[bytes, ...], edge: bytes | None) -> list[Range]:
    start, end = max(listing.start.encode(), FIRST_PLAIN_KEY), listing.end.encode() or AFTER_EVERY_KEY
    ranges = [
        Range(max(start, prefix), min(end, prefix + AFTER_EVERY_KEY), listing.descending)
        for prefix in sorted(prefixes, reverse=listing.descending)
    ]
    return ranges if edge is None else [keys.beyond(edge) for keys in ranges]


def _without_foreign_key(position: bytes, prefixes: tuple[bytes, ...]) -> bytes:
    """A scan stops at any key, also one that the caller may not see. This is the same place among its own."""
    key = key_at(position)
    if key and is_hidden(key):
        position, key = position.removesuffix(key) + FIRST_PLAIN_KEY, FIRST_PLAIN_KEY
    if key.startswith(prefixes):
        return position
    return position.removesuffix(key) + next((it for it in prefixes if it > key), AFTER_EVERY_KEY)


def cursor_text(cursor: bytes) -> str:
    return base64.urlsafe_b64encode(cursor).rstrip(b"=").decode()


def cursor_bytes(text: str) -> bytes:
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        raise damaged_cursor() from None


def damaged_cursor() -> BadRequest:
    return BadRequest("the cursor is damaged", "send the one from the last page unchanged")


def _parsed(text: str) -> tuple[bytes, bytes]:
    data = cursor_bytes(text)
    kind, place = data[: len(BY_RING)], data[len(BY_RING) :]
    shortest = {BY_RING: TOKEN_BYTES, ASCENDING: 1, DESCENDING: 1}.get(kind)
    if shortest is None or not shortest <= len(place) <= TOKEN_BYTES + KEY_BYTES_MAX:
        raise damaged_cursor()
    return kind, place
