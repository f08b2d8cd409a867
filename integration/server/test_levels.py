"""The level that a broker runs at, and the settings of later releases of Kafka."""

import json

import pytest

from harness import Error, Record, Relay, batch, wait_until
from harness.access import AUTHORIZER

LEVEL = "inter.broker.protocol.version"
SESSION = "zookeeper.session.timeout.ms"
BROKER_RESOURCE = 4


def setting(broker, name):
    resource = {
        "resource_type": BROKER_RESOURCE,
        "resource_name": str(broker.id),
        "configuration_keys": [name],
    }
    with broker.wire() as wire:
        return wire.call("DescribeConfigs", 2, resources=[resource]).results[0].configs[0].value


def start_pinned(cluster, level):
    """Starts broker 1 at `level`, and returns once it has acted as the controller."""
    cluster[1].settings[LEVEL] = level
    cluster[1].start()
    cluster.create_topic(assignment=[[1]])


def test_a_broker_takes_the_level_of_its_cluster_and_keeps_it(new_cluster):
    cluster = new_cluster(2, start=False)
    start_pinned(cluster, "3.6")
    cluster[2].settings[SESSION] = None

    cluster[2].start()

    assert f"{LEVEL} 3.6-IV2, which broker 1 runs at" in cluster[2].log()
    assert setting(cluster[2], SESSION) == "18000"
    assert "ZooKeeper grants a session timeout" not in cluster[2].log()
    assert cluster.znode("/brokers/ids/2")["version"] == 5

    cluster[2].stop()
    cluster[1].stop()
    cluster[2].start()

    assert setting(cluster[2], LEVEL) == "3.6-IV2"


def test_a_broker_that_has_noted_no_level_is_asked_for_it(new_cluster):
    cluster = new_cluster(2, start=False)
    start_pinned(cluster, "3.9")
    cluster.zk.delete("/zurau/levels", recursive=True)

    cluster[2].start()

    assert setting(cluster[2], LEVEL) == "3.9-IV0"


@pytest.fixture
def behind_relay(new_cluster):
    """Broker 1 runs at 3.9 behind a relay, and has to be asked for its level, as Kafka has."""
    cluster = new_cluster(2, start=False)
    with Relay(cluster[1].port) as relay:
        cluster[1].settings["advertised.listeners"] = f"PLAINTEXT://{relay.address}"
        start_pinned(cluster, "3.9")
        cluster.zk.delete("/zurau/levels", recursive=True)
        yield cluster, relay


def test_a_silent_broker_is_asked_for_its_level_until_it_answers(behind_relay):
    cluster, relay = behind_relay
    relay.hold()

    cluster[2].launch()
    wait_until(lambda: relay.held.count(b"level-check") >= 2, "a second question")
    assert cluster.registered() == {1}
    relay.heal()

    cluster[2].wait_until_serving()
    assert f"{LEVEL} 3.9-IV0, which broker 1 runs at" in cluster[2].log()


def test_a_silent_broker_is_not_waited_for_once_its_session_has_ended(behind_relay):
    cluster, relay = behind_relay
    relay.hold()

    cluster[2].launch()
    wait_until(lambda: b"level-check" in relay.held, "a question")
    cluster[1].crash()

    cluster[2].wait_until_serving()
    assert "the lowest that fits what ZooKeeper holds" in cluster[2].log()
    assert "Broker 1 does not tell its level" not in cluster[2].log()


def test_a_cluster_with_a_broker_below_2_4_is_not_joined(behind_relay):
    cluster, relay = behind_relay
    relay.edit_answer = lambda piece: piece.replace(b"3.9", b"2.3")

    sentence = cluster[2].fail_to_start()

    assert f"Broker 1 runs at {LEVEL} 2.3, and zurau speaks only 2.4 to 3.9" in sentence
    assert cluster.registered() == {1}
    assert not (cluster[2].log_dir / "meta.properties").exists()


def test_where_no_broker_tells_its_level_the_znodes_give_a_lower_bound(new_cluster):
    # Every operation of a broker is allowed, but for DescribeConfigs on the cluster.
    settings = {"authorizer.class.name": AUTHORIZER, "allow.everyone.if.no.acl.found": True}
    cluster = new_cluster(2, settings, start=False)
    allowed = {"principal": "User:*", "permissionType": "Allow", "host": "*"}
    acls = {"version": 1, "acls": [allowed | {"operation": "ClusterAction"}]}
    cluster.zk.create("/kafka-acl/Cluster/kafka-cluster", json.dumps(acls).encode(), makepath=True)
    start_pinned(cluster, "3.1")
    cluster.zk.delete("/zurau/levels", recursive=True)

    cluster[2].start()

    assert "Broker 1 does not tell its level" in cluster[2].log()
    assert f"which is 2.8 or above; set {LEVEL}" in cluster[2].log()
    assert cluster.znode("/zurau/levels/2")["level"] == "2.8-IV1"

    cluster[1].stop()
    del cluster[1].settings[LEVEL]
    cluster[1].start()

    assert "Broker 2 does not tell its level: it knows only the lower bound" in cluster[1].log()


@pytest.mark.parametrize(
    ("path", "data", "reason"),
    [
        ("/controller", {"version": 2, "brokerid": 3000, "kraftControllerEpoch": 1}, "KRaft"),
        ("/feature", {"features": {}, "status": 1, "version": 3}, "no Kafka up to 3.9"),
    ],
)
def test_a_cluster_that_cannot_be_joined_is_left_as_it_is(new_cluster, path, data, reason):
    cluster = new_cluster(1, start=False)
    cluster.zk.create(path, json.dumps(data).encode(), makepath=True)

    assert reason in cluster[1].fail_to_start()

    assert cluster.zk.get_children("/") == [path[1:]]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("zookeeper.metadata.migration.enable", "has no KRaft mode"),
        ("remote.log.storage.system.enable", "has no tiered storage"),
    ],
)
def test_migration_and_tiered_storage_stop_the_start(new_cluster, name, reason):
    cluster = new_cluster(1, {name: True}, start=False)

    assert f"{name} is refused, because zurau {reason}" in cluster[1].fail_to_start()


def test_later_settings_work_or_are_reported(new_cluster):
    later = {
        LEVEL: "3.9",
        "fetch.max.bytes": 1024,
        "log.message.timestamp.after.max.ms": 3_600_000,
        "compression.zstd.level": 9,
    }
    cluster = new_cluster(1, later, start=False)
    cluster[1].settings |= {"broker.id": None, "node.id": 1}
    cluster.start()
    topic = cluster.create_topic()

    with cluster[1].wire() as wire:
        past, future = (batch([Record(b"v" * 2000, timestamp=at)]) for at in (1, 2**50))
        errors = [wire.produce(topic, each).error_code for each in (past, past, future)]
        fetched = wire.fetch(topic).records

    assert errors == [Error.NONE, Error.NONE, Error.INVALID_TIMESTAMP]
    assert len(fetched) < 2 * len(past)
    assert "compression.zstd.level has no effect, because zurau" in cluster[1].log()
    assert "Unknown broker config" not in cluster[1].log()


def test_producer_ids_come_from_the_controller_and_continue_zookeepers(new_cluster):
    cluster = new_cluster(2, {LEVEL: "2.8"}, start=False)
    cluster[2].settings[LEVEL] = "3.0"
    cluster.start(controller=1)

    def first_id(broker):
        with broker.wire() as wire:
            fields = {"transactional_id": None, "transaction_timeout_ms": 1000}
            return wire.call("InitProducerId", 1, **fields).producer_id

    assert [first_id(cluster[1]), first_id(cluster[2])] == [0, 1000]
    cluster[2].wait_for_log("took the producer ids 1000 to 1999 from the controller")
    assert cluster.znode("/latest_producer_id_block")["broker"] == 2


def test_level_2_4_gives_a_topic_no_later_setting_but_lives_with_a_stored_one(new_cluster):
    cluster, later = new_cluster(1), "message.timestamp.after.max.ms"
    topic = cluster.create_topic()
    path = f"/config/topics/{topic}"
    alter = ["configs", "--alter", "--entity-type=topics", "--entity-name", topic]

    for tool in (cluster.tool, cluster.zookeeper_tool):
        refused = tool(*alter, f"--add-config={later}=5", check=False)
        assert f"it needs an {LEVEL} above 2.4" in refused.stderr

    cluster.zk.set(path, json.dumps({"version": 1, "config": {later: "5"}}).encode())
    cluster.tool(*alter, "--add-config=retention.ms=9")
    cluster.zookeeper_tool(*alter, "--add-config=segment.ms=8")

    assert cluster.znode(path)["config"] == {later: "5", "retention.ms": "9", "segment.ms": "8"}
