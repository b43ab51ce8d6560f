"""Small text files that people write."""

from pathlib import Path

LENGTH_MAX = 16 << 20


class FileError(Exception):
    """The message names the file and the cause."""


def read_text(path: Path, length_max: int = LENGTH_MAX) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(length_max + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise FileError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > length_max:
        raise FileError(f"{path} is over the limit of {length_max >> 20} MiB; is it the right file?")
    return text


def read_secrets(name: str, given: str | None, path: Path | None) -> tuple[list[str], list[str]]:
    """The values of `--NAME` or `--NAME-file`, one a line, and the file's comments."""
    if given is not None and not given.strip():  # As a shell variable that is not set would leave it.
        raise FileError(f"--{name} is empty")
    if given and path:
        raise FileError(f"pass --{name} or --{name}-file, not both")
    lines = list(filter(None, map(str.strip, (read_text(path) if path else given or "").splitlines())))
    comments = [line for line in lines if path and line.startswith(("#", "// ", "; "))]
    if path and len(lines) == len(comments):
        raise FileError(
            f"{path} holds no {name}" + ": a line that starts with # is a comment" * bool(comments)
        )
    if any("\0" in line for line in lines):
        raise FileError(f"{path} is not UTF-8 text; save it as UTF-8")
    return [line for line in lines if line not in comments], comments
