"""A real API server and controllers, and a stand-in for the kubelet that runs their pods in Docker.

KUBERNETES_BIN names a folder with etcd, kube-apiserver, kube-controller-manager and helm.
"""

import base64
import json
import os
import re
import secrets
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import trustme

from tests.support.processes import free_port, wait_until

BIN = Path(os.environ.get("KUBERNETES_BIN", "/usr/local/bin"))
PROGRAMS = ["etcd", "kube-apiserver", "kube-controller-manager", "helm"]
NAMESPACE = "shop"
CONTROLLERS = (
    "statefulset,job,serviceaccount,root-ca-cert-publisher,garbagecollector,disruption,pvc-protection"
)
MERGE = {"Content-Type": "application/merge-patch+json"}
IN_NAMESPACE = f"/api/v1/namespaces/{NAMESPACE}"


def docker(*arguments, check=True):
    done = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True, timeout=600)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


class ControlPlane:
    """It listens on the gateway of a Docker network of its own, so that pods reach it."""

    def __init__(self, root, stack):
        self.root, self._stack, self.port = root, stack, free_port()
        self.network = f"kvstore-test-{self.port}"
        docker("network", "create", "--internal", self.network)
        stack.callback(docker, "network", "rm", self.network)
        self.ip = json.loads(docker("network", "inspect", self.network).stdout)[0]["IPAM"]["Config"][0][
            "Gateway"
        ]
        token, url = secrets.token_hex(), f"https://{self.ip}:{self.port}"
        self._write_credentials(token, url)
        self.api = stack.enter_context(
            httpx.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {token}"},
                verify=False,
                trust_env=False,
                timeout=30,
            )
        )
        self._start_programs()
        restricted = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.create("/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": restricted}})

    def create(self, path, thing):
        answer = self.api.post(path, json=thing)
        assert answer.is_success, answer.text
        return answer.json()

    def get(self, path):
        return self.api.get(path).raise_for_status().json()

    def secret(self, name):
        return {
            key: base64.b64decode(it)
            for key, it in self.get(f"{IN_NAMESPACE}/secrets/{name}")["data"].items()
        }

    def helm(self, *arguments):
        variables = {"HOME": str(self.root), "KUBECONFIG": str(self.root / "kubeconfig")}
        command = [BIN / "helm", "--namespace", NAMESPACE, *map(str, arguments)]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=400)

    def _write_credentials(self, token, url):
        authority = trustme.CA(key_type=trustme.KeyType.RSA)
        certificate = authority.issue_cert(self.ip, key_type=trustme.KeyType.RSA)
        authority.cert_pem.write_to_path(self.root / "ca")
        certificate.cert_chain_pems[0].write_to_path(self.root / "cert")
        certificate.private_key_pem.write_to_path(self.root / "key")
        (self.root / "tokens").write_text(f"{token},admin,1,system:masters\n")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "it", "cluster": {"server": url, "certificate-authority": "ca"}}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        (self.root / "kubeconfig").write_text(json.dumps(config))
        (self.root / "kubeconfig").chmod(0o600)

    def _start_programs(self):
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        listening = f"--listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer}"
        self._start("etcd", f"--data-dir=etcd {listening}")
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd} --bind-address={self.ip} --advertise-address={self.ip} "
            f"--secure-port={self.port} --tls-cert-file=cert --tls-private-key-file=key "
            "--token-auth-file=tokens --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/24 "
            "--service-account-key-file=key --service-account-signing-key-file=key "
            "--service-account-issuer=https://kubernetes.default.svc",
        )
        wait_until(lambda: self.api.get("/readyz").is_success, 180, "the API server")
        self._start(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig --root-ca-file=ca --leader-elect=false --secure-port=0 "
            f"--controllers={CONTROLLERS}",
        )

    def _start(self, program, flags):
        with (self.root / f"{program}.log").open("w") as log:
            process = subprocess.Popen(
                [BIN / program, *flags.split()], cwd=self.root, env={}, stdout=log, stderr=log
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)


class Kubelet:
    """Puts each pod on a node, runs its containers and probes, and reports what became of them."""

    def __init__(self, plane, zones):
        """`zones` has the label of each node, or None."""
        self._plane, self._nodes = plane, [f"node{number}" for number, _ in enumerate(zones)]
        for node, zone in zip(self._nodes, zones, strict=True):
            labels = {"topology.kubernetes.io/zone": zone} if zone else {}
            plane.create("/api/v1/nodes", {"metadata": {"name": node, "labels": labels}})
        self.ips, self.logs, self.starts = (
            {},
            {},
            [],
        )  # By pod; and the names of pods, in the order of starting.
        self.most_unready = 0  # Of the pods that have been ready, at one time.
        self._unready, self._lives, self._is_over = set(), {}, threading.Event()

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(32) as pool:
            watching = pool.submit(self._watch, pool)
            try:
                yield self
            finally:
                self._is_over.set()
        for life in [watching, *self._lives.values()]:
            life.result()

    def check(self):
        for life in list(self._lives.values()):
            if life.done():
                life.result()

    def _watch(self, pool):
        while not self._is_over.wait(0.2):
            for pod in self._plane.get(f"{IN_NAMESPACE}/pods")["items"]:
                if (uid := pod["metadata"]["uid"]) not in self._lives:
                    self._lives[uid] = pool.submit(self._run, pod)

    def _run(self, pod):
        name, spec, api = pod["metadata"]["name"], pod["spec"], self._plane.api
        path, container = f"{IN_NAMESPACE}/pods/{name}", f"{self._plane.network}-{pod['metadata']['uid']}"
        ordinal = int(pod["metadata"]["labels"].get("apps.kubernetes.io/pod-index", 0))
        spec["nodeName"] = self._nodes[ordinal % len(self._nodes)]
        self._plane.create(
            f"{path}/binding", {"metadata": {"name": name}, "target": {"name": spec["nodeName"]}}
        )
        folders = self._volumes(pod)
        for init in spec.get("initContainers", ()):
            docker("run", "--rm", *self._arguments(pod, init, folders))
        (main,) = spec["containers"]
        try:
            docker(
                "run",
                "--detach",
                "--name",
                container,
                *self._aliases(spec),
                *self._arguments(pod, main, folders),
            )
            self.starts.append(name)
            if spec["restartPolicy"] == "Never":
                has_failed = int(docker("wait", container).stdout)
                self._report(path, "Failed" if has_failed else "Succeeded", is_ready=False)
            else:
                self._probe_until_deleted(name, path, container, main)
                if not self._is_over.is_set():
                    docker("stop", "--time", spec["terminationGracePeriodSeconds"], container)
                    assert docker("wait", container).stdout == "0\n"
        finally:
            done = docker("logs", container, check=False)
            self.logs[name] = self.logs.get(name, "") + done.stdout + done.stderr
            docker("rm", "--force", container, check=False)
            self.ips.pop(name, None)
        while (now := api.get(path)).is_success and not self._is_over.wait(0.2):
            if "deletionTimestamp" in now.json()["metadata"]:
                api.delete(path, params={"gracePeriodSeconds": 0})
                break

    def _probe_until_deleted(self, name, path, container, main):
        (details,) = json.loads(docker("inspect", container).stdout)
        ip, was_ready = details["NetworkSettings"]["Networks"][self._plane.network]["IPAddress"], False
        self._report(path, "Running", is_ready=False)
        while not self._is_over.wait(0.3) and "deletionTimestamp" not in self._plane.get(path)["metadata"]:
            probes = (main[kind] for kind in ("startupProbe", "livenessProbe", "readinessProbe"))
            if not was_ready and (was_ready := all(_passes(it, container, ip, main) for it in probes)):
                self.ips[name] = ip
                self._unready.discard(name)
                self._report(path, "Running", is_ready=True)
        self.ips.pop(name, None)
        self._unready.add(name)
        if not self._is_over.is_set():
            self.most_unready = max(self.most_unready, len(self._unready))

    def _report(self, path, phase, *, is_ready):
        since = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": since}
        status = json.dumps({"status": {"phase": phase, "conditions": [ready]}})
        self._plane.api.patch(f"{path}/status", content=status, headers=MERGE).raise_for_status()

    def _aliases(self, spec):
        """Docker's name server then answers as that of a headless service which publishes all its pods."""
        if "subdomain" not in spec:
            return []
        service = self._plane.get(f"{IN_NAMESPACE}/services/{spec['subdomain']}")["spec"]
        assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
        shared = f"{spec['subdomain']}.{NAMESPACE}.svc.cluster.local"
        return ["--network-alias", shared, "--network-alias", f"{spec['hostname']}.{shared}"]

    def _arguments(self, pod, container, folders):
        variables = {"KUBERNETES_SERVICE_HOST": self._plane.ip, "KUBERNETES_SERVICE_PORT": self._plane.port}
        for it in container["env"]:
            if "valueFrom" in it:
                part, field = it["valueFrom"]["fieldRef"]["fieldPath"].split(".")
                variables[it["name"]] = pod[part][field]
            else:
                variables[it["name"]] = re.sub(
                    r"\$\((\w+)\)", lambda use: variables[use[1]], it.get("value", "")
                )
        user = "{runAsUser}:{runAsGroup}".format(**pod["spec"]["securityContext"])
        assert container["securityContext"]["readOnlyRootFilesystem"]
        return [
            *("--network", self._plane.network, "--user", user, "--read-only", "--cap-drop", "ALL"),
            *(f"--env={name}={value}" for name, value in variables.items()),
            *(
                f"--volume={folders[it['name']]}:{it['mountPath']}:{'ro' if it.get('readOnly') else 'rw'}"
                for it in container["volumeMounts"]
            ),
            *("--entrypoint", container["command"][0], container["image"], *container["command"][1:]),
        ]

    def _volumes(self, pod):
        folders, group = {}, pod["spec"]["securityContext"]["fsGroup"]
        for volume in pod["spec"]["volumes"]:
            owner, files, mode = pod["metadata"]["uid"], {}, 0o644
            if claim := volume.get("persistentVolumeClaim"):
                owner = self._plane.get(f"{IN_NAMESPACE}/persistentvolumeclaims/{claim['claimName']}")[
                    "metadata"
                ]["uid"]
            elif secret := volume.get("secret"):
                files, mode = self._plane.secret(secret["secretName"]), secret["defaultMode"]
            else:
                token, authority = volume["projected"]["sources"]
                account = f"{IN_NAMESPACE}/serviceaccounts/{pod['spec']['serviceAccountName']}/token"
                texts = self._plane.get(f"{IN_NAMESPACE}/configmaps/{authority['configMap']['name']}")["data"]
                texts[token["serviceAccountToken"]["path"]] = self._plane.create(account, {})["status"][
                    "token"
                ]
                files = {name: text.encode() for name, text in texts.items()}
            folder = folders[volume["name"]] = self._plane.root / "volumes" / owner / volume["name"]
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (folder / name).write_bytes(content)
                (folder / name).chmod(mode)
            for path in [folder, *map(folder.joinpath, files)]:
                os.chown(path, 0, group)
            folder.chmod(0o2770)
        return folders


def _passes(probe, container, ip, spec):
    if "exec" in probe:
        time.sleep(0.7)  # Each starts a Python.
        return docker("exec", container, *probe["exec"]["command"], check=False).returncode == 0
    get = probe["httpGet"]
    port = next(it["containerPort"] for it in spec["ports"] if it["name"] == get["port"])
    with suppress(httpx.TransportError):
        url = f"{get['scheme'].lower()}://{ip}:{port}{get['path']}"
        return httpx.get(url, verify=False, trust_env=False, timeout=probe["timeoutSeconds"]).is_success
    return False


@contextmanager
def control_plane(root):
    with ExitStack() as stack:
        yield ControlPlane(root, stack)
