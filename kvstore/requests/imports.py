"""Stores exported records, with their siblings and their times."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec

from kvstore.model.attempts import ClientAttempt
from kvstore.model.grants import Grant, Role
from kvstore.model.limits import BATCH_OPERATIONS_MAX, SIBLINGS_MAX
from kvstore.model.problems import BadRequest, Problem, TooLarge
from kvstore.model.versions import Clock, Version
from kvstore.requests.quorum import STRICT
from kvstore.requests.service import Service

PARTITIONS_ALLOWED_FOR = 4  # Each side of a partition can fill a key, and an export keeps the union.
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
    siblings: Annotated[
        list[Sibling], msgspec.Meta(min_length=1, max_length=SIBLINGS_MAX * PARTITIONS_ALLOWED_FOR)
    ]


class Import(msgspec.Struct, forbid_unknown_fields=True):
    records: list[Imported]
    overwrite: bool = False


class Counts(msgspec.Struct):
    imported: int
    skipped: int
    expired: int


async def run_import(
    service: Service, grant: Grant, request: Import, attempt: ClientAttempt | None = None
) -> Counts:
    """A record that is refused fails the request, with its `index`, before anything is written."""
    if len(request.records) > BATCH_OPERATIONS_MAX:
        raise TooLarge(f"send at most {BATCH_OPERATIONS_MAX} records at a time")
    records = _checked(service, grant, request.records)
    keys = [key for key, versions in records.items() if versions]
    seen = dict.fromkeys(keys) if request.overwrite else await _absent(service, grant, keys)
    for write in [service.restore(grant, key, records[key], STRICT, seen[key], attempt) for key in seen]:
        await write.result()
    return Counts(imported=len(seen), skipped=len(keys) - len(seen), expired=len(records) - len(keys))


def _checked(service: Service, grant: Grant, records: list[Imported]) -> dict[str, list[Version]]:
    checked: dict[str, list[Version]] = {}
    for index, record in enumerate(records):
        try:
            service.key(grant, record.key, Role.WRITE)
            if record.key in checked:
                raise BadRequest("the key appears twice")
            versions = [_version(service, sibling) for sibling in record.siblings]
            checked[record.key] = [version for version in versions if not service.has_expired(version)]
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
    for first in range(0, len(keys), EXISTENCE_CHECKS_AT_ONCE):
        part = keys[first : first + EXISTENCE_CHECKS_AT_ONCE]
        for key, read in [(key, service.get(grant, key, STRICT)) for key in part]:
            reading = await read.result()
            if not reading.versions:
                absent[key] = reading.clock
    return absent


def _ms(moment: datetime) -> int:
    if moment.year > 9000:
        raise BadRequest("a time must be before the year 9000")
    return max(1, (moment - EPOCH) // timedelta(milliseconds=1))
