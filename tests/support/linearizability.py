"""Checks that the operations on each key could have happened one at a time, each while it was running.

It imports no product code. Values are numbers, and each put writes a new multiple of a thousand, so a
condition can name a value where the request names its ETag. An unanswered write stays open for ever: it
may take effect at any later time, or never, unless it is an attempt of a call that has since returned.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import NamedTuple

ABSENT, PRESENT = "absent", "present"
STEPS_MAX = 2_000_000


@dataclass(eq=False)
class Call:
    kind: str  # get, put, delete, increment or touch; in a transaction also check.
    key: str
    start: float
    value: int | None = None  # What a put writes.
    condition: int | str | None = None  # The value that it must find, `ABSENT` or `PRESENT`.
    ttl_s: float | str | None = None  # For a put, it may be "keep".
    most: float = inf  # An increment's bound.
    end: float = inf
    done: bool = True  # False if the key's state refused it.
    result: int | None = None  # What a get, an increment or a touch returned.
    etag: str | None = None
    fence: int = 0
    latest: float = inf  # For an unanswered write: it takes effect by then, or never.

    @property
    def is_plain(self):
        return self.kind in ("put", "delete") and self.condition is None and self.ttl_s != "keep"

    @property
    def only_reads(self):
        return self.kind in ("get", "check") or not self.done


class State(NamedTuple):
    value: int | None = None
    may_expire_at: float = inf
    has_expired_at: float = inf
    fence: int = 0


class AtomicHistory:
    def __init__(self, now):
        self._now = now
        self.clock_error_s = 0.0
        self.calls = {}
        self._puts = 0
        self._last_tagged = {}

    error_s = property(lambda self: self.clock_error_s + 0.002)

    def begin(self, kind, key, **details):
        self._puts += kind == "put"
        call = Call(kind, key, self._now(), 1000 * self._puts if kind == "put" else None, **details)
        self.calls[call] = None
        return call

    def random_call(self, rng, key, ttls_s):
        """The call, and the ETag that its condition needs."""
        kind = rng.choices(["get", "put", "delete", "increment", "touch"], [6, 8, 3, 4, 1])[0]
        last = self._last_tagged.get(key)
        known = last and _shown(last)
        details = {}
        if kind in ("put", "delete"):
            details["condition"] = rng.choice(
                [None, None, known, known, PRESENT, *[ABSENT] * 2 * (kind == "put")]
            )
        if kind == "put" and rng.random() < 0.25:
            details["ttl_s"] = rng.choice([*ttls_s, "keep"])
        if kind == "touch":
            details = {"ttl_s": rng.choice([*ttls_s, None]), "condition": rng.choice([None, known])}
        if kind == "increment":
            details["most"] = rng.choice([inf, inf, (known or 0) + 1])
        return self.begin(kind, key, **details), last and last.etag

    def answered(self, call, *, done=True, result=None, etag=None, fence=0):
        call.end, call.done, call.result = self._now(), done, result
        call.etag, call.fence = etag if done else None, fence
        if call.etag and _shown(call) % 1000 == 0:
            self._last_tagged[call.key] = call

    def settled(self, attempts, by):
        """The call of which these were earlier attempts has returned."""
        for attempt in attempts:
            attempt.latest = self._now()

    def not_applied(self, call):
        del self.calls[call]

    def violations(self):
        by_key = defaultdict(list)
        for call in self.calls:
            if call.end < inf or call.kind != "get":
                by_key[call.key].append(call)
        found = []
        for key, calls in by_key.items():
            found += wrong_tags(calls)
            if not has_an_order(calls, State(), partial(states_after, error_s=self.error_s)):
                found.append(f"nonlinear: {key} has no order for " + "\n  ".join(["", *map(str, calls)]))
        return found


def _shown(call):
    return call.value if call.kind == "put" else call.result


def wrong_tags(calls):
    values, tags, written = {}, {}, set()
    for call in calls:
        if call.etag:
            value, writes = _shown(call), call.kind in ("put", "increment")
            changed = value % 1000 == 0 and tags.setdefault(value, call.etag) != call.etag
            if changed or values.setdefault(call.etag, value) != value or (writes and call.etag in written):
                yield f"mistagged: {call}"
            written |= {call.etag} if writes else set()


class TooLong(AssertionError):
    """The search has given up, as it does when very many calls are open."""


def has_an_order(calls, initial, after):
    """Wing and Gong's search. A place that was reached with fewer open writes used up is not tried again.

    `after(state, call, by)` gives each state that a call can leave, if it takes effect no later than `by`.
    """
    answered = [call for call in calls if call.end < inf]
    unanswered = [call for call in calls if call.end == inf]
    everything, tried = (1 << len(answered)) - 1, defaultdict(list)
    stacks = defaultdict(list, {0: [(0, 0, initial)]})  # By the number of open writes that are used up.
    for _ in range(STEPS_MAX):
        fewest = min((count for count, stack in stacks.items() if stack), default=None)
        if fewest is None:
            return False
        placed, used, state = stacks[fewest].pop()
        if placed == everything:
            return True
        if any(earlier & ~used == 0 for earlier in tried[placed, state]):
            continue
        tried[placed, state].append(used)
        waiting = [(index, call) for index, call in enumerate(answered) if not placed >> index & 1]
        by = min(call.end for _, call in waiting)
        # Placing a call that began after an open write's limit would rule that write out.
        limit = min((it.latest for at, it in enumerate(unanswered) if not used >> at & 1), default=inf)
        if idle := sum(
            1 << index
            for index, call in waiting
            if call.start <= limit and _changes_nothing(state, call, by, after)
        ):
            stacks[fewest].append((placed | idle, used, state))
            continue
        for index, call in waiting:
            if call.start <= by:
                stacks[fewest] += [(placed | 1 << index, used, it) for it in after(state, call, by)]
        since = max((call.start for index, call in enumerate(answered) if placed >> index & 1), default=-inf)
        for index, call in enumerate(unanswered):
            if call.start <= by and since <= call.latest and not used >> index & 1:
                stacks[fewest + 1] += [(placed, used | 1 << index, it) for it in after(state, call, by)]
    raise TooLong


def _changes_nothing(state, call, by, after):
    """A read or a refusal that fits now loses nothing by being placed now."""
    return call.only_reads and call.start <= by and state in after(state, call, by)


def states_after(state, call, by, error_s):
    for found in states_found(state, call, by):
        yield from _step(found, call, error_s)


def states_found(state, call, by):
    """The key as the call may find it: expired, alive, or either."""
    if by >= state.may_expire_at:
        yield State(fence=state.fence)
    if call.start <= state.has_expired_at or call.is_plain:
        yield state


def is_allowed(call, value):
    holds = call.condition in (None, value, ABSENT if value is None else PRESENT)
    if call.kind == "touch" or call.ttl_s == "keep":
        holds &= value is not None
    return holds and (call.kind != "increment" or (value or 0) + 1 <= call.most)


def _step(state, call, error_s):
    value, is_open = state.value, call.end == inf
    holds = is_allowed(call, value)
    if not (holds and call.done):
        if not (holds or call.done or is_open):
            yield state
        return
    deadline = (inf, inf)
    if call.ttl_s == "keep" or (call.kind == "increment" and value is not None) or call.only_reads:
        deadline = state[1:3]
    elif call.ttl_s:
        deadline = (call.start + call.ttl_s - error_s, call.end + call.ttl_s + error_s)
    new = {"put": call.value, "delete": None, "increment": (value or 0) + 1}.get(call.kind, value)
    is_right = is_open or call.kind in ("put", "delete", "check") or call.result == new
    if is_right and not 0 < call.fence <= state.fence:
        yield State(new, *deadline, call.fence or state.fence)
