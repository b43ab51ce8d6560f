"""Host names of a test's own. Its nodes run in mount namespaces, with its hosts file and name server."""

import socket
import subprocess
from contextlib import contextmanager
from random import SystemRandom

from tests.support.processes import KVSTORE

HOSTS_BYTES = 1024


class Names:
    def __init__(self, directory, name_server):
        self._hosts, settings = directory / "hosts", directory / "resolv.conf"
        settings.write_text(f"nameserver {name_server}\noptions timeout:30 attempts:5\n")
        self._hosts.touch()
        mounts = f"mount --bind {self._hosts} /etc/hosts && mount --bind {settings} /etc/resolv.conf"
        self._enter = ["unshare", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "sh"]
        self.command = [*self._enter, *KVSTORE]

    def set(self, ips_by_name):
        """On any other name, the name server is silent."""
        lines = [f"{ip} {name}\n" for name, ips in ips_by_name.items() for ip in ips]
        # Never cut short, or a lookup meanwhile would find no name, and wait for the silent server.
        with self._hosts.open("r+") as hosts:
            hosts.write("".join(lines).ljust(HOSTS_BYTES, "\n"))

    def work(self):
        return subprocess.run([*self._enter, "true"], capture_output=True).returncode == 0


@contextmanager
def own_names(directory, missing):
    ip = f"127.53.{SystemRandom().randrange(256)}.{SystemRandom().randrange(1, 255)}"
    directory.mkdir(exist_ok=True)
    with socket.socket(type=socket.SOCK_DGRAM) as name_server:
        try:
            name_server.bind((ip, 53))
            names = Names(directory, ip)
            works = names.work()
        except OSError:
            works = False
        works or missing("needs Linux, and the right to make mount namespaces")
        yield names
