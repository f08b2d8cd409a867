"""Produce: versions, formats, damaged batches and idempotence."""

import struct
from typing import Any

from harness import CODECS, Record, batch, legacy_set, reseal

from ..requests import deleting_records, fetch, list_offsets, produce
from ..side import NEWEST, Side, since_3_9

RECORDS = [Record(b"a" * 300, b"k", 1000), Record(b"b" * 300, None, 3000), Record(None, b"", 2000)]
ONE = batch([Record(b"x", b"k", 1000)])


def _edited(data: bytes, position: int, layout: str, value: int) -> bytes:
    copy = bytearray(data)
    struct.pack_into(layout, copy, position, value)
    return bytes(copy)


def _formats(codec: str) -> dict[int, bytes]:
    old = {} if codec == "zstd" else {1: legacy_set(RECORDS, 1, codec)}
    oldest = {} if codec in ("zstd", "lz4") else {0: legacy_set(RECORDS, 0, codec)}
    return oldest | old | {2: batch(RECORDS, codec)}


def each_format_at_each_version(side: Side) -> None:
    for codec in CODECS:
        for magic, records in _formats(codec).items():
            topic = side.topic()
            for version in side.versions("Produce", 3 if codec == "zstd" else 0):
                side.ask(f"format {magic}, {codec}", "Produce", version, **produce(topic, records))
            side.ask(f"format {magic}, {codec}", "Fetch", NEWEST, **fetch(topic))


def topics_that_rewrite_batches(side: Side) -> None:
    configs: list[dict[str, object]] = [
        {"compression.type": "uncompressed"},
        {"compression.type": "gzip"},
        {"compression.type": "zstd"},
        {"message.timestamp.type": "LogAppendTime"},
        {"message.format.version": "0.9.0"},
        {"message.format.version": "0.10.2"},
        {"message.format.version": "0.10.2", "message.timestamp.type": "LogAppendTime"},
        {"message.format.version": "0.10.2", "compression.type": "snappy"},
    ]
    codecs = ["none", "gzip", "zstd"]
    inputs = [(codec, *each) for codec in codecs for each in _formats(codec).items()]
    for config in configs:
        topic = side.topic(config, [[1]] * len(inputs))
        for partition, (codec, magic, records) in enumerate(inputs):
            case, version = f"format {magic}, {codec} into {config}", NEWEST if magic == 2 else 2
            side.ask(case, "Produce", version, **produce(topic, records, partition))
            side.ask(case, "Fetch", NEWEST, **fetch(topic, partitions=(partition,)))
            side.ask(case, "ListOffsets", NEWEST, **list_offsets(topic, 1500, (partition,)))


def what_an_old_format_cannot_hold(side: Side) -> None:
    for case, records in {
        "headers": batch([Record(b"x", timestamp=1, headers=[("h", b"v")])]),
        "a producer id": batch(RECORDS, producer_id=7, producer_epoch=0, sequence=0),
    }.items():
        topic = side.topic({"message.format.version": "0.10.2"})
        side.ask(case, "Produce", NEWEST, **produce(topic, records))
        side.ask(case, "Fetch", NEWEST, **fetch(topic))


def wrong_addresses_and_acks(side: Side) -> None:
    topic = side.topic()
    shared = side.topic({"min.insync.replicas": 3}, [[1, 2], [1, 2]])
    cases: dict[str, dict[str, Any]] = {
        "unknown topic": produce("absent", ONE),
        "illegal topic": produce("a b", ONE),
        "unknown partition": produce(topic, ONE, 7),
        "negative partition": produce(topic, ONE, -1),
        "internal topic": produce("__consumer_offsets", ONE),
        "acks=2": produce(topic, ONE, acks=2),
        "acks=-2": produce("absent", ONE, acks=-2),
        "no topics": produce(topic, ONE, topic_data=[]),
        "no partitions": produce(topic, ONE, topic_data=[{"name": topic, "partition_data": []}]),
        "not a replica": produce(topic, ONE, broker=2),
        "a follower": produce(shared, ONE, broker=2, acks=1),
        "too few in sync": produce(shared, ONE, 1),
        "too few in sync, acks=1": produce(shared, ONE, acks=1),
        "a negative timeout": produce(topic, ONE, timeout_ms=-1),
        "a needless transactional id": produce(topic, ONE, transactional_id="t"),
    }
    for version in (3, *side.versions("Produce", 8)):
        for case, fields in cases.items():
            side.ask(case, "Produce", version, **fields)
    side.ask("zstd too early", "Produce", 2, **produce(topic, batch(RECORDS, "zstd")))
    side.wire().send("Produce", 8, **produce("absent", ONE, acks=0))
    side.note("an error under acks=0 closes the connection", side.wire().is_closed_by_peer())


def damaged_batches(side: Side) -> None:
    plain, packed = batch(RECORDS), batch(RECORDS, "gzip")
    cases: dict[str, bytes | None] = {
        "empty": b"",
        "a stub": plain[:10],
        "half a header": plain[:30],
        "cut short": plain[:-5],
        "two batches": plain + plain,
        "a trailing stub": plain + plain[:20],
        "broken gzip": reseal(packed[:61] + b"not gzip at all"),
        "no records": reseal(_edited(_edited(plain[:61], 57, ">i", 0), 23, ">i", -1)),
    }
    # Kafka 3.9 would never answer.
    if side.table["Produce"] <= 8:
        cases["null"] = None
    for name, data in {"plain": plain, "gzip": packed}.items():
        flags = data[22]
        cases[f"{name}, wrong CRC"] = _edited(data, 17, ">I", 1)
        cases[f"{name}, length too small"] = _edited(data, 8, ">i", 5)
        for case, edit in {
            "base offset 5": (0, ">q", 5),
            "leader epoch 9": (12, ">i", 9),
            "format 3": (16, ">b", 3),
            "codec 6": (22, ">b", 6),
            "control": (22, ">b", flags | 0x20),
            "transactional without an id": (22, ">b", flags | 0x10),
            "append time": (22, ">b", flags | 0x08),
            "last offset too high": (23, ">i", 9),
            "last offset negative": (23, ">i", -3),
            "max timestamp unset": (35, ">q", -1),
            "max timestamp too high": (35, ">q", 9000),
            "a producer id without a sequence": (43, ">q", 5),
            "count too high": (57, ">i", 4),
            "count too low": (57, ">i", 2),
            "count negative": (57, ">i", -1),
        }.items():
            cases[f"{name}, {case}"] = reseal(_edited(data, *edit))
    topic = side.topic(assignment=[[1]] * len(cases))
    for partition, (case, records) in enumerate(cases.items()):
        side.ask(case, "Produce", NEWEST, **produce(topic, records, partition))
        side.ask(case, "Fetch", NEWEST, **fetch(topic, partitions=(partition,)))


def limits_of_a_topic(side: Side) -> None:
    for config in [
        {"max.message.bytes": 200},
        {"segment.bytes": 200},
        {"cleanup.policy": "compact"},
        {"message.timestamp.difference.max.ms": 1000},
    ]:
        topic = side.topic(config)
        for codec in ["none", "gzip"]:
            for version in (7, NEWEST):
                records = batch(RECORDS, codec)
                side.ask(f"{config}, {codec}", "Produce", version, **produce(topic, records))


def sequences_and_epochs(side: Side) -> None:
    topic = side.topic()
    steps = [
        *[("in order", 0, sequence, 2) for sequence in range(0, 14, 2)],
        ("the latest again", 0, 12, 2),
        ("the fifth latest again", 0, 4, 2),
        ("the sixth latest again", 0, 2, 2),
        ("part of the latest again", 0, 12, 1),
        ("a gap", 0, 20, 1),
        ("a new epoch in mid-sequence", 1, 14, 1),
        ("a new epoch", 2, 0, 1),
        ("the old epoch", 0, 14, 1),
        ("an old batch of the old epoch", 0, 12, 2),
        ("a negative sequence", 2, -1, 1),
        ("a negative epoch", -1, 0, 1),
    ]
    for case, epoch, sequence, count in steps:
        records = batch(RECORDS[:count], "none", 4242, epoch, sequence)
        side.ask(case, "Produce", NEWEST, **produce(topic, records))
    side.ask("what was stored", "Fetch", NEWEST, **fetch(topic))
    records = batch(RECORDS, "none", 4242, 0, 5)
    side.ask("a stranger in mid-sequence", "Produce", NEWEST, **produce(side.topic(), records))


@since_3_9
def writing_on_after_a_deletion(side: Side) -> None:
    topic = side.topic()
    side.ask("first", "Produce", NEWEST, **produce(topic, batch(RECORDS, "none", 4242, 0, 0)))
    side.ask("all", "DeleteRecords", NEWEST, **deleting_records(topic, -1))
    for case, sequence in [("a gap", 5), ("in order", 3)]:
        records = batch(RECORDS, "none", 4242, 0, sequence)
        side.ask(case, "Produce", NEWEST, **produce(topic, records))


@since_3_9
def leader_hints(side: Side) -> None:
    topics = [side.topic(assignment=each) for each in ([[1, 2], [2, 1]], [[1], [2]])]
    partitions = [{"index": index, "records": ONE} for index in range(3)]
    data = [{"name": topic, "partition_data": partitions} for topic in topics]
    fields = produce("", ONE, topic_data=data)
    for version in side.versions("Produce", 9):
        for broker in (1, 2):
            side.ask(f"all at broker {broker}", "Produce", version, broker=broker, **fields)
