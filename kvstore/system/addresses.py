"""`HOST:PORT` addresses. Host names are kept as given."""

from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.netloc != address or "@" in address or " " in address:
        raise ValueError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:7001 or [::1]:7001")
    return host, port


def host_of(address: str) -> str:
    """Returns the host in lower case, or "" for a malformed address. The port may be left out."""
    try:
        return urlsplit(f"//{address}").hostname or ""
    except ValueError:
        return ""


def is_loopback(address: str) -> bool:
    """Whether the address, whose port may be left out, is `localhost` or a loopback IP address."""
    ip = _ip_of(address)
    return ip.is_loopback if ip else address.partition(":")[0] == "localhost"


def is_ip_address(address: str) -> bool:
    return _ip_of(address) is not None


def is_wildcard(address: str) -> bool:
    ip = _ip_of(address)
    return bool(ip and ip.is_unspecified)


def _ip_of(address: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host_of(address))
    except ValueError:
        return None
