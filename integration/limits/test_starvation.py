"""Ordinary clients, however slow or many, keep neither each other nor the brokers from service."""

import contextlib
import os
import re
import resource
import select
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import Error, Record, Wire, batch, free_port, records_in, wait_until, zurau
from harness.wire import string

MEGABYTE = 1 << 20
AN_HOUR_MS = 3_600_000


@pytest.fixture(scope="module", autouse=True)
def many_open_files():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    return new_module_cluster(size=1)


def status(broker, field):
    text = Path(f"/proc/{broker.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", text)[1])


def produce_over_four_seconds(broker, topic, records):
    """The pauses stand for the link's speed."""
    body = struct.pack(">hhihhhii", 0, 3, 0, -1, -1, 1, 30_000, 1) + string(topic)
    body += struct.pack(">iii", 1, 0, len(records)) + records
    frame, steps = memoryview(struct.pack(">i", len(body)) + body), 40
    step = len(frame) // steps + 1
    with broker.wire() as wire, contextlib.suppress(ConnectionError):
        for start in range(0, len(frame), step):
            wire.socket.sendall(frame[start : start + step])
            time.sleep(4 / steps)
        return struct.unpack_from(">h", wire.receive_frame(), 18 + len(topic))[0]
    return "cut off"


@pytest.mark.parametrize(
    ("producers", "budget"), [(200, None), (20, 16 * MEGABYTE)], ids=["default", "short of memory"]
)
def test_producers_on_slow_links_all_get_through(new_cluster, producers, budget):
    cluster = new_cluster(size=1, settings={"queued.max.request.bytes": budget})
    topic, records = cluster.create_topic(), batch([bytes(900_000)])
    with ThreadPoolExecutor(producers) as links:
        sent = [
            links.submit(produce_over_four_seconds, cluster[1], topic, records)
            for _ in range(producers)
        ]
    assert [each.result() for each in sent] == [Error.NONE] * producers


def give_brokers_a_listener(cluster):
    for broker in cluster.brokers.values():
        broker.settings |= {
            "listeners": f"PLAINTEXT://{broker.address},PEERS://127.0.0.1:{free_port()}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,PEERS:PLAINTEXT",
            "inter.broker.listener.name": "PEERS",
        }


@pytest.mark.parametrize(
    "case", ["own listener", "shared listener", "max.connections", "max.connections.per.ip"]
)
def test_idle_clients_do_not_lock_out_the_controller_or_a_follower(new_cluster, case):
    cluster = new_cluster(size=2, start=False)
    leader, follower = cluster[1], cluster[2]
    if case == "own listener":
        give_brokers_a_listener(cluster)
    if case.startswith("max.connections"):
        leader.settings[case] = 100
    follower.start()
    cluster.controller()
    leader.launch(wrapper=["prlimit", "--nofile=2048:2048"])
    leader.wait_until_serving()
    topic = cluster.create_topic(assignment=[[1, 2]], config={"min.insync.replicas": 2})

    with leader.wire() as early, contextlib.ExitStack() as stack:
        assert early.is_served()
        follower.stop()
        cluster.wait_for_isr(topic, [1])
        for _ in range(1500):
            stack.enter_context(socket.create_connection(("127.0.0.1", leader.port)))
        assert not stack.enter_context(leader.wire()).is_served()

        # The new controller and the follower both need a new connection to the leader.
        epoch = cluster.controller_epoch()
        cluster.zk.delete("/controller")
        wait_until(lambda: cluster.controller_epoch() > epoch, "a new controller")
        follower.start()
        cluster.wait_for_isr(topic, [1, 2])
        wait_until(lambda: len(early.call("Metadata", 1, topics=[]).brokers) == 2, "metadata")
        wait_until(lambda: early.produce(topic, batch([b"x"])).error_code == Error.NONE, "a write")
        assert not stack.enter_context(leader.wire()).is_served(), "the reserve is for brokers"


def test_1200_clients_fit_a_limit_of_2048_open_files(new_cluster):
    broker = new_cluster(size=1, start=False)[1]
    broker.launch(wrapper=["prlimit", "--nofile=2048:2048"])
    broker.wait_until_serving()
    with contextlib.ExitStack() as stack:
        assert all(stack.enter_context(broker.wire()).is_served() for _ in range(1200))


@pytest.mark.parametrize("batches", [40, 600], ids=["recent", "read from the disk"])
@pytest.mark.parametrize("version", [3, 11])
def test_a_fetch_does_not_wait_for_min_bytes_while_a_backlog_is_there(cluster, batches, version):
    topic = cluster.create_topic()
    with cluster[1].wire() as wire:
        for _ in range(batches):
            wire.produce(topic, batch([bytes(30_000)]))
        # Whole batches never add up to exactly the partition's limit.
        answer = wire.fetch(topic, version=version, min_bytes=MEGABYTE, max_wait_ms=AN_HOUR_MS)
    assert len(records_in(answer.records)) == 34


@pytest.mark.parametrize("records_per_batch", [16, 900])
def test_300_old_consumers_take_little_memory_and_few_threads(new_cluster, records_per_batch):
    cluster = new_cluster(size=1)
    broker, topic = cluster[1], cluster.create_topic(partitions=2)
    for partition in range(2):
        for _ in range(1000 // records_per_batch):
            cluster.write(topic, [bytes(1000)] * records_per_batch, partition)
    wanted = [{"partition": it, "partition_max_bytes": MEGABYTE} for it in range(2)]
    memory, threads = status(broker, "VmHWM"), status(broker, "Threads")

    with contextlib.ExitStack() as stack:
        consumers = [stack.enter_context(broker.wire()) for _ in range(300)]
        for wire in consumers:
            wire.send("Fetch", 2, topics=[{"topic": topic, "partitions": wanted}])
        for wire in consumers:
            wire.socket.recv(1, socket.MSG_PEEK)
        most_threads = status(broker, "Threads")
        for wire in consumers[::100]:
            for partition in wire.receive().responses[0].partitions:
                assert len(records_in(partition.records)) >= 900

    assert status(broker, "VmHWM") - memory < 150 << 10
    assert most_threads - threads < 2 * len(os.sched_getaffinity(0)) + 40


@pytest.mark.parametrize("codec", ["none", "lz4"])
@pytest.mark.parametrize(
    "headers", [[], [("trace", bytes(range(200)))]], ids=["growing", "shrinking"]
)
@pytest.mark.parametrize("version", [1, 3])
def test_an_old_consumer_reads_each_record_of_a_large_answer_once(cluster, codec, headers, version):
    topic, values = cluster.create_topic(), [os.urandom(40) for _ in range(12_000)]
    with cluster[1].wire() as wire:
        for start in range(0, len(values), 3000):
            records = [Record(value, headers=headers) for value in values[start : start + 3000]]
            assert wire.produce(topic, batch(records, codec)).error_code == Error.NONE
        read = []
        while len(read) < len(values) - 5:
            answer = wire.fetch(topic, 5 + len(read), version=version)
            assert (records := records_in(answer.records))
            read += [(record.offset, record.value) for record in records]
    assert read == list(enumerate(values))[5:]


def test_a_listener_has_a_connection_limit_of_its_own_that_changes_live(new_cluster):
    setting = "listener.name.plaintext.max.connections"
    cluster = new_cluster(size=1, settings={setting: 10}, start=False)
    give_brokers_a_listener(cluster)
    cluster.start()
    broker = cluster[1]
    peers_port = int(broker.settings["listeners"].rpartition(":")[2])

    def served_of_30(port):
        with contextlib.ExitStack() as stack:
            return sum(stack.enter_context(Wire(port)).is_served() for _ in range(30))

    def configs(*flags):
        place = ["--bootstrap-server", f"127.0.0.1:{peers_port}", "--entity-type=brokers"]
        return zurau("configs", *place, "--entity-name=1", *flags).stdout

    wait_until(lambda: served_of_30(broker.port) == 10, "the file's limit")
    broker.wait_for_log(f"{setting} is reached")
    configs("--alter", f"--add-config={setting}=20")
    assert f"{setting}=20" in configs("--describe")
    wait_until(lambda: served_of_30(broker.port) == 20, "the dynamic limit")
    assert served_of_30(peers_port) == 30
    configs("--alter", f"--delete-config={setting}")
    wait_until(lambda: served_of_30(broker.port) == 10, "the file's limit again")


def test_large_fetches_that_wait_share_a_limit(new_cluster):
    cluster = new_cluster(size=1, settings={"queued.max.request.bytes": MEGABYTE})
    topic = cluster.create_topic()
    padding = [{"topic": "x" * 30_000, "partitions": []}] * 20
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(cluster[1].wire()) for _ in range(3)]
        for wire in wires:
            wire.send_fetch(
                topic, min_bytes=1, max_wait_ms=AN_HOUR_MS, forgotten_topics_data=padding
            )
        sockets = [wire.socket for wire in wires]
        wait_until(lambda: len(select.select(sockets, [], [], 0)[0]) == 2, "two early answers")
        cluster.write(topic, [b"x"])
        assert sorted(len(records_in(wire.receive_fetch().records)) for wire in wires) == [0, 0, 1]


def test_other_large_requests_that_wait_share_a_limit(new_cluster):
    settings = {
        "queued.max.request.bytes": MEGABYTE,
        "group.initial.rebalance.delay.ms": 0,
        "offsets.topic.replication.factor": 1,
    }
    broker = new_cluster(size=1, settings=settings)[1]

    def send_join(wire, size, member_id=""):
        wire.send(
            "JoinGroup",
            1,
            group_id="shop",
            member_id=member_id,
            session_timeout_ms=600_000,
            rebalance_timeout_ms=AN_HOUR_MS,
            protocol_type="consumer",
            protocols=[{"name": "range", "metadata": bytes(size)}],
        )

    def join_first():
        first.call("FindCoordinator", 0, key="shop")
        send_join(first, 10)
        answer = first.receive()
        return answer.error_code == Error.NONE and answer.member_id

    with contextlib.ExitStack() as stack:
        first, small, *large = [stack.enter_context(broker.wire()) for _ in range(5)]
        member_id = wait_until(join_first, "a first member")
        # The others wait until the first member joins again.
        send_join(small, 10)
        for wire in large:
            send_join(wire, 600_000)

        def closed():
            return select.select([wire.socket for wire in large], [], [], 0)[0]

        wait_until(lambda: len(closed()) == 2, "two closed connections")
        (kept,) = [wire for wire in large if wire.socket not in closed()]
        assert all(wire.is_closed_by_peer() for wire in large if wire is not kept)
        broker.wait_for_log("its large request had to wait")
        send_join(first, 10, member_id)
        assert [wire.receive().error_code for wire in (first, small, kept)] == [Error.NONE] * 3
