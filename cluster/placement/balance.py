"""What a balanced ring looks like: each member's fair share, and the limits that zones set on it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from cluster.placement.ring import Member, NodeId, majority, zone_quota


def fair_shares(members: Sequence[Member], replicas: int) -> dict[NodeId, float]:
    """Shares in proportion to weight, as far as the rule that spreads copies over zones allows."""
    copies = min(replicas, len(members))
    level, extra = zone_quota(members, copies)
    zones: dict[str, list[Member]] = defaultdict(list)
    for member in members:
        zones[member.zone].append(member)
    zone_shares = _divide(
        copies,
        [
            (sum(m.weight for m in zone), min(len(zone), level), min(len(zone), level + bool(extra)))
            for zone in zones.values()
        ],
    )
    return {
        member.id: share
        for zone, zone_share in zip(zones.values(), zone_shares, strict=True)
        for member, share in zip(zone, _divide(zone_share, [(m.weight, 0, 1) for m in zone]), strict=True)
    }


def zones_covered(members: Sequence[Member], replicas: int) -> int:
    """In how many zones each key has a copy."""
    return min(replicas, len({member.zone for member in members}))


def spread_warning(members: Sequence[Member], replicas: int) -> str | None:
    """Why the loss of one zone could leave some key without a majority of its owners, if it could."""
    copies, zones = min(replicas, len(members)), zones_covered(members, replicas)
    level, extra = zone_quota(members, copies)
    most_in_one = min(level + bool(extra), max(Counter(m.zone for m in members).values(), default=0))
    if copies - most_in_one >= majority(copies) or copies <= 1 or (copies == zones < replicas):
        return None
    if zones < min(copies, 3):
        return f"{copies} copies share {zones} zone(s), so losing a zone can lose a quorum; add a zone"
    return (
        f"one zone holds {most_in_one} of the {copies} copies of a key, so losing a zone can lose a quorum; "
        + ("add a zone" if copies > zones else "three copies would bear that")
    )


def _divide(total: float, claims: Sequence[tuple[float, float, float]]) -> list[float]:
    """Split `total` among (weight, least, most) claims, by bisecting on the amount per unit of weight."""
    low, high = 0.0, total / min(weight for weight, _, _ in claims)
    for _ in range(50):
        per_weight = (low + high) / 2
        parts = [min(most, max(least, weight * per_weight)) for weight, least, most in claims]
        if sum(parts) < total:
            low = per_weight
        else:
            high = per_weight
    return parts
