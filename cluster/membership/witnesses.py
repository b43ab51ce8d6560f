"""Notices a data directory from the past, such as a restored volume. It has forgotten its votes and writes.

Each frame says how many syncs its sender has made, and every member remembers the most that it has heard of.
A node that starts shows its history to all of them. It votes on nothing until they have had time to object,
and exchanges no call about data with a member that has yet to see that history.
"""

import asyncio
import logging
from contextlib import suppress
from typing import NamedTuple, Protocol

import msgspec

from cluster.errors import CallFailed, Reason
from cluster.membership.view import Membership
from cluster.placement.ring import NodeId
from cluster.placement.topology import Topology
from cluster.ports import StateStore, synced
from cluster.rpc.frames import Header
from cluster.rpc.methods import Message, Method
from cluster.rpc.peers import Peers
from cluster.tasks import Tasks

log = logging.getLogger(__name__)

INTERVAL_S = 0.5
FIRST_SYNC_S = 0.2
LIVES_MAX = 64
WHOLE = 1 << 62  # As the progress of a life: whatever the others have heard of it is accounted for.
_RUNNING = -1


class Point(NamedTuple):
    """A place in a member's history. Its *life* lasts from a start to a stop, and is named by its boot."""

    boot: int
    progress: int


class History(Message):
    node: NodeId
    now: Point
    lives: dict[int, int]  # The progress at the end of each recent life.

    def includes(self, point: Point) -> bool:
        is_too_old = len(self.lives) >= LIVES_MAX and point.boot < min(self.lives)
        return is_too_old or point.boot == self.now.boot or point.progress <= self.lives.get(point.boot, -1)


# The reply is a point that the member has heard of and the history lacks.
INTRODUCE = Method("introduce", History, list[Point], timeout_s=1.0)


class Origin(Protocol):
    """What the file system can tell of the directory."""

    @property
    def is_copy(self) -> bool: ...

    def claim(self) -> None:
        """From now on this directory is the original. Never raises."""


class Witness:
    """Remembers how far each other member has got."""

    def __init__(self, membership: Membership, peers: Peers, state: StateStore) -> None:
        self._membership = membership
        self._state = state
        stored = state.load("witnessed")
        self._seen = msgspec.msgpack.decode(stored, type=dict[NodeId, Point]) if stored else {}
        self._followed = {node: point.boot for node, point in self._seen.items()}
        self._has_news = False
        peers.serve(INTRODUCE, self._on_introduction)
        peers.frame_watchers.append(self._on_frame)
        peers.progress_heard_of = self._seen.get

    async def save(self) -> None:
        if self._has_news:
            self._state.note("witnessed", self._encoded())

    def _on_introduction(self, history: History) -> list[Point]:
        seen = self._seen.get(history.node)
        if seen and not history.includes(seen):
            return [seen]
        if history.now.boot >= self._followed.get(history.node, 0):
            self._followed[history.node] = history.now.boot
            self._hear(history.node, *history.now)
        return []

    def _on_frame(self, header: Header) -> None:
        if self._followed.get(header.sender) == header.boot:
            self._hear(header.sender, header.boot, header.progress)

    def _hear(self, node: NodeId, boot: int, progress: int) -> None:
        seen = self._seen.get(node, (0, 0))
        if progress and (boot, progress) > seen:
            self._seen[node], self._has_news = Point(boot, progress), True
            if boot != seen[0]:
                self._state.save("witnessed", self._encoded())

    def _encoded(self) -> bytes:
        self._has_news = False
        for node in self._seen.keys() & self._membership.topology.removed:
            del self._seen[node]
        return msgspec.msgpack.encode(self._seen)


class Continuity:
    """Has the other members confirm that this node goes on from where it stopped.

    `has_lost_writes` says that damage has been found. That explains a lower count, unless this is a copy.
    """

    def __init__(
        self,
        membership: Membership,
        peers: Peers,
        state: StateStore,
        origin: Origin,
        tasks: Tasks,
        *,
        has_lost_writes: bool,
    ) -> None:
        self._membership, self._me = membership, membership.me.id
        self._peers, self._state, self._origin, self._tasks = peers, state, origin, tasks
        stored = state.load("lives")
        lives = msgspec.msgpack.decode(stored, type=dict[int, int]) if stored else {}
        reached = WHOLE if has_lost_writes and not origin.is_copy else state.progress
        self._save_lives({boot: reached if end == _RUNNING else end for boot, end in lives.items()})
        self.is_behind = bool(state.load("behind"))
        self._forgotten: set[Point] = set()
        self._untold: set[NodeId] = set()  # Those that do not follow this life yet.
        self._introductions: dict[NodeId, asyncio.Task[CallFailed | None]] = {}
        self._first_round: asyncio.Task[CallFailed | None] | None = None
        self._waits_for_all = origin.is_copy
        self.gives_up_waiting = False
        self._unconfirmed = peers.unconfirmed
        if membership.has_run_before:
            self._unconfirmed.add(self._me)
        self._on_topology(Topology())
        membership.watch(self._on_topology)
        peers.confirm = self._confirm
        peers.frame_watchers.append(self._on_frame)

    @property
    def abstains(self) -> bool:
        return self._me in self._unconfirmed

    @property
    def is_asking(self) -> bool:
        """Whether the members are being asked for the first time, which takes a second at most."""
        return self.abstains and not (self.is_behind or (self._first_round and self._first_round.done()))

    @property
    def awaited(self) -> list[NodeId]:
        """The members without whose answer this node does not vote."""
        must_wait = self.abstains and (self.is_behind or self._waits_for_all) and not self.gives_up_waiting
        return sorted(self._unconfirmed - {self._me}) if must_wait else []

    def start(self) -> None:
        self._tasks.every(INTERVAL_S, self._step)
        if self.abstains:
            self._begin_first_round()
        else:
            self._origin.claim()

    def introduce_again(self, node: NodeId) -> None:
        """Show this node's history to a member that is back, and may have forgotten this life."""
        if node != self._me and node in self._membership.topology.nodes:
            self._untold.add(node)
            self._introduce(node)

    async def catch_up(self) -> None:
        """Adopt the forgotten lives. All that they may have stored must be doubted by now."""
        lives = self._lives | {point.boot: WHOLE for point in self._forgotten}
        if any(point.boot >= self._membership.boot for point in self._forgotten):
            lives[self._membership.boot] = WHOLE
            self._membership.begin_life(above=max(lives))
        self._save_lives(lives)
        self._state.save("behind", b"")
        await synced(self._state)
        self.is_behind = False
        self._forgotten.clear()
        self._untold = set(self._membership.topology.nodes) - {self._me}
        self._vote()

    def _save_lives(self, ended: dict[int, int]) -> None:
        lives = sorted((ended | {self._membership.boot: _RUNNING}).items())
        self._lives = dict(lives[-LIVES_MAX:])
        self._state.save("lives", msgspec.msgpack.encode(self._lives))

    def _on_topology(self, previous: Topology) -> None:
        nodes = self._membership.topology.nodes.keys()
        new = nodes - previous.nodes.keys() - {self._me}
        if self._membership.has_run_before:  # It may have known none of the members that can tell.
            self._unconfirmed |= new
            self._unconfirmed &= {self._me, *nodes}
        self._untold = (self._untold | new) & nodes
        if previous.cluster_id and self.abstains:
            self._begin_first_round()

    def _on_frame(self, header: Header) -> None:
        """Notice a virtual machine that was restored with its memory, and so went back with no start."""
        if header.heard:
            boot, progress = header.heard
            if boot == self._membership.boot and progress > self._state.progress:
                self._fall_behind(header.sender, [Point(boot, progress)])

    async def _step(self) -> None:
        if self._membership.belongs:
            for node in sorted(self._untold):
                self._introduce(node)
            if self.abstains:
                self._begin_first_round()
                self._vote_if_confirmed()

    def _begin_first_round(self) -> None:
        if self._membership.belongs and not self._first_round:
            self._first_round = self._tasks.spawn(self._ask_all())

    async def _ask_all(self) -> CallFailed | None:
        with suppress(CallFailed, TimeoutError):  # The others follow this life only from its first sync.
            async with asyncio.timeout(FIRST_SYNC_S):
                await synced(self._state)
        asked: set[NodeId] = {self._me}
        while unasked := sorted(self._unconfirmed - asked):
            asked.update(unasked)
            await asyncio.wait([self._introduce(node) for node in unasked])
        if not (self.is_behind or self.awaited):
            self._vote()
        return self._refusal() if self.abstains else None

    def _vote_if_confirmed(self) -> None:
        if self.abstains and not (self.is_asking or self.is_behind or self.awaited):
            self._vote()

    def _vote(self) -> None:
        self._unconfirmed.discard(self._me)
        self._waits_for_all = self.gives_up_waiting = False
        self._origin.claim()

    def _confirm(self, node: NodeId) -> "asyncio.Future[CallFailed | None] | CallFailed":
        if node != self._me:
            return self._introduce(node)
        self._begin_first_round()
        return self._first_round if self._first_round and self.is_asking else self._refusal()

    def _refusal(self) -> CallFailed:
        if self.is_behind:
            return CallFailed(Reason.DAMAGED, "its data directory is from the past, and is being mended")
        return CallFailed(Reason.BUSY, "it waits for the other members to confirm its data directory")

    def _introduce(self, node: NodeId) -> "asyncio.Task[CallFailed | None]":
        if node not in self._introductions:
            self._introductions[node] = self._tasks.spawn(self._show_history(node))
        return self._introductions[node]

    async def _show_history(self, node: NodeId) -> CallFailed | None:
        history = History(self._me, Point(self._membership.boot, self._peers.progress), self._lives)
        try:
            forgotten = await self._peers.ask(node, INTRODUCE, history)
        except CallFailed as failure:
            if failure.reason != Reason.BAD_CALL:
                return failure
            forgotten = []  # The release before this one remembers nothing.
        finally:
            del self._introductions[node]
        if history.lives is not self._lives:
            return CallFailed(Reason.BUSY, "this node has caught up meanwhile")
        if forgotten:
            self._fall_behind(node, forgotten)
        self._untold.discard(node)
        self._unconfirmed.discard(node)
        self._vote_if_confirmed()
        return None

    def _fall_behind(self, witness: NodeId, forgotten: list[Point]) -> None:
        if not self.is_behind:
            name = self._membership.topology.name_of(witness)
            log.error("the data directory is from the past: %s has heard of later writes; mending it", name)
            self._state.save("behind", b"1")
            self._peers.disown_own_answers()
        self.is_behind = True
        self._forgotten.update(forgotten)
        self._unconfirmed.add(self._me)
