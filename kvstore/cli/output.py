"""Results go to standard output and progress to standard error. Text from the cluster stays text."""

import sys
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Annotated, Self

import humanfriendly
import msgspec
import typer

LOG_INTERVAL_S = 5.0

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def printable(text: str, keep: str = "") -> str:
    """Escapes the control characters in `text`, so that they cannot drive a terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def say(text: str, *, err: bool = False) -> None:
    typer.echo(printable(text), err=err)


def print_json(content: object) -> None:
    typer.echo(msgspec.json.encode(content))


def report(content: object, text: str, as_json: bool, *, err: bool = False) -> None:
    typer.echo(msgspec.json.encode(content) if as_json else printable(text), err=err)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, err: bool = False) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(stderr=err, width=10_000).print(table)  # A cut-off name or address would mislead.


def size_text(size: float) -> str:
    return str(humanfriendly.format_size(int(size), binary=True))


def time_text(seconds: float) -> str:
    return str(humanfriendly.format_timespan(round(seconds), max_units=2))


class ProgressBar:
    """Shows progress as a bar on a terminal, and elsewhere as a line every few seconds."""

    def __init__(self, title: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        self._title = printable(title)
        self._on_terminal = sys.stderr.isatty()
        self._next_line = monotonic() + 1
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TaskProgressColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(self._title, total=None, note="")
        self._last_error: str | None = None

    def __enter__(self) -> Self:
        if self._on_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bar.stop()

    def show(self, fraction: float | None, note: str, error: str | None = None) -> None:
        if error and error != self._last_error:  # On a line of its own, where the bar cannot crop it.
            self._bar.console.out(printable(f"last error: {error}"), highlight=False)
        self._last_error = error or self._last_error
        if self._on_terminal:
            total = None if fraction is None else 1
            self._bar.update(self._task, total=total, completed=fraction, note=printable(note))
        elif monotonic() >= self._next_line:
            self._next_line = monotonic() + LOG_INTERVAL_S
            say(f"{self._title}: {'' if fraction is None else f'{fraction:.0%}, '}{note}", err=True)
