"""`kvstore ring compare`, held against what theory says of each scheme."""

import json
import sys
from xml.etree import ElementTree

import pytest
import typer
from matplotlib.image import imread
from typer.testing import CliRunner

import kvstore.lab
from kvstore.cli import lab
from kvstore.lab.schemes import SCHEMES, redis_slot
from tests.support import processes

EVEN = ["modulo", "kvstore", "rendezvous", "jump", "maglev", "redis-slots"]
CONSISTENT = ["kvstore", "rendezvous", "maglev", "redis-slots"]
HASHED_RINGS = ["hashed-vnodes", "ketama"]


def compare(*arguments):
    app = typer.Typer()
    app.command()(lab.compare)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def report(*arguments):
    result = compare("--json", *arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def column(figures, field, schemes=None):
    values = {result["scheme"]: result[field] for result in figures["schemes"]}
    return {scheme: values[scheme] for scheme in schemes or values}


def about(value, schemes, within=0.015):
    return pytest.approx(dict.fromkeys(schemes, value), abs=within)


@pytest.fixture(scope="module")
def four_nodes():
    return report("--nodes", 4, "--count", 40_000)


def test_from_four_nodes_to_five_modulo_moves_four_fifths_and_the_ring_one(four_nodes):
    assert four_nodes["join"] == {"node": "n5", "least_moved": 0.2}
    assert column(four_nodes, "moved_on_join", ["modulo"]) == about(0.8, ["modulo"])
    assert column(four_nodes, "moved_on_join", [*CONSISTENT, "jump"]) == about(0.2, [*CONSISTENT, "jump"])
    assert column(four_nodes, "moved_on_join", HASHED_RINGS) == about(0.2, HASHED_RINGS, 0.05)


def test_a_leave_moves_the_keys_of_the_leaver_unless_nodes_are_numbered(four_nodes):
    moved = column(four_nodes, "moved_on_leave")
    assert four_nodes["leave"] == {"node": "n1", "least_moved": 0.25}
    assert column(four_nodes, "moved_on_leave", CONSISTENT) == about(0.25, CONSISTENT, 0.025)
    for scheme, load in column(four_nodes, "load", ["plain-ring", *HASHED_RINGS]).items():
        assert moved[scheme] == pytest.approx(load["n1"] / 4)
    assert moved["modulo"] == pytest.approx(3 / 4, abs=0.015)
    # Every bucket is renamed, so only the third of the last one that falls into the new last one stays.
    assert moved["jump"] == pytest.approx(11 / 12, abs=0.015)


def test_jump_hash_is_consistent_when_the_last_node_leaves():
    assert column(report("--count", 10_000, "--leave", "n4"), "moved_on_leave", ["jump"]) == about(
        0.25, ["jump"]
    )


def test_virtual_nodes_even_out_a_ring_and_allocation_does_the_rest(four_nodes):
    fullest = column(four_nodes, "fullest")
    assert fullest["plain-ring"] > fullest["hashed-vnodes"] > fullest["kvstore"]
    assert column(four_nodes, "fullest", EVEN) == about(1, EVEN, 0.025)
    assert all(lookup_ns > 0 for lookup_ns in column(four_nodes, "lookup_ns").values())


def test_load_follows_the_weights():
    figures = report("--nodes", "a, b=2.5, n4=0.5", "--count", 30_000)
    assert figures["nodes"] == {"a": 1, "b": 2.5, "n4": 0.5}
    assert figures["join"] == {"node": "n5", "least_moved": pytest.approx(0.5 / 4.5)}
    for scheme, load in column(figures, "load", EVEN + HASHED_RINGS).items():
        assert load == about(1, figures["nodes"], 0.05 if scheme in EVEN else 0.3), scheme


def test_redis_slots_follow_the_cluster_specification():
    assert redis_slot("123456789") == 0x31C3  # The check value of CRC-16/XMODEM.
    assert redis_slot("{user1000}.following") == redis_slot("user1000")
    assert redis_slot("foo{{bar}}zap") == redis_slot("{bar")
    assert redis_slot("foo{}{bar}") != redis_slot("bar")


def test_the_command_prints_a_row_for_each_of_nine_schemes():
    result = processes.kvstore("ring", "compare", "--count", 1000)
    lines = result.stdout.decode().splitlines()
    assert lines[0] == "1,000 keys on 4 nodes. Either n5 joins or n1 leaves.", result.stderr
    assert [line.split("  ")[0] for line in lines if line.endswith(" ns")] == [s.title for s in SCHEMES]
    assert len(SCHEMES) == 9
    assert lines[-1].split() == ["Least", "possible", "1.000", "20.0%", "25.0%"]


def test_a_key_file_may_have_a_byte_order_mark_blank_lines_and_repeats(tmp_path):
    path = tmp_path / "keys.txt"
    path.write_bytes("\ufeff{a}1\r\n\r\n{a}é\r\n  \r\n{a}1\r\n{a} 3".encode())
    figures = report("--keys", path)
    assert figures["keys"] == 3
    assert column(figures, "fullest")["redis-slots"] == 4  # One hash tag, so one node has them all.


def test_spaces_around_a_key_are_kept_and_pointed_out(tmp_path):
    path = tmp_path / "keys.txt"
    path.write_text("a\na \n")
    result = compare("--json", "--keys", path)
    assert json.loads(result.stdout)["keys"] == 2
    assert "part of a key, as in 'a '" in result.stderr


def assert_refused(result, reason, status=2):
    assert result.exit_code == status
    assert reason in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"\n \n", "holds no keys"),
        ("a\nb\n".encode("utf-16"), "not UTF-8"),
        (b"a\n\nb\tc\n", "line 3: a key cannot"),
        (b"a\n" + b"k" * 1025, "line 2: a key is 1 to 1024 bytes"),
    ],
    ids=["empty", "utf-16", "tab", "long"],
)
def test_a_bad_key_file_is_refused(tmp_path, content, reason):
    (tmp_path / "keys.txt").write_bytes(content)
    assert_refused(compare("--keys", tmp_path / "keys.txt"), reason)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        *((f"--nodes {nodes}", "2 to 256 nodes") for nodes in ("0", "1", "257", "999999999", "a", "2.5")),
        *((f"--nodes {nodes}", "name of its own") for nodes in ("a,a", "a,,b", "a,=2", "a,\x1b[2J")),
        *((f"--nodes a,b={weight}", "0.01 to 99.99") for weight in ("", "0", "-1", "nan", "0.001", "100")),
        ("--leave n9", "not among --nodes"),
        ("--vnodes 20000", "lower --vnodes"),
        ("--keys keys.txt --count 5", "not both"),
        ("--keys no-such-file", "cannot read no-such-file"),
        ("--plot plot.txt", ".png, .svg, .pdf"),
    ],
)
def test_bad_flags_are_refused(arguments, reason):
    assert_refused(compare(*arguments.split()), reason)


def test_the_plot_is_a_picture(tmp_path):
    report("--count", 500, "--plot", tmp_path / "plot.PNG")
    pixels = imread(tmp_path / "plot.PNG")
    assert pixels.shape[1] > 1000 and pixels.min() < pixels.max()


def test_the_plot_shows_the_figures_of_the_report(tmp_path):
    figures = report("--count", 500, "--plot", tmp_path / "plot.svg")
    # Matplotlib draws letters as paths, and keeps the text in a comment.
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    texts = {
        c.text.strip() for c in ElementTree.parse(tmp_path / "plot.svg", parser).iter(ElementTree.Comment)
    }
    for result in figures["schemes"]:
        moved = {f"{result[field]:.1%}" for field in ("moved_on_join", "moved_on_leave")}
        assert {result["title"], f"{result['fullest']:.3f}", *moved} <= texts


def test_a_plot_that_cannot_be_written_still_leaves_the_table(tmp_path):
    result = compare("--count", 500, "--plot", tmp_path / "absent" / "plot.svg")
    assert_refused(result, "cannot write", status=1)
    assert "Modulo" in result.stdout


@pytest.mark.parametrize("library", ["uhashring", "jump", "matplotlib"])
def test_without_the_extra_the_command_says_what_to_install(library, monkeypatch, tmp_path):
    for name in [name for name in sys.modules if name.startswith(("kvstore.lab.", f"{library}."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(kvstore.lab, "comparison", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    assert_refused(compare("--plot", tmp_path / "plot.png"), "pip install '.[lab]'", status=1)
