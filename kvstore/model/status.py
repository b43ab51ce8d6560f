"""The answer of `/v1/status`, as nodes give it and the command line reads it."""

from typing import Literal

from msgspec import Struct


class Repair(Struct, kw_only=True):
    """How far a member has got in comparing its data with the other owners'."""

    peers_left: int
    records_fetched: int
    catching_up: bool
    scrubbing: bool


class DamageStatus(Struct, kw_only=True):
    """The latest damage to a member's data, and how far it has been mended."""

    cause: str
    mending: bool
    stuck: bool  # Whether it waits for the operator, or for a member that is down.
    share_doubted: float  # Of the ring.
    share_mended: float  # Of what was doubted.
    records_fetched: int


class MemberWarning(Struct, frozen=True):
    """Something about one member that the operator should put right."""

    code: str
    member: str
    detail: str  # It names the member, the cause and the remedy.


class MemberLatency(Struct, kw_only=True):
    """A member's usual delays of late. Each is null if there are too few samples."""

    ping_ms: float | None  # As the other members see it.
    sync_ms: float | None
    loop_lag_ms: float | None
    peers_ms: dict[str, float]  # Its own pings of the others.


class TransactionStatus(Struct, kw_only=True, frozen=True):
    """The transactions that a member has coordinated since its start, and those that it holds a part of."""

    committed: int = 0
    refused: int = 0
    conflicts: int = 0  # Those that others kept from their keys for the whole time-out.
    retries: int = 0  # Attempts that were made again within their request.
    oldest_open_s: float = 0  # The age of its oldest lock or unfinished ledger.


class MemberStatus(Struct, kw_only=True):
    """One member's place in the ring, its health and its load."""

    name: str
    zone: str
    host: str | None = None  # Null unless it was started with --processes or --host-label.
    address: str | None
    version: str | None
    level: int | None  # The highest that it lets the cluster rise to.
    weight: float
    state: Literal["joining", "normal", "leaving"]
    health: Literal["up", "suspect", "down"]
    share: float
    current: bool  # If not, the member did not answer, and its counts are the last known or 0.
    keys: int
    bytes: int
    hints: int
    requests_per_s: int
    replica_operations_per_s: int
    repair: Repair
    damage: DamageStatus | None
    latency: MemberLatency
    share_indexed: float  # Of its keys. Sorted listings need 1 on a majority of the owners.
    problem: str | None
    transactions: TransactionStatus = TransactionStatus()


class Move(Struct, kw_only=True):
    """The progress of the running ring change, summed over the members that receive data."""

    bytes_done: int
    bytes_total: int
    bytes_per_s: int
    eta_s: float | None
    last_error: str | None


class HotKey(Struct, kw_only=True):
    """One of the most requested keys, with its estimated rate."""

    key: str
    requests_per_s: int


class Status(Struct, kw_only=True):
    """The state of the whole cluster, as the member named in `node` sees it."""

    cluster_id: str | None
    node: str
    ready: bool
    problem: str | None
    epoch: int
    level: int
    replicas: int
    settled: bool
    move: Move | None
    last_abort: str | None
    rebalance_rate: int
    warnings: list[str]
    warning_details: list[MemberWarning]
    members: list[MemberStatus]
    hot_keys: list[HotKey]

    def called(self, name: str) -> list[MemberStatus]:
        """The member or the members of the host that has this name."""
        return [member for member in self.members if name in (member.name, member.host)]

    def member(self, name: str) -> MemberStatus | None:
        return next((member for member in self.members if member.name == name), None)
