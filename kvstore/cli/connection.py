"""The connection flags that client commands share, and the exit status for each of the client's errors."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from kvstore.cli.output import printable
from kvstore.cli.parsing import Command, Exit, fail, flag, flags_first, with_flags
from kvstore.client import Client, ConditionFailed, Error, Siblings, Unavailable
from kvstore.client.clients import DEFAULT_URL
from kvstore.client.headers import Token
from kvstore.model.grants import Grant, Role
from kvstore.model.problems import Forbidden
from kvstore.system.files import FileError, read_secrets

TIMEOUT_S = 35.0  # Longer than any node's --request-timeout, so that its own explanation arrives.

AsOf = Annotated[str | None, typer.Option(help="Read as of this snapshot.", metavar="NAME")]

_EXITS = {Unavailable: Exit.UNAVAILABLE, ConditionFailed: Exit.CONDITION, Siblings: Exit.SIBLINGS}


@dataclass(frozen=True)
class Connection:
    """The nodes and credentials that the connection flags name. It makes clients for them."""

    urls: Sequence[str]
    token: Token | None = field(repr=False)
    tls_ca: Path | None

    def client(
        self, url: str | None = None, *, timeout_s: float = TIMEOUT_S, retry_for_s: float = 0
    ) -> Client:
        """Makes a client. Only one that retries runs long enough to gain from learning the ring."""
        try:
            return Client(
                url or self.urls,
                token=self.token,
                tls_ca=self.tls_ca,
                timeout=timeout_s,
                retry_for=retry_for_s,
                route=retry_for_s > 0,
            )
        except OSError as error:
            fail(f"cannot load --tls-ca {self.tls_ca}: {error}", Exit.USAGE)
        except ValueError as error:
            fail(str(error), Exit.USAGE)

    def member_status(self) -> dict[str, Any]:
        """Fetches the status without retries, so that a wrong URL or token fails before a long command."""
        with self.client() as client:
            status = client.status()
        if status["node"] not in [member["name"] for member in status["members"]]:
            raise Unavailable(f"{status['node']} is not ready: {status['problem']}", "not_ready")
        return status


def granted_prefixes(client: Client, role: Role, prefix: str) -> list[str]:
    """Returns the parts of `prefix` in which the client's token has `role`, and fails if there is none."""
    grant = Grant((Role[it["role"].upper()], it["prefix"].encode()) for it in client.grants())
    try:
        return [part.decode() for part in grant.narrowed(role, os.fsencode(prefix))]
    except (Forbidden, UnicodeError) as error:
        fail(printable(str(error)))


@contextmanager
def reading_at_one_instant(client: Client, snapshot: str | None, is_wanted: bool) -> Iterator[str | None]:
    """Gives the snapshot to read from. If none is named and one is wanted, it is a temporary one."""
    if snapshot is not None or not is_wanted:
        yield snapshot
        return
    name = client.create_snapshot(temporary=True).name
    try:
        yield name
    except Unavailable:  # Deleting it would wait for the cluster once more.
        name = ""
        raise
    finally:
        with suppress(Error):  # It also ends by itself.
            if name:
                client.delete_snapshot(name)


_flag = partial(flag, panel="Connection")


def _connection(
    *,
    invocation: typer.Context,
    url: Annotated[str, _flag("url", "A node, or several separated by commas.")] = DEFAULT_URL,
    token: Annotated[str | None, _flag("token", "A client token; a file keeps it out of `ps`.")] = None,
    token_file: Annotated[Path | None, _flag("token-file", "A file that holds the token.")] = None,
    secret: Annotated[str | None, _flag("secret", "The cluster secret, used if there is no token.")] = None,
    secret_file: Annotated[Path | None, _flag("secret-file", "A file that holds the secret.")] = None,
    tls_ca: Annotated[Path | None, _flag("tls-ca", "The authority of the nodes' certificates.")] = None,
) -> Connection:
    token, token_file, secret, secret_file = flags_first(
        invocation, token=token, token_file=token_file, secret=secret, secret_file=secret_file
    )
    known = _credential("token", token, token_file) or _credential("secret", secret, secret_file)
    scheme = "https://" if tls_ca else "http://"
    urls = [part if "://" in part or not part else scheme + part for part in map(str.strip, url.split(","))]
    return Connection(urls, known, tls_ca)


def _credential(name: str, given: str | None, path: Path | None) -> Token | None:
    """A file is read again for each request, since it may be rotated while a command runs."""
    latest = next(iter(read_secrets(name, given, path)[0]), "")
    if not (path and path.is_file()):  # A pipe can be read only once.
        return latest or None

    def current() -> str:
        nonlocal latest
        with suppress(FileError):  # It may be missing or empty while it is being replaced.
            if (found := read_secrets(name, None, path)[0][0]).isprintable():
                latest = found
        return latest

    return current


def connected(command: Command) -> Command:
    """Gives a command the connection flags, as its `connection`, and an exit status for each error."""

    @wraps(command)
    def run(**arguments: object) -> None:
        try:
            command(**arguments)
        except Error as error:
            hint = "; pass it with --token or --secret" if error.code == "unauthorized" else ""
            status = next((its for kind, its in _EXITS.items() if isinstance(error, kind)), Exit.FAILED)
            fail(printable(f"{error}{hint}"), status)
        except BrokenPipeError:
            raise  # The reader has had enough, as `head` does; typer ends quietly.
        except OSError as error:
            fail(f"input or output failed: {error.strerror}")

    return with_flags("connection", _connection)(run)
