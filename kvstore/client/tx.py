"""The `tx` that a transaction's function is given."""

from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import Any, Generic, Literal, TypeVar

from kvstore.client import ops
from kvstore.client.arguments import LEFT_OUT, body_of, conditions_of, utf8
from kvstore.client.leases import Lease
from kvstore.client.models import Entry, Ttl
from kvstore.client.steps import Steps
from kvstore.client.transactions import Runs

Done = TypeVar("Done")
Entries = dict[str, Entry | None]


class Noted:
    """What a write of an `AsyncTransaction` returns. It may be awaited, and need not be."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class _Writes(Generic[Done]):
    """Writes are only noted. They take effect together, after the function has returned."""

    _done: Done

    def __init__(self, runs: Runs) -> None:
        self._runs, self._draft = runs, runs.begin()

    def put(
        self,
        key: str,
        value: bytes | str = LEFT_OUT,
        *,
        json: object = LEFT_OUT,
        ttl: Ttl | Literal["keep"] | None = None,
        content_type: str | None = None,
        content_encoding: str | None = None,
        if_match: str = LEFT_OUT,
        if_absent: bool = False,
        if_exists: bool = False,
    ) -> Done:
        """As `Client.put`. A condition that fails makes `transact` raise `ConditionFailed`."""
        body, content_type = body_of(value, json, content_type)
        conditions = conditions_of(if_match, if_absent, if_exists)
        return self._note(ops.put_op(key, body, ttl, content_type, content_encoding, conditions))

    def delete(self, key: str, *, if_match: str = LEFT_OUT) -> Done:
        """As `Client.delete`."""
        return self._note(ops.delete_op(key, if_match))

    def increment(
        self, key: str, by: int = 1, *, min: int | None = None, max: int | None = None, ttl: Ttl | None = None
    ) -> Done:
        """As `Client.increment`. It needs no read, so it causes no rerun. `get` gives the sum."""
        return self._note(ops.increment_op(key, by, min, max, ttl))

    def touch(self, key: str, ttl: Ttl | None, *, if_match: str = LEFT_OUT) -> Done:
        """As `Client.touch`, but an absent key refuses the transaction."""
        return self._note(ops.touch_op(key, ttl, if_match))

    def require(self, lease: Lease) -> Done:
        """Commit only while this lock is held. Otherwise `transact` raises `LeaseLost`."""
        self._check_running()
        check = ops.check_op(lease)
        if self._draft.lease_checks.setdefault(check["key"], check) != check:
            raise ValueError("two leases of one lock are never held together")
        return self._done

    def _note(self, op: ops.Op) -> Done:
        self._check_running()
        utf8(op["key"], "a key")
        self._draft.writes.setdefault(op["key"], []).append(op)
        return self._done

    def _reading(self, keys: Iterable[str]) -> Steps[Entries]:
        self._check_running()
        return self._runs.get_many(keys)

    def _check_running(self) -> None:
        if self._draft.has_ended:
            raise RuntimeError("this transaction's function has ended; use `tx` only inside it")


class Transaction(_Writes[None]):
    """The reads and writes of one run of the function that `Client.transact` was given."""

    _done = None

    def __init__(self, runs: Runs, run: Callable[[Steps[Entries]], Entries]) -> None:
        super().__init__(runs)
        self._run = run

    def get(self, key: str) -> Entry | None:
        """The key's value after this function's own writes, or None. Raises `Siblings` for several."""
        return self.get_many([key])[key]

    def get_many(self, keys: Iterable[str]) -> Entries:
        """As `get` for up to 1,000 keys, in one request."""
        return self._run(self._reading(keys))


class AsyncTransaction(_Writes[Noted]):
    """As `Transaction`, for `AsyncClient.transact`. Its reads are awaited."""

    _done = Noted()

    def __init__(self, runs: Runs, run: Callable[[Steps[Entries]], Awaitable[Any]]) -> None:
        super().__init__(runs)
        self._run = run

    async def get(self, key: str) -> Entry | None:
        """As `Transaction.get`."""
        return (await self.get_many([key]))[key]

    async def get_many(self, keys: Iterable[str]) -> Entries:
        """As `Transaction.get_many`."""
        entries: Entries = await self._run(self._reading(keys))
        return entries
