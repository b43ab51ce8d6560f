"""Six nodes through a file into one node: is every key equal, and does the commands' memory stay flat?

Run `python -m benchmarks.export_roundtrip`. Linux only.
"""

import gzip
import json
import subprocess
import sys
import time
from itertools import zip_longest
from random import Random
from typing import Annotated

import typer

from benchmarks.machine import scratch
from kvstore import NO_CONTEXT, Client
from kvstore.cli.backup import export_file
from tests.support.processes import ENVIRONMENT, Cluster

GROUP = 1000
TYPES = (None, "text/plain; charset=utf-8", "application/json")
TTL_S = 7 * 24 * 3600
# A child's rusage starts from its parent's peak, so the command reports its own.
MEASURED_KVSTORE = """
import atexit, pathlib, sys
from kvstore.cli import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text(), file=sys.stderr))
main()
"""


def traits(number):
    """The count of siblings, the content type and the ttl, which a group of keys shares."""
    group = number // GROUP
    return 2 if group % 20 == 1 else 1, TYPES[group % 3], TTL_S if group % 4 == 2 else None


def value(number, sibling):
    return Random(2 * number + sibling).randbytes(100)


def fill(client, start, end):
    for first in range(start, end, GROUP):
        siblings, content_type, ttl = traits(first)
        for sibling in range(siblings):
            values = {f"key:{number}": value(number, sibling) for number in range(first, first + GROUP)}
            contexts = dict.fromkeys(values, NO_CONTEXT) if siblings > 1 else None
            client.put_many(values, contexts=contexts, content_type=content_type, ttl=ttl)


def measured(command, path, node):
    """The command's JSON, its seconds and its peak memory in MiB."""
    started = time.monotonic()
    arguments = [sys.executable, "-c", MEASURED_KVSTORE, command, path, "--json", "--url", node.url]
    done = subprocess.run(arguments, capture_output=True, text=True, env=ENVIRONMENT)
    assert done.returncode == 0, done.stderr
    peak_kib = int(done.stderr.partition("VmHWM:")[2].split()[0])
    return json.loads(done.stdout), time.monotonic() - started, peak_kib / 1024


def compare(first_path, second_path, size):
    """The two exports must agree in every field, and hold just what `fill` wrote."""
    seen = set()
    with gzip.open(first_path) as first, second_path.open("rb") as second:
        for ours, theirs in zip_longest(export_file.read(first), export_file.read(second)):
            assert ours == theirs, (ours, theirs)
            number = int(ours.record.key.removeprefix("key:"))
            siblings, content_type, ttl = traits(number)
            found = {(s.value, s.content_type, bool(s.expires_at)) for s in ours.record.siblings}
            assert found == {(value(number, s), content_type, bool(ttl)) for s in range(siblings)}, ours
            seen.add(number)
    assert seen == set(range(size))


def round_trip(source, root, size):
    root.mkdir()
    saved, saved_again = root / "six.jsonl.gz", root / "one.jsonl"
    exported, export_s, export_mib = measured("export", saved, source[0])
    with Cluster(root, 1) as target:
        imported, import_s, import_mib = measured("import", saved, target[0])
        measured("export", saved_again, target[0])
    assert exported["exported"] == imported["imported"] + imported["skipped"] == size
    compare(saved, saved_again, size)
    print(
        f"| {size:,} | {saved.stat().st_size / 2**20:.0f} MiB | {export_s:.0f} s | {export_mib:.1f} MiB "
        f"| {import_s:.0f} s | {import_mib:.1f} MiB | yes |",
        flush=True,
    )


def main(thousands: Annotated[int, typer.Option(min=10, help="Thousands of keys.")] = 1000):
    """Make the trip with a tenth of the keys, then with all."""
    print("| Keys | File | Export | Its peak memory | Import | Its peak memory | Equal |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: | --- |")
    with (
        scratch() as root,
        Cluster(root, 6) as source,
        Client([node.url for node in source.nodes], timeout=30, retry_for=120) as client,
    ):
        filled = 0
        for size in (thousands // 10 * GROUP, thousands * GROUP):
            fill(client, filled, size)
            filled = size
            round_trip(source, root / str(size), size)


if __name__ == "__main__":
    typer.run(main)
