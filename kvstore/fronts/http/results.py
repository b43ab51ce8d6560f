"""How outcomes are shown to clients. Single requests, batches and exports share this."""

from datetime import timedelta
from functools import lru_cache
from typing import cast

from kvstore.fronts.http.answers import problem_fields
from kvstore.fronts.http.shapes import Result, Value
from kvstore.fronts.http.tags import etag
from kvstore.model.changes import Effect, Verdict
from kvstore.model.problems import KeyNotFound, NotANumber, OutOfRange, PreconditionFailed, Problem, Siblings
from kvstore.model.stats import Stats
from kvstore.model.versions import Version
from kvstore.service import Reading, Written
from kvstore.service.imports import EPOCH


def timestamp(ms: int) -> str:
    second, ms = divmod(ms, 1000)
    return f"{_whole_second(second)}.{ms:03}Z"


@lru_cache(maxsize=1024)
def _whole_second(second: int) -> str:
    return (EPOCH + timedelta(seconds=second)).isoformat()[:19]


def described(version: Version) -> Value:
    return {
        "value": version.value,
        "content_type": version.content_type or None,
        "content_encoding": version.content_encoding or None,
        "written_at": timestamp(version.written_ms),
        "expires_at": timestamp(version.expires_ms) if version.expires_ms else None,
    }


def quorum_met(outcome: Reading | Written | Effect, stats: Stats) -> str:
    if outcome.strict:
        return "strict"
    stats.sloppy_answers += 1
    return "sloppy"


def why_no_value(reading: Reading | Effect, context: str, stats: Stats) -> Problem:
    if not reading.versions:
        return KeyNotFound("the key does not exist, or was deleted or has expired", context=context)
    stats.sibling_answers += 1
    return Siblings(
        f"concurrent writes left {len(reading.versions)} values; merge them and write with this context",
        context=context,
        siblings=[described(version) for version in reading.versions],
    )


def failed(problem: Problem) -> Result:
    return cast(Result, problem_fields(problem))


def item_of(reading: Reading | Effect, context: str, quorum: str, stats: Stats) -> Result:
    """What a batch or a listing says of a key that it has read."""
    if len(reading.versions) != 1:
        return failed(why_no_value(reading, context, stats)) | {"quorum": quorum}
    version = reading.versions[0]
    return {
        "status": 200,
        "context": context,
        "quorum": quorum,
        "etag": etag(version.tag),
        **described(version),  # type: ignore[typeddict-item]  # mypy wants the optional keys too.
    }


def why_refused(effect: Effect, context: str, stats: Stats) -> Problem:
    stats.atomic_refusals += 1
    current = {"etag": etag(effect.versions[0].tag)} if len(effect.versions) == 1 else {}
    match effect.verdict:
        case Verdict.NO_SINGLE_VALUE:
            return why_no_value(effect, context, stats)
        case Verdict.NOT_A_NUMBER:
            return NotANumber("the value is not a whole number of 64 bits in decimal text", **current)
        case Verdict.OUT_OF_RANGE:
            return OutOfRange("the result would pass a bound, or 64 bits; nothing was changed", **current)
    state = ("is absent", "has a value", "has siblings")[min(2, len(effect.versions))]
    return PreconditionFailed(
        f"the key {state}, and the condition does not hold; nothing was changed", **current
    )
