"""Who may do what: the cluster secret, tokens with roles and prefixes, and requests from other sites."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from kvstore.addresses import is_loopback
from kvstore.http.headers import Headers
from kvstore.model.grants import Grant, Role
from kvstore.model.problems import Forbidden, Unauthorized


class Token(msgspec.Struct, forbid_unknown_fields=True):
    value: Annotated[str, msgspec.Meta(pattern=r"^\S+$")]
    role: Literal["read", "write", "admin"]
    prefix: str = ""


class TokensFile(msgspec.Struct, forbid_unknown_fields=True):
    token: Annotated[list[Token], msgspec.Meta(min_length=1)]


def _fingerprint(credential: str) -> bytes:
    # Looking up a hash takes no longer for a near miss, so timing tells nothing about a token.
    return hashlib.sha256(credential.encode(errors="surrogateescape")).digest()


class Access:
    def __init__(self, secrets: Sequence[str], tokens: Sequence[Token], *, on_loopback: bool) -> None:
        self._grants = {
            _fingerprint(t.value): Grant([(Role[t.role.upper()], t.prefix.encode())]) for t in tokens
        }
        self._grants |= {_fingerprint(secret): Grant([(Role.ADMIN, b"")]) for secret in secrets}
        self._anonymous = Grant([(Role.NONE if tokens else Role.WRITE if secrets else Role.ADMIN, b"")])
        self._local_names_only = on_loopback and not tokens

    def grant(self, headers: Headers, role: Role) -> Grant:
        if headers.origin is not None:
            self._check_origin(headers.origin.lower(), headers.host.lower())
        if self._anonymous.role >= role:
            return self._anonymous
        scheme, _, credential = headers.authorization.partition(" ")
        grant = self._grants.get(_fingerprint(credential.strip())) if scheme.lower() == "bearer" else None
        if grant is None:
            wanted = "the cluster secret or an admin token" if role is Role.ADMIN else "a valid token"
            raise Unauthorized(f"send {wanted} as 'Authorization: Bearer ...'")
        grant.require(role)
        return grant

    def _check_origin(self, origin: str, host: str) -> None:
        # A page can point its own name at 127.0.0.1, and would then pass for the same site.
        rebound = self._local_names_only and not is_loopback(host)
        if rebound or origin not in (f"http://{host}", f"https://{host}"):
            raise Forbidden("requests from the pages of other sites are refused")
