"""The alerts, the dashboard and the manual agree with `promtool`, each other and a broker."""

import re
from pathlib import Path

import pytest

from harness import run
from harness.monitoring import ALERTS, HTTP, families, get, program
from harness.process import ROOT

RULE_TESTS = Path(__file__).with_name("alerts_test.yml")
MANUAL = ROOT / "docs/monitoring.md"


@pytest.fixture(scope="module")
def served(new_module_cluster):
    return families(get(new_module_cluster(1, HTTP)[1], "/metrics").read().decode())


def test_promtool_accepts_the_settings_and_the_rules_pass_their_tests():
    run(program("promtool"), "check", "config", ALERTS.with_name("prometheus.yml"))
    run(program("promtool"), "test", "rules", RULE_TESTS)


def test_every_alert_is_tested_and_documented():
    alerts = re.findall(r"alert: (\w+)", ALERTS.read_text())
    assert len(alerts) > 10
    assert set(alerts) == set(re.findall(r"`(Zurau\w+)`", MANUAL.read_text()))
    assert set(alerts) == set(re.findall(r"Zurau\w+", RULE_TESTS.read_text()))


@pytest.mark.parametrize(
    "file", [ALERTS, ROOT / "config/grafana/zurau.json"], ids=lambda it: it.name
)
def test_every_metric_that_is_used_exists(served, file):
    used = re.findall(r"\b(?:zurau|process)_\w+", file.read_text())
    assert used and {name.removesuffix("_bucket") for name in used} <= served


def test_the_manual_lists_exactly_the_metrics_that_exist(served):
    section = MANUAL.read_text().split("\n## Metrics\n")[1].split("\n## ")[0]
    first_cells = re.findall(r"(?m)^\| (`[^|]+)\|", section.split("\n### Bounds")[0])
    listed = {name for cell in first_cells for name in re.findall(r"`(\w+)`", cell)}
    assert listed == {name.removeprefix("zurau_") for name in served}
