"""Other people's consumers share topics, rebalance, and resume from their commits."""

import re

import pytest

from applications import command, group_member
from harness import Process, wait_until
from harness.coordinators import OFFSETS_TOPIC, Group, home

PARTITIONS = 4


class Consumer(Process):
    def events(self, kind):
        return re.findall(rf"^{kind} (.*)\n", self.log(), re.MULTILINE)


class Scene:
    """A topic, a group that reads it, and the group's consumers."""

    def __init__(self, cluster, directory):
        self.cluster, self.directory = cluster, directory
        self.topic = cluster.create_topic(partitions=PARTITIONS)
        self.group = Group(cluster)
        self.group.coordinator()
        self.consumers = []
        self.rounds = 0

    def start(self, client, *settings):
        consumer = Consumer(self.directory / f"consumer-{len(self.consumers)}.log")
        self.consumers.append(consumer)
        servers = ",".join(broker.address for broker in self.cluster.running())
        if client == "kcat":
            options = [f"-X{name}={value}" for name, value in group_member.SETTINGS.items()]
            options += ["-Xfetch.wait.max.ms=100", "-u", "-q", "-f", "read %s\n"]
            consumer.spawn(["kcat", "-b", servers, *options, "-G", self.group.id, self.topic])
        else:
            arguments = [client, servers, self.group.id, self.topic, *settings]
            consumer.spawn(command(group_member, *arguments))
        return consumer

    def shares(self, *consumers):
        """Writes a record to each partition, and tells how many of them each consumer read."""
        self.rounds += 1
        for partition in range(PARTITIONS):
            self.cluster.write(self.topic, [f"{self.rounds}-{partition}".encode()], partition)

        def shares():
            reads = [consumer.events("read") for consumer in consumers]
            counts = [sum(value.startswith(f"{self.rounds}-") for value in read) for read in reads]
            return counts if sum(counts) >= PARTITIONS else None

        return wait_until(shares, "the consumers to print what they read")

    def wait_for_commits(self):
        ends = {(self.topic, partition): self.rounds for partition in range(PARTITIONS)}
        wait_until(lambda: self.group.offsets() == ends, "the group to commit all it was sent")

    def assert_each_record_was_read_once(self):
        read = sorted(value for consumer in self.consumers for value in consumer.events("read"))
        assert read == [f"{n + 1}-{p}" for n in range(self.rounds) for p in range(PARTITIONS)]

    def revive(self, broker):
        broker.start()
        self.cluster.wait_for_isr(OFFSETS_TOPIC, [1, 2, 3], home(self.group.id))


@pytest.fixture
def scene(cluster, tmp_path):
    scene = Scene(cluster, tmp_path)
    yield scene
    for consumer in scene.consumers:
        consumer.kill()
    cluster.start()


@pytest.mark.parametrize("client", ["kcat", "confluent-kafka", "kafka-python", "aiokafka"])
def test_consumers_share_a_topic_and_resume_after_their_coordinator_is_killed(scene, client):
    first = scene.start(client)
    assert scene.shares(first) == [4]
    second = scene.start(client)
    scene.group.wait_for("Stable", 2)
    assert scene.shares(first, second) == [2, 2]
    first.stop()
    scene.group.wait_for("Stable", 1)
    assert scene.shares(second) == [4]
    second.stop()
    scene.wait_for_commits()

    killed = scene.group.coordinator()
    killed.crash()
    third = scene.start(client)
    assert scene.shares(third) == [4]

    scene.revive(killed)
    [member] = scene.group.describe().members
    scene.group.coordinator().crash()
    assert scene.shares(third) == [4]
    assert [each.member_id for each in scene.group.describe().members] == [member.member_id]
    third.stop()
    scene.wait_for_commits()
    scene.assert_each_record_was_read_once()


def test_a_static_member_restarts_without_a_rebalance(scene):
    steady = scene.start("confluent-kafka", "group.instance.id=steady")
    restarting = scene.start("confluent-kafka", "group.instance.id=restarting")
    scene.group.wait_for("Stable", 2)
    assert scene.shares(steady, restarting) == [2, 2]
    revoked = steady.events("revoked")

    scene.wait_for_commits()
    restarting.kill()
    restarted = scene.start("confluent-kafka", "group.instance.id=restarting")
    assert scene.shares(steady, restarted) == [2, 2]
    assert steady.events("revoked") == revoked
    scene.assert_each_record_was_read_once()


def test_a_cooperative_rebalance_takes_only_the_partitions_that_move(scene):
    cooperative = "partition.assignment.strategy=cooperative-sticky"
    first = scene.start("confluent-kafka", cooperative)
    assert scene.shares(first) == [4]
    second = scene.start("confluent-kafka", cooperative)
    wait_until(lambda: len(second.events("assigned")) == 2, "the newcomer's share")

    assert scene.shares(first, second) == [2, 2]
    assert sorted(first.events("revoked")) == sorted(second.events("assigned"))
    scene.assert_each_record_was_read_once()
