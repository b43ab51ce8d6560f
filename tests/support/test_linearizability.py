"""The checker, on histories whose verdict is known."""

from itertools import permutations
from math import inf
from random import Random

import pytest

from tests.support.linearizability import ABSENT, AtomicHistory, Call


def put(value, start, end, **details):
    return Call("put", "k", start, value, end=end, **details)


def get(result, start, end, **details):
    return Call("get", "k", start, end=end, result=result, **details)


def increment(result, start, end, **details):
    return Call("increment", "k", start, end=end, result=result, **details)


def verdict(calls):
    history = AtomicHistory(None)
    history.calls = dict.fromkeys(calls)
    return [line.partition(":")[0] for line in history.violations()]


GOOD = {
    "a read during a write": [put(1000, 0, 1), put(2000, 2, 9), get(1000, 3, 4), get(2000, 5, 6)],
    "an open write, much later": [put(1000, 0, inf), put(2000, 1, 2), get(2000, 3, 4), get(1000, 98, 99)],
    "an open write, never": [increment(None, 0, inf), increment(1, 1, 2), get(1, 3, 4)],
    "one winner": [put(1000, 0, 2, condition=ABSENT), put(2000, 0, 2, condition=ABSENT, done=False)],
    "an expiry": [put(1000, 0, 1, ttl_s=5), get(1000, 2, 3), get(None, 7, 8)],
}
BAD = {
    "a read goes back": [put(1000, 0, 1), put(2000, 2, 9), get(2000, 3, 4), get(1000, 5, 6)],
    "two winners": [put(1000, 0, 2, condition=ABSENT), put(2000, 0, 2, condition=ABSENT)],
    "no winner": [put(1000, 0, 2, condition=ABSENT, done=False)],
    "a lost increment": [increment(1, 0, 2), increment(1, 0, 2)],
    "an open increment, twice": [increment(None, 0, inf), get(2, 5, 6)],
    "an open write, before it began": [get(1000, 0, 1), put(1000, 2, inf)],
    "a refused write shows": [
        put(1000, 0, 1),
        put(2000, 2, 3, condition=ABSENT, done=False),
        get(2000, 4, 5),
    ],
    "past a bound": [increment(1, 0, 1, most=0)],
    "an early expiry": [put(1000, 0, 1, ttl_s=5), get(None, 2, 3)],
    "a late expiry": [put(1000, 0, 1, ttl_s=5), get(1000, 7, 8)],
    "alive again": [put(1000, 0, 2, ttl_s=5), get(None, 5.1, 5.2), get(1000, 5.3, 5.4)],
    "a fence falls": [put(1000, 0, 1, fence=2), put(2000, 2, 3, fence=1)],
}


@pytest.mark.parametrize("name", [*GOOD, *BAD])
def test_a_known_history_gets_its_verdict(name):
    assert verdict((GOOD | BAD)[name]) == ([] if name in GOOD else ["nonlinear"])


def test_tags_are_checked_too():
    assert verdict([put(1000, 0, 1, etag="a"), put(2000, 2, 3, etag="a")]) == ["mistagged"]
    assert verdict([put(1000, 0, 1, etag="a"), get(1000, 2, 3, etag="b")]) == ["mistagged"]


def has_an_order(calls):
    """By trying every one. An open write that never took effect comes last."""
    for order in permutations(calls):
        value, fits = None, True
        for index, call in enumerate(order):
            fits &= all(later.end >= call.start for later in order[index:])
            value = {"put": call.value, "increment": (value or 0) + 1}.get(call.kind, value)
            fits &= call.kind == "put" or call.end == inf or call.result == value
        if fits:
            return True
    return False


def test_the_search_agrees_with_trying_every_order():
    rng, verdicts = Random(1), []
    for _ in range(1500):
        calls = []
        for number in range(1, rng.randint(3, 6)):
            start, make = rng.uniform(0, 6), rng.choice([put, get, increment])
            value = 1000 * number if make is put else rng.choice([None, 1, 1, 2, 1000, 1001, 2000])
            calls.append(make(value, start, start + rng.choice([1, 3, 3 if make is get else inf])))
        verdicts.append(has_an_order(calls))
        assert (verdict(calls) == []) == verdicts[-1], calls
    assert 100 < sum(verdicts) < 1400
