"""Everything that a client can do. Each request is admitted here, and only then checked and started."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

from cluster.membership.mesh import Mesh
from kvstore.listing.pages import KeyPage, Listing, Pages
from kvstore.model.attempts import ClientAttempt
from kvstore.model.grants import Grant, Role
from kvstore.model.limits import BATCH_OPERATIONS_MAX, PAGE_KEYS_MAX, whole_number
from kvstore.model.problems import BadRequest, Overloaded, Problem, overloaded
from kvstore.model.settings import Settings
from kvstore.model.stats import Stats
from kvstore.replication.reads import Allowance
from kvstore.replication.writes import all_written
from kvstore.service.admission import SMALL_BYTES_MAX, LargeRequests, SmallRequests
from kvstore.service.batches import run_batch
from kvstore.service.cluster import ClusterService
from kvstore.service.fences import Fences
from kvstore.service.fetch_budget import FetchBudget
from kvstore.service.imports import Counts, Import, run_import
from kvstore.service.keys import Keys
from kvstore.service.load import OPERATION_BYTES, Load, Share
from kvstore.service.requests import (
    STRICT,
    Apply,
    Consistency,
    Get,
    Outcome,
    Put,
    Request,
    Result,
    Transact,
    bytes_fetched,
)
from kvstore.service.transactions import Transactions
from kvstore.transactions.transaction import Decision
from kvstore.watch import cursors
from kvstore.watch.cursors import Cursor
from kvstore.watch.stream import Update, Watches


class Service:
    """The one door to a node. Its methods raise a `Problem` for whatever they refuse."""

    def __init__(
        self,
        mesh: Mesh,
        keys: Keys,
        transactions: Transactions,
        pages: Pages,
        watches: Watches,
        fences: Fences,
        cluster: ClusterService,
        is_behind: Callable[[], bool],
        settings: Settings,
        stats: Stats,
    ) -> None:
        """`is_behind` says whether the disk or the links have a backlog, which large requests wait out."""
        self._membership, self._clock, self._loop = mesh.membership, mesh.clock, mesh.loop
        self._keys, self._pages, self._watches, self._fences = keys, pages, watches, fences
        self._transactions, self._running_transactions = transactions, SmallRequests()
        self.cluster, self.stats, self.load = cluster, stats, Load()
        self.value_bytes_max = settings.value_bytes_max
        self.check_key, self.context, self.read_own_copy = keys.checked_key, keys.context, keys.read_own_copy
        self.export_source = fences.source
        self._reads, self._writes, self._large = SmallRequests(), SmallRequests(), LargeRequests(is_behind)
        self._read_budget, self._change_budget, self._batch_budget, self._page_budget = (
            FetchBudget(settings.request_timeout_s) for _ in range(4)
        )

    def try_start(
        self,
        grant: Grant,
        request: Request,
        on_done: Callable[[Outcome], None],
        allowance: Allowance | None = None,
    ) -> bool:
        """Start a request without a task, unless it must wait its turn in `run`. `on_done` runs later."""
        queue, budget = self._lane_of(request)
        if not queue or (budget and not budget.enter()):
            return False
        self._start_small(grant, request, queue, budget, on_done, allowance)
        return True

    async def run(self, grant: Grant, request: Request) -> Result:
        queue, budget = self._lane_of(request)
        if not queue:
            async with self._large.turn(1, _bytes_sent(request)):
                return await self._keys.start(grant, request).result()
        if budget and not budget.enter():
            await budget.wait()
        ended: asyncio.Future[Outcome] = self._loop.create_future()
        self._start_small(
            grant, request, queue, budget, lambda it: None if ended.done() else ended.set_result(it)
        )
        if isinstance(outcome := await ended, Problem):
            raise outcome.copy()
        return outcome

    def check_room_for(self, body_bytes: int, own_bytes: int) -> None:
        """Ask before reading a body, for a client that holds `own_bytes` already."""
        if body_bytes > SMALL_BYTES_MAX:
            self._large.check_room()
            self.load.check_room(body_bytes, own_bytes)

    async def batch(self, grant: Grant, requests: Sequence[Request | Problem], share: Share) -> list[Outcome]:
        """The outcome of each request. One that a front could not understand is given as its problem."""
        self._keys.check_ready()
        async with self._batch_budget.place() as fetched, self._turn(len(requests), share):
            outcomes = await run_batch(self._keys, grant, requests, share, self.value_bytes_max)
            fetched.size = sum(map(bytes_fetched, outcomes))
        return outcomes

    async def transact(self, grant: Grant, request: Transact, share: Share) -> Decision:
        self._keys.check_ready()
        queue, started = self._running_transactions, self._loop.time()
        if queue.running >= queue.limit:
            raise overloaded()
        queue.running += 1
        try:
            async with self._batch_budget.place() as fetched, self._turn(len(request.changes), share):
                decision = await self._transactions.run(grant, request)
                fetched.size = sum(map(bytes_fetched, decision.effects))
        finally:
            queue.leave(self._loop.time() - started, self._loop.time())
        with suppress(Overloaded):  # It is too late to refuse.
            share.hold(fetched.size)
        return decision

    async def import_page(
        self, grant: Grant, page: Import, share: Share, attempt: ClientAttempt | None
    ) -> Counts:
        async with self._turn(len(page.records), share):
            return await run_import(self._keys, self._fences, self._clock, grant, page, attempt)

    async def page(self, grant: Grant, listing: Listing, cursor: str, limit: int) -> KeyPage:
        prefixes = grant.narrowed(Role.READ, listing.prefix.encode())
        limit = whole_number("limit", limit, PAGE_KEYS_MAX)
        async with self._page_budget.place() as fetched:
            self.stats.pages += 1
            page = await self._pages.page(listing, prefixes, cursor, limit)
            fetched.size = sum(len(key) + bytes_fetched(reading) for key, reading in page.items)
        return page

    async def delete_page(
        self,
        grant: Grant,
        listing: Listing,
        cursor: str,
        limit: int,
        consistency: Consistency = STRICT,
        attempt: ClientAttempt | None = None,
    ) -> tuple[int, str | None]:
        """Returns how many keys were deleted, and the cursor."""
        prefixes = grant.narrowed(Role.WRITE, listing.prefix.encode())
        quorum = self._keys.checked_quorum(consistency)
        limit = whole_number("limit", limit, BATCH_OPERATIONS_MAX)
        self.stats.pages += 1
        items, following = await self._pages.page(listing, prefixes, cursor, limit)
        async with self._large.turn(len(items), 0):
            await all_written([self._keys.write(key, quorum, (), None, attempt) for key, _ in items])
        return len(items), following

    def watch(
        self, grant: Grant, prefix: str, cursor: str = "", *, initial: bool = False, heartbeat_s: float
    ) -> AsyncGenerator[Update, None]:
        if "\0" in prefix:  # At its end, that would make it stand for one key.
            raise BadRequest("a prefix cannot contain a zero byte, as no key does")
        prefixes = grant.narrowed(Role.READ, prefix.encode())
        self._keys.require_level(2, "watching waits")
        place = cursors.parse(cursor, self._membership.topology.cluster_id) if cursor else None
        return self._watches.updates(prefixes, place, initial=initial, heartbeat_s=heartbeat_s)

    def watch_key(self, grant: Grant, text: str, *, heartbeat_s: float) -> AsyncGenerator[Update, None]:
        key = self._keys.checked_key(grant, text, Role.READ)
        self._keys.require_level(2, "watching waits")
        return self._watches.updates(
            (key + b"\0",), None, initial=False, heartbeat_s=heartbeat_s, is_brief=True
        )

    @property
    def takes_watches(self) -> bool:
        """False once the node has begun to stop."""
        return not self._watches.is_closed

    def cursor_text(self, cursor: Cursor) -> bytes:
        return cursors.text_of(cursor, self._membership.topology.cluster_id)

    def _lane_of(self, request: Request) -> tuple[SmallRequests | None, FetchBudget | None]:
        """The queue that admits it, unless it is large, and the budget for the values that it fetches."""
        if isinstance(request, Get):
            return self._reads, self._read_budget
        fetches = isinstance(request, Apply) and request.change.returns_the_value
        queue = self._writes if _bytes_sent(request) <= SMALL_BYTES_MAX else None
        return queue, self._change_budget if fetches else None

    def _start_small(
        self,
        grant: Grant,
        request: Request,
        queue: SmallRequests,
        budget: FetchBudget | None,
        on_done: Callable[[Outcome], None],
        allowance: Allowance | None = None,
    ) -> None:
        """For a request that has its place in `budget`."""
        try:
            if queue.running >= queue.limit:
                raise overloaded()
            operation = self._keys.start(grant, request, allowance)
        except BaseException:
            if budget:
                budget.leave(0)
            raise
        queue.running += 1
        operation.on_done = partial(self._end_small, queue, budget, self._loop.time(), on_done)

    def _end_small(
        self,
        queue: SmallRequests,
        budget: FetchBudget | None,
        started: float,
        on_done: Callable[[Outcome], None],
        outcome: Outcome,
    ) -> None:
        now = self._loop.time()
        queue.leave(now - started, now)
        if budget:
            budget.leave(bytes_fetched(outcome))
        on_done(outcome)

    @asynccontextmanager
    async def _turn(self, operations: int, share: Share) -> AsyncIterator[None]:
        """For a request of many operations, whose body `share` holds."""
        async with self._large.turn(operations, share.held_bytes):
            share.hold(operations * OPERATION_BYTES)
            yield


def _bytes_sent(request: Request) -> int:
    if isinstance(request, Put):
        return len(request.value)
    return request.change.bytes_sent if isinstance(request, Apply) else 0
