"""Java brokers and zurau share a cluster, with either kind as the controller."""

import pytest

from chaos.workload import Workload
from harness import SHORT_SESSION, Error, wait_until

from .java import CLIENTS_OF_JAVA, LEVEL, Kind, Release, release
from .verdicts import assert_no_java_errors, assert_topic_ids_agree, level_of

LEVELS = [f"2.{minor}" for minor in range(4, 9)] + [f"3.{minor}" for minor in range(10)]
NEWEST = "3.9" if release() is Release.V3_9 else "2.4"

pytestmark = pytest.mark.timeout(1800)
either_controller = pytest.mark.parametrize(
    "kinds", [list(Kind), list(Kind)[::-1]], ids=lambda kinds: kinds[0].value
)


def delete_topic(cluster, topic):
    with cluster.controller().wire() as wire:
        wire.call("DeleteTopics", 4, topic_names=[topic], timeout_ms=0)
    wait_until(lambda: cluster.znode(f"/brokers/topics/{topic}") is None, "the topic to go")
    for broker in cluster.running():
        assert not any(broker.partition_dir(topic, partition).exists() for partition in (0, 1))


def move_grow_delete_and_create_again(cluster):
    """Under whichever of brokers 1 and 2 is the controller."""
    has_ids = LEVELS.index(level_of(cluster[1])) >= LEVELS.index("2.8")
    topic = cluster.create_topic(assignment=[[1]])
    cluster.write(topic, [b"a", b"b"])
    with cluster.controller().wire() as wire:
        for source, target in [(1, 2), (2, 1), (1, 2)]:
            moves = [{"name": topic, "partitions": [{"partition_index": 0, "replicas": [target]}]}]
            wire.call("AlterPartitionReassignments", 0, topics=moves)
            left = cluster[source].partition_dir(topic)
            wait_until(lambda left=left: not left.exists(), f"{left} to go")
            wait_until(lambda target=target: cluster.assignment(topic) == [[target]], "the move")
            assert cluster.values(topic) == [b"a", b"b"]

        growth = {"name": topic, "count": 2, "assignments": [{"broker_ids": [2]}]}
        wire.call("CreatePartitions", 1, topics=[growth], timeout_ms=0)
    cluster.write(topic, [b"c"], partition=1)
    assert cluster.leader(topic, 1) is cluster[2]
    first_id = has_ids and assert_topic_ids_agree(cluster, [topic])

    delete_topic(cluster, topic)
    cluster.create_topic(topic, assignment=[[1, 2], [2, 1]])
    for partition in (0, 1):
        cluster.write(topic, [b"new"], partition)
        assert cluster.values(topic, partition) == [b"new"]
    cluster.assert_replicas_identical(topic)
    if has_ids:
        assert assert_topic_ids_agree(cluster, [topic]) != first_id


def new_producer_id(broker):
    def given():
        fields = {"transactional_id": None, "transaction_timeout_ms": 60000}
        answer = wire.call("InitProducerId", 1, **fields)
        return answer if answer.error_code == Error.NONE else None

    with broker.wire() as wire:
        return wait_until(given, f"a producer id from {broker}").producer_id


@pytest.mark.parametrize("level", LEVELS[: LEVELS.index(NEWEST) + 1])
def test_zurau_takes_the_level_from_kafka_and_each_is_the_controller(new_mixed_cluster, level):
    cluster = new_mixed_cluster([Kind.KAFKA, Kind.ZURAU], {LEVEL: None}, start=False)
    java, ours = cluster[1], cluster[2]
    java.settings[LEVEL] = level
    cluster.start(controller=java.id)
    assert level_of(ours) == level
    topic = cluster.create_topic(assignment=[[1, 2], [2, 1]])
    producer_ids = []

    for controller, other in [(java, ours), (ours, java)]:
        assert cluster.controller() is controller
        move_grow_delete_and_create_again(cluster)
        producer_ids += [new_producer_id(controller), new_producer_id(other)]
        if controller is java:
            java.stop()
            for partition in (0, 1):
                cluster.write(topic, [b"missed"], partition)
            java.start()
            cluster.assert_replicas_identical(topic)

    assert len(set(producer_ids)) == len(producer_ids)
    assert_no_java_errors(cluster)


@either_controller
def test_a_follower_cuts_off_what_its_new_leader_lacks(new_mixed_cluster, kinds):
    """Each kind in turn returns with records that an unclean election has dropped."""
    settings = {LEVEL: NEWEST, "unclean.leader.election.enable": True}
    cluster = new_mixed_cluster([kinds[0], *kinds], settings)
    for first, second in [(cluster[2], cluster[3]), (cluster[3], cluster[2])]:
        topic = cluster.create_topic(assignment=[[first.id, second.id]])
        cluster.write(topic, [b"shared"])
        second.stop()
        cluster.wait_for_isr(topic, [first.id])
        cluster.write(topic, [b"dropped"])
        first.stop()
        second.start()
        cluster.write(topic, [b"kept", b"too"])
        first.start()

        cluster.assert_replicas_identical(topic)
        assert cluster.values(topic) == [b"shared", b"kept", b"too"]
        state = cluster.znode(f"/brokers/topics/{topic}/partitions/0/state")
        assert not state.get("leader_recovery_state")
    # Java brokers log these whenever the last member of an ISR stops.
    assert_no_java_errors(cluster, "Failed to elect leader", "the new leader -1 is unavailable")


@either_controller
def test_each_broker_is_frozen_and_killed_under_load(new_mixed_cluster, kinds):
    settings = {LEVEL: NEWEST, **SHORT_SESSION, "replica.lag.time.max.ms": 3000}
    cluster = new_mixed_cluster([*kinds, kinds[0]], settings)
    with Workload(cluster, CLIENTS_OF_JAVA) as workload:
        workload.wait_for_progress()
        # The controller goes last, so that it deals with the faults of both kinds.
        for broker in (cluster[2], cluster[3], cluster[1]):
            for fault, cure in [(broker.freeze, broker.thaw), (broker.kill, broker.start)]:
                fault()
                wait_until(lambda gone=broker.id: gone not in cluster.registered(), "the expiry")
                workload.wait_for_progress()
                cure()
                workload.wait_until_replicated()
                workload.wait_for_progress()
    workload.assert_sound()
