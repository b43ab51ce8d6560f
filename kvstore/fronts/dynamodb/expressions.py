"""The parameters that carry expressions, which many requests share."""

from collections.abc import Sequence
from functools import cache

from msgspec import Raw

from kvstore.fronts.dynamodb.legacy import paths_from
from kvstore.fronts.dynamodb.operations import Shape
from kvstore.model.problems import BadRequest, Malformed
from kvstore.tables.data.values import Value, value_from
from kvstore.tables.expressions.paths import parse_projection
from kvstore.tables.expressions.tokens import Substitutions
from kvstore.tables.expressions.tree import Path

_OLDER = (
    "attributes_to_get",
    "attribute_updates",
    "expected",
    "conditional_operator",
    "query_filter",
    "scan_filter",
)
_NEWER = (
    "projection_expression",
    "update_expression",
    "condition_expression",
    "key_condition_expression",
    "filter_expression",
)


class Parsing:
    """Use it as a context manager around the parsing of all the expressions of one request."""

    def __init__(
        self, request: Shape, names: dict[str, str] | None, values: dict[str, Raw] | None = None
    ) -> None:
        older, self._newer = _given(request, _OLDER), _given(request, _NEWER)
        if "KeyConditionExpression" in self._newer and _given(request, ("key_conditions",)):
            raise mixed_parameters(["KeyConditions"], ["KeyConditionExpression"])
        if older and self._newer:
            raise mixed_parameters(older, self._newer)
        parsed = None if values is None else {key: _value(key, json) for key, json in values.items()}
        self._substitutions = Substitutions(names, parsed)

    def __enter__(self) -> Substitutions:
        return self._substitutions

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if not failure:
            self._substitutions.check_all_are_used(has_expressions=bool(self._newer))


def mixed_parameters(older: list[str], newer: list[str]) -> BadRequest:
    return BadRequest(
        "Can not use both expression and non-expression parameters in the same request: "
        f"Non-expression parameters: {{{', '.join(older)}}} Expression parameters: {{{', '.join(newer)}}}"
    )


def projection_from(
    text: str | None, names: list[str] | None, substitutions: Substitutions
) -> Sequence[Path] | None:
    if text is not None:
        return parse_projection(text, substitutions)
    return None if names is None else paths_from(names)


def _given(request: Shape, fields: tuple[str, ...]) -> list[str]:
    return [name for field, name in _among(type(request), fields) if getattr(request, field) is not None]


@cache
def _among(shape: type[Shape], fields: tuple[str, ...]) -> list[tuple[str, str]]:
    """Those that the shape has, each with its name in a request."""
    return [(it, it.title().replace("_", "")) for it in fields if it in shape.__struct_fields__]


def _value(key: str, json: Raw) -> Value:
    try:
        return value_from(json)
    except Malformed:
        raise
    except BadRequest as problem:
        raise BadRequest(
            f"ExpressionAttributeValues contains invalid value: {problem.detail} for key {key}"
        ) from None
