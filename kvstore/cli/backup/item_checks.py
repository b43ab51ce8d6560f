"""Checks the items of a file as a node would, so that a bad one is found before any is stored."""

import msgspec

from kvstore.cli.backup.export_file import BadLine, TableLine
from kvstore.fronts.dynamodb.definitions import CreateTable
from kvstore.fronts.dynamodb.operations import decoded
from kvstore.model.problems import BadRequest
from kvstore.tables.data.schema import Layout
from kvstore.tables.data.values import ITEM_BYTES_MAX, item_from, size_of_item
from kvstore.tables.item_change import change_for
from kvstore.tables.requests import ItemWrite, Kind


class ItemChecks:
    def __init__(self, definitions: dict[str, object], *, is_an_export: bool) -> None:
        """`definitions` are those of the tables that exist. They count before those in the file."""
        self._layouts = {name: _layout(msgspec.json.encode(its)) for name, its in definitions.items()}
        self._is_an_export = is_an_export

    def key_of(self, number: int, line: TableLine) -> bytes:
        """What tells the line from every other. Raises `BadLine`."""
        name = f"\0{line.table}\0".encode()
        try:
            if line.definition:
                self._layouts.setdefault(line.table, _layout(line.definition))
                return name
            item = item_from(line.item)
            if size_of_item(item) > ITEM_BYTES_MAX:
                raise BadRequest("Item size has exceeded the maximum allowed size")
            layout = self._layouts.get(line.table)
            put = ItemWrite("", Kind.PUT, item, is_older_than_its_indexes=self._is_an_export)
            return name + (change_for(layout, put, None)[0] if layout else b"%d" % number)
        except BadRequest as problem:
            raise BadLine(number, problem.detail[:500]) from None


def _layout(definition: bytes | msgspec.Raw) -> Layout:
    return decoded(definition, CreateTable).draft().layout
