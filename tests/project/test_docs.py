"""The manual's examples run as written, and its links lead somewhere.

A page's shell blocks run in order as one script, and so do its Python blocks and its JavaScript blocks.
The output must be what a console block shows, or what the comment after a `print` or `console.log` says.
`...` stands for any text. A block that cannot run so needs `<!-- checked by test_name -->` above it.
"""

import doctest
import json
import os
import re
import shlex
import shutil
import signal
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from kvstore import Client
from kvstore.system.release import VERSION
from tests.support.dynamodb import AWS_ENVIRONMENT
from tests.support.processes import ENVIRONMENT, KVSTORE, Cluster, dev_cluster, free_port

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PROGRAMS = [sys.executable, *filter(None, [os.environ.get("AWS_CLI")])]
PATH = ":".join([*(str(Path(it).parent) for it in PROGRAMS), os.environ["PATH"]])
SHELL = ("sh", "console")
SCRIPTS = {
    "python": ([sys.executable, "-c"], r"print\(.*\)  # (.*)"),
    "js": (["node", "--input-type=module", "--eval"], r"console\.log\(.*\); // (.*)"),
}
# The pages of a story run in order, on nodes that its first page starts. All others share one cluster.
STORIES = {
    "practice": [f"docs/operating/{name}.md" for name in ("change-the-cluster", "upgrade", "recover")],
    "drill": ["docs/operating/back-up.md"],
    "secure": ["docs/operating/secure.md"],
}


class Block(NamedTuple):
    language: str
    text: str
    checked_by: str | None


def parsed(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def blocks_of(page):
    tokens = parsed(page)
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type in ("fence", "code_block"):
            mark = before and re.fullmatch(r"<!-- checked by (\w+) -->\n", before.content)
            yield Block(token.info, token.content, mark[1] if mark else None)


def to_run(*pages):
    return [
        block
        for page in pages
        for block in blocks_of(page)
        if not block.checked_by and block.language in (*SHELL, *SCRIPTS)
    ]


def on_ports(text, first_port):
    return re.sub(r"\b700([1-9])\b", lambda port: str(first_port + int(port[1]) - 1), text)


def run(command, directory, first_port):
    """Gives the output, and ends whatever the command has left running."""
    url = f"http://127.0.0.1:{first_port}"
    variables = ENVIRONMENT | AWS_ENVIRONMENT | {"PATH": PATH, "KVSTORE_URL": url, "AWS_ENDPOINT_URL": url}
    with subprocess.Popen(
        command,
        cwd=directory,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            printed, _ = process.communicate(timeout=400)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, printed
    return printed


def matches(shown, printed):
    options = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, printed, options)


def shell_steps(blocks, first_port):
    """Each command with the output that it should have. Indented lines continue a console's command."""
    for block in blocks:
        text = on_ports(block.text, first_port)
        if block.language == "sh":
            yield text.replace("|| break", ""), "..."  # A failure must end the test, and not only a loop.
        elif block.language == "console":
            assert text.startswith("$ ")
            yield from re.findall(r"(?m)^\$ (.*\n(?: .*\n)*)((?:(?!\$ ).*\n)*)", text)


def run_examples(blocks, directory, first_port):
    if steps := list(shell_steps(blocks, first_port)):
        script = "printf '\\0'\n".join(command for command, _ in steps)
        outputs = run(["bash", "-exc", script], directory, first_port).split("\0")
        for (command, shown), printed in zip(steps, outputs, strict=True):
            assert matches(shown, printed), f"{command}printed:\n{printed}\nand not:\n{shown}"
    for language, (interpreter, comment) in SCRIPTS.items():
        if script := "".join(block.text for block in blocks if block.language == language):
            printed = run([*interpreter, on_ports(script, first_port)], directory, first_port)
            shown = "\n".join(re.findall(comment, script))
            assert matches(shown, printed), f"printed:\n{printed}\nand not:\n{shown}"


@pytest.fixture
def needs(missing):
    return lambda *tools: [shutil.which(tool, path=PATH) or missing(f"needs {tool}") for tool in tools]


@pytest.fixture
def marked(request):
    """The text of the blocks that name the running test as their check."""
    name = request.node.name
    texts = [block.text for page in PAGES for block in blocks_of(page) if block.checked_by == name]
    assert texts
    return "".join(texts)


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    """The cluster that the guides have the reader start, as its first HTTP and Memcached ports."""
    port, memcached_port = free_port(3), free_port(3)
    with dev_cluster(KVSTORE, tmp_path_factory.mktemp("dev"), port, "--memcached-port", memcached_port):
        run([*KVSTORE, "wait", "--nodes", "3"], ROOT, port)
        yield port, memcached_port


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if to_run(page) and not any(page in it for it in STORIES.values())]
)
def test_a_page_runs_as_written(dev, needs, tmp_path, page):
    port, blocks = dev[0], to_run(page)
    needs("curl", "jq", *(["node"] if any(block.language == "js" for block in blocks) else []))
    needs(*(["aws"] if any("aws dynamodb" in block.text for block in blocks) else []))
    with Client(f"http://127.0.0.1:{port}") as client:
        client.delete_prefix("", all=True)
    run_examples(blocks, tmp_path, port)


@pytest.mark.slow
@pytest.mark.parametrize("story", STORIES)
def test_pages_that_start_their_own_nodes_run_as_written(needs, tmp_path, story):
    needs("curl", "jq", "openssl")
    run_examples(to_run(*STORIES[story]), tmp_path, free_port(9))
    logs = [log.read_text() for log in tmp_path.glob("*.log")]
    assert logs and not [log for log in logs if "Traceback" in log]


@pytest.mark.parametrize(
    "block",
    [
        Block("console", "$ echo one\ntwo\n", None),
        Block("console", "$ echo one\n", None),
        Block("sh", "false\ntrue\n", None),
        Block("python", "print(1)  # 2\n", None),
    ],
)
def test_a_wrong_example_is_noticed(tmp_path, block):
    with pytest.raises(AssertionError):
        run_examples([block], tmp_path, free_port())


def test_no_block_goes_unchecked():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    for page in PAGES:
        for block in blocks_of(page):
            if block.checked_by:
                assert f"def {block.checked_by}(" in tests, f"{page} names no test: {block.checked_by}"
            elif (page, block.language) != ("docs/design.md", "text"):  # Those are diagrams.
                assert block in to_run(page), f"nothing checks this block of {page}:\n{block.text}"


def test_make_understands_every_command(marked):
    """These take minutes or never end, so only their targets and options are checked."""
    for line in sorted(set(marked.splitlines())):
        make, target, *settings = shlex.split(line, comments=True)
        recipe = subprocess.check_output([make, "--dry-run", target, *settings], cwd=ROOT, text=True)
        if settings:
            module, *options = re.search(r"python -m (tests\..*)", recipe)[1].split()
            usage = subprocess.check_output([sys.executable, "-m", module, "--help"], cwd=ROOT, text=True)
            assert {it for it in options if not it.isdigit()} <= set(re.findall(r"[\w-]+", usage)), line


def test_the_systemd_steps_install_what_the_unit_needs(marked):
    """They change the machine, so they are compared with the unit instead of being run."""
    subprocess.run(["bash", "-n", "-c", marked], check=True)
    assert all((ROOT / path).exists() for path in re.findall(r"deploy/\S+|constraints\S+", marked))
    unit = (ROOT / "deploy/kvstore.service").read_text() + (ROOT / "deploy/node.env").read_text()
    (copied,) = re.findall(r"-g kvstore (.*) /etc/kvstore/\n", marked)
    assert {Path(it).name for it in copied.split()} == set(re.findall(r"=/etc/kvstore/(\S+)", unit))
    assert f"ExecStart={re.search(r'-m venv (.*)', marked)[1]}/bin/kvstore" in unit
    assert f"User={re.search(r'useradd .* (.*)', marked)[1]}\n" in unit


def test_prometheus_accepts_the_scrape_settings(marked, needs, tmp_path):
    shutil.copy(ROOT / "deploy/alerts.yml", tmp_path)
    (tmp_path / "metrics-token").write_text("token")
    (tmp_path / "prometheus.yml").write_text(marked)
    subprocess.run([*needs("promtool"), "check", "config", tmp_path / "prometheus.yml"], check=True)


RAILS = """
require "dalli"
class Integer
  def day = self * 86_400
  def weeks = day * 7
end
config = Struct.new(:cache_store) { def session_store(*) = nil }.new
%s
_, *servers, options = config.cache_store
servers.each { |server| print Dalli::Client.new(server, options).incr("visits", 1, nil, 1) }
"""


@pytest.mark.slow
def test_the_rails_settings_reach_the_nodes(dev, marked, needs):
    """Rails hands them to Dalli, as this stand-in for it does."""
    settings = re.sub(r"1121(\d)", lambda port: str(dev[1] + int(port[1]) - 1), marked)
    assert subprocess.check_output([*needs("ruby"), "-e", RAILS % settings], text=True) == "123"


@pytest.mark.slow
def test_the_private_authority_passes_the_strict_checks_of_later_pythons(needs, tmp_path):
    needs("openssl")
    (script,) = [block.text for block in blocks_of("docs/operating/secure.md") if "keyUsage" in block.text]
    subprocess.run(["bash", "-e", "-c", script], cwd=tmp_path, check=True, capture_output=True)
    strict = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    files = {"--tls-cert": "n1.pem", "--tls-key": "n1.key", "--tls-ca": "ca.pem"}
    flags = [part for flag, name in files.items() for part in (flag, tmp_path / name)]
    with Cluster(tmp_path, 1, flags, scheme="https", verify=strict) as secured:
        assert secured[0].http.get("/healthz").is_success


def links_of(page):
    """The file and the anchor of each relative link and image."""
    for token in parsed(page):
        for child in token.children or ():
            if (url := child.attrs.get("href") or child.attrs.get("src")) and not urlsplit(url).scheme:
                target, _, anchor = url.partition("#")
                yield ((ROOT / page).parent / target if target else ROOT / page).resolve(), anchor


def anchors_of(page):
    tokens = parsed(page)
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    linked = {path for path, _ in links_of("README.md")}
    assert [page for page in PAGES if (ROOT / page).resolve() not in linked] == ["README.md"]


def test_the_design_page_names_only_files_that_exist():
    sources = [str(path) for package in ("cluster", "kvstore") for path in (ROOT / package).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/design.md").read_text())
    assert named and not [name for name in named if not any(path.endswith(f"/{name}") for path in sources)]


def test_the_kubernetes_steps_fit_the_chart(marked):
    """They need a cluster, so their chart and its settings are compared with what is there."""
    subprocess.run(["bash", "-n", "-c", marked], check=True)
    assert all((ROOT / path).exists() for path in re.findall(r"deploy/\S+", marked))
    chart = ROOT / "deploy/helm/kvstore"
    known = json.loads((chart / "values.schema.json").read_text())["properties"]
    assert set(re.findall(r"--set (\w+)", marked)) <= known.keys()
    assert (
        f"kvstore:{VERSION} " in marked and f"appVersion: {VERSION}\n" in (chart / "Chart.yaml").read_text()
    )
