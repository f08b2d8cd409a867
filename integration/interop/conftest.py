"""Fixtures: clusters of Kafka and zurau brokers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import pytest

from harness import Settings, ZooKeeper

from .java import Kind, MixedCluster, release


@pytest.fixture(scope="session", autouse=True)
def _kafka_is_installed() -> None:
    if not release():
        pytest.exit("set KAFKA_HOME to an unpacked Apache Kafka 2.4.1 or 3.9", returncode=1)


@pytest.fixture(scope="module")
def mixed_cluster(
    zookeeper: ZooKeeper, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., MixedCluster]]:
    """Starts clusters that end with the module. Broker 1 is the controller."""

    def new(
        kinds: Sequence[Kind], settings: Settings | None = None, start: bool = True
    ) -> MixedCluster:
        directory = tmp_path_factory.mktemp("-".join(kind.value for kind in kinds))
        cluster = MixedCluster(zookeeper, directory, kinds, settings or {})
        cleanup.callback(cluster.close)
        if start:
            cluster.start(controller=1)
        return cluster

    with contextlib.ExitStack() as cleanup:
        yield new
