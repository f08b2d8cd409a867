"""The scenarios, and the clusters of one kind of broker on which they are played."""

import contextlib
import inspect
from collections.abc import Callable

from kafka.protocol.api_key import ApiKey

from harness import Broker, Cluster, wait_until
from harness.access import guarded_cluster

from .scenarios import (
    administering,
    configuring,
    fetching,
    groups,
    guarding,
    producing,
    transactions,
)
from .side import Scenario, Side, Table

SCENARIOS: dict[str, Scenario] = {
    name: function
    for module in (producing, fetching, groups, transactions, administering, configuring, guarding)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}
BETWEEN_BROKERS = {
    *["LeaderAndIsr", "StopReplica", "UpdateMetadata", "ControlledShutdown"],
    *["AlterPartition", "Envelope", "AllocateProducerIds"],
}

_SETTINGS = {
    "log.retention.ms": -1,  # The records' timestamps are from 1970.
    "auto.leader.rebalance.enable": False,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
}


class Player:
    """Plays each scenario at most once. `new_cluster` is like the fixture of that name."""

    def __init__(self, new_cluster: Callable[..., Cluster]) -> None:
        self.cluster = new_cluster(2, _SETTINGS, start=False)
        self._guarded = guarded_cluster(new_cluster, 1, **_SETTINGS)
        self._played: dict[str, Side] = {}
        for cluster in (self.cluster, self._guarded):
            cluster.start(controller=1)
            _make_coordinator(cluster[1])

    def advertised(self) -> Table:
        with self.cluster[1].wire() as wire:
            apis = wire.call("ApiVersions", 0).api_keys
        return {ApiKey(each.api_key).name: each.max_version for each in apis}

    def play(self, name: str, table: Table) -> Side:
        if name not in self._played:
            scenario = SCENARIOS[name]
            cluster = self._guarded if scenario.__module__ == guarding.__name__ else self.cluster
            with contextlib.closing(Side(cluster, name.replace("_", "-"), table)) as side:
                scenario(side)
            self._played[name] = side
        return self._played[name]

    def unanswered(self, names: list[str], table: Table) -> list[tuple[str, int]]:
        """The versions of client APIs for which none of these scenarios has an answer."""
        answered = {each for name in names for each in self.play(name, table).answered}
        wanted = [(api, version) for api in table for version in range(table[api] + 1)]
        return [each for each in wanted if each not in answered and each[0] not in BETWEEN_BROKERS]


def _make_coordinator(broker: Broker) -> None:
    """Creates both internal topics on one broker, and waits until it has loaded them."""
    for topic in ["__consumer_offsets", "__transaction_state"]:
        config = {"cleanup.policy": "compact", "compression.type": "producer"}
        broker.cluster.create_topic(topic, assignment=[[broker.id]], config=config)
    with broker.wire() as wire:

        def loaded() -> bool:
            group = wire.call("OffsetFetch", 5, group_id="probe", topics=None)
            transaction = wire.call(
                "InitProducerId", 1, transactional_id="probe", transaction_timeout_ms=1000
            )
            return not group.error_code and not transaction.error_code

        wait_until(loaded, "the coordinators to load")
