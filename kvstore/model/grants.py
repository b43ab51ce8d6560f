"""What a client may do: roles, each on a prefix of keys or on a table."""

from collections.abc import Iterable
from enum import IntEnum

from kvstore.model.problems import Forbidden


class Role(IntEnum):
    NONE = 0
    METRICS = 1
    READ = 2
    WRITE = 3
    ADMIN = 4


class Grant:
    __slots__ = ("everywhere", "identity", "name", "parts", "role", "tables")

    def __init__(
        self,
        parts: Iterable[tuple[Role, bytes]],
        name: str = "an anonymous client",
        tables: Iterable[tuple[Role, str]] = (),
    ) -> None:
        self.identity = b""  # The same on every node for one token. Ids of requests are kept apart by it.
        self.change(parts, name, tables)

    def change(
        self, parts: Iterable[tuple[Role, bytes]], name: str, tables: Iterable[tuple[Role, str]] = ()
    ) -> None:
        """Change the grant in place, so that requests and connections that already have it follow."""
        self.parts = sorted(parts, key=lambda part: part[1])
        self.name = name  # For the log.
        self.tables = sorted(tables)
        self.role = max(
            [role for role, _ in self.parts] + [role for role, _ in self.tables], default=Role.NONE
        )  # The highest.
        self.everywhere = max((role for role, prefix in self.parts if not prefix), default=Role.NONE)

    def require(self, role: Role) -> None:
        if self.role < role:
            raise Forbidden(f"this needs a token with the role {role.name.lower()}")

    def allows(self, role: Role, key: bytes) -> bool:
        return any(held >= role and key.startswith(prefix) for held, prefix in self.parts)

    def check(self, role: Role, key: bytes) -> None:
        if not self.allows(role, key):
            raise self._refusal(role)

    def allows_table(self, role: Role, table: str) -> bool:
        """A role without a prefix covers every table, and one with a prefix covers none."""
        return self.everywhere >= role or any(held >= role and name == table for held, name in self.tables)

    def check_table(self, role: Role, table: str) -> None:
        if not self.allows_table(role, table):
            raise Forbidden(f"this needs a token with the role {role.name.lower()} on the table {table}")

    def narrowed(self, role: Role, prefix: bytes) -> tuple[bytes, ...]:
        """The parts of a prefix on which this grant has the role. They are sorted, and do not overlap."""
        if self.allows(role, prefix):
            return (prefix,)
        found: tuple[bytes, ...] = ()
        for held, own in self.parts:
            if held >= role and own.startswith(prefix) and not own.startswith(found):
                found += (own,)
        if not found:
            raise self._refusal(role)
        return found

    def _refusal(self, role: Role) -> Forbidden:
        self.require(role)
        prefixes = " or ".join(repr(prefix.decode()) for held, prefix in self.parts if held >= role)
        if not prefixes:
            return Forbidden(f"this token has the role {role.name.lower()} only on tables")
        return Forbidden(f"this token is only for keys that start with {prefixes}")


EVERYTHING = Grant([(Role.ADMIN, b"")])
