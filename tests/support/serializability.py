"""Checks strict serializability: that all transactions and all calls on single keys could have happened one
at a time, each whole, and each while it was running.

It extends `linearizability.py`, whose search it uses with the state of several keys in place of one.
Keys that no transaction connects are checked apart.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import inf

from tests.support.linearizability import (
    AtomicHistory,
    State,
    TooLong,
    has_an_order,
    is_allowed,
    states_after,
    states_found,
    wrong_tags,
)


@dataclass(eq=False)
class Transaction:
    """Calls on distinct keys. In one that was refused, those that failed are not `done`."""

    calls: list

    start = property(lambda self: min(call.start for call in self.calls))
    end = property(lambda self: max(call.end for call in self.calls))
    latest = property(lambda self: max(call.latest for call in self.calls))
    is_refused = property(lambda self: not all(call.done for call in self.calls))
    only_reads = property(lambda self: self.is_refused or all(call.only_reads for call in self.calls))


class TransactionHistory(AtomicHistory):
    """Calls are begun and answered as ever, and `join` makes some of them one transaction."""

    def __init__(self, now):
        super().__init__(now)
        self._joined = {}

    def join(self, calls):
        self.calls.update(dict.fromkeys(calls))
        self._joined.update(dict.fromkeys(calls, Transaction(list(calls))))

    def may_have_written(self, key):
        """The values that puts of the key may have stored."""
        puts = (call for call in self.calls if call.key == key and call.kind == "put")
        return {call.value for call in puts if not self._joined.get(call, call).only_reads}

    def violations(self):
        steps = dict.fromkeys(self._joined.get(call) or Transaction([call]) for call in self.calls)
        found = []
        for keys, its in _connected(step for step in steps if step.end < inf or not step.only_reads).items():
            for key in keys:
                found += wrong_tags([call for step in its for call in step.calls if call.key == key])
            after = partial(_states_after, keys=keys, error_s=self.error_s)
            kind = "nonlinear" if all(len(step.calls) == 1 for step in its) else "unserializable"
            try:
                if has_an_order(list(map(_Fixed, its)), (State(),) * len(keys), after):
                    continue
                finding = f"{kind}: {', '.join(keys)} have no order"
            except TooLong:
                finding = f"unchecked: the search gave up on {', '.join(keys)}"
            found.append(
                f"{finding} for" + "".join(f"\n  {' + '.join(map(str, step.calls))}" for step in its)
            )
        return found


class _Fixed:
    """A transaction with its properties worked out once, for the search."""

    def __init__(self, step):
        self.calls, self.start, self.end, self.latest = step.calls, step.start, step.end, step.latest
        self.is_refused, self.only_reads = step.is_refused, step.only_reads


def _connected(steps):
    """The steps, by the set of keys that transactions tie together."""
    steps, groups, by_keys = list(steps), {}, defaultdict(list)
    for step in steps:
        group = tuple(sorted({key for call in step.calls for key in groups.get(call.key, (call.key,))}))
        groups.update(dict.fromkeys(group, group))
    for step in steps:
        by_keys[groups[step.calls[0].key]].append(step)
    return by_keys


def _states_after(states, step, by, keys, error_s):
    choices = [[state] for state in states]
    for call in step.calls:
        state = states[at := keys.index(call.key)]
        if step.is_refused:
            choices[at] = [
                it for it in states_found(state, call, by) if is_allowed(call, it.value) == call.done
            ]
        else:
            choices[at] = list(states_after(state, call, by, error_s))
    return product(*choices)
