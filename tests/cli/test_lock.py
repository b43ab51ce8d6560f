"""`kvstore lock`: no process of a command outlives its lock, and it runs as it would under flock(1)."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from kvstore import Client, ConditionFailed
from tests.support.processes import ENVIRONMENT, KVSTORE, Cluster, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

# It notes each signal, and runs until the file `stop` exists.
JOB = """
import os, signal, sys, time
for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
    signal.signal(number, lambda number, _: print(number, file=open("signals", "a"), flush=True))
if "daemon" in sys.argv:
    if os.fork():
        os._exit(0)
    os.setsid()
print(os.getpid(), file=open("pid", "w"), flush=True)
for _ in range(3000):
    if os.path.exists("stop"):
        break
    time.sleep(0.02)
"""
RUN_JOB = f"{sys.executable} job.py"


class Scene:
    def __init__(self, directory, client, url):
        self.directory, self.client, self.url, self.name = directory, client, url, directory.name
        self.started = []
        (directory / "job.py").write_text(JOB)

    def start(self, script, *flags, before=(), **options):
        lock = [*KVSTORE, "lock", self.name, "--url", self.url, *map(str, flags)]
        self.started.append(
            subprocess.Popen(
                [*before, *lock, "--", "sh", "-c", script],
                cwd=self.directory,
                env=ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).parents[2])},
                **{"start_new_session": True, "stdin": subprocess.DEVNULL, **options},
            )
        )
        return self.started[-1]

    def read(self, name):
        with suppress(FileNotFoundError):
            return (self.directory / name).read_text().split()
        return []

    def job(self):
        return int(wait_until(lambda: self.read("pid"))[0])

    def stop_job(self):
        (self.directory / "stop").touch()

    def assert_held(self):
        with pytest.raises(ConditionFailed), self.client.lock(self.name, wait=0.5):
            pass

    def assert_passes_on_after(self, pid):
        with self.client.lock(self.name, wait=20):
            assert state_of(pid) in "ZX"


def state_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "X"


@pytest.fixture
def scene(cluster, tmp_path):
    with Client(cluster[0].url) as client:
        scene = Scene(tmp_path, client, cluster[0].url)
        yield scene
    scene.stop_job()
    for process in scene.started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGTERM, os.kill), (signal.SIGHUP, os.kill), (signal.SIGTERM, os.killpg)],
)
def test_a_signal_reaches_a_job_once_and_the_lock_is_held_until_it_has_stopped(scene, number, send):
    front, job = scene.start(f"{RUN_JOB}; echo done", "--ttl", "60s"), scene.job()
    send(front.pid, number)
    wait_until(lambda: scene.read("signals"))
    scene.assert_held()
    assert front.poll() is None and scene.read("signals") == [str(number)]
    scene.stop_job()
    scene.assert_passes_on_after(job)
    assert front.wait(20) == 128 + number


def test_a_job_at_a_terminal_can_read_it_and_gets_ctrl_c_once(scene):
    ours, theirs = pty.openpty()
    script = f"read line < /dev/tty; echo $line > typed; {RUN_JOB}; echo done"
    front = scene.start(script, before=["setsid", "--ctty"], start_new_session=False, stdin=theirs)
    os.write(ours, b"hello\n")
    job = scene.job()
    os.write(ours, b"\x03")
    wait_until(lambda: scene.read("signals"))
    scene.assert_held()
    assert (scene.read("typed"), scene.read("signals")) == (["hello"], ["2"])
    scene.stop_job()
    scene.assert_passes_on_after(job)
    assert front.wait(20) == -signal.SIGINT
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("victim", ["front", "group", "supervisor"])
def test_sigkill_leaves_not_even_a_daemon_running_without_the_lock(scene, victim):
    front = scene.start(f"echo $PPID > supervisor; {RUN_JOB} daemon; sleep 60", "--ttl", "3s")
    job = scene.job()
    pids = {"front": front.pid, "group": -front.pid, "supervisor": int(scene.read("supervisor")[0])}
    os.kill(pids[victim], signal.SIGKILL)
    scene.assert_passes_on_after(job)


def test_a_daemon_keeps_the_lock_but_not_the_caller(scene):
    front = scene.start(f"{RUN_JOB} daemon > /dev/null; echo started; exit 7", stdout=subprocess.PIPE)
    assert (front.communicate(timeout=30)[0], front.returncode) == (b"started\n", 7)
    job = scene.job()
    scene.assert_held()
    scene.stop_job()
    scene.assert_passes_on_after(job)


@pytest.mark.slow
def test_a_stopped_job_keeps_its_lock(scene):
    front, _ = scene.start(RUN_JOB, "--ttl", "6s"), scene.job()
    os.killpg(front.pid, signal.SIGSTOP)
    try:
        with pytest.raises(ConditionFailed), scene.client.lock(scene.name, wait=6.5):
            pass
    finally:
        os.killpg(front.pid, signal.SIGCONT)
    scene.stop_job()
    assert front.wait(20) == 0


def test_a_signal_ends_the_wait_for_a_lock(scene):
    with scene.client.lock(scene.name):
        front = scene.start("touch ran")
        wait_until(lambda: list(scene.client.keys(f"locks/{scene.name}#")))
        front.terminate()
        assert front.wait(20) == 128 + signal.SIGTERM
    assert not list(scene.client.keys(f"locks/{scene.name}")) and not (scene.directory / "ran").exists()


def test_a_command_inherits_open_files_and_ignored_signals(scene):
    before = ["sh", "-c", 'trap "" HUP; exec "$@" 7> seventh', "sh"]
    assert scene.start("kill -HUP $$; echo survived >&7", before=before).wait(30) == 0
    assert scene.read("seventh") == ["survived"]


@pytest.mark.slow
def test_all_descendants_have_ended_before_a_lock_can_run_out(scene):
    with Cluster(scene.directory / "nodes", 1) as own, Client(own[0].url) as client:
        scene.url, scene.client = own[0].url, client
        front, job = scene.start(f"{RUN_JOB} daemon; sleep 60", "--ttl", "8s"), scene.job()
        own[0].freeze()
        wait_until(lambda: scene.read("signals"))
        own[0].thaw()
        scene.assert_passes_on_after(job)
        assert front.wait(30) == 6


@pytest.mark.slow
def test_a_lock_and_a_watch_outlive_the_rotation_of_a_token_for_that_lock_alone(scene):
    tokens, token = scene.directory / "tokens.toml", scene.directory / "token"
    key = f"locks/{scene.name}"

    def allow(value):
        tokens.write_text(
            f'[[token]]\nvalue = "{value * 32}"\nrole = "write"\nprefix = "{key}"\n'
            f'[[token]]\nvalue = "{"t" * 32}"\nrole = "admin"\n'
        )

    allow("a")
    token.write_text("a" * 32)
    headers = {"Authorization": f"Bearer {'t' * 32}"}
    with (
        Cluster(scene.directory / "nodes", 1, ["--tokens-file", tokens], headers=headers) as own,
        Client(own[0].url, token="t" * 32) as client,
        (scene.directory / "events").open("w") as events,
    ):
        scene.url = own[0].url
        watch = [*KVSTORE, "watch", key, "--url", scene.url, "--token-file", token]
        scene.started.append(subprocess.Popen(watch, stdout=events, env=ENVIRONMENT))
        holder, _ = scene.start(RUN_JOB, "--ttl", "5s", "--token-file", token), scene.job()
        waiter = scene.start("true", "--token-file", token)
        wait_until(lambda: "ready" in scene.read("events") and list(client.keys(f"{key}#")))
        allow("b")
        own[0].reload()
        token.write_text("b" * 32)
        deadline = client.get(key).expires_at
        wait_until(lambda: client.get(key).expires_at > deadline)
        client.put(f"{key}/after", "rotated")
        wait_until(lambda: "rotated" in scene.read("events"))
        scene.stop_job()
        assert holder.wait(20) == waiter.wait(20) == 0
