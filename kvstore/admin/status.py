"""The cluster's status, put together from a fresh report by each member."""

from collections import Counter
from collections.abc import Callable

import msgspec

from cluster.membership.mesh import Mesh
from cluster.placement.ring import Member, NodeId
from cluster.placement.topology import Topology
from cluster.ports import Environment
from cluster.rpc.methods import NOTHING
from cluster.tasks import outcomes
from kvstore.admin.report import REPORT, Report
from kvstore.admin.traffic import KEYS_REPORTED
from kvstore.admin.warnings import ping_s, warnings_of
from kvstore.model.grants import EVERYTHING, Grant, Role
from kvstore.model.status import HotKey, MemberLatency, MemberStatus, Move, Repair, Status


class Observer:
    """Asks every member for its report, and puts the cluster's status together from them."""

    def __init__(
        self, mesh: Mesh, env: Environment, own_report: Callable[[], Report], rate: Callable[[], int]
    ) -> None:
        self._mesh = mesh
        self._env = env
        self._rate = rate
        self._last: dict[NodeId, Report] = {}
        self._shares: tuple[Topology | None, dict[NodeId, float]] = (None, {})
        mesh.peers.serve(REPORT, lambda _: msgspec.msgpack.encode(own_report()))

    async def reports(self) -> dict[NodeId, Report]:
        """Returns the reports of the members that answer now."""
        nodes = [n for n in self._mesh.membership.topology.nodes if self._mesh.gossip.health(n) != "down"]
        answers = await outcomes(*(self._mesh.peers.ask(node, REPORT, NOTHING) for node in nodes))
        fresh = {
            node: msgspec.msgpack.decode(answer, type=Report)
            for node, answer in zip(nodes, answers, strict=True)
            if isinstance(answer, bytes)
        }
        known = self._mesh.membership.topology.nodes
        self._last = {node: report for node, report in (self._last | fresh).items() if node in known}
        return fresh

    @property
    def knows_of_snapshots(self) -> bool:
        """Whether a member kept any at its last report, or has never reported and so may."""
        nodes = self._mesh.membership.topology.nodes
        return any(node not in self._last or self._last[node].snapshots for node in nodes)

    async def bytes_per_copy(self) -> int:
        """About how much one copy of all the data takes."""
        reports, shares = await self.reports(), await self.shares(self._mesh.membership.topology)
        share = sum(shares.get(node, 0) for node in reports)
        stored_bytes = sum(report.stored_bytes for node, report in reports.items() if node in shares)
        return int(stored_bytes / share) if share else 0

    async def shares(self, topology: Topology) -> dict[NodeId, float]:
        if self._shares[0] is not topology:
            shares = await self._env.offload(topology.ring.shares) if topology.members else {}
            self._shares = (topology, shares)
        return self._shares[1]

    async def status(self, grant: Grant = EVERYTHING) -> Status:
        membership = self._mesh.membership
        topology = membership.topology
        fresh = await self.reports() if membership.belongs else {}
        shares = await self.shares(topology)
        hot: Counter[bytes] = Counter()
        for report in fresh.values():
            hot.update({key: round(rate) for key, rate in report.hot_keys if grant.allows(Role.READ, key)})
        members = sorted(topology.nodes.values(), key=lambda it: (it.host or it.name, len(it.name), it.name))
        problem, known = self._mesh.why_not_serving(), self._last if membership.belongs else {}
        down = {
            member.id: membership.address_of(member.id) or ""
            for member in members
            if self._mesh.is_down(member.id)
        }
        warnings = warnings_of(
            topology, {n: it for n, it in known.items() if n not in down}, down if known else {}
        )
        return Status(
            cluster_id=topology.cluster_id or None,
            node=membership.me.name,
            ready=not problem,
            problem=problem,
            epoch=topology.epoch,
            level=topology.level,
            replicas=topology.replicas,
            settled=not problem and _settled(topology, fresh),
            move=_move(topology, fresh, self._last),
            last_abort=topology.last_abort,
            rebalance_rate=self._rate(),
            warnings=[warning.detail for warning in warnings],
            warning_details=warnings,
            members=[self._member(topology, member, shares, fresh) for member in members],
            hot_keys=[
                HotKey(key=key.decode(errors="replace"), requests_per_s=rate)
                for key, rate in hot.most_common(KEYS_REPORTED)
            ],
        )

    def _member(
        self, topology: Topology, member: Member, shares: dict[NodeId, float], fresh: dict[NodeId, Report]
    ) -> MemberStatus:
        health = self._mesh.gossip.health(member.id)
        last, now = self._last.get(member.id, Report()), fresh.get(member.id, Report())
        return MemberStatus(
            name=member.name,
            zone=member.zone,
            host=member.host or None,
            address=self._mesh.membership.address_of(member.id),
            version=last.version or None,
            level=last.level if last.version else None,
            weight=member.weight,
            state="leaving" if member.id in topology.postponed else topology.states[member.id],
            health="suspect" if health == "up" and member.id not in fresh else health,
            share=round(shares.get(member.id, 0), 6),
            current=member.id in fresh,
            keys=last.keys,
            bytes=last.stored_bytes,
            hints=sum(count for _, count in last.hints),
            requests_per_s=round(now.requests_per_s),
            replica_operations_per_s=round(now.replica_operations_per_s),
            repair=Repair(
                peers_left=now.repair_peers_left,
                records_fetched=last.repaired_records,
                catching_up=now.catching_up,
                scrubbing=now.scrubbing,
            ),
            damage=last.damage,
            latency=MemberLatency(
                ping_ms=_ms(ping_s(member.id, fresh)),
                sync_ms=_ms(last.sync_s),
                loop_lag_ms=_ms(last.loop_lag_s),
                peers_ms={topology.name_of(node): round(1000 * it, 1) for node, it in last.pings_s.items()},
            ),
            share_indexed=round(last.share_indexed, 4),
            problem=last.problem,
            transactions=last.transactions,
        )


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(1000 * seconds, 1)


def _settled(topology: Topology, fresh: dict[NodeId, Report]) -> bool:
    all_answer = len(fresh) == len(topology.nodes)
    return (
        topology.stable
        and not topology.postponed
        and all(
            report.epoch == topology.epoch
            # Former copies count as hints, and like them may have to wait for an owner that is down.
            and (report.holds_only_its_own or not all_answer)
            and not any(target in fresh or target not in topology.nodes for target, _ in report.hints)
            for report in fresh.values()
        )
    )


def _move(topology: Topology, fresh: dict[NodeId, Report], last: dict[NodeId, Report]) -> Move | None:
    if not topology.move:
        return None
    parts = [r.progress for r in last.values() if r.progress and r.progress.move == topology.move]
    running = [part for part in parts if part.bytes_done < part.bytes_total]
    errors = [part.last_error for part in parts if part.last_error]
    errors += [f"{m.name} does not answer" for m in topology.target if m.id not in fresh]
    eta_s = None
    if all(part.bytes_per_s for part in running):
        eta_s = round(max([0, *((p.bytes_total - p.bytes_done) / p.bytes_per_s for p in running)]), 1)
    return Move(
        bytes_done=sum(part.bytes_done for part in parts),
        bytes_total=sum(part.bytes_total for part in parts),
        bytes_per_s=round(sum(part.bytes_per_s for part in running)),
        eta_s=eta_s,
        last_error=errors[0] if errors else None,
    )
