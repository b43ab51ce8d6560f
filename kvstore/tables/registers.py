"""The operations on hidden keys that tables are built from."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from cluster.membership.mesh import Mesh
from cluster.moves.pacing import Pacer
from kvstore.atomic.operation import Atomic
from kvstore.atomic.reads import LinearizableReader
from kvstore.atomic.routing import AtomicRouter
from kvstore.listing.by_key import Range, SortedLister
from kvstore.model.attempts import ClientAttempt
from kvstore.model.changes import Change, Effect, new_version
from kvstore.model.encoding import decode
from kvstore.model.problems import Problem, time_unknown
from kvstore.model.stats import Stats
from kvstore.model.versions import Record, Version
from kvstore.replication.quorum import LINEARIZABLE
from kvstore.replication.reads import Read
from kvstore.replication.room import RoomCheck
from kvstore.replication.stamping import Writer
from kvstore.replication.writes import Write, all_written

READ_BYTES = 4 << 20

Values = dict[bytes, list[Version]]  # By key, in the order of the keys.


@dataclass(frozen=True, slots=True)
class Registers:
    """Every read is linearizable on each key. A method raises the `Problem` that it meets."""

    mesh: Mesh
    reader: LinearizableReader
    lister: SortedLister
    router: AtomicRouter
    writer: Writer
    check_room: RoomCheck
    stats: Stats
    rng: Random
    timeout_s: float
    pacer: Pacer  # For exports and the builds of indexes.

    def deadline(self) -> float:
        return self.mesh.loop.time() + self.timeout_s

    def now_ms(self) -> int:
        if not self.mesh.clock.known:
            raise time_unknown()
        return self.mesh.clock.now_ms()

    def start_read(self, key: bytes) -> Read:
        read = Read(key, LINEARIZABLE, self.deadline())
        read.allowance = None
        self.reader.submit(read)
        return read

    async def read_first(self, keys: Sequence[bytes]) -> Values:
        """Read the keys as far as their values fit. The first always does."""
        outcomes, values = await self.reader.read_some(list(keys), self.deadline(), READ_BYTES), {}
        for key in keys:
            if (outcome := outcomes.get(key)) is None:
                break
            if isinstance(outcome, Problem):
                raise outcome.copy()
            values[key] = outcome.versions
        return values

    async def scan(self, keys: Range, wanted: int, cell: int | None = None) -> tuple[Values, bytes | None]:
        """The next keys that may have a value, and the edge from which to go on, if there may be more."""
        records, edge = await self.lister.stretch(keys, wanted, values=True, cell=cell, agreed=True)
        agreed = {key: decode(data) for key, data in records.items() if data}
        settled = {key: list(record.versions) for key, record in agreed.items() if is_settled(record)}
        settled |= await self.read_first([key for key in records if key not in settled])
        values: Values = {}
        for key in records:
            if key not in settled:
                return values, keys.edge_before(key)
            values[key] = settled[key]
        return values, edge

    async def apply(self, key: bytes, change: Change) -> Effect:
        operation = Atomic(key, LINEARIZABLE, self.deadline(), change)
        self.router.start(operation)
        return await operation.result()

    async def store_rows(self, rows: Sequence[bytes]) -> None:
        for row in rows:
            self.check_room(row, LINEARIZABLE)
        version = new_version(b"", self.mesh.clock.now_ms())
        await all_written([self.start_write(row, [version]) for row in rows])

    async def remove_rows(self, rows: Sequence[bytes]) -> None:
        """A failure costs nothing but space, since each query checks the rows that it meets."""
        for write in [self.start_write(row, []) for row in rows]:
            await write.ended()

    def start_write(self, key: bytes, versions: list[Version], attempt: ClientAttempt | None = None) -> Write:
        write = Write(key, LINEARIZABLE, self.deadline(), versions, None)
        write.attempt = attempt
        self.writer.start(write)
        return write


def is_settled(record: Record) -> bool:
    """Whether a record on which a majority agrees is what a read would return."""
    is_lasting = not any(version.expires_ms for version in record.versions)
    return is_lasting and not record.may_be_outdated
