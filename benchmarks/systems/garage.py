"""Garage's K2V, with synced metadata. Requests are signed beforehand, and wrk replays them."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from itertools import count

import httpx
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from benchmarks.datasets import key_name
from benchmarks.load import System
from benchmarks.machine import ENVIRONMENT, BenchmarkError, scratch, server
from benchmarks.systems.nodes import filling
from tests.support.processes import free_port, wait_until

BUCKET = "bench"
CONFIG = """
metadata_dir = "{directory}/meta"
data_dir = "{directory}/data"
db_engine = "lmdb"
metadata_fsync = true
replication_factor = 3
rpc_bind_addr = "127.0.0.1:{rpc_port}"
rpc_public_addr = "127.0.0.1:{rpc_port}"
rpc_secret = "{secret}"
[s3_api]
s3_region = "garage"
[k2v_api]
api_bind_addr = "127.0.0.1:{port}"
"""


class Garage(System):
    dialect = "signed"

    def __init__(self, directory, ports, pids, credentials):
        super().__init__(directory, ports, pids)
        self._signer = SigV4Auth(credentials, "k2v", "garage")
        self._new_keys = (f"p{index:015d}" for index in count())
        self._puts_per_s_max = 500  # For each thread. Doubled whenever it proves too few.

    def fill(self, keys, value_bytes):
        for batch in filling(keys, value_bytes, 100):
            body = json.dumps([{"pk": key, "sk": "v", "ct": None, "v": value} for key, value in batch])
            self._request("POST", f"/{BUCKET}", body).raise_for_status()

    def ready(self):
        return self._request("GET", f"/{BUCKET}").is_success

    def measure(self, workload, seconds):
        while True:
            for thread in range(self.threads(workload)):
                (self.directory / f"signed.{thread}").write_text("".join(self._heads(workload, seconds)))
            with self.loaded(workload, seconds) as run:
                result = run.finish()
            # A repeated PUT adds a sibling, which would be unfair to Garage.
            if workload.reads or not run.reused_signatures or result["errors"]:
                return result
            self._puts_per_s_max *= 2

    def _heads(self, workload, seconds):
        if workload.reads:
            method, extra, keys = (
                "GET",
                "Accept: application/octet-stream",
                map(key_name, range(workload.keys)),
            )
        else:
            method, extra = "PUT", f"Content-Length: {workload.value_bytes}"
            keys = (next(self._new_keys) for _ in range(self._puts_per_s_max * seconds))
        for key in keys:
            target = f"/{BUCKET}/{key}?sort_key=v"
            headers = [f"{name}: {value}" for name, value in self._signed(method, target).items()]
            yield "\r\n".join([f"{method} {target} HTTP/1.1", *headers, extra, "", ""])

    def _signed(self, method, target):
        """Every node gets the same Host header, so that one signature suits all."""
        headers = {"Host": "127.0.0.1", "X-Amz-Content-SHA256": "UNSIGNED-PAYLOAD"}
        request = AWSRequest(method, f"http://127.0.0.1{target}", headers)
        self._signer.add_auth(request)
        return dict(request.headers)

    def _request(self, method, target, body=None):
        url, headers = f"http://127.0.0.1:{self.ports[0]}{target}", self._signed(method, target)
        return httpx.request(method, url, headers=headers, content=body, trust_env=False, timeout=60)


@contextmanager
def garage():
    secret, ports = secrets.token_hex(32), [free_port() for _ in range(3)]
    with scratch() as root, ExitStack() as stack:
        configs, pids = [root / f"{port}.toml" for port in ports], []
        for port, config in zip(ports, configs, strict=True):
            config.write_text(
                CONFIG.format(directory=root / str(port), port=port, rpc_port=free_port(), secret=secret)
            )
            pids.append(
                stack.enter_context(server(["garage", "-c", config, "server"], root / f"{port}.log")).pid
            )
        system = Garage(root, ports, pids, _set_up(configs))
        wait_until(system.ready, what="Garage to serve its bucket")
        yield system


def _set_up(configs):
    first = configs[0]
    for config in configs:
        wait_until(lambda config=config: not _run(config, "status").returncode, what="Garage to start")
    nodes = [_command(config, "node", "id", "-q").strip() for config in configs]
    for node in nodes[1:]:
        _command(first, "node", "connect", node)
    for node, zone in zip(nodes, "abc", strict=True):
        _command(first, "layout", "assign", "-z", zone, "-c", "10G", node.partition("@")[0])
    _command(first, "layout", "apply", "--version", "1")
    credentials = Credentials(f"GK{secrets.token_hex(12)}", secrets.token_hex(32))
    _command(first, "key", "import", "--yes", credentials.access_key, credentials.secret_key)
    _command(first, "bucket", "create", BUCKET)
    _command(first, "bucket", "allow", "--read", "--write", BUCKET, "--key", credentials.access_key)
    return credentials


def _run(config, *arguments):
    command = ["garage", "-c", config, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=60)


def _command(config, *arguments):
    if (done := _run(config, *arguments)).returncode:
        raise BenchmarkError(f"garage {' '.join(arguments[:2])} failed: {done.stderr}")
    return done.stdout
