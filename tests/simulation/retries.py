"""A client that gives up on a silent node and tries another, with the real limits on each attempt."""

import asyncio
from types import SimpleNamespace

from kvstore.client.attempts import SECOND, Attempts
from kvstore.client.steps import Request
from kvstore.model import attempts as limits
from kvstore.model.problems import LateAttempt, Problem
from tests.simulation.world import WALL_START_S

TRIES = 4


async def write_with_retries(world, machine, history, begin, send):
    """Returns the operation that was acknowledged and its answer, or None.

    Each attempt is an operation of the history, which `begin` makes and `send(machine, op, attempt)` sends.
    """
    rng, attempts, given_up = world.rng, Attempts(), []
    attempts._call = f"{rng.getrandbits(64):x}"
    error_s = rng.choice([0, 0, 0, -60, 0.5])  # Safety must not rest on the client's clock.
    clock = SimpleNamespace(now=lambda: int((WALL_START_S + world.now + error_s) * SECOND))
    for _ in range(TRIES):
        op, request = begin(), attempts.prepare_next(Request("POST", ""), clock)
        sending = asyncio.ensure_future(
            _outcome(send(machine, op, limits.parse(request.headers["KV-Attempt"])))
        )
        await asyncio.wait([sending], timeout=rng.choice([0.1, 0.4, 2.5]))
        outcome = sending.result() if sending.done() else Problem("no answer")
        if not isinstance(outcome, Problem):
            history.settled(given_up, by=op)
            return op, outcome
        if outcome.facts.get("maybe_applied", True):
            attempts.note_doubt()
            given_up.append(op)
        else:
            history.not_applied(op)
        if isinstance(outcome, LateAttempt):
            attempts.note_refusal(outcome)
        else:
            machine = rng.choice([other for other in world.members() if other is not machine] or [machine])
    return None


async def _outcome(sending):
    try:
        return await sending
    except Problem as problem:
        return problem
