"""The answer of `/v1/status`, as nodes give it and the command line reads it.

Fields with a default are those that an earlier release lacks.
"""

from typing import Literal

from msgspec import Struct, field


class Repair(Struct, kw_only=True):
    peers_left: int
    records_fetched: int
    catching_up: bool
    scrubbing: bool = False


class DamageStatus(Struct, kw_only=True):
    """A member's latest damage."""

    cause: str
    mending: bool
    stuck: bool  # Whether it waits for the operator, or for a member that is down.
    share_doubted: float  # Of the ring.
    share_mended: float  # Of what was doubted.
    records_fetched: int


class MemberWarning(Struct, frozen=True):
    code: str
    member: str
    detail: str  # It names the member, the cause and the remedy.


class MemberLatency(Struct, kw_only=True):
    """What is usual lately. Null where there are too few samples."""

    ping_ms: float | None = None  # As the other members see it.
    sync_ms: float | None = None
    loop_lag_ms: float | None = None
    peers_ms: dict[str, float] = {}  # Its own pings of the others.


class MemberStatus(Struct, kw_only=True):
    name: str
    zone: str
    address: str | None
    version: str | None
    level: int | None = None  # The highest that it lets the cluster rise to.
    weight: float
    state: Literal["joining", "normal", "leaving"]
    health: Literal["up", "suspect", "down"]
    share: float
    current: bool = True  # If not, the member did not answer, and its counts are the last known or 0.
    keys: int
    bytes: int
    hints: int
    requests_per_s: int
    replica_operations_per_s: int
    repair: Repair
    damage: DamageStatus | None = None
    latency: MemberLatency = field(default_factory=MemberLatency)
    share_indexed: float = 0  # Of its keys. Sorted listings need 1 on a majority of the owners.
    problem: str | None


class Move(Struct, kw_only=True):
    bytes_done: int
    bytes_total: int
    bytes_per_s: int
    eta_s: float | None
    last_error: str | None


class HotKey(Struct, kw_only=True):
    key: str
    requests_per_s: int


class Status(Struct, kw_only=True):
    cluster_id: str | None
    node: str
    ready: bool
    problem: str | None
    epoch: int
    level: int = 1
    replicas: int
    settled: bool
    move: Move | None
    last_abort: str | None
    rebalance_rate: int
    warnings: list[str]
    warning_details: list[MemberWarning] = []
    members: list[MemberStatus]
    hot_keys: list[HotKey]

    def member(self, name: str) -> MemberStatus | None:
        return next((member for member in self.members if member.name == name), None)
