"""Quorum reads, and the repair of the stale owners that they meet."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter

from msgspec import Struct

from cluster.placement.ring import NodeId
from cluster.ports import Entry
from cluster.rpc.peers import ignore_reply
from kvstore.model.encoding import decode, merge_encoded
from kvstore.model.problems import TooLarge
from kvstore.model.versions import Clock, Dot, Version
from kvstore.requests.coordinator import Operation
from kvstore.requests.quorum import Quorum
from kvstore.requests.replica import READ, READ_HINTS, STORE
from kvstore.requests.rounds import Answers, Audience, Links, Round
from kvstore.stats import Stats

_DOT_OF = attrgetter("dot")


class Reading(Struct, gc=False):
    clock: Clock
    versions: list[Version]  # Empty means that the key is absent.
    strict: bool

    @property
    def dots(self) -> Iterable[Dot]:
        return map(_DOT_OF, self.versions)


@dataclass(slots=True)
class Allowance:
    """How many more bytes a set of reads may bring into memory."""

    bytes_left: int


class Read(Operation[Reading]):
    __slots__ = ("allowance",)

    def __init__(self, key: bytes, quorum: Quorum, allowance: Allowance | None = None) -> None:
        Operation.__init__(self, key, quorum)
        self.allowance = allowance


class Reader:
    def __init__(self, links: Links, stats: Stats, now_ms: Callable[[], int]) -> None:
        self._links = links
        self._stats = stats
        self._now_ms = now_ms

    async def serve(self, audience: Audience, reads: list[Read]) -> None:
        positions = [read.position for read in reads]
        answers = await Round(self._links, audience, (READ, READ_HINTS), positions).run()
        records, *others = *answers.owners.values(), *answers.stand_ins.values()
        if any(other != records for other in others):
            records = [_merged(copies) for copies in zip(records, *others, strict=False)]
            self._repair(audience, answers, positions, records)
        now_ms, strict = self._now_ms(), not answers.stand_ins
        for read, data in zip(reads, records, strict=False):
            record = decode(data)
            versions = record.visible(now_ms)
            if read.allowance:
                for version in versions:
                    read.allowance.bytes_left -= len(version.value)
                if read.allowance.bytes_left < 0:
                    continue
            if strict or self._stand_ins_suffice(versions):
                read.conclude(Reading(record.clock, versions, strict))
            else:
                read.quorum = read.quorum._replace(strict=True)
        for read in reads:
            if read.allowance and read.allowance.bytes_left < 0 and not read.outcome.done():
                read.conclude(TooLarge("the batch's values pass its size limit; read this key in another"))

    def _stand_ins_suffice(self, versions: list[Version]) -> bool:
        """A stand-in's "absent" says nothing, so only the owners can show that a key is absent."""
        return bool(versions)

    def _repair(
        self, audience: Audience, answers: Answers, positions: list[bytes], records: list[bytes | None]
    ) -> None:
        repairs: dict[NodeId, list[Entry]] = defaultdict(list)
        for owner, copies in answers.owners.items():
            for position, record, copy in zip(positions, records, copies, strict=False):
                if record and record != copy:
                    repairs[owner].append((position, record))
        for owner, entries in repairs.items():
            self._stats.read_repairs += len(entries)
            self._links.peers.call(owner, STORE, (entries,), ignore_reply, audience.placement.topology.epoch)


def _merged(copies: tuple[bytes | None, ...]) -> bytes | None:
    present = [copy for copy in copies if copy]
    return reduce(merge_encoded, present) if present else None
