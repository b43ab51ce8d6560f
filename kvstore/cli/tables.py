"""`tables`."""

import json
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Annotated

import typer
from msgspec import Raw

from kvstore.cli.connection import AsOf, Connection, connected
from kvstore.cli.output import AsJson, print_json, print_table, say, size_text
from kvstore.client import Client
from kvstore.client.models import IndexSummary, TableSummary

PAGE_ITEMS = 1000


@connected
def tables(
    connection: Connection,
    name: Annotated[str | None, typer.Argument(help="Print the items of this table instead.")] = None,
    limit: Annotated[int | None, typer.Option(help="Stop after this many.", min=1, max=sys.maxsize)] = None,
    snapshot: AsOf = None,
    as_json: AsJson = False,
) -> None:
    """List the tables of the DynamoDB API, or print the items of one, each as a line of DynamoDB's JSON."""
    with connection.client() as client:
        if name is not None:
            for item in islice(items_of(client, name, snapshot, min(limit or PAGE_ITEMS, PAGE_ITEMS)), limit):
                sys.stdout.buffer.write(b'{"Item":%b}\n' % _for_a_terminal(bytes(item)))
            sys.stdout.buffer.flush()
            return
        found = client.tables(snapshot=snapshot)[:limit]
    if as_json:
        print_json({"tables": found})
    elif found:
        _print_summaries(found)
    else:
        say("there are no tables")


def _print_summaries(found: list[TableSummary]) -> None:
    rows = [
        (
            it.name,
            ", ".join(it.keys),
            "-" if it.items is None else f"{it.items:,}",
            "-" if it.size_bytes is None else size_text(it.size_bytes),
            it.ttl_attribute or "-",
            _indexes(it.indexes),
        )
        for it in found
    ]
    print_table(("TABLE", "KEYS", "ITEMS", "SIZE", "TTL", "INDEXES"), rows)


def items_of(client: Client, table: str, snapshot: str | None, page_items: int = PAGE_ITEMS) -> Iterator[Raw]:
    cursor = None
    while True:
        page = client.table_page(table, cursor=cursor, limit=page_items, snapshot=snapshot)
        yield from page.items
        if not (cursor := page.cursor):
            return


def _for_a_terminal(line: bytes) -> bytes:
    """Still the same JSON, with no character that could drive a terminal."""
    text = line.decode()
    return (
        line
        if text.isprintable()
        else "".join(it if it.isprintable() else json.dumps(it)[1:-1] for it in text).encode()
    )


def _indexes(indexes: list[IndexSummary]) -> str:
    states = (
        f"{it.name} (building, {it.share_built:.0%})" if it.share_built < 1 else it.name for it in indexes
    )
    return ", ".join(states) or "-"
