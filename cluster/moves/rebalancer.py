"""The gaining node's side of a move: it pulls the arcs that it will own, and reports its progress."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from cluster.errors import CallFailed
from cluster.membership.mesh import Mesh
from cluster.moves.reconcile import Reconciler
from cluster.moves.records import RecordStore, first_batch
from cluster.moves.throttle import Throttle
from cluster.placement.ring import CELLS, NodeId, Span, cell_start
from cluster.placement.topology import Topology
from cluster.placement.transfers import Intake, intakes
from cluster.ports import Environment, StateStore, synced
from cluster.rpc.methods import Message, Method
from cluster.tasks import Tasks, together

log = logging.getLogger(__name__)

MOVE_DONE = Method("move_done", Message, int, vouches=True, timeout_s=1.0)

STREAMS = 3
RETRY_S = 0.5
ANNOUNCE_RECORDS = 500
ANNOUNCE_BYTES = 1 << 20
ANNOUNCE_REST_S = 0.002

Step = Callable[[NodeId, int], Awaitable[object]]  # Given a source and the epoch.


class Progress(NamedTuple):
    move: int
    bytes_done: int
    bytes_total: int
    bytes_per_s: float
    last_error: str | None


class Rebalancer:
    def __init__(
        self,
        mesh: Mesh,
        reconciler: Reconciler,
        records: RecordStore,
        state: StateStore,
        throttle: Throttle,
        env: Environment,
        tasks: Tasks,
    ) -> None:
        self._membership, self._gossip = mesh.membership, mesh.gossip
        self._reconciler = reconciler
        self._records = records
        self._state = state
        self._throttle = throttle
        self._env = env
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._running: asyncio.Task[None] | None = None
        self._done_move = 0
        self._reset()
        mesh.peers.serve(MOVE_DONE, lambda _: self._done_move)
        mesh.membership.watch(self._on_topology)

    def start(self) -> None:
        if self._running:
            self._running.cancel()
        self._reset()
        topology = self._membership.topology
        self._running = self._tasks.spawn(self._run(topology)) if topology.move else None

    def progress(self) -> Progress:
        total = self._bytes_total
        move = self._membership.topology.move
        done = total if self._done_move == move else min(total, self._records.tree.size(self._spans))
        speed = (self._throttle.bytes_transferred - self._transferred_before) / max(
            0.1, self._loop.time() - self._started
        )
        return Progress(move, done, total, min(speed, self._throttle.rate()), self._last_error)

    def _reset(self) -> None:
        self._spans: list[Span] = []
        self._bytes_total = 0
        self._last_error: str | None = None
        self._started, self._transferred_before = self._loop.time(), self._throttle.bytes_transferred

    def _on_topology(self, previous: Topology) -> None:
        topology = self._membership.topology
        if topology.rate != previous.rate:
            self._started, self._transferred_before = self._loop.time(), self._throttle.bytes_transferred
        if not (self._membership.belongs or self._membership.removed):
            # Purges go on without a joiner that was dropped, so what it copied could revive deleted keys.
            # None runs while a joiner waits, so one that is only planned anew keeps what it has.
            self._records.wipe()
        if topology.move != previous.move:
            self.start()

    async def _run(self, topology: Topology) -> None:
        work = await self._env.offload(partial(intakes, topology, self._membership.me.id))
        self._spans = [span for intake in work for span in intake.spans]
        for intake in work:
            self._bytes_total += await self._size_of(intake)
        queue = deque(work)
        await together(*(self._stream(queue) for _ in range(STREAMS)))
        await self._wait_mended()
        self._done_move, self._last_error = topology.move, None

    async def _wait_mended(self) -> None:
        """Wait for mending here, because an owner that stays counts as one of its own sources."""
        while True:
            try:
                return self._records.check_vouched([(0, CELLS)])
            except CallFailed as failure:
                self._last_error = f"{self._membership.me.name}: {failure}"
            await asyncio.sleep(RETRY_S)

    async def _size_of(self, intake: Intake) -> int:
        """An estimate for the progress bar, so a source that does not answer is no obstacle."""
        for source in filter(self._gossip.is_up, intake.sources):
            try:
                return await self._reconciler.size_at(source, intake.spans, self._membership.topology.epoch)
            except CallFailed:
                continue
        return 0

    async def _stream(self, queue: deque[Intake]) -> None:
        while queue:
            await self._take_in(queue.popleft())

    async def _take_in(self, intake: Intake) -> None:
        """The first source sends the data; the others only what it lacked.

        A node may gain records that it still holds from earlier. It announces them, since merging them again
        changes nothing and so tells nobody. First enough sources must have stored the move's epoch, so that
        a read which an announcement prompts cannot leave the new owners out.
        """
        me, reconciler, spans = self._membership.me.id, self._reconciler, intake.spans
        if me not in self._membership.topology.ring.owners(spans[0][0]):
            await self._with_enough_sources(
                intake, lambda source, epoch: reconciler.size_at(source, spans, epoch)
            )
            await self._with_enough_sources(Intake((me,), 1, spans), lambda *_: self._announce(spans))
        await self._with_enough_sources(
            intake, lambda source, epoch: reconciler.pull(source, spans, epoch, self._throttle)
        )

    async def _with_enough_sources(self, intake: Intake, step: Step) -> None:
        done: list[NodeId] = []
        while len(done) < intake.needed:
            sources = [source for source in intake.sources if source not in done]
            for source in sorted(sources, key=lambda source: not self._gossip.is_up(source)):
                if len(done) < intake.needed and await self._attempt(source, step):
                    done.append(source)
            if len(done) < intake.needed:
                await asyncio.sleep(RETRY_S)

    async def _announce(self, spans: list[Span]) -> None:
        for span in spans:
            start, end = map(cell_start, span)
            while rows := first_batch(self._records.scan(start, end), ANNOUNCE_RECORDS, ANNOUNCE_BYTES):
                self._records.announce(rows)
                start = rows[-1][0] + b"\0"
                await asyncio.sleep(ANNOUNCE_REST_S)

    async def _attempt(self, source: NodeId, step: Step) -> bool:
        """Whether the step has succeeded, and all that it wrote is synced."""
        topology, failures = self._membership.topology, self._state.failures
        try:
            await step(source, topology.epoch)
            await synced(self._state, since=failures)
        except CallFailed as failure:
            if self._membership.topology is topology:
                error = f"{self._membership.me.name} from {topology.name_of(source)}: {failure}"
                if error != self._last_error:
                    log.warning("the transfer to %s; it will resume", error)
                self._last_error = error
            return False
        return True
