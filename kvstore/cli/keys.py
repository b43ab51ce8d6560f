"""`get`, `put`, `delete` and `list`."""

import os
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

import msgspec
import typer

from kvstore.cli.connection import Connection, connected
from kvstore.cli.output import AsJson, print_json, printable
from kvstore.cli.parsing import Exit, duration, fail
from kvstore.client import Siblings
from kvstore.client.models import QuorumSize
from kvstore.model.limits import VALUE_BYTES_MAX


def _quorum(text: str) -> QuorumSize:
    match text:
        case "one" | "majority" | "all":
            return text
    if not text.isdecimal():
        raise typer.BadParameter(f"{text!r} is not a number, one, majority or all")
    return int(text)


def whole_seconds(text: str) -> int:
    seconds = duration(text)
    if seconds < 1 or not seconds.is_integer():
        raise typer.BadParameter(f"{text!r} is not a positive whole number of seconds, such as 30s or 24h")
    return int(seconds)


def _ttl(text: str) -> int | str:
    return text if text == "keep" else whole_seconds(text)


Key = Annotated[str, typer.Argument(help="1 to 1,024 bytes of UTF-8.")]
Context = Annotated[
    str | None, typer.Option(help="Replace only what this context saw: one from `get --json`, or `none`.")
]
Reads = Annotated[
    Any,
    typer.Option(
        "-r", "--r", help="Owners that must answer. Default: majority.", parser=_quorum, metavar="N"
    ),
]
Writes = Annotated[
    Any,
    typer.Option("-w", "--w", help="Nodes that must sync. Default: majority.", parser=_quorum, metavar="N"),
]
IfMatch = Annotated[
    str | None, typer.Option(help="Only if the key has this ETag, or with * any. Else exit 6.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Count only the key's owners, never stand-ins.")]


@connected
def get(
    connection: Connection,
    key: Key,
    r: Reads = None,
    strict: Strict = False,
    linearizable: Annotated[
        bool, typer.Option("--linearizable", help="The latest value, for certain.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print a key's value, byte for byte. Exits with 3 if it is absent, and 4 if it has siblings."""
    with connection.client() as client:
        try:
            entry = client.get(key, r=r, strict=strict, linearizable=linearizable)
        except Siblings as error:
            if as_json:
                print_json({"context": error.context, "siblings": error.siblings})
            fail(
                f"{error}; see them with --json, and put their merge with --context {error.context}",
                Exit.SIBLINGS,
            )
    if entry is None:
        fail(f"the key {key!r} does not exist", Exit.ABSENT)
    if as_json:
        print_json(entry)
    elif sys.stdout.isatty():
        typer.echo(printable(entry.value.decode(errors="backslashreplace"), keep="\n\t").removesuffix("\n"))
    else:
        typer.echo(entry.value, nl=False)


@connected
def put(
    connection: Connection,
    key: Key,
    value: Annotated[str | None, typer.Argument(help="Default: standard input.")] = None,
    context: Context = None,
    ttl: Annotated[
        Any,
        typer.Option(help="Expire after this long, or `keep` the deadline.", parser=_ttl, metavar="DURATION"),
    ] = None,
    if_match: IfMatch = None,
    if_absent: Annotated[
        bool, typer.Option("--if-absent", help="Only if the key is absent. Else exit 6.")
    ] = False,
    content_type: Annotated[str | None, typer.Option(help="Served with the value.")] = None,
    w: Writes = None,
    strict: Strict = False,
    as_json: AsJson = False,
) -> None:
    """Store a value."""
    if if_absent and if_match is not None:
        fail("pass --if-match or --if-absent, not both", Exit.USAGE)
    body = sys.stdin.buffer.read(VALUE_BYTES_MAX + 1) if value is None else os.fsencode(value)
    if len(body) > VALUE_BYTES_MAX:
        fail("the value is over 32 MiB, which no node takes; store it in smaller parts")
    with connection.client() as client:
        written = client.put(
            key,
            body,
            context=context,
            ttl=ttl,
            content_type=content_type,
            if_match=if_match,
            if_absent=if_absent,
            w=w,
            strict=strict,
        )
    if as_json:
        print_json(written)


@connected
def delete(
    connection: Connection,
    key: Key,
    context: Context = None,
    if_match: IfMatch = None,
    w: Writes = None,
    strict: Strict = False,
    as_json: AsJson = False,
) -> None:
    """Delete a key. It is no error if it is absent."""
    with connection.client() as client:
        written = client.delete(key, context=context, if_match=if_match, w=w, strict=strict)
    if as_json:
        print_json(written)


@connected
def list_(
    connection: Connection,
    prefix: Annotated[str, typer.Argument(help="Only keys that start with this.")] = "",
    limit: Annotated[int | None, typer.Option(help="Stop after this many.", min=1, max=sys.maxsize)] = None,
    as_json: AsJson = False,
) -> None:
    """Print keys, one a line, in ring order. Any prefix costs a scan of all keys."""
    out = sys.stdout.buffer
    with connection.client() as client:
        keys = islice(client.keys(prefix), limit)
        if as_json:
            out.writelines(_json_listing(keys))
        else:
            out.writelines(f"{key}\n".encode() for key in keys)
    out.flush()


def _json_listing(keys: Iterator[str]) -> Iterator[bytes]:
    """In pieces, since the keys may not fit in memory."""
    yield b'{"keys":['
    for index, key in enumerate(keys):
        yield (b"," if index else b"") + msgspec.json.encode(key)
    yield b"]}\n"
