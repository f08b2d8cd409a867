"""The console's server: who may ask what, and what it makes of a cluster."""

import re

import pytest

from harness import Record, batch, wait_until, zurau
from harness.classroom import Console

CHANGES = ["create", "grow", "delete", "elect"]


@pytest.fixture
def start(tmp_path):
    process = Console(tmp_path / "console.log")

    def start(cluster, *flags):
        connect = cluster.zookeeper_connect
        process.start("console", "--zookeeper", connect, "--listen", "127.0.0.1:0", *flags)
        return process

    yield start
    process.kill()


@pytest.fixture
def console(start, cluster):
    console = start(cluster)
    wait_until(lambda: len(console.pushed("vitals")["brokers"]) == 3, "the console to look")
    return console


def topic_seen_by(console, cluster, **layout):
    topic = cluster.create_topic(**layout)

    def led():
        partitions = console.pushed("layout")["topics"].get(topic, {}).values()
        return partitions and all(each["leader"] for each in partitions)

    wait_until(led, "the console to see the topic")
    return topic


def test_another_address_than_the_loopback_needs_a_password(cluster, tmp_path):
    command = ["console", "--zookeeper", cluster.zookeeper_connect, "--listen", "0.0.0.0:0"]
    assert "needs a password" in zurau(*command, check=False).stderr
    (empty := tmp_path / "password").write_text(" \n")
    assert "its only line" in zurau(*command, "--password-file", empty, check=False).stderr


def test_nothing_is_told_or_changed_without_the_password(start, cluster, tmp_path):
    (file := tmp_path / "password").write_bytes("\ufeff 口令 one \r\n\r\n".encode())
    console = start(cluster, "--password-file", file)
    assert console.get("session") is None
    assert "token" not in console.log()
    assert console.request("/api/session", {"token": ""}).status == 401
    for path in ("/api/stream", "/api/znode?path=/controller", "/api/messages?topic=t"):
        assert console.request(path).status == 401
    assert console.request("/api/topic/delete", {"topic": "t"}).status == 401

    cookie = console.request("/api/session", {"password": "口令 one"}).getheader("Set-Cookie")
    assert "HttpOnly" in cookie
    assert "SameSite=Strict" in cookie
    token = cookie.split(";")[0]
    assert console.request("/api/stream", headers={"Cookie": token}).status == 200
    assert console.request("/api/stream", headers={"Cookie": token + "0"}).status == 401
    guesses = [console.request("/api/session", {"password": "no"}).status for _ in range(6)]
    assert guesses == [401] * 5 + [429]


def test_without_a_password_only_a_printed_link_lets_anybody_in_and_only_once(console, cluster):
    topic, console.headers = cluster.create_topic(), {}
    assert console.request("/api/topic/delete", {"topic": topic}).status == 401
    assert console.request("/api/stream").status == 401
    assert console.get("session") is None
    assert cluster.znode(f"/brokers/topics/{topic}")

    used, token = re.findall(r"token=(\w{32})$", console.log(), re.MULTILINE)
    # More wrong ones than passwords may be wrong, which must not lock the right one out.
    for wrong in [{"token": used}, {"token": ""}, {"password": ""}, {"password": token}] * 3:
        assert console.request("/api/session", wrong).status == 401
    cookie = console.request("/api/session", {"token": token}).getheader("Set-Cookie")
    assert console.request("/api/stream", headers={"Cookie": cookie.split(";")[0]}).status == 200
    assert console.request("/api/session", {"token": token}).status == 401


def test_other_hosts_and_origins_are_refused(start, cluster):
    console = start(cluster, "--allow-host", "kafka.test")
    statuses = {
        ("Host", "localhost:1"): 200,
        ("Host", "kafka.test"): 200,
        ("Host", "other.test"): 403,
        ("Host", "localhost.other.test"): 403,
        ("Origin", console.url): 200,
        ("Origin", "http://other.test"): 403,
        ("Origin", "http://127.0.0.1:1"): 403,
        ("Origin", "null"): 403,
    }
    asked = {it: console.request("/api/session", headers=dict([it])).status for it in statuses}
    assert asked == statuses
    assert "default-src 'self'" in console.request("/").getheader("Content-Security-Policy")


def test_a_get_changes_nothing_and_only_the_demo_has_faults(console, cluster):
    topic = topic_seen_by(console, cluster)
    for change in CHANGES:
        assert console.request(f"/api/topic/{change}?topic={topic}").status == 405
    as_form = {"Content-Type": "text/plain"}
    assert console.request("/api/topic/delete", {"topic": topic}, as_form).status == 415
    assert console.request("/api/messages?topic=unheard-of").status == 422
    assert console.request("/api/demo/fault", {"fault": "kill", "broker": 1}).status == 404
    assert cluster.znode(f"/brokers/topics/{topic}")
    assert not cluster.znode("/brokers/topics/unheard-of")


def test_a_read_only_console_refuses_every_change(start, cluster):
    console = start(cluster, "--read-only")
    for path in ["messages", "topic/settings", *(f"topic/{change}" for change in CHANGES)]:
        assert console.request(f"/api/{path}", {"topic": "t"}).status == 403
    assert console.pushed("layout") is not None


def test_a_topic_is_created_grown_configured_and_deleted(console, cluster):
    refused = console.request("/api/topic/create", {"topic": "a b", "partitions": 1, "replicas": 1})
    assert "illegal" in refused.read().decode()
    console.post("topic/create", topic="made", partitions=2, replicas=2, settings="flush.ms=7\r\n")
    console.post("topic/grow", topic="made", partitions=3)
    console.post("topic/settings", topic="made", name="retention.ms", value="9000000")
    assert [len(replicas) for replicas in cluster.assignment("made")] == [2, 2, 2]
    config = cluster.znode("/config/topics/made")["config"]
    assert config == {"flush.ms": "7", "retention.ms": "9000000"}
    console.post("topic/delete", topic="made")
    wait_until(lambda: "made" not in console.pushed("layout")["topics"], "the topic to go")


def test_messages_are_found_by_place_time_and_content(console, cluster):
    topic = topic_seen_by(console, cluster)
    values = [f"note {n}".encode() for n in range(250)] + [b"\xff\x00", b"x" * 100_000]
    with cluster.leader(topic).wire() as wire:
        records = [Record(value=it, timestamp=4 * 10**12 + n) for n, it in enumerate(values)]
        wire.produce(topic, batch(records))

    def found(**search):
        return [record for _, record in console.get("messages", topic=topic, **search)["messages"]]

    def offsets(**search):
        return [record["offset"] for record in found(**search)]

    assert offsets() == list(range(251, 151, -1))
    assert offsets(offset=20) == list(range(20, 120))
    assert console.get("messages", topic=topic, offset=20)["next"] == {"0": 120}
    assert offsets(time=4_000_000_000_248) == [248, 249, 250, 251]
    assert offsets(filter="NOTE 7") == [*range(79, 69, -1), 7]
    assert offsets(filter=".*") == []
    huge, binary = (record["value"] for record in found()[:2])
    assert (huge["cut"], huge["size"], len(huge["text"])) == (True, 100_000, 2048)
    assert (binary["hex"], binary["text"]) == (True, "ff 00")


def test_credentials_in_zookeeper_are_not_shown(console, cluster):
    cluster.zk.create("/config/users/ann", b'{"version":1,"config":{}}', makepath=True)
    assert console.get("znode", path="/config/users/ann")["data"] is None
    for roundabout in ("/config//users/ann", "/config/./users/ann", "/config/topics/../users/ann"):
        assert console.request(f"/api/znode?path={roundabout}").status == 422
    assert "brokerid" in console.get("znode", path="/controller")["data"]["text"]


def test_it_outlives_brokers_and_zookeeper_and_says_what_it_cannot_see(
    start, new_cluster, private_zookeeper
):
    cluster = new_cluster(1, zookeeper=private_zookeeper)
    console = start(cluster)
    topic = topic_seen_by(console, cluster)
    wait_until(lambda: console.pushed("vitals")["brokers"].get("1", {}).get("heard_ms"))
    cluster[1].kill()
    private_zookeeper.kill()

    wait_until(lambda: console.pushed("layout")["trouble"], "ZooKeeper to be missed")
    assert topic in console.pushed("layout")["topics"]
    assert wait_until(lambda: console.pushed("vitals")["brokers"]["1"]["trouble"])
    assert console.request("/").status == 200
    private_zookeeper.start()
    wait_until(lambda: not console.pushed("layout")["trouble"], "ZooKeeper to be seen again")
