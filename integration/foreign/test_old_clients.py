"""Each client, told that the broker is an old Kafka, writes, reads and commits."""

from pathlib import Path

import pytest

from harness import CODECS, run

HERE = Path(__file__).parent
DEBIAN_PYTHON = "/usr/bin/python3"


@pytest.fixture(scope="module")
def sarama(tmp_path_factory):
    program = tmp_path_factory.mktemp("sarama") / "sarama"
    debian_libraries = ["GO111MODULE=off", "GOPATH=/usr/share/gocode"]
    run("env", *debian_libraries, "go", "build", "-o", program, HERE / "sarama.go", timeout=280)
    return program


def assert_round_trip(cluster, client, *arguments):
    topic = cluster.create_topic()
    printed = run(*client, cluster.bootstrap, topic, *arguments).stdout
    assert printed.splitlines() == [f"{n} value-{n}" for n in range(3)]
    group = cluster.tool("consumer-groups", "--describe", "--group", topic).stdout
    assert f"{topic} {topic} 0 3 3 0" in " ".join(group.split())


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4"])
@pytest.mark.parametrize("version", ["0.10.2.0", "0.11.0.0", "1.1.0", "2.2.0"])
def test_sarama(cluster, sarama, version, codec):
    assert_round_trip(cluster, [sarama], version, CODECS.index(codec))


@pytest.mark.parametrize("codec", ["none", "gzip"])
@pytest.mark.parametrize("version", ["0.8.2", "0.9", "0.10.0", "0.10.1", "0.11.0", "2.1.0"])
def test_kafka_python(cluster, version, codec):
    assert_round_trip(cluster, [DEBIAN_PYTHON, HERE / "kafka_python.py"], version, codec)
