"""Clients that people already have, with the settings of the manual."""

import re
import subprocess
import sys
from pathlib import Path

from pymemcache import Client

MANUAL = (Path(__file__).parents[2] / "docs/guides/memcached.md").read_text()

DJANGO = """
from django.conf import settings
settings.configure(CACHES=CACHES, SESSION_ENGINE=SESSION_ENGINE, SECRET_KEY="k")
from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import cache
import sys
session = SessionStore(*sys.argv[1:])
if not sys.argv[1:]:
    assert cache.add("n", 1) and not cache.add("n", 2) and cache.incr("n", 4) == 5 and cache.touch("n", 60)
    assert cache.set_many({"a": [1], "b": "é"}) == []
    assert cache.get_many(["a", "b", "c"]) == {"a": [1], "b": "é"}
    assert cache.delete("a") and not cache.delete("a")
    cache.set("b", 1, timeout=0)
    assert cache.get("b") is None
    cache.clear()
    assert cache.get("n") is None
    session["user"] = "ada"
    session.create()
    print(session.session_key)
else:
    try:
        cache.get(session.cache_key)
    except ConnectionError:
        pass  # Only the first request meets the dead node.
    print(session["user"])
"""
DALLI = """
require "dalli"
client = Dalli::Client.new(ARGV, namespace: "rails", expires_in: 600, socket_timeout: 5)
client.set("cart", { tea: 2 })
raise "add" if client.add("cart", 1)
raise "cas" unless client.cas("cart") { |cart| cart.merge(milk: 1) }
raise "count" unless [client.incr("n", 1, 0, 5), client.incr("n", 2), client.decr("n", 9)] == [5, 7, 0]
raise "touch" unless client.touch("cart", 60) && client.gat("cart", 60)
raise "stats" unless client.stats.values.all? { |stats| stats["pid"] } && client.alive!
p client.get_multi("cart", "absent")["cart"].to_a
"""
PHP = """
session_id("ada");
session_start();
$seen = $_SESSION["n"] ?? 0;
usleep(20000);
echo $_SESSION["n"] = $seen + 1;
"""


def from_the_manual(language, nodes):
    block = re.search(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]
    return re.sub(r"1121(\d)", lambda port: str(nodes[(int(port[1]) - 1) % len(nodes)].memcached_port), block)


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_pymemcache(nodes):
    client = Client(("127.0.0.1", nodes[0].memcached_port))
    client.set_many({f"py{index}": index for index in range(100)})
    assert client.get_many(["py7", "py99", "none"]) == {"py7": b"7", "py99": b"99"}
    _, cas = client.gets("py1")
    assert [client.cas("py1", "new", cas), client.cas("py1", "newer", cas)] == [True, False]
    assert client.version() == client.stats()[b"version"]
    client.close()


def test_dalli(nodes, needs):
    servers = [f"127.0.0.1:{node.memcached_port}" for node in nodes]
    assert output(needs("ruby"), "-e", DALLI, *servers) == "[[:tea, 2], [:milk, 1]]"


def test_sessions_of_django_and_php_survive_the_node_that_took_them(nodes, needs, tmp_path):
    def django(via, *session):
        return output(sys.executable, "-c", from_the_manual("python", via) + DJANGO, *session)

    def php(via):
        settings = [
            part
            for line in from_the_manual("ini", via).splitlines()
            for part in ("-d", line.replace(" = ", "="))
        ]
        return [needs("php"), *settings, "-r", PHP]

    session = django(nodes[:1])
    requests = [subprocess.Popen(php(nodes[:1]), stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert sorted(request.communicate()[0] for request in requests) == ["1", "2", "3", "4"]  # By its lock.
    nodes[0].kill()
    assert django(nodes[:], session) == "ada"
    assert output(*php(nodes[1:])) == "5"
