"""Reads all stored data now and then, to find rot in what no client reads. The hash tree cannot see it."""

import asyncio
from types import NoneType

from cluster.errors import CallFailed
from cluster.rpc.methods import Message, Method
from cluster.rpc.peers import Peers
from cluster.tasks import Tasks
from kvstore.model.stats import Stats
from kvstore.storage.store import Store

SCRUB_NOW = Method("scrub_now", Message, NoneType)

RETRY_S = 5.0


class Scrubber:
    def __init__(self, peers: Peers, store: Store, stats: Stats, tasks: Tasks, pause_s: float) -> None:
        self._store = store
        self._stats = stats
        self._tasks = tasks
        self._pause_s = pause_s
        self._running: asyncio.Task[None] | None = None
        self.requested = False  # Whether a scrub that the operator asked for has yet to end.
        peers.serve(SCRUB_NOW, lambda _: self.start(at_once=True))

    def start(self, *, at_once: bool = False) -> None:
        if self._running:
            self._running.cancel()
        self.requested = at_once
        self._running = self._tasks.spawn(self._run())

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(0 if self.requested else self._pause_s)
            try:
                await self._store.scrub(slowly=not self.requested)
            except CallFailed:
                await asyncio.sleep(RETRY_S)
            else:
                self._stats.scrubs += 1
                self.requested = False
