"""Every call of the client, as steps without I/O."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar, Unpack
from urllib.parse import quote, urlencode

import msgspec

from kvstore.client import batches
from kvstore.client.errors import BatchError, Error, Rejected, Siblings, TooManySiblings
from kvstore.client.models import (
    Entry,
    ImportCounts,
    KeyPage,
    Quorums,
    Reading,
    Record,
    RecordPage,
    Sibling,
    Written,
)
from kvstore.client.routing import Patience, Router
from kvstore.client.steps import Reply, Request, Steps

KEY_BYTES_MAX = 1024  # Repeats kvstore.model.limits, which would load the server's errors.
UNTYPED = "application/octet-stream"  # As a single read reports a value that was stored without a type.

T = TypeVar("T")


class Operations:
    def __init__(self, router: Router, retry_for_s: float, quorums: Quorums) -> None:
        self._router = router
        self._retry_for_s = retry_for_s
        self._quorums = quorums
        self._usual_query = self._query_for({}, None)

    def get(self, key: str, **quorums: Unpack[Quorums]) -> Steps[Entry | None]:
        """The key's value, or None if it has none. Raises `Siblings` if it has several."""
        return _entry(key, (yield from self.read(key, **quorums)))

    def read(self, key: str, **quorums: Unpack[Quorums]) -> Steps[Reading]:
        """All of the key's values, however many, with the context that replaces them."""
        request = Request("GET", _path("/v1/kv/", key) + self._query(quorums))
        reply = yield from self._router.send(request, self._patience(), key.encode())
        siblings: tuple[Sibling, ...]
        if (error := reply.error()) is None:
            expires = reply.headers.get("kv-expires")
            labels = reply.headers.get("content-type"), reply.headers.get("content-encoding")
            siblings = (Sibling(reply.body, *labels, datetime.fromisoformat(expires) if expires else None),)
        elif error.code in ("key_not_found", "siblings"):
            siblings = tuple(map(_sibling, error.facts.get("siblings", ())))
        else:
            raise error
        return Reading(siblings, reply.header("kv-context"), reply.header("kv-quorum") == "strict")

    def put(
        self,
        key: str,
        value: bytes | str,
        *,
        context: str | None = None,
        ttl: int | None = None,
        content_type: str | None = None,
        content_encoding: str | None = None,
        **quorums: Unpack[Quorums],
    ) -> Steps[Written]:
        """Overwrite the key, or with `context` replace only what that had seen. `ttl` is in seconds."""
        headers = _headers(context, content_type, content_encoding)
        request = Request("PUT", _path("/v1/kv/", key) + self._query(quorums, ttl), headers, _bytes(value))
        return self._write(key, request, self._patience())

    def delete(self, key: str, *, context: str | None = None, **quorums: Unpack[Quorums]) -> Steps[Written]:
        """Delete the key, or with `context` only what that had seen. An absent key is no error."""
        request = Request("DELETE", _path("/v1/kv/", key) + self._query(quorums), _headers(context))
        return self._write(key, request, self._patience())

    def update(
        self,
        key: str,
        change: Callable[[bytes | None], bytes | str],
        *,
        merge: Callable[[list[bytes]], bytes | str] | None = None,
        ttl: int | None = None,
        content_type: str | None = None,
        **quorums: Unpack[Quorums],
    ) -> Steps[bytes]:
        """Read the key, `merge` any siblings, and write `change(value)` with the context that was read.

        Returns what was written. `change` gets None for an absent key. When a node fails, the same write
        is sent to another, so a change is never applied on top of itself. The content type and encoding
        are kept, and the deadline is not.
        """
        patience = self._patience()
        while True:
            reading = yield from self.read(key, **quorums)
            value = _bytes(change(_merged(key, reading, merge)))
            old = reading.siblings[0] if reading.siblings else Sibling(b"")
            labels = content_type or old.content_type, old.content_encoding
            target = _path("/v1/kv/", key) + self._query(quorums, ttl)
            request, attempts = (
                Request("PUT", target, _headers(reading.context, *labels), value),
                self._patience(),
            )
            try:
                yield from self._write(key, request, attempts)
            except TooManySiblings:
                if attempts.in_doubt or patience.spent:
                    raise
                yield patience.pause()
            else:
                return value

    def get_many(self, keys: Iterable[str], **quorums: Unpack[Quorums]) -> Steps[dict[str, Entry | None]]:
        """As `get` for each key, in batches. Raises `BatchError` if any fails or has siblings."""
        ops = [{"op": "get", "key": key} for key in _distinct(keys)]
        return self._batch(ops, quorums, lambda key, result: _entry(key, _reading(result)))

    def put_many(
        self,
        values: Mapping[str, bytes | str],
        *,
        contexts: Mapping[str, str] | None = None,
        ttl: int | None = None,
        content_type: str | None = None,
        content_encoding: str | None = None,
        **quorums: Unpack[Quorums],
    ) -> Steps[dict[str, Written]]:
        """As `put` for each key, in batches. Not atomic: raises `BatchError` if any fails."""
        shared = {"op": "put", "ttl": ttl, "content_type": content_type, "content_encoding": content_encoding}
        ops = [
            {**shared, "key": key, "value": _bytes(values[key]), "context": (contexts or {}).get(key)}
            for key in _distinct(values)
        ]
        return self._batch(ops, quorums, _written)

    def delete_many(
        self, keys: Iterable[str], *, contexts: Mapping[str, str] | None = None, **quorums: Unpack[Quorums]
    ) -> Steps[dict[str, Written]]:
        """As `delete` for each key, in batches. Not atomic: raises `BatchError` if any fails."""
        ops = [{"op": "delete", "key": key, "context": (contexts or {}).get(key)} for key in _distinct(keys)]
        return self._batch(ops, quorums, _written)

    def keys_page(
        self, prefix: str = "", *, cursor: str | None = None, limit: int | None = None
    ) -> Steps[KeyPage]:
        """One page of `keys`. Even an empty page may have a cursor; the last has None."""
        return self._fetch(_page_request("/v1/keys", prefix, cursor, limit), KeyPage)

    def export_page(
        self, prefix: str = "", *, cursor: str | None = None, limit: int | None = None
    ) -> Steps[RecordPage]:
        """As `keys_page`, with every sibling of each key."""
        return self._fetch(_page_request("/v1/export", prefix, cursor, limit), RecordPage)

    def import_page(self, records: Sequence[Record], *, overwrite: bool = False) -> Steps[ImportCounts]:
        """Store up to 1,000 exported records. Keys that exist are left alone unless `overwrite` is set."""
        return self._fetch(_post("/v1/import", {"records": records, "overwrite": overwrite}), ImportCounts)

    def status(self) -> Steps[dict[str, Any]]:
        """The answer of `/v1/status`."""
        return self._fetch(Request("GET", "/v1/status"), dict[str, Any])

    def locate(self, key: str) -> Steps[dict[str, Any]]:
        """The key's token and owners."""
        return self._fetch(Request("GET", _path("/v1/locate/", key)), dict[str, Any])

    def check_ready(self) -> Steps[None]:
        """Raises `Unavailable`, with the reason, unless a node can serve requests."""
        yield from self._fetch(Request("GET", "/readyz"), dict[str, Any])

    def admin(self, command: str, /, **arguments: object) -> Steps[dict[str, Any]]:
        """Run `/v1/admin/{command}`. It is not sent again once a node may have acted on it."""
        request = _post(f"/v1/admin/{quote(command, safe='')}", arguments)
        reply = yield from self._router.send(request, self._patience(), repeatable=False)
        return _accepted(reply).parsed(dict[str, Any])

    def _write(self, key: str, request: Request, patience: Patience) -> Steps[Written]:
        reply = _accepted((yield from self._router.send(request, patience, key.encode())))
        return Written(reply.header("kv-context"), reply.header("kv-quorum") == "strict")

    def _fetch(self, request: Request, shape: type[T]) -> Steps[T]:
        return _accepted((yield from self._router.send(request, self._patience()))).parsed(shape)

    def _batch(
        self, ops: Sequence[batches.Op], quorums: Quorums, convert: Callable[[str, batches.Result], T]
    ) -> Steps[dict[str, T]]:
        target = "/v1/batch" + self._query(quorums)
        results: dict[str, T] = {}
        errors: dict[str, Error] = {}
        for key, outcome in (yield from batches.run(self._router, target, ops, self._retry_for_s)).items():
            if isinstance(outcome, Error):
                errors[key] = outcome
                continue
            try:
                results[key] = convert(key, outcome)
            except Siblings as siblings:
                errors[key] = siblings
        if errors:
            raise BatchError(results, errors)
        return results

    def _patience(self) -> Patience:
        return Patience(self._retry_for_s)

    def _query(self, quorums: Quorums, ttl: int | None = None) -> str:
        return self._query_for(quorums, ttl) if quorums or ttl is not None else self._usual_query

    def _query_for(self, quorums: Quorums, ttl: int | None) -> str:
        if unknown := quorums.keys() - Quorums.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        chosen = self._quorums | quorums
        mode = "strict" if chosen.get("strict") else None
        return _query(r=chosen.get("r"), w=chosen.get("w"), quorum=mode, ttl=ttl)


def _query(**parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value is not None})
    return query and f"?{query}"


def _utf8(text: str, what: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be str, not {type(text).__name__}")
    try:
        return text.encode()
    except UnicodeError:
        raise Rejected(f"{what} is not valid UTF-8: {text[:80]!r}", "bad_request") from None


def _path(route: str, key: str) -> str:
    encoded = _utf8(key, "a key")
    if len(encoded) > KEY_BYTES_MAX:  # The node would say so too, unless the URL grew too long to read.
        raise Rejected(
            f"a key is 1 to {KEY_BYTES_MAX} bytes long, and this one is {len(encoded)}", "bad_request"
        )
    # With slashes and lone dots left as they are, a proxy may collapse `a/../b`.
    return route + (key.replace(".", "%2E") if key in (".", "..") else quote(encoded, safe=""))


def _distinct(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str):
        raise TypeError("pass a collection of keys, not one key")
    return list({_utf8(key, "a key"): key for key in keys}.values())


def _bytes(value: bytes | str) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return _utf8(value, "a value that is not bytes")


def _headers(
    context: str | None, content_type: str | None = None, encoding: str | None = None
) -> dict[str, str]:
    given = {"KV-Context": context, "Content-Type": content_type, "Content-Encoding": encoding}
    headers = {name: text.strip(" ") for name, text in given.items() if text is not None}
    for name, text in headers.items():
        if not (text.isascii() and text.isprintable()):
            raise Rejected(f"{name} must be printable ASCII, not {text[:80]!r}", "bad_request")
    return headers


def _page_request(route: str, prefix: str, cursor: str | None, limit: int | None) -> Request:
    query = _query(prefix=_utf8(prefix, "the prefix"), cursor=cursor, limit=limit)
    return Request("GET", route + query, is_slow=True)


def _post(route: str, content: object) -> Request:
    try:
        body = msgspec.json.encode(content)
    except UnicodeError as error:
        raise Rejected(f"the request is not valid UTF-8: {error}", "bad_request") from None
    return Request("POST", route, {"Content-Type": "application/json"}, body, is_slow=True)


def _accepted(reply: Reply) -> Reply:
    if error := reply.error():
        raise error
    return reply


def _sibling(fields: Mapping[str, Any]) -> Sibling:
    known = {name: fields[name] for name in Sibling.__struct_fields__}
    return msgspec.convert(known | {"content_type": fields["content_type"] or UNTYPED}, Sibling)


def _reading(result: batches.Result) -> Reading:
    described = [result] if result["status"] == 200 else result.get("siblings", ())
    return Reading(tuple(map(_sibling, described)), result["context"], result["quorum"] == "strict")


def _written(key: str, result: batches.Result) -> Written:
    return Written(result["context"], result["quorum"] == "strict")


def _entry(key: str, reading: Reading) -> Entry | None:
    """Equal siblings count as one value, since a write that was sent twice leaves them."""
    if not reading.siblings:
        return None
    one = reading.siblings[0]
    if len(reading.siblings) > 1:
        if len({(s.value, s.content_type, s.content_encoding) for s in reading.siblings}) > 1:
            raise Siblings(key, reading)
        one = max(reading.siblings, key=lambda s: (s.expires_at is None, s.expires_at))
    return Entry(
        one.value,
        one.content_type,
        one.content_encoding,
        one.expires_at,
        context=reading.context,
        strict=reading.strict,
    )


def _merged(key: str, reading: Reading, merge: Callable[[list[bytes]], bytes | str] | None) -> bytes | None:
    values = list(dict.fromkeys(sibling.value for sibling in reading.siblings))
    if len(values) <= 1:
        return values[0] if values else None
    if merge is None:
        raise Siblings(key, reading)
    return _bytes(merge(values))
