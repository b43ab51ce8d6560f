"""Parses update expressions.

update = SET path = value, ... | REMOVE path, ... | ADD path :value, ... | DELETE path :value, ...
value  = term | term + term | term - term | ( value )
term   = path | :value | if_not_exists ( path, term ) | list_append ( term, term )
"""

from collections.abc import Callable
from typing import get_args

from kvstore.tables.data.values import type_of
from kvstore.tables.expressions.paths import check_apart
from kvstore.tables.expressions.tokens import END, Substitutions, Tokens
from kvstore.tables.expressions.tree import (
    Action,
    Add,
    Arithmetic,
    Constant,
    Delete,
    IfNotExists,
    ListAppend,
    Path,
    Predicate,
    Remove,
    Set,
    Term,
)

SET_TYPES = ("SS", "NS", "BS")

_LONG_NAMES = {"S": "STRING", "N": "NUMBER", "B": "BINARY", "L": "LIST", "M": "MAP", "BOOL": "BOOLEAN"}


def parse_update(text: str, substitutions: Substitutions) -> tuple[Action, ...]:
    tokens = Tokens("UpdateExpression", text, substitutions)
    actions: list[Action] = []
    sections: set[str] = set()
    while not actions or tokens.peek() != END:
        if (section := tokens.peek().upper()) not in _SECTIONS:
            raise tokens.syntax_error()
        if section in sections:
            raise tokens.fault(f'The "{section}" section can only be used once in an update expression;')
        sections.add(tokens.take().upper())
        actions.append(_SECTIONS[section](tokens))
        while tokens.skip(","):
            actions.append(_SECTIONS[section](tokens))
    check_apart([action.path for action in actions], tokens)
    return tuple(actions)


def _set(tokens: Tokens) -> Set:
    path = tokens.path()
    tokens.expect("=")
    if tokens.peek() == "(" and _is_wholly_in_parentheses(tokens):
        tokens.take()
        value = _value(tokens)
        tokens.expect(")")
        return Set(path, value)
    return Set(path, _value(tokens))


def _is_wholly_in_parentheses(tokens: Tokens) -> bool:
    ahead = depth = 1
    while depth and tokens.peek(ahead) != END:
        depth += (tokens.peek(ahead) == "(") - (tokens.peek(ahead) == ")")
        ahead += 1
    return tokens.peek(ahead) not in ("+", "-")


def _value(tokens: Tokens) -> Term | Arithmetic:
    left = _term(tokens)
    if tokens.peek() not in ("+", "-"):
        return left
    tokens.count_an_operator()
    arithmetic = Arithmetic("+" if tokens.take() == "+" else "-", left, _term(tokens))
    _check_constants(tokens, arithmetic.operator, "N", left, arithmetic.right)
    return arithmetic


def _term(tokens: Tokens) -> Term:
    is_enclosed = tokens.skip("(")
    if is_enclosed and tokens.peek() == "(":
        raise tokens.fault("The expression has redundant parentheses;")
    term = _call(tokens) if tokens.is_at_a_call else tokens.path_or_constant()
    if is_enclosed:
        tokens.expect(")")
    return term


def _call(tokens: Tokens) -> Term:
    if (function := tokens.take()) in ("size", *get_args(Predicate)):
        raise tokens.fault(f"The function is not allowed in an update expression; function: {function}")
    if function not in ("if_not_exists", "list_append"):
        raise tokens.fault(f"Invalid function name; function: {function}")
    tokens.count_an_operator()
    tokens.expect("(")
    operands = [_term(tokens)]
    while tokens.skip(","):
        operands.append(_term(tokens))
    tokens.expect(")")
    if len(operands) != 2:
        raise tokens.wrong_count(function, len(operands))
    if function == "list_append":
        if any(isinstance(operand, ListAppend) for operand in operands):
            raise tokens.misplaced(function)
        _check_constants(tokens, function, "L", *operands)
        return ListAppend(*operands)
    if not isinstance(operands[0], Path):
        raise tokens.needs_a_path(function)
    return IfNotExists(operands[0], operands[1])


def _check_constants(tokens: Tokens, operator: str, wanted: str, *operands: Term) -> None:
    for operand in operands:
        if isinstance(operand, Constant) and type_of(operand.value) != wanted:
            raise tokens.wrong_operand(operator, type_of(operand.value))


def _operand(tokens: Tokens, section: str, allowed: tuple[str, ...]) -> Constant:
    operand = tokens.constant()
    if (kind := type_of(operand.value)) not in allowed:
        raise tokens.fault(
            f"Incorrect operand type for operator or function; operator: {section}, "
            f"operand type: {_LONG_NAMES.get(kind, kind)}, typeSet: ALLOWED_FOR_{section}_OPERAND"
        )
    return operand


_SECTIONS: dict[str, Callable[[Tokens], Action]] = {
    "SET": _set,
    "REMOVE": lambda tokens: Remove(tokens.path()),
    "ADD": lambda tokens: Add(tokens.path(), _operand(tokens, "ADD", ("N", *SET_TYPES))),
    "DELETE": lambda tokens: Delete(tokens.path(), _operand(tokens, "DELETE", SET_TYPES)),
}
