"""Many items at once, each by itself. A bad request is refused whole, before any item is touched."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from cluster.tasks import all_ended
from kvstore.model.problems import BadRequest, Problem, TableNotFound
from kvstore.tables.catalog import Catalog, Lookup
from kvstore.tables.data.receipts import Attempt
from kvstore.tables.item_change import change_for
from kvstore.tables.reads import ItemReader, checked_key, found
from kvstore.tables.requests import Found, ItemGet, ItemWrite, Written
from kvstore.tables.writes import ITEMS_AT_ONCE, ItemWriter

ANSWER_BYTES_MAX = 16 << 20
DUPLICATES = "Provided list of item keys contains duplicates"


async def look_up_all(catalog: Catalog, names: Iterable[str]) -> dict[str, Lookup]:
    distinct, lookups = list(dict.fromkeys(names)), {}
    for name, outcome in zip(distinct, await all_ended(Problem, map(catalog.look_up, distinct)), strict=True):
        if isinstance(outcome, Problem):
            raise outcome
        lookups[name] = outcome
    return lookups


class Batches:
    def __init__(self, catalog: Catalog, reader: ItemReader, writer: ItemWriter) -> None:
        self._catalog, self._reader, self._writer = catalog, reader, writer

    async def get(self, gets: Sequence[ItemGet]) -> list[Found | None]:
        """None stands for an item that is left for another request. At least one is read."""
        lookups = await look_up_all(self._catalog, (get.table for get in gets))
        by_table: dict[str, dict[bytes, int]] = defaultdict(dict)
        for at, get in enumerate(gets):
            if by_table[get.table].setdefault(checked_key(lookups[get.table], get), at) != at:
                raise BadRequest(DUPLICATES)
        results: list[Found | None] = [None] * len(gets)
        bytes_left = ANSWER_BYTES_MAX
        try:
            for name, unread in by_table.items():
                while unread:
                    keys = list(unread)
                    for key, stored in zip(
                        keys, await self._reader.get_first(lookups[name], keys), strict=False
                    ):
                        if (bytes_left := bytes_left - stored.size) < 0:
                            return results
                        at = unread.pop(key)
                        results[at] = found(stored, gets[at])
        except Problem as problem:
            if isinstance(problem, TableNotFound) or not any(results):
                raise
        return results

    async def write(self, writes: Sequence[ItemWrite], attempt: Attempt) -> list[Written | Problem]:
        """A `BadRequest` has the `index` of the write that is at fault."""
        lookups, keys = await look_up_all(self._catalog, (write.table for write in writes)), set()
        for at, write in enumerate(writes):
            try:
                keys.add(change_for(lookups[write.table].table.layout, write, None)[0])
                if len(keys) <= at:
                    raise BadRequest(DUPLICATES)
            except BadRequest as problem:
                problem.facts["index"] = at
                raise
        outcomes: list[Written | Problem] = []
        for first in range(0, len(writes), ITEMS_AT_ONCE):
            if first:  # So that each write need not confirm its definition for itself.
                lookups = await look_up_all(self._catalog, lookups)
            part = writes[first : first + ITEMS_AT_ONCE]
            outcomes += await all_ended(
                Problem, [self._writer.write(it, attempt, lookups[it.table]) for it in part]
            )
        return outcomes
