"""Stores exported records, with their siblings and their times."""

from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec

from kvstore.model.attempts import ClientAttempt
from kvstore.model.grants import Grant, Role
from kvstore.model.problems import BadRequest, Problem, TooLarge
from kvstore.model.versions import Clock, Version
from kvstore.replication.quorum import STRICT
from kvstore.replication.reads import Allowance
from kvstore.replication.writes import all_written
from kvstore.service.fences import Fences, Source
from kvstore.service.service import Service

BYTES_AT_ONCE = 4 << 20  # Writes that start together share one time-out, and the room on the links.
LOCK_PREFIX = "locks/"
EXISTENCE_CHECKS_AT_ONCE = 100
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_Moment = Annotated[datetime, msgspec.Meta(tz=True)]


class Sibling(msgspec.Struct, forbid_unknown_fields=True):
    value: bytes
    content_type: str | None = None
    content_encoding: str | None = None
    written_at: _Moment | None = None
    expires_at: _Moment | None = None


class Imported(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    siblings: Annotated[list[Sibling], msgspec.Meta(min_length=1)]


class Import(msgspec.Struct, forbid_unknown_fields=True):
    records: list[Imported]
    overwrite: bool = False
    source: Source | None = None


class Counts(msgspec.Struct):
    imported: int
    skipped: int
    expired: int


async def run_import(
    service: Service, fences: Fences, grant: Grant, request: Import, attempt: ClientAttempt | None = None
) -> Counts:
    """A record that is refused fails the request, with its `index`, before anything is written."""
    service.check_ready()
    records = _checked(service, grant, request.records)
    if request.source or any(map(_was_exported, request.records)):
        await fences.raise_above(request.source or Source(), grant)
    keys = [key for key, versions in records.items() if versions]
    seen = dict.fromkeys(keys) if request.overwrite else await _absent(service, grant, keys)
    for part in _parts({key: records[key] for key in seen}):
        await all_written(
            [service.restore(grant, key, records[key], STRICT, seen[key], attempt) for key in part]
        )
    return Counts(imported=len(seen), skipped=len(keys) - len(seen), expired=len(records) - len(keys))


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


def _checked(service: Service, grant: Grant, records: list[Imported]) -> dict[str, list[Version]]:
    checked: dict[str, list[Version]] = {}
    for index, record in enumerate(records):
        try:
            service.key(grant, record.key, Role.WRITE)
            if record.key in checked:
                raise BadRequest("the key appears twice")
            versions = [_version(service, sibling) for sibling in record.siblings]
            live = [version for version in versions if not service.has_expired(version)]
            checked[record.key] = [] if _is_lock(record) else live
        except Problem as problem:
            problem.facts["index"] = index
            raise
    return checked


def _version(service: Service, sibling: Sibling) -> Version:
    version = service.version(sibling.value, sibling.content_type or "", sibling.content_encoding or "")
    written_ms = _ms(sibling.written_at) if sibling.written_at else version.written_ms
    return Version(*version[:5], written_ms, _ms(sibling.expires_at) if sibling.expires_at else 0)


async def _absent(service: Service, grant: Grant, keys: list[str]) -> dict[str, Clock | None]:
    """Each with its context, so that a client's write in the meantime survives the import."""
    absent: dict[str, Clock | None] = {}
    unread = deque(keys)
    while unread:
        part = [unread.popleft() for _ in range(min(len(unread), EXISTENCE_CHECKS_AT_ONCE))]
        allowance = Allowance(BYTES_AT_ONCE)
        # The first has no limit, so that each turn gets further.
        reads = [service.get(grant, key, STRICT, allowance if at else None) for at, key in enumerate(part)]
        for key, read in zip(part, reads, strict=True):
            try:
                reading = await read.result()
            except TooLarge:
                unread.append(key)
                continue
            if not reading.versions:
                absent[key] = reading.clock
    return absent


def _ms(moment: datetime) -> int:
    if moment.year > 9000:
        raise BadRequest("a time must be before the year 9000")
    return max(1, (moment - EPOCH) // timedelta(milliseconds=1))
