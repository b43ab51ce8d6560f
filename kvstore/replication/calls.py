"""The calls that a coordinator makes to a key's owners and stand-ins. `replica.py` serves them."""

from collections.abc import Sequence
from types import NoneType
from typing import Annotated, NamedTuple, TypeVar

from msgspec import Meta

from cluster.errors import CallFailed
from cluster.moves.records import Row
from cluster.placement.ring import TOKEN_BYTES, NodeId
from cluster.rpc.methods import Message, Method
from kvstore.model.versions import Clock, Dot, Version
from kvstore.storage.damage import refusal

T = TypeVar("T")

Position = Annotated[bytes, Meta(min_length=TOKEN_BYTES + 1)]
Stamp = Annotated[int, Meta(ge=0, le=1 << 62)]
Target = Annotated[NodeId, Meta(ge=0)]


class Positions(Message):
    positions: list[Position]


class Lookup(Message):
    positions: list[Position]
    as_stand_in: bool


class Copies(Message):
    records: list[bytes | None]  # It ends early if it would grow too large.
    doubted: list[int]  # The indexes for which the node does not vouch.


class Stamps(Message):
    highest: list[Stamp]
    doubted: list[int]
    wanted: Sequence[int] = ()  # The indexes of the keys that a transaction has asked for.


class Rows(Message):
    rows: list[Row]


class RowsFor(Message):
    rows: list[Row]
    owners: list[Target]


class Update(NamedTuple):
    """A write with a context. From level 3 on its version names its attempt, and may have its dot already."""

    position: Position
    seen: Clock
    version: Version
    cancelled: tuple[int, ...]


class Mint(Message):
    updates: list[Update]
    above: Stamp
    attempt: int
    as_owner: bool
    shares_records: bool = False  # Whether the caller understands a `Minted` without a record.


class Minted(NamedTuple):
    dot: Dot
    record: bytes  # Empty if that of an earlier update of the key has this one too.


READ_EACH = Method("read_each", Lookup, Copies, same_epoch=True)
READ = Method("read", Positions, list[bytes | None], same_epoch=True)  # Fails if any key is doubted.
READ_WITHOUT_VALUES = Method("read_without_values", Positions, Copies, same_epoch=True)
STAMP_EACH = Method("stamp_each", Lookup, Stamps, same_epoch=True)
STORE = Method("store", Rows, NoneType, same_epoch=True, durable=True)
STORE_AND_GET_WATERMARK = Method("store_new", Rows, int, same_epoch=True, durable=True)
STORE_HINTS = Method("store_hints", RowsFor, NoneType, same_epoch=True, durable=True)
MINT = Method("mint", Mint, list[Minted | None], same_epoch=True, timeout_s=0.15)


def with_refusals(answers: Sequence[T], doubted: list[int]) -> Sequence[T | CallFailed]:
    if not doubted:
        return answers
    refused = set(doubted)
    return [refusal() if index in refused else answer for index, answer in enumerate(answers)]
