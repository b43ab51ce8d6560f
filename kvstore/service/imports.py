"""Stores exported records, with their siblings and their times."""

from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec

from cluster.membership.clock import AgreedClock
from kvstore.model.attempts import ClientAttempt
from kvstore.model.grants import Grant, Role
from kvstore.model.key_spaces import LOCK_PREFIX
from kvstore.model.limits import BATCH_OPERATIONS_MAX, IMPORTED_SIBLINGS_MAX
from kvstore.model.problems import BadRequest, Problem, TooLarge, time_unknown
from kvstore.model.versions import Clock, Version
from kvstore.replication.reads import Allowance, Reading
from kvstore.replication.writes import all_written
from kvstore.service.fences import Fences, Source
from kvstore.service.fields import Key, Label, stated
from kvstore.service.keys import Keys
from kvstore.service.requests import STRICT, Get

BYTES_AT_ONCE = 4 << 20  # Writes that start together share one time-out, and the room on the links.
EXISTENCE_CHECKS_AT_ONCE = 100
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_Moment = Annotated[datetime, msgspec.Meta(tz=True)]


class Sibling(msgspec.Struct, forbid_unknown_fields=True):
    """One value of an exported key."""

    value: bytes
    content_type: Label | None = None
    content_encoding: Label | None = None
    written_at: _Moment | None = None
    expires_at: _Moment | None = None


class Imported(msgspec.Struct, forbid_unknown_fields=True):
    """An exported key with all its values."""

    key: Key
    siblings: Annotated[list[Sibling], msgspec.Meta(min_length=1), stated(maxItems=IMPORTED_SIBLINGS_MAX)]


class Import(msgspec.Struct, forbid_unknown_fields=True):
    """A page of records to store. Without `overwrite`, keys that have a value are skipped."""

    records: Annotated[list[Imported], stated(maxItems=BATCH_OPERATIONS_MAX)]
    overwrite: bool = False
    source: Source | None = None


class Counts(msgspec.Struct):
    """What became of the records of an import."""

    imported: int
    skipped: int
    expired: int


async def run_import(
    keys: Keys, fences: Fences, clock: AgreedClock, grant: Grant, page: Import, attempt: ClientAttempt | None
) -> Counts:
    """A record that is refused fails the request, with its `index`, before anything is written."""
    quorum = keys.checked_quorum(STRICT)
    records = _checked(keys, clock, grant, page.records)
    if page.source or any(map(_was_exported, page.records)):
        await fences.raise_above(page.source or Source(), grant)
    live = [key for key, versions in records.items() if versions]
    seen = dict.fromkeys(live) if page.overwrite else await _absent(keys, grant, live)
    for part in _parts({key: records[key] for key in seen}):
        await all_written(
            [
                keys.write(keys.checked_key(grant, it, Role.WRITE), quorum, records[it], seen[it], attempt)
                for it in part
            ]
        )
    return Counts(imported=len(seen), skipped=len(live) - len(seen), expired=len(records) - len(live))


def _parts(records: dict[str, list[Version]]) -> Iterator[list[str]]:
    part: list[str] = []
    part_bytes = 0
    for key, versions in records.items():
        size = sum(len(version.value) for version in versions)
        if part and part_bytes + size > BYTES_AT_ONCE:
            yield part
            part, part_bytes = [], 0
        part.append(key)
        part_bytes += size
    yield part


def _was_exported(record: Imported) -> bool:
    """An export says when each value was written, and a table does not."""
    return any(sibling.written_at for sibling in record.siblings)


def _is_lock(record: Imported) -> bool:
    """Its holder belongs to the time of the export, and would never release this copy."""
    has_deadline = all(sibling.expires_at for sibling in record.siblings)
    return record.key.startswith(LOCK_PREFIX) and has_deadline and _was_exported(record)


def _checked(
    keys: Keys, clock: AgreedClock, grant: Grant, records: list[Imported]
) -> dict[str, list[Version]]:
    checked: dict[str, list[Version]] = {}
    for index, record in enumerate(records):
        try:
            keys.checked_key(grant, record.key, Role.WRITE)
            if record.key in checked:
                raise BadRequest("the key appears twice")
            versions = [_version(keys, sibling) for sibling in record.siblings]
            if not clock.known and any(version.expires_ms for version in versions):
                raise time_unknown()
            live = [version for version in versions if not version.expired(clock.now_ms())]
            checked[record.key] = [] if _is_lock(record) else live
        except Problem as problem:
            problem.facts["index"] = index
            raise
    return checked


def _version(keys: Keys, sibling: Sibling) -> Version:
    expires_ms = _ms(sibling.expires_at) if sibling.expires_at else 0
    version = keys.checked_version(
        sibling.value, sibling.content_type or "", sibling.content_encoding or "", expires_ms
    )
    return version._replace(written_ms=_ms(sibling.written_at)) if sibling.written_at else version


async def _absent(keys: Keys, grant: Grant, candidates: list[str]) -> dict[str, Clock | None]:
    """The candidates that have no value, each with its context, so that a write in between survives."""
    absent: dict[str, Clock | None] = {}
    unread = deque(candidates)
    while unread:
        part = [unread.popleft() for _ in range(min(len(unread), EXISTENCE_CHECKS_AT_ONCE))]
        allowance = Allowance(BYTES_AT_ONCE)
        # The first has no limit, so that each turn gets further.
        reads = [
            keys.start(grant, Get(key, STRICT), allowance if at else None) for at, key in enumerate(part)
        ]
        for key, read in zip(part, reads, strict=True):
            try:
                reading = await read.result()
            except TooLarge:
                unread.append(key)
                continue
            if isinstance(reading, Reading) and not reading.versions:
                absent[key] = reading.clock
    return absent


def _ms(moment: datetime) -> int:
    if moment.year > 9000:
        raise BadRequest("a time must be before the year 9000")
    return max(1, (moment - EPOCH) // timedelta(milliseconds=1))
