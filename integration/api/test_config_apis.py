"""DescribeConfigs, AlterConfigs and IncrementalAlterConfigs, and settings that change live."""

import json

import pytest

from harness import Broker, Cluster, Error, batch, wait_until

TOPIC, BROKER, LOGGER = 2, 4, 8
SET, DELETE, APPEND, SUBTRACT = range(4)
OF_TOPIC, OF_BROKER, OF_CLUSTER, FILE, DEFAULT = range(1, 6)


@pytest.fixture(scope="module")
def cluster(new_module_cluster) -> Cluster:
    return new_module_cluster(size=2, settings={"log.segment.bytes": 1 << 20})


def describe(broker: Broker, kind: int, name: object, version: int = 2, keys=None, **fields):
    resource = {"resource_type": kind, "resource_name": str(name), "configuration_keys": keys}
    with broker.wire() as wire:
        return wire.call("DescribeConfigs", version, resources=[resource], **fields).results[0]


def entry(broker: Broker, kind: int, name: object, setting: str):
    [found] = describe(broker, kind, name, keys=[setting], include_synonyms=True).configs
    return found


def replace(broker: Broker, kind: int, name: object, settings: dict, version: int = 1, **fields):
    configs = [{"name": key, "value": value} for key, value in settings.items()]
    resource = {"resource_type": kind, "resource_name": str(name), "configs": configs}
    with broker.wire() as wire:
        return wire.call("AlterConfigs", version, resources=[resource], **fields).responses[0]


def change(broker: Broker, kind: int, name: object, *steps: tuple, version: int = 1, **fields):
    configs = [{"config_operation": op, "name": key, "value": value} for op, key, value in steps]
    resource = {"resource_type": kind, "resource_name": str(name), "configs": configs}
    with broker.wire() as wire:
        answer = wire.call("IncrementalAlterConfigs", version, resources=[resource], **fields)
    return answer.responses[0]


def stored(cluster: Cluster, topic: str) -> dict[str, str]:
    return cluster.znode(f"/config/topics/{topic}")["config"]


def wait_until_size_is(cluster: Cluster, topic: str, refused: bool) -> None:
    """Waits until a batch of 2,000 bytes is refused as too large, or is taken."""
    expected = Error.MESSAGE_SIZE_TOO_LARGE if refused else Error.NONE
    with cluster.leader(topic).wire() as wire:
        wait_until(
            lambda: wire.produce(topic, batch([b"x" * 2000])).error_code == expected,
            f"the answer {expected.name}",
        )


@pytest.mark.parametrize("version", range(5))
def test_describe_gives_every_setting_with_its_origin(cluster: Cluster, version: int):
    topic = cluster.create_topic(config={"retention.ms": 5000})
    entries = {it.name: it for it in describe(cluster[2], TOPIC, topic, version).configs}
    own, inherited, default = (entries[it] for it in ("retention.ms", "segment.bytes", "flush.ms"))

    assert len(entries) == 26
    assert (own.value, inherited.value, default.value) == ("5000", "1048576", str(2**63 - 1))
    if version == 0:
        assert [it.is_default for it in (own, inherited, default)] == [False, False, True]
    else:
        assert [it.config_source for it in (own, inherited, default)] == [OF_TOPIC, FILE, DEFAULT]
        assert own.synonyms == []
    of_broker = {it.name: it for it in describe(cluster[2], BROKER, 2, version).configs}
    assert (of_broker["broker.id"].value, of_broker["broker.id"].read_only) == ("2", True)
    assert of_broker["ssl.key.password"].is_sensitive
    assert not of_broker["min.insync.replicas"].read_only


@pytest.mark.parametrize("version", [3, 4])
def test_describe_gives_types_and_on_request_documentation(cluster: Cluster, version: int):
    topic = cluster.create_topic()
    by_type = ["log.preallocate", "compression.type", "broker.id", "offsets.commit.required.acks"]
    by_type += ["log.retention.ms", "zurau.flush.dirty.ratio", "log.cleanup.policy"]
    by_type += ["sasl.login.class", "ssl.key.password"]
    plain = {it.name: it for it in describe(cluster[1], BROKER, 1, version, keys=[]).configs}
    assert [plain[name].config_type for name in by_type] == list(range(1, 10))
    assert {it.documentation for it in plain.values()} == {None}

    documented = {
        it.name: it.documentation
        for kind, name in [(BROKER, 1), (TOPIC, topic)]
        for it in describe(cluster[1], kind, name, version, include_documentation=True).configs
    }
    assert all(documented.values())
    assert documented["segment.bytes"] == (
        "The size at which a new segment is begun. Inherited from log.segment.bytes. "
        "Default: 1073741824. Valid: 14 or more."
    )
    assert documented["num.io.threads"].startswith("Has no effect")


def test_the_newest_alter_refuses_repeats_and_calls_a_bad_value_an_invalid_config(cluster: Cluster):
    topic, setting = cluster.create_topic(), {"name": "flush.ms", "value": "1"}
    once = {"resource_type": TOPIC, "resource_name": topic, "configs": [setting]}
    with cluster[1].wire() as wire:
        for resources in ([once, once], [once | {"configs": [setting, setting]}]):
            answers = wire.call("AlterConfigs", 2, resources=resources).responses
            assert {it.error_code for it in answers} == {Error.INVALID_REQUEST}
    bad = [replace(cluster[1], TOPIC, topic, {"flush.ms": "soon"}, it).error_code for it in (1, 2)]
    assert bad == [Error.INVALID_REQUEST, Error.INVALID_CONFIG]
    assert stored(cluster, topic) == {}


@pytest.mark.parametrize(
    ("kind", "name", "error"),
    [
        (TOPIC, "nosuch", Error.UNKNOWN_TOPIC_OR_PARTITION),
        (TOPIC, "../brokers/1", Error.INVALID_TOPIC),
        (BROKER, "2", Error.INVALID_REQUEST),
        (BROKER, "01", Error.INVALID_REQUEST),
        (BROKER, "x" * 32000, Error.INVALID_REQUEST),
        (LOGGER, "", Error.INVALID_REQUEST),
        (3, "group", Error.INVALID_REQUEST),
    ],
    ids=["unknown topic", "path", "other broker", "odd id", "long name", "no broker", "other type"],
)
def test_a_resource_that_is_not_this_brokers_is_refused(cluster: Cluster, kind, name, error):
    assert describe(cluster[1], kind, name).error_code == error
    assert replace(cluster[1], kind, name, {}).error_code == error
    assert change(cluster[1], kind, name).error_code == error
    assert not cluster.zk.exists("/config/topics/nosuch")


@pytest.mark.parametrize("version", range(3))
def test_alter_replaces_everything_and_takes_effect_on_another_broker(cluster: Cluster, version):
    topic = cluster.create_topic(assignment=[[2]], config={"retention.ms": 10**9})
    limit = {"max.message.bytes": "1000"}

    assert replace(cluster[1], TOPIC, topic, limit, version, validate_only=True).error_code == 0
    assert stored(cluster, topic) == {"retention.ms": "1000000000"}
    assert replace(cluster[1], TOPIC, topic, limit, version).error_code == 0
    assert stored(cluster, topic) == limit
    wait_until_size_is(cluster, topic, refused=True)
    replace(cluster[1], TOPIC, topic, {}, version)
    wait_until_size_is(cluster, topic, refused=False)


@pytest.mark.parametrize("version", range(2))
def test_incremental_alter_touches_only_what_it_names(cluster: Cluster, version: int):
    topic = cluster.create_topic(config={"retention.ms": 1, "segment.ms": 2})
    steps = (
        (SET, "flush.ms", "3"),
        (DELETE, "segment.ms", None),
        (APPEND, "cleanup.policy", "compact"),
    )

    assert change(cluster[1], TOPIC, topic, *steps, version=version).error_code == 0
    kept = {"retention.ms": "1", "flush.ms": "3"}
    assert stored(cluster, topic) == kept | {"cleanup.policy": "delete,compact"}
    change(cluster[1], TOPIC, topic, (SUBTRACT, "cleanup.policy", "delete"), version=version)
    assert stored(cluster, topic) == kept | {"cleanup.policy": "compact"}


@pytest.mark.parametrize(
    ("step", "in_v0", "in_v1"),
    [
        ((SET, "nope", "1"), Error.INVALID_CONFIG, Error.INVALID_CONFIG),
        ((SET, "retention.ms", "soon"), Error.INVALID_REQUEST, Error.INVALID_CONFIG),
        ((SET, "segment.bytes", "1"), Error.INVALID_REQUEST, Error.INVALID_CONFIG),
        ((SET, "retention.ms", None), Error.INVALID_REQUEST, Error.INVALID_REQUEST),
        ((SET, "flush.ms", "2"), Error.INVALID_REQUEST, Error.INVALID_REQUEST),
        ((APPEND, "retention.ms", "1"), Error.INVALID_REQUEST, Error.INVALID_CONFIG),
        ((9, "retention.ms", "1"), Error.INVALID_REQUEST, Error.INVALID_REQUEST),
    ],
)
def test_one_bad_entry_refuses_the_change_and_is_named(cluster: Cluster, step, in_v0, in_v1):
    topic = cluster.create_topic()
    steps = [(SET, "flush.ms", "1"), step]
    assert change(cluster[1], TOPIC, topic, *steps, version=0).error_code == in_v0
    answer = change(cluster[1], TOPIC, topic, *steps)

    assert answer.error_code == in_v1
    assert step[1] in answer.error_message
    assert stored(cluster, topic) == {}


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("num.partitions", "2", "Cannot update"),
        ("listeners", "PLAINTEXT://127.0.0.1:1", "restart"),
        ("ssl.client.auth", "required", "restart"),
        ("log.retension.ms", "1", "did you mean log.retention.ms"),
        ("log.cleaner.threads", "500", "log.cleaner.dedupe.buffer.size"),
    ],
)
def test_what_a_broker_cannot_change_live_is_refused(cluster: Cluster, setting, value, reason):
    answer = change(cluster[1], BROKER, 1, (SET, setting, value))

    assert answer.error_code == Error.INVALID_REQUEST
    assert reason in answer.error_message
    assert cluster.znode("/config/brokers/1") is None


def test_a_broker_overrides_the_cluster_default_also_after_a_restart(new_cluster):
    cluster = new_cluster(size=2, settings={"message.max.bytes": 9000})
    on_one, on_two = (cluster.create_topic(assignment=[[each]]) for each in (1, 2))

    replace(cluster[1], BROKER, "", {"message.max.bytes": "1000"})
    assert entry(cluster[1], BROKER, "", "message.max.bytes").value == "1000"
    wait_until_size_is(cluster, on_two, refused=True)
    replace(cluster[2], BROKER, 2, {"message.max.bytes": "5000"})
    wait_until_size_is(cluster, on_two, refused=False)
    wait_until_size_is(cluster, on_one, refused=True)

    cluster[2].restart()
    synonyms = entry(cluster[2], BROKER, 2, "message.max.bytes").synonyms
    assert [(it.source, it.value) for it in synonyms] == [
        (OF_BROKER, "5000"),
        (OF_CLUSTER, "1000"),
        (FILE, "9000"),
        (DEFAULT, "1000012"),
    ]


def test_a_loggers_level_changes_live(cluster: Cluster):
    broker, topic = cluster[1], cluster.create_topic()

    assert change(broker, LOGGER, 1, (SET, "zurau.decisions", "ERROR")).error_code == 0
    assert entry(broker, LOGGER, 1, "zurau.decisions").value == "ERROR"
    # The answer comes when the broker has taken this up, and so the change before it.
    change(broker, TOPIC, topic, (SET, "flush.ms", "111"))
    change(broker, BROKER, "", (SET, "log.cleaner.backoff.ms", "1"))
    change(broker, BROKER, "", (DELETE, "log.cleaner.backoff.ms", None))
    change(broker, LOGGER, 1, (DELETE, "zurau.decisions", None))
    change(broker, TOPIC, topic, (SET, "flush.ms", "222"))

    broker.wait_for_log('flush.ms="222"')
    assert 'flush.ms="111"' not in broker.log()
    for step in (SET, "nosuch", "INFO"), (SET, "root", "LOUD"), (DELETE, "root", None):
        assert change(broker, LOGGER, 1, step).error_code == Error.INVALID_REQUEST
    assert entry(broker, LOGGER, 1, "root").value == "INFO"


def test_what_another_tool_wrote_badly_is_reported_and_skipped(cluster: Cluster):
    broken, mixed = (cluster.create_topic(assignment=[[1]]) for _ in range(2))
    config = {"segment.ms": "soon", "max.message.bytes": "1000"}
    cluster.zk.set(f"/config/topics/{broken}", b"{not json")
    cluster.zk.set(f"/config/topics/{mixed}", json.dumps({"version": 1, "config": config}).encode())
    notices = [json.dumps({"version": 2, "entity_path": f"topics/{it}"}) for it in (broken, mixed)]
    for notice in ["???", *notices]:
        cluster.zk.create("/config/changes/config_change_", notice.encode(), sequence=True)

    wait_until_size_is(cluster, mixed, refused=True)
    wait_until_size_is(cluster, broken, refused=False)
    cluster[1].wait_for_log("Invalid value soon for configuration segment.ms")
    assert f"/config/topics/{broken} is malformed" in cluster[1].log()


def test_a_credential_stays_out_of_the_log(cluster: Cluster):
    alice = ["--entity-type", "users", "--entity-name", "alice"]
    added = "SCRAM-SHA-256=[password=a,b=c],producer_byte_rate=7"
    cluster.zookeeper_tool("configs", "--alter", *alice, "--add-config", added)

    cluster[1].wait_for_log('users/alice now sets .producer_byte_rate="7".')
    assert "stored_key" not in cluster[1].log()


def test_a_broker_does_not_start_without_protection_that_zookeeper_asks_for(new_cluster):
    cluster = new_cluster(size=1)
    cluster[1].stop()
    setting = "listener.name.plaintext.ssl.client.auth"
    stored = json.dumps({"version": 1, "config": {setting: "required"}})
    cluster.zk.create("/config/brokers/1", stored.encode())

    assert setting in cluster[1].fail_to_start()
    one = ["--entity-type", "brokers", "--entity-name", 1]
    cluster.zookeeper_tool("configs", "--alter", *one, "--delete-config", setting)
    cluster[1].start()


def test_an_unknown_name_in_the_file_is_a_warning_with_the_nearest_match(new_cluster):
    cluster = new_cluster(size=1, settings={"log.retension.hours": 1})
    assert "log.retension.hours (did you mean log.retention.hours?)" in cluster[1].log()


def test_a_setting_named_twice_takes_its_last_value_unless_changed_step_by_step(cluster: Cluster):
    topic = cluster.create_topic()
    configs = [{"name": "retention.ms", "value": value} for value in ("1000", "2000")]
    resource = {"resource_type": TOPIC, "resource_name": topic, "configs": configs}
    with cluster[1].wire() as wire:
        assert wire.call("AlterConfigs", 1, resources=[resource]).responses[0].error_code == 0
    steps = [(SET, "retention.ms", value) for value in ("3000", "4000")]
    assert change(cluster[1], TOPIC, topic, *steps).error_code == Error.INVALID_REQUEST
    assert stored(cluster, topic) == {"retention.ms": "2000"}
