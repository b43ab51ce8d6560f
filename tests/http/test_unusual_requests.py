"""A request whose meaning is not implemented is refused, never stored as something else."""

import gzip

import pytest

from tests.support.api import problem, raw, read_answer
from tests.support.processes import Cluster, connect, launcher, request_head


@pytest.fixture
def url(cluster, request):
    path = f"/v1/kv/unusual/{request.function.__name__}"
    cluster[0].http.put(path, content=b"0123456789").raise_for_status()
    return path


def test_a_fragment_does_not_replace_the_value(cluster, url):
    refused = cluster[0].http.put(url, content=b"6789", headers={"Content-Range": "bytes 6-9/10"})
    assert problem(refused) == (400, "bad_request")
    assert cluster[0].http.get(url).content == b"0123456789"


@pytest.mark.parametrize("codings", [["gzip, chunked"], ["deflate,chunked"], ["gzip", "chunked"]])
def test_another_transfer_encoding_is_refused(cluster, url, codings):
    packed, headers = gzip.compress(b"new"), [f"Transfer-Encoding: {coding}" for coding in codings]
    with connect(cluster[0]) as connection:
        body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(packed), packed)
        connection.sendall(request_head("PUT", url, *headers) + body)
        assert read_answer(connection)[0] in ([501] if len(codings) == 1 else [400, 501])
    assert cluster[0].http.get(url).content == b"0123456789"


def test_two_content_encodings_are_both_kept(cluster, url):
    assert raw(cluster[0], "PUT", url, "Content-Encoding: one", "Content-Encoding: two", body=b"v")[0] == 204
    assert cluster[1].http.get(url).headers["Content-Encoding"] == "one, two"


def test_a_target_may_be_a_whole_url(cluster, url):
    assert raw(cluster[0], "GET", f"http://localhost{url}?r=all") == (200, b"0123456789")


def test_an_answer_before_the_end_of_the_body_announces_the_hang_up(cluster, url):
    with connect(cluster[0]) as connection:
        connection.sendall(request_head("PUT", url, f"Content-Length: {5 << 20}") + b"start")
        head = connection.recv(4096)
    assert head.split()[1] == b"413" and b"\r\nConnection: close\r\n" in head


def test_a_handler_that_raises_is_counted(tmp_path):
    broken = launcher("from kvstore.service.keys import Keys; Keys.start = None")
    cluster = Cluster(tmp_path, 1, command=broken)
    try:
        node = cluster[0].start().wait_ready()
        assert node.http.get("/v1/kv/k").status_code == 500
        assert node.metric('kvstore_requests_total{method="GET",route="/v1/kv/",status="500"}') == 1
    finally:
        cluster.close()
