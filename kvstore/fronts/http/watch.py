"""`/v1/watch` as server-sent events, and the long poll of one key."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from time import monotonic

import msgspec

from kvstore.fronts.access import Access
from kvstore.fronts.http.access import grant_of
from kvstore.fronts.http.answers import NO_STORE, SMALL_ANSWER_BYTES, Answer, Send
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.kv import WAITING_GET_PARAMETERS
from kvstore.fronts.http.params import is_true, key_in_path, seconds_in
from kvstore.fronts.http.results import described
from kvstore.fronts.http.shared_reads import SharedReads
from kvstore.fronts.http.tags import etag
from kvstore.fronts.statuses import status_of
from kvstore.model.grants import Role
from kvstore.model.problems import BadRequest, CursorExpired, NotReady, Problem
from kvstore.service import Event, Service, Update

PARAMETERS = ("prefix", "initial", "cursor", "heartbeat")
WAIT_S_MAX = 300
HEARTBEAT_S = 45  # Below the minute after which proxies give up on a silent answer.
RETRY_MS = 500
POLL_S = 0.5
SENDING_BYTES_MAX = 64 << 20
_HEADERS = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no", **NO_STORE}


class WatchRoutes:
    """The handlers that wait for changes."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        self._access = access
        self._stats = service.stats
        self._sending = _Sending()
        self._reads = SharedReads()

    async def get(self, exchange: Exchange) -> Answer:
        """A passing failure ends the stream with status 200, since on any other a browser gives up."""
        query = exchange.query(PARAMETERS)
        cursor, initial = exchange.headers.last_event_id or query.get("cursor", ""), is_true(query, "initial")
        heartbeat_s = seconds_in(query, "heartbeat", 1, HEARTBEAT_S) if "heartbeat" in query else HEARTBEAT_S
        generation = self._access.generation
        exchange.wait_for_changes()
        try:
            updates = self._service.watch(
                exchange.grant, query.get("prefix", ""), cursor, initial=initial, heartbeat_s=heartbeat_s
            )
            exchange.updates = updates
            first = [await anext(updates)]
        except Problem as problem:
            if status_of(problem) != HTTPStatus.SERVICE_UNAVAILABLE:
                raise
            return Answer(200, _HEADERS, _farewell(problem))
        return Answer(
            200,
            _HEADERS,
            stream=partial(self._send_all, exchange, generation, cursor.encode(), first, updates),
        )

    async def polled(self, get: Callable[[Exchange], Awaitable[Answer]], exchange: Exchange) -> Answer:
        """Repeats `get` whenever the key may have changed."""
        query = exchange.query(WAITING_GET_PARAMETERS)
        if "wait" not in query:
            return await get(exchange)
        if "snapshot" in query:
            raise BadRequest("a snapshot never changes, so a read of one takes no wait")
        wait_s = seconds_in(query, "wait", 0, WAIT_S_MAX)
        deadline, unchanged = monotonic() + wait_s, 304 if exchange.headers.if_none_match else 404
        watch = partial(
            self._service.watch_key, exchange.grant, key_in_path(exchange.tail), heartbeat_s=WAIT_S_MAX
        )
        await watch().aclose()  # Refuses what it cannot wait for, also if the key has changed already.

        def get_again() -> Awaitable[Answer]:
            # It may have been withdrawn.
            exchange.grant = grant_of(self._access, exchange.headers, Role.READ)
            return self._read(get, exchange)

        answer = await self._read(get, exchange)
        exchange.wait_for_changes()
        with suppress(TimeoutError):
            while answer.status == unchanged and (left_s := deadline - monotonic()) > 0:
                async with asyncio.timeout(left_s):
                    with suppress(NotReady, CursorExpired):
                        async with aclosing(watch()) as updates:
                            async for update in updates:
                                if update.events and query.get("quorum") != "linearizable":
                                    exchange.raw_query = "quorum=strict"  # A smaller one could miss it.
                                if (answer := await get_again()).status != unchanged:
                                    return answer
                    if not self._service.takes_watches:  # An early answer is no failure for a proxy.
                        break
                    await asyncio.sleep(POLL_S)  # The key's own owners may still answer.
                    answer = await get_again()
        return answer

    def _read(self, get: Callable[[Exchange], Awaitable[Answer]], exchange: Exchange) -> Awaitable[Answer]:
        """The grant is checked here, since the read may run under that of another poll."""
        key = self._service.check_key(exchange.grant, key_in_path(exchange.tail), Role.READ)
        query, headers = exchange.query(WAITING_GET_PARAMETERS), exchange.headers
        request = (
            key,
            query.get("r"),
            query.get("w"),
            query.get("quorum"),
            str(headers.if_match),
            headers.if_none_match,
        )
        return self._reads.answer(request, partial(get, exchange))

    async def _send_all(
        self,
        exchange: Exchange,
        generation: int,
        last_id: bytes,
        first: list[Update],
        updates: AsyncGenerator[Update, None],
        send: Send,
    ) -> None:
        try:
            while True:
                # Existing keys can wait their turn.
                while not (first or last_id) and self._sending.is_crowded:
                    await send(b":\n\n")
                    await asyncio.sleep(POLL_S)
                update = first.pop() if first else await anext(updates)
                if generation != self._access.generation:
                    raise NotReady("the tokens have been reloaded; resume the watch")
                last_id = await self._send(exchange, update, last_id, send)
                del update  # Or an idle watcher would keep its last events in memory.
        except Problem as problem:
            self._stats.watches_cut_off += 1
            await send(_farewell(problem))

    async def _send(self, exchange: Exchange, update: Update, last_id: bytes, send: Send) -> bytes:
        """The cursor holds only after the last event. The others repeat the one before it."""
        new_id = self._service.cursor_text(update.cursor) if update.cursor else b""
        if not update.events:
            await send(_end(new_id, b"event: ready\ndata: {}\n" if update.is_ready else b":\n"))
            return new_id
        self._stats.watch_events += len(update.events)
        parts = [part for event in update.events for part in (_text_of(event), _end(last_id))]
        parts[-1] = _end(new_id)
        if (size := sum(map(len, parts))) <= SMALL_ANSWER_BYTES:
            await send(b"".join(parts))
        else:
            with self._sending.holding(update.events, size, exchange.request.transport):
                for piece in _pieces(parts):
                    await send(piece)
        return new_id


class _Sending:
    """Bounds the large events that are on their way, by cutting off those who have taken longest."""

    def __init__(self) -> None:
        self._holders: dict[int, tuple[int, set[asyncio.Transport | None]]] = {}
        self._bytes = 0

    @property
    def is_crowded(self) -> bool:
        return self._bytes > SENDING_BYTES_MAX // 4

    @contextmanager
    def holding(
        self, events: Sequence[Event], size: int, transport: asyncio.Transport | None
    ) -> Iterator[None]:
        name = id(events)  # Watchers of the same prefixes share them.
        if name not in self._holders:
            while self._holders and self._bytes + size > SENDING_BYTES_MAX:
                for slow in filter(None, self._drop(next(iter(self._holders)))):
                    slow.abort()
            self._holders[name], self._bytes = (size, set()), self._bytes + size
        holder = self._holders[name]
        holder[1].add(transport)
        try:
            yield
        finally:
            holder[1].discard(transport)
            if not holder[1] and self._holders.get(name) is holder:
                self._drop(name)

    def _drop(self, name: int) -> list[asyncio.Transport | None]:
        size, transports = self._holders.pop(name)
        self._bytes -= size
        return list(transports)


def _text_of(event: Event) -> bytes:
    if not event.text:
        data: dict[str, object] = {"key": event.key.decode()}
        if len(event.versions) == 1:
            data |= {"etag": etag(event.versions[0].tag), **described(event.versions[0])}
        elif event.versions:
            data |= {"etag": None, "siblings": list(map(described, event.versions))}
        event.text = b"event: %b\ndata: %b\n" % (
            b"put" if event.versions else b"delete",
            msgspec.json.encode(data),
        )
    return event.text


def _end(event_id: bytes, text: bytes = b"") -> bytes:
    return b"%bid: %b\n\n" % (text, event_id) if event_id else text + b"\n"


def _pieces(parts: list[bytes]) -> Iterator[bytes]:
    piece = b""
    for part in parts:
        for start in range(0, len(part), SMALL_ANSWER_BYTES):
            piece += part[start : start + SMALL_ANSWER_BYTES]
            if len(piece) >= SMALL_ANSWER_BYTES:
                yield piece
                piece = b""
    yield piece


def _farewell(problem: Problem) -> bytes:
    return f": {' '.join(problem.detail.split())}\nretry: {RETRY_MS}\n\n".encode()
