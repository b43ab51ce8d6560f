"""`kvstore ring compare`: placement schemes side by side. The lab loads only when the command runs."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvstore.cli.output import AsJson, print_json, say
from kvstore.cli.parsing import Exit, fail
from kvstore.model.limits import checked_key
from kvstore.model.problems import BadRequest
from kvstore.system.files import FileError, read_text

if TYPE_CHECKING:
    from kvstore.lab.comparison import Comparison

NODES_MAX = 256
TOKENS_MAX = 65_536
KEYS_GENERATED = 100_000
PLOT_SUFFIXES = (".png", ".svg", ".pdf")

_WEIGHT = re.compile(r"[0-9]{1,2}(\.[0-9]{1,2})?")


def compare(
    nodes: Annotated[str, typer.Option(help="How many, or names with optional weights: a,b,c=2.")] = "4",
    keys: Annotated[Path | None, typer.Option(help="A UTF-8 file of your own keys, one a line.")] = None,
    count: Annotated[
        int | None,
        typer.Option(help="How many keys to generate.", min=1, max=10**7, show_default=str(KEYS_GENERATED)),
    ] = None,
    leave: Annotated[str | None, typer.Option(help="The node that leaves.", show_default="the first")] = None,
    vnodes: Annotated[int, typer.Option(help="Virtual nodes for each unit of weight.", min=1)] = 128,
    plot: Annotated[Path | None, typer.Option(help="Draw the result in a .png, .svg or .pdf file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare nine ways to place keys on nodes: balance, movement and lookup time. Needs no cluster."""
    weights = _weights(nodes)
    if leave is not None and leave not in weights:
        fail(f"--leave names {leave!r}, which is not among --nodes", Exit.USAGE)
    if vnodes * sum(weights.values()) > TOKENS_MAX:
        fail(f"that makes more than {TOKENS_MAX:,} tokens; lower --vnodes or the weights", Exit.USAGE)
    if keys and count:
        fail("pass --keys or --count, not both", Exit.USAGE)
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        fail(f"the name of the plot must end in one of {', '.join(PLOT_SUFFIXES)}", Exit.USAGE)
    sample = _read_keys(keys) if keys else [f"key:{number}" for number in range(count or KEYS_GENERATED)]
    try:
        from kvstore.lab import comparison

        if plot:
            from kvstore.lab.plot import draw
    except ModuleNotFoundError as error:
        fail(
            f"this needs the lab extra ({error.name} is missing); in the checkout, run: pip install '.[lab]'"
        )
    result = comparison.compare(sample, weights, leaver=leave or next(iter(weights)), vnodes=vnodes)
    if as_json:
        print_json(result)
    else:
        _print_table(result)
    if plot:
        try:
            draw(result, plot)
        except OSError as error:
            fail(f"cannot write {plot}: {error.strerror}")


def _weights(text: str) -> dict[str, float]:
    if re.fullmatch(r"[0-9]{1,9}", text):
        entries = [f"n{number + 1}" for number in range(min(int(text), NODES_MAX + 1))]
    else:
        entries = text.split(",")
    if not 2 <= len(entries) <= NODES_MAX:
        fail(f"--nodes takes 2 to {NODES_MAX} nodes, as a number or as names such as a,b,c=2", Exit.USAGE)
    weights: dict[str, float] = {}
    for entry in entries:
        name, weighted, weight = map(str.strip, entry.partition("="))
        if not (name and name.isprintable()) or name in weights:
            fail(f"each of --nodes needs a printable name of its own, and {entry!r} has none", Exit.USAGE)
        if weighted and not (_WEIGHT.fullmatch(weight) and float(weight)):
            fail(f"the weight in {entry!r} must be from 0.01 to 99.99, with at most two decimals", Exit.USAGE)
        weights[name] = float(weight or 1)
    return weights


def _read_keys(path: Path) -> list[str]:
    """Distinct keys, by the store's own rules. Spaces are part of a key; blank lines are skipped."""
    keys: dict[str, None] = {}
    try:
        text = read_text(path, length_max=256 << 20)
    except FileError as error:
        fail(str(error), Exit.USAGE)
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                checked_key(line)
            except BadRequest as error:
                fail(f"{path}, line {number}: {error}; the file is UTF-8, one key a line", Exit.USAGE)
            keys[line] = None
    if not keys:
        fail(f"{path} holds no keys; write one a line", Exit.USAGE)
    if padded := next((key for key in keys if key != key.strip()), None):
        say(f"kvstore: spaces at either end count as part of a key, as in {padded!r}", err=True)
    return list(keys)


def _print_table(comparison: "Comparison") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    join, leave = comparison.join, comparison.leave
    table = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, show_footer=True)
    table.add_column("Scheme", "Least possible")
    table.add_column("Fullest/mean", "1.000", justify="right")
    table.add_column("Join moves", f"{join.least_moved:.1%}", justify="right")
    table.add_column("Leave moves", f"{leave.least_moved:.1%}", justify="right")
    table.add_column("Lookup", justify="right")
    for result in comparison.schemes:
        table.add_row(
            result.title,
            f"{result.fullest:.3f}",
            f"{result.moved_on_join:.1%}",
            f"{result.moved_on_leave:.1%}",
            f"{result.lookup_ns:,} ns",
        )
    typer.echo(f"{comparison.keys:,} keys on {len(comparison.nodes)} nodes.", nl=False)
    typer.echo(f" Either {join.node} joins or {leave.node} leaves.\n")
    Console().print(table)
