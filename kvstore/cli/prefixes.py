"""`list` and `watch`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from typing import Annotated

import msgspec
import typer

from kvstore.cli.connection import AsOf, Connection, connected, reading_at_one_instant
from kvstore.cli.output import AsJson, printable
from kvstore.client import Reading, Sibling
from kvstore.client.models import KeyRange

Prefix = Annotated[str, typer.Argument(help="Only keys that start with this.")]


class Order(StrEnum):
    """The directions in which `list` can sort keys."""

    ASC = "asc"
    DESC = "desc"


@connected
def list_(
    connection: Connection,
    prefix: Prefix = "",
    start: Annotated[str | None, typer.Option(help="The low bound, which is included.")] = None,
    end: Annotated[str | None, typer.Option(help="The high bound, which is not.")] = None,
    order: Annotated[Order | None, typer.Option(help="Default: asc.")] = None,
    values: Annotated[bool, typer.Option("--values", help="Print each value too, after a tab.")] = False,
    limit: Annotated[int | None, typer.Option(help="Stop after this many.", min=1, max=sys.maxsize)] = None,
    snapshot: AsOf = None,
    consistent: Annotated[
        bool, typer.Option("--consistent", help="Read all keys as of one instant.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print keys, one a line, in the order of their bytes."""
    out = sys.stdout.buffer
    keys = KeyRange(start=start, end=end, order=None if order is None else order.value)
    with connection.client() as client, reading_at_one_instant(client, snapshot, consistent) as name:
        keys["snapshot"] = name
        if values:
            items = client.items(prefix, limit=limit, **keys)
            lines = (_line(key, *_texts(reading.siblings)) for key, reading in items)
            out.writelines(_json_list("items", (_item(*item) for item in items)) if as_json else lines)
        else:
            names = client.keys(prefix, limit=limit, **keys)
            out.writelines(_json_list("keys", names) if as_json else map(_line, names))
    out.flush()


@connected
def watch(
    connection: Connection,
    prefix: Prefix = "",
    initial: Annotated[bool, typer.Option("--initial", help="Print the existing keys first.")] = False,
    cursor: Annotated[str | None, typer.Option(help="Resume after the event that had this one.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a line for each change, until Ctrl-C. It moves to another node by itself."""
    out = sys.stdout.buffer
    with connection.client(retry_for_s=3) as client, suppress(KeyboardInterrupt):
        for event in client.watch(prefix, initial=initial, cursor=cursor):
            fields = filter(None, (event.type, event.key))
            out.write(
                msgspec.json.encode(event) + b"\n" if as_json else _line(*fields, *_texts(event.siblings))
            )
            out.flush()


def _texts(siblings: tuple[Sibling, ...]) -> list[str]:
    return [printable(sibling.value.decode(errors="backslashreplace")) for sibling in siblings]


def _line(*fields: str) -> bytes:
    return "\t".join(fields).encode() + b"\n"


def _item(key: str, reading: Reading) -> dict[str, object]:
    return {"key": key, **msgspec.structs.asdict(reading)}


def _json_list(name: str, items: Iterator[object]) -> Iterator[bytes]:
    """Encodes `{name: items}` in pieces, since the items may not fit in memory."""
    yield b'{"%b":[' % name.encode()
    for index, item in enumerate(items):
        yield (b"," if index else b"") + msgspec.json.encode(item)
    yield b"]}\n"
