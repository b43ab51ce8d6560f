"""Shows a switch in the help without a type, which would suggest that it takes a value."""

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

HELP_FLAGS = {"help_option_names": ["-h", "--help"]}


class Command(TyperCommand):
    """A command whose help shows switches without a type."""

    def get_help(self, ctx: typer.Context) -> str:  # type: ignore[override]  # Its base class is private.
        _hide_types_of_switches(self, ctx)
        return super().get_help(ctx)


class Group(TyperGroup):
    """A group of commands whose help shows switches without a type."""

    def get_help(self, ctx: typer.Context) -> str:  # type: ignore[override]  # Its base class is private.
        _hide_types_of_switches(self, ctx)
        return super().get_help(ctx)


def _hide_types_of_switches(command: Command | Group, context: typer.Context) -> None:
    for parameter in command.get_params(context):
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
