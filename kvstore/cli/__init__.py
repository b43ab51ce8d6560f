"""The `kvstore` command."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from kvstore.version import VERSION

# Each command's module and its panel in the help.
_COMMANDS = {
    "dev": ("dev", "Run"),
    "node": ("node", "Run"),
    **dict.fromkeys(("get", "put", "delete", "list"), ("keys", "Data")),
    **dict.fromkeys(("status", "locate", "wait", "repair"), ("health", "Cluster")),
    **dict.fromkeys(("leave", "remove", "reweight", "abort", "throttle"), ("changes", "Ring changes")),
}


def main() -> None:
    _app(sys.argv[1] if len(sys.argv) > 1 else "")(prog_name="kvstore")


def _app(asked_for: str) -> typer.Typer:
    """Imports only the command that is asked for, so that a node or a health check loads little."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in [asked_for] if asked_for in _COMMANDS else _COMMANDS:
        module, panel = _COMMANDS[name]
        function = f"{name}_" if name in ("list", "import") else name
        app.command(name, rich_help_panel=panel)(getattr(import_module(f"kvstore.cli.{module}"), function))
    if asked_for not in _COMMANDS:
        app.add_typer(_ring_app(), name="ring", rich_help_panel="Ring changes")
    return app


def _ring_app() -> typer.Typer:
    from kvstore.cli import changes, lab

    ring = typer.Typer(help="Study placement, changing nothing.", no_args_is_help=True)
    ring.command()(changes.plan)
    ring.command()(lab.compare)
    return ring


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"kvstore {VERSION}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """A distributed key-value store that loses no acknowledged write and heals itself."""
