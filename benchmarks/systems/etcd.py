"""etcd, through its HTTP gateway and through gRPC."""

import base64
import re
import statistics
import subprocess
from contextlib import ExitStack, contextmanager
from random import Random

import httpx

from benchmarks.datasets import key_name
from benchmarks.load import System, figures
from benchmarks.machine import BenchmarkError, cpu_s, cpu_s_once_quiet, path_of, running, scratch, server
from benchmarks.systems.nodes import filling
from tests.support.processes import free_port, wait_until

GRANTED = r'grpc_server_handled_total{grpc_code="OK".*grpc_service="etcdserverpb.KV".*}'


class Gateway(System):
    dialect = "etcd"

    def fill(self, keys, value_bytes):
        """A read of an absent key also answers 200, so the keys are counted."""
        with httpx.Client(base_url=f"http://127.0.0.1:{self.ports[0]}", trust_env=False, timeout=30) as http:
            for batch in filling(keys, value_bytes, 128):
                puts = [{"requestPut": {"key": key, "value": value}} for key, value in batch]
                http.post("/v3/kv/txn", json={"success": puts}).raise_for_status()
            # In base64, "k" sorts before "l".
            query = {"key": "kAAA", "range_end": "lAAA", "count_only": True}
            if (held := int(http.post("/v3/kv/range", json=query).json().get("count", 0))) < keys:
                raise BenchmarkError(f"etcd holds {held} keys, not {keys}")


class Grpc:
    """h2load can only repeat one request, so this reads or overwrites a single key."""

    def __init__(self, gateway):
        self._gateway = gateway

    def fill(self, _keys, value_bytes):
        self._gateway.fill(1, value_bytes)

    def measure(self, workload, seconds):
        directory, pids = self._gateway.directory, self._gateway.pids
        ports = self._gateway.ports[: workload.connections]
        message = _field(1, base64.b64decode(key_name(0)))
        if not workload.reads:
            message += _field(2, Random(0).randbytes(workload.value_bytes))
        (directory / "grpc").write_bytes(b"\0" + len(message).to_bytes(4) + message)
        granted_before, cpu_before_s = self._granted(), cpu_s(pids)
        with ExitStack() as stack:
            clients = [
                stack.enter_context(self._client(port, workload, len(ports), seconds)) for port in ports
            ]
            outputs = [client.communicate(timeout=seconds + 60)[0] for client in clients]
        used_s = cpu_s_once_quiet(pids) - cpu_before_s
        latencies_us = []
        for port in ports:
            log = directory / f"grpc.{port}"
            latencies_us += [int(line.split()[2]) for line in log.read_text().splitlines()]
            log.unlink()
        if len(latencies_us) < 2:
            raise BenchmarkError(f"h2load got no answers: {outputs[0]}")
        counts = [re.search(r"(\d+) succeeded, (\d+) failed", output).groups() for output in outputs]
        answered, lost = (sum(map(int, column)) for column in zip(*counts, strict=True))
        succeeded = min(answered, self._granted() - granted_before)
        percentiles = statistics.quantiles(latencies_us, n=100)
        return figures(
            succeeded=succeeded,
            errors=answered - succeeded + lost,
            seconds=seconds,
            used_s=used_s,
            p50_us=percentiles[49],
            p99_us=percentiles[98],
        )

    def _client(self, port, workload, clients, seconds):
        directory = self._gateway.directory
        command = [
            *("h2load", "-c", workload.connections // clients, "-m", 1, "-D", seconds),
            *("-H", "content-type: application/grpc", "-H", "te: trailers", "-d", directory / "grpc"),
            f"--log-file={directory}/grpc.{port}",
            f"http://127.0.0.1:{port}/etcdserverpb.KV/{'Range' if workload.reads else 'Put'}",
        ]
        return running(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def _granted(self):
        """gRPC reports failures in trailers, which h2load does not read, so etcd's own count is used."""
        return sum(_metric_sum(port, GRANTED) for port in self._gateway.ports)


def _field(number, data):
    """A protobuf field of bytes."""
    head, length = bytearray([number << 3 | 2]), len(data)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + data


@contextmanager
def etcd(size=3):
    ports = [free_port() for _ in range(size)]
    peers = {f"e{index}": f"http://127.0.0.1:{free_port()}" for index in range(size)}
    with scratch() as root, ExitStack() as stack:
        pids = []
        for port, (name, peer_url) in zip(ports, peers.items(), strict=True):
            url = f"http://127.0.0.1:{port}"
            command = [
                *(path_of("etcd"), "--name", name, "--data-dir", root / name),
                *("--quota-backend-bytes", 8 << 30),
                *("--listen-client-urls", url, "--advertise-client-urls", url),
                *("--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url),
                *("--initial-cluster", ",".join(map("=".join, peers.items()))),
            ]
            pids.append(stack.enter_context(server(command, root / f"{name}.log")).pid)
        wait_until(lambda: all(map(_healthy, ports)), what="etcd to elect a leader")
        # A single connection goes to the first port, and a follower would add a hop.
        ports.sort(key=lambda port: not _metric_sum(port, "etcd_server_is_leader"))
        yield Gateway(root, ports, pids)


def _metric_sum(port, pattern):
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).raise_for_status().text
    return round(sum(map(float, re.findall(rf"^{pattern} (\S+)$", text, re.MULTILINE))))


def _healthy(port):
    return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
