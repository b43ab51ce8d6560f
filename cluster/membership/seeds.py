"""The addresses of `--join`. One of them may stand for several nodes, as a headless service's name does."""

from collections.abc import Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

from cluster.ports import Environment


async def endpoints_of(seeds: Sequence[str], env: Environment) -> list[str]:
    """Every endpoint that the seeds stand for just now."""
    found = await env.resolve(seeds)
    return [endpoint for families in found.values() for family in families for endpoint in family]


def names_one_node(seed: str, advertised: str) -> bool:
    """Whether the seed can only mean the node that answered there, which advertises `advertised`."""
    host = urlsplit(f"//{seed}").hostname or ""
    if seed.lower() == advertised.lower() or host == "localhost":
        return True
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return False
