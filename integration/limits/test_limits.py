"""Hostile clients hold a bounded amount of memory, and keep nobody else from being served."""

import contextlib
import os
import random
import re
import resource
import socket
import struct
import threading
import time
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zstandard

from harness import ZURAU, Error, batch, free_port, reseal, run, wait_until
from harness.certificates import Authority
from harness.secured import add_listeners, tls_context, tls_wire
from harness.wire import string

MEGABYTE = 1 << 20


def peak_memory(broker) -> int:
    status = Path(f"/proc/{broker.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10


def connect(broker):
    return socket.create_connection(("127.0.0.1", broker.port))


def bombs() -> list[bytes]:
    """Small batches that hold 200 MB. The one in zstd also asks for the largest window."""
    wide = zstandard.ZstdCompressionParameters.from_level(1, window_log=27)
    compressors = {
        "zstd": zstandard.ZstdCompressor(compression_params=wide).compressobj(),
        "gzip": zlib.compressobj(level=1, wbits=31),
    }
    batches = []
    for codec, compressor in compressors.items():
        body = b"".join(compressor.compress(bytes(MEGABYTE)) for _ in range(200))
        body += compressor.flush()
        header = bytearray(batch([bytes(1000)], codec=codec)[:61])
        struct.pack_into(">i", header, 8, len(header) - 12 + len(body))
        batches.append(reseal(bytes(header) + body))
    return batches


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


def besiege(cluster):
    """A good client writes small and large batches all the while, and each must be accepted."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    broker, topic, target = cluster[1], cluster.create_topic(), cluster.create_topic()
    batches, rounds, done = [batch([b"good"]), batch([bytes(900_000)])], [], threading.Event()

    def behave():
        with broker.wire() as wire:
            while not done.wait(0.05):
                rounds.append({wire.produce(topic, each).error_code for each in batches})

    def served_further():
        so_far = len(rounds)
        wait_until(lambda: len(rounds) > so_far + 1 or good.done(), "the good client's answers")

    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as stack:
        good = thread.submit(behave)
        stack.callback(done.set)
        explosives = bombs() * 4
        stall(broker, stack)
        served_further()
        bombers = [stack.enter_context(broker.wire()) for _ in explosives]
        for wire, explosive in zip(bombers, explosives, strict=True):
            wire.send_produce(target, explosive)
        answers = {wire.receive_produce().error_code for wire in bombers}
        assert answers == {Error.MESSAGE_SIZE_TOO_LARGE}
        served_further()
        send_malformed_frames(broker)
        served_further()

    good.result()
    assert set().union(*rounds) == {Error.NONE}
    assert cluster.read(target) == []


def test_a_good_client_is_served_within_512_mb_whatever_others_send(new_cluster):
    cluster = new_cluster(size=1, settings={"socket.receive.buffer.bytes": -1})
    besiege(cluster)
    assert peak_memory(cluster[1]) < 512 * MEGABYTE


@pytest.mark.apart
def test_the_same_holds_in_a_container_that_is_killed_at_512_mb(new_cluster):
    """The image is empty: the binary and its libraries are the host's."""
    cluster = new_cluster(size=1, settings={"socket.receive.buffer.bytes": -1}, start=False)
    broker, name = cluster[1], f"zurau-{uuid.uuid4().hex[:8]}"
    shown = [it for it in ("/usr", "/lib", "/lib64", ZURAU) if Path(it).exists()]
    mounts = [f"-v{it}:{it}:ro" for it in shown] + [f"-v{broker.directory}:{broker.directory}"]
    cap = ["--memory=512m", "--memory-swap=512m"]
    with contextlib.ExitStack() as stack:
        run("docker", "import", "-", name, stdin="\0" * 1024)
        stack.callback(run, "docker", "rmi", name)
        stack.callback(broker.wait)
        stack.callback(run, "docker", "rm", "--force", name)
        own = [f"--name={name}", f"--user={os.getuid()}", "--network=host"]
        broker.launch(wrapper=["docker", "run", *own, *cap, *mounts, name])
        broker.wait_until_serving()
        besiege(cluster)
        form = "{{.HostConfig.Memory}} {{.State.Running}}"
        assert run("docker", "inspect", "-f", form, name).stdout == f"{512 * MEGABYTE} true\n"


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
    topic = cluster.create_topic(config={"max.message.bytes": 4 * MEGABYTE})
    with cluster[1].wire() as stalled:
        # More than the sockets hold, so the broker has taken the budget and the overdraft.
        stalled.socket.sendall(struct.pack(">i", 100 * MEGABYTE) + bytes(32 * MEGABYTE))
        with cluster[1].wire() as wire:
            assert wire.produce(topic, batch([bytes(3 * MEGABYTE)])).error_code == Error.NONE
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


def test_a_waiting_fetch_does_not_keep_its_frame(new_cluster):
    cluster = new_cluster(size=1)
    topic, before = cluster.create_topic(), peak_memory(cluster[1])
    from_the_start = struct.pack(">iiqi", 1, 0, 0, MEGABYTE)
    topics = struct.pack(">i", 2) + string(topic) + from_the_start + string("a b") + from_the_start
    fetch = struct.pack(">hhihiii", 1, 0, 0, -1, -1, 600_000, 1) + topics
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(cluster[1].wire()) for _ in range(12)]
        for wire in wires:
            wire.send_frame(fetch + bytes(40 * MEGABYTE))
        cluster.write(topic, [b"awaited"])
        assert all(b"awaited" in wire.receive_frame() for wire in wires)
    assert peak_memory(cluster[1]) - before < 320 * MEGABYTE


def test_answers_that_queue_behind_a_waiting_produce_are_bounded(new_cluster):
    cluster = new_cluster(2, {"replica.lag.time.max.ms": 600_000}, controller=1)
    stuck = cluster.create_topic(assignment=[[1, 2]])
    free = cluster.create_topic(
        assignment=[[1]], config={"message.timestamp.type": "LogAppendTime"}
    )
    unknown = [{"name": f"{number:030000}", "partition_data": []} for number in range(150)]
    cluster[2].freeze()
    first_answer_due_ms = int(time.time() * 1000) + 2000
    with cluster[1].wire() as wire:
        wire.send_produce(stuck, batch([b"x"]), timeout_ms=2000)
        wire.send("Produce", 8, acks=1, topic_data=unknown)
        wire.send_produce(free, batch([b"x"]))
        assert wire.receive_produce().error_code == Error.REQUEST_TIMED_OUT
        assert len(wire.receive().responses) == len(unknown)
        assert wire.receive_produce().log_append_time_ms >= first_answer_due_ms


def wait_for_a_free_place(broker):
    with contextlib.ExitStack() as stack:
        wait_until(lambda: stack.enter_context(broker.wire()).is_served(), "a place to be free")


def test_unread_answers_share_a_bounded_amount_of_memory(new_cluster):
    """Each answer repeats 12 MB of unknown names, so two fit and the third does not."""
    broker = new_cluster(size=1, settings={"queued.max.request.bytes": 32 * MEGABYTE})[1]
    names = [{"name": f"{number:030000}"} for number in range(400)]

    def is_answered(wire):
        with contextlib.suppress(ConnectionError):
            return len(wire.receive().topics) == len(names)

    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(broker.wire()) for _ in range(3)]
        for wire in wires:
            wire.send("Metadata", 4, topics=names, allow_auto_topic_creation=False)
        broker.wait_for_log("slow to read its answer")
        assert len([wire for wire in wires if is_answered(wire)]) == 2


def test_records_that_wait_to_be_sent_under_tls_count_against_that_memory(new_cluster, tmp_path):
    """Twenty readers that stall would hold 4 MB."""
    authority = Authority(tmp_path)
    settings = {
        "queued.max.request.bytes": 2 * MEGABYTE,
        "ssl.keystore.location": authority.issue("broker").pem(),
        "ssl.keystore.type": "PEM",
    }
    cluster = new_cluster(size=1, settings=settings, start=False)
    port = add_listeners(cluster[1], SECURE="SSL")["SECURE"]
    cluster.start()
    topic, context = cluster.create_topic(), tls_context(authority.certificate)
    cluster.write(topic, [os.urandom(900_000)])

    with contextlib.ExitStack() as stack:
        for _ in range(20):
            wire = stack.enter_context(tls_wire(port, context))
            wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
            wire.send_fetch(topic)
        cluster[1].wait_for_log("slow to read its answer")
        with tls_wire(port, context) as wire:
            wire.client_id = "other"
            assert wire.fetch(topic).records == cluster[1].stored_bytes(topic)


def test_the_partitions_that_a_request_lists_are_limited(new_cluster):
    cluster = new_cluster(size=1)
    with cluster[1].wire() as wire:
        topics = struct.pack(">i", 1) + string("t") + struct.pack(">i", 500_000) + bytes(2_000_000)
        wire.send_frame(struct.pack(">hhih", 9, 1, 0, -1) + string("group") + topics)
        assert wire.is_closed_by_peer()
    cluster[1].wait_for_log("OffsetFetch .* more than 500000 elements")


def test_a_broker_out_of_descriptors_serves_on_and_accepts_again(new_cluster):
    broker = new_cluster(size=1)[1]
    with broker.wire() as early:
        early.call("ApiVersions", 0)
        usual = resource.prlimit(broker.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
        with broker.wire() as late:
            late.send("ApiVersions", 0)
            broker.wait_for_log("cannot accept a connection .* Too many open files")
            assert early.call("ApiVersions", 0).error_code == Error.NONE
            resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, usual)
            assert late.receive().error_code == Error.NONE


def test_connections_cannot_take_the_descriptors_that_a_log_needs(new_cluster):
    http_port, partitions = free_port(), 150
    cluster = new_cluster(1, {"zurau.http.listener": f"127.0.0.1:{http_port}"}, start=False)
    broker = cluster[1]
    broker.launch(wrapper=["prlimit", "--nofile=160:160"])
    broker.wait_until_serving()
    topic = cluster.create_topic(partitions=partitions, config={"segment.bytes": 100_000})
    wanted = [{"partition": it, "partition_max_bytes": MEGABYTE} for it in range(partitions)]

    def is_socket(descriptor):
        return Path(f"/proc/{broker.pid}/fd/{descriptor}").is_socket()

    def write_to_all():
        for partition in range(partitions):
            assert wire.produce(topic, batch([bytes(60_000)]), partition).error_code == Error.NONE

    with broker.wire() as wire, contextlib.ExitStack() as stack:
        write_to_all()
        # An answer that is not read keeps its files open.
        for deaf in [stack.enter_context(broker.wire()) for _ in range(3)]:
            deaf.send("Fetch", 11, topics=[{"topic": topic, "partitions": wanted}])
            deaf.socket.recv(4)
        for port in (http_port, broker.port) * 160:
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        broker.wait_for_log("open files is reached")
        wait_until(lambda: not any(map(is_socket, range(150, 160))), "ten descriptors to be spared")
        write_to_all()
    wait_for_a_free_place(broker)
    assert len(cluster.read(topic)) == 2


@pytest.mark.parametrize("setting", ["max.connections", "max.connections.per.ip"])
def test_a_connection_past_the_limit_is_closed(new_cluster, setting):
    broker = new_cluster(size=1, settings={setting: 10})[1]

    with contextlib.ExitStack() as stack:
        served = [stack.enter_context(broker.wire()).is_served() for _ in range(12)]
        assert 5 < sum(served) <= 10
        broker.wait_for_log(f"{setting} is reached")
    wait_for_a_free_place(broker)


def test_the_limit_of_one_address_changes_live_and_outlasts_a_restart(new_cluster):
    cluster = new_cluster(size=1)

    def is_limited():
        with contextlib.ExitStack() as stack:
            served = [stack.enter_context(cluster[1].wire()).is_served() for _ in range(12)]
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
