"""Measures each scheme on the same keys: its balance, what a join and a leave move, and its lookups."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import count
from operator import ne

from msgspec import Struct

from kvstore.lab.schemes import SCHEMES, Scheme, Weights


class Result(Struct, frozen=True, kw_only=True):
    """How one scheme did: its balance, the shares of keys that moved, and the time of a lookup."""

    scheme: str
    title: str
    load: dict[str, float]  # Each node's keys over its fair number: the mean, when weights are equal.
    fullest: float
    moved_on_join: float
    moved_on_leave: float
    lookup_ns: int


class Change(Struct, frozen=True, kw_only=True):
    """A node that joins or leaves, with the least share of keys that any scheme must move for it."""

    node: str
    least_moved: float  # From one perfect balance to the next: the node's fair share.


class Comparison(Struct, frozen=True, kw_only=True):
    """The results of all schemes for the same keys and nodes."""

    keys: int
    nodes: dict[str, float]
    join: Change
    leave: Change
    schemes: list[Result]


def compare(keys: Sequence[str], weights: Weights, *, leaver: str, vnodes: int) -> Comparison:
    """The join and the leave both start from `weights`. The joiner weighs as much as the last node."""
    joiner = next(name for number in count(len(weights) + 1) if (name := f"n{number}") not in weights)
    grown = {**weights, joiner: list(weights.values())[-1]}
    shrunk = {node: weight for node, weight in weights.items() if node != leaver}
    return Comparison(
        keys=len(keys),
        nodes=dict(weights),
        join=Change(node=joiner, least_moved=_fair_share(joiner, grown)),
        leave=Change(node=leaver, least_moved=_fair_share(leaver, weights)),
        schemes=[_measure(scheme(weights, vnodes), keys, weights, grown, shrunk) for scheme in SCHEMES],
    )


def _measure(
    scheme: Scheme, keys: Sequence[str], weights: Weights, grown: Weights, shrunk: Weights
) -> Result:
    started_ns = time.thread_time_ns()
    owners = list(map(scheme.owner, keys))
    elapsed_ns = time.thread_time_ns() - started_ns
    held = Counter(owners)
    load = {node: held[node] / len(keys) / _fair_share(node, weights) for node in weights}

    def moved(after: Weights) -> float:
        return int(sum(map(ne, owners, map(scheme.changed_to(after).owner, keys)))) / len(keys)

    return Result(
        scheme=scheme.name,
        title=scheme.title,
        load=load,
        fullest=max(load.values()),
        moved_on_join=moved(grown),
        moved_on_leave=moved(shrunk),
        lookup_ns=elapsed_ns // len(keys),
    )


def _fair_share(node: str, weights: Weights) -> float:
    return weights[node] / sum(weights.values())
