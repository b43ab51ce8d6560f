"""Who a node is, from its data directory and its settings."""

from random import Random

import msgspec
from msgspec.structs import replace

from cluster.placement.ring import Member
from cluster.placement.topology import Topology
from cluster.ports import StateStore
from kvstore.model.settings import DEFAULT_ZONE, Settings, SettingsError


def identity(settings: Settings, state: StateStore, rng: Random) -> Member:
    """The member that this directory belongs to. An empty one gets a new id, whatever its name."""
    stored, topology = state.load("identity"), _stored_topology(state)
    if stored and topology.cluster_id:
        me = msgspec.msgpack.decode(stored, type=Member)
        if me.id in topology.nodes or me.id in topology.removed:
            check_agreement(settings, me, topology)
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
        host=settings.host or (before.host if before else ""),
        address=settings.address,
        weight=settings.weight or (before.weight if before else 1.0),
        vnodes=settings.vnodes or (before.vnodes if before else 128),
    )
    state.save("identity", msgspec.msgpack.encode(me))
    return me


def _stored_topology(state: StateStore) -> Topology:
    stored = state.load("topology")
    return Topology.decode(stored) if stored else Topology()


def check_agreement(settings: Settings, me: Member, topology: Topology) -> None:
    weight_now = topology.nodes.get(me.id, me).weight
    for flag, given, known in (
        ("name", settings.name, me.name),
        ("zone", settings.zone, me.zone),
        ("host-label", settings.host, me.host or "none"),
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
