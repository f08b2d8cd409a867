"""Each client, told that the broker is an old Kafka, writes, reads and commits.

The Go clients also administer a topic. Debian's versions of them have no transactions.
"""

import functools
from pathlib import Path

import pytest

from harness import CODECS, fresh, run, wait_until

HERE = Path(__file__).parent
DEBIAN_PYTHON = "/usr/bin/python3"


@pytest.fixture(scope="module")
def go(tmp_path_factory):
    """Builds a program, once."""

    @functools.cache
    def build(name):
        program = tmp_path_factory.mktemp(name) / name
        debian_libraries = ["GO111MODULE=off", "GOPATH=/usr/share/gocode"]
        sources = [HERE / f"{name}.go", HERE / "check.go"]
        run("env", *debian_libraries, "go", "build", "-o", program, *sources, timeout=280)
        return program

    return build


def assert_round_trip(cluster, client, *arguments):
    topic = cluster.create_topic()
    printed = run(*client, cluster.bootstrap, topic, *arguments).stdout
    assert printed.splitlines() == [f"{n} value-{n}" for n in range(3)]
    group = cluster.tool("consumer-groups", "--describe", "--group", topic).stdout
    assert f"{topic} {topic} 0 3 3 0" in " ".join(group.split())


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4"])
@pytest.mark.parametrize("version", ["0.10.2.0", "0.11.0.0", "1.1.0", "2.2.0"])
def test_sarama(cluster, go, version, codec):
    assert_round_trip(cluster, [go("sarama")], version, CODECS.index(codec))


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4"])
def test_kafka_go(cluster, go, codec):
    assert_round_trip(cluster, [go("kafka_go")], codec)


@pytest.mark.parametrize("program", ["sarama_admin", "kafka_go_admin"])
def test_a_topic_from_creation_to_deletion(cluster, go, program):
    topic = fresh("topic")

    def admin(action):
        return run(go(program), cluster.controller().address, topic, action).stdout

    admin("create")
    assert [len(replicas) for replicas in cluster.assignment(topic)] == [3, 3]
    assert cluster.znode(f"/config/topics/{topic}")["config"] == {"retention.ms": "9000"}
    wait_until(lambda: admin("describe") == "2 partitions of 3 replicas\n", "the description")
    if program == "sarama_admin":
        admin("alter")
        assert len(cluster.assignment(topic)) == 3
        assert cluster.znode(f"/config/topics/{topic}")["config"] == {"retention.ms": "7000"}
    admin("delete")
    wait_until(lambda: not cluster.zk.exists(f"/brokers/topics/{topic}"), "the deletion")


@pytest.mark.parametrize("codec", ["none", "gzip"])
@pytest.mark.parametrize("version", ["0.8.2", "0.9", "0.10.0", "0.10.1", "0.11.0", "2.1.0"])
def test_kafka_python(cluster, version, codec):
    assert_round_trip(cluster, [DEBIAN_PYTHON, HERE / "kafka_python.py"], version, codec)
