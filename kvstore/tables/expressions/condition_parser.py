"""Parses condition, filter and key condition expressions, which have one grammar.

    condition = test | NOT condition | condition AND condition | condition OR condition | ( condition )
    test      = operand comparator operand | operand BETWEEN operand AND operand
              | operand IN ( operand, ... ) | predicate ( operand, ... )
    operand   = path | :value | size ( operand )

Parentheses are kept on a stack and not by recursion, since an expression can have two thousand.
"""

from dataclasses import dataclass, field
from typing import cast, get_args

from kvstore.tables.data.values import TYPE_NAMES, json_of_value, type_of
from kvstore.tables.expressions.conditions import compares
from kvstore.tables.expressions.tokens import END, Substitutions, Tokens
from kvstore.tables.expressions.tree import (
    And,
    Between,
    Call,
    Comparator,
    Comparison,
    Condition,
    Constant,
    In,
    Not,
    Operand,
    Or,
    Path,
    Predicate,
    Size,
)

CHOICES_MAX = 100
ORDERED_TYPES = ("S", "N", "B")

_COMPARATORS = get_args(Comparator)
_PREDICATES = get_args(Predicate)
_OTHER_FUNCTIONS = ("size", "if_not_exists", "list_append")


@dataclass(slots=True)
class _Group:
    """What has been read within one pair of parentheses."""

    alternatives: list[list[Condition]] = field(default_factory=lambda: [[]])
    negations: int = 0  # For the next part.
    is_one_group: bool = False  # Whether all that it holds is another pair.

    def add(self, part: Condition, *, is_a_group: bool) -> None:
        self.is_one_group = is_a_group and not self.negations and self.alternatives == [[]]
        for _ in range(self.negations):
            part = Not(part)
        self.negations = 0
        self.alternatives[-1] += part.parts if isinstance(part, And) else [part]

    @property
    def condition(self) -> Condition:
        choices = [And(tuple(parts)) if len(parts) > 1 else parts[0] for parts in self.alternatives]
        flat = [part for choice in choices for part in (choice.parts if isinstance(choice, Or) else [choice])]
        return Or(tuple(flat)) if len(flat) > 1 else flat[0]


def parse_condition(parameter: str, text: str, substitutions: Substitutions) -> Condition:
    tokens, groups = Tokens(parameter, text, substitutions), [_Group()]
    while True:
        while tokens.peek() == "(" or tokens.peek().upper() == "NOT":
            if tokens.take() == "(":
                groups.append(_Group())
            else:
                tokens.count_an_operator()
                groups[-1].negations += 1
        groups[-1].add(_test(tokens), is_a_group=False)
        while len(groups) > 1 and tokens.skip(")"):
            if (closed := groups.pop()).is_one_group:
                raise tokens.fault("The expression has redundant parentheses;")
            groups[-1].add(closed.condition, is_a_group=True)
        if tokens.skip("OR"):
            groups[-1].alternatives.append([])
        elif not tokens.skip("AND"):
            break
        tokens.count_an_operator()
    tokens.expect(END if len(groups) == 1 else ")")
    return groups[0].condition


def _test(tokens: Tokens) -> Condition:
    tokens.count_an_operator()
    if tokens.peek() in _PREDICATES and tokens.is_at_a_call:
        call = _call(tokens)
        if tokens.peek() in _COMPARATORS or tokens.peek().upper() in ("BETWEEN", "IN"):
            raise tokens.misplaced(call.function)
        return call
    subject = _operand(tokens)
    if tokens.peek() in _COMPARATORS:
        comparison = Comparison(cast(Comparator, tokens.take()), subject, _operand(tokens))
        if comparison.comparator not in ("=", "<>"):
            _check_types(tokens, comparison.comparator, (subject, comparison.right), ORDERED_TYPES)
        return comparison
    if tokens.skip("BETWEEN"):
        low = _operand(tokens)
        tokens.expect("AND")
        return _checked_between(tokens, Between(subject, low, _operand(tokens)))
    if isinstance(subject, Size) and tokens.peek().upper() in (END, ")", "AND", "OR"):
        raise tokens.misplaced("size")
    tokens.expect("IN")
    if len(choices := _operands(tokens)) > CHOICES_MAX:
        raise tokens.fault(
            f"The IN operator is provided with too many operands; number of operands: {len(choices)}"
        )
    return In(subject, choices)


def _call(tokens: Tokens) -> Call:
    function, operands = cast(Predicate, tokens.take()), _operands(tokens)
    if len(operands) != (1 if function.endswith("exists") else 2):
        raise tokens.wrong_count(function, len(operands))
    if function.endswith("exists") and not isinstance(operands[0], Path):
        raise tokens.needs_a_path(function)
    if function == "begins_with":
        _check_types(tokens, function, operands, ("S", "B"))
    if function == "attribute_type":
        if isinstance(operands[1], Path):
            raise tokens.wrong_operand(function, "PATH")
        _check_types(tokens, function, operands[1:], ("S",))
        if isinstance(operands[1], Constant) and operands[1].value not in TYPE_NAMES:
            raise tokens.fault(
                f"Invalid attribute type name found; type: {operands[1].value!s}, "
                "valid types: { B,NULL,SS,BOOL,L,BS,N,NS,S,M }"
            )
    _check_distinct(tokens, function, *operands)
    return Call(function, operands)


def _operands(tokens: Tokens) -> tuple[Operand, ...]:
    tokens.expect("(")
    operands = [_operand(tokens)]
    while tokens.skip(","):
        operands.append(_operand(tokens))
    tokens.expect(")")
    return tuple(operands)


def _operand(tokens: Tokens) -> Operand:
    if not tokens.is_at_a_call:
        return tokens.path_or_constant()
    if (function := tokens.take()) not in (*_PREDICATES, *_OTHER_FUNCTIONS):
        raise tokens.fault(f"Invalid function name; function: {function}")
    if function != "size":
        raise tokens.misplaced(function)
    if tokens.peek(1) == "size" and tokens.peek(2) == "(":
        raise tokens.wrong_operand(function, "N")
    tokens.count_an_operator()
    subject, *others = _operands(tokens)
    if others or isinstance(subject, Size):
        raise tokens.wrong_count(function, 1 + len(others))
    _check_types(tokens, function, (subject,), ("S", "B", "SS", "NS", "BS", "L", "M"))
    return Size(subject)


def _check_types(
    tokens: Tokens, operator: str, operands: tuple[Operand, ...], allowed: tuple[str, ...]
) -> None:
    for operand in operands:
        if not isinstance(operand, Path):
            kind = "N" if isinstance(operand, Size) else type_of(operand.value)
            if kind not in allowed:
                raise tokens.wrong_operand(operator, kind)


def _check_distinct(tokens: Tokens, operator: str, first: Operand, *others: Operand) -> None:
    if isinstance(first, Path) and first in others:
        raise tokens.fault(
            "The first operand must be distinct from the remaining operands for this operator or function; "
            f"operator: {operator}, first operand: {first}"
        )


def _checked_between(tokens: Tokens, between: Between) -> Between:
    low, high = between.low, between.high
    _check_types(tokens, "BETWEEN", (between.subject, low, high), ORDERED_TYPES)
    if isinstance(low, Constant) and isinstance(high, Constant) and not compares("<=", low.value, high.value):
        is_mixed = type_of(low.value) != type_of(high.value)
        wanted = (
            "same data type for lower and upper bounds"
            if is_mixed
            else "upper bound to be greater than or equal to lower bound"
        )
        shown = [json_of_value(bound.value).decode().replace('"', "") for bound in (low, high)]
        raise tokens.fault(
            f"The BETWEEN operator requires {wanted}; lower bound operand: AttributeValue: {shown[0]}, "
            f"upper bound operand: AttributeValue: {shown[1]}"
        )
    return between
