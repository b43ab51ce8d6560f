"""SWIM failure detection. Pings also carry addresses and the newest epoch; they never edit the ring."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from types import NoneType

from cluster.errors import CallFailed
from cluster.membership.health import Health, HealthTable, Rumour
from cluster.membership.seeds import endpoints_of
from cluster.membership.spread import TopologySpread
from cluster.membership.view import Membership
from cluster.placement.ring import NodeId
from cluster.placement.topology import Topology
from cluster.ports import Environment
from cluster.rpc.methods import Message, Method
from cluster.rpc.peers import ANYONE, Peers
from cluster.tasks import Tasks, outcomes

log = logging.getLogger(__name__)

ROUND_S = 0.25  # Shorter rounds find failures sooner, and cost idle CPU in proportion.
HELPERS = 3
OWN_LAG_S = 0.3
GREETED_AT_START = 16
SEED_INTERVAL_S = 2.0


class News(Message):
    epoch: int
    rumours: list[Rumour]  # The first is the sender's word on itself.


class Suspect(Message):
    node: NodeId


class Stopping(Message):
    node: NodeId
    incarnation: int


PING = Method("ping", News, News, timeout_s=0.35)
PING_FOR = Method("ping_for", Suspect, bool, timeout_s=0.55)
STOPPING = Method("stopping", Stopping, NoneType, timeout_s=0.3)


class Gossip:
    def __init__(
        self, membership: Membership, peers: Peers, spread: TopologySpread, env: Environment, tasks: Tasks
    ) -> None:
        self._membership = membership
        self._peers = peers
        self._spread = spread
        self._env, self._rng = env, env.rng
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._table = HealthTable(Rumour(membership.me.id, membership.boot, False, membership.me.address))
        self._stopping: dict[NodeId, int] = {}  # Each with the incarnation that said so.
        self._unprobed: list[NodeId] = []
        self._return_watchers: list[Callable[[NodeId], None]] = []
        self._track(membership.topology)
        membership.watch(self._track)
        peers.serve(STOPPING, self._on_stopping)
        peers.serve(PING, self._on_ping)
        peers.serve_slowly(PING_FOR, lambda suspect: self._ping(suspect.node))

    def start(self, seeds: Sequence[str]) -> None:
        async def find_moved_nodes() -> None:
            # When every member restarts at a new address, only the seeds lead to them.
            if self._membership.belongs and not all(map(self.is_up, self._others())):
                await outcomes(*map(self._ping, await endpoints_of(seeds, self._env)))

        self._tasks.every(ROUND_S, self._round)
        self._tasks.every(SEED_INTERVAL_S, find_moved_nodes)
        for node in self._sample(self._others(), GREETED_AT_START):
            self._tasks.spawn(self._ping(node))

    def watch_returns(self, watcher: Callable[[NodeId], None]) -> None:
        """Call `watcher` with each node, this one included, that is back from a restart or an outage."""
        self._return_watchers.append(watcher)

    def health(self, node: NodeId) -> Health:
        return self._table.health(node)

    def is_up(self, node: NodeId) -> bool:
        return self._table.health(node) == "up"

    def is_stopping(self, node: NodeId) -> bool:
        return node in self._stopping

    async def announce_stop(self) -> None:
        """Tell the others, so that they send this node nothing that they could not resend elsewhere."""
        stopping = Stopping(self._table.me.node, self._table.me.incarnation)
        await outcomes(*(self._peers.ask(node, STOPPING, stopping) for node in self._others()))

    def _on_stopping(self, stopping: Stopping) -> None:
        if stopping.node in self._membership.topology.nodes:
            self._stopping[stopping.node] = stopping.incarnation

    async def answers(self, node: NodeId) -> bool:
        """Whether the node answers a ping now, from here or through others."""
        return node == self._membership.me.id or await self._ping(node) or await self._ping_indirectly(node)

    async def _round(self) -> None:
        if not self._membership.belongs:
            return
        for node in self._table.end_round():
            log.warning("%s is down", self._membership.topology.name_of(node))
        if not self._unprobed:
            # Members that are down are probed too: that is how a partition heals.
            self._unprobed = self._others()
            self._rng.shuffle(self._unprobed)
        if self._unprobed:
            self._tasks.spawn(self._probe(self._unprobed.pop()))

    async def _probe(self, node: NodeId) -> None:
        belief, started = self._table.belief(node), self._loop.time()
        if await self._ping(node) or not belief or belief.suspected or await self._ping_indirectly(node):
            return
        if self._loop.time() - started > PING.timeout_s + PING_FOR.timeout_s + OWN_LAG_S:
            return  # This node itself stalled, so the silence proves nothing.
        self._hear([belief._replace(suspected=True)])
        for other in self._helpers(node):
            self._tasks.spawn(self._ping(other))

    async def _ping(self, peer: NodeId | str) -> bool:
        try:
            news = await self._peers.ask(peer, PING, self._news_for(peer))
        except CallFailed:
            return False
        self._take_news(news)
        return True

    async def _ping_indirectly(self, node: NodeId) -> bool:
        asked = (self._peers.ask(helper, PING_FOR, Suspect(node)) for helper in self._helpers(node))
        return True in await outcomes(*asked)

    def _on_ping(self, news: News) -> News:
        self._take_news(news)
        return self._news_for(news.rumours[0].node if news.rumours else ANYONE)

    def _news_for(self, peer: NodeId | str) -> News:
        rumours = self._table.rumours_for(ANYONE if isinstance(peer, str) else peer)
        return News(self._membership.topology.epoch, rumours)

    def _take_news(self, news: News) -> None:
        me = self._table.me
        self._hear(news.rumours)
        if self._table.me is not me:
            self._announce_return(me.node)  # Others thought that this node was gone.
        if news.rumours and news.epoch > self._membership.topology.epoch:
            self._spread.agree_with(news.rumours[0].address)

    def _hear(self, rumours: list[Rumour]) -> None:
        for rumour in rumours:
            before, was = self._table.belief(rumour.node), self._table.health(rumour.node)
            if not self._table.hear(rumour) or not before:
                continue
            if rumour.incarnation > self._stopping.get(rumour.node, rumour.incarnation):
                del self._stopping[rumour.node]
            if rumour.incarnation:
                self._membership.note_address(rumour.node, rumour.address)
            if rumour.suspected and was == "up":
                self._tasks.spawn(self._ping(rumour.node))  # Lets it refute at once.
            elif not rumour.suspected and before.incarnation + before.suspected:
                if was == "down":
                    log.info("%s is up", self._membership.topology.name_of(rumour.node))
                self._announce_return(rumour.node)

    def _announce_return(self, node: NodeId) -> None:
        for watcher in self._return_watchers:
            watcher(node)

    def _track(self, _previous: Topology) -> None:
        nodes = self._membership.topology.nodes
        self._table.track({node: self._membership.address_of(node) or "" for node in nodes})
        self._unprobed = [node for node in self._unprobed if node in nodes]

    def _others(self) -> list[NodeId]:
        return [node for node in self._membership.topology.nodes if node != self._membership.me.id]

    def _helpers(self, suspect: NodeId) -> list[NodeId]:
        return self._sample(
            [node for node in self._others() if node != suspect and self.is_up(node)], HELPERS
        )

    def _sample(self, nodes: list[NodeId], count: int) -> list[NodeId]:
        return self._rng.sample(nodes, min(count, len(nodes)))
