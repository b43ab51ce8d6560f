"""The docs' examples run as written, and their links lead somewhere."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/consistency.md"])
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
