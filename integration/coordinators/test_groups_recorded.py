"""The coordinators read what Apache Kafka 2.4.1 stored, and store what it would have."""

import json
import re
import struct
import tarfile

import pytest

from harness import Error, records_in, string, wait_until
from harness.coordinators import OFFSETS_TOPIC, STATE_TOPIC, Group, Member, Transactional

LIKE_THE_RECORDING = {
    "offsets.topic.num.partitions": 5,
    "transaction.state.log.num.partitions": 5,
    "offsets.retention.minutes": 20_000_000,
    "transaction.max.timeout.ms": 2**31 - 1,
}
UUID_OR_TIMESTAMP = re.compile(rb"(?s)[0-9a-f]{8}-[-0-9a-f]{27}|\x00\x00\x01[\x70-\xff].{4}")


def comparable(log):
    """The keys and values in a segment, without what differs from run to run."""
    return [(record.key, UUID_OR_TIMESTAMP.sub(b"?", record.value)) for record in records_in(log)]


@pytest.fixture
def recorded_log(kafka_fixtures):
    def read(partition):
        with tarfile.open(kafka_fixtures / "cluster/log-dir.tar.gz") as archive:
            return archive.extractfile(f"{partition}/{0:020}.log").read()

    return read


@pytest.mark.parametrize("tarball", ["log-dir", "log-dir-killed"])
def test_a_java_brokers_groups_are_loaded(new_cluster, kafka_fixtures, tarball):
    cluster, folder = new_cluster(1, LIKE_THE_RECORDING, start=False), kafka_fixtures / "cluster"
    for path, data in json.loads((folder / "znodes.json").read_text()).items():
        cluster.zk.create(path, (data or "").encode(), makepath=True)
    with tarfile.open(folder / f"{tarball}.tar.gz") as archive:
        archive.extractall(cluster[1].log_dir, filter="data")
    cluster.start()

    lines = (folder / f"{tarball}.group-offsets.jsonl").read_text().splitlines()
    expected = [tuple(json.loads(line).values()) for line in lines]
    found = [
        (name, topic.name, each.partition_index, each.committed_offset, each.metadata)
        for name in sorted({name for name, *_ in expected})
        for topic in Group(cluster, name).call("OffsetFetch", 6, group_id=name, topics=None).topics
        for each in topic.partitions
    ]
    assert found == expected
    described = Group(cluster, "java-group").describe()
    assert (described.group_state, described.protocol_type) == ("Empty", "consumer")
    assert "skipping the record" not in cluster[1].log()


def test_a_group_is_stored_in_kafkas_bytes(new_cluster, recorded_log):
    cluster = new_cluster(1, LIKE_THE_RECORDING)
    topic, group = cluster.create_topic("segments"), Group(cluster, "java-group")
    topics = struct.pack(">hi", 1, 1) + string(topic)
    member = Member(group, topics + struct.pack(">i", -1) + bytes(4), session_timeout_ms=10_000)
    member.join(3, "consumer-java-group-1", rebalance_timeout_ms=300_000)
    member.sync(topics + struct.pack(">iii", 1, 0, -1))
    identity = {"member_id": member.id, "generation_id_or_member_epoch": member.generation}
    entry = {"committed_metadata": "第一次", "committed_leader_epoch": 0}
    for offset in range(25, 126, 25):
        assert group.commit(topic, offset, 8, entry, **identity) == Error.NONE
    member.leave()

    def stored():
        return comparable(cluster[1].stored_bytes(OFFSETS_TOPIC, 0))

    # As in Kafka, the answer to LeaveGroup does not wait for the group's record.
    wait_until(lambda: len(stored()) >= 7, "the record of the empty group")
    assert stored() == comparable(recorded_log(f"{OFFSETS_TOPIC}-0"))[:7]


def test_a_transaction_is_stored_in_kafkas_bytes(new_cluster, recorded_log):
    cluster = new_cluster(1, LIKE_THE_RECORDING)
    topic = cluster.create_topic("transactions")
    with cluster[1].wire() as wire:
        for _ in range(4):
            wire.call("InitProducerId", 0, transactional_id=None)
    producer = Transactional(cluster, "txn-c")
    producer.init(timeout_ms=2**31 - 1)
    producer.add(topic)

    stored = comparable(cluster[1].stored_bytes(STATE_TOPIC, 0))
    assert stored == comparable(recorded_log(f"{STATE_TOPIC}-0"))


def test_a_java_coordinators_markers_are_answered_as_kafka_does(new_cluster, kafka_fixtures):
    cluster = new_cluster(1)
    cluster.create_topic("orders", partitions=2)
    with cluster[1].wire() as wire:
        for outcome in ("commit", "abort"):
            files = sorted(kafka_fixtures.glob(f"control-rpcs/write-txn-markers-{outcome}.*"))
            request, response = (bytes.fromhex(f.read_text().splitlines()[2])[4:] for f in files)
            wire.send_frame(request)
            assert wire.receive_frame() == response
        assert wire.list_offset("orders", partition=1).offset == 2
