"""What must hold of a cluster that has had brokers of both kinds."""

import re
from collections.abc import Iterable

from harness import Broker, Cluster, wait_until
from harness.secured import BROKER

from .java import LEVEL

# The layout that `java.py` gives to log4j, with the stack trace that may follow.
_JAVA_ERROR = re.compile(
    r"^[\d-]+ [\d:]+,\d+ (?:ERROR|FATAL) (.*(?:\n(?!\d{4}-).*)*)", re.MULTILINE
)

PIPELINED_PRODUCER = r"\n[\w.]+OutOfOrderSequenceException"
"""A broker that is about to lead refuses one batch, and logs this for those sent behind it. It
happens among Java brokers alone too. A lost record would fail the check of the workload."""
_STOPPING_CONTROLLER = r"Controller (\d+) fails to send .*\(id: \1 .*\n.*InterruptedException"
"""A Java controller that stops may interrupt a request that it is sending to its own broker."""


def assert_no_java_errors(cluster: Cluster, *expected: str) -> None:
    """Reads all starts of each broker. `expected` are patterns that Kafka alone logs too."""
    unexpected = [
        f"{broker.log_file}: {error[:600]}"
        for broker in cluster.brokers.values()
        for error in _JAVA_ERROR.findall(broker.log_file.read_text(errors="replace"))
        if not any(re.search(usual, error) for usual in (_STOPPING_CONTROLLER, *expected))
    ]
    assert not unexpected, "\n".join(unexpected[:10])


def level_of(broker: Broker) -> str:
    """The level at which the broker says that it runs, such as `3.9`."""
    resource = {
        "resource_type": BROKER,
        "resource_name": str(broker.id),
        "configuration_keys": [LEVEL],
    }
    with broker.wire() as wire:
        (setting,) = wire.call("DescribeConfigs", 1, resources=[resource]).results[0].configs
    return ".".join(re.split(r"[.-]", setting.value)[:2])


def assert_topic_ids_agree(cluster: Cluster, topics: Iterable[str]) -> dict[str, str]:
    """Waits until every replica's `partition.metadata` has the id in its topic's znode."""
    ids = {topic: cluster.znode(f"/brokers/topics/{topic}")["topic_id"] for topic in topics}
    expected = {
        cluster[replica].partition_dir(topic, partition) / "partition.metadata": topic_id
        for topic, topic_id in ids.items()
        for partition, replicas in enumerate(cluster.assignment(topic))
        for replica in replicas
    }

    def agree() -> bool:
        return all(
            file.exists() and file.read_text() == f"version: 0\ntopic_id: {topic_id}"
            for file, topic_id in expected.items()
        )

    wait_until(agree, f"these ids on disk: {expected}")
    return ids
