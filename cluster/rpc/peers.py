"""Makes and serves calls between nodes. A method that a node does not know is refused, not fatal."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from math import inf
from types import CoroutineType
from typing import Any, Protocol

import msgspec

from cluster.errors import CallFailed, Reason
from cluster.placement.ring import Member, NodeId
from cluster.placement.topology import Topology
from cluster.ports import Network, StateStore
from cluster.rpc import frames
from cluster.rpc.frames import Envelope, Header, Route
from cluster.rpc.methods import Method, Reply, Request
from cluster.rpc.pieces import PIECE, Assembler, OnAcknowledged, Outgoing, Piece, Splitter
from cluster.tasks import Tasks

ANYONE = 0  # The target of a call to an address, whoever is there.
SWEEP_S = 0.05  # One timer serves all time-outs, so they fire up to this much late.
LATE_S = 0.05
SLOW_CALLS_MAX = 256
HELD_CALLS_MAX = 1024
WHOLE_BYTES_MAX = {False: 256 << 10, True: 8 << 10}  # By whether it is bulk. A larger message goes in pieces.

Mark = tuple[int, int]  # A boot and a call id: a point in the sequence of all calls that a node makes.

# The tables of handlers and of calls under way mix methods, so here types are erased.
_AnyMethod = Method[Any, Any]


class Roster(Protocol):
    """Who this node is, and who the others are."""

    me: Member
    boot: int
    topology: Topology

    def address_of(self, node: NodeId) -> str | None: ...


class _Call(msgspec.Struct):
    deadline: float
    route: Route
    method: _AnyMethod
    on_reply: Callable[[NodeId, Any], None]
    started: float


class Peers:
    """This node's end of all calls: it batches them into frames, times them out, and runs handlers."""

    def __init__(
        self, roster: Roster, state: StateStore, network: Network, first_call: int, tasks: Tasks
    ) -> None:
        """`first_call` is random, so that a late reply to an earlier life matches no call of this one."""
        self._roster = roster
        self._me = roster.me.id
        self._state = state
        self._network = network
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._handlers: dict[str, tuple[_AnyMethod, Callable[[Any], Any]]] = {}
        self._first_waits: dict[str, Callable[[Any], Awaitable[None] | None]] = {}
        self._outbox: dict[Route, list[bytes]] = {}
        self._pending: dict[int, _Call] = {}
        self._last_call = first_call
        self._sweeping = False
        self._slow_calls = 0
        self._silent_since: dict[NodeId, float] = {}
        self._unlinked: set[NodeId] = set()  # Those that have sent nothing since the link to them was lost.
        self._splitter, self._assembler = Splitter(self._send_piece), Assembler()
        stored = state.load("fences")
        self.barrier = msgspec.msgpack.decode(stored, type=dict[NodeId, Mark]) if stored else {}
        self.bytes_sent: Counter[str] = Counter()  # By method, requests and replies together.
        self.failed_calls: Counter[str] = Counter()  # By reason.
        self.on_mistaken_identity: Callable[[Header], None] = lambda header: None
        self.on_other_topology: Callable[[NodeId | str], object] = lambda peer: None
        self.on_latency: Callable[[NodeId, str, float], None] = lambda peer, method, seconds: None
        self.frame_watchers: list[Callable[[Header], None]] = []
        self.progress_heard_of: Callable[[NodeId], tuple[int, int] | None] = lambda node: None
        # Members that have yet to confirm this node's data directory, and the node itself while it abstains.
        # A call that `vouches` and involves one of them waits for `confirm` first.
        self.unconfirmed: set[NodeId] = set()
        self.confirm: Callable[[NodeId], asyncio.Future[CallFailed | None] | CallFailed]
        self._held_calls = 0
        # While it is set, it is handed each reply to a `same_epoch` call, after the means to send it.
        self.withhold: Callable[[Callable[[object], None], object], None] | None = None
        self._own_answers_until = self._disowned_until = (
            0.0  # Deadlines of calls that this node made to itself.
        )
        self._progress_at_start = state.progress
        self.heard: set[NodeId] = set()  # From whom a frame has come since this node started.
        network.attach(self._receive, self._lost)

    @property
    def progress(self) -> int:
        """The count of syncs, or 0 before this run's first, as a power loss could yet erase the run."""
        return self._state.progress if self._state.progress > self._progress_at_start else 0

    def disown_own_answers(self) -> None:
        """Fail the further calls of every round in which this node may have counted its own answer."""
        self._disowned_until = self._own_answers_until

    def serve(
        self,
        method: Method[Request, Reply],
        handler: "Callable[[Request], Reply | asyncio.Future[Reply | CallFailed]]",
        wait_first: Callable[[Request], Awaitable[None] | None] | None = None,
    ) -> None:
        """A handler returns its reply, or a future of it, or raises `CallFailed`.

        `wait_first` may give something to await. The call is then checked as if it had only just come.
        """
        self._handlers[method.name] = (method, handler)
        if wait_first:
            self._first_waits[method.name] = wait_first

    def serve_slowly(
        self, method: Method[Request, Reply], handler: Callable[[Request], Coroutine[Any, Any, Reply]]
    ) -> None:
        self._handlers[method.name] = (method, handler)

    def serve_later(
        self, method: Method[Request, Reply], handler: "Callable[[Request], asyncio.Future[Reply]]"
    ) -> None:
        """Serve a method whose handler returns a future, and itself bounds how many are outstanding."""
        self._handlers[method.name] = (method, handler)

    def call(
        self,
        peer: NodeId | str,
        method: Method[Request, Reply],
        request: Request,
        on_reply: Callable[[NodeId, Reply | CallFailed], None],
        epoch: int = 0,
        deadline: float = 0,
    ) -> None:
        """Call a node by id or by address. `on_reply` runs exactly once, possibly before this returns.

        The call waits for the method's time-out, or until `deadline` if that is later.
        """
        if 0 < deadline <= self._disowned_until and method.vouches and not isinstance(peer, str):
            on_reply(peer, CallFailed(Reason.DAMAGED, "the caller's data directory is from the past"))
            return
        if peer in self.unconfirmed and method.vouches and not isinstance(peer, str):
            again = partial(self.call, peer, method, request, on_reply, epoch, deadline)
            self._hold(peer, deadline, again, partial(on_reply, peer))
            return
        if peer == self._me:
            if deadline > self._own_answers_until and method.vouches:
                self._own_answers_until = deadline
            check = partial(self._check_in_time, deadline) if deadline else None
            self._wait_and_dispatch(method.name, epoch, request, partial(on_reply, self._me), check)
            return
        node, address = (ANYONE, peer) if isinstance(peer, str) else (peer, self._roster.address_of(peer))
        if address is None:
            on_reply(node, CallFailed(Reason.WRONG_NODE, "not a member"))
            return
        route = Route(address, node, method.bulk)
        call_id = self._await_reply(route, method, on_reply, deadline)
        self._post(
            route, method.name, call_id, frames.request_message(call_id, method.name, epoch, request), False
        )

    def ask(
        self,
        peer: NodeId | str,
        method: Method[Request, Reply],
        request: Request,
        *,
        epoch: int = 0,
        deadline: float = 0,
    ) -> "asyncio.Future[Reply]":
        answer: asyncio.Future[Reply] = self._loop.create_future()

        def on_reply(_: NodeId, outcome: Reply | CallFailed) -> None:
            if answer.done():
                return
            if isinstance(outcome, CallFailed):
                answer.set_exception(CallFailed(outcome.reason, outcome.detail))
                answer.exception()  # The asker may be cancelled before it looks; that is no error.
            else:
                answer.set_result(outcome)

        self.call(peer, method, request, on_reply, epoch, deadline)
        return answer

    def is_late(self, node: NodeId) -> bool:
        """Whether a call to this node has been followed by a noticeable silence, or its link was lost."""
        since = self._silent_since.get(node)
        return node in self._unlinked or (since is not None and self._loop.time() - since > LATE_S)

    def silence_s(self, node: NodeId) -> float:
        return self._loop.time() - self._silent_since.get(node, self._loop.time())

    def links_are_behind(self) -> bool:
        return self._splitter.is_behind()

    async def settle(self) -> Mark:
        """Wait until every `same_epoch` call made so far has ended, and return a mark that follows them."""
        last = self._last_call
        # Polling suits a wait that is rare, and that the calls' time-outs bound.
        while any(call.method.same_epoch and at <= last for at, call in self._pending.items()):  # noqa: ASYNC110
            await asyncio.sleep(SWEEP_S)
        return self._roster.boot, last + 1

    def refuse_before(self, marks: list[tuple[NodeId, Mark]]) -> None:
        """From now on, refuse `same_epoch` calls that were made before these marks."""
        self.barrier = {node: max(mark, self.barrier.get(node, mark)) for node, mark in marks}
        self._state.save("fences", msgspec.msgpack.encode(self.barrier))

    def _hold(
        self, node: NodeId, deadline: float, go_on: Callable[[], None], fail: Callable[[CallFailed], None]
    ) -> None:
        """Go on once the node is confirmed. A call with no deadline fails, or a barrier could miss it."""

        def on_ended(ended: asyncio.Future[CallFailed | None]) -> None:
            self._held_calls -= 1
            if ended.cancelled():  # The node is stopping.
                return
            failure = ended.result()
            if self._loop.time() >= deadline:
                fail(CallFailed(Reason.TIMEOUT))
            # The question may have been lost before this call came, so a call with time left asks again.
            elif failure and not (failure.reason == Reason.TIMEOUT and deadline < inf):
                fail(CallFailed(failure.reason, failure.detail))
            else:
                go_on()

        confirming = self.confirm(node)
        if isinstance(confirming, CallFailed):
            fail(confirming)
        elif not deadline or self._held_calls >= HELD_CALLS_MAX:
            fail(CallFailed(Reason.BUSY, "a data directory has yet to be confirmed"))
        else:
            self._held_calls += 1
            confirming.add_done_callback(on_ended)

    def _await_reply(
        self, route: Route, method: _AnyMethod, on_reply: Callable[[NodeId, Any], None], deadline: float
    ) -> int:
        now = self._loop.time()
        self._last_call += 1
        self._pending[self._last_call] = _Call(
            max(deadline, now + method.timeout_s), route, method, on_reply, now
        )
        if not method.waits:
            self._silent_since.setdefault(route.node, now)
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(SWEEP_S, self._sweep)
        return self._last_call

    def _post(self, route: Route, name: str, call_id: int, message: bytes, is_reply: bool) -> None:
        self.bytes_sent[name] += len(message)
        if len(message) <= WHOLE_BYTES_MAX[route.bulk]:
            self._enqueue(route, message)
            return
        route = Route(route.address, route.node, True)
        if is_reply:  # Its caller sees the progress, and times out if there is none.
            outgoing = Outgoing(route, call_id, True, message, lambda: True, lambda failure: None)
        else:
            on_progress, on_failure = partial(self._prolong, call_id), partial(self._resolve, call_id)
            outgoing = Outgoing(route, call_id, False, message, on_progress, on_failure)
        self._splitter.start(outgoing)

    def _send_piece(self, route: Route, piece: Piece, on_acknowledged: OnAcknowledged) -> None:
        call_id = self._await_reply(route, PIECE, on_acknowledged, 0)
        self._enqueue(route, frames.request_message(call_id, PIECE.name, 0, piece))

    def _prolong(self, call_id: int) -> bool:
        if call := self._pending.get(call_id):
            call.deadline = max(call.deadline, self._loop.time() + call.method.timeout_s)
        return call is not None

    def _enqueue(self, route: Route, message: bytes) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.setdefault(route, []).append(message)

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, {}
        roster = self._roster
        topology = roster.topology
        for route, messages in outbox.items():
            target = topology.nodes.get(route.node)
            name = target.name if target else ""
            header = Header(
                topology.cluster_id,
                self._me,
                roster.boot,
                roster.me.address,
                route.node,
                name,
                self.progress,
                self.progress_heard_of(route.node),
            )
            for frame, contents in frames.frames_of(header, messages):
                if not self._network.send(route.address, route.bulk, frame):
                    failure = CallFailed(Reason.BUSY, "too much already waits to be sent to it")
                    for message in contents:
                        self._resolve(frames.parse_message(message).call_id, failure)

    def _receive(self, frame: bytes) -> None:
        """Raises `ValueError` for a frame that cannot be understood."""
        header, envelopes = frames.parse_frame(frame)
        if self._silent_since.pop(header.sender, None) is not None:
            self.heard.add(header.sender)
        self._unlinked.discard(header.sender)
        for watcher in self.frame_watchers:
            watcher(header)
        for envelope in envelopes:
            self._open(header, envelope)

    def _open(self, header: Header, envelope: Envelope) -> None:
        if envelope.label is None:
            self._on_reply(envelope)
        elif envelope.request:
            self._on_request(header, envelope, envelope.label)
        else:
            if envelope.label == Reason.OTHER_EPOCH:
                self.on_other_topology(header.sender)
            elif envelope.label == Reason.REMOVED:  # This node may never have known the one that says so.
                self.on_other_topology(header.sender_address)
            self._resolve(
                envelope.call_id, CallFailed(envelope.label, frames.decode_detail(envelope.content))
            )

    def _on_reply(self, envelope: Envelope) -> None:
        if call := self._pending.pop(envelope.call_id, None):
            try:
                reply = call.method.decode_reply(envelope.content)
            except msgspec.DecodeError as error:
                reply = CallFailed(Reason.BAD_REPLY, f"its reply cannot be read: {error}")
            self._note_latency(call)
            call.on_reply(call.route.node, reply)

    def _on_request(self, header: Header, envelope: Envelope, name: str) -> None:
        method = PIECE if name == PIECE.name else self._handlers[name][0] if name in self._handlers else None
        route = Route(header.sender_address, header.sender, bool(method and method.bulk))
        reply = partial(self._reply, route, name if method else "unknown", envelope.call_id)
        try:
            if method is None:
                raise CallFailed(Reason.BAD_CALL, "unknown method")
            self._admit(header, envelope.call_id, method)
            if method.vouches and not self.unconfirmed.isdisjoint((self._me, header.sender)):
                node = self._me if self._me in self.unconfirmed else header.sender
                self._hold(node, inf, partial(self._on_request, header, envelope, name), reply)
                return
            epoch, request = frames.decode_epoch(envelope.content), method.decode_request(envelope.request)
            whole = self._take_piece(header, request) if isinstance(request, Piece) else None
        except msgspec.DecodeError as error:
            reply(CallFailed(Reason.BAD_CALL, str(error)))
        except CallFailed as failure:
            reply(failure)
        else:
            if method is not PIECE:
                self._wait_and_dispatch(
                    name, epoch, request, reply, partial(self._admit, header, envelope.call_id, method)
                )
                return
            reply(None)
            if whole:
                self._open(header, frames.parse_message(whole))

    def _take_piece(self, header: Header, piece: Piece) -> bytes | None:
        if piece.is_reply and not self._prolong(piece.call_id):
            raise CallFailed(Reason.TIMEOUT, "nobody waits for this any more")
        return self._assembler.add(header.sender, piece)

    def _admit(self, header: Header, call_id: int, method: _AnyMethod) -> None:
        topology = self._roster.topology
        if (
            header.sender not in topology.nodes
            and header.sender in topology.removed
            and not method.for_strangers
        ):
            raise CallFailed(Reason.REMOVED)
        if header.target not in (self._me, ANYONE):
            self.on_mistaken_identity(header)
            raise CallFailed(Reason.WRONG_NODE, "another node is at its address")
        if header.cluster_id != topology.cluster_id and (
            not method.for_strangers or (header.cluster_id and topology.cluster_id)
        ):
            raise CallFailed(Reason.OTHER_CLUSTER)
        if method.same_epoch and (header.boot, call_id) < self.barrier.get(header.sender, (0, 0)):
            raise CallFailed(Reason.BEHIND_BARRIER)

    def _check_in_time(self, deadline: float) -> None:
        if self._loop.time() >= deadline:
            raise CallFailed(Reason.TIMEOUT)

    def _wait_and_dispatch(
        self,
        name: str,
        epoch: int,
        request: object,
        reply: Callable[[Any], None],
        check: Callable[[], None] | None,
    ) -> None:
        wait_first = self._first_waits.get(name)
        if wait_first and check and self._slow_calls < SLOW_CALLS_MAX and (waiting := wait_first(request)):
            self._start_slow_call(self._dispatch_later(waiting, check, name, epoch, request, reply), waiting)
        else:
            self._dispatch(name, epoch, request, reply)

    async def _dispatch_later(
        self,
        waiting: Awaitable[None],
        check: Callable[[], None],
        name: str,
        epoch: int,
        request: object,
        reply: Callable[[Any], None],
    ) -> None:
        try:
            await waiting
            check()
        except CallFailed as failure:
            reply(failure)
        else:
            self._dispatch(name, epoch, request, reply)
        finally:
            self._slow_calls -= 1

    def _dispatch(self, name: str, epoch: int, request: object, reply: Callable[[Any], None]) -> None:
        method, handler = self._handlers[name]
        try:
            if method.same_epoch and epoch != self._roster.topology.epoch:
                raise CallFailed(Reason.OTHER_EPOCH)
            result = handler(request)
        except CallFailed as failure:
            reply(failure.with_traceback(None))
            return
        if isinstance(result, asyncio.Future):
            result.add_done_callback(lambda done: self._conclude(method, done.result(), reply))
        elif not isinstance(result, CoroutineType):
            self._conclude(method, result, reply)
        elif self._slow_calls < SLOW_CALLS_MAX:
            self._start_slow_call(self._await_result(method, result, reply), result)
        else:
            result.close()
            reply(CallFailed(Reason.BUSY, "too many calls are running"))

    def _start_slow_call(self, call: Coroutine[Any, Any, None], awaited: object) -> None:
        self._slow_calls += 1
        task = self._tasks.spawn(call)
        if isinstance(awaited, CoroutineType):  # The call may be cancelled before it gets to await this.
            task.add_done_callback(lambda _: awaited.close())

    async def _await_result(
        self, method: _AnyMethod, work: Coroutine[Any, Any, object], reply: Callable[[Any], None]
    ) -> None:
        try:
            self._conclude(method, await work, reply)
        except CallFailed as failure:
            reply(failure)
        finally:
            self._slow_calls -= 1

    def _conclude(self, method: _AnyMethod, result: object, reply: Callable[[Any], None]) -> None:
        if self.withhold and method.same_epoch:
            reply = partial(self.withhold, reply)
        if method.durable:
            self._state.after_sync(lambda failure: reply(failure or result))
        else:
            reply(result)

    def _reply(self, route: Route, name: str, call_id: int, outcome: object) -> None:
        self._post(route, name, call_id, frames.reply_message(call_id, outcome), True)

    def _resolve(self, call_id: int, failure: CallFailed) -> None:
        if call := self._pending.pop(call_id, None):
            self.failed_calls[failure.reason if failure.reason in list(Reason) else "other"] += 1
            if failure.reason == Reason.TIMEOUT:
                self._note_latency(call)
            call.on_reply(call.route.node, failure)

    def _note_latency(self, call: _Call) -> None:
        if not (call.method.waits or call.route.bulk or call.route.node == ANYONE):
            self.on_latency(call.route.node, call.method.name, self._loop.time() - call.started)

    def _lost(self, address: str, cause: str) -> None:
        roster = self._roster
        self._unlinked.update(node for node in roster.topology.nodes if roster.address_of(node) == address)
        for call_id in [call_id for call_id, call in self._pending.items() if call.route.address == address]:
            self._resolve(call_id, CallFailed(Reason.UNREACHABLE, cause))

    def _sweep(self) -> None:
        self._sweeping = bool(self._pending)
        if self._sweeping:
            self._loop.call_later(SWEEP_S, self._sweep)
        now = self._loop.time()
        for call_id in [call_id for call_id, call in self._pending.items() if call.deadline <= now]:
            self._resolve(call_id, CallFailed(Reason.TIMEOUT))


def ignore_reply(node: NodeId, outcome: object) -> None:
    """Discard the outcome of a call whose loss is made good elsewhere."""
