"""Requests that a relay delays past the end of their transaction, or past a refusal."""

import struct

import pytest
from confluent_kafka import Producer

from harness import PATIENCE, Error, Relay, Wire, batch, batches_in, wait_until
from harness.coordinators import (
    OFFSETS_TOPIC,
    STATE_TOPIC,
    Group,
    partition_errors,
    stable,
    started_producer,
)

COMMIT, ABORT = True, False
COORDINATOR, LEADER = 1, 2
ADD_PARTITIONS_TO_TXN = 24


@pytest.fixture(scope="module")
def lab(new_module_cluster):
    """Broker 1 coordinates transactions, and advertises a relay. Broker 2 does all else."""
    cluster = new_module_cluster(2, start=False)
    with Relay(cluster[COORDINATOR].port) as relay:
        cluster[COORDINATOR].settings["advertised.listeners"] = f"PLAINTEXT://{relay.address}"
        cluster.start(controller=LEADER)
        cluster.create_topic(STATE_TOPIC, assignment=[[COORDINATOR]])
        cluster.create_topic(OFFSETS_TOPIC, assignment=[[LEADER]])
        yield cluster, relay


@pytest.fixture
def cluster(lab):
    return lab[0]


@pytest.fixture
def to_coordinator(lab):
    yield lab[1]
    lab[1].edit = lambda piece: piece
    lab[1].heal()


@pytest.fixture
def topic(cluster):
    return cluster.create_topic(assignment=[[LEADER]])


@pytest.fixture
def producer(cluster):
    return started_producer(cluster)


def send_write(wire, producer, topic, value=b"late", sequence=0):
    records = batch([value], transactional=True, sequence=sequence, **producer.identity())
    wire.send_produce(topic, records, transactional_id=producer.name)


def send_offset(wire, producer, group, topic):
    topics = [{"name": topic, "partitions": [{"partition_index": 0, "committed_offset": 7}]}]
    names = {"transactional_id": producer.name, "group_id": group.id}
    wire.send("TxnOffsetCommit", 2, topics=topics, **names, **producer.identity())


def delayed(relay, client_id="wire"):
    """A connection that the broker has accepted, and on which nothing more arrives for now."""
    wire = Wire(relay.port, client_id)
    assert wire.is_served()
    relay.hold()
    return wire


def has_open_transaction(cluster, topic):
    last_stable, high_watermark, _ = stable(cluster, topic)
    return last_stable < high_watermark


@pytest.mark.parametrize("leader", [COORDINATOR, LEADER])
def test_a_write_that_arrives_after_its_abort_is_refused(cluster, producer, leader):
    topic = cluster.create_topic(assignment=[[leader]])
    producer.add(topic)
    with Relay(cluster[leader].port) as relay, delayed(relay) as wire:
        send_write(wire, producer, topic)
        producer.finish(ABORT)
        relay.heal()
        assert wire.receive_produce().error_code == Error.INVALID_TXN_STATE
    assert stable(cluster, topic) == (1, 1, [0])

    producer.add(topic)
    assert producer.produce(topic, b"next") == Error.NONE
    producer.finish(COMMIT)
    assert (cluster.values(topic), stable(cluster, topic)) == ([b"next"], (3, 3, [0]))


def test_an_offset_that_arrives_after_its_abort_is_refused(cluster, producer, topic):
    group = Group(cluster)
    producer.add_group(group)
    with Relay(group.coordinator().port) as relay, delayed(relay) as wire:
        send_offset(wire, producer, group, topic)
        producer.finish(ABORT)
        relay.heal()
        assert partition_errors(wire.receive()) == [Error.INVALID_TXN_STATE]
    assert not has_open_transaction(cluster, OFFSETS_TOPIC)

    producer.add_group(group)
    producer.finish(COMMIT)
    assert group.offsets() == {}


def test_a_marker_voids_the_verification_that_it_overtakes(
    cluster, to_coordinator, producer, topic
):
    group = Group(cluster)

    def hold_verdict(piece):
        """Only a verdict is held, not the answers with which a new connection begins."""
        if producer.name.encode() in piece:
            to_coordinator.hold(requests=False)
        return piece

    to_coordinator.edit = hold_verdict

    def answer_after_abort(wire):
        wait_until(lambda: producer.name.encode() in to_coordinator.held_answers, "the verdict")
        producer.finish(ABORT)
        to_coordinator.heal()
        return wire.receive()

    with group.coordinator().wire() as wire:
        producer.add(topic)
        send_write(wire, producer, topic)
        answer = answer_after_abort(wire).responses[0].partition_responses[0]
        assert answer.error_code == Error.NOT_ENOUGH_REPLICAS
        assert stable(cluster, topic) == (1, 1, [0])

        producer.add_group(group)
        send_offset(wire, producer, group, topic)
        assert partition_errors(answer_after_abort(wire)) == [Error.COORDINATOR_LOAD_IN_PROGRESS]
        assert not has_open_transaction(cluster, OFFSETS_TOPIC)


def test_requests_behind_a_verification_keep_their_order(cluster, to_coordinator, producer, topic):
    producer.add(topic)
    to_coordinator.hold()
    with cluster[LEADER].wire() as wire:
        send_write(wire, producer, topic, b"first")
        wait_until(lambda: to_coordinator.held, "the verification")
        wire.send_produce(topic, batch([b"second"]))
        send_write(wire, producer, topic, b"third", sequence=1)
        cluster.write(topic, [b"from another connection"])
        to_coordinator.heal()
        assert [wire.receive_produce().base_offset for _ in range(3)] == [1, 2, 3]

    to_coordinator.hold()
    assert producer.produce(topic, b"needs no verification", sequence=2) == Error.NONE


def test_a_coordinator_that_cannot_verify_is_not_asked(cluster, to_coordinator, producer, topic):
    """The leader's ApiVersions is made too new, so it learns of no version that verifies."""
    asked = []

    def disguise(request):
        if b"-txn-verifier" not in request:
            return request
        asked.append(struct.unpack_from(">h", request, 4)[0])
        return request[:6] + struct.pack(">h", 99) + request[8:]

    def written():
        return producer.produce(topic, b"unverified") == Error.NONE

    to_coordinator.edit = disguise
    to_coordinator.cut()
    to_coordinator.heal()
    producer.add(topic)
    wait_until(written, "the write to be taken")
    producer.finish(COMMIT)
    assert stable(cluster, topic) == (2, 2, [])
    assert asked and ADD_PARTITIONS_TO_TXN not in asked

    to_coordinator.edit = lambda piece: piece
    to_coordinator.cut()
    to_coordinator.heal()
    wait_until(
        lambda: producer.produce(topic, b"late", sequence=1) == Error.INVALID_TXN_STATE,
        "the leader to verify again",
    )


@pytest.mark.parametrize("outcome", [COMMIT, ABORT])
def test_a_delayed_end_txn_does_not_end_the_next_transaction(cluster, producer, topic, outcome):
    producer.add(topic)
    producer.produce(topic, b"first")
    with Relay(cluster[COORDINATOR].port) as relay, delayed(relay) as wire:
        fields = {"transactional_id": producer.name, "committed": outcome} | producer.identity()
        wire.send("EndTxn", 1, **fields)
        producer.finish(outcome)
        producer.add(topic)
        producer.produce(topic, b"one half", sequence=1)
        relay.heal()
        assert wire.is_closed_by_peer()
    assert producer.produce(topic, b"the other half", sequence=2) == Error.NONE
    producer.finish(not outcome)
    assert stable(cluster, topic) == (5, 5, [2] if outcome else [0])


def test_a_delayed_marker_does_not_end_the_next_transaction(cluster, producer, topic):
    sender = "broker-9-txn-marker-sender"
    marker = {"topics": [{"name": topic, "partition_indexes": [0]}]} | producer.identity()
    with Relay(cluster[LEADER].port) as relay, delayed(relay, sender) as wire:
        wire.send("WriteTxnMarkers", 0, markers=[marker])
        with cluster[LEADER].wire(sender) as again:
            again.call("WriteTxnMarkers", 0, markers=[marker])
        producer.add(topic)
        assert producer.produce(topic, b"next") == Error.NONE
        relay.heal()
        assert wire.is_closed_by_peer()
    producer.finish(COMMIT)
    assert stable(cluster, topic) == (3, 3, [0])


def accept_writes(cluster, topic, accepted):
    """With one replica, a `min.insync.replicas` of 2 refuses every write with acks=all."""
    setting = {"name": "min.insync.replicas", "value": "1" if accepted else "2"}
    resource = {"resource_type": 2, "resource_name": topic, "configs": [setting]}
    probe = batch([b"probe"], producer_id=2**40, producer_epoch=0, sequence=1)
    expected = Error.UNKNOWN_PRODUCER_ID if accepted else Error.NOT_ENOUGH_REPLICAS
    with cluster.leader(topic).wire() as wire:
        assert not wire.call("AlterConfigs", 1, resources=[resource]).responses[0].error_code
        wait_until(lambda: wire.produce(topic, probe).error_code == expected, "the new setting")


@pytest.mark.parametrize(
    ("stored", "gap"), [(0, Error.UNKNOWN_PRODUCER_ID), (1, Error.OUT_OF_ORDER_SEQUENCE_NUMBER)]
)
def test_batches_behind_a_refused_one_share_its_error_once(cluster, topic, stored, gap):
    def send(*sequences):
        batches = [batch([b"v"], producer_id=7, producer_epoch=0, sequence=n) for n in sequences]
        return [wire.produce(topic, each).error_code for each in batches]

    with cluster[LEADER].wire() as wire:
        assert not any(send(*range(stored)))
        accept_writes(cluster, topic, False)
        assert send(stored) == [Error.NOT_ENOUGH_REPLICAS]
        accept_writes(cluster, topic, True)
        assert send(stored + 1, stored + 2) == [Error.NOT_ENOUGH_REPLICAS] * 2
        assert send(stored + 1) == [gap]
        assert not any(send(stored, stored + 1, stored + 2))


@pytest.mark.parametrize(
    ("stored", "gap"), [(0, Error.UNKNOWN_PRODUCER_ID), (1, Error.OUT_OF_ORDER_SEQUENCE_NUMBER)]
)
def test_a_batch_that_overtakes_one_sent_to_the_old_leader_is_retried(new_cluster, stored, gap):
    def send(*sequences):
        batches = [batch([b"v"], producer_id=7, producer_epoch=0, sequence=n) for n in sequences]
        return [wire.produce(topic, each).error_code for each in batches]

    cluster = new_cluster(2, controller=2)
    topic = cluster.create_topic(assignment=[[1, 2]])
    with cluster.leader(topic).wire() as wire:
        assert not any(send(*range(stored)))
    cluster[1].crash()
    with cluster.leader(topic).wire() as wire:
        assert send(stored + 1, stored + 2) == [Error.NOT_ENOUGH_REPLICAS] * 2
        assert send(stored + 1) == [gap]
        assert not any(send(stored, stored + 1, stored + 2))


def test_librdkafka_keeps_its_epoch_when_a_refusal_ends_between_two_batches(
    cluster, to_coordinator
):
    topic, relay = cluster.create_topic(assignment=[[COORDINATOR]]), to_coordinator
    settings = {"enable.idempotence": True, "linger.ms": 0, "batch.num.messages": 1}
    client = Producer({"bootstrap.servers": relay.address} | settings)
    client.produce(topic, b"stored")
    assert client.flush(PATIENCE) == 0

    accept_writes(cluster, topic, False)
    relay.hold(requests=False)
    client.produce(topic, b"refused")
    wait_until(lambda: topic.encode() in relay.held_answers, "the refusal")
    accept_writes(cluster, topic, True)
    client.produce(topic, b"behind it")
    wait_until(lambda: "where 1 must follow" in cluster[COORDINATOR].log(), "the gap")
    relay.heal()

    assert client.flush(PATIENCE) == 0
    assert cluster.values(topic) == [b"stored", b"refused", b"behind it"]
    stored = batches_in(cluster[COORDINATOR].stored_bytes(topic))
    assert {each.producer_epoch for each in stored} == {0}
