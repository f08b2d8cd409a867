"""`zurau demo`, used as its own output says."""

import re
import signal
import socket
from pathlib import Path

import pytest

from harness import ZURAU, free_port, run, wait_until, zurau
from harness.classroom import Demo


def alive(pid):
    try:
        return "(zombie)" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture
def demo(tmp_path):
    process = Demo(tmp_path / "demo.log")
    yield process
    process.kill()


def test_the_suggested_commands_kill_the_controller_and_lose_nothing(demo):
    demo.start("--port", 0)
    assert len(demo.children) == 4
    brokers = re.findall(r"^broker \d: pid (\d+)", demo.log(), re.MULTILINE)
    assert len({int(pid) for pid in brokers} & set(demo.children)) == 3
    zookeeper = demo.wait_for_log(r"^zookeeper\.connect=(.+)")[1]
    victim = demo.wait_for_log(r"^broker (\d): .*the controller")[1]
    create, produce, kill, consume, restart = demo.suggestions

    for command in (create, produce, kill):
        demo.beside("sh", "-c", command)
    assert sorted(run("sh", "-c", consume).stdout.split()) == list("12345")
    assert zurau("topics", "--zookeeper", zookeeper, "--list").stdout.split()[-1] == "orders"
    demo.wait_for_log(
        rf"(?s)Broker {victim}'s process has ended.*Broker {victim} is gone.*"
        rf"is the controller, in epoch 2.*orders-\d passes from broker {victim}"
    )
    demo.beside("sh", "-c", restart)
    demo.wait_for_log(rf"(?s)Broker {victim} has registered.*orders-\d has ISR \d,\d,\d")

    demo.signal(signal.SIGINT)
    assert demo.wait() == 0
    assert not any(map(alive, demo.children))
    assert not demo.directory.exists()


def test_faults_are_ordered_from_another_terminal(demo, zookeeper, tmp_path):
    def order(*words):
        return demo.beside(ZURAU, "demo", *words, check=False)

    assert "No demo of yours is running" in order("kill", 2).stderr
    directory = tmp_path / ("long" * 30)
    demo.start("--port", 0, "--dir", directory, "--zookeeper", f"{zookeeper.address}/faults")
    away = r"Broker 2 is gone.*Broker 2 has registered.*"
    for times, (fault, cure) in enumerate(
        [("freeze", "thaw"), ("cut-zookeeper", "heal"), ("stop", "start")], 1
    ):
        assert order(fault, 2).stdout.startswith("Broker 2 was")
        demo.wait_for_log(f"(?s){away * (times - 1)}Broker 2 is gone")
        assert order(cure, 2, "--dir", directory).returncode == 0
        demo.wait_for_log(f"(?s){away * times}")

    refusals = {("kill", 9): "no broker 9", ("start", 1): "already", ("thaw", 1): "not frozen"}
    for words, reason in refusals.items():
        refused = order(*words)
        assert (refused.returncode, reason in refused.stderr) == (1, True)

    other = Demo(tmp_path / "other.log")
    try:
        other.start("--port", 0, "--brokers", 1, "--zookeeper", f"{zookeeper.address}/other")
        assert "Several demos are running" in order("kill", 1).stderr
        assert all(map(alive, other.children))
    finally:
        other.kill()


def test_a_directory_carries_a_cluster_over_a_stop_and_over_a_kill(demo, tmp_path):
    arguments = ["--port", 0, "--brokers", 2, "--dir", tmp_path / "课堂 demo"]
    demo.start(*arguments)
    demo.kcat("-P", "-t", "notes", stdin="first\n")
    assert "Another demo" in zurau("demo", *arguments, check=False).stderr
    demo.stop()
    assert (
        "raise --brokers"
        in zurau("demo", *arguments[4:], "--port=0", "--brokers=1", check=False).stderr
    )

    demo.start(*arguments)
    demo.kcat("-P", "-t", "notes", stdin="second\n")
    demo.kill()
    wait_until(lambda: not any(map(alive, demo.children)), "the children to die with the demo")

    demo.start(*arguments)
    assert demo.kcat("-C", "-t", "notes", "-c", 2).split() == ["first", "second"]


def test_one_broker_on_a_given_port_and_zookeeper_serves_groups_and_transactions(demo, zookeeper):
    port, connect = free_port(), f"{zookeeper.address}/demo"
    demo.start("--brokers", 1, "--port", port, "--zookeeper", connect)
    assert (demo.bootstrap, len(demo.children)) == (f"127.0.0.1:{port}", 1)
    demo.kcat("-P", "-t", "notes", "-X", "transactional.id=writer", stdin="only\n")
    assert demo.kcat("-G", "readers", "-o", "beginning", "-c", 1, "notes") == "only\n"
    demo.stop()


def test_a_demo_does_not_join_another_cluster(demo, new_cluster):
    cluster = new_cluster(size=1)
    cluster[1].stop()
    flags = ["--port", 0, "--brokers", 1, "--zookeeper", cluster.zookeeper_connect]
    demo.spawn([ZURAU, "demo", *flags], {"TMPDIR": str(demo.log_file.parent)})
    assert demo.wait_for_log("already holds a cluster|Ctrl-C stops")[0] == "already holds a cluster"
    assert demo.wait() == 1
    assert not cluster.registered()


def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", port := free_port())):
        result = zurau("demo", "--port", port, "--dir", tmp_path, check=False)
    assert result.returncode == 1
    assert f"port {port}" in result.stderr


@pytest.mark.parametrize(("variable", "named"), [("ZOOKEEPER_HOME", "ZooKeeper"), ("PATH", "java")])
def test_what_is_not_installed_is_named(tmp_path, variable, named):
    command = [ZURAU, "demo", "--port", 0, "--dir", tmp_path]
    result = run("env", f"{variable}={tmp_path}", *command, check=False)
    assert result.returncode == 1
    assert named in result.stderr
