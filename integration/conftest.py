"""Fixtures: ZooKeeper, clusters, and the data recorded from Apache Kafka."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import pytest
from playwright.sync_api import Browser

pytest.register_assert_rewrite("harness")

from harness import Cluster, Process, RestartableZooKeeper, Settings, ZooKeeper  # noqa: E402
from harness.classroom import chromium  # noqa: E402

# The demo and the lessons follow the locale, and the tests read them in English.
os.environ["LANGUAGE"] = "en"

NewCluster = Callable[..., Cluster]

_open_clusters: list[Cluster] = []

# A worker takes a whole file at a time, so one of these at the end would leave the others idle.
_LONG_FILES = [
    "test_lessons.py",
    "test_class.py",
    "test_demo.py",
    "test_rebalance.py",
    "test_runbook.py",
    "test_recording.py",
    "test_troubles.py",
    "test_zookeeper_connect.py",
    "test_zookeeper_rollback.py",
    "test_groups_clients.py",
    "test_controller_elections.py",
    "test_failover.py",
    "test_transactions_pipeline.py",
    "test_chaos.py",
    "test_console_page.py",
    "test_controller_scale.py",
    "test_limits.py",
    "test_every_version.py",
]


@contextlib.contextmanager
def _cluster_factory(shared: ZooKeeper, folders: pytest.TempPathFactory) -> Iterator[NewCluster]:
    def new_cluster(
        size: int = 3,
        settings: Settings | None = None,
        start: bool = True,
        zookeeper: ZooKeeper = shared,
        controller: int | None = None,
    ) -> Cluster:
        cluster = Cluster(zookeeper, folders.mktemp("cluster"), size, settings or {})
        _open_clusters.append(cluster)
        cleanup.callback(_open_clusters.remove, cluster)
        cleanup.callback(cluster.close)
        if start:
            cluster.start(controller)
        return cluster

    with contextlib.ExitStack() as cleanup:
        yield new_cluster


@pytest.fixture(scope="session")
def zookeeper(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ZooKeeper]:
    """The server that all clusters share, each under its own chroot."""
    with contextlib.closing(ZooKeeper(tmp_path_factory.mktemp("zookeeper"))) as server:
        server.start()
        yield server


@pytest.fixture
def private_zookeeper(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ZooKeeper]:
    """A server that the test may kill, freeze or wipe."""
    with contextlib.closing(RestartableZooKeeper(tmp_path_factory.mktemp("zookeeper"))) as server:
        server.start()
        yield server


@pytest.fixture
def new_cluster(
    zookeeper: ZooKeeper, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[NewCluster]:
    """Makes clusters that end with the test."""
    with _cluster_factory(zookeeper, tmp_path_factory) as factory:
        yield factory


@pytest.fixture(scope="module")
def new_module_cluster(
    zookeeper: ZooKeeper, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[NewCluster]:
    """Makes clusters that end with the module."""
    with _cluster_factory(zookeeper, tmp_path_factory) as factory:
        yield factory


@pytest.fixture(scope="module")
def cluster(new_module_cluster: NewCluster) -> Cluster:
    """Three brokers for the tests of one module, which leave them running."""
    return new_module_cluster()


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with chromium() as browser:
        yield browser


@pytest.fixture
def background(tmp_path: Path) -> Iterator[Process]:
    """A process for the test to spawn, which ends with the test."""
    process = Process(tmp_path / "background.log")
    yield process
    process.kill()


@pytest.fixture(scope="session")
def kafka_fixtures() -> Path:
    """The folder of data recorded from Apache Kafka 2.4.1."""
    folder = os.environ.get("ZURAU_KAFKA_FIXTURES")
    if not folder:
        pytest.skip("needs ZURAU_KAFKA_FIXTURES")
    return Path(folder)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items.sort(key=lambda item: item.path.name not in _LONG_FILES)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Shows the end of each broker's log with a failure."""
    report = yield
    if report.failed:
        for broker in (each for cluster in _open_clusters for each in cluster.brokers.values()):
            if broker.log_file.exists():
                report.sections.append((str(broker.log_file), broker.tail(20)))
    return report
