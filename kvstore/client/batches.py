"""Any number of operations, sent as batches that a node accepts. Those that fail for now are sent again."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from kvstore.client.errors import Error, Unavailable, error_of
from kvstore.client.ops import MSGPACK, Op, Result, results_in
from kvstore.client.routing import RetryBudget, Router, may_take_effect
from kvstore.client.steps import Request, Steps

OPERATIONS_MAX = 1000
BYTES_MAX = 8 << 20


def run(
    router: Router, target: str, ops: Sequence[Op], retry_for_s: float
) -> Steps[dict[str, Result | Error]]:
    """Sends the operations, which must have distinct keys, and returns each key's result or error."""
    outcomes: dict[str, Result | Error] = {}
    outage: Unavailable | None = None
    writes = any(op["op"] != "get" for op in ops)
    for batch in _split(ops):
        # After an outage the rest is not sent, or each batch would wait it out in turn.
        outcomes.update(dict.fromkeys(batch, outage or Unavailable("not sent")))
        if not outage:
            try:
                yield from _settle(router, target, batch, RetryBudget(retry_for_s), outcomes, writes)
            except Unavailable as error:
                outage = error
                outcomes.update(dict.fromkeys(batch, error))
            except Error as error:
                outcomes.update(dict.fromkeys(batch, error))
    return outcomes


def _settle(
    router: Router,
    target: str,
    batch: dict[str, msgspec.Raw],
    budget: RetryBudget,
    outcomes: dict[str, Result | Error],
    writes: bool,
) -> Steps[None]:
    """Moves each operation from `batch` to `outcomes` once its result is final."""
    while batch:
        body = msgspec.msgpack.encode({"ops": list(batch.values())})
        request = Request("POST", target, MSGPACK, body, writes=writes)
        sent = list(batch)
        for key, result in zip(sent, results_in((yield from router.send(request, budget))), strict=True):
            # Only a result that tells a key's state has a context.
            outcome = outcomes[key] = result if "context" in result else error_of(result)
            if not (isinstance(outcome, Unavailable) or _did_not_fit_answer(batch[key], result)):
                del batch[key]
        if writes:
            _note_failures(budget, [it for key in batch if isinstance(it := outcomes[key], Unavailable)])
        if len(batch) == len(sent) or budget.attempts.are_used_up:
            if budget.spent:
                return
            is_overloaded = any(
                isinstance(it := outcomes[key], Error) and it.code == "overloaded" for key in batch
            )
            yield budget.pause_for(1) if is_overloaded else budget.pause()


def _note_failures(budget: RetryBudget, failures: list[Unavailable]) -> None:
    if any(map(may_take_effect, failures)):
        budget.attempts.note_doubt()
    if late := [failure for failure in failures if failure.code == "late_attempt"]:
        budget.attempts.note_refusal(max(late, key=lambda failure: failure.facts["stamp"]))


def _did_not_fit_answer(op: msgspec.Raw, result: Result) -> bool:
    """Whether a get was left out because the node's answer was full, so that it can be sent again."""
    return bool(result["status"] == 413 and msgspec.msgpack.decode(op)["op"] == "get")


def _split(ops: Iterable[Op]) -> Iterator[dict[str, msgspec.Raw]]:
    batch: dict[str, msgspec.Raw] = {}
    size = 0
    for op in ops:
        encoded = msgspec.msgpack.encode({name: field for name, field in op.items() if field is not None})
        if batch and (len(batch) == OPERATIONS_MAX or size + len(encoded) > BYTES_MAX):
            yield batch
            batch, size = {}, 0
        batch[op["key"]] = msgspec.Raw(encoded)
        size += len(encoded)
    if batch:
        yield batch
