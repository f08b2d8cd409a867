"""Partitions move between brokers, through the API and through `/admin/reassign_partitions`."""

import json

import pytest

from harness import Error, Load, batch, wait_until

PLAN = "/admin/reassign_partitions"


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    return new_module_cluster(controller=1)


def alter(broker, topic, targets):
    """The error of the request, and then that of each partition."""
    partitions = [{"partition_index": k, "replicas": v} for k, v in targets.items()]
    with broker.wire() as wire:
        topics = [{"name": topic, "partitions": partitions}]
        answer = wire.call("AlterPartitionReassignments", 0, topics=topics)
    errors = [each.error_code for topic in answer.responses for each in topic.partitions]
    return [answer.error_code, *errors]


def ongoing(broker, topics=None):
    with broker.wire() as wire:
        answer = wire.call("ListPartitionReassignments", 0, topics=topics)
    return answer.error_code or {
        each.partition_index: (each.replicas, each.adding_replicas, each.removing_replicas)
        for topic in answer.topics
        for each in topic.partitions
    }


def holders(cluster, topic, partition=0):
    return {each.id for each in cluster.running() if each.partition_dir(topic, partition).exists()}


def test_a_move_takes_the_records_along(cluster):
    topic = cluster.create_topic(assignment=[[1]])
    with cluster[1].wire() as wire:
        wire.produce(topic, batch([b"a", b"b"]))

        assert alter(cluster[1], topic, {0: [3, 2]}) == [Error.NONE, Error.NONE]

        wait_until(lambda: holders(cluster, topic) == {2, 3}, "the old replica to be deleted")
        assert wire.fetch(topic).error_code == Error.NOT_LEADER_FOR_PARTITION
    assert (cluster.assignment(topic), cluster.leader(topic).id) == ([[3, 2]], 3)
    assert cluster.values(topic) == [b"a", b"b"]
    assert ongoing(cluster[1]) == {}


def test_bad_moves_are_refused_and_change_nothing(cluster):
    topic = cluster.create_topic(assignment=[[1]] * 5)
    assert alter(cluster[1], topic, {0: [], 1: [2, 2], 2: [9], 3: [-1], 4: None, 5: [1]}) == [
        Error.NONE,
        *[Error.INVALID_REPLICATION_ASSIGNMENT] * 4,
        Error.NO_REASSIGNMENT_IN_PROGRESS,
        Error.UNKNOWN_TOPIC_OR_PARTITION,
    ]
    assert alter(cluster[2], topic, {0: [2]}) == [Error.NOT_CONTROLLER]
    assert ongoing(cluster[2]) == Error.NOT_CONTROLLER
    assert cluster.zk.exists(f"/brokers/topics/{topic}").version == 0


def test_a_move_is_listed_while_it_waits_and_can_be_cancelled(cluster):
    topic = cluster.create_topic(assignment=[[1], [1]])
    cluster[3].freeze()
    alter(cluster[1], topic, {0: [2, 3], 1: [3]})
    assert ongoing(cluster[1]) == {0: ([2, 3, 1], [2, 3], [1]), 1: ([3, 1], [3], [1])}
    assert list(ongoing(cluster[1], [{"name": topic, "partition_indexes": [1, 5]}])) == [1]
    with cluster[1].wire() as wire:
        more = [{"name": topic, "count": 3, "assignments": None}]
        refusal = wire.call("CreatePartitions", 1, topics=more).results[0]
    assert refusal.error_code == Error.REASSIGNMENT_IN_PROGRESS
    cluster.wait_for_isr(topic, [1, 2])

    assert alter(cluster[1], topic, {0: None}) == [Error.NONE, Error.NONE]
    cluster[3].thaw()

    wait_until(lambda: cluster.assignment(topic) == [[1], [3]], "the other move to end")
    wait_until(lambda: [holders(cluster, topic, each) for each in (0, 1)] == [{1}, {3}])
    assert cluster.state(topic).isr == [1]


@pytest.mark.parametrize("through", ["znode", "api"])
def test_a_move_under_load_survives_the_death_of_the_controller(new_cluster, through):
    cluster = new_cluster(size=4, controller=1)
    config = {"min.insync.replicas": 2}
    topic = cluster.create_topic(assignment=[[1, 2, 3], [3, 2, 1]], config=config)
    targets = {0: [4, 2], 1: [2, 4]}

    with Load(",".join(cluster[each].address for each in (2, 3)), topic, len(targets)) as load:
        load.wait_for_progress()
        # The new replica stands still, so that the move is certain to be midway.
        cluster[4].freeze()
        if through == "api":
            alter(cluster[1], topic, targets)
        else:
            moves = [{"topic": topic, "partition": k, "replicas": v} for k, v in targets.items()]
            cluster.zk.create(PLAN, json.dumps({"version": 1, "partitions": moves}).encode())
        wait_until(lambda: cluster.assignment(topic) == [[4, 2, 1, 3], [2, 4, 3, 1]])
        cluster[1].crash()
        load.wait_for_progress()
        cluster[4].thaw()
        wait_until(lambda: cluster.assignment(topic) == list(targets.values()), "the move to end")
        load.wait_for_progress()
    load.assert_nothing_lost()

    cluster[1].start()
    wait_until(lambda: all(holders(cluster, topic, each) == {2, 4} for each in targets))
    cluster.assert_replicas_identical(topic)
    assert not cluster.zk.exists(PLAN)


def test_replicas_replaced_by_hand_keep_the_only_copy_until_it_is_copied(cluster):
    topic = cluster.create_topic(assignment=[[2]])
    cluster.write(topic, [b"only copy"])

    cluster.zk.set(f"/brokers/topics/{topic}", b'{"version":1,"partitions":{"0":[3]}}')

    wait_until(lambda: holders(cluster, topic) == {3}, "the old replica to be deleted")
    cluster.wait_for_isr(topic, [3])
    assert cluster.values(topic) == [b"only copy"]


def test_a_log_moved_off_an_absent_broker_does_not_enter_a_new_topic_of_its_name(new_cluster):
    cluster = new_cluster(size=2, controller=1)
    topic = cluster.create_topic(assignment=[[1, 2]])
    cluster.write(topic, [b"of the old topic"])
    cluster[2].stop()
    assert alter(cluster[1], topic, {0: [1]}) == [Error.NONE, Error.NONE]
    cluster.tool("topics", "--delete", "--topic", topic)
    wait_until(lambda: not cluster.zk.exists(f"/brokers/topics/{topic}"), "the topic to go")
    cluster.zk.create(f"/brokers/topics/{topic}", b'{"version":1,"partitions":{"0":[2]}}')
    cluster[1].restart()

    cluster[2].start()

    assert (cluster.leader(topic).id, cluster.values(topic)) == (2, [])
    assert cluster.zk.get_children("/zurau/orphans/2") == []


def test_a_new_controller_ends_a_move_off_a_broker_that_is_away(new_cluster):
    cluster = new_cluster(size=3)
    leader, away = [each for each in cluster.brokers.values() if each is not cluster.controller()]
    topic = cluster.create_topic(assignment=[[leader.id, away.id]])
    away.stop()
    wait_until(lambda: away.id not in cluster.registered(), "the broker to leave")
    before = cluster.state(topic)
    assert before.isr == [leader.id]

    # The controller dies when it has stored the new replicas, and before it has told the leader.
    controller = cluster.controller()
    controller.kill()
    cluster.zk.create(f"/zurau/orphans/{away.id}/{topic}-0", makepath=True)
    cluster.zk.set(f"/brokers/topics/{topic}", b'{"version":1,"partitions":{"0":[%d]}}' % leader.id)
    controller.crash()

    wait_until(lambda: cluster.state(topic).leader_epoch > before.leader_epoch, "a new epoch")
    assert cluster.zk.get_children(f"/zurau/orphans/{away.id}") == [f"{topic}-0"]


def test_a_note_to_delete_a_log_that_is_in_sync_again_is_void(new_cluster):
    cluster = new_cluster(size=1)
    topic = cluster.create_topic()
    cluster.write(topic, [b"kept"])
    cluster.zk.create(f"/zurau/orphans/1/{topic}-0", makepath=True)

    cluster[1].restart()

    assert cluster.values(topic) == [b"kept"]
    assert cluster.zk.get_children("/zurau/orphans/1") == []
