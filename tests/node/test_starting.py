"""A node's start and end: signals at awkward moments, and files and addresses that it cannot use."""

import signal
import ssl
import sys

import pytest
import trustme

from tests.support.names import own_names
from tests.support.processes import Cluster, free_port, kvstore, tls_flags

# The node sends the signal to itself, when it imports the named module or when Python shuts down.
SIGNALLED_NODE = """
import os, runpy, sys

class Signaller:
    def find_spec(self, name, *_):
        if name == {moment!r}:
            os.kill(os.getpid(), {number})

    def __del__(self, kill=os.kill, pid=os.getpid()):
        if {moment!r} == "exit":
            kill(pid, {number})

sys.meta_path.insert(0, Signaller())
runpy.run_module("kvstore", run_name="__main__")
"""


def signalled(root, number, moment):
    script = SIGNALLED_NODE.format(number=int(number), moment=moment)
    return Cluster(root, 1, ["--drain", "0"], command=[sys.executable, "-c", script])


@pytest.mark.parametrize("moment", ["typer", "exit"])
def test_sighup_never_ends_a_node(tmp_path, moment):
    with signalled(tmp_path, signal.SIGHUP, moment) as (node,):
        assert node.stop() == 0


@pytest.mark.parametrize(("number", "moment"), [(signal.SIGTERM, "typer"), (signal.SIGINT, "uvloop")])
def test_a_node_that_is_stopped_while_it_starts_ends_cleanly(tmp_path, number, moment):
    nodes = signalled(tmp_path, number, moment)
    try:
        assert nodes[0].start().process.wait(30) == 0
        assert nodes[0].log() == ""
    finally:
        nodes.close()


def test_a_node_listens_on_those_addresses_of_a_name_that_the_machine_has(tmp_path, missing):
    with own_names(tmp_path, missing) as names:
        names.set({"localhost": ["2001:db8::1", "127.0.0.1"]})  # The first is reserved for documentation.
        nodes = Cluster(tmp_path, 1, command=names.command)
        nodes[0].flags += ["--listen", nodes[0].address.replace("127.0.0.1", "localhost")]
        nodes[0].flags += ["--advertise", nodes[0].address]
        with nodes as (node,):
            assert node.http.put("/v1/kv/k").status_code == 204


def of_unknown_version(pem):
    """OpenSSL loads such a certificate, and the library that reads its dates does not."""
    der = ssl.PEM_cert_to_DER_cert(pem.decode()).replace(b"\xa0\x03\x02\x01\x02", b"\xa0\x03\x02\x01\x01", 1)
    return ssl.DER_cert_to_PEM_cert(der).encode()


@pytest.mark.parametrize("spoil", [lambda pem: pem[:200], of_unknown_version], ids=["cut", "version"])
def test_an_authority_that_cannot_be_parsed_is_named(tmp_path, spoil):
    authority = trustme.CA()
    flags = tls_flags(tmp_path / "tls", authority, authority)
    (tmp_path / "tls/ca").write_bytes(spoil(authority.cert_pem.bytes()))
    place = ["--name", "n", "--data-dir", tmp_path / "n", "--listen", f"127.0.0.1:{free_port()}"]
    done = kvstore("node", *place, *flags, timeout_s=30)
    (line,) = done.stderr.decode().splitlines()
    assert done.returncode == 2 and f"cannot load --tls-ca {tmp_path}/tls/ca" in line
