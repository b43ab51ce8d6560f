"""Values, keys and receipts, against plain models of them."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.placement.ring import token_of
from kvstore.model.problems import BadRequest
from kvstore.tables.data import receipts
from kvstore.tables.data.keys import encoded, item_key, item_key_in, row_prefix
from kvstore.tables.data.numbers import added, number_from, size_of_number, text_of
from kvstore.tables.data.receipts import WINDOW_MS, Attempt, Recall, Receipts
from kvstore.tables.data.schema import Index, KeyAttribute, KeySchema, Layout
from kvstore.tables.data.values import Atom, json_of_value, value_from

NUMBERS = st.builds(
    lambda digits, power: number_from(f"{digits}e{power}"),
    st.integers(-(10**38) + 1, 10**38 - 1) | st.integers(-200, 200),
    st.integers(-130, 87) | st.integers(-3, 3),
)
BYTES = st.binary(min_size=1, max_size=4) | st.lists(
    st.sampled_from(b"\0\1\xff"), min_size=1, max_size=4
).map(bytes)
TEXTS = st.text(min_size=1, max_size=4)
SCALARS = (NUMBERS, BYTES, TEXTS)
VALUES = st.recursive(
    st.one_of(
        *SCALARS, st.sampled_from(Atom), *(st.frozensets(it, min_size=1, max_size=3) for it in SCALARS)
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)
NOW_MS = 1_800_000_000_000


@given(VALUES)
def test_a_value_comes_back_from_its_json(value):
    assert value_from(json_of_value(value)) == value


def test_values_of_different_types_are_never_equal():
    texts = [
        b'{"N":"1"}',
        b'{"BOOL":true}',
        b'{"S":"1"}',
        b'{"NS":["1"]}',
        b'{"L":[{"N":"1"}]}',
        b'{"NULL":true}',
    ]
    assert [sum(value_from(a) == value_from(b) for b in texts) for a in texts] == [1] * len(texts)


@given(st.one_of(st.lists(st.tuples(it, it), min_size=2, max_size=6) for it in SCALARS))
def test_keys_sort_as_their_values_do(keys):
    assert sorted(keys, key=encoded) == sorted(keys)


@given(BYTES, BYTES, BYTES, BYTES)
def test_a_row_names_its_item_and_a_partition_has_one_token(pk, sk, other_sk, indexed):
    keys = KeySchema((KeyAttribute("pk", "B"),), (KeyAttribute("sk", "B"),))
    index = Index(b"\0\1" * 4, "index", KeySchema((KeyAttribute("g", "B"),), keys.sort), False, "ALL")
    layout, item = Layout(b"\0\1" * 4, keys), {"pk": pk, "sk": sk, "g": indexed}
    assert item_key_in(layout, index, row_prefix(layout, index, item) + b"\0\1" * 4) == item_key(layout, item)
    assert token_of(item_key(layout, item)) == token_of(item_key(layout, item | {"sk": other_sk}))


@given(NUMBERS, NUMBERS)
def test_a_sum_is_exact_or_refused(a, b):
    exact = Fraction(a) + Fraction(b)
    try:
        assert Fraction(text_of(added(a, b))) == exact
    except BadRequest:
        assert len(str(abs(exact * 10**170)).strip("0")) > 38 or not 1e-130 <= abs(exact) < 1e126


@pytest.mark.parametrize(
    "text", ["", ".", "e1", "1e", "NaN", "Infinity", " 1", "1_0", "\u0661", "1e126", "1e-131", "1" * 39]
)
def test_what_is_no_number_of_dynamodbs_is_refused(text):
    with pytest.raises(BadRequest):
        number_from(text)


@pytest.mark.parametrize(
    ("text", "size"), [("0", 1), ("27", 2), ("-27", 3), ("461", 3), ("100", 2), ("1.5", 3), ("9" * 38, 20)]
)
def test_the_size_of_a_number(text, size):
    assert size_of_number(number_from(text)) == size


def attempt(number, at_ms=NOW_MS, **more):
    return Attempt((2 * number).to_bytes(8), at_ms, **{"since_ms": at_ms - WINDOW_MS} | more)


def test_a_repeat_is_told_that_it_is_too_late_and_never_that_it_is_new(monkeypatch):
    monkeypatch.setattr(receipts, "RECEIPTS_MAX", 4)
    held = Receipts().plus(attempt(99, is_repeat=True))
    for number in range(1, 7):
        held = held.plus(attempt(number))
    recalled = [held.recall(attempt(number, is_repeat=True)) for number in (1, 2, 3, 6, 7, 99)]
    assert recalled == [Recall.FORGOTTEN] * 2 + [Recall.DONE] * 2 + [Recall.FORGOTTEN, Recall.DONE]
    assert held.recall(attempt(7)) is Recall.NONE
    assert held.recall(attempt(7, NOW_MS + 5000, is_repeat=True, since_ms=NOW_MS + 2000)) is Recall.NONE


def test_receipts_and_answers_are_bounded_and_end_with_their_window():
    held = Receipts()
    for number in range(1, 3000):
        held = held.plus(attempt(number), b"x" * 100)
    assert len(held.firsts.packed) + sum(map(len, held.answers.values())) < 30_000
    later = held.plus(attempt(0, NOW_MS + WINDOW_MS + 1000))
    assert (len(later.firsts.packed), later.answers) == (12, {})
