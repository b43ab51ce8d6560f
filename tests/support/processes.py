"""Real node processes on loopback, for tests and benchmarks."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from random import SystemRandom

import httpx

KVSTORE = [sys.executable, "-m", "kvstore"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("KVSTORE_")}
# Compiling the source and loading the system's authorities would take half of each start.
ENVIRONMENT |= {"PYTHONDONTWRITEBYTECODE": "", "SSL_CERT_FILE": os.devnull}

# Each of pytest's workers has its own range, since a port that is found free is only taken later.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 11
_PORTS = range(10_000 + 2000 * _WORKER, 11_900 + 2000 * _WORKER)

# The clusters in tests/data call their old ports at first, which would stop a lone node that had one.
_ports_given = {10003, 10349, 10931, 26564, 27029, 27773}


def free_port(count=1):
    """The first of `count` free ports, below the range from which outgoing connections take theirs."""
    while True:
        first = SystemRandom().choice(_PORTS)
        ports = set(range(first, first + count))
        if not ports & _ports_given and all(map(_is_free, ports)):
            _ports_given.update(ports)
            return first


def _is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def wait_until(condition, timeout_s=30, what=None):
    """Poll until `condition` gives something true, and return that. A failed connection counts as false."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            if result := condition():
                return result
        except httpx.TransportError as error:
            result = error
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}: {result!r}"
        time.sleep(0.05)


def kvstore(*arguments, stdin=b"", env=None, timeout_s=120):
    """Run the command line to its end."""
    command = [*KVSTORE, *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, env=ENVIRONMENT | (env or {}), timeout=timeout_s
    )


def launcher(preparation):
    """A command line that first runs this code."""
    return [sys.executable, "-c", f"{preparation}\nfrom kvstore.cli import main\nmain()"]


def tls_flags(directory, issuer, trusted, host="127.0.0.1"):
    directory.mkdir()
    certificate = issuer.issue_cert(host)
    files = {
        "cert": certificate.cert_chain_pems[0],
        "key": certificate.private_key_pem,
        "ca": trusted.cert_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(directory / name)
    return [part for name in files for part in (f"--tls-{name}", directory / name)]


class NodeProcess:
    def __init__(
        self, root, name, zone, flags=(), *, command=KVSTORE, scheme="http", memcached=False, **client_options
    ):
        self.name, self.zone, self.flags, self.command = name, zone, list(flags), command
        self.directory = Path(root) / name
        self.log_path = Path(root) / f"{name}.log"
        self.address = f"127.0.0.1:{free_port()}"
        self.memcached_port = free_port() if memcached else None
        self.scheme = scheme
        self.join = []
        self.process = None
        self.http = httpx.Client(
            base_url=self.url, trust_env=False, timeout=15, **{"verify": False, **client_options}
        )

    @property
    def url(self):
        return f"{self.scheme}://{self.address}"

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def start(self, *flags, bare=False):
        """With `bare`, pass only the data directory and `flags`."""
        own = ["--name", self.name, "--zone", self.zone, "--listen", self.address, *self.flags]
        if self.memcached_port:
            own += ["--memcached-listen", f"127.0.0.1:{self.memcached_port}"]
        if self.join:
            own += ["--join", ",".join(self.join)]
        arguments = ["node", "--data-dir", self.directory, *([] if bare else own), *flags]
        self.http.base_url = self.url
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.command, *map(str, arguments)], stdout=log, stderr=log, env=ENVIRONMENT
            )
        return self

    def wait_ready(self):
        def ready():
            assert self.running, self.log()
            return self.http.get("/readyz").is_success

        wait_until(ready, what=f"{self.name} to be ready")
        return self

    def kill(self):
        if self.running:
            self.process.kill()
            self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(8)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def reload(self):
        def reloads():
            return len(re.findall("reloaded|the reload changed nothing", self.log()))

        before = reloads()
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: reloads() > before, what=f"{self.name} to reload")

    def warnings(self):
        return {(warning["code"], warning["member"]) for warning in self.status()["warning_details"]}

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def empty(self):
        shutil.rmtree(self.directory)

    def log(self):
        return self.log_path.read_text()

    def status(self):
        return self.http.get("/v1/status").raise_for_status().json()

    def member(self, name):
        return next(member for member in self.status()["members"] if member["name"] == name)

    def metric(self, sample):
        """The value of a sample, named as in /metrics with any labels; 0 if it is absent."""
        lines = self.http.get("/metrics").raise_for_status().text.splitlines()
        return next((float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"{sample} ")), 0.0)

    def admin(self, command, **body):
        return self.http.post(f"/v1/admin/{command}", json=body)


class Cluster:
    """Nodes n1, n2, ... in zones a, b, c, a, ... As a context manager, it is settled on entry."""

    def __init__(self, root, size=3, flags=(), **node_options):
        Path(root).mkdir(exist_ok=True)
        self.root, self._flags, self._node_options = root, flags, node_options
        self.nodes = []
        for _ in range(size):
            self.new_node()
        for node in self.nodes:
            node.join = [founder.address for founder in self.nodes]

    def __enter__(self):
        try:
            for node in self.nodes:
                node.start()
            self.wait_settled()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, error_type, *_):
        self.close()
        logs = {node.name: node.log() for node in self.nodes if node.process}
        if error_type:
            print(*(f"--- {name}\n{log[-3000:]}" for name, log in logs.items()), sep="\n")
        else:
            assert not [log for log in logs.values() if "Traceback" in log]

    def __getitem__(self, index):
        return self.nodes[index]

    def named(self, name):
        return next(node for node in reversed(self.nodes) if node.name == name)

    def new_node(self, *flags, name=None, zone=None):
        """A node that will join through the running ones when it is started."""
        index = len(self.nodes)
        name, zone = name or f"n{index + 1}", zone or "abc"[index % 3]
        node = NodeProcess(self.root, name, zone, [*self._flags, *flags], **self._node_options)
        node.join = [other.address for other in self.nodes if other.running]
        self.nodes.append(node)
        return node

    def owners(self, key, via=None):
        located = (via or self.nodes[0]).http.get(f"/v1/locate/{key}").raise_for_status().json()
        return [self.named(owner["name"]) for owner in located["owners"]]

    def wait_settled(self, nodes=None, timeout_s=60):
        """Until these nodes (by default, the running ones) are the members, and all agree on that."""
        nodes = nodes or [node for node in self.nodes if node.running]
        expected = sorted((node.name, "up") for node in nodes)

        def settled(node):
            assert node.running, node.log()
            status = node.status()
            return (
                status["settled"] and sorted((m["name"], m["health"]) for m in status["members"]) == expected
            )

        wait_until(lambda: all(map(settled, nodes)), timeout_s, "the cluster to settle")

    def close(self):
        for node in self.nodes:
            node.kill()
            node.http.close()


@contextmanager
def dev_cluster(command, directory, port, *flags):
    """Gives the supervisor and its nodes' pids, once it says that they are ready."""
    log = directory / "dev.log"
    with log.open("w") as output:
        supervisor = subprocess.Popen(
            [*command, "dev", *map(str, ["--port", port, *flags])],
            cwd=directory,
            env=ENVIRONMENT,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        wait_until(lambda: "ready: curl" in log.read_text() or supervisor.poll() is not None, 90)
        assert supervisor.poll() is None, log.read_text()
        yield supervisor, list(map(int, re.findall(r" pid (\d+)", log.read_text())))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(supervisor.pid, signal.SIGKILL)
        supervisor.wait()


def connect(node):
    """A bare socket, for what an HTTP library would refuse to send."""
    host, port = node.address.split(":")
    return socket.create_connection((host, int(port)), 15)


def request_head(method, target, *headers):
    return "\r\n".join([f"{method} {target} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode("latin-1")


def memory_bytes(node, field="VmRSS"):
    """What the process has resident. Linux only."""
    lines = Path(f"/proc/{node.process.pid}/status").read_text().splitlines()
    return int(dict(line.split(":", 1) for line in lines)[field].split()[0]) << 10


def peak_memory_bytes(node):
    return memory_bytes(node, "VmHWM")


def unsent_bytes(node):
    """What the kernel has queued on the connections that the node accepted. Linux only."""
    port = int(node.address.rpartition(":")[2])
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return sum(int(row[4].partition(":")[0], 16) for row in sockets if row[1].endswith(f":{port:04X}"))


@contextmanager
def repeating(*steps):
    """Runs each step again and again, in a thread of its own, with the number of its turn. None may fail."""
    ending = threading.Event()

    def repeat(step):
        turns = 0
        while not ending.wait(0.005):
            step(turns)
            turns += 1
        return turns

    with ThreadPoolExecutor(len(steps)) as pool:
        running, turns = [pool.submit(repeat, step) for step in steps], []
        try:
            yield turns
        finally:
            ending.set()
        turns += [each.result() for each in running]
        assert all(turns)
