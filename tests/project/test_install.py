"""The product as a user gets it: installed outside the checkout, and run on real files."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
import trustme

from tests.support.dynamodb import S, Wire, definition
from tests.support.processes import Cluster, dev_cluster, free_port, tls_flags

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
SOURCES = ["pyproject.toml", "README.md", ".gitignore", "cluster", "kvstore"]
ASYNC_CLIENT = """
import asyncio, sys, kvstore

async def main():
    async with kvstore.AsyncClient(sys.argv[1], token="t", tls_ca=sys.argv[2]) as client:
        await client.put_many({f"many/{number}": "v" for number in range(20)})
        print((await client.get("many/7")).text)

asyncio.run(main())
"""


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(root, requirement):
    """Into an environment of its own, with only the dependencies that the package declares."""
    run(sys.executable, "-m", "venv", "--without-pip", root / "venv")
    pip = [sys.executable, "-m", "pip", "--python", root / "venv/bin/python"]
    run(*pip, "install", "--constraint", CHECKOUT / "constraints.txt", requirement)
    return root / "venv/bin/kvstore"


@pytest.fixture
def source(tmp_path):
    """A copy, so that building leaves nothing in the checkout and the install cannot lean on it."""
    copy = tmp_path / "source"
    copy.mkdir()
    for name in SOURCES:
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(CHECKOUT / name, copy / name)
    return copy


def standard_library():
    root = Path(sysconfig.get_path("stdlib"))
    files = [file for file in root.rglob("*.py") if "site-packages" not in file.relative_to(root).parts]
    return {f"/v1/kv/{quote(str(file))}": file.read_bytes() for file in files}


def at_once(port, action, urls):
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=15)
    with client, ThreadPoolExecutor(8) as pool:
        return dict(
            zip(urls, pool.map(lambda url: action(client, url).raise_for_status(), urls), strict=True)
        )


def wrong_values(port, files):
    return [
        url for url, answer in at_once(port, httpx.Client.get, files).items() if answer.content != files[url]
    ]


def check_it_serves_items(port):
    with closing(Wire(f"http://127.0.0.1:{port}")) as wire:
        wire.CreateTable(**definition("notes"))
        wire.PutItem(TableName="notes", Item=(item := {"pk": S("first")}))
        assert wire.GetItem(TableName="notes", Key=item)["Item"] == item


def test_a_wheel_keeps_the_standard_library_through_kills(tmp_path, source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    shutil.rmtree(source)
    command, port, files = install(tmp_path, *tmp_path.glob("*.whl")), free_port(3), standard_library()
    assert len(files) > 500

    with dev_cluster([command], tmp_path, port) as (supervisor, pids):
        at_once(port, lambda client, url: client.put(url, content=files[url]), files)
        os.kill(pids[0], signal.SIGKILL)
        assert wrong_values(port + 1, files) == wrong_values(port + 2, files) == []
        assert supervisor.poll() is None
        for pid in pids[1:]:
            os.kill(pid, signal.SIGKILL)
        assert supervisor.wait(15) == 1

    with dev_cluster([command], tmp_path, port):
        assert wrong_values(port, files) == []
        check_it_serves_items(port)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="some floors have wheels only for the oldest Python")
def test_the_lowest_versions_that_the_package_allows_work(tmp_path, source):
    """A short tour that uses every dependency."""
    allowed = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = ["{}=={}".format(*re.match(r"([\w-]+)>=([\w.]+)", line).groups()) for line in allowed]
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/kvstore"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", source, *floors)
    assert "ring" in run(command, "--help")

    authority, ca, saved = trustme.CA(), tmp_path / "tls/ca", tmp_path / "saved.jsonl.gz"
    (tmp_path / "tokens").write_text('[[token]]\nvalue = "t"\nrole = "admin"\n')
    flags = [*tls_flags(ca.parent, authority, authority), "--tokens-file", tmp_path / "tokens"]
    flags += ["--log-format", "json", "--max-value", "2MiB"]
    options = {"command": [command], "scheme": "https", "headers": {"Authorization": "Bearer t"}}
    with Cluster(tmp_path, 2, flags, **options) as (first, second):
        at = ["--url", second.url, "--token", "t", "--tls-ca", ca]
        first.http.put("/v1/kv/large", content=bytes(1 << 20)).raise_for_status()
        assert first.http.post("/v1/increment/count").json() == 1
        assert run(python, "-c", ASYNC_CLIENT, first.url, ca, cwd=tmp_path) == "v\n"
        assert "n1" in run(command, "status", *at)
        run(command, "export", saved, *at)
        assert first.http.delete("/v1/keys?all=true").json()["deleted"] == 22
        run(command, "import", saved, *at)
        assert len(second.http.get("/v1/keys?values=true").json()["items"]) == 22
        assert "kvstore_" in first.http.get("/metrics").raise_for_status().text
        assert first.stop() == 0


def test_an_install_from_git_serves_its_data_files_and_stops_on_ctrl_c(tmp_path, source, missing):
    if not shutil.which("git"):
        missing("git is not installed")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in ["init", "add .", "commit --no-gpg-sign --message source"]:
        run(*git, *arguments.split(), cwd=source)
    command, port = install(tmp_path, f"git+{source.as_uri()}"), free_port(3)
    shutil.rmtree(source)
    (tmp_path / "cluster.py").write_text("raise SystemExit('a file of the user was imported')")

    with dev_cluster([command], tmp_path, port) as (supervisor, pids):
        served = at_once(port, httpx.Client.get, ["/ui/main.js", "/openapi.json"])
        assert served["/ui/main.js"].text and served["/openapi.json"].json()["paths"]
        at_once(port, httpx.Client.put, ["/v1/kv/k"])
        check_it_serves_items(port)
        os.killpg(supervisor.pid, signal.SIGINT)
        assert supervisor.wait(15) == 0
        for pid in pids:
            with pytest.raises(ProcessLookupError):
                os.kill(pid, 0)
    assert sorted(path.name for path in (tmp_path / ".kvstore").iterdir()) == ["n1", "n2", "n3"]
