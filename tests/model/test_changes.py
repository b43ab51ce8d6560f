"""What each atomic operation does to a key, with no cluster."""

import msgspec
import pytest

from kvstore.atomic.applying import applied
from kvstore.fronts.memcached.changes import Append, Claim, Count
from kvstore.model.changes import (
    Change,
    Condition,
    Increment,
    Look,
    Remove,
    Replace,
    Touch,
    Verdict,
    new_version,
)
from kvstore.model.limits import NUMBER_MAX, NUMBER_MIN
from kvstore.model.versions import EMPTY

NOW_MS = 1000
ABSENT, PRESENT = Condition(if_none_match="*"), Condition("*")
ONE = [new_version(b"7", 1, expires_ms=5000, content_type="a/b")._replace(dot=(10, 1))]
SIBLINGS = [*ONE, new_version(b"8", 2)._replace(dot=(11, 2))]
SAME, OTHER = Condition([ONE[0].tag]), Condition([ONE[0].tag + 1])


def run(*changes, state=EMPTY, now_ms=NOW_MS, watermark=0):
    return applied(state, changes, now_ms=now_ms, watermark=watermark, fence=99)


@pytest.mark.parametrize(
    ("change", "live", "values", "expires_ms"),
    [
        (Replace(b"v", condition=ABSENT), [], [b"v"], 0),
        (Replace(b"v", 10, condition=SAME), ONE, [b"v"], NOW_MS + 10),
        (Replace(b"v", condition=PRESENT), SIBLINGS, [b"v"], 0),
        (Replace(b"v", "keep"), ONE, [b"v"], 5000),
        (Remove(condition=SAME), ONE, [], None),
        (Increment(2, ttl=10), [], [b"2"], NOW_MS + 10),
        (Increment(2, ttl=10), ONE, [b"9"], 5000),
        (Touch(10), ONE, [b"7"], NOW_MS + 10),
        (Touch(None), ONE, [b"7"], 0),
        (Append(b"1", False, 2), ONE, [b"71"], 5000),
        (Append(b"1", True, 2), ONE, [b"17"], 5000),
        (Count(9, True, b""), ONE, [b"0"], 5000),
        (Count((1 << 64) - 1, False, b""), ONE, [b"6"], 5000),
    ],
)
def test_a_change_that_is_done(change, live, values, expires_ms):
    after, verdict = change.apply(live, NOW_MS)
    assert verdict is Verdict.DONE and [version.value for version in after] == values
    assert all(version.expires_ms == expires_ms for version in after)


@pytest.mark.parametrize(
    ("change", "live", "verdict"),
    [
        (Replace(b"v", condition=ABSENT), ONE, Verdict.CONDITION_FAILED),
        (Replace(b"v", condition=SAME), SIBLINGS, Verdict.CONDITION_FAILED),
        (Replace(b"v", "keep"), [], Verdict.CONDITION_FAILED),
        (Replace(b"v", "keep"), SIBLINGS, Verdict.NO_SINGLE_VALUE),
        (Remove(condition=OTHER), ONE, Verdict.CONDITION_FAILED),
        (Increment(condition=OTHER), ONE, Verdict.CONDITION_FAILED),
        (Increment(), SIBLINGS, Verdict.NO_SINGLE_VALUE),
        (Increment(), [new_version(b"1.5", 1)], Verdict.NOT_A_NUMBER),
        (Touch(10), [], Verdict.NO_SINGLE_VALUE),
        (Touch(10, condition=OTHER), ONE, Verdict.CONDITION_FAILED),
        (Append(b"12", False, 2), ONE, Verdict.OUT_OF_RANGE),
        (Count(1, False, b"0"), [], Verdict.NO_SINGLE_VALUE),
        (Look(), SIBLINGS, Verdict.DONE),
    ],
)
def test_a_change_that_writes_nothing_returns_the_list_that_it_was_given(change, live, verdict):
    after, given = change.apply(live, NOW_MS)
    assert after is live and given is verdict


@pytest.mark.parametrize(
    ("held", "by", "bounds", "result"),
    [
        (-5, 2, {"least": 0}, -3),
        (-5, -1, {"least": 0}, None),
        (-5, 0, {"least": 0}, None),
        (15, -2, {"most": 10}, 13),
        (15, 1, {"most": 10}, None),
        (15, 0, {"most": 10}, None),
        (9, 1, {"most": 10}, 10),
        (-5, 20, {"least": 0, "most": 10}, None),
        (15, -20, {"least": 0, "most": 10}, None),
        (1, -1, {"least": 0}, 0),
        (NUMBER_MAX, 1, {}, None),
        (NUMBER_MIN, -1, {}, None),
    ],
)
def test_an_increment_may_move_toward_a_bound_but_never_past_it(held, by, bounds, result):
    state, (_, effect) = run(Replace(b"%d" % held), Increment(by, **bounds))
    assert effect.verdict is (Verdict.OUT_OF_RANGE if result is None else Verdict.DONE)
    assert int(state.versions[0].value) == (held if result is None else result)


def test_only_the_first_of_two_claims_wins():
    _, effects = run(Claim(0, creates=True, initial_ttl=10), Claim(50, creates=True))
    assert [(it.verdict, it.has_written) for it in effects] == [(Verdict.WON, True), (Verdict.DONE, False)]


def test_a_creation_takes_the_fence_and_lies_above_the_watermark():
    state, effects = run(
        Replace(b"1", condition=ABSENT), Replace(b"2", condition=ABSENT), Increment(), watermark=50
    )
    assert [effect.fence for effect in effects] == [99, 0, 0]
    assert [effect.dots for effect in effects] == [[(51, 1)], [(51, 1)], [(51, 2)]]
    assert [effect.versions[0].value for effect in effects] == [b"", b"", b"2"]
    assert run(Increment(), state=state, watermark=70)[0].clock.last == (51, 3)


def test_an_expired_value_is_gone_also_for_a_clock_that_is_behind():
    state, _ = run(Replace(b"v", 10))
    state, _ = run(Look(), state=state, now_ms=NOW_MS + 10)
    assert run(Look(), state=state)[1][0].versions == []


@pytest.mark.parametrize(
    "change",
    [Look(), Replace(b"v", "keep", "a/b", condition=SAME), Count((1 << 64) - 1, True, b"0", creates=True)],
)
def test_a_change_crosses_the_network_by_its_name(change):
    kind = Change.kinds[type(change).__name__]
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(change), type=kind) == change
