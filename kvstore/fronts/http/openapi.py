"""The API's description. Most is written in `openapi.json`; these schemas are made from their types."""

from functools import cache
from importlib.resources import files

import msgspec

from cluster.placement.plan import Plan
from kvstore.model.status import Status

TYPES = (Status, Plan)


@cache
def description() -> bytes:
    document = msgspec.json.decode(files("kvstore.fronts.http").joinpath("openapi.json").read_bytes())
    _, schemas = msgspec.json.schema_components(TYPES, ref_template="#/components/schemas/{name}")
    document["components"]["schemas"] |= schemas
    return msgspec.json.format(msgspec.json.encode(document))
