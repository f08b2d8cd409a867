"""Metadata, topics, partitions, elections, moves and log directories."""

from typing import Any

from ..requests import metadata
from ..side import Side

WAIT = {"timeout_ms": 30000}


def _topic(name: str, partitions: int = 1, copies: int = 1, **fields: Any) -> dict[str, Any]:
    return {"name": name, "num_partitions": partitions, "replication_factor": copies} | fields


def _placed(name: str, placement: dict[int, list[int]], size: int = -1) -> dict[str, Any]:
    assignments = [{"partition_index": n, "broker_ids": ids} for n, ids in placement.items()]
    return _topic(name, size, size, assignments=assignments)


def describing_the_cluster(side: Side) -> None:
    topic = side.topic(assignment=[[1, 2], [2, 1]])
    for version in range(10):
        side.ask("known", "Metadata", version, **metadata(topic, "__consumer_offsets", topic))
        side.ask(
            "illegal", "Metadata", version, **metadata("a b", "", "..", "x" * 250, create=True)
        )
        side.ask("created", "Metadata", version, **metadata(f"{side.name}-v{version}", create=True))
        if version >= 1:
            side.ask("no topics", "Metadata", version, **metadata())
        if version >= 4:
            side.ask("unknown", "Metadata", version, **metadata("absent", "a b"))
    operations = {f"include_{each}_authorized_operations": True for each in ("cluster", "topic")}
    side.ask("operations", "Metadata", 8, **metadata(topic, "absent"), **operations)
    for name, version in [("ok", "1.0"), ("", ""), ("a b", "1")]:
        software = {"client_software_name": name, "client_software_version": version}
        # kafka-python takes any refusal to be in the layout of v0, and cannot decode this one.
        with side.cluster[1].wire() as wire:
            wire.send("ApiVersions", 3, **software)
            side.note(str(software), wire.receive_frame()[:7])
    side.ask("on a plain listener", "SaslHandshake", 1, mechanism="PLAIN")
    side.ask("on a plain listener", "SaslAuthenticate", 1, auth_bytes=b"")


def advertised_versions(side: Side) -> None:
    served = {each.api_key: each.to_dict() for each in side.wire().call("ApiVersions", 0).api_keys}
    for key in range(50):
        side.note(f"API {key}", served.get(key))


def creating_topics(side: Side) -> None:
    existing = side.topic()
    side.cluster.create_topic(f"{side.name}.dot")

    def cases(name: str) -> dict[str, list[dict[str, Any]]]:
        def configured(key: str, value: str | None) -> list[dict[str, Any]]:
            return [_topic(name, configs=[{"name": key, "value": value}])]

        return {
            "exists": [_topic(existing)],
            "exists, and is wrong": [_topic(existing, 0)],
            "collides": [_topic(f"{side.name}_dot")],
            "illegal names": [_topic(each) for each in ("", ".", "a b", "é", "x" * 250)],
            "twice": [_topic(name), _topic(name)],
            "no partitions": [_topic(name, 0)],
            "negative partitions": [_topic(name, -2)],
            "no replicas": [_topic(name, 1, 0)],
            "too many replicas": [_topic(name, 1, 3)],
            "sizes and a placement": [_placed(name, {0: [1]}, size=1)],
            "a broker twice": [_placed(name, {0: [1, 1]})],
            "uneven": [_placed(name, {0: [1], 1: [1, 2]})],
            "a gap": [_placed(name, {0: [1], 2: [1]})],
            "not from zero": [_placed(name, {1: [1]})],
            "an unknown setting": configured("colour", "red"),
            "a wrong value": configured("retention.ms", "soon"),
            "out of range": configured("segment.bytes", "1"),
            "a null value": configured("retention.ms", None),
            "nothing": [],
            "defaults": [_topic(f"{name}-defaults", -1, -1)],
            "fine": configured("retention.ms", "5000"),
            "fine, again": [_topic(name)],
        }

    for version, dry in [(0, False), (3, False), (5, True), (5, False)]:
        for case, topics in cases(f"{side.name}-{version}-{dry}").items():
            fields = {"topics": topics, "validate_only": dry, **WAIT}
            side.ask(f"{case}, validate_only={dry}", "CreateTopics", version, **fields)
    side.ask("not the controller", "CreateTopics", 5, broker=2, topics=[_topic("new")], **WAIT)
    side.ask("no wait", "CreateTopics", 4, topics=[_topic(f"{side.name}-hasty")], timeout_ms=0)
    for case, ids in {"no broker": [], "an unknown broker": [9], "a negative broker": [-1]}.items():
        topics = [_placed(f"{side.name}-odd", {0: ids})]
        side.ask(case, "CreateTopics", 4, topics=topics, validate_only=True, **WAIT)


def deleting_topics(side: Side) -> None:
    for version in range(5):
        topic = side.topic()
        side.ask(
            "not the controller", "DeleteTopics", version, broker=2, topic_names=[topic], **WAIT
        )
        side.ask("unknown", "DeleteTopics", version, topic_names=["absent", "a b", ""], **WAIT)
        side.ask("nothing", "DeleteTopics", version, topic_names=[], **WAIT)
        side.ask("fine", "DeleteTopics", version, topic_names=[topic], **WAIT)
        side.ask("deleted", "Metadata", 9, **metadata(topic))
    side.ask("twice", "DeleteTopics", 4, topic_names=[side.topic()] * 2, **WAIT)
    side.ask("no wait", "DeleteTopics", 4, topic_names=[side.topic()], timeout_ms=0)


def adding_partitions(side: Side) -> None:
    topic = side.topic(assignment=[[1], [1]])

    def growth(count: int, *placement: list[int], name: str = topic) -> dict[str, Any]:
        assignments = [{"broker_ids": ids} for ids in placement] or None
        return {"name": name, "count": count, "assignments": assignments}

    for dry in (True, False):
        for case, topics in {
            "unknown": [growth(3, name="absent")],
            "the same": [growth(2)],
            "fewer": [growth(1)],
            "negative": [growth(-1)],
            "twice": [growth(3), growth(4)],
            "too few placed": [growth(4, [1])],
            "too many placed": [growth(3, [1], [1])],
            "an unknown broker": [growth(3, [9])],
            "other copies": [growth(3, [1, 2])],
            "no copies": [growth(3, [])],
            "fine": [growth(4, [2], [1])],
        }.items():
            fields = {"topics": topics, "validate_only": dry, **WAIT}
            side.ask(f"{case}, validate_only={dry}", "CreatePartitions", 1, **fields)
    side.ask("grown", "Metadata", 9, **metadata(topic))
    side.ask("not the controller", "CreatePartitions", 0, broker=2, topics=[growth(9)], **WAIT)


def _move(side: Side, case: str, topic: str, replicas: object, index: int = 0, at: int = 1) -> None:
    topics = [{"name": topic, "partitions": [{"partition_index": index, "replicas": replicas}]}]
    side.ask(case, "AlterPartitionReassignments", 0, broker=at, topics=topics, **WAIT)


def moving_and_electing(side: Side) -> None:
    topic = side.topic(assignment=[[1, 2]])
    for replicas in (None, [], [1, 1], [9], [-1], [1, 2]):
        _move(side, f"to {replicas}", topic, replicas)
    _move(side, "unknown topic", "absent", [1])
    _move(side, "cancel on an unknown topic", "absent", None)
    _move(side, "unknown partition", topic, [1], index=5)
    _move(side, "not the controller", topic, [1], at=2)
    for broker in (1, 2):
        for topics in (None, [{"name": name, "partition_indexes": [0]} for name in (topic, "no")]):
            side.ask("idle", "ListPartitionReassignments", 0, broker=broker, topics=topics, **WAIT)

    def elect(case: str, version: int, kind: int, name: str = topic, broker: int = 1) -> None:
        wanted = [{"topic": name, "partitions": [0, 5]}]
        fields = {"election_type": kind, "topic_partitions": wanted, "broker": broker, **WAIT}
        side.ask(f"{case}, kind {kind}", "ElectLeaders", version, **fields)

    for version, kind in [(0, 0), (1, 0), (2, 0), (2, 1)]:
        elect("needless", version, kind)
        elect("unknown topic", version, kind, "absent")
        elect("not the controller", version, kind, broker=2)
    _move(side, "reorder", topic, [2, 1])
    side.settle(lambda wire: wire.topic_metadata(topic).partitions[0].replica_nodes == [2, 1])
    elect("needed", 2, 0)
    side.note("the leader", side.cluster.state(topic).leader)
    side.note("the znode", side.cluster.znode(f"/brokers/topics/{topic}"))


def log_directories(side: Side) -> None:
    topic = side.topic()
    for version in (0, 1):
        for name, partitions in [(topic, [0, 3]), (topic, []), ("absent", [0])]:
            topics = [{"topic": name, "partitions": partitions}]
            side.ask(f"{name} {partitions}", "DescribeLogDirs", version, topics=topics)
    here = str(side.cluster[1].log_dir)
    for case, path, name in [
        ("in place", here, topic),
        ("no such", f"{here}x", topic),
        ("unknown", here, "absent"),
    ]:
        dirs = [{"path": path, "topics": [{"name": name, "partitions": [0]}]}]
        side.ask(case, "AlterReplicaLogDirs", 1, dirs=dirs)


def access_lists_without_an_authorizer(side: Side) -> None:
    anything = {
        "resource_type_filter": 1,
        "pattern_type_filter": 1,
        "operation": 1,
        "permission_type": 1,
    }
    anything |= dict.fromkeys(["resource_name_filter", "principal_filter", "host_filter"])  # type: ignore[arg-type]
    entry = {"resource_type": 2, "resource_name": "t", "resource_pattern_type": 3}
    entry |= {"principal": "User:a", "host": "*", "operation": 3, "permission_type": 3}
    side.ask("any", "DescribeAcls", 1, **anything)
    side.ask("one", "CreateAcls", 1, creations=[entry])
    side.ask("any", "DeleteAcls", 1, filters=[anything])
