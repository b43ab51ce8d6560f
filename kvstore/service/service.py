"""Everything that a client can do. Each request is admitted here, and only then checked and started."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import suppress
from functools import partial

from cluster.membership.mesh import Mesh
from kvstore.listing.pages import KeyPage, Listing, Pages
from kvstore.model.attempts import ClientAttempt
from kvstore.model.grants import Grant, Role
from kvstore.model.limits import BATCH_OPERATIONS_MAX, PAGE_KEYS_MAX, whole_number
from kvstore.model.problems import BadRequest, NotReady, Overloaded, Problem, overloaded
from kvstore.model.settings import Settings
from kvstore.model.stats import Stats
from kvstore.replication.reads import Allowance
from kvstore.replication.writes import all_written
from kvstore.service.admission import Admission
from kvstore.service.batches import run_batch
from kvstore.service.cluster import ClusterService
from kvstore.service.fences import Fences
from kvstore.service.imports import Counts, Import, run_import
from kvstore.service.keys import Keys
from kvstore.service.lanes import Lane, Ticket
from kvstore.service.load import Share
from kvstore.service.requests import (
    STRICT,
    Consistency,
    Get,
    Outcome,
    Request,
    Result,
    Transact,
    bytes_fetched,
    bytes_in,
)
from kvstore.service.snapshots import Restore, SnapshotService
from kvstore.service.tables import TableService
from kvstore.service.transactions import Transactions
from kvstore.snapshots.pages import SEPARATOR
from kvstore.snapshots.parts import Snapshots
from kvstore.snapshots.restoring import Changes
from kvstore.tables.parts import Tables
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
        tables: Tables,
        snapshots: Snapshots,
        pages: Pages,
        watches: Watches,
        fences: Fences,
        cluster: ClusterService,
        is_behind: Callable[[], bool],
        settings: Settings,
        stats: Stats,
    ) -> None:
        """`is_behind` says whether the disk or the links have a backlog, which large requests wait out."""
        self._membership, self._clock = mesh.membership, mesh.clock
        self._keys, self._pages, self._watches, self._fences = keys, pages, watches, fences
        self._transactions = transactions
        self.admission = admission = Admission(mesh, settings.request_timeout_s, is_behind)
        self.cluster, self.stats, self.load = cluster, stats, admission.load
        self.value_bytes_max = settings.value_bytes_max
        self.check_key, self.context, self.read_own_copy = keys.checked_key, keys.context, keys.read_own_copy
        self.export_source = fences.source
        self.check_room_for = admission.check_room_for
        self.tables = TableService(tables, keys, admission)
        self.snapshots = SnapshotService(snapshots, tables, keys, admission)

    def start(self, grant: Grant, request: Request, on_done: Callable[[Outcome], None]) -> None:
        """Run a request in its turn, without a task. `on_done` runs later."""
        lane, work = self.admission.lane_and_work(request)
        if ticket := lane.enter(work):
            self._start(ticket, grant, request, on_done)
        else:
            self._check_key_of(grant, request)
            lane.wait(work, partial(self._start_in_turn, lane, work, grant, request, on_done))

    def try_start(
        self, grant: Grant, request: Request, on_done: Callable[[Outcome], None], allowance: Allowance | None
    ) -> Lane | None:
        """As `start`, for a front that keeps its requests. If there is no room, it returns where to wait."""
        lane, work = self.admission.lane_and_work(request)
        if not (ticket := lane.enter(work)):
            return lane
        self._start(ticket, grant, request, on_done, allowance)
        return None

    async def run(self, grant: Grant, request: Request) -> Result:
        self._check_key_of(grant, request)
        lane, work = self.admission.lane_and_work(request)
        with await lane.turn(work) as ticket:
            result = await self._keys.start(grant, request).result()
            ticket.fetched_bytes = bytes_fetched(result)
        return result

    async def batch(
        self, grant: Grant, count: int, requests: Iterable[Request | Problem], share: Share
    ) -> list[Outcome]:
        """The outcome of each request. One that a front could not understand is given as its problem.

        `requests` is read only in the batch's turn, so that one which is refused costs little.
        """
        self._keys.check_ready()
        with await self.admission.batch(count, share) as ticket:
            outcomes = await run_batch(self._keys, grant, list(requests), share, self.value_bytes_max)
            ticket.fetched_bytes = sum(map(bytes_fetched, outcomes))
        return outcomes

    async def transact(self, grant: Grant, request: Transact, share: Share) -> Decision:
        self._keys.check_ready()
        writes = any(not change.is_read_only for _, change in request.changes)
        turn = self.admission.transaction if writes else self.admission.batch
        with await turn(len(request.changes), share) as ticket:
            decision = await self._transactions.run(grant, request)
            ticket.fetched_bytes = sum(map(bytes_fetched, decision.effects))
        with suppress(Overloaded):  # It is too late to refuse.
            share.hold(ticket.fetched_bytes)
        return decision

    async def import_page(
        self, grant: Grant, page: Import, share: Share, attempt: ClientAttempt | None
    ) -> Counts:
        with await self.admission.batch(len(page.records), share):
            return await run_import(self._keys, self._fences, self._clock, grant, page, attempt)

    async def page(self, grant: Grant, listing: Listing, cursor: str, limit: int) -> KeyPage:
        prefixes = grant.narrowed(Role.READ, listing.prefix.encode())
        limit = whole_number("limit", limit, PAGE_KEYS_MAX)
        self.stats.pages += 1
        if self._is_of_a_snapshot(listing, cursor):
            return await self.snapshots.page(grant, listing, prefixes, cursor, limit)
        with await self.admission.page() as ticket:
            page = await self._pages.page(listing, prefixes, cursor, limit)
            ticket.fetched_bytes = bytes_in(page)
        return page

    async def restore(
        self, grant: Grant, restore: Restore, attempt: ClientAttempt | None
    ) -> tuple[Changes, str | None]:
        with await self.admission.bulk(BATCH_OPERATIONS_MAX // 2):
            return await self.snapshots.restore(grant, restore, attempt)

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
        with await self.admission.bulk(len(items)):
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

    def _is_of_a_snapshot(self, listing: Listing, cursor: str) -> bool:
        if listing.is_consistent or listing.snapshot is not None or SEPARATOR in cursor:
            return True
        return listing.is_consistent is None and not cursor and self._membership.topology.level >= 3

    def _check_key_of(self, grant: Grant, request: Request) -> None:
        """So that a request which its grant refuses takes no place in a queue."""
        self._keys.checked_key(grant, request.key, Role.READ if isinstance(request, Get) else Role.WRITE)

    def _start_in_turn(
        self,
        lane: Lane,
        work: int,
        grant: Grant,
        request: Request,
        on_done: Callable[[Outcome], None],
        is_in_time: bool,
    ) -> None:
        if not (is_in_time and (ticket := lane.enter(work))):
            on_done(overloaded())
            return
        try:
            self._start(ticket, grant, request, on_done)
        except Problem as problem:
            on_done(problem.with_traceback(None))
        except Exception:
            on_done(NotReady("the node failed; try another"))
            raise

    def _start(
        self,
        ticket: Ticket,
        grant: Grant,
        request: Request,
        on_done: Callable[[Outcome], None],
        allowance: Allowance | None = None,
    ) -> None:
        try:
            self._keys.start(grant, request, allowance).on_done = partial(_end, ticket, on_done)
        except BaseException:
            ticket.lane.leave(ticket, has_failed=True)
            raise


def _end(ticket: Ticket, on_done: Callable[[Outcome], None], outcome: Outcome) -> None:
    ticket.fetched_bytes = bytes_fetched(outcome)
    ticket.lane.leave(ticket, has_failed=isinstance(outcome, Problem))
    on_done(outcome)
