"""Parsed expressions, with their names and values filled in. They cross the network inside a change."""

from functools import cached_property
from typing import Literal, TypeAlias

from msgspec import Struct

from kvstore.tables.data.values import Value, json_of_value, value_from

Comparator = Literal["=", "<>", "<", "<=", ">", ">="]
Predicate = Literal["attribute_exists", "attribute_not_exists", "attribute_type", "begins_with", "contains"]


class Node(Struct, frozen=True, array_like=True, tag=True):
    """The names of the subclasses cross the network."""


class Path(Node, frozen=True):
    """An attribute's name, and then keys of maps and indexes of lists."""

    name: str
    steps: tuple[str | int, ...] = ()

    @property
    def parts(self) -> tuple[str | int, ...]:
        return self.name, *self.steps

    def __str__(self) -> str:
        return f"[{', '.join(part if isinstance(part, str) else f'[{part}]' for part in self.parts)}]"


class Constant(Node, frozen=True, dict=True):
    json: bytes

    @staticmethod
    def of(value: Value) -> "Constant":
        constant = Constant(json_of_value(value))
        constant.__dict__["value"] = value
        return constant

    @cached_property
    def value(self) -> Value:
        return value_from(self.json)


class Size(Node, frozen=True):
    of: Path | Constant


Operand: TypeAlias = Path | Constant | Size


class Comparison(Node, frozen=True):
    comparator: Comparator
    left: Operand
    right: Operand


class Between(Node, frozen=True):
    subject: Operand
    low: Operand
    high: Operand


class In(Node, frozen=True):
    subject: Operand
    choices: tuple[Operand, ...]


class Call(Node, frozen=True):
    function: Predicate
    operands: tuple[Operand, ...]


class Not(Node, frozen=True):
    part: "Condition"


class And(Node, frozen=True):
    parts: "tuple[Condition, ...]"


class Or(Node, frozen=True):
    parts: "tuple[Condition, ...]"


Condition: TypeAlias = Comparison | Between | In | Call | Not | And | Or


class IfNotExists(Node, frozen=True):
    path: Path
    otherwise: "Term"


class ListAppend(Node, frozen=True):
    first: "Term"
    second: "Term"


Term: TypeAlias = Path | Constant | IfNotExists | ListAppend


class Arithmetic(Node, frozen=True):
    operator: Literal["+", "-"]
    left: Term
    right: Term


class Set(Node, frozen=True):
    path: Path
    to: Term | Arithmetic


class Remove(Node, frozen=True):
    path: Path


class Add(Node, frozen=True):
    path: Path
    operand: Constant
    is_legacy: bool = False  # From `AttributeUpdates`, whose errors have other words.


class Delete(Node, frozen=True):
    path: Path
    operand: Constant
    is_legacy: bool = False


Action: TypeAlias = Set | Remove | Add | Delete
