"""Nodes as processes on free ports of this machine, with their data in a temporary folder."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kvstore.client import Client, Error
from kvstore.system.launching import local_flags, node_command, reserved_port

NODES_MAX = 64
START_S = 60.0
POLL_S = 0.02
LOG_TAIL_LENGTH = 2000

# A node ends when its standard input does, so a test run that is killed leaves none behind.
_ENTRY = """
import os, runpy, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
runpy.run_module("kvstore", run_name="__main__")
"""


class Cluster:
    """Nodes that a test can kill and start again. They are counted from 0, in the order of `urls`."""

    def __init__(self, nodes: int, flags: dict[str, str], stack: ExitStack) -> None:
        if not 1 <= nodes <= NODES_MAX:
            raise ValueError(f"a cluster for tests has 1 to {NODES_MAX} nodes, not {nodes}")
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvstore-")))
        addresses = [f"127.0.0.1:{stack.enter_context(reserved_port())}" for _ in range(nodes)]
        self.urls = [f"http://{address}" for address in addresses]
        self.url = self.urls[0]
        self._flags = [local_flags(node, addresses, self._folder) | flags for node in range(nodes)]
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        for node in range(nodes):
            stack.callback(self.kill, node)
            self._launch(node)

    def kill(self, node: int = 0) -> None:
        """End a node at once, as a crash would. Its data stays."""
        if process := self._processes.pop(self._checked(node), None):
            with process:
                process.kill()

    def start(self, node: int = 0) -> None:
        """Start a node that was killed. If most nodes then run, wait until all of those serve."""
        if self._checked(node) not in self._processes:
            self._launch(node)
        if 2 * len(self._processes) > len(self.urls):
            self.wait_until_ready()

    def log(self, node: int = 0) -> str:
        """All that the node has logged."""
        return self._log_of(self._checked(node)).read_text(errors="replace")

    def wait_until_ready(self) -> None:
        """Raises `RuntimeError`, with the end of its log, if a node ends or does not serve in time."""
        deadline = time.monotonic() + START_S
        for node in self._processes:
            while failure := _why_not_ready(self.urls[node]):
                ended = [it for it, process in self._processes.items() if process.poll() is not None]
                if ended or time.monotonic() > deadline:
                    cause, culprit = "has ended" if ended else f"is not ready ({failure})", [*ended, node][0]
                    raise RuntimeError(f"node {culprit} {cause}:\n{self.log(culprit)[-LOG_TAIL_LENGTH:]}")
                time.sleep(POLL_S)

    def _launch(self, node: int) -> None:
        # The application's own settings, such as a token, are not for these nodes.
        environment = {name: text for name, text in os.environ.items() if not name.startswith("KVSTORE_")}
        with self._log_of(node).open("ab") as log:
            self._processes[node] = subprocess.Popen(
                node_command(self._flags[node], ("-c", _ENTRY)),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,  # Ctrl-C in a debugger is not for them either.
            )

    def _log_of(self, node: int) -> Path:
        return self._folder / f"{node}.log"

    def _checked(self, node: int) -> int:
        if node not in range(len(self.urls)):
            raise IndexError(f"there is no node {node!r}; they are 0 to {len(self.urls) - 1}")
        return node


@contextmanager
def cluster(nodes: int = 1, **flags: object) -> Iterator[Cluster]:
    """An empty store for a `with` block. Keywords are flags of `kvstore node`, such as `max_value="8MiB"`."""
    given = {
        name.replace("_", "-"): "" if it is True else str(it) for name, it in flags.items() if it is not False
    }
    with ExitStack() as stack:
        running = Cluster(nodes, given, stack)
        running.wait_until_ready()
        yield running


def _why_not_ready(url: str) -> Error | None:
    try:
        with Client(url, timeout=1, retry_for=0, route=False) as client:
            client.check_ready()
    except Error as error:
        return error
    return None
