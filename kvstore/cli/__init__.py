"""The `kvstore` command."""

import typer

from kvstore.cli import dev, node

app = typer.Typer(
    help="A distributed key-value store that loses no acknowledged write and heals itself.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(rich_help_panel="Run")(dev.dev)
app.command(rich_help_panel="Run")(node.node)


def main() -> None:
    app(prog_name="kvstore")
