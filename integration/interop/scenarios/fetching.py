"""Fetch, its sessions, ListOffsets, OffsetForLeaderEpoch and DeleteRecords."""

from typing import Any

from harness import EARLIEST, LATEST, Record, batch

from ..requests import fetch, list_offsets
from ..side import Side


def _filled(side: Side, codec: str = "none", config: dict[str, object] | None = None) -> str:
    """Three batches of two records in each of two partitions."""
    topic = side.topic({"retention.ms": -1, **(config or {})}, [[1], [1]])
    for partition in (0, 1):
        for times in [(1000, 3000), (2000, 2000), (5000, 4000)]:
            records = [Record(b"v" * 100, b"k", time, [("h", b"1")]) for time in times]
            assert not side.wire().produce(topic, batch(records, codec), partition).error_code
    return topic


def each_version(side: Side) -> None:
    for codec in ["none", "gzip", "snappy", "zstd"]:
        topic = _filled(side, codec)
        for version in range(12):
            side.ask(f"{codec} from mid-batch", "Fetch", version, **fetch(topic, 1))
    for config in [{"message.downconversion.enable": False}, {"compression.type": "zstd"}]:
        topic = _filled(side, config=dict(config))
        for version in (0, 3, 4, 9, 10):
            side.ask(str(config), "Fetch", version, **fetch(topic))


def edges_and_errors(side: Side) -> None:
    topic, shared = _filled(side), side.topic(assignment=[[1, 2]])
    cases: dict[str, dict[str, Any]] = {
        "at the end": fetch(topic, 6),
        "past the end": fetch(topic, 7),
        "a negative offset": fetch(topic, -1),
        "unknown topic": fetch("absent"),
        "unknown partition": fetch(topic, partitions=(0, 9, -1)),
        "a partition twice": fetch(topic, partitions=(0, 0)),
        "no topics": fetch(topic, topics=[]),
        "not a replica": fetch(topic, broker=2),
        "a follower": fetch(shared, broker=2),
        "the right epoch": fetch(topic, epoch=0),
        "a future epoch": fetch(topic, epoch=5),
        "epoch -2": fetch(topic, epoch=-2),
        "read_committed": fetch(topic, isolation_level=1),
        "read_committed at the end": fetch(topic, 6, isolation_level=1),
        "isolation level 2": fetch(topic, isolation_level=2),
        "a debugging replica": fetch(shared, broker=2, replica_id=-2),
        "a replica that is none": fetch(topic, replica_id=77),
        "a rack": fetch(topic, rack_id="east"),
        "more than will come": fetch(topic, min_bytes=10**6, max_wait_ms=50),
        "a negative wait": fetch(topic, 6, min_bytes=1, max_wait_ms=-1),
    }
    for version in (4, 11):
        for case, fields in cases.items():
            side.ask(case, "Fetch", version, **fields)


def size_limits(side: Side) -> None:
    topic = _filled(side)
    for version in (2, 3, 11):
        for limit in (-1, 0, 1, 400, 700):
            fields = fetch(topic, partitions=(1, 0), limit=limit)
            side.ask(f"{limit} bytes a partition", "Fetch", version, **fields)
    for limit in (-1, 0, 1, 700, 1300):
        side.ask(f"{limit} bytes", "Fetch", 11, **fetch(topic, partitions=(1, 0), max_bytes=limit))


def sessions(side: Side) -> None:
    topic = _filled(side)
    session = side.ask("open", "Fetch", 11, **fetch(topic, 6, (0, 1), session_epoch=0)).session_id

    def step(case: str, epoch: int, **fields: Any) -> None:
        fields = fetch(topic, topics=[]) | fields
        side.ask(case, "Fetch", 11, **{"session_id": session, "session_epoch": epoch} | fields)

    step("nothing new", 1)
    side.wire().produce(topic, batch([Record(b"new", timestamp=1)]), 1)
    step("one partition has news", 2)
    step("the same news again", 3)
    step("advance", 4, **fetch(topic, 7, (1,)))
    step("a stale epoch", 4)
    step("a future epoch", 9)
    step("add an unknown partition", 5, **fetch(topic, 0, (5,)))
    step("its error again", 6)
    step("forget it", 7, forgotten_topics_data=[{"topic": topic, "partitions": [5]}])
    step("an unknown session", 1, session_id=12345)
    step("no session, but an epoch", 1, session_id=0)
    step("forget all", 8, forgotten_topics_data=[{"topic": topic, "partitions": [0, 1]}])
    step("after forgetting all", 9)
    session = side.ask("reopen", "Fetch", 11, **fetch(topic, 6, session_epoch=0)).session_id
    step("close", -1, **fetch(topic, 6))
    step("after closing", 1)
    step("open an empty one", 0, session_id=0)


def offsets_by_time(side: Side) -> None:
    topic, empty = _filled(side), side.topic(assignment=[[1, 2]])
    for version in range(6):
        for time in (LATEST, EARLIEST, -3, 0, 1000, 1001, 3500, 5000, 5001, 10**14):
            side.ask(f"at {time}", "ListOffsets", version, **list_offsets(topic, time))
            side.ask(f"empty, at {time}", "ListOffsets", version, **list_offsets(empty, time))
        for case, fields in {
            "unknown topic": list_offsets("absent", LATEST),
            "unknown partition": list_offsets(topic, LATEST, (9,)),
            "a partition twice": list_offsets(topic, LATEST, (0, 0)),
            "not a replica": list_offsets(topic, LATEST, broker=2),
            "a follower": list_offsets(empty, LATEST, broker=2),
            "a debugging replica": list_offsets(empty, LATEST, broker=2, replica_id=-2),
            "a future epoch": list_offsets(topic, LATEST, epoch=4),
            "many": list_offsets(topic, LATEST, most=10),
            "none": list_offsets(topic, LATEST, most=0),
        }.items():
            side.ask(case, "ListOffsets", version, **fields)


def ends_of_epochs(side: Side) -> None:
    topic, empty = _filled(side), side.topic(assignment=[[1, 2]])
    for version in range(4):
        for name, broker in [(topic, 1), (topic, 2), (empty, 1), (empty, 2), ("absent", 1)]:
            for epoch, current in [(-1, -1), (0, -1), (1, -1), (0, 3)]:
                wanted = {"partition": 0, "leader_epoch": epoch, "current_leader_epoch": current}
                side.ask(
                    f"{wanted} of {name} at broker {broker}",
                    "OffsetForLeaderEpoch",
                    version,
                    broker=broker,
                    replica_id=-1,
                    topics=[{"topic": name, "partitions": [wanted]}],
                )


def deleting_records(side: Side) -> None:
    topic, compacted = _filled(side), _filled(side, config={"cleanup.policy": "compact"})

    def delete(name: str, offset: int, partition: int = 0, broker: int = 1) -> None:
        topics = [{"name": name, "partitions": [{"partition_index": partition, "offset": offset}]}]
        case = f"{name}-{partition} to {offset} at broker {broker}"
        side.ask(case, "DeleteRecords", 1, broker=broker, topics=topics, timeout_ms=30000)

    delete("absent", 0)
    delete(compacted, 1)
    delete(topic, 1, partition=9)
    delete(topic, 1, broker=2)
    delete("__consumer_offsets", 0)
    for offset in (-2, 7, 0, 3, 1, -1):
        delete(topic, offset)
        for start in (2, 3):
            side.ask(f"from {start}, deleted to {offset}", "Fetch", 11, **fetch(topic, start))
        for version, time in [(0, EARLIEST), (5, EARLIEST), (5, 0)]:
            side.ask(
                f"at {time}, after {offset}", "ListOffsets", version, **list_offsets(topic, time)
            )
