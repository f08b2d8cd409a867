"""Metadata, topics, partitions, elections, moves and log directories."""

from itertools import count
from typing import Any

from harness import Error
from harness.access import EVERY_ACL, Acl

from ..requests import TOPIC_ID, deleting, metadata, move, quota
from ..side import NEWEST, Side, since_3_9

WAIT = {"timeout_ms": 30000}


def _topic(name: str, partitions: int = 1, copies: int = 1, **fields: Any) -> dict[str, Any]:
    return {"name": name, "num_partitions": partitions, "replication_factor": copies} | fields


def _placed(name: str, placement: dict[int, list[int]], size: int = -1) -> dict[str, Any]:
    assignments = [{"partition_index": n, "broker_ids": ids} for n, ids in placement.items()]
    return _topic(name, size, size, assignments=assignments)


def describing_the_cluster(side: Side) -> None:
    topic = side.topic(assignment=[[1, 2], [2, 1]])
    for version in side.versions("Metadata"):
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
    for version in side.versions("Metadata", 8):
        side.ask("operations", "Metadata", version, **metadata(topic, "absent"), **operations)
    for name, version in [("ok", "1.0"), ("", ""), ("a b", "1")]:
        software = {"client_software_name": name, "client_software_version": version}
        # kafka-python takes any refusal to be in the layout of v0, and cannot decode this one.
        with side.cluster[1].wire() as wire:
            wire.send("ApiVersions", side.table["ApiVersions"], **software)
            side.note(str(software), wire.receive_frame()[:6])
    for version in side.versions("SaslHandshake"):
        side.ask("on a plain listener", "SaslHandshake", version, mechanism="PLAIN")
    for version in side.versions("SaslAuthenticate"):
        side.ask("on a plain listener", "SaslAuthenticate", version, auth_bytes=b"")


def advertised_versions(side: Side) -> None:
    software = {"client_software_name": "wire", "client_software_version": "1"}
    for version in side.versions("ApiVersions"):
        side.ask("the table", "ApiVersions", version, **software)


@since_3_9
def the_cluster_and_its_features(side: Side) -> None:
    for version in side.versions("DescribeCluster"):
        for broker, operations in [(1, False), (2, True)]:
            fields = {"broker": broker, "include_cluster_authorized_operations": operations}
            side.ask(str(fields), "DescribeCluster", version, **fields)
    for kind in (0, 2, 3):
        side.ask(f"endpoints of type {kind}", "DescribeCluster", 1, endpoint_type=kind)
    side.ask("the same id", "Metadata", NEWEST, **metadata())
    update = {"feature": "metadata.version", "max_version_level": 1}
    for version in side.versions("UpdateFeatures"):
        for case, fields in {
            "one": {"feature_updates": [update]},
            "none": {"feature_updates": []},
            "only validated": {"feature_updates": [update], "validate_only": True},
            "not the controller": {"feature_updates": [update], "broker": 2},
        }.items():
            side.ask(case, "UpdateFeatures", version, **fields)


@since_3_9
def naming_topics_by_id(side: Side) -> None:
    topic = side.topic()
    by_id = {"name": None, "topic_id": TOPIC_ID}
    cases = {
        "an id": [by_id],
        "an id twice": [by_id, by_id],
        "an id and a name": [{"name": topic, "topic_id": TOPIC_ID}],
        "neither": [{"name": None}],
        "one by id and one by name": [by_id, {"name": topic}],
    }
    for version in side.versions("Metadata", 10):
        for case, topics in cases.items():
            side.ask(case, "Metadata", version, topics=topics, allow_auto_topic_creation=False)
    side.ask("not the controller", "DeleteTopics", 6, broker=2, topics=[by_id], **WAIT)
    for case, topics in cases.items():
        side.ask(case, "DeleteTopics", 6, topics=topics, **WAIT)


@since_3_9
def exceeding_the_mutation_quota(side: Side) -> None:
    entries = [quota({"client-id": side.name}, controller_mutation_rate=0.001)]
    side.ask("a low rate", "AlterClientQuotas", NEWEST, entries=entries)
    names = (f"{side.name}-probe-{n}" for n in count())

    def refused(_: object) -> bool:
        # Each answer holds up its connection for the time of the throttle.
        with side.cluster[1].wire(side.name) as wire:
            answer = wire.call("CreateTopics", 6, topics=[_topic(next(names))], **WAIT)
        return answer.topics[0].error_code == Error.THROTTLING_QUOTA_EXCEEDED

    def ask(case: str, api: str, version: int, **fields: Any) -> None:
        def untimed(answer: dict[str, Any]) -> object:
            return answer | {"throttle_time_ms": answer["throttle_time_ms"] > 0}

        side.use(side.cluster[1].wire(side.name), "limited")
        side.ask(case, api, version, connection="limited", trim=untimed, **WAIT | fields)

    side.settle(refused)
    for newer in (0, 1):
        topic, new = side.topic(), [_topic(f"{side.name}-new-{newer}")]
        growth = [{"name": topic, "count": 2, "assignments": None}]
        ask("only validated", "CreateTopics", 5 + newer, topics=new, validate_only=True)
        ask("over the quota", "CreateTopics", 5 + newer, topics=new)
        ask("over the quota", "CreatePartitions", 2 + newer, topics=growth)
        ask("over the quota", "DeleteTopics", 4 + newer, **deleting(topic))
    entries = [quota({"client-id": side.name}, controller_mutation_rate=None)]
    side.ask("no limit", "AlterClientQuotas", NEWEST, entries=entries)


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

    for version, dry in [
        (NEWEST, True),
        *((each, False) for each in side.versions("CreateTopics")),
    ]:
        for case, topics in cases(f"{side.name}-{version}-{dry}").items():
            fields = {"topics": topics, "validate_only": dry, **WAIT}
            side.ask(f"{case}, validate_only={dry}", "CreateTopics", version, **fields)
    side.ask("not the controller", "CreateTopics", NEWEST, broker=2, topics=[_topic("new")], **WAIT)
    side.ask("no wait", "CreateTopics", 4, topics=[_topic(f"{side.name}-hasty")], timeout_ms=0)
    for case, ids in {"no broker": [], "an unknown broker": [9], "a negative broker": [-1]}.items():
        topics = [_placed(f"{side.name}-odd", {0: ids})]
        side.ask(case, "CreateTopics", 4, topics=topics, validate_only=True, **WAIT)


def deleting_topics(side: Side) -> None:
    for version in side.versions("DeleteTopics"):
        topic = side.topic()
        side.ask("not the controller", "DeleteTopics", version, broker=2, **deleting(topic))
        side.ask("unknown", "DeleteTopics", version, **deleting("absent", "a b", ""))
        side.ask("nothing", "DeleteTopics", version, **deleting())
        side.ask("fine", "DeleteTopics", version, **deleting(topic))
        side.ask("deleted", "Metadata", NEWEST, **metadata(topic))
    side.ask("twice", "DeleteTopics", NEWEST, **deleting(*[side.topic()] * 2))
    side.ask("no wait", "DeleteTopics", NEWEST, **deleting(side.topic()) | {"timeout_ms": 0})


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
            side.ask(f"{case}, validate_only={dry}", "CreatePartitions", NEWEST, **fields)
    side.ask("grown", "Metadata", NEWEST, **metadata(topic))
    for version in side.versions("CreatePartitions"):
        fields = {"topics": [growth(5 + version)], **WAIT}
        side.ask("not the controller", "CreatePartitions", version, broker=2, **fields)
        side.ask("one more", "CreatePartitions", version, **fields)


def _move(side: Side, case: str, topic: str, replicas: object, index: int = 0, at: int = 1) -> None:
    side.ask(case, "AlterPartitionReassignments", 0, broker=at, **move(topic, replicas, index))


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
    for version in side.versions("DescribeLogDirs"):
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
        for version in side.versions("AlterReplicaLogDirs"):
            side.ask(case, "AlterReplicaLogDirs", version, dirs=dirs)


def access_lists_without_an_authorizer(side: Side) -> None:
    for version in side.versions("DescribeAcls", 1):
        side.ask("any", "DescribeAcls", version, **EVERY_ACL)
        side.ask("one", "CreateAcls", version, creations=[Acl("Read", "Topic", "t").creation()])
        side.ask("any", "DeleteAcls", version, filters=[EVERY_ACL])
