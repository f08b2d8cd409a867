"""What the later levels add to replication: AlterPartition, topic ids and the diverging epoch."""

import base64
import uuid

import pytest

from harness import Error, batch, records_in, wait_until

NEWEST = {"inter.broker.protocol.version": "3.9"}
QUICK_TO_DROP = {"replica.lag.time.max.ms": 1000, "replica.fetch.wait.max.ms": 100}
OTHER_ID = "version: 0\ntopic_id: Uwii69y-SQacoU_vUzE1ow"
AN_HOUR_MS = 3_600_000


@pytest.fixture(scope="module")
def broker(new_module_cluster):
    return new_module_cluster(1, NEWEST)[1]


def id_text(cluster, topic):
    return cluster.znode(f"/brokers/topics/{topic}")["topic_id"]


def id_of(cluster, topic):
    return uuid.UUID(bytes=base64.urlsafe_b64decode(id_text(cluster, topic) + "=="))


def wait_for_id_file(broker, topic):
    file = broker.partition_dir(topic) / "partition.metadata"
    expected = f"version: 0\ntopic_id: {id_text(broker.cluster, topic)}"
    wait_until(lambda: file.exists() and file.read_text() == expected, f"the id in {file}")


def fetch_by_id(wire, *topic_ids, version=17, offset=0, **fields):
    wanted = [{"partition": 0, "fetch_offset": offset, "partition_max_bytes": 1 << 20}]
    topics = [{"topic_id": each, "partitions": wanted} for each in topic_ids]
    return wire.call("Fetch", version, topics=topics, **fields)


def errors(answer):
    return {each.topic_id: each.partitions[0].error_code for each in answer.responses}


@pytest.mark.parametrize("level", ["2.7", "3.9"])
def test_the_controller_stores_the_isr_changes_of_a_leader(new_cluster, level):
    """At 2.7 AlterPartition names the topic, and at 3.9 it has the topic's id and broker epochs."""
    settings = {"inter.broker.protocol.version": level, **QUICK_TO_DROP}
    cluster = new_cluster(3, settings, controller=1)
    topic = cluster.create_topic(assignment=[[2, 3]])
    cluster[3].freeze()
    cluster.write(topic, [b"a"])
    assert cluster.state(topic).isr == [2]
    cluster[3].thaw()
    cluster.wait_for_isr(topic, [2, 3])

    assert cluster.state(topic).leader_epoch == 0
    assert cluster.zk.exists("/isr_change_notification").cversion == 0, "the leader wrote nothing"
    cluster.assert_replicas_identical(topic)


def test_a_follower_that_diverged_is_cut_back_to_its_leader(new_cluster):
    cluster = new_cluster(3, NEWEST, controller=1)
    unclean = {"unclean.leader.election.enable": True}
    topic = cluster.create_topic(assignment=[[2, 3]], config=unclean)
    cluster.write(topic, [b"shared"])
    cluster[3].crash()
    cluster.write(topic, [b"given up"])
    cluster[2].crash()
    cluster[3].start()
    cluster.write(topic, [b"kept", b"too"])
    cluster[2].start()

    cluster.wait_for_isr(topic, [2, 3])
    cluster.assert_replicas_identical(topic)
    assert cluster.values(topic) == [b"shared", b"kept", b"too"]


def test_a_log_with_another_topic_id_is_never_served_and_never_destroyed(new_cluster):
    cluster = new_cluster(2, NEWEST, controller=1)
    copied, only, renamed = (cluster.create_topic(assignment=[to]) for to in ([1, 2], [2], [2]))
    for topic in (copied, only, renamed):
        cluster.write(topic, [b"a"])
        wait_for_id_file(cluster[2], topic)
    cluster[2].stop()
    cluster.wait_for_isr(copied, [1])
    for topic in (copied, only, renamed):
        (cluster[2].partition_dir(topic) / "partition.metadata").write_text(OTHER_ID)
    # Kafka leaves no other trace of which topic a log was made for.
    for topic in (copied, only):
        (cluster[2].partition_dir(topic) / "zurau-topic-incarnation").unlink()
    cluster[2].start()

    cluster.wait_for_isr(copied, [1, 2])
    wait_for_id_file(cluster[2], copied)
    [stray] = cluster[2].log_dirs[0].glob("*~stray*")
    assert stray.name.startswith(copied)
    assert cluster.values(renamed) == [b"a"], "its znode is the one that the log was made for"
    wait_for_id_file(cluster[2], renamed)
    wait_until(lambda: f"{only}-0: this replica is offline" in cluster[2].log())
    with cluster[2].wire() as wire:
        assert wire.fetch(only).error_code == Error.NOT_LEADER_FOR_PARTITION

    cluster[2].stop()
    (cluster[2].partition_dir(only) / "partition.metadata").unlink()
    cluster[2].start()
    assert cluster.values(only) == [b"a"]


@pytest.mark.parametrize("version", range(13, 18))
def test_a_fetch_by_topic_id_gets_the_records(broker, version):
    topic = broker.cluster.create_topic()
    broker.cluster.write(topic, [b"a"])
    with broker.wire() as wire:
        [answer] = fetch_by_id(wire, id_of(broker.cluster, topic), version=version).responses
    assert answer.topic_id == id_of(broker.cluster, topic)
    assert [record.value for record in records_in(answer.partitions[0].records)] == [b"a"]


def test_a_session_by_topic_id_goes_on_until_it_meets_an_unknown_id_or_a_name(broker):
    topic = broker.cluster.create_topic()
    known, unknown = id_of(broker.cluster, topic), uuid.uuid4()
    with broker.wire() as wire:
        session = fetch_by_id(wire, known, session_epoch=0).session_id
        assert wire.produce(topic, batch([b"a"])).error_code == Error.NONE
        assert errors(fetch_by_id(wire, session_id=session, session_epoch=1)) == {known: Error.NONE}
        by_name = wire.call("Fetch", 12, session_id=session, session_epoch=2)
        assert by_name.error_code == Error.FETCH_SESSION_TOPIC_ID_ERROR

        session = fetch_by_id(wire, known, session_epoch=0).session_id
        ended = fetch_by_id(wire, unknown, session_id=session, session_epoch=1)
        assert (ended.error_code, ended.responses) == (Error.FETCH_SESSION_ID_NOT_FOUND, [])
        waiting = {"offset": 1, "min_bytes": 1, "max_wait_ms": AN_HOUR_MS}
        full = fetch_by_id(wire, known, unknown, session_epoch=0, **waiting)
        assert errors(full) == {known: Error.NONE, unknown: Error.UNKNOWN_TOPIC_ID}
        assert full.session_id == 0


def test_a_session_does_not_read_a_later_topic_of_the_same_name(broker):
    cluster, topic = broker.cluster, broker.cluster.create_topic()
    earlier = id_of(cluster, topic)
    with broker.wire() as wire:
        session = fetch_by_id(wire, earlier, session_epoch=0).session_id
        cluster.zk.create(f"/admin/delete_topics/{topic}")
        wait_until(lambda: not cluster.zk.exists(f"/admin/delete_topics/{topic}"))
        cluster.create_topic(topic)
        cluster.write(topic, [b"later"])
        later = id_of(cluster, topic)

        continued = fetch_by_id(wire, session_id=session, session_epoch=1)
        assert errors(continued) == {earlier: Error.INCONSISTENT_TOPIC_ID}
        replaced = fetch_by_id(wire, later, session_id=session, session_epoch=2)
        assert errors(replaced) == {later: Error.NONE}
        assert errors(fetch_by_id(wire, earlier)) == {earlier: Error.UNKNOWN_TOPIC_ID}
    wait_for_id_file(broker, topic)


def test_a_reader_that_diverged_is_told_the_offsets_again(broker):
    topic = broker.cluster.create_topic()
    broker.cluster.write(topic, [b"a"])

    def fetch(offset, **session):
        wanted = {"partition": 0, "fetch_offset": offset, "last_fetched_epoch": 0}
        topics = [{"topic": topic, "partitions": [wanted]}]
        return wire.call("Fetch", 12, topics=topics, **session)

    with broker.wire() as wire:
        diverged = fetch(5, session_epoch=0)
        assert diverged.responses[0].partitions[0].diverging_epoch.end_offset == 1
        [truncated] = fetch(1, session_id=diverged.session_id, session_epoch=1).responses
        assert truncated.partitions[0].high_watermark == 1
