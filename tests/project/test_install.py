"""The product as a user gets it: installed outside the checkout, and run on real files."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest

from tests.support.processes import dev_cluster, free_port

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
SOURCES = ["pyproject.toml", "README.md", ".gitignore", "cluster", "kvstore"]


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
        os.killpg(supervisor.pid, signal.SIGINT)
        assert supervisor.wait(15) == 0
        for pid in pids:
            with pytest.raises(ProcessLookupError):
                os.kill(pid, 0)
    assert sorted(path.name for path in (tmp_path / ".kvstore").iterdir()) == ["n1", "n2", "n3"]
