"""How a node is set up."""

from dataclasses import dataclass

from cluster.placement.topology import LEVEL

DEFAULT_ZONE = "default"


class SettingsError(Exception):
    """A setting is missing, unsafe, or contradicts the data directory."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A node's settings. None means not given: the data directory decides, or else the default."""

    address: str
    name: str | None = None
    zone: str | None = None
    host: str | None = None
    host_addresses: tuple[str, ...] = ()  # Of all the members that one command runs, if this is one of them.
    weight: float | None = None
    vnodes: int | None = None
    replicas: int | None = None
    join: tuple[str, ...] = ()
    expect: int | None = None
    replace: str | None = None
    rebalance_rate: int = 32 << 20  # Higher ends a move sooner and takes more from client requests.
    tombstone_grace_s: float = 24 * 3600  # Safety does not rest on it; longer only holds space.
    request_timeout_s: float = 2.0
    value_bytes_max: int = 4 << 20  # A value is held in memory whole, several times over.
    hint_bytes_max: int = 1 << 30  # Past it, anti-entropy alone brings an owner up to date.
    repair_interval_s: float = 30.0
    give_up_move_after_s: float = 60.0  # Long enough for a gaining node to restart and resume.
    scrub_interval_s: float = 3600.0  # Shorter finds rot sooner, and reads more.
    change_retention_s: float = 3600.0  # How long a watch can be resumed. It costs disk space for each write.
    idempotency_window_s: float = 3600.0  # How long a repeat is recognised. It costs disk space for each id.
    hold_level: bool = False
    default_quorum: str = "strict"  # With "sloppy", a request that names none may be stale or be undone.

    @property
    def shared(self) -> dict[str, str]:
        """The settings that should be the same on every member, by their flags."""
        return {
            "--default-quorum": self.default_quorum,
            "--max-value": f"{self.value_bytes_max} bytes",
            "--request-timeout": f"{self.request_timeout_s:g}s",
            "--tombstone-grace": f"{self.tombstone_grace_s:g}s",
            "--change-retention": f"{self.change_retention_s:g}s",
            "--idempotency-window": f"{self.idempotency_window_s:g}s",
        }

    @property
    def idempotency_window_ms(self) -> int:
        return int(1000 * self.idempotency_window_s)

    @property
    def level_offered(self) -> int:
        return LEVEL - 1 if self.hold_level else LEVEL
