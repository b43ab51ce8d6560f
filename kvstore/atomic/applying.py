"""Turns a key's state and the changes that wait for it into the state to propose. No I/O.

A result is an overwrite whose dot directly follows that of the state it was computed from, so no plain
overwrite can be ordered between the two. An absent key may have been purged, so it follows the watermark.
"""

from collections.abc import Sequence

from kvstore.model.changes import Change, Effect, Verdict
from kvstore.model.versions import NO_DOT, Dot, Record, overwritten


def applied(
    state: Record, changes: Sequence[Change], *, now_ms: int, watermark: int, fence: int
) -> tuple[Record, list[Effect]]:
    """The state after all the changes, and the effect of each. At most one may take the fence."""
    if state.versions and not state.visible(now_ms):
        state = without_the_expired(state)
    effects = []
    for change in changes:
        live = state.visible(now_ms)
        after, verdict = change.apply(live, now_ms)
        if has_written := after is not live:
            state = overwritten(next_dot(state, None if live else watermark), after[0] if after else None)
            after = list(state.versions)
        effect = Effect(
            state.clock, after, verdict, has_written, fence * (has_written and change.takes_a_fence)
        )
        if verdict is not Verdict.NO_SINGLE_VALUE and (effect.is_refused or not change.returns_the_value):
            effect.versions = [version.without_value() for version in after]
        effects.append(effect)
    return state, effects


def without_the_expired(state: Record) -> Record:
    """Drop the expired values, so that no later operation, whose clock may be behind, finds one alive."""
    return state._replace(versions=())  # Not an overwrite, which would bury a sibling that is on its way.


def next_dot(state: Record, watermark: int | None) -> Dot:
    """The dot that directly follows the state's. Actors are random, so no other write has it."""
    stamp, actor = max(state.clock.last, NO_DOT if watermark is None else (watermark + 1, 0))
    return stamp, actor + 1
