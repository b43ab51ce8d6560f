"""The grant of an HTTP request, and the refusal of requests that other sites' pages make."""

from kvstore.access import Access
from kvstore.addresses import host_of, is_loopback
from kvstore.http.headers import Headers
from kvstore.model.grants import Grant, Role
from kvstore.model.problems import Forbidden, Unauthorized

FORWARDING = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


def grant_of(access: Access, headers: Headers, role: Role) -> Grant:
    if access.hosts and not (is_loopback(headers.host.lower()) or host_of(headers.host) in access.hosts):
        raise Forbidden("this node does not answer to that host name; see --allow-host")
    if headers.origin is not None:
        _check_origin(access, headers)
    if access.anonymous.role >= role:
        return access.anonymous
    if (grant := presented(access, headers)) is None:
        wanted = "the cluster secret or an admin token" if role is Role.ADMIN else "a valid token"
        raise Unauthorized(f"send {wanted} as 'Authorization: Bearer ...'")
    grant.require(role)
    return grant


def presented(access: Access, headers: Headers) -> Grant | None:
    scheme, _, credential = headers.authorization.partition(" ")
    return access.grant(credential.strip()) if scheme.lower() == "bearer" else None


def _check_origin(access: Access, headers: Headers) -> None:
    origin, host = (headers.origin or "").lower(), headers.host.lower()
    # A page can point its own name at 127.0.0.1, and would then pass for the same site.
    rebound = access.is_open_on_loopback and not (access.hosts or is_loopback(host))
    if rebound or not (headers.is_same_origin or origin in (f"http://{host}", f"https://{host}")):
        remedy = "; name this one in --allow-host" * rebound
        raise Forbidden(f"requests from the pages of other sites are refused{remedy}")
