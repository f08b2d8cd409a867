"""What a group coordinator finds in the log when it takes over."""

import struct

from harness import Error, Record, batch, batches_in, string, wait_until
from harness.coordinators import OFFSETS_TOPIC, Group, Member, home, partition_errors


def replicas_of(group):
    """The brokers that hold the group's partition, in the order in which they would lead it."""
    group.coordinator()
    return [group.cluster[each] for each in group.cluster.assignment(OFFSETS_TOPIC)[home(group.id)]]


def test_only_the_latest_leader_coordinates_as_leadership_goes_round(new_cluster):
    cluster = new_cluster()
    topic, group = cluster.create_topic(), Group(cluster)
    Member(group, instance="static").settle()
    for offset in range(4):
        member = Member(group, instance="static").settle()
        assert member.commit(topic, offset) == Error.NONE
        deposed = group.coordinator()
        deposed.restart()
        cluster.wait_for_isr(OFFSETS_TOPIC, [1, 2, 3], home(group.id))

        assert (member.heartbeat(), group.offsets()) == (Error.NONE, {(topic, 0): offset})
        with deposed.wire() as wire:
            refused = wire.call("OffsetFetch", 2, group_id=group.id, topics=[])
        assert refused.error_code == Error.NOT_COORDINATOR


def test_a_new_coordinator_loads_to_the_log_end_and_not_to_the_watermark(new_cluster):
    settings = {"offsets.commit.timeout.ms": 200, "replica.lag.time.max.ms": 600_000}
    cluster = new_cluster(settings=settings, controller=1)
    topic = cluster.create_topic()
    groups = [Group(cluster, name) for name in "abc"]
    group = next(each for each in groups if replicas_of(each)[1].id == 1)
    leader, heir, laggard = replicas_of(group)
    partition = home(group.id)

    laggard.freeze()
    assert group.commit(topic, 5) == Error.REQUEST_TIMED_OUT
    assert group.offsets() == {}
    wait_until(lambda: heir.stored_bytes(OFFSETS_TOPIC, partition), "the heir to copy the commit")
    leader.crash()

    assert group.offsets() == {(topic, 0): 5}
    with heir.wire() as wire:
        assert wire.fetch(OFFSETS_TOPIC, 0, partition).high_watermark == 0

    # The new leader holds a commit back until its follower has fetched.
    assert group.commit(topic, 6) == Error.REQUEST_TIMED_OUT
    # It queues no marker, behind which a late offset could go unnoticed.
    topics = [{"name": OFFSETS_TOPIC, "partition_indexes": [partition]}]
    marker = {"producer_id": 1, "producer_epoch": 0, "coordinator_epoch": 0, "topics": topics}
    (refused,) = group.call("WriteTxnMarkers", 0, markers=[marker]).markers
    assert partition_errors(refused) == [Error.NOT_LEADER_FOR_PARTITION]
    laggard.thaw()
    wait_until(lambda: group.commit(topic, 7) == Error.NONE, "a commit to succeed")
    assert group.offsets() == {(topic, 0): 7}


def test_a_rebalance_outlives_a_follower_but_not_its_coordinator(new_cluster):
    cluster = new_cluster()
    group = Group(cluster)
    leader, _, follower = replicas_of(group)
    first, second = Member(group).settle(), Member(group)
    with leader.wire() as wire:
        second.send_join(wire, 3)
        group.wait_for("PreparingRebalance", 2)
        follower.crash()
        wait_until(
            lambda: (
                group.call("Metadata", 9, topics=None)
                .topics[0]
                .partitions[home(group.id)]
                .leader_epoch
            ),
            "the next leader epoch",
        )
        assert first.join().generation_id == second.receive_join(wire).generation_id == 2

        Member(group).send_join(wire, 3)
        group.wait_for("PreparingRebalance", 3)
        leader.stop()
        assert wire.receive().error_code == Error.NOT_COORDINATOR


def test_an_unreadable_record_is_reported_and_costs_no_group(new_cluster):
    cluster = new_cluster(1)
    broker, topic, group = cluster[1], cluster.create_topic(), Group(cluster)
    member = Member(group).settle()
    assert member.commit(topic, 5) == Error.NONE
    broker.crash()

    offset_key = b"\0\1" + string(group.id) + string(topic) + struct.pack(">i", 0)
    records = [
        Record(b"\0\3torn", key=b"\0\2" + string(group.id)),
        Record(b"from the future", key=b"\0\x63"),
        Record(struct.pack(">hqihq", 3, 6, -1, 0, 2**62), key=offset_key),
    ]
    [segment] = broker.partition_dir(OFFSETS_TOPIC, home(group.id)).glob("*.log")
    stored = segment.read_bytes()
    end = batches_in(stored)[-1].next_offset
    segment.write_bytes(stored + struct.pack(">q", end) + batch(records)[8:])
    broker.start()

    assert (member.heartbeat(), group.offsets()) == (Error.NONE, {(topic, 0): 6})
    partition = f"{OFFSETS_TOPIC}-{home(group.id)}"
    broker.wait_for_log(f'offset {end} of {partition}, which belongs to "{group.id}": it ends')
    broker.wait_for_log(f"offset {end + 1} of {partition}: it has format version 99")
    broker.wait_for_log(r"loaded 3 records in \d+ ms, and skipped 2")


def test_a_damaged_batch_is_reported_and_the_later_ones_still_count(new_cluster):
    cluster = new_cluster(1, {"log.index.interval.bytes": 0})
    broker, group = cluster[1], Group(cluster)
    damaged, sound = cluster.create_topic(), cluster.create_topic()
    assert [group.commit(damaged, 1), group.commit(sound, 2), group.commit(sound, 3)] == [0, 0, 0]
    broker.stop()
    [segment] = broker.partition_dir(OFFSETS_TOPIC, home(group.id)).glob("*.log")
    segment.write_bytes(segment.read_bytes().replace(damaged.encode(), damaged.upper().encode()))
    broker.start()

    assert group.offsets() == {(sound, 0): 3}
    broker.wait_for_log(f"skipping the record at offset 0 of {OFFSETS_TOPIC}-{home(group.id)}")


def test_compressed_offsets_are_loaded_in_small_reads(new_cluster):
    cluster = new_cluster(1, {"offsets.topic.compression.codec": 1, "offsets.load.buffer.size": 1})
    topic, group = cluster.create_topic(), Group(cluster)
    for offset in range(3):
        assert group.commit(topic, offset) == Error.NONE
    cluster[1].restart()

    assert group.offsets() == {(topic, 0): 2}
    stored = batches_in(cluster[1].stored_bytes(OFFSETS_TOPIC, home(group.id)))
    assert [each.compression_type for each in stored] == [1, 1, 1]
