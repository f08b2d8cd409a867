"""Fetch, its sessions, ListOffsets, OffsetForLeaderEpoch and DeleteRecords."""

from typing import Any

from harness import EARLIEST, LATEST, Record, batch

from ..requests import TOPIC_ID, deleting_records, fetch, list_offsets, move
from ..side import NEWEST, Side, since_3_9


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
        for version in side.versions("Fetch"):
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
    for version in (4, *side.versions("Fetch", 11)):
        for case, fields in cases.items():
            side.ask(case, "Fetch", version, **fields)


def size_limits(side: Side) -> None:
    topic = _filled(side)
    for version in (2, 3, NEWEST):
        for limit in (-1, 0, 1, 400, 700):
            fields = fetch(topic, partitions=(1, 0), limit=limit)
            side.ask(f"{limit} bytes a partition", "Fetch", version, **fields)
    for limit in (-1, 0, 1, 700, 1300):
        side.ask(
            f"{limit} bytes", "Fetch", NEWEST, **fetch(topic, partitions=(1, 0), max_bytes=limit)
        )


def sessions(side: Side) -> None:
    topic = _filled(side)
    session = side.ask(
        "open", "Fetch", NEWEST, **fetch(topic, 6, (0, 1), session_epoch=0)
    ).session_id

    def step(case: str, epoch: int, **fields: Any) -> None:
        fields = fetch(topic, topics=[]) | fields
        side.ask(case, "Fetch", NEWEST, **{"session_id": session, "session_epoch": epoch} | fields)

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
    session = side.ask("reopen", "Fetch", NEWEST, **fetch(topic, 6, session_epoch=0)).session_id
    step("close", -1, **fetch(topic, 6))
    step("after closing", 1)
    step("open an empty one", 0, session_id=0)


def offsets_by_time(side: Side) -> None:
    topic, empty = _filled(side), side.topic(assignment=[[1, 2]])
    for version in side.versions("ListOffsets"):
        for time in (LATEST, EARLIEST, -3, -4, -5, -6, 0, 1000, 1001, 3500, 5000, 5001, 10**14):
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
    for version in side.versions("OffsetForLeaderEpoch"):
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


def moving_the_log_start(side: Side) -> None:
    topic, compacted = _filled(side), _filled(side, config={"cleanup.policy": "compact"})

    def delete(name: str, offset: int, partition: int = 0, broker: int = 1) -> None:
        fields = deleting_records(name, offset, partition)
        case = f"{name}-{partition} to {offset} at broker {broker}"
        for version in side.versions("DeleteRecords"):
            side.ask(case, "DeleteRecords", version, broker=broker, **fields)

    delete("absent", 0)
    delete(compacted, 1)
    delete(topic, 1, partition=9)
    delete(topic, 1, broker=2)
    delete("__consumer_offsets", 0)
    for offset in (-2, 7, 0, 3, 1, -1):
        delete(topic, offset)
        for start in (2, 3):
            side.ask(f"from {start}, deleted to {offset}", "Fetch", NEWEST, **fetch(topic, start))
        for version, time in [(0, EARLIEST), (NEWEST, EARLIEST), (NEWEST, 0)]:
            side.ask(
                f"at {time}, after {offset}", "ListOffsets", version, **list_offsets(topic, time)
            )


@since_3_9
def the_largest_timestamp(side: Side) -> None:
    def look(case: str, topic: str, **fields: Any) -> None:
        for version in side.versions("ListOffsets", 7):
            side.ask(case, "ListOffsets", version, **list_offsets(topic, -3, **fields))

    for case, (codec, config) in {
        "plain": ("none", {}),
        "compressed": ("gzip", {}),
        "a segment for each batch": ("none", {"segment.bytes": 400}),
        "append time": ("none", {"message.timestamp.type": "LogAppendTime"}),
        "format 1": ("none", {"message.format.version": "0.10.2"}),
        "format 0": ("none", {"message.format.version": "0.9.0"}),
    }.items():
        topic = side.topic(config)
        # Under append time, two batches may or may not fall into one millisecond.
        batches = [(1, 2, 3), (4, 9, 9), (9, 5, 6)][: 1 if case == "append time" else None]
        for times in batches:
            records = [Record(b"v" * 100, timestamp=time) for time in times]
            assert not side.wire().produce(topic, batch(records, codec)).error_code
        look(case, topic)
    topic = _filled(side)
    look("read_committed", topic, isolation_level=1)
    for offset in (4, 6):
        side.wire().call("DeleteRecords", 1, **deleting_records(topic, offset))
        look(f"deleted to {offset}", topic)


@since_3_9
def diverging_epochs(side: Side) -> None:
    topic = side.topic(assignment=[[2, 1]])
    records = [Record(b"v", timestamp=1000)] * 2
    side.cluster.write(topic, records)
    side.wire().call("AlterPartitionReassignments", 0, **move(topic, [1, 2]))
    side.settle(lambda wire: wire.topic_metadata(topic).partitions[0].replica_nodes == [1, 2])
    wanted = [{"topic": topic, "partitions": [0]}]
    side.wire().call("ElectLeaders", 2, election_type=0, topic_partitions=wanted)
    side.cluster.write(topic, records)
    now = side.cluster.state(topic).leader_epoch
    for last_epoch in range(now + 2):
        for offset in (0, 2, 3, 4, 5):
            fields = fetch(topic, offset, last_epoch=last_epoch)
            side.ask(f"from {offset} after epoch {last_epoch}", "Fetch", 12, **fields)
    patient = fetch(topic, 4, last_epoch=0, min_bytes=1, max_wait_ms=600_000)
    side.ask("a divergence is not kept waiting", "Fetch", 12, **patient)
    side.ask("a fenced epoch", "Fetch", 12, **fetch(topic, epoch=0))
    side.ask("a fenced epoch", "ListOffsets", NEWEST, **list_offsets(topic, LATEST, epoch=0))
    for time in (LATEST, EARLIEST, -3, -4, -5):
        side.ask(f"at {time}", "ListOffsets", NEWEST, **list_offsets(topic, time))
    side.wire().call("DeleteRecords", 1, **deleting_records(topic, 3))
    for offset in (1, 4):
        side.ask(f"from {offset}, deleted to 3", "Fetch", 12, **fetch(topic, offset, last_epoch=0))


@since_3_9
def fetching_by_topic_id(side: Side) -> None:
    topic = _filled(side)
    by_id = fetch(topic, partitions=(0, 1), topic_id=TOPIC_ID)
    for version in range(13, side.table["Fetch"] + 1):
        side.ask("an unknown id", "Fetch", version, **by_id)
        side.ask("the zero id", "Fetch", version, **fetch(topic))
        side.ask("no topics", "Fetch", version, **fetch(topic, topics=[]))
        for case, first, second in [("by id", version, version), ("by name", 12, version)]:
            opened = side.ask(f"open {case}", "Fetch", first, session_epoch=0, **by_id)
            going_on = fetch(topic, topics=[], session_id=opened.session_id, session_epoch=1)
            side.ask(f"in a session {case}", "Fetch", second, **going_on)
