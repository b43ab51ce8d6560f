"""The consistent-hash ring: from a key to its token, and from a token to its owners.

The 64-bit token space is cut into `CELLS` equal cells. A member's tokens are cell numbers, and each
one closes an arc: the cells after the previous token, up to and including its own. Hash trees use the
same cells as leaves, so no leaf straddles an arc and a tree survives any ring change.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import mmh3
from msgspec import Struct

CELL_BITS = 20
CELLS = 1 << CELL_BITS
CELL_SHIFT = 64 - CELL_BITS
TOKEN_BYTES = 8
KEY_PART = slice(TOKEN_BYTES, None)  # Of a position, for loops in which calling `key_at` costs too much.

# Keys that begin with this mark are placed by their first bytes alone, so a group of them shares its owners.
GROUP_MARK = b"\x02"
GROUP_BYTES = 17

NodeId = int
Span = tuple[int, int]  # Cells from the first number up to, but not including, the second.


def token_of(key: bytes) -> int:
    return mmh3.mmh3_x64_128_utupledigest(key[:GROUP_BYTES] if key[:1] == GROUP_MARK else key)[0]


def position_of(key: bytes) -> bytes:
    """The token followed by the key. Positions sort in ring order, so an arc is one range scan."""
    return token_of(key).to_bytes(TOKEN_BYTES) + key


def key_at(position: bytes) -> bytes:
    return position[KEY_PART]


def cell_at(position: bytes) -> int:
    """The first `CELL_BITS` bits of the position's token."""
    return position[0] << 12 | position[1] << 4 | position[2] >> 4


def cell_of_bound(bound: bytes) -> int:
    """The cell in which a scan's bound lies. Unlike a position, a bound may be shorter than a token."""
    return cell_at(bound.ljust(TOKEN_BYTES, b"\0"))


def cell_start(cell: int) -> bytes:
    """A bound below every position of this cell and above those of all earlier cells."""
    # No key begins with the byte 0xFF.
    return (cell << CELL_SHIFT).to_bytes(TOKEN_BYTES) if cell < CELLS else b"\xff" * (TOKEN_BYTES + 1)


def last_token_of(cell: int) -> int:
    return ((cell + 1) << CELL_SHIFT) - 1


def joined(spans: Iterable[Span]) -> list[Span]:
    """Sorted spans, with those that touch made one."""
    result: list[Span] = []
    for start, end in spans:
        if result and result[-1][1] == start:
            result[-1] = (result[-1][0], end)
        else:
            result.append((start, end))
    return result


def overlap(spans: Iterable[Span], others: Sequence[Span]) -> list[Span]:
    """The cells that are in both. Here and in `without`, each list is sorted and has no cell twice."""
    return [
        (max(start, low), min(end, high))
        for start, end in spans
        for low, high in others[max(0, bisect_left(others, (start,)) - 1) : bisect_left(others, (end,))]
        if max(start, low) < min(end, high)
    ]


def without(spans: Iterable[Span], others: Sequence[Span]) -> list[Span]:
    edges = [0, *chain.from_iterable(others), CELLS]
    return overlap(spans, [gap for gap in zip(edges[::2], edges[1::2], strict=True) if gap[0] < gap[1]])


def majority(count: int) -> int:
    return count // 2 + 1


class Member(Struct, frozen=True, kw_only=True):
    id: NodeId
    name: str
    zone: str
    address: str  # Where it was when it joined; gossip carries later moves.
    weight: float = 1.0
    vnodes: int = 128
    tokens: tuple[int, ...] = ()
    host: str = ""  # The machine that it shares with others, if that is known. It needs level 3.

    @property
    def machine(self) -> str | NodeId:
        """A member that names no host is taken to have a machine of its own."""
        return self.host or self.id

    @property
    def tokens_wanted(self) -> int:
        return max(1, round(self.vnodes * self.weight))


def member_name(host: str, number: int) -> str:
    return f"{host}-{number}"


class Place(NamedTuple):
    """A key's copies are spread evenly over the domains, and no two are in one unit."""

    domain: str | NodeId
    unit: str | NodeId


def places_of(members: Sequence[Member], copies: int) -> dict[NodeId, Place]:
    """The domains are zones, and the units hosts. With too few hosts, they are hosts and members."""
    if len({member.machine for member in members}) >= copies:
        return {member.id: Place(member.zone, member.machine) for member in members}
    return {member.id: Place(member.machine, member.id) for member in members}


def domain_quota(places: Iterable[Place], copies: int) -> tuple[int, int]:
    """How many copies every domain holds (if it has the units), and how many domains hold one more."""
    sizes = Counter(place.domain for place in set(places)).values()
    level = 0
    while level < copies and sum(min(size, level + 1) for size in sizes) <= copies:
        level += 1
    return level, copies - sum(min(size, level) for size in sizes)


class Ring:
    """An immutable ring. An arc's owners are worked out on first use, so building one is only a sort."""

    def __init__(self, members: Sequence[Member], replicas: int) -> None:
        self.members = tuple(members)
        self.copies = min(replicas, len(members))
        self._member_at = {cell: member for member in members for cell in member.tokens}
        self.cells = sorted(self._member_at)
        self.places = places_of(members, self.copies)
        self._quota = domain_quota(self.places.values(), self.copies)
        self._owners: list[tuple[NodeId, ...] | None] = [None] * len(self.cells)

    def owners(self, cell: int) -> tuple[NodeId, ...]:
        """The first nodes clockwise, on different hosts, and spread as evenly as the zones allow."""
        arc = bisect_left(self.cells, cell)
        if arc == len(self.cells):
            arc = 0
        owners = self._owners[arc]
        if owners is None:
            owners = self._owners[arc] = self._choose_owners(cell)
        return owners

    def walk(self, cell: int) -> Iterator[Member]:
        """Every member once, in the order met going clockwise from a cell."""
        first = bisect_left(self.cells, cell)
        met: set[NodeId] = set()
        for arc in chain(range(first, len(self.cells)), range(first)):
            member = self._member_at[self.cells[arc]]
            if member.id not in met:
                met.add(member.id)
                yield member
                if len(met) == len(self.members):
                    return

    def shares(self) -> dict[NodeId, float]:
        """The fraction of all keys that each member holds a copy of."""
        cells = dict.fromkeys((member.id for member in self.members), 0)
        for start, end in spans_of(self):
            for owner in self.owners(start):
                cells[owner] += end - start
        return {node: count / CELLS for node, count in cells.items()}

    def _choose_owners(self, cell: int) -> tuple[NodeId, ...]:
        level, extra = self._quota
        taken: dict[str | NodeId, int] = {}
        owners: dict[str | NodeId, NodeId] = {}  # By unit.
        for member in self.walk(cell):
            domain, unit = self.places[member.id]
            in_domain = taken.get(domain, 0)
            if in_domain > level or (in_domain == level and not extra) or unit in owners:
                continue
            if in_domain == level:
                extra -= 1
            taken[domain] = in_domain + 1
            owners[unit] = member.id
            if len(owners) == self.copies:
                break
        return tuple(owners.values())


def spans_of(*rings: Ring, start: int = 0) -> Iterator[Span]:
    """Cut the circle, from `start` to its end, into spans within which no ring's owners change."""
    for cell in sorted(chain(*(ring.cells[bisect_left(ring.cells, start) :] for ring in rings), [CELLS - 1])):
        if cell >= start:
            yield start, cell + 1
            start = cell + 1
