"""More planted faults, as in `planted.py`: the rules that make default requests linearizable and settled."""

from cluster.membership import clock
from cluster.membership.agreement import Agreement
from cluster.membership.witnesses import Continuity, History
from cluster.moves.reconcile import Reconciler
from cluster.rpc.peers import Peers
from kvstore.atomic import acceptor, proposer
from kvstore.atomic.acceptor import Acceptor
from kvstore.atomic.proposer import Proposer
from kvstore.atomic.reads import LinearizableReader
from kvstore.healing.handoff import Handoff
from kvstore.healing.purge import Purger
from kvstore.model import versions
from kvstore.model.attempts import ClientAttempt
from kvstore.replication.minting import Minter
from kvstore.replication.stamping import Writer
from kvstore.service import keys
from kvstore.storage.hints import Hints
from tests.simulation.world import Origin


def accept_before_the_sync(patch):
    patch.setattr(acceptor.ACCEPT, "durable", False)


def transfer_without_the_watermark(patch):
    def without_it(self, compare, *, vouch, sums=Reconciler._on_sums):
        reply = sums(self, compare, vouch=vouch)
        reply.watermark = 0
        return reply

    patch.setattr(Reconciler, "_on_sums", without_it)


def create_twice_in_one_proposal(patch):
    patch.setattr(proposer, "_can_follow", lambda last, following: True)


def purge_on_the_first_confirmation(patch):
    async def as_they_were(self, topology, steps, cutoff_ms):
        return steps

    patch.setattr(Purger, "_confirmed_again", as_they_were)


def write_back_below_the_watermark(patch):
    def regardless(self, read, record, merged, reconcile=LinearizableReader._write_back):
        watermark, self._watermark = self._watermark, -1
        reconcile(self, read, record, merged)
        self._watermark = watermark

    patch.setattr(LinearizableReader, "_write_back", regardless)
    patch.setattr(
        LinearizableReader,
        "_on_written_back",
        lambda self, read, record, outcome, ended=LinearizableReader._on_written_back: ended(
            self, read, record, -1 if isinstance(outcome, int) else outcome
        ),
    )


def accept_over_an_unseen_write(patch):
    patch.setattr(Acceptor, "_would_pass_over", lambda self, position, proposal: False)


def adopt_over_an_unseen_write(patch):
    patch.setattr(versions, "passed_over", lambda record, gaps: None)


def propose_without_gaps(patch):
    patch.setattr(Proposer, "_gaps", lambda self, record, state, watermark: ())


def stamp_an_attempt_past_its_limit(patch):
    patch.setattr(ClientAttempt, "check_stamp", lambda self, stamp: None)


def stamp_an_attempt_below_the_one_before(patch):
    def not_lifted(self, attempt, highest, count, within=Writer._stamp_to_exceed):
        within(self, attempt, highest, count)
        return highest

    patch.setattr(Writer, "_stamp_to_exceed", not_lifted)


def cancel_no_earlier_attempt(patch):
    patch.setattr(ClientAttempt, "earlier_ids", ())


def cover_no_spare_dot(patch):
    patch.setattr(keys, "spare_dots", lambda live: ())


def put_the_spare_dot_above_the_first(patch):
    def later(self, write, minters, node, update=Minter._update):
        made = update(self, write, minters, node)
        stamp, actor = made.version.dot
        return made._replace(version=made.version._replace(dot=(stamp and stamp + 10**5, actor)))

    patch.setattr(Minter, "_update", later)


def trust_the_time_after_a_suspend(patch):
    patch.setattr(clock.AgreedClock, "_doubt_all_samples", lambda self: None)


def object_to_no_history(patch):
    patch.setattr(History, "includes", lambda self, point: True)


def take_a_copy_for_the_original(patch):
    patch.setattr(Origin, "is_copy", property(lambda self: False, lambda self, value: None))


def vote_beside_an_unconfirmed_member(patch):
    def with_anyone(self, vote=Continuity._vote):
        self._unconfirmed.clear()
        vote(self)

    patch.setattr(Continuity, "_vote", with_anyone)


def count_an_answer_from_the_past(patch):
    patch.setattr(Peers, "disown_own_answers", lambda self: None)


def vote_from_a_past_directory(patch):
    def voting(self, witness, forgotten, fall_behind=Continuity._fall_behind):
        fall_behind(self, witness, forgotten)
        self._unconfirmed.discard(self._me)

    patch.setattr(Continuity, "_fall_behind", voting)


def take_over_no_promises(patch):
    patch.setattr(Acceptor, "promise_up_to", lambda self, ceiling: None)


def take_over_no_vote(patch):
    patch.setattr(Agreement, "take_over", lambda self, other: None)


def deliver_hints_while_abstaining(patch):
    patch.setattr(Handoff, "_may_deliver", lambda self: self._mesh.membership.belongs)


def keep_hints_from_the_past(patch):
    def by_the_old_watermark(self, *arguments, set_up=Hints.__init__):
        set_up(self, *arguments)
        watermark = int.from_bytes(self._store.load("watermark") or b"")
        self.recount_some = lambda _: Hints.recount_some(self, watermark)

    patch.setattr(Hints, "__init__", by_the_old_watermark)
