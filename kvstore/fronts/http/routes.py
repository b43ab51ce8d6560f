"""The table of routes, in the groups that the API's description shows."""

from functools import cache, partial

from kvstore.fronts.http import admin, batch, bulk, kv, snapshots, tables, transaction, views, watch
from kvstore.fronts.http.answers import JSON, MSGPACK, Answer
from kvstore.fronts.http.endpoints import EVENT_STREAM, Endpoint, Handler, Success
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.guards import ETAG_CONDITIONS, OF_A_READ, OF_A_WRITE, REQUEST_ID
from kvstore.fronts.http.openapi import description
from kvstore.model.grants import Role
from kvstore.service.cluster import Command
from kvstore.service.imports import Import
from kvstore.service.snapshots import Restore

_OWN_COPY = Success(
    "The value, with the `Content-Type` and `Content-Encoding` that it was stored with.",
    ("*/*",),
    ("KV-Context", "KV-Expires", "ETag"),
)
_VALUE = _OWN_COPY._replace(headers=(*_OWN_COPY.headers, "KV-Quorum"))
_SUM = _VALUE._replace(text="The sum, in decimal text.")
_WRITTEN = Success("Synced to disk on `w` nodes.", (), ("KV-Context", "KV-Quorum", "ETag", "KV-Fence"), 204)
_METRICS, _FILE = Success(media=("text/plain",)), Success(media=("*/*",))
_DYNAMODB = Success("As in Amazon's API reference, and so are the errors.", ("application/x-amz-json-1.0",))
_EVENTS = Success(
    "The events `put`, `delete` and `ready`. After `retry:` the stream ends; resume it on any node.",
    (EVENT_STREAM,),
)


def table_of(
    keys: kv.KeyRoutes,
    watches: watch.WatchRoutes,
    batches: batch.BatchRoute,
    dynamodb: Handler,
    metrics: Handler,
) -> dict[str, list[Endpoint]]:
    async def openapi(exchange: Exchange) -> Answer:
        return Answer(200, {"Content-Type": JSON}, document())

    get, put, post, delete = (partial(Endpoint, method) for method in ("GET", "PUT", "POST", "DELETE"))
    anyone, monitor, read, write = Role.NONE, Role.METRICS, Role.READ, Role.WRITE
    table = {
        "keys": [
            get(kv.ROUTE, partial(watches.polled, keys.get), read, "get", "Read a key")
            .takes(kv.WAITING_GET_PARAMETERS, OF_A_READ)
            .gives(_VALUE, 404, 409),
            put(kv.ROUTE, keys.write, write, "put", "Store the body byte for byte")
            .takes(kv.PUT_PARAMETERS, OF_A_WRITE | REQUEST_ID, "KV-Expires", body=bytes)
            .gives(_WRITTEN, 409, 428),
            delete(kv.ROUTE, keys.write, write, "delete", "Delete a key, whether or not it exists")
            .takes(kv.DELETE_PARAMETERS, OF_A_WRITE | REQUEST_ID)
            .gives(_WRITTEN, 428),
            post("/v1/increment/", keys.increment, write, "increment", "Add atomically; an absent key is 0")
            .takes(kv.INCREMENT_PARAMETERS, ETAG_CONDITIONS | REQUEST_ID)
            .gives(_SUM, 409),
            post("/v1/touch/", keys.touch, write, "touch", "Set a key's deadline atomically, and read it")
            .takes(kv.TOUCH_PARAMETERS, ETAG_CONDITIONS | REQUEST_ID)
            .gives(_VALUE, 404, 409),
            post("/v1/batch", batches.post, read, "batch", "Run many operations, not atomically")
            .takes(batch.PARAMETERS, body=batch.Batch)
            .gives(Success(media=(JSON, MSGPACK))),
            post("/v1/transaction", transaction.post, read, "transaction", "Run operations atomically")
            .takes(transaction.PARAMETERS, REQUEST_ID, body=transaction.TransactionBody)
            .gives(Success(media=(JSON, MSGPACK))),
            get("/v1/keys", bulk.list_keys, read, "list", "List keys in byte order")
            .takes(bulk.LIST_PARAMETERS)
            .gives(Success(), 404, 410),
            delete("/v1/keys", bulk.delete_keys, write, "deletePrefix", "Delete one page of keys").takes(
                bulk.DELETE_PARAMETERS
            ),
            get("/v1/watch", watches.get, read, "watch", "Follow the changes of keys")
            .takes(watch.PARAMETERS, frozenset(), "Last-Event-ID")
            .gives(_EVENTS, 410),
            get("/v1/export", bulk.export_page, read, "export", "List keys with all their values")
            .takes(bulk.EXPORT_PARAMETERS)
            .gives(Success(), 404, 410),
            post("/v1/import", bulk.import_page, write, "import", "Store exported records")
            .takes(body=Import)
            .gives(Success(), 409),
        ],
        "tables": [
            post("/", dynamodb, anyone, "dynamodb", "Run the DynamoDB operation that X-Amz-Target names")
            .takes((), frozenset(), "X-Amz-Target")
            .gives(_DYNAMODB),
            get("/v1/tables", tables.list_tables, read, "listTables", "List tables with their sizes")
            .takes(tables.LIST_PARAMETERS)
            .gives(Success(), 404),
            get("/v1/tables/", tables.list_items, read, "listItems", "List a table's items")
            .takes(tables.PAGE_PARAMETERS)
            .gives(Success(), 404),
            post("/v1/tables/", tables.import_items, write, "importItems", "Store items in a table")
            .takes(body=tables.ItemImport)
            .gives(Success(), 404, 409),
        ],
        "snapshots": [
            get("/v1/snapshots", snapshots.list_snapshots, read, "listSnapshots", "List the snapshots"),
            post("/v1/snapshots", snapshots.begin_temporary, read, "beginReading", "Take a temporary one"),
            delete("/v1/snapshots", snapshots.end_temporary, read, "endReading", "End a temporary one")
            .takes(snapshots.END_PARAMETERS)
            .gives(Success(), 404),
            post("/v1/admin/snapshot", snapshots.take, Role.ADMIN, "snapshot", "Take a snapshot")
            .takes(body=snapshots.TakeSnapshot)
            .gives(Success(), 409),
            post("/v1/admin/drop-snapshot", snapshots.drop, Role.ADMIN, "dropSnapshot", "Delete a snapshot")
            .takes(body=snapshots.DropSnapshot)
            .gives(Success(), 404),
            post(
                "/v1/admin/schedule-snapshots",
                snapshots.set_schedule,
                Role.ADMIN,
                "schedule",
                "Set the schedule",
            ).takes(body=snapshots.SetSchedule),
            post("/v1/admin/restore", snapshots.restore, Role.ADMIN, "restore", "Take one step of a restore")
            .takes((), frozenset(), "KV-Attempt", body=Restore)
            .gives(Success(), 404, 409, 410),
        ],
        "cluster": [
            get(
                "/v1/local/", keys.get_local, read, "getLocal", "Read this node's own copy, repairing nothing"
            )
            .takes(guards=OF_A_READ)
            .gives(_OWN_COPY, 404, 409),
            get("/v1/locate/", views.locate, read, "locate", "Find a key's owners"),
            get("/v1/status", views.status, monitor, "status", "Show the members and any move"),
            get("/v1/token", views.token, monitor, "token", "Show what this client may do"),
            get("/v1/ring", views.ring, read, "ring", "Show the tokens and their owners"),
        ],
        "admin": [post("/v1/admin/", admin.run_command, Role.ADMIN, "", "", body=Command, problems=(409,))],
        "probes": [
            get("/healthz", views.healthz, anyone, "health", "Does the process serve?"),
            get("/readyz", views.readyz, anyone, "ready", "Can it coordinate requests?", problems=(503,)),
            get("/metrics", metrics, monitor, "metrics", "Prometheus metrics", success=_METRICS),
        ],
        "pages": [
            get("/openapi.json", openapi, read, "openapi", "Describe this API"),
            get("/", views.home, anyone, "home", "Go to the dashboard", success=Success("", (), status=302)),
            get("/ui", views.ui, anyone, "dashboard", "Show the dashboard", success=_FILE),
            get("/ui/", views.ui, anyone, "dashboardFile", "Get a file of the dashboard").gives(_FILE, 404),
        ],
    }
    document = cache(partial(description, table))
    return table
