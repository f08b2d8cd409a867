"""The transaction coordinator's APIs at every version, and what they do with bad input."""

import dataclasses

import pytest

from harness import Error, batch, fresh, wait_until
from harness.coordinators import (
    OFFSETS_TOPIC,
    STATE_TOPIC,
    Group,
    Transactional,
    stable,
    started_producer,
)

COMMIT, ABORT = True, False


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    settings = {"transaction.abort.timed.out.transaction.cleanup.interval.ms": 50}
    return new_module_cluster(settings=settings)


@pytest.fixture
def topic(cluster):
    return cluster.create_topic()


@pytest.fixture
def producer(cluster):
    return started_producer(cluster)


def new_producer_id(broker, version=2):
    with broker.wire() as wire:
        answer = wire.call("InitProducerId", version, transactional_id=None)
    assert (answer.error_code, answer.producer_epoch) == (Error.NONE, 0)
    return answer.producer_id


def test_producer_ids_come_in_blocks_from_zookeeper_and_never_twice(new_cluster):
    cluster = new_cluster(2)
    assert [new_producer_id(cluster[1], version) for version in range(3)] == [0, 1, 2]
    assert new_producer_id(cluster[2]) == 1000
    block = {"version": 1, "broker": 2, "block_start": "1000", "block_end": "1999"}
    assert cluster.znode("/latest_producer_id_block") == block

    with cluster[2].wire() as wire:
        ids = [
            wire.call("InitProducerId", 0, transactional_id=None).producer_id for _ in range(1000)
        ]
    assert ids == list(range(1001, 2001))
    cluster[1].restart()
    assert new_producer_id(cluster[1]) == 3000


def test_a_retried_batch_is_stored_once_across_a_new_leader_and_a_restart(new_cluster):
    cluster = new_cluster()
    topic, identity = cluster.create_topic(), {"producer_id": new_producer_id(cluster[1])}
    batches = [batch([b"%d" % n], producer_epoch=0, sequence=n, **identity) for n in range(6)]

    def send(records):
        with cluster.leader(topic).wire() as wire:
            answer = wire.produce(topic, records)
        return answer.error_code, answer.base_offset

    def retry_the_last_five():
        assert [send(each) for each in batches[1:]] == [(0, offset) for offset in range(1, 6)]
        assert send(batches[0]) == (Error.OUT_OF_ORDER_SEQUENCE_NUMBER, -1)

    assert [send(each) for each in batches] == [(0, offset) for offset in range(6)]
    retry_the_last_five()
    cluster.leader(topic).crash()
    retry_the_last_five()
    for broker in cluster.running():
        broker.stop()
    cluster.start()
    retry_the_last_five()
    assert cluster.values(topic) == [b"%d" % n for n in range(6)]


@pytest.mark.parametrize("version", range(3))
@pytest.mark.parametrize("outcome", [COMMIT, ABORT])
def test_records_and_offsets_share_their_transactions_fate(cluster, topic, outcome, version):
    producer, group, older = Transactional(cluster, fresh("producer")), Group(cluster), version % 2
    assert (producer.init(version), producer.epoch) == (Error.NONE, 0)
    assert producer.add(topic, version=older) == [Error.NONE]
    assert producer.produce(topic, b"paid") == Error.NONE
    assert producer.add_group(group, older) == Error.NONE
    assert producer.commit_offset(group, topic, 7, version) == Error.NONE
    assert (stable(cluster, topic), group.offsets()) == ((0, 1, []), {})

    producer.finish(outcome, older)
    assert stable(cluster, topic) == (2, 2, [] if outcome else [0])
    assert group.offsets() == ({(topic, 0): 7} if outcome else {})
    assert producer.end(not outcome) == Error.INVALID_TXN_STATE


@pytest.mark.parametrize("version", range(2, 6))
def test_later_versions_commit_too_and_call_a_fenced_producer_so(cluster, topic, version):
    producer, group = Transactional(cluster, fresh("producer")), Group(cluster)

    def errors():
        added = producer.add(topic, version=min(version, 3))
        return [*added, producer.add_group(group, min(version, 4))]

    assert (producer.init(version), errors()) == (Error.NONE, [Error.NONE] * 2)
    assert producer.produce(topic, b"paid") == Error.NONE
    producer.finish(COMMIT, min(version, 4))
    assert stable(cluster, topic) == (2, 2, [])

    assert Transactional(cluster, producer.name).init() == Error.NONE
    assert [*errors(), producer.end(COMMIT, min(version, 4))] == [Error.PRODUCER_FENCED] * 3


def bump(producer, version, **changes):
    fields = {"transactional_id": producer.name, "transaction_timeout_ms": 60_000}
    with producer.coordinator().wire() as wire:
        answer = wire.call("InitProducerId", version, **fields | producer.identity() | changes)
    return answer.error_code, answer.producer_id, answer.producer_epoch


@pytest.mark.parametrize("version", range(3, 6))
def test_a_producer_bumps_its_own_epoch_but_a_zombie_cannot(cluster, producer, topic, version):
    assert bump(producer, version) == bump(producer, version) == (0, producer.producer_id, 1)
    assert bump(producer, version, producer_epoch=-1) == (Error.INVALID_REQUEST, -1, -1)

    successor = Transactional(cluster, producer.name)
    successor.init()
    successor.add(topic)
    successor.produce(topic, b"paid")
    fenced = Error.PRODUCER_FENCED if version >= 4 else Error.INVALID_PRODUCER_EPOCH
    assert bump(producer, version, producer_epoch=1) == (fenced, -1, -1)
    successor.finish(COMMIT)
    assert stable(cluster, topic) == (2, 2, [])


@pytest.mark.parametrize("version", [4, 5])
def test_a_broker_verifies_or_adds_a_partition(cluster, producer, topic, version):
    def ask(verify_only, **changes):
        asked = {"transactional_id": producer.name, "verify_only": verify_only}
        asked |= producer.identity() | {"topics": [{"name": topic, "partitions": [0]}]} | changes
        with producer.coordinator().wire() as wire:
            answer = wire.call("AddPartitionsToTxn", version, transactions=[asked])
        [result] = answer.results_by_transaction[0].topic_results[0].results_by_partition
        return result.partition_error_code

    outside = Error.TRANSACTION_ABORTABLE if version >= 5 else Error.INVALID_TXN_STATE
    assert [ask(True), ask(False), ask(True)] == [outside, Error.NONE, Error.NONE]
    assert ask(True, producer_epoch=1) == Error.PRODUCER_FENCED
    producer.finish(COMMIT)
    assert stable(cluster, topic) == (1, 1, [])


def test_a_write_outside_its_transaction_is_abortable_from_version_11(cluster, producer, topic):
    records = batch([b"late"], transactional=True, sequence=0, **producer.identity())
    with cluster.leader(topic).wire() as wire:
        answers = [
            wire.produce(topic, records, 0, v, transactional_id=producer.name) for v in (10, 11)
        ]
    errors = [Error.INVALID_TXN_STATE, Error.TRANSACTION_ABORTABLE]
    assert [answer.error_code for answer in answers] == errors


def test_a_transaction_and_its_producer_are_described(cluster, producer, topic):
    producer.add(topic)
    producer.produce(topic, b"paid")
    asked = [{"name": topic, "partition_indexes": [0, 0, 1]}]
    with cluster.leader(topic).wire() as wire:
        known, absent = wire.call("DescribeProducers", 0, topics=asked).topics[0].partitions
    [it] = known.active_producers
    assert (it.producer_id, it.last_sequence) == (producer.producer_id, 0)
    assert (it.coordinator_epoch, it.current_txn_start_offset) == (-1, 0)
    assert absent.error_code == Error.UNKNOWN_TOPIC_OR_PARTITION

    with producer.coordinator().wire() as wire:
        answer = wire.call("DescribeTransactions", 0, transactional_ids=[producer.name] * 2 + [""])
    it, unnamed = answer.transaction_states
    assert (it.transaction_state, it.transaction_timeout_ms) == ("Ongoing", 600_000)
    assert [(each.topic, each.partitions) for each in it.topics] == [(topic, [0])]
    assert unnamed.error_code == Error.INVALID_REQUEST


@pytest.mark.parametrize(
    ("version", "filters", "is_listed"),
    [
        (0, {}, True),
        (0, {"state_filters": ["Ongoing", "Dead", "ongoing"]}, True),
        (0, {"state_filters": ["ongoing"]}, False),
        (0, {"state_filters": ["Empty"]}, False),
        (0, {"producer_id_filters": [-7]}, False),
        (1, {"duration_filter": 3_600_000}, False),
    ],
)
def test_transactions_are_listed_by_filter(producer, topic, version, filters, is_listed):
    producer.add(topic)
    with producer.coordinator().wire() as wire:
        answer = wire.call("ListTransactions", version, **filters)
    listed = {each.transactional_id: each.producer_id for each in answer.transaction_states}
    assert listed.get(producer.name) == (producer.producer_id if is_listed else None)
    assert set(answer.unknown_state_filters) == {"ongoing"} & set(filters.get("state_filters", []))


@pytest.mark.parametrize("timeout_ms", [0, -1, 900_001])
def test_a_timeout_out_of_range_is_refused(cluster, timeout_ms):
    producer = Transactional(cluster, fresh("producer"))
    assert producer.init(timeout_ms=timeout_ms) == Error.INVALID_TRANSACTION_TIMEOUT
    assert (producer.producer_id, producer.epoch) == (-1, -1)


def test_an_empty_or_foreign_id_is_refused(cluster, producer):
    other = next(broker for broker in cluster.running() if broker is not producer.coordinator())
    for name, error in [("", Error.INVALID_REQUEST), (producer.name, Error.NOT_COORDINATOR)]:
        with other.wire() as wire:
            errors = [
                wire.call("InitProducerId", 2, transactional_id=name, transaction_timeout_ms=1),
                wire.call("AddOffsetsToTxn", 1, transactional_id=name, group_id="any"),
                wire.call("EndTxn", 1, transactional_id=name),
            ]
        assert [answer.error_code for answer in errors] == [error] * 3


def test_one_bad_partition_keeps_all_out_of_the_transaction(producer, topic):
    errors = producer.add(topic, "absent", STATE_TOPIC)
    refusals = [Error.UNKNOWN_TOPIC_OR_PARTITION, Error.TOPIC_AUTHORIZATION_FAILED]
    assert errors == [Error.OPERATION_NOT_ATTEMPTED, *refusals]
    assert producer.end(COMMIT) == Error.INVALID_TXN_STATE


def test_a_wrong_producer_id_changes_nothing(cluster, producer, topic):
    producer.add(topic)
    producer.produce(topic, b"paid")
    stranger = dataclasses.replace(producer, producer_id=-1)
    errors = [*stranger.add(topic), stranger.commit_offset(Group(cluster), topic, 1)]
    assert [*errors, stranger.end(ABORT)] == [Error.INVALID_PRODUCER_ID_MAPPING] * 3
    producer.finish(COMMIT)
    assert stable(cluster, topic) == (2, 2, [])


def test_a_fenced_epoch_is_refused_everywhere(cluster, producer, topic):
    group = Group(cluster)
    producer.add(topic)
    producer.produce(topic, b"paid")
    producer.add_group(group)
    producer.commit_offset(group, topic, 7)
    successor = Transactional(cluster, producer.name)
    assert (successor.init(), successor.producer_id, successor.epoch) == (
        0,
        producer.producer_id,
        2,
    )

    errors = [*producer.add(topic), producer.add_group(group), producer.produce(topic, b"late", 1)]
    errors += [producer.commit_offset(group, topic, 8), producer.end(COMMIT)]
    assert errors == [Error.INVALID_PRODUCER_EPOCH] * 5
    assert (stable(cluster, topic), group.offsets()) == ((2, 2, [0]), {})


def test_an_abandoned_transaction_is_aborted(cluster, topic):
    producer = started_producer(cluster, timeout_ms=1)
    assert producer.add(topic) == [Error.NONE]
    wait_until(lambda: stable(cluster, topic) == (1, 1, [0]), "the abort marker")
    assert producer.produce(topic, b"late") == Error.INVALID_PRODUCER_EPOCH
    assert producer.end(COMMIT) == Error.INVALID_PRODUCER_EPOCH


def test_a_transaction_ends_although_one_of_its_topics_is_gone(cluster, producer, topic):
    doomed = cluster.create_topic()
    producer.add(topic, doomed)
    with cluster.controller().wire() as wire:
        wire.call("DeleteTopics", 3, topic_names=[doomed], timeout_ms=60_000)
    producer.finish(COMMIT)
    assert stable(cluster, topic) == (1, 1, [])


@pytest.mark.parametrize("version", range(2))
def test_a_marker_needs_the_leader_and_the_latest_epochs(cluster, topic, version):
    Group(cluster).coordinator()

    def mark(broker, name, producer_epoch=1, coordinator_epoch=1):
        marker = {"producer_id": 2**40, "topics": [{"name": name, "partition_indexes": [0]}]}
        marker |= {"producer_epoch": producer_epoch, "coordinator_epoch": coordinator_epoch}
        with broker.wire() as wire:
            answer = wire.call("WriteTxnMarkers", version, markers=[marker])
        return answer.markers[0].topics[0].partitions[0].error_code

    for name in (topic, OFFSETS_TOPIC):
        leader = cluster.leader(name)
        follower = next(broker for broker in cluster.running() if broker is not leader)
        assert mark(leader, name) == Error.NONE
        assert mark(leader, name, producer_epoch=0) == Error.INVALID_PRODUCER_EPOCH
        assert mark(leader, name, coordinator_epoch=0) == Error.TRANSACTION_COORDINATOR_FENCED
        assert mark(follower, name) == Error.NOT_LEADER_FOR_PARTITION
    assert mark(leader, "absent") == Error.UNKNOWN_TOPIC_OR_PARTITION
    assert stable(cluster, topic) == (1, 1, [0])


def test_a_commit_is_finished_by_the_next_coordinator_once_its_partition_is_back(new_cluster):
    cluster = new_cluster(settings={"transaction.state.log.min.isr": 1})
    producer, group = started_producer(cluster), Group(cluster)
    coordinator = producer.coordinator()
    holder = next(broker for broker in cluster.running() if broker is not coordinator)
    topic = cluster.create_topic(assignment=[[holder.id]])
    producer.add(topic)
    producer.produce(topic, b"paid")
    producer.add_group(group)
    producer.commit_offset(group, topic, 7)

    holder.crash()
    assert producer.end(COMMIT) == Error.NONE
    coordinator.crash()
    producer.coordinator().wait_for_log(f'finishing the commit of "{producer.name}"')
    holder.start()

    assert producer.end(COMMIT) == Error.NONE
    assert (stable(cluster, topic), group.offsets()) == ((2, 2, []), {(topic, 0): 7})
