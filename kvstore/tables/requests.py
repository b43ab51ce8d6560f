"""What a front can ask of tables, and what comes back. A request is checked against its table later."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from kvstore.model.problems import BadRequest
from kvstore.tables.data.schema import Index, Table
from kvstore.tables.data.values import Item
from kvstore.tables.expressions.key_conditions import KeyTests
from kvstore.tables.expressions.tree import Action, Condition, Path

Returns = Literal["NONE", "ALL_OLD", "UPDATED_OLD", "ALL_NEW", "UPDATED_NEW"]
Select = Literal["ALL_ATTRIBUTES", "ALL_PROJECTED_ATTRIBUTES", "SPECIFIC_ATTRIBUTES", "COUNT"]


class Kind(StrEnum):
    PUT = "put"
    UPDATE = "update"  # It creates an absent item, unless all its actions take something away.
    DELETE = "delete"
    CHECK = "check"
    INDEX = "index"  # Gives the item the rows that it lacks, and leaves it as it is.


class WriteOptions(Struct, frozen=True, array_like=True):
    requires: Condition | None = None
    actions: tuple[Action, ...] = ()
    returns: Returns = "NONE"
    returns_the_refusing_item: bool = False
    counts_index_units: bool = False


class ItemWrite(NamedTuple):
    table: str
    kind: Kind
    attributes: Item  # For a put the whole item, and otherwise its key.
    options: WriteOptions = WriteOptions()
    value_bytes: int = 0  # The size of the values in its expressions.
    is_older_than_its_indexes: bool = False  # An index whose key it cannot give then leaves it out.


class Failure(StrEnum):
    """Why a write has changed nothing."""

    CONDITION = "condition"
    INVALID = "invalid"  # For the item as it is.
    OUTDATED = "outdated"  # The item has been written under a newer layout than the write knows.
    FORGOTTEN = "forgotten"  # An earlier attempt may have taken effect.


class Report(Struct, array_like=True, gc=False):
    """What a write tells its caller."""

    failure: Failure | None = None
    message: str = ""
    attributes: bytes = b""  # Those that were asked for, in DynamoDB's JSON.
    units: int = 0
    index_units: dict[str, int] = {}
    new_rows: list[bytes] = []  # They must be stored before the write commits.
    old_rows: list[bytes] = []  # They are stale once it has.
    lacks_a_row: bool = False  # Of an item that the write has left as it was.
    is_replayed: bool = False


class KeysRefused(BadRequest):
    """A transaction was not run, since some of its keys do not fit their tables."""

    def __init__(self, reports: list[Report]) -> None:
        super().__init__(next(report.message for report in reports if report.failure))
        self.reports = reports


class Written(NamedTuple):
    table: Table
    report: Report


class ItemGet(NamedTuple):
    table: str
    key: Item
    projection: Sequence[Path] | None = None


class Found(NamedTuple):
    json: bytes | None  # None if the item is absent.
    size: int  # Of the whole item.


class PageRequest(NamedTuple):
    """A query, or without `key_tests` a scan."""

    table: str
    index_name: str | None = None
    key_tests: KeyTests | None = None
    is_descending: bool = False
    segment: int = 0
    segments: int = 1
    start_after: Item | None = None
    limit: int | None = None
    filter: Condition | None = None
    select: Select | None = None
    projection: Sequence[Path] | None = None
    is_consistent: bool = False


class Page(Struct):
    table: Table
    index: Index | None
    items: list[bytes]  # Those that passed the filter.
    scanned: int
    scanned_bytes: int
    last_key: bytes | None


class Totals(NamedTuple):
    items: int = 0
    size_bytes: int = 0


class Described(NamedTuple):
    table: Table
    totals: dict[bytes, Totals]  # By the id of the table, and of each index.
