"""A consumer that loses its partition in the middle of a transaction (KIP-447).

Each instance has a transactional id of its own, so only the group can fence the first.
"""

from contextlib import closing

import pytest
from confluent_kafka import TopicPartition

from applications import command, paused_copier
from applications.pipeline import new_consumer, new_producer
from harness import PATIENCE, Process, wait_until
from harness.coordinators import Group, stable


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    return new_module_cluster(1, {"group.min.session.timeout.ms": 100})


class Scene:
    def __init__(self, cluster, directory):
        self.cluster, self.group = cluster, Group(cluster)
        self.source, self.sink = cluster.create_topic(), cluster.create_topic()
        self.zombie = Process(directory / "zombie.log")
        self.successor = new_consumer(cluster.bootstrap, self.group.id, {})

    def take_over_from_zombie(self, moment):
        self.group.coordinator()
        self.cluster.write(self.source, [b"first"])
        names = [self.cluster.bootstrap, self.group.id, self.source, self.sink]
        self.zombie.spawn(command(paused_copier, *names, moment))
        self.zombie.wait_for_log("pausing")
        self.group.wait_for("Empty", 0)
        self.successor.subscribe([self.source])

    def read_committed(self):
        end = wait_until(self._stable_end, "the last marker")
        settings = {"isolation.level": "read_committed", "enable.partition.eof": True}
        with closing(new_consumer(self.cluster.bootstrap, "reader", settings)) as reader:
            reader.assign([TopicPartition(self.sink, 0, 0)])
            values = []
            while not (message := reader.poll(PATIENCE)).error():
                values.append(message.value())
            assert message.offset() == end
        return values

    def _stable_end(self):
        last_stable_offset, high_watermark, _ = stable(self.cluster, self.sink)
        return high_watermark if last_stable_offset == high_watermark else None


@pytest.fixture
def scene(cluster, tmp_path):
    scene = Scene(cluster, tmp_path)
    yield scene
    scene.zombie.kill()
    scene.successor.close()


def test_a_zombie_cannot_commit_offsets_and_its_records_are_never_read(cluster, scene):
    scene.take_over_from_zombie("before")
    assert scene.successor.poll(PATIENCE).value() == b"first"
    producer = new_producer(cluster.bootstrap, f"{scene.group.id}-successor")
    cluster.write(scene.source, [b"second"])
    assert scene.successor.poll(PATIENCE).value() == b"second"
    producer.begin_transaction()
    for value in (b"copy of first", b"copy of second"):
        producer.produce(scene.sink, value)
    member = scene.successor.consumer_group_metadata()
    producer.send_offsets_to_transaction([TopicPartition(scene.source, 0, 2)], member, PATIENCE)
    producer.commit_transaction(PATIENCE)

    scene.zombie.thaw()

    assert scene.zombie.wait() == 0
    assert "aborted UNKNOWN_MEMBER_ID" in scene.zombie.log()
    assert b"paused copy of first" in cluster.values(scene.sink)
    assert scene.read_committed() == [b"copy of first", b"copy of second"]
    wait_until(lambda: scene.group.offsets() == {(scene.source, 0): 2}, "the successor's offset")


def test_the_successor_waits_for_offsets_that_were_sent_before_the_pause(cluster, scene):
    scene.take_over_from_zombie("after")
    cluster.write(scene.source, [b"second"])

    def is_assigned():
        assert scene.successor.poll(0.05) is None
        return scene.successor.assignment()

    wait_until(is_assigned, "the successor to get the partition")
    assert scene.successor.poll(1) is None

    scene.zombie.thaw()

    assert scene.successor.poll(PATIENCE).value() == b"second"
    assert scene.read_committed() == [b"paused copy of first"]
