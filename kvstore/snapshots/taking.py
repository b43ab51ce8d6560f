"""Takes a snapshot. `_Attempt.run` is the protocol, in the order in which it runs.

The members that count were all paused at one instant, and include one of every majority. So whatever had been
acknowledged or read by then is in one of their checkpoints, and so is all that any write in them followed.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from cluster.errors import CallFailed
from cluster.placement.ring import NodeId
from cluster.ports import Offload
from cluster.rpc.methods import Method, Reply, Request
from cluster.tasks import outcomes
from kvstore.model.limits import SNAPSHOTS_MAX, TEMPORARY_SNAPSHOTS_MAX
from kvstore.model.problems import Overloaded, Problem, QuorumFailed, Refused, maybe_applied
from kvstore.replication.quorum import STRICT, Placements
from kvstore.replication.tally import Tally
from kvstore.snapshots.catalog import RENEWAL_MS, SnapshotCatalog
from kvstore.snapshots.drafts import CUT, GET_READY, RESUME, Cut, GetReady, Resume
from kvstore.snapshots.merging import MERGE, SEAL, Merge, Merged, Seal
from kvstore.snapshots.pausing import longest_pause_s
from kvstore.snapshots.snapshot import TEMPORARY_MARK, Kind, Snapshot, kept_by
from kvstore.tables.registers import Registers

ATTEMPTS = 3
RETRY_S = 0.1
AT_ONCE, WAITING_MAX, TURN_S = 2, 32, 10.0
READY_GRACE_S = 2.0  # How long the members that would make further copies are waited for.
PAUSED_GRACE_SHARE = 0.2  # The same while clients wait, of the longest pause.
MERGE_S_MAX = 1800.0


class _Setback(Exception):
    """An attempt has failed, and another may succeed, above all without the culprits."""

    def __init__(self, problem: Problem, culprits: Collection[NodeId] = ()) -> None:
        self.problem, self.culprits = problem, culprits


class Taker:
    def __init__(self, registers: Registers, catalog: SnapshotCatalog, offload: Offload) -> None:
        self._registers, self._catalog, self._offload = registers, catalog, offload
        self._turns, self._waiting = asyncio.Semaphore(AT_ONCE), 0

    async def take(self, kind: Kind, name: str | None = None, reader: bytes = b"") -> Snapshot:
        """Raises a `Problem`, and has then left nothing behind unless that says `maybe_applied`."""
        async with self._turn():
            try:
                await self._make_room(kind)
                snapshot = await self._take(kind, name or self._new_name(kind), reader)
            except Problem as problem:
                self._registers.stats.snapshot_failures += not isinstance(problem, Refused)
                raise
        self._registers.stats.snapshots_taken += 1
        return snapshot

    async def _take(self, kind: Kind, name: str, reader: bytes) -> Snapshot:
        shunned: set[NodeId] = set()
        for _ in range(ATTEMPTS):
            pending = Snapshot(name, self._registers.rng.randbytes(8), kind, reader=reader)
            try:
                await self._catalog.claim(pending)
                taken = await _Attempt(self._registers, self._catalog, self._offload, pending).run(shunned)
            except _Setback as setback:
                failure = setback.problem
                shunned.update(setback.culprits)
            except QuorumFailed as problem:
                raise _not_taken(problem, kind) from None
            else:
                return await self._publish(taken)
            with suppress(Problem):  # It then ends by itself.
                await self._catalog.forget(pending)
            await asyncio.sleep(RETRY_S)
        raise _not_taken(failure, kind)

    async def _publish(self, taken: Snapshot) -> Snapshot:
        try:
            if await self._catalog.publish(taken):
                return taken
        except QuorumFailed as problem:
            with suppress(Problem):
                await self._catalog.forget(taken)
                problem.facts["maybe_applied"] = False
            if problem.facts.get("maybe_applied"):
                raise maybe_applied(
                    f"the snapshot {taken.name} may have been taken: {problem.cause}"
                ) from None
            raise _not_taken(problem, taken.kind) from None
        raise _not_taken(QuorumFailed("another request took its name, or it took too long"), taken.kind)

    async def _make_room(self, kind: Kind) -> None:
        """Many clients never read a temporary one to its end, so the token that has most loses one."""
        is_temporary = kind is Kind.TEMPORARY
        alike = [it for it in await self._catalog.all() if (it.kind is Kind.TEMPORARY) == is_temporary]
        if is_temporary:
            while len(alike) >= TEMPORARY_SNAPSHOTS_MAX:
                [(reader, _)] = Counter(it.reader for it in alike).most_common(1)
                alike.remove(unused := next(it for it in alike if it.reader == reader))
                await self._catalog.forget(unused)
        elif len(alike) >= SNAPSHOTS_MAX:
            raise Refused(f"there are {SNAPSHOTS_MAX} snapshots, which is the limit", "delete one")

    def _new_name(self, kind: Kind) -> str:
        random = self._registers.rng.randbytes
        if kind is Kind.TEMPORARY:
            return TEMPORARY_MARK + random(16).hex()
        now = datetime.fromtimestamp(self._registers.now_ms() // 1000, UTC)
        return f"{'scheduled-' * (kind is Kind.SCHEDULED)}{now:%Y%m%d-%H%M%S}-{random(2).hex()}"

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        self._waiting += 1
        try:
            async with asyncio.timeout(TURN_S if self._waiting <= WAITING_MAX else 0):
                await self._turns.acquire()
        except TimeoutError:
            raise Overloaded("the node is taking other snapshots", "try again shortly") from None
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            self._turns.release()


class _Attempt:
    def __init__(
        self, registers: Registers, catalog: SnapshotCatalog, offload: Offload, pending: Snapshot
    ) -> None:
        self._mesh, self._catalog, self._offload, self._pending = registers.mesh, catalog, offload, pending
        self._now_ms, self._topology = registers.now_ms, registers.mesh.membership.topology
        self._placements = Placements(self._topology, self._mesh.membership.me.id)
        self._paused_grace_s = PAUSED_GRACE_SHARE * longest_pause_s(registers.timeout_s)
        self._failures: dict[NodeId, CallFailed] = {}

    async def run(self, shunned: Collection[NodeId]) -> Snapshot:
        ready = await self._get_ready(shunned)
        taken_ms, counted = await self._cut(ready)
        kept = await self._offload(partial(kept_by, counted, self._topology))
        await self._merge(Merge(self._pending.id, kept))
        await self._ask_each(kept, SEAL, Seal(self._pending.id))
        return replace(self._pending, taken_ms=taken_ms, kept=kept)

    async def _get_ready(self, shunned: Collection[NodeId]) -> list[NodeId]:
        topology = self._topology
        owners = [it.id for ring in topology.rings for it in ring.members if it.id in topology.nodes]
        others = [node for node in owners if node not in shunned]
        may_shun = self._is_enough([node for node in others if not self._mesh.is_down(node)])
        requests = dict.fromkeys(
            others if may_shun else owners, GetReady(self._pending.kind is Kind.TEMPORARY)
        )
        return list(self._enough(await self._gather(GET_READY, requests, READY_GRACE_S)))

    async def _cut(self, ready: list[NodeId]) -> tuple[int, Collection[NodeId]]:
        """A member counts if it had paused before the first `RESUME` was sent, and still was when it came."""
        self._now_ms()
        cuts = dict.fromkeys(ready, Cut(self._pending.id, self._topology.epoch))
        pauses = await self._gather(CUT, cuts, self._paused_grace_s)
        taken_ms = self._mesh.clock.now_ms()
        resumes = {node: Resume(self._pending.id, pauses.get(node, -1)) for node in ready}
        failures = dict(self._failures)
        confirmed = await self._gather(RESUME, resumes, READY_GRACE_S, awaited=pauses)
        self._failures |= failures
        return taken_ms, self._enough(confirmed)

    async def _merge(self, merge: Merge) -> None:
        now = self._mesh.loop.time
        unfinished, renewed_at, deadline = list(merge.kept), now(), now() + MERGE_S_MAX
        while unfinished:
            replies: dict[NodeId, Merged] = await self._ask_each(unfinished, MERGE, merge)
            if failed := [it.failed_peer for it in replies.values() if it.failed_peer is not None]:
                raise self._setback_from(dict.fromkeys(failed, CallFailed("its draft could not be read")))
            unfinished = [node for node, reply in replies.items() if not reply.is_done]
            if now() >= deadline:
                raise _Setback(QuorumFailed("the members' copies differ too much to be merged in time"))
            if now() >= renewed_at + RENEWAL_MS / 1000:
                renewed_at = now()
                await self._catalog.renew(self._pending)

    async def _ask_each(
        self, nodes: Collection[NodeId], method: Method[Request, Reply], request: Request
    ) -> dict[NodeId, Reply]:
        """A keeper that fails may have passed on a part of its draft, so the others' are of no use either."""
        asked = await outcomes(*(self._mesh.peers.ask(node, method, request) for node in nodes))
        by_node = dict(zip(nodes, asked, strict=True))
        if failures := {node: it for node, it in by_node.items() if isinstance(it, CallFailed)}:
            raise self._setback_from(failures)
        return {node: it for node, it in by_node.items() if not isinstance(it, Exception)}

    async def _gather(
        self,
        method: Method[Request, Reply],
        requests: Mapping[NodeId, Request],
        grace_s: float,
        awaited: Collection[NodeId] | None = None,
    ) -> dict[NodeId, Reply]:
        """Once enough have replied, the rest have `grace_s`, as long as they seem to be well."""
        replies: dict[NodeId, Reply] = {}
        silent, news = set(requests if awaited is None else awaited), asyncio.Event()

        def on_reply(node: NodeId, reply: Reply | CallFailed) -> None:
            if isinstance(reply, CallFailed):
                self._failures[node] = reply
            else:
                replies[node] = reply
            silent.discard(node)
            news.set()

        async def until(is_over: Callable[[], bool]) -> None:
            while silent and not is_over():
                news.clear()
                await news.wait()

        for node, request in requests.items():
            self._mesh.peers.call(
                node, method, request, on_reply, 0, self._mesh.loop.time() + method.timeout_s
            )
        await until(lambda: self._is_enough(replies) or not self._is_enough({*replies, *silent}))
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                await until(lambda: not any(map(self._mesh.gossip.is_up, silent)))
        return dict(replies)

    def _is_enough(self, nodes: Collection[NodeId]) -> bool:
        return self._placements.uncovered(nodes) is None

    def _enough(self, nodes: Collection[NodeId]) -> Collection[NodeId]:
        if (cell := self._placements.uncovered(nodes)) is None:
            return nodes
        tally: Tally[None, None] = Tally(None, cell, self._placements.needs(cell, STRICT))
        tally.answers = dict.fromkeys(node for node in tally.needs.placement.owners if node in nodes)
        tally.failures = self._failures
        raise _Setback(tally.failure())

    def _setback_from(self, failures: Mapping[NodeId, CallFailed]) -> _Setback:
        causes = "; ".join(f"{self._topology.name_of(node)}: {it}" for node, it in failures.items())
        return _Setback(QuorumFailed(f"a member failed while its copy was being made ({causes})"), failures)


def _not_taken(problem: Problem, kind: Kind) -> QuorumFailed:
    remedy = ", or read without one (--live, consistent=false)" * (kind is Kind.TEMPORARY)
    facts = problem.facts | {"maybe_applied": False}
    return QuorumFailed(f"no snapshot was taken: {problem.cause}", f"try again{remedy}", **facts)
