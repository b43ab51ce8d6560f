"""The Helm chart on a real API server and controllers. Its pods run as Docker containers.

BASE_IMAGE replaces the Python image.
"""

import base64
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import trustme

from tests.support.kubernetes import BIN, IN_NAMESPACE, NAMESPACE, PROGRAMS, Kubelet, control_plane, docker
from tests.support.processes import repeating, wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/kvstore"
MONITORS = {
    "metadata": {"name": "podmonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "PodMonitor", "plural": "podmonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                },
            }
        ],
    },
}


@pytest.fixture(scope="module", autouse=True)
def programs(missing):
    if lacking := [program for program in PROGRAMS if not (BIN / program).exists()]:
        missing(f"needs {', '.join(lacking)} in KUBERNETES_BIN")


@pytest.fixture(scope="module")
def plane(tmp_path_factory, missing):
    if os.geteuid() or not shutil.which("docker") or docker("info", check=False).returncode:
        missing("needs root and a Docker engine")
    base = ["--build-arg", "BASE_IMAGE"] * ("BASE_IMAGE" in os.environ)
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as running:
        docker(
            "build", "--file", ROOT / "deploy/Dockerfile", "--tag", f"{running.network}:0.3.0", *base, ROOT
        )
        running.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", MONITORS)
        try:
            yield running
        finally:
            docker("rmi", "--force", "--no-prune", f"{running.network}:0.3.0")


@pytest.fixture(scope="module")
def kubelet(plane):
    with Kubelet(plane, ["east", "west", None]).running() as running:
        yield running
    print(*(f"--- {name}\n{log[-2000:]}" for name, log in running.logs.items()), sep="\n")
    assert not any("Traceback" in log for log in running.logs.values())


class Release:
    def __init__(self, plane, kubelet, name, scheme="http"):
        self._plane, self._kubelet, self.name, self._scheme = plane, kubelet, name, scheme
        self._values = {"image.repository": plane.network}
        self.http = httpx.Client(verify=False, trust_env=False, timeout=15)

    def upgrade(self, **values):
        """Helm's own result. Its values stay for the next time, if it succeeds."""
        values = self._values | {name.replace("_", "."): value for name, value in values.items()}
        settings = [f"--set={name}={value}" for name, value in values.items()]
        done = self._plane.helm("upgrade", "--install", self.name, CHART, *settings)
        assert "would violate" not in done.stderr
        if not done.returncode:
            self._values = values
            self.http.headers["Authorization"] = f"Bearer {self.secret['token'].decode()}"
        return done

    def apply(self, members, **values):
        done = self.upgrade(**values)
        assert done.returncode == 0, (done.stderr, self._kubelet.logs)
        wait_until(lambda: self._has_rolled_out() and self._has_settled(members), 240, f"{values} to settle")

    @property
    def secret(self):
        return self._plane.secret(self.name)

    def url(self, turn=0):
        """Of a pod that is ready, as the service would choose."""
        ips = [ip for pod, ip in sorted(self._kubelet.ips.items()) if pod.startswith(self.name)]
        return f"{self._scheme}://{ips[turn % len(ips)]}:7001"

    def members(self):
        return self.http.get(f"{self.url()}/v1/status").raise_for_status().json()["members"]

    def _has_rolled_out(self):
        self._kubelet.check()
        now = self._plane.get(f"/apis/apps/v1/namespaces/{NAMESPACE}/statefulsets/{self.name}")
        counts = {now["status"].get(it) for it in ("replicas", "updatedReplicas", "readyReplicas")}
        is_current = now["status"].get("observedGeneration") == now["metadata"]["generation"]
        return is_current and counts == {now["spec"]["replicas"]}

    def _has_settled(self, members):
        status = self.http.get(f"{self.url()}/v1/status").raise_for_status().json()
        return status["settled"] and [it["health"] for it in status["members"]] == ["up"] * members


@contextmanager
def released(*arguments):
    release = Release(*arguments)
    with release.http:
        yield release


@pytest.mark.parametrize(
    "values", [[], ["--set=tls.secretName=tls,monitor.enabled=true,processes=4,zoneLabel="]]
)
def test_the_chart_passes_lint(tmp_path, values):
    subprocess.run([BIN / "helm", "lint", "--strict", CHART, *values], env={"HOME": tmp_path}, check=True)


def test_nothing_is_lost_through_an_install_an_upgrade_growing_and_shrinking(plane, kubelet):
    with released(plane, kubelet, "kvstore") as release:
        release.apply(3, minReadySeconds=1, flags_drain="1s", flags_vnodes=16)
        secret = release.secret
        assert [it["zone"] for it in release.members()] == ["east", "west", "node2"]
        assert httpx.get(f"{release.url()}/v1/kv/k", trust_env=False).status_code == 401
        assert release.http.post(f"{release.url()}/v1/admin/repair").status_code == 403
        metrics = {"Authorization": f"Bearer {secret['metrics-token'].decode()}"}
        assert release.http.get(f"{release.url()}/metrics", headers=metrics).is_success
        written = []

        def write(turn):
            """A pod that has been drained says that it is not ready, and a client then tries another."""
            for other in range(5):
                answer = release.http.put(f"{release.url(turn + other)}/v1/kv/{turn}", content=b"%d" % turn)
                if answer.is_success or answer.json()["code"] != "not_ready":
                    break
            written.append(answer.raise_for_status() and turn)

        with repeating(write):
            release.apply(6, processes=2)
            assert (
                kubelet.starts[-3:] == ["kvstore-2", "kvstore-1", "kvstore-0"] and kubelet.most_unready == 1
            )
            release.apply(8, replicas=4)
            release.apply(6, replicas=3)
            assert [name for name in kubelet.starts[-3:] if "drain" not in name] == ["kvstore-3"]
            assert release.upgrade(replicas=2).returncode
            assert "only 2 host(s)" in "".join(kubelet.logs.values())
        assert len(kubelet.ips) == 3 and release.secret == secret
        assert len(plane.get(f"{IN_NAMESPACE}/persistentvolumeclaims")["items"]) == 4
        for first in range(0, len(written), 500):
            ops = [{"op": "get", "key": str(turn), "r": "all"} for turn in written[first:][:500]]
            results = release.http.post(f"{release.url()}/v1/batch", json={"ops": ops}).json()["results"]
            assert [base64.b64decode(it["value"]).decode() for it in results] == [it["key"] for it in ops]
        budget = f"/apis/policy/v1/namespaces/{NAMESPACE}/poddisruptionbudgets/kvstore"
        wait_until(lambda: plane.get(budget)["status"]["disruptionsAllowed"] == 1)
        assert plane.helm("uninstall", "kvstore").returncode == 0
        wait_until(lambda: not kubelet.ips)


def test_the_chart_runs_with_tls_and_a_monitor(plane, kubelet):
    authority, peers = trustme.CA(), f"kvstore-tls-peers.{NAMESPACE}.svc.cluster.local"
    certificate = authority.issue_cert(peers, f"*.{peers}")
    files = {
        "tls.crt": certificate.cert_chain_pems[0],
        "tls.key": certificate.private_key_pem,
        "ca.crt": authority.cert_pem,
    }
    texts = {name: pem.bytes().decode() for name, pem in files.items()}
    plane.create(f"{IN_NAMESPACE}/secrets", {"metadata": {"name": "tls"}, "stringData": texts})
    with released(plane, kubelet, "kvstore-tls", "https") as release:
        release.apply(
            4, replicas=2, processes=2, flags_vnodes=16, tls_secretName="tls", monitor_enabled="true"
        )
        release.http.put(f"{release.url()}/v1/kv/k", content=b"v").raise_for_status()
        assert release.upgrade(processes=1).returncode
        assert "processes cannot be lowered" in "".join(kubelet.logs.values())
        monitor = plane.get(f"/apis/monitoring.coreos.com/v1/namespaces/{NAMESPACE}/podmonitors/kvstore-tls")
        assert [it["port"] for it in monitor["spec"]["podMetricsEndpoints"]] == ["member-1", "member-2"]
