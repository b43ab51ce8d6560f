"""More planted faults, as in `planted.py`: the rules of transactions and of request ids."""

from msgspec import structs

from kvstore.atomic import applying
from kvstore.atomic.locks import TakeLock
from kvstore.atomic.reads import LinearizableReader
from kvstore.healing import purge
from kvstore.listing import by_ring
from kvstore.model import versions
from kvstore.model.changes import Change, Look, Seen
from kvstore.model.encoding import LOCKED, PROPOSED
from kvstore.model.problems import Problem
from kvstore.model.versions import Clock, Record
from kvstore.storage import records
from kvstore.transactions import coordinator, ledger, validation
from kvstore.transactions.coordinator import Run
from kvstore.transactions.ledger import Abort, Begin, Decide
from kvstore.transactions.settling import Settler
from kvstore.transactions.sweeper import Sweeper
from kvstore.transactions.validation import Validating
from kvstore.watch.reads import SettledReader


def validate_no_locked_key(patch):
    _validate_only(patch, lambda effect, effects: not effect.has_written)


def validate_no_key_that_is_only_read(patch):
    _validate_only(patch, lambda effect, effects: effect.has_written)


def validate_no_refusal(patch):
    _validate_only(patch, lambda effect, effects: not any(it.is_refused for it in effects))


def validate_despite_another_lock(patch):
    patch.setattr(validation, "is_written_by_another", lambda record, holder: False)


def take_every_absence_for_the_same(patch):
    patch.setattr(Seen, "of", lambda clock, live, of=Seen.of: of(clock if live else Clock(), live))


def validate_an_expired_value(patch):
    def alive(self, record, seen, holder, is_valid=Validating._is_valid):
        lasting = tuple(version._replace(expires_ms=0) for version in record.versions)
        return is_valid(self, record._replace(versions=lasting), seen, holder)

    patch.setattr(Validating, "_is_valid", alive)


def read_under_a_lock(patch):
    _blind_to(patch, LinearizableReader, "has_a_pending_write")


def watch_under_a_lock(patch):
    _blind_to(patch, SettledReader, "has_a_pending_write")


def list_the_ring_under_a_lock(patch):
    patch.setattr(by_ring, "decode", lambda data, decode=by_ring.decode: decode(data)._replace(lock=None))
    patch.setattr(by_ring, "HELD", PROPOSED)


def leave_locks_out_of_the_index(patch):
    patch.setattr(records, "entry_for", lambda flags, entry=records.entry_for: entry(flags & ~LOCKED))


def change_under_a_lock(patch):
    def only_reads_wait(self, lock, is_held_up=Change.is_held_up_by):
        return self.is_read_only and is_held_up(self, lock)

    patch.setattr(Change, "is_held_up_by", only_reads_wait)


def lock_over_a_lock(patch):
    patch.setattr(TakeLock, "is_held_up_by", lambda self, lock: False)


def begin_the_ledger_after_the_locks(patch):
    async def nothing(self):
        return None

    async def begin_and_decide(self, decision, written, begin=Run._begin, decide=Run._decide):
        await begin(self)
        await decide(self, decision, written)

    patch.setattr(Run, "_begin", nothing)
    patch.setattr(Run, "_decide", begin_and_decide)


def give_all_attempts_one_name(patch):
    def as_the_run(self, attempt=Run._attempt):
        self._holder = self._holder._replace(attempt=self._holder.run)
        return attempt(self)

    patch.setattr(Run, "_attempt", as_the_run)


def ask_for_a_lock_again(patch):
    async def twice(self, keys, lock=Run._lock):
        effects = {}
        for key in keys:
            try:
                effects |= await lock(self, [key])
            except Problem:
                effects |= await lock(self, [key])
        return effects

    patch.setattr(Run, "_lock", twice)


def remove_a_lock_without_aborting(patch):
    patch.setattr(Abort, "apply", Look.apply)


def take_an_unknown_commit_for_an_abort(patch):
    patch.setattr(coordinator, "is_in_doubt", lambda outcome: False)


def take_a_finished_ledger_for_an_aborted_one(patch):
    async def try_again(self, decision, written, decide=Run._decide):
        try:
            await decide(self, decision, written)
        except Problem as problem:
            raise coordinator._Undecided(problem) from None

    patch.setattr(Run, "_decide", try_again)


def finish_with_a_lock_left(patch):
    async def regardless(self, holder, keys, resolve=Settler._resolve, **how):
        try:
            await resolve(self, holder, keys, **how)
        except Problem:
            return

    patch.setattr(Settler, "_resolve", regardless)


def begin_the_window_at_the_commit(patch):
    def expiring(value, now_ms, window_ms=0, stored=ledger._stored):
        return [it._replace(expires_ms=window_ms and now_ms + window_ms) for it in stored(value, now_ms)]

    patch.setattr(ledger, "_stored", expiring)


def commit_for_any_attempt(patch):
    def as_its_own(self, live, now_ms, apply=Decide.apply):
        found = ledger.ledger_in(live)
        return apply(structs.replace(self, attempt=found.holder.attempt) if found else self, live, now_ms)

    patch.setattr(Decide, "apply", as_its_own)


def begin_over_a_decided_ledger(patch):
    patch.setattr(Begin, "_may_replace", lambda self, found, age_ms: not found.written_keys)


def sweep_nothing(patch):
    patch.setattr(Sweeper, "_is_due", lambda self, *_: False)


def purge_a_lock(patch):
    patch.setattr(purge, "pruned", lambda record, ms, it=purge.pruned: it(record._replace(lock=None), ms))


def purge_an_ended_lock(patch):
    def without_it(record, expired_by_ms, pruned=purge.pruned):
        return pruned(record if record.holder else record._replace(lock=None), expired_by_ms)

    patch.setattr(purge, "pruned", without_it)


def lock_below_the_watermark(patch):
    patch.setattr(applying, "above_the_watermark", lambda state, watermark: state)


def lock_with_the_dot_of_an_ended_lock(patch):
    patch.setattr(applying, "lock_dot", lambda state, dot=applying.lock_dot: dot(state._replace(lock=None)))


def forget_an_ended_lock_in_a_proposal(patch):
    def without_it(state, dot, live, overwritten=applying._overwritten):
        return overwritten(state._replace(lock=None), dot, live)

    patch.setattr(applying, "_overwritten", without_it)


def put_an_unseen_overwrite_under_a_lock(patch):
    patch.setattr(versions, "highest_dot_of", lambda proposal: proposal.clock.floor)


def drop_a_lock_at_a_write_with_a_context(patch):
    patch.setattr(versions, "updated", lambda *it, updated=versions.updated: updated(*it)._replace(lock=None))


def keep_ghostly_locks(patch):
    patch.setattr(versions, "without_its_lock", lambda record: record)


def _validate_only(patch, is_validated):
    async def some(self, effects, validate=Run._validate):
        kept = {key: it for key, it in effects.items() if is_validated(it, effects.values())}
        await validate(self, kept)

    patch.setattr(Run, "_validate", some)


def _blind_to(patch, reader, fact):
    def blind(self, tallies, decided=reader.decided):
        with patch.context() as inner:
            inner.setattr(Record, fact, False)
            decided(self, tallies)

    patch.setattr(reader, "decided", blind)
