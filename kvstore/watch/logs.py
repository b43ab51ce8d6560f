"""Serves this node's change log. Only synced entries are given out, or a crash could reuse their offsets."""

import asyncio
from contextlib import suppress
from typing import Annotated

from msgspec import Meta

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.rpc.methods import Message, Method
from kvstore.storage.records import Records

WAIT_S = 3.0
REPLY_KEYS = 500
SCAN_KEYS = 20_000

Offset = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


class Since(Message):
    offset: Offset | None  # None only asks where the log ends.
    prefixes: tuple[bytes, ...] = (b"",)  # One that ends in a zero byte stands for one key.


class Changes(Message):
    keys: list[bytes]
    offset: int
    is_end: bool = True
    is_gap: bool = False  # Whether entries after the offset that was asked for are gone.


READ_LOG = Method("read_log", Since, Changes, vouches=True, durable=True, timeout_s=1)
AWAIT_LOG = Method("await_log", Since, Changes, vouches=True, durable=True, waits=True, timeout_s=WAIT_S + 2)


class LogServer:
    def __init__(self, mesh: Mesh, records: Records) -> None:
        self._membership, self._records = mesh.membership, records
        mesh.peers.serve(READ_LOG, self._read)
        mesh.peers.serve_slowly(AWAIT_LOG, self._await)

    async def _await(self, since: Since) -> Changes:
        if (changes := self._read(since)).offset != since.offset:
            return changes
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_S):
                await self._records.changes.grown()
        return self._read(since)

    def _read(self, since: Since) -> Changes:
        if self._membership.topology.level < 2:
            raise CallFailed(Reason.BUSY, "it keeps no change log yet")
        self._records.check_vouched([])
        log = self._records.changes
        if since.offset is None or self._is_gone(offset := max(since.offset, log.origin)):
            return Changes([], log.end, is_gap=True)
        keys: dict[bytes, None] = {}
        scanned = 0
        for end, changed in log.after(offset):
            if len(keys) >= REPLY_KEYS or scanned >= SCAN_KEYS:
                return Changes(list(keys), offset, is_end=False)
            keys.update((key, None) for key in changed if (key + b"\0").startswith(since.prefixes))
            offset, scanned = end, scanned + len(changed) + 4
        if offset == since.offset and offset > log.end:  # The directory was put back from a snapshot.
            return Changes([], log.end, is_gap=True)
        return Changes(list(keys), offset)

    def _is_gone(self, offset: int) -> bool:
        return offset < self._records.changes.floor
