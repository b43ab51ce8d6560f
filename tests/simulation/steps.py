"""Runs one transaction with a hand on each of its steps, as a slow or lossy network would have."""

import copy
from dataclasses import replace
from types import SimpleNamespace

from kvstore.model.grants import EVERYTHING
from kvstore.model.problems import NotReady, Problem, maybe_applied


def no_answer():
    return maybe_applied("its owner fell silent")


def through(machine, around):
    """A runner for `TransactionLoad`. Each step becomes `await around(name, key, send)`, on the world's loop.

    The name is `read`, `validate` or that of a change. `await send()` does the step and gives its outcome.
    """

    def run(node, request):
        def held(start, name=None):
            return lambda operation: world.loop.create_task(play(start, operation, name))

        async def play(start, operation, name):
            def begin(running):
                if running is not node:
                    raise NotReady("the node has restarted")
                twin = copy.copy(operation)
                twin.on_done = twin.outcome = None
                if not name:  # An owner gives a change its whole time, however late it gets it.
                    twin.deadline = loop.time() + node.settings.request_timeout_s
                start(twin)
                return twin.ended()

            try:
                step = name or type(operation.change).__name__
                outcome = await around(step, operation.key.decode(), lambda: machine.call(begin))
            except Problem:
                outcome = no_answer()
            loop.call_soon(operation.conclude, outcome)

        real, loop, world = node.coordinator, machine.loop, machine._world
        parts = {
            name: copy.copy(getattr(real, name)) for name in ("router", "reader", "validating", "settler")
        }
        parts["router"].start, parts["settler"]._router = held(real.router.start), parts["router"]
        parts["settler"]._resolving = SimpleNamespace(submit=held(real.settler._resolving.submit))
        parts["reader"].submit = held(real.reader.submit, "read")
        parts["validating"].submit = held(real.validating.submit, "validate")
        transactions = copy.copy(node.service._transactions)
        transactions._coordinator = replace(real, **parts)
        return transactions.run(EVERYTHING, request)

    return run
