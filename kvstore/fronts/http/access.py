"""The grant of an HTTP request, and the refusal of requests that other sites' pages make."""

from functools import lru_cache

from kvstore.fronts.access import Access
from kvstore.fronts.http.headers import Headers
from kvstore.model.grants import Grant, Role
from kvstore.model.problems import Forbidden, Unauthorized
from kvstore.system.addresses import host_of, is_ip_address, is_loopback


def grant_of(access: Access, headers: Headers, role: Role) -> Grant:
    if access.hosts and not (is_loopback(headers.host.lower()) or host_of(headers.host) in access.hosts):
        raise Forbidden("this node does not answer to that host name; see --allow-host")
    if headers.origin is not None:
        _check_origin(access, headers)
    # With --allow-host, the host name has been checked already.
    is_outsider = access.is_open_on_loopback and (
        headers.is_forwarded or (not access.hosts and _is_foreign(headers.host, access.own_host))
    )
    anonymous = access.outsider if is_outsider else access.anonymous
    if anonymous.role >= role:
        return anonymous
    if (grant := presented(access, headers)) is None:
        if access.anonymous.role >= role:
            raise Forbidden(
                "this node has no tokens, so it trusts only programs on its own machine, and this request "
                "came through a proxy or by another host name; start the node with --tokens-file, or with "
                "--allow-anonymous to let anyone read and write"
            )
        wanted = "the cluster secret or an admin token" if role is Role.ADMIN else "a valid token"
        raise Unauthorized(f"send {wanted} as 'Authorization: Bearer ...'")
    grant.require(role)
    return grant


def presented(access: Access, headers: Headers) -> Grant | None:
    scheme, _, credential = headers.authorization.partition(" ")
    return access.grant(credential.strip()) if scheme.lower() == "bearer" else None


@lru_cache(maxsize=16)
def _is_foreign(address: str, own_host: str) -> bool:
    """Whether it is a name in somebody's domain, which a proxy may have, or a site may point at loopback."""
    host = host_of(address).removesuffix(".")
    return "." in host and not (host == own_host or host.endswith(".localhost") or is_ip_address(address))


def _check_origin(access: Access, headers: Headers) -> None:
    origin, host = (headers.origin or "").lower(), headers.host.lower()
    # A page can point its own name at 127.0.0.1, and would then pass for the same site.
    rebound = access.is_open_on_loopback and not (access.hosts or is_loopback(host))
    if rebound or not (headers.is_same_origin or origin in (f"http://{host}", f"https://{host}")):
        remedy = "; name this one in --allow-host" * rebound
        raise Forbidden(f"requests from the pages of other sites are refused{remedy}")
