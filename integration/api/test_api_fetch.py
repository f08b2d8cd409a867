"""Fetch: every version, its limits, its waiting and its sessions."""

import uuid

import pytest

from harness import Error, batch, batches_in, records_in

AN_HOUR_MS = 3_600_000
READ_COMMITTED = 1


@pytest.fixture(scope="module")
def filled(cluster):
    """Two partitions led by broker 1, each with three batches of three records."""
    topic = cluster.create_topic(assignment=[[1, 2], [1, 2]])
    with cluster[1].wire() as wire:
        for partition in range(2):
            for first in (0, 3, 6):
                wire.produce(topic, batch(b"%d" % n for n in range(first, first + 3)), partition)
    return topic


@pytest.fixture
def wire(cluster):
    with cluster[1].wire() as connection:
        yield connection


def wanted(topic, offsets, **more):
    partitions = [
        {"partition": partition, "fetch_offset": offset, "partition_max_bytes": 1 << 20, **more}
        for partition, offset in offsets.items()
    ]
    return {"topic": topic, "partitions": partitions}


def offsets_in(answer):
    return {
        partition.partition_index: [record.offset for record in records_in(partition.records)]
        for topic in answer.responses
        for partition in topic.partitions
    }


@pytest.mark.parametrize("version", range(13))
def test_every_version_reads_in_a_format_that_it_knows(filled, wire, version):
    # Conversion makes records larger, so that one answer may not hold them all.
    read = []
    while len(read) < 9:
        answer = wire.fetch(filled, len(read), version=version)
        assert (answer.error_code, answer.high_watermark) == (Error.NONE, 9)
        assert (records := records_in(answer.records))
        read += [(record.offset, int(record.value)) for record in records]
    assert read == [(n, n) for n in range(9)]
    assert {each.magic for each in batches_in(answer.records)} == {min(version // 2, 2)}
    assert answer.last_stable_offset == (9 if version >= 4 else -1)
    assert answer.log_start_offset == (0 if version >= 5 else -1)
    assert answer.preferred_read_replica == -1


def test_a_fetch_from_the_middle_of_a_batch_returns_that_whole_batch(filled, wire):
    assert [each.base_offset for each in batches_in(wire.fetch(filled, 5).records)] == [3, 6]


def test_only_the_first_batch_may_exceed_the_limits(filled, wire):
    one = wire.fetch(filled, partition_max_bytes=1)
    assert [each.base_offset for each in batches_in(one.records)] == [0]
    both = wire.call("Fetch", 11, max_bytes=1, topics=[wanted(filled, {1: 3, 0: 0})])
    assert offsets_in(both) == {1: [3, 4, 5], 0: []}


def test_a_topic_appears_once_in_an_answer(filled, wire):
    answer = wire.call("Fetch", 11, topics=[wanted(filled, {0: 6}), wanted(filled, {1: 6})])
    assert len(answer.responses) == 1
    assert offsets_in(answer) == {0: [6, 7, 8], 1: [6, 7, 8]}


@pytest.mark.parametrize("version", [0, 4, 11, 12])
@pytest.mark.parametrize(
    ("request_fields", "error"),
    [
        ({"offset": 10}, Error.OFFSET_OUT_OF_RANGE),
        ({"offset": -1}, Error.OFFSET_OUT_OF_RANGE),
        ({"partition": 2}, Error.UNKNOWN_TOPIC_OR_PARTITION),
    ],
)
def test_an_error_comes_at_once_with_empty_records(filled, wire, version, request_fields, error):
    waiting = {"min_bytes": 1, "max_wait_ms": AN_HOUR_MS}
    answer = wire.fetch(filled, version=version, **request_fields, **waiting)
    assert (answer.error_code, answer.records) == (error, b"")


def test_a_follower_serves_consumers_only_from_v11(cluster, filled):
    with cluster[2].wire() as follower, cluster[3].wire() as stranger:
        assert follower.fetch(filled, version=10).error_code == Error.NOT_LEADER_FOR_PARTITION
        assert follower.fetch(filled, version=11).error_code == Error.NONE
        assert stranger.fetch(filled, version=11).error_code == Error.NOT_LEADER_FOR_PARTITION


def test_zstd_is_kept_from_fetchers_too_old_for_it(cluster, wire):
    topic = cluster.create_topic(assignment=[[1]], config={"compression.type": "zstd"})
    wire.produce(topic, batch([b"a" * 500], "zstd"))
    assert wire.fetch(topic, version=9).error_code == Error.UNSUPPORTED_COMPRESSION_TYPE
    assert wire.fetch(topic, version=10).error_code == Error.NONE


@pytest.mark.parametrize("isolation_level", [0, READ_COMMITTED])
def test_a_waiting_fetch_is_answered_once_min_bytes_have_come(cluster, wire, isolation_level):
    topic = cluster.create_topic(assignment=[[1, 2]])
    wire.send_fetch(topic, min_bytes=1500, max_wait_ms=AN_HOUR_MS, isolation_level=isolation_level)
    with cluster[1].wire() as producer:
        for _ in range(2):
            producer.produce(topic, batch([b"a" * 1000]))
    assert len(records_in(wire.receive_fetch().records)) == 2


def test_a_fetch_that_waits_for_min_bytes_is_answered_when_its_segment_ends(cluster, wire):
    topic = cluster.create_topic(assignment=[[1]], config={"segment.bytes": 1500})
    wire.send_fetch(topic, min_bytes=100_000, max_wait_ms=AN_HOUR_MS)
    with cluster[1].wire() as producer:
        for _ in range(2):
            producer.produce(topic, batch([b"a" * 1000]))
    assert len(records_in(wire.receive_fetch().records)) == 1


def test_a_waiting_fetch_takes_what_there_is_at_max_wait(filled, wire):
    assert wire.fetch(filled, 9, min_bytes=1, max_wait_ms=50).records == b""
    assert len(records_in(wire.fetch(filled, 6, min_bytes=10_000, max_wait_ms=50).records)) == 3


def test_a_waiting_fetch_ends_when_its_topic_is_deleted(cluster, wire):
    topic = cluster.create_topic(assignment=[[1]])
    wire.send_fetch(topic, min_bytes=1, max_wait_ms=AN_HOUR_MS)
    cluster.zk.create(f"/admin/delete_topics/{topic}")
    gone = (Error.UNKNOWN_TOPIC_OR_PARTITION, Error.NOT_LEADER_FOR_PARTITION)
    assert wire.receive_fetch().error_code in gone


def test_a_fetch_larger_than_the_socket_buffers_arrives_whole(cluster, wire):
    topic = cluster.create_topic(assignment=[[1]])
    for number in range(20):
        wire.produce(topic, batch([bytes([number]) * 900_000]))
    for _ in range(2):
        wire.send_fetch(topic, partition_max_bytes=50 << 20)
    for _ in range(2):
        assert wire.receive_fetch().records == cluster[1].stored_bytes(topic)


class Session:
    def __init__(self, wire, version, topics):
        self.wire, self.version, self.id, self.epoch = wire, version, 0, 0
        self.opening = self.fetch(topics=topics)
        self.id = self.opening.session_id

    def fetch(self, **fields):
        place = {"session_id": self.id, "session_epoch": self.epoch}
        self.epoch += 1
        return self.wire.call("Fetch", self.version, **place | fields)


@pytest.mark.parametrize("version", range(7, 13))
def test_a_session_carries_only_what_has_changed(cluster, wire, version):
    topic = cluster.create_topic(assignment=[[1], [1], [1]])
    session = Session(wire, version, [wanted(topic, {0: 0, 1: 0})])
    assert session.id != 0
    assert offsets_in(session.opening) == {0: [], 1: []}
    assert offsets_in(session.fetch()) == {}

    wire.produce(topic, batch([b"a"]), partition=1)
    assert offsets_in(session.fetch()) == {1: [0]}
    assert offsets_in(session.fetch()) == {1: [0]}, "the offset moves only when the client says"
    assert offsets_in(session.fetch(topics=[wanted(topic, {1: 1, 2: 0})])) == {2: []}

    wire.produce(topic, batch([b"a"]), partition=0)
    forgotten = [{"topic": topic, "partitions": [0]}]
    assert offsets_in(session.fetch(forgotten_topics_data=forgotten)) == {}


def test_a_session_gives_each_partition_its_turn_under_max_bytes(filled, wire):
    session = Session(wire, 11, [wanted(filled, {0: 9, 1: 9})])
    session.fetch(topics=[wanted(filled, {0: 0, 1: 0})], max_bytes=1)
    turns = [offsets_in(session.fetch(max_bytes=1)) for _ in range(2)]
    assert {partition for turn in turns for partition, offsets in turn.items() if offsets} == {0, 1}


def test_a_session_refuses_a_wrong_epoch_and_can_be_closed(filled, wire):
    session = Session(wire, 11, [wanted(filled, {0: 9})])
    assert session.fetch(session_epoch=5).error_code == Error.INVALID_FETCH_SESSION_EPOCH
    closing = session.fetch(session_epoch=-1, topics=[wanted(filled, {1: 6})])
    assert (closing.session_id, offsets_in(closing)) == (0, {1: [6, 7, 8]})
    assert session.fetch(session_epoch=1).error_code == Error.FETCH_SESSION_ID_NOT_FOUND


def test_every_fetch_of_a_session_is_checked_against_the_leader_epoch(new_cluster):
    cluster = new_cluster(2)
    topic = cluster.create_topic(assignment=[[1, 2]])
    with cluster[1].wire() as wire:
        assert wire.fetch(topic, current_leader_epoch=1).error_code == Error.UNKNOWN_LEADER_EPOCH
        session = Session(wire, 11, [wanted(topic, {0: 0}, current_leader_epoch=0)])
        cluster[2].crash()
        answer = session.fetch(min_bytes=1, max_wait_ms=AN_HOUR_MS)
    assert answer.responses[0].partitions[0].error_code == Error.FENCED_LEADER_EPOCH


def test_a_reader_is_told_at_once_where_its_records_part_from_the_log(new_cluster):
    cluster = new_cluster(2)
    topic = cluster.create_topic(assignment=[[1, 2]])
    cluster.write(topic, [b"a", b"b"])
    cluster[1].crash()
    cluster.write(topic, [b"c", b"d"])
    epoch = cluster.state(topic).leader_epoch

    def fetch(offset, last_epoch):
        topics = [wanted(topic, {0: offset}, last_fetched_epoch=last_epoch)]
        with cluster[2].wire() as wire:
            answer = wire.call("Fetch", 12, topics=topics, min_bytes=1, max_wait_ms=AN_HOUR_MS)
        found = answer.responses[0].partitions[0]
        end = found.diverging_epoch
        return found.error_code, end and (end.epoch, end.end_offset), bool(found.records)

    assert fetch(2, 0) == fetch(3, epoch) == (Error.NONE, None, True)
    assert fetch(3, 0) == (Error.NONE, (0, 2), False)
    assert fetch(9, epoch) == (Error.NONE, (epoch, 4), False)
    assert fetch(3, epoch + 1) == (Error.OFFSET_OUT_OF_RANGE, None, False)


def test_a_session_of_version_12_is_closed_by_a_later_version(filled, wire):
    session = Session(wire, 12, [wanted(filled, {0: 9})])
    assert session.fetch().error_code == Error.NONE
    assert wire.call("Fetch", 17, session_id=session.id, session_epoch=-1).error_code == Error.NONE
    assert session.fetch().error_code == Error.FETCH_SESSION_ID_NOT_FOUND


@pytest.mark.parametrize("version", range(13, 18))
def test_a_fetch_by_topic_id_finds_no_topic(wire, version):
    some_id = uuid.uuid4()
    topics = [{"topic_id": some_id, "partitions": [{"partition": 3}]}]
    [topic] = wire.call("Fetch", version, topics=topics, max_wait_ms=AN_HOUR_MS).responses
    [answer] = topic.partitions
    assert (topic.topic_id, answer.partition_index) == (some_id, 3)
    assert answer.error_code == Error.UNKNOWN_TOPIC_ID
    continued = wire.call("Fetch", version, session_id=1, session_epoch=1)
    assert continued.error_code == Error.FETCH_SESSION_ID_NOT_FOUND
