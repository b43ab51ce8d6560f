"""`get`, `put` and `delete`."""

import os
import sys
from itertools import chain
from typing import Annotated, Any

import typer

from kvstore.cli.connection import AsOf, Connection, connected, granted_prefixes
from kvstore.cli.output import AsJson, ProgressBar, print_json, printable, report, say
from kvstore.cli.parsing import Exit, duration_option, fail, whole_seconds
from kvstore.client import Client, Siblings
from kvstore.client.models import QuorumSize
from kvstore.model.grants import Role
from kvstore.model.limits import VALUE_BYTES_MAX


def _quorum(text: str) -> QuorumSize:
    match text:
        case "one" | "majority" | "all":
            return text
    if not text.isdecimal():
        raise typer.BadParameter(f"{text!r} is not a number, one, majority or all")
    return int(text)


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
RequestId = Annotated[
    str | None, typer.Option(help="Any name. A repeat with it changes nothing, and gets the first answer.")
]
Strict = Annotated[
    bool | None,
    typer.Option(
        "--strict/--sloppy",
        help="Count only the key's owners, or stand-ins too. Default: strict, unless the node has another.",
        show_default=False,
    ),
]


def given(**options: str | None) -> dict[str, Any]:
    """Returns the options that were on the command line, since the client refuses None for a guard."""
    return {name: value for name, value in options.items() if value is not None}


@connected
def get(
    connection: Connection,
    key: Key,
    r: Reads = None,
    strict: Strict = None,
    linearizable: Annotated[
        bool, typer.Option("--linearizable", help="The latest value, whatever the node's default quorum.")
    ] = False,
    wait: Annotated[
        float | None, duration_option(help="Wait this long for the key to exist or to change.")
    ] = None,
    if_none_match: Annotated[
        str | None, typer.Option(help="Exit with 6 while the key has this ETag.")
    ] = None,
    snapshot: AsOf = None,
    as_json: AsJson = False,
) -> None:
    """Print a key's value, byte for byte. Exits with 3 if it is absent, and 4 if it has siblings."""
    if linearizable and strict is False:
        fail("pass --linearizable or --sloppy, not both", Exit.USAGE)
    with connection.client() as client:
        try:
            if wait is None and if_none_match is None:
                entry = client.get(key, r=r, strict=strict, linearizable=linearizable, snapshot=snapshot)
            elif r or strict is not None or linearizable or snapshot is not None:
                fail("--wait and --if-none-match take no quorum and no snapshot", Exit.USAGE)
            else:
                entry = client.wait_for_change(key, if_none_match, timeout=wait or 0)
        except TimeoutError as error:
            fail(str(error), Exit.CONDITION if if_none_match else Exit.ABSENT)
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
    request_id: RequestId = None,
    w: Writes = None,
    strict: Strict = None,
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
            ttl=ttl,
            content_type=content_type,
            if_absent=if_absent,
            request_id=request_id,
            w=w,
            strict=strict,
            **given(context=context, if_match=if_match),
        )
    if as_json:
        print_json(written)


@connected
def delete(
    connection: Connection,
    key: Annotated[str | None, typer.Argument(help="1 to 1,024 bytes of UTF-8.")] = None,
    prefix: Annotated[str | None, typer.Option(help="In place of one key, all that start with this.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="With --prefix, do not ask first.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="With --prefix, only count the keys.")] = False,
    context: Context = None,
    if_match: IfMatch = None,
    request_id: RequestId = None,
    w: Writes = None,
    strict: Strict = None,
    as_json: AsJson = False,
) -> None:
    """Delete a key, or all keys of a prefix. It is no error if there is none."""
    if key is not None and prefix is None:
        if dry_run:
            fail("--dry-run goes only with --prefix; nothing was deleted", Exit.USAGE)
        with connection.client() as client:
            written = client.delete(
                key, request_id=request_id, w=w, strict=strict, **given(context=context, if_match=if_match)
            )
        if as_json:
            print_json(written)
    elif key is not None or prefix is None:
        fail("pass a key or --prefix, and not both", Exit.USAGE)
    elif (context, if_match, request_id, w) != (None, None, None, None) or strict is False:
        fail("--prefix takes no --context, --if-match, --request-id, --w or --sloppy", Exit.USAGE)
    else:
        _delete_prefix(connection, prefix, yes=yes, dry_run=dry_run, as_json=as_json)


def _delete_prefix(connection: Connection, prefix: str, *, yes: bool, dry_run: bool, as_json: bool) -> None:
    which = f"that start with {prefix!r}" if prefix else "of EVERY prefix"
    connection.member_status()
    with connection.client(retry_for_s=30) as client:
        if dry_run or not yes:
            count = _count_deletable(client, prefix)
            if dry_run:
                report({"would_delete": count}, f"would delete {count:,} key(s) {which}", as_json)
                return
            say(f"Delete {count:,} key(s) {which}? [y/N]", err=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                fail("nothing was deleted; answer y, or pass --yes")
        deleted = client.delete_prefix(prefix, all=True)
    report({"deleted": deleted}, f"deleted {deleted:,} key(s)", as_json)


def _count_deletable(client: Client, prefix: str) -> int:
    """Counts the keys that the token may delete, which can be fewer than it may list."""
    parts = granted_prefixes(client, Role.WRITE, prefix)
    count = 0
    with ProgressBar("counting") as progress:
        for count, _ in enumerate(chain.from_iterable(map(client.keys, parts)), 1):
            if count % 1000 == 0:
                progress.show(None, f"{count:,} keys")
    return count
