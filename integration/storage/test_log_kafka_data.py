"""Data directories that Apache Kafka wrote are taken over as they lie."""

import json
import tarfile

import confluent_kafka
import pytest

from harness import PATIENCE, Error, Record, batch, wait_until

TIMESTAMP_TYPES = {
    confluent_kafka.TIMESTAMP_CREATE_TIME: "CreateTime",
    confluent_kafka.TIMESTAMP_LOG_APPEND_TIME: "LogAppendTime",
}


class Recording:
    """One tarball, running as broker 1, and what Kafka read from it."""

    def __init__(self, cluster, folder, name):
        self.cluster, self.broker, self.folder, self.name = cluster, cluster[1], folder, name
        for path, text in json.loads((folder / "znodes.json").read_text()).items():
            cluster.zk.create(path, (text or "").encode(), makepath=True)
        with tarfile.open(folder / f"{name}.tar.gz") as tarball:
            tarball.extractall(self.broker.log_dir)
        topics = [each for each in cluster.zk.get_children("/brokers/topics") if each[:2] != "__"]
        self.partitions = [
            (topic, index) for topic in topics for index in range(len(cluster.assignment(topic)))
        ]
        cluster.start()

    def expected(self, what):
        lines = (self.folder / f"{self.name}.{what}.jsonl").read_text().splitlines()
        return in_order(json.loads(line) for line in lines)

    def consume(self, isolation):
        for partition in self.partitions:
            self.cluster.leader(*partition)
        consumer = confluent_kafka.Consumer(
            {
                "bootstrap.servers": self.cluster.bootstrap,
                "group.id": "unused",
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "check.crcs": True,
                "fetch.wait.max.ms": 10,
                "isolation.level": isolation,
            }
        )
        start = confluent_kafka.OFFSET_BEGINNING
        consumer.assign([confluent_kafka.TopicPartition(*each, start) for each in self.partitions])
        records, unfinished = [], set(self.partitions)
        try:
            while unfinished:
                message = consumer.poll(PATIENCE)
                assert message is not None, f"{unfinished} never ended"
                if message.error():
                    assert message.error().code() == confluent_kafka.KafkaError._PARTITION_EOF
                    unfinished.discard((message.topic(), message.partition()))
                else:
                    records.append(described(message))
        finally:
            consumer.close()
        return in_order(records)

    def group_offsets(self):
        def fetch(group):
            answer = wire.call("OffsetFetch", 5, group_id=group, topics=None)
            return None if answer.error_code else answer

        groups = {each["group"] for each in self.expected("group-offsets")}
        with self.broker.wire() as wire:
            return in_order(
                {
                    "group": group,
                    "topic": topic.name,
                    "partition": each.partition_index,
                    "offset": each.committed_offset,
                    "metadata": each.metadata,
                }
                for group in groups
                for topic in wait_until(lambda group=group: fetch(group), f"{group} to load").topics
                for each in topic.partitions
            )


def in_order(rows):
    return sorted(
        rows, key=lambda row: (row.get("group"), row["topic"], row["partition"], row["offset"])
    )


def text(data):
    return None if data is None else data.decode()


def described(message):
    kind, timestamp = message.timestamp()
    return {
        "topic": message.topic(),
        "partition": message.partition(),
        "offset": message.offset(),
        "timestamp": timestamp,
        "timestamp_type": TIMESTAMP_TYPES[kind],
        "key": text(message.key()),
        "value": text(message.value()),
        "headers": [[key, text(value)] for key, value in message.headers() or []],
    }


@pytest.fixture(params=["log-dir", "log-dir-killed"])
def recording(request, new_cluster, kafka_fixtures):
    settings = {
        "offsets.topic.num.partitions": 5,
        "transaction.state.log.num.partitions": 5,
        "offsets.retention.minutes": 20000000,
        "log.cleaner.enable": False,
    }
    cluster = new_cluster(1, settings, start=False)
    return Recording(cluster, kafka_fixtures / "cluster", request.param)


def test_records_and_group_offsets_are_those_that_kafka_gives(recording):
    for isolation in ("read_uncommitted", "read_committed"):
        assert recording.consume(isolation) == recording.expected(isolation)
    assert recording.group_offsets() == recording.expected("group-offsets")
    assert "damaged" not in recording.broker.log()


def live_keys(records):
    latest = {each["key"]: each["value"] for each in records if each["topic"] == "compacted"}
    return {key: value for key, value in latest.items() if value is not None}


def test_writing_compacting_and_restarting_work_on_kafkas_files(recording):
    cluster, broker = recording.cluster, recording.broker
    before = recording.expected("read_uncommitted")
    live = live_keys(before)
    deleted, changed = sorted(live)[:2]
    with broker.wire() as wire:
        for topic, index in recording.partitions:
            cluster.leader(topic, index)
            answer = wire.produce(topic, batch([Record(b"v", key=b"new")]), index)
            assert answer.error_code == Error.NONE
        for record in [
            Record(None, key=deleted.encode()),
            *[Record(b"x" * 500, key=changed.encode())] * 30,
        ]:
            assert wire.produce("compacted", batch([record])).error_code == Error.NONE
    del live[deleted]
    live |= {"new": "v", changed: "x" * 500}

    broker.crash()
    # The recording keeps the topic from being compacted any further.
    settings = cluster.znode("/config/topics/compacted")
    settings["config"]["min.cleanable.dirty.ratio"] = "0.1"
    cluster.zk.set("/config/topics/compacted", json.dumps(settings).encode())
    broker.settings |= {"log.cleaner.enable": True, "log.cleaner.backoff.ms": 50}
    broker.start()
    broker.wait_for_log("compacted compacted-0")
    broker.restart()

    after = recording.consume("read_uncommitted")
    assert live_keys(after) == live
    assert sum(each["topic"] == "compacted" and each["key"] == changed for each in after) < 10
    added = {(each["topic"], each["partition"]) for each in after if each["key"] == "new"}
    assert added == set(recording.partitions)
    untouched = [each for each in after if each["topic"] != "compacted" and each["key"] != "new"]
    assert untouched == [each for each in before if each["topic"] != "compacted"]
    assert recording.group_offsets() == recording.expected("group-offsets")
