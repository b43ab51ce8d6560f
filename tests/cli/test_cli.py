import json
import os
import pty
import subprocess
from contextlib import suppress
from random import Random

import pytest

from kvstore import Client
from tests.support.processes import ENVIRONMENT, KVSTORE, Cluster, free_port, kvstore, wait_until


def succeed(node, *arguments, **options):
    done = kvstore(*arguments, "--url", node.url, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_json(node, *arguments):
    return json.loads(succeed(node, *arguments, "--json"))


def failure(status, node, *arguments, **options):
    """The last line of the command's standard error, which must be its complaint."""
    done = kvstore(*arguments, "--url", node.url, **options)
    assert done.returncode == status, done.stderr
    assert b"Traceback" not in done.stderr
    return done.stderr.decode().splitlines()[-1].partition("kvstore: ")[2]


def on_a_terminal(node, *arguments):
    ours, theirs = pty.openpty()
    command, shown = [*KVSTORE, *map(str, arguments), "--url", node.url], b""
    environment = ENVIRONMENT | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):  # Linux ends it with an error.
            while chunk := screen.read(4096):
                shown += chunk
    assert process.returncode == 0, shown
    return shown.decode()


def names(node):
    return [member["name"] for member in node.status()["members"]]


def test_the_help_lists_every_command():
    listed = {line.strip("│| ").partition(" ")[0] for line in kvstore("--help").stdout.decode().splitlines()}
    commands = "dev node get put delete list export import status locate repair wait leave remove reweight"
    assert {*commands.split(), "abort", "throttle", "ring"} <= listed


def test_bytes_pass_through_unchanged(cluster):
    value = Random(1).randbytes(100_000)
    assert succeed(cluster[0], "put", "cli/a/../é", "--ttl", "1h", stdin=value) == b""
    assert kvstore("get", "cli/a/../é", env={"KVSTORE_URL": cluster[1].url}).stdout == value
    assert as_json(cluster[1], "get", "cli/a/../é")["expires_at"]
    assert succeed(cluster[2], "list", "cli/a/").decode() == "cli/a/../é\n"
    succeed(cluster[2], "delete", "cli/a/../é")
    assert "does not exist" in failure(3, cluster[0], "get", "cli/a/../é")
    assert as_json(cluster[0], "list", "cli/a/") == {"keys": []}


def test_a_value_cannot_drive_the_terminal(cluster):
    cluster[0].http.put("/v1/kv/cli/escape", content=b"\x1b[2Jhello\xff")
    assert on_a_terminal(cluster[0], "get", "cli/escape").strip() == r"\x1b[2Jhello\xff"


def test_siblings_are_shown_and_merged_with_their_context(cluster):
    for value in ("tea", "milk"):
        succeed(cluster[0], "put", "cli/cart", value, "--context", "none")
    done = kvstore("get", "cli/cart", "--json", "--url", cluster[0].url)
    shown = json.loads(done.stdout)
    assert (done.returncode, len(shown["siblings"])) == (4, 2)
    succeed(cluster[0], "put", "cli/cart", "tea,milk", "--context", shown["context"])
    assert succeed(cluster[0], "get", "cli/cart") == b"tea,milk"


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["get"], 2, "Missing argument"),
        (["put", "cli/bad", "value", "--ttl", "500ms"], 2, "whole number of seconds"),
        (["put", "cli/bad", "value", "--context", "damaged"], 1, "context"),
        (["throttle", "fast"], 2, "not a size"),
        (["ring", "plan", "--add", "no-zone"], 2, "NAME:ZONE"),
        (["leave", "nobody", "--dry-run"], 1, "no member is named nobody"),
        (["wait", "--nodes", "4", "--timeout", "0s"], 5, "gave up"),
    ],
    ids=lambda part: part[0] if isinstance(part, list) else "",
)
def test_a_failure_is_one_line_and_a_status(cluster, arguments, status, cause):
    done = kvstore(*arguments, "--url", cluster[0].url)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (status, b"", 1)
    assert cause in done.stderr.decode()


def test_a_dead_url_is_unavailable_unless_another_is_given(cluster):
    dead = f"http://127.0.0.1:{free_port()}"
    done = kvstore("status", "--url", dead)
    assert (done.returncode, dead in done.stderr.decode()) == (5, True)
    assert kvstore("wait", "--ready", "--url", f"{dead},{cluster[0].url}").returncode == 0


def test_status_and_locate_show_the_members(cluster):
    assert as_json(cluster[0], "wait", "--nodes", "3")["settled"]
    # On a busy machine, a member may show as suspect for a moment, and a warning may follow the table.
    members = [[node.name, node.zone, node.address, "normal", "up"] for node in cluster.nodes]
    wait_until(
        lambda: [it.split()[:5] for it in succeed(cluster[0], "status").decode().splitlines()[2:5]] == members
    )
    rows = [line.split()[0] for line in succeed(cluster[0], "locate", "key").decode().splitlines()[2:]]
    assert rows == [node.name for node in cluster.owners("key")]


def test_admin_commands_need_the_secret(tmp_path):
    (secret := tmp_path / "secret").write_text("a-long-enough-cluster-secret\n")
    with Cluster(tmp_path, 1, ["--secret-file", secret]) as guarded:
        assert "--secret" in failure(1, guarded[0], "throttle", "1MiB")
        assert guarded[0].status()["rebalance_rate"] != 1 << 20
        succeed(guarded[0], "throttle", "1MiB", "--secret-file", secret)
        assert guarded[0].status()["rebalance_rate"] == 1 << 20


@pytest.mark.slow
def test_an_operator_reshapes_a_cluster(tmp_path):
    random = Random(2)
    values = {f"key-{number}": random.randbytes(4096) for number in range(500)}
    with Cluster(tmp_path, 5) as five, Client(five[0].url) as client:
        n1, n2, n3, n4, n5 = five.nodes
        client.put_many(values, w="all")

        planned = as_json(n1, "ring", "plan", "--add", "n6:c")
        shares = {node["name"]: node["after"] for node in planned["nodes"]}
        assert shares["n6"] == pytest.approx(0.5, abs=0.03)
        assert 0.9e6 < planned["bytes_to_move"] < 1.4e6

        epoch = n1.status()["epoch"]
        assert b"to move:" in succeed(n1, "leave", "n4", "--dry-run")
        assert "nothing was changed" in failure(1, n1, "leave", "n4", stdin=b"n\n")
        assert "--yes" in failure(2, n1, "leave", "n4")
        assert "--force" in failure(1, n1, "leave", "n3", "--yes")
        assert "still answers" in failure(1, n1, "remove", "n4", "--yes")
        assert n1.status()["epoch"] == epoch

        succeed(n1, "throttle", "16KiB")
        command = [*KVSTORE, "leave", "n4", "--yes", "--url", n1.url]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=ENVIRONMENT
        ) as slow:
            wait_until(lambda: n1.status()["move"])
            succeed(n1, "abort")
            assert b"aborted" in slow.communicate(timeout=60)[1]
        assert (slow.returncode, n1.member("n4")["state"]) == (1, "normal")

        succeed(n1, "throttle", "400KiB")
        assert "/s, " in on_a_terminal(n4, "leave", "n4", "--yes")
        five.wait_settled([node for node in five.nodes if node is not n4])

        succeed(n1, "throttle", "32MiB")
        succeed(n1, "reweight", "n5", "3", stdin=b"y\n")
        assert n1.member("n5")["share"] == pytest.approx(0.75, abs=0.04)
        assert as_json(n3, "repair")["down"] == []

        n5.kill()
        assert "n5 is" in failure(5, n1, "wait", "--timeout", "1s")
        assert b"may lose acknowledged writes: 0%" in succeed(n1, "remove", "n5", "--yes")
        assert names(n1) == ["n1", "n2", "n3"]
        assert {key: entry.value for key, entry in client.get_many(values, r="all").items()} == values

        n2.kill()
        n3.kill()
        assert "n2, n3" in failure(5, n1, "repair")
        assert b"may lose acknowledged writes: 100%" in succeed(n1, "remove", "n2", "n3", "--yes", "--force")
        assert names(n1) == ["n1"]
        assert sorted(client.keys()) == sorted(values)
