"""What must hold throughout a run, judged from outside the nodes. Clients' histories are judged apart."""

from collections import Counter

from cluster.membership.spread import PULL_TOPOLOGY
from cluster.membership.witnesses import FIRST_SYNC_S, INTRODUCE
from cluster.placement.ring import cell_at, position_of, spans_of
from cluster.rpc.peers import SWEEP_S
from kvstore.model.encoding import merge_encoded
from kvstore.replication.quorum import ALL, MAJORITY
from tests.simulation.disk import SYNC_S

NOTICE_S = 3  # By when a removed node that can reach a member has done so.


def protection(members, replicas):
    return min(replicas, len(members)), min(replicas, len({member.zone for member in members}))


def lacks_a_write_quorum(topology):
    ring = topology.ring
    return any(
        2 * sum(owner in topology.removed for owner in ring.owners(start)) > ring.copies
        for start, _ in spans_of(ring)
    )


class Invariants:
    def __init__(self, world):
        self._world = world
        self.violations = []
        self.paths = Counter()
        self.newest = None
        self.forced = False  # Whether the operator has passed --force.
        self.may_fork = False  # Whether a removal was forced without a majority.
        self.disturbed_at = 0.0  # When a fault last began or ended.
        self.on_epoch = lambda before, after: None
        self._decided = {}
        self._removed_at = {}
        world.on_start = self._watch

    def check_durable(self, key, answer, quorum, topologies):
        """Returns the disks that have the write. `topologies` are those that it may have used."""
        copies = min(ring.copies for topology in topologies for ring in topology.rings)
        needed = {ALL: copies, MAJORITY: copies // 2 + 1}.get(quorum.size, quorum.size)
        position = position_of(key.encode())
        disks = [
            disk
            for disk in self._world.disks
            if any(
                merge_encoded(held, answer.record) == held for held in reversed(disk.ever_synced[position])
            )
        ]
        if len(disks) < needed:
            self._report(f"undurable: a write of {key} that needed {needed} disks was on {len(disks)}")
        return disks

    def must_serve(self, machine, key):
        """Whether the node and a majority of the key's owners are well, and can reach each other."""
        if machine.node is None or machine.topology.epoch != self.newest.epoch or self.may_fork:
            return False
        # One that is behind may have to wait out an exchange of topologies that the last fault swallowed.
        calm = self._world.now - self.disturbed_at > PULL_TOPOLOGY.timeout_s + SWEEP_S
        # So may one that has started, for an introduction.
        is_confirmed = self._world.now - self.disturbed_at > FIRST_SYNC_S + INTRODUCE.timeout_s + 2 * SWEEP_S
        well = {
            other.id
            for other in self._reached_from(machine)
            if other.id in self.newest.nodes
            and (calm or other.topology.epoch == self.newest.epoch)
            and (is_confirmed or not other.node.peers.unconfirmed)
        }
        cell = cell_at(position_of(key.encode()))
        return machine.id in well and all(
            2 * len(well.intersection(ring.owners(cell))) > ring.copies for ring in self.newest.rings
        )

    def must_know_its_removal(self, machine):
        since = max(self.disturbed_at, self._removed_at.get(machine.id, self._world.now))
        return self._world.now - since > NOTICE_S and any(
            machine.id in other.topology.removed
            and (other.address in machine.settings.join or other.id in machine.topology.nodes)
            for other in self._reached_from(machine)
        )

    def unavailable(self, machine, key, problem):
        self._report(f"unavailable: {machine} failed a request for {key} with its owners well: {problem}")

    def served_after_removal(self, machine):
        self._report(f"zombie: {machine} served a request though it had reached a member since its removal")

    def _reached_from(self, machine):
        if machine.loop.frozen is not None:
            return []
        return [m for m in self._world.members() if _is_well(m) and self._world.network.is_clear(machine, m)]

    def _watch(self, machine):
        membership = machine.node.membership
        membership.watch(lambda _: self._on_adopted(membership.topology))

    def _on_adopted(self, topology):
        if self._decided.setdefault((topology.cluster_id, topology.epoch), topology) != topology:
            if not self.may_fork:
                self._report(f"forked: two topologies have the epoch {topology.epoch}")
            return
        before = self.newest
        if before is None or topology.epoch > before.epoch:
            self.newest = topology
            for node in topology.removed:
                self._removed_at.setdefault(node, self._world.now)
            if before:
                self._check_step(before, topology)
                self._note_paths(before, topology)
                self.on_epoch(before, topology)

    def _check_step(self, before, after):
        if self.forced:
            return
        was, now = (protection(topology.members, after.replicas) for topology in (before, after))
        if now[0] < was[0] or now[1] < was[1]:
            self._report(f"weakened: copies and zones fell from {was} to {now} without --force")
        if after.removed != before.removed and lacks_a_write_quorum(after):
            self._report("weakened: a whole write quorum was removed without --force")

    def _note_paths(self, before, after):
        ended = bool(before.move and not after.move)
        finished = ended and after.members == before.target
        self.paths.update(
            {
                "a finished move": finished,
                "an abort by request": ended and after.last_abort == "by request",
                "an abort for a death": ended and "stayed down" in (after.last_abort or ""),
                "a new plan": ended and not finished and not after.last_abort,
                "a postponed leave": bool(after.postponed),
                "a risen level": after.level > before.level,
            }
        )

    def _report(self, line):
        self.violations.append(f"{line} (at {self._world.now:.2f} s)")


def _is_well(machine):
    disk = machine.disk
    return (
        machine.loop.frozen is None
        and not (disk.full or disk.bad_block or machine.node.store.problem or machine.mending)
        and disk.sync_s == SYNC_S
        and not disk.stalled
    )
