"""Splits a table into rows, and refuses one that passes a limit before it is in memory."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

from kvstore.cli.backup.export_file import HEADER_BYTES_MAX, VALUE_TOO_LARGE
from kvstore.model.limits import VALUE_BYTES_MAX

ROW_LENGTH_MAX = 2 * VALUE_BYTES_MAX + HEADER_BYTES_MAX  # A value's quotes are doubled.
CELLS_MAX = 16_384  # As many as a spreadsheet has.


class _RowOverLimit(csv.Error):
    """A row is too long, or has too many cells."""


class Rows:
    """Iterates over a table's rows, and raises `csv.Error` for one that is malformed or too large."""

    def __init__(self, first: str, rest: IO[str], delimiter: str) -> None:
        csv.field_size_limit(VALUE_BYTES_MAX)
        is_padded, mark = f"{delimiter} " in first, re.escape(delimiter)
        self._cell = re.compile(rf'(?:{" *" * is_padded}"(?:[^"]++|"")*+"?)?+[^{mark}]*+{mark}')
        self._length = self._cells = 0  # Of the row that is being read.
        lines = chain([first], iter(lambda: rest.readline(ROW_LENGTH_MAX + 1 - self._length), ""))
        self._reader = csv.reader(
            map(self._counted, lines), delimiter=delimiter, strict=True, skipinitialspace=is_padded
        )

    @property
    def lines_read(self) -> int:
        return self._reader.line_num

    def __iter__(self) -> Iterator[list[str]]:
        return self

    def __next__(self) -> list[str]:
        self._length = self._cells = 0
        try:
            return next(self._reader)
        except csv.Error as error:
            # The reader has one error for all faults, but only a row this long can pass its field limit.
            is_too_large = self._length > VALUE_BYTES_MAX and not isinstance(error, _RowOverLimit)
            cause = VALUE_TOO_LARGE if is_too_large else error
            raise csv.Error(f"{cause}; look for a stray quote") from None

    def _counted(self, line: str) -> str:
        is_in_quotes = self._length > 0  # Only there does a row go on past the end of a line.
        self._length += len(line)
        if self._length > ROW_LENGTH_MAX:
            raise _RowOverLimit(f"the row is too long for one key, or {VALUE_TOO_LARGE}")
        text, at = '"' * is_in_quotes + line, 0
        while cell := self._cell.match(text, at):
            at, self._cells = cell.end(), self._cells + 1
            if self._cells >= CELLS_MAX:
                raise _RowOverLimit(f"the row is over the limit of {CELLS_MAX:,} cells")
        return line
