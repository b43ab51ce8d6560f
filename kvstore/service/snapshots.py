"""Checks the grant of a request for snapshots, and runs it."""

from contextlib import nullcontext, suppress
from typing import Annotated

import msgspec

from kvstore.listing.pages import KeyPage, Listing, cursor_bytes, cursor_text, damaged_cursor
from kvstore.model.attempts import ClientAttempt
from kvstore.model.grants import Grant, Role
from kvstore.model.limits import KEY_BYTES_MAX, SNAPSHOT_NAME, TABLE_NAME
from kvstore.model.problems import BadRequest, CursorExpired, Problem, SnapshotNotFound
from kvstore.replication.reads import Reading
from kvstore.service.admission import Admission
from kvstore.service.fields import stated
from kvstore.service.keys import Keys
from kvstore.service.requests import bytes_fetched, bytes_in
from kvstore.snapshots import pages
from kvstore.snapshots.keeping import Holding
from kvstore.snapshots.parts import Snapshots
from kvstore.snapshots.reading import SnapshotReader
from kvstore.snapshots.restoring import Changes, Place, RestoreStep, Scope
from kvstore.snapshots.schedule import Schedule
from kvstore.snapshots.snapshot import TEMPORARY_MARK, Kind, Snapshot, checked_name
from kvstore.tables.data.schema import Table
from kvstore.tables.parts import Tables
from kvstore.tables.requests import Page, PageRequest

SnapshotName = Annotated[str, stated(pattern=f"^{SNAPSHOT_NAME}$")]
_TableName = Annotated[str, msgspec.Meta(pattern=f"^{TABLE_NAME}$(?!\\n)")]


class Restore(msgspec.Struct, forbid_unknown_fields=True):
    """One step of a restore of a `prefix`, a `table` or `all`. Send it again with each answer's `cursor`."""

    name: SnapshotName
    prefix: str | None = None
    table: _TableName | None = None
    new_name: _TableName | None = msgspec.field(default=None, name="as")
    all: bool = False
    dry_run: bool = False
    cursor: str | None = None

    def scope(self) -> Scope:
        if (self.prefix is not None) + (self.table is not None) + self.all != 1:
            raise BadRequest("a restore needs one of prefix, table and all")
        if self.new_name is not None and self.table in (None, self.new_name):
            raise BadRequest("`as` goes only with a table, and gives it another name")
        if self.prefix is not None and not 0 < len(self.prefix.encode()) <= KEY_BYTES_MAX:
            raise BadRequest(f"a prefix has 1 to {KEY_BYTES_MAX} bytes", "for everything, ask for all")
        return Scope(None if self.prefix is None else self.prefix.encode(), self.table, self.new_name)


class SnapshotService:
    """Its methods raise a `Problem` for whatever they refuse."""

    def __init__(self, snapshots: Snapshots, tables: Tables, keys: Keys, admission: Admission) -> None:
        self._snapshots, self._catalog, self._tables, self._keys = snapshots, snapshots.catalog, tables, keys
        self._admission, self._pacer = admission, tables.registers.pacer

    async def create(self, grant: Grant, name: str | None) -> Snapshot:
        self._admit(grant, Role.ADMIN)
        return await self._snapshots.taker.take(Kind.NAMED, None if name is None else checked_name(name))

    async def drop(self, grant: Grant, name: str) -> None:
        self._admit(grant, Role.ADMIN)
        await self._catalog.forget(await self._catalog.look_up(checked_name(name)))

    async def create_temporary(self, grant: Grant) -> Snapshot:
        self._admit(grant, Role.READ)
        return await self._snapshots.taker.take(Kind.TEMPORARY, reader=grant.identity)

    async def drop_temporary(self, grant: Grant, name: str) -> None:
        """Only the client that asked for it knows its name."""
        if not name.startswith(TEMPORARY_MARK):
            raise BadRequest("that is no temporary snapshot", "an admin deletes it with drop-snapshot")
        await self._catalog.forget((await self._reader(grant, name)).snapshot)

    async def holdings(self, grant: Grant) -> tuple[list[Holding], Schedule | None]:
        self._admit(grant, Role.READ)
        return await self._snapshots.keeper.holdings(), await self._snapshots.scheduler.get()

    async def set_schedule(self, grant: Grant, schedule: Schedule | None) -> None:
        self._admit(grant, Role.ADMIN)
        await self._snapshots.scheduler.set(schedule)

    async def get(self, grant: Grant, name: str, text: str) -> Reading:
        key = self._keys.checked_key(grant, text, Role.READ)
        with await self._admission.page() as ticket:
            reading = await (await self._reader(grant, name)).get(key)
            ticket.fetched_bytes = bytes_fetched(reading)
        return reading

    async def page(
        self, grant: Grant, listing: Listing, prefixes: tuple[bytes, ...], cursor: str, limit: int
    ) -> KeyPage:
        """Without a cursor or the name of a snapshot, it takes one."""
        is_export = listing.is_consistent is None  # Any other listing says whether it wants a snapshot.
        if is_export and cursor:
            await self._pacer.rest()
        with await self._admission.page() as ticket, self._pacer.working() if is_export else nullcontext():
            page = await self._page(grant, listing, prefixes, cursor, limit)
            ticket.fetched_bytes = bytes_in(page)
        return page

    async def _page(
        self, grant: Grant, listing: Listing, prefixes: tuple[bytes, ...], cursor: str, limit: int
    ) -> KeyPage:
        if cursor:
            reader, cursor = await self._reader_at(grant, cursor, listing.snapshot)
        elif listing.snapshot is not None:
            reader = await self._reader(grant, listing.snapshot)
        else:
            reader = SnapshotReader(self._tables.registers.mesh, await self.create_temporary(grant))
        following = None
        try:
            items, following = await pages.pages_of(reader).page(listing, prefixes, cursor, limit)
        finally:
            if not (cursor or following) and listing.snapshot is None:  # Nobody has been told of it.
                with suppress(Problem):
                    await self._catalog.forget(reader.snapshot)
        return KeyPage(items, following and pages.cursor_in(reader.snapshot, following))

    async def tables(self, grant: Grant, name: str, after: str, limit: int) -> list[Table]:
        tables: list[Table] = []
        async for table in pages.tables_in(await self._reader(grant, name), after):
            if grant.allows_table(Role.READ, table.name):
                tables.append(table)
            if len(tables) == limit:
                break
        return tables

    async def items(self, grant: Grant, name: str, request: PageRequest) -> Page:
        grant.check_table(Role.READ, request.table)
        await self._pacer.rest()
        with await self._admission.page() as ticket, self._pacer.working():
            page = await pages.page_of_items(await self._reader(grant, name), request)
            ticket.fetched_bytes = page.scanned_bytes
        return page

    async def restore(
        self, grant: Grant, restore: Restore, attempt: ClientAttempt | None
    ) -> tuple[Changes, str | None]:
        self._admit(grant, Role.ADMIN)
        scope, place = restore.scope(), Place()
        if scope.table:
            grant.check_table(Role.READ, scope.table)
            grant.check_table(Role.WRITE, scope.new_name or scope.table)
        else:
            grant.check(Role.WRITE, scope.prefix or b"")
        if restore.cursor:
            reader, text = await self._reader_at(grant, restore.cursor, restore.name)
            try:
                place = msgspec.msgpack.decode(cursor_bytes(text), type=Place)
            except ValueError:
                raise damaged_cursor() from None
            if place.table and scope.prefix:
                raise damaged_cursor()
        else:
            reader = await self._reader(grant, restore.name)
        step = RestoreStep(self._tables, reader, scope, attempt, restore.dry_run)
        following = await step.run(place)
        place_text = cursor_text(msgspec.msgpack.encode(following)) if following else None
        return step.changes, place_text and pages.cursor_in(reader.snapshot, place_text)

    def _admit(self, grant: Grant, role: Role) -> None:
        grant.require(role)
        self._keys.require_level(3, "snapshots wait")

    async def _reader(self, grant: Grant, name: str) -> SnapshotReader:
        self._admit(grant, Role.READ)
        snapshot = await self._catalog.look_up(checked_name(name, may_be_temporary=True))
        return SnapshotReader(self._tables.registers.mesh, snapshot)

    async def _reader_at(self, grant: Grant, cursor: str, wanted: str | None) -> tuple[SnapshotReader, str]:
        """The reader of the cursor's snapshot, and the rest of the cursor."""
        if pages.SEPARATOR not in cursor:
            raise BadRequest("the cursor is of no snapshot; send it with the parameters of its first page")
        name, snapshot_id, place = pages.parsed_cursor(cursor)
        if wanted not in (None, name):
            raise BadRequest(
                "the cursor is of another snapshot; send it with the parameters of its first page"
            )
        try:
            if (reader := await self._reader(grant, name)).snapshot.id == snapshot_id:
                return reader, place
        except SnapshotNotFound:
            if wanted:
                raise
        raise CursorExpired("the cursor's snapshot has ended", "start again from the first page")
