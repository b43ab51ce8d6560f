"""Turns the parameters that came before expressions into the same trees."""

from collections.abc import Mapping

from msgspec import Raw

from kvstore.fronts.dynamodb.operations import Shape, check_choice, check_length
from kvstore.model.problems import BadRequest
from kvstore.tables.data.values import Value, checked_name, invalid, type_of, value_from
from kvstore.tables.expressions.condition_parser import ORDERED_TYPES
from kvstore.tables.expressions.conditions import compares
from kvstore.tables.expressions.tree import (
    Action,
    Add,
    And,
    Between,
    Call,
    Comparator,
    Comparison,
    Condition,
    Constant,
    Delete,
    In,
    Not,
    Or,
    Path,
    Remove,
    Set,
)
from kvstore.tables.expressions.update_parser import SET_TYPES

ABSENT = Raw()
NULL = Raw(b"null")

_COMPARATORS: dict[str, Comparator] = {"EQ": "=", "NE": "<>", "LE": "<=", "LT": "<", "GE": ">=", "GT": ">"}
_OPERAND_COUNTS = {"NULL": 0, "NOT_NULL": 0, "BETWEEN": 2}
_OPERAND_TYPES = {
    **dict.fromkeys(("LE", "LT", "GE", "GT", "BETWEEN", "IN"), ORDERED_TYPES),
    **dict.fromkeys(("CONTAINS", "NOT_CONTAINS"), (*ORDERED_TYPES, "BOOL", "NULL")),
    "BEGINS_WITH": ("S", "B"),
}
_OPERATORS = sorted({*_COMPARATORS, *_OPERAND_COUNTS, *_OPERAND_TYPES})


class Test(Shape):
    comparison_operator: str
    attribute_value_list: list[Raw] | None = None

    def condition_on(self, name: str) -> Condition:
        return _comparison(
            name, self.comparison_operator, list(map(value_from, self.attribute_value_list or ()))
        )


class Expectation(Shape):
    value: Raw = ABSENT
    exists: bool | None = None
    comparison_operator: str | None = None
    attribute_value_list: list[Raw] | None = None

    def condition_on(self, name: str) -> Condition:
        def fault(text: str) -> BadRequest:
            return invalid(f"{text} for Attribute: {name}")

        has_value, operator = self.value not in (ABSENT, NULL), self.comparison_operator
        if has_value and self.attribute_value_list is not None:
            raise fault("Value and AttributeValueList cannot be used together")
        if operator is not None and self.exists is not None:
            raise fault("Exists and ComparisonOperator cannot be used together")
        if operator is None and self.attribute_value_list is not None:
            raise fault("AttributeValueList can only be used with a ComparisonOperator")
        if operator is None and has_value == (self.exists is False):
            state = "null" if self.exists is None else str(self.exists).lower()
            raise fault(
                f"Value {'cannot be used' if has_value else 'must be provided'} when Exists is {state}"
            )
        values = [self.value] if has_value else self.attribute_value_list or []
        operator = ("EQ" if has_value else "NULL") if operator is None else operator
        return _comparison(name, operator, list(map(value_from, values)))


class AttributeUpdate(Shape):
    value: Raw = ABSENT
    action: str | None = None

    def action_on(self, name: str) -> Action:
        check_choice("attributeUpdates.member.action", self.action, ("ADD", "DELETE", "PUT"))
        path = _path(name)
        if self.value in (ABSENT, NULL):
            if self.action != "DELETE":
                raise invalid("Only DELETE action is allowed when no attribute value is specified")
            return Remove(path)
        operand = Constant.of(value_from(self.value))
        kind = type_of(operand.value)
        if self.action == "DELETE" and kind not in SET_TYPES:
            raise invalid(f"DELETE action with value is not supported for the type {kind}")
        if self.action == "ADD" and kind not in ("N", "L", *SET_TYPES):
            raise invalid(f"ADD action is not supported for the type {kind}")
        if self.action in ("ADD", "DELETE"):
            return (Add if self.action == "ADD" else Delete)(path, operand, is_legacy=True)
        return Set(path, operand)


def condition_from(
    tests: Mapping[str, Test] | Mapping[str, Expectation] | None, joiner: str | None
) -> Condition | None:
    check_choice("conditionalOperator", joiner, ("OR", "AND"))
    parts = tuple(test.condition_on(name) for name, test in (tests or {}).items())
    if joiner and len(parts) < 2:
        raise BadRequest(
            "ConditionalOperator can only be used when Filter or Expected has two or more elements"
        )
    return (Or if joiner == "OR" else And)(parts) if parts else None


def paths_from(names: list[str]) -> list[Path]:
    check_length("attributesToGet", names, 1)
    paths: dict[str, Path] = {}
    for name in names:
        if name in paths:
            raise invalid(f"Duplicate value in attribute name: {name}")
        paths[name] = _path(name)
    return list(paths.values())


def _path(name: str) -> Path:
    return Path(checked_name(name))


def _comparison(name: str, operator: str, values: list[Value]) -> Condition:
    _check_operands(operator, values)
    path, operands = _path(name), tuple(map(Constant.of, values))
    match operator:
        case "NULL" | "NOT_NULL":
            return Call("attribute_not_exists" if operator == "NULL" else "attribute_exists", (path,))
        case "BEGINS_WITH" | "CONTAINS":
            return Call("contains" if operator == "CONTAINS" else "begins_with", (path, *operands))
        case "NOT_CONTAINS":
            return And((Call("attribute_exists", (path,)), Not(Call("contains", (path, *operands)))))
        case "BETWEEN":
            return Between(path, *operands)
        case "IN":
            return In(path, operands)
    return Comparison(_COMPARATORS[operator], path, *operands)


def _check_operands(operator: str, values: list[Value]) -> None:
    check_choice("comparisonOperator", operator, _OPERATORS)
    if not (len(values) == _OPERAND_COUNTS.get(operator, 1) or (operator == "IN" and values)):
        raise invalid(f"Invalid number of argument(s) for the {operator} ComparisonOperator")
    kinds = list(map(type_of, values))
    for kind in kinds:
        if kind not in _OPERAND_TYPES.get(operator, kinds):
            raise invalid(f"ComparisonOperator {operator} is not valid for {kind} AttributeValue type")
    if len(set(kinds)) > 1:
        raise invalid("AttributeValues inside AttributeValueList must be of same type")
    if operator == "BETWEEN" and compares(">", *values):
        raise BadRequest(
            "The BETWEEN condition was provided a range where the lower bound is greater than the upper bound"
        )
