"""The docs' examples run as written, and their links lead somewhere."""

import re
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import Cluster

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/consistency.md", "docs/atomic.md", "docs/watching.md"])
def test_the_console_examples_print_what_they_show(cluster, missing, tmp_path, page):
    if not (shutil.which("curl") and shutil.which("jq")):
        missing("needs curl and jq")
    lines = "".join(re.findall(r"```console\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)).splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    script = re.sub(r"localhost:700(\d)", lambda port: cluster[int(port[1]) - 1].address, script)
    printed = subprocess.check_output(["bash", "-e", "-c", script], cwd=tmp_path, text=True)
    assert printed.splitlines() == [line for line in lines if not line.startswith("$ ")] != []


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_private_authority_passes_the_strict_checks_of_later_pythons(missing, tmp_path):
    if not shutil.which("openssl"):
        missing("needs openssl")
    section = (ROOT / "docs/access.md").read_text().partition("### A private authority")[2]
    script = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    subprocess.run(["bash", "-e", "-c", script], cwd=tmp_path, check=True, capture_output=True)
    strict = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    flags = [
        "--tls-cert",
        tmp_path / "n1.pem",
        "--tls-key",
        tmp_path / "n1.key",
        "--tls-ca",
        tmp_path / "ca.pem",
    ]
    with Cluster(tmp_path, 1, flags, scheme="https", verify=strict) as secured:
        assert secured[0].http.get("/healthz").is_success


def test_the_design_page_names_only_files_that_exist():
    sources = [str(path) for package in ("cluster", "kvstore") for path in (ROOT / package).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/design.md").read_text())
    assert named and not [name for name in named if not any(path.endswith(f"/{name}") for path in sources)]
