"""Succeeds if every member of the pod is ready."""

import os
import ssl
from http.client import HTTPConnection, HTTPSConnection

tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
tls.check_hostname, tls.verify_mode = (
    False,
    ssl.CERT_NONE,
)  # As the kubelet's own probes; nothing secret is sent.

for port in range(7001, 7001 + int(os.environ["KVSTORE_PROCESSES"])):
    if "KVSTORE_TLS_CERT" in os.environ:
        connection: HTTPConnection = HTTPSConnection("127.0.0.1", port, timeout=3, context=tls)
    else:
        connection = HTTPConnection("127.0.0.1", port, timeout=3)
    connection.request("GET", "/readyz")
    if (answer := connection.getresponse()).status != 200:
        raise SystemExit(f"port {port}: {answer.read().decode()}")
