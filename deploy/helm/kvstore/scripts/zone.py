"""Notes the zone on a new volume. A member keeps its zone, even if its pod moves."""

import json
import os
import ssl
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

NOTE, API = Path("/data/zone"), Path("/api")
LENGTH_MAX = 64


def label_of(node: str, label: str) -> str | None:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    url = f"https://{f'[{host}]' if ':' in host else host}:{port}/api/v1/nodes/{node}"
    request = Request(url, headers={"Authorization": f"Bearer {(API / 'token').read_text()}"})
    tls = HTTPSHandler(context=ssl.create_default_context(cafile=API / "ca.crt"))
    with build_opener(ProxyHandler({}), tls).open(request, timeout=30) as answer:
        return json.load(answer)["metadata"].get("labels", {}).get(label)


if not (NOTE.exists() and NOTE.read_text()):
    node, label = os.environ["NODE_NAME"], os.environ["ZONE_LABEL"]
    with NOTE.open("w") as note:
        note.write(((label and label_of(node, label)) or node)[:LENGTH_MAX])
        note.flush()
        os.fsync(note.fileno())
