"""Late writes, an ISR that names a broker that is no replica, and a later Kafka's znodes."""

import json

import pytest
from zookeeper_steps import move

from harness import SHORT_SESSION, Relay, batch, wait_until
from harness.access import AUTHORIZER

RECORDS = [b"%d" % number for number in range(100)]


def replace_controller(cluster):
    epoch = cluster.controller_epoch()
    cluster.zk.delete("/controller")
    wait_until(lambda: cluster.controller_epoch() > epoch, "a new controller")
    # A topic is served only once the controller has dealt with everything that it found.
    cluster.create_topic(assignment=[[cluster.controller().id]])


def add_fields(cluster, path, **fields):
    cluster.zk.set(path, json.dumps(cluster.znode(path) | fields).encode())


@pytest.fixture
def delayed(new_cluster, zookeeper):
    """A cluster whose broker 1 reaches ZooKeeper through a relay, and is not the controller."""
    with Relay(zookeeper.port) as relay:
        cluster = new_cluster(3, start=False)
        cluster[1].settings["replica.lag.time.max.ms"] = 500
        cluster[1].settings["zookeeper.connect"] = relay.address + cluster.chroot
        yield cluster, relay


def make_leader_shrink_its_isr(cluster, relay, topic):
    """Broker 1 decides to drop broker 2, and that write is held back on its way to ZooKeeper."""
    # A follower that has never fetched could be dropped before the relay holds anything.
    cluster.write(topic, [b"copied"])
    cluster.wait_for_isr(topic, [1, 2])
    cluster[2].freeze()
    relay.hold(answers=False)
    with cluster[1].wire() as wire:
        wire.produce(topic, batch([b"old"]), acks=1)
    # The broker sends other requests too. If broker 2 woke at one of those, it would stay in sync.
    relay.pass_until(b'"isr":[1]')
    cluster[2].thaw()


def test_a_leader_that_wakes_up_late_cannot_take_over_a_new_topic(delayed):
    cluster, relay = delayed
    cluster[1].settings |= SHORT_SESSION
    cluster.start(controller=3)
    topic = cluster.create_topic(assignment=[[1, 2]])
    make_leader_shrink_its_isr(cluster, relay, topic)
    cluster[1].freeze()
    wait_until(lambda: cluster.state(topic).leader == 2, "the session to expire")
    move(cluster, topic, [2, 3])
    cluster.zk.create(f"/admin/delete_topics/{topic}")
    wait_until(lambda: not cluster.zk.exists(f"/brokers/topics/{topic}"), "the topic to go")
    cluster.zk.create(f"/brokers/topics/{topic}", b'{"version":1,"partitions":{"0":[2,3]}}')
    cluster.write(topic, RECORDS)

    relay.heal()
    cluster[1].thaw()
    wait_until(lambda: 1 in cluster.registered(), "broker 1 to return")
    replace_controller(cluster)

    assert cluster.state(topic).leader in (2, 3) and 1 not in cluster.state(topic).isr
    assert cluster.values(topic) == RECORDS


def test_a_write_on_its_way_misses_a_new_topic_though_its_broker_is_still_registered(delayed):
    cluster, relay = delayed
    cluster.start(controller=3)
    topic = cluster.create_topic("orders", assignment=[[1, 2]])
    state = f"/brokers/topics/{topic}/partitions/0/state"
    make_leader_shrink_its_isr(cluster, relay, topic)

    cluster.zk.delete(f"/brokers/topics/{topic}", recursive=True)
    cluster.zk.create(f"/brokers/topics/{topic}", b'{"version":1,"partitions":{"0":[2,3]}}')
    wait_until(lambda: cluster.znode(state), "the new topic's state")
    relay.heal()
    wait_until(lambda: not cluster[1].partition_dir(topic).exists(), "the old log to be set aside")
    cluster[1].stop()

    assert cluster.zk.exists(state).version == 0


def test_a_broker_whose_registration_is_deleted_registers_again(new_cluster):
    cluster = new_cluster(2, controller=1)
    topic, epoch = cluster.create_topic(assignment=[[2, 1]]), cluster[2].epoch
    cluster.zk.delete("/brokers/ids/2")
    wait_until(lambda: 2 in cluster.registered() and cluster[2].epoch > epoch, "a registration")
    wait_until(lambda: cluster.state(topic).leader == 1, "the controller to notice")
    cluster.write(topic, RECORDS)
    cluster.assert_replicas_identical(topic)


def test_a_broker_that_is_no_replica_is_never_elected(new_cluster):
    cluster = new_cluster(3)
    topic = cluster.create_topic(assignment=[[2, 3]])
    cluster.write(topic, RECORDS)
    # This is what the late write of a Java broker leaves.
    add_fields(cluster, f"/brokers/topics/{topic}/partitions/0/state", leader=1, isr=[1])

    replace_controller(cluster)

    assert cluster.state(topic).leader == -1
    assert not cluster[1].partition_dir(topic).exists()
    report = cluster.tool("status", check=False).stdout
    assert "broker 1, which is no replica" in report and "--election-type unclean" in report
    cluster.tool("leader-election", "--election-type=unclean", "--topic", topic, "--partition=0")
    assert cluster.values(topic) == RECORDS


def test_the_note_of_a_broker_that_is_away_raises_the_leader_epoch_only_once(new_cluster):
    cluster = new_cluster(2, controller=1)
    topic = cluster.create_topic(assignment=[[1, 2]])
    cluster[2].stop()
    move(cluster, topic, [1])
    assert cluster.zk.exists(f"/zurau/orphans/2/{topic}-0")
    before = cluster.state(topic).leader_epoch

    replace_controller(cluster)
    replace_controller(cluster)

    assert cluster.state(topic).leader_epoch == before


def test_fields_that_only_a_later_kafka_knows_are_kept(new_cluster):
    settings = {"authorizer.class.name": AUTHORIZER, "super.users": "User:ANONYMOUS"}
    cluster = new_cluster(2, settings, start=False)
    cluster.zk.create("/feature", b'{"features":{},"status":0,"version":2}', makepath=True)
    cluster.start(controller=1)
    topic = cluster.create_topic(assignment=[[1]])

    def write_acl_and_producer_ids(user, broker):
        cluster.tool("acls", "--add", f"--allow-principal=User:{user}", "--topic", topic)
        with cluster[broker].wire() as wire:
            wire.call("InitProducerId", 1, transactional_id=None, transaction_timeout_ms=1000)

    write_acl_and_producer_ids("alice", 1)
    assignment = f"/brokers/topics/{topic}"
    others = [
        f"{assignment}/partitions/0/state",
        f"/config/topics/{topic}",
        f"/kafka-acl/Topic/{topic}",
        "/latest_producer_id_block",
    ]
    add_fields(cluster, assignment, topic_id="Uwii69y-SQacoU_vUzE1ow", version=3)
    for path in others:
        add_fields(cluster, path, later=[7])
    replace_controller(cluster)
    before = {path: cluster.zk.exists(path).version for path in others}

    cluster.tool("topics", "--alter", "--topic", topic, "--partitions", 2)
    move(cluster, topic, [1, 2])
    entity = ["--entity-type=topics", "--entity-name", topic]
    cluster.zookeeper_tool("configs", "--alter", *entity, "--add-config=retention.ms=1000000")
    write_acl_and_producer_ids("bob", 2)

    znode = cluster.znode(assignment)
    assert (znode["topic_id"], znode["version"]) == ("Uwii69y-SQacoU_vUzE1ow", 3)
    assert len(znode["partitions"]) == 2 and znode["partitions"]["0"] == [1, 2]
    for path in others:
        assert cluster.zk.exists(path).version > before[path]
        assert cluster.znode(path)["later"] == [7], path
