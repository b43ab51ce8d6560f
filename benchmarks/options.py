"""Flags that several scenarios share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Seconds = Annotated[int, Option(min=1, help="The length of each run.")]
Rounds = Annotated[int, Option(min=1, help="How often each run is repeated.")]
Connections = Annotated[int, Option(min=1, help="Client connections, spread over the nodes.")]
Keys = Annotated[int, Option(min=1, help="How many keys exist.")]
Cache = Annotated[Path, Option(file_okay=False, help="Where data sets are kept between runs.")]


def choices(flag, meaning):
    return Option(flag, case_sensitive=False, help=f"{meaning}; may be repeated.")
