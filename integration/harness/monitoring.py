"""A broker's metrics, and a real Prometheus with the shipped rules."""

import json
import re
import shutil
import urllib.parse
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .cluster import Broker
from .process import ROOT, Process, free_port
from .waiting import PATIENCE

HTTP = {"zurau.http.listener": "127.0.0.1:0"}
ALERTS = ROOT / "config/prometheus/alerts.yml"


def program(name: str) -> str:
    """`prometheus` or `promtool`, from the machine or else as `make prometheus` unpacks it."""
    found = shutil.which(name) or shutil.which(name, path=ROOT / "target/prometheus/usr/bin")
    assert found, f"{name} is missing; run `make prometheus`"
    return found


def http_address(broker: Broker) -> str:
    return str(broker.cluster.zk.get(f"/zurau/http/{broker.id}")[0].decode())


def get(broker: Broker, path: str) -> Any:
    return urllib.request.urlopen(f"http://{http_address(broker)}{path}", timeout=PATIENCE)


def samples(page: str) -> dict[str, float]:
    """By name and labels as the page has them, without `zurau_`."""
    pairs = [line.rsplit(" ", 1) for line in page.splitlines() if not line.startswith("#")]
    found = {series.removeprefix("zurau_"): float(value) for series, value in pairs}
    assert len(found) == len(pairs), "a series is there twice"
    return found


def metrics(broker: Broker) -> dict[str, float]:
    return samples(get(broker, "/metrics").read().decode())


def families(page: str) -> set[str]:
    """The names of a page's metrics, also of those that have no series yet."""
    typed = re.findall(r"(?m)^# TYPE (\w+) (\w+)", page)
    return {name + "_total" if kind == "counter" else name for name, kind in typed}


class Prometheus(Process):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory / "prometheus.log")
        self._directory = directory
        self._address = f"127.0.0.1:{free_port()}"

    def start(self, jobs: Mapping[str, Mapping[str, Any]]) -> None:
        """Takes each job's part of the settings by its name."""
        settings = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": name, **job} for name, job in jobs.items()],
        }
        file = self._directory / "prometheus.yml"
        file.write_text(json.dumps(settings))
        self.spawn(
            [
                program("prometheus"),
                f"--config.file={file}",
                f"--storage.tsdb.path={self._directory / 'data'}",
                f"--web.listen-address={self._address}",
            ]
        )
        self.wait_for_log("Server is ready to receive web requests")

    def ask(self, path: str, **parameters: str) -> Any:
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        return json.load(urllib.request.urlopen(url, timeout=PATIENCE))["data"]

    def query(self, expression: str) -> Any:
        return self.ask("query", query=expression)["result"]

    def alerts(self, job: str) -> dict[str, Any]:
        """Those that are pending or firing, by name."""
        alerts = self.ask("alerts")["alerts"]
        return {it["labels"]["alertname"]: it for it in alerts if it["labels"]["job"] == job}
