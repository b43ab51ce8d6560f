"""The `kvstore` command."""

import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated

import typer

from kvstore.cli.help import HELP_FLAGS, Command, Group
from kvstore.cli.parsing import Exit
from kvstore.system.files import FileError
from kvstore.system.release import VERSION

# Each command's module and its panel in the help.
_COMMANDS = {
    "dev": ("dev", "Run"),
    "node": ("node", "Run"),
    **dict.fromkeys(("get", "put", "delete"), ("keys", "Data")),
    **dict.fromkeys(("list", "watch"), ("prefixes", "Data")),
    **dict.fromkeys(("increment", "touch"), ("atomic", "Data")),
    "transact": ("transact", "Data"),
    "tables": ("tables", "Data"),
    "lock": ("lock.command", "Data"),
    "export": ("backup.export_command", "Data"),
    "import": ("backup.import_command", "Data"),
    **dict.fromkeys(("status", "locate", "wait", "repair"), ("admin.health", "Cluster")),
    **dict.fromkeys(
        ("leave", "remove", "reweight", "abort", "throttle"), ("admin.ring_changes", "Ring changes")
    ),
}


def main() -> None:
    arguments = sys.argv[1:] or ["--help"]
    if isinstance(sys.stdout, TextIOWrapper):  # A command that has succeeded must not fail in saying so.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(_app(arguments[0])(arguments, prog_name="kvstore", standalone_mode=False))
    except typer.TyperException as error:  # One line, like any other failure.
        typer.echo(f"kvstore: {' '.join(error.format_message().splitlines())} (see --help)", err=True)
        sys.exit(error.exit_code)
    except FileError as error:
        typer.echo(f"kvstore: {error}", err=True)
        sys.exit(Exit.USAGE)


def _app(asked_for: str) -> typer.Typer:
    """Imports only the command that is asked for, so that a node or a health check loads little."""
    app = typer.Typer(
        cls=Group, context_settings=HELP_FLAGS, add_completion=False, pretty_exceptions_enable=False
    )
    app.callback()(_root)
    if asked_for == "snapshot":
        app.add_typer(_snapshot_app(), name="snapshot")
        return app
    for name in [asked_for] if asked_for in _COMMANDS else _COMMANDS:
        module, panel = _COMMANDS[name]
        function = f"{name}_" if name in ("list", "import") else name
        app.command(name, cls=Command, rich_help_panel=panel)(
            getattr(import_module(f"kvstore.cli.{module}"), function)
        )
    if asked_for not in _COMMANDS:
        app.add_typer(_snapshot_app(), name="snapshot", rich_help_panel="Data")
        app.add_typer(_ring_app(), name="ring", rich_help_panel="Ring changes")
    return app


def _snapshot_app() -> typer.Typer:
    from kvstore.cli.backup import restore_command, snapshots

    app = typer.Typer(cls=Group, help="Take, list, delete, schedule and restore snapshots.")
    for command in (snapshots.create, snapshots.list_, snapshots.delete, snapshots.schedule):
        app.command(command.__name__.rstrip("_"), cls=Command)(command)
    app.command(cls=Command)(restore_command.restore)
    return app


def _ring_app() -> typer.Typer:
    from kvstore.cli import lab
    from kvstore.cli.admin import ring_changes

    ring = typer.Typer(cls=Group, help="Study placement, changing nothing.")
    ring.command(cls=Command)(ring_changes.plan)
    ring.command(cls=Command)(lab.compare)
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
