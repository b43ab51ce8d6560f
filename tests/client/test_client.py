import asyncio
import gzip
import json
import pickle
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Event

import pytest
import trustme

import kvstore
from kvstore import NO_CONTEXT, AsyncClient, Client
from kvstore.client.blocking import BlockingTransport
from kvstore.model.limits import KEY_BYTES_MAX
from tests.support.processes import Cluster, free_port, wait_until

AWKWARD_KEYS = ["a/b", "a//b", "a/", "a/../b", "a+b", "a b", "a%20b", "a?b#c", "...", "é", "e\u0301", "鍵"]


@pytest.fixture(scope="module")
def five(tmp_path_factory):
    """A cluster that tests may harm, if they heal it."""
    with Cluster(tmp_path_factory.mktemp("five"), 5) as running:
        yield running


@pytest.fixture
def sent(monkeypatch):
    """Every request that goes out, as (method, address, path)."""
    requests, send = [], BlockingTransport.send

    def recording(self, url, request, timeout_s):
        requests.append((request.method, url.partition("//")[2], request.target.partition("?")[0]))
        return send(self, url, request, timeout_s)

    monkeypatch.setattr(BlockingTransport, "send", recording)
    return requests


def union(siblings):
    return json.dumps(sorted({item for sibling in siblings for item in json.loads(sibling)}))


def adding(item):
    return lambda value: json.dumps([*json.loads(value or "[]"), item])


def test_importing_the_client_loads_no_server_code():
    script = "import sys; from kvstore import AsyncClient, Client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {name for name in loaded if name.startswith("kvstore.") and not name.startswith("kvstore.client")}
    assert ours == {"kvstore.system", "kvstore.system.release", "kvstore.system.uptime"}
    assert not {"cluster", "aiohttp", "rocksdict", "uvloop"} & set(loaded)


def test_a_value_comes_back_with_its_labels_and_deadline(client, key):
    packed = gzip.compress(b"hello")
    assert client.put(key, packed, content_type="text/plain", content_encoding="gzip", ttl=3600).strict
    for entry in (client.get(key), client.get_many([key])[key]):
        assert (entry.value, entry.content_type, entry.content_encoding) == (packed, "text/plain", "gzip")
        assert timedelta(minutes=55) < entry.expires_at - datetime.now(UTC) <= timedelta(hours=1)
    client.delete(key)
    assert client.get(key) is None


def test_an_empty_value_is_a_value_and_reads_alike_in_a_batch(client, key):
    client.put(key, b"")
    assert client.get(key) == client.get_many([key])[key]
    assert (client.get(key).value, client.get(key).content_type) == (b"", "application/octet-stream")


def test_the_client_takes_the_longest_key_that_a_node_does(client, key):
    longest = key.ljust(KEY_BYTES_MAX, "k")
    client.put(longest, "value")
    assert client.get(longest).text == "value"


def test_awkward_keys_stay_distinct(client, key):
    keys = [f"{key}/{name}" for name in AWKWARD_KEYS]
    for name in keys:
        client.put(name, name)
    assert [client.get(name).text for name in keys] == keys
    assert sorted(client.keys(key)) == sorted(keys)


@pytest.mark.parametrize("bad", ["", ".", "..", "a\nb", "x" * 100_000, "\udc80"], ids=range(6))
def test_a_bad_key_is_rejected(client, bad):
    with pytest.raises(kvstore.Rejected, match="key"):
        client.put(bad, "value")


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"context": "damaged"}, "bad_context"),
        ({"context": ""}, "bad_context"),
        ({"ttl": 0}, "bad_request"),
        ({"w": 4}, "bad_request"),
        ({"content_type": "a\r\nb: c"}, "bad_request"),
        ({"value": bytes(5 << 20)}, "too_large"),
    ],
)
def test_a_refused_write_names_its_cause_and_changes_nothing(client, key, options, code):
    with pytest.raises(kvstore.Rejected) as caught:
        client.put(key, **{"value": "value", **options})
    assert caught.value.code == code
    assert client.get(key) is None


@pytest.mark.parametrize(
    "url", ["localhost:7001", "ftp://localhost", "http://", "http://localhost:99999", []]
)
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(ValueError, match="URL"):
        Client(url)


def test_siblings_are_raised_until_they_are_merged(client, key):
    client.put(key, "[1]", context=NO_CONTEXT, content_type="application/json")
    client.put(key, "[2]", context=NO_CONTEXT, content_type="application/json")
    with pytest.raises(kvstore.Siblings) as caught:
        client.get(key)
    assert {sibling.text for sibling in caught.value.siblings} == {"[1]", "[2]"}
    with pytest.raises(kvstore.Siblings):
        client.update(key, adding(3))
    client.update(key, adding(3), merge=union)
    assert (client.get(key).json(), client.get(key).content_type) == ([1, 2, 3], "application/json")


def test_a_write_that_was_sent_twice_reads_as_one_value(client, key):
    for _ in range(2):
        client.put(key, "same", context=NO_CONTEXT)
    assert len(client.read(key).siblings) == 2
    assert client.get(key).text == "same"


def test_batches_of_any_length_are_split(client, key):
    values = {f"{key}/{number}": str(number) for number in range(1100)}
    assert client.put_many(values).keys() == values.keys()
    assert {name: entry.text for name, entry in client.get_many(values).items()} == values
    assert sorted(client.keys(key)) == sorted(values)
    client.delete_many(values)
    assert set(client.get_many(values).values()) == {None}


def test_batches_beyond_the_size_limit_are_split(client, key):
    values = {f"{key}/{number}": bytes([number]) * (1 << 20) for number in range(18)}
    client.put_many(values)
    assert {name: entry.value for name, entry in client.get_many(values).items()} == values
    client.delete_many(values)


def test_a_partly_failed_batch_tells_which_keys_failed(client, key):
    with pytest.raises(kvstore.BatchError) as caught:
        client.put_many({key: "fine", "..": "bad"})
    assert (list(caught.value.results), list(caught.value.errors)) == ([key], [".."])
    assert client.get(key).text == "fine"
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.results) == (str(caught.value), caught.value.results)


async def test_the_async_client_fails_over_and_merges(cluster, key):
    async with AsyncClient([f"http://127.0.0.1:{free_port()}", cluster[1].url]) as client:
        await asyncio.gather(*(client.update(key, adding(n), merge=union) for n in range(10)))
        assert json.loads(union(s.value for s in (await client.read(key)).siblings)) == list(range(10))
        await client.put_many({f"{key}/more": "more"})
        assert {name async for name in client.keys(key)} == {key, f"{key}/more"}
        await client.delete(key)
        assert await client.get(key) is None


def test_with_no_node_a_call_is_unavailable():
    url = f"http://127.0.0.1:{free_port()}"
    with Client(url, retry_for=0.2) as client:
        with pytest.raises(kvstore.Unavailable, match=url):
            client.get("key")
        with pytest.raises(kvstore.BatchError) as caught:
            client.put_many({"key": "value"})
    assert isinstance(caught.value.errors["key"], kvstore.Unavailable)


def test_requests_go_straight_to_an_owner(five, sent):
    keys = [f"routed-{number}" for number in range(30)]
    with Client(five[0].url) as client:
        for key in keys:
            client.put(key, "value")
    asked = {path.rpartition("/")[2]: address for method, address, path in sent if method == "PUT"}
    owners = {key: [node.address for node in five.owners(key)] for key in keys}
    assert any(five[0].address not in owners[key] for key in keys)
    assert all(asked[key] in owners[key] for key in keys)


def test_a_frozen_node_is_passed_over_and_then_avoided(five, sent):
    frozen = five.owners("frozen")[0]
    with Client(frozen.url, timeout=2.5) as client:
        client.put("frozen", "before")
        frozen.freeze()
        try:
            assert client.get("frozen").text == "before"
            sent.clear()
            client.put("frozen", "after")
            assert frozen.address not in {address for _, address, _ in sent}
        finally:
            frozen.thaw()
    five.wait_settled()


@pytest.mark.slow
def test_eight_clients_updating_one_set_while_nodes_are_killed_lose_nothing(five):
    stop, added = Event(), []

    def keep_adding(writer):
        with Client([node.url for node in five.nodes], strict=False) as client:
            for number in range(1_000_000):
                client.update("set", adding(f"{writer}-{number}"), merge=union)
                added.append(f"{writer}-{number}")
                if stop.wait(0.02):
                    return

    def wait_for_progress():
        goal = len(added) + 24
        wait_until(lambda: len(added) >= goal or any(writer.done() for writer in writers))

    owners = five.owners("set")
    with ThreadPoolExecutor(8) as pool:
        writers = [pool.submit(keep_adding, writer) for writer in range(8)]
        try:
            for victims in (owners[:1], owners[1:2], owners[::2]):
                wait_for_progress()
                for victim in victims:
                    victim.kill()
                wait_for_progress()
                for victim in victims:
                    victim.start().wait_ready()
        finally:
            stop.set()
    for writer in writers:
        writer.result()
    five.wait_settled()
    with Client(five[0].url, strict=True) as client:
        assert json.loads(union(s.value for s in client.read("set").siblings)) == sorted(added)


@pytest.mark.parametrize("leads_to", ["nothing", "another cluster"])
def test_the_client_keeps_to_its_urls_when_advertised_ones_mislead(
    cluster, sent, monkeypatch, tmp_path, leads_to
):
    with Cluster(tmp_path, 1) as other:
        decoy = other[0].address if leads_to == "another cluster" else f"127.0.0.1:{free_port()}"
        hidden, send = {node.address for node in cluster.nodes}, BlockingTransport.send

        def from_outside(self, url, request, timeout_s):
            """As a host sees a container network: only the published port reaches the cluster."""
            address = url.partition("//")[2]
            target = {published: cluster[0].address, **dict.fromkeys(hidden, decoy)}.get(address, address)
            return send(self, f"http://{target}", request, timeout_s)

        published = f"127.0.0.1:{free_port()}"
        monkeypatch.setattr(BlockingTransport, "send", from_outside)
        sent.clear()
        with Client(f"http://{published}") as client:
            for number in range(10):
                client.put(f"outside-{number}", leads_to)
                assert client.get(f"outside-{number}").text == leads_to
    assert [request for request in sent if request[1] == decoy] == [("GET", decoy, "/v1/status")]
    assert {address for _, address, path in sent if path.startswith("/v1/kv/")} == {cluster[0].address}


def test_tokens_and_tls(tmp_path):
    authority, ca, pem, tokens = trustme.CA(), tmp_path / "ca.pem", tmp_path / "node.pem", tmp_path / "tokens"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tokens.write_text(
        '[[token]]\nvalue = "reader"\nrole = "read"\n'
        '[[token]]\nvalue = "writer"\nrole = "write"\nprefix = "app/"\n'
    )
    flags = ["--tls-cert", pem, "--tls-key", pem, "--tls-ca", ca, "--tokens-file", tokens]
    probe = {"headers": {"Authorization": "Bearer reader"}, "verify": ssl.create_default_context(cafile=ca)}
    with Cluster(tmp_path, 1, flags, scheme="https", **probe) as secured:
        url = secured[0].url
        with Client(url, token="writer", tls_ca=ca) as writer:
            writer.put("app/key", "kept")
            with pytest.raises(kvstore.AccessDenied, match="app/"):
                writer.put("other", "refused")
            for token in (None, "wrong", "reader"):
                with Client(url, token=token, tls_ca=ca) as client, pytest.raises(kvstore.AccessDenied):
                    client.put("app/key", "refused")
            with (
                Client(url, token="writer", retry_for=0) as distrustful,
                pytest.raises(kvstore.Unavailable, match="CERTIFICATE_VERIFY_FAILED"),
            ):
                distrustful.put("app/key", "refused")
            assert writer.get("app/key").text == "kept"
