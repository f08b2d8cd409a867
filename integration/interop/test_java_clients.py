"""The Java programs in `programs/`, on Kafka 3.9's clients and on Kafka Streams."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest

from harness import PATIENCE, Load, free_port, run, wait_until
from harness.access import AUTHORIZER
from harness.coordinators import Group
from harness.load import read_stable

from .java import Kind, MixedCluster, Release, needs

PARTITIONS = 3
PROGRAMS = Path(__file__).with_name("programs")
SCENARIOS = [
    f"{name}.{method}"
    for name in ("Records", "Administration")
    for method in re.findall(
        r"^    public void (\w+)", (PROGRAMS / f"{name}.java").read_text(), re.MULTILINE
    )
]
SETTINGS = {
    "auto.create.topics.enable": False,
    "auto.leader.rebalance.enable": False,
    "authorizer.class.name": AUTHORIZER,
    "allow.everyone.if.no.acl.found": True,
    "sasl.enabled.mechanisms": "SCRAM-SHA-256",
    "listener.name.sasl_plaintext.scram-sha-256.sasl.jaas.config": (
        "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    ),
}
WORD = r"\d"
"""The input's lines are numbers, so each digit counts as a word."""

pytestmark = needs(Release.V3_9, "the programs use its clients")


@pytest.fixture(scope="module")
def java(tmp_path_factory):
    """The command that runs one of the programs."""
    classes, jars = tmp_path_factory.mktemp("classes"), f"{os.environ['KAFKA_HOME']}/libs/*"
    sources = PROGRAMS.glob("*.java")
    run("javac", "-proc:none", "-cp", jars, "-d", classes, *sources, timeout=3 * PATIENCE)
    light = ["-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
    return ["java", *light, "-cp", f"{classes}:{PROGRAMS}:{jars}"]


@pytest.fixture(scope="module", params=Kind, ids=lambda kind: f"against {kind.value}")
def addresses(request, zookeeper, tmp_path_factory):
    """Kafka takes its turn too, which shows that the scenarios expect what it does."""
    directory = tmp_path_factory.mktemp(request.param.value)
    cluster = MixedCluster(zookeeper, directory, [request.param] * 3, SETTINGS)
    for broker in cluster.brokers.values():
        login = f"127.0.0.1:{free_port()}"
        broker.settings["listeners"] += f",SASL_PLAINTEXT://{login}"
    try:
        cluster.start(controller=1)
        yield cluster.bootstrap, login
    finally:
        cluster.close()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_scenario(java, addresses, scenario):
    run(*java, "Scenario", *scenario.split("."), *addresses, timeout=3 * PATIENCE)


def ends(cluster, topic):
    """The sums of the partitions' last stable offsets and of their high watermarks."""
    stable = written = 0
    for partition in range(PARTITIONS):
        with cluster.leader(topic, partition).wire() as wire:
            fetched = wire.fetch(topic, 0, partition, partition_max_bytes=1)
        stable, written = stable + fetched.last_stable_offset, written + fetched.high_watermark
    return stable, written


@pytest.mark.timeout(900)
def test_streams_counts_exactly_while_each_broker_and_then_the_application_is_killed(
    java, new_cluster, background, tmp_path
):
    cluster = new_cluster(3, {"min.insync.replicas": 2})
    source, sink = (cluster.create_topic(partitions=PARTITIONS) for _ in range(2))
    group = Group(cluster)
    command = [*java, "WordCount", cluster.bootstrap, group.id, source, sink, tmp_path, WORD]

    def wait_for(probe, what):
        wait_until(lambda: not background.running or probe(), what, 3 * PATIENCE)
        assert background.running, background.tail()

    def wait_for_new_counts():
        _, written = ends(cluster, sink)
        wait_for(lambda: ends(cluster, sink)[0] > written + 100, "new counts to be committed")

    with Load(cluster.bootstrap, source, PARTITIONS, pause=0.02) as load:
        background.spawn(command)
        wait_for_new_counts()
        for broker in cluster.running():
            broker.crash()
            wait_for_new_counts()
            broker.start()
            for topic in cluster.zk.get_children("/brokers/topics"):
                for partition in range(len(cluster.assignment(topic))):
                    cluster.wait_for_isr(topic, [1, 2, 3], partition)
            wait_for_new_counts()

        # A kill between two transactions would leave nothing to abort, so it is repeated.
        stable = written = 0
        while stable == written:
            background.kill()
            stable, written = ends(cluster, sink)
            background.spawn(command)
            wait_for_new_counts()
    load.assert_nothing_lost()

    lines = [str(value) for acknowledged in load.acknowledged for value in acknowledged]
    totals = Counter(re.findall(WORD, " ".join(lines)))
    read = {(source, index): len(each) for index, each in enumerate(load.acknowledged)}
    wait_for(lambda: read.items() <= group.offsets().items(), "all input to be read")
    wait_for(lambda: len(read_stable(cluster, sink)) >= totals.total(), "the counts")

    counts = {word: [] for word in totals}
    for message in read_stable(cluster, sink):
        counts[message.key().decode()].append(int(message.value()))
    assert counts == {word: list(range(1, total + 1)) for word, total in totals.items()}
