"""ListOffsets, OffsetForLeaderEpoch and DeleteRecords, at every version."""

import pytest

from harness import EARLIEST, LATEST, Error, Record, batch, wait_until
from harness.coordinators import started_producer

ANY_REPLICA = -2
MAX_TIMESTAMP, EARLIEST_LOCAL, LATEST_TIERED = -3, -4, -5


@pytest.fixture(scope="module")
def dated(cluster):
    """Offsets 0 to 4, with timestamps partly out of order."""
    topic = cluster.create_topic(assignment=[[1, 2]], config={"retention.ms": -1})
    with cluster[1].wire() as wire:
        for timestamps in ([100, 300, 200], [400, 500]):
            records = [Record(b"a" * 100, timestamp=each) for each in timestamps]
            wire.produce(topic, batch(records, "gzip"))
    return topic


@pytest.fixture
def wire(cluster):
    with cluster[1].wire() as connection:
        yield connection


@pytest.mark.parametrize("version", range(1, 10))
def test_a_time_finds_the_first_offset_at_or_after_it(dated, wire, version):
    expected = {
        EARLIEST: (0, -1),
        LATEST: (5, -1),
        0: (0, 100),
        150: (1, 300),
        300: (1, 300),
        450: (4, 500),
        501: (-1, -1),
    }
    for time, (offset, timestamp) in expected.items():
        found = wire.list_offset(dated, time, version=version)
        assert (found.error_code, found.offset, found.timestamp) == (0, offset, timestamp), time
        assert found.leader_epoch == (0 if version >= 4 and offset >= 0 else -1), time


@pytest.mark.parametrize("version", range(6, 10))
def test_each_named_time_is_known_from_its_version_on(dated, wire, version):
    known = {MAX_TIMESTAMP: (7, 4, 500), EARLIEST_LOCAL: (8, 0, -1), LATEST_TIERED: (9, -1, -1)}
    for time, (since, *place) in (known | {-6: (10,)}).items():
        found = wire.list_offset(dated, time, version=version)
        expected = [Error.NONE, *place] if version >= since else [Error.UNSUPPORTED_VERSION, -1, -1]
        assert [found.error_code, found.offset, found.timestamp] == expected, time


@pytest.mark.parametrize("segment_bytes", [200, 1 << 20])
def test_the_max_timestamp_is_that_of_a_record_which_can_be_read(cluster, wire, segment_bytes):
    config = {"retention.ms": -1, "segment.bytes": segment_bytes, "index.interval.bytes": 1}
    topic = cluster.create_topic(assignment=[[1]], config=config)

    def newest(**fields):
        found = wire.list_offset(topic, MAX_TIMESTAMP, version=7, **fields)
        return found.error_code, found.offset, found.timestamp

    assert newest() == (0, -1, -1)
    for timestamps in ([100, 900, 700], [200], [700, 300]):
        wire.produce(topic, batch([Record(b"a" * 30, timestamp=each) for each in timestamps]))
    assert newest() == (0, 1, 900)
    delete_before(wire, topic, 2)
    assert newest() == (0, 2, 700)

    producer = started_producer(cluster)
    producer.add(topic)
    assert producer.produce(topic, b"undecided") == Error.NONE
    assert newest()[1] == 6
    assert newest(isolation_level=1) == (0, 2, 700)
    delete_before(wire, topic, 5)
    assert newest(isolation_level=1) == (0, 5, 300)


@pytest.mark.parametrize(
    ("time", "most", "offsets"),
    [(LATEST, 1, [5]), (LATEST, 9, [5, 0]), (EARLIEST, 9, [0]), (1, 9, [])],
)
def test_v0_lists_segment_boundaries(dated, wire, time, most, offsets):
    partitions = [{"partition_index": 0, "timestamp": time, "max_num_offsets": most}]
    topics = [{"name": dated, "partitions": partitions}]
    answer = wire.call("ListOffsets", 0, replica_id=-1, topics=topics)
    assert answer.topics[0].partitions[0].old_style_offsets == offsets


def test_list_offsets_refuses_the_wrong_broker_partition_or_epoch(cluster, dated, wire):
    assert wire.list_offset(dated, partition=1).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION
    assert wire.list_offset(dated, current_leader_epoch=1).error_code == Error.UNKNOWN_LEADER_EPOCH
    with cluster[2].wire() as follower:
        assert follower.list_offset(dated).error_code == Error.NOT_LEADER_FOR_PARTITION
        assert follower.list_offset(dated, replica_id=ANY_REPLICA).offset == 5


def test_a_partition_listed_twice_is_an_invalid_request(dated, wire):
    topics = [{"name": dated, "partitions": [{"partition_index": 0, "timestamp": LATEST}] * 2}]
    answer = wire.call("ListOffsets", 5, replica_id=-1, topics=topics)
    assert {each.error_code for each in answer.topics[0].partitions} == {Error.INVALID_REQUEST}


def end_of_epoch(wire, topic, epoch, version=3, **more):
    topics = [{"topic": topic, "partitions": [{"partition": 0, "leader_epoch": epoch, **more}]}]
    return wire.call("OffsetForLeaderEpoch", version, topics=topics).topics[0].partitions[0]


def test_each_leader_epoch_ends_where_the_next_begins(new_cluster):
    cluster = new_cluster(2)
    topic = cluster.create_topic(assignment=[[1, 2]])
    with cluster[1].wire() as wire, cluster[2].wire() as heir:
        wire.produce(topic, batch([b"a", b"b"]))
        assert end_of_epoch(heir, topic, 0).error_code == Error.NOT_LEADER_FOR_PARTITION
        cluster[1].crash()
        cluster.leader(topic)
        heir.produce(topic, batch([b"c"]))
        for version in range(5):
            ends = [end_of_epoch(heir, topic, epoch, version) for epoch in (-1, 0, 1, 2)]
            assert [each.end_offset for each in ends] == [-1, 2, 3, -1]
            if version >= 1:
                assert [each.leader_epoch for each in ends] == [-1, 0, 1, -1]
        errors = [end_of_epoch(heir, topic, 0, current_leader_epoch=n).error_code for n in range(3)]
        assert errors == [Error.FENCED_LEADER_EPOCH, Error.NONE, Error.UNKNOWN_LEADER_EPOCH]


def delete_before(wire, topic, offset, version=1):
    topics = [{"name": topic, "partitions": [{"partition_index": 0, "offset": offset}]}]
    answer = wire.call("DeleteRecords", version, topics=topics, timeout_ms=60000)
    result = answer.topics[0].partitions[0]
    return result.error_code, result.low_watermark


@pytest.mark.parametrize("version", range(3))
def test_delete_records_raises_the_log_start_on_every_replica(cluster, wire, version):
    topic = cluster.create_topic(assignment=[[1, 2, 3]])
    for _ in range(5):
        wire.produce(topic, batch([b"a"]))

    assert delete_before(wire, topic, 3, version) == (Error.NONE, 3)

    for broker in cluster.running():
        with broker.wire() as replica:
            assert replica.list_offset(topic, EARLIEST, replica_id=ANY_REPLICA).offset == 3
    assert wire.fetch(topic, 2).error_code == Error.OFFSET_OUT_OF_RANGE
    assert delete_before(wire, topic, 1, version) == (Error.NONE, 3), "it never falls"
    assert delete_before(wire, topic, -1, version) == (Error.NONE, 5), "-1 is the high watermark"


def test_delete_records_refuses_what_it_may_not_delete(cluster, dated, wire):
    compacted = cluster.create_topic(assignment=[[1]], config={"cleanup.policy": "compact"})
    assert delete_before(wire, compacted, 0) == (Error.POLICY_VIOLATION, -1)
    assert delete_before(wire, dated, 6) == (Error.OFFSET_OUT_OF_RANGE, -1)
    assert delete_before(wire, dated, -2) == (Error.OFFSET_OUT_OF_RANGE, -1)
    assert delete_before(wire, "absent", 0) == (Error.UNKNOWN_TOPIC_OR_PARTITION, -1)
    with cluster[2].wire() as follower:
        assert delete_before(follower, dated, 1) == (Error.NOT_LEADER_FOR_PARTITION, -1)
    assert wire.list_offset(dated, EARLIEST).offset == 0


def test_a_new_leader_withholds_the_latest_offset_until_its_watermark_has_caught_up(new_cluster):
    cluster = new_cluster(3, {"replica.lag.time.max.ms": 600_000}, controller=2)
    topic = cluster.create_topic(assignment=[[1, 2, 3]])
    cluster[3].freeze()
    with cluster[1].wire() as wire, cluster[2].wire() as heir:
        wire.produce(topic, batch([b"uncommitted"]), acks=1)
        wait_until(lambda: cluster[2].stored_bytes(topic), "the heir to copy the record")
        cluster[1].crash()
        wait_until(lambda: heir.list_offset(topic, EARLIEST).error_code == Error.NONE)

        assert heir.list_offset(topic, version=5).error_code == Error.OFFSET_NOT_AVAILABLE
        assert heir.list_offset(topic, version=4).error_code == Error.LEADER_NOT_AVAILABLE

        cluster[3].thaw()
        wait_until(lambda: heir.list_offset(topic).offset == 1)
