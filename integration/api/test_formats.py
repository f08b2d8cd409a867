"""Old message formats, conversion and recompression, between clients of different ages."""

from contextlib import closing

import pytest
from kafka import KafkaConsumer, KafkaProducer, TopicPartition

from harness import (
    CODECS,
    PATIENCE,
    Error,
    Record,
    batch,
    batches_in,
    legacy_set,
    records_in,
    run,
    wait_until,
)
from harness.coordinators import started_producer

RELEASES = {0: (0, 9), 1: (0, 10, 1), 2: (2, 4)}
"""For each format, a release whose clients write and fetch it."""
FORMAT_VERSIONS = {0: "0.9.0", 1: "0.10.2", 2: "2.4"}
VALUES = [b"record %d " % number * 20 for number in range(6)]
OLD_CODECS = CODECS[:4]


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    return new_module_cluster(size=2)


def produce(cluster, topic, magic, codec):
    producer = KafkaProducer(
        bootstrap_servers=cluster.bootstrap,
        api_version=RELEASES[magic],
        compression_type=None if codec == "none" else codec,
        enable_idempotence=False,
        acks="all",
        linger_ms=60000,
    )
    with closing(producer):
        sent = [producer.send(topic, value, key=b"k") for value in VALUES]
        producer.flush(PATIENCE)
        return [each.get().offset for each in sent]


def consume(cluster, topic, magic, start, count):
    consumer = KafkaConsumer(
        bootstrap_servers=cluster.bootstrap, api_version=RELEASES[magic], fetch_max_wait_ms=10
    )
    partition, records = TopicPartition(topic, 0), []

    def has_all():
        records.extend(consumer.poll(100).get(partition, []))
        return len(records) >= count

    with closing(consumer):
        consumer.assign([partition])
        consumer.seek(partition, start)
        wait_until(has_all, f"{count} records in format {magic}")
    return [(record.offset, record.value) for record in records]


def stored(cluster, topic):
    return batches_in(cluster.leader(topic).stored_bytes(topic))


@pytest.mark.parametrize("kept", RELEASES)
def test_clients_of_every_age_read_each_other_in_every_codec(cluster, kept):
    topic = cluster.create_topic(config={"message.format.version": FORMAT_VERSIONS[kept]})
    writers = [(magic, codec) for magic in RELEASES for codec in OLD_CODECS]
    offsets = [offset for writer in writers for offset in produce(cluster, topic, *writer)]
    expected = list(enumerate(VALUES * len(writers)))

    assert offsets == [offset for offset, _ in expected]
    encodings = {(each.magic, each.compression_type) for each in stored(cluster, topic)}
    assert encodings == {(kept, codec) for codec in range(len(OLD_CODECS))}
    middle_of_gzip = len(VALUES) + 2
    for magic in RELEASES:
        rest = expected[middle_of_gzip:]
        assert consume(cluster, topic, magic, middle_of_gzip, len(rest)) == rest
    lines = "".join(f"{value.decode()}\n" for _, value in expected)
    assert run("kcat", "-b", cluster.bootstrap, "-Ceq", "-t", topic).stdout == lines
    flags = ["--partition=0", "--from-beginning", "--max-messages", len(expected)]
    assert cluster.tool("console-consumer", "--topic", topic, *flags).stdout == lines
    cluster.assert_replicas_identical(topic)


@pytest.mark.parametrize("kept", CODECS)
def test_a_topics_codec_replaces_the_producers(cluster, kept):
    setting = "uncompressed" if kept == "none" else kept
    topic = cluster.create_topic(config={"compression.type": setting})
    with cluster.leader(topic).wire() as wire:
        for index, codec in enumerate(CODECS):
            sent = batch(VALUES, codec, producer_id=7, producer_epoch=0, sequence=index * 6)
            assert wire.produce(topic, sent).base_offset == index * 6
        assert wire.produce(topic, sent).base_offset == index * 6, "still known as a repeat"

    assert {each.compression_type for each in stored(cluster, topic)} == {CODECS.index(kept)}
    read = run("kcat", "-b", cluster.bootstrap, "-Ceq", "-t", topic).stdout
    assert read.encode().splitlines() == VALUES * len(CODECS)


@pytest.mark.parametrize("codec", CODECS)
def test_librdkafka_reads_what_our_producer_compressed(cluster, codec):
    topic, text = cluster.create_topic(), "".join(f"line {n}\n" for n in range(9000))
    flags = ["--compression-codec", codec, "--max-partition-memory-bytes=200000"]
    cluster.tool(
        "console-producer", "--topic", topic, *flags, "--request-required-acks=all", stdin=text
    )
    assert {each.compression_type for each in stored(cluster, topic)} == {CODECS.index(codec)}
    assert run("kcat", "-b", cluster.bootstrap, "-Ceq", "-t", topic).stdout == text


def test_old_messages_get_the_log_append_time(cluster):
    config = {"message.format.version": "0.10.2", "message.timestamp.type": "LogAppendTime"}
    topic = cluster.create_topic(config=config)
    with cluster.leader(topic).wire() as wire:
        answers = [wire.produce(topic, legacy_set(VALUES, 1, c), version=2) for c in OLD_CODECS]
    times = [answer.log_append_time_ms for answer in answers for _ in VALUES]
    assert [record.timestamp for record in cluster.read(topic)] == times


def test_what_an_old_format_cannot_hold_is_refused(cluster):
    topic = cluster.create_topic(config={"message.format.version": "0.10.2"})
    with cluster.leader(topic).wire() as wire:
        idempotent = batch(VALUES, producer_id=7, producer_epoch=0, sequence=0)
        assert wire.produce(topic, idempotent).error_code == Error.UNSUPPORTED_FOR_MESSAGE_FORMAT
        headed = batch([Record(b"v", headers=[("trace", b"1")])])
        assert wire.produce(topic, headed).error_code == Error.UNSUPPORTED_FOR_MESSAGE_FORMAT
        zstd = batch(VALUES, "zstd")
        assert wire.produce(topic, zstd).error_code == Error.UNSUPPORTED_COMPRESSION_TYPE
    assert cluster.read(topic) == []


def test_conversion_keeps_to_the_fetchs_limit_and_can_be_switched_off(cluster):
    topic = cluster.create_topic()
    with cluster.leader(topic).wire() as wire:
        for _ in range(20):
            wire.produce(topic, batch([b"x"] * 100))
        converted = wire.fetch(topic, version=3, partition_max_bytes=10000).records
    assert len(converted) <= 10000 and len(records_in(converted)) >= 100

    topic = cluster.create_topic(config={"message.downconversion.enable": False})
    with cluster.leader(topic).wire() as wire:
        wire.produce(topic, batch(VALUES))
        assert wire.fetch(topic, version=3).error_code == Error.UNSUPPORTED_VERSION


@pytest.mark.parametrize("config", [{"segment.bytes": 500}, {}], ids=["segment ends", "limit"])
def test_an_old_consumer_gets_past_a_marker_that_is_all_a_read_finds(cluster, config):
    topic, producer = cluster.create_topic(config=config), started_producer(cluster)
    assert producer.add(topic) == [Error.NONE]
    assert producer.produce(topic, b"before") == Error.NONE
    producer.finish(commit=True)
    after = b"x" * 400
    with cluster.leader(topic).wire() as wire:
        assert wire.fetch(topic, 1, version=3).records == b""
        cluster.write(topic, [after])

        limit = {} if config else {"partition_max_bytes": 500}
        fetched = records_in(wire.fetch(topic, 1, version=3, **limit).records)

    assert [(each.offset, each.value) for each in fetched] == [(2, after)]
