"""Works out, from a topology alone, which spans must be copied, compared or handed over."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from cluster.placement.ring import NodeId, Span, joined, majority, spans_of
from cluster.placement.topology import Topology


@dataclass(frozen=True)
class Intake:
    """Spans that a node must merge from `needed` of `sources` before a move can end."""

    sources: tuple[NodeId, ...]
    needed: int
    spans: list[Span]


def gaining_nodes(topology: Topology) -> list[NodeId]:
    return sorted({node for _, _, gainers in _gains(topology) for node in gainers})


def intakes(topology: Topology, node: NodeId) -> list[Intake]:
    """What a node must pull in a move.

    A majority of the old owners has every acknowledged write, and shuts out older coordinators.
    """
    groups: dict[tuple[NodeId, ...], list[Span]] = defaultdict(list)
    for span, old, gainers in _gains(topology):
        if node in gainers:
            groups[old].append(span)
    result = []
    for old, spans in groups.items():
        alive = [source for source in old if source in topology.nodes]
        needed = min(majority(len(old)), len(alive)) - (node in old)
        result.append(Intake(tuple(source for source in alive if source != node), needed, joined(spans)))
    return result


def shared_spans(topology: Topology, node: NodeId) -> dict[NodeId, list[Span]]:
    """For each peer, the spans that it and this node both own."""
    shared: dict[NodeId, list[Span]] = defaultdict(list)
    for span in spans_of(topology.ring):
        owners = topology.ring.owners(span[0])
        if node in owners:
            for peer in owners:
                if peer != node and peer in topology.nodes:
                    shared[peer].append(span)
    return {peer: joined(spans) for peer, spans in shared.items()}


def foreign_spans(topology: Topology, node: NodeId) -> list[Span]:
    """The spans of which this node should hold nothing."""
    rings = topology.rings
    return joined(
        span for span in spans_of(*rings) if all(node not in ring.owners(span[0]) for ring in rings)
    )


def _gains(topology: Topology) -> Iterator[tuple[Span, tuple[NodeId, ...], list[NodeId]]]:
    old_ring, new_ring = topology.rings
    for span in spans_of(old_ring, new_ring):
        old, new = old_ring.owners(span[0]), new_ring.owners(span[0])
        # With fewer owners, those that stay may not be a majority that has every write.
        gainers = [node for node in new if node not in old or len(new) < len(old)]
        if gainers:
            yield span, old, gainers
