"""One question to a key's owners, asked until a quorum has answered.

Only answers count. What gossip believes decides whom to ask first, never whether a quorum was met.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct

from cluster.errors import CallFailed, Reason
from cluster.membership.gossip import Gossip
from cluster.membership.spread import TopologySpread
from cluster.membership.view import Membership
from cluster.placement.ring import NodeId
from cluster.rpc.peers import ANYONE, Method, Peers
from kvstore.model.problems import QuorumFailed
from kvstore.requests.quorum import Placement, Quorum, shortfall

HEDGE_S = 0.05  # After this, every owner is asked.
STAND_IN_S = 0.3  # After this, and again after each further wait as long, more stand-ins are.
EPOCH_RETRIES = 6


class Superseded(Exception):
    """The topology changed, so the question must go to the new owners."""


@dataclass(frozen=True, slots=True)
class Links:
    membership: Membership
    peers: Peers
    gossip: Gossip
    spread: TopologySpread
    loop: asyncio.AbstractEventLoop

    def responsive(self, node: NodeId) -> bool:
        return self.gossip.is_up(node) and not self.peers.is_late(node)


class Audience(NamedTuple):
    placement: Placement
    cell: int  # Where the walk to the stand-ins starts.
    quorum: Quorum
    deadline: float


class Answers(Struct):
    owners: dict[NodeId, Any]
    stand_ins: dict[NodeId, Any]  # Empty if the owners alone made the quorum.


class Round:
    """With `on_missed`, all owners are asked, and it hears of each one that never takes the request."""

    def __init__(
        self,
        links: Links,
        audience: Audience,
        methods: tuple[Method, Method],
        items: Sequence[Any],
        on_missed: Callable[[NodeId], None] | None = None,
    ) -> None:
        self._links = links
        self._audience = audience
        self._topology = audience.placement.topology
        self._methods = methods
        self._items = items
        self._on_missed = on_missed
        self._needs = audience.placement.needs(audience.quorum)
        self._unasked = list(audience.placement.owners)
        self._unasked_stand_ins: list[NodeId] | None = None
        self._waiting: set[NodeId] = set()
        self._expected: set[NodeId] = set()  # Those that have answered, or probably will soon.
        self._owners: dict[NodeId, Any] = {}
        self._stand_ins: dict[NodeId, Any] = {}
        self._failures: dict[NodeId, CallFailed] = {}
        self._epoch_retries = 0
        self._advancing = False
        self._timer: asyncio.TimerHandle | None = None
        self._result: asyncio.Future[Answers] = links.loop.create_future()

    def run(self) -> "asyncio.Future[Answers]":
        if self._still_current():
            gossip = self._links.gossip
            self._advance(
                [node for node in self._unasked if self._on_missed and gossip.health(node) != "down"]
            )
        if not self._result.done():
            self._timer = self._links.loop.call_later(HEDGE_S, self._hedge)
        return self._result

    def _advance(self, also: Sequence[NodeId] = ()) -> None:
        """Ask whoever is needed, then conclude if that is possible. Local calls answer at once."""
        self._advancing = True
        for node in also:
            self._ask_owner(node)
        while shortfall(self._needs, self._expected) and self._ask_one_more():
            pass
        self._advancing = False
        missing = shortfall(self._needs, self._owners)
        if not missing:
            self._finish(Answers(self._owners, {}))
        elif missing <= len(self._stand_ins):
            self._finish(Answers(self._owners, self._stand_ins))
        elif not self._waiting:
            self._finish(self._failure())

    def _ask_one_more(self) -> bool:
        expected, responsive = self._expected, self._links.responsive
        useful = [group for group, needed in self._needs if len(expected.intersection(group)) < needed]
        owners = [node for node in self._unasked if any(node in group for group in useful)]
        if owners:
            self._ask_owner(next(filter(responsive, owners), owners[0]))
            return True
        placement = self._audience.placement
        if self._audience.quorum.strict or len(expected.difference(placement.owners)) >= shortfall(
            self._needs, expected
        ):
            return False
        if self._unasked_stand_ins is None:
            self._unasked_stand_ins = sorted(
                placement.stand_ins(self._audience.cell), key=responsive, reverse=True
            )
        if self._unasked_stand_ins:
            self._call(self._unasked_stand_ins.pop(0))
            return True
        return False

    def _ask_owner(self, node: NodeId) -> None:
        self._unasked.remove(node)
        self._call(node)

    def _call(self, node: NodeId) -> None:
        self._waiting.add(node)
        if self._links.gossip.health(node) != "down":
            self._expected.add(node)
        owners = self._audience.placement.owners
        method, stand_in_method = self._methods
        args: tuple[Any, ...] = (self._items,)
        if node not in owners:
            # Standing in for a removed owner, it keeps the hint for whoever owns the key next.
            method = stand_in_method
            args += ([owner for owner in owners if owner not in self._owners] or [ANYONE],)
        self._links.peers.call(
            node, method, args, self._on_reply, self._topology.epoch, self._audience.deadline
        )

    def _on_reply(self, node: NodeId, failure: CallFailed | None, result: Any) -> None:
        is_owner = node in self._audience.placement.owners
        if self._result.done():
            if failure and is_owner and self._on_missed:
                self._on_missed(node)
            return
        if failure is None:
            (self._owners if is_owner else self._stand_ins)[node] = result
            self._expected.add(node)
        elif failure.reason == Reason.OTHER_EPOCH and self._epoch_retries < EPOCH_RETRIES:
            self._epoch_retries += 1
            self._links.spread.agree_with(node).add_done_callback(partial(self._ask_again, node))
            return
        else:
            self._failures[node] = failure
            self._expected.discard(node)
        self._waiting.discard(node)
        if not self._advancing and (not shortfall(self._needs, self._owners) or self._still_current()):
            self._advance()

    def _ask_again(self, node: NodeId, _exchange: object) -> None:
        if self._still_current():
            self._call(node)
        elif self._on_missed and node in self._audience.placement.owners:
            self._on_missed(node)

    def _hedge(self) -> None:
        if self._still_current():
            self._wait(STAND_IN_S - HEDGE_S)
            self._advance(list(self._unasked))

    def _give_up_on_the_late(self) -> None:
        if self._still_current():
            self._wait(STAND_IN_S)
            self._expected -= self._waiting
            self._advance()

    def _wait(self, delay_s: float) -> None:
        loop = self._links.loop
        left_s = self._audience.deadline - loop.time() + 0.001
        self._timer = loop.call_later(min(delay_s, left_s), self._give_up_on_the_late)

    def _still_current(self) -> bool:
        """Nothing is sent after the deadline: purging relies on that."""
        if self._result.done():
            return False
        if self._links.loop.time() >= self._audience.deadline:
            self._finish(self._failure())
        elif self._links.membership.topology is not self._topology:
            self._on_missed = None
            self._finish(Superseded())
        return not self._result.done()

    def _finish(self, outcome: Answers | Exception) -> None:
        if self._timer:
            self._timer.cancel()
        if isinstance(outcome, Answers):
            self._result.set_result(outcome)
        else:
            self._result.set_exception(outcome)
            self._result.exception()  # The node may stop before anyone looks; that is no error.
        if self._on_missed and (self._owners or self._stand_ins):
            for node in self._audience.placement.owners:
                if node not in self._owners and node not in self._waiting:
                    self._on_missed(node)

    def _failure(self) -> QuorumFailed:
        placement, _, quorum, _ = self._audience
        return quorum_failure(placement, quorum, [*self._owners, *self._stand_ins], self._failures)


def quorum_failure(
    placement: Placement, quorum: Quorum, answered: list[NodeId], failures: dict[NodeId, CallFailed]
) -> QuorumFailed:
    name_of = placement.topology.name_of
    needed = max(needed for _, needed in placement.needs(quorum))
    names = [name_of(node) for node in answered]
    failed = {
        name_of(node): str(failures.get(node, "no answer in time"))
        for node in placement.owners
        if node not in answered
    }
    causes = "; ".join(f"{name}: {cause}" for name, cause in failed.items())
    return QuorumFailed(
        f"{needed} owner(s) had to answer, and {', '.join(names) or 'none'} did ({causes}); "
        "try again or lower the quorum, and note that a write may still take effect",
        needed=needed,
        answered=names,
        failed=failed,
    )
