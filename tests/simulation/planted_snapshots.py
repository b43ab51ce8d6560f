"""More planted faults, as in `planted.py`: the rules of snapshots."""

from contextlib import suppress

from msgspec.structs import replace

from cluster.errors import CallFailed
from cluster.placement.topology import Topology
from kvstore.model.encoding import decode
from kvstore.model.versions import proposed_state
from kvstore.snapshots import merging, reading, taking
from kvstore.snapshots.drafts import Drafts
from kvstore.snapshots.merging import Merger
from kvstore.snapshots.pausing import Pause
from kvstore.snapshots.reading import SnapshotReader


def cut_without_a_pause(patch):
    patch.setattr(Pause, "_withhold", lambda self, send, reply: send(reply))


def count_a_pause_that_has_ended(patch):
    patch.setattr(Pause, "end", lambda self, holder, end=Pause.end: end(self, holder) or True)


def count_a_later_checkpoint(patch):
    def any_pause(self, resume, original=Drafts._resume):
        original(self, replace(resume, pause=self.draft(resume.id).pause))

    patch.setattr(Drafts, "_resume", any_pause)


def snapshot_a_minority(patch):
    patch.setattr(
        taking._Attempt, "_enough", lambda self, nodes, it=taking._Attempt._enough: nodes or it(self, nodes)
    )


def cut_in_any_epoch(patch):
    def in_this_one(self, cut, check=Drafts._check_it_may_count):
        check(self, replace(cut, epoch=self._membership.topology.epoch))

    patch.setattr(Drafts, "_check_it_may_count", in_this_one)


def cut_damaged_data(patch):
    def unless_damaged(self, cut, check=Drafts._check_it_may_count):
        if not self._damage.pending:
            check(self, cut)

    patch.setattr(Drafts, "_check_it_may_count", unless_damaged)


def let_the_new_owners_keep_it(patch):
    def by_the_target(counted, topology, kept_by=taking.kept_by):
        members = topology.target or topology.members
        return kept_by(counted, Topology(members=members, replicas=topology.replicas))

    patch.setattr(taking, "kept_by", by_the_target)


def merge_no_drafts(patch):
    async def nothing(*_):
        pass

    patch.setattr(Merger, "_fetch", nothing)


def merge_past_a_failure(patch):
    async def carrying_on(self, *arguments, fetch=Merger._fetch):
        with suppress(CallFailed):
            await fetch(self, *arguments)

    patch.setattr(Merger, "_fetch", carrying_on)


def merge_without_the_index(patch):
    patch.setattr(merging, "is_ledger", lambda key: True)


def show_a_proposal(patch):
    patch.setattr(reading, "committed_state", lambda record: proposed_state(decode(record)))


def show_every_locks_write(patch):
    patch.setattr(reading, "has_committed", lambda holder, ledger: True)


def show_no_locks_write(patch):
    patch.setattr(reading, "has_committed", lambda holder, ledger: False)


def judge_its_deadlines_by_today(patch):
    def as_of_now(self, mesh, snapshot, init=SnapshotReader.__init__):
        init(self, mesh, replace(snapshot, taken_ms=mesh.clock.now_ms()))

    patch.setattr(SnapshotReader, "__init__", as_of_now)
