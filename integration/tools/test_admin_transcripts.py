"""The administration tools print what Kafka's printed, on the clusters that those ran against."""

import re
from collections.abc import Callable
from pathlib import Path

import pytest

from harness import Cluster, Record, wait_until, zurau
from harness.transcript import Transcript, sorted_lines

Open = Callable[[str, Cluster], Transcript]

LEADERS_STAY = {"auto.leader.rebalance.enable": False}


def unordered(text: str) -> list[list[str]]:
    """Kafka leaves the order of topics, settings and partitions to hash tables."""
    separators = r"Configs: |are |partitions |, |,(?=[\w-]+[.\w]*\.\w+=|\w+_rate=|SCRAM)"
    return sorted(sorted(re.split(separators, line)) for line in text.splitlines())


def placed_anywhere(text: str) -> list[list[str]]:
    """Placement starts at a random broker, so only the number of replicas is compared."""
    brokers = r'(Leader: |Replicas: |Isr: |Proposed.*\n.*"replicas":\[)([\d,]+)'
    return unordered(re.sub(brokers, lambda it: it[1] + re.sub(r"\d", "N", it[2]), text))


@pytest.fixture
def transcript_of(kafka_fixtures: Path, tmp_path: Path) -> Open:
    def open_transcript(name: str, cluster: Cluster) -> Transcript:
        return Transcript(kafka_fixtures / f"cli/{name}.txt", cluster, tmp_path, unordered)

    return open_transcript


def wait_until_all_know(cluster: Cluster, topic: str, isr: set[int], partition: int = 0) -> None:
    def known(broker) -> bool:
        with broker.wire() as wire:
            partitions = wire.topic_metadata(topic).partitions
            live = wire.call("Metadata", 1, topics=[]).brokers
        [state] = [each for each in partitions if each.partition_index == partition]
        alive = {each.node_id for each in live}
        return (
            set(state.isr_nodes) == isr
            and alive == {each.id for each in cluster.running()}
            and state.leader_id in alive | {-1}
        )

    wait_until(lambda: all(map(known, cluster.running())), f"all to know the ISR of {topic}")


def wait_until_gone(cluster: Cluster, prefix: str) -> None:
    def gone() -> bool:
        return not any(it.startswith(prefix) for it in cluster.zk.get_children("/brokers/topics"))

    wait_until(gone, f"{prefix} to be deleted")


def write_ten_records_each(cluster: Cluster, topic: str) -> None:
    for partition in (0, 1):
        numbers = range(partition, 20, 2)
        records = [Record(b"m%d" % i, timestamp=1798214400000 + 60000 * i) for i in numbers]
        cluster.write(topic, records, partition)


def test_topics(new_cluster, transcript_of: Open):
    cluster = new_cluster(settings=LEADERS_STAY, controller=1)
    default = ["--entity-type", "brokers", "--entity-default"]
    cluster.tool("configs", "--alter", *default, "--add-config", "log.retention.ms=259200000")
    cluster.create_topic("conf", config={"cleanup.policy": "compact,delete"})
    cluster.create_topic("trimc", config={"cleanup.policy": "compact"})
    for name, partitions, replicas in [
        ("__consumer_offsets", 1, 3),
        ("console", 2, 3),
        ("demo", 2, 2),
        ("perf", 3, 3),
        ("trim", 2, 3),
    ]:
        cluster.create_topic(name, partitions, replicas)
    transcript = transcript_of("kafka-topics", cluster)

    transcript.normalise = placed_anywhere
    transcript.replay_until("--create --topic bs-topic ")
    wait_until_gone(cluster, "zk-topic")
    # Later releases take --if-not-exists and --if-exists with a bootstrap server.
    transcript.replay_until("--if-not-exists")
    transcript.replay(exit_code=0)
    transcript.replay_until("--describe --topic nosuch")
    transcript.replay("nosuch", exit_code=1)
    for _ in ("--alter", "--delete"):
        transcript.replay_until("--if-exists")
        transcript.replay(exit_code=0)
    transcript.replay_until("doomed")
    wait_until_gone(cluster, "bs-topic")

    cluster.create_topic("doomed", assignment=[[3]])
    cluster.create_topic("elect", assignment=[[3, 2], [3, 2]])
    cluster.create_topic("lonely", assignment=[[3]])
    cluster.create_topic("moving", assignment=[[1, 2]])
    cluster.create_topic("strict", assignment=[[2, 3]], config={"min.insync.replicas": 2})
    cluster[3].crash()
    for topic, isr in [("elect", {2}), ("strict", {2}), ("lonely", {3})]:
        wait_until_all_know(cluster, topic, isr)
    transcript.normalise = unordered
    transcript.replay_rest()


def test_configs(new_cluster, transcript_of: Open):
    cluster = new_cluster(size=1)
    cluster.create_topic("conf")
    transcript = transcript_of("kafka-configs", cluster)

    transcript.replay_until("--describe --entity-type topics --entity-name conf")
    transcript.replay()
    transcript.replay_until("--describe --entity-type topics --entity-name conf")
    # Kafka 2.4.1 reaches topics only through ZooKeeper.
    assert "cleanup.policy=compact,delete" in transcript.run(transcript.take("--bootstrap")).stdout
    transcript.replay_until("--describe --entity-type users")
    # Kafka prints the credentials themselves.
    step = transcript.steps[0]
    step.stdout = re.sub(r"(salt|stored_key|server_key)=[^,]+,", "", step.stdout)
    transcript.replay(normalise=unordered)
    transcript.assert_finished()

    bob = cluster.znode("/config/users/CN%3Dbob%2CO%3Dx%20y/clients/<default>")
    assert bob == {"version": 1, "config": {"request_percentage": "50"}}


def test_both_election_tools(new_cluster, transcript_of: Open):
    cluster = new_cluster(settings=LEADERS_STAY, controller=1)
    cluster.create_topic("elect", assignment=[[3, 2], [3, 2]])
    cluster.create_topic("lonely", assignment=[[3]])
    others = {"bigdata01": 0, "console": 1, "perf": 1, "__consumer_offsets": 1, "trim": 0}
    for topic, partition in others.items():
        cluster.create_topic(topic, assignment=[[1, 2]] * partition + [[3, 1]])
    cluster[3].crash()
    wait_until_all_know(cluster, "elect", {2})
    transcript = transcript_of("kafka-leader-election", cluster)

    transcript.normalise = lambda text: unordered(re.sub(r"(-\d: \w+): .*", r"\1", text))
    transcript.replay_until("Broker 3 is back")
    cluster[3].start()
    for topic, partition in [("elect", 0), ("elect", 1), *others.items()]:
        wait_until_all_know(cluster, topic, set(cluster.assignment(topic)[partition]), partition)
    transcript.replay()
    # Kafka forgets to name the partitions.
    again = transcript.replay(normalise=lambda text: text.replace("elect-0", ""))
    assert again.stdout == "Valid replica already elected for partitions elect-0\n"

    transcript_of("kafka-preferred-replica-election", cluster).replay_rest()
    wait_until(lambda: cluster.state("elect", 1).leader == 3, "the preferred leader")
    transcript.replay_rest()


def test_reassign_partitions(new_cluster, transcript_of: Open):
    cluster = new_cluster(controller=1)
    cluster.create_topic("moving", assignment=[[1, 2]])
    transcript = transcript_of("kafka-reassign-partitions", cluster)

    transcript.replay("--generate", normalise=placed_anywhere)
    cluster[3].crash()
    assert "moving-0 on broker 3" in transcript.replay("--execute", exit_code=1).stderr
    transcript.replay("--verify", exit_code=1)
    transcript.replay("--execute", exit_code=1)
    cluster[3].start()
    transcript.replay("--verify", exit_code=1)
    assert "moving-0 on broker 9" in transcript.replay("bad.json", exit_code=1).stderr
    assert cluster.znode("/config/topics/moving")["config"] == {}

    cluster = transcript.cluster = new_cluster(controller=1)
    cluster.create_topic("moving", assignment=[[3, 1]])
    cluster[2].freeze()
    transcript.replay("--throttle")
    transcript.replay("--verify")
    transcript.replay("--execute", exit_code=1)
    wait_until(lambda: cluster.assignment("moving") == [[1, 2, 3]], "the move to begin")
    transcript.replay("--describe")
    rates = {f"{side}.replication.throttled.rate": "1000000" for side in ("leader", "follower")}
    assert [cluster.znode(f"/config/brokers/{id}")["config"] for id in (1, 2, 3)] == [rates] * 3
    cluster[2].thaw()
    wait_until(lambda: not cluster.zk.exists("/admin/reassign_partitions"), "the move to end")
    transcript.replay_rest()
    for entity in ("brokers/1", "brokers/2", "brokers/3", "topics/moving"):
        assert cluster.znode(f"/config/{entity}")["config"] == {}


def test_delete_records_offsets_and_log_dirs(new_cluster, transcript_of: Open):
    cluster = new_cluster(settings={"log.retention.ms": -1})
    cluster.create_topic("demo", assignment=[[1, 2], [2, 3]])
    cluster.create_topic("trim", partitions=2)
    cluster.create_topic("trimc", config={"cleanup.policy": "compact"})
    write_ten_records_each(cluster, "demo")
    write_ten_records_each(cluster, "trim")

    deletions = transcript_of("kafka-delete-records", cluster)
    deletions.normalise = sorted_lines
    deletions.replay()
    refused = deletions.replay(exit_code=1).stderr
    assert "trim-1 (the offset is past the high watermark)" in refused
    assert "trimc-0 (its cleanup.policy does not include delete)" in refused
    assert "lists trim-0 twice" in deletions.replay().stderr
    deletions.assert_finished()

    offsets = transcript_of("GetOffsetShell", cluster)
    offsets.normalise = str
    offsets.replay_rest()

    log_dirs = transcript_of("kafka-log-dirs", cluster)
    log_dirs.normalise = lambda text: re.sub(r'"logDir":"[^"]+"', "", text)
    log_dirs.replay_rest()


def test_broker_api_versions_uses_kafkas_names(new_cluster, kafka_fixtures: Path):
    cluster = new_cluster(size=1, settings={"broker.rack": "a"})
    heading, *lines, end = cluster.tool("broker-api-versions").stdout.splitlines()

    assert (heading, end) == (f"{cluster[1].address} (id: 1 rack: a) -> (", ")")
    listed = [re.fullmatch(r"\t(\w+)\((\d+)\): (.*?),?", line).groups() for line in lines]
    names = {int(key): name for name, key, _ in listed}
    texts = {int(key): text for _, key, text in listed}
    _, *rows = (kafka_fixtures / "api-versions.tsv").read_text().splitlines()
    assert [names[key] for key in range(len(rows))] == [row.split()[1] for row in rows]
    assert (names[60], names[68]) == ("DescribeCluster", "ConsumerGroupHeartbeat")

    with cluster[1].wire() as wire:
        served = wire.call("ApiVersions", 0).api_keys
    for api in served:
        versions, usable = texts.pop(api.api_key).removesuffix("]").split(" [usable: ")
        assert versions == (f"0 to {api.max_version}" if api.max_version else "0")
        assert int(usable) <= api.max_version
    assert set(texts.values()) == {"UNSUPPORTED"}


def test_every_flag_of_kafkas_is_known(kafka_fixtures: Path):
    _, *rows = [row.split() for row in (kafka_fixtures / "cli/flags.tsv").read_text().splitlines()]
    assert rows
    for script, flag, takes_value in rows:
        tool = "get-offsets" if script == "GetOffsetShell" else script.removeprefix("kafka-")
        complaint = zurau(tool, flag, check=False).stderr
        assert "unexpected argument" not in complaint, (tool, complaint)
        assert ("A value is required" in complaint) == (takes_value == "yes"), (tool, flag)
