"""`transact`."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from kvstore.cli.connection import Connection, connected
from kvstore.cli.keys import RequestId
from kvstore.cli.output import AsJson, print_json, print_table
from kvstore.cli.parsing import Exit, fail
from kvstore.client import ConditionFailed, OutcomeUnknown
from kvstore.client.ops import GUARD_FIELDS

FILE_BYTES_MAX = 32 << 20  # Well above what a node takes, even with the values in base64.
SHOWN_LENGTH_MAX = 80


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    ops: list[dict[str, Any]]
    once: str | None = None


@connected
def transact(
    connection: Connection,
    file: Annotated[
        Path | None, typer.Argument(help='JSON such as {"ops": [...]}. Default: standard input.')
    ] = None,
    request_id: RequestId = None,
    as_json: AsJson = False,
) -> None:
    """Run operations on many keys, all or none. Exits with 6 if a condition or a bound fails."""
    body = _parsed(*_read(file))
    with connection.client() as client:
        try:
            results = client.transaction(body.ops, request_id=request_id, once=body.once)
        except ConditionFailed as refusal:
            if as_json:
                print_json({"results": refusal.facts["results"]})
            raise
        except OutcomeUnknown as error:
            again = f"run it again with --request-id {error.facts['request_id']}"
            raise OutcomeUnknown(f"{error}; to find out, {again}") from None
    if as_json:
        print_json({"results": results})
    else:
        rows = zip(body.ops, results, strict=True)
        print_table(
            ("OP", "KEY", "STATUS", "VALUE"),
            ((op["op"], op["key"], it["status"], _shown(it)) for op, it in rows),
        )


def _read(file: Path | None) -> tuple[str, bytes]:
    if file is None or str(file) == "-":
        return "standard input", sys.stdin.buffer.read(FILE_BYTES_MAX + 1)
    try:
        with file.open("rb") as opened:
            return str(file), opened.read(FILE_BYTES_MAX + 1)
    except OSError as error:
        fail(f"cannot read {file}: {error.strerror}", Exit.USAGE)


def _parsed(name: str, data: bytes) -> _Body:
    if len(data) > FILE_BYTES_MAX:
        fail(f"{name} is over the limit of {FILE_BYTES_MAX >> 20} MiB; is it the right file?", Exit.USAGE)
    try:  # Unlike msgspec, `json` knows UTF-16 and byte order marks.
        body = msgspec.convert(json.loads(data, object_pairs_hook=_without_repeats), _Body)
    except UnicodeError:
        fail(f"{name} is not UTF-8 text; save it as UTF-8", Exit.USAGE)
    except (ValueError, RecursionError) as error:
        fail(f'{name} is not a transaction, which is JSON such as {{"ops": [...]}}: {error}', Exit.USAGE)
    for index, op in enumerate(body.ops):
        for field in GUARD_FIELDS:
            if op.get(field, "") is None:
                fail(f"{name}: operation {index} has a null {field}, which would guard nothing", Exit.USAGE)
        if op.keys() >= {"json", "value"}:
            fail(f"{name}: operation {index} has both json and a value", Exit.USAGE)
        try:
            if "value" in op:
                op["value"] = msgspec.convert(op["value"], bytes)
        except ValueError:
            fail(f"{name}: the value of operation {index} is not base64; give it as text instead", Exit.USAGE)
    return body


def _without_repeats(members: list[tuple[str, object]]) -> dict[str, object]:
    if repeated := [name for name, count in Counter(name for name, _ in members).items() if count > 1]:
        raise ValueError(f"an object has {repeated[0]!r} twice")
    return dict(members)


def _shown(result: dict[str, Any]) -> str:
    text: str = result.get("value", b"")[: SHOWN_LENGTH_MAX + 1].decode(errors="backslashreplace")
    return text if len(text) <= SHOWN_LENGTH_MAX else f"{text[:SHOWN_LENGTH_MAX]}..."
