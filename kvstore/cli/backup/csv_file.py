"""Reads a table with the columns `key`, `value` and perhaps `ttl`, as a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import IO

from kvstore.cli.backup.csv_mistakes import Totals, mistake_in
from kvstore.cli.backup.csv_rows import Rows
from kvstore.cli.backup.export_file import HEADER_BYTES_MAX, BadLine, Line, Unreadable, checked
from kvstore.client import Record, Sibling
from kvstore.model.limits import TTL_MAX_S

DELIMITERS = ",;\t|"
CONTENT_TYPE = "text/plain; charset=utf-8"

_SECONDS = re.compile(r"([0-9]{1,10})([.,]00?)?")  # Not 3.000, which in some countries is three thousand.
_NOT_DECODED = re.compile("[\0\udc80-\udcff]")
_WRONG_ENCODING = "this is not {} text; save it as CSV UTF-8, or pass --encoding, such as cp1252 or utf-16"


def read(file: IO[bytes], encoding: str) -> Iterator[Line | BadLine]:
    text, skipped = io.TextIOWrapper(file, encoding, errors="surrogateescape"), 0
    wrong_encoding, number = _WRONG_ENCODING.format(encoding), 1
    try:
        while (first := _heading(text, skipped + 1)) and _is_filler(first):
            skipped += 1
        if _NOT_DECODED.search(first):
            raise BadLine(skipped + 1, wrong_encoding)
        rows, totals = Rows(first, text, max(DELIMITERS, key=first.count)), Totals()
        columns = _columns(skipped + 1, next(rows, []))
        number = skipped + rows.lines_read + 1
        for row in rows:
            try:
                if any(map(_NOT_DECODED.search, row)):
                    raise BadLine(number, wrong_encoding)
                if "".join(row).strip():
                    yield _line(number, columns, row, totals)
            except BadLine as bad:
                yield bad
            number = skipped + rows.lines_read + 1
    except UnicodeError:
        raise BadLine(number, wrong_encoding) from None
    except csv.Error as error:
        yield Unreadable(number, f"the table cannot be read from here on: {error}")
    finally:
        text.detach()


def _heading(text: IO[str], number: int) -> str:
    line = text.readline(HEADER_BYTES_MAX)
    if len(line) == HEADER_BYTES_MAX:
        raise BadLine(
            number,
            f"the first row is over the limit of {HEADER_BYTES_MAX >> 10} KiB; it must name the columns key, "
            "value and perhaps ttl",
        )
    return line.removeprefix("\ufeff")


def _is_filler(line: str) -> bool:
    """Whether the line is an empty row, or Excel's note of the delimiter."""
    return not line.strip(f'{DELIMITERS} "\n') or line.strip('"').startswith("sep=")


def _columns(number: int, row: list[str]) -> list[str]:
    columns = [cell.strip().lower() for cell in row]
    if sorted(filter(None, columns)) not in (["key", "value"], ["key", "ttl", "value"]):
        raise BadLine(
            number, f"the first row must name the columns key, value and perhaps ttl, not {str(row)[:200]}"
        )
    return columns


def _line(number: int, columns: list[str], row: list[str], totals: Totals) -> Line:
    if [cell.strip().lower() for cell in row] == columns:
        raise BadLine(number, "the names of the columns come again; remove this row")
    if any(cell.strip() for at, cell in enumerate(row) if at >= len(columns) or not columns[at]):
        raise BadLine(
            number, "a cell has no column; put a value that contains the delimiter in double quotes"
        )
    cells = dict(zip(columns, row, strict=False))
    if totals.is_total(cells.get("key", "").strip(), cells.get("value", "")):
        raise BadLine(
            number,
            f"{cells['key'][:80]!r} looks like a row of totals; remove it, "
            "or if it is a key, make it the first row",
        )
    if "key" not in cells or "value" not in cells:
        raise BadLine(number, "the row has too few cells")
    if cells["key"] != cells["key"].strip():
        raise BadLine(number, f"the key {cells['key'][:80]!r} has spaces around it; remove them")
    if mistake := mistake_in(cells["key"], cells["value"]):
        raise BadLine(number, mistake)
    sibling = Sibling(
        cells["value"].encode(), CONTENT_TYPE, None, _deadline(number, cells.get("ttl", "").strip())
    )
    return Line(
        number,
        len(sibling.value) * 4 // 3 + len(cells["key"]),
        checked(number, Record(cells["key"], (sibling,))),
    )


def _deadline(number: int, ttl: str) -> datetime | None:
    if not ttl:
        return None
    if not ((found := _SECONDS.fullmatch(ttl)) and 0 < int(found[1]) <= TTL_MAX_S):
        raise BadLine(
            number,
            f"the ttl {ttl[:40]!r} is not a positive whole number of seconds; write it as plain digits, or "
            f"leave it empty",
        )
    return datetime.now(UTC) + timedelta(seconds=int(found[1]))
