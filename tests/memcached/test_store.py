"""What only this store does behind the protocol."""

import asyncio
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from tests.support.memcached import Wire, packet
from tests.support.processes import Cluster, memory_bytes, tls_flags, wait_until


def ask(node, request):
    with Wire(node.memcached_port) as wire:
        return wire.text(request)


def test_an_item_is_a_key_with_the_same_bytes_deadline_and_tag(nodes):
    ask(nodes[0], b"set same%\xff 7 100 2\r\nhi\r\n")
    answer = nodes[1].http.get("/v1/kv/memcached/same%2525%25FF")
    assert answer.text == "hi" and answer.headers["KV-Expires"]
    (held,) = {ask(node, b"gets same%\xff\r\n") for node in nodes}
    assert held.startswith(b"VALUE same%%\xff 7 2 %d\r\n" % (int(answer.headers["ETag"][1:-1], 16) + 1))
    records = nodes[0].http.get("/v1/export?prefix=memcached/same").json()["records"]
    nodes[0].http.post("/v1/import", json={"records": [{**records[0], "key": "memcached/copy"}]})
    assert ask(nodes[2], b"mg copy f\r\n") == b"HD f7\r\n"
    assert b"STAT get_hits 0" not in ask(nodes[2], b"stats\r\n")
    assert nodes[0].metric('kvstore_requests_total{method="set",route="memcached",status="200"}')


def test_counting_through_three_nodes_at_once_misses_no_number(nodes):
    ask(nodes[0], b"set counter 0 0 1\r\n0\r\n")
    with ThreadPoolExecutor(12) as pool:
        answers = pool.map(lambda index: ask(nodes[index % 3], b"incr counter 1\r\n" * 25), range(12))
    assert sorted(map(int, b"".join(answers).split())) == list(range(1, 301))


def test_a_flush_takes_its_prefix_alone_and_can_wait(nodes):
    nodes[0].http.put("/v1/kv/memcached")
    ask(nodes[0], b"".join(b"set f%d 0 0 0 noreply\r\n\r\n" % index for index in range(1200)))
    assert ask(nodes[1], b"flush_all 1\r\nmg f999\r\n") == b"OK\r\nHD\r\n"
    wait_until(lambda: nodes[2].http.get("/v1/keys?prefix=memcached").json()["keys"] == ["memcached"])


@pytest.mark.slow
def test_a_delayed_flush_outlasts_a_restart_and_spares_later_items(tmp_path):
    with Cluster(tmp_path, memcached=True) as (taker, other, _):
        answer = ask(taker, b"set old 0 0 0\r\n\r\nflush_all 2\r\nset timer 0 2 0\r\n\r\n")
        taker.kill()
        assert answer == b"STORED\r\nOK\r\nSTORED\r\n"
        wait_until(lambda: ask(other, b"mg timer\r\n") == b"EN\r\n")
        assert ask(other, b"set new 0 0 0\r\n\r\n") == b"STORED\r\n"
        taker.start()
        wait_until(lambda: ask(other, b"mg old\r\n") == b"EN\r\n")
        assert ask(other, b"mg new\r\n") == b"HD\r\n"


def test_commands_that_were_sent_before_a_close_are_carried_out(nodes):
    with Wire(nodes[0].memcached_port) as wire:
        wire.socket.sendall(
            b"set last 0 0 0 noreply\r\n\r\n" + b"append last 0 0 1 noreply\r\nx\r\n" * 20 + b"mg last s\r\n"
        )
        wire.socket.shutdown(socket.SHUT_WR)
        assert wire.file.read() == b"HD s20\r\n"


@pytest.mark.parametrize(
    "start", [b"POST / HTTP/1.1\r\n\r\nflush_all\r\n", b" get a" + b" " * 9000, packet(0x01, b"k")]
)
def test_a_connection_that_cannot_stay_in_step_is_closed(nodes, start):
    with Wire(nodes[0].memcached_port) as wire:
        wire.socket.sendall(start)
        assert wire.file.read()[24:] in (b"", b"Invalid arguments")


def test_many_large_values_come_in_order_and_in_bounded_memory(nodes):
    keys, size = [b"big%d" % index for index in range(40)], 1 << 20
    assert (
        ask(nodes[0], b"".join(b"set %b 0 0 %d\r\n%b\r\n" % (key, size, bytes(size)) for key in keys))
        == b"STORED\r\n" * 40
    )
    before = memory_bytes(nodes[1])
    with Wire(nodes[1].memcached_port) as wire:
        wire.socket.sendall(b"get %b\r\n" % b" ".join(keys * 10))
        for key in keys:
            assert wire.file.readline().split()[1] == key
            wire.file.read(size + 2)
        assert memory_bytes(nodes[1]) - before < 150 << 20
    wait_until(lambda: nodes[1].metric("kvstore_held_bytes") == 0)


def test_trouble_is_never_a_miss(tmp_path):
    with Cluster(tmp_path, 2, memcached=True) as (left, gone):
        for value in "ab":
            left.http.put("/v1/kv/memcached/two", content=value, headers={"KV-Context": "none"})
        assert ask(left, b"get two\r\n").startswith(b"SERVER_ERROR siblings")
        gone.kill()
        answers = ask(left, b"get a b\r\nmg a q\r\nset c 0 0 0\r\n\r\ndelete d\r\n").splitlines()
        assert [line[:26] for line in answers] == [b"SERVER_ERROR quorum_failed"] * 4


def test_a_run_of_quiet_gets_has_one_error_and_it_comes_last(nodes):
    keys = [b"quiet%d" % index for index in range(8)]
    ask(nodes[0], b"".join(b"set %b 0 0 1\r\nv\r\n" % key for key in keys))
    for key in ("quiet1", "quiet4"):
        nodes[0].http.put(f"/v1/kv/memcached/{key}", content="w", headers={"KV-Context": "none"})
    sound = [key for key in keys if key not in (b"quiet1", b"quiet4")]
    with Wire(nodes[1].memcached_port) as wire:
        for flags in (b"k q", b"k q T100"):
            *hits, error = wire.text(b"".join(b"mg %b %b\r\n" % (key, flags) for key in keys)).splitlines()
            assert hits == [b"HD k" + key for key in sound] and error.startswith(b"SERVER_ERROR siblings")
        assert wire.text(b"mg quiet0 q\r\n") == b"HD\r\n"
        wire.socket.sendall(b"mg quiet1 q\r\nquit\r\n")
        assert wire.file.read().startswith(b"SERVER_ERROR siblings")
    with Wire(nodes[1].memcached_port) as wire:
        *hits, error = wire.binary(b"".join(packet(0x0D, key) for key in keys))
        assert [hit[-1][4:-1] for hit in hits] == sound and error[1] == 0x84


def test_a_value_that_is_too_large_deletes_nothing_that_it_would_not_have_replaced(nodes):
    ask(nodes[0], b"set kept 0 0 1\r\nv\r\n")
    for flag in (b"ME", b"MA", b"MP", b"C1"):
        answer = ask(nodes[0], b"ms kept 2000000 %b\r\n%b\r\nmg kept s\r\n" % (flag, bytes(2_000_000)))
        assert answer == b"SERVER_ERROR object too large for cache\r\nHD s1\r\n"


def test_tokens_and_tls_guard_this_port_too(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    (tmp_path / "tokens").write_text(
        '[[token]]\nvalue = "s3cret"\nrole = "write"\nprefix = "memcached/app"\n'
    )
    flags = [*tls_flags(tmp_path / "tls", authority, authority), "--tokens-file", tmp_path / "tokens"]
    headers = {"Authorization": "Bearer s3cret"}
    with Cluster(tmp_path, 1, flags, memcached=True, scheme="https", headers=headers) as (node,):
        with Wire(node.memcached_port, tls) as wire:
            assert wire.text(b"get app\r\nstats\r\nflush_all\r\n") == b"CLIENT_ERROR unauthenticated\r\n" * 3
            assert wire.text(b"set x 0 0 5\r\nme no\r\n") == b"CLIENT_ERROR authentication failure\r\n"
            assert wire.text(b"set x 0 0 9\r\nme s3cret\r\nset app 0 0 1\r\nv\r\n") == b"STORED\r\n" * 2
            assert wire.text(b"get other\r\nflush_all\r\n").count(b"CLIENT_ERROR forbidden") == 2
        with Wire(node.memcached_port, tls) as wire:
            get, log_in = packet(0x00, b"app"), packet(0x21, b"PLAIN", value=b"\0me\0s3cret")
            answers = wire.binary(get + packet(0x20) + log_in + get)
            assert [(answer[1], answer[-1][-5:]) for answer in answers[1:]] == [
                (0, b"PLAIN"),
                (0, b"cated"),
                (0, b"\0\0\0\0v"),
            ]
            assert answers[0][1] == 0x20
        assert "s3cret" not in node.log() and "refused the Memcached command flush to token 1" in node.log()


def test_a_retrieval_of_any_length_ends(nodes):
    keys = [b"many%d" % index for index in range(1200)]
    ask(nodes[0], b"".join(b"set %b 0 0 5000 noreply\r\n%b\r\n" % (key, b"v" * 5000) for key in keys))
    lines = ask(
        nodes[1], b"get %b \r\nget %b\r\n" % (b" ".join(keys), b" ".join([*keys, b"k" * 251]))
    ).splitlines()
    assert [line.split()[1] for line in lines[:-2:2]] == keys
    assert lines[-2:] == [b"END", b"CLIENT_ERROR bad command line format"]


def test_a_refused_value_leaves_the_order_on_its_key(nodes):
    request = b"set order 0 0 2000000\r\n%b\r\nadd order 0 0 1\r\nv\r\nmg order s\r\n" % bytes(2_000_000)
    assert ask(nodes[0], request).splitlines()[1:] == [b"STORED", b"HD s1"]


def test_a_value_that_is_half_sent_counts_until_its_client_goes(nodes):
    with Wire(nodes[2].memcached_port) as wire:
        wire.socket.sendall(b"set half 0 0 500000\r\n" + bytes(500_000))
        wait_until(lambda: nodes[2].metric("kvstore_held_bytes") == 500_000)
    wait_until(lambda: nodes[2].metric("kvstore_held_bytes") == 0)


@pytest.mark.slow
async def test_a_crowd_is_made_to_wait_and_gets_no_error(tmp_path):
    keys = [b"k%d" % number for number in range(100)]

    async def converse(port, number):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"".join(b"set %d%b 0 0 1\r\nv\r\n" % (number, key) for key in keys))
        writer.write(b"get %b\r\n" % b" ".join(b"%d%b" % (number, key) for key in keys))
        writer.write_eof()
        answer = await reader.read()
        writer.close()
        await writer.wait_closed()
        return answer.count(b"STORED"), answer.count(b"VALUE"), answer.endswith(b"END\r\n")

    with Cluster(tmp_path, memcached=True) as cluster:
        crowd = [converse(cluster[number % 3].memcached_port, number) for number in range(450)]
        assert set(await asyncio.gather(*crowd)) == {(100, 100, True)}
        assert not any(node.metric("kvstore_requests_waiting") for node in cluster)
