"""Reads a node's secrets, tokens and certificates, at its start and again on SIGHUP."""

import hashlib
import re
import ssl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import msgspec
from cryptography import x509

from kvstore.fronts.access import RoleName, Token, TokensFile
from kvstore.model.grants import Role
from kvstore.system.files import FileError, read_secrets, read_text


@dataclass(frozen=True, kw_only=True)
class Sources:
    secret: str | None = field(default=None, repr=False)
    secret_file: Path | None = None
    tokens_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Credentials:
    secrets: list[str]
    tokens: list[Token]
    server_tls: ssl.SSLContext | None
    peer_tls: ssl.SSLContext | None
    expiries_s: dict[str, float]  # By flag: when its certificate ends.

    @property
    def link_secrets(self) -> list[str]:
        """With tokens and no secret, the tokens stand in for it, or the peer link would bypass them."""
        if self.secrets or not self.tokens:
            return self.secrets
        unlimited = [token.value for token in self.tokens if token.grant(0).everywhere is Role.ADMIN]
        return unlimited or ["".join(sorted(token.value for token in self.tokens))]

    @property
    def digests(self) -> dict[str, str]:
        """For members to compare. They travel only on links that have proved the secret."""
        tokens = (msgspec.json.encode(token).decode() for token in self.tokens)
        return {"tokens": _digest(tokens), "secrets": _digest(self.secrets)}


def load(sources: Sources) -> Credentials:
    """Raises `FileError`."""
    secrets, _ = read_secrets("secret", sources.secret, sources.secret_file)
    tokens = _tokens(sources.tokens_file) if sources.tokens_file else []
    server_tls = peer_tls = None
    expiries_s = {}
    if sources.tls_cert:
        server_tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        key = f" with --tls-key {sources.tls_key}" if sources.tls_key else ""
        with _loading(f"--tls-cert {sources.tls_cert}{key}", "a certificate and its unencrypted key"):
            server_tls.load_cert_chain(sources.tls_cert, sources.tls_key, password="")  # Never a prompt.
            expiries_s["--tls-cert"] = min(_ends_s(sources.tls_cert))
        with _loading(f"--tls-ca {sources.tls_ca}", "the certificates of authorities"):
            peer_tls = ssl.create_default_context(cafile=sources.tls_ca)
            if sources.tls_ca:  # While an authority is being replaced, the file has both.
                expiries_s["--tls-ca"] = max(_ends_s(sources.tls_ca))
    return Credentials(
        secrets=secrets,
        tokens=tokens,
        server_tls=server_tls,
        peer_tls=peer_tls,
        expiries_s=expiries_s,
    )


@contextmanager
def _loading(what: str, expected: str) -> Iterator[None]:
    try:
        yield
    except (ssl.SSLError, ValueError, x509.InvalidVersion) as error:
        raise FileError(f"cannot load {what}: expected {expected}, in PEM ({error})") from error
    except OSError as error:
        raise FileError(f"cannot load {what}: {error.strerror}") from error


def _tokens(path: Path) -> list[Token]:
    try:
        tokens = msgspec.toml.decode(read_text(path), type=TokensFile).token
    except msgspec.DecodeError as error:
        cause = re.sub(r"value (['\"]).*\1", "value", str(error))  # It could be a token in the wrong place.
        if cause.endswith(".role`"):
            cause += f"; the roles are {', '.join(get_args(RoleName))}, in lower case"
        raise FileError(f"{path} is not a valid tokens file: {cause}") from None
    if len({token.value for token in tokens}) < len(tokens):
        raise FileError(f"{path} has two tokens with the same value")
    return tokens


def _ends_s(path: Path) -> list[float]:
    return [it.not_valid_after_utc.timestamp() for it in x509.load_pem_x509_certificates(path.read_bytes())]


def _digest(parts: Iterable[str]) -> str:
    """Too short to confirm a guess at a secret."""
    text = "\n".join(sorted(parts))
    return text and hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:4]
