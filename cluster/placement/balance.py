"""What a balanced ring looks like: each member's fair share, within the limits of zones and hosts."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from cluster.placement.ring import Member, NodeId, Place, domain_quota, majority, places_of


def fair_shares(members: Sequence[Member], replicas: int) -> dict[NodeId, float]:
    """Shares in proportion to weight, as far as the rule that spreads copies over zones and hosts allows."""
    copies = min(replicas, len(members))
    places = places_of(members, copies)
    level, extra = domain_quota(places.values(), copies)
    domains: dict[object, dict[object, list[Member]]] = defaultdict(lambda: defaultdict(list))
    for member in members:
        domains[places[member.id].domain][places[member.id].unit].append(member)
    claims = [
        (sum(map(_weight_of, units.values())), min(len(units), level), min(len(units), level + bool(extra)))
        for units in domains.values()
    ]
    shares: dict[NodeId, float] = {}
    for units, domain_share in zip(domains.values(), _divide(copies, claims), strict=True):
        unit_shares = _divide(domain_share, [(_weight_of(unit), 0, 1) for unit in units.values()])
        for unit, unit_share in zip(units.values(), unit_shares, strict=True):
            shares |= {member.id: unit_share * member.weight / _weight_of(unit) for member in unit}
    return shares


def hosts_covered(members: Sequence[Member], replicas: int) -> int:
    """On how many machines each key has a copy."""
    return min(replicas, len({member.machine for member in members}))


def host_warning(members: Sequence[Member], replicas: int) -> str | None:
    copies, hosts = min(replicas, len(members)), hosts_covered(members, replicas)
    if hosts >= copies:
        return None
    return f"{copies} copies share {hosts} host(s), so losing a host can lose a quorum; add a host"


def layout_warning(members: Sequence[Member], replicas: int) -> str | None:
    return host_warning(members, replicas) or spread_warning(members, replicas)


def zones_covered(members: Sequence[Member], replicas: int) -> int:
    """In how many zones each key has a copy."""
    return min(replicas, len({member.zone for member in members}))


def spread_warning(members: Sequence[Member], replicas: int) -> str | None:
    """Why the loss of one zone could leave some key without a majority of its owners, if it could."""
    copies, zones = min(replicas, len(members)), zones_covered(members, replicas)
    places = {Place(member.zone, member.machine) for member in members}
    level, extra = domain_quota(places, copies)
    most_in_one = min(level + bool(extra), max(Counter(it.domain for it in places).values(), default=0))
    if copies - most_in_one >= majority(copies) or copies <= 1 or (copies == zones < replicas):
        return None
    if zones < min(copies, 3):
        return f"{copies} copies share {zones} zone(s), so losing a zone can lose a quorum; add a zone"
    return (
        f"one zone holds {most_in_one} of the {copies} copies of a key, so losing a zone can lose a quorum; "
        + ("add a zone" if copies > zones else "three copies would bear that")
    )


def _weight_of(members: Sequence[Member]) -> float:
    return sum(member.weight for member in members)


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
