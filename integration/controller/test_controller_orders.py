"""A broker is given a controller's orders late, or orders that it cannot wholly carry out."""

import itertools
import struct

from harness import Error, batch, wait_until
from harness.coordinators import OFFSETS_TOPIC, Group, partition_errors
from harness.wire import string

LEADER_AND_ISR, STOP_REPLICA = 4, 5


def numbers(values):
    return struct.pack(f">i{len(values)}i", len(values), *values)


def order(broker, key, body):
    """Sends version 0 in the controller's name, and gives the error of each partition."""
    cluster = broker.cluster
    sender = struct.pack(">ii", cluster.controller_id(), cluster.controller_epoch())
    with broker.wire() as wire:
        wire.send_frame(struct.pack(">hhi", key, 0, 0) + string("wire") + sender + body)
        answer = wire.receive_frame()
    _, error, count = struct.unpack_from(">ihi", answer)
    assert error == Error.NONE
    size = (len(answer) - 10) // count
    return [struct.unpack_from(">h", answer, 8 + size * (1 + each))[0] for each in range(count)]


def appoint(broker, topic, epoch, assignments, known_leaders):
    """Each partition is led by its first replica, and all its replicas are in sync."""
    body = struct.pack(">i", len(assignments))
    for partition, replicas in enumerate(assignments):
        body += string(topic) + struct.pack(">4i", partition, 1, replicas[0], epoch)
        body += numbers(replicas) + struct.pack(">i", 0) + numbers(replicas)
    body += struct.pack(">i", len(known_leaders))
    for each in known_leaders:
        body += struct.pack(">i", each.id) + string("127.0.0.1") + struct.pack(">i", each.port)
    return order(broker, LEADER_AND_ISR, body)


def test_a_late_order_to_delete_spares_a_replica_that_is_assigned(new_cluster):
    cluster = new_cluster(1)
    topic = cluster.create_topic()
    cluster.write(topic, [b"kept"])

    body = struct.pack(">?i", True, 1) + string(topic) + struct.pack(">i", 0)
    assert order(cluster[1], STOP_REPLICA, body) == [Error.STALE_CONTROLLER_EPOCH]

    assert cluster.values(topic) == [b"kept"]


def test_a_load_of_offsets_that_orders_overtake_leaves_nothing_behind(new_cluster):
    cluster = new_cluster(2, {"replica.lag.time.max.ms": 600_000})
    topic, group, epochs = cluster.create_topic(), Group(cluster), itertools.count(1)
    one, two = cluster[1], cluster[2]

    def lead(leader, *told):
        epoch, replicas = next(epochs), [leader.id, 3 - leader.id]
        for broker in told:
            errors = appoint(broker, OFFSETS_TOPIC, epoch, [replicas] * 3, [leader])
            assert errors == [Error.NONE] * 3

    def commit(broker, offsets):
        with broker.wire() as wire:
            for offset in offsets:
                partitions = [{"partition_index": 0, "committed_offset": offset}]
                topics = [{"name": topic, "partitions": partitions}]
                answer = wire.call("OffsetCommit", 8, group_id=group.id, topics=topics)
                assert partition_errors(answer) == [Error.NONE]

    def stored(broker):
        with broker.wire() as wire:
            return wire.call("OffsetFetch", 6, group_id=group.id, topics=None)

    def loaded(broker):
        return wait_until(lambda: stored(broker).topics)[0].partitions[0].committed_offset

    commit(group.coordinator(), range(1000))
    for leader in [one, two] * 10:
        lead(leader, one)
    lead(two, one, two)
    assert loaded(two) == 999
    commit(two, [1000])
    assert stored(one).error_code == Error.NOT_COORDINATOR

    for leader in [one, two] * 10:
        lead(leader, one)
    lead(one, one, two)
    assert loaded(one) == 1000


def test_a_change_of_role_is_all_or_nothing_and_can_be_repeated(new_cluster):
    cluster = new_cluster(2, {"replica.lag.time.max.ms": 600_000})
    topic = cluster.create_topic(assignment=[[1, 2], [1, 2]])
    assert appoint(cluster[2], topic, 1, [[2, 1]], []) == [Error.NONE]

    # It is not told where the new leader of the first is, and is no replica of the second.
    errors = appoint(cluster[1], topic, 1, [[2, 1], [2]], [])

    assert errors == [Error.NONE, Error.UNKNOWN_TOPIC_OR_PARTITION]
    with cluster[1].wire() as old, cluster[2].wire() as new:
        assert old.produce(topic, batch([b"a"])).error_code == Error.NOT_LEADER_FOR_PARTITION
        assert old.produce(topic, batch([b"a"]), partition=1).error_code == Error.NONE
        new.send_produce(topic, batch([b"b"]))
        assert appoint(cluster[1], topic, 1, [[2, 1]], [cluster[2]]) == [Error.NONE]
        assert new.receive_produce().error_code == Error.NONE
    assert cluster[1].stored_bytes(topic) == cluster[2].stored_bytes(topic)
