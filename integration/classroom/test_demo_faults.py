"""The demo's ensemble, slow links, emptied disks and added brokers, ordered from a terminal."""

import re
import socket
import time
from pathlib import Path

import pytest

from harness import ZURAU, run, wait_until, zurau
from harness.classroom import Demo


@pytest.fixture
def demo(tmp_path):
    process = Demo(tmp_path / "demo.log")
    yield process
    process.kill()


def order(demo, *words):
    return demo.beside(ZURAU, "demo", *words, "--dir", demo.directory).stdout.strip()


def refusal(demo, *words):
    result = demo.beside(ZURAU, "demo", *words, "--dir", demo.directory, check=False)
    assert result.returncode == 1, result.stdout
    return result.stderr


def topics(demo, *flags):
    return zurau("topics", "--bootstrap-server", demo.bootstrap, *flags).stdout


def mode(server):
    """What a ZooKeeper server itself says that it is."""
    host, port = server.split(":")
    try:
        with socket.create_connection((host, int(port))) as connection:
            connection.sendall(b"srvr")
            found = re.search(r"^Mode: (\w+)", connection.makefile().read(), re.MULTILINE)
    except ConnectionRefusedError:
        return "down"
    return found[1] if found else "looking"


def listening_hosts(pid):
    """The local addresses of a process's listening sockets, as the kernel spells them."""
    links = run("ls", "-l", f"/proc/{pid}/fd", check=False).stdout
    tables = [Path("/proc/net/tcp"), Path("/proc/net/tcp6")]
    rows = [row.split() for table in tables if table.exists() for row in table.open()]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"[{row[9]}]" in links]


def test_an_ensemble_survives_its_leader_and_returns_after_losing_its_quorum(demo, tmp_path):
    flags = ["--port", 0, "--brokers", 1, "--dir", tmp_path / "cluster"]
    demo.start(*flags, "--ensemble")
    servers = demo.wait_for_log(r"^zookeeper\.connect=(.+)")[1].split(",")

    def modes():
        return [mode(server) for server in servers]

    assert sorted(modes()) == ["follower", "follower", "leader"]
    hosts = [host for pid in demo.children for host in listening_hosts(pid)]
    assert len(hosts) >= 3 + 3 + 1
    assert set(hosts) <= {"0100007F", "0000000000000000FFFF00000100007F"}
    demo.kcat("-P", "-t", "notes", stdin="before\n")
    assert "running already" in refusal(demo, "start-zookeeper")

    first = modes().index("leader") + 1
    assert order(demo, "kill-zookeeper-leader") == f"ZooKeeper server {first} was killed"
    second = int(demo.wait_for_log(r"Server (\d) leads ZooKeeper")[1])
    assert (modes()[first - 1], modes()[second - 1]) == ("down", "leader")

    assert order(demo, "kill-zookeeper-quorum").endswith(f"{6 - first - second} was killed")
    demo.wait_for_log("ZooKeeper has no quorum: 1 of 3 servers run")
    assert sorted(modes()) == ["down", "down", "looking"]
    assert "no quorum" in refusal(demo, "kill-zookeeper-leader")
    demo.kcat("-P", "-t", "notes", stdin="without\n")

    assert re.fullmatch(r"ZooKeeper servers \d,\d were started", order(demo, "start-zookeeper"))
    demo.wait_for_log(r"(?s)no quorum.*Server \d leads ZooKeeper")
    assert demo.kcat("-C", "-t", "notes", "-c", 2).split() == ["before", "without"]
    demo.stop()
    assert modes() == ["down"] * 3
    assert "add --ensemble" in zurau("demo", *flags, check=False).stderr


def test_a_slow_link_delays_each_message_and_healing_frees_those_on_their_way(demo, zookeeper):
    demo.start("--port", 0, "--brokers", 2, "--zookeeper", f"{zookeeper.address}/slow")
    topics(demo, "--create", "--topic", "notes", "--replica-assignment", "1:2")
    demo.kcat("-P", "-t", "notes", "-X", "acks=all", stdin="quick\n")

    assert "delay of 300 ms" in order(demo, "slow-peers", 2)
    began = time.monotonic()
    demo.kcat("-P", "-t", "notes", "-X", "acks=all", stdin="slow\n")
    # The record travels to the follower, and its next fetch travels back.
    assert time.monotonic() - began >= 0.6

    order(demo, "slow-zookeeper", 2, "--delay-ms", 60000)
    demo.wait_for_log("Broker 2 is gone")
    order(demo, "heal", 2)
    demo.wait_for_log(r"(?s)Broker 2 is gone.*Broker 2 has registered.*notes-0 has ISR \d,\d")

    for words, reason in {
        ("slow-peers", 2, "--delay-ms", 0): "from 1 to 60000",
        ("kill", 2, "--delay-ms", 5): "kill takes no delay",
        ("kill",): "kill needs a broker",
        ("add-broker", 3): "add-broker takes no broker",
        ("kill-zookeeper-quorum",): "leaves it alone",
    }.items():
        assert reason in refusal(demo, *words)


def test_an_added_broker_holds_replicas_and_an_emptied_one_copies_its_logs_again(
    demo, zookeeper, tmp_path
):
    demo.start("--port", 0, "--brokers", 1, "--zookeeper", f"{zookeeper.address}/disk")
    assert order(demo, "add-broker") == "Broker 2 was added"
    wait_until(lambda: "2 brokers" in demo.kcat("-L"), "broker 1 to hear of broker 2")
    topics(demo, "--create", "--topic", "notes", "--replica-assignment", "1:2")
    demo.kcat("-P", "-t", "notes", "-X", "acks=all", stdin="kept\n")
    data = demo.directory / "broker-2/data"
    segment = data / f"notes-0/{0:020}.log"
    assert "kill or stop it first" in refusal(demo, "empty-disk", 2)
    order(demo, "stop", 2)

    elsewhere = data.rename(tmp_path / "elsewhere")
    data.symlink_to(elsewhere)
    assert "leads out of the demo's directory" in refusal(demo, "empty-disk", 2)
    assert b"kept" in segment.read_bytes()
    data.unlink()
    elsewhere.rename(data)

    (outside := tmp_path / "outside").mkdir()
    (outside / "mine").touch()
    (data / "link").symlink_to(outside)
    assert order(demo, "empty-disk", 2) == "Broker 2's disk was emptied"
    assert not data.exists()
    assert (outside / "mine").exists()

    order(demo, "start", 2)
    wait_until(lambda: segment.exists() and b"kept" in segment.read_bytes(), "the log to be copied")
