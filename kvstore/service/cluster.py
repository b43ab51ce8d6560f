"""What a client can ask about the cluster, and what an operator can ask of it."""

from typing import Annotated

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, json

from cluster.errors import ChangeRefused, NoMajority
from cluster.membership.mesh import Mesh
from cluster.placement.plan import Plan
from cluster.placement.ring import CELL_SHIFT, CELLS, Member, last_token_of, token_of
from cluster.placement.topology import Topology
from cluster.ports import Offload
from kvstore.admin.commands import Admin
from kvstore.admin.status import Observer
from kvstore.model.grants import Grant, Role
from kvstore.model.limits import RATE_MAX, RATE_MIN, WEIGHT_MAX, WEIGHT_MIN
from kvstore.model.problems import QuorumFailed, Refused
from kvstore.service.fields import stated
from kvstore.service.keys import Keys
from kvstore.storage.records import Records

Weight = Annotated[float, Meta(ge=WEIGHT_MIN, le=WEIGHT_MAX)]


class Command(Struct, forbid_unknown_fields=True):
    """The base of the operator's commands."""

    async def run(self, admin: Admin) -> Plan | None:
        raise NotImplementedError


class Leave(Command):
    """Drain a live member, or all those of a host."""

    name: str
    force: bool = False
    dry_run: bool = False

    async def run(self, admin: Admin) -> Plan:
        return await admin.leave(self.name, force=self.force, dry_run=self.dry_run)


class RemoveMembers(Command):
    """Drop dead members or hosts."""

    names: Annotated[list[str], Meta(min_length=1)]
    force: bool = False
    dry_run: bool = False

    async def run(self, admin: Admin) -> Plan:
        return await admin.remove(self.names, force=self.force, dry_run=self.dry_run)


class Reweight(Command):
    """Change a member's share."""

    name: str
    weight: Weight
    dry_run: bool = False

    async def run(self, admin: Admin) -> Plan:
        return await admin.reweight(self.name, self.weight, dry_run=self.dry_run)


class Newcomer(Struct, forbid_unknown_fields=True):
    """A node that might join."""

    name: str
    zone: str
    weight: Weight = 1.0


class WhatIf(Command):
    """Say what adding and draining these nodes would move."""

    add: Annotated[list[Newcomer], Meta(max_length=64)] = []
    remove: list[str] = []

    async def run(self, admin: Admin) -> Plan:
        return await admin.plan([(node.name, node.zone, node.weight) for node in self.add], self.remove)


class SetRate(Command):
    """Set the bytes a second that a node receives in a move."""

    rate: Annotated[int, Meta(ge=RATE_MIN, le=RATE_MAX)]

    async def run(self, admin: Admin) -> None:
        await admin.throttle(self.rate)


class Abort(Command):
    """Undo the running change."""

    async def run(self, admin: Admin) -> None:
        await admin.abort()


class StartRepair(Command):
    """Start anti-entropy on every member."""

    scrub: Annotated[bool, stated("Also read all stored data, to find rot.")] = False
    accept_loss: Annotated[bool, stated("Serve what is left of damaged keys with no other copy.")] = False

    async def run(self, admin: Admin) -> None:
        await admin.repair(scrub=self.scrub, accept_loss=self.accept_loss)


class Agreed(Struct):
    """The epoch after a command, and its plan if it moves data. `/v1/status` shows the progress."""

    epoch: int
    plan: Plan | None


class Owner(Struct):
    """A member of the ring, and where it is now."""

    name: str
    zone: str
    address: str


class RingMember(Owner):
    """A member of the ring, with its share relative to the others'."""

    weight: float
    host: str | UnsetType = UNSET


class Arc(Struct):
    """The part of the ring that ends at a token."""

    token: int
    node: str
    owners: list[str]


class RingView(Struct):
    """The ring in force. Tokens ascend; a key belongs to the first at or above its own, wrapping round."""

    epoch: int
    replicas: int
    nodes: list[RingMember]
    # Encoded ahead, once for each topology.
    tokens: Annotated[Raw, stated(type="array", items=json.schema(Arc)["$defs"]["Arc"])]


class Location(Struct):
    """A key's place on the ring, and its owners in clockwise order."""

    token: int
    owners: list[Owner]


class ClusterService:
    """The part of the service that is not about the values of keys."""

    def __init__(
        self, mesh: Mesh, keys: Keys, records: Records, observer: Observer, admin: Admin, offload: Offload
    ) -> None:
        self._membership, self._clock = mesh.membership, mesh.clock
        self._keys, self._records, self._admin, self._offload = keys, records, admin, offload
        self.status, self.why_not_serving, self.now_ms = (
            observer.status,
            mesh.why_not_serving,
            mesh.clock.now_ms,
        )
        self._arcs: tuple[Topology | None, Raw] = (None, Raw())

    def time_us(self) -> int | None:
        """The cluster's time, if this node knows it."""
        return int(self._clock.now_s() * 1e6) if self._clock.known else None

    def holdings(self) -> tuple[int, int]:
        """How many keys this node has a value of, and the bytes of its records."""
        return self._records.live_keys, self._records.tree.size([(0, CELLS)])

    async def ring(self) -> RingView:
        self._keys.check_ready()
        topology = self._membership.topology
        if self._arcs[0] is not topology:
            self._arcs = (topology, await self._offload(lambda: _arcs_of(topology)))
        nodes = [
            RingMember(it.name, it.zone, self._address_of(it), it.weight, it.host or UNSET)
            for it in topology.members
        ]
        return RingView(topology.epoch, topology.replicas, nodes, self._arcs[1])

    def locate(self, grant: Grant, key: str) -> Location:
        token = token_of(self._keys.checked_key(grant, key, Role.READ))
        self._keys.check_ready()
        topology = self._membership.topology
        members = {member.id: member for member in topology.members}
        owners = [members[node] for node in topology.ring.owners(token >> CELL_SHIFT)]
        return Location(token, [Owner(it.name, it.zone, self._address_of(it)) for it in owners])

    async def command(self, grant: Grant, command: Command) -> Agreed:
        """Returns once the change is agreed. The cluster then carries it out."""
        grant.require(Role.ADMIN)
        self._keys.check_ready()
        try:
            plan = await command.run(self._admin)
        except ChangeRefused as error:
            raise Refused(str(error)) from error
        except NoMajority as error:
            raise QuorumFailed(
                f"{error}; bring members back, or remove all the dead ones at once with --force. "
                "The change may still take effect"
            ) from error
        return Agreed(self._membership.topology.epoch, plan)

    def _address_of(self, member: Member) -> str:
        return self._membership.address_of(member.id) or member.address


def _arcs_of(topology: Topology) -> Raw:
    names = {member.id: member.name for member in topology.members}
    parts = []
    for cell in topology.ring.cells:  # One at a time: a single long call would hold the GIL throughout.
        owners = [names[node] for node in topology.ring.owners(cell)]
        parts.append(json.encode(Arc(last_token_of(cell), owners[0], owners)))
    return Raw(b"[" + b",".join(parts) + b"]")
