"""Every command of docs/operations.md runs as it is written, and mends the trouble of its section.

Only addresses and paths differ. `ssh` is a stand-in that has the test start or restart a process.
"""

import re
import shutil
import socket
import ssl
from collections import Counter

import pytest

from harness import ZURAU, Error, Load, Process, free_port, wait_until, zurau
from harness.certificates import Authority
from harness.coordinators import STATE_TOPIC, Group, stable, started_producer
from harness.process import ROOT

SSH = """#!/bin/sh
echo "$@" > request.new && mv request.new request
while [ -e request ]; do sleep 0.05; done
"""
TESTED = set()


def sections():
    """The `sh` blocks under each heading."""
    text = (ROOT / "docs/operations.md").read_text()
    parts = re.split(r"^#+ (.+)\n", text, flags=re.MULTILINE)[1:]
    blocks = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return {heading: blocks.findall(body) for heading, body in zip(parts[::2], parts[1::2])}


def follows(heading):
    """Gives a test the section as `runbook`, all of whose blocks it must run."""
    TESTED.add(heading)
    return pytest.mark.parametrize("heading", [heading], ids=[""])


class Runbook:
    def __init__(self, heading, home):
        self.left, self.home, self.shells = sections()[heading], home, []
        self.replacements = {"/etc/zurau": home, "/tmp/zurau-4": home / "zurau-4"}
        self.remote, self.before_stop = [], None
        (home / "zurau").symlink_to(ZURAU)
        (home / "ssh").write_text(SSH)
        (home / "ssh").chmod(0o755)

    def start(self, cluster, prefix=""):
        """Starts the section's next block."""
        replacements = self.replacements | {"localhost:9092": cluster[1].address}
        pattern = "|".join(map(re.escape, replacements))
        script = re.sub(pattern, lambda it: str(replacements[it[0]]), self.left.pop(0))
        shell = Process(self.home / f"{len(self.shells)}.log")
        self.shells.append(shell)
        script = f'PATH="$PWD:$PATH"\n{prefix}{script}'
        shell.spawn(["env", "-C", self.home, "bash", "-e", "-c", script])
        return shell

    def __call__(self, cluster):
        """Runs the section's next block, which must succeed, and gives what it printed."""
        shell = self.start(cluster)

        def has_ended():
            self._serve_ssh(cluster)
            return not shell.running

        wait_until(has_ended, "the commands to end", timeout=200)
        assert shell.wait() == 0, shell.log()
        return shell.log()

    def _serve_ssh(self, cluster):
        request = self.home / "request"
        if not request.exists():
            return
        asked = re.fullmatch(
            r"(\w+)-(\d) sudo systemctl (start|restart) (\w+)\n", request.read_text()
        )
        machine, number, action, service = asked.groups()
        assert (machine, service) in [("broker", "zurau"), ("zookeeper", "zookeeper")]
        if service == "zookeeper":
            cluster.zookeeper.start()
        else:
            if action == "restart":
                self.before_stop(int(number))
                cluster[int(number)].stop()
            # As with systemd, the command returns before the broker serves.
            cluster[int(number)].launch()
        self.remote.append(f"{action} {number}")
        request.unlink()


@pytest.fixture
def runbook(heading, tmp_path):
    runbook = Runbook(heading, tmp_path)
    yield runbook
    for shell in runbook.shells:
        shell.kill()
    assert not runbook.left


def stored(cluster, entity):
    return cluster.znode(f"/config/{entity}")["config"]


def status(cluster):
    return cluster.tool("status", check=False)


def wait_for_status(cluster, words):
    wait_until(lambda: words in status(cluster).stdout, f"status to say {words!r}")


def counts(cluster):
    return Counter(broker for ids in cluster.assignment("orders") for broker in ids)


def test_every_section_with_commands_has_a_test():
    assert {heading for heading, blocks in sections().items() if blocks} == TESTED


def test_every_alert_leads_to_a_section_that_names_it():
    page = (ROOT / "docs/operations.md").read_text()
    parts = re.split(r"^### (.+)\n", page, flags=re.MULTILINE)[1:]
    bodies = {it.lower().replace(" ", "-"): body for it, body in zip(parts[::2], parts[1::2])}
    rules = (ROOT / "config/prometheus/alerts.yml").read_text().split("- alert: ")[1:]
    linked = [
        (it.split()[0], link) for it in rules for link in re.findall(r"operations.md#(\S+)", it)
    ]
    assert len(linked) > 8
    assert [(alert, link) for alert, link in linked if alert not in bodies.get(link, "")] == []


@follows("Operations")
def test_the_first_look(runbook, cluster):
    assert "The cluster is healthy" in runbook(cluster)


@follows("A broker is down")
def test_a_broker_is_down(runbook, new_cluster):
    cluster = new_cluster(3, {"offsets.topic.replication.factor": 2}, controller=1)
    cluster.create_topic("orders", assignment=[[3, 1], [2, 3]])
    cluster.write("orders", [b"kept"])
    cluster[3].crash()
    wait_for_status(cluster, "broker 3 is down")
    runbook(cluster)
    cluster[3].wait_until_serving()
    wait_for_status(cluster, "The cluster is healthy")

    cluster[3].crash()
    wait_for_status(cluster, "broker 3 is down")
    runbook(cluster)
    assert status(cluster).returncode == 0 and counts(cluster) == {1: 2, 2: 2}
    assert cluster.values("orders") == [b"kept"]


@follows("After a lost disk or a power cut")
def test_a_lost_disk(runbook, new_cluster):
    cluster = new_cluster(3, controller=1)
    cluster.create_topic("orders", assignment=[[2, 3]])
    cluster.write("orders", [b"lost"])
    cluster[3].stop()
    cluster.wait_for_isr("orders", [2])
    cluster[2].crash()
    cluster[2].empty_disks()
    cluster[2].start()
    wait_for_status(cluster, "may have lost records")
    runbook(cluster)
    cluster.write("orders", [b"new"])
    assert cluster.values("orders") == [b"new"]


@follows("ZooKeeper has lost its quorum")
def test_zookeeper_is_down(runbook, private_zookeeper, new_cluster):
    cluster = new_cluster(1, zookeeper=private_zookeeper)
    private_zookeeper.kill()
    wait_for_status(cluster, "ZooKeeper")
    runbook(cluster)
    wait_for_status(cluster, "The cluster is healthy")
    cluster.create_topic("orders")


@follows("A follower is slow")
def test_a_slow_follower(runbook, new_cluster):
    cluster = new_cluster(2, {"replica.fetch.max.bytes": 1000}, controller=1)
    throttled = {"follower.replication.throttled.replicas": "*"}
    cluster.create_topic("orders", assignment=[[1, 2]], config=throttled)
    rate = "follower.replication.throttled.rate=10"
    cluster.tool("configs", "--alter", "--broker", 2, "--add-config", rate)
    cluster[2].stop()
    for _ in range(4):
        cluster.write("orders", [b"x" * 100_000])
    cluster.start()
    wait_for_status(cluster, "broker 2 has not caught up with the leader")
    assert rate in runbook(cluster)
    cluster.assert_replicas_identical("orders")


@follows("A topic has too few replicas")
def test_too_few_replicas(runbook, new_cluster):
    cluster = new_cluster(3, {"min.insync.replicas": 2})
    cluster.create_topic("orders", assignment=[[1]])
    assert (
        "there is only one replica" in cluster.tool("can-stop", "--broker", 1, check=False).stdout
    )
    runbook(cluster)
    cluster.write("orders", [b"taken with acks=all"])
    cluster.tool("can-stop", "--broker", 1, "--wait", 30)


@follows("A disk is filling")
def test_a_filling_disk(runbook, new_cluster):
    cluster = new_cluster(1)
    cluster.create_topic("orders")
    assert '"partition":"orders-0"' in runbook(cluster)
    assert stored(cluster, "topics/orders") == {"retention.bytes": str(2**30)}


@follows("The load is uneven")
def test_an_uneven_load(runbook, new_cluster):
    cluster = new_cluster(3)
    cluster.create_topic("orders", assignment=[[1, 2]] * 6)
    runbook(cluster)
    assert counts(cluster) == {1: 4, 2: 4, 3: 4}


@follows("A rebalance does not end")
def test_a_rebalance_that_does_not_end(runbook, new_cluster):
    cluster = new_cluster(2, {"replica.fetch.max.bytes": 1000})

    def stall(topic):
        cluster.create_topic(topic, assignment=[[1], [1]])
        for partition in [0, 1] * 4:
            cluster.write(topic, [b"x" * 100_000], partition)
        slowly = ["--execute", "--throttle", 10, "--stall-timeout", 1]
        stalled = cluster.tool("rebalance", *slowly, check=False)
        assert "have come no nearer to their end" in stalled.stderr

    stall("orders")
    runbook(cluster)
    assert counts(cluster) == {1: 1, 2: 1}
    stall("audit")
    runbook(cluster)
    assert cluster.assignment("audit") == [[1], [1]] and stored(cluster, "brokers/1") == {}


@follows("A client floods a broker")
def test_a_flooding_client(runbook, cluster):
    runbook(cluster)
    assert float(stored(cluster, "clients/loader")["producer_byte_rate"]) == 10_000_000


@follows("A consumer group is stuck")
def test_a_stuck_group(runbook, new_cluster):
    cluster = new_cluster(1)
    cluster.create_topic("orders")
    cluster.write("orders", [b"read", b"poison", b"next"])
    assert Group(cluster, "billing").commit("orders", 1) == Error.NONE
    assert re.search(r"^billing +orders +0 +1 +3 +2 ", runbook(cluster), re.MULTILINE)
    runbook(cluster)
    consume = ["--topic", "orders", "--group", "billing", "--max-messages", 1]
    assert cluster.tool("console-consumer", *consume).stdout == "next\n"


@follows("A transaction hangs")
def test_a_hanging_transaction(runbook, new_cluster):
    cluster = new_cluster(1)
    cluster.create_topic("orders")
    cluster.write("orders", [b"plain"] * 42)
    producer = started_producer(cluster)
    producer.add("orders")
    assert producer.produce("orders", b"undecided") == Error.NONE
    cluster[1].stop()
    for folder in cluster[1].log_dir.glob(f"{STATE_TOPIC}-*"):
        shutil.rmtree(folder)
    cluster.start()
    cluster.leader("orders")
    assert re.search(r"^orders\s.*\s42\s", runbook(cluster), re.MULTILINE)
    assert stable(cluster, "orders") == (44, 44, [42])


@follows("A certificate is expiring")
def test_an_expiring_certificate(runbook, new_cluster, tmp_path):
    authority, port = Authority(tmp_path), free_port()
    shutil.copy(authority.issue("old").pem(), tmp_path / "keystore.pem")
    shutil.copy(authority.issue("new", days=365).pem(), tmp_path / "new-keystore.pem")
    cluster = new_cluster(1, start=False)
    cluster[1].settings |= {
        "listeners": f"PLAINTEXT://{cluster[1].address},SSL://127.0.0.1:{port}",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": tmp_path / "keystore.pem",
    }
    cluster.start()

    def served():
        context = ssl.create_default_context(cafile=authority.certificate)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        connection = socket.create_connection(("127.0.0.1", port))
        with context.wrap_socket(connection, server_hostname="127.0.0.1") as tls:
            return tls.getpeercert()["subject"][-1][0][1]

    assert served() == "old"
    runbook(cluster)
    wait_until(lambda: served() == "new", "the new certificate")


@follows("A new secret is not taken")
def test_a_setting_that_overrides_the_file(runbook, cluster):
    cluster.tool("configs", "--alter", "--broker", 1, "--add-config", "max.connections=5000")
    assert "max.connections=5000" in runbook(cluster)


@follows("Logins fail")
def test_failing_logins(runbook, new_cluster, tmp_path):
    cluster, address = new_cluster(1, start=False), f"127.0.0.1:{free_port()}"
    cluster[1].settings |= {
        "listeners": f"PLAINTEXT://{cluster[1].address},SASL_PLAINTEXT://{address}",
        "sasl.enabled.mechanisms": "SCRAM-SHA-256",
    }
    cluster.start()
    login = tmp_path / "alice.properties"
    login.write_text(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-256\n"
        "sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required "
        'username="alice" password="a-new-one";\n'
    )

    def logs_in():
        server = ["--bootstrap-server", address, "--command-config", login]
        return zurau("topics", *server, "--list", check=False).returncode == 0

    assert not logs_in()
    runbook(cluster)
    wait_until(logs_in, "the new password")


@follows("A rolling restart")
def test_a_rolling_restart_passes_a_topic_with_one_replica(runbook, new_cluster):
    settings = {"min.insync.replicas": 2, "auto.leader.rebalance.enable": False}
    cluster = new_cluster(3, settings, controller=3)
    cluster.create_topic("orders", partitions=3)
    cluster.create_topic("lone", assignment=[[2]])

    def check_stop(broker):
        for partition in range(3):
            assert set(cluster.state("orders", partition).isr) >= {1, 2, 3} - {broker}

    runbook.before_stop = check_stop
    with Load(cluster.bootstrap, "orders", 3) as load:
        load.wait_for_progress()
        printed = runbook(cluster)
        load.wait_for_progress()
    assert runbook.remote == ["restart 1", "restart 2", "restart 3"]
    assert all(len(cluster.state("orders", it).isr) == 3 for it in range(3))
    assert printed.count("Would be offline: lone-0\n") == 1
    load.assert_nothing_lost()
    cluster.assert_replicas_identical("orders")

    wait_until(lambda: "Under-replicated" not in status(cluster).stdout, "the ISRs")
    runbook(cluster)
    assert {cluster.state("orders", it).leader for it in range(3)} == {1, 2, 3}


@follows("Adding and removing a broker")
def test_adding_and_removing_a_broker(runbook, new_cluster, tmp_path):
    listeners = {
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,PEERS:PLAINTEXT",
        "inter.broker.listener.name": "PEERS",
    }
    cluster = new_cluster(3, listeners, start=False)
    for broker in cluster.brokers.values():
        broker.settings["listeners"] += ",PEERS://127.0.0.1:0"
    cluster.start()
    cluster.create_topic("orders", partitions=4)
    cluster.write("orders", [b"kept"])
    (tmp_path / "config").mkdir()
    shipped = (ROOT / "config/server.properties").read_text()
    (tmp_path / "config/server.properties").write_text(
        re.sub(
            r"(?m)^zookeeper.connect=.*", f"zookeeper.connect={cluster.zookeeper_connect}", shipped
        )
    )
    runbook.replacements["9095"] = free_port()

    runbook.start(cluster, prefix="exec ").wait_for_log("serving as broker")
    wait_for_status(cluster, "Broker 4:")
    runbook(cluster)
    assert counts(cluster) == {1: 3, 2: 3, 3: 3, 4: 3}
    runbook(cluster)
    assert counts(cluster) == {1: 4, 2: 4, 3: 4} and cluster.values("orders") == [b"kept"]


@follows("The log")
def test_the_log(runbook, new_cluster):
    cluster = new_cluster(1)
    runbook(cluster)
    cluster.create_topic()
    cluster[1].wait_for_log("TRACE.*CreateTopics")
