"""Kafka's tools and Java clients against zurau, and zurau's tools against Kafka."""

import json
from functools import partial

import pytest

from harness import CODECS, Record, batches_in, wait_until, zurau

from .java import Kind, Release, kafka_tool, needs

TOOLS_AGAINST = {Kind.ZURAU: kafka_tool, Kind.KAFKA: zurau}

pytestmark = needs(Release.V2_4, "the commands and their output are those of its tools")


@pytest.fixture(scope="module", params=Kind, ids=lambda kind: f"against {kind.value}")
def cluster(request, mixed_cluster):
    cluster = mixed_cluster([request.param] * 2)
    yield cluster
    for broker in cluster.running():
        broker.kill()


@pytest.fixture
def tool(cluster):
    """Runs a tool of the other kind, at the address that its flag asks for, and gives its words."""
    flags = {
        "--bootstrap-server": cluster.bootstrap,
        "--broker-list": cluster.bootstrap,
        "--zookeeper": cluster.zookeeper_connect,
    }

    def run(name, *arguments, at="--bootstrap-server", stdin=""):
        address = [at, flags[at]] if at else []
        done = TOOLS_AGAINST[cluster[1].kind](name, *address, *arguments, stdin=stdin)
        return " ".join(done.stdout.split())

    return run


def json_file(path, content):
    path.write_text(json.dumps(content))
    return path


def test_a_topic_from_creation_to_deletion(cluster, tool):
    topics = partial(tool, "topics", "--topic", "orders")
    topics("--create", "--replica-assignment", "2:1", "--config", "retention.ms=9000")
    topics("--alter", "--partitions", 2, at="--zookeeper")
    cluster.leader("orders", 1)
    entity = ["--entity-type", "topics", "--entity-name", "orders"]
    tool("configs", *entity, "--alter", "--add-config", "retention.ms=7000", at="--zookeeper")
    described = topics("--describe")
    assert "PartitionCount: 2 ReplicationFactor: 2" in described
    assert "retention.ms=7000" in described
    assert "Partition: 0 Leader: 2 Replicas: 2,1 Isr: 2,1" in described
    topics("--delete")
    wait_until(lambda: cluster.znode("/brokers/topics/orders") is None, "the topic to go")


def test_records_through_a_group(cluster, tool, tmp_path):
    topic = cluster.create_topic()
    tool("console-producer", "--topic", topic, at="--broker-list", stdin="a\nb\nc\n")
    consume = partial(tool, "console-consumer", "--topic", topic, "--group", "g", "--max-messages")
    assert consume(3, "--from-beginning") == "a b c"
    assert f"g {topic} 0 3 3 0" in tool("consumer-groups", "--describe", "--group", "g")
    # Kafka 2.4.1 lists no states, so zurau's tool has to ask for each.
    listing = ["--bootstrap-server", cluster.bootstrap, "--list", "--type", "--state", "empty"]
    assert "g Classic Empty" in " ".join(zurau("consumer-groups", *listing).stdout.split())

    cut = {"version": 1, "partitions": [{"topic": topic, "partition": 0, "offset": 1}]}
    deleted = tool("delete-records", "--offset-json-file", json_file(tmp_path / "cut.json", cut))
    assert "low_watermark: 1" in deleted
    reset = ["--reset-offsets", "--all-topics", "--to-earliest", "--execute"]
    tool("consumer-groups", "--group", "g", *reset)
    assert consume(2) == "b c"


@pytest.mark.parametrize("codec", CODECS[1:])
def test_compressed_transactions(cluster, tool, codec):
    topic = cluster.create_topic()
    load = ["--topic", topic, "--num-records", 200, "--record-size", 100, "--throughput", -1]
    transactions = ["--transactional-id", codec, "--transaction-duration-ms", 50]
    settings = [f"bootstrap.servers={cluster.bootstrap}", f"compression.type={codec}"]
    tool("producer-perf-test", *load, *transactions, "--producer-props", *settings, at=None)
    committed = ["--isolation-level", "read_committed", "--from-beginning", "--max-messages", 200]
    assert len(tool("console-consumer", "--topic", topic, *committed).split()) == 200
    first = batches_in(cluster.leader(topic).stored_bytes(topic))[0]
    assert (first.is_transactional, CODECS[first.compression_type]) == (True, codec)


def test_moving_and_electing(cluster, tool, tmp_path):
    topic = cluster.create_topic(assignment=[[1]])
    plan = {"version": 1, "partitions": [{"topic": topic, "partition": 0, "replicas": [2, 1]}]}
    plan_file = ["--reassignment-json-file", json_file(tmp_path / "plan.json", plan)]
    tool("reassign-partitions", *plan_file, "--execute", at="--zookeeper")
    cluster.wait_for_isr(topic, [1, 2])
    wait_until(lambda: cluster.znode("/admin/reassign_partitions") is None, "the move to end")
    verified = tool("reassign-partitions", *plan_file, "--verify", at="--zookeeper")
    assert "completed successfully" in verified
    tool("leader-election", "--election-type", "preferred", "--topic", topic, "--partition", 0)
    assert cluster.leader(topic) is cluster[2]
    assert tool("log-dirs", "--describe", "--topic-list", topic).count(f"{topic}-0") == 2


def test_moving_through_the_brokers(cluster, tmp_path):
    topic = cluster.create_topic(assignment=[[1]])
    plan = {"partitions": [{"topic": topic, "partition": 0, "replicas": [2]}]}
    plan_file = ["--reassignment-json-file", json_file(tmp_path / "plan.json", plan)]
    execute = ["--execute", "--throttle", 10**7, "--wait"]
    assert (
        f"{topic}-0 is completed"
        in cluster.tool("reassign-partitions", *plan_file, *execute).stdout
    )
    assert cluster.assignment(topic) == [[2]]
    assert cluster.znode("/config/brokers/2")["config"] == {}


def test_the_latest_record_is_found_or_the_broker_is_called_too_old(cluster):
    topic = cluster.create_topic(assignment=[[1]], config={"retention.ms": -1})
    cluster.write(topic, [Record(b"a", timestamp=each) for each in (100, 300, 200)])
    done = cluster.tool("get-offsets", "--topic", topic, "--time", "max-timestamp", check=False)
    with cluster[1].wire() as wire:
        served = {it.api_key: it.max_version for it in wire.call("ApiVersions", 0).api_keys}
    if served[2] >= 7:
        assert done.stdout == f"{topic}:0:1\n"
    else:
        assert (done.returncode, done.stdout) == (1, "") and "too old" in done.stderr


def test_reading_the_files(cluster, tool):
    topic = cluster.create_topic(assignment=[[1]])
    cluster.tool("console-producer", "--topic", topic, stdin="needle\n")
    (segment,) = cluster[1].partition_dir(topic).glob("*.log")
    dumped = tool("dump-log", "--files", segment, "--print-data-log", at=None)
    assert "isvalid: true" in dumped
    assert "payload: needle" in dumped
