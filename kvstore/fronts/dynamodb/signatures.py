"""Checks AWS Signature Version 4. The access key id is a token's name, and the secret key its value.

The libraries that know this signature make one, for headers of their own choosing. None checks one.
"""

import hashlib
import hmac
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from kvstore.fronts.dynamodb.errors import IncompleteSignature, InvalidSignature

ALGORITHM = "AWS4-HMAC-SHA256"
SKEW_MS_MAX = 15 * 60_000
ALWAYS_SIGNED = ("host", "x-amz-date", "x-amz-target")

_AUTHORIZATION = re.compile(
    ALGORITHM
    + r" +Credential=(?P<name>.+)/(?P<day>\d{8})/(?P<region>[\w.-]{1,64})/(?P<service>[\w-]+)/aws4_request"
    r", *SignedHeaders=(?P<headers>[\w;.-]+), *Signature=(?P<digest>[0-9a-f]+)",
    re.ASCII,
)
_TIME = re.compile(r"(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)Z", re.ASCII)


class Signature(NamedTuple):
    name: str
    day: str
    region: str
    service: str
    headers: str
    digest: str

    def check_claims(self, signed_at: str, now_ms: int) -> None:
        """All that can be told without the body."""
        if missing := [name for name in ALWAYS_SIGNED if name not in self.headers.split(";")]:
            raise IncompleteSignature(f"The header {missing[0]} must be among the SignedHeaders")
        if (signed_ms := time_ms(signed_at)) is None:
            raise IncompleteSignature("The header X-Amz-Date must have the form 20260131T235959Z")
        if self.service != "dynamodb" or not signed_at.startswith(self.day):
            raise InvalidSignature(
                "Credential should be scoped to the day of X-Amz-Date, and to the service dynamodb"
            )
        if abs(now_ms - signed_ms) > SKEW_MS_MAX:
            fault = "expired" if signed_ms < now_ms else "not yet current"
            now = datetime.fromtimestamp(now_ms / 1000, UTC)
            raise InvalidSignature(
                f"Signature {fault}: {signed_at} is over 15 minutes from {now:%Y%m%dT%H%M%SZ}"
            )

    def is_made_with(self, secret: str, signed_at: str, request_digest: str) -> bool:
        scope = f"{self.day}/{self.region}/{self.service}/aws4_request"
        text = f"{ALGORITHM}\n{signed_at}\n{scope}\n{request_digest}"
        return hmac.compare_digest(
            hmac.digest(_key_for(secret, scope), text.encode(), "sha256").hex(), self.digest
        )

    def digest_of(self, headers: Iterable[tuple[bytes, bytes]], body: bytes) -> str:
        """The hash of the canonical form of a `POST /`."""
        values: dict[bytes, list[bytes]] = {}
        for name, value in headers:
            values.setdefault(name.lower(), []).append(b" ".join(value.split()))
        names = self.headers.encode()
        lines = b"".join(b"%b:%b\n" % (name, b",".join(values.get(name, []))) for name in names.split(b";"))
        body_digest = hashlib.sha256(body).hexdigest().encode()
        return hashlib.sha256(b"POST\n/\n\n%b\n%b\n%b" % (lines, names, body_digest)).hexdigest()


def signature_in(authorization: str) -> Signature | None:
    return Signature(*found.groups()) if (found := _AUTHORIZATION.fullmatch(authorization)) else None


@lru_cache(maxsize=16)
def time_ms(text: str) -> int | None:
    if not (found := _TIME.fullmatch(text)):
        return None
    year, month, day, hour, minute, second = map(int, found.groups())
    try:
        return 1000 * int(datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp())
    except ValueError:
        return None


@lru_cache(maxsize=256)
def _key_for(secret: str, scope: str) -> bytes:
    key = b"AWS4" + secret.encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
