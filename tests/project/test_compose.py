"""docker-compose.yml on a real engine, with a project name and ports of its own.

COMPOSE names the Compose command, if it is not `docker compose`. BASE_IMAGE replaces the Python image.
"""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.chaos.audit import audit
from tests.chaos.load import Load
from tests.support.memcached import Wire
from tests.support.processes import free_port, wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
COMPOSE = shlex.split(os.environ.get("COMPOSE", "docker compose"))
FOUNDERS = [f"n{number}" for number in range(1, 7)]
SETTLE_S = 120


class Project:
    def __init__(self):
        ports = {name: free_port() for name in [*FOUNDERS, "n7"]}
        self.name = f"kvstore-test-{ports['n1']}"
        self.urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
        self._variables = {f"{name.upper()}_PORT": str(port) for name, port in ports.items()}
        self.memcached_ports = {name: free_port() for name in ports}
        self._variables |= {
            f"{name.upper()}_MEMCACHED_PORT": str(at) for name, at in self.memcached_ports.items()
        }
        self._variables["COMPOSE_PROJECT_NAME"] = self.name

    def run(self, *command):
        environment = os.environ | self._variables
        result = subprocess.run(
            command, cwd=ROOT, env=environment, input="", capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def compose(self, *arguments):
        return self.run(*COMPOSE, *arguments)

    def kvstore(self, *arguments):
        return self.compose("exec", "-T", "n1", "kvstore", *arguments)

    def container(self, name):
        return self.compose("ps", "--quiet", name).strip()

    def request(self, method, path):
        return httpx.request(method, self.urls["n1"] + path, trust_env=False, timeout=15)

    def status(self):
        return self.request("GET", "/v1/status").raise_for_status().json()

    def wait_down(self, name):
        def down():
            return any(m["name"] == name and m["health"] == "down" for m in self.status()["members"])

        wait_until(down, what=f"{name} to be down")

    def wait_settled(self, members):
        def settled():
            status = self.status()
            seen = [(member["name"], member["health"]) for member in status["members"]]
            return status["settled"] and seen == [(name, "up") for name in members]

        wait_until(settled, SETTLE_S, f"{members} to settle")


@pytest.fixture(scope="module")
def project(missing):
    for probe in (["docker", "info"], [*COMPOSE, "version"]):
        if not shutil.which(probe[0]) or subprocess.run(probe, capture_output=True).returncode:
            missing(f"`{shlex.join(probe)}` does not work here")
    project = Project()
    try:
        project.compose("up", "--detach")
        project.kvstore("wait", "--nodes", "6", "--timeout", f"{SETTLE_S}s")
        yield project
    finally:
        print(project.compose("--profile", "extra", "logs", "--tail", "40"))
        project.compose("--profile", "extra", "down", "--volumes", "--rmi", "all", "--timeout", "0")


def test_nodes_are_confined_and_keep_strangers_out(project):
    def healthy():
        (details,) = json.loads(project.run("docker", "inspect", project.container("n1")))
        return details["State"]["Health"]["Status"] == "healthy" and details

    details = wait_until(healthy, 60, "the health check")
    assert [port["HostIp"] for port in details["NetworkSettings"]["Ports"]["7001/tcp"]] == ["127.0.0.1"]
    assert project.compose("exec", "-T", "n1", "id", "-u").strip() != "0"
    assert project.request("POST", "/v1/admin/repair").status_code == 401
    secret = project.compose("exec", "-T", "n1", "cat", "/secrets/cluster").strip()
    assert len(secret) == 64
    assert secret not in json.dumps(details) + project.compose("logs")


def test_nothing_is_lost_through_faults_ring_changes_and_a_restart(project):
    cluster_id, network = project.status()["cluster_id"], f"{project.name}_default"
    members = ["n1", "n2", "n3", "n5", "n6", "n7"]
    with Load([project.urls[name] for name in FOUNDERS]) as load:
        load.wait_for_answers(20)
        for fault, remedy, name in (("kill", "start", "n2"), ("pause", "unpause", "n3")):
            project.compose(fault, name)
            project.wait_down(name)
            project.compose(remedy, name)
            project.wait_settled(FOUNDERS)

        cut_off = project.container("n5")
        project.run("docker", "network", "disconnect", network, cut_off)
        project.wait_down("n5")
        project.run("docker", "network", "connect", "--alias", "n5", network, cut_off)
        project.wait_settled(FOUNDERS)

        project.compose("up", "--detach", "n7")
        project.wait_settled([*FOUNDERS, "n7"])
        load.steer([project.urls[name] for name in members])
        project.kvstore("leave", "n4", "--yes")
        project.wait_settled(members)

        epoch = project.status()["epoch"]
        project.compose("rm", "--stop", "--force", "n6")
        project.run("docker", "volume", "rm", f"{project.name}_n6")
        project.compose("up", "--detach", "n6")
        project.wait_settled(members)
        assert project.status()["epoch"] > epoch
        load.wait_for_answers(20)

    assert "Traceback" not in project.compose("--profile", "extra", "logs")
    project.compose("--profile", "extra", "down")
    project.compose("--profile", "extra", "up", "--detach")
    project.wait_settled(members)
    assert project.status()["cluster_id"] == cluster_id
    assert audit(load, {name: project.urls[name] for name in members}) == []


def test_the_nodes_speak_memcached(project):
    with Wire(project.memcached_ports["n2"]) as wire:
        assert wire.text(b"set k 0 5 1\r\nv\r\nmg k v\r\n") == b"STORED\r\nVA 1\r\nv\r\n"


def test_a_pipe_imports_inside_a_container(project):
    command = "printf 'key,value\\npiped,1\\n' | kvstore import - --format csv"
    assert "imported 1 key(s)" in project.compose("exec", "-T", "n1", "sh", "-c", command)
