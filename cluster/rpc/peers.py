"""Calls between nodes. All that one loop tick sends to a peer travels in one msgpack frame.

A frame is an array: a header, then requests `(call id, method, epoch, arguments)` and replies
`(call id, failure reason or nil, result)`. A method that a node does not know is refused, not fatal,
which lets a later release add methods.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import cache, partial
from types import CoroutineType
from typing import Any, NamedTuple

import msgpack
import msgspec

from cluster.errors import CallFailed, Reason
from cluster.membership.view import Membership
from cluster.placement.ring import NodeId
from cluster.ports import Environment, StateStore
from cluster.tasks import Tasks

ANYONE = 0  # The target of a call to an address, whoever is there.
FRAME_BYTES = 1 << 20  # A frame is closed once it passes this; one message is never split.
SWEEP_S = 0.05  # One timer serves all time-outs, so they fire up to this much late.
LATE_S = 0.05
SLOW_CALLS_MAX = 256

OnReply = Callable[[NodeId, CallFailed | None, Any], None]
Mark = tuple[int, int]  # A boot and a call id: a point in the sequence of all calls that a node makes.


@dataclass(frozen=True, slots=True)
class Method:
    name: str
    arguments: Any  # A tuple type. Arguments from the network are checked against it.
    fenced: bool = False  # Served only in the caller's epoch, and only if not behind a fence.
    durable: bool = False  # Answered only after a sync.
    bulk: bool = False  # Uses the second link, so that it never delays client requests.
    for_strangers: bool = False  # Served to and by nodes that have no cluster yet.
    timeout_s: float = 2.0


class Header(NamedTuple):
    cluster_id: str
    sender: NodeId
    boot: int
    sender_address: str
    target: NodeId
    target_name: str


class _Route(msgspec.Struct, frozen=True, gc=False):
    address: str
    node: NodeId
    bulk: bool


class _Call(msgspec.Struct):
    deadline: float
    route: _Route
    fenced: bool
    on_reply: OnReply


class Peers:
    def __init__(self, membership: Membership, state: StateStore, env: Environment, tasks: Tasks) -> None:
        self._membership = membership
        self._me = membership.me.id
        self._state = state
        self._network = env.network
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._packer = msgpack.Packer()
        self._handlers: dict[str, tuple[Method, Callable[..., Any]]] = {}
        self._argument_types: dict[str, Any] = {}
        self._outbox: dict[_Route, list[bytes]] = {}
        self._pending: dict[int, _Call] = {}
        # A random start keeps a late reply to an earlier life from matching a call of this one.
        self._next_call = env.rng.getrandbits(62)
        self._sweeping = False
        self._slow_calls = 0
        self._silent_since: dict[NodeId, float] = {}
        stored = state.load("fences")
        self._fences = msgspec.msgpack.decode(stored, type=dict[NodeId, Mark]) if stored else {}
        self.bytes_sent: Counter[str] = Counter()  # By method, requests and replies together.
        self.on_mistaken_identity: Callable[[Header], None] = lambda header: None
        self.on_other_epoch: Callable[[NodeId], object] = lambda node: None
        env.network.attach(self._receive, self._lost)

    def serve(self, method: Method, handler: Callable[..., Any]) -> None:
        """A handler returns its result or raises `CallFailed`. A slow one is a coroutine function."""
        self._handlers[method.name] = (method, handler)
        self._argument_types[method.name] = _boxed(method.arguments)

    def call(
        self,
        peer: NodeId | str,
        method: Method,
        args: tuple[Any, ...],
        on_reply: OnReply,
        epoch: int = 0,
        deadline: float = 0,
    ) -> None:
        """Call a node by id or by address. `on_reply` runs exactly once, possibly before this returns.

        The call waits for the method's time-out, or until `deadline` if that is later.
        """
        if peer == self._me:
            self._dispatch(method.name, epoch, args, partial(on_reply, self._me))
            return
        node, address = (ANYONE, peer) if isinstance(peer, str) else (peer, self._membership.address_of(peer))
        if address is None:
            on_reply(node, CallFailed(Reason.WRONG_NODE, "not a member"), None)
            return
        now = self._loop.time()
        route = _Route(address, node, method.bulk)
        self._next_call += 1
        deadline = max(deadline, now + method.timeout_s)
        self._pending[self._next_call] = _Call(deadline, route, method.fenced, on_reply)
        self._silent_since.setdefault(node, now)
        self._enqueue(route, method.name, (self._next_call, method.name, epoch, args))
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(SWEEP_S, self._sweep)

    def ask(self, peer: NodeId | str, method: Method, *args: Any, epoch: int = 0) -> "asyncio.Future[Any]":
        answer: asyncio.Future[Any] = self._loop.create_future()

        def on_reply(_: NodeId, failure: CallFailed | None, result: Any) -> None:
            if answer.done():
                return
            if failure:
                answer.set_exception(CallFailed(failure.reason, failure.detail))
                answer.exception()  # The asker may be cancelled before it looks; that is no error.
            else:
                answer.set_result(result)

        self.call(peer, method, args, on_reply, epoch)
        return answer

    def is_late(self, node: NodeId) -> bool:
        """Whether a call to this node has been followed by a noticeable silence."""
        since = self._silent_since.get(node)
        return since is not None and self._loop.time() - since > LATE_S

    async def settle(self) -> Mark:
        """Wait until every fenced call made so far has ended, and return a mark that follows them."""
        last = self._next_call
        # Polling suits a wait that is rare, and that the calls' time-outs bound.
        while any(call.fenced and call_id <= last for call_id, call in self._pending.items()):  # noqa: ASYNC110
            await asyncio.sleep(SWEEP_S)
        return self._membership.boot, last + 1

    def fence(self, marks: list[tuple[NodeId, Mark]]) -> None:
        """From now on, refuse fenced calls that were made before these marks and are still on their way."""
        self._fences = {node: max(mark, self._fences.get(node, mark)) for node, mark in marks}
        self._state.save("fences", msgspec.msgpack.encode(self._fences))

    def _enqueue(self, route: _Route, method: str, message: tuple[Any, ...]) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        packed = self._packer.pack(message)
        self.bytes_sent[method] += len(packed)
        self._outbox.setdefault(route, []).append(packed)

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, {}
        for route, messages in outbox.items():
            first = size = 0
            for index, message in enumerate(messages, 1):
                size += len(message)
                if size >= FRAME_BYTES or index == len(messages):
                    self._send(route, messages[first:index])
                    first, size = index, 0

    def _send(self, route: _Route, messages: list[bytes]) -> None:
        membership = self._membership
        target = membership.topology.nodes.get(route.node)
        header = (
            membership.topology.cluster_id,
            self._me,
            membership.boot,
            membership.me.address,
            route.node,
            target.name if target else "",
        )
        parts = (self._packer.pack_array_header(len(messages) + 1), self._packer.pack(header), *messages)
        if not self._network.send(route.address, route.bulk, b"".join(parts)):
            failure = CallFailed(Reason.BUSY, "too much already waits to be sent to it")
            for message in messages:
                self._resolve(msgpack.unpackb(message)[0], failure, None)

    def _receive(self, frame: bytes) -> None:
        """Raises `ValueError` for a frame that cannot be understood."""
        try:
            raw_header, *messages = msgpack.unpackb(frame, use_list=False)
            header = msgspec.convert(raw_header, Header)
        except (TypeError, ValueError, msgpack.UnpackException) as error:
            raise ValueError(f"not a peer frame: {error}") from error
        self._silent_since.pop(header.sender, None)
        for message in messages:
            match message:
                case (int(call_id), str(name), int(epoch), args):
                    self._on_request(header, call_id, name, epoch, args)
                case (int(call_id), None, result):
                    self._resolve(call_id, None, result)
                case (int(call_id), str(reason), str(detail)):
                    if reason in (Reason.OTHER_EPOCH, Reason.REMOVED):
                        self.on_other_epoch(header.sender)
                    self._resolve(call_id, CallFailed(reason, detail), None)
                case _:
                    raise ValueError("not a peer message")

    def _on_request(self, header: Header, call_id: int, name: str, epoch: int, args: Any) -> None:
        method = self._handlers[name][0] if name in self._handlers else None
        route = _Route(header.sender_address, header.sender, bool(method and method.bulk))
        reply = partial(self._reply, route, name if method else "unknown", call_id)
        try:
            if method is None:
                raise CallFailed(Reason.BAD_CALL, "unknown method")
            self._admit(header, call_id, method)
            args = msgspec.convert((args,), self._argument_types[name], builtin_types=(bytes,)).value
        except msgspec.ValidationError as error:
            reply(CallFailed(Reason.BAD_CALL, str(error)), None)
        except CallFailed as failure:
            reply(failure, None)
        else:
            self._dispatch(name, epoch, args, reply)

    def _admit(self, header: Header, call_id: int, method: Method) -> None:
        topology = self._membership.topology
        if header.target not in (self._me, ANYONE):
            self.on_mistaken_identity(header)
            raise CallFailed(Reason.WRONG_NODE, "another node is at its address")
        if header.cluster_id != topology.cluster_id and (
            not method.for_strangers or (header.cluster_id and topology.cluster_id)
        ):
            raise CallFailed(Reason.OTHER_CLUSTER)
        if (
            header.sender not in topology.nodes
            and header.sender in topology.removed
            and not method.for_strangers
        ):
            raise CallFailed(Reason.REMOVED)
        if method.fenced and (header.boot, call_id) < self._fences.get(header.sender, (0, 0)):
            raise CallFailed(Reason.FENCED)

    def _dispatch(
        self, name: str, epoch: int, args: tuple[Any, ...], reply: Callable[[CallFailed | None, Any], None]
    ) -> None:
        method, handler = self._handlers[name]
        try:
            if method.fenced:
                self._membership.check_epoch(epoch)
            result = handler(*args)
        except CallFailed as failure:
            reply(failure, None)
            return
        if not isinstance(result, CoroutineType):
            self._conclude(method, result, reply)
        elif self._slow_calls < SLOW_CALLS_MAX:
            self._slow_calls += 1
            self._tasks.spawn(self._await_result(method, result, reply))
        else:
            result.close()
            reply(CallFailed(Reason.BUSY, "too many calls are running"), None)

    async def _await_result(
        self, method: Method, work: Coroutine[Any, Any, Any], reply: Callable[[CallFailed | None, Any], None]
    ) -> None:
        try:
            self._conclude(method, await work, reply)
        except CallFailed as failure:
            reply(failure, None)
        finally:
            self._slow_calls -= 1

    def _conclude(self, method: Method, result: Any, reply: Callable[[CallFailed | None, Any], None]) -> None:
        if method.durable:
            self._state.after_sync(lambda failure: reply(failure, result))
        else:
            reply(None, result)

    def _reply(self, route: _Route, name: str, call_id: int, failure: CallFailed | None, result: Any) -> None:
        message = (call_id, str(failure.reason), failure.detail) if failure else (call_id, None, result)
        self._enqueue(route, name, message)

    def _resolve(self, call_id: int, failure: CallFailed | None, result: Any) -> None:
        if call := self._pending.pop(call_id, None):
            call.on_reply(call.route.node, failure, result)

    def _lost(self, address: str, cause: str) -> None:
        for call_id in [call_id for call_id, call in self._pending.items() if call.route.address == address]:
            self._resolve(call_id, CallFailed(Reason.UNREACHABLE, cause), None)

    def _sweep(self) -> None:
        self._sweeping = bool(self._pending)
        if self._sweeping:
            self._loop.call_later(SWEEP_S, self._sweep)
        now = self._loop.time()
        for call_id in [call_id for call_id, call in self._pending.items() if call.deadline <= now]:
            self._resolve(call_id, CallFailed(Reason.TIMEOUT), None)


@cache
def _boxed(kind: Any) -> Any:
    """msgspec analyses a bare type at each use, but a struct's only once."""
    return msgspec.defstruct("Box", [("value", kind)], array_like=True)


def ignore_reply(node: NodeId, failure: CallFailed | None, result: Any) -> None:
    """For calls whose loss is made good elsewhere."""
