"""Broker settings from `KAFKA_*` variables."""

import re

VARIABLES = [
    "KAFKA_NUM_PARTITIONS=7",
    "KAFKA_BROKER_RACK=机架 a",
    "KAFKA_NUM_PARTITION=1",
    "KAFKA_HOME=/opt/kafka",
    "KAFKA_HEAP_OPTS=-Xmx1g",
    "KAFKA_OPTS=-Dsome=thing",
    "KAFKA_PORT=tcp://kafka:9092",
]


def start(cluster, *flags):
    """Gives the broker's rack, and how many partitions a topic gets by default."""
    cluster[1].launch(*flags, wrapper=["env", *VARIABLES])
    cluster[1].wait_until_serving()
    cluster.tool("console-producer", "--topic", "first-use", stdin="a\n")
    return cluster.znode("/brokers/ids/1")["rack"], len(cluster.assignment("first-use"))


def test_variables_lie_over_the_file_and_under_overrides(new_cluster):
    cluster = new_cluster(1, {"num.partitions": 2, "broker.rack": "file"}, start=False)
    assert start(cluster, "--from-environment", "--override", "num.partitions=3") == ("机架 a", 3)
    assert re.findall(r"Unknown broker config name: (\S+)", cluster[1].log()) == ["num.partition"]


def test_without_the_flag_variables_mean_nothing(new_cluster):
    cluster = new_cluster(1, {"num.partitions": 2, "broker.rack": "file"}, start=False)
    assert start(cluster) == ("file", 2)
    assert "Unknown" not in cluster[1].log()


def test_a_bad_value_ends_the_start_with_the_name_of_its_setting(new_cluster):
    broker = new_cluster(1, start=False)[1]
    broker.launch("--from-environment", wrapper=["env", "KAFKA_NUM_PARTITIONS=many"])
    assert broker.wait() == 1
    assert "Invalid value many for configuration num.partitions" in broker.log()
