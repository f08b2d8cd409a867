"""The fields of requests that several scenarios send."""

import struct
from typing import Any
from uuid import UUID

from harness import string

Fields = dict[str, Any]

TOPIC_ID = UUID(int=7)
"""No topic has it, because at level 2.4 none has an id."""


def produce(topic: str, records: bytes | None, partition: int = 0, **fields: Any) -> Fields:
    data = [{"name": topic, "partition_data": [{"index": partition, "records": records}]}]
    return {"topic_data": data, "acks": -1, "timeout_ms": 30000} | fields


def fetch(
    topic: str,
    offset: int = 0,
    partitions: tuple[int, ...] = (0,),
    limit: int = 1 << 20,
    epoch: int = -1,
    last_epoch: int = -1,
    topic_id: UUID | None = None,
    **fields: Any,
) -> Fields:
    each = {"fetch_offset": offset, "partition_max_bytes": limit, "current_leader_epoch": epoch}
    listed = [{"partition": n, "last_fetched_epoch": last_epoch, **each} for n in partitions]
    wanted = [{"topic": topic, "topic_id": topic_id, "partitions": listed}]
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
    return of_group(group, [{"name": topic, "partition_indexes": list(partitions)}])


def of_group(group: str, topics: list[Fields] | None) -> Fields:
    """An OffsetFetch, in the layouts both of one group and of several."""
    one = {"group_id": group, "topics": topics}
    return {**one, "groups": [one]}


def join(group: str, member: str = "", topic: str = "t", **fields: Any) -> Fields:
    subscription = struct.pack(">hi", 0, 1) + string(topic) + struct.pack(">i", -1)
    return {
        "group_id": group,
        "member_id": member,
        "session_timeout_ms": 60000,
        "rebalance_timeout_ms": 60000,
        "protocol_type": "consumer",
        "protocols": [{"name": "range", "metadata": subscription}],
    } | fields


def sync(who: Fields, shares: list[Fields], **fields: Any) -> Fields:
    protocol = {"protocol_type": "consumer", "protocol_name": "range"}
    return who | protocol | {"assignments": shares} | fields


def adding(who: Fields, topic: str, *partitions: int, verify_only: bool = False) -> Fields:
    """An AddPartitionsToTxn, in the layouts both of a producer and of a broker."""
    one = who | {"topics": [{"name": topic, "partitions": list(partitions)}]}
    of_a_producer = {f"v3_and_below_{name}": value for name, value in one.items()}
    return of_a_producer | {"transactions": [one | {"verify_only": verify_only}]}


def deleting(*topics: str) -> Fields:
    named = [{"name": each} for each in topics]
    return {"topic_names": list(topics), "topics": named, "timeout_ms": 30000}


def deleting_records(topic: str, offset: int, partition: int = 0) -> Fields:
    each = {"partition_index": partition, "offset": offset}
    return {"topics": [{"name": topic, "partitions": [each]}], "timeout_ms": 30000}


def move(topic: str, replicas: object, partition: int = 0) -> Fields:
    each = {"partition_index": partition, "replicas": replicas}
    return {"topics": [{"name": topic, "partitions": [each]}], "timeout_ms": 30000}


def quota(entity: dict[str, str | None], **values: float | None) -> Fields:
    """An entry of AlterClientQuotas. `None` is the default entity, or removes a value."""
    return {
        "entity": [{"entity_type": kind, "entity_name": name} for kind, name in entity.items()],
        "ops": [{"key": k, "value": v or 0.0, "remove": v is None} for k, v in values.items()],
    }


def metadata(*topics: str, create: bool = False) -> Fields:
    return {"topics": [{"name": each} for each in topics], "allow_auto_topic_creation": create}
