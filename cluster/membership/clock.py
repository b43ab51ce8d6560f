"""The cluster's time: the median of the members' clocks, so that a minority of wrong ones changes nothing.

Each other member's clock is kept as its distance from this node's monotonic clock. So the agreed time
holds while the others are out of reach. If this machine's own clock jumps ahead, the monotonic one may have
stood still instead, as in a paused virtual machine. The time is then unknown until the others have answered.
"""

from collections.abc import Sequence

from cluster.errors import CallFailed
from cluster.membership.view import Membership
from cluster.placement.ring import NodeId, majority
from cluster.ports import Environment
from cluster.rpc.methods import Message, Method
from cluster.rpc.peers import Peers

SAMPLE_INTERVAL_S = 1.0
ASKED_AT_ONCE = 16  # While the time is not known; afterwards one member is asked at a time.
AGREEMENT_S = 0.5  # Clocks this close count as agreeing.
JUMP_S = 0.01


class WhatTime(Message):
    asker: NodeId


class Time(Message):
    wall_s: float
    agreed_s: float | None  # None while the member does not know it.


TIME = Method("time", WhatTime, Time, timeout_s=0.4)  # The time-out bounds a sample's error.


def median_if_certain(known: Sequence[float], members: int) -> float | None:
    """The median of all members' clocks, if the unknown ones could hardly move it. `known` is sorted."""
    low, high = members // 2 - (members - len(known)), (members - 1) // 2
    if low < 0 or known[high] - known[low] > AGREEMENT_S:
        return None
    return known[min(high, max(low, (len(known) - 1) // 2))]


class AgreedClock:
    def __init__(self, membership: Membership, peers: Peers, env: Environment) -> None:
        self._membership = membership
        self._peers = peers
        self._wall, self._monotonic = env.wall_clock, env.monotonic_clock
        self._offsets: dict[NodeId, float] = {}  # Each clock, less this node's monotonic one.
        self._asked: dict[NodeId, None] = {}  # The one asked longest ago comes first.
        self._awaited: set[NodeId] = set()
        self._agreed: float | None = None  # The offset that was last known to be the median.
        self._doubted: float | None = None  # The one before a jump, which serves as a guess.
        self._jumps = 0
        self._certain = False  # Whether this node's own samples show that.
        self._own, self._correction_s = self._wall() - self._monotonic(), 0.0
        self._reckon()
        peers.serve(TIME, self._on_asked)
        membership.watch(lambda _: self._on_topology())

    @property
    def known(self) -> bool:
        """Whether deadlines may be set and judged."""
        self.now_s()  # Which notices a jump.
        return self._agreed is not None

    @property
    def own_error_s(self) -> float:
        self.now_s()  # Which notices a jump.
        return 0.0 - self._correction_s

    def now_s(self) -> float:
        """The cluster's time, which is only a guess while `known` is false."""
        wall_s = self._wall()
        if abs(wall_s - self._monotonic() - self._own) > JUMP_S:
            self._reckon()
        return wall_s + self._correction_s

    def now_ms(self) -> int:
        return int(self.now_s() * 1000)

    def passed_ms(self) -> int:
        """A time that most clocks have reached, or 0. Nothing is destroyed as expired before it."""
        now_s, known = self.now_s(), self._known()
        needed = majority(len(self._membership.topology.nodes))
        return int(1000 * min(now_s, self._monotonic() + known[-needed])) if len(known) >= needed else 0

    async def sample(self) -> None:
        """Ask the next members in turn."""
        for node in list(self._asked)[: ASKED_AT_ONCE if self._agreed is None else 1]:
            self.ask(node)

    def ask(self, node: NodeId) -> None:
        def on_reply(_: NodeId, time: Time | CallFailed) -> None:
            self._awaited.discard(node)
            self.now_s()  # Which notices a jump.
            is_fresh = jumps == self._jumps and self._monotonic() - asked_at <= TIME.timeout_s
            if is_fresh and not isinstance(time, CallFailed):
                self._take(node, time, asked_at)

        if node in self._asked:
            self._asked[node] = self._asked.pop(node)
            self._awaited.add(node)
            asked_at, jumps = self._monotonic(), self._jumps
            self._peers.call(node, TIME, WhatTime(self._membership.me.id), on_reply)

    def _on_asked(self, question: WhatTime) -> Time:
        if question.asker not in self._offsets and question.asker not in self._awaited:
            self.ask(question.asker)
        now_s = self.now_s()
        return Time(self._wall(), None if self._agreed is None else now_s)

    def _take(self, node: NodeId, time: Time, asked_at: float) -> None:
        self._offsets[node] = self._offset_of(time.wall_s, asked_at)
        self._reckon()
        if not self._certain and time.agreed_s is not None:
            self._agreed = self._offset_of(time.agreed_s, asked_at)
            self._reckon()

    def _offset_of(self, reading_s: float, asked_at: float) -> float:
        """A clock that cannot be told from this node's counts as equal, so that right clocks add no noise."""
        now = self._monotonic()
        own, least, most = self._wall() - now, reading_s - now, reading_s - asked_at
        return own if least - JUMP_S <= own <= most + JUMP_S else (least + most) / 2

    def _on_topology(self) -> None:
        others = [node for node in self._membership.topology.nodes if node != self._membership.me.id]
        new = [node for node in others if node not in self._asked]
        self._asked = dict.fromkeys([*new, *(node for node in self._asked if node in others)])
        self._offsets = {node: offset for node, offset in self._offsets.items() if node in self._asked}
        self._reckon()
        for node in new[:ASKED_AT_ONCE]:
            self.ask(node)

    def start(self) -> None:
        self._on_topology()

    def _known(self) -> list[float]:
        return sorted([self._own, *self._offsets.values()])

    def _reckon(self) -> None:
        before, self._own = self._own, self._wall() - self._monotonic()
        if self._own - before > AGREEMENT_S:
            self._doubt_all_samples()
        known, members = self._known(), len(self._membership.topology.nodes)
        median = median_if_certain(known, members) if self._membership.belongs else None
        self._certain = median is not None
        self._agreed = self._agreed if median is None else median
        best = next(
            it for it in (self._agreed, self._doubted, known[(len(known) - 1) // 2]) if it is not None
        )
        self._correction_s = best - self._own if abs(best - self._own) > JUMP_S else 0.0

    def _doubt_all_samples(self) -> None:
        self._doubted = self._doubted if self._agreed is None else self._agreed
        self._agreed, self._offsets = None, {}
        self._jumps += 1
        for node in list(self._asked)[:ASKED_AT_ONCE]:
            self.ask(node)
