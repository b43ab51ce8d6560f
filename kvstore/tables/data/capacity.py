"""Consumed capacity, by DynamoDB's arithmetic. It is reported, and limits nothing."""

from kvstore.tables.data.keys import row_prefix
from kvstore.tables.data.schema import Index, Layout
from kvstore.tables.data.values import Item, size_of_item

READ_UNIT_BYTES, WRITE_UNIT_BYTES = 4 << 10, 1 << 10


def read_units(size: int, *, is_consistent: bool) -> float:
    return max(1, -(-size // READ_UNIT_BYTES)) * (1.0 if is_consistent else 0.5)


def write_units(size: int) -> int:
    return max(1, -(-size // WRITE_UNIT_BYTES))


def projection_of(layout: Layout, index: Index, item: Item) -> Item:
    names = layout.projected_names(index)
    return item if names is None else {name: item[name] for name in names if name in item}


def index_write_units(layout: Layout, old: Item, new: Item) -> dict[str, int]:
    """By the name of each index whose copy of the item DynamoDB would have to change."""
    units = {}
    for index in layout.indexes:
        old_row, new_row = row_prefix(layout, index, old), row_prefix(layout, index, new)
        copies = [projection_of(layout, index, item) for item, row in ((old, old_row), (new, new_row)) if row]
        costs = [write_units(size_of_item(copy)) for copy in copies]
        if old_row != new_row:
            units[index.name] = sum(costs)
        elif copies and copies[0] != copies[1]:
            units[index.name] = max(costs)
    return units
