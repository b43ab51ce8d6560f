"""`ConsumedCapacity` and `ItemCollectionMetrics`, for the requests that ask for them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Raw

from kvstore.fronts.dynamodb.operations import Context, Json, Shape, check_choice, present
from kvstore.tables.data.schema import Index
from kvstore.tables.data.values import json_of_item
from kvstore.tables.requests import ItemWrite, Written

GIGABYTE = 1 << 30


class Metered(Shape, kw_only=True):
    return_consumed_capacity: str | None = None

    def __post_init__(self) -> None:
        check_choice("returnConsumedCapacity", self.return_consumed_capacity, ("INDEXES", "TOTAL", "NONE"))

    @property
    def is_metered(self) -> bool:
        return self.return_consumed_capacity in ("INDEXES", "TOTAL")


class MeteredWrite(Metered, kw_only=True):
    return_item_collection_metrics: str | None = None

    def __post_init__(self) -> None:
        Metered.__post_init__(self)
        check_choice("returnItemCollectionMetrics", self.return_item_collection_metrics, ("SIZE", "NONE"))


class Meter:
    """Adds up the units of one request, by table and index."""

    def __init__(self, request: Metered) -> None:
        self._request = request
        self._units: dict[str, dict[Index | None, float]] = defaultdict(lambda: defaultdict(float))

    def add(self, table: str, units: float, index: Index | None = None) -> "Meter":
        if self._request.is_metered:
            self._units[table][index] += units
        return self

    def add_write(self, table: str, written: Written, factor: int = 1) -> "Meter":
        for name, units in written.report.index_units.items():
            if index := written.table.layout.index(name):
                self.add(table, units, index)
        return self.add(table, factor * written.report.units)

    def of_one(self) -> Json | None:
        return next(iter(self.of_each() or ()), None) if self._units else None

    def of_each(self, also_as: str | None = None) -> list[Json] | None:
        """Transactions give each figure a second time, under the name `also_as`."""

        def capacity(units: float) -> Json:
            return dict.fromkeys(filter(None, ("CapacityUnits", also_as)), float(units))

        def of_indexes(units: dict[Index | None, float], *, is_local: bool) -> Json | None:
            return {
                it.name: capacity(its) for it, its in units.items() if it and it.is_local == is_local
            } or None

        tables: list[Json] = []
        for table, units in self._units.items():
            tables.append({"TableName": table, **capacity(sum(units.values()))})
            if self._request.return_consumed_capacity == "INDEXES":
                tables[-1] |= present(
                    Table=capacity(units.get(None, 0)),
                    LocalSecondaryIndexes=of_indexes(units, is_local=True),
                    GlobalSecondaryIndexes=of_indexes(units, is_local=False),
                )
        return tables if self._request.is_metered else None


async def collection_metrics(
    context: Context, request: MeteredWrite, done: Iterable[tuple[ItemWrite, Written]]
) -> dict[str, Sequence[Json]] | None:
    """By table, for those with a local index. No partition is larger than its whole table."""
    if request.return_item_collection_metrics != "SIZE":
        return None
    keys: dict[str, dict[bytes, None]] = defaultdict(dict)
    tables = {}
    for write, (table, _) in done:
        if any(index.is_local for index in table.layout.indexes):
            name = table.layout.keys.names[0]
            keys[table.name][json_of_item({name: write.attributes[name]})] = None
            tables[table.name] = table
    metrics: dict[str, Sequence[Json]] = {}
    for table, totals in await context.service.with_totals(list(tables.values())) if tables else ():
        most = float(sum(it.size_bytes for it in totals.values()) // GIGABYTE + 1)
        metrics[table.name] = [
            {"ItemCollectionKey": Raw(key), "SizeEstimateRangeGB": [0.0, most]} for key in keys[table.name]
        ]
    return metrics or None
