"""Quorum writes: ask the owners for the highest stamp, stamp once above it, then store.

Stamping again after a conflict would be faster, but can bring a replaced value back.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from random import Random

from msgspec import Struct

from cluster.errors import CallFailed
from cluster.placement.ring import NodeId
from cluster.ports import Entry
from kvstore.model import versions
from kvstore.model.encoding import encode
from kvstore.model.problems import QuorumFailed, TooManySiblings
from kvstore.model.versions import Clock, Dot, Record, Version
from kvstore.requests.coordinator import Operation
from kvstore.requests.quorum import Quorum
from kvstore.requests.replica import (
    MINT,
    STAMP,
    STAMP_HINTS,
    STORE,
    STORE_HINTS,
    Minted,
    Replica,
    Stamps,
    Update,
)
from kvstore.requests.rounds import Answers, Audience, Links, Round
from kvstore.settings import SIBLINGS_MAX
from kvstore.stats import Stats
from kvstore.storage.hints import Hints


class Written(Struct, gc=False):
    clock: Clock  # What the writer had seen, and this write.
    dots: list[Dot]
    strict: bool


class Write(Operation[Written]):
    """Puts `versions` in place of what `seen` covers, or of everything if that is None.

    No version makes it a delete. Only an import has several.
    """

    __slots__ = ("cancelled", "clock", "dots", "record", "seen", "strict", "versions")

    def __init__(self, key: bytes, quorum: Quorum, versions: Sequence[Version], seen: Clock | None) -> None:
        Operation.__init__(self, key, quorum, sum([len(version.value) for version in versions]))
        self.versions = versions
        self.seen = seen
        self.strict = True
        self.cancelled: tuple[int, ...] = ()
        self.record: bytes | None = None  # Once set it never changes, even if the ring does.
        if seen is not None and not versions:
            self.settle(seen, [], encode(Record(seen)))

    def settle(self, clock: Clock, dots: list[Dot], record: bytes) -> None:
        self.clock, self.dots, self.record = clock, dots, record


class Writer:
    def __init__(
        self, links: Links, replica: Replica, hints: Hints, stamps: Stamps, stats: Stats, rng: Random
    ) -> None:
        self._links = links
        self._replica = replica
        self._hints = hints
        self._stamps = stamps
        self._stats = stats
        self._rng = rng
        # Not the replica's actor, whose clock entries would then cover overwrites that it never held.
        self._actor = rng.getrandbits(63)

    async def serve(self, audience: Audience, writes: list[Write]) -> None:
        if unstamped := [write for write in writes if write.record is None]:
            await self._stamp(audience, unstamped)
        entries = [(write.position, write.record) for write in writes if write.record]
        if not entries:
            return
        on_missed = partial(self._keep_hints, entries)
        answers = await Round(self._links, audience, (STORE, STORE_HINTS), entries, on_missed).run()
        for write in writes:
            if write.record:
                write.conclude(Written(write.clock, write.dots, write.strict and not answers.stand_ins))

    async def _stamp(self, audience: Audience, writes: list[Write]) -> None:
        answers = await Round(self._links, audience, (STAMP, STAMP_HINTS), [w.position for w in writes]).run()
        highest = self._highest(answers)
        stamp = self._stamps.above(highest, len(writes))
        updates = []
        for write in writes:
            write.strict = not answers.stand_ins
            if len(write.versions) > 1:
                self._stamp_siblings(write, highest)
            elif write.seen is None:
                record = versions.overwritten(
                    (stamp, self._actor), write.versions[0] if write.versions else None
                )
                write.settle(record.clock, [], encode(record))
                stamp += 1
            else:
                updates.append(write)
        if updates:
            await self._mint(audience, answers, updates, highest)

    def _highest(self, answers: Answers) -> int:
        return int(max([0, *answers.owners.values(), *answers.stand_ins.values()]))

    def _stamp_siblings(self, write: Write, highest: int) -> None:
        """An actor that is used once has no earlier dots to vouch for."""
        actor = self._rng.getrandbits(63)
        stamp = self._stamps.above(
            max(highest, write.seen.highest if write.seen else 0), len(write.versions) + 1
        )
        siblings = tuple(v._replace(dot=(stamp + index, actor)) for index, v in enumerate(write.versions, 1))
        clock = (write.seen or Clock((stamp, actor))).join(Clock(vector=(siblings[-1].dot,)))
        write.settle(clock, [version.dot for version in siblings], encode(Record(clock, (), siblings)))

    async def _mint(self, audience: Audience, answers: Answers, writes: list[Write], highest: int) -> None:
        """Have a node that has just answered give these writes their dots."""
        links, epoch = self._links, audience.placement.topology.epoch
        for tries, node in enumerate((*answers.owners, *answers.stand_ins, None), 1):
            attempt = self._rng.getrandbits(63) + 1
            updates = [Update(w.position, w.seen or Clock(), w.versions[0], w.cancelled) for w in writes]
            left_s = audience.deadline - links.loop.time()
            if left_s <= 0:
                break
            # Only an owner can hold a key to the sibling limit, so the last one may take its time.
            method = replace(MINT, timeout_s=left_s) if tries == len(answers.owners) else MINT
            try:
                if node is None:
                    results = self._replica.mint(updates, highest, attempt, as_owner=False)
                else:
                    is_owner = node in answers.owners
                    results = await links.peers.ask(
                        node, method, updates, highest, attempt, is_owner, epoch=epoch
                    )
            except CallFailed:
                # It may yet be minted there, perhaps after this write has been replaced.
                for write in writes:
                    write.cancelled += (attempt,)
                continue
            for write, result in zip(writes, results, strict=False):
                self._take_dot(write, result and Minted(*result))
            return
        for write in writes:
            write.conclude(
                QuorumFailed("no owner took the write in time; try again, it may still take effect")
            )

    def _take_dot(self, write: Write, minted: Minted | None) -> None:
        if minted:
            write.settle((write.seen or Clock()).join(Clock(dots=(minted.dot,))), [minted.dot], minted.record)
        else:
            write.conclude(
                TooManySiblings(
                    f"the key is at its limit of {SIBLINGS_MAX} siblings or of their total size; "
                    "read it, merge them, and write the result with that context"
                )
            )

    def _keep_hints(self, entries: list[Entry], owner: NodeId) -> None:
        if self._links.membership.belongs:
            try:
                self._hints.add(entries, [owner])
            except CallFailed:
                self._stats.hints_dropped += len(entries)  # Anti-entropy will bring them instead.
