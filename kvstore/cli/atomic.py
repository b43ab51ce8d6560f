"""`increment` and `touch`."""

from typing import Annotated

import typer

from kvstore.cli.connection import Connection, connected
from kvstore.cli.keys import IfMatch, Key, RequestId, given
from kvstore.cli.output import AsJson, print_json, report
from kvstore.cli.parsing import Exit, fail, seconds_option, whole_seconds


@connected
def increment(
    connection: Connection,
    key: Key,
    by: Annotated[int, typer.Option(help="What to add; it may be negative.")] = 1,
    least: Annotated[int | None, typer.Option("--min", help="Exit with 6 rather than go below this.")] = None,
    most: Annotated[int | None, typer.Option("--max", help="Exit with 6 rather than go above this.")] = None,
    ttl: Annotated[
        int | None, seconds_option(help="Expire after this long, if this creates the key.")
    ] = None,
    request_id: RequestId = None,
    as_json: AsJson = False,
) -> None:
    """Add to a number atomically, and print the sum. An absent key counts as 0."""
    with connection.client() as client:
        number = client.increment(key, by, min=least, max=most, ttl=ttl, request_id=request_id)
    report({"value": number}, str(number), as_json)


@connected
def touch(
    connection: Connection,
    key: Key,
    ttl: Annotated[
        str, typer.Option(help="Expire after this long, or with `none` never.", metavar="DURATION")
    ],
    if_match: IfMatch = None,
    request_id: RequestId = None,
    as_json: AsJson = False,
) -> None:
    """Set a key's deadline. Exits with 3 if it is absent."""
    with connection.client() as client:
        entry = client.touch(
            key,
            None if ttl == "none" else whole_seconds(ttl),
            request_id=request_id,
            **given(if_match=if_match),
        )
    if entry is None:
        fail(f"the key {key!r} does not exist", Exit.ABSENT)
    if as_json:
        print_json(entry)
