"""Reads an expression's words, and the paths and values that all five languages share."""

import re
from collections.abc import Mapping
from functools import lru_cache

from kvstore.model.problems import BadRequest
from kvstore.tables.data.values import DEPTH_MAX, Value, checked_name
from kvstore.tables.expressions.reserved import RESERVED_WORDS
from kvstore.tables.expressions.tree import Constant, Path

EXPRESSION_BYTES_MAX = 4096
OPERATORS_MAX = 300
PLACEHOLDER_BYTES_MAX = 255
SUBSTITUTED_BYTES_MAX = 4 << 20  # Counted at each use, since a tree repeats them.
INDEX_MAX = (1 << 31) - 1
END = "<EOF>"

_TOKEN = re.compile(r"[#:]?[A-Za-z0-9_]+|<[>=]|>=|[^ \t\r\n]")
_WORD = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_PLACEHOLDER = re.compile(r"[#:][A-Za-z0-9_]+")
_KEYWORDS = frozenset({"ADD", "AND", "BETWEEN", "DELETE", "IN", "NOT", "OR", "REMOVE", "SET"})


class Substitutions:
    """The names and values of a request, which all its expressions share."""

    def __init__(self, names: Mapping[str, str] | None, values: Mapping[str, Value] | None) -> None:
        self.names, self.values = names or {}, values or {}
        self.used: set[str] = set()
        self.bytes_left = SUBSTITUTED_BYTES_MAX
        self._given = {"ExpressionAttributeNames": names, "ExpressionAttributeValues": values}
        for (parameter, given), mark in zip(self._given.items(), "#:", strict=True):
            if given is not None and not given:
                raise BadRequest(f"{parameter} must not be empty")
            for key in given or ():
                if not (_PLACEHOLDER.fullmatch(key) and key[0] == mark):
                    raise BadRequest(f'{parameter} contains invalid key: Syntax error; key: "{key}"')
                if len(key) > PLACEHOLDER_BYTES_MAX:
                    raise BadRequest(
                        f"{parameter} contains invalid key: The key is too long; size: {len(key)}"
                    )
        for key, name in self.names.items():
            try:
                checked_name(name)
            except BadRequest as problem:
                raise BadRequest(
                    f"ExpressionAttributeNames contains invalid value: {problem.detail} for key {key}"
                ) from None

    def check_all_are_used(self, *, has_expressions: bool) -> None:
        for parameter, given in self._given.items():
            if given and not has_expressions:
                raise BadRequest(f"{parameter} can only be specified when using expressions")
            if unused := [key for key in given or () if key not in self.used]:
                raise BadRequest(
                    f"Value provided in {parameter} unused in expressions: keys: {{{', '.join(unused)}}}"
                )


class Tokens:
    """A place in one expression. `parameter` names that in messages."""

    def __init__(self, parameter: str, text: str, substitutions: Substitutions) -> None:
        self._parameter, self._text, self._substitutions = parameter, text, substitutions
        if not text:
            raise self.fault("The expression can not be empty;")
        if (size := len(text.encode())) > EXPRESSION_BYTES_MAX:
            raise self.fault(
                f"Expression size has exceeded the maximum allowed size; expression size: {size}"
            )
        self._tokens, self._at = _split(text), 0
        self._operators = 0

    def peek(self, ahead: int = 0) -> str:
        return self._tokens[min(self._at + ahead, len(self._tokens) - 1)]

    def take(self) -> str:
        token, self._at = self.peek(), self._at + 1
        return token

    def skip(self, token: str) -> bool:
        """Take the token if it is next. Keywords may have any case."""
        is_next = self.peek().upper() == token
        self._at += is_next
        return is_next

    def expect(self, token: str) -> None:
        if not self.skip(token):
            raise self.syntax_error()

    def count_an_operator(self) -> None:
        """This also bounds how deep a tree can get."""
        self._operators += 1
        if self._operators > OPERATORS_MAX:
            raise self.fault(f"The expression contains too many operators; operator count: {self._operators}")

    @property
    def is_at_a_call(self) -> bool:
        return (
            self.peek(1) == "("
            and bool(_WORD.fullmatch(self.peek()))
            and self.peek().upper() not in _KEYWORDS
        )

    def path_or_constant(self) -> Path | Constant:
        return self.constant() if self.peek().startswith(":") else self.path()

    def path(self) -> Path:
        name = self._name()
        steps: list[str | int] = []
        while self.peek() in (".", "["):
            steps.append(self._name() if self.take() == "." else self._index())
        if len(steps) >= DEPTH_MAX:
            raise self.fault(
                f"The document path has too many nesting levels; nesting levels: {len(steps) + 1}"
            )
        return Path(name, tuple(steps))

    def constant(self) -> Constant:
        if not (_PLACEHOLDER.fullmatch(key := self.peek()) and key[0] == ":"):
            raise self.syntax_error()
        if key not in self._substitutions.values:
            raise self.fault(
                f"An expression attribute value used in expression is not defined; attribute value: {key}"
            )
        constant = Constant.of(self._substitutions.values[key])
        self._use(len(constant.json))
        return constant

    def fault(self, cause: str) -> BadRequest:
        return BadRequest(f"Invalid {self._parameter}: {cause}")

    def wrong_operand(self, operator: str, kind: str) -> BadRequest:
        return self.fault(
            f"Incorrect operand type for operator or function; operator or function: {operator}, "
            f"operand type: {kind}"
        )

    def wrong_count(self, function: str, count: int) -> BadRequest:
        return self.fault(
            "Incorrect number of operands for operator or function; "
            f"operator or function: {function}, number of operands: {count}"
        )

    def misplaced(self, function: str) -> BadRequest:
        return self.fault(
            f"The function is not allowed to be used this way in an expression; function: {function}"
        )

    def needs_a_path(self, function: str) -> BadRequest:
        return self.fault(f"Operator or function requires a document path; operator or function: {function}")

    def syntax_error(self) -> BadRequest:
        near = list(_TOKEN.finditer(self._text))[max(0, self._at - 1) : self._at + 2]
        text = self._text[near[0].start() : near[-1].end()] if near else ""
        return self.fault(f'Syntax error; token: "{self.peek()}", near: "{text}"')

    def _name(self) -> str:
        token = self.peek()
        if _PLACEHOLDER.fullmatch(token) and token[0] == "#":
            if (name := self._substitutions.names.get(token)) is None:
                raise self.fault(
                    "An expression attribute name used in the document path is not defined; "
                    f"attribute name: {token}"
                )
            self._use(len(name))
            return name
        if not _WORD.fullmatch(token) or token.upper() in _KEYWORDS:
            raise self.syntax_error()
        if token.upper() in RESERVED_WORDS:
            raise self.fault(f"Attribute name is a reserved keyword; reserved keyword: {token}")
        return self.take()

    def _index(self) -> int:
        if not (self.peek().isascii() and self.peek().isdigit()):
            raise self.syntax_error()
        if (index := int(self.take())) > INDEX_MAX:
            raise self.fault(f"List index is not within the allowable range; index: [{index}]")
        self.expect("]")
        return index

    def _use(self, size: int) -> None:
        self._substitutions.used.add(self.take())
        self._substitutions.bytes_left -= size
        if self._substitutions.bytes_left < 0:
            raise self.fault(
                f"The names and values that it uses are over {SUBSTITUTED_BYTES_MAX} bytes together"
            )


@lru_cache(maxsize=512)
def _split(text: str) -> tuple[str, ...]:
    return *_TOKEN.findall(text), END
