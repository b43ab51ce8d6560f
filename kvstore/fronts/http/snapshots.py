"""The routes that take, list, drop, schedule and restore snapshots. Others read them, with `snapshot`."""

from typing import Annotated, TypedDict

import msgspec

from kvstore.fronts.http.admin import logged_command
from kvstore.fronts.http.answers import Encoded, answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.results import timestamp
from kvstore.fronts.http.shapes import Cursor, Time
from kvstore.model.problems import BadRequest
from kvstore.service import Changes, Interval, KeptCount, Schedule, Snapshot
from kvstore.service.fields import stated
from kvstore.service.snapshots import Restore, SnapshotName

END_PARAMETERS = ("snapshot",)


class TakeSnapshot(msgspec.Struct, forbid_unknown_fields=True):
    """Without a name, it is named for its time."""

    name: SnapshotName | None = None


class DropSnapshot(msgspec.Struct, forbid_unknown_fields=True):
    """The snapshot to delete."""

    name: SnapshotName


class SetSchedule(msgspec.Struct, forbid_unknown_fields=True):
    """Either `every_s` and `keep`, or `off`."""

    every_s: Interval | None = None
    keep: KeptCount | None = None
    off: bool = False


class Taken(TypedDict):
    """A snapshot."""

    name: str
    taken_at: Time


class Listed(Taken):
    """A snapshot, and what its members say of it."""

    bytes: Annotated[int, stated("What it alone holds, on the members that answer.")]
    readable: Annotated[bool, stated("Whether those have every part of it.")]


class SnapshotList(TypedDict):
    """The snapshots, the oldest first."""

    snapshots: list[Listed]
    schedule: Schedule | None


class Dropped(TypedDict):
    """The snapshot that has been deleted."""

    name: str


class Scheduled(TypedDict):
    """The schedule from now on."""

    schedule: Schedule | None


class Restored(TypedDict):
    """One step of a restore."""

    changes: Changes
    cursor: Cursor


async def list_snapshots(exchange: Exchange) -> Encoded[SnapshotList]:
    exchange.query()
    holdings, schedule = await exchange.service.snapshots.holdings(exchange.grant)
    listed = [Listed(**_taken(it.snapshot), bytes=it.own_bytes, readable=it.is_readable) for it in holdings]
    return answer({"snapshots": listed, "schedule": schedule})


async def begin_temporary(exchange: Exchange) -> Encoded[Taken]:
    exchange.query()
    return answer(_taken(await exchange.service.snapshots.create_temporary(exchange.grant)))


async def end_temporary(exchange: Exchange) -> Encoded[Dropped]:
    name = exchange.query(END_PARAMETERS).get("snapshot", "")
    await exchange.service.snapshots.drop_temporary(exchange.grant, name)
    return answer({"name": name})


async def take(exchange: Exchange) -> Encoded[Taken]:
    name = (await logged_command(exchange, "snapshot", TakeSnapshot)).name
    return answer(_taken(await exchange.service.snapshots.create(exchange.grant, name)))


async def drop(exchange: Exchange) -> Encoded[Dropped]:
    name = (await logged_command(exchange, "drop-snapshot", DropSnapshot)).name
    await exchange.service.snapshots.drop(exchange.grant, name)
    return answer({"name": name})


async def set_schedule(exchange: Exchange) -> Encoded[Scheduled]:
    asked = await logged_command(exchange, "schedule-snapshots", SetSchedule)
    if not (asked.every_s is None) == (asked.keep is None) == asked.off:
        raise BadRequest("a schedule needs either every_s and keep, or off")
    schedule = Schedule(asked.every_s, asked.keep) if asked.every_s and asked.keep else None
    await exchange.service.snapshots.set_schedule(exchange.grant, schedule)
    return answer({"schedule": schedule})


async def restore(exchange: Exchange) -> Encoded[Restored]:
    asked = await logged_command(
        exchange, "restore", Restore, unless=lambda it: it.dry_run or bool(it.cursor)
    )
    changes, cursor = await exchange.service.restore(exchange.grant, asked, exchange.headers.attempt)
    return answer({"changes": changes, "cursor": cursor})


def _taken(snapshot: Snapshot) -> Taken:
    return Taken(name=snapshot.name, taken_at=timestamp(snapshot.taken_ms))
