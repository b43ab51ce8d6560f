import pytest

from kvstore import Client
from tests.support.processes import kvstore


@pytest.mark.parametrize("command", [[], ["get"], ["node"], ["ring"], ["ring", "plan"]], ids=" ".join)
def test_the_help_has_a_short_flag_and_gives_switches_no_type(command):
    done = kvstore(*command, "-h")
    assert (done.returncode, b"--help" in done.stdout, b"<bool>" in done.stdout) == (0, True, False)


def test_a_url_needs_no_scheme(cluster):
    port = cluster[0].address.rpartition(":")[2]
    assert kvstore("wait", "--ready", "--url", f"localhost:{port}, {cluster[1].address}").returncode == 0


def test_deleting_a_prefix_counts_first(cluster):
    url = ["--url", cluster[0].url]
    with Client(cluster[0].url) as client:
        client.put_many({f"counted/{number}": "v" for number in range(3)} | {"counted": "v"})
        dry = kvstore("delete", "--prefix", "counted/", "--dry-run", "--yes", "--json", *url)
        assert dry.stdout == b'{"would_delete":3}\n'
        declined = kvstore("delete", "--prefix", "counted/", *url, stdin=b"n\n")
        assert (declined.returncode, b"Delete 3 key(s)" in declined.stderr) == (1, True)
        assert kvstore("delete", "counted", "--dry-run", *url).returncode == 2
        assert len(list(client.keys("counted"))) == 4
        assert kvstore("delete", "--prefix", "counted/", *url, stdin=b"y\n").stdout == b"deleted 3 key(s)\n"
        assert list(client.keys("counted")) == ["counted"]
