"""For the flags that came after 2.4.1, the topic tools print exactly what Kafka 3.9's print."""

import json

import pytest

from harness import Record

from .java import Kind, Release, kafka_tool, needs

pytestmark = needs(Release.V3_9, "the flags are those of its tools")


@pytest.fixture(scope="module")
def cluster(mixed_cluster):
    return mixed_cluster([Kind.ZURAU] * 3)


def same_output(cluster, tool, *arguments):
    ours = cluster.tool(tool, *arguments).stdout
    assert ours == kafka_tool(tool, "--bootstrap-server", cluster[1].address, *arguments).stdout
    return ours


def test_a_topic_is_described_by_its_id(mixed_cluster):
    cluster = mixed_cluster([Kind.KAFKA], {"inter.broker.protocol.version": "3.9"})
    topic, _ = cluster.create_topic(partitions=2), cluster.create_topic()
    topic_id = cluster.znode(f"/brokers/topics/{topic}")["topic_id"]
    assert topic in same_output(cluster, "topics", "--describe", f"--topic-id={topic_id}")
    cluster[1].kill()


def test_offsets(cluster):
    topic = cluster.create_topic(partitions=12, config={"retention.ms": -1})
    for partition in (1, 2, 10, 11):
        cluster.write(topic, [Record(b"a", timestamp=it) for it in (100, 300, 200)], partition)
    asked = ["--topic-partitions", f"{topic}:2-11", "--time", "max-timestamp"]
    assert same_output(cluster, "get-offsets", *asked) == f"{topic}:10:1\n{topic}:2:1\n"


def test_a_reassignment(cluster, tmp_path):
    topic = cluster.create_topic(assignment=[[1, 2]])
    for _ in range(8):
        cluster.write(topic, [b"x" * 900_000])
    file = tmp_path / "plan.json"
    file.write_text(
        json.dumps({"partitions": [{"topic": topic, "partition": 0, "replicas": [3, 1]}]})
    )
    plan = ["reassign-partitions", "--reassignment-json-file", file]

    cluster.tool(*plan, "--execute", "--throttle", 10)
    assert "adding: 3" in same_output(cluster, "reassign-partitions", "--list")
    describe = ["--describe", "--topic", topic, "--if-exists", "--at-min-isr-partitions"]
    cluster.zookeeper_tool("topics", "--alter", "--topic", topic, "--config=min.insync.replicas=2")
    assert "Adding Replicas: 3" in same_output(cluster, "topics", *describe)
    cluster.tool(*plan, "--execute", "--additional", "--throttle", 10**9, "--wait")
    assert "Successfully started" in same_output(cluster, *plan, "--execute", "--throttle", 10)
    assert "is completed" in same_output(cluster, *plan, "--verify")
