"""Turns a key's state and the changes that wait for it into the state to propose. No I/O.

A result is an overwrite whose dot directly follows that of the state it was computed from, so no plain
overwrite can be ordered between the two. An absent key may have been purged, so it follows the watermark.
"""

from collections.abc import Sequence

from kvstore.atomic.locks import CommitLock, LockIfNeeded, ResolveLock, TakeLock
from kvstore.model.changes import Change, Effect, Seen, Verdict
from kvstore.model.versions import FIRST_ACTOR, NO_DOT, Dot, Lock, Record, Version, merge, overwritten


def applied(
    state: Record, changes: Sequence[Change], *, now_ms: int, watermark: int, fence: int
) -> tuple[Record, list[Effect]]:
    """The state after all the changes, and the effect of each. At most one may take the fence."""
    effects = []
    for change in changes:
        if state.versions and not state.visible(now_ms):
            state = without_the_expired(state)
        if state.lock and change.is_held_up_by(state.lock):
            effect = Effect(state.clock, [], Verdict.LOCKED, lock=state.lock)
        elif isinstance(change, LockIfNeeded):
            state, effect = _changed_or_locked(state, change, now_ms, watermark)
        elif isinstance(change, CommitLock):
            state, effect = committed(state, change)
        elif isinstance(change, TakeLock):
            state, effect = locked(state, change, now_ms, watermark, fence)
        elif isinstance(change, ResolveLock):
            state = resolved(state, change)
            effect = Effect(state.clock, [])
        else:
            state, effect = _changed(state, change, now_ms, watermark, fence)
        effects.append(effect)
    return state, effects


def _changed(state: Record, change: Change, now_ms: int, watermark: int, fence: int) -> tuple[Record, Effect]:
    live = state.visible(now_ms)
    after, verdict, report = change.apply_and_report(live, now_ms)
    if after is live:
        return state, effect_of(change, Effect(state.clock, live, verdict, report=report))
    state = _overwritten(state, next_dot(state, None if live else watermark), after)
    fence *= change.takes_a_fence
    return state, effect_of(
        change, Effect(state.clock, list(state.versions), verdict, True, fence, report=report)
    )


def _changed_or_locked(
    state: Record, asked: LockIfNeeded, now_ms: int, watermark: int
) -> tuple[Record, Effect]:
    changed, effect = _changed(state, asked.change.unpacked(), now_ms, watermark, 0)
    return (
        locked(state, asked, now_ms, watermark, 0)
        if effect.verdict is Verdict.PREPARED
        else (changed, effect)
    )


def locked(state: Record, taking: TakeLock, now_ms: int, watermark: int, fence: int) -> tuple[Record, Effect]:
    """The state with the lock, and the effect that the change has if its transaction commits."""
    change, live = taking.change.unpacked(), state.visible(now_ms)
    after, verdict, report = change.apply_and_report(live, now_ms)
    if after is not live and not live:
        state = above_the_watermark(state, watermark)
    dot = lock_dot(state)
    if after is live:
        write, effect = None, Effect(state.clock, live, verdict)
    else:
        clock, _, write, _, _ = overwritten(dot, after[0] if after else None)
        effect = Effect(clock, list(write), verdict, True, fence * change.takes_a_fence)
    effect.seen, effect.report = Seen.of(state.clock, live), report
    # A client that reads again and again must not keep the key for ever.
    taken_ms = state.lock.taken_ms if state.lock and state.holder and write is None else now_ms
    return state._replace(lock=Lock(dot, taking.holder, taken_ms, write)), effect_of(change, effect)


def resolved(state: Record, resolving: ResolveLock) -> Record:
    if not (state.lock and resolving.ends(state.lock)):
        return state
    if resolving.is_committed and state.lock.write is not None:
        # A merge, since a write with a context may have come later, and then stays as a sibling.
        return merge(state, overwritten(state.lock.dot, state.lock.write[0] if state.lock.write else None))
    return state._replace(lock=Lock(state.lock.dot))


def committed(state: Record, committing: CommitLock) -> tuple[Record, Effect]:
    if not (state.lock and committing.ends(state.lock)):
        return state, Effect(state.clock, [], Verdict.CONDITION_FAILED)
    state = resolved(state, committing)
    return state, Effect(state.clock, [], has_written=True)


def effect_of(change: Change, effect: Effect) -> Effect:
    """The effect without the bytes of values that its caller has no use for."""
    if effect.verdict is not Verdict.NO_SINGLE_VALUE and (effect.is_refused or not change.returns_the_value):
        effect.versions = [version.without_value() for version in effect.versions]
    return effect


def above_the_watermark(state: Record, watermark: int) -> Record:
    """Delete an absent key once more, so that the proposal has the gaps that a creation would have."""
    return _overwritten(state, next_dot(state, watermark), []) if state.clock.highest <= watermark else state


def lock_dot(state: Record) -> Dot:
    """The dot that directly follows the state's and that of its last lock, which may have ended."""
    stamp, actor = max(state.clock.last, state.lock.dot if state.lock else NO_DOT)
    return stamp, actor + 1


def _overwritten(state: Record, dot: Dot, versions: list[Version]) -> Record:
    result = overwritten(dot, versions[0] if versions else None)
    return merge(state, result) if state.lock else result


def without_the_expired(state: Record) -> Record:
    """Drop the expired values, so that no later operation, whose clock may be behind, finds one alive."""
    return state._replace(versions=())  # Not an overwrite, which would bury a sibling that is on its way.


def next_dot(state: Record, watermark: int | None) -> Dot:
    """The dot that directly follows the state's. Actors are random, so no other write has it."""
    stamp, actor = state.clock.last
    return max((stamp, actor + 1), NO_DOT if watermark is None else (watermark + 1, FIRST_ACTOR))
