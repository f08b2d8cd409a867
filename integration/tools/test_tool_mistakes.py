"""An ordinary mistake with an administration tool destroys nothing and leaks nothing."""

import json
import os
import subprocess

import pytest

from harness import PATIENCE, ZURAU, Error, fresh, wait_until, zurau
from harness.access import AUTHORIZER, DENY, Acl
from harness.coordinators import Group

INTERNAL = ["__consumer_offsets", "__transaction_state"]


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    """One broker, with both internal topics."""
    settings = {"authorizer.class.name": AUTHORIZER, "super.users": "User:ANONYMOUS"}
    cluster = new_module_cluster(size=1, settings=settings)
    topic, transactional = cluster.create_topic(), "--producer-property=transactional.id=t"
    cluster.tool("console-producer", "--topic", topic, transactional, stdin="a\n")
    Group(cluster).coordinator()
    return cluster


@pytest.fixture(params=["tool", "zookeeper_tool"])
def tool(request, cluster):
    """Runs a tool through the brokers, or through ZooKeeper."""
    return getattr(cluster, request.param)


def is_kept(cluster, topic):
    marked = cluster.zk.exists(f"/admin/delete_topics/{topic}")
    return not marked and cluster.zk.exists(f"/brokers/topics/{topic}") is not None


def test_a_topics_name_means_that_topic_alone(cluster, tool):
    prod = fresh("prod")
    meant, similar = (cluster.create_topic(f"{prod}{it}orders") for it in ".-")

    tool("topics", "--alter", "--topic", meant, "--partitions", 2)
    assert [len(cluster.assignment(it)) for it in (meant, similar)] == [2, 1]
    tool("topics", "--delete", "--topic", meant)
    wait_until(lambda: meant not in tool("topics", "--list").stdout, "the deletion")
    again = tool("topics", "--delete", "--topic", meant, check=False)
    assert again.returncode == 1 and "does not exist" in again.stderr
    assert is_kept(cluster, similar)


def test_names_in_a_list_are_literal_and_patterns_still_match(cluster):
    for name in ("a.b", "a-b", "ab", "c.d", "c-d"):
        cluster.create_topic(name)
    for given, meant in {
        "a.b, c.d": "a.b c.d",
        "a.b|c.d": "a.b c.d",
        "a.b,c.*": "a.b c-d c.d",
        "a.?b": "a-b a.b ab",
        "(x|a.b|y)": "a-b a.b",
        "(a, c)[.][bd]": "a.b c.d",
        r"a\.b": "a.b",
        "a b": "",
    }.items():
        assert cluster.tool("topics", "--list", "--topic", given).stdout.split() == meant.split()


@pytest.mark.parametrize("internal", INTERNAL)
def test_no_tool_and_no_client_deletes_or_grows_an_internal_topic(cluster, internal):
    other, before = cluster.create_topic(), cluster.assignment(internal)
    for tool in (cluster.tool, cluster.zookeeper_tool):
        refused = tool("topics", "--delete", "--topic", f"{other},{internal}", check=False)
        assert refused.returncode == 1 and f"{internal} is internal" in refused.stderr

    with cluster.controller().wire() as wire:
        growth = {"name": internal, "count": len(before) + 1, "assignments": None}
        [grown] = wire.call("CreatePartitions", 1, topics=[growth], timeout_ms=0).results
        [deleted] = wire.call("DeleteTopics", 5, topic_names=[internal], timeout_ms=0).responses
    assert f"{internal} is internal" in deleted.error_message
    assert grown.error_code == deleted.error_code == Error.INVALID_TOPIC
    assert is_kept(cluster, other) and is_kept(cluster, internal)
    assert cluster.assignment(internal) == before


def test_a_pattern_does_not_change_the_settings_of_an_internal_topic(new_cluster):
    cluster = new_cluster(size=1)
    ordinary, internal = cluster.create_topic(), "__consumer_offsets"
    Group(cluster).coordinator()
    alter = ["topics", "--alter", "--config", "retention.ms=1000", "--topic"]

    def retentions():
        stored = (cluster.znode(f"/config/topics/{it}")["config"] for it in (ordinary, internal))
        return [config.get("retention.ms") for config in stored]

    refused = cluster.zookeeper_tool(*alter, ".*", check=False)
    assert refused.returncode == 1 and f"{internal} is internal" in refused.stderr
    assert retentions() == [None, None]
    cluster.zookeeper_tool(*alter, ".*", "--exclude-internal")
    assert retentions() == ["1000", None]
    cluster.zookeeper_tool(*alter, internal)
    assert retentions() == ["1000", "1000"]


def test_no_tool_prints_a_credential(cluster):
    ann = ["--entity-type", "users", "--entity-name", "ann"]
    added = "SCRAM-SHA-256=[iterations=8192,password=x],producer_byte_rate=5"
    cluster.zookeeper_tool("configs", "--alter", *ann, "--add-config", added)
    stored = cluster.znode("/config/users/ann")["config"]["SCRAM-SHA-256"]
    secrets = [field.split("=", 1)[1] for field in stored.split(",")[:3]] + ["encrypted"]
    password = {"listener.name.x.ssl.key.password": "encrypted"}
    cluster.zk.create("/config/brokers/9", json.dumps({"version": 1, "config": password}).encode())

    assert cluster.zookeeper_tool("configs", "--describe", *ann).stdout == (
        "Configs for user-principal 'ann' are SCRAM-SHA-256=iterations=8192,producer_byte_rate=5\n"
    )
    describe = ["configs", "--zookeeper", cluster.zookeeper_connect, "--describe", "--entity-type"]
    for output in ("--output=text", "--output=json"):
        shell = ["zookeeper-shell", output, cluster.zookeeper.address]
        for command, shown in [
            ([*describe, "users", output], "iterations=8192"),
            ([*describe, "brokers", output], "[hidden]"),
            ([*shell, "get", f"{cluster.chroot}/config/users/ann"], "iterations=8192"),
            ([*shell, "tree", f"{cluster.chroot}/config"], "[hidden]"),
        ]:
            printed = zurau(*command).stdout
            assert shown in printed and not any(it in printed for it in secrets), command


def test_the_brokers_user_and_its_rights_are_added_before_the_chroot_exists(new_cluster):
    login = 'x.ScramLoginModule required username="broker" password="secret";'
    settings = {
        "security.inter.broker.protocol": "SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "SCRAM-SHA-256",
        "sasl.mechanism.inter.broker.protocol": "SCRAM-SHA-256",
        "listener.name.sasl_plaintext.scram-sha-256.sasl.jaas.config": login,
    }
    cluster = new_cluster(size=1, settings=settings, start=False)
    cluster[1].settings["listeners"] = f"SASL_PLAINTEXT://{cluster[1].address}"
    user = ["configs", "--alter", "--entity-type", "users", "--entity-name", "broker"]
    for change, cause in [
        ("--add-config=SCRAM-SHA-256=[password=]", "empty"),
        ("--add-config=SCRAM-SHA-256=[password=x,iterations=8192]", "in this order"),
        ("--delete-config=SCRAM-SHA-256", "check the chroot"),
    ]:
        assert cause in cluster.zookeeper_tool(*user, change, check=False).stderr
        assert not cluster.zk.exists("/")

    added = cluster.zookeeper_tool(*user, "--add-config=SCRAM-SHA-256=[password=secret]")
    assert f"Created the chroot {cluster.chroot}" in added.stderr
    cluster[1].start()
    client = cluster.directory / "client.properties"
    client.write_text(
        f"security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-256\nsasl.jaas.config={login}"
    )
    cluster.tool("topics", "--create", "--topic", "first", "--command-config", client)

    elsewhere = f"zookeeper.connect={cluster.zookeeper_connect}/elsewhere"
    acl = ["acls", "--authorizer-properties", elsewhere, "--add", "--cluster"]
    assert "check the chroot" in zurau(*acl, "--deny-principal=User:eve", check=False).stderr
    assert "Created the chroot" in zurau(*acl, "--allow-principal=User:broker").stderr
    assert cluster.znode("/elsewhere/kafka-acl/Cluster/kafka-cluster")["acls"]


def test_an_acl_gets_only_a_host_that_can_match(cluster):
    denial = ["--topic", "guarded", "--deny-principal", "User:eve", "--deny-host"]
    for host in ("eve.example", "192.0.2.0/24"):
        refused = cluster.tool("acls", "--add", *denial, host, check=False)
        assert refused.returncode == 1 and host in refused.stderr
    assert not cluster.znode("/kafka-acl/Topic/guarded")

    cluster.tool("acls", "--add", *denial, "::1")
    [entry] = cluster.znode("/kafka-acl/Topic/guarded")["acls"]
    assert entry["host"] == "0:0:0:0:0:0:0:1"
    cluster.tool("acls", "--remove", "--force", *denial, "::1")
    assert not cluster.znode("/kafka-acl/Topic/guarded")


def test_a_broker_refuses_an_acl_whose_host_cannot_match(cluster):
    hosts = ["eve.example", "192.0.2.0/24", "::1", "0:0:0:0:0:0:0:1"]
    denials = [Acl("Read", "Topic", "denied", permission=DENY, host=it).creation() for it in hosts]
    with cluster[1].wire() as wire:
        results = wire.call("CreateAcls", 1, creations=denials).results
    assert [it.error_code for it in results] == [Error.INVALID_REQUEST] * 3 + [Error.NONE]
    assert f"write it as {hosts[3]}" in results[2].error_message
    assert [it["host"] for it in cluster.znode("/kafka-acl/Topic/denied")["acls"]] == hosts[3:]


@pytest.mark.parametrize("action", ["--verify", "--execute"])
def test_a_plan_with_a_mistyped_topic_names_it(cluster, tool, tmp_path, action):
    topic, plan = cluster.create_topic(), tmp_path / "plan.json"
    entry = {"topic": topic[:-1], "partition": 0, "replicas": [1]}
    plan.write_text(json.dumps({"partitions": [entry]}))
    flags = [action, "--reassignment-json-file", plan]
    done = tool("reassign-partitions", *flags, check=False)
    assert done.returncode == 1
    assert done.stderr == f"Topic '{topic[:-1]}' does not exist; did you mean '{topic}'?\n"


def exit_code_unread(*arguments, stdin=b""):
    """Runs a tool as after `2>&1 | head`, once `head` has ended."""
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    with open(writing_end, "wb") as pipe:
        words = [ZURAU, *map(str, arguments)]
        done = subprocess.run(words, input=stdin, stdout=pipe, stderr=pipe, timeout=PATIENCE)
    return done.returncode


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("topics --lst", 1),
        ("topics --help", 0),
        ("completions bash", 0),
        ("topics B --describe", 0),
        ("topics B --describe --topic missing", 1),
        ("status B --watch", 0),
        ("get-offsets B --topic T --partitions 0,7", 1),
        ("console-producer B --topic T --producer-property unheard.of=1", 0),
        ("console-consumer B --topic T --from-beginning", 0),
        ("consumer-groups B --reset-offsets --group g --topic T --to-offset 99", 0),
        ("consumer-groups B --reset-offsets --group none --all-topics --to-latest --export", 1),
        ("dump-log --files DAMAGED", 1),
    ],
)
def test_closed_pipes_leave_the_exit_code_as_it_is(cluster, tmp_path, command, code):
    topic, damaged = cluster.create_topic(), tmp_path / f"{0:020}.log"
    cluster.write(topic, [b"one"])
    damaged.write_bytes(cluster[1].stored_bytes(topic) + b"torn")
    places = {"B": f"--bootstrap-server={cluster.bootstrap}", "T": topic, "DAMAGED": damaged}
    assert exit_code_unread(*(places.get(word, word) for word in command.split())) == code


def test_every_tool_ends_with_1_on_a_mistake_that_nobody_reads():
    tools = zurau("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    tools = {line.split()[0] for line in tools.splitlines() if line[2] != " "}
    assert {"topics", "server", "console"} <= tools
    assert {exit_code_unread(tool, "--no-such-flag") for tool in tools} == {1}
