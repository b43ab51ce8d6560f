"""Flag values and failures, as every command treats them."""

from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn

import humanfriendly
import typer


class Exit(IntEnum):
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
    try:
        parsed = int(humanfriendly.parse_size(str(text).removesuffix("/s")))
    except (humanfriendly.InvalidSize, OverflowError):
        parsed = 0
    if not 0 < parsed <= 1 << 50:
        raise typer.BadParameter(f"{text!r} is not a size such as 64KiB or 8MB")
    return parsed


def duration(text: str) -> float:
    try:
        return float(humanfriendly.parse_timespan(str(text)))
    except humanfriendly.InvalidTimespan:
        raise typer.BadParameter(f"{text!r} is not a duration such as 500ms, 30s or 24h") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}", Exit.USAGE)
    except UnicodeError:
        fail(f"{path} is not UTF-8 text; save it as UTF-8", Exit.USAGE)


def credentials(name: str, given: str | None, path: Path | None) -> tuple[str, ...]:
    """The values of `--NAME` or `--NAME-file`, one a line."""
    if given and path:
        fail(f"pass --{name} or --{name}-file, not both", Exit.USAGE)
    lines = tuple(filter(None, map(str.strip, (read_text(path) if path else given or "").splitlines())))
    if path and not lines:
        fail(f"{path} holds no {name}", Exit.USAGE)
    return lines
