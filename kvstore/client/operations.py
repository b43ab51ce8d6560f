"""Every call of the client, as steps without I/O."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from http import HTTPStatus
from time import monotonic
from typing import Any, Literal, TypeVar, Unpack
from urllib.parse import quote, urlencode

import msgspec

from kvstore.client import batches
from kvstore.client.arguments import (
    LEFT_OUT,
    body_of,
    bytes_of,
    checked_headers,
    conditions_of,
    context_of,
    distinct,
    headers_of,
    seconds_of,
    utf8,
)
from kvstore.client.errors import BatchError, ConditionFailed, Error, Rejected, Siblings, TooManySiblings
from kvstore.client.leases import Lease
from kvstore.client.models import (
    DeletedPage,
    Entry,
    ImportCounts,
    ItemPage,
    KeyPage,
    KeyRange,
    Quorums,
    Reading,
    Record,
    RecordPage,
    RestorePage,
    Sibling,
    Snapshot,
    SnapshotList,
    Source,
    TableList,
    TablePage,
    TableSummary,
    Ttl,
    Written,
)
from kvstore.client.ops import (
    MSGPACK,
    Op,
    Result,
    body_for,
    delete_op,
    increment_op,
    may_be_repeated,
    put_op,
    results_in,
    touch_op,
)
from kvstore.client.results import accepted, entry_of, reading_in, reading_of, written_in, written_of
from kvstore.client.routing import RetryBudget, Router
from kvstore.client.steps import Request, Steps
from kvstore.client.transactions import Runs, TransactionSender

KEY_BYTES_MAX = 1024  # Repeats kvstore.model.limits, which would load the server's errors.

POLL_S, POLL_MARGIN_S = 20.0, 5.0  # One long poll, and how late its answer may be.
T = TypeVar("T")
Merge = Callable[[list[bytes]], bytes | str]


class Operations:
    """The calls of both clients. Each yields the requests to send, and returns the call's result."""

    def __init__(self, router: Router, retry_for_s: float, quorums: Quorums) -> None:
        self._router = router
        self._retry_for_s = retry_for_s
        self._quorums = quorums
        self._usual_query = self._query_for({})
        self.transactions = TransactionSender(router, retry_for_s)

    def get(
        self,
        key: str,
        *,
        linearizable: bool = False,
        merge: Merge | None = None,
        snapshot: str | None = None,
        **quorums: Unpack[Quorums],
    ) -> Steps[Entry | None]:
        """The key's value, or None if it has none. Raises `Siblings` if it has several and no `merge`."""
        reading = yield from self.read(key, linearizable=linearizable, snapshot=snapshot, **quorums)
        if merge and len(reading.siblings) > 1:
            merged = msgspec.structs.replace(reading.siblings[0], value=_merged(key, reading, merge))
            reading = msgspec.structs.replace(reading, siblings=(merged,))
        return entry_of(key, reading)

    def read(
        self, key: str, *, linearizable: bool = False, snapshot: str | None = None, **quorums: Unpack[Quorums]
    ) -> Steps[Reading]:
        """All of the key's values, however many, with the context that replaces them."""
        if snapshot is not None:
            query = query_of(snapshot=utf8(snapshot, "the snapshot's name"))
        else:
            query = self._query(quorums, quorum="linearizable") if linearizable else self._query(quorums)
        request = Request("GET", path_of("/v1/kv/", key, query))
        return reading_in((yield from self._router.send(request, self._new_budget(), key.encode())))

    def put(
        self,
        key: str,
        value: bytes | str = LEFT_OUT,
        *,
        json: object = LEFT_OUT,
        context: str = LEFT_OUT,
        ttl: Ttl | Literal["keep"] | None = None,
        content_type: str | None = None,
        content_encoding: str | None = None,
        if_match: str = LEFT_OUT,
        if_absent: bool = False,
        if_exists: bool = False,
        request_id: str | None = None,
        lease: Lease | None = None,
        **quorums: Unpack[Quorums],
    ) -> Steps[Written]:
        """Overwrite the key, or with `context` replace only what that had seen. `ttl` is in seconds.

        With a condition, or a `ttl` of "keep", it is atomic, and may raise `ConditionFailed`.
        It takes effect once for a `request_id`, and with a `lease` only while that lock is held.
        """
        value, content_type = body_of(value, json, content_type)
        conditions = conditions_of(if_match, if_absent, if_exists)
        if lease is not None:
            op = put_op(key, value, ttl, content_type, content_encoding, conditions)
            return written_of(key, (yield from self._fenced(op, lease, request_id, quorums, context)))
        headers = headers_of(context, content_type, content_encoding) | conditions
        target = path_of("/v1/kv/", key, self._query(quorums, ttl=seconds_of(ttl)))
        request = Request("PUT", target, headers, value, is_atomic=bool(conditions) or ttl == "keep")
        return (yield from self._write(key, request.with_id(request_id), self._new_budget()))

    def delete(
        self,
        key: str,
        *,
        context: str = LEFT_OUT,
        if_match: str = LEFT_OUT,
        request_id: str | None = None,
        lease: Lease | None = None,
        **quorums: Unpack[Quorums],
    ) -> Steps[Written]:
        """Delete the key, or with `context` only what that had seen. An absent key is no error."""
        if lease is not None:
            op = delete_op(key, if_match)
            return written_of(key, (yield from self._fenced(op, lease, request_id, quorums, context)))
        target = path_of("/v1/kv/", key, self._query(quorums))
        headers = headers_of(context) | conditions_of(if_match)
        request = Request("DELETE", target, headers, is_atomic=if_match is not LEFT_OUT)
        return (yield from self._write(key, request.with_id(request_id), self._new_budget()))

    def increment(
        self,
        key: str,
        by: int = 1,
        *,
        min: int | None = None,
        max: int | None = None,
        ttl: Ttl | None = None,
        request_id: str | None = None,
        lease: Lease | None = None,
        **quorums: Unpack[Quorums],
    ) -> Steps[int]:
        """Add to a number atomically, and return the sum. Raises `ConditionFailed` past a bound.

        An absent key counts as 0, and only then does `ttl` apply.
        """
        if lease is not None:
            op = increment_op(key, by, min, max, ttl)
            return int((yield from self._fenced(op, lease, request_id, quorums))["value"])
        query = self._query(quorums, by=by, min=min, max=max, ttl=seconds_of(ttl))
        request = Request("POST", path_of("/v1/increment/", key, query), is_atomic=True, writes=True)
        reply = yield from self._router.send(request.with_id(request_id), self._new_budget(), key.encode())
        if reply.status == HTTPStatus.CONFLICT:
            entry_of(key, reading_in(reply))  # Raises `Siblings`.
        return accepted(reply).parsed(int)

    def touch(
        self,
        key: str,
        ttl: Ttl | None,
        *,
        if_match: str = LEFT_OUT,
        request_id: str | None = None,
        lease: Lease | None = None,
        **quorums: Unpack[Quorums],
    ) -> Steps[Entry | None]:
        """Set the key's deadline, or with None remove it, and return its value. An absent key stays so."""
        if lease is not None:
            op = touch_op(key, ttl, if_match)
            return entry_of(key, reading_of((yield from self._fenced(op, lease, request_id, quorums))))
        query = self._query(quorums, ttl="none" if ttl is None else seconds_of(ttl))
        target = path_of("/v1/touch/", key, query)
        request = Request("POST", target, conditions_of(if_match), is_atomic=True, writes=True).with_id(
            request_id
        )
        reading = reading_in((yield from self._router.send(request, self._new_budget(), key.encode())))
        if len(reading.siblings) > 1:
            raise Siblings(key, reading)
        return entry_of(key, reading)

    def update(
        self,
        key: str,
        change: Callable[[bytes | None], bytes | str],
        *,
        merge: Merge | None = None,
        ttl: Ttl | Literal["keep"] | None = "keep",
        content_type: str | None = None,
        atomic: bool | None = None,
        request_id: str | None = None,
        lease: Lease | None = None,
        **quorums: Unpack[Quorums],
    ) -> Steps[bytes]:
        """Replace the key's value with `change(value)`, and return that. An absent key gives it None.

        Without `merge` it is atomic: it writes only if the key has not changed, and otherwise starts again.
        With `merge` it merges any siblings, and writes with the context that it read.

        The content type and encoding stay. So does the deadline, unless `ttl` sets one or is None.
        With a `request_id` or a `lease` it is a transaction, and raises what `transact` does.
        """
        if request_id is not None or lease is not None:
            if merge or atomic is False or quorums:
                raise TypeError(
                    "an update with a request_id or a lease is atomic, and takes no merge or quorum"
                )
            runs = Runs(self.transactions, request_id)
            return (yield from runs.update(key, change, ttl, content_type, lease))
        budget, atomic = self._new_budget(), merge is None if atomic is None else atomic
        while True:
            reading = yield from self.read(key, linearizable=atomic, **quorums)
            if atomic and len(reading.siblings) > 1:
                raise Siblings(key, reading)
            value = bytes_of(change(_merged(key, reading, merge)))
            old = reading.siblings[0] if reading.siblings else Sibling(b"")
            labels = content_type or old.content_type, old.content_encoding
            if not atomic:
                headers = headers_of(reading.context, *labels)
            elif reading.siblings:
                headers = headers_of(LEFT_OUT, *labels) | conditions_of(reading.etag)
            else:
                headers = headers_of(LEFT_OUT, *labels) | conditions_of(LEFT_OUT, if_absent=True)
            seconds = None if ttl == "keep" and not (atomic and reading.siblings) else seconds_of(ttl)
            if ttl == "keep" and not atomic and (deadline := _last_deadline(reading)):
                # A node of release 0.2.0 ignores the header, and goes by `ttl`.
                headers["KV-Expires"] = deadline.isoformat()
                seconds = max(1, math.floor((deadline - datetime.now(UTC)).total_seconds()))
            target = path_of("/v1/kv/", key, self._query(quorums, ttl=seconds))
            write_budget = self._new_budget()
            try:
                yield from self._write(
                    key, Request("PUT", target, headers, value, is_atomic=atomic), write_budget
                )
            except (TooManySiblings, ConditionFailed):
                if write_budget.attempts.in_doubt or budget.spent:
                    raise
                yield budget.pause()
            else:
                return value

    def get_many(
        self, keys: Iterable[str], *, linearizable: bool = False, **quorums: Unpack[Quorums]
    ) -> Steps[dict[str, Entry | None]]:
        """As `get` for each key, in batches. Raises `BatchError` if any fails or has siblings."""
        ops = [
            {"op": "get", "key": key, "quorum": "linearizable" if linearizable else None}
            for key in distinct(keys)
        ]
        return self._batch(ops, quorums, lambda key, result: entry_of(key, reading_of(result)))

    def put_many(
        self,
        values: Mapping[str, bytes | str],
        *,
        contexts: Mapping[str, str] | None = None,
        ttl: Ttl | None = None,
        content_type: str | None = None,
        content_encoding: str | None = None,
        **quorums: Unpack[Quorums],
    ) -> Steps[dict[str, Written]]:
        """As `put` for each key, in batches. Not atomic: raises `BatchError` if any fails."""
        if isinstance(ttl, str):
            raise TypeError("a batch's ttl is seconds or a timedelta")
        shared = {
            "op": "put",
            "ttl": seconds_of(ttl),
            "content_type": content_type,
            "content_encoding": content_encoding,
        }
        ops = [
            {
                **shared,
                "key": key,
                "value": bytes_of(values[key]),
                "context": context_of((contexts or {}).get(key, LEFT_OUT)),
            }
            for key in distinct(values)
        ]
        return self._batch(ops, quorums, written_of)

    def delete_many(
        self, keys: Iterable[str], *, contexts: Mapping[str, str] | None = None, **quorums: Unpack[Quorums]
    ) -> Steps[dict[str, Written]]:
        """As `delete` for each key, in batches. Not atomic: raises `BatchError` if any fails."""
        ops = [
            {"op": "delete", "key": key, "context": context_of((contexts or {}).get(key, LEFT_OUT))}
            for key in distinct(keys)
        ]
        return self._batch(ops, quorums, written_of)

    def batch(self, ops: Iterable[Mapping[str, Any]], **quorums: Unpack[Quorums]) -> Steps[list[Result]]:
        """Run up to 1,000 operations of `/v1/batch`, and return each one's result, failed or not."""
        ops = list(ops)
        request = Request("POST", "/v1/batch" + self._query(quorums), MSGPACK, body_for(ops))
        request = request._replace(
            is_atomic=not all(map(may_be_repeated, ops)), writes=any(op.get("op") != "get" for op in ops)
        )
        return results_in((yield from self._router.send(request, self._new_budget())))

    def transaction(
        self, ops: Iterable[Mapping[str, Any]], *, request_id: str | None = None, once: str | None = None
    ) -> Steps[list[Result]]:
        """Commit operations of `/v1/transaction` and return their results, or raise `ConditionFailed`."""
        return self.transactions.send(list(ops), request_id, once=once)

    def keys_page(
        self,
        prefix: str = "",
        *,
        cursor: str | None = None,
        limit: int | None = None,
        **keys: Unpack[KeyRange],
    ) -> Steps[KeyPage]:
        """One page of `keys`. The last has the cursor None."""
        return self._fetch(_page_request("/v1/keys", prefix, cursor, limit, **_range(keys)), KeyPage)

    def items_page(
        self,
        prefix: str = "",
        *,
        cursor: str | None = None,
        limit: int | None = None,
        **keys: Unpack[KeyRange],
    ) -> Steps[ItemPage]:
        """One page of `items`."""
        request = _page_request("/v1/keys", prefix, cursor, limit, values="true", **_range(keys))
        page = yield from self._fetch(request, dict[str, Any])
        return ItemPage([(item["key"], reading_of(item)) for item in page["items"]], page["cursor"])

    def delete_prefix(self, prefix: str, *, all: bool = False) -> Steps[int]:
        """Delete the keys that start with `prefix`, and count them. An empty one needs `all`. Not atomic."""
        deleted, cursor = 0, None
        while True:
            request = _page_request("/v1/keys", prefix, cursor, None, all="true" if all else None)
            page = yield from self._fetch(request._replace(method="DELETE", writes=True), DeletedPage)
            deleted += page.deleted
            if not (cursor := page.cursor):
                return deleted

    def wait_for_change(self, key: str, etag: str | None, *, timeout: float = 60) -> Steps[Entry | None]:
        """As `get`, once the key no longer has `etag`, or with None once it exists. Else `TimeoutError`."""
        deadline, headers = monotonic() + timeout, checked_headers({"If-None-Match": etag})
        while True:
            wait_s = max(0, min(POLL_S, deadline - monotonic()))
            target = path_of("/v1/kv/", key, self._query({}, wait=f"{wait_s:.3f}"))
            request = Request("GET", target, headers, timeout_s=wait_s + POLL_MARGIN_S, waits=True)
            reply = yield from self._router.send(request, self._new_budget(), key.encode())
            if reply.status != HTTPStatus.NOT_MODIFIED and ((reading := reading_in(reply)).siblings or etag):
                return entry_of(key, reading)
            if monotonic() >= deadline:
                raise TimeoutError(f"{key!r} did not {'change' if etag else 'appear'} within {timeout:g} s")

    def export_page(
        self,
        prefix: str = "",
        *,
        cursor: str | None = None,
        limit: int | None = None,
        snapshot: str | None = None,
        consistent: bool | None = None,
    ) -> Steps[RecordPage]:
        """As `keys_page`, with every sibling of each key. It is `consistent` unless you say otherwise."""
        as_of = _range(KeyRange(snapshot=snapshot, consistent=consistent))
        return self._fetch(_page_request("/v1/export", prefix, cursor, limit, **as_of), RecordPage)

    def import_page(
        self, records: Sequence[Record], *, overwrite: bool = False, source: Source | None = None
    ) -> Steps[ImportCounts]:
        """Store up to 1,000 exported records. Keys that exist are left alone unless `overwrite` is set.

        With the `source` of their page, this cluster's fences rise above those of that one.
        """
        body = {"records": records, "overwrite": overwrite} | ({"source": source} if source else {})
        request = _post("/v1/import", body)
        return self._fetch(request._replace(writes=True), ImportCounts)

    def tables(self, *, snapshot: str | None = None) -> Steps[list[TableSummary]]:
        """The tables of the DynamoDB API that this client may read."""
        page, tables = TableList([], ""), []
        while page.cursor is not None:
            page = yield from self._fetch(
                Request("GET", "/v1/tables" + query_of(cursor=page.cursor, snapshot=snapshot)), TableList
            )
            tables += page.tables
        return tables

    def table_page(
        self, table: str, *, cursor: str | None = None, limit: int | None = None, snapshot: str | None = None
    ) -> Steps[TablePage]:
        """Some of a table's items, as an export needs them. Programs use an AWS SDK."""
        path = path_of("/v1/tables/", table, query_of(cursor=cursor, limit=limit, snapshot=snapshot))
        return self._fetch(Request("GET", path, is_slow=True), TablePage)

    def import_items(
        self,
        table: str,
        items: Sequence[object],
        *,
        overwrite: bool = False,
        definition: object = None,
        ttl_attribute: str | None = None,
        exported: bool = False,
    ) -> Steps[ImportCounts]:
        """Store up to 1,000 items in DynamoDB's JSON. With a `definition`, an absent table is created."""
        body = {"items": items, "overwrite": overwrite, "ttl_attribute": ttl_attribute, "exported": exported}
        request = _post(
            path_of("/v1/tables/", table), body | ({"definition": definition} if definition else {})
        )
        return self._fetch(request, ImportCounts)

    def snapshots(self) -> Steps[SnapshotList]:
        """The snapshots and their schedule."""
        return self._fetch(Request("GET", "/v1/snapshots"), SnapshotList)

    def create_snapshot(self, name: str | None = None, *, temporary: bool = False) -> Steps[Snapshot]:
        """Take a snapshot. A `temporary` one needs no admin, and ends ten minutes after its last use."""
        if not temporary:
            return msgspec.convert((yield from self.admin("snapshot", name=name)), Snapshot)
        if name is not None:
            raise TypeError("a temporary snapshot takes no name")
        request = Request("POST", "/v1/snapshots", is_slow=True, takes_a_snapshot=True)
        return (yield from self._fetch(request, Snapshot))

    def delete_snapshot(self, name: str) -> Steps[None]:
        """Delete a snapshot, temporary or not."""
        if name.startswith("~"):
            yield from self._fetch(
                Request("DELETE", "/v1/snapshots" + query_of(snapshot=name)), dict[str, Any]
            )
        else:
            yield from self.admin("drop-snapshot", name=name)

    def restore_page(
        self,
        name: str,
        *,
        prefix: str | None = None,
        table: str | None = None,
        new_name: str | None = None,
        all: bool = False,
        dry_run: bool = False,
        cursor: str | None = None,
    ) -> Steps[RestorePage]:
        """One step of a restore from the snapshot. It takes no snapshot to undo it by."""
        scope = {"prefix": prefix, "table": table, "as": new_name, "all": all}
        request = _post("/v1/admin/restore", {"name": name, **scope, "dry_run": dry_run, "cursor": cursor})
        return self._fetch(request._replace(writes=not dry_run), RestorePage)

    def status(self) -> Steps[dict[str, Any]]:
        """The answer of `/v1/status`."""
        return self._fetch(Request("GET", "/v1/status"), dict[str, Any])

    def grants(self) -> Steps[list[dict[str, str]]]:
        """What this client may do: each `role`, with the `prefix` that it covers."""
        return (yield from self._fetch(Request("GET", "/v1/token"), dict[str, Any]))["grants"]  # type: ignore[no-any-return]

    def locate(self, key: str) -> Steps[dict[str, Any]]:
        """The key's token and owners."""
        return self._fetch(Request("GET", path_of("/v1/locate/", key)), dict[str, Any])

    def check_ready(self) -> Steps[None]:
        """Raises `Unavailable`, with the reason, unless a node can serve requests."""
        yield from self._fetch(Request("GET", "/readyz"), dict[str, Any])

    def admin(self, command: str, /, **arguments: object) -> Steps[dict[str, Any]]:
        """Run `/v1/admin/{command}`. It is not sent again once a node may have acted on it."""
        request = _post(f"/v1/admin/{quote(command, safe='')}", arguments)
        reply = yield from self._router.send(request, self._new_budget(), repeatable=False)
        return accepted(reply).parsed(dict[str, Any])

    def _write(self, key: str, request: Request, budget: RetryBudget) -> Steps[Written]:
        reply = yield from self._router.send(request._replace(writes=True), budget, key.encode())
        if reply.status == HTTPStatus.CONFLICT and (error := reply.error()) and error.code == "siblings":
            raise Siblings(key, reading_in(reply))
        return written_in(reply)

    def _fenced(
        self, op: Op, lease: Lease, request_id: str | None, quorums: Quorums, context: str = LEFT_OUT
    ) -> Steps[Result]:
        if context is not LEFT_OUT or quorums:
            raise TypeError("a write with a lease is a transaction, and takes no context or quorum")
        return self.transactions.fenced(op, lease, request_id)

    def _fetch(self, request: Request, shape: type[T]) -> Steps[T]:
        return accepted((yield from self._router.send(request, self._new_budget()))).parsed(shape)

    def _batch(
        self, ops: Sequence[Op], quorums: Quorums, convert: Callable[[str, Result], T]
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

    def _new_budget(self) -> RetryBudget:
        return RetryBudget(self._retry_for_s)

    def _query(self, quorums: Quorums, **more: object) -> str:
        is_usual = not quorums and (not more or all(value is None for value in more.values()))
        return self._usual_query if is_usual else self._query_for(quorums, **more)

    def _query_for(self, quorums: Quorums, **more: object) -> str:
        if unknown := quorums.keys() - Quorums.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        chosen = {**self._quorums, **{name: it for name, it in quorums.items() if it is not None}}
        mode = None if (strict := chosen.get("strict")) is None else "strict" if strict else "sloppy"
        usual = {"r": chosen.get("r"), "w": chosen.get("w"), "quorum": mode}
        return query_of(**usual | more)


def _last_deadline(reading: Reading) -> datetime | None:
    """When the key would be gone, if ever."""
    deadlines = [sibling.expires_at for sibling in reading.siblings if sibling.expires_at]
    return max(deadlines, default=None) if len(deadlines) == len(reading.siblings) else None


def query_of(**parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value is not None})
    return query and f"?{query}"


def path_of(route: str, key: str, query: str = "") -> str:
    encoded = utf8(key, "a key")
    if len(encoded) > KEY_BYTES_MAX:  # The node would say so too, unless the URL grew too long to read.
        raise Rejected(
            f"a key is 1 to {KEY_BYTES_MAX} bytes long, and this one is {len(encoded)}", "bad_request"
        )
    # With slashes and lone dots left as they are, a proxy may collapse `a/../b`.
    text = key.replace(".", "%2E") if key in (".", "..") else quote(encoded, safe="")
    if ".." in key and key.split("/").count("..") > 2:  # nginx decodes even that, and would leave the route.
        return f"{route}?key={text}{query.replace('?', '&', 1)}"
    return route + text + query


def _page_request(route: str, prefix: str, cursor: str | None, limit: int | None, **more: object) -> Request:
    query = query_of(prefix=utf8(prefix, "the prefix"), cursor=cursor, limit=limit, **more)
    is_consistent = more["consistent"] == b"true" if "consistent" in more else route == "/v1/export"
    takes_a_snapshot = is_consistent and not (cursor or more.get("snapshot"))
    return Request("GET", route + query, is_slow=True, takes_a_snapshot=takes_a_snapshot)


def _range(keys: KeyRange) -> dict[str, object]:
    if unknown := keys.keys() - KeyRange.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    texts = {
        name: str(it).lower() if name == "consistent" else it for name, it in keys.items() if it is not None
    }
    return {name: utf8(text, name) for name, text in texts.items()}  # type: ignore[arg-type]  # All are text.


def _post(route: str, content: object) -> Request:
    try:
        body = msgspec.json.encode(content)
    except UnicodeError as error:
        raise Rejected(f"the request is not valid UTF-8: {error}", "bad_request") from None
    return Request("POST", route, {"Content-Type": "application/json"}, body, is_slow=True)


def _merged(key: str, reading: Reading, merge: Merge | None) -> bytes | None:
    values = list(dict.fromkeys(sibling.value for sibling in reading.siblings))
    if len(values) <= 1:
        return values[0] if values else None
    if merge is None:
        raise Siblings(key, reading)
    return bytes_of(merge(values))
