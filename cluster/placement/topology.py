"""One agreed epoch of the cluster: its ring, the move that is running, and the changes that wait."""

from functools import cached_property
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from cluster.placement.ring import Member, NodeId, Ring

State = Literal["joining", "normal", "leaving"]

LEVEL = 3  # The highest feature level that this release knows.

# The fields are wrapped in a msgpack array of one. Only what the first release stored is not.
_WRAPPER = b"\x91"


class WriteLoss(NamedTuple):
    """A forced removal that took a whole write quorum of some keys with it."""

    epoch: int
    members: tuple[NodeId, ...]


class Topology(msgspec.Struct, frozen=True, kw_only=True, dict=True, omit_defaults=True):
    """The default value stands for no cluster. Encoded by field name, so fields can be added."""

    cluster_id: str = ""
    cluster_key: bytes = b""  # Shared by the members and shown to no client.
    epoch: int = 0
    replicas: int = 0
    members: tuple[Member, ...] = ()  # The ring.
    target: tuple[Member, ...] = ()  # The ring that a running move leads to.
    move: int = 0  # The epoch in which that move began; 0 when there is none.
    wanted: tuple[Member, ...] = ()  # Who should be in the ring once every request is carried out.
    draining: tuple[Member, ...] = ()  # Out of the ring, but still handing over what they hold.
    removed: tuple[NodeId, ...] = ()  # Refused for ever, even while the ring still has their tokens.
    rate: int | None = None  # Bytes a second; overrides each node's own setting.
    last_abort: str | None = None
    level: int = 1  # What the members may store and send.
    postponed: tuple[NodeId, ...] = ()  # Asked to leave, but kept until others can take their place.
    last_write_loss: WriteLoss | None = None  # Needs level 3.

    def encode(self) -> bytes:
        return self._encoded

    @staticmethod
    def decode(data: bytes) -> "Topology":
        """Decode a topology and keep its bytes, so later releases' fields survive. Raises `ValueError`."""
        topology = msgspec.msgpack.decode(data.removeprefix(_WRAPPER), type=Topology)
        if topology.level > LEVEL:
            raise ValueError(f"the cluster is at level {topology.level}, past this release; upgrade the node")
        vars(topology)["_encoded"] = data
        return topology

    def as_epoch(self, epoch: int) -> "Topology":
        """This topology as a proposal for `epoch`, with nothing that its level cannot hold."""
        return replace(self, epoch=epoch, last_write_loss=self.last_write_loss if self.level >= 3 else None)

    @cached_property
    def _encoded(self) -> bytes:
        return _WRAPPER + msgspec.msgpack.encode(self)

    @cached_property
    def ring(self) -> Ring:
        return Ring(self.members, self.replicas)

    @cached_property
    def rings(self) -> tuple[Ring, ...]:
        """Every ring in which a request needs its quorum: two during a move."""
        return (self.ring, Ring(self.target, self.replicas)) if self.move else (self.ring,)

    @cached_property
    def nodes(self) -> dict[NodeId, Member]:
        """Everyone who takes part, in or out of the ring."""
        listed = (*self.draining, *self.members, *self.target, *self.wanted)
        removed = set(self.removed)
        return {member.id: member for member in listed if member.id not in removed}

    @cached_property
    def voters(self) -> tuple[NodeId, ...]:
        """The members that decide the next epoch."""
        return tuple(member.id for member in self.members if member.id in self.nodes)

    @cached_property
    def change_waits(self) -> bool:
        return weights(self.wanted) != weights(self.target or self.members)

    @property
    def stable(self) -> bool:
        return not (self.move or self.change_waits or self.draining)

    def owner_groups(self, cell: int) -> tuple[tuple[NodeId, ...], ...]:
        """The cell's owners in each of `rings`, without those that were removed."""
        return tuple(tuple(node for node in ring.owners(cell) if node in self.nodes) for ring in self.rings)

    def owners(self, cell: int) -> tuple[NodeId, ...]:
        return tuple(dict.fromkeys(node for group in self.owner_groups(cell) for node in group))

    @cached_property
    def states(self) -> dict[NodeId, State]:
        states: dict[NodeId, State] = dict.fromkeys(self.nodes, "leaving")
        voters = set(self.voters)
        for member in self.wanted:
            states[member.id] = "normal" if member.id in voters else "joining"
        return states

    def named(self, name: str) -> Member | None:
        return next((member for member in self.nodes.values() if member.name == name), None)

    def on_host(self, host: str) -> list[Member]:
        return [member for member in self.nodes.values() if host and member.host == host]

    def called(self, name: str) -> list[Member]:
        """The member that has this name, or else the members of the host that has it."""
        return [member] if (member := self.named(name)) else self.on_host(name)

    def name_of(self, node: NodeId) -> str:
        return self.nodes[node].name if node in self.nodes else f"{node:x}"


def weights(members: tuple[Member, ...]) -> dict[NodeId, float]:
    return {member.id: member.weight for member in members}
