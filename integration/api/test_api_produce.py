"""Produce: every version, the order of pipelined requests, and batches that must be refused."""

import struct
import time

import pytest

from harness import (
    CODECS,
    Error,
    Record,
    batch,
    batches_in,
    legacy_set,
    records_in,
    reseal,
    wait_until,
)

# Positions in a batch's header.
BASE_OFFSET, LENGTH, LEADER_EPOCH, ATTRIBUTES = 0, 8, 12, 21
LAST_OFFSET_DELTA, MAX_TIMESTAMP, COUNT, RECORDS = 23, 35, 57, 61
CONTROL_FLAG = 0x20

COMPRESSIBLE = [b"a" * 500, b"b" * 500]


def edited(data, position, layout, value):
    copy = bytearray(data)
    struct.pack_into(layout, copy, position, value)
    return bytes(copy)


@pytest.fixture
def topic(cluster):
    return cluster.create_topic(assignment=[[1, 2, 3]])


@pytest.fixture
def wire(cluster):
    with cluster[1].wire() as connection:
        yield connection


def test_every_version_appends(cluster, topic, wire):
    for version in range(12):
        value = [b"v%d" % version]
        records = batch(value) if version >= 3 else legacy_set(value, magic=version // 2)
        answer = wire.produce(topic, records, version=version)
        assert (answer.error_code, answer.base_offset) == (Error.NONE, version)
        assert answer.log_append_time_ms == -1
        assert answer.log_start_offset == (0 if version >= 5 else -1)
    assert cluster.values(topic) == [b"v%d" % each for each in range(12)]
    cluster.assert_replicas_identical(topic)


@pytest.mark.parametrize("codec", CODECS)
def test_a_batch_is_stored_as_sent_but_for_its_offset_and_epoch(cluster, topic, wire, codec):
    sent = batch(COMPRESSIBLE, codec)
    for _ in range(2):
        assert wire.produce(topic, edited(sent, LEADER_EPOCH, ">i", 77)).error_code == Error.NONE
    first = edited(sent, LEADER_EPOCH, ">i", 0)
    assert cluster[1].stored_bytes(topic) == first + edited(first, BASE_OFFSET, ">q", 2)


def test_an_unset_max_timestamp_is_recomputed(topic, wire):
    sent = batch([Record(b"a", timestamp=900), Record(b"b", timestamp=700)])
    wire.produce(topic, reseal(edited(sent, MAX_TIMESTAMP, ">q", -1)))
    assert batches_in(wire.fetch(topic).records)[0].max_timestamp == 900


def test_log_append_time_replaces_the_producers(cluster, wire):
    config = {"message.timestamp.type": "LogAppendTime"}
    topic = cluster.create_topic(assignment=[[1]], config=config)
    before = int(time.time() * 1000)
    stamp = wire.produce(topic, batch([Record(b"a", timestamp=5)])).log_append_time_ms
    assert before <= stamp <= time.time() * 1000
    assert [each.timestamp for each in records_in(wire.fetch(topic).records)] == [stamp]


def test_pipelined_requests_take_effect_and_are_answered_in_order(topic, wire):
    for number in range(300):
        wire.send_produce(topic, batch([b"%d" % number]), acks=[-1, 1, 0][number % 3])
    wire.send_produce(topic, batch([b"300"]))
    wire.send_fetch(topic)
    answered = [number for number in range(301) if number % 3 != 2]
    assert [wire.receive_produce().base_offset for _ in answered] == answered
    assert [int(each.value) for each in records_in(wire.receive_fetch().records)] == [*range(301)]


def test_a_produce_that_waits_for_followers_does_not_hold_up_the_next(cluster, topic, wire):
    cluster[3].freeze()
    try:
        for value in (b"first", b"second"):
            wire.send_produce(topic, batch([value]))
        wait_until(lambda: b"second" in cluster[1].stored_bytes(topic), "the second append")
        with cluster[1].wire() as consumer:
            assert consumer.list_offset(topic).offset == 0
    finally:
        cluster[3].thaw()
    assert [wire.receive_produce().base_offset for _ in range(2)] == [0, 1]


def test_an_error_under_acks_0_closes_the_connection(wire):
    wire.send_produce("absent", batch([b"a"]), acks=0)
    assert wire.is_closed_by_peer()


def test_each_partition_gets_its_own_result(cluster, wire):
    topic = cluster.create_topic(assignment=[[1, 2], [2, 1], [2, 3]])
    data = [
        {"name": name, "partition_data": [{"index": i, "records": batch([b"a"])} for i in indexes]}
        for name, indexes in [(topic, [0, 1, 2, 3, -1]), ("absent", [0]), ("../x", [0])]
    ]
    answer = wire.call("Produce", 8, acks=-1, timeout_ms=60000, topic_data=data)
    assert {
        (each.name, partition.index): partition.error_code
        for each in answer.responses
        for partition in each.partition_responses
    } == {
        (topic, 0): Error.NONE,
        (topic, 1): Error.NOT_LEADER_FOR_PARTITION,
        (topic, 2): Error.NOT_LEADER_FOR_PARTITION,
        (topic, 3): Error.UNKNOWN_TOPIC_OR_PARTITION,
        (topic, -1): Error.UNKNOWN_TOPIC_OR_PARTITION,
        ("absent", 0): Error.UNKNOWN_TOPIC_OR_PARTITION,
        ("../x", 0): Error.UNKNOWN_TOPIC_OR_PARTITION,
    }


GOOD = batch(COMPRESSIBLE)
GZIP = batch(COMPRESSIBLE, "gzip")


def with_count(data, count):
    return reseal(edited(edited(data, COUNT, ">i", count), LAST_OFFSET_DELTA, ">i", count - 1))


REFUSED = {
    "wrong CRC": (GOOD[:-2] + b"?\0", {}, Error.CORRUPT_MESSAGE),
    "length below a header's": (edited(GOOD, LENGTH, ">i", 5), {}, Error.CORRUPT_MESSAGE),
    "cut short": (GOOD[:-10], {}, Error.INVALID_RECORD),
    "no batch": (b"", {}, Error.INVALID_RECORD),
    "two batches": (GOOD + GOOD, {}, Error.INVALID_RECORD),
    "count against offsets": (reseal(edited(GOOD, COUNT, ">i", 3)), {}, Error.INVALID_RECORD),
    "count too high": (with_count(GOOD, 3), {}, Error.INVALID_RECORD),
    "count too low": (with_count(GOOD, 1), {}, Error.INVALID_RECORD),
    "count too low, compressed": (with_count(GZIP, 1), {}, Error.INVALID_RECORD),
    "no records": (with_count(GOOD[:RECORDS], 0), {}, Error.INVALID_RECORD),
    "base offset not 0": (edited(GOOD, BASE_OFFSET, ">q", 9), {}, Error.INVALID_RECORD),
    "control batch": (
        reseal(edited(GOOD, ATTRIBUTES, ">h", CONTROL_FLAG)),
        {},
        Error.INVALID_RECORD,
    ),
    "old format in v3": (legacy_set([b"a"], magic=1), {"version": 3}, Error.INVALID_RECORD),
    "zstd in v6": (batch(COMPRESSIBLE, "zstd"), {"version": 6}, Error.UNSUPPORTED_COMPRESSION_TYPE),
    "too large": (batch([b"a" * 1_000_100]), {}, Error.MESSAGE_SIZE_TOO_LARGE),
    "acks=2": (GOOD, {"acks": 2}, Error.INVALID_REQUIRED_ACKS),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_bad_batch_gets_kafkas_error_and_is_not_stored(cluster, topic, wire, fault):
    records, options, error = REFUSED[fault]
    answer = wire.produce(topic, records, **options)
    assert (answer.error_code, answer.base_offset) == (error, -1)
    assert cluster[1].stored_bytes(topic) == b""
    assert wire.produce(topic, GOOD).base_offset == 0


def test_a_timestamp_too_far_off_is_refused_naming_the_record(cluster, wire):
    config = {"message.timestamp.difference.max.ms": 3_600_000}
    topic = cluster.create_topic(assignment=[[1]], config=config)
    answer = wire.produce(topic, batch([b"now", Record(b"old", timestamp=5)]))
    assert answer.error_code == Error.INVALID_TIMESTAMP
    assert [each.batch_index for each in answer.record_errors] == [1]


@pytest.mark.parametrize("codec", ["none", "gzip"])
def test_every_record_at_fault_is_named(cluster, wire, codec):
    topic = cluster.create_topic(assignment=[[1]], config={"cleanup.policy": "compact"})
    records = [Record(b"value" * 20, None if n % 3 == 1 else b"key") for n in range(9)]
    answer = wire.produce(topic, batch(records, codec))
    assert answer.error_code == Error.INVALID_RECORD
    assert [each.batch_index for each in answer.record_errors] == [1, 4, 7]


def test_the_list_of_records_at_fault_grows_only_with_the_request(cluster, wire):
    topic = cluster.create_topic(assignment=[[1]], config={"cleanup.policy": "compact"})
    keyless = batch([Record(b"", timestamp=5)] * 5000, "gzip")
    named = [each.batch_index for each in wire.produce(topic, keyless).record_errors]
    assert named == list(range(1 + len(keyless) // 7))


def test_clients_cannot_write_to_an_internal_topic(cluster, wire):
    wait_until(lambda: wire.call("FindCoordinator", 0, key="group").error_code == Error.NONE)
    with cluster.leader("__consumer_offsets").wire() as leader:
        assert leader.produce("__consumer_offsets", GOOD).error_code == Error.INVALID_TOPIC


def test_sequence_numbers_keep_a_producers_batches_single_and_in_order(cluster, topic, wire):
    producer_id = wire.call("InitProducerId", 1, transactional_id=None).producer_id

    def send(epoch, sequence):
        undated = [Record(b"a", timestamp=-1), Record(b"b", timestamp=-1)]
        answer = wire.produce(topic, batch(undated, "none", producer_id, epoch, sequence))
        return answer.error_code, answer.base_offset

    assert [send(0, 0), send(0, 2), send(0, 0)] == [(0, 0), (0, 2), (0, 0)]
    assert send(0, 6) == (Error.OUT_OF_ORDER_SEQUENCE_NUMBER, -1)
    assert send(1, 0) == (Error.NONE, 4)
    assert send(0, 4) == (Error.INVALID_PRODUCER_EPOCH, -1)
    assert len(cluster.read(topic)) == 6


def test_a_forgotten_producer_is_told_the_log_start(topic, wire):
    answer = wire.produce(topic, batch([b"v"], "none", producer_id=7, producer_epoch=0, sequence=5))
    assert (answer.error_code, answer.log_start_offset) == (Error.UNKNOWN_PRODUCER_ID, 0)


def test_an_invalid_record_is_refused_with_the_log_start(cluster, wire):
    topic = cluster.create_topic(assignment=[[1]], config={"cleanup.policy": "compact"})
    answer = wire.produce(topic, batch([b"no key"]))
    assert (answer.error_code, answer.log_start_offset) == (Error.INVALID_RECORD, 0)


@pytest.mark.parametrize("version", [10, 11])
def test_a_follower_and_a_stranger_name_the_leader_and_its_address(cluster, version):
    topic = cluster.create_topic(assignment=[[2, 1]])
    for broker in (cluster[1], cluster[3]):
        with broker.wire() as wire:
            wire.send_produce(topic, batch([b"a"]), version=version)
            answer = wire.receive()
        refusal, [address] = answer.responses[0].partition_responses[0], answer.node_endpoints
        assert refusal.error_code == Error.NOT_LEADER_FOR_PARTITION
        assert (refusal.current_leader.leader_id, refusal.current_leader.leader_epoch) == (2, 0)
        assert (address.node_id, f"{address.host}:{address.port}") == (2, cluster[2].address)
