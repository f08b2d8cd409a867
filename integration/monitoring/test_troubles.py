"""Eight real troubles raise their alerts in a real Prometheus, are named, and are mended.

They all go on side by side, and the tests run in order. `make test-alerts` adds the wait until the
alerts fire, which takes minutes.
"""

import contextlib
import json
import re

import pytest
from troubles import TROUBLES

from harness import PATIENCE, ZURAU, run, wait_until
from harness.monitoring import Prometheus
from harness.process import ROOT

pytestmark = pytest.mark.timeout(900)
each_trouble = pytest.mark.parametrize("name", TROUBLES)


@pytest.fixture(scope="module")
def troubles(new_module_cluster, tmp_path_factory):
    """Leaves out one for which this machine lacks a right."""
    with contextlib.ExitStack() as stack:
        begun = {}
        for name, bring_about in TROUBLES.items():
            with contextlib.suppress(pytest.skip.Exception):
                trouble = bring_about(new_module_cluster, tmp_path_factory.mktemp(name))
                begun[name] = stack.enter_context(trouble)
        yield begun


@pytest.fixture(scope="module")
def prometheus(troubles, tmp_path_factory):
    server = Prometheus(tmp_path_factory.mktemp("prometheus"))
    try:
        server.start({f"zurau-{name}": it.scraping for name, it in troubles.items()})
        yield server
    finally:
        server.kill()


@pytest.fixture
def trouble(troubles, name):
    return troubles.get(name) or pytest.skip("needs the right to mount a tmpfs")


def wait_for_alert(prometheus, name, trouble, states, timeout):
    def raised():
        alerts = prometheus.alerts(f"zurau-{name}")
        # One scrape that outlasts its two seconds makes the broker count as down until the next.
        if "ZurauBrokerDown" in alerts:
            return None
        return alerts if alerts.get(trouble.alert, {}).get("state") in states else None

    alerts = wait_until(raised, f"{trouble.alert}, with every broker scraped", timeout)
    assert trouble.labels.items() <= alerts[trouble.alert]["labels"].items()
    # The machine's own disk may be filling too.
    assert set(alerts) <= {
        trouble.alert,
        *trouble.side_effects,
        "ZurauDiskFilling",
        "ZurauDiskFullSoon",
    }


@pytest.mark.apart
@each_trouble
def test_it_fires_its_alert(prometheus, troubles, name):
    assert name in troubles, "needs the right to mount a tmpfs"
    wait_for_alert(prometheus, name, troubles[name], ["firing"], 300 + PATIENCE)


def test_zookeeper_without_a_quorum_is_named_without_any_broker(troubles, prometheus):
    printed = troubles["lost_quorum"].cluster.zookeeper_tool("status", check=False).stderr
    assert "ZooKeeper has lost its quorum, because 2 of its 3 servers do not answer" in printed


# A consumer counts as stuck only after two minutes, and a flood is measured over one.
@pytest.mark.parametrize("name", [it for it in TROUBLES if not re.match("stuck|flooding", it)])
def test_its_alert_is_soon_pending(prometheus, name, trouble):
    wait_for_alert(prometheus, name, trouble, ["pending", "firing"], PATIENCE)


def test_every_query_of_the_dashboard_finds_series(prometheus):
    dashboard = json.loads((ROOT / "config/grafana/zurau.json").read_text())
    queries = [it["expr"] for panel in dashboard["panels"] for it in panel.get("targets", [])]
    assert len(queries) > 30
    for query in queries:
        # No one cluster here has everything that the dashboard shows.
        query = query.replace('job="$job"', 'job=~"zurau-.*"').replace("$__rate_interval", "1m")
        wait_until(lambda query=query: prometheus.query(query), query)
    assert all(it["value"][1] == "0" for it in prometheus.query("zurau_names_withheld"))


@each_trouble
def test_it_is_named_with_the_command_that_mends_it(prometheus, trouble):
    def naming():
        result = trouble.cluster.tool(*trouble.tool, check=False)
        # A tool that fails names nothing either.
        assert result.returncode == 0 or result.stderr == "The cluster is unhealthy\n", result
        return re.search(f"{trouble.named}.*(\n  Way out: .*)?", result.stdout)

    named = wait_until(naming, trouble.named)[0]
    if trouble.command:
        [command] = [it for it in re.findall("`zurau ([^`]*)`", named) if trouble.command in it]
        run("sh", "-c", f'"$0" {trouble.prepare(command)}', ZURAU)
    wait_until(trouble.is_mended or (lambda: not naming()), "the trouble to end")
