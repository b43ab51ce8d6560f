"""Turns the text of a request into checked values. Each failure names its cause."""

import re
from collections.abc import Collection
from urllib.parse import parse_qsl, unquote_to_bytes

from kvstore.model.problems import BadRequest

_DECIMAL = re.compile(r"[0-9]+(\.[0-9]+)?")


def key_in_path(raw: str) -> str:
    if "%" in raw or not raw.isascii():
        try:
            raw = unquote_to_bytes(raw.encode(errors="surrogateescape")).decode()
        except UnicodeError:
            raise BadRequest("the key is not UTF-8; percent-encode its UTF-8 bytes") from None
    return raw


def query_of(raw: str, allowed: Collection[str]) -> dict[str, str]:
    try:
        pairs = parse_qsl(raw, keep_blank_values=True, errors="strict", max_num_fields=16)
        raw.encode()
    except ValueError as error:
        raise BadRequest("the query is not UTF-8, or has too many parameters") from error
    query = dict(pairs)
    for name in query:
        if name not in allowed:
            raise BadRequest(f"unknown parameter {name!r}; this request takes {', '.join(allowed) or 'none'}")
    if len(query) < len(pairs):
        raise BadRequest("a parameter is given twice")
    return query


def needs_context(query: dict[str, str]) -> bool:
    if query.get("context", "required") != "required":
        raise BadRequest(
            "the context parameter can only be 'required'; a context goes in the KV-Context header"
        )
    return "context" in query


def check_id_is_given(query: dict[str, str], request_id: str | None) -> None:
    if query.get("idempotency", "required") != "required":
        raise BadRequest("the idempotency parameter can only be 'required'; the id goes in Idempotency-Key")
    if "idempotency" in query and request_id is None:
        raise BadRequest("this request needs an Idempotency-Key", "see that no proxy drops the header")


def is_true(query: dict[str, str], name: str) -> bool:
    if query.get(name, "false") not in ("true", "false"):
        raise BadRequest(f"{name} must be true or false")
    return query.get(name) == "true"


def seconds_in(query: dict[str, str], name: str, least: float, most: float) -> float:
    if not (_DECIMAL.fullmatch(query[name]) and least <= float(query[name]) <= most):
        raise BadRequest(
            f"{name} must be a number of seconds from {least} to {most}, not {query[name][:40]!r}"
        )
    return float(query[name])
