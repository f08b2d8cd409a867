"""What the administration tools do with bad input, and what they do beyond Kafka's."""

import json
import socket
from pathlib import Path

import pytest
from confluent_kafka import Producer

from harness import ZURAU, Cluster, Error, Relay, batch, free_port, wait_until, zurau


@pytest.fixture(scope="module")
def cluster(new_module_cluster) -> Cluster:
    """Broker 1 has two log directories."""
    cluster = new_module_cluster(start=False)
    cluster[1].settings["log.dirs"] = f"{cluster[1].log_dir},{cluster[1].directory / '第二'}"
    cluster.start()
    return cluster


def refusal(result) -> str:
    assert result.returncode == 1, result.stdout
    [sentence] = result.stderr.splitlines()
    return sentence


def plan_file(directory: Path, *entries: dict) -> Path:
    file = directory / "plan.json"
    file.write_text(json.dumps({"version": 1, "partitions": entries}))
    return file


def fill(cluster: Cluster, topic: str, records: int, size: int = 1) -> None:
    with cluster.leader(topic).wire() as wire:
        for _ in range(records):
            assert wire.produce(topic, batch([b"x" * size])).error_code == Error.NONE


def test_an_address_where_nothing_listens_is_named():
    address = f"127.0.0.1:{free_port()}"
    assert address in refusal(zurau("topics", "--bootstrap-server", address, "--list", check=False))


def test_a_wrong_chroot_is_named(cluster: Cluster):
    connect = f"{cluster.zookeeper.address}/elsewhere"
    assert "/elsewhere" in refusal(zurau("topics", "--zookeeper", connect, "--list", check=False))


def test_a_silent_address_is_given_up_on_or_passed_over(cluster: Cluster, tmp_path: Path):
    impatient = tmp_path / "client.properties"
    impatient.write_text("request.timeout.ms=200\n")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        alone = ["--bootstrap-server", address, "--command-config", impatient]

        assert f"{address}: no answer within 200 ms" in refusal(
            zurau("status", *alone, check=False)
        )
        zurau("topics", "--bootstrap-server", f"{address},{cluster[1].address}", "--list")


def test_a_wrong_advertised_address_is_named_with_its_setting(new_cluster):
    cluster = new_cluster(size=1, controller=1)
    second = cluster.add_broker()
    # The address must work at first, or the broker would not register.
    with Relay(second.port) as relay:
        wrong = relay.address
        second.settings["advertised.listeners"] = f"PLAINTEXT://{wrong}"
        second.start()
    first = ["--bootstrap-server", cluster[1].address]
    wait_until(lambda: wrong in zurau("status", *first, check=False).stdout, "broker 2 to be known")

    for tool in ["log-dirs", "--describe"], ["broker-api-versions"]:
        sentence = refusal(zurau(*tool, *first, check=False))
        assert all(part in sentence for part in ("broker 2", wrong, "advertised.listeners"))
    assert "advertised.listeners" in zurau("status", *first, check=False).stdout


def test_a_client_file_that_asks_for_kerberos_is_refused(cluster: Cluster, tmp_path: Path):
    file = tmp_path / "client.properties"
    file.write_bytes(b"\xef\xbb\xbfsecurity.protocol = SASL_PLAINTEXT \r\n")
    result = cluster.tool("topics", "--list", "--command-config", file, check=False)
    assert "but not GSSAPI" in refusal(result)


@pytest.mark.parametrize("route", ["--bootstrap-server", "--zookeeper"])
def test_each_change_to_a_topic_shows_in_the_next_command(cluster: Cluster, route: str):
    name = f"orders{route}"
    address = cluster.zookeeper_connect if route == "--zookeeper" else cluster.bootstrap

    def topics(*arguments: object):
        return zurau("topics", route, address, "--topic", name, *arguments).stdout

    def replicas() -> list[list[int]]:
        described = json.loads(topics("--describe", "--output", "json"))
        return [it["replicas"] for it in described[0]["partitions"]]

    topics("--create", "--replica-assignment", "1:2")
    assert replicas() == [[1, 2]]
    topics("--alter", "--partitions", 2, "--replica-assignment", "1:2,3:1")
    assert replicas() == [[1, 2], [3, 1]]
    misspelt = zurau("explain", name[:-1], route, address, check=False)
    assert f"did you mean '{name}'" in refusal(misspelt)
    topics("--delete")
    wait_until(lambda: json.loads(topics("--list", "--output", "json")) == [], "the deletion")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--delete", "--topic", "topic)|(x"], "not a regular expression: unopened group"),
        (["--alter", "--topic", "T", "--config", "flush.ms=1", "--partitions", "1"], "already has"),
        (["--alter", "--topic", "T", "--delete-config", "flush.mss"], "flush.mss"),
    ],
)
def test_a_refused_topics_command_changes_nothing(cluster: Cluster, arguments, named: str):
    topic = cluster.create_topic()
    arguments = [topic if word == "T" else word for word in arguments]

    assert named in refusal(cluster.zookeeper_tool("topics", *arguments, check=False))
    assert cluster.znode(f"/config/topics/{topic}")["config"] == {}
    assert not cluster.zk.exists(f"/admin/delete_topics/{topic}")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"partitions": [', "line 1"),
        ('{"partitions": []}', "no partitions"),
        (
            '{"version": 2, "partitions": [{"topic": "T", "partition": 0, "offset": 1}]}',
            "version 2",
        ),
        (
            '{"partitions": [{"topic": "T", "partition": 0, "offset": 1}, {"topic": "T"}]}',
            "Entry 2",
        ),
        ('{"partitions": [{"topic": "T", "partition": 0, "offset": "1"}]}', "Entry 1"),
        ('{"partitions": [{"topic": "T", "partition": 0, "offset": -7}]}', "-7 for T-0"),
        (
            '{"partitions": [{"topic": "T", "partition": 0, "offset": 4}]}',
            "T-0 (the offset is past",
        ),
        ('{"partitions": [{"topic": "T", "partition": 5, "offset": 1}]}', "T-5 (there is no such"),
        (
            '{"partitions": [{"topic": "nosuch", "partition": 0, "offset": 1}]}',
            "nosuch-0 (there is",
        ),
    ],
)
def test_a_bad_offset_file_deletes_nothing(cluster: Cluster, tmp_path: Path, text: str, named: str):
    topic = cluster.create_topic(replicas=1)
    fill(cluster, topic, 3)
    file = tmp_path / "offset.json"
    file.write_text(text.replace('"T"', f'"{topic}"'))

    result = cluster.tool("delete-records", "--offset-json-file", file, check=False)
    assert named.replace("T-", f"{topic}-") in refusal(result)
    assert len(cluster.read(topic)) == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_offset_file_saved_on_windows_works(cluster: Cluster, tmp_path: Path, encoding: str):
    topic = cluster.create_topic()
    fill(cluster, topic, 3)
    file = tmp_path / "offset.json"
    entries = {"partitions": [{"topic": topic, "partition": 0, "offset": 2}]}
    file.write_text(json.dumps(entries, indent=1), encoding=encoding, newline="\r\n")

    assert "low_watermark: 2" in cluster.tool("delete-records", "--offset-json-file", file).stdout
    found = cluster.tool("get-offsets", "--topic", topic, "--time", -2, "--output", "json").stdout
    assert json.loads(found) == [{"topic": topic, "partition": 0, "offset": 2}]


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ({"partition": 1, "replicas": [9]}, "-1 on broker 9"),
        ({"partition": 7, "replicas": [2]}, "-7, which does not exist"),
        ({"partition": 1, "replicas": [2, 2]}, "-1 on broker 2 twice"),
        ({"partition": 0, "replicas": [3]}, "-0 twice"),
        ({"partition": 1, "replicas": []}, "-1 no replicas"),
        ({"partition": 1, "replicas": [2], "log_dirs": []}, "log_dirs"),
        ({"partition": 1, "replicas": [2], "Log_Dirs": ["/数据"]}, "-1 in /数据"),
        ({"partition": 1, "replicas": [2], "log_dirs": ["/nowhere"]}, "-1 in /nowhere"),
    ],
)
@pytest.mark.parametrize("route", ["tool", "zookeeper_tool"])
def test_a_plan_with_one_bad_entry_is_refused_whole(cluster, tmp_path, entry, named, route):
    topic = cluster.create_topic(assignment=[[1], [1]])
    good = {"topic": topic, "partition": 0, "replicas": [2]}
    plan = ["--reassignment-json-file", plan_file(tmp_path, good, {"topic": topic} | entry)]

    result = getattr(cluster, route)(
        "reassign-partitions", "--execute", *plan, "--throttle", 1, check=False
    )
    assert named in refusal(result)
    assert not cluster.zk.exists("/admin/reassign_partitions")
    assert cluster.assignment(topic) == [[1], [1]]
    assert cluster.znode(f"/config/topics/{topic}")["config"] == {}


def test_a_generated_plan_runs_to_its_end_and_its_throttle_goes(cluster: Cluster, tmp_path: Path):
    topic = cluster.create_topic(assignment=[[1], [1]])
    fill(cluster, topic, 20, size=10_000)
    topics, plan = tmp_path / "topics.json", tmp_path / "plan.json"
    topics.write_text(json.dumps({"topics": [{"topic": topic}]}))
    generate = ["--generate", "--topics-to-move-json-file", topics, "--broker-list", "2,3"]
    plan.write_text(
        cluster.zookeeper_tool("reassign-partitions", *generate).stdout.splitlines()[-1]
    )

    execute = ["--execute", "--reassignment-json-file", plan, "--throttle", 500_000, "--wait"]
    printed = cluster.zookeeper_tool("reassign-partitions", *execute).stdout

    assert printed.endswith(f"{topic}-1 completed successfully\nThrottle was removed.\n")
    assert sorted(cluster.assignment(topic)) == [[2], [3]]
    assert len(cluster.read(topic)) == 20
    for entity in ("brokers/1", "brokers/2", "brokers/3", f"topics/{topic}"):
        assert cluster.znode(f"/config/{entity}")["config"] == {}


def test_a_plan_can_name_the_log_directory(cluster: Cluster, tmp_path: Path):
    topic = cluster.create_topic(assignment=[[2]])
    fill(cluster, topic, 5)

    # First as a new replica, then as a move within the broker.
    for directory in reversed(cluster[1].log_dirs):
        entry = {"topic": topic, "partition": 0, "replicas": [1], "log_dirs": [str(directory)]}
        plan = ["--reassignment-json-file", plan_file(tmp_path, entry)]
        printed = cluster.zookeeper_tool("reassign-partitions", "--execute", *plan, "--wait").stdout

        assert f"Reassignment of replica {topic}-0-1 completed successfully" in printed
        assert (directory / f"{topic}-0").is_dir()
        assert len(cluster.read(topic)) == 5


@pytest.mark.parametrize(
    ("kind", "added", "named"),
    [
        ("topics", "flush.ms=1,nope=1", "nope"),
        ("topics", "flush.ms", "flush.ms"),
        ("clients", "producer_byte_rate=fast", "fast"),
        ("clients", "SCRAM-SHA-256=[password=x]", "SCRAM-SHA-256"),
        ("users", "SCRAM-SHA-256=[iterations=5,password=hunter2]", "4096"),
        ("users", "SCRAM-SHA-256=hunter2", "password="),
        ("brokers", "log.cleaner.threads=2", "--bootstrap-server"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_is_stored(cluster: Cluster, kind, added, named):
    name = {"topics": cluster.create_topic(replicas=1), "brokers": 1}.get(kind, "somebody")
    before = cluster.znode(f"/config/{kind}/{name}")
    entity = ["--entity-type", kind, "--entity-name", name]

    result = cluster.zookeeper_tool(
        "configs", "--alter", *entity, "--add-config", added, check=False
    )
    assert named in refusal(result)
    assert "hunter2" not in result.stderr
    assert cluster.znode(f"/config/{kind}/{name}") == before


def test_names_pair_up_with_types_in_either_order(cluster: Cluster):
    client_first = ["--entity-type", "clients", "--entity-name", "a/b"]
    default_user = ["--entity-type", "users", "--entity-default"]
    quota = ["--add-config", "request_percentage=5"]
    cluster.zookeeper_tool("configs", "--alter", *client_first, *default_user, *quota)

    both = ["--entity-type", "users", "--entity-type", "clients"]
    assert cluster.zookeeper_tool("configs", "--describe", *both).stdout == (
        "Configs for default user-principal, client-id 'a/b' are request_percentage=5\n"
    )
    assert cluster.zk.exists("/config/users/<default>/clients/a%2Fb")


def test_the_zookeeper_shell_reads_znodes(cluster: Cluster):
    def shell(*arguments: str, stdin: str = "", check: bool = True):
        return zurau(
            "zookeeper-shell", cluster.zookeeper_connect, *arguments, stdin=stdin, check=check
        )

    cluster.zk.create("/drawn/a/x", "数据".encode(), makepath=True)
    cluster.zk.create("/drawn/b", ephemeral=True)
    owner = cluster.zk.exists("/drawn/b").ephemeralOwner

    assert shell(stdin="ls /brokers/ids\r\n\nget /drawn/a/x\n").stdout == "[1, 2, 3]\n数据\n"
    assert f"ephemeralOwner = {owner:#x}\n" in shell("stat", "/drawn/b").stdout
    assert shell("ls", "-R", "/drawn/a").stdout == "/drawn/a\n/drawn/a/x\n"
    assert shell("tree", "/drawn").stdout == "/drawn\n├── a\n│   └── x  数据\n└── b (ephemeral)\n"
    assert json.loads(shell("--output", "json", "ls", "/drawn").stdout) == ["a", "b"]
    assert refusal(shell("get", "/nosuch", check=False)) == "Node does not exist: /nosuch"


def test_status_and_explain_give_each_troubles_cause_and_way_out(new_cluster, background):
    cluster = new_cluster(controller=1, settings={"min.insync.replicas": 2})
    cluster.create_topic("wide", assignment=[[3, 2, 1]])
    cluster.create_topic("narrow", assignment=[[1, 3]])
    cluster.create_topic("stale", assignment=[[3, 2]])
    fill(cluster, "wide", 4)
    healthy = cluster.zookeeper_tool("status").stdout
    assert healthy.startswith("Controller: broker 1, epoch 1\n")
    assert f"Broker 3: {cluster[3].address}, leads 2 of its 3 replicas\n" in healthy
    [wide] = json.loads(cluster.tool("explain", "wide", 0, "--output", "json").stdout)
    assert wide["next_leader"] == {"broker": 2, "unclean": False}
    assert [it["log_end_offset"] for it in wide["replicas"]] == [4, 4, 4]
    assert (wide["log_start_offset"], wide["high_watermark"], wide["trouble"]) == (0, 4, None)

    background.spawn([ZURAU, "status", "--bootstrap-server", cluster[1].address, "--watch"])
    background.wait_for_log("The cluster is healthy")
    cluster[2].crash()
    cluster.wait_for_isr("stale", [3])
    cluster[3].crash()
    background.wait_for_log("Offline.*: stale-0")
    background.kill()
    cluster[2].start()
    cluster.wait_for_isr("wide", [1, 2])

    result = cluster.zookeeper_tool("status", "--output", "json", check=False)
    assert refusal(result) == "The cluster is unhealthy"
    status = json.loads(result.stdout)
    troubles = {it["partitions"][0]["topic"]: it for it in status["troubled_partitions"]}
    assert {topic: it["condition"] for topic, it in troubles.items()} == {
        "stale": "offline",
        "narrow": "under_min_isr",
        "wide": "under_replicated",
    }
    assert all("broker 3 is down" in it["cause"] for it in troubles.values())
    assert "offsets.topic.replication.factor" in status["problems"][0]
    explained = cluster.zookeeper_tool("explain", "stale").stdout
    assert "stale-0: no leader" in explained
    assert "Next leader:         nobody" in explained

    # The way out is a command that works.
    _, tool, *arguments = troubles["stale"]["way_out"].split("`")[1].split()
    cluster.tool(tool, *arguments)
    assert cluster.leader("stale").id == 2


def test_status_through_zookeeper_needs_no_broker(new_cluster):
    cluster = new_cluster(size=1)
    topic = cluster.create_topic()
    cluster[1].crash()

    printed = cluster.zookeeper_tool("status", check=False).stdout
    assert "Controller: none\n" in printed
    assert "No broker is running." in printed
    assert f"{topic}-0\n  Cause:   no in-sync replica is left: broker 1 is down" in printed


@pytest.mark.parametrize("http", [False, True])
def test_explain_shows_open_transactions(new_cluster, http: bool):
    listener = f"127.0.0.1:{free_port()}" if http else None
    cluster = new_cluster(size=1, settings={"zurau.http.listener": listener})
    topic = cluster.create_topic()
    fill(cluster, topic, 2)
    for name in ("first", "second"):
        producer = Producer({"bootstrap.servers": cluster.bootstrap, "transactional.id": name})
        producer.init_transactions()
        producer.begin_transaction()
        producer.produce(topic, b"undecided")
        assert producer.flush() == 0

    [found] = json.loads(cluster.zookeeper_tool("explain", topic, "--output", "json").stdout)
    assert (found["last_stable_offset"], found["high_watermark"]) == (2, 4)
    open_transactions = found["open_transactions"]
    assert [it["first_offset"] for it in open_transactions] == ([2, 3] if http else [2])
    assert all((it["producer_id"] is not None) == http for it in open_transactions)
