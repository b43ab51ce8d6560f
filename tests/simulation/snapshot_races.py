"""Orders of events around a snapshot that chance would almost never make, as in `races.py`."""

import asyncio
from contextlib import suppress

from cluster.errors import ClusterError
from kvstore.model.changes import Look
from kvstore.model.problems import Problem
from kvstore.snapshots.taking import READY_GRACE_S

SNAPSHOT_RACES = [
    "cut_that_comes_late",
    "cut_that_comes_after_the_pause",
    "cut_that_comes_again",
    "snapshot_beside_a_stale_owner",
    "snapshot_at_a_lone_owner",
    "snapshot_beside_damage",
    "snapshot_of_open_changes",
    "snapshot_of_late_commits",
    "snapshot_during_a_move",
    "snapshot_overtaken_by_a_move",
    "keeper_that_cannot_merge",
    "deadline_after_a_snapshot",
]
HEALING = (b"deliver", b"root", b"\xa4sums")
OF_THE_CATALOG = b"\x0420"  # The start of the key of a snapshot that is named for its time.


class SnapshotRaces:
    """A part of `Races`."""

    async def cut_that_comes_late(self, _, late, *__):
        self._delay_frames(b"snapshot_cut", [late], 0.12)
        await self._snapshots.take_under_load(self._other_than(late))

    async def cut_that_comes_after_the_pause(self, _, *owners):
        self._delay_frames(b"snapshot_cut", owners[:2], 1.3)
        await self._snapshots.take_under_load(self._other_than(*owners[:2]), pause_s=0.05, transfers=0)

    async def cut_that_comes_again(self, _, restarting, *__):
        """A member restarts in its pause, and takes another checkpoint before it is told to go on."""
        frames = []

        async def cut_again():
            self._faults.inflict("restart", restarting)
            await asyncio.sleep(0.4)
            await self._snapshots.count(6)
            for turn, frame in enumerate(frames if restarting.node else ()):
                restarting.loop.call_later(0.1 * turn, restarting.port.receive, frame)

        def delay(_, to, frame):
            if to == restarting.address and (b"snapshot_cut" in frame or b"snapshot_re" in frame):
                frames.append(frame)
            if to != restarting.address or b"snapshot_resume" not in frame:
                return 0
            self._network.intercept = None
            self._faults.errand(cut_again())
            return 1

        self._faults.intercept(delay)
        await self._snapshots.take(self._other_than(restarting))

    async def snapshot_beside_a_stale_owner(self, _, stale, *__):
        await self._count_without(stale)
        await self._snapshots.take(stale)
        self._network.muted.clear()

    async def snapshot_at_a_lone_owner(self, _, stale, *__):
        await self._count_without(stale)
        self._network.mute(stale, b"snapshot_ready")
        await self._snapshots.take(stale)
        self._network.muted.clear()

    async def snapshot_beside_damage(self, _, stale, *others):
        """Of the two owners that had the writes, one has lost them and the other does not take part."""
        if others[1:]:
            await self._count_without(stale)
            self._network.mute(others[0], *HEALING)
            self._network.mute(others[1], b"snapshot_cut")
            self._faults.inflict("lose_files", others[0])
            await asyncio.sleep(2.5)
            await self._snapshots.take(stale)
            self._network.muted.clear()

    async def snapshot_of_open_changes(self, _, owner, *__):
        """A transaction waits before its commit or after it, or a proposal has reached one owner."""
        word = self._rng.choice([b"Decide", b"resolve_locks", b"accept_keys"])
        self._faults.intercept(
            lambda _, __, frame: (
                30 * (word in frame and OF_THE_CATALOG not in frame) + 0.3 * (b"snapshot_cut" in frame)
            )
        )
        write = self._snapshots.create_alone if word == b"accept_keys" else self._snapshots.transfer
        taking = asyncio.ensure_future(self._snapshots.take())
        await asyncio.sleep(0.15)  # The members are ready by then, and commit no proposal any more.
        writing = asyncio.ensure_future(write(owner))
        await taking
        key = await writing
        proposers = [m for m in self._world.owners(key) if m.node and m.record(key)]
        if word == b"accept_keys" and len(proposers) == 1:  # The others settle the key without its proposal.
            self._network.partition(proposers, self._world.machines)
            self._network.intercept = None
            await asyncio.sleep(0.5)
            with suppress(Problem):
                await self._other_than(*proposers).apply(key, Look())
            self._network.cut.clear()
        self._network.intercept = None

    async def snapshot_of_late_commits(self, _, owner, *__):
        """Writes are answered long before their commits come, both before the members get ready and after."""
        self._faults.intercept(
            lambda _, __, frame: 0.7 * (b"commit_keys" in frame and OF_THE_CATALOG not in frame)
        )
        if self._rng.random() < 0.5:
            await self._snapshots.create_alone(owner)
            await asyncio.sleep(0.001)
            self._faults.inflict("power_loss", owner)
            await self._snapshots.take()
        else:
            self._network.mute(owner, b"snapshot_ready")
            taking = asyncio.ensure_future(self._snapshots.take(self._other_than(owner)))
            await asyncio.sleep(READY_GRACE_S - 0.4)
            await self._snapshots.count(8, taking, machine=owner)
            await taking
            self._network.muted.clear()
        self._network.intercept = None

    async def snapshot_during_a_move(self, _, owner, *__):
        await self._snapshots.count(6)
        self._faults.intercept(lambda _, __, frame: 0.8 * (b"fetch" in frame or b"\xa4sums" in frame))
        self._faults.inflict("join", owner)
        await self._until(lambda: owner.node and owner.topology.move, 3)
        await self._snapshots.take_under_load()
        self._network.intercept = None

    async def snapshot_overtaken_by_a_move(self, _, owner, *__):
        await self._snapshots.count(8)
        self._delay_frames(b"snapshot_ready", self._world.machines, 4)
        taking = asyncio.ensure_future(self._snapshots.take(owner))
        await asyncio.sleep(0.1)
        with suppress(Problem, ClusterError):
            await owner.admin("reweight", owner.name, self._rng.choice([0.25, 4.0]))
        await asyncio.sleep(3.5)
        self._network.intercept = None
        await taking

    async def keeper_that_cannot_merge(self, _, stale, *__):
        await self._count_without(stale)
        self._network.mute(stale, b"draft_rows")
        await self._snapshots.take()
        self._network.muted.clear()

    async def deadline_after_a_snapshot(self, *_):
        await self._snapshots.write_briefly()
        await self._snapshots.take()
        await asyncio.sleep(2)

    async def _count_without(self, stale):
        self._faults.disturb()
        self._network.mute(stale, *HEALING, b"store", b"commit_keys")
        await self._snapshots.count(3, machine=self._other_than(stale))
        self._network.muted -= {(stale.address, b"store"), (stale.address, b"commit_keys")}

    def _other_than(self, *machines):
        return self._rng.choice([m for m in self._world.members() if m not in machines] or machines)

    def _delay_frames(self, word, machines, delay_s):
        addresses = [machine.address for machine in machines]
        self._faults.intercept(lambda _, to, frame: delay_s * (to in addresses and word in frame))
