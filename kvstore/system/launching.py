"""What it takes to start nodes as processes on this machine."""

import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

ZONES = "abc"


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free port that the system hands to nobody else, though a node may listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))  # It never listens. BSD lets a node share the port only on another address.
        yield holder.getsockname()[1]


def local_flags(index: int, addresses: list[str], data_dir: os.PathLike[str]) -> dict[str, str]:
    """The flags of one node of a cluster on loopback."""
    name = f"n{index + 1}"
    flags = {"name": name, "zone": ZONES[index % len(ZONES)], "listen": addresses[index]}
    return flags | {
        "join": ",".join(addresses),
        "data-dir": os.path.join(data_dir, name),
        "allow-host": "localhost",
    }


def node_command(flags: Mapping[str, str], entry: tuple[str, str] = ("-m", "kvstore")) -> list[str]:
    """A flag whose value is empty is a switch."""
    arguments = [part for flag, value in flags.items() for part in (f"--{flag}", value) if part]
    return [sys.executable, *_path_flags(), *entry, "node", *arguments]


def _path_flags() -> list[str]:
    """Without -P, a `cluster.py` in the user's folder would be imported in place of ours."""
    runs_from_its_source = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) == os.getcwd()
    return [] if runs_from_its_source else ["-P"]
