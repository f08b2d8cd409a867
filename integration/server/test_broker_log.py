"""The broker's log stays short, and never holds the broker up."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

from harness import Error, batch, wait_until
from harness.coordinators import OFFSETS_TOPIC, Group


def test_a_standard_output_that_nobody_reads_stops_nothing(new_cluster, tmp_path):
    cluster = new_cluster(size=1, start=False)
    broker, pipe, seen = cluster[1], tmp_path / "pipe", bytearray()
    os.mkfifo(pipe)

    def reads(text):
        while piece := output.read():
            seen.extend(piece)
        return text in seen

    def log_six_megabytes():
        with broker.wire(client_id="x" * 30_000) as wire:
            for _ in range(200):
                assert wire.produce(topic, batch([b"x"])).error_code == Error.NONE

    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as output:
        broker.launch(wrapper=["sh", "-c", 'exec "$@" > "$0"', pipe])
        wait_until(lambda: reads(b"serving as broker"), "the start")
        topic = cluster.create_topic()
        logger = ["--entity-type=broker-loggers", "--entity-name=1"]
        cluster.tool("configs", "--alter", *logger, "--add-config=zurau.requests=TRACE")

        log_six_megabytes()
        wait_until(lambda: reads(b"because standard output was not read"), "word of the loss")
        log_six_megabytes()
        broker.stop()


def test_a_repeated_line_is_limited_and_the_rest_are_counted(new_cluster):
    broker = new_cluster(size=1)[1]
    for _ in range(500):
        with broker.wire() as wire:
            wire.send_frame(b"\x7f" * 8)
            assert wire.is_closed_by_peer()
    broker.stop()

    lines = [line for line in broker.log().splitlines() if "closed the connection" in line]
    counts = [re.search(r"the last of (\d+) such lines", line) for line in lines]
    assert len(lines) < 60
    # The last connection's line may come too late for the stop.
    assert sum(int(count[1]) if count else 1 for count in counts) in (499, 500)


def test_no_decision_about_one_partition_hides_that_about_another(new_cluster):
    cluster = new_cluster(size=1)
    topic = cluster.create_topic(partitions=100)
    wait_until(lambda: len(re.findall(rf"{topic}-\d+: leading", cluster[1].log())) == 100)


def test_an_offsets_topic_below_min_isr_is_named_in_a_short_log(new_cluster, background):
    cluster = new_cluster(size=1, settings={"min.insync.replicas": 2})
    broker, topic = cluster[1], cluster.create_topic()
    background.spawn(["kcat", "-b", cluster.bootstrap, "-G", "readers", topic])
    naming = rf"{OFFSETS_TOPIC}-\d+: .* min.insync.replicas=2"
    broker.wait_for_log(naming)

    group = Group(cluster)
    with ThreadPoolExecutor(200) as clients:
        errors = set(clients.map(lambda offset: group.commit(topic, offset), range(1000)))
    assert errors == {Error.COORDINATOR_NOT_AVAILABLE}
    assert len(re.findall(naming, broker.log())) < 100
    assert len(broker.log().splitlines()) < 400
