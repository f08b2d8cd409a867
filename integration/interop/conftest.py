"""Fixtures: clusters of Kafka and zurau brokers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import pytest

from harness import Settings, ZooKeeper

from .java import Kind, MixedCluster, release

NewCluster = Callable[..., MixedCluster]


@pytest.fixture(scope="session", autouse=True)
def _kafka_is_installed() -> None:
    if not release():
        pytest.exit("set KAFKA_HOME to an unpacked Apache Kafka 2.4.1 or 3.9", returncode=1)


@contextlib.contextmanager
def _cluster_factory(zookeeper: ZooKeeper, folders: pytest.TempPathFactory) -> Iterator[NewCluster]:
    def new(
        kinds: Sequence[Kind], settings: Settings | None = None, start: bool = True
    ) -> MixedCluster:
        directory = folders.mktemp("-".join(kind.value for kind in kinds))
        cluster = MixedCluster(zookeeper, directory, kinds, settings or {})
        cleanup.callback(cluster.close)
        if start:
            cluster.start(controller=1)
        return cluster

    with contextlib.ExitStack() as cleanup:
        yield new


@pytest.fixture(scope="module")
def mixed_cluster(
    zookeeper: ZooKeeper, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[NewCluster]:
    """Starts clusters that end with the module. Broker 1 is the controller."""
    with _cluster_factory(zookeeper, tmp_path_factory) as factory:
        yield factory


@pytest.fixture
def new_mixed_cluster(
    zookeeper: ZooKeeper, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[NewCluster]:
    """Likewise, but the clusters end with the test."""
    with _cluster_factory(zookeeper, tmp_path_factory) as factory:
        yield factory
