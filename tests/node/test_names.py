"""Nodes that know each other by host names, with the system's own resolver."""

import pytest
import trustme

from tests.chaos.founding import IPS, found_under_faults
from tests.support.names import own_names
from tests.support.processes import Cluster, free_port, tls_flags, wait_until


@pytest.fixture
def names(tmp_path, missing):
    with own_names(tmp_path, missing) as names:
        yield names


def behind_one_name(nodes):
    port = free_port()
    for node, ip in zip(nodes, IPS, strict=True):
        node.address, node.join = f"{ip}:{port}", [f"kv.test:{port}"]
    return nodes


def obstacle(node):
    return node.http.get("/readyz").json().get("detail", "")


@pytest.mark.slow
def test_one_name_for_all_nodes_founds_one_cluster_also_with_tls(tmp_path, names):
    names.set({"kv.test": [*IPS, "::1"]})
    nodes, authority = behind_one_name(Cluster(tmp_path, command=names.command, scheme="https")), trustme.CA()
    flags = tls_flags(tmp_path / "tls", authority, authority)
    certificate = authority.issue_cert("kv.test", *IPS)
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "tls/cert")
    certificate.private_key_pem.write_to_path(tmp_path / "tls/key")
    for node in nodes:
        node.flags += flags
    with nodes:
        assert len({node.status()["cluster_id"] for node in nodes}) == 1


@pytest.mark.slow
def test_a_name_that_gives_only_some_nodes_at_first_founds_one_cluster(tmp_path, missing):
    nodes = behind_one_name(Cluster(tmp_path))
    with (
        own_names(tmp_path / "a", missing) as first,
        own_names(tmp_path / "b", missing) as second,
        own_names(tmp_path / "c", missing) as third,
    ):
        try:
            for node, its_names, ips in zip(
                nodes, (first, second, third), (IPS[:1], IPS[1:], IPS[1:]), strict=True
            ):
                its_names.set({"kv.test": ips})
                node.command = its_names.command
                node.start()
            for node, count in zip(nodes, (1, 2, 2), strict=True):
                wait_until(lambda: f"3 nodes, and not only {count}" in obstacle(node), 15)  # noqa: B023
            for its_names in (first, second, third):
                its_names.set({"kv.test": IPS})
            nodes.wait_settled()
        finally:
            nodes.close()


@pytest.mark.slow
def test_nodes_that_expect_three_found_one_cluster_under_faults(tmp_path, missing):
    ids, _ = found_under_faults(tmp_path, 0, missing)
    assert len(ids) == 1


@pytest.mark.slow
def test_a_silent_name_delays_only_its_own_link(tmp_path, names):
    known = {f"n{number}.test": ["127.0.0.1"] for number in (1, 2, 3)}
    names.set(known)
    nodes = Cluster(tmp_path, command=names.command)
    advertised = [node.address.replace("127.0.0.1", f"{node.name}.test") for node in nodes]
    for node, address in zip(nodes, advertised, strict=True):
        node.flags += ["--advertise", address]
        node.join = advertised
    with nodes:
        first, second, third = nodes
        third.kill()
        del known["n3.test"]
        names.set(known)
        wait_until(lambda: first.member("n3")["health"] == "down")
        assert second.stop() == 0
        second.start().wait_ready()
        assert first.http.put("/v1/kv/k?quorum=strict").status_code == 204
