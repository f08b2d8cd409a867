"""Describing and altering the settings of topics and brokers, quotas, and credentials."""

from typing import Any

from ..requests import quota
from ..side import NEWEST, Side, since_3_9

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
    for version in side.versions("DescribeConfigs"):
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
        fields = _describing(TOPIC, topic, ["retention.ms"])
        fields |= {"include_synonyms": False, "include_documentation": True}
        side.ask("with documentation", "DescribeConfigs", version, **fields)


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

    def shared(answer: dict[str, Any]) -> object:
        return {
            "configs": [
                each
                for each in answer["results"][0]["configs"]
                if each["name"] not in left_out
                and not each["name"].startswith(("zurau.", "zookeeper.ssl."))
            ]
        }

    side.ask("all", "DescribeConfigs", NEWEST, trim=shared, **_describing(BROKER, "1", None))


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
        side.ask(f"{key}={value!r}", "AlterConfigs", NEWEST, validate_only=True, **fields)
    for kind, name in [(TOPIC, "absent"), (TOPIC, "a b"), (TOPIC, topic), (0, "x")]:
        for version in side.versions("AlterConfigs"):
            side.ask(f"{kind} {name}", "AlterConfigs", version, **_altering(kind, name, []))


def naming_a_setting_twice(side: Side) -> None:
    configs = [{"name": "retention.ms", "value": value} for value in ("1000", "2000")]
    altered, created = side.topic(), f"{side.name}-new"
    side.ask("twice", "AlterConfigs", NEWEST, **_altering(TOPIC, altered, configs))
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
            side.ask(
                f"{name!r}: {key}={value}", "AlterConfigs", NEWEST, validate_only=True, **fields
            )


@since_3_9
def client_quotas(side: Side) -> None:
    exact, default, any_name = range(3)
    entities: list[dict[str, str | None]] = [
        {"user": "ann"},
        {"user": "CN=b/é *"},
        {"user": None},
        {"client-id": "app"},
        {"client-id": None},
        {"user": "ann", "client-id": "app"},
        {"user": "ann", "client-id": None},
        {"user": None, "client-id": "app"},
    ]
    # The defaults also bind this scenario's own connections, so the rates are out of its reach.
    entries = [quota(each, producer_byte_rate=1e9 + n) for n, each in enumerate(entities)]
    addresses = [{"ip": "192.0.2.1"}, {"ip": None}]
    entries += [quota(each, connection_creation_rate=1e6) for each in addresses]
    ann = {"user": "ann"}

    def describe(version: int, *components: tuple[str, int, str | None], strict: bool) -> None:
        listed = [{"entity_type": t, "match_type": how, "match": n} for t, how, n in components]
        fields = {"components": listed, "strict": strict}
        side.ask(f"{list(components)}, strict={strict}", "DescribeClientQuotas", version, **fields)

    for version in side.versions("AlterClientQuotas"):
        side.ask(
            "only validated", "AlterClientQuotas", version, entries=entries, validate_only=True
        )
        describe(version, strict=False)
        side.ask("each kind of entity", "AlterClientQuotas", version, entries=entries)
        for case, refused in {
            "no entity": [quota({}, producer_byte_rate=1)],
            "an unknown type": [quota({"group": "g"}, producer_byte_rate=1)],
            "an empty name": [quota({"user": ""}, producer_byte_rate=1)],
            "an unknown key": [quota(ann, colour=1)],
            "an unknown key removed": [quota(ann, colour=None)],
            "a fraction of a byte": [quota(ann, producer_byte_rate=1.5)],
            "zero": [quota(ann, producer_byte_rate=0)],
            "negative": [quota(ann, request_percentage=-1)],
            "a user's connection rate": [quota(ann, connection_creation_rate=1)],
            "an address's byte rate": [quota(addresses[0], producer_byte_rate=1)],
            "a user and an address": [quota(ann | addresses[0], producer_byte_rate=1)],
            "a key twice": [quota(ann) | {"ops": quota(ann, producer_byte_rate=1)["ops"] * 2}],
            "an entity twice": [quota(ann, producer_byte_rate=1)] * 2,
            "no changes": [quota(ann)],
            "nothing": [],
        }.items():
            side.ask(case, "AlterClientQuotas", version, entries=refused, validate_only=True)
        more = [quota(ann, consumer_byte_rate=2048, request_percentage=12.5)]
        side.ask("more keys", "AlterClientQuotas", version, broker=2, entries=more)
        for path in ("users/ann", "users/<default>/clients/app", "ips/192.0.2.1"):
            side.note(path, side.cluster.znode(f"/config/{path}"))
        for components in [
            [],
            [("user", exact, "ann")],
            [("user", exact, "CN=b/é *")],
            [("user", exact, "absent")],
            [("user", default, None)],
            [("user", any_name, None)],
            [("client-id", exact, "app")],
            [("client-id", any_name, None)],
            [("user", exact, "ann"), ("client-id", default, None)],
            [("user", any_name, None), ("client-id", exact, "app")],
            [("ip", exact, "192.0.2.1")],
            [("ip", default, None)],
            [("ip", any_name, None)],
            [("ip", any_name, None), ("user", any_name, None)],
            [("user", any_name, None)] * 2,
            [("group", any_name, None)],
            [("", any_name, None)],
            [("user", 7, None)],
        ]:
            for strict in (False, True):
                describe(version, *components, strict=strict)
        rates = dict.fromkeys(["producer_byte_rate", "consumer_byte_rate", "request_percentage"])
        removals = [quota(each, **rates) for each in entities]
        removals += [quota(each, connection_creation_rate=None) for each in addresses]
        side.ask("removal", "AlterClientQuotas", version, entries=removals)
        describe(version, strict=False)


@since_3_9
def scram_credentials(side: Side) -> None:
    def new(name: str, mechanism: int = 1, iterations: int = 4096) -> dict[str, Any]:
        secret = {"salt": b"salt", "salted_password": b"p" * (32 * mechanism)}
        return {"name": name, "mechanism": mechanism, "iterations": iterations, **secret}

    def gone(name: str, mechanism: int = 1) -> dict[str, Any]:
        return {"name": name, "mechanism": mechanism}

    def describe(case: str, names: list[str] | None) -> None:
        users = names and [{"name": each} for each in names]
        side.ask(f"{case}, {names}", "DescribeUserScramCredentials", 0, users=users)

    for case, (upsertions, deletions) in {
        "nothing": ([], []),
        "two users": ([new("cy"), new("cy", 2, 8192), new("CN=d/é *")], []),
        "a replacement": ([new("cy", 1, 16384)], []),
        "too few iterations": ([new("eve", 1, 4095)], []),
        "too many iterations": ([new("eve", 1, 16385)], []),
        "unknown mechanisms": ([new("eve", 0), new("fay", 3)], [gone("cy", 0)]),
        "no name": ([new("")], [gone("")]),
        "twice": ([new("eve"), new("eve")], []),
        "set and deleted": ([new("cy")], [gone("cy")]),
        "one set and another deleted": ([new("CN=d/é *", 2)], [gone("CN=d/é *")]),
        "one fault spoils a user, not the others": ([new("eve"), new("eve", 2, 1), new("fay")], []),
        "what is not there": ([], [gone("absent"), gone("fay", 2)]),
        "a deletion": ([], [gone("cy"), gone("fay")]),
    }.items():
        side.ask(case, "AlterUserScramCredentials", 0, upsertions=upsertions, deletions=deletions)
        describe(f"after {case}", None)
    side.note("the znode", side.cluster.znode("/config/users/cy"))
    for names in ([], ["cy"], ["cy", "absent", "fay"], ["cy", "cy"], [""], ["CN=d/é *"]):
        describe("by name", names)
    fields = {"upsertions": [new("gil")], "deletions": [], "broker": 2}
    side.ask("not the controller", "AlterUserScramCredentials", 0, **fields)
