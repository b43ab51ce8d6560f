"""Which members' disks take no writes, as each tells the others.

It is only a belief. It lets a coordinator refuse a write before anything is stored, and a node say that it
is not ready. Each owner still guards its own disk.
"""

import asyncio
from collections.abc import Callable
from math import inf
from types import NoneType

from cluster.membership.view import Membership
from cluster.placement.ring import NodeId
from cluster.rpc.methods import Message, Method
from cluster.rpc.peers import Peers

CHECK_INTERVAL_S = 0.2
REPEAT_S = 1.0
BELIEVED_S = 3.5  # So a lost message, or a restart, cannot leave a member full for ever.
TRAVEL_S = 1.0  # Allowed for the news to arrive.


class DiskNews(Message):
    node: NodeId
    is_full: bool  # It still takes deletes.
    is_failing: bool


DISK_NEWS = Method("disk_news", DiskNews, NoneType)


class Disks:
    def __init__(
        self,
        membership: Membership,
        peers: Peers,
        is_full: Callable[[], bool],
        is_failing: Callable[[], bool],
    ) -> None:
        self._membership, self._peers = membership, peers
        self._is_full_now, self._is_failing = is_full, is_failing
        self._now = asyncio.get_running_loop().time
        self._troubled: dict[NodeId, tuple[DiskNews, float]] = {}  # Others' news, and when it came.
        self._told, self._told_at = (False, False), 0.0
        self.thought_full_until = -inf  # Until then, coordinators may leave this node out and keep no hints.
        peers.serve(DISK_NEWS, self._hear)

    def full(self) -> list[NodeId]:
        others = (
            [node for node, (news, _) in self._troubled.items() if news.is_full] if self._troubled else []
        )
        return [self._membership.me.id, *others] if self._is_full() else others

    def takes_writes(self, node: NodeId) -> bool:
        if node == self._membership.me.id:
            return not (self._is_full() or self._is_failing())
        return node not in self._troubled

    async def tell(self) -> None:
        """Tell the others of this node's disk trouble. Nothing is sent while all is well."""
        now, state, me = self._now(), (self._is_full(), self._is_failing()), self._membership.me.id
        self._troubled = {node: it for node, it in self._troubled.items() if now - it[1] < BELIEVED_S}
        if state != self._told or (any(state) and now - self._told_at >= REPEAT_S):
            self._told, self._told_at = state, now
            for node in self._membership.topology.nodes:
                if node != me:
                    self._peers.call(node, DISK_NEWS, DiskNews(me, *state), lambda *_: None)

    def _is_full(self) -> bool:
        if is_full := self._is_full_now():
            self.thought_full_until = self._now() + TRAVEL_S + BELIEVED_S
        return is_full

    def _hear(self, news: DiskNews) -> None:
        if (news.is_full or news.is_failing) and news.node in self._membership.topology.nodes:
            self._troubled[news.node] = news, self._now()
        else:
            self._troubled.pop(news.node, None)
