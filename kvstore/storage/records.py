"""This node's own copy of the records, in ring order, with all that is derived from them."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence

from cluster.errors import CallFailed, Reason
from cluster.moves.hashtree import HashTree, digest_of
from cluster.moves.records import Row, first_batch
from cluster.placement.ring import CELLS, KEY_PART, TOKEN_BYTES, Span, cell_at, cell_start, key_at
from kvstore.model.encoding import (
    FLAGS_AT,
    HAS_PURGEABLE,
    HELD,
    LIVE,
    LOCKED,
    decode,
    has_dead_entries,
    holds_a_value,
    is_news,
    merge_encoded,
)
from kvstore.model.key_spaces import FIRST_PLAIN_MARK, LEDGER_MARK, TABLE_MARK
from kvstore.model.versions import RELEASED, proposed_state
from kvstore.storage.changelog import ChangeLog
from kvstore.storage.damage import Damage, refusal
from kvstore.storage.deadlines import Deadlines
from kvstore.storage.disk import DERIVED_SPACES, INDEX, PURGEABLE, RECORDS, UNSETTLED, KeyWrite, Room, whole
from kvstore.storage.index import KeyIndex, entry_for
from kvstore.storage.store import NO_ROOM, Store
from kvstore.storage.treelog import TreeLog

RECOUNT_RECORDS = 2000
RECOUNT_BYTES = 4 << 20
SLOT_BYTES_MAX = 256  # What a ballot adds to a record.

_MASK = (1 << 64) - 1

Edit = tuple[bytes, bytes | None, bytes | None]  # A position, the record there, and the one to put there.


def check_rows(rows: Sequence[Row]) -> None:
    """Keep what this release cannot read out of the store."""
    try:
        for position, record in rows:
            if len(position) <= TOKEN_BYTES:
                raise ValueError("a position has no key")
            decode(record)
    except ValueError as error:
        raise CallFailed(Reason.BAD_CALL, str(error)) from error


def _takes_room(position: bytes, old: bytes | None, new: bytes | None) -> bool:
    """What ends a transaction takes none, or a full disk would keep its keys from being read."""
    if new is None or not holds_a_value(new):
        return False
    if old is None or not holds_a_value(old):
        return True
    ends_a_lock = old[FLAGS_AT] & LOCKED and not proposed_state(decode(new)).holder
    return len(new) > len(old) + SLOT_BYTES_MAX and not (ends_a_lock or position[TOKEN_BYTES] == LEDGER_MARK)


def _add_hidden_changes(
    changes: list[KeyWrite], unsettled: dict[bytes, bool], position: bytes, old_flags: int, new_flags: int
) -> None:
    """A ledger is unsettled until it has a deadline. Nobody watches a hidden key, so it gets no grace."""
    if position[TOKEN_BYTES] == LEDGER_MARK:
        was, now = (bool(it & HELD) or it & (LIVE | HAS_PURGEABLE) == LIVE for it in (old_flags, new_flags))
    else:
        was, now = bool(old_flags & HELD), bool(new_flags & HELD)
        if (entry := entry_for(new_flags)) != entry_for(old_flags):
            changes.append((INDEX + position[KEY_PART], entry))
    if was != now:
        unsettled[position] = now
    was, now = (it & (LIVE | HAS_PURGEABLE) == HAS_PURGEABLE for it in (old_flags, new_flags))
    if was != now:
        changes.append((PURGEABLE + position, bytes(8) if now else None))


class Records:
    """Reads and merges records. Each write keeps the hash tree, the index and the logs current with it."""

    def __init__(
        self, store: Store, damage: Damage, now_ms: Callable[[], int], is_level_2: Callable[[], bool]
    ) -> None:
        self._store = store
        self._damage = damage
        self._now_ms = now_ms
        self._is_level_2 = is_level_2
        self.deadlines = Deadlines(store, is_level_2)
        self.index = KeyIndex(store, damage, self.deadlines, is_level_2)
        self.changes = ChangeLog(store)
        self.watermark = int.from_bytes(store.load("watermark") or b"")  # No higher stamp was ever purged.
        self.reloads = 0  # At each, this node may have lost records that others still hold.
        self.freed_bytes = 0
        self.unsettled: dict[bytes, None] = {}  # The positions of `UNSETTLED`, which is slow to scan.
        # Given edits of items and rows, it returns what must be written together with them.
        self.derive_from_tables: Callable[[list[Edit]], list[KeyWrite]] = lambda edits: []
        self._counted_below: bytes | None = None  # During a recount, the tree has only positions below this.
        self._reload()
        store.on_reload(self._reload)

    @property
    def tree(self) -> HashTree:
        return self._tree_log.tree

    @property
    def live_keys(self) -> int:
        return self._tree_log.live_keys

    def raise_watermark(self, watermark: int) -> None:
        if watermark > self.watermark:
            self.watermark = watermark
            self._store.save("watermark", watermark.to_bytes(8))

    def check_vouched(self, spans: Sequence[Span]) -> None:
        self._damage.check_counted()
        self._damage.check_spans(spans)

    def get(self, position: bytes) -> bytes | None:
        """The record at a position. Raises `CallFailed` if damage may have cost it."""
        if self._damage.spans and self._damage.doubts(cell_at(position)):
            raise refusal()
        return self._store.get(RECORDS + position)

    def warm(self, positions: Iterable[bytes]) -> Awaitable[None] | None:
        return self._store.warm(RECORDS + position for position in positions)

    def are_synced(self, positions: Iterable[bytes]) -> bool:
        return self._store.are_synced(RECORDS + position for position in positions)

    def get_unvouched(self, position: bytes) -> bytes | None:
        return self._store.get(RECORDS + position)

    def scan(self, start: bytes, end: bytes) -> Iterator[Row]:
        """The stored records between two positions, including those in doubted cells."""
        return self._store.scan(RECORDS, start, end)

    def purgeable(self, start: bytes) -> Iterator[tuple[bytes, int]]:
        """Positions with something to purge, each with the time from which its grace period counts."""
        return ((position, int.from_bytes(since)) for position, since in self._store.scan(PURGEABLE, start))

    def merge(self, rows: Sequence[Row], *, is_from_paxos: bool = False) -> None:
        check_rows(rows)
        get = self._store.get
        latest: dict[bytes, bytes] = {}
        edits: list[Edit] = []
        for position, record in rows:
            old = latest.get(position) or get(RECORDS + position)
            new = record if old is None else merge_encoded(old, record)
            if new != old:
                latest[position] = new
                edits.append((position, old, new))
        self.apply(edits, is_from_paxos=is_from_paxos)

    def announce(self, rows: Sequence[Row]) -> None:
        self._damage.check_counted()
        if self._is_level_2():
            keys = [key_at(position) for position, _ in rows if position[TOKEN_BYTES] >= FIRST_PLAIN_MARK]
            self._store.write([self.changes.entry(keys)])

    def discard(self, rows: Sequence[Row]) -> None:
        self.apply([(position, record, None) for position, record in rows], is_logged=False)

    def wipe(self) -> None:
        if self._is_level_2():
            self.changes.wipe_with_the_store()
        else:
            self._store.wipe()

    def apply(self, edits: Sequence[Edit], *, is_logged: bool = True, is_from_paxos: bool = False) -> None:
        """Write the edits. If some have no room, the others are made and `CallFailed` is raised."""
        if self._store.room() is Room.EXHAUSTED and (
            refused := {position for position, old, new in edits if _takes_room(position, old, new)}
        ):
            self.apply(
                [edit for edit in edits if edit[0] not in refused],
                is_logged=is_logged,
                is_from_paxos=is_from_paxos,
            )
            raise CallFailed(Reason.STORAGE, NO_ROOM)
        changes: list[KeyWrite] = [(RECORDS + position, new) for position, _, new in edits]
        # Until a recount has begun, the log may be damaged. It is then thrown away.
        if is_logged and self._is_level_2() and self._counted_below != b"":
            keys = [
                position[KEY_PART]
                for position, old, new in edits
                if position[TOKEN_BYTES] >= FIRST_PLAIN_MARK
                and (is_news(old, new, is_from_paxos) if new else old and old[FLAGS_AT] & LIVE)
            ]
            if keys:
                changes.append(self.changes.entry(keys))
        if self._counted_below is not None:
            edits = [edit for edit in edits if edit[0] < self._counted_below]
        if edits:
            self._commit(changes, edits)
        elif changes:
            self._store.write(changes)

    def recount_some(self) -> bool:
        """Work out the next part of what is derived again. Returns whether all is done."""
        if self._counted_below is None:
            return True
        if not self._counted_below:
            self._store.check_writable()  # Or each try on a full disk would use up an era.
            if self._is_level_2():
                self.changes.begin_era()
            self._store.delete_ranges([whole(space) for space in DERIVED_SPACES])
            self.changes.forget()
        rows = first_batch(self.scan(self._counted_below, cell_start(CELLS)), RECOUNT_RECORDS, RECOUNT_BYTES)
        if rows:
            self._commit([], [(position, None, record) for position, record in rows])
        self._counted_below = rows[-1][0] + b"\0" if rows else None
        return not rows

    def _commit(self, changes: list[KeyWrite], edits: Iterable[Edit]) -> None:
        """Write `changes`, with what `edits` do to the tree and to the lists that are derived."""
        words: list[int] = []
        unsettled: dict[bytes, bool] = {}
        table_edits: list[Edit] = []
        live_keys, is_indexed = self._tree_log.live_keys, self._is_level_2()
        for position, old, new in edits:
            digest = size = old_flags = new_flags = 0
            if new is not None:
                digest, size, new_flags = digest_of(position, new), len(position) + len(new), new[FLAGS_AT]
            if old is not None:
                digest = (digest - digest_of(position, old)) & _MASK
                size -= len(position) + len(old)
                old_flags = old[FLAGS_AT]
                if size < 0 and not new_flags & LIVE:
                    self.freed_bytes -= size
            words += (cell_at(position), digest, size & _MASK)
            if (new_flags | old_flags) & HAS_PURGEABLE:
                self.deadlines.add_changes(changes, RECORDS + position, old, new)
            if position[TOKEN_BYTES] < FIRST_PLAIN_MARK:
                if new_flags != old_flags:
                    _add_hidden_changes(changes, unsettled, position, old_flags, new_flags)
                if position[TOKEN_BYTES] == TABLE_MARK:
                    table_edits.append((position, old, new))
                continue
            if new_flags != old_flags:
                live_keys += (new_flags & LIVE) - (old_flags & LIVE)
                if is_indexed and (entry := entry_for(new_flags)) != entry_for(old_flags):
                    changes.append((INDEX + position[KEY_PART], entry))
                if bool(new_flags & HELD) != bool(old_flags & HELD):
                    unsettled[position] = bool(new_flags & HELD)
            if new_flags & HAS_PURGEABLE:
                changes.append((PURGEABLE + position, self._purgeable_since(position, new).to_bytes(8)))
            elif old_flags & HAS_PURGEABLE:
                changes.append((PURGEABLE + position, None))
        if table_edits:
            changes += self.derive_from_tables(table_edits)
        for position, is_unsettled in unsettled.items():
            changes.append((UNSETTLED + position, b"" if is_unsettled else None))
        self._tree_log.commit(changes, words, live_keys)
        for position, is_unsettled in unsettled.items():
            if is_unsettled:
                self.unsettled[position] = None
            else:
                self.unsettled.pop(position, None)

    def _purgeable_since(self, position: bytes, data: bytes | None) -> int:
        record, now_ms = decode(data), max(0, self._now_ms())
        times = [
            v.written_ms if v.expires_ms == RELEASED else v.expires_ms
            for v in record.versions
            if v.expires_ms > 0
        ]
        if record.versions and has_dead_entries(record):
            # Later writes do not restart the wait, or a key in daily use would never be pruned.
            since = self._store.get(PURGEABLE + position)
            times.append(min(now_ms, int.from_bytes(since)) if since else now_ms)
        return min(times, default=now_ms)

    def _reload(self) -> None:
        self.reloads += 1
        self._tree_log = TreeLog(self._store)
        self._counted_below, self.unsettled = None, {}
        try:
            self._damage.check_counted()
            self._tree_log.load()
            self.unsettled = dict.fromkeys(position for position, _ in self._store.scan(UNSETTLED))
        except CallFailed as failure:
            if failure.reason != Reason.DAMAGED:
                raise
            self._damage.set_uncounted(True)
            self._tree_log, self._counted_below = TreeLog(self._store), b""
