"""The checker of transactions, on histories whose verdict is known."""

from itertools import permutations
from math import inf
from random import Random

import pytest

from tests.support.linearizability import ABSENT, PRESENT, Call
from tests.support.serializability import TransactionHistory


def during(start, end, *operations):
    """Each operation is a kind, a key, what it writes or returns, and perhaps further fields of its call."""
    return [
        Call(kind, key, start, end=end, **{"value" if kind == "put" else "result": number}, **dict(*fields))
        for kind, key, number, *fields in operations
    ]


def verdict(transactions):
    history = TransactionHistory(None)
    for calls in transactions:
        history.join(calls)
    return [line.partition(":")[0] for line in history.violations()]


def reads(start, end, **found):
    return during(start, end, *(("get", key, value) for key, value in found.items()))


def writes(start, end, **values):
    return during(start, end, *(("put", key, value) for key, value in values.items()))


def check(key, condition, *, holds=True):
    return "check", key, None, {"condition": condition, "done": holds}


FIRST = writes(0, 1, a=1000, b=2000)
GOOD = {
    "a read on each side": [
        FIRST,
        writes(2, 9, a=3000, b=4000),
        reads(3, 4, a=1000, b=2000),
        reads(5, 6, a=3000),
    ],
    "an open one, much later": [
        writes(0, inf, a=1000, b=2000),
        reads(1, 2, a=None),
        reads(8, 9, a=1000, b=2000),
    ],
    "an open one, never": [writes(0, inf, a=1000, b=2000), reads(1, 2, a=None, b=None)],
    "an overwrite after it": [FIRST, writes(0, 1, a=3000), reads(2, 3, a=3000, b=2000)],
    "a refusal": [
        FIRST,
        during(2, 3, ("put", "a", 3000), check("b", ABSENT, holds=False)),
        reads(4, 5, a=1000),
    ],
    "one of two doctors leaves": [
        FIRST,
        during(2, 5, check("a", PRESENT), ("delete", "b", None)),
        during(2, 5, check("b", PRESENT, holds=False), ("delete", "a", None)),
    ],
}
BAD = {
    "half of it": [FIRST, reads(0, 3, a=1000, b=None)],
    "half of an open one": [writes(0, inf, a=1000, b=2000), reads(1, 2, a=1000), reads(3, 4, b=None)],
    "a stale snapshot": [FIRST, reads(2, 3, a=None, b=None)],
    "writes that cross": [FIRST, writes(0, 1, a=3000, b=4000), reads(2, 3, a=1000, b=4000)],
    "both doctors leave": [
        FIRST,
        during(2, 5, check("a", PRESENT), ("delete", "b", None)),
        during(2, 5, check("b", PRESENT), ("delete", "a", None)),
    ],
    "a lost update": [FIRST, *(during(2, 5, ("increment", "a", 1001), ("get", "b", 2000)) for _ in range(2))],
    "a long fork": [
        writes(0, 9, a=1000),
        writes(0, 9, b=2000),
        reads(1, 8, a=1000, b=None),
        reads(1, 8, a=None, b=2000),
    ],
    "an order against the clock": [writes(0, 1, a=1000), writes(2, 3, b=2000), reads(0, 9, a=None, b=2000)],
    "a refused one shows": [
        during(0, 1, ("put", "a", 1000), check("b", PRESENT, holds=False)),
        reads(2, 3, a=1000),
    ],
    "a refusal by two moments": [
        writes(0, 1, a=1000),
        during(2, 3, ("delete", "a", None), ("put", "b", 2000)),
        during(1.5, 4, check("a", PRESENT, holds=False), check("b", PRESENT, holds=False)),
    ],
    "an open one, twice": [
        during(0, inf, ("increment", "a", None), ("increment", "b", None)),
        reads(1, 2, a=2),
    ],
}


@pytest.mark.parametrize("name", GOOD)
def test_a_good_history_passes(name):
    assert verdict(GOOD[name]) == []


@pytest.mark.parametrize("name", BAD)
def test_a_bad_history_fails(name):
    assert verdict(BAD[name]) == ["unserializable"]


def has_a_serial_order(transactions):
    def fits(order):
        state = {}
        for at, calls in enumerate(order):
            if any(later[0].end < calls[0].start for later in order[at + 1 :]):
                return False
            if any(call.kind == "get" and call.result != state.get(call.key) for call in calls):
                return False
            state |= {call.key: call.value for call in calls if call.kind == "put"}
        return True

    return any(map(fits, permutations(transactions)))


def test_it_agrees_with_trying_every_order():
    rng, verdicts = Random(0), set()
    for _ in range(600):
        transactions = []
        for number in range(1, 6):
            start, found = rng.uniform(0, 4), [None, *(1000 * it for it in range(1, number))]
            kinds = [rng.choice([("put", 1000 * number), ("get", rng.choice(found))]) for _ in "ab"]
            operations = [
                (kind, key, it) for (kind, it), key in zip(kinds, rng.sample("abc", 2), strict=True)
            ]
            transactions.append(during(start, start + rng.uniform(0, 4), *operations))
        verdicts.add(is_good := has_a_serial_order(transactions))
        assert (not verdict(transactions)) == is_good
    assert verdicts == {True, False}
