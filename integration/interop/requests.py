"""The fields of requests that several scenarios send."""

from typing import Any

Fields = dict[str, Any]


def produce(topic: str, records: bytes | None, partition: int = 0, **fields: Any) -> Fields:
    data = [{"name": topic, "partition_data": [{"index": partition, "records": records}]}]
    return {"topic_data": data, "acks": -1, "timeout_ms": 30000} | fields


def fetch(
    topic: str,
    offset: int = 0,
    partitions: tuple[int, ...] = (0,),
    limit: int = 1 << 20,
    epoch: int = -1,
    **fields: Any,
) -> Fields:
    each = {"fetch_offset": offset, "partition_max_bytes": limit, "current_leader_epoch": epoch}
    wanted = [{"topic": topic, "partitions": [{"partition": n, **each} for n in partitions]}]
    return {"topics": wanted, "replica_id": -1, "max_wait_ms": 0, "min_bytes": 0} | fields


def list_offsets(
    topic: str,
    timestamp: int,
    partitions: tuple[int, ...] = (0,),
    epoch: int = -1,
    most: int = 1,
    **fields: Any,
) -> Fields:
    each = {"timestamp": timestamp, "current_leader_epoch": epoch, "max_num_offsets": most}
    wanted = [{"name": topic, "partitions": [{"partition_index": n, **each} for n in partitions]}]
    return {"topics": wanted, "replica_id": -1} | fields


def offsets(topic: str, offset: int, partition: int = 0, **fields: Any) -> list[Fields]:
    """The `topics` of OffsetCommit and TxnOffsetCommit."""
    each = {"partition_index": partition, "committed_offset": offset} | fields
    return [{"name": topic, "partitions": [each]}]


def committed(group: str, topic: str, *partitions: int) -> Fields:
    return {"group_id": group, "topics": [{"name": topic, "partition_indexes": list(partitions)}]}


def metadata(*topics: str, create: bool = False) -> Fields:
    return {"topics": [{"name": each} for each in topics], "allow_auto_topic_creation": create}
