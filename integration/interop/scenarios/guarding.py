"""Logins, ACLs, and what each API tells a user without rights. These need a guarded cluster."""

from typing import Any

from harness import LATEST, Record, Wire, batch
from harness.access import DENY, EVERY_ACL, MATCH, PREFIXED, Acl, logged_in, login_address, set_acls

from ..requests import (
    adding,
    committed,
    deleting,
    deleting_records,
    fetch,
    join,
    list_offsets,
    metadata,
    move,
    offsets,
    produce,
    quota,
    sync,
)
from ..side import Side


def logging_in(side: Side) -> None:
    def connect() -> None:
        side.use(Wire(int(login_address(side.cluster[1]).split(":")[1])), "")

    for version in side.versions("SaslHandshake"):
        for mechanism in ("PLAIN", "GSSAPI", ""):
            connect()
            side.ask(repr(mechanism), "SaslHandshake", version, mechanism=mechanism)
    for version in side.versions("SaslAuthenticate"):
        for case, token in {
            "a wrong password": b"\0alice\0wrong",
            "an unknown user": b"\0nobody\0alice-secret",
            "no token": b"",
            "fine": b"\0alice\0alice-secret",
        }.items():
            connect()
            side.wire().call("SaslHandshake", 1, mechanism="PLAIN")
            side.ask(case, "SaslAuthenticate", version, auth_bytes=token)
        side.ask("once more", "SaslAuthenticate", version, auth_bytes=token)


def access_lists(side: Side) -> None:
    set_acls(side.cluster[1])
    read = Acl("Read", "Topic", "orders")
    acls = [read, read._replace(user="bob", permission=DENY, host="192.0.2.1"), Acl("Alter")]
    acls += [Acl("Write", "TransactionalId", "*"), Acl("All", "Group", "g")]
    for version in side.versions("CreateAcls"):
        prefixed = [Acl("Write", "Topic", "ord", pattern=PREFIXED)] if version else []
        creations = [each.creation() for each in acls + prefixed]
        for case in ("new", "again"):
            side.ask(case, "CreateAcls", version, creations=creations)
        for case, change in {
            "no name": {"resource_name": ""},
            "another cluster": {"resource_type": 4},
            "a principal without a type": {"principal": "alice"},
            "any operation": {"operation": 1},
            "an unknown resource type": {"resource_type": 99},
        }.items():
            side.ask(case, "CreateAcls", version, creations=[read.creation() | change])
        side.ask("nothing", "CreateAcls", version, creations=[])
        filters = {
            "one user": {"principal_filter": "User:bob"},
            "no match": {"resource_name_filter": "absent"},
            "what bears on a topic": {
                "resource_name_filter": "orders",
                "pattern_type_filter": MATCH,
            },
            "users": {"resource_type_filter": 7 if version >= 3 else 6},
            "an unknown operation": {"operation": 0},
            "all": {},
        }
        for case, change in filters.items():
            side.ask(case, "DescribeAcls", version, **EVERY_ACL | change)
        for case, change in filters.items():
            side.ask(case, "DeleteAcls", version, filters=[EVERY_ACL | change])
        side.ask("nothing", "DeleteAcls", version, filters=[])


def _one_of_each(topic: str, name: str) -> dict[str, dict[str, Any]]:
    """For each API that needs a right, a request that fits all its versions."""
    member = {"group_id": name, "member_id": "m", "generation_id": 1}
    producer = {"transactional_id": name, "producer_id": 1, "producer_epoch": 0}
    indexes = [{"name": topic, "partition_indexes": [0]}]
    numbers = [{"topic": topic, "partitions": [0]}]
    resource = {"resource_type": 2, "resource_name": topic}
    setting = resource | {"configs": [{"name": "retention.ms", "value": "1"}]}
    marker = {"producer_id": 1, "producer_epoch": 0, "coordinator_epoch": 0, "topics": indexes}
    doomed = [{"name": topic, "partitions": [{"partition_index": 0}]}]
    return {
        "Produce": produce(topic, batch([Record(b"v", timestamp=1)])),
        "Fetch": fetch(topic),
        "ListOffsets": list_offsets(topic, LATEST),
        "Metadata": metadata(topic, "absent") | {"include_cluster_authorized_operations": True},
        "OffsetCommit": {"group_id": name, "topics": offsets(topic, 1)},
        "OffsetFetch": committed(name, topic, 0),
        "FindCoordinator": {"key": name, "coordinator_keys": [name]},
        "JoinGroup": join(name, "m"),
        "Heartbeat": member,
        "LeaveGroup": {"group_id": name, "member_id": "m", "members": [{"member_id": "m"}]},
        "SyncGroup": sync(member, []),
        "DescribeGroups": {"groups": [name], "include_authorized_operations": True},
        "ListGroups": {},
        "CreateTopics": {"topics": [{"name": name, "num_partitions": 1, "replication_factor": 1}]},
        "DeleteTopics": deleting(topic, "absent"),
        "DeleteRecords": deleting_records(topic, 0),
        "InitProducerId": {"transactional_id": name, "transaction_timeout_ms": 1000},
        "OffsetForLeaderEpoch": {"topics": [{"topic": topic, "partitions": [{"partition": 0}]}]},
        "AddPartitionsToTxn": adding(producer, topic, 0),
        "AddOffsetsToTxn": producer | {"group_id": name},
        "EndTxn": producer,
        "WriteTxnMarkers": {"markers": [marker]},
        "TxnOffsetCommit": producer | {"group_id": name, "topics": offsets(topic, 1)},
        "DescribeAcls": EVERY_ACL,
        "CreateAcls": {"creations": [Acl("All").creation()]},
        "DeleteAcls": {"filters": [EVERY_ACL]},
        "DescribeConfigs": {"resources": [resource]},
        "AlterConfigs": {"resources": [setting]},
        "AlterReplicaLogDirs": {
            "dirs": [{"path": "/", "topics": [{"name": topic, "partitions": [0]}]}]
        },
        "DescribeLogDirs": {"topics": numbers},
        "CreatePartitions": {"topics": [{"name": topic, "count": 2, "assignments": None}]},
        "DeleteGroups": {"groups_names": [name]},
        "ElectLeaders": {"topic_partitions": numbers},
        "IncrementalAlterConfigs": {"resources": [setting]},
        "AlterPartitionReassignments": move(topic, [1]),
        "ListPartitionReassignments": {"topics": indexes},
        "OffsetDelete": {"group_id": name, "topics": doomed},
        "DescribeClientQuotas": {"components": []},
        "AlterClientQuotas": {"entries": [quota({"user": "alice"}, producer_byte_rate=1)]},
        "DescribeUserScramCredentials": {"users": [{"name": "alice"}]},
        "AlterUserScramCredentials": {"deletions": [{"name": "alice", "mechanism": 1}]},
        "UpdateFeatures": {"feature_updates": [{"feature": "f", "max_version_level": 1}]},
        "DescribeCluster": {"include_cluster_authorized_operations": True},
        "DescribeProducers": {"topics": indexes},
        "DescribeTransactions": {"transactional_ids": [name]},
        "ListTransactions": {},
    }


def a_user_without_rights(side: Side) -> None:
    topic = side.topic()
    set_acls(side.cluster[1])
    for api, fields in _one_of_each(topic, side.name).items():
        # The batch's format needs Produce v3.
        for version in range(3 if api == "Produce" else 0, side.table.get(api, -1) + 1):
            side.use(logged_in(side.cluster[1]), "")
            side.ask("refused", api, version, **fields)


def a_user_with_some_rights(side: Side) -> None:
    topic, hidden = side.topic(), side.topic()
    rights = [Acl("Write", "Topic", topic), Acl("Read", "Group", side.name), Acl("Describe")]
    set_acls(side.cluster[1], *rights, Acl("Create", "Topic", side.name, pattern=PREFIXED))
    position = offsets(topic, 1) + offsets(hidden, 2)
    side.wire().call("OffsetCommit", 2, group_id=side.name, topics=position)
    side.use(logged_in(side.cluster[1]), "")
    for version in side.versions("InitProducerId"):
        side.ask("with Write on a topic", "InitProducerId", version, transactional_id=None)
    for version in side.versions("OffsetFetch", 2):
        groups = [{"group_id": each, "topics": None} for each in (side.name, "other")]
        side.ask("all", "OffsetFetch", version, groups=groups, **groups[0])
        side.ask("hidden", "OffsetFetch", version, **committed(side.name, hidden, 0))
    for version in side.versions("FindCoordinator", 4):
        side.ask("one of two", "FindCoordinator", version, coordinator_keys=[side.name, "other"])
    operations = {f"include_{each}_authorized_operations": True for each in ("cluster", "topic")}
    for version in side.versions("Metadata", 8):
        side.ask("operations", "Metadata", version, **metadata(topic, hidden), **operations)
    for version in side.versions("CreateTopics", 5):
        new = {"name": f"{side.name}-v{version}", "num_partitions": 1, "replication_factor": 1}
        side.ask("without DescribeConfigs", "CreateTopics", version, topics=[new])
