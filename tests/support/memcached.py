"""The Memcached protocol over bare sockets, and a real memcached to compare with."""

import getpass
import socket
import struct
import subprocess
from contextlib import contextmanager

from tests.support.processes import free_port, wait_until

HEADER = struct.Struct(">BBHBBHIIQ")
NOOP = 0x0A


@contextmanager
def real_memcached(*flags):
    port = free_port()
    command = ["memcached", "-u", getpass.getuser(), "-l", "127.0.0.1", "-p", str(port), *flags]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: _listens(port))
            yield port, process.pid
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def packet(opcode, key=b"", extras=b"", value=b"", cas=0, opaque=0):
    body = extras + key + value
    return HEADER.pack(0x80, opcode, len(key), len(extras), 0, 0, len(body), opaque, cas) + body


class Wire:
    """Each exchange ends with a command that does nothing, so that silence is an answer too."""

    def __init__(self, port, tls=None):
        self.socket = socket.create_connection(("127.0.0.1", port), 20)
        self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1") if tls else self.socket
        self.file = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def text(self, request):
        self.socket.sendall(request + b"mn\r\n")
        return b"".join(iter(lambda: self._line().removesuffix(b"MN\r\n"), b""))

    def binary(self, request):
        """Each answer as its opcode, status, opaque, cas, and the lengths and bytes of its body."""
        self.socket.sendall(request + packet(NOOP, opaque=1 << 31))
        answers = []
        while True:
            _, opcode, key_bytes, extra_bytes, _, status, size, opaque, cas = HEADER.unpack(
                self.file.read(24)
            )
            if opaque == 1 << 31:
                return answers
            answers.append((opcode, status, opaque, cas, key_bytes, extra_bytes, self.file.read(size)))

    def _line(self):
        line = self.file.readline()
        assert line, "the connection was closed"
        return line
