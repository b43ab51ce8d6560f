"""Flags that several scenarios share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from benchmarks.machine import PATHS

Seconds = Annotated[int, Option(min=1, help="The length of each run.")]
Rounds = Annotated[int, Option(min=1, help="How often each run is repeated.")]
Connections = Annotated[int, Option(min=1, help="Client connections, spread over the nodes.")]
Keys = Annotated[int, Option(min=1, help="How many keys exist.")]
Cache = Annotated[Path, Option(file_okay=False, help="Where data sets are kept between runs.")]


def _use_etcd(path):
    if path:
        PATHS["etcd"] = str(path.resolve())


Etcd = Annotated[
    Path | None,
    Option(exists=True, dir_okay=False, callback=_use_etcd, help="The etcd to run, if not the one on PATH."),
]


def choices(flag, meaning):
    return Option(flag, case_sensitive=False, help=f"{meaning}; may be repeated.")
