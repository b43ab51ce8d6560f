import pytest

from kvstore.model.atomic import NUMBER_MAX, NUMBER_MIN, Change, applied
from kvstore.model.versions import EMPTY


@pytest.mark.parametrize(
    ("held", "by", "bounds", "result"),
    [
        (-5, 2, {"least": 0}, -3),
        (-5, -1, {"least": 0}, None),
        (-5, 0, {"least": 0}, None),
        (15, -2, {"most": 10}, 13),
        (15, 1, {"most": 10}, None),
        (-5, 20, {"least": 0, "most": 10}, None),
        (15, -20, {"least": 0, "most": 10}, None),
        (1, -1, {"least": 0}, 0),
        (NUMBER_MAX, 1, {}, None),
        (NUMBER_MIN, -1, {}, None),
    ],
)
def test_an_increment_may_move_toward_a_bound_but_never_past_it(held, by, bounds, result):
    changes = [Change("put", value=b"%d" % held), Change("increment", by=by, **bounds)]
    state, (_, effect) = applied(EMPTY, changes, now_ms=1, watermark=0, fence=1)
    assert effect.refusal == ("out_of_range" if result is None else None)
    assert int(state.versions[0].value) == (held if result is None else result)
