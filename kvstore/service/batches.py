"""Many requests at once. They share peer calls and syncs, but each succeeds or fails alone."""

from collections import Counter
from collections.abc import Sequence

from kvstore.atomic.operation import Atomic
from kvstore.model.changes import Effect
from kvstore.model.grants import Grant
from kvstore.model.limits import BATCH_BYTES_MAX
from kvstore.model.problems import Overloaded, Problem, QuorumFailed, TooLarge
from kvstore.replication.reads import Allowance, Read
from kvstore.replication.writes import Write
from kvstore.service.keys import Keys
from kvstore.service.load import Share
from kvstore.service.requests import Apply, Outcome, Put, Request, bytes_fetched

ATOMIC_AT_ONCE = 32  # Their values come into memory before any limit can see them.

_Wave = dict[int, Request]  # By their places in the batch: requests that run at once.


async def run_batch(
    keys: Keys, grant: Grant, requests: Sequence[Request | Problem], share: Share, value_bytes_max: int
) -> list[Outcome]:
    """Requests for one key run in their order; all others run at once."""
    allowance = Allowance(max(BATCH_BYTES_MAX, value_bytes_max))
    outcomes: dict[int, Outcome] = {at: it for at, it in enumerate(requests) if isinstance(it, Problem)}
    stuck: dict[str, Problem] = {}  # Without this, each repeat of a key would wait out the time-out.
    for wave in _waves(requests):
        started = {at: stuck.get(it.key) or _start(keys, grant, it, allowance) for at, it in wave.items()}
        ended = {
            at: it if isinstance(it, Problem) else it.outcome or await it.ended()
            for at, it in started.items()
        }
        for at, outcome in ended.items():
            if isinstance(outcome, QuorumFailed):
                stuck[wave[at].key] = QuorumFailed(
                    "an earlier operation on the key failed its quorum, so this one was not tried",
                    **outcome.facts | {"maybe_applied": False},
                )
            elif isinstance(outcome, Effect):
                allowance.bytes_left -= bytes_fetched(outcome)
        try:
            share.hold(sum(map(bytes_fetched, ended.values())))
        except Overloaded:
            ended = {at: _held(outcome, share) for at, outcome in ended.items()}
        outcomes |= ended
    return [outcomes[at] for at in range(len(requests))]


def _start(
    keys: Keys, grant: Grant, request: Request, allowance: Allowance
) -> Read | Write | Atomic | Problem:
    if isinstance(request, Apply) and allowance.bytes_left < 0:
        return TooLarge("the batch's values pass its size limit; send this operation in another")
    try:
        return keys.start(grant, request, allowance)
    except Problem as problem:
        return problem.with_traceback(None)


def _held(outcome: Outcome, share: Share) -> Outcome:
    """Count its values against the node's memory. `Overloaded` promises that nothing was changed."""
    try:
        if size := bytes_fetched(outcome):
            share.hold(size)
    except Overloaded as problem:
        if not (isinstance(outcome, Effect) and outcome.has_written):
            return problem.with_traceback(None)
    return outcome


def _waves(requests: Sequence[Request | Problem]) -> list[_Wave]:
    """Each wave has a key at most once, and few atomic operations."""
    plain: _Wave = {at: it for at, it in enumerate(requests) if not isinstance(it, (Problem, Apply))}
    if len({request.key for request in plain.values()}) == len(requests):
        return [plain]
    turns: list[tuple[_Wave, list[tuple[int, Request]]]] = []  # For each key's first request, and so on.
    repeats = Counter[str]()
    for at, request in enumerate(requests):
        if isinstance(request, Problem):
            continue
        turn = repeats[request.key]
        repeats[request.key] += 1
        if turn == len(turns):
            turns.append(({}, []))
        if turn and isinstance(request, Put) and request.attempt:
            request.attempt = request.attempt.for_repeat(turn)
        plain, atomic = turns[turn]
        if isinstance(request, Apply):
            atomic.append((at, request))
        else:
            plain[at] = request
    return [
        (plain if first == 0 else {}) | dict(atomic[first : first + ATOMIC_AT_ONCE])
        for plain, atomic in turns
        for first in range(0, max(1, len(atomic)), ATOMIC_AT_ONCE)
    ]
