"""More planted faults, as in `planted.py`: the rules that let atomic writes and transactions skip rounds."""

from kvstore.atomic import proposer
from kvstore.atomic.operation import Atomic
from kvstore.atomic.proposer import Proposer
from kvstore.atomic.reads import LinearizableReader
from kvstore.healing import purge
from kvstore.listing import by_ring
from kvstore.model.encoding import LOCKED, PROPOSED
from kvstore.replication.operations import Operation
from kvstore.snapshots.committing import OpenProposals
from kvstore.storage import records
from kvstore.transactions import validation
from kvstore.transactions.resolving import Resolving
from kvstore.transactions.settling import Settler
from kvstore.watch.reads import SettledReader
from tests.simulation.planted_transactions import _blind_to


def read_past_a_proposal(patch):
    _blind_to(patch, LinearizableReader, "has_an_open_proposal")
    patch.setattr(LinearizableReader, "_may_be_passed_over", lambda self, record: False)


def watch_past_a_proposal(patch):
    _blind_to(patch, SettledReader, "has_an_open_proposal")


def list_the_ring_past_a_proposal(patch):
    patch.setattr(by_ring, "HELD", LOCKED)


def leave_proposals_out_of_the_index(patch):
    patch.setattr(records, "entry_for", lambda flags, entry=records.entry_for: entry(flags & ~PROPOSED))


def validate_past_a_proposal(patch):
    def only_with_a_lock(record, latest=validation.latest_state):
        return latest(record) if record.slot and record.slot.lock else record

    patch.setattr(validation, "latest_state", only_with_a_lock)


def purge_a_proposal(patch):
    patch.setattr(purge, "pruned", lambda record, ms, it=purge.pruned: it(record._replace(slot=None), ms))


def sweep_no_proposal(patch):
    patch.setattr(Settler, "commit_proposal", lambda self, key, ballot: None)


def hand_over_without_the_first_try(patch):
    patch.setattr(proposer, "FirstTry", lambda ballot, effect: None)


def take_a_first_try_for_undone(patch):
    patch.setattr(Atomic, "conclude", Operation.conclude)


def replace_a_rivals_origin(patch):
    patch.setattr(Proposer, "_origins_with", lambda self, attempt, origins: (*origins[:-1], attempt.ballot))


def resolve_where_there_is_no_lock(patch):
    patch.setattr(Resolving, "_has_ended", lambda self, tally: True)


def cut_with_open_proposals(patch):
    async def nothing(self, positions):
        pass

    patch.setattr(OpenProposals, "_commit", nothing)


def answer_at_once_during_a_snapshot(patch):
    async def and_go_on(self, commit_all=OpenProposals.commit_all):
        await commit_all(self)
        self._acceptor.wants_commits_until = 0

    patch.setattr(OpenProposals, "commit_all", and_go_on)
