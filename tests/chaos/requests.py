"""The HTTP requests behind a history's operations, with none of the product's client code."""

from base64 import b64decode
from contextlib import contextmanager
from math import inf

import aiohttp

from tests.support.linearizability import ABSENT, PRESENT

TIMEOUT_S = 15  # Outlasts a freeze, so that a thawed node's late answers are judged too.


class Failed(Exception):
    """A request that got no answer, or 503: what a fault may cause."""


class Unexpected(Exception):
    """An answer that no fault excuses."""


def session():
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(TIMEOUT_S),
        middlewares=[_send_once],
    )


async def _send_once(request, send):
    """aiohttp would repeat a PUT whose connection broke, which hides a failure and may write twice."""
    try:
        return await send(request)
    except aiohttp.ClientError as error:
        raise Failed(repr(error)) from error


@contextmanager
def _failing(if_never_sent):
    try:
        yield
    except Failed as failure:
        if isinstance(failure.__cause__, aiohttp.ClientConnectorError):
            if_never_sent()
        raise
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Failed(repr(error)) from error


async def perform(http, url, history, op, quorum):
    """Send one operation, and record its outcome if that is known. A quorum of None is the default."""
    with _failing(if_never_sent=lambda: history.refused(op)):
        async with http.request(
            op.kind,
            f"{url}/v1/kv/{op.key}",
            params={"quorum": quorum} if quorum else {},
            data=op.value or None,
            headers={"KV-Context": op.based_on.context} if op.based_on else {},
        ) as answer:
            values = await values_in(answer)
    if (answer.status == 204) == (op.kind == "get"):
        raise Unexpected(f"{answer.status} to a {op.kind}")
    strict = answer.headers["KV-Quorum"] == "strict"
    history.answered(op, strict=strict, context=answer.headers["KV-Context"], values=values)


async def perform_atomic(http, url, history, call, etag=None, quorum=None):
    """As `perform`, for a call whose key must be linearizable."""
    method, route, query = {
        "get": ("GET", "kv", {}),
        "put": ("PUT", "kv", {"ttl": call.ttl_s} if call.ttl_s else {}),
        "delete": ("DELETE", "kv", {}),
        "increment": ("POST", "increment", {"max": call.most} if call.most < inf else {}),
        "touch": ("POST", "touch", {"ttl": call.ttl_s or "none"}),
    }[call.kind]
    conditions = {None: {}, ABSENT: {"If-None-Match": "*"}, PRESENT: {"If-Match": "*"}}
    with _failing(if_never_sent=lambda: history.not_applied(call)):
        async with http.request(
            method,
            f"{url}/v1/{route}/{call.key}",
            params=query | ({"quorum": quorum} if quorum else {}),
            data=call.value and b"%d" % call.value,
            headers=conditions.get(call.condition, {"If-Match": etag}),
        ) as answer:
            body = await answer.read()
    if answer.status == 503:
        if b'"maybe_applied":false' in body or not (call.is_plain or b'"maybe_applied":true' in body):
            history.not_applied(call)
        raise Failed(body.decode())
    if answer.status not in (200, 204, 404, 412):
        raise Unexpected(f"{answer.status} {body.decode()}")
    history.answered(
        call,
        done=answer.ok or method == "GET",
        result=int(body) if answer.status == 200 else None,
        etag=answer.headers.get("ETag"),
        fence=int(answer.headers.get("KV-Fence", 0)),
    )


async def perform_transaction(http, url, history, etags):
    """As `perform_atomic`, for calls that are one transaction. `etags` has each with its condition's ETag."""
    history.join(calls := list(etags))

    def not_applied():
        for call in calls:
            history.not_applied(call)

    with _failing(if_never_sent=not_applied):
        ops = [_op_for(call, etag) for call, etag in etags.items()]
        async with http.post(f"{url}/v1/transaction", json={"ops": ops}) as answer:
            body = await answer.json(content_type=None)
    if answer.status in (409, 503):
        if not body.get("maybe_applied"):
            not_applied()
        raise Failed(body["detail"])
    if answer.status not in (200, 412):
        raise Unexpected(f"{answer.status} {body}")
    for call, result in zip(calls, body["results"], strict=True):
        history.answered(
            call,
            done=answer.ok or result["status"] == 424,
            result=int(b64decode(result["value"])) if result["status"] == 200 else None,
            etag=result.get("etag"),
            fence=result.get("fence", 0),
        )


def _op_for(call, etag):
    conditions = {None: {}, ABSENT: {"if_none_match": "*"}, PRESENT: {"if_match": "*"}}
    fields = {
        "put": {"text": str(call.value), "ttl": call.ttl_s},
        "increment": {"max": call.most if call.most < inf else None},
        "touch": {"ttl": call.ttl_s or "none"},
    }.get(call.kind, {})
    return {"op": call.kind, "key": call.key, **fields, **conditions.get(call.condition, {"if_match": etag})}


async def values_in(answer):
    body = await answer.read()
    if answer.status in (200, 204):
        return (body,) if answer.status == 200 else ()
    if answer.status == 503:
        raise Failed(body.decode())
    problem = await answer.json() if answer.status in (404, 409) else {}
    if problem.get("code") not in ("key_not_found", "siblings"):
        raise Unexpected(f"{answer.status} {body.decode()}")
    return tuple(sorted(b64decode(sibling["value"]) for sibling in problem.get("siblings", ())))
