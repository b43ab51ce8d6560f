"""Counts the answers for one key, and says whom to ask next. No I/O. Every quorum is counted here.

Only answers count. What gossip believes decides whom to ask first, never whether a quorum was met.
"""

from collections.abc import Collection
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from cluster.errors import CallFailed
from cluster.placement.ring import NodeId
from kvstore.model.problems import QuorumFailed
from kvstore.replication.quorum import Needs

Subject = TypeVar("Subject")
Answer = TypeVar("Answer")


class Beliefs(Protocol):
    def is_responsive(self, node: NodeId) -> bool: ...

    def is_down(self, node: NodeId) -> bool: ...


class Tally(Struct, Generic[Subject, Answer], eq=False):
    """The answers and failures of one key's owners in one round. `subject` is what the caller asks for."""

    subject: Subject
    cell: int
    needs: Needs
    asked: tuple[NodeId, ...] = ()
    is_open: bool = True
    answers: dict[NodeId, Answer] = {}  # Once the quorum is met: those that made it.
    failures: dict[NodeId, CallFailed] = {}
    late: Collection[NodeId] = ()  # Still awaited, but no longer counted on.
    stand_ins: tuple[NodeId, ...] = ()  # Those asked; once the quorum is met, those that it needed.

    def record(self, node: NodeId, answer: Answer) -> bool:
        """Whether this answer completes the quorum, which closes the tally."""
        if not self.is_open:
            return False
        answers, needs = self.answers, self.needs
        answers[node] = answer
        if len(answers) < needs.least:
            return False
        if self.stand_ins or len(needs.groups) > 1:
            missing, standing_in = needs.shortfall(answers), [n for n in self.stand_ins if n in answers]
            if missing > len(standing_in):
                return False
            self.stand_ins = tuple(standing_in) if missing else ()
            if not missing:
                self.answers = {n: its for n, its in answers.items() if n not in standing_in}
        self.is_open = False
        return True

    def record_failure(self, node: NodeId, failure: CallFailed) -> None:
        self.failures[node] = failure

    @property
    def awaited(self) -> list[NodeId]:
        return [node for node in self.asked if node not in self.answers and node not in self.failures]

    @property
    def missed(self) -> list[NodeId]:
        """The owners that failed, or were never asked."""
        return [n for n in self.needs.placement.owners if n in self.failures or n not in self.asked]

    def give_up_on_the_late(self) -> None:
        self.late = self.awaited

    def choose(self, beliefs: Beliefs, also: Collection[NodeId] = ()) -> list[NodeId]:
        """Whom to ask now, with the owners in `also`, so that a quorum is likely. They count as asked."""
        chosen = [node for node in also if node not in self.asked]
        self.asked += tuple(chosen)
        expected = {
            *self.answers,
            *(n for n in self.awaited if n not in self.late and not beliefs.is_down(n)),
        }
        while self.needs.shortfall(expected) and (node := self._next(beliefs, expected)) is not None:
            chosen.append(node)
            self.asked += (node,)
            if not beliefs.is_down(node):
                expected.add(node)
        return chosen

    def failure(self, remedy: str = "try again", **facts: object) -> QuorumFailed:
        placement = self.needs.placement
        name_of = placement.topology.name_of
        names = [name_of(node) for node in self.answers]
        failed = {
            name_of(node): str(self.failures.get(node, "no answer in time"))
            for node in placement.owners
            if node not in self.answers
        }
        causes = "; ".join(f"{name}: {cause}" for name, cause in failed.items()) or "the key has no more"
        return QuorumFailed(
            f"{self.needs.least} owner(s) had to answer, and {', '.join(names) or 'none'} did ({causes})",
            remedy,
            needed=self.needs.least,
            answered=names,
            failed=failed,
            **facts,
        )

    def _next(self, beliefs: Beliefs, expected: set[NodeId]) -> NodeId | None:
        needs, placement = self.needs, self.needs.placement
        short = [group for group, needed in needs.groups if len(expected.intersection(group)) < needed]
        unasked = [n for n in placement.owners if n not in self.asked and any(n in group for group in short)]
        if unasked:
            return next(filter(beliefs.is_responsive, unasked), unasked[0])
        if needs.strict or len(expected.intersection(self.stand_ins)) >= needs.shortfall(expected):
            return None
        unasked = [node for node in placement.stand_ins(self.cell) if node not in self.asked]
        if not unasked:
            return None
        self.stand_ins += (next(filter(beliefs.is_responsive, unasked), unasked[0]),)
        return self.stand_ins[-1]
