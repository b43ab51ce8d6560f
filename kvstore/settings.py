"""How a node is set up, and who it is."""

from dataclasses import dataclass
from random import Random

import msgspec
from msgspec.structs import replace

from cluster.placement.ring import Member
from cluster.placement.topology import LEVEL, Topology
from cluster.ports import StateStore

DEFAULT_ZONE = "default"


class SettingsError(Exception):
    """A setting is missing, unsafe, or contradicts the data directory."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None means not given: the data directory decides, or else the default."""

    address: str
    name: str | None = None
    zone: str | None = None
    weight: float | None = None
    vnodes: int | None = None
    replicas: int | None = None
    join: tuple[str, ...] = ()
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
    hold_level: bool = False
    default_quorum: str = "strict"  # With "sloppy", a request that names none may be stale or be undone.

    @property
    def shared(self) -> dict[str, str]:
        """Those that should be the same on every member, by their flags."""
        return {
            "--default-quorum": self.default_quorum,
            "--max-value": f"{self.value_bytes_max} bytes",
            "--request-timeout": f"{self.request_timeout_s:g}s",
            "--tombstone-grace": f"{self.tombstone_grace_s:g}s",
            "--change-retention": f"{self.change_retention_s:g}s",
        }

    @property
    def level_offered(self) -> int:
        return LEVEL - 1 if self.hold_level else LEVEL


def identity(settings: Settings, state: StateStore, rng: Random) -> Member:
    """The member that this directory belongs to. An empty one gets a new id, whatever its name."""
    stored, topology = state.load("identity"), _stored_topology(state)
    if stored and topology.cluster_id:
        me = msgspec.msgpack.decode(stored, type=Member)
        if me.id in topology.nodes or me.id in topology.removed:
            _check_agreement(settings, me, topology)
            return replace(me, address=settings.address)
    # Until a cluster has taken this node in, its settings can still be corrected.
    before = msgspec.msgpack.decode(stored, type=Member) if stored else None
    name = settings.name or (before and before.name) or settings.replace
    if not name:
        raise SettingsError("a new node needs --name")
    me = Member(
        id=before.id if before else rng.getrandbits(63) + 1,
        name=name,
        zone=settings.zone or (before.zone if before else DEFAULT_ZONE),
        address=settings.address,
        weight=settings.weight or (before.weight if before else 1.0),
        vnodes=settings.vnodes or (before.vnodes if before else 128),
    )
    state.save("identity", msgspec.msgpack.encode(me))
    return me


def _stored_topology(state: StateStore) -> Topology:
    stored = state.load("topology")
    return Topology.decode(stored) if stored else Topology()


def _check_agreement(settings: Settings, me: Member, topology: Topology) -> None:
    weight_now = topology.nodes.get(me.id, me).weight
    for flag, given, known in (
        ("name", settings.name, me.name),
        ("zone", settings.zone, me.zone),
        ("vnodes", settings.vnodes, me.vnodes),
        ("replicas", settings.replicas, topology.replicas),
        # The weight of the first start stays valid after `reweight`, so that start scripts keep working.
        ("weight", None if settings.weight == me.weight else settings.weight, weight_now),
    ):
        if given is not None and given != known:
            remedy = (
                "use `kvstore reweight`" if flag == "weight" else "drop the flag, or use an empty directory"
            )
            raise SettingsError(
                f"--{flag} {given} contradicts the data directory, which has {known}; {remedy}"
            )
