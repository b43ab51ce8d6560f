"""`POST /`: from a request's headers and body to its operation, and from the outcome to the answer."""

import re
from hashlib import blake2b
from random import getrandbits
from time import monotonic
from zlib import crc32

import msgspec

from kvstore.fronts.access import Access
from kvstore.fronts.dynamodb import batches, items, queries, tables  # noqa: F401 (they declare the operations)
from kvstore.fronts.dynamodb.errors import (
    IncompleteSignature,
    InvalidSignature,
    UnknownOperation,
    Unsigned,
    error_for,
)
from kvstore.fronts.dynamodb.operations import OPERATIONS, Context, Json
from kvstore.fronts.dynamodb.signatures import Signature, signature_in, time_ms
from kvstore.fronts.http.access import grant_of, presented
from kvstore.fronts.http.answers import NO_STORE, Answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.model.grants import Grant, Role
from kvstore.model.limits import BATCH_BYTES_MAX
from kvstore.model.problems import Forbidden, Problem, Unauthorized
from kvstore.service.tables import Call

ROUTE = "dynamodb"  # In the metrics.
TARGET_PREFIX = "DynamoDB_20120810."
CONTENT_TYPE = "application/x-amz-json-1.0"
DEFAULT_REGION = "us-east-1"

_WITHOUT_AN_ANSWER = ("TagResource", "UntagResource")
_LATER_ATTEMPT = re.compile(r"\battempt=(?!1\b)")


class DynamoDbRoute:
    def __init__(self, access: Access) -> None:
        self._access = access

    async def post(self, exchange: Exchange) -> Answer:
        name = exchange.headers.by_name.get("x-amz-target", "").removeprefix(TARGET_PREFIX)
        exchange.counted_as = ROUTE, name if name in OPERATIONS else "other"
        started, context = monotonic(), None
        try:
            context, body = await self._admit(exchange, name)
            if name not in OPERATIONS:
                raise UnknownOperation(
                    f"kvstore does not support the operation {name[:100]!r} in X-Amz-Target"
                )
            content = await OPERATIONS[name](context, body)
            return _answer(200, None if name in _WITHOUT_AN_ANSWER else content)
        except Problem as problem:
            if isinstance(problem, Unauthorized | Forbidden):
                what = " ".join(exchange.counted_as)
                self._access.log_refusal(
                    context.grant if context else None, exchange.request.remote, what, problem.detail
                )
            error = error_for(problem, is_repeat_known=bool(context and context.call.id))
            if context and (error.status >= 500 or "Throttling" in str(error.body["__type"])):
                context.service.note_failure(context.call, monotonic() - started)
            return _answer(*error)

    async def _admit(self, exchange: Exchange, name: str) -> tuple[Context, bytes]:
        exchange.query()
        signature, grant = (
            signature_in(exchange.headers.authorization),
            self._grant_without_a_signature(exchange),
        )
        if not grant:
            self._check_claims(exchange, signature)
        body = await exchange.body(BATCH_BYTES_MAX, "the request")
        if not grant:
            assert signature
            grant = self._signer(exchange, signature, body)
        region = signature.region if signature else DEFAULT_REGION
        call = _call_of(exchange, name, body)
        return Context(
            exchange.service.tables, grant, call, exchange.share, region, exchange.headers.host
        ), body

    def _grant_without_a_signature(self, exchange: Exchange) -> Grant | None:
        """A node without tokens takes any signature, or none. A bearer token does as well as a signature."""
        if self._access.anonymous.role > Role.NONE or presented(self._access, exchange.headers):
            return grant_of(self._access, exchange.headers, Role.READ)
        return None

    def _check_claims(self, exchange: Exchange, signature: Signature | None) -> None:
        if not exchange.headers.authorization:
            raise Unsigned("Request is missing Authentication Token")
        if not signature:
            raise IncompleteSignature(
                "The header Authorization is not a signature of version 4, or a valid token"
            )
        if not self._access.values_of(signature.name):
            raise Unauthorized(
                "The security token included in the request is invalid", "no token has that name"
            )
        signature.check_claims(
            exchange.headers.by_name.get("x-amz-date", ""), exchange.service.cluster.now_ms()
        )

    def _signer(self, exchange: Exchange, signature: Signature, body: bytes) -> Grant:
        signed_at = exchange.headers.by_name["x-amz-date"]
        digest = signature.digest_of(exchange.request.raw_headers, body)
        for secret in self._access.values_of(signature.name):
            if signature.is_made_with(secret, signed_at, digest) and (grant := self._access.grant(secret)):
                grant.require(Role.READ)
                return grant
        raise InvalidSignature(
            "The request signature we calculated does not match the signature you provided",
            "check the secret key, and that no proxy changes the Host header or the path",
        )


def _call_of(exchange: Exchange, name: str, body: bytes) -> Call:
    """The request is part of the id, so that a client which reuses its ids loses no other write."""
    headers = exchange.headers.by_name
    if not (invocation := headers.get("amz-sdk-invocation-id")):
        return Call()
    call_id = blake2b(
        f"{invocation}\n{name}\n".encode(errors="surrogateescape") + body, digest_size=16
    ).digest()
    is_repeat = bool(_LATER_ATTEMPT.search(headers.get("amz-sdk-request", "")))
    is_repeat |= not headers.get("amz-sdk-retry", "0/").startswith("0/")  # As older SDKs for Java say it.
    return Call(call_id, is_repeat, time_ms(headers.get("x-amz-date", "")))


def _answer(status: int, content: Json | None) -> Answer:
    body = b"" if content is None else msgspec.json.encode(content)
    ids = {"x-amzn-RequestId": f"{getrandbits(128):032X}", "x-amz-crc32": str(crc32(body))}
    return Answer(status, {"Content-Type": CONTENT_TYPE, **ids, **NO_STORE}, body)
