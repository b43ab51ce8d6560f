"""Every way in which one topology can follow another, as pure functions.

Each returns its argument when there is nothing to do, because an edit may be applied again after
it has already been agreed. Whether a result is safe is for `safety` to say.
"""

from collections.abc import Collection, Sequence
from random import Random

from msgspec.structs import replace

from cluster.errors import ChangeRefused
from cluster.placement import safety
from cluster.placement.allocation import allocate
from cluster.placement.ring import CELLS, Member, NodeId
from cluster.placement.topology import LEVEL, Topology, weights

TOKENS_MAX = CELLS // 4  # Leaves free cells between tokens, which balancing needs.
_STAYED_DOWN = " stayed down"


def found(founders: Sequence[Member], replicas: int, rng: Random, level: int = LEVEL) -> Topology:
    _check_room(founders)
    for founder in founders:
        _check_host(founder, founders, level)
    return Topology(
        cluster_id=rng.randbytes(8).hex(),
        cluster_key=rng.randbytes(16),
        epoch=1,
        replicas=replicas,
        members=allocate(founders, replicas, rng),
        wanted=tuple(founders),
        level=level,
    )


def join(
    topology: Topology, joiner: Member, replaces: NodeId | None = None, removes: Collection[NodeId] = ()
) -> Topology:
    if joiner.id in topology.nodes or joiner.id in topology.removed:
        return topology
    if replaces is not None:
        placed = (*topology.members, *topology.target, *topology.wanted)
        joiner = replace(joiner, tokens=next((m.tokens for m in placed if m.id == replaces), ()))
    topology = remove(topology, [*removes] if replaces is None else [replaces, *removes])
    if topology.named(joiner.name):
        raise ChangeRefused(
            f"the cluster already has a node named {joiner.name}; choose another --name, "
            f"or pass --replace {joiner.name} if that node is gone for good"
        )
    _check_room([*topology.wanted, joiner])
    _check_host(joiner, topology.nodes.values(), topology.level)
    grown = replace(topology, wanted=(*topology.wanted, joiner))
    return _leave_where_safe(grown, grown, topology.postponed)


def leave(topology: Topology, node: NodeId) -> Topology:
    if topology.states.get(node) == "joining":
        return remove(topology, [node])
    left = _with_wanted(topology, _without(topology.wanted, [node]))
    return (
        left if left is topology else replace(left, postponed=tuple(n for n in left.postponed if n != node))
    )


def remove(topology: Topology, nodes: Collection[NodeId]) -> Topology:
    """Refuse these nodes for ever. A running move may have counted on them, so it is planned again."""
    nodes = [node for node in nodes if node not in topology.removed]
    if not nodes:
        return topology
    if all(voter in nodes for voter in topology.voters):
        raise ChangeRefused("that would leave no member that holds data")
    removed = replace(
        topology, draining=_without(topology.draining, nodes), removed=(*topology.removed, *nodes)
    )
    return _planned_anew(topology, removed, nodes)


def reweight(topology: Topology, node: NodeId, weight: float) -> Topology:
    if node not in weights(topology.wanted):
        raise ChangeRefused(f"{topology.name_of(node)} is leaving")
    wanted = tuple(replace(m, weight=weight) if m.id == node else m for m in topology.wanted)
    _check_room(wanted)
    return _with_wanted(topology, wanted)


def throttle(topology: Topology, rate: int) -> Topology:
    return topology if topology.rate == rate else replace(topology, rate=rate)


def skip_to(topology: Topology, epoch: int) -> Topology:
    return topology if topology.epoch >= epoch else replace(topology, epoch=epoch)


def abort(topology: Topology) -> Topology:
    """Undo every change that runs or waits, except removals. Joiners are turned away for good."""
    undone = _undone(topology)
    if (
        not topology.postponed
        and _same_plan(undone, topology)
        and weights(undone.wanted) == weights(topology.wanted)
    ):
        return topology
    joiners = [node for node, state in topology.states.items() if state == "joining"]
    return replace(undone, removed=(*topology.removed, *joiners), last_abort="by request")


def give_up_move(topology: Topology, down: Collection[NodeId]) -> Topology:
    """Abort a move that waits for nodes that are down, giving up no more than it must.

    A joiner that is dropped asks again. If nothing can be given up safely, as in a removal, the move waits.
    """
    if any(node in topology.voters for node in down):
        undone = _undone(topology)
        joiners = _without(_placed_joiners(topology), down)
        ways = [replace(undone, wanted=(*undone.wanted, *joiners)), undone]
    else:
        ways = [_planned_anew(topology, topology, down)]
    for way in ways:
        if not _same_plan(way, topology) and not safety.risks(topology, way):
            return replace(way, last_abort=", ".join(sorted(map(topology.name_of, down))) + _STAYED_DOWN)
    return topology


def stayed_down(topology: Topology) -> list[NodeId]:
    """The voters for which the last move was given up."""
    names = (topology.last_abort or "").removesuffix(_STAYED_DOWN).split(", ")
    return [voter for voter in topology.voters if topology.name_of(voter) in names]


def raise_level(topology: Topology, level: int, marked: Collection[NodeId]) -> Topology:
    ready = topology.level < level and all(node in marked for node in topology.nodes)
    return replace(topology, level=level) if ready else topology


def begin_move(topology: Topology, rng: Random) -> Topology:
    if topology.move or not topology.change_waits:
        return topology
    return replace(topology, target=next_ring(topology, rng), move=topology.epoch + 1, last_abort=None)


def next_ring(topology: Topology, rng: Random) -> tuple[Member, ...]:
    """The wanted members with their tokens, once any running move has ended."""
    held = {member.id: member.tokens for member in topology.target or topology.members}
    taken = {cell for member in topology.wanted for cell in held.get(member.id, ())}
    drafts = []
    for member in topology.wanted:
        tokens = held.get(member.id) or tuple(cell for cell in member.tokens if cell not in taken)
        taken.update(tokens)
        drafts.append(replace(member, tokens=tokens))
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


def _undone(topology: Topology) -> Topology:
    return replace(topology, target=(), move=0, wanted=_survivors(topology), postponed=())


def _same_plan(planned: Topology, topology: Topology) -> bool:
    """Whether `planned` leads where the running move does, if one runs."""
    return not topology.move or weights(planned.wanted) == weights(topology.target)


def _planned_anew(before: Topology, edited: Topology, gone: Collection[NodeId]) -> Topology:
    """The topology without its move and without `gone`. A leave that counted on them is postponed."""
    staying = {
        member.id: member for member in (*_survivors(edited), *edited.wanted, *_placed_joiners(edited))
    }
    wanted = _without(tuple(staying.values()), gone)
    leavers = [m.id for m in wanted if m.id in before.postponed or m.id not in weights(before.wanted)]
    return _leave_where_safe(before, replace(edited, target=(), move=0, wanted=wanted), leavers)


def _leave_where_safe(before: Topology, topology: Topology, leavers: Sequence[NodeId]) -> Topology:
    postponed = []
    for node in leavers:
        left = replace(topology, wanted=_without(topology.wanted, [node]))
        if left.wanted and not safety.shortfalls(before, left):
            topology = left
        else:
            postponed.append(node)
    return replace(topology, postponed=tuple(postponed))


def _placed_joiners(topology: Topology) -> tuple[Member, ...]:
    """The joiners with their tokens of the running move, so that a new plan keeps what they have copied."""
    placed = {member.id: member.tokens for member in topology.target}
    return tuple(
        replace(m, tokens=placed.get(m.id, m.tokens)) for m in _without(topology.wanted, topology.voters)
    )


def _with_wanted(topology: Topology, wanted: tuple[Member, ...]) -> Topology:
    if not wanted:
        raise ChangeRefused("the last member cannot leave; stop it instead")
    return topology if wanted == topology.wanted else replace(topology, wanted=wanted)


def _without(members: tuple[Member, ...], nodes: Collection[NodeId]) -> tuple[Member, ...]:
    return tuple(member for member in members if member.id not in nodes)


def _tokenless(members: tuple[Member, ...], nodes: Collection[NodeId]) -> tuple[Member, ...]:
    return tuple(replace(member, tokens=()) if member.id in nodes else member for member in members)


def _survivors(topology: Topology) -> tuple[Member, ...]:
    return _tokenless(_without(topology.members, topology.removed), topology.voters)


def _check_host(member: Member, others: Collection[Member], level: int) -> None:
    if member.host and level < 3:
        raise ChangeRefused(
            "hosts wait for level 3: every member must run this release, without --hold-level"
        )
    for other in others:
        if member.host and member.host == other.host and member.zone != other.zone:
            raise ChangeRefused(
                f"the host {member.host} is in zone {other.zone}, so {member.name} must be too"
            )
        if shared := {member.name} & {other.host} or {member.host} & {other.name}:
            raise ChangeRefused(
                f"a member and a host cannot both be named {shared.pop()}; choose another name"
            )


def _check_room(members: Sequence[Member]) -> None:
    if sum(member.tokens_wanted for member in members) > TOKENS_MAX:
        raise ChangeRefused(f"the ring holds at most {TOKENS_MAX} tokens; lower the weights or --vnodes")
