"""The key that says what has become of a transaction, and the atomic changes of it. No I/O.

    absent --Begin--> pending --Decide--> committed --Finish--> finished, until the window ends
       ^------Abort------'        '-----------------------------^ (if it has written nothing)

An attempt begins once, and before it takes any lock. So a lock whose ledger does not name its attempt will
never commit, or has been resolved already.
"""

from hashlib import blake2b

import msgspec

from kvstore.model.changes import Applied, Change, Effect, Verdict, new_version
from kvstore.model.key_spaces import LEDGER_MARK
from kvstore.model.versions import Holder, Version


class Ledger(msgspec.Struct, array_like=True, gc=False):
    """The value of a ledger's key."""

    holder: Holder
    fingerprint: bytes  # Of the request. Empty if it has no id, so that nobody will ask for its answer.
    effects: list[Effect] | None = None  # None while it is pending.
    written_keys: list[bytes] = []  # Of a committed one, until their locks have all been resolved.
    window_ms: int = 0  # Its own, in place of the node's.

    def is_pending_for(self, attempt: int) -> bool:
        return self.holder.attempt == attempt and self.effects is None

    def commits(self, attempt: int) -> bool:
        return self.holder.attempt == attempt and bool(self.written_keys)


_decode = msgspec.msgpack.Decoder(Ledger).decode


def key_for(*names: bytes) -> bytes:
    """A key in the ledgers' space. It is a hash, so it gives away neither a token nor an id."""
    return bytes([LEDGER_MARK]) + blake2b(msgspec.msgpack.encode(names), digest_size=16).hexdigest().encode()


def ledger_in(versions: list[Version]) -> Ledger | None:
    return _decode(versions[0].value) if versions else None


class Begin(Change):
    """Makes the ledger pending for an attempt, unless it is decided or a repeat has only just begun."""

    holder: Holder
    fingerprint: bytes
    window_ms: int = 0

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        if (ledger := ledger_in(live)) and not self._may_replace(ledger, abs(now_ms - live[0].written_ms)):
            return live, Verdict.DONE
        return _stored(Ledger(self.holder, self.fingerprint, window_ms=self.window_ms), now_ms), Verdict.DONE

    def _may_replace(self, ledger: Ledger, age_ms: int) -> bool:
        is_given_up = ledger.holder.run == self.holder.run or age_ms >= ledger.holder.patience_ms
        return ledger.effects is None and ledger.fingerprint == self.fingerprint and is_given_up


class Decide(Change):
    """Commits an attempt, or records its refusal. It fails unless the ledger is pending for that attempt."""

    attempt: int
    effects: list[Effect]
    written_keys: list[bytes]
    window_ms: int

    returns_the_value = False

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        ledger = ledger_in(live)
        if not (ledger and ledger.holder.attempt == self.attempt):
            return live, Verdict.CONDITION_FAILED
        if ledger.effects is not None:
            return live, Verdict.DONE
        ledger.effects, ledger.written_keys = self.effects if ledger.fingerprint else [], self.written_keys
        return _stored(ledger, now_ms, self.window_ms), Verdict.DONE


class Abort(Change):
    """Sees to it that an attempt commits no more, and returns the ledger, which shows whether it has."""

    attempt: int

    is_repeatable = True

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        ledger = ledger_in(live)
        return [] if ledger and ledger.is_pending_for(self.attempt) else live, Verdict.DONE


class Finish(Change):
    """Notes that all the locks of a committed attempt have been resolved."""

    attempt: int
    window_ms: int

    is_repeatable = True
    returns_the_value = False

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        if not ((ledger := ledger_in(live)) and ledger.commits(self.attempt)):
            return live, Verdict.DONE
        ledger.written_keys = []
        return _stored(ledger, now_ms, self.window_ms) if ledger.fingerprint else [], Verdict.DONE


def _stored(ledger: Ledger, now_ms: int, window_ms: int = 0) -> list[Version]:
    """The window begins only once no lock depends on the ledger."""
    expires_ms = now_ms + (ledger.window_ms or window_ms) if window_ms and not ledger.written_keys else 0
    return [new_version(msgspec.msgpack.encode(ledger), now_ms, expires_ms)]
