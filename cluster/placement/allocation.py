"""Chooses where tokens go, so that each member's load matches its weight.

Hashed positions leave the fullest node 6 to 14% over its share. Here new tokens start at random
cells and are then moved, one at a time, to wherever they most reduce the squared error of the loads.
Tokens that already hold data slide a little only when that is not enough, as after a leave.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from heapq import nlargest
from itertools import chain
from random import Random

from msgspec.structs import replace
from sortedcontainers import SortedList

from cluster.placement.balance import fair_shares
from cluster.placement.ring import CELLS, Member, NodeId, Ring

NEW_TOKENS_GOAL = 1.004  # Fullest over fair. Placing a new token well costs no extra transfer.
SLIDE_ABOVE = 1.035  # Sliding an old token does, so it takes this much imbalance to start.
SLIDE_GOAL = 1.015
STEPS_PER_TOKEN = 8
STEPS_MIN = 100

Owners = tuple[NodeId, ...]


def allocate(members: Sequence[Member], replicas: int, rng: Random) -> tuple[Member, ...]:
    """Give each member the number of tokens that its weight calls for, keeping those that it has."""
    used = {cell for member in members for cell in member.tokens}
    fresh: list[int] = []
    drafts = []
    for member in members:
        tokens = list(member.tokens)
        if len(tokens) > member.tokens_wanted:
            tokens = rng.sample(tokens, member.tokens_wanted)
        while len(tokens) < member.tokens_wanted:
            cell = rng.randrange(CELLS)
            if cell not in used:
                used.add(cell)
                tokens.append(cell)
                fresh.append(cell)
        drafts.append(replace(member, tokens=tuple(tokens)))
    layout = _Layout(drafts, replicas)
    _relocate(layout, fresh, NEW_TOKENS_GOAL, rng)
    if layout.fullest() > SLIDE_ABOVE:
        _slide_tokens(layout, rng)
    if layout.fullest() > SLIDE_ABOVE:
        # Only a zone that must hold nearly every key needs its tokens in a different order.
        _relocate(layout, list(layout.cells), SLIDE_GOAL, rng)
    return tuple(replace(member, tokens=tuple(sorted(layout.tokens[member.id]))) for member in members)


def _relocate(layout: "_Layout", movable: list[int], goal: float, rng: Random) -> None:
    by_node: dict[NodeId, list[int]] = defaultdict(list)
    for cell in movable:
        by_node[layout.node_at[cell]].append(cell)
    nodes = list(by_node)
    for _ in range(STEPS_MIN + STEPS_PER_TOKEN * len(movable) if movable else 0):
        full = nlargest(3, layout.load, key=layout.fullness)
        if layout.fullness(full[0]) <= goal:
            return
        node = max(rng.choices(nodes, k=3), key=lambda node: abs(layout.fullness(node) - 1))
        index = rng.randrange(len(by_node[node]))
        candidates = [layout.cell_held_by(victim, rng) for victim in full]
        by_node[node][index] = layout.move(by_node[node][index], candidates)


def _slide_tokens(layout: "_Layout", rng: Random) -> None:
    for _ in range(STEPS_MIN + len(layout.cells)):
        full = nlargest(3, layout.load, key=layout.fullness)
        if layout.fullness(full[0]) <= SLIDE_GOAL:
            return
        node = rng.choice([*full, min(layout.load, key=layout.fullness)])
        layout.move(rng.choice(layout.tokens[node]), [])


class _Layout:
    """A ring under edit, which keeps every arc's owners and every node's load up to date."""

    def __init__(self, members: Sequence[Member], replicas: int) -> None:
        ring = Ring(members, replicas)
        self._domain = {node: place.domain for node, place in ring.places.items()}
        self._unit = {node: place.unit for node, place in ring.places.items()}
        self._fair = {node: share * CELLS for node, share in fair_shares(members, replicas).items()}
        self._owners = {cell: ring.owners(cell) for cell in ring.cells}
        self.cells = SortedList(ring.cells)
        self.node_at = {cell: member.id for member in members for cell in member.tokens}
        self.tokens = {member.id: list(member.tokens) for member in members}
        self.load = {node: round(share * CELLS) for node, share in ring.shares().items()}

    def fullness(self, node: NodeId) -> float:
        return self.load[node] / self._fair[node]

    def fullest(self) -> float:
        return max(map(self.fullness, self.load))

    def cell_held_by(self, node: NodeId, rng: Random) -> int:
        """A random cell among those that one of the node's tokens gives it."""
        token = rng.choice(self.tokens[node])
        reach = next((cell for cell in self._before(token) if node not in self._owners[cell][1:]), token)
        return (token - rng.randrange((token - reach) % CELLS or CELLS)) % CELLS

    def move(self, token: int, candidates: Sequence[int]) -> int:
        """Put a token at the best cell in its own gap or in the gap around any candidate."""
        node = self.node_at[token]
        if len(self.tokens[node]) == 1:
            return token  # Lifting a node's only token would change the number of copies.
        self.cells.remove(token)
        self.tokens[node].remove(token)
        self._apply(token, self._owners[self._after(token)], self._owners.pop(token))
        del self.node_at[token]
        _, cell = min(self._best_in_gap(node, cell) for cell in (token, *candidates))
        displaced = self._owners[self._after(cell)]
        self._owners[cell] = self._with_first(node, displaced)
        self._apply(cell, self._owners[cell], displaced)
        self.cells.add(cell)
        self.node_at[cell] = node
        self.tokens[node].append(cell)
        return cell

    def _best_in_gap(self, node: NodeId, cell: int) -> tuple[float, int]:
        """The lowest cost of a token for `node` between the two tokens around `cell`, and its place."""
        end = self._after(cell)
        start = next(self._before(end))
        room = (end - start) % CELLS - 1
        if room < 1:
            return float("inf"), cell
        displaced = self._owners[end]
        owners = self._with_first(node, displaced)
        change: Counter[NodeId] = Counter()
        for _, width, new, old in self._ripple(end, owners):
            _shift(change, width, new, old)
        # Within the gap, each cell passes from one node to another, so the cost is a parabola.
        width = (room + 1) // 2
        for loser in set(displaced) - set(owners):
            gap = (self.load[loser] + change[loser]) / self._fair[loser]
            gap -= (self.load[node] + change[node]) / self._fair[node]
            width = min(room, max(1, round(gap / (1 / self._fair[loser] + 1 / self._fair[node]))))
        _shift(change, width, owners, displaced)
        cost = sum(gain * (2 * self.load[n] + gain) / self._fair[n] for n, gain in change.items())
        return cost, (start + width) % CELLS

    def _apply(self, cell: int, new: Owners, old: Owners) -> None:
        """Account for the arc that ends at `cell` changing owners, and for the arcs before it."""
        _shift(self.load, (cell - next(self._before(cell))) % CELLS, new, old)
        for token, width, now, before in list(self._ripple(cell, new)):
            self._owners[token] = now
            _shift(self.load, width, now, before)

    def _ripple(self, cell: int, owners: Owners) -> Iterator[tuple[int, int, Owners, Owners]]:
        """The earlier arcs whose owners change if the arc at `cell` gets these."""
        earlier = self._before(cell)
        token = next(earlier)
        for previous in earlier:
            owners = self._with_first(self.node_at[token], owners)
            if owners == self._owners[token]:
                return
            yield token, (token - previous) % CELLS, owners, self._owners[token]
            token = previous

    def _with_first(self, node: NodeId, owners: Owners) -> Owners:
        """The owners of an arc closed by `node`, given those of the next arc."""
        unit = self._unit[node]
        walk = (node, *[owner for owner in owners if self._unit[owner] != unit])
        if len(walk) == len(owners):
            return walk
        domains = [self._domain[owner] for owner in walk]
        _, dropped = max((domains[:index].count(domain), index) for index, domain in enumerate(domains))
        return walk[:dropped] + walk[dropped + 1 :]

    def _after(self, cell: int) -> int:
        return self.cells[self.cells.bisect_left(cell) % len(self.cells)]

    def _before(self, cell: int) -> Iterator[int]:
        """Tokens going counter-clockwise from just before `cell`, once around."""
        return chain(
            self.cells.irange(maximum=cell - 1, reverse=True), self.cells.irange(minimum=cell, reverse=True)
        )


def _shift(load: dict[NodeId, int], width: int, new: Owners, old: Owners) -> None:
    for node in new:
        load[node] += width
    for node in old:
        load[node] -= width
