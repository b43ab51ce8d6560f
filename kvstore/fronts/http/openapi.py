"""The API's description, made from the table of routes and from the types that its handlers use."""

from collections.abc import Iterator
from http import HTTPStatus
from inspect import signature
from typing import Annotated, Literal, get_args, get_origin

import msgspec

from kvstore.fronts.http.admin import COMMANDS
from kvstore.fronts.http.answers import PROBLEM_JSON, Encoded
from kvstore.fronts.http.bulk import PAGE_DEFAULT
from kvstore.fronts.http.endpoints import Endpoint, Names
from kvstore.fronts.http.exchange import CLIENT_PATIENCE_S
from kvstore.fronts.http.guards import REQUEST_ID
from kvstore.fronts.http.shapes import Context, Int64, ProblemDetails, QuorumMode, QuorumSize, Time, Ttl
from kvstore.fronts.http.watch import HEARTBEAT_S, WAIT_S_MAX
from kvstore.fronts.statuses import PROBLEMS_BY_STATUS
from kvstore.model.grants import Role
from kvstore.model.limits import (
    BATCH_OPERATIONS_MAX,
    PAGE_KEYS_MAX,
    REQUEST_ID_LENGTH_MAX,
    SNAPSHOT_NAME,
    TABLE_NAME,
)
from kvstore.service.cluster import Command
from kvstore.service.fields import Key, stated

Json = dict[str, object]

_ATTEMPT = "^until=[1-9][0-9]{0,17}(, after=[0-9]{1,18})?(, call=[a-z0-9]{1,64}, number=[0-9]{1,2})?$"
# The type and the meaning of each parameter and header. An operation's name in front makes an exception.
_TERMS: dict[str, tuple[object, str]] = {
    "key": (Annotated[Key, stated(examples=["greeting"])], "The rest of the path, percent-decoded once."),
    "file": (str, "The name of the file."),
    "table": (Annotated[str, stated(pattern=f"^{TABLE_NAME}$")], "The name of the table."),
    "X-Amz-Target": (str, "`DynamoDB_20120810.` and the name of the operation."),
    "r": (QuorumSize, "How many nodes must answer a read. Default: majority."),
    "w": (QuorumSize, "How many nodes must sync a write. Default: majority."),
    "quorum": (
        QuorumMode,
        "`strict`, the default, counts only owners, and is linearizable at a majority; "
        "`linearizable` means the same; `sloppy` lets other nodes stand in.",
    ),
    "context": (Literal["required"], "Refuse a write that has no context."),
    "idempotency": (Literal["required"], "Refuse a request that has no `Idempotency-Key`."),
    "wait": (
        Annotated[float, stated(minimum=0, maximum=WAIT_S_MAX)],
        "Wait this many seconds for the ETag to change, or without one for the key to exist.",
    ),
    "ttl": (Ttl | Literal["keep"], "Seconds until the value expires, or `keep` for its present deadline."),
    "increment ttl": (Ttl, "Seconds until it expires, if this creates the key."),
    "touch ttl": (Ttl | Literal["none"], "Seconds until it expires, or `none`."),
    "by": (Annotated[Int64, stated(default=1)], "What to add."),
    "min": (Int64, "The least result."),
    "max": (Int64, "The greatest result."),
    "prefix": (str, "Only keys that start with this."),
    "start": (str, "The low bound, which is included."),
    "end": (str, "The high bound, which is not included."),
    "limit": (
        Annotated[int, stated(minimum=1, maximum=PAGE_KEYS_MAX, default=PAGE_DEFAULT)],
        "The most keys.",
    ),
    "deletePrefix limit": (Annotated[int, stated(minimum=1, maximum=BATCH_OPERATIONS_MAX)], "The most keys."),
    "cursor": (str, "From the previous page."),
    "snapshot": (Annotated[str, stated(pattern=f"^~?{SNAPSHOT_NAME}$")], "Read as of this snapshot."),
    "endReading snapshot": (Annotated[str, stated(pattern=f"^~{SNAPSHOT_NAME}$")], "Its name."),
    "consistent": (bool, "Read all pages from a snapshot of their own. That is an export's default."),
    "order": (Literal["asc", "desc"], "Default: asc."),
    "values": (bool, "Add `items`."),
    "all": (bool, "Needed with an empty prefix."),
    "initial": (bool, "Send the existing keys first."),
    "watch cursor": (str, "The `id` of an event, to resume after it."),
    "heartbeat": (
        Annotated[float, stated(minimum=1, maximum=HEARTBEAT_S, default=HEARTBEAT_S)],
        "The most seconds of silence.",
    ),
    "Last-Event-ID": (str, "A cursor. It beats `cursor` and `initial`."),
    "If-Match": (str, "Only if the key has one of these ETags, or with `*` if it exists."),
    "If-None-Match": (str, "A read gives 304 at this ETag. With `*`, a write needs an absent key."),
    "If-Range": (str, "Has no effect, since a read always sends the whole value."),
    "KV-Context": (
        Annotated[Context, stated(examples=["none"])],
        "What a read saw; `none` saw nothing. A write without one overwrites.",
    ),
    "KV-Attempt": (
        Annotated[str, stated(pattern=_ATTEMPT)],
        "Limits the stamp of this attempt of a write, so that it cannot take effect after a later one.",
    ),
    "Idempotency-Key": (
        Annotated[str, stated(minLength=1, maxLength=REQUEST_ID_LENGTH_MAX, pattern="^[!-~]([ -~]*[!-~])?$")],
        "Any printable characters. A repeat with them changes nothing, and gets the first answer.",
    ),
    "KV-Replayed": (Literal["true"], "This is the answer that an earlier request with its id got."),
    "transaction quorum": (Literal["strict", "linearizable"], "Both mean the same, which is the default."),
    "KV-Expires": (Time, "When the value expires."),
    "put KV-Expires": (Time, "Only with `KV-Context`: the deadline that was read, in place of `ttl`."),
    "KV-Quorum": (QuorumMode, "Which kind of quorum was met."),
    "KV-Fence": (Int64, "After `If-None-Match: *`: above that of every earlier such PUT of the key."),
    "ETag": (str, "Names one value. It changes with every write but a touch."),
    "Retry-After": (int, "Seconds."),
}
_REQUIRED = ("key", "table", "file", "X-Amz-Target", "touch ttl", "endReading snapshot")
_PROBLEM_HEADERS = {404: ("KV-Context",), 409: ("KV-Context",), 412: ("ETag",), 503: ("Retry-After",)}
_PROBLEM_NOTES = {
    401: "The token is missing or unknown.",
    403: "The role is too weak, the key is outside the token's prefix, or another site sent the request.",
    408: f"The body took over {CLIENT_PATIENCE_S:.0f} s.",
    409: "The body holds any siblings. A refused change makes no sense, or needs `force`.",
    410: "Start again from the first page, or a watch with `initial=true`.",
    412: "Nothing was changed.",
    422: "The `Idempotency-Key` has been used for another request.",
    501: "The cluster's level is too low, or a header is not offered.",
    503: "After `quorum_failed`, a write may still take effect, unless `maybe_applied` is false.",
}


def description(table: dict[str, list[Endpoint]]) -> bytes:
    paths: dict[str, Json] = {}
    shapes: list[type | None] = [ProblemDetails]
    for tag, endpoints in table.items():
        for path, endpoint in _with_paths(endpoints):
            shapes += endpoint.body, _answer_type(endpoint)
            for method in endpoint.methods:
                paths.setdefault(path, {})[method.lower()] = _operation(tag, path, method, endpoint)
    _, schemas = msgspec.json.schema_components(shapes, ref_template="#/components/schemas/{name}")
    bearer = {"type": "http", "scheme": "bearer", "description": "A token, or the cluster secret."}
    about = "Any node serves any request. Later releases may add fields to answers."
    document = {
        "openapi": "3.1.0",
        "info": {"title": "kvstore", "version": "1", "description": about},
        "servers": [{"url": "."}],
        "security": [{}, {"bearer": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"bearer": bearer},
            "responses": {status: _problem(status) for status in PROBLEMS_BY_STATUS},
            "schemas": schemas,
        },
    }
    return msgspec.json.format(msgspec.json.encode(document))


def _with_paths(endpoints: list[Endpoint]) -> Iterator[tuple[str, Endpoint]]:
    for it in endpoints:
        if it.body is Command:
            for name, kind in COMMANDS.items():
                yield (
                    it.route + name,
                    it._replace(name=name, summary=str(kind.__doc__).rstrip("."), body=kind),
                )
        elif it.route.endswith("/") and it.route != "/":
            tail = "table" if it.route == "/v1/tables/" else "key" if it.route.startswith("/v1/") else "file"
            yield f"{it.route}{{{tail}}}", it
        else:
            yield it.route, it


def _operation(tag: str, path: str, method: str, it: Endpoint) -> Json:
    headers = [*(name.title().replace("Kv-", "KV-") for name in sorted(it.guards)), *it.headers]
    if it.method != "GET" and tag == "keys":
        headers.append("KV-Attempt")
    places = {"path": [name for name in ("key", "table", "file") if f"{{{name}}}" in path], "query": it.query}
    operation: Json = {"operationId": it.name, "tags": [tag], "summary": it.summary}
    if method == "HEAD":
        operation["operationId"] = "head" if it.name == "get" else f"{it.name}Head"
        operation["summary"] = "As GET, without the body"
    operation["parameters"] = [
        {"name": name, "in": place, **_term(name, it.name, _REQUIRED)}
        for place, names in (places | {"header": headers}).items()
        for name in names
    ]
    if it.body is bytes:
        binary = {"type": "string", "format": "binary"}
        operation["requestBody"] = {"content": {"application/octet-stream": {"schema": binary}}}
    elif it.body:  # An empty body counts as an empty object.
        is_required = any(field.required for field in msgspec.structs.fields(it.body))
        operation["requestBody"] = {"required": is_required, "content": _content(it.success.media, it.body)}
    if it.role is Role.NONE:
        operation["security"] = []
    return operation | {"responses": _responses(it, has_body=method != "HEAD")}


def _responses(it: Endpoint, *, has_body: bool) -> dict[int, Json]:
    (text, media, headers, status), shape = it.success, _answer_type(it)
    takes_an_id = it.guards >= REQUEST_ID
    headers += ("KV-Replayed",) * takes_an_id
    success: Json = {
        "description": text or (shape.__doc__ if shape else HTTPStatus(status).phrase),
        "headers": {name: _term(name, required=("KV-Context", "KV-Quorum")) for name in headers},
    }
    responses = {status: success | {"content": _content(media, shape)} if media and has_body else success}
    if it.guards and it.method == "GET":
        responses[304] = {"description": "The ETag is still current."}
    problems = [400, 403, 501, *it.problems]  # A header alone can cause the first three.
    problems += [401, 503] * (it.role > Role.NONE) + [408, 413] * bool(it.body) + [412] * bool(it.guards)
    for status in sorted({*problems, *(409, 422) * takes_an_id}):
        bare: Json = {"description": HTTPStatus(status).phrase}
        responses[status] = {"$ref": f"#/components/responses/{status}"} if has_body else bare
    if it.name == "dynamodb":  # Its errors have DynamoDB's form, unless the router refuses the request.
        content = _content(media, None) | _content((PROBLEM_JSON,), ProblemDetails)
        for status in (400, 413, 500, 503):
            responses[status] = {"description": HTTPStatus(status).phrase, "content": content}
    return responses


def _problem(status: int) -> Json:
    codes = " or ".join(f"`{kind.code}`" for kind in PROBLEMS_BY_STATUS[status])
    return {
        "description": f"{codes}. {_PROBLEM_NOTES.get(status, '')}".strip(),
        "headers": {it: _term(it, required=("Retry-After",)) for it in _PROBLEM_HEADERS.get(status, ())},
        "content": _content((PROBLEM_JSON,), ProblemDetails),
    }


def _term(name: str, operation: str = "", required: Names = ()) -> Json:
    name = f"{operation} {name}" if f"{operation} {name}" in _TERMS else name
    shape, text = _TERMS.get(name, (str, ""))
    return {"description": text, "required": name in required, "schema": msgspec.json.schema(shape)}


def _content(media: Names, shape: type | None) -> Json:
    return dict.fromkeys(
        media, {"schema": {"$ref": f"#/components/schemas/{shape.__name__}"}} if shape else {}
    )


def _answer_type(endpoint: Endpoint) -> type | None:
    """The `T` of a handler that returns `Encoded[T]`, alone or as the first of a union."""
    shape = next(iter(get_args(signature(endpoint.handler).return_annotation)), None)
    return get_args(shape)[0] if get_origin(shape) is Encoded else shape
