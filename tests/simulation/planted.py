"""Faults planted in the product from outside, to show that the simulator and its checks catch them.

Each takes one safety rule out.
"""

from types import SimpleNamespace

from cluster.membership import agreement, clock
from cluster.membership.agreement import Agreement, VoterReply
from cluster.membership.clock import AgreedClock
from cluster.membership.spread import TopologySpread
from cluster.moves.hashtree import digest_of
from cluster.moves.rebalancer import Rebalancer
from cluster.placement import safety
from cluster.placement.ring import position_of
from cluster.rpc import peers
from cluster.rpc.peers import Peers
from kvstore.atomic import applying, proposer
from kvstore.atomic.acceptor import Acceptor
from kvstore.atomic.phases import Attempt
from kvstore.atomic.proposer import Proposer
from kvstore.atomic.reads import LinearizableReader
from kvstore.atomic.routing import AtomicRouter
from kvstore.healing.expiry import Expirer
from kvstore.healing.mending import Mender
from kvstore.healing.purge import Candidate, Candidates, Purger
from kvstore.listing import by_key
from kvstore.model import versions
from kvstore.replication import quorum, reads
from kvstore.replication.calls import Copies
from kvstore.replication.quorum import Placement
from kvstore.replication.reads import Reader
from kvstore.replication.replica import Replica
from kvstore.replication.rounds import Step
from kvstore.replication.stamping import Writer
from kvstore.replication.tally import Tally
from kvstore.replication.writes import Storer
from kvstore.storage.damage import Damage
from kvstore.storage.hints import Hints
from kvstore.storage.records import Records
from kvstore.storage.store import Store
from kvstore.watch import logs
from kvstore.watch.feed import Feed
from kvstore.watch.losses import Losses
from kvstore.watch.reads import SettledReader
from kvstore.watch.stream import Stream


def acknowledge_before_the_sync(patch):
    patch.setattr(Peers, "_conclude", lambda self, method, result, reply: reply(result))


def skip_the_stamp_round(patch):
    patch.setattr(Writer, "_highest", lambda self, tally: 0)


def reuse_an_actor_id(patch):
    patch.setattr(Replica, "_own_actor", lambda self: self._membership.me.id)


def count_a_stand_ins_absent(patch):
    patch.setattr(Reader, "_stand_ins_suffice", lambda self, versions: True)


def purge_on_a_timer(patch):
    async def purge(self):
        cutoff_ms = self._mesh.clock.now_ms() - int(self._settings.tombstone_grace_s * 1000)
        due = [position for position, since_ms in self._records.purgeable(b"") if since_ms <= cutoff_ms]
        self._purge(
            Candidates([Candidate(at, digest_of(at, self._records.get(at))) for at in due], cutoff_ms)
        )

    patch.setattr(Purger, "run", purge)


def serve_any_epoch(patch):
    def check_only_the_votes(self, name, epoch, request, reply, dispatch=Peers._dispatch):
        data_path = name in ("read_each", "stamp_each", "read_synced", "store_new", "mint")
        dispatch(self, name, self._roster.topology.epoch if data_path else epoch, request, reply)

    patch.setattr(Peers, "_dispatch", check_only_the_votes)


def ask_only_the_old_owners(patch):
    def leave_out_the_new(self, topology, groups, ranks, build=Placement.__init__):
        build(self, topology, (groups[0],) * len(groups), ranks)

    patch.setattr(Placement, "__init__", leave_out_the_new)
    patch.setattr(quorum, "_groups_for", lambda *args, groups=quorum._groups_for: groups(*args)[:1])


def ask_no_one_in_place_of_the_late(patch):
    def choose_once(self, beliefs, also=(), choose=Tally.choose):
        return [] if self.asked else choose(self, beliefs, also)

    patch.setattr(Tally, "choose", choose_once)


def ignore_promises(patch):
    def accept_any(self, accept):
        vote = self._current_vote()
        vote.accepted, vote.value = accept.ballot, accept.value
        self._save(vote)
        return VoterReply(accept.ballot, accept.ballot, b"")

    patch.setattr(Agreement, "_on_accept", accept_any)


def adopt_no_accepted_value(patch):
    patch.setattr(Agreement, "_value_to_propose", lambda self, promises, own: own)


def vote_before_the_sync(patch):
    for method in (agreement.PREPARE, agreement.ACCEPT):
        patch.setattr(method, "durable", False)


def take_half_for_a_majority(patch):
    patch.setattr(agreement, "majority", lambda count: max(1, count // 2))


def let_copies_and_zones_fall(patch):
    patch.setattr(safety, "shortfalls", lambda before, after: [])


def let_a_write_quorum_be_removed(patch):
    patch.setattr(safety, "_losses", lambda before, after: [])


def wipe_at_each_new_plan(patch):
    def wipe(self, previous, on_topology=Rebalancer._on_topology):
        topology = self._membership.topology
        if topology.states.get(self._membership.me.id) == "joining" and topology.move != previous.move:
            self._records.wipe()
        on_topology(self, previous)

    patch.setattr(Rebalancer, "_on_topology", wipe)


def lower_a_numbered_quorum(patch):
    def one_for_each_ring(placement, size, groups=quorum._groups_for):
        return groups(placement, size)[: len(placement.groups)]

    patch.setattr(quorum, "_groups_for", one_for_each_ring)


def ignore_a_removal(patch):
    def adopt(self, topology, adopt=TopologySpread._adopt):
        if self._membership.me.id not in topology.removed:
            adopt(self, topology)

    patch.setattr(TopologySpread, "_adopt", adopt)


def send_large_messages_whole(patch):
    patch.setattr(peers, "WHOLE_BYTES_MAX", {False: 1 << 40, True: 1 << 40})


def trust_the_own_clock(patch):
    patch.setattr(AgreedClock, "now_s", lambda self: self._wall())


def guess_the_time(patch):
    patch.setattr(clock, "median_if_certain", lambda known, members: known[(len(known) - 1) // 2])


def let_a_stamp_lift_every_key(patch):
    def never_back(self):
        now_us = int(self.mesh.clock._wall() * 1e6)
        self._last_stamp = max(self._last_stamp, now_us)
        return now_us

    patch.setattr(Writer, "_now_us", never_back)


def keep_hints_past_the_barrier(patch):
    patch.setattr(Storer, "keep_no_hints_until", lambda self, deadline: None)


def vouch_for_damaged_data(patch):
    patch.setattr(Damage, "doubts", lambda self, cell: False)
    patch.setattr(Damage, "check_spans", lambda self, spans: None)


def mend_from_one_owner(patch):
    patch.setattr(Mender, "_sound_needed", lambda self, owners: 1)


def mend_before_running_writes_end(patch):
    patch.setattr(Mender, "_wait_left_s", lambda self: 0)


def keep_ghosts(patch):
    patch.setattr(Mender, "_drop_ghosts_of", lambda self, position, copies: None)


def keep_ghostly_hints(patch):
    patch.setattr(Hints, "recount_some", lambda self, watermark, recount=Hints.recount_some: recount(self, 0))


def trust_an_unsynced_recount(patch):
    async def at_once(self):
        pass

    patch.setattr(Mender, "_keep_the_count", at_once)


def stamp_results_by_the_clock(patch):
    def far_above(state, watermark):
        return max(state.clock.highest, watermark or 0) + 10**7, 1

    patch.setattr(applying, "next_dot", far_above)


def refuse_without_settling(patch):
    async def unless_refused(self, attempt, record, proposal, accept=Proposer._accept):
        return await accept(self, attempt, record, proposal) if _writes(proposal) else [0]

    def commit_only_writes(self, attempt, proposal, group, commit=Proposer._commit):
        if _writes(proposal):
            return commit(self, attempt, proposal, group)
        self._mesh.loop.call_soon(lambda: nothing.conclude(True))
        return (nothing := Attempt(attempt.key, attempt.deadline, attempt.ballot, 0))

    patch.setattr(Proposer, "_accept", unless_refused)
    patch.setattr(Proposer, "_commit", commit_only_writes)


def _writes(proposal):
    return any(effect.has_written for effect in proposal.effects)


def compute_again_after_an_accept(patch):
    patch.setattr(Proposer, "_earlier_effects", lambda self, run, origins: None)


def adopt_no_proposal(patch):
    patch.setattr(proposer, "proposed_state", lambda record: record._replace(slot=None))


def read_without_writing_back(patch):
    patch.setattr(LinearizableReader, "_write_back", lambda self, read, record, _: self._answer(read, record))


def read_what_is_not_synced(patch):
    patch.setattr(Store, "are_synced", lambda self, keys: True)


def accept_despite_a_promise(patch):
    def any_accept(self, position, ballot, *, allow_equal, promise=Acceptor._promise):
        return promise(self, position, ballot, allow_equal=allow_equal) * (not allow_equal)

    patch.setattr(Acceptor, "_promise", any_accept)


def forget_promises_at_a_restart(patch):
    patch.setattr(Acceptor, "_forgotten_promises", lambda self: 0)


def drop_the_ballot_at_the_commit(patch):
    def merged(a, b, merge=versions.merge):
        record = merge(a, b)
        return record if record.slot and record.slot.proposal else record._replace(slot=None)

    patch.setattr(versions, "merge", merged)


def run_an_operation_elsewhere_too(patch):
    patch.setattr(AtomicRouter, "_give_up", lambda self, operation, *_: self._proposer.start(operation))


def create_below_the_watermark(patch):
    patch.setattr(applying, "next_dot", lambda state, watermark, dot=applying.next_dot: dot(state, None))


def acknowledge_below_the_watermark(patch):
    patch.setattr(Storer, "_refusals_by_watermark", lambda self, writes, watermark: [None] * len(writes))


def read_quickly_below_the_watermark(patch):
    patch.setattr(LinearizableReader, "_may_be_passed_over", lambda self, record: False)


def keep_ghostly_proposals(patch):
    patch.setattr(versions, "without_its_proposal", lambda record: record)


def count_ballots_across_epochs(patch):
    patch.setattr(Acceptor, "_epoch_start", lambda self: 0)
    patch.setattr(Acceptor, "_is_current", lambda self, ballot: True)


def leave_an_expiry_unsettled(patch):
    patch.setattr(applying, "without_the_expired", lambda state: state)


def purge_under_a_proposal(patch):
    def without_it(record):
        return versions.pruned(record._replace(slot=None), 1 << 62)

    patch.setattr(versions, "with_its_proposal", without_it)


def let_a_doubting_owner_vote(patch):
    def sure_of_itself(self, mesh, replica, records, damage, state, set_up=Acceptor.__init__):
        def read(lookup):
            return Copies(list(map(records.get_unvouched, lookup.positions)), [])

        set_up(self, mesh, SimpleNamespace(read=read), records, SimpleNamespace(spans=[]), state)

    patch.setattr(Acceptor, "__init__", sure_of_itself)


def list_as_the_replies_came(patch):
    def unsorted(self, keys, stretch=by_key._Gathering.stretch):
        records, edge = stretch(self, keys)
        return by_key.Stretch(dict(sorted(records.items(), key=lambda item: position_of(item[0]))), edge)

    patch.setattr(by_key._Gathering, "stretch", unsorted)


def list_past_a_reply_that_was_cut_short(patch):
    def furthest(self, keys, edge=by_key._Gathering._edge):
        is_any_whole = any(reply.edge is None for reply in self._replies.values())
        return None if is_any_whole else edge(self, keys._replace(descending=not keys.descending))

    patch.setattr(by_key._Gathering, "_edge", furthest)


def skip_the_key_at_a_page_boundary(patch):
    patch.setattr(by_key.Range, "edge_before", lambda self, key: key)


def trust_one_owners_index(patch):
    patch.setattr(by_key._Gathering, "_record", lambda self, key, copies: next(iter(copies.values())))


def send_an_event_without_writing_back(patch):
    patch.setattr(SettledReader, "_agree", lambda self, copies: True)


def give_out_an_unsynced_log(patch):
    for method in (logs.READ_LOG, logs.AWAIT_LOG):
        patch.setattr(method, "durable", False)


def pass_over_a_silent_log(patch):
    def owing_nothing(self, place, move_to=Stream._move_to):
        self._owed = {}
        move_to(self, place)

    patch.setattr(Stream, "_move_to", owing_nothing)


def resume_past_a_trimmed_log(patch):
    patch.setattr(logs.LogServer, "_is_gone", lambda self, offset: False)


def count_a_lost_log_again(patch):
    def forgiving(self, place, move_to=Stream._move_to):
        self.cursor = self.cursor._replace(lost=())
        move_to(self, place)

    patch.setattr(Stream, "_move_to", forgiving)


def count_on_successors_that_never_came(patch):
    patch.setattr(Losses, "_lacks_successors", lambda self: False)


def take_over_an_old_copy_in_silence(patch):
    patch.setattr(Records, "announce", lambda self, rows: None)


def resume_past_a_purge_by_former_owners(patch):
    patch.setattr(Losses, "_is_young", lambda self, checkpoint: True)


def resume_into_a_running_batch(patch):
    patch.setattr(Feed, "join", lambda *arguments, join=Feed.join: join(*arguments) - 1)


def release_by_the_own_clock(patch):
    def early(self, passed_ms, release=Expirer._release_some):
        return release(self, int(self._clock._wall() * 1000))

    patch.setattr(Expirer, "_release_some", early)


def tell_of_an_unsettled_expiry(patch):
    patch.setattr(SettledReader, "_has_expired", lambda self, record: False)


def share_a_read_that_has_begun(patch):
    def keeping_them(self):
        self._gathered = {at: read for at, read in self._gathered.items() if read.outcome is None}
        Step._start_round(self)

    patch.setattr(Reader, "_start_round", keeping_them)
    patch.setattr(
        reads, "_can_stand_for", lambda first, read: not first.outcome and first.quorum == read.quorum
    )
