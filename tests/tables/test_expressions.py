"""The five expression languages: what they mean, and that no text makes a parser fail in another way."""

import copy
import json
from contextlib import suppress
from decimal import Decimal
from random import Random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore.model.problems import BadRequest
from kvstore.tables.data.values import item_from, json_of_item, value_from
from kvstore.tables.expressions.condition_parser import parse_condition
from kvstore.tables.expressions.conditions import holds
from kvstore.tables.expressions.key_conditions import key_tests_in
from kvstore.tables.expressions.paths import parse_projection, projected
from kvstore.tables.expressions.tokens import Substitutions
from kvstore.tables.expressions.tree import Not
from kvstore.tables.expressions.update_parser import parse_update
from kvstore.tables.expressions.updates import updated
from kvstore.tables.requests import WriteOptions
from tests.dynamodb.generated import JUNK, Generator

ONE, TWO, THREE = map(Decimal, (1, 2, 3))
ITEM = {"n": ONE, "s": "héllo", "l": [ONE, TWO, THREE], "m": {"a": {"b": ONE}}, "ss": frozenset("ab")}
VALUES = {":one": ONE, ":two": TWO, ":a": "a", ":h": "hé", ":ab": frozenset("ab"), ":l": [ONE], ":n": "N"}


def names():
    return Substitutions({"#dotted": "m.a", "#m": "m"}, VALUES)


def condition(text):
    return parse_condition("ConditionExpression", text, names())


@pytest.mark.parametrize(
    ("text", "is_true"),
    [
        ("n = :one AND m.a.b = l[0] AND #m.a.b < l[1]", True),
        ("attribute_exists(#dotted)", False),
        ("absent <> :one AND NOT absent = absent2 AND NOT absent < :one AND NOT s > :one", True),
        ("n = :one OR n = :two AND n = :two", True),
        ("(n = :one OR n = :two) AND n = :two", False),
        ("NOT n = :two AND n = :two", False),
        ("n BETWEEN :one AND :two and size(ss) in (:one, :two)", True),
        ("begins_with(s, :h) AND contains(ss, :a) AND contains(l, :two) AND attribute_type(n, :n)", True),
        ("contains(ss, :l) OR contains(n, :one) OR size(n) = :one OR begins_with(l, :a)", False),
    ],
)
def test_a_condition_means_what_it_does_in_dynamodb(text, is_true):
    assert holds(condition(text), ITEM) == is_true


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("SET n = s, s = n", {"n": "héllo", "s": ONE}),
        ("SET l[9] = :a, l[7] = :h, l[1] = :a REMOVE l[0], l[2], l[5]", {"l": ["a", "hé", "a"]}),
        ("set m.a.c = if_not_exists(absent, :one) - :two", {"m": {"a": {"b": ONE, "c": -ONE}}}),
        ("SET l = list_append(:l, if_not_exists(l, :l))", {"l": [ONE, ONE, TWO, THREE]}),
        (
            "ADD n :two, fresh :ab DELETE ss :ab, absent :ab",
            {"n": THREE, "fresh": frozenset("ab"), "ss": None},
        ),
    ],
)
def test_an_update_reads_the_item_as_it_was(text, changes):
    assert updated(ITEM, parse_update(text, names())) == {
        name: it for name, it in (ITEM | changes).items() if it
    }


def test_a_projection_keeps_the_shape_of_what_it_picks():
    paths = parse_projection("l[2], l[0], l[7], m.a.b, m.absent, s.x", names())
    assert projected(ITEM, paths) == {"l": [ONE, THREE], "m": {"a": {"b": ONE}}}


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (condition, "name = :a", "Attribute name is a reserved keyword; reserved keyword: name"),
        (condition, "#absent = :a", "attribute name used in the document path is not defined"),
        (condition, "n = :absent", "attribute value used in expression is not defined"),
        (condition, "n = = :a", 'Syntax error; token: "=", near: "= = :a"'),
        (condition, "((n = :a))", "redundant parentheses"),
        (condition, "n < :l", "operator or function: <, operand type: L"),
        (condition, "size(n)", "not allowed to be used this way"),
        (condition, "n BETWEEN :two AND :one", "upper bound to be greater"),
        (condition, f"n IN ({','.join([':a'] * 101)})", "too many operands"),
        (condition, "NOT " * 301 + "n = :a", "too many operators"),
        (condition, "(" * 4000, "Syntax error"),
        (condition, "size(" * 800, "Incorrect operand type"),
        (condition, "n = :a" + " " * 4091, "Expression size has exceeded"),
        (lambda text: key_tests_in(condition(text)), "n = :a OR s = :a", "Invalid operator used in Key"),
        (lambda text: parse_update(text, names()), "SET m.a = :a REMOVE m", "Two document paths overlap"),
        (lambda text: parse_update(text, names()), "REMOVE m.a, m[0]", "Two document paths conflict"),
        (lambda text: parse_update(text, names()), "SET n = :a SET s = :a", "can only be used once"),
        (lambda text: parse_update(text, names()), "SET l = " + "(list_append(" * 301, "too many operators"),
        (lambda text: updated(ITEM, parse_update(text, names())), "SET absent.a = :a", "invalid for update"),
        (lambda text: updated(ITEM, parse_update(text, names())), "SET n = s + :one", "incorrect data type"),
    ],
    ids=lambda it: it[:20] if isinstance(it, str) else "",
)
def test_a_fault_has_dynamodbs_words(parse, text, message):
    with pytest.raises(BadRequest) as caught:
        parse(text)
    assert message in caught.value.detail


def test_the_deepest_trees_can_be_sent_and_evaluated():
    deep = [condition("NOT " * 299 + "n = :two"), condition("NOT (n=:a OR " * 99 + "n=:a" + ")" * 99)]
    update = parse_update("SET n = " + "if_not_exists(a," * 230 + ":two" + ")" * 230, names())
    for requires in deep:
        sent = msgspec.msgpack.decode(
            msgspec.msgpack.encode(WriteOptions(requires, update)), type=WriteOptions
        )
        assert holds(sent.requires, ITEM) and updated(ITEM, sent.actions)["n"] == TWO


def test_copies_of_a_large_value_are_refused_before_they_add_up():
    large = Substitutions(None, {":v": "x" * 400_000})
    with pytest.raises(BadRequest, match="are over 4194304 bytes"):
        parse_condition("FilterExpression", f"n IN ({','.join([':v'] * 100)})", large)
    with pytest.raises(BadRequest, match="size to update has exceeded"):
        updated(
            {"v": "x" * 400_000}, parse_update("SET " + ",".join(f"a{it}=v" for it in range(500)), names())
        )


WORDS = [
    *JUNK,
    *VALUES,
    *ITEM,
    "#m",
    "<",
    "<>",
    "IN",
    "BETWEEN",
    "ADD",
    "REMOVE",
    "DELETE",
    "-",
    "0",
    "é",
    "\0",
]
WORDS += ["size(", "contains(", "attribute_exists(", "if_not_exists(", "list_append(", "attribute_type("]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(WORDS), max_size=12).map(" ".join) | st.text(max_size=20))
def test_any_text_is_run_or_refused(text):
    outcomes = []
    for run in (
        lambda: holds(condition(text), ITEM),
        lambda: key_tests_in(condition(text)),
        lambda: projected(ITEM, parse_projection(text, names())),
        lambda: updated(ITEM, parse_update(f"SET n = {text}", names())),
    ):
        try:
            outcomes.append(run())
        except BadRequest as problem:
            outcomes.append(problem.detail)
    assert all(isinstance(outcome, bool | dict | str) for outcome in outcomes)


def test_generated_expressions_keep_their_meaning_on_the_way_and_leave_their_item_alone():
    generator, ran = Generator(Random(0)), 0

    def parsed(language, parse):
        given = generator.expression(language)
        values = {
            key: value_from(json.dumps(it).encode())
            for key, it in given.get("ExpressionAttributeValues", {}).items()
        }
        return parse(given["text"], Substitutions(given.get("ExpressionAttributeNames"), values or None))

    for _ in range(1500):
        with suppress(BadRequest):
            item = item_from(json.dumps(generator._item("simple")).encode())
            options = WriteOptions(
                parsed("condition", lambda *it: parse_condition("", *it)), parsed("update", parse_update)
            )
            sent, before = (
                msgspec.msgpack.decode(msgspec.msgpack.encode(options), type=WriteOptions),
                copy.deepcopy(item),
            )
            assert (
                holds(sent.requires, item) == holds(options.requires, item) != holds(Not(sent.requires), item)
            )
            paths = parsed("projection", parse_projection)
            assert projected(item, paths).keys() <= {path.name for path in paths}
            after = updated(item, sent.actions)
            assert (
                after == updated(item, options.actions[::-1]) == item_from(json_of_item(after))
                and item == before
            )
            ran += 1
    assert ran > 200
