"""Clients read on, and a new follower catches up, while a log is trimmed and compacted."""

import contextlib
import json
import shutil

import confluent_kafka
import kafka
import pytest

from harness import EARLIEST, PATIENCE, Error, Record, batch, batches_in, run, wait_until
from harness.coordinators import OFFSETS_TOPIC, STATE_TOPIC, Group, home, started_producer

SMALL_SEGMENTS = {"segment.bytes": 2000, "file.delete.delay.ms": 0}
COMPACTED = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": 0.01, **SMALL_SEGMENTS}
PER_BATCH = 10


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    return new_module_cluster(
        2, {"log.retention.check.interval.ms": 100, "log.cleaner.backoff.ms": 100}, controller=1
    )


def record_at(offset):
    """Most keys come again and again; every fiftieth is unique."""
    key = b"once-%d" % offset if offset % 50 == 0 else b"again-%d" % (offset % 7)
    return Record(b"%d" % offset, key=key)


def write(cluster, topic, offsets):
    with cluster.leader(topic).wire() as wire:
        for first in offsets[::PER_BATCH]:
            records = batch(map(record_at, range(first, first + PER_BATCH)))
            assert wire.produce(topic, records).base_offset == first


def log_start(cluster, topic):
    with cluster.leader(topic).wire() as wire:
        return wire.list_offset(topic, EARLIEST).offset


def trim_by_size(cluster, topic):
    wait_until(lambda: log_start(cluster, topic) > 300, "retention by size")
    folder = cluster[1].partition_dir(topic)
    wait_until(lambda: len(list(folder.glob("*.log"))) <= 3, "the segments to go")


def trim_by_request(cluster, topic):
    wanted = [{"name": topic, "partitions": [{"partition_index": 0, "offset": 405}]}]
    with cluster.leader(topic).wire() as wire:
        answer = wire.call("DeleteRecords", 1, topics=wanted, timeout_ms=int(PATIENCE * 1000))
    assert answer.topics[0].partitions[0].low_watermark == 405


def trim_by_compaction(cluster, topic):
    wait_until(lambda: len(cluster.read(topic)) < 150, "compaction")


TRIMMINGS = {
    "retention": ({"retention.bytes": 3000, **SMALL_SEGMENTS}, trim_by_size),
    "delete-records": (SMALL_SEGMENTS, trim_by_request),
    "compaction": (COMPACTED, trim_by_compaction),
}


@contextlib.contextmanager
def confluent_reader(bootstrap, topic):
    consumer = confluent_kafka.Consumer(
        {
            "bootstrap.servers": bootstrap,
            "group.id": "unused",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "check.crcs": True,
            "fetch.wait.max.ms": 10,
        }
    )
    consumer.assign([confluent_kafka.TopicPartition(topic, 0, 0)])

    def next_record():
        message = consumer.poll(PATIENCE)
        assert message is not None and not message.error()
        return message.offset(), message.value()

    with contextlib.closing(consumer):
        yield next_record


@contextlib.contextmanager
def python_reader(bootstrap, topic):
    consumer = kafka.KafkaConsumer(
        bootstrap_servers=bootstrap,
        auto_offset_reset="earliest",
        max_partition_fetch_bytes=500,
        consumer_timeout_ms=PATIENCE * 1000,
    )
    consumer.assign([kafka.TopicPartition(topic, 0)])

    def next_record():
        message = next(consumer)
        return message.offset, message.value

    with contextlib.closing(consumer):
        yield next_record


@pytest.mark.parametrize("trimming", TRIMMINGS)
def test_clients_read_on_while_the_log_is_trimmed(cluster, trimming):
    config, trim = TRIMMINGS[trimming]
    topic = cluster.create_topic(config=config, assignment=[[1, 2]])
    write(cluster, topic, range(50))
    with (
        confluent_reader(cluster.bootstrap, topic) as racing,
        python_reader(cluster.bootstrap, topic) as lagging,
    ):
        seen = {reader: [reader()] for reader in (racing, lagging)}
        write(cluster, topic, range(50, 600))
        trim(cluster, topic)
        for reader, records in seen.items():
            while records[-1][0] < 599:
                records.append(reader())
    printed = run("kcat", "-C", "-b", cluster.bootstrap, "-t", topic, "-e", "-f", "%o %s\\n")
    fresh = [
        (int(line.split()[0]), line.split()[1].encode()) for line in printed.stdout.splitlines()
    ]

    remaining = {record.offset for record in cluster.read(topic)}
    assert {550, *range(593, 600)} <= remaining
    for records in (*seen.values(), fresh):
        offsets = [offset for offset, _ in records]
        assert offsets == sorted(set(offsets))
        assert remaining <= set(offsets)
        assert all(value == b"%d" % offset for offset, value in records)


@pytest.mark.parametrize("trimming", TRIMMINGS)
def test_a_new_follower_catches_up_on_a_trimmed_log(cluster, trimming):
    config, trim = TRIMMINGS[trimming]
    leader, follower = cluster[1], cluster[2]
    topic = cluster.create_topic(config=config, assignment=[[1, 2]])
    follower.stop()
    shutil.rmtree(follower.partition_dir(topic))
    cluster.wait_for_isr(topic, [1])
    write(cluster, topic, range(600))
    trim(cluster, topic)

    follower.start()
    cluster.wait_for_isr(topic, [1, 2])
    write(cluster, topic, range(600, 610))
    start = log_start(cluster, topic)
    leader.stop()

    try:
        assert cluster.leader(topic) is follower
        records = {record.offset: record.value for record in cluster.read(topic)}
        assert min(records) >= start
        assert all(value == b"%d" % offset for offset, value in records.items())
        needed = range(0, 610, 50) if trimming == "compaction" else range(min(records), 610)
        assert {*needed, *range(550, 610, 50), *range(603, 610)} <= set(records)
    finally:
        leader.start()


def test_old_records_go_on_time_and_leave_no_file_behind(cluster):
    topic = cluster.create_topic(config={"retention.ms": 500, **SMALL_SEGMENTS})
    write(cluster, topic, range(200))

    wait_until(lambda: log_start(cluster, topic) == 200, "every record to expire")

    for broker in cluster.running():
        folder = broker.partition_dir(topic)
        wait_until(
            lambda folder=folder: (
                [each.name for each in folder.glob("*.log*")] == [f"{200:020}.log"]
            ),
            f"{broker} to delete the segments",
        )


def test_a_quiet_compacted_topic_loses_its_tombstones_and_refuses_a_record_without_a_key(cluster):
    config = {**COMPACTED, "max.compaction.lag.ms": 100, "delete.retention.ms": 300}
    topic = cluster.create_topic(config=config)
    with cluster.leader(topic).wire() as wire:
        for record in [Record(b"1", key=b"a"), Record(b"1", key=b"b"), Record(None, key=b"a")]:
            assert wire.produce(topic, batch([record])).error_code == Error.NONE
        assert wire.produce(topic, batch([b"keyless"])).error_code == Error.INVALID_RECORD

    wait_until(lambda: [each.key for each in cluster.read(topic)] == [b"b"], "the tombstone to go")

    printed = run("kcat", "-C", "-b", cluster.bootstrap, "-t", topic, "-e", "-f", "%k")
    assert printed.stdout == "b"


def test_a_retried_batch_is_stored_once_across_restarts_and_leaders(cluster):
    topic = cluster.create_topic(assignment=[[2, 1]])
    batches = [batch([b"v"], producer_id=7, producer_epoch=0, sequence=n) for n in range(5)]

    def send_all():
        with cluster.leader(topic).wire() as wire:
            assert [wire.produce(topic, each).base_offset for each in batches] == [0, 1, 2, 3, 4]

    send_all()
    for broker, end in [(cluster[2], cluster[2].stop), (cluster[1], cluster[1].crash)]:
        end()
        send_all()
        broker.start()
        cluster.wait_for_isr(topic, [1, 2])
    assert [len(batches_in(each.stored_bytes(topic))) for each in cluster.running()] == [5, 5]


@pytest.mark.parametrize("retention", ["for ever", -1], ids=["bad value", "malformed znode"])
def test_nothing_is_deleted_by_default_while_a_topics_own_retention_cannot_be_read(
    new_cluster, retention
):
    cluster = new_cluster(1, {"log.retention.ms": 1, "log.retention.check.interval.ms": 50})
    kept = cluster.create_topic(config={"retention.ms": -1})
    write(cluster, kept, range(10))
    spoilt = json.dumps({"version": 1, "config": {"retention.ms": retention}})
    cluster.zk.set(f"/config/topics/{kept}", spoilt.encode())

    cluster[1].restart()

    cluster[1].wait_for_log(f"no record of {kept} is deleted")
    witness = cluster.create_topic()
    for end in (10, 20):
        write(cluster, witness, range(end - 10, end))
        wait_until(lambda end=end: log_start(cluster, witness) == end, "a retention check")
    assert log_start(cluster, kept) == 0

    with cluster[1].wire() as wire:
        resource = {"resource_type": 2, "resource_name": kept, "configs": []}
        assert not wire.call("AlterConfigs", 1, resources=[resource]).responses[0].error_code
    wait_until(lambda: log_start(cluster, kept) == 10, "retention to resume")


def test_both_internal_topics_are_compacted_and_still_load(new_cluster):
    small = {"offsets.topic.segment.bytes": 500, "transaction.state.log.segment.bytes": 500}
    cluster = new_cluster(1, {"log.cleaner.backoff.ms": 50, **small})
    topic, group, producer = cluster.create_topic(), Group(cluster), started_producer(cluster)
    for offset in range(30):
        assert producer.add_group(group) == Error.NONE
        assert producer.commit_offset(group, topic, offset) == Error.NONE
        assert producer.end(commit=offset != 29) == Error.NONE

    def left(internal, name):
        return [each for each in cluster.read(internal, home(name)) if name.encode() in each.key]

    wait_until(lambda: len(left(OFFSETS_TOPIC, group.id)) < 15, "the offsets to be compacted")
    wait_until(lambda: len(left(STATE_TOPIC, producer.name)) < 15, "the states to be compacted")
    cluster[1].restart()

    assert group.offsets() == {(topic, 0): 28}
    assert producer.end(commit=False) == Error.NONE
    assert producer.end(commit=True) == Error.INVALID_TXN_STATE
