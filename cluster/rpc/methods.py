"""Declares a call between nodes, so that mypy checks the caller and the handler against one type.

Requests and replies travel as msgpack arrays. A later release may add fields with defaults at the end:
a node ignores those that it does not know, and fills in those that it misses.
Names cross the network and never change.
"""

from typing import Generic, TypeVar

import msgspec


class Message(msgspec.Struct, array_like=True, gc=False):
    """The base of every request, and of every reply that has several parts. Alone, it is an empty one."""


Request = TypeVar("Request", bound=Message)
Reply = TypeVar("Reply")

NOTHING = Message()


class Method(Generic[Request, Reply]):
    def __init__(
        self,
        name: str,
        request: type[Request],
        reply: type[Reply],
        *,
        same_epoch: bool = False,
        vouches: bool = False,
        durable: bool = False,
        bulk: bool = False,
        for_strangers: bool = False,
        waits: bool = False,
        timeout_s: float = 2.0,
    ) -> None:
        """
        same_epoch: served only in the caller's epoch, and not once a purge's barrier has passed it.
        vouches: speaks for the node's data, as every `same_epoch` call does, so it waits for `Peers.confirm`.
        durable: answered only after a sync.
        bulk: uses the second link, so that it never delays client requests.
        for_strangers: served to and by nodes that have no cluster yet, and to removed ones.
        waits: its answer may be held back on purpose, which says nothing about the peer.
        timeout_s: how long the call may go without progress.
        """
        self.name = name
        self.request = request
        self.decode_request = msgspec.msgpack.Decoder(request).decode
        self.decode_reply = msgspec.msgpack.Decoder(reply).decode
        self.same_epoch = same_epoch
        self.vouches = vouches or same_epoch
        self.durable = durable
        self.bulk = bulk
        self.for_strangers = for_strangers
        self.waits = waits
        self.timeout_s = timeout_s
