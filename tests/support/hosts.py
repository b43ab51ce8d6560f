"""Hosts of several members on loopback, each with a spare port for one more. They share one zone."""

import re
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.processes import Cluster, free_port, wait_until


def new_host(cluster, name, processes, *flags, vnodes=16):
    host = cluster.new_node("--processes", processes, "--vnodes", vnodes, *flags, name=name, zone="a")
    host.address = f"127.0.0.1:{free_port(processes + 1)}"
    return host


@contextmanager
def hosts_of(root, count, processes, *flags, vnodes=16):
    cluster = Cluster(root, 0)
    hosts = [
        new_host(cluster, f"h{number}", processes, *flags, vnodes=vnodes) for number in range(1, count + 1)
    ]
    try:
        for host in hosts:
            host.join = [it.address for it in hosts if count > 1]
            host.start()
        wait_for(hosts[0], count * processes)
        yield cluster
    except BaseException:
        print(*(f"--- {host.name}\n{host.log()[-3000:]}" for host in cluster if host.process), sep="\n")
        raise
    finally:
        cluster.close()
    assert not any("Traceback" in host.log() for host in cluster)


def wait_for(host, members):
    def is_whole():
        assert host.running, host.log()
        status = host.status()
        return status["settled"] and [it["health"] for it in status["members"]] == ["up"] * members

    wait_until(is_whole, 90, f"{members} members")


def pids_of(host):
    return {name: int(pid) for name, pid in re.findall(r"(\S+) runs as process (\d+)", host.log())}


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def urls_of(via):
    return {it["name"]: f"http://{it['address']}" for it in via.status()["members"]}
