"""The commands of Kafka 3.9's quick start and "Basic Kafka Operations" run as they are written.

Only the port differs, and `x=y` stands for a real setting. Kafka Connect and KRaft are left out.
"""

import contextlib
import json
import re
import signal

import pytest

from harness import ZURAU, Process, free_port, run, wait_until
from harness.process import ROOT

SCRIPTS = [
    "zookeeper-server-start",
    "kafka-server-start",
    "kafka-topics",
    "kafka-configs",
    "kafka-console-producer",
    "kafka-console-consumer",
    "kafka-consumer-groups",
    "kafka-leader-election",
    "kafka-reassign-partitions",
]


class Terminal:
    """A shell in an installation's folder, for which `localhost:9092` is the given port."""

    def __init__(self, home, port, cleanup):
        self.home, self.port, self.cleanup = home, port, cleanup
        (home / "bin").mkdir()
        for script in SCRIPTS:
            (home / f"bin/{script}.sh").symlink_to(ZURAU)

    def words(self, command):
        command = command.replace("localhost:9092", f"localhost:{self.port}")
        return ["env", "-C", self.home, "bash", "-c", f"exec {command}"]

    def __call__(self, command, stdin=""):
        return run(*self.words(command), stdin=stdin).stdout

    def start(self, command):
        process = Process(self.home / f"{free_port()}.log")
        self.cleanup.callback(process.kill)
        process.spawn(self.words(command))
        return process


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    """The examples name brokers up to 7."""
    settings = {"auto.leader.rebalance.enable": False, "replica.fetch.max.bytes": 1000}
    return new_module_cluster(7, settings, controller=1)


@pytest.fixture
def sh(cluster, tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield Terminal(tmp_path, cluster[1].port, cleanup)


def rows(table):
    """Each row of a table by the names of its columns."""
    heading, *lines = [line.split() for line in table.splitlines() if line.strip()]
    return [dict(zip(heading, line, strict=False)) for line in lines]


def stored(cluster, entity):
    return cluster.znode(f"/config/{entity}")["config"]


def test_the_quick_start(tmp_path):
    zookeeper_port, port = free_port(), free_port()
    (tmp_path / "config").mkdir()
    for name in ("config/zookeeper.properties", "config/server.properties"):
        text = (ROOT / name).read_text().replace("2181", str(zookeeper_port))
        text = text.replace("9092", str(port)).replace("=/tmp/", f"={tmp_path}/")
        (tmp_path / name).write_text(text)

    with contextlib.ExitStack() as cleanup:
        sh = Terminal(tmp_path, port, cleanup)
        zookeeper = sh.start("bin/zookeeper-server-start.sh config/zookeeper.properties")
        broker = sh.start("bin/kafka-server-start.sh config/server.properties")
        broker.wait_for_log("serving as broker")

        topic = "--topic quickstart-events"
        sh(f"bin/kafka-topics.sh --create {topic} --bootstrap-server localhost:9092")
        described = sh(f"bin/kafka-topics.sh --describe {topic} --bootstrap-server localhost:9092")
        assert "PartitionCount: 1\tReplicationFactor: 1" in described
        assert "Topic: quickstart-events\tPartition: 0\tLeader: 0\tReplicas: 0\tIsr: 0" in described

        events = "This is my first event\nThis is my second event\n"
        sh(f"bin/kafka-console-producer.sh {topic} --bootstrap-server localhost:9092", events)
        consumer = sh.start(
            f"bin/kafka-console-consumer.sh {topic} --from-beginning "
            "--bootstrap-server localhost:9092"
        )
        consumer.wait_for_log(events)

        # Kafka Connect would write this record.
        record = '{"schema":{"type":"string","optional":false},"payload":"foo"}\n'
        sh(
            "bin/kafka-console-producer.sh --bootstrap-server localhost:9092 --topic connect-test",
            record,
        )
        second = sh.start(
            "bin/kafka-console-consumer.sh --bootstrap-server localhost:9092 --topic connect-test "
            "--from-beginning"
        )
        second.wait_for_log(re.escape(record))

        for process in (consumer, second, broker):
            process.signal(signal.SIGINT)
            process.wait()
        assert "Processed a total of 2 messages" in consumer.log()
        assert broker.wait() == 0 and zookeeper.running


def test_adding_modifying_and_removing_topics(cluster, sh):
    topics = "bin/kafka-topics.sh --bootstrap-server localhost:9092"
    configs = (
        "bin/kafka-configs.sh --bootstrap-server localhost:9092 --entity-type topics "
        "--entity-name my_topic_name --alter"
    )
    sh(
        f"{topics} --create --topic my_topic_name --partitions 20 --replication-factor 3 "
        "--config flush.ms=1"
    )
    assert [len(it) for it in cluster.assignment("my_topic_name")] == [3] * 20
    sh(f"{topics} --alter --topic my_topic_name --partitions 40")
    assert len(cluster.assignment("my_topic_name")) == 40
    sh(f"{configs} --add-config retention.ms=5000")
    assert stored(cluster, "topics/my_topic_name") == {"flush.ms": "1", "retention.ms": "5000"}
    sh(f"{configs} --delete-config retention.ms")
    assert stored(cluster, "topics/my_topic_name") == {"flush.ms": "1"}
    sh(f"{topics} --delete --topic my_topic_name")
    wait_until(lambda: not cluster.zk.exists("/brokers/topics/my_topic_name"), "the deletion")


def test_balancing_leadership(cluster, sh):
    topic = cluster.create_topic(assignment=[[7, 1]])
    cluster[7].stop()
    cluster.start()
    cluster.wait_for_isr(topic, [1, 7])
    assert cluster.leader(topic).id == 1

    printed = sh(
        "bin/kafka-leader-election.sh --bootstrap-server localhost:9092 --election-type preferred "
        "--all-topic-partitions"
    )
    assert "Successfully completed leader election (PREFERRED)" in printed
    assert f"{topic}-0" in printed and cluster.leader(topic).id == 7


def test_managing_consumer_groups(cluster, sh):
    groups = "bin/kafka-consumer-groups.sh --bootstrap-server localhost:9092"
    cluster.create_topic("topic1")
    cluster.write("topic1", [b"a", b"b", b"c"])
    consume = ["--topic", "topic1", "--from-beginning", "--max-messages", 1]
    for group in ("my-other-group", "consumergroup1"):
        cluster.tool("console-consumer", *consume, "--group", group)
    member = sh.start(
        "bin/kafka-console-consumer.sh --bootstrap-server localhost:9092 --topic topic1 "
        "--from-beginning --group my-group --consumer-property client.id=consumer1 "
        "--consumer-property auto.commit.interval.ms=50"
    )
    member.wait_for_log("^c$")

    assert sorted(sh(f"{groups} --list").split()) == [
        "consumergroup1",
        "my-group",
        "my-other-group",
    ]
    describe = f"{groups} --describe --group my-group"
    wait_until(lambda: rows(sh(describe))[0]["CURRENT-OFFSET"] == "3", "the commit")
    [position] = rows(sh(describe))
    columns = ("TOPIC", "PARTITION", "LOG-END-OFFSET", "LAG", "HOST", "CLIENT-ID")
    assert [position[it] for it in columns] == ["topic1", "0", "3", "0", "/127.0.0.1", "consumer1"]
    assert rows(sh(f"{describe} --offsets")) == [position]
    [listed] = rows(sh(f"{describe} --members"))
    assert (listed["CONSUMER-ID"], listed["#PARTITIONS"]) == (position["CONSUMER-ID"], "1")
    assert rows(sh(f"{describe} --members --verbose"))[0]["ASSIGNMENT"] == "topic1(0)"
    assert sh(f"{describe} --state").split()[-3:] == ["range", "Stable", "1"]

    member.signal(signal.SIGINT)
    member.wait()
    deleted = sh(f"{groups} --delete --group my-group --group my-other-group")
    assert "Deletion of requested consumer groups ('my-group', 'my-other-group') was" in deleted
    assert sh(f"{groups} --list").split() == ["consumergroup1"]
    [reset] = rows(
        sh(f"{groups} --reset-offsets --group consumergroup1 --topic topic1 --to-latest")
    )
    assert [reset[it] for it in ("TOPIC", "PARTITION", "NEW-OFFSET")] == ["topic1", "0", "3"]


REASSIGN = "bin/kafka-reassign-partitions.sh --bootstrap-server localhost:9092"


def verified(sh, command):
    """Repeats `--verify` until the plan is complete, and gives the partitions that it names."""

    def complete():
        printed = sh(command)
        return "Clearing topic-level throttles" in printed and printed

    return re.findall(
        r"Reassignment of partition (\S+) is completed", wait_until(complete, command)
    )


def test_expanding_the_cluster(cluster, sh):
    cluster.create_topic("foo1", assignment=[[2, 1], [1, 3], [3, 4]])
    cluster.create_topic("foo2", assignment=[[4, 2], [2, 1], [1, 3]])
    cluster.write("foo1", [b"kept"])
    partitions = [f"foo{topic}-{number}" for topic in (1, 2) for number in range(3)]
    (sh.home / "topics-to-move.json").write_text(
        '{"topics": [{"topic": "foo1"}, {"topic": "foo2"}], "version": 1}'
    )
    generated = sh(
        f'{REASSIGN} --topics-to-move-json-file topics-to-move.json --broker-list "5,6" --generate'
    )
    _, current, _, _, proposed = generated.splitlines()
    assert [it["replicas"] for it in json.loads(current)["partitions"]] == (
        cluster.assignment("foo1") + cluster.assignment("foo2")
    )
    (sh.home / "expand-cluster-reassignment.json").write_text(proposed)
    plan = f"{REASSIGN} --reassignment-json-file expand-cluster-reassignment.json"
    assert sh(f"{plan} --execute") == (
        f"Current partition replica assignment\n\n{current}\n\n"
        "Save this to use as the --reassignment-json-file option during rollback\n"
        f"Successfully started partition reassignments for {','.join(partitions)}\n"
    )
    assert verified(sh, f"{plan} --verify") == partitions
    moved = cluster.assignment("foo1") + cluster.assignment("foo2")
    assert [sorted(it) for it in moved] == [[5, 6]] * 6

    (sh.home / "custom-reassignment.json").write_text(
        '{"version":1,"partitions":[{"topic":"foo1","partition":0,"replicas":[5,6]},'
        '{"topic":"foo2","partition":1,"replicas":[2,3]}]}'
    )
    plan = f"{REASSIGN} --reassignment-json-file custom-reassignment.json"
    assert sh(f"{plan} --execute").endswith("started partition reassignments for foo1-0,foo2-1\n")
    assert verified(sh, f"{plan} --verify") == ["foo1-0", "foo2-1"]
    assert (cluster.assignment("foo1")[0], cluster.assignment("foo2")[1]) == ([5, 6], [2, 3])
    assert cluster.values("foo1") == [b"kept"]


def test_increasing_the_replication_factor(cluster, sh):
    cluster.create_topic("foo", assignment=[[5]])
    (sh.home / "increase-replication-factor.json").write_text(
        '{"version":1, "partitions":[{"topic":"foo","partition":0,"replicas":[5,6,7]}]}'
    )
    plan = f"{REASSIGN} --reassignment-json-file increase-replication-factor.json"
    assert sh(f"{plan} --execute").endswith("started partition reassignment for foo-0\n")
    assert verified(sh, f"{plan} --verify") == ["foo-0"]
    described = sh("bin/kafka-topics.sh --bootstrap-server localhost:9092 --topic foo --describe")
    assert "ReplicationFactor: 3" in described and "Leader: 5\tReplicas: 5,6,7" in described


def test_limiting_bandwidth_during_a_migration(cluster, sh):
    cluster.create_topic("my-topic", assignment=[[1]])
    moved = {"topic": "my-topic", "partition": 0, "replicas": [2]}
    plan = {"partitions": [moved | {"log_dirs": [str(cluster[2].log_dir)]}]}
    (sh.home / "bigger-cluster.json").write_text(json.dumps(plan))

    printed = sh(
        f"{REASSIGN} --execute --reassignment-json-file bigger-cluster.json --throttle 50000000 "
        "--replica-alter-log-dirs-throttle 100000000"
    )
    assert (
        "The inter-broker throttle limit was set to 50000000 B/s\n"
        "The replica-alter-dir throttle limit was set to 100000000 B/s\n"
        "Successfully started partition reassignment for my-topic-0\n"
    ) in printed
    describe = "bin/kafka-configs.sh --describe --bootstrap-server localhost:9092 --entity-type"
    of_topics = sh(f"{describe} topics")
    assert "leader.replication.throttled.replicas=0:1" in of_topics
    assert "follower.replication.throttled.replicas=0:2" in of_topics

    assert "The inter-broker throttle limit was set to 700000000 B/s\n" in sh(
        f"{REASSIGN} --additional --execute --reassignment-json-file bigger-cluster.json "
        "--throttle 700000000"
    )
    of_brokers = sh(f"{describe} brokers")
    assert "leader.replication.throttled.rate=700000000" in of_brokers
    assert "follower.replication.throttled.rate=700000000" in of_brokers
    assert "replica.alter.log.dirs.io.max.bytes.per.second=100000000" in of_brokers

    verify = f"{REASSIGN} --verify --reassignment-json-file bigger-cluster.json"
    assert verified(sh, verify) == ["my-topic-0"]
    assert [stored(cluster, it) for it in ("brokers/1", "brokers/2", "topics/my-topic")] == [{}] * 3


def test_setting_quotas(cluster, sh):
    configs = "bin/kafka-configs.sh --bootstrap-server localhost:9092"
    quotas = "producer_byte_rate=1024,consumer_byte_rate=2048,request_percentage=200"
    user, client = "--entity-type users --entity-name user1", "--entity-type clients"
    for entity, znode in {
        f"{user} {client} --entity-name clientA": "users/user1/clients/clientA",
        user: "users/user1",
        f"{client} --entity-name clientA": "clients/clientA",
        f"{user} {client} --entity-default": "users/user1/clients/<default>",
        "--entity-type users --entity-default": "users/<default>",
        f"{client} --entity-default": "clients/<default>",
    }.items():
        sh(f"{configs} --alter --add-config '{quotas}' {entity}")
        assert {name: float(value) for name, value in stored(cluster, znode).items()} == {
            "producer_byte_rate": 1024,
            "consumer_byte_rate": 2048,
            "request_percentage": 200,
        }

    both = "user-principal 'user1', client-id 'clientA'"
    for entity, described in {
        f"{user} {client} --entity-name clientA": [both],
        user: ["user-principal 'user1'"],
        f"{client} --entity-name clientA": ["client-id 'clientA'"],
        "--entity-type users": ["the default user-principal", "user-principal 'user1'"],
        f"--entity-type users {client}": [both, "user-principal 'user1', the default client-id"],
    }.items():
        lines = re.findall("Quota configs for (.*) are (.*)", sh(f"{configs} --describe {entity}"))
        assert sorted(name for name, _ in lines) == described
        for _, values in lines:
            assert sorted(values.split(", ")) == sorted(f"{it}.0" for it in quotas.split(","))
