"""The atomic operation that every write of an item becomes. No I/O.

It runs where the key's Paxos does, so the writes of a busy item share their rounds.
"""

from typing import assert_never

import msgspec
from msgspec.structs import replace

from kvstore.model.changes import Change, Reported, Verdict
from kvstore.model.problems import BadRequest
from kvstore.model.versions import Version
from kvstore.tables.data.capacity import index_write_units, write_units
from kvstore.tables.data.keys import (
    ID_PART,
    NONCE_BYTES,
    check_key,
    check_key_of_item,
    fault_in_index,
    item_key,
    row_prefix,
)
from kvstore.tables.data.receipts import Attempt, Recall
from kvstore.tables.data.schema import Layout
from kvstore.tables.data.stored import Stored, stored_in
from kvstore.tables.data.values import (
    ITEM_BYTES_MAX,
    Item,
    attributes_in,
    invalid,
    item_from,
    json_of_item,
    size_of_item,
)
from kvstore.tables.expressions.conditions import holds, paths_in
from kvstore.tables.expressions.paths import projected
from kvstore.tables.expressions.tree import Delete, Remove
from kvstore.tables.expressions.updates import TOO_LARGE, updated
from kvstore.tables.requests import Failure, ItemWrite, Kind, Report, WriteOptions

ANSWER_BYTES_MAX = 2048  # A larger one is kept for a repeat only if the item has gone, and cannot grow by it.

_encode = msgspec.msgpack.Encoder().encode
report_in = msgspec.msgpack.Decoder(Report).decode


class ChangeItem(Change):
    layout: Layout
    kind: Kind
    json: bytes = b""  # For a put the whole item, and otherwise its key.
    size: int = 0
    options: WriteOptions = WriteOptions()
    attempt: Attempt | None = None  # A transaction has its ledger instead.
    nonce: int = 0  # Ends the keys of the rows that it adds, so that no row's key is ever used twice.

    returns_the_value = False

    def for_attempt(self, attempt: int) -> "ChangeItem":
        return replace(self, nonce=attempt)

    @property
    def bytes_sent(self) -> int:
        return len(self.json)

    @property
    def needs_room(self) -> bool:
        return self.kind not in (Kind.DELETE, Kind.CHECK)

    def apply_and_report(self, live: list[Version], now_ms: int) -> Reported:
        old = stored_in(live)
        new, report = self._outcome(old)
        if new is old or report.failure:
            report.lacks_a_row = old.lacks_a_row(self.layout, self.layout.indexes)
        verdict = (
            Verdict.CONDITION_FAILED
            if report.failure
            else Verdict.PREPARED
            if report.new_rows
            else Verdict.DONE
        )
        if new is old:
            return live, verdict, _encode(report)
        return new.as_versions(now_ms), verdict, _encode(report)

    def _outcome(self, old: Stored) -> tuple[Stored, Report]:
        if self.is_outdated_by(old):
            return old, Report(Failure.OUTDATED)
        if self.attempt and (recall := old.receipts.recall(self.attempt)) is not Recall.NONE:
            return old, self._replay(old, self.attempt, recall)
        if not self._is_allowed_for(old):
            item = old.json if self.options.returns_the_refusing_item else b""
            return self._unchanged(old, Report(Failure.CONDITION, attributes=item))
        try:
            return self._written(old)
        except BadRequest as problem:
            return self._unchanged(old, Report(Failure.INVALID, problem.detail))

    def is_outdated_by(self, old: Stored) -> bool:
        """It would drop the rows of an index that it does not know."""
        return old.generation > self.layout.generation

    def _is_allowed_for(self, old: Stored) -> bool:
        if (requires := self.options.requires) is None:
            return True
        names = {path.name for path in paths_in(requires)}
        return holds(requires, attributes_in(old.json, names) if old.json else {})

    def _written(self, old: Stored) -> tuple[Stored, Report]:
        if (content := self._content_after(old)) is None:
            return self._unchanged(old, Report(units=write_units(old.size)))
        new = Stored(*content, self.layout.generation, [], old.written_by, old.receipts)
        report = Report(
            attributes=self._returned(old.json, new.json), units=write_units(max(old.size, new.size))
        )
        if self.layout.indexes:
            self._give_rows(old, new, report)
        if self.kind is not Kind.INDEX:
            new.written_by = self.attempt.call_id if self.attempt else b""
        if self.attempt:
            fits = len(report.attributes) <= ANSWER_BYTES_MAX or not new.json
            is_kept = fits and self.options.returns != "NONE"
            answer = Report(attributes=report.attributes, units=report.units, index_units=report.index_units)
            new.receipts = old.receipts.plus(self.attempt, _encode(answer) if is_kept else b"")
        return new, report

    def _content_after(self, old: Stored) -> tuple[bytes, int] | None:
        """The item and its size, or None if nothing is to be written."""
        match self.kind:
            case Kind.PUT:
                return self.json, self.size
            case Kind.DELETE:
                return (b"", 0) if old.json else None
            case Kind.CHECK:
                return None
            case Kind.INDEX:
                return (old.json, old.size) if old.lacks_a_row(self.layout, self.layout.indexes) else None
            case Kind.UPDATE:
                actions = self.options.actions
                only_takes_away = actions and all(isinstance(action, Remove | Delete) for action in actions)
                return (
                    None
                    if only_takes_away and not old.json
                    else self._updated(item_from(old.json or self.json))
                )
        assert_never(self.kind)

    def _updated(self, before: Item) -> tuple[bytes, int]:
        after = updated(before, self.options.actions)
        if (size := size_of_item(after)) > ITEM_BYTES_MAX:
            raise BadRequest(TOO_LARGE)
        for index in self.layout.indexes:
            if fault := fault_in_index(index, after, before):
                raise fault
        return json_of_item(after), size

    def _give_rows(self, old: Stored, new: Stored, report: Report) -> None:
        layout, held = self.layout, {row[:-NONCE_BYTES]: row for row in old.rows}
        keys = attributes_in(new.json, layout.attribute_types) if new.json else {}
        prefixes = filter(None, (row_prefix(layout, index, keys) for index in layout.indexes))
        new.rows = [held.get(prefix) or prefix + self.nonce.to_bytes(NONCE_BYTES) for prefix in prefixes]
        report.new_rows = [row for row in new.rows if row not in old.rows]
        report.old_rows = [row for row in old.rows if row not in new.rows and row[ID_PART] in layout.ids]
        if self.options.counts_index_units:
            report.index_units = index_write_units(
                layout, item_from(old.json or b"{}"), item_from(new.json or b"{}")
            )

    def _returned(self, old: bytes, new: bytes) -> bytes:
        returns, actions = self.options.returns, self.options.actions
        item = old if returns.endswith("OLD") else new if returns.endswith("NEW") else b""
        if not (item and returns.startswith("UPDATED")):
            return item
        paths = [action.path for action in actions]
        parts = projected(attributes_in(item, {path.name for path in paths}), paths)
        return json_of_item(parts) if parts else b""

    def _unchanged(self, old: Stored, report: Report) -> tuple[Stored, Report]:
        """A repeat leaves a receipt all the same, or an earlier attempt could yet take effect."""
        if not (self.attempt and self.attempt.is_repeat):
            return old, report
        answer = _encode(report) if len(report.attributes) <= ANSWER_BYTES_MAX else b""
        receipts = old.receipts.plus(self.attempt, answer, is_refused=bool(report.failure))
        return replace(old, receipts=receipts), report

    def _replay(self, old: Stored, attempt: Attempt, recall: Recall) -> Report:
        if answer := old.receipts.answers.get(attempt.call_id):
            return replace(report_in(answer), is_replayed=True)
        returns = self.options.returns
        is_as_written = returns.endswith("NEW") and old.written_by == attempt.call_id
        if recall is Recall.DONE and (returns == "NONE" or is_as_written):
            return Report(
                attributes=self._returned(b"", old.json), units=write_units(old.size), is_replayed=True
            )
        fates = {
            Recall.DONE: "has taken effect once, but the attributes that it returned are no longer known",
            Recall.REFUSED: "was refused, but the reason is no longer known",
            Recall.FORGOTTEN: "may have taken effect, since the item has had too many writes to remember all",
        }
        return Report(Failure.FORGOTTEN, f"An earlier attempt of this call {fates[recall]}")


class CheckItem(ChangeItem):
    """A condition on an item that its transaction does not write."""

    is_read_only = is_repeatable = True


def change_for(layout: Layout, write: ItemWrite, attempt: Attempt | None) -> tuple[bytes, ChangeItem]:
    """The item's key and its change. Raises `BadRequest` for all that is wrong whatever the item holds."""
    attributes, size = write.attributes, size_of_item(write.attributes)
    if write.kind is Kind.PUT:
        check_key_of_item(layout.keys, attributes)
        if size > ITEM_BYTES_MAX:
            raise BadRequest("Item size has exceeded the maximum allowed size")
        for index in () if write.is_older_than_its_indexes else layout.indexes:
            if fault := fault_in_index(index, attributes):
                raise fault
    else:
        check_key(layout.keys, attributes)
    for action in write.options.actions:
        if action.path.name in layout.keys.names:
            raise invalid(f"Cannot update attribute {action.path.name}. This attribute is part of the key")
    kind = CheckItem if write.kind is Kind.CHECK else ChangeItem
    return item_key(layout, attributes), kind(
        layout, write.kind, json_of_item(attributes), size, write.options, attempt
    )
