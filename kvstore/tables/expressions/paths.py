"""Finding a path in an item, and projection expressions, which are lists of paths."""

from collections.abc import Sequence
from itertools import pairwise

from kvstore.tables.data.values import Item, Value
from kvstore.tables.expressions.tokens import END, Substitutions, Tokens
from kvstore.tables.expressions.tree import Path

_Parts = tuple[str | int, ...]


def parse_projection(text: str, substitutions: Substitutions) -> list[Path]:
    tokens = Tokens("ProjectionExpression", text, substitutions)
    paths = [tokens.path()]
    while tokens.skip(","):
        paths.append(tokens.path())
    tokens.expect(END)
    check_apart(paths, tokens)
    return paths


def check_apart(paths: Sequence[Path], tokens: Tokens) -> None:
    """No path may lie within another, or take for a list what another takes for a map."""
    for (at, one), (next_at, two) in pairwise(sorted(enumerate(paths), key=lambda it: sort_key(it[1]))):
        fork = next(((a, b) for a, b in zip(one.parts, two.parts, strict=False) if a != b), None)
        if fork is None or type(fork[0]) is not type(fork[1]):
            first, second = (one, two) if at < next_at else (two, one)
            raise tokens.fault(
                f"Two document paths {'conflict' if fork else 'overlap'} with each other; must remove or "
                f"rewrite one of these paths; path one: {first}, path two: {second}"
            )


def sort_key(path: Path) -> list[tuple[bool, str | int]]:
    return [(isinstance(part, str), part) for part in path.parts]


def value_at(item: Item, parts: _Parts) -> Value | None:
    value: Value | None = item
    for part in parts:
        value = child_of(value, part)
    return value


def child_of(value: Value | None, part: str | int) -> Value | None:
    if isinstance(part, str):
        return value.get(part) if isinstance(value, dict) else None
    return value[part] if isinstance(value, list) and part < len(value) else None


def projected(item: Item, paths: Sequence[Path]) -> Item:
    """What the paths name, within maps and lists that hold nothing else."""
    picked = _picked(item, [path.parts for path in paths])
    return picked if isinstance(picked, dict) else {}


def _picked(value: Value | None, paths: list[_Parts]) -> Value | None:
    if value is None or () in paths:
        return value
    below: dict[str | int, list[_Parts]] = {}
    for path in paths:
        below.setdefault(path[0], []).append(path[1:])
    found = {
        part: it for part, its in below.items() if (it := _picked(child_of(value, part), its)) is not None
    }
    if isinstance(value, list):
        return [found[index] for index in sorted(found)] or None
    return {str(name): it for name, it in found.items()} or None
