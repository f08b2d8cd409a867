"""Topics are created, grown and deleted, through the APIs and through Kafka's znodes."""

import json
import uuid

import pytest
from kafka import errors

from harness import SHORT_SESSION, Error, batch, wait_until

TIMEOUT = 30_000


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    cluster = new_module_cluster(start=False, settings={"num.partitions": 2})
    for broker, rack in zip(cluster.brokers.values(), "aab"):
        broker.settings["broker.rack"] = rack
    cluster.start(controller=1)
    return cluster


@pytest.fixture
def wire(cluster):
    with cluster[1].wire() as wire:
        yield wire


@pytest.fixture
def name():
    return f"t{uuid.uuid4().hex[:8]}"


def topic(name, partitions=1, replicas=1, assignment=None, configs=None):
    return {
        "name": name,
        "num_partitions": -1 if assignment else partitions,
        "replication_factor": -1 if assignment else replicas,
        "assignments": [
            {"partition_index": index, "broker_ids": ids}
            for index, ids in (assignment or {}).items()
        ],
        "configs": [{"name": key, "value": value} for key, value in (configs or {}).items()],
    }


def create(wire, *topics, version=5, timeout_ms=TIMEOUT, **fields):
    return wire.call("CreateTopics", version, topics=topics, timeout_ms=timeout_ms, **fields).topics


def grow(wire, name, count, assignment=None, version=1, **fields):
    rows = assignment and [{"broker_ids": ids} for ids in assignment]
    topics = [{"name": name, "count": count, "assignments": rows}]
    answer = wire.call("CreatePartitions", version, topics=topics, timeout_ms=TIMEOUT, **fields)
    return answer.results[0]


def delete(wire, name, version=4):
    asked = {"topics": [{"name": name}]} if version >= 6 else {"topic_names": [name]}
    return wire.call("DeleteTopics", version, timeout_ms=TIMEOUT, **asked).responses[0].error_code


def znodes_of(cluster, name):
    parents = ("/brokers/topics", "/config/topics", "/admin/delete_topics")
    return [parent for parent in parents if cluster.zk.exists(f"{parent}/{name}")]


@pytest.mark.parametrize("version", range(8))
def test_create_topics(cluster, wire, name, version):
    asked = topic(name, 6, 2, configs={"retention.ms": "5000"})
    (created,) = create(wire, asked, version=version)
    (again,) = create(wire, asked, version=version)

    assert (created.name, created.error_code) == (name, Error.NONE)
    assert again.error_code == Error.TOPIC_ALREADY_EXISTS
    assert all(3 in replicas for replicas in cluster.assignment(name)), "3 is all of rack b"
    assert cluster.znode(f"/config/topics/{name}")["config"] == {"retention.ms": "5000"}
    if version >= 1:
        assert created.error_message is None
        assert again.error_message == f"Topic '{name}' already exists."
    if version >= 5:
        assert (created.num_partitions, created.replication_factor) == (6, 2)
        settings = {each.name: (each.value, each.config_source) for each in created.configs}
        assert (len(settings), settings["retention.ms"]) == (26, ("5000", 1))
        assert (again.num_partitions, again.configs) == (-1, [])


def test_unset_numbers_are_the_brokers_defaults(cluster, wire, name):
    create(wire, topic(name, -1, -1))
    assert [len(replicas) for replicas in cluster.assignment(name)] == [1, 1]


@pytest.mark.parametrize(
    ("asked", "error"),
    [
        (topic("a/b"), "INVALID_TOPIC"),
        (topic("bad", partitions=0), "INVALID_PARTITIONS"),
        (topic("bad", partitions=2**31 - 1), "INVALID_PARTITIONS"),
        (topic("bad", replicas=0), "INVALID_REPLICATION_FACTOR"),
        (topic("bad", replicas=4), "INVALID_REPLICATION_FACTOR"),
        (topic("bad", configs={"nope": "1"}), "INVALID_CONFIG"),
        (topic("bad", configs={"retention.ms": None}), "INVALID_CONFIG"),
        (topic("bad", assignment={0: [1, 1]}), "INVALID_REPLICATION_ASSIGNMENT"),
        (topic("bad", assignment={0: []}), "INVALID_REPLICATION_ASSIGNMENT"),
        (topic("bad", assignment={1: [1]}), "INVALID_REPLICATION_ASSIGNMENT"),
        (topic("bad", assignment={0: [1], 1: [1, 2]}), "INVALID_REPLICATION_ASSIGNMENT"),
        (topic("bad", assignment={0: [1]}) | {"num_partitions": 1}, "INVALID_REQUEST"),
    ],
)
def test_a_bad_topic_is_refused_and_its_neighbour_created(cluster, wire, name, asked, error):
    refused, created = create(wire, asked, topic(name))
    assert (refused.error_code, created.error_code) == (Error[error], Error.NONE)
    assert refused.error_message
    assert not znodes_of(cluster, asked["name"])


def test_a_name_may_be_neither_repeated_nor_confusable(wire, name):
    answers = create(wire, topic(name), topic(name), topic(f"{name}.x"), topic(f"{name}_x"))
    assert [each.error_code for each in answers] == [
        Error.INVALID_REQUEST,
        Error.NONE,
        Error.INVALID_TOPIC,
    ]


def test_validation_writes_nothing_and_bounds_the_partitions_of_a_request(cluster, wire, name):
    answers = create(wire, topic(name, 30_000), topic(f"{name}x", 30_000), validate_only=True)
    assert [each.error_code for each in answers] == [Error.NONE, Error.INVALID_PARTITIONS]
    assert not znodes_of(cluster, name)


def test_a_creation_that_is_not_waited_for_times_out_and_still_happens(cluster, wire, name):
    assert create(wire, topic(name), timeout_ms=0)[0].error_code == Error.REQUEST_TIMED_OUT
    assert cluster.leader(name).id == cluster.assignment(name)[0][0]


def test_only_the_controller_changes_topics(cluster, name):
    existing = cluster.create_topic()
    with cluster[2].wire() as wire:
        assert create(wire, topic(name))[0].error_code == Error.NOT_CONTROLLER
        assert grow(wire, existing, 2).error_code == Error.NOT_CONTROLLER
        assert delete(wire, existing) == Error.NOT_CONTROLLER


@pytest.mark.parametrize("version", range(4))
def test_create_partitions(cluster, wire, version):
    name = cluster.create_topic(assignment=[[2, 3]])
    for count, assignment, error in [
        (0, None, Error.INVALID_PARTITIONS),
        (1, None, Error.INVALID_PARTITIONS),
        (2**31 - 1, None, Error.INVALID_PARTITIONS),
        (2, [[1]], Error.INVALID_REPLICATION_ASSIGNMENT),
        (2, [[1, 9]], Error.INVALID_REPLICATION_ASSIGNMENT),
        (3, [[1, 2]], Error.INVALID_REPLICATION_ASSIGNMENT),
        (2, [[1, 2]], Error.NONE),
        (4, None, Error.NONE),
    ]:
        assert grow(wire, name, count, assignment, version).error_code == error, (count, assignment)
    assert grow(wire, name, 9, version=version, validate_only=True).error_code == Error.NONE
    assert grow(wire, "nosuch", 2, version=version).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION

    assignment = cluster.assignment(name)
    assert assignment[:2] == [[2, 3], [1, 2]]
    leaders = {
        each.partition_index: each.leader_id for each in wire.topic_metadata(name).partitions
    }
    assert leaders == {index: assignment[index][0] for index in range(4)}


def test_a_new_topic_has_no_id_and_none_is_deleted_by_one(cluster, wire, name):
    (created,) = create(wire, topic(name), version=7)
    assert (created.error_code, created.topic_id) == (Error.NONE, None)

    def deleted(*topics):
        answer = wire.call("DeleteTopics", 6, topics=topics, timeout_ms=TIMEOUT)
        return [(each.name, each.topic_id, each.error_code) for each in answer.responses]

    some_id, unknown_id = uuid.uuid4(), errors.UnknownTopicIdError.errno
    assert deleted({"name": name}, {"name": "other", "topic_id": some_id}) == [
        (name, None, Error.INVALID_REQUEST),
        ("other", some_id, Error.INVALID_REQUEST),
    ]
    assert deleted({"name": None}) == [(None, None, Error.INVALID_REQUEST)]
    assert znodes_of(cluster, name) == ["/brokers/topics", "/config/topics"]
    assert deleted({"name": None, "topic_id": some_id}, {"name": name}) == [
        (None, some_id, unknown_id),
        (name, None, Error.NONE),
    ]


def test_the_name_of_krafts_log_is_refused(cluster, wire):
    assert create(wire, topic("__cluster_metadata"))[0].error_code == Error.INVALID_REQUEST
    assert not znodes_of(cluster, "__cluster_metadata")


@pytest.mark.parametrize("version", range(7))
def test_delete_topics(cluster, wire, version):
    name = cluster.create_topic(assignment=[[1, 2, 3], [2, 3, 1]], config={"segment.ms": 9999})
    assert wire.produce(name, batch([b"old"])).error_code == Error.NONE

    assert delete(wire, name, version) == Error.NONE
    assert delete(wire, name, version) == Error.UNKNOWN_TOPIC_OR_PARTITION

    wait_until(lambda: not znodes_of(cluster, name), "the topic's znodes to go")
    assert not any(broker.partition_dir(name).exists() for broker in cluster.running())
    cluster.create_topic(name)
    assert cluster.read(name) == []


def test_deletion_can_be_disabled(new_cluster):
    cluster = new_cluster(size=1, settings={"delete.topic.enable": False})
    name = cluster.create_topic()
    with cluster[1].wire() as wire:
        assert delete(wire, name, 2) == Error.INVALID_REQUEST
        assert delete(wire, name, 3) == Error.TOPIC_DELETION_DISABLED
    cluster.zk.create(f"/admin/delete_topics/{name}")
    wait_until(lambda: znodes_of(cluster, name) == ["/brokers/topics", "/config/topics"])


def test_a_deletion_waits_for_a_replica_that_is_down(cluster, wire):
    name = cluster.create_topic(assignment=[[1, 3]])
    cluster[3].crash()

    assert delete(wire, name) == Error.NONE
    assert create(wire, topic(name))[0].error_code == Error.TOPIC_ALREADY_EXISTS
    assert grow(wire, name, 2).error_code == Error.INVALID_TOPIC

    cluster.start()
    wait_until(lambda: not znodes_of(cluster, name), "the topic's znodes to go")
    assert not cluster[3].partition_dir(name).exists()


def test_a_topic_is_created_grown_and_deleted_as_kafkas_tools_do_it(cluster, name):
    def assignment(partitions):
        return json.dumps({"version": 1, "partitions": partitions}).encode()

    cluster.zk.create(
        f"/config/topics/{name}", b'{"version":1,"config":{"max.message.bytes":"99"}}'
    )
    cluster.zk.create(f"/brokers/topics/{name}", assignment({"0": [3, 1]}))
    with cluster.leader(name).wire() as wire:
        assert wire.produce(name, batch([b"x" * 100])).error_code == Error.MESSAGE_SIZE_TOO_LARGE

    cluster.zk.set(f"/brokers/topics/{name}", assignment({"1": [2, 3], "0": [3, 1]}))
    assert [cluster.leader(name, partition).id for partition in (0, 1)] == [3, 2]

    cluster.zk.create(f"/admin/delete_topics/{name}", None)
    wait_until(lambda: not znodes_of(cluster, name), "the topic's znodes to go")


def test_malformed_znodes_are_reported_and_never_stop_the_controller(new_cluster):
    cluster = new_cluster(size=1)
    consumed = [
        "/admin/reassign_partitions",
        "/admin/preferred_replica_election",
        "/isr_change_notification/isr_change_0000000000",
        "/log_dir_event_notification/log_dir_event_0000000000",
    ]
    left = [
        "/brokers/topics/garbled",
        "/brokers/topics/bad name",
        "/brokers/ids/7",
        "/brokers/ids/seven",
        "/config/changes/config_change_0000000000",
    ]
    for path in consumed + left:
        cluster.zk.create(path, b'{"version":1,"partitions":\xff')
        cluster[1].wait_for_log(f"{path} is malformed")
    wait_until(lambda: not any(map(cluster.zk.exists, consumed)), "the requests to be removed")
    assert cluster.controller_epoch() == 1

    cluster.zk.set("/brokers/topics/garbled", b'{"version":1,"partitions":{"0":[1]}}')
    assert cluster.leader("garbled").id == 1
    cluster[1].restart()
    assert cluster.leader(cluster.create_topic()).id == 1


def test_a_broker_that_was_away_forgets_the_topics_deleted_meanwhile(new_cluster):
    cluster = new_cluster(size=2, start=False)
    cluster[2].settings |= SHORT_SESSION
    cluster.start(controller=1)
    gone, shrunk = (cluster.create_topic(assignment=[[1], [1]]) for _ in range(2))
    cluster[2].freeze()
    wait_until(lambda: cluster.registered() == {1}, "the session to expire")
    with cluster[1].wire() as wire:
        assert [delete(wire, gone), delete(wire, shrunk)] == [Error.NONE] * 2
        wait_until(lambda: not cluster.zk.get_children("/brokers/topics"), "the topics to go")
        assert create(wire, topic(shrunk))[0].error_code == Error.NONE

    cluster[2].thaw()

    def listed():
        topics = wire.call("Metadata", 1, topics=None).topics
        return {each.name: len(each.partitions) for each in topics}

    with cluster[2].wire() as wire:
        wait_until(lambda: listed() == {shrunk: 1}, "broker 2 to list only what exists")


def test_folders_of_requests_and_notifications_come_back_when_needed(new_cluster):
    cluster = new_cluster(size=2, controller=1)
    name = cluster.create_topic(assignment=[[1, 2]])
    cluster[2].stop()
    for folder in ("/config/changes", "/admin"):
        cluster.zk.delete(folder, recursive=True)

    entity = ("--entity-type=topics", "--entity-name", name)
    cluster.zookeeper_tool("configs", "--alter", *entity, "--add-config", "retention.ms=60000")
    cluster[1].wait_for_log(r'now sets \[retention.ms="60000"]')

    with cluster[1].wire() as wire:
        doomed = cluster.create_topic(assignment=[[1]])
        assert delete(wire, doomed) == Error.NONE

        # A start makes the folder too, so it goes again while the ISR cannot yet have changed.
        cluster[1].freeze()
        cluster[2].launch()
        wait_until(lambda: cluster.registered() == {1, 2}, "broker 2 to register")
        cluster.zk.delete("/isr_change_notification")
        cluster[1].thaw()
        wait_until(lambda: wire.topic_metadata(name).partitions[0].isr_nodes == [1, 2])


def test_every_change_is_noticed_among_topics_too_many_to_list(new_cluster, private_zookeeper):
    cluster = new_cluster(size=1, zookeeper=private_zookeeper)
    names = [f"t{number}" for number in range(300)]
    assignment = json.dumps({"partitions": {"0": [1]}}).encode()

    def shown():
        with cluster[1].wire() as wire:
            return {each.name for each in wire.call("Metadata", 4, topics=None).topics}

    def change(created, removed=None):
        """Writes the znodes at once, and without the settings that would name the topic."""
        transaction = cluster.zk.transaction()
        transaction.create(f"/brokers/topics/{created}", assignment)
        if removed:
            for below in ("/partitions/0/state", "/partitions/0", "/partitions", ""):
                transaction.delete(f"/brokers/topics/{removed}{below}")
            names.remove(removed)
        transaction.commit()
        names.append(created)
        wait_until(lambda: shown() == set(names))

    with cluster[1].wire() as wire:
        assert {each.error_code for each in create(wire, *map(topic, names))} == {Error.NONE}
        for _ in range(3):
            assert delete(wire, "t0") == Error.NONE
            wait_until(lambda: not cluster.zk.exists("/brokers/topics/t0"))
            assert create(wire, topic("t0"))[0].error_code == Error.NONE
        assert grow(wire, "t1", 2).error_code == Error.NONE
    change("by-hand")
    change("same-count", removed="t2")

    private_zookeeper.kill()
    private_zookeeper.start()
    wait_until(lambda: cluster.zk.connected)
    change("after-a-disconnect")
    change("after-another-change")
    with cluster[1].wire() as wire:
        answer = wire.call("DeleteTopics", 4, topic_names=names, timeout_ms=TIMEOUT)
        assert {each.error_code for each in answer.responses} == {Error.NONE}
    wait_until(lambda: not cluster.zk.get_children("/brokers/topics"))
