"""Exactly-once, as an application relies on it: on librdkafka, and on our own clients."""

import pytest
from confluent_kafka import KafkaError, KafkaException

import applications.pipeline
from applications.pipeline import PARTITIONS, new_producer
from harness import PATIENCE, Load, Process, fresh, wait_until
from harness.coordinators import OFFSETS_TOPIC, STATE_TOPIC, Group
from harness.load import read_stable
from harness.process import ROOT

PROGRAMS = {
    "librdkafka": applications.command(applications.pipeline),
    "ours": [ROOT / "target/debug/examples/pipeline"],
}


class Pipeline(Process):
    def restart(self, client, *arguments):
        self.kill()
        self.spawn([*PROGRAMS[client], *arguments])

    def wait_for_commits(self):
        goal = self.log().count("committed") + 3
        wait_until(lambda: not self.running or self.log().count("committed") >= goal, "commits")
        assert self.running, self.tail()


@pytest.fixture
def pipeline(tmp_path):
    process = Pipeline(tmp_path / "pipeline.log")
    yield process
    process.kill()


def read_all(cluster, topic, isolation):
    return [message.value() for message in read_stable(cluster, topic, isolation)]


@pytest.mark.parametrize("client", PROGRAMS)
def test_each_record_is_copied_once_while_every_broker_is_killed_in_turn(cluster, pipeline, client):
    source, sink = (cluster.create_topic(partitions=PARTITIONS) for _ in range(2))
    group = Group(cluster)
    with Load(cluster.bootstrap, source, PARTITIONS) as load:
        coordinator = group.coordinator()
        pipeline.restart(client, cluster.bootstrap, group.id, source, sink)
        for broker in sorted(cluster.running(), key=lambda each: each is coordinator):
            pipeline.wait_for_commits()
            broker.crash()
            # librdkafka 2.16 does not look for the successor of a group's dead coordinator:
            # https://github.com/confluentinc/librdkafka/issues/5511
            if broker is coordinator and client == "librdkafka":
                pipeline.restart(client, cluster.bootstrap, group.id, source, sink)
            pipeline.wait_for_commits()
            broker.start()
            for topic in (source, sink, OFFSETS_TOPIC, STATE_TOPIC):
                for partition in range(PARTITIONS):
                    cluster.wait_for_isr(topic, [1, 2, 3], partition)
    ends = {(source, index): len(each) for index, each in enumerate(load.acknowledged)}
    wait_until(lambda: group.offsets() == ends, "the pipeline to catch up")

    inputs = [value for acknowledged in load.acknowledged for value in acknowledged]
    copies = read_all(cluster, sink, "read_committed")
    assert sorted(copies) == sorted(b"copy of %d" % value for value in inputs)
    assert b"poison" in read_all(cluster, sink, "read_uncommitted")


def test_a_second_instance_fences_the_first(cluster):
    topic, name = cluster.create_topic(partitions=PARTITIONS), fresh("producer")
    first = new_producer(cluster.bootstrap, name)
    first.begin_transaction()
    first.produce(topic, b"first")
    assert first.flush(PATIENCE) == 0

    second = new_producer(cluster.bootstrap, name)
    second.begin_transaction()
    second.produce(topic, b"second")
    second.commit_transaction(PATIENCE)

    with pytest.raises(KafkaException) as refusal:
        first.commit_transaction(PATIENCE)
    assert refusal.value.args[0].code() == KafkaError._FENCED
    assert read_all(cluster, topic, "read_committed") == [b"second"]
