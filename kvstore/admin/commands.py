"""The operator's commands. Each returns once the change is agreed; the cluster then carries it out."""

from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from random import Random

from cluster.errors import ChangeRefused, UnsafeChange
from cluster.membership.agreement import Agreement, Edit
from cluster.membership.mesh import Mesh
from cluster.placement import changes
from cluster.placement.plan import Plan, plan
from cluster.placement.ring import Member, NodeId
from cluster.placement.safety import share_at_risk
from cluster.ports import Environment
from cluster.rpc.methods import NOTHING
from cluster.tasks import outcomes, together
from kvstore.admin.status import Observer
from kvstore.healing.anti_entropy import REPAIR_NOW
from kvstore.healing.mending import ACCEPT_LOSS
from kvstore.healing.scrub import SCRUB_NOW
from kvstore.snapshots.keeping import Keeper


class Admin:
    """Checks an operator's command, works out its plan, and has the cluster agree on it."""

    def __init__(
        self,
        mesh: Mesh,
        agreement: Agreement,
        observer: Observer,
        keeper: Keeper,
        env: Environment,
        rate: Callable[[], int],
    ) -> None:
        self._mesh = mesh
        self._agreement = agreement
        self._observer = observer
        self._keeper = keeper
        self._env = env
        self._rate = rate

    async def leave(self, name: str, *, force: bool = False, dry_run: bool = False) -> Plan:
        nodes = self._called(name)
        answers = () if dry_run else await together(*map(self._mesh.gossip.answers, nodes))
        if silent := [its for its, answered in zip(nodes.values(), answers, strict=False) if not answered]:
            raise ChangeRefused(
                f"{', '.join(silent)} does not answer, so it cannot be drained; start it, or use remove"
            )
        return await self._change(partial(reduce, changes.leave, nodes), force, dry_run)

    async def remove(self, names: Sequence[str], *, force: bool = False, dry_run: bool = False) -> Plan:
        nodes = self._called(*names)
        answers = await together(*map(self._mesh.gossip.answers, nodes))
        if alive := [name for name, answered in zip(nodes.values(), answers, strict=True) if answered]:
            raise ChangeRefused(f"{', '.join(alive)} still answers; drain it with leave, or stop it first")
        if not force:
            await self._check_no_damaged_copy_needs(nodes)
        return await self._change(
            partial(changes.remove, nodes=nodes), force, dry_run, nodes if force else ()
        )

    async def reweight(self, name: str, weight: float, *, dry_run: bool = False) -> Plan:
        reweighted = partial(changes.reweight, weight=weight)
        return await self._change(partial(reduce, reweighted, self._called(name)), False, dry_run)

    async def plan(self, add: Sequence[tuple[str, str, float]], remove: Sequence[str]) -> Plan:
        """What adding nodes (name, zone, weight) and draining others would do."""
        vnodes = self._mesh.membership.me.vnodes
        joiners = [
            Member(id=-index, name=name, zone=zone, address="", weight=weight, vnodes=vnodes)
            for index, (name, zone, weight) in enumerate(add, 1)
        ]
        leavers = self._called(*remove)
        return await self._plan(
            lambda now: reduce(changes.leave, leavers, reduce(changes.join, joiners, now))
        )

    async def abort(self) -> None:
        topology = self._mesh.membership.topology
        if changes.abort(topology) is topology:
            what = "a removal cannot be undone" if topology.move else "no move is running or waiting"
            raise ChangeRefused(f"there is nothing to abort: {what}")
        try:
            await self._agreement.change(changes.abort)
        except UnsafeChange as error:
            raise ChangeRefused(
                f"after an abort, {error}; let the move end, replace its joiner, or remove that with --force"
            ) from error

    async def throttle(self, rate: int) -> None:
        await self._agreement.change(partial(changes.throttle, rate=rate))

    async def repair(self, *, scrub: bool = False, accept_loss: bool = False) -> None:
        nodes, ask = self._mesh.membership.topology.nodes, self._mesh.peers.ask
        for method, wanted in ((ACCEPT_LOSS, accept_loss), (SCRUB_NOW, scrub), (REPAIR_NOW, True)):
            if wanted:
                await outcomes(*(ask(node, method, NOTHING) for node in nodes))

    async def _check_no_damaged_copy_needs(self, nodes: Collection[NodeId]) -> None:
        """A member that is mending may have lost writes that only these nodes still have."""
        reports, topology = await self._observer.reports(), self._mesh.membership.topology
        mending = [node for node, report in reports.items() if report.damage and report.damage.mending]
        lost = [*topology.removed, *nodes, *mending]
        at_risk = await self._env.offload(partial(share_at_risk, topology.ring, lost)) if mending else 0
        if at_risk:
            raise ChangeRefused(
                f"{', '.join(map(topology.name_of, mending))} is mending damage, and may need what is to be "
                "removed; wait until it has mended, or pass --force and accept that writes may be lost"
            )

    async def _change(
        self, edit: Edit, force: bool, dry_run: bool, given_up: Collection[NodeId] = ()
    ) -> Plan:
        planned = await self._plan(edit)
        if not dry_run:
            try:
                await self._agreement.change(edit, force=force, given_up=given_up)
            except UnsafeChange as error:
                raise ChangeRefused(f"{error}; add or bring back a node first, or pass --force") from error
        return planned

    async def _plan(self, edit: Edit) -> Plan:
        size, now = await self._observer.bytes_per_copy(), self._mesh.membership.topology
        after = await self._env.offload(partial(edit, now))
        planned = await self._env.offload(
            partial(plan, now, after, bytes_per_copy=size, rate=self._rate(), rng=Random(now.epoch))
        )
        leavers = now.nodes.keys() - {member.id for member in after.wanted}
        may_cost_snapshots = leavers and now.level >= 3 and self._observer.knows_of_snapshots
        if may_cost_snapshots and (lost := await self._keeper.lost_without(leavers)):
            cause = f"the snapshot(s) {', '.join(lost)} could no longer be read"
            planned.warnings.append(f"{cause}; export what you need of them first")
        return planned

    def _called(self, *names: str) -> dict[NodeId, str]:
        """The members with their own names. The name of a host stands for all of its members."""
        topology = self._mesh.membership.topology
        for name in names:
            if not topology.called(name):
                members = ", ".join(sorted(member.name for member in topology.nodes.values()))
                raise ChangeRefused(f"no member is named {name}, and no host is; the members are {members}")
        return {member.id: member.name for name in names for member in topology.called(name)}
