"""Files that are too large, of another kind, or hold what nobody means to store."""

import gzip
import io
import zipfile

import pytest

from kvstore.cli.backup import export_file
from kvstore.process import credentials
from kvstore.system.files import FileError
from tests.cli.test_export import HEADER, SAMPLE_2, line, records, rows, whole
from tests.support.processes import kvstore

MIB = 1 << 20


class Endless(io.RawIOBase):
    """A file whose reader must give up early."""

    def __init__(self, start, repeated):
        self._next, self._repeated, self._given = start, repeated * (MIB // len(repeated)), 0

    def readable(self):
        return True

    def readinto(self, buffer):
        assert self._given < 100 * MIB, "it read on far past the limit"
        self._next = self._next or memoryview(self._repeated)
        size = min(len(buffer), len(self._next))
        buffer[:size], self._next = self._next[:size], self._next[size:]
        self._given += size
        return size


@pytest.mark.parametrize(
    ("start", "repeated", "limit"),
    [
        (b"key,value\nk,", b"v", "32 MiB"),
        (b'key,value\nk,"', b"v" * 999 + b"\n", "32 MiB"),
        (b"key,value\nk,", b'"\n",', "16,384 cells"),
        (b"key,value\n" + b"," * MIB + b"\n", b"k,v\n", "16,384 cells"),
        (b"", b"v", "64 KiB"),
        (b"", b",", "64 KiB"),
    ],
    ids=["line", "open quote", "cells on many lines", "cells", "heading", "empty heading"],
)
def test_a_table_is_given_up_at_a_limit(start, repeated, limit):
    assert limit in rows(io.BufferedReader(Endless(start, repeated)))


@pytest.mark.parametrize(
    ("start", "repeated", "limit"),
    [
        (b'{"key":"k","siblings":[{"value":"', b"AAAA", "32 MiB"),
        (b'{"key":"k","siblings":[', b'{"value":""},', "256 siblings"),
        (b"", b'"', "32 MiB"),
    ],
)
def test_a_line_of_an_export_is_given_up_at_a_limit(start, repeated, limit):
    bad = next(export_file.read(io.BufferedReader(Endless(HEADER + start, repeated))))
    assert str(bad).startswith("line 2:") and limit in str(bad)


def test_the_lines_after_one_that_is_too_long_can_be_saved():
    content = whole(b"x" * (export_file.PIECE_BYTES + 9) + b"\n", line("next"))
    bad, good = export_file.read(io.BytesIO(content))
    assert ("line 2:" in str(bad), good.number, good.record.key) == (True, 3, "next")


def test_what_is_just_within_the_limits_is_read():
    sibling = b'{"value":"%b"}' % (b"AAAA" * (32 * MIB // 3))
    (record,) = records(whole(b'{"key":"k","siblings":[%b,%b]}\n' % (sibling, sibling)))
    assert len(record.siblings) == 2
    value = 'a,"b"\n' * 20_000 + "," * 20_000
    assert rows(b'key,value\nk,"%b"\n' % value.replace('"', '""').encode()) == [("k", value, False)]


def test_a_compressed_line_that_is_too_long_is_not_called_damage(tmp_path):
    (path := tmp_path / "table.csv.gz").write_bytes(
        gzip.compress(b"key,value\nk,") + gzip.compress(b"v" * MIB) * 100
    )
    done = kvstore("import", path, "--dry-run")
    assert (done.returncode, b"line 2" in done.stderr, b"limit of 32 MiB" in done.stderr) == (1, True, True)


@pytest.mark.parametrize(
    ("last", "complaint"),
    [
        ("Total,5,", "row of totals"),
        ("TOTAL:,,120", "row of totals"),
        ('Grand Total,"1,234.50",', "row of totals"),
        ("Summe,=SUM(B2:B3),", "row of totals"),
        ("total,5,", "row of totals"),
        ("Subtotal,5,\nc,1,", "row of totals"),
        ("c,#N/A,", "formula"),
        ("#REF!,1,", "formula"),
        ("4.00638E+12,1,", "rounded"),
    ],
)
def test_what_a_spreadsheet_adds_is_refused_with_its_row(last, complaint):
    found = rows(f"key,value,ttl\na,2,60\nb,3,60\n{last}\n".encode())
    assert found.startswith("line 4:") and complaint in found


@pytest.mark.parametrize("table", ["Total,5\na,2\nb,3", "a,2\nb,3\ntotal,9", "a,x\nb,y\nTotal,Gesamtbetrag"])
def test_a_key_may_be_named_total(table):
    assert [f"{key},{value}" for key, value, _ in rows(f"key,value\n{table}".encode())] == table.split()


@pytest.mark.parametrize("flags", [[], ["--format", "csv"]])
def test_a_workbook_is_named_as_one(tmp_path, flags):
    with zipfile.ZipFile(path := tmp_path / "prices.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    done = kvstore("import", path, "--dry-run", *flags)
    assert done.returncode == 1 and b"save the sheet as CSV" in done.stderr


def test_an_export_needs_no_last_line_break():
    assert records(SAMPLE_2.read_bytes().rstrip()) == records(SAMPLE_2.read_bytes())


@pytest.mark.parametrize("role", ['role = "Admin"', 'grants = [{role = "READ"}]'])
def test_a_wrong_role_is_answered_with_the_right_ones(tmp_path, role):
    (path := tmp_path / "tokens").write_text(f'[[token]]\nvalue = "t"\n{role}\n')
    with pytest.raises(FileError, match="metrics, read, write, admin"):
        credentials.load(credentials.Sources(tokens_file=path))


def test_a_huge_file_is_not_taken_for_a_secret(tmp_path):
    (path := tmp_path / "backup").write_bytes(b"x" * 17 * MIB)
    with pytest.raises(FileError, match="limit of 16 MiB"):
        credentials.load(credentials.Sources(secret_file=path))
