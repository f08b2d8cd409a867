"""Eight troubles, each brought about for real on a small cluster of its own.

Each is a context manager. It gives a `Trouble` once the trouble has begun, and keeps it going.
"""

import contextlib
import shutil
import struct
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
from confluent_kafka import Consumer, Producer

from chaos.lab import Ensemble
from harness import PATIENCE, Cluster, Error, batch, free_port, run, string, wait_until
from harness.certificates import Authority
from harness.coordinators import STATE_TOPIC, stable, started_producer
from harness.monitoring import HTTP, http_address


@dataclass
class Trouble:
    cluster: Cluster
    alert: str
    labels: dict
    """Those that tell the alert's reader where to look."""
    named: str
    """A regular expression for what the tool prints."""
    command: str | None = None
    """Some words that pick one of the printed commands."""
    prepare: Callable[[str], str] = lambda command: command
    """Does what the way out asks for besides, and fills in the command's capitals."""
    is_mended: Callable[[], bool] | None = None
    """By default, the tool must no longer name it."""
    tool: tuple = ("status", "--max-lag", 3)
    side_effects: tuple = ()
    """Other alerts that it may raise."""
    scraping: dict = field(default_factory=dict)

    def __post_init__(self):
        targets = [http_address(broker) for broker in self.cluster.running()]
        self.scraping["static_configs"] = [{"targets": targets}]


@contextlib.contextmanager
def flooding_client(new_cluster, directory):
    cluster = new_cluster(1, HTTP)
    ask_for_metadata = struct.pack(">hhi", 3, 1, 0) + string("loader") + struct.pack(">i", 0)
    burst, stopping = (struct.pack(">i", len(ask_for_metadata)) + ask_for_metadata) * 300, []

    def flood():
        with cluster[1].wire() as wire:
            while not stopping:
                began = time.monotonic()
                wire.socket.sendall(burst)
                for _ in range(300):
                    wire.receive_frame()
                # The pace leaves the machine to the other tests.
                time.sleep(max(0, began + 0.2 - time.monotonic()))

    thread = threading.Thread(target=flood, daemon=True)
    thread.start()
    try:
        yield Trouble(
            cluster,
            "ZurauClientFlooding",
            {"client_id": "loader"},
            r'Client "loader" of user "ANONYMOUS" floods broker 1: it makes \d+ requests a second',
            "request_percentage",
            tool=("top", "--count", 1),
        )
    finally:
        stopping.append(True)
        thread.join(PATIENCE)


@contextlib.contextmanager
def stuck_consumer(new_cluster, directory):
    cluster = new_cluster(1, HTTP | {"zurau.metrics.lag.interval.ms": 500})
    cluster.create_topic("orders")
    cluster.write("orders", [b"good"])
    settings = {"group.id": "bill's group", "auto.offset.reset": "earliest"}
    settings |= {"enable.auto.commit": False, "max.poll.interval.ms": 3_600_000}
    consumer = Consumer({"bootstrap.servers": cluster.bootstrap, **settings})
    consumer.subscribe(["orders"])
    consumer.commit(consumer.poll(PATIENCE), asynchronous=False)
    # It stays in its group, and never polls again.
    cluster.write("orders", [b"poison"] * 40)

    def stop_the_consumer(command):
        consumer.close()
        return command

    try:
        yield Trouble(
            cluster,
            "ZurauConsumerStuck",
            {"group": "bill's group", "topic": "orders"},
            'Group "bill\'s group" is 40 records behind in orders, and the oldest has waited for',
            "--reset-offsets",
            stop_the_consumer,
        )
    finally:
        consumer.close()


@contextlib.contextmanager
def hanging_transaction(new_cluster, directory):
    cluster = new_cluster(1, HTTP)
    cluster.create_topic("orders")
    cluster.write("orders", [b"plain"])
    producer = started_producer(cluster)
    producer.add("orders")
    assert producer.produce("orders", b"undecided") == Error.NONE
    cluster[1].stop()
    for folder in cluster[1].log_dir.glob(f"{STATE_TOPIC}-*"):
        shutil.rmtree(folder)
    cluster[1].settings["transaction.max.timeout.ms"] = 5000
    cluster.start()
    yield Trouble(
        cluster,
        "ZurauTransactionHanging",
        {"topic": "orders", "partition": "0"},
        "A transaction that no coordinator will end has been open in orders-0 for",
        "abort",
        is_mended=lambda: stable(cluster, "orders") == (3, 3, [1]),
    )


@contextlib.contextmanager
def filling_disk(new_cluster, directory):
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", directory]
    mounted = subprocess.run(mount, capture_output=True, text=True, check=False)
    if mounted.returncode != 0:
        pytest.skip(f"needs the right to mount a tmpfs: {mounted.stderr.strip()}")
    try:
        prompt = {"log.retention.check.interval.ms": 200, "log.segment.delete.delay.ms": 0}
        cluster = new_cluster(1, HTTP | prompt | {"log.dirs": directory})
        cluster.create_topic("orders", config={"segment.bytes": 1_000_000})
        while shutil.disk_usage(directory).free > 1_000_000:
            cluster.write("orders", [bytes(200_000)])
        named = f"The disk of {directory} on broker 1 is filling: .* are free, (9|1[01]) % of it"
        labels = {"directory": str(directory)}
        yield Trouble(cluster, "ZurauDiskFilling", labels, named, "retention.bytes")
    finally:
        run("umount", "--lazy", directory)


@contextlib.contextmanager
def slow_follower(new_cluster, directory):
    """A throttle that a reassignment left behind keeps a broker from catching up."""
    cluster = new_cluster(2, HTTP | {"replica.fetch.max.bytes": 10_000}, controller=1)
    throttled = {"follower.replication.throttled.replicas": "*"}
    cluster.create_topic("orders", assignment=[[1, 2]], config=throttled)
    entity = ["--entity-type", "brokers", "--entity-name", 2]
    throttle = ["--add-config", "follower.replication.throttled.rate=1000"]
    cluster.tool("configs", "--alter", *entity, *throttle)
    cluster[2].stop()
    with cluster[1].wire() as wire:
        for _ in range(200):
            assert wire.produce("orders", batch([bytes(5000)])).error_code == Error.NONE
    cluster.start()
    yield Trouble(
        cluster,
        "ZurauFollowerSlow",
        {"follower": "2"},
        r"Broker 2 runs, but as a follower it is out of sync in 1 .* lacks 1\d\d records",
        "--delete-config",
        is_mended=lambda: len(cluster.state("orders").isr) == 2,
        side_effects=("ZurauUnderReplicated",),
    )


@contextlib.contextmanager
def lost_quorum(new_cluster, directory):
    with contextlib.ExitStack() as cleanup:
        ensemble = Ensemble(directory)
        cleanup.callback(ensemble.kill, ensemble.members)
        ensemble.start()
        survivor, *lost = ensemble.members
        cluster = new_cluster(1, HTTP, start=False, zookeeper=survivor)
        cluster.zookeeper_connect = ",".join(it.address for it in ensemble.members) + cluster.chroot
        cluster[1].settings["zookeeper.connect"] = cluster.zookeeper_connect
        cluster.start()
        cluster.create_topic("orders")

        def is_mended():
            ensemble.start()
            return cluster.tool("status", check=False).returncode == 0

        trouble = Trouble(
            cluster,
            "ZurauZooKeeperLost",
            {},
            "Broker 1 cannot reach ZooKeeper, .* ZooKeeper has lost its quorum, because 2 of its 3 "
            f"servers do not answer; start {lost[0].address} and {lost[1].address} with `zurau",
            is_mended=is_mended,
            side_effects=("ZurauNoController",),
        )
        ensemble.kill(lost)
        yield trouble


@contextlib.contextmanager
def expiring_certificate(new_cluster, directory):
    authority, keystore = Authority(directory), directory / "keystore.pem"
    shutil.copy(authority.issue("broker", days=3).pem(), keystore)
    tls = {"ssl.keystore.location": keystore, "ssl.keystore.type": "PEM"}
    cluster = new_cluster(1, HTTP | tls, start=False)
    cluster[1].settings["listeners"] += f",SSL://127.0.0.1:{free_port()}"
    cluster.start()
    yield Trouble(
        cluster,
        "ZurauCertificateExpiring",
        {"subject": "CN=broker,O=zurau", "listener": "SSL"},
        'The certificate "CN=broker,O=zurau" in the keystore of SSL on broker 1 expires in 2 days',
        "keystore.location",
        lambda command: command.replace("FILE", str(authority.issue("broker", days=29).pem())),
    )


@contextlib.contextmanager
def wrong_password(new_cluster, directory):
    """Prometheus, too, has to log in to this cluster, over TLS."""
    authority, address = Authority(directory), f"127.0.0.1:{free_port()}"
    settings = {
        "zurau.http.listener": "https://127.0.0.1:0",
        "ssl.keystore.location": authority.issue("broker", days=29).pem(),
        "ssl.keystore.type": "PEM",
        "sasl.enabled.mechanisms": "SCRAM-SHA-256",
    }
    cluster = new_cluster(1, settings, start=False)
    cluster[1].settings["listeners"] += f",SASL_PLAINTEXT://{address}"
    cluster.start()
    cluster.create_topic("orders")
    for user in ("alice", "prometheus"):
        entity = ["--entity-type", "users", "--entity-name", user]
        cluster.tool("configs", "--alter", *entity, "--add-config", "SCRAM-SHA-256=[password=old]")
    login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "SCRAM-SHA-256"}
    login |= {"sasl.username": "alice", "sasl.password": "changed", "log_level": 0}
    patient = {"reconnect.backoff.max.ms": 1000, "message.timeout.ms": 0}
    producer = Producer({"bootstrap.servers": address, **login, **patient})
    producer.produce("orders", b"at last")
    wait_until(lambda: 'login as "alice" was refused' in cluster[1].log(), "a refusal")
    yield Trouble(
        cluster,
        "ZurauLoginsFailing",
        {"user": "alice"},
        r'Logins as "alice" are refused, \d+ so far; the latest came from 127.0.0.1 to SASL_PLAIN',
        "SCRAM-SHA-256",
        lambda command: command.replace("NEW", "changed"),
        is_mended=lambda: cluster.values("orders") == [b"at last"],
        scraping={
            "scheme": "https",
            "tls_config": {"ca_file": str(authority.certificate)},
            "basic_auth": {"username": "prometheus", "password": "old"},
        },
    )
    producer.purge()


TROUBLES = {
    each.__name__: each
    for each in [
        lost_quorum,
        stuck_consumer,
        hanging_transaction,
        filling_disk,
        slow_follower,
        expiring_certificate,
        wrong_password,
        flooding_client,
    ]
}
