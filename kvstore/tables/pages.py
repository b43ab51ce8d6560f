"""Fills one page of a query or a scan from the items that it meets. No I/O."""

from collections.abc import Sequence

from kvstore.tables.data.capacity import projection_of
from kvstore.tables.data.schema import Index, Table
from kvstore.tables.data.stored import Stored
from kvstore.tables.data.values import attributes_in, item_from, json_of_item, size_of_item
from kvstore.tables.expressions.conditions import holds, paths_in
from kvstore.tables.expressions.paths import projected
from kvstore.tables.expressions.tree import Path
from kvstore.tables.plans import names_one_item
from kvstore.tables.requests import Page, PageRequest

PAGE_BYTES = 1 << 20
FETCHED_BYTES_MAX = 32 << 20  # A page of an index reads whole items, which may be far larger than its rows.


def projected_json(json: bytes, paths: Sequence[Path] | None) -> bytes:
    if paths is None:
        return json
    return json_of_item(projected(attributes_in(json, {path.name for path in paths}), paths))


class PageFiller:
    def __init__(self, table: Table, index: Index | None, request: PageRequest) -> None:
        self._table, self._index, self._request = table, index, request
        self._filtered_names = {path.name for path in paths_in(request.filter)} if request.filter else set()
        self._items: list[bytes] = []
        self._scanned = self._scanned_bytes = self._fetched_bytes = 0
        self._last = b""

    @property
    def wanted(self) -> int | None:
        """How many more items it takes at most."""
        return None if self._request.limit is None else self._request.limit - self._scanned

    @property
    def is_full(self) -> bool:
        return (
            self.wanted == 0 or self._scanned_bytes >= PAGE_BYTES or self._fetched_bytes >= FETCHED_BYTES_MAX
        )

    def add(self, stored: Stored) -> None:
        request = self._request
        shown, size = self._as_in_the_index(stored)
        self._scanned, self._last = self._scanned + 1, stored.json
        self._scanned_bytes += size
        self._fetched_bytes += len(stored.json)
        if request.filter and not holds(request.filter, attributes_in(shown, self._filtered_names)):
            return
        if request.select == "COUNT":
            self._items.append(b"")
        elif request.projection is not None or request.select == "ALL_ATTRIBUTES":
            # It has been refused if it asks a global index for more than that projects.
            self._items.append(projected_json(stored.json, request.projection))
        else:
            self._items.append(shown)

    def page(self) -> Page:
        """A full page names its last key, even if no item follows."""
        names = self._table.layout.keys.names + (self._index.keys.names if self._index else [])
        goes_on = self.is_full and not names_one_item(self._table, self._request)
        last_key = json_of_item(attributes_in(self._last, names)) if goes_on else None
        return Page(self._table, self._index, self._items, self._scanned, self._scanned_bytes, last_key)

    def _as_in_the_index(self, stored: Stored) -> tuple[bytes, int]:
        if not self._index or self._index.projection == "ALL":
            return stored.json, stored.size
        copy = projection_of(self._table.layout, self._index, item_from(stored.json))
        return json_of_item(copy), size_of_item(copy)
