"""The calls that a coordinator makes to a key's owners and stand-ins. `replica.py` serves them."""

from collections.abc import Sequence
from types import NoneType
from typing import Annotated, NamedTuple, TypeVar

from msgspec import Meta

from cluster.errors import CallFailed
from cluster.moves.records import Row
from cluster.placement.ring import NodeId
from cluster.rpc.methods import Message, Method
from kvstore.model.versions import Clock, Dot, Version
from kvstore.storage.damage import refusal

T = TypeVar("T")

Position = Annotated[bytes, Meta(min_length=9)]
Stamp = Annotated[int, Meta(ge=0, le=1 << 62)]
Target = Annotated[NodeId, Meta(ge=0)]


class Lookup(Message):
    positions: list[Position]
    as_stand_in: bool


class Copies(Message):
    records: list[bytes | None]  # It ends early if it would grow too large.
    doubted: list[int]  # The indexes for which the node does not vouch.


class Stamps(Message):
    highest: list[Stamp]
    doubted: list[int]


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


class Minted(NamedTuple):
    dot: Dot
    record: bytes


READ_EACH = Method("read_each", Lookup, Copies, same_epoch=True)
STAMP_EACH = Method("stamp_each", Lookup, Stamps, same_epoch=True)
STORE = Method("store", Rows, NoneType, same_epoch=True, durable=True)
STORE_NEW = Method("store_new", Rows, int, same_epoch=True, durable=True)  # Gives the watermark.
STORE_HINTS = Method("store_hints", RowsFor, NoneType, same_epoch=True, durable=True)
MINT = Method("mint", Mint, list[Minted | None], same_epoch=True, timeout_s=0.15)


# Level 1 has these in place of the first two. One doubted key fails a whole call, and all share one stamp.
class Positions(Message):
    positions: list[Position]


class PositionsFor(Message):
    positions: list[Position]
    owners: list[Target]


READ = Method("read", Positions, list[bytes | None], same_epoch=True)
READ_HINTS = Method("read_hints", PositionsFor, list[bytes | None], same_epoch=True)
STAMP = Method("stamp", Positions, int, same_epoch=True)
STAMP_HINTS = Method("stamp_hints", PositionsFor, int, same_epoch=True)


def with_refusals(answers: Sequence[T], doubted: list[int]) -> Sequence[T | CallFailed]:
    if not doubted:
        return answers
    refused = set(doubted)
    return [refusal() if index in refused else answer for index, answer in enumerate(answers)]
