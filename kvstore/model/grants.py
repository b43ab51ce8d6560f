"""What a client may do: a role, and the prefix of the keys that it covers."""

from enum import IntEnum
from typing import NamedTuple

from kvstore.model.problems import Forbidden


class Role(IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2
    ADMIN = 3


class Grant(NamedTuple):
    role: Role
    prefix: bytes = b""

    def require(self, role: Role) -> None:
        if self.role < role:
            raise Forbidden(f"this needs a token with the role {role.name.lower()}")

    def check_key(self, key: bytes) -> bytes:
        if self.prefix and not key.startswith(self.prefix):
            raise Forbidden(f"this token is only for keys that start with {self.prefix.decode()!r}")
        return key

    def narrowed(self, prefix: bytes) -> bytes:
        """The part of a listing that this grant may see."""
        return self.prefix if self.prefix.startswith(prefix) else self.check_key(prefix)


EVERYTHING = Grant(Role.ADMIN)
