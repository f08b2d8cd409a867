"""`configs` with the flags and the output of Kafka 3.9."""

import json

import pytest

from harness import Cluster, fresh


@pytest.fixture(scope="module")
def cluster(new_module_cluster) -> Cluster:
    return new_module_cluster(size=2)


@pytest.fixture
def configs(cluster: Cluster):
    def lines(command: str, *more: object) -> list[str]:
        return cluster.tool("configs", *command.split(), *more).stdout.splitlines()

    return lines


def test_a_topics_settings(cluster: Cluster, configs):
    topic = cluster.create_topic()
    entity = f"--entity-type topics --entity-name {topic}"
    added = "--add-config cleanup.policy=[compact,delete],flush.ms=5"
    assert configs(f"--alter {entity} {added}") == [f"Completed updating config for topic {topic}."]
    configs(f"--alter --topic {topic} --delete-config flush.ms")

    own = (
        "  cleanup.policy=compact,delete sensitive=false synonyms={DYNAMIC_TOPIC_CONFIG:"
        "cleanup.policy=compact,delete, DEFAULT_CONFIG:log.cleanup.policy=delete}"
    )
    described = [f"Dynamic configs for topic {topic} are:", own]
    assert configs(f"--describe {entity}") == described
    assert "\n".join(described) in "\n".join(configs("--describe --entity-type topics"))
    everything = configs(f"--describe --topic {topic} --all")
    assert everything[:2] == [f"All configs for topic {topic} are:", own]
    assert "  retention.ms=604800000 sensitive=false synonyms={}" in everything
    [as_json] = json.loads(configs(f"--describe --topic {topic} --output json")[0])
    assert (as_json["entity"], len(as_json["configs"])) == (f"topics/{topic}", 1)


def test_settings_from_a_file_as_people_save_it(cluster: Cluster, configs, tmp_path):
    topic, file = cluster.create_topic(config={"flush.ms": 5}), tmp_path / "topic.properties"
    file.write_bytes(b"\xef\xbb\xbfcleanup.policy = compact,delete\r\n\r\n# x\r\nsegment.ms=9000")
    configs(f"--alter --topic {topic} --delete-config flush.ms --add-config-file", file)
    stored = cluster.znode(f"/config/topics/{topic}")["config"]
    assert stored == {"cleanup.policy": "compact,delete", "segment.ms": "9000"}


def test_brackets_in_a_file_are_part_of_the_value(cluster: Cluster, tmp_path):
    topic, file = cluster.create_topic(), tmp_path / "topic.properties"
    file.write_text("retention.ms=[9000]")
    alter = ["--alter", "--topic", topic, "--add-config-file", file]
    done = cluster.tool("configs", *alter, check=False)
    assert done.returncode == 1 and "[9000]" in done.stderr
    assert cluster.znode(f"/config/topics/{topic}")["config"] == {}


def test_brokers_and_their_loggers(configs):
    assert configs("--alter --broker 2 --add-config log.cleaner.threads=2") == [
        "Completed updating config for broker 2."
    ]
    assert configs("--alter --broker-defaults --add-config max.connections=999") == [
        "Completed updating default config for brokers in the cluster."
    ]
    assert [it.split(" sensitive")[0] for it in configs("--describe --entity-type brokers")] == [
        "Dynamic configs for broker 1 are:",
        "Dynamic configs for broker 2 are:",
        "  log.cleaner.threads=2",
        "Default configs for brokers in the cluster are:",
        "  max.connections=999",
    ]
    everything = configs("--describe --entity-type brokers --entity-name 1 --all")
    assert everything[0] == "All configs for broker 1 are:"
    assert "  ssl.key.password=null sensitive=true synonyms={}" in everything

    assert configs("--alter --broker-logger 1 --add-config zurau.log=WARN") == [
        "Completed updating config for broker-logger 1."
    ]
    loggers = configs("--describe --broker-logger 1")
    assert loggers[0] == "Dynamic configs for broker-logger 1 are:"
    assert "  zurau.log=WARN sensitive=false synonyms={}" in loggers


def test_quotas_of_users_clients_and_addresses(cluster: Cluster, configs):
    pair = "--entity-type users --entity-name ann --entity-type clients --entity-default"
    added = "--add-config producer_byte_rate=10485760,consumer_byte_rate=2e7,request_percentage=200"
    assert configs(f"--alter {pair} {added}") == ["Completed updating config for user ann."]
    assert configs("--describe --entity-type users --entity-type clients") == [
        "Quota configs for user-principal 'ann', the default client-id are "
        "consumer_byte_rate=2.0E7, producer_byte_rate=1.048576E7, request_percentage=200.0"
    ]
    assert configs("--describe --user ann") == []
    configs("--alter --client-defaults --user ann --delete-config request_percentage")
    assert cluster.znode("/config/users/ann/clients/<default>")["config"] == {
        "producer_byte_rate": "10485760",
        "consumer_byte_rate": "20000000",
    }

    assert configs("--alter --ip-defaults --add-config connection_creation_rate=9000") == [
        "Completed updating default config for ips in the cluster."
    ]
    configs("--alter --ip 2001:db8::1 --add-config connection_creation_rate=5")
    assert configs("--describe --entity-type ips") == [
        "Quota configs for the default ip are connection_creation_rate=9000.0",
        "Quota configs for ip '2001:db8::1' are connection_creation_rate=5.0",
    ]


@pytest.mark.parametrize(
    ("command", "saying"),
    [
        ("--describe --topic {topic}x", "{topic}'"),
        ("--alter --topic {topic} --delete-config flush.ms", "Invalid config(s): flush.ms"),
        ("--alter --topic {topic} --add-config flush.ms=1,nope=1", "nope"),
        ("--alter --topic {topic} --add-config-file /dev/null", "holds no setting"),
        ("--alter --topic {topic} --add-config-file {topic}", "Cannot read {topic}"),
        ("--alter --client c --delete-config producer_byte_rate", "Invalid config(s)"),
        ("--alter --client c --add-config producer_byte_rate=fast", "must be a number"),
        ("--alter --client c --add-config connection_creation_rate=1", "not among the quotas"),
        ("--alter --client c --add-config SCRAM-SHA-256=[password=hunter2]", "Only a user"),
        ("--alter --user u --add-config SCRAM-SHA-1=[password=hunter2]", "SCRAM-SHA-1"),
        ("--alter --user u --add-config SCRAM-SHA-256=[password=hunter2],a=1", "two commands"),
        ("--alter --user= --add-config producer_byte_rate=1", "--user"),
        ("--alter --ip somewhere --add-config connection_creation_rate=1", "not an IP address"),
        ("--alter --entity-type users --add-config producer_byte_rate=1", "--entity-name"),
        ("--describe --user u --entity-type clients", "cannot be used with"),
        ("--describe --user u --ip-defaults", "users and clients may be given together"),
        ("--describe", "needs --entity-type"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(cluster: Cluster, command, saying):
    topic = cluster.create_topic(fresh("orders"), replicas=1)
    before = sorted(cluster.zk.get_children("/config/changes"))
    done = cluster.tool("configs", *command.format(topic=topic).split(), check=False)
    [sentence] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert saying.format(topic=topic) in sentence and "hunter2" not in sentence
    assert sorted(cluster.zk.get_children("/config/changes")) == before
