"""Hostile clients hold a bounded amount of memory, and keep nobody else from being served."""

import contextlib
import random
import re
import resource
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zstandard

from harness import Error, batch, reseal, wait_until

MEGABYTE = 1 << 20


def peak_memory(broker) -> int:
    status = Path(f"/proc/{broker.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10


def connect(broker):
    return socket.create_connection(("127.0.0.1", broker.port))


def bomb() -> bytes:
    """A small zstd batch that holds a gigabyte."""
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    body = b"".join(compressor.compress(bytes(MEGABYTE)) for _ in range(1024)) + compressor.flush()
    header = bytearray(batch([bytes(1000)], codec="zstd")[:61])
    struct.pack_into(">i", header, 8, len(header) - 12 + len(body))
    return reseal(bytes(header) + body)


def send_malformed_frames(broker):
    noise = random.Random(1)
    for _ in range(10_000):
        header = struct.pack(">hhih", noise.randrange(48), noise.randrange(3), 0, -1)
        body = noise.choice([b"\x7f\xff\xff\xff" * 8, noise.randbytes(noise.randrange(64))])
        with connect(broker) as hostile:
            hostile.sendall(struct.pack(">i", len(header + body)) + header + body)


def stall(broker, stack):
    """Each announces 100 MB, and sends as much of it as the socket takes at once."""
    start = struct.pack(">i", 100 * MEGABYTE) + bytes(MEGABYTE)
    for number in range(1000):
        hostile = stack.enter_context(connect(broker))
        with contextlib.suppress(ConnectionError):
            hostile.send(start if number % 2 else start[:4], socket.MSG_DONTWAIT)


def test_a_good_client_is_served_within_512_mb_whatever_others_send(new_cluster):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    cluster = new_cluster(size=1, settings={"socket.receive.buffer.bytes": -1})
    broker, topic, target = cluster[1], cluster.create_topic(), cluster.create_topic()
    outcomes, done = [], threading.Event()

    def behave():
        with broker.wire() as wire:
            while not done.wait(0.01):
                outcomes.append(wire.produce(topic, batch([b"good" * 1000])).error_code)

    def served_further():
        so_far = len(outcomes)
        wait_until(lambda: len(outcomes) > so_far, "the good client to be answered")

    good = threading.Thread(target=behave)
    good.start()
    with contextlib.ExitStack() as stack:
        stack.callback(good.join)
        stack.callback(done.set)
        stall(broker, stack)
        served_further()
        bombers, explosive = [stack.enter_context(broker.wire()) for _ in range(8)], bomb()
        for wire in bombers:
            wire.send_produce(target, explosive)
        assert all(wire.receive_produce().error_code != Error.NONE for wire in bombers)
        served_further()
        send_malformed_frames(broker)
        served_further()
        with broker.wire() as wire:
            assert wire.produce(topic, batch([bytes(900_000)])).error_code == Error.NONE

    assert set(outcomes) == {Error.NONE}
    assert cluster.read(target) == []
    assert peak_memory(broker) < 512 * MEGABYTE


def test_one_request_cannot_decompress_without_bound(new_cluster):
    cluster = new_cluster(size=1)
    topic, dense = cluster.create_topic(), batch([bytes(50 * MEGABYTE)], codec="zstd")
    data = [{"name": topic, "partition_data": [{"index": 0, "records": dense}] * 200}]
    with cluster[1].wire() as wire:
        answer = wire.call("Produce", 8, acks=1, timeout_ms=1000, topic_data=data)
    errors = [each.error_code for each in answer.responses[0].partition_responses]
    assert errors == [Error.NONE] * 3 + [Error.MESSAGE_SIZE_TOO_LARGE] * 197


def test_a_session_cannot_be_filled_with_partitions_that_do_not_exist(new_cluster):
    def session_for(count):
        partitions = [{"partition": index, "fetch_offset": 0} for index in range(count)]
        topics = [{"topic": "nosuch", "partitions": partitions}]
        return wire.call("Fetch", 11, replica_id=-1, session_epoch=0, topics=topics).session_id

    with new_cluster(size=1)[1].wire() as wire:
        assert (session_for(1000) != 0, session_for(1001)) == (True, 0)


def test_a_long_client_id_that_is_not_text_can_be_stored_with_its_group(new_cluster):
    cluster = new_cluster(size=1)
    with cluster[1].wire() as wire:
        wait_until(lambda: wire.call("FindCoordinator", 0, key="g").error_code == Error.NONE)
        wait_until(lambda: wire.call("DescribeGroups", 0, groups=["g"]).groups[0].error_code == 0)
        header = struct.pack(">hhih", 11, 0, 0, 30_000) + b"\xff" * 30_000
        wire.send_frame(
            header + b"\0\1g" + struct.pack(">i", 60_000) + b"\0\0\0\1c\0\0\0\1\0\1p\0\0\0\0"
        )
        assert wire.receive_frame()[4:6] == b"\0\0"
        [member] = wire.call("DescribeGroups", 0, groups=["g"]).groups[0].members
        synced = wire.call(
            "SyncGroup", 0, group_id="g", generation_id=1, member_id=member.member_id
        )
    assert synced.error_code == Error.NONE


def test_a_stalled_request_gives_way_when_memory_is_short(new_cluster):
    cluster = new_cluster(size=1, settings={"queued.max.request.bytes": MEGABYTE})
    topic = cluster.create_topic()
    with cluster[1].wire() as stalled:
        # More than the sockets hold, so the broker has taken the budget and the overdraft.
        stalled.socket.sendall(struct.pack(">i", 100 * MEGABYTE) + bytes(32 * MEGABYTE))
        with cluster[1].wire() as wire:
            assert wire.produce(topic, batch([bytes(900_000)])).error_code == Error.NONE
        assert stalled.is_closed_by_peer()
    cluster[1].wait_for_log("queued.max.request.bytes")


def test_producers_that_together_exceed_the_memory_for_requests_are_all_served(new_cluster):
    cluster = new_cluster(size=1, settings={"queued.max.request.bytes": MEGABYTE})
    topic, records = cluster.create_topic(), batch([bytes(900_000)])

    def produce(_):
        with cluster[1].wire() as wire:
            return wire.produce(topic, records).error_code

    with ThreadPoolExecutor(16) as producers:
        assert set(producers.map(produce, range(64))) == {Error.NONE}


def test_a_client_that_never_reads_holds_no_records_in_memory(new_cluster):
    cluster = new_cluster(size=1)
    topic = cluster.create_topic()
    with cluster[1].wire() as wire, contextlib.ExitStack() as stack:
        for _ in range(10):
            wire.produce(topic, batch([bytes(900_000)]))
        before = peak_memory(cluster[1])
        for deaf in [stack.enter_context(cluster[1].wire()) for _ in range(50)]:
            for _ in range(20):
                deaf.send_fetch(topic, partition_max_bytes=10 * MEGABYTE)
            deaf.socket.recv(4)
        assert wire.fetch(topic).error_code == Error.NONE
        assert peak_memory(cluster[1]) - before < 30 * MEGABYTE


def is_served(wire):
    with contextlib.suppress(ConnectionError):
        return wire.call("ApiVersions", 0).error_code == Error.NONE
    return False


@pytest.mark.parametrize("setting", ["max.connections", "max.connections.per.ip"])
def test_a_connection_past_the_limit_is_closed(new_cluster, setting):
    broker = new_cluster(size=1, settings={setting: 10})[1]

    with contextlib.ExitStack() as stack:
        served = [is_served(stack.enter_context(broker.wire())) for _ in range(12)]
        assert 5 < sum(served) <= 10
        broker.wait_for_log(f"{setting} is reached")
    with contextlib.ExitStack() as stack:
        wait_until(lambda: is_served(stack.enter_context(broker.wire())), "a place to be free")


def test_the_limit_of_one_address_changes_live_and_outlasts_a_restart(new_cluster):
    cluster = new_cluster(size=1)

    def is_limited():
        with contextlib.ExitStack() as stack:
            served = [is_served(stack.enter_context(cluster[1].wire())) for _ in range(12)]
        return 0 < sum(served) <= 10

    assert not is_limited()
    setting = "max.connections.per.ip.overrides=127.0.0.1:10"
    cluster.tool(
        "configs", "--alter", "--entity-type=brokers", "--entity-default", "--add-config", setting
    )
    wait_until(is_limited, "the limit to hold")
    cluster[1].restart()
    wait_until(is_limited, "the limit to hold again")


def test_an_idle_connection_is_closed(new_cluster):
    with new_cluster(size=1, settings={"connections.max.idle.ms": 2000})[1].wire() as wire:
        assert wire.is_closed_by_peer()
