"""Every way in which one topology can follow another, as pure functions.

Each returns its argument when there is nothing to do, because an edit may be applied again after
it has already been agreed.
"""

from collections.abc import Collection, Sequence
from random import Random

from msgspec.structs import replace

from cluster.errors import ChangeRefused
from cluster.placement.allocation import allocate
from cluster.placement.balance import zones_covered
from cluster.placement.ring import CELLS, Member, NodeId
from cluster.placement.topology import Topology, weights

TOKENS_MAX = CELLS // 4  # Leaves free cells between tokens, which balancing needs.


def found(founders: Sequence[Member], replicas: int, rng: Random) -> Topology:
    _check_room(founders)
    return Topology(
        cluster_id=rng.randbytes(8).hex(),
        cluster_key=rng.randbytes(16),
        epoch=1,
        replicas=replicas,
        members=allocate(founders, replicas, rng),
        wanted=tuple(founders),
    )


def join(topology: Topology, joiner: Member, replaces: NodeId | None = None) -> Topology:
    if joiner.id in topology.nodes or joiner.id in topology.removed:
        return topology
    if replaces is not None:
        tokens = next((member.tokens for member in topology.members if member.id == replaces), ())
        joiner = replace(joiner, tokens=tokens)
        topology = remove(topology, [replaces])
    if topology.named(joiner.name):
        raise ChangeRefused(
            f"the cluster already has a node named {joiner.name}; choose another --name, "
            f"or pass --replace {joiner.name} if that node is gone for good"
        )
    _check_room([*topology.wanted, joiner])
    return replace(topology, wanted=(*topology.wanted, joiner))


def leave(topology: Topology, node: NodeId) -> Topology:
    if topology.states.get(node) == "joining":
        return remove(topology, [node])
    return _with_wanted(topology, _without(topology.wanted, [node]))


def remove(topology: Topology, nodes: Collection[NodeId]) -> Topology:
    """Refuse these nodes for ever. A running move may have counted on them, so it is planned again."""
    nodes = [node for node in nodes if node not in topology.removed]
    if not nodes:
        return topology
    if all(voter in nodes for voter in topology.voters):
        raise ChangeRefused("that would leave no member that holds data")
    topology = _with_wanted(topology, _without(topology.wanted, nodes) or _survivors(topology, nodes))
    return replace(
        topology,
        target=(),
        move=0,
        draining=_without(topology.draining, nodes),
        removed=(*topology.removed, *nodes),
    )


def reweight(topology: Topology, node: NodeId, weight: float) -> Topology:
    if node not in weights(topology.wanted):
        raise ChangeRefused(f"{topology.name_of(node)} is leaving")
    wanted = tuple(replace(m, weight=weight) if m.id == node else m for m in topology.wanted)
    _check_room(wanted)
    return _with_wanted(topology, wanted)


def throttle(topology: Topology, rate: int) -> Topology:
    return topology if topology.rate == rate else replace(topology, rate=rate)


def abort(topology: Topology) -> Topology:
    """Undo every change that runs or waits, except removals. Joiners are turned away for good."""
    wanted = _survivors(topology, ())
    if weights(wanted) == weights(topology.wanted):
        return topology
    joiners = [node for node, state in topology.states.items() if state == "joining"]
    removed = (*topology.removed, *joiners)
    return replace(topology, target=(), move=0, wanted=wanted, removed=removed, last_abort="by request")


def give_up_move(topology: Topology, down: Collection[NodeId]) -> Topology:
    """Abort a move that waits for nodes that are down. A joiner among them asks again when it returns."""
    wanted = _without(topology.wanted, [node for node in down if node not in topology.voters])
    if not wanted or any(node in topology.voters for node in down):
        joiners = _without(wanted, topology.voters)
        wanted = (*_survivors(topology, ()), *joiners)
    if weights(wanted) == weights(topology.target):
        return topology  # A removal: planning again would give the same move.
    names = ", ".join(sorted(map(topology.name_of, down)))
    return replace(topology, target=(), move=0, wanted=wanted, last_abort=f"{names} stayed down")


def begin_move(topology: Topology, rng: Random) -> Topology:
    if topology.move or not topology.change_waits:
        return topology
    return replace(topology, target=next_ring(topology, rng), move=topology.epoch + 1, last_abort=None)


def next_ring(topology: Topology, rng: Random) -> tuple[Member, ...]:
    """The wanted members with their tokens, once any running move has ended."""
    held = {member.id: member.tokens for member in topology.target or topology.members}
    taken = {cell for member in topology.wanted for cell in held.get(member.id, ())}
    drafts = [
        replace(m, tokens=held.get(m.id) or tuple(cell for cell in m.tokens if cell not in taken))
        for m in topology.wanted
    ]
    return allocate(drafts, topology.replicas, rng)


def finish_move(topology: Topology, move: int) -> Topology:
    if topology.move != move:
        return topology
    leavers = _without(topology.members, [*weights(topology.target), *topology.removed])
    return replace(
        topology,
        members=topology.target,
        target=(),
        move=0,
        wanted=_tokenless(topology.wanted, weights(topology.target)),
        draining=(*topology.draining, *_tokenless(leavers, weights(leavers))),
    )


def finish_draining(topology: Topology, node: NodeId) -> Topology:
    if node not in weights(topology.draining):
        return topology
    return replace(topology, draining=_without(topology.draining, [node]), removed=(*topology.removed, node))


def risks(before: Topology, after: Topology) -> list[str]:
    """What a change would cost in safety. Each of these needs the operator's `--force`."""
    found = []
    if len(after.wanted) < min(len(before.wanted), before.replicas):
        found.append(f"{len(after.wanted)} member(s) would be left to hold {before.replicas} copies")
    zones = zones_covered(after.wanted, before.replicas)
    if zones < zones_covered(before.wanted, before.replicas):
        found.append(f"the copies of each key would span only {zones} zone(s)")
    return found


def _with_wanted(topology: Topology, wanted: tuple[Member, ...]) -> Topology:
    if not wanted:
        raise ChangeRefused("the last member cannot leave; stop it instead")
    return topology if wanted == topology.wanted else replace(topology, wanted=wanted)


def _without(members: tuple[Member, ...], nodes: Collection[NodeId]) -> tuple[Member, ...]:
    return tuple(member for member in members if member.id not in nodes)


def _tokenless(members: tuple[Member, ...], nodes: Collection[NodeId]) -> tuple[Member, ...]:
    return tuple(replace(member, tokens=()) if member.id in nodes else member for member in members)


def _survivors(topology: Topology, lost: Collection[NodeId]) -> tuple[Member, ...]:
    return _tokenless(_without(topology.members, [*topology.removed, *lost]), topology.voters)


def _check_room(members: Sequence[Member]) -> None:
    if sum(member.tokens_wanted for member in members) > TOKENS_MAX:
        raise ChangeRefused(f"the ring holds at most {TOKENS_MAX} tokens; lower the weights or --vnodes")
