"""Who may do what: the cluster secret, and tokens with their grants."""

import hashlib
import logging
from collections.abc import Sequence
from time import monotonic
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, UnsetType

from kvstore.model.grants import Grant, Role
from kvstore.model.limits import TABLE_NAME
from kvstore.model.stats import LogLimit

log = logging.getLogger(__name__)

REFUSALS_PER_S = 20

RoleName = Literal["metrics", "read", "write", "admin"]
TableName = Annotated[str, msgspec.Meta(pattern=f"^{TABLE_NAME}$")]


class TokenGrant(msgspec.Struct, forbid_unknown_fields=True):
    role: RoleName
    prefix: str = ""
    table: TableName | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.table and self.prefix:
            raise ValueError("a grant is for a prefix or for a table, and not for both")
        _check_role_on(self.table, self.role)


class Token(msgspec.Struct, forbid_unknown_fields=True):
    value: Annotated[str, msgspec.Meta(pattern=r"^\S+$")]
    name: Annotated[str, msgspec.Meta(max_length=64)] = ""
    role: RoleName | None = None
    prefix: str | None = None
    grants: list[TokenGrant] = []
    table: TableName | UnsetType = UNSET

    def __post_init__(self) -> None:
        if bool(self.grants) == bool(self.role) or (self.grants and (self.prefix is not None or self.table)):
            raise ValueError("a token needs either a role, perhaps with a prefix or a table, or grants")
        if self.table and self.prefix is not None:
            raise ValueError("a role is for a prefix or for a table; for both, give the token grants")
        _check_role_on(self.table, self.role)

    def grant(self, number: int) -> Grant:
        parts = self.grants or [TokenGrant(self.role or "metrics", self.prefix or "", self.table)]
        name = f"the token {self.name!r}" if self.name else f"token {number} of the file"
        on_keys = [(Role[part.role.upper()], part.prefix.encode()) for part in parts if not part.table]
        on_tables = [(Role[part.role.upper()], part.table) for part in parts if part.table]
        grant = Grant(on_keys, name, on_tables)
        # A name outlasts a rotation. It need not be unique, so the scopes tell its tenants apart.
        scopes = sorted({f"\0{part.table}" if part.table else part.prefix for part in parts})
        grant.identity = msgspec.json.encode([self.name, scopes]) if self.name else _fingerprint(self.value)
        return grant


class TokensFile(msgspec.Struct, forbid_unknown_fields=True):
    token: Annotated[list[Token], msgspec.Meta(min_length=1)]


def _fingerprint(credential: str) -> bytes:
    # Looking up a hash takes no longer for a near miss, so timing tells nothing about a token.
    return hashlib.sha256(credential.encode(errors="surrogateescape")).digest()


class Access:
    def __init__(
        self,
        *,
        on_loopback: bool,
        hosts: Sequence[str] = (),
        own_host: str = "",
        allows_anonymous: bool = False,
    ) -> None:
        self._on_loopback = on_loopback
        self.hosts = hosts  # If there are any, requests must name one of them.
        self.own_host = own_host  # That of the advertised address.
        # For one who reaches a node on loopback from elsewhere, as through a proxy, and has no credential.
        self.outsider = Grant([(Role.WRITE if allows_anonymous else Role.NONE, b"")])
        self._log_limit = LogLimit(REFUSALS_PER_S)
        self.generation = 0
        self._grants: dict[bytes, Grant] = {}
        self.set([], [])

    def set(self, secrets: Sequence[str], tokens: Sequence[Token]) -> None:
        self.generation += 1
        former = self._grants
        self._grants = {
            _fingerprint(token.value): token.grant(number) for number, token in enumerate(tokens, 1)
        }
        self._grants |= {_fingerprint(it): Grant([(Role.ADMIN, b"")], "the cluster secret") for it in secrets}
        for fingerprint, held in former.items():
            if now := self._grants.get(fingerprint):
                held.change(now.parts, now.name, now.tables)
                held.identity = now.identity
                self._grants[fingerprint] = held
            else:
                held.change([(Role.NONE, b"")], held.name)
        self._by_name: dict[str, list[str]] = {}
        for token in filter(lambda token: token.name, tokens):
            self._by_name.setdefault(token.name, []).append(token.value)
        self.anonymous = Grant([(Role.NONE if tokens else Role.WRITE if secrets else Role.ADMIN, b"")])
        self.is_open_on_loopback = self._on_loopback and not tokens

    def grant(self, credential: str) -> Grant | None:
        return self._grants.get(_fingerprint(credential))

    def values_of(self, name: str) -> list[str]:
        """Those of the tokens with this name. There are several while one is being rotated."""
        return self._by_name.get(name, [])

    def log_refusal(self, grant: Grant | None, client: object, what: str, cause: str) -> None:
        if self._log_limit.allows(monotonic()):
            log.warning(
                "refused %s to %s at %s: %s", what, grant.name if grant else "no valid token", client, cause
            )


def _check_role_on(table: str | UnsetType, role: str | None) -> None:
    if table and role == "admin":
        raise ValueError("the role admin is for the whole cluster; for all rights on a table, give write")
