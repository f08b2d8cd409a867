"""Who becomes controller and who leads, against what Apache Kafka did in the same failures."""

import json
import re
import struct

import pytest

from harness import SHORT_SESSION, Error, Relay, batch, free_port, wait_until

PREFERRED, UNCLEAN = 0, 1


@pytest.fixture
def recorded(kafka_fixtures):
    """Gives the leader and the ISR of each partition at one moment of `failover.txt`."""
    scenes = (kafka_fixtures / "failover.txt").read_text().split("\n## ")

    def at(scene, moment):
        text = next(each for each in scenes if each.startswith(scene))
        listing = re.search(rf"^{moment}.*:\n((?:  /.*\n?)+)", text, re.MULTILINE)[1]
        states = [json.loads(each) for each in re.findall(r"/state v\d+ (.*)", listing)]
        assert states
        return [(state["leader"], sorted(state["isr"])) for state in states]

    return at


def wait_for_states(cluster, topic, wanted):
    def reached():
        states = [cluster.state(topic, partition) for partition in range(len(wanted))]
        return [(state.leader, sorted(state.isr)) for state in states] == wanted

    wait_until(reached, f"the leaders and ISRs of {topic} to be {wanted}")


def elect(broker, kind, partitions, version=2):
    """The error of each partition. `partitions` maps topics to numbers, or is `None` for all."""
    topics = partitions and [{"topic": k, "partitions": v} for k, v in partitions.items()]
    fields = {"election_type": kind} if version else {}
    with broker.wire() as wire:
        answer = wire.call("ElectLeaders", version, topic_partitions=topics, **fields)
    return {
        f"{topic.topic}-{each.partition_id}": each.error_code
        for topic in answer.replica_election_results
        for each in topic.partition_result
    }


def crown(cluster, broker):
    """Makes a broker the controller by naming it in `/controller`, which it then takes up."""
    epoch = cluster.controller_epoch()
    cluster.zk.set("/controller", b'{"version":1,"brokerid":%d,"timestamp":"0"}' % broker.id)
    broker.wait_for_log(f"Broker {broker.id} is the controller of epoch {epoch + 1}")


def test_a_killed_a_stopped_and_a_frozen_controller_end_as_in_kafka(new_cluster, recorded):
    cluster = new_cluster(start=False)
    cluster[3].settings |= SHORT_SESSION
    cluster.start(controller=2)
    cluster.create_topic("f", assignment=[[1, 2, 3], [2, 3, 1], [3, 1, 2]])

    for scene, victim, fail, recover in [
        ("kill -9", cluster[2], "crash", "start"),
        ("Clean stop", cluster[1], "stop", "start"),
        ("SIGSTOP", cluster[3], "freeze", "thaw"),
    ]:
        if cluster.controller() is not victim:
            crown(cluster, victim)
        elect(victim, PREFERRED, None)
        wait_for_states(cluster, "f", recorded(scene, "Before"))
        epoch = cluster.controller_epoch()

        getattr(victim, fail)()
        wait_for_states(cluster, "f", recorded(scene, "While"))
        getattr(victim, recover)()
        wait_for_states(cluster, "f", recorded(scene, "After"))
        assert (cluster.controller_epoch(), cluster.controller() is victim) == (epoch + 1, False)


def test_an_unclean_election_ends_as_in_kafka(new_cluster, recorded):
    def write(broker, *values):
        assert cluster.leader("u") is broker
        with broker.wire() as wire:
            assert wire.produce("u", batch(values)).error_code == Error.NONE

    cluster = new_cluster(controller=2)
    cluster.create_topic("u", assignment=[[1, 3]])
    write(cluster[1], b"a0", b"a1", b"a2", b"a3", b"a4")
    cluster[3].crash()
    cluster.wait_for_isr("u", [1])
    write(cluster[1], b"b0", b"b1", b"b2", b"b3", b"b4")
    cluster[1].crash()
    cluster[3].start()
    cluster[2].wait_for_log(r"(?s)(Broker 3 is live.*){2}")
    wait_for_states(cluster, "u", recorded("All ISR", "With only"))

    cluster.zookeeper_tool(
        *("configs", "--alter"),
        *("--entity-type", "topics", "--entity-name", "u"),
        *("--add-config", "unclean.leader.election.enable=true"),
    )
    write(cluster[3], b"c0", b"c1")
    cluster[1].start()

    wait_for_states(cluster, "u", recorded("All ISR", "After"))
    assert cluster.state("u").leader_epoch == 3
    assert b" ".join(each.value for each in cluster.read("u")) == b"a0 a1 a2 a3 a4 c0 c1"
    cluster.assert_replicas_identical("u")
    cluster[2].wait_for_log("WARN.*u-0 is led by broker 3 after an unclean election")


def test_a_held_back_write_of_a_deposed_controller_fails_the_epoch_check(new_cluster, zookeeper):
    cluster = new_cluster(start=False)
    with Relay(zookeeper.port) as relay:
        cluster[1].settings["zookeeper.connect"] = relay.address + cluster.chroot
        cluster.start(controller=1)
        topic = cluster.create_topic(assignment=[[1, 2]])
        life = cluster[1].epoch
        move = [{"name": topic, "partitions": [{"partition_index": 0, "replicas": [3]}]}]

        with cluster[1].wire() as wire:
            relay.hold(answers=False)
            wire.send("AlterPartitionReassignments", 0, topics=move)
            relay.pass_until(b"removing_replicas")
            cluster.zk.delete("/controller")
            successor = cluster.controller()
            relay.heal()
            assert wire.receive().error_code == Error.NOT_CONTROLLER

        cluster[1].wait_for_log("its write failed the epoch check")
        assert cluster.assignment(topic) == [[1, 2]]
        assert (cluster.controller(), cluster.controller_epoch()) == (successor, 2)
        assert cluster[1].epoch == life, "its session lived throughout"
        assert cluster.leader(cluster.create_topic(assignment=[[1]])) is cluster[1]


def test_a_write_whose_answer_was_lost_is_recognised(new_cluster, zookeeper):
    cluster = new_cluster(size=2, start=False)
    with Relay(zookeeper.port) as relay:
        cluster[1].settings["zookeeper.connect"] = relay.address + cluster.chroot
        cluster.start(controller=1)
        topic = cluster.create_topic(assignment=[[2, 1]])

        with cluster[1].wire() as wire:
            relay.hold(requests=False)
            wire.send_frame(shutdown_request(1, broker=2))
            wait_until(lambda: cluster.state(topic).leader == 1, "the controller's write")
            relay.cut()
            relay.heal()
            wire.receive_frame()

        assert cluster.leader(topic) is cluster[1]
        cluster[1].wait_for_log(f"{topic}-0 is led by broker 1 in epoch 1 ")
        assert (cluster.state(topic).leader_epoch, cluster.controller_epoch()) == (1, 1)


def test_a_broker_that_controller_names_but_is_not_acting_takes_up_the_role(new_cluster):
    cluster = new_cluster(size=2, controller=1)
    crown(cluster, cluster[2])
    cluster[1].wait_for_log("resigns as the controller of epoch 1")

    cluster.zk.set("/controller", b"garbage")
    wait_until(lambda: cluster.controller_epoch() == 3, "another election")
    assert cluster.leader(cluster.create_topic()).running


def test_a_lost_session_is_always_rebuilt(new_cluster, zookeeper):
    cluster = new_cluster(size=1, start=False, settings={"zookeeper.session.timeout.ms": 2000})
    with Relay(zookeeper.port) as relay:
        cluster[1].settings["zookeeper.connect"] = relay.address + cluster.chroot
        cluster.start()
        topic, life = cluster.create_topic(), cluster[1].epoch

        relay.cut()
        cluster[1].wait_for_log("resigns as the controller")
        wait_until(lambda: not cluster.registered(), "the session to expire")
        alter = ("--alter", "--topic", topic, "--config", "max.message.bytes=1")
        cluster.zookeeper_tool("topics", *alter)
        relay.heal()

        assert cluster.controller() is cluster[1]
        assert cluster[1].epoch > life
        assert cluster.leader(topic) is cluster.leader(cluster.create_topic())
        with cluster[1].wire() as wire:
            wait_until(
                lambda: (
                    wire.produce(topic, batch([b"x"])).error_code == Error.MESSAGE_SIZE_TOO_LARGE
                ),
                "the setting that changed meanwhile",
            )


def test_a_session_is_resumed_after_zookeeper_was_down_for_longer_than_its_timeout(
    new_cluster, private_zookeeper
):
    cluster = new_cluster(size=1, zookeeper=private_zookeeper, settings=SHORT_SESSION)
    life = cluster[1].epoch

    private_zookeeper.kill()
    cluster[1].wait_for_log("resigns as the controller")
    private_zookeeper.start()

    cluster[1].wait_for_log("is the controller of epoch 2")
    assert cluster.registered() == {1}
    assert cluster[1].epoch == life
    assert cluster.leader(cluster.create_topic()) is cluster[1]


def test_a_controller_that_cannot_hear_zookeeper_lets_its_session_expire(new_cluster, zookeeper):
    cluster = new_cluster(size=2, start=False, settings=SHORT_SESSION)
    with Relay(zookeeper.port) as relay:
        cluster[1].settings["zookeeper.connect"] = relay.address + cluster.chroot
        cluster.start(controller=1)
        topic = cluster.create_topic(assignment=[[1, 2]])

        relay.hold(requests=False)

        wait_for_states(cluster, topic, [(2, [2])])
        assert cluster.controller() is cluster[2]
        relay.cut()
        relay.heal()
        wait_for_states(cluster, topic, [(2, [1, 2])])


def shutdown_request(version, broker, epoch=-1):
    header = struct.pack(">hhi", 7, version, 1) + (b"\0\1x" if version else b"")
    body = struct.pack(">i", broker) + (struct.pack(">q", epoch) if version >= 2 else b"")
    return header + b"\0" + body + b"\0" if version >= 3 else header + body


def test_controlled_shutdown_at_every_version(new_cluster):
    def ask(to, version, broker, epoch=-1):
        with to.wire() as wire:
            wire.send_frame(shutdown_request(version, broker, epoch))
            answer = wire.receive_frame()[5 if version >= 3 else 4 :]
        return int.from_bytes(answer[:2], "big"), answer[2:]

    cluster = new_cluster(size=2, controller=1)
    cluster.create_topic("t", assignment=[[2, 1], [2, 9]])
    life = cluster[2].epoch
    for version in range(4):
        t_1 = b"\2\2t\0\0\0\1\0\0" if version >= 3 else b"\0\0\0\1\0\1t\0\0\0\1"
        assert ask(cluster[2], version, 2)[0] == Error.NOT_CONTROLLER
        assert ask(cluster[1], version, 9)[0] == Error.BROKER_NOT_AVAILABLE
        assert ask(cluster[1], version, 2, life) == (Error.NONE, t_1)
    assert ask(cluster[1], 2, 2, life - 1)[0] == Error.STALE_BROKER_EPOCH
    assert (cluster.state("t").leader, cluster.state("t").isr) == (1, [1])


def test_a_stopping_broker_hands_over_before_its_registration_ends(new_cluster):
    settings = {"inter.broker.protocol.version": "2.4-IV0"}
    cluster = new_cluster(size=2, controller=1, settings=settings)
    topic = cluster.create_topic(assignment=[[2, 1], [1, 2]])

    cluster[2].stop()

    cluster[1].wait_for_log("Broker 2 is gone")
    assert cluster[1].log().count("in epoch 1 with ISR [1]: broker 2 is shutting down") == 2
    wait_for_states(cluster, topic, [(1, [1]), (1, [1])])
    cluster[1].stop()
    assert "will try again" not in cluster[1].log(), "the last broker has nobody to wait for"


def test_control_requests_use_the_control_plane_listener(new_cluster):
    cluster = new_cluster(size=1, start=False)
    broker, bound = cluster[1], free_port()
    with Relay(bound) as relay:
        broker.settings |= {
            "listeners": f"PLAINTEXT://{broker.address},CONTROL://127.0.0.1:{bound}",
            "advertised.listeners": f"PLAINTEXT://{broker.address},CONTROL://{relay.address}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROL:PLAINTEXT",
            "control.plane.listener.name": "CONTROL",
        }
        cluster.start()
        relay.hold()
        cluster.zk.create("/brokers/topics/planed", b'{"version":1,"partitions":{"0":[1]}}')
        wait_until(lambda: b"planed" in relay.held, "LeaderAndIsr on the control plane")

        relay.cut()
        relay.heal()
        assert cluster.leader("planed") is broker, "the lost request is sent again"


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    return new_module_cluster(controller=1)


@pytest.mark.parametrize("version", range(3))
def test_elect_preferred_leaders(cluster, version):
    name = cluster.create_topic(assignment=[[2, 1], [1, 2]])
    asked = {name: [0, 1, 2], "no/such": [0]}
    cluster[2].crash()
    cluster.wait_for_isr(name, [1])

    assert elect(cluster[1], PREFERRED, asked, version) == {
        f"{name}-0": Error.PREFERRED_LEADER_NOT_AVAILABLE,
        f"{name}-1": Error.ELECTION_NOT_NEEDED,
        f"{name}-2": Error.UNKNOWN_TOPIC_OR_PARTITION,
        "no/such-0": Error.UNKNOWN_TOPIC_OR_PARTITION,
    }
    assert elect(cluster[3], PREFERRED, asked, version)[f"{name}-0"] == Error.NOT_CONTROLLER

    cluster.start()
    cluster.wait_for_isr(name, [1, 2])
    everywhere = elect(cluster[1], PREFERRED, None, version)
    assert everywhere[f"{name}-0"] == Error.NONE
    assert f"{name}-1" not in everywhere
    assert cluster.leader(name) is cluster[2]


@pytest.mark.parametrize("version", [1, 2])
def test_elect_unclean_leaders(cluster, version):
    def outcome():
        return elect(cluster[1], UNCLEAN, {name: [0]}, version)[f"{name}-0"]

    name = cluster.create_topic(assignment=[[2, 3]])
    assert outcome() == Error.ELECTION_NOT_NEEDED
    for broker, state in [(3, (2, [2])), (2, (-1, [2]))]:
        cluster[broker].crash()
        wait_for_states(cluster, name, [state])
    assert outcome() == Error.ELIGIBLE_LEADERS_NOT_AVAILABLE

    cluster[3].start()
    wait_until(lambda: outcome() == Error.NONE, "an unclean election")
    assert cluster.leader(name) is cluster[3]
    cluster.start()


def test_a_preferred_election_is_requested_through_its_znode(cluster):
    name = cluster.create_topic(assignment=[[2, 1], [2, 1]])
    cluster[2].restart()
    wait_for_states(cluster, name, [(1, [1, 2]), (1, [1, 2])])
    request = {"version": 1, "partitions": [{"topic": name, "partition": each} for each in (1, 7)]}

    cluster.zk.create("/admin/preferred_replica_election", json.dumps(request).encode())

    wait_until(lambda: not cluster.zk.exists("/admin/preferred_replica_election"))
    assert [cluster.state(name, partition).leader for partition in (0, 1)] == [1, 2]


def test_leaders_are_rebalanced_automatically(new_cluster):
    settings = {"leader.imbalance.check.interval.seconds": 1}
    cluster = new_cluster(size=2, controller=1, settings=settings)
    name = cluster.create_topic(assignment=[[2, 1]])
    cluster[2].stop()
    assert cluster.state(name).leader == 1
    cluster[2].start()
    wait_for_states(cluster, name, [(2, [1, 2])])
