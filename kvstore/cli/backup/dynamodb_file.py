"""Reads the data files of DynamoDB's own export, which have a line `{"Item": ...}` for each item."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from kvstore.cli.backup.export_file import BadLine, Line, TableLine, Unreadable

LINE_BYTES_MAX = 4 << 20  # No item within DynamoDB's limit takes more.

_FORM = 'each line must be {"Item": {...}}, as in an export of DynamoDB in the format DynamoDB JSON'
_MISTAKES = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "this is not UTF-8 text; save it as UTF-8",
    (b"$ion",): "this is Amazon Ion; export the table in the format DynamoDB JSON",
    (b'{"Metadata"', b'{"Keys"'): "this is an incremental export; make a full one",
    (
        b'{"itemCount"',
        b'{"version"',
    ): "this is the export's manifest; name the export's folder, or a file under data/",
}
_SCAN_OUTPUT = "; for the output of `aws dynamodb scan`, run: jq -c '{Item: .Items[]}'"


class _ItemLine(msgspec.Struct, forbid_unknown_fields=True):
    item: msgspec.Raw = msgspec.field(name="Item")


def files_in(folder: Path) -> list[Path]:
    """An export's data files, which lie beside its manifests or under `data`."""
    found = (path for path in folder.rglob("*.json*") if path.name.endswith((".json", ".json.gz")))
    return sorted(path for path in found if path.is_file() and not path.name.startswith(("manifest-", ".")))


def read(file: IO[bytes], table: str) -> Iterator[Line | BadLine]:
    for number, line in enumerate(iter(lambda: file.readline(LINE_BYTES_MAX), b""), 1):
        if len(line) == LINE_BYTES_MAX and not line.endswith(b"\n"):
            yield Unreadable(number, f"the line is over {LINE_BYTES_MAX >> 20} MiB; {_FORM}")
            return
        if mistake := next((text for starts, text in _MISTAKES.items() if line.startswith(starts)), None):
            raise BadLine(number, mistake)
        if text := line.removeprefix(codecs.BOM_UTF8).strip():
            try:
                yield Line(
                    number, len(text), TableLine(table, item=msgspec.json.decode(text, type=_ItemLine).item)
                )
            except (ValueError, RecursionError) as error:
                hint = _SCAN_OUTPUT if number == 1 and (text == b"{" or b'"Items"' in text) else ""
                yield BadLine(number, f"{str(error)[:200]}; {_FORM}{hint}")
