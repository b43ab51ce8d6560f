"""The headers that make a request depend on something. A route honours each of them, or refuses it."""

from collections.abc import Collection

from kvstore.model.problems import BadRequest, NotImplementedYet

ETAG_CONDITIONS = frozenset({"if-match", "if-none-match"})
# A read always sends the whole value, which is what If-Range asks for when its validator is stale.
OF_A_READ = ETAG_CONDITIONS | {"if-range"}
OF_A_WRITE = ETAG_CONDITIONS | {"kv-context"}
REQUEST_ID = frozenset({"idempotency-key"})

_DATE_CONDITIONS = ("if-modified-since", "if-unmodified-since")
_ONE_KEY_ONLY = (
    "it applies to a request for one key; in a batch or a transaction, give each operation its own"
)
_ADVICE = {
    "if-match": f"{_ONE_KEY_ONLY} if_match",
    "if-none-match": f"{_ONE_KEY_ONLY} if_none_match",
    "kv-context": "it applies to a PUT or DELETE of one key; in a batch, give each write its own context",
    "kv-fence": "to depend on a key's state, send If-Match with its ETag",
    "idempotency-key": "it applies to a transaction, and to a write of one key without a context",
}


def guards_among(names: Collection[str]) -> tuple[str, ...]:
    """The guards among a request's header names, which are in lower case."""
    guards = [name for name in names if name in _ADVICE or name == "if" or name.startswith("if-")]
    if "if-none-match" in names and "if-modified-since" in names:
        guards.remove("if-modified-since")  # Caches send both, and RFC 9110 lets the ETag decide.
    return tuple(guards)


def check_guards(guards: tuple[str, ...], honoured: Collection[str]) -> None:
    for name in guards:
        if name in _DATE_CONDITIONS:
            raise NotImplementedYet(
                "a request cannot depend on a date; send If-Match or If-None-Match with the key's ETag"
            )
        if name not in honoured:
            advice = _ADVICE.get(name, "the conditions are If-Match and If-None-Match")
            raise BadRequest(f"this request cannot honour the header {name[:40]}, and was not run: {advice}")
