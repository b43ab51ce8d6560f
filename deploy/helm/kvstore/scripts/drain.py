"""Drains the pods that an upgrade is about to remove, and fails if it cannot."""

import json
import os
import re
import socket
import subprocess

SET_NAME, PEERS, SCHEME = (os.environ[name] for name in ("SET_NAME", "PEERS", "SCHEME"))
REPLICAS, PROCESSES = int(os.environ["REPLICAS"]), int(os.environ["PROCESSES"])
# Of the pods that stay. Whichever answers will do.
URLS = [f"{SCHEME}://{SET_NAME}-{ordinal}.{PEERS}:7001" for ordinal in range(min(REPLICAS, 5))]


def members_at(url: str) -> list[tuple[int, int]]:
    """For each member, the ordinal of its pod and its number there. Nothing if that pod cannot say."""
    asked = subprocess.run(["kvstore", "status", "--json", "--url", url], stdout=subprocess.PIPE)
    names = [] if asked.returncode else [member["name"] for member in json.loads(asked.stdout)["members"]]
    found = (re.fullmatch(rf"{re.escape(SET_NAME)}-(\d+)-(\d+)", name) for name in names)
    return [(int(it[1]), int(it[2])) for it in found if it]


def has_an_address(ordinal: int) -> bool:
    try:
        return bool(socket.getaddrinfo(f"{SET_NAME}-{ordinal}.{PEERS}", None))
    except socket.gaierror:
        return False


url, members = next(((url, its) for url in URLS if (its := members_at(url))), ("", []))
if not members and has_an_address(REPLICAS):
    raise SystemExit(
        f"no pod says who the members are, so {SET_NAME}-{REPLICAS} cannot be drained; keep replicas"
    )
if (most := max((number for _, number in members), default=0)) > PROCESSES:
    raise SystemExit(f"the pods run {most} members each, and processes cannot be lowered; keep it at {most}")
leavers = [f"{SET_NAME}-{it}" for it in sorted({it for it, _ in members if it >= REPLICAS}, reverse=True)]
if leavers:  # All or none, since a pod that is drained and then kept is never ready again.
    asked = ["kvstore", "ring", "plan", "--json", "--url", url, *(f"--remove={name}" for name in leavers)]
    if (plan := json.loads(subprocess.check_output(asked)))["needs_force"]:
        raise SystemExit(f"{' and '.join(plan['warnings'])}; nothing was drained, so keep more replicas")
for name in leavers:
    if subprocess.run(["kvstore", "leave", name, "--yes", "--url", url]).returncode:
        raise SystemExit(f"{name} was not drained, so no pod is removed; repeat the upgrade")
