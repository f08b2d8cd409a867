"""A broker answers the frames that Java brokers sent each other, as a Java broker did."""

import struct

import pytest

from harness import Error, batch, free_port, wait_until

RECORDED_PORTS = [58725, 36155, 58609]
# Positions after the size prefix, for the client ids in the recordings.
BROKER_EPOCH_IN_COMMAND, BROKER_EPOCH_IN_SHUTDOWN = 20, 16
SESSION_IN_FETCH, SESSION_IN_FETCH_ANSWER, RECORDS_IN_FETCH_ANSWER = 45, 10, 72


@pytest.fixture
def recorded(kafka_fixtures):
    def load(name):
        halves = ("request", "response")
        files = [kafka_fixtures / f"control-rpcs/{name}.{half}.hex" for half in halves]
        return [bytearray.fromhex(file.read_text().splitlines()[2])[4:] for file in files]

    return load


def exchange(wire, request):
    wire.send_frame(bytes(request))
    return wire.receive_frame()


def unordered(answer):
    """The answer to a controller's command. Kafka lists its partitions in no fixed order."""
    head, rest, entries = answer[:8], answer[8:], set()
    while len(rest) > 1:
        size = rest[0] + 7
        entries.add(bytes(rest[:size]))
        rest = rest[size:]
    return bytes(head), entries, bytes(rest)


class JavaController:
    """Holds `/controller` for a lone broker, and sends it recorded commands."""

    def __init__(self, cluster, broker_id, recorded):
        cluster.zk.ensure_path("/")
        cluster.zk.create(
            "/controller", b'{"version":1,"brokerid":99,"timestamp":"0"}', ephemeral=True
        )
        cluster.zk.create("/controller_epoch", b"1")
        for topic, assignment in [
            ("orders", b'{"version":1,"partitions":{"0":[3,1,2],"1":[2,3,1]}}'),
            ("moved", b'{"version":1,"partitions":{"0":[1,3,2]}}'),
        ]:
            cluster.zk.create(f"/brokers/topics/{topic}", assignment, makepath=True)
        self.broker, self.recorded = cluster[broker_id], recorded
        self.broker.launch()
        self.broker.wait_for_log("Registered in ZooKeeper")
        self.ports = [free_port() for _ in RECORDED_PORTS]
        self.ports[broker_id - 1] = self.broker.port

    def send(self, name, epoch_shift=0):
        request, _ = self.recorded(name)
        for old, new in zip(RECORDED_PORTS, self.ports):
            request = request.replace(struct.pack(">i", old), struct.pack(">i", new))
        epoch = self.broker.epoch + epoch_shift
        struct.pack_into(">q", request, BROKER_EPOCH_IN_COMMAND, epoch)
        with self.broker.wire() as wire:
            return exchange(wire, request)

    def command(self, name, epoch_shift=0):
        assert unordered(self.send(name, epoch_shift)) == unordered(self.recorded(name)[1]), name


@pytest.fixture
def java_controller(new_cluster, recorded):
    settings = {"replica.lag.time.max.ms": 600_000}
    return lambda broker_id: JavaController(
        new_cluster(3, settings, start=False), broker_id, recorded
    )


def test_a_broker_obeys_a_java_controller(java_controller):
    controller = java_controller(2)
    for name in ["update-metadata-brokers", "leader-and-isr-create", "update-metadata-create"]:
        controller.command(name)
    with controller.broker.wire() as wire:
        known = wire.call("Metadata", 9, topics=None)
        assert (known.controller_id, len(known.brokers)) == (1, 3)
        leaders = {each.partition_index: each.leader_id for each in known.topics[0].partitions}
        assert leaders == {0: 3, 1: 2}
        errors = [wire.produce("orders", batch([b"a"]), each, acks=1).error_code for each in (0, 1)]
        assert errors == [Error.NOT_LEADER_FOR_PARTITION, Error.NONE]

        controller.command("leader-and-isr-shutdown")
        assert wire.produce("orders", batch([b"a"]), acks=1).error_code == Error.NONE

        for name in ["update-metadata-delete", "stop-replica-keep", "stop-replica-delete"]:
            controller.command(name)
        assert wire.topic_metadata("gone").error_code == Error.UNKNOWN_TOPIC_OR_PARTITION


def test_a_replica_that_a_java_controller_adds_and_then_stops_keeps_its_files(java_controller):
    controller = java_controller(3)
    # The new log is in doubt, which it reports in a tagged field that Java skips.
    report = b'{"is_in_doubt":true,"last_epoch":null,"high_watermark":0,"log_end":0}'
    tagged_fields = b"\x01\xa4\xbc\x01" + bytes([len(report)]) + report
    expected = controller.recorded("leader-and-isr-reassign")[1]
    expected[-2:-1] = tagged_fields
    assert controller.send("leader-and-isr-reassign") == expected
    controller.command("stop-replica-shutdown")
    assert controller.broker.partition_dir("moved").exists()


def test_only_an_older_broker_epoch_is_refused(java_controller):
    controller = java_controller(1)
    refusal = controller.send("leader-and-isr-create", epoch_shift=-1)
    assert struct.unpack_from(">h", refusal, 5) == (Error.STALE_BROKER_EPOCH,)
    assert not controller.broker.partition_dir("orders").exists()
    controller.command("leader-and-isr-create", epoch_shift=+1)


def test_a_leader_serves_a_java_followers_session(java_controller, recorded):
    controller = java_controller(3)

    def fetch(name, session=0, epoch=0):
        request, expected = recorded(name)
        struct.pack_into(">ii", request, SESSION_IN_FETCH, session, epoch)
        answer = exchange(wire, request)
        (session,) = struct.unpack_from(">i", answer, SESSION_IN_FETCH_ANSWER)
        struct.pack_into(">i", expected, SESSION_IN_FETCH_ANSWER, session)
        assert answer.hex() == expected.hex(), name
        return session

    with controller.broker.wire() as wire:
        fetch("fetch-full-early")
        controller.command("leader-and-isr-create")
        controller.command("update-metadata-create")
        session = fetch("fetch-full")
        records = recorded("fetch-incremental-records")[1][RECORDS_IN_FETCH_ANSWER:]
        assert wire.produce("orders", bytes(records), acks=1).error_code == Error.NONE
        fetch("fetch-incremental-records", session, 1)
        wire.fetch("orders", 1, replica_id=1)
        fetch("fetch-incremental-advance", session, 2)
        fetch("fetch-incremental-forget", session, 3)


def test_a_new_leader_tells_a_java_follower_where_its_epoch_ends(new_cluster, recorded):
    cluster = new_cluster(2)
    cluster.create_topic("orders", assignment=[[1, 2], [1, 2]])
    with cluster[1].wire() as wire:
        for partition in range(2):
            wire.produce("orders", batch([b"a"] * 6), partition)
    cluster[1].crash()
    request, expected = recorded("offset-for-leader-epoch")
    assert [cluster.leader("orders", partition).id for partition in range(2)] == [2, 2]
    with cluster[2].wire() as wire:
        assert exchange(wire, request) == expected


def test_the_controller_lets_a_java_broker_stop(new_cluster, recorded):
    cluster = new_cluster()
    topic = cluster.create_topic(assignment=[[3, 2, 1]])
    request, expected = recorded("controlled-shutdown")
    struct.pack_into(">q", request, BROKER_EPOCH_IN_SHUTDOWN, cluster[3].epoch)
    with cluster.controller().wire() as wire:
        assert exchange(wire, request) == expected
    wait_until(lambda: cluster.state(topic).leader == 2)
