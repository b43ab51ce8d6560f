"""The files in deploy/ and the operator's pages, checked by their own tools and against real nodes."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvstore.process.server import FINISH_S
from tests.support.processes import kvstore

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/alerts.yml"
METRICS_PAGE = "docs/reference/metrics-and-warnings.md"
BIN = Path(sys.executable).parent


@pytest.fixture
def check(missing):
    def run(tool, *arguments, stdin=""):
        if not shutil.which(tool):
            missing(f"{tool} is not installed")
        result = subprocess.run([tool, *arguments], input=stdin, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run


@pytest.fixture(scope="module")
def scrape(cluster):
    cluster[0].http.put("/v1/kv/deploy/scraped", content=b"1").raise_for_status()
    return cluster[0].http.get("/metrics").raise_for_status().text


def named_in(path, pattern):
    return set(re.findall(pattern, (ROOT / path).read_text()))


def test_prometheus_accepts_the_alert_rules(check):
    check("promtool", "check", "rules", ALERTS)


def test_prometheus_accepts_a_scrape(check, scrape):
    check("promtool", "check", "metrics", stdin=scrape)


def test_every_metric_in_an_alert_exists(scrape):
    families = list(text_string_to_metric_families(scrape))
    served = {it.name for family in families for it in (family, *family.samples)}
    used = named_in(ALERTS, r"kvstore_\w+")
    assert used
    assert used <= served


def test_the_grafana_dashboard_asks_valid_questions_of_metrics_that_exist(check, scrape, tmp_path):
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]
    ]
    rules = [{"record": f"panel{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    check("promtool", "check", "rules", tmp_path / "rules.yml")
    used = {name.removesuffix("_bucket") for name in re.findall(r"kvstore_\w+", " ".join(queries))}
    assert used and used <= set(re.findall(r"# TYPE (\w+)", scrape))


def test_the_docs_describe_every_metric_and_alert(scrape):
    served = set(re.findall(r"# TYPE (kvstore_\w+)", scrape))
    assert named_in(METRICS_PAGE, r"`(kvstore_\w+)`") == served
    assert named_in(METRICS_PAGE, r"`(Kvstore\w+)`") == named_in(ALERTS, r"alert: (\w+)")


def test_every_variable_is_a_flag_of_node_and_every_flag_is_documented():
    usage = kvstore("node", "--help", env={"COLUMNS": "400"}).stdout.decode()
    variables = set(re.findall(r"KVSTORE_\w+", usage))
    for path in ("deploy/Dockerfile", "deploy/node.env", "deploy/kvstore.service", "docker-compose.yml"):
        assert named_in(path, r"KVSTORE_\w+") <= variables, path
    flags = {variable.removeprefix("KVSTORE_").lower().replace("_", "-") for variable in variables}
    assert named_in("docs/reference/commands.md", r"(?m)^\| `--([\w-]+)") == flags


def test_no_supervisor_kills_a_node_that_drains_for_as_long_as_it_may(tmp_path):
    assert b"at most 60s" in kvstore("node", "--data-dir", tmp_path, "--drain", "61s").stderr
    (unit_s,) = named_in("deploy/kvstore.service", r"TimeoutStopSec=(\d+)")
    (compose_s,) = named_in("docker-compose.yml", r"stop_grace_period: (\d+)s")
    assert min(int(unit_s), int(compose_s)) > 60 + FINISH_S


def test_systemd_accepts_the_unit(check, tmp_path):
    unit = tmp_path / "kvstore.service"  # A copy, since systemd also checks that the program exists.
    text = (ROOT / "deploy" / unit.name).read_text()
    unit.write_text(text.replace("/opt/kvstore/bin", str(BIN)))
    # A setting that systemd does not know is only a warning.
    assert unit.name not in check("systemd-analyze", "verify", unit).stderr
