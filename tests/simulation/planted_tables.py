"""More planted faults, as in `planted.py`: the rules of tables, of repeats and of indexes."""

from functools import reduce
from random import Random

from kvstore.atomic import applying
from kvstore.atomic.locks import CommitLock
from kvstore.listing import by_key
from kvstore.model.changes import Effect
from kvstore.model.encoding import merge_encoded
from kvstore.model.versions import Record
from kvstore.tables import definitions, registers
from kvstore.tables import reads as item_reads
from kvstore.tables.building import IndexBuilder
from kvstore.tables.catalog import Catalog
from kvstore.tables.data import receipts
from kvstore.tables.data.keys import item_key_in
from kvstore.tables.data.receipts import Recall, Receipts
from kvstore.tables.data.schema import Table
from kvstore.tables.data.stored import Stored, stored_in
from kvstore.tables.item_change import ChangeItem
from kvstore.tables.reads import ItemReader
from kvstore.tables.transactions import ItemTransactions
from kvstore.tables.writes import ItemWriter
from tests.simulation.planted_shortcuts import read_past_a_proposal


async def _nothing(*_):
    pass


def keep_no_receipt(patch):
    patch.setattr(Receipts, "plus", lambda self, *_, **__: self)


def keep_no_receipt_past_a_delete(patch):
    def no_remnant(self, now_ms, as_versions=Stored.as_versions):
        return as_versions(self, now_ms) if self.json else []

    patch.setattr(Stored, "as_versions", no_remnant)


def note_no_refusal_of_a_repeat(patch):
    patch.setattr(ChangeItem, "_unchanged", lambda self, old, report: (old, report))


def take_a_forgotten_call_for_a_new_one(patch):
    """With room for one receipt, which by itself breaks nothing, so that a short run fills it."""

    def hopeful(self, attempt, recall=Receipts.recall):
        return Recall.NONE if recall(self, attempt) is Recall.FORGOTTEN else recall(self, attempt)

    patch.setattr(receipts, "RECEIPTS_MAX", 1)
    patch.setattr(Receipts, "recall", hopeful)


def keep_definitions_for_later(patch):
    async def cached(self, name, look_up=Catalog.look_up):
        kept = vars(self).setdefault("kept", {})
        return kept.get(name) or kept.setdefault(name, await look_up(self, name))

    patch.setattr(Catalog, "look_up", cached)


def give_a_name_the_same_id(patch):
    def by_name(draft, rng, *rest, created=definitions.created):
        return created(draft, Random(draft.name), *rest)

    patch.setattr(definitions, "created", by_name)


def scan_under_a_lock(patch):
    patch.setattr(
        registers, "is_settled", lambda record, it=registers.is_settled: it(record._replace(lock=None))
    )


def scan_what_one_owner_has(patch):
    def merged(self, key, copies, record=by_key._Gathering._record):
        return (
            record(self, key, copies)
            if by_key.SOME_VALUE in copies.values()
            else reduce(merge_encoded, copies.values())
        )

    patch.setattr(by_key._Gathering, "_record", merged)


def scan_what_is_not_synced(patch):
    patch.setattr(by_key.SortedLister, "_is_synced", lambda self, key: True)


def read_past_an_open_change(patch):
    read_past_a_proposal(patch)


def commit_before_the_rows(patch):
    async def too_soon(self, key, holder, report):
        effect = await self._registers.apply(key, CommitLock(holder.attempt, is_committed=True))
        await self._registers.store_rows(report.new_rows)
        return not effect.is_refused

    patch.setattr(ItemWriter, "_commit", too_soon)


def commit_a_transaction_without_rows(patch):
    patch.setattr(ItemTransactions, "_prepare", _nothing)


def commit_a_lock_that_has_ended(patch):
    def done(state, committing, committed=applying.committed):
        return (state := committed(state, committing)[0]), Effect(state.clock, [], has_written=True)

    patch.setattr(applying, "committed", done)


def judge_a_row_under_a_lock(patch):
    patch.setattr(Record, "has_a_pending_write", False)


def use_a_rows_key_again(patch):
    patch.setattr(ChangeItem, "for_attempt", lambda self, attempt: self)


def trust_the_rows(patch):
    async def unchecked(self, lookup, index, keys, wanted, cell):
        rows, edge = await self._registers.lister.stretch(keys, wanted, cell=cell)
        named = [item_key_in(lookup.table.layout, index, row) for row in rows]
        values = await self._registers.read_first(named)
        items = [stored_in(values[key]) for key in named]
        return [(row, it) for row, it in zip(rows, items, strict=True) if it.json], edge

    patch.setattr(ItemReader, "_through_index", unchecked)


def build_at_once(patch):
    patch.setattr(IndexBuilder, "_wait_out_unaware_writes", _nothing)


def confirm_no_definition(patch):
    patch.setattr(Catalog, "_is_recent", lambda self, lookup: True)


def write_under_an_older_layout(patch):
    patch.setattr(ChangeItem, "is_outdated_by", lambda self, old: False)


def show_an_item_that_lacks_its_row(patch):
    patch.setattr(item_reads, "lacking_rows", lambda table, items: [])


def answer_for_an_item_that_lacks_its_row(patch):
    async def unaware(self, lookup, key, report, finish=ItemWriter.finish):
        report.lacks_a_row = False
        await finish(self, lookup, key, report)

    patch.setattr(ItemWriter, "finish", unaware)


def query_an_index_that_is_being_built(patch):
    patch.setattr(Table, "is_building", lambda self, index: False)
