"""A client that floods a broker slows itself, and neither other clients nor the brokers."""

import contextlib
import os
import select
import socket
import struct
import threading
import time

import pytest

from harness import Error, batch, batches_in, records_in, wait_until
from harness.wire import string

MEGABYTE = 1 << 20
AN_HOUR_MS = 3_600_000
STALE_CONTROLLER_EPOCH = 11


@pytest.fixture
def connect():
    """Opens connections that end with the test, and that the broker knows by their client id."""

    def open_all(broker, client_id, count=1):
        wires = [stack.enter_context(broker.wire(client_id)) for _ in range(count)]
        assert all(wire.is_served() for wire in wires)
        return wires

    with contextlib.ExitStack() as stack:
        yield open_all


def produce_frame(client_id, topic, value, acks=-1):
    records = batch([value])
    body = struct.pack(">hhi", 0, 3, 0) + string(client_id)
    body += struct.pack(">hhii", -1, acks, AN_HOUR_MS, 1) + string(topic)
    body += struct.pack(">iii", 1, 0, len(records)) + records
    return struct.pack(">i", len(body)) + body


def produce_error(wire, topic):
    return struct.unpack_from(">h", wire.receive_frame(), 18 + len(topic))[0]


def answered(wires):
    return len(select.select([wire.socket for wire in wires], [], [], 0)[0])


def test_produces_that_wait_for_a_replica_share_a_limit(new_cluster, connect):
    settings = {"queued.max.request.bytes": 2 * MEGABYTE, "replica.lag.time.max.ms": 600_000}
    cluster = new_cluster(2, settings, controller=1)
    flooded, quiet = (cluster.create_topic(assignment=[[1, 2]]) for _ in range(2))
    flooders, [good] = connect(cluster[1], "flooder", 20), connect(cluster[1], "good")

    def appended(topic):
        return len(cluster[1].stored_bytes(topic)) // len(batch([b"x"]))

    def has_stopped():
        before = appended(flooded)
        time.sleep(0.5)
        # What the connections have read ahead counts too, so only one produce of each is certain.
        return before > len(flooders) and appended(flooded) == before

    for topic in (flooded, quiet):
        cluster.write(topic, [b"x"])
    cluster[2].freeze()
    for wire in flooders:
        wire.socket.sendall(produce_frame("flooder", flooded, b"x") * 500)
    wait_until(has_stopped, "the broker to take no more of the flood")
    assert appended(flooded) < 5000

    good.socket.sendall(produce_frame("good", quiet, b"x") * 200)
    wait_until(lambda: appended(quiet) == 201, "all of another client's produces to wait at once")
    assert appended(flooded) < 5000
    cluster[2].thaw()
    assert {produce_error(good, quiet) for _ in range(200)} == {Error.NONE}
    assert {produce_error(it, flooded) for it in flooders for _ in range(500)} == {Error.NONE}


@pytest.mark.parametrize(("count", "names"), [(100, 1), (20, 4)], ids=["small", "large"])
def test_only_the_flooders_fetches_are_kept_from_waiting(new_cluster, connect, count, names):
    cluster = new_cluster(1, {"queued.max.request.bytes": MEGABYTE})
    topic, padding = cluster.create_topic(), [{"topic": "x" * 25_000, "partitions": []}] * names
    *flooders, last = connect(cluster[1], "flooder", count + 1)
    [good] = connect(cluster[1], "good")

    def fetch(wire):
        wire.send_fetch(topic, min_bytes=1, max_wait_ms=AN_HOUR_MS, forgotten_topics_data=padding)

    for wire in flooders:
        fetch(wire)
    wait_until(lambda: answered(flooders) >= count / 2, "early answers to the flooder", timeout=30)
    fetch(good)
    # The other client's fetch outlasts two later ones of the flooder, and the pause between them.
    for _ in range(2):
        fetch(last)
        assert not records_in(last.receive_fetch().records)
    assert not answered([good])
    cluster.write(topic, [b"awaited"])
    assert len(records_in(good.receive_fetch().records)) == 1


@contextlib.contextmanager
def slow_uploads(broker, topic, senders):
    """Each sender, an address with a client id, begins a large Produce and keeps it from stalling.
    Gives an event that is set once any of them has been closed or is whole."""
    stopping, disturbed = threading.Event(), threading.Event()

    def trickle():
        with contextlib.suppress(OSError):
            for start in range(40_000, 890_000, 1000):
                for connection, frame in uploads:
                    connection.sendall(frame[start : start + 1000])
                if stopping.wait(0.05):
                    return
        disturbed.set()

    with contextlib.ExitStack() as stack:
        uploads = []
        for address, client_id in senders:
            connection = socket.create_connection(("127.0.0.1", broker.port), 60, (address, 0))
            frame = produce_frame(client_id, topic, bytes(900_000))
            stack.enter_context(connection).sendall(frame[:40_000])
            uploads.append((connection, frame))
        thread = threading.Thread(target=trickle)
        thread.start()
        stack.callback(thread.join)
        stack.callback(stopping.set)
        with broker.wire("probe") as wire:
            assert all(wire.is_served() for _ in range(20))
        yield disturbed


@pytest.mark.parametrize(
    "senders",
    [[("127.0.0.1", "flooder")] * 30, [("127.0.0.2", f"flooder-{it}") for it in range(30)]],
    ids=["one client id", "many client ids"],
)
def test_slow_uploads_leave_memory_for_the_requests_of_others(new_cluster, senders):
    cluster = new_cluster(1, {"queued.max.request.bytes": 16 * MEGABYTE})
    topic = cluster.create_topic()
    with slow_uploads(cluster[1], topic, senders) as disturbed, cluster[1].wire("good") as good:
        for _ in range(3):
            assert good.produce(topic, batch([bytes(900_000)])).error_code == Error.NONE
        assert not disturbed.is_set()


def test_a_client_may_pause_in_a_request_while_another_is_past_its_share(new_cluster):
    cluster = new_cluster(1, {"queued.max.request.bytes": 16 * MEGABYTE})
    topic = cluster.create_topic()
    frame = produce_frame("good", topic, bytes(900_000))
    with (
        slow_uploads(cluster[1], topic, [("127.0.0.1", "flooder")] * 30),
        cluster[1].wire() as good,
    ):
        good.socket.sendall(frame[:100_000])
        # That is longer than a request may stall while somebody waits for its memory.
        time.sleep(3)
        good.socket.sendall(frame[100_000:])
        assert produce_error(good, topic) == Error.NONE


def test_the_controller_is_heard_while_many_clients_take_all_memory(new_cluster):
    cluster = new_cluster(1, {"queued.max.request.bytes": 4 * MEGABYTE})
    senders = [(f"127.0.0.{2 + it}", "flooder") for it in range(12)]
    with slow_uploads(cluster[1], cluster.create_topic(), senders) as disturbed:
        # A StopReplica of 600 kB. Its epoch is stale, so that it is answered and changes nothing.
        partitions = (string("t" * 200) + struct.pack(">i", 0)) * 3000
        body = struct.pack(">hhihii?i", 5, 0, 0, -1, 9, -1, False, 3000) + partitions
        with cluster[1].wire() as controller:
            controller.send_frame(body)
            assert controller.receive_frame()[4:6] == struct.pack(">h", STALE_CONTROLLER_EPOCH)
        assert not disturbed.is_set()


def test_a_client_gets_no_more_time_for_having_more_connections(new_cluster, connect):
    """The order in the log shows who was served when, however fast the machine is."""
    cluster = new_cluster(1, start=False)
    broker = cluster[1]
    broker.launch(wrapper=["taskset", "--cpu-list", min(os.sched_getaffinity(0))])
    broker.wait_until_serving()
    topic, each = cluster.create_topic(), 400
    flooders, [good] = connect(broker, "flooder", 60), connect(broker, "good")

    broker.freeze()
    for wire in flooders:
        wire.socket.sendall(produce_frame("flooder", topic, b"x", acks=0) * each)
    good.socket.sendall(produce_frame("good", topic, b"x", acks=0) * (each - 1))
    good.send_produce(topic, batch([b"last"]), acks=1)
    broker.thaw()

    assert good.receive_produce().base_offset < 20 * each
    assert all(wire.is_served() for wire in flooders)
    assert len(batches_in(broker.stored_bytes(topic))) == 61 * each


def test_a_throttled_client_that_hangs_up_leaves_no_connections_behind(new_cluster):
    cluster = new_cluster(1, {"max.connections": 20})
    topic, quota = cluster.create_topic(), ["--entity-type=clients", "--entity-name=flooder"]
    cluster.tool("configs", "--alter", *quota, "--add-config=producer_byte_rate=1")
    cluster[1].wait_for_log("producer_byte_rate")

    def is_throttled():
        with cluster[1].wire("flooder") as wire, contextlib.suppress(ConnectionError):
            wire.send_produce(topic, batch([bytes(3000)]))
            return wire.receive().throttle_time_ms > 600_000

    for _ in range(40):
        wait_until(is_throttled, "a place for the next connection", timeout=30)
    with cluster[1].wire("good") as wire:
        assert wire.is_served()
