"""`Client` and `AsyncClient`: the same operations, carried out by two transports."""

import asyncio
import inspect
import ssl
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterator,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager, aclosing, closing, suppress
from datetime import timedelta
from functools import wraps
from os import PathLike
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack
from urllib.parse import urlsplit

from kvstore.client.blocking import BlockingTransport
from kvstore.client.errors import Unavailable
from kvstore.client.headers import CommonHeaders, Token, common_headers
from kvstore.client.holding import held_by_task, held_by_thread
from kvstore.client.leases import Lease
from kvstore.client.locks import Lock
from kvstore.client.models import Event, KeyRange, Quorums, QuorumSize, Reading
from kvstore.client.operations import Operations
from kvstore.client.routing import Router
from kvstore.client.steps import Pause, Reply, Steps
from kvstore.client.transactions import Runs
from kvstore.client.tx import AsyncTransaction, Transaction
from kvstore.client.watches import Watch

DEFAULT_URL = "http://127.0.0.1:7001"

PAGE_KEYS = 1000
P = ParamSpec("P")
T = TypeVar("T")


class _ClientBase:
    """The settings and the constructor that `Client` and `AsyncClient` share."""

    def __init__(
        self,
        urls: str | Sequence[str] = DEFAULT_URL,
        *,
        token: Token | None = None,
        tls_ca: str | PathLike[str] | None = None,
        timeout: float = 5.0,
        retry_for: float = 15.0,
        route: bool = True,
        r: QuorumSize | None = None,
        w: QuorumSize | None = None,
        strict: bool | None = None,
    ) -> None:
        """Nothing is sent before the first call.

        urls: one node or several, as a sequence or separated by commas.
        token: a client token, or the cluster secret, or a function that returns the current one.
        tls_ca: a PEM file with the authority of the nodes' certificates, if the system does not trust it.
        timeout: the seconds that one node may stay silent. Keep it over 1 s above `--request-timeout`.
        retry_for: the seconds after which a call starts no further attempt; each of `urls` gets one.
        route: whether to learn the ring, and so reach owners directly and fail over to any member.
        r, w, strict: the quorums of calls that name none. `strict=False` lets stand-ins count.
        """
        given = [_checked_url(url) for url in (urls.split(",") if isinstance(urls, str) else urls)]
        if not given:
            raise ValueError("at least one URL is needed")
        headers = common_headers(token)
        self._token_grace_s = retry_for if callable(token) else 0
        # Loading the authorities is slow.
        uses_tls = tls_ca or any(url.startswith("https:") for url in given)
        self._router = Router(given, headers, follow_ring=route, timeout_s=timeout)
        self._retry_for_s = retry_for
        self._operations = Operations(self._router, retry_for, Quorums(r=r, w=w, strict=strict))
        self._set_up(headers, ssl.create_default_context(cafile=tls_ca) if uses_tls else None)

    def _set_up(self, headers: CommonHeaders, tls: ssl.SSLContext | None) -> None:
        raise NotImplementedError


class _Paging:
    """Keeps the cursor of a listing, and how much of its limit is left."""

    def __init__(self, limit: int | None) -> None:
        self._left = limit
        self.cursor: str | None = None
        self.goes_on = limit != 0

    @property
    def page_limit(self) -> int | None:
        return self._left and min(self._left, PAGE_KEYS)

    def taken(self, items: list[T], cursor: str | None) -> list[T]:
        self._left, self.cursor = self._left and self._left - len(items), cursor
        self.goes_on = bool(cursor) and self._left != 0
        return items


def _checked_url(text: str) -> str:
    with suppress(ValueError):
        url = urlsplit(text.strip())
        is_plain = url.geturl().isprintable() and " " not in url.geturl() and url.path.isascii()
        if (
            url.scheme in ("http", "https")
            and url.hostname
            and url.port != 0
            and is_plain
            and not (url.query or url.fragment or "@" in url.netloc)
        ):
            return url._replace(netloc=url.netloc.lower().encode("idna").decode()).geturl().rstrip("/")
    raise ValueError(f"{text!r} is not a node's URL, such as {DEFAULT_URL}")


def _blocking(
    operation: Callable[Concatenate[Operations, P], Steps[T]],
) -> "Callable[Concatenate[Client, P], T]":
    @wraps(operation)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(operation(self._operations, *args, **kwargs))

    return method


def _awaitable(
    operation: Callable[Concatenate[Operations, P], Steps[T]],
) -> "Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]":
    @wraps(operation)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run(operation(self._operations, *args, **kwargs))

    return method


class Client(_ClientBase):
    """A connection to a cluster, which threads and forks may share. Close it, or use a `with` block."""

    get = _blocking(Operations.get)
    read = _blocking(Operations.read)
    put = _blocking(Operations.put)
    delete = _blocking(Operations.delete)
    increment = _blocking(Operations.increment)
    touch = _blocking(Operations.touch)
    update = _blocking(Operations.update)
    get_many = _blocking(Operations.get_many)
    put_many = _blocking(Operations.put_many)
    delete_many = _blocking(Operations.delete_many)
    batch = _blocking(Operations.batch)
    transaction = _blocking(Operations.transaction)
    keys_page = _blocking(Operations.keys_page)
    items_page = _blocking(Operations.items_page)
    delete_prefix = _blocking(Operations.delete_prefix)
    wait_for_change = _blocking(Operations.wait_for_change)
    export_page = _blocking(Operations.export_page)
    import_page = _blocking(Operations.import_page)
    tables = _blocking(Operations.tables)
    table_page = _blocking(Operations.table_page)
    import_items = _blocking(Operations.import_items)
    snapshots = _blocking(Operations.snapshots)
    create_snapshot = _blocking(Operations.create_snapshot)
    delete_snapshot = _blocking(Operations.delete_snapshot)
    restore_page = _blocking(Operations.restore_page)
    status = _blocking(Operations.status)
    grants = _blocking(Operations.grants)
    locate = _blocking(Operations.locate)
    check_ready = _blocking(Operations.check_ready)
    admin = _blocking(Operations.admin)

    def transact(self, function: Callable[[Transaction], T], *, request_id: str | None = None) -> T:
        """Run `function(tx)` as one transaction, and return its result. It reruns if what it read changes.

        Raises `ConditionFailed` if a condition or a bound of its writes fails, and `AlreadyCommitted` if a
        transaction with this `request_id` has committed. Whatever the function raises, nothing is written.
        """
        runs = Runs(self._operations.transactions, request_id)
        while True:
            try:
                result = function(Transaction(runs, self._run))
            except Exception as error:
                if self._run(runs.confirm(error)):
                    raise
            else:
                if inspect.iscoroutine(result):
                    result.close()
                    raise TypeError("an async function needs an AsyncClient")
                if self._run(runs.commit()):
                    return result

    def keys(self, prefix: str = "", *, limit: int | None = None, **keys: Unpack[KeyRange]) -> Iterator[str]:
        """The keys that start with `prefix`, in order, fetched a page at a time. `limit` is for all pages."""
        paging = _Paging(limit)
        while paging.goes_on:
            page = self.keys_page(prefix, cursor=paging.cursor, limit=paging.page_limit, **keys)
            yield from paging.taken(page.keys, page.cursor)

    def items(
        self, prefix: str = "", *, limit: int | None = None, **keys: Unpack[KeyRange]
    ) -> Iterator[tuple[str, Reading]]:
        """As `keys`, each with all that it holds."""
        paging = _Paging(limit)
        while paging.goes_on:
            page = self.items_page(prefix, cursor=paging.cursor, limit=paging.page_limit, **keys)
            yield from paging.taken(page.items, page.cursor)

    def watch(
        self, prefix: str = "", *, initial: bool = False, cursor: str | None = None
    ) -> Generator[Event, None, None]:
        """The changes of keys that start with `prefix`, for ever. With `initial`, existing keys come first.

        It reconnects by itself, and raises `CursorExpired` if that would leave a gap.
        """
        watch = Watch(self._router, self._retry_for_s, prefix, cursor, initial, self._token_grace_s)
        while True:
            with closing(self._run(watch.connect()).stream) as chunks, suppress(Unavailable):
                for chunk in chunks:
                    yield from watch.events_in(chunk)

    def lock(
        self, name: str, ttl: int | timedelta = 10, wait: float | timedelta | None = 30
    ) -> AbstractContextManager[Lease]:
        """Hold `locks/name` for a `with` block. Raises `ConditionFailed` if it is not free within `wait`."""
        return held_by_thread(Lock(self._router, name, ttl, wait), self._run)

    def _set_up(self, headers: CommonHeaders, tls: ssl.SSLContext | None) -> None:
        self._transport = BlockingTransport(headers, tls)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, steps: Steps[T]) -> T:
        outcome: Reply | Unavailable | None = None
        while True:
            try:
                step = steps.throw(outcome) if isinstance(outcome, Unavailable) else steps.send(outcome)
                outcome = None
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]  # It is the generator's T.
            if isinstance(step, Pause):
                time.sleep(step.seconds)
                continue
            try:
                outcome = self._transport.send(*step)
            except Unavailable as error:
                outcome = error


class AsyncClient(_ClientBase):
    """A client with the methods of `Client`, for asyncio. Tasks may share it. Use it in `async with`."""

    get = _awaitable(Operations.get)
    read = _awaitable(Operations.read)
    put = _awaitable(Operations.put)
    delete = _awaitable(Operations.delete)
    increment = _awaitable(Operations.increment)
    touch = _awaitable(Operations.touch)
    update = _awaitable(Operations.update)
    get_many = _awaitable(Operations.get_many)
    put_many = _awaitable(Operations.put_many)
    delete_many = _awaitable(Operations.delete_many)
    batch = _awaitable(Operations.batch)
    transaction = _awaitable(Operations.transaction)
    keys_page = _awaitable(Operations.keys_page)
    items_page = _awaitable(Operations.items_page)
    delete_prefix = _awaitable(Operations.delete_prefix)
    wait_for_change = _awaitable(Operations.wait_for_change)
    export_page = _awaitable(Operations.export_page)
    import_page = _awaitable(Operations.import_page)
    tables = _awaitable(Operations.tables)
    table_page = _awaitable(Operations.table_page)
    import_items = _awaitable(Operations.import_items)
    snapshots = _awaitable(Operations.snapshots)
    create_snapshot = _awaitable(Operations.create_snapshot)
    delete_snapshot = _awaitable(Operations.delete_snapshot)
    restore_page = _awaitable(Operations.restore_page)
    status = _awaitable(Operations.status)
    grants = _awaitable(Operations.grants)
    locate = _awaitable(Operations.locate)
    check_ready = _awaitable(Operations.check_ready)
    admin = _awaitable(Operations.admin)

    async def transact(
        self, function: Callable[[AsyncTransaction], Awaitable[T] | T], *, request_id: str | None = None
    ) -> T:
        """As `Client.transact`. A function that reads must be async."""
        runs = Runs(self._operations.transactions, request_id)
        while True:
            try:
                returned = function(AsyncTransaction(runs, self._run))
                result: T = await returned if inspect.isawaitable(returned) else returned
            except Exception as error:
                if await self._run(runs.confirm(error)):
                    raise
            else:
                if await self._run(runs.commit()):
                    return result

    async def keys(
        self, prefix: str = "", *, limit: int | None = None, **keys: Unpack[KeyRange]
    ) -> AsyncIterator[str]:
        """The keys that start with `prefix`, in order, fetched a page at a time. `limit` is for all pages."""
        paging = _Paging(limit)
        while paging.goes_on:
            page = await self.keys_page(prefix, cursor=paging.cursor, limit=paging.page_limit, **keys)
            for key in paging.taken(page.keys, page.cursor):
                yield key

    async def items(
        self, prefix: str = "", *, limit: int | None = None, **keys: Unpack[KeyRange]
    ) -> AsyncIterator[tuple[str, Reading]]:
        """As `keys`, each with all that it holds."""
        paging = _Paging(limit)
        while paging.goes_on:
            page = await self.items_page(prefix, cursor=paging.cursor, limit=paging.page_limit, **keys)
            for item in paging.taken(page.items, page.cursor):
                yield item

    async def watch(
        self, prefix: str = "", *, initial: bool = False, cursor: str | None = None
    ) -> AsyncGenerator[Event, None]:
        """As `Client.watch`."""
        watch = Watch(self._router, self._retry_for_s, prefix, cursor, initial, self._token_grace_s)
        while True:
            async with aclosing((await self._run(watch.connect())).stream) as chunks:
                with suppress(Unavailable):
                    async for chunk in chunks:
                        for event in watch.events_in(chunk):
                            yield event

    def lock(
        self, name: str, ttl: int | timedelta = 10, wait: float | timedelta | None = 30
    ) -> AbstractAsyncContextManager[Lease]:
        """Hold `locks/name` for a block. Raises `ConditionFailed` if it is not free within `wait`."""
        return held_by_task(Lock(self._router, name, ttl, wait), self._run)

    def _set_up(self, headers: CommonHeaders, tls: ssl.SSLContext | None) -> None:
        # aiohttp is slow to import, and `Client` needs none.
        from kvstore.client.awaiting import AsyncTransport

        self._transport = AsyncTransport(headers, tls)

    async def aclose(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _run(self, steps: Steps[T]) -> T:
        outcome: Reply | Unavailable | None = None
        while True:
            try:
                step = steps.throw(outcome) if isinstance(outcome, Unavailable) else steps.send(outcome)
                outcome = None
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]  # It is the generator's T.
            if isinstance(step, Pause):
                await asyncio.sleep(step.seconds)
                continue
            try:
                outcome = await self._transport.send(*step)
            except Unavailable as error:
                outcome = error
