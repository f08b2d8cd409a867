"""The controller and its znodes at the levels above 2.4."""

import base64
import contextlib
import io
import json
import struct

import pytest

from harness import Error, wait_until

LEVEL = "inter.broker.protocol.version"
ALTER_PARTITION, ALLOCATE_PRODUCER_IDS = 56, 67
OPERATION_NOT_ATTEMPTED, STALE_BROKER_EPOCH, INVALID_UPDATE_VERSION = 55, 77, 95
UNKNOWN_TOPIC_ID, BROKER_ID_NOT_REGISTERED, INELIGIBLE_REPLICA = 100, 102, 107
NO_TAGS = b"\0"


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    return new_module_cluster(2, {LEVEL: "3.9"}, controller=1)


def topic_id(cluster, topic):
    return cluster.znode(f"/brokers/topics/{topic}").get("topic_id")


def state_znode(cluster, topic):
    return cluster.znode(f"/brokers/topics/{topic}/partitions/0/state")


def call(broker, key, version, body):
    """Gives what follows the answer's throttle time."""
    with broker.wire() as wire:
        return io.BytesIO(wire.call_flexible(key, version, body)[4:])


def take(answer, layout):
    return struct.unpack(layout, answer.read(struct.calcsize(layout)))


def compact(items):
    return bytes([len(items) + 1]) + b"".join(items)


def alter(broker, version, topic, isr, znode_version, leader_registration=None):
    """Asks in the name of broker 1, in leader epoch 0. `isr` has each member's broker epoch.

    Gives an error, or the ISR and the version that were stored.
    """
    cluster = broker.cluster
    if version >= 2:
        named = base64.urlsafe_b64decode(topic_id(cluster, topic) + "==") if topic else b"?" * 16
    else:
        named = bytes([len(topic) + 1]) + topic.encode()
    members = [
        struct.pack(">iq", member, epoch) + NO_TAGS if version >= 3 else struct.pack(">i", member)
        for member, epoch in isr.items()
    ]
    recovery = b"\0" if version >= 1 else b""
    partition = bytes(8) + compact(members) + recovery + struct.pack(">i", znode_version) + NO_TAGS
    sender = struct.pack(">iq", 1, leader_registration or cluster[1].epoch)
    topics = compact([named + compact([partition]) + NO_TAGS])
    answer = call(broker, ALTER_PARTITION, version, sender + topics)
    error, _ = take(answer, ">hB")
    if error:
        return error
    assert answer.read(len(named)) == named
    _, _, error, _, _, count = take(answer, ">BihiiB")
    stored = list(take(answer, f">{count - 1}i"))
    assert answer.read(len(recovery)) == recovery
    return error or (stored, *take(answer, ">i"))


@pytest.mark.parametrize("version", range(4))
def test_the_controller_stores_a_leaders_isr(cluster, version):
    # Nothing is written, so the real leader never asks for a change of its own.
    topic, controller = cluster.create_topic(assignment=[[1, 2]]), cluster[1]
    both = {1: cluster[1].epoch, 2: cluster[2].epoch}

    assert alter(cluster[2], version, topic, {1: -1}, 0) == Error.NOT_CONTROLLER
    assert alter(controller, version, topic, {1: -1}, 0, both[1] - 1) == STALE_BROKER_EPOCH
    for _ in range(2):
        assert alter(controller, version, topic, {1: -1}, 0) == ([1], 1)
    with cluster[2].wire() as wire:
        wait_until(lambda: wire.topic_metadata(topic).partitions[0].isr_nodes == [1], "the news")

    assert alter(controller, version, topic, both, 0) == INVALID_UPDATE_VERSION
    ineligible = INELIGIBLE_REPLICA if version >= 2 else OPERATION_NOT_ATTEMPTED
    assert alter(controller, version, topic, {1: -1, 3: -1}, 1) == ineligible
    unknown = UNKNOWN_TOPIC_ID if version >= 2 else Error.UNKNOWN_TOPIC_OR_PARTITION
    assert alter(controller, version, "", both, 1) == unknown
    if version >= 3:
        assert alter(controller, version, topic, both | {2: both[2] - 1}, 1) == ineligible
    assert alter(controller, version, topic, both, 1) == ([1, 2], 2)
    assert (cluster.state(topic).isr, cluster.state(topic).leader_epoch) == ([1, 2], 0)


def test_the_controller_hands_out_blocks_of_producer_ids(cluster):
    def allocate(broker, asker, epoch):
        answer = call(broker, ALLOCATE_PRODUCER_IDS, 0, struct.pack(">iq", asker, epoch))
        return take(answer, ">hqi")

    epoch = cluster[2].epoch
    assert allocate(cluster[2], 2, epoch)[0] == Error.NOT_CONTROLLER
    assert allocate(cluster[1], 2, epoch - 1)[0] == STALE_BROKER_EPOCH
    assert allocate(cluster[1], 7, epoch)[0] == BROKER_ID_NOT_REGISTERED

    error, start, length = allocate(cluster[1], 2, epoch)

    assert (error, length) == (Error.NONE, 1000)
    assert allocate(cluster[1], 2, epoch) == (Error.NONE, start + 1000, 1000)
    block = cluster.znode("/latest_producer_id_block")
    assert (block["broker"], block["block_end"]) == (2, str(start + 1999))


def test_clients_that_fill_the_controllers_connections_do_not_keep_brokers_out(new_cluster):
    broker = new_cluster(1, {"max.connections": 10})[1]
    sender = struct.pack(">iq", 1, broker.epoch)

    with contextlib.ExitStack() as stack:
        assert not all(stack.enter_context(broker.wire()).is_served() for _ in range(12))
        for key, rest in [(ALTER_PARTITION, compact([])), (ALLOCATE_PRODUCER_IDS, b"")]:
            wire = stack.enter_context(broker.wire())
            assert struct.unpack_from(">ih", wire.call_flexible(key, 0, sender + rest)) == (0, 0)


def test_no_writer_of_a_topics_znode_drops_its_id(cluster):
    topic, path = "kept", "/brokers/topics/kept"
    cluster.zookeeper_tool("topics", "--create", "--topic", topic, "--replica-assignment", "1")
    cluster.write(topic, [b"a"])
    first = topic_id(cluster, topic)
    assert len(first) == 22 and cluster.znode(path)["version"] == 3

    cluster.zookeeper_tool("topics", "--alter", "--topic", topic, "--partitions", 2)
    # The next tool may look the topic up at either broker.
    with cluster[1].wire() as one, cluster[2].wire() as two:
        wait_until(
            lambda: all(len(wire.topic_metadata(topic).partitions) == 2 for wire in (one, two)),
            "both brokers to hear of the new partition",
        )
    cluster.tool("topics", "--alter", "--topic", topic, "--partitions", 3)
    plan = {"version": 1, "partitions": [{"topic": topic, "partition": 0, "replicas": [2]}]}
    cluster.zk.create("/admin/reassign_partitions", json.dumps(plan).encode())
    wait_until(lambda: not cluster[1].partition_dir(topic).exists(), "the move to end")
    assert topic_id(cluster, topic) == first

    # A tool of Kafka 2.4 writes the znode without the fields that it does not know.
    old = {"version": 2, "partitions": cluster.znode(path)["partitions"] | {"3": [2]}}
    cluster.zk.set(path, json.dumps(old).encode())
    cluster.write(topic, [b"b"], partition=3)
    assert topic_id(cluster, topic) == first and cluster.values(topic) == [b"a"]

    cluster.tool("topics", "--delete", "--topic", topic)
    wait_until(lambda: not cluster.zk.exists(path), "the deletion")
    cluster.create_topic(topic)
    assert topic_id(cluster, topic) not in (None, first)


def test_the_znodes_follow_the_level_as_it_is_raised(new_cluster):
    cluster = new_cluster(1)
    broker, topic = cluster[1], cluster.create_topic()
    cluster.write(topic, [b"a"])

    def znodes_at(level):
        broker.settings[LEVEL] = level
        broker.restart()
        # The controller takes requests only once it has dealt with the znodes.
        cluster.create_topic()
        with broker.wire() as wire:
            wire.call("ListPartitionReassignments", 0, timeout_ms=1000, topics=None)
        registration = cluster.znode("/brokers/ids/1")
        return registration["version"], registration.get("features"), cluster.znode("/feature")

    assert znodes_at("2.6") == (4, None, None)
    assert znodes_at("2.7") == (5, {}, {"features": {}, "status": 1, "version": 1})
    assert topic_id(cluster, topic) is None
    assert znodes_at("3.3") == (5, {}, {"features": {}, "status": 1, "version": 2})
    given = topic_id(cluster, topic)
    znodes_at("3.9")

    assert given and topic_id(cluster, topic) == given
    assert cluster.values(topic) == [b"a"]


def test_a_leader_from_an_unclean_election_is_recovering_until_it_changes_the_isr(new_cluster):
    cluster = new_cluster(2, {LEVEL: "3.2"}, controller=1)
    unclean = {"unclean.leader.election.enable": True}
    topic = cluster.create_topic(assignment=[[1, 2]], config=unclean)
    cluster[2].crash()
    cluster.wait_for_isr(topic, [1])
    cluster[1].crash()

    cluster[2].start()
    wait_until(lambda: state_znode(cluster, topic)["leader"] == 2, "an unclean election")
    assert state_znode(cluster, topic)["leader_recovery_state"] == 1

    cluster[1].start()
    wait_until(lambda: len(state_znode(cluster, topic)["isr"]) == 2, "broker 1 to catch up")
    assert "leader_recovery_state" not in state_znode(cluster, topic)
