"""nginx with the configuration that we ship. Only its addresses and files are replaced."""

import getpass
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import trustme

from tests.support.processes import free_port, wait_until

SHIPPED = Path(__file__).parents[2] / "deploy/nginx.conf"
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextmanager
def nginx(directory, addresses, mount=""):
    """Gives a client of it. Its authority is in `directory`, as ca.pem."""
    authority, port, trust = trustme.CA(), free_port(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "site.pem")
    site = SHIPPED.read_text().replace("listen 443", f"listen 127.0.0.1:{port}")
    site = site.replace("/etc/nginx/kvstore.pem", "site.pem").replace("/etc/nginx/kvstore.key", "site.pem")
    site = site.replace("~^(?<rest>", f"~^{mount}(?<rest>").replace("location / ", f"location {mount}/ ")
    for index, address in enumerate(addresses, 1):
        site = site.replace(f"127.0.0.1:700{index} ", f"{address} ")
    paths = "".join(f"{kind}_temp_path {kind};" for kind in TEMPORARY)
    main = f"user {getpass.getuser()}; daemon off; pid nginx.pid; events {{}}"
    main += f" http {{ access_log off; {paths}\n{site} }}"
    (directory / "nginx.conf").write_text(main)
    with (
        subprocess.Popen(["nginx", "-p", directory, "-c", "nginx.conf", "-e", "nginx.log"]) as process,
        httpx.Client(
            base_url=f"https://127.0.0.1:{port}{mount}", verify=trust, trust_env=False, timeout=20
        ) as http,
    ):
        try:
            wait_until(lambda: process.poll() or http.get("/internal/peer").status_code == 404)
            assert process.poll() is None, (directory / "nginx.log").read_text()
            yield http
        finally:
            process.terminate()
