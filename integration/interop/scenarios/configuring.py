"""Describing and altering the settings of topics and brokers."""

from typing import Any

from ..side import Side

TOPIC, BROKER = 2, 4
SET, DELETE, APPEND, SUBTRACT = range(4)


def _describing(kind: int, name: str, keys: list[str] | None) -> dict[str, Any]:
    resource = {"resource_type": kind, "resource_name": name, "configuration_keys": keys}
    return {"resources": [resource], "include_synonyms": True}


def _altering(kind: int, name: str, configs: list[dict[str, Any]]) -> dict[str, Any]:
    return {"resources": [{"resource_type": kind, "resource_name": name, "configs": configs}]}


def describing(side: Side) -> None:
    topic = side.topic({"retention.ms": 5000, "cleanup.policy": "compact, delete"})
    keys = ["broker.id", "num.partitions", "log.retention.ms", "ssl.key.password", "colour"]
    keys += ["log.retention.hours", "replica.fetch.backoff.ms", "log.cleaner.threads"]
    for version in range(3):
        for kind, name, wanted in [
            (TOPIC, topic, None),
            (TOPIC, topic, []),
            (TOPIC, topic, ["retention.ms", "colour"]),
            (TOPIC, "absent", None),
            (TOPIC, "a b", None),
            (BROKER, "1", keys),
            (BROKER, "2", keys),
            (BROKER, "one", keys),
            (BROKER, "", None),
            (0, "x", None),
        ]:
            fields = _describing(kind, name, wanted)
            side.ask(f"{kind} {name!r} {wanted}", "DescribeConfigs", version, **fields)


def every_broker_setting(side: Side) -> None:
    own_addresses = ["listeners", "zookeeper.connect"]
    # Kafka reads these, but does not describe them.
    of_the_authorizer = [
        "allow.everyone.if.no.acl.found",
        "authorizer.zookeeper.url",
        "super.users",
    ]
    of_later_kafka = [
        "ssl.keystore.certificate.chain",
        "ssl.keystore.key",
        "ssl.truststore.certificates",
        "zookeeper.clientCnxnSocket",
    ]
    left_out = own_addresses + of_the_authorizer + of_later_kafka
    answer = side.wire().call("DescribeConfigs", 2, **_describing(BROKER, "1", None))
    for each in sorted(answer.results[0].configs, key=lambda each: each.name):
        if each.name not in left_out and not each.name.startswith(("zurau.", "zookeeper.ssl.")):
            side.note(each.name, each.to_dict())


def altering_a_topic(side: Side) -> None:
    topic = side.topic()
    for key, value in [
        ("colour", "red"),
        ("retention.ms", None),
        *[("retention.ms", each) for each in ("", "soon", " 5 ", "+5", "1.0", "-2", "9" * 20)],
        *[("cleanup.policy", each) for each in ("", "Compact", "compact,compact", "delete,")],
        *[("preallocate", each) for each in ("TRUE", "1")],
        *[("min.cleanable.dirty.ratio", each) for each in ("1.5", "1e-1", ".5")],
        *[("compression.type", each) for each in ("none", "GZIP", "zstd")],
        *[("message.format.version", each) for each in ("0.10.2.1", "2.4-IV0", "2.5", "2")],
        *[("leader.replication.throttled.replicas", each) for each in ("*", "0:1, 1:2", "0", "")],
        ("min.insync.replicas", "0"),
        ("segment.bytes", "13"),
        ("segment.index.bytes", "0"),
        ("max.compaction.lag.ms", "0"),
    ]:
        fields = _altering(TOPIC, topic, [{"name": key, "value": value}])
        side.ask(f"{key}={value!r}", "AlterConfigs", 1, validate_only=True, **fields)
    for kind, name in [(TOPIC, "absent"), (TOPIC, "a b"), (TOPIC, topic), (0, "x")]:
        side.ask(f"{kind} {name}", "AlterConfigs", 0, **_altering(kind, name, []))


def naming_a_setting_twice(side: Side) -> None:
    configs = [{"name": "retention.ms", "value": value} for value in ("1000", "2000")]
    altered, created = side.topic(), f"{side.name}-new"
    side.ask("twice", "AlterConfigs", 1, **_altering(TOPIC, altered, configs))
    new = {"name": created, "num_partitions": 1, "replication_factor": 1, "configs": configs}
    side.ask("twice", "CreateTopics", 4, topics=[new], timeout_ms=30000)
    for topic in (altered, created):
        side.note(topic, side.cluster.znode(f"/config/topics/{topic}"))


def altering_step_by_step(side: Side) -> None:
    for steps in [
        [(SET, "retention.ms", "1")],
        [(SET, "retention.ms", "x")],
        [(SET, "retention.ms", "1"), (DELETE, "retention.ms", None)],
        [(DELETE, "segment.ms", None)],
        [(DELETE, "colour", None)],
        [(APPEND, "retention.ms", "1")],
        [(APPEND, "cleanup.policy", "delete")],
        [(APPEND, "cleanup.policy", "wrong")],
        [(SUBTRACT, "cleanup.policy", "compact")],
        [(SUBTRACT, "cleanup.policy", "delete")],
        [(APPEND, "leader.replication.throttled.replicas", "0:1")],
        [(SET, "min.compaction.lag.ms", "9"), (SET, "max.compaction.lag.ms", "5")],
    ]:
        topic = side.topic({"cleanup.policy": "compact", "segment.ms": 9000})
        configs = [{"config_operation": op, "name": k, "value": v} for op, k, v in steps]
        side.ask(str(steps), "IncrementalAlterConfigs", 1, **_altering(TOPIC, topic, configs))
        side.note(f"the znode after {steps}", side.cluster.znode(f"/config/topics/{topic}"))
    side.ask("unknown", "IncrementalAlterConfigs", 0, **_altering(TOPIC, "absent", []))


def altering_a_broker(side: Side) -> None:
    for name in ("1", "", "2", "one"):
        for key, value in [
            ("log.retention.ms", "1000"),
            ("log.retention.ms", "soon"),
            ("log.retention.hours", "1"),
            ("broker.id", "5"),
            ("colour", "red"),
            ("leader.replication.throttled.rate", "1000"),
            ("leader.replication.throttled.rate", "-5"),
            ("min.insync.replicas", "0"),
            ("num.io.threads", "9"),
            ("ssl.keystore.type", "JKS"),
        ]:
            fields = _altering(BROKER, name, [{"name": key, "value": value}])
            side.ask(f"{name!r}: {key}={value}", "AlterConfigs", 1, validate_only=True, **fields)
