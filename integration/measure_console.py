"""Times the lessons, and measures the console on a large cluster. `make bench` runs it."""

import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, expect

from harness import ZURAU, Cluster, ZooKeeper, run
from harness.classroom import LESSONS, Console, chromium, visit

PARTITIONS = 3000
ROUNDS = 10
# Notes, by the clock that this process reads too, when the page first shows another epoch.
NOTE_CHANGE = """() => {
    const epoch = () => document.querySelector(".status").textContent.match(/epoch (\\d+)/)?.[1];
    const before = epoch();
    window.shown = new Promise((resolve) => {
        const look = () => (epoch() ?? before) !== before && resolve(Date.now());
        const everything = { subtree: true, childList: true, characterData: true };
        new MutationObserver(look).observe(document.body, everything);
    });
}"""


def judge(what: str, figure: float, unit: str, goal: float) -> None:
    verdict = "met" if figure < goal else "MISSED"
    print(f"  {what:46}{figure:9.2f} {unit:27} goal under {goal:g}: {verdict}", flush=True)


def lessons() -> None:
    for name in LESSONS:
        began = time.monotonic()
        run(ZURAU, "lesson", name, "--auto", timeout=300)
        judge(name, time.monotonic() - began, "s", 20 if name == "controller-failover" else 60)
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "failover.html"
        run(ZURAU, "lesson", "controller-failover", "--auto", "--record", page, timeout=300)
        judge("the saved page of controller-failover", page.stat().st_size / 1e6, "MB", 2)


def delay_ms(page: Page, cluster: Cluster) -> float:
    """From a new controller's znode until the page shows its epoch."""
    page.evaluate(NOTE_CHANGE)
    cluster.zk.delete("/controller")
    shown = page.evaluate("window.shown")
    time.sleep(2)
    return float(shown - cluster.zk.exists("/controller").ctime)


def look_around(page: Page, url: str) -> None:
    for view in ["brokers", "topics", "topic?topic=large", "messages?topic=large", "live"]:
        began = time.monotonic()
        page.evaluate("url => location.assign(url)", f"{url}/#{view}")
        page.locator(f"main.view-{view.split('?')[0]} .panel").first.wait_for()
        judge(f"opening #{view}", (time.monotonic() - began) * 1000, "ms", 1000)
        time.sleep(2)


def observe(cluster: Cluster, process: Console) -> None:
    process.start("console", "--zookeeper", cluster.zookeeper_connect, "--listen", "127.0.0.1:0")
    with chromium() as browser, visit(browser, process.link) as page:
        for name, partitions in [("small", 3), ("large", PARTITIONS)]:
            cluster.create_topic(name, partitions)
            page.get_by_label("Topic", exact=True).select_option(name)
            expect(page.locator(".status")).to_contain_text("epoch")
            delays = [delay_ms(page, cluster) for _ in range(ROUNDS)]
            for kind, figure in [("median", statistics.median(delays)), ("worst", max(delays))]:
                judge(f"ZooKeeper to page, {partitions} partitions, {kind}", figure, "ms", 250)
        cluster[1].crash()
        look_around(page, process.url)
    peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
    judge("the console's peak resident memory", int(peak) * 1024 / 1e6, "MB", 100)


def console() -> None:
    with tempfile.TemporaryDirectory() as folder:
        zookeeper, process = ZooKeeper(Path(folder)), Console(Path(folder) / "console.log")
        zookeeper.start()
        cluster = Cluster(zookeeper, Path(folder), 3, {"zurau.http.listener": "127.0.0.1:0"})
        try:
            cluster.start()
            observe(cluster, process)
        finally:
            process.kill()
            cluster.close()
            zookeeper.kill()


if __name__ == "__main__":
    {"lessons": lessons, "console": console}[sys.argv[1]]()
