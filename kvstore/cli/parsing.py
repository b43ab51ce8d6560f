"""Flag values and failures, as every command treats them."""

import inspect
import re
from collections.abc import Callable
from enum import IntEnum
from functools import partial, wraps
from typing import Any, NoReturn

import humanfriendly
import typer

Command = Callable[..., None]

_BITS = re.compile(r"(?i:bit)|bps|[KMGT]i?b\b")
_SIZE = re.compile(
    r"[0-9.]+\s*([kmgtp]i?b?|b|((kilo|mega|giga|tera|peta|kibi|mebi|gibi|tebi|pebi)?bytes?))?", re.I
)


class Exit(IntEnum):
    """The exit statuses of a command that fails."""

    FAILED = 1
    USAGE = 2
    ABSENT = 3
    SIBLINGS = 4
    UNAVAILABLE = 5
    CONDITION = 6


def fail(message: str, status: Exit = Exit.FAILED) -> NoReturn:
    typer.echo(f"kvstore: {message}", err=True)
    raise typer.Exit(status)


def flag(name: str, help_text: str, panel: str, **settings: Any) -> Any:
    """An option that `KVSTORE_<NAME>` can also set."""
    variable = f"KVSTORE_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", help=help_text, envvar=variable, rich_help_panel=panel, **settings)


def size(text: str) -> int:
    """Parses a size. humanfriendly goes by a unit's first letter, so it would take megabits for megabytes."""
    if _BITS.search(str(text)):
        raise typer.BadParameter(f"{text!r} is in bits; give bytes, an eighth of that, such as 12MB")
    amount = str(text).strip().removesuffix("/s")
    try:
        parsed = int(humanfriendly.parse_size(amount)) if _SIZE.fullmatch(amount) else 0
    except (humanfriendly.InvalidSize, OverflowError):
        parsed = 0
    if not 0 < parsed <= 1 << 50:
        raise typer.BadParameter(f"{text!r} is not a size such as 64KiB or 8MB")
    return parsed


def duration(text: str) -> float:
    if re.search(r"[0-9 ]M$", str(text)):
        raise typer.BadParameter(f"{text!r} could be minutes or months; write m for minutes, or d for days")
    try:
        return float(humanfriendly.parse_timespan(str(text)))
    except humanfriendly.InvalidTimespan:
        raise typer.BadParameter(f"{text!r} is not a duration such as 500ms, 30s or 24h") from None


def whole_seconds(text: str) -> int:
    seconds = duration(text)
    if seconds < 1 or not seconds.is_integer():
        raise typer.BadParameter(f"{text!r} is not a positive whole number of seconds, such as 30s or 24h")
    return int(seconds)


duration_option = partial(typer.Option, parser=duration, metavar="DURATION")
seconds_option = partial(typer.Option, parser=whole_seconds, metavar="DURATION")


def with_flags(name: str, make: Callable[..., object]) -> Callable[[Command], Command]:
    """Gives a command the parameters of `make` as flags. Its parameter `name` gets what `make` returns."""

    def decorate(command: Command) -> Command:
        shared = inspect.signature(make).parameters
        own = [it for it in inspect.signature(command).parameters.values() if it.name != name]

        @wraps(command)
        def run(**arguments: object) -> None:
            arguments[name] = make(**{each: arguments.pop(each) for each in shared})
            command(**arguments)

        run.__dict__["__signature__"] = signature = inspect.Signature([*own, *shared.values()])
        run.__annotations__ = {it.name: it.annotation for it in signature.parameters.values()}
        return run

    return decorate


def flags_first(context: typer.Context, **alternatives: Any) -> list[Any]:
    """Returns the options' values. If one is on the command line, those from the environment become None."""
    sources = {name: getattr(context.get_parameter_source(name), "name", "") for name in alternatives}
    has_flag = "COMMANDLINE" in sources.values()
    return [None if has_flag and sources[name] == "ENVIRONMENT" else it for name, it in alternatives.items()]
