"""What a broker advertises, what it verifies before it registers, and what `status` names."""

import socket

import pytest

from harness import Relay, Wire, batch, free_port, wait_until, zurau
from harness.certificates import Authority

PLAIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"
SCRAM = "org.apache.kafka.common.security.scram.ScramLoginModule required"
IMPATIENT = {"controller.socket.timeout.ms": 2000}


def with_listener(broker, name, protocol="PLAINTEXT", advertised=None):
    """Adds a listener to the one that the harness uses, and returns its port."""
    port, first = free_port(), f"PLAINTEXT://{broker.address}"
    broker.settings |= {
        "listeners": f"{first},{name}://127.0.0.1:{port}",
        "advertised.listeners": f"{first},{name}://{advertised or f'127.0.0.1:{port}'}",
        "listener.security.protocol.map": f"PLAINTEXT:PLAINTEXT,{name}:{protocol}",
    }
    return port


def with_login(broker, mechanism, jaas):
    """The brokers log in to each other, while the harness and the tools need not."""
    with_listener(broker, "PEERS", "SASL_PLAINTEXT")
    broker.settings |= {
        "inter.broker.listener.name": "PEERS",
        "sasl.enabled.mechanisms": mechanism,
        "sasl.mechanism.inter.broker.protocol": mechanism,
        f"listener.name.peers.{mechanism.lower()}.sasl.jaas.config": jaas,
    }


def with_scram(broker, password, mechanism="SCRAM-SHA-256"):
    with_login(broker, mechanism, f'{SCRAM} username="broker" password="{password}";')


def with_tls(broker, authority, trusted):
    with_listener(broker, "PEERS", "SSL")
    broker.settings |= {
        "inter.broker.listener.name": "PEERS",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": authority.issue(f"broker-{broker.id}").pem(),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": trusted.certificate,
    }


def set_scram(cluster, password):
    cluster.zk.ensure_path("/")
    both = ",".join(f"SCRAM-SHA-{bits}=[password={password}]" for bits in (256, 512))
    user = ["--entity-type", "users", "--entity-name", "broker"]
    cluster.zookeeper_tool("configs", "--alter", *user, "--add-config", both)


def refused(broker):
    """The last sentence of a broker that must end without ever having registered."""
    sentence = broker.fail_to_start()
    assert "registered with" not in broker.log().lower()
    assert broker.id not in broker.cluster.registered()
    return sentence


def status_saying(cluster, text):
    def printed():
        result = cluster.zookeeper_tool("status", check=False)
        return result if text in result.stdout else None

    result = wait_until(printed, f"status to say {text!r}")
    assert result.returncode == 1
    return result.stdout


def test_the_default_advertised_host_is_the_canonical_name(new_cluster):
    broker = new_cluster(1, start=False)[1]
    outside = with_listener(broker, "OUTSIDE", advertised=":0")
    broker.start()
    canonical, _ = socket.getnameinfo((socket.gethostbyname(socket.gethostname()), 0), 0)
    assert f"OUTSIDE://{canonical}:{outside}" in broker.cluster.znode("/brokers/ids/1")["endpoints"]


def test_a_listener_on_0_0_0_0_serves_ipv6_too(new_cluster):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        pytest.skip(f"needs an IPv6 loopback: {error}")
    broker = new_cluster(1, start=False)[1]
    broker.settings |= {
        "listeners": f"PLAINTEXT://0.0.0.0:{broker.port}",
        "advertised.listeners": f"PLAINTEXT://{broker.address}",
    }
    broker.start()
    with broker.wire() as wire:
        wire.socket.close()
        wire.socket = socket.create_connection(("::1", broker.port))
        assert wire.call("Metadata", 1, topics=[]).brokers


@pytest.mark.parametrize(
    ("host", "cause"),
    [("127.0.0.1", "Broker 1 already advertises"), ("localhost", "Another broker")],
)
def test_a_broker_with_the_address_of_another_does_not_register(new_cluster, host, cause):
    cluster = new_cluster(1)
    taken = f"PLAINTEXT://{host}:{cluster[1].port}"
    sentence = refused(cluster.add_broker(IMPATIENT | {"advertised.listeners": taken}))
    assert all(part in sentence for part in (cause, taken, "advertised.listeners"))


def test_of_brokers_that_start_together_with_one_outside_address_one_stays(new_cluster):
    cluster = new_cluster(3, IMPATIENT, start=False)
    outside = f"127.0.0.1:{free_port()}"
    for broker in cluster.brokers.values():
        with_listener(broker, "OUTSIDE", advertised=outside)
    for broker in cluster.brokers.values():
        broker.launch()
    wait_until(lambda: len(cluster.running()) == 1, "two brokers to give way")
    [stayer] = cluster.running()
    stayer.wait_until_serving()
    assert cluster.registered() == {stayer.id}


def test_a_broker_that_is_not_at_its_address_does_not_register(new_cluster):
    nowhere = f"PLAINTEXT://127.0.0.1:{free_port()}"
    broker = new_cluster(1, IMPATIENT | {"advertised.listeners": nowhere}, start=False)[1]
    assert f"cannot connect to itself at {nowhere}" in refused(broker)


def test_a_broker_registers_once_its_address_leads_to_it(new_cluster):
    broker = new_cluster(1, start=False)[1]
    with Relay(broker.port) as relay:
        relay.cut()
        broker.settings["advertised.listeners"] = f"PLAINTEXT://{relay.address}"
        broker.launch()
        broker.wait_for_log("Not registering yet")
        assert broker.cluster.registered() == set()
        relay.heal()
        broker.wait_until_serving()


def test_an_address_for_outside_clients_need_not_work_from_inside(new_cluster):
    broker = new_cluster(1, start=False)[1]
    port = with_listener(broker, "OUTSIDE", advertised=f"127.0.0.1:{free_port()}")
    broker.start()
    with Wire(port) as wire:
        assert wire.call("Metadata", 1, topics=[]).brokers


def test_a_broker_that_does_not_trust_its_own_certificate_does_not_register(
    new_cluster, tmp_path_factory
):
    broker = new_cluster(1, IMPATIENT, start=False)[1]
    with_tls(broker, *(Authority(tmp_path_factory.mktemp("authority")) for _ in range(2)))
    assert "TLS handshake failed" in refused(broker)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256"])
def test_a_broker_that_fails_its_own_login_does_not_register(new_cluster, mechanism):
    broker = new_cluster(1, IMPATIENT, start=False)[1]
    set_scram(broker.cluster, "right")
    jaas = f'{PLAIN} username="broker" password="mistyped" user_broker="right";'
    with_login(broker, mechanism, jaas)
    assert f"cannot log in to its own listener PEERS as broker with {mechanism}" in refused(broker)
    assert "mistyped" not in broker.log()


def test_a_first_scram_start_waits_for_the_credential(new_cluster):
    broker = new_cluster(1, start=False)[1]
    with_scram(broker, "secret")
    broker.launch()
    broker.wait_for_log("no SCRAM-SHA-256 credential for broker")
    assert broker.cluster.registered() == set()
    set_scram(broker.cluster, "secret")
    broker.wait_until_serving()


def test_status_names_a_password_mismatch_until_it_is_mended(new_cluster):
    def with_plain(broker, password):
        jaas = f'{PLAIN} username="broker" password="{password}" user_broker="{password}";'
        with_login(broker, "PLAIN", jaas)

    cluster = new_cluster(2, start=False)
    for broker in cluster.brokers.values():
        with_plain(broker, "old")
    cluster.start(controller=2)
    topic = cluster.create_topic(assignment=[[2, 1]])
    cluster[1].stop()
    cluster.wait_for_isr(topic, [2])
    with_plain(cluster[1], "new")
    cluster[1].launch()
    cluster[1].wait_for_log("Registered in ZooKeeper")

    printed = status_saying(cluster, "Broker 2 cannot connect to broker 1")
    assert "Invalid username or password" in printed
    assert "Cause:   broker 1 and the leader or the controller cannot connect" in printed
    assert "slow disk" not in printed
    assert "does not answer" not in printed

    with_plain(cluster[2], "new")
    cluster[2].restart()
    wait_until(lambda: cluster.zookeeper_tool("status", check=False).returncode == 0, "health")


@pytest.mark.parametrize(
    ("mismatch", "cause"),
    [
        ("mechanism", "the listener offers SCRAM-SHA-512, not SCRAM-SHA-256"),
        ("authority", "TLS handshake failed"),
        ("protocol", "its listener PEERS is PLAINTEXT, not SASL_PLAINTEXT"),
        ("name", "it has no listener named PEERS"),
    ],
)
def test_status_names_brokers_that_each_work_alone(new_cluster, tmp_path_factory, mismatch, cause):
    cluster = new_cluster(2, start=False)
    set_scram(cluster, "secret")
    if mismatch == "authority":
        for broker in cluster.brokers.values():
            own = Authority(tmp_path_factory.mktemp("authority"))
            with_tls(broker, own, own)
    else:
        with_scram(cluster[1], "secret")
    if mismatch == "mechanism":
        with_scram(cluster[2], "secret", "SCRAM-SHA-512")
    if mismatch == "protocol":
        with_listener(cluster[2], "PEERS")
    cluster[1].start()
    cluster[2].launch()

    assert cause in status_saying(cluster, "Broker 1 cannot connect to broker 2")
    asked = zurau("status", "--bootstrap-server", cluster[1].address, check=False)
    assert cause in asked.stdout


def test_status_names_an_address_at_which_another_broker_answers(new_cluster):
    cluster = new_cluster(2, start=False)
    port = with_listener(cluster[1], "OUTSIDE")
    with_listener(cluster[2], "OUTSIDE", advertised=f"localhost:{port}")
    cluster.start()
    result = zurau("status", "--bootstrap-server", f"127.0.0.1:{port}", check=False)
    assert result.returncode == 1
    assert f"Another broker answers at localhost:{port}, which broker 2" in result.stdout


def test_status_names_two_registrations_with_one_address(new_cluster):
    cluster = new_cluster(1)
    twin = f'{{"version":4,"endpoints":["PLAINTEXT://{cluster[1].address}"]}}'
    cluster.zk.create("/brokers/ids/2", twin.encode())
    status_saying(cluster, f"Brokers 1 and 2 both advertise {cluster[1].address}")


def test_status_says_when_it_is_the_tool_that_cannot_log_in(new_cluster, tmp_path):
    cluster = new_cluster(1, start=False)
    set_scram(cluster, "secret")
    with_scram(cluster[1], "secret")
    only = f"PEERS://{cluster[1].address}"
    cluster[1].settings |= {"listeners": only, "advertised.listeners": only}
    cluster[1].start()
    assert "does not answer" not in status_saying(cluster, "takes only SASL_PLAINTEXT")

    file = tmp_path / "client.properties"
    file.write_text(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-256\n"
        f'sasl.jaas.config={SCRAM} username="broker" password="wrong";\n'
    )
    printed = cluster.zookeeper_tool("status", "--command-config", file, check=False).stdout
    assert "refuses this tool (Authentication failed" in printed


def test_status_names_a_dead_disk_also_through_zookeeper(new_cluster):
    cluster = new_cluster(2, start=False)
    broker = cluster[1]
    broker.settings["log.dirs"] = f"{broker.directory}/a,{broker.directory}/b"
    cluster.start(controller=2)
    topic = cluster.create_topic(assignment=[[1, 2]], config={"segment.bytes": 100})
    cluster.write(topic, [b"first"])
    disk = broker.partition_dir(topic).parent
    disk.rename(broker.directory / "gone")
    disk.touch()
    with broker.wire() as wire:
        wire.produce(topic, batch([b"needs a new segment"]))
    cluster.wait_for_isr(topic, [2])

    assert "slow disk" not in status_saying(cluster, "a log directory of broker 1 has failed")
