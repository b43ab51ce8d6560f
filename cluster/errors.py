"""The ways in which work between nodes can fail."""

from enum import StrEnum


class Reason(StrEnum):
    """Why a call failed. The values cross the network, so they never change."""

    TIMEOUT = "timeout"
    UNREACHABLE = "unreachable"
    BUSY = "busy"
    STORAGE = "storage"
    DAMAGED = "damaged"
    OTHER_EPOCH = "other_epoch"
    BEHIND_BARRIER = "fenced"
    WRONG_NODE = "wrong_node"
    OTHER_CLUSTER = "other_cluster"
    REMOVED = "removed"
    BAD_CALL = "bad_call"
    BAD_REPLY = "bad_reply"


class ClusterError(Exception):
    """The base of this package's errors."""


class CallFailed(ClusterError):
    """A node, possibly this one, did not do what was asked. Trying again later may work."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.detail = detail


class NoMajority(ClusterError):
    """Too few members agreed to a new epoch. It may still be decided later."""


class ChangeRefused(ClusterError):
    """A ring change makes no sense or is unsafe. The message says what to do instead."""


class UnsafeChange(ChangeRefused):
    """A ring change would cost copies, zones or writes. The message says which, but no remedy."""
