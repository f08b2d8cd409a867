"""TLS and SASL with other people's clients, on a cluster whose own traffic is secured."""

import re
import ssl
import struct
import uuid

import confluent_kafka
import kafka
import pytest

from harness import PATIENCE, Cluster, Error, Wire, batch, free_port, wait_until, zurau
from harness.access import AUTHORIZER, Acl, set_acls
from harness.certificates import KEY_PASSWORD, STORE_PASSWORD, Authority
from harness.classroom import Console

PROTOCOLS = {
    "PLAINTEXT": "PLAINTEXT",
    "PEERS": "SASL_SSL",
    "TLS": "SSL",
    "MUTUAL": "SSL",
    "LOGIN": "SASL_PLAINTEXT",
    "BRIEF": "SASL_PLAINTEXT",
    "PATIENT": "SASL_PLAINTEXT",
}
PLAIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"
SCRAM = "org.apache.kafka.common.security.scram.ScramLoginModule required"
USERS = f'{PLAIN} user_alice="alice-secret" user_bob="bob-secret";'
WAYS_IN = [
    ("TLS", None),
    ("MUTUAL", None),
    ("LOGIN", "PLAIN"),
    ("LOGIN", "SCRAM-SHA-256"),
    ("PEERS", "PLAIN"),
    ("PEERS", "SCRAM-SHA-512"),
]


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def alice(authority):
    return authority.issue("alice")


@pytest.fixture(scope="module")
def secured(new_module_cluster, authority) -> Cluster:
    """Each broker keeps its keys in another format. The harness looks in through PLAINTEXT."""
    cluster = new_module_cluster(
        start=False,
        settings={
            "listener.security.protocol.map": ",".join(map(":".join, PROTOCOLS.items())),
            "inter.broker.listener.name": "PEERS",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "sasl.mechanism.inter.broker.protocol": "SCRAM-SHA-512",
            "listener.name.peers.scram-sha-512.sasl.jaas.config": (
                f'{SCRAM} username="broker" password="broker-secret";'
            ),
            **{
                f"listener.name.{name}.plain.sasl.jaas.config": USERS
                for name in ("peers", "login", "brief", "patient")
            },
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.brief.connections.max.reauth.ms": 2000,
            "listener.name.patient.connections.max.reauth.ms": 600_000,
            "ssl.keystore.password": STORE_PASSWORD,
            "ssl.truststore.password": STORE_PASSWORD,
        },
    )
    cluster[1].settings |= {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": authority.issue("one").pem(),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": authority.certificate,
    }
    cluster[2].settings |= {
        "ssl.keystore.type": "PKCS12",
        "ssl.keystore.location": authority.issue("two").pkcs12(),
        "ssl.truststore.location": authority.truststore("PKCS12"),
    }
    cluster[3].settings |= {
        "ssl.keystore.location": authority.issue("three").jks(),
        "ssl.key.password": KEY_PASSWORD,
        "ssl.truststore.location": authority.truststore("JKS"),
    }
    for broker in cluster.brokers.values():
        broker.ports = {name: free_port() for name in PROTOCOLS} | {"PLAINTEXT": broker.port}
        broker.settings["listeners"] = ",".join(
            f"{name}://127.0.0.1:{port}" for name, port in broker.ports.items()
        )
    cluster.zk.ensure_path("/")
    for user in ("broker", "alice"):
        both = ",".join(f"SCRAM-SHA-{bits}=[password={user}-secret]" for bits in (256, 512))
        entity = ["--entity-type", "users", "--entity-name", user]
        zookeeper = ["--zookeeper", cluster.zookeeper_connect]
        zurau("configs", *zookeeper, "--alter", *entity, "--add-config", both)
    cluster.start()
    return cluster


def address(cluster, listener, broker=1):
    return f"127.0.0.1:{cluster[broker].ports[listener]}"


def librdkafka_settings(cluster, listener, mechanism, authority, holder, password="alice-secret"):
    settings = {
        "bootstrap.servers": address(cluster, listener),
        "security.protocol": PROTOCOLS[listener],
        "ssl.ca.location": str(authority.certificate),
    }
    if listener == "MUTUAL":
        settings["ssl.key.location"] = str(holder.key)
        settings["ssl.certificate.location"] = str(holder.certificate)
    if mechanism:
        settings |= {
            "sasl.mechanism": mechanism,
            "sasl.username": "alice",
            "sasl.password": password,
        }
    return settings


def values():
    """Large enough that a fetch is sent from its file in several pieces."""
    return [uuid.uuid4().bytes * 6000 for _ in range(3)]


@pytest.mark.parametrize(("listener", "mechanism"), WAYS_IN)
def test_librdkafka_writes_and_reads(secured, authority, alice, listener, mechanism):
    topic, sent = secured.create_topic(partitions=3), values()
    settings = librdkafka_settings(secured, listener, mechanism, authority, alice)
    producer = confluent_kafka.Producer(settings | {"transactional.id": topic})
    producer.init_transactions(PATIENCE)
    producer.begin_transaction()
    for partition, value in enumerate(sent):
        producer.produce(topic, value, partition=partition)
    producer.commit_transaction(PATIENCE)

    consumer = confluent_kafka.Consumer(
        settings | {"group.id": topic, "auto.offset.reset": "earliest"}
    )
    consumer.subscribe([topic])
    read = consumer.consume(3, PATIENCE)
    consumer.close()
    assert sorted(each.value() for each in read) == sorted(sent)
    secured.assert_replicas_identical(topic)


@pytest.mark.parametrize(("listener", "mechanism"), WAYS_IN)
def test_kafka_python_writes_and_reads(secured, authority, alice, listener, mechanism):
    topic, sent = secured.create_topic(), values()
    settings = {
        "bootstrap_servers": address(secured, listener),
        "security_protocol": PROTOCOLS[listener],
        "ssl_cafile": str(authority.certificate),
        "ssl_keyfile": str(alice.key),
        "ssl_certfile": str(alice.certificate),
        "sasl_mechanism": mechanism,
        "sasl_plain_username": "alice",
        "sasl_plain_password": "alice-secret",
    }
    producer = kafka.KafkaProducer(**settings)
    for value in sent:
        producer.send(topic, value).get(PATIENCE)
    producer.close()

    consumer = kafka.KafkaConsumer(topic, auto_offset_reset="earliest", **settings)
    read = [next(consumer).value for _ in sent]
    consumer.close()
    assert read == sent


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_a_wrong_password_is_refused_and_not_logged(secured, authority, alice, mechanism):
    errors = []
    settings = librdkafka_settings(secured, "LOGIN", mechanism, authority, alice, "not-the-secret")
    producer = confluent_kafka.Producer(settings | {"error_cb": errors.append})

    def refused():
        producer.poll(0.05)
        return any(each.code() == confluent_kafka.KafkaError._AUTHENTICATION for each in errors)

    producer.produce("anything", b"x")
    wait_until(refused, "librdkafka to report the refusal")
    producer.purge()
    secured[1].wait_for_log('login as "alice" was refused.*Invalid username or password')
    assert "secret" not in secured[1].log()


@pytest.mark.parametrize(
    ("broker", "mechanism", "token"),
    [(2, "PLAIN", "\0{}\0not-the-secret"), (3, "SCRAM-SHA-256", "n,,n={},r=nonce")],
)
def test_the_name_in_a_failed_login_stays_text(secured, broker, mechanism, token):
    with Wire(secured[broker].ports["LOGIN"]) as wire:
        wire.call("SaslHandshake", 1, mechanism=mechanism)
        name = 'eve"\nINFO \x1b[2J' + "x" * 5000
        assert wire.call("SaslAuthenticate", 1, auth_bytes=token.format(name).encode()).error_code
    secured[broker].wait_for_log(re.escape(r'as "eve\"\nINFO \u{1b}[2J') + 'x{1,200}" was refused')


def secure(wire, authority, holder):
    context = ssl.create_default_context(cafile=authority.certificate)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if holder:
        context.load_cert_chain(holder.certificate, holder.key)
    wire.socket = context.wrap_socket(wire.socket, server_hostname="127.0.0.1")


def is_served_with(cluster, authority, holder) -> bool:
    with Wire(cluster[1].ports["MUTUAL"]) as wire:
        try:
            secure(wire, authority, holder)
            return len(wire.call("Metadata", 1, topics=[]).brokers) == 3
        except (ssl.SSLError, ConnectionError):
            return False


def test_a_missing_foreign_or_expired_certificate_is_refused(secured, authority, alice, tmp_path):
    assert is_served_with(secured, authority, alice)
    assert not is_served_with(secured, authority, None)
    assert not is_served_with(secured, authority, Authority(tmp_path).issue("alice"))
    assert not is_served_with(secured, authority, authority.issue("late", days=-1))


def test_a_certificate_has_the_rights_of_the_user_that_the_rules_name(
    new_cluster, authority, alice
):
    broker, port = new_cluster(size=1, start=False)[1], free_port()
    broker.settings |= {
        "listeners": f"PLAINTEXT://{broker.address},SSL://127.0.0.1:{port}",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": authority.issue("lone").pem(),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": authority.certificate,
        "ssl.client.auth": "required",
        "ssl.principal.mapping.rules": "RULE:CN=(.*),O=zurau/$1/U",
        "authorizer.class.name": AUTHORIZER,
        "super.users": "User:ANONYMOUS",
    }
    broker.cluster.start()
    topic = broker.cluster.create_topic()
    set_acls(broker, Acl("Write", "Topic", topic, user="ALICE"))
    bob = authority.issue("bob")
    for holder, error in [(alice, Error.NONE), (bob, Error.TOPIC_AUTHORIZATION_FAILED)]:
        with Wire(port) as wire:
            secure(wire, authority, holder)
            assert wire.produce(topic, batch([b"x"])).error_code == error


def test_a_silent_peer_is_closed_before_its_handshake_or_login(secured):
    with Wire(secured[1].ports["TLS"]) as first, Wire(secured[1].ports["LOGIN"]) as second:
        assert (first.is_closed_by_peer(), second.is_closed_by_peer()) == (True, True)
    secured[1].wait_for_log("did not complete its handshake and login")


def log_in(wire, user="alice"):
    assert wire.call("SaslHandshake", 1, mechanism="PLAIN").error_code == Error.NONE
    return wire.call("SaslAuthenticate", 1, auth_bytes=f"\0{user}\0{user}-secret".encode())


def test_before_login_only_api_versions_is_answered(secured):
    with Wire(secured[1].ports["LOGIN"]) as wire:
        assert wire.call("ApiVersions", 0).error_code == Error.NONE
        wire.send("Metadata", 1, topics=[])
        assert wire.is_closed_by_peer()
    with Wire(secured[1].ports["LOGIN"]) as wire:
        wire.call("SaslHandshake", 1, mechanism="PLAIN")
        wire.send("Metadata", 1, topics=[])
        assert wire.is_closed_by_peer()
    with Wire(secured[1].ports["LOGIN"]) as wire:
        wire.socket.sendall((1 << 20).to_bytes(4, "big"))
        assert wire.is_closed_by_peer()
    secured[1].wait_for_log("a frame of 1048576 bytes, and the limit is 16384")


def test_a_too_new_api_versions_keeps_the_connection_before_login_too(secured):
    with Wire(secured[1].ports["LOGIN"]) as wire:
        wire.send_frame(struct.pack(">hhih", 18, 99, 7, -1) + b"not parsed")
        assert struct.unpack_from(">ih", wire.receive_frame()) == (7, Error.UNSUPPORTED_VERSION)
        assert log_in(wire).error_code == Error.NONE


def test_an_unknown_mechanism_is_answered_with_those_on_offer(secured):
    with Wire(secured[1].ports["LOGIN"]) as wire:
        answer = wire.call("SaslHandshake", 1, mechanism="GSSAPI")
        assert (answer.error_code, answer.mechanisms) == (
            33,
            ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"],
        )
        assert wire.is_closed_by_peer()


def test_after_the_first_handshake_version_tokens_travel_bare(secured):
    with Wire(secured[1].ports["LOGIN"]) as wire:
        assert wire.call("SaslHandshake", 0, mechanism="PLAIN").error_code == Error.NONE
        wire.send_frame(b"\0alice\0alice-secret")
        assert wire.receive_frame() == b""
        assert len(wire.call("Metadata", 1, topics=[]).brokers) == 3


def test_a_login_is_renewed_by_the_same_user_or_else_expires(secured):
    with Wire(secured[1].ports["BRIEF"]) as wire:
        assert log_in(wire).session_lifetime_ms == 2000
        assert log_in(wire).error_code == Error.NONE
        with pytest.raises(ConnectionError):
            wait_until(lambda: not wire.call("Metadata", 1, topics=[]), "the login to expire")
    secured[1].wait_for_log("connections.max.reauth.ms")
    with Wire(secured[1].ports["BRIEF"]) as wire:
        log_in(wire)
        assert log_in(wire, "bob").error_code == 58
        assert wire.is_closed_by_peer()


def test_a_renewal_is_as_small_as_a_login_and_later_requests_are_not(secured):
    with Wire(secured[1].ports["PATIENT"]) as wire:
        log_in(wire)
        log_in(wire)
        names = [{"name": "x" * 30_000}]
        assert wire.call("Metadata", 4, topics=names, allow_auto_topic_creation=False).topics
    with Wire(secured[1].ports["PATIENT"]) as wire:
        log_in(wire)
        wire.call("SaslHandshake", 1, mechanism="PLAIN")
        wire.socket.sendall((2 << 20).to_bytes(4, "big"))
        assert wire.is_closed_by_peer()
    secured[1].wait_for_log("a frame of 2097152 bytes, and the limit is 16384")


@pytest.fixture
def client_file(authority, tmp_path):
    """Writes alice's settings for SASL_SSL, as an editor on Windows might."""

    def write(**changes):
        settings = {
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "SCRAM-SHA-256",
            "sasl.jaas.config": f'{SCRAM} \\ \r\n  username="alice" password="alice-secret";',
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": authority.certificate,
        } | {name.replace("_", "."): value for name, value in changes.items()}
        file = tmp_path / "client.properties"
        file.write_text("".join(f"{name}={value}\r\n" for name, value in settings.items()))
        return file

    return write


def test_the_record_tools_work_over_sasl_ssl(secured, client_file):
    topic, file = secured.create_topic(partitions=3), client_file()
    server = address(secured, "PEERS")
    writing = ["--topic", topic, "--producer.config", file]
    zurau("console-producer", "--broker-list", server, *writing, stdin="one\ntwo\n")
    reading = ["--topic", topic, "--consumer.config", file, "--group", topic, "--from-beginning"]
    read = zurau("console-consumer", "--bootstrap-server", server, *reading, "--max-messages", 2)
    assert sorted(read.stdout.split()) == ["one", "two"]
    asking = ["--bootstrap-server", server, "--command-config", file, "--group", topic]
    assert zurau("consumer-groups", *asking, "--describe").stdout.count(topic) >= 2

    load = ["--num-records", 100, "--record-size", 10, "--throughput", -1]
    brokers = ["--producer-props", f"bootstrap.servers={server}"]
    assert "100 records sent" in zurau("producer-perf-test", *writing, *load, *brokers).stdout
    counting = ["--topic", topic, "--consumer.config", file, "--messages", 102, "--timeout", 60000]
    assert ", 102, " in zurau("consumer-perf-test", "--broker-list", server, *counting).stdout


def test_the_console_works_over_sasl_ssl_and_shows_no_secret(secured, client_file, tmp_path):
    topic = secured.create_topic()
    console, place = Console(tmp_path / "console.log"), ["--zookeeper", secured.zookeeper_connect]
    console.start("console", *place, "--listen", "127.0.0.1:0", "--command-config", client_file())

    def tree(path):
        znode = console.get("znode", path=path or "/")
        return [znode, *(tree(f"{path}/{child}") for child in znode["children"])]

    try:
        wait_until(lambda: topic in console.pushed("vitals")["records"], "the console to look")
        layout = console.pushed("layout")
        assert layout["brokers"]["1"]["address"]["port"] == secured[1].ports["PEERS"]
        console.post("messages", topic=topic, value="through TLS")
        [(_, found)] = console.get("messages", topic=topic)["messages"]
        assert found["value"]["text"] == "through TLS"

        assert "stored_key" in str(secured.znode("/config/users/alice"))
        told = str([tree(""), layout, console.get("session"), console.log()])
        assert "alice" in told
        assert not re.search("-secret|stored_key", told)
    finally:
        console.kill()


def test_the_tools_reach_a_secured_cluster_and_say_why_they_cannot(secured, client_file, tmp_path):
    def topics(server=None, **changes):
        server, file = server or address(secured, "PEERS"), client_file(**changes)
        return zurau(
            "topics", "--bootstrap-server", server, "--command-config", file, "--list", check=False
        )

    topic = secured.create_topic()
    assert topic in topics().stdout
    wrong = f'{SCRAM} username="alice" password="wrong";'
    assert "Invalid username or password" in topics(sasl_jaas_config=wrong).stderr
    foreign = Authority(tmp_path).certificate
    assert "TLS handshake failed" in topics(ssl_truststore_location=foreign).stderr
    by_name = f"localhost:{secured[1].ports['PEERS']}"
    assert "not valid for localhost" in topics(server=by_name).stderr
    unchecked = {"server": by_name, "ssl_endpoint_identification_algorithm": ""}
    assert topic in topics(**unchecked).stdout
    assert "TLS handshake failed" in topics(**unchecked, ssl_truststore_location=foreign).stderr


def test_secrets_are_not_described(secured):
    with secured[3].wire() as wire:
        resource = {"resource_type": 4, "resource_name": "3", "configuration_keys": None}
        answer = wire.call("DescribeConfigs", 2, resources=[resource], include_synonyms=True)
    assert "ssl.key.password" in str(answer)
    assert "-secret" not in str(answer)
    assert not any("-secret" in broker.log() for broker in secured.running())


def test_a_secured_broker_hands_over_and_rejoins(secured):
    topic = secured.create_topic(partitions=3)
    secured[2].stop()
    assert all(2 not in secured.state(topic, partition).isr for partition in range(3))
    secured.start()
    secured.assert_replicas_identical(topic)


def test_users_come_from_the_jaas_file_that_kafka_opts_names(new_cluster, tmp_path):
    broker = new_cluster(size=1, start=False)[1]
    file = tmp_path / "jaas.conf"
    own = f'{PLAIN}\r\n username="bob" password="bob-secret"\r\n user_bob="bob-secret";'
    file.write_text(f"\ufeff// 用户\r\nKafkaServer {{\r\n {own}\r\n}};\r\n")
    broker.settings |= {
        "listeners": f"SASL_PLAINTEXT://{broker.address}",
        "security.inter.broker.protocol": "SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "PLAIN",
        "sasl.mechanism.inter.broker.protocol": "PLAIN",
    }
    assert "PlainLoginModule" in broker.fail_to_start()
    broker.launch(wrapper=["env", f"KAFKA_OPTS=-Xmx1g -Djava.security.auth.login.config={file}"])
    broker.wait_until_serving()
    for user, error in [("bob", Error.NONE), ("alice", 58)]:
        with broker.wire() as wire:
            assert log_in(wire, user).error_code == error


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"listeners": "PLAINTEXT://127.0.0.1:0,SSL://127.0.0.1:0"}, "ssl.keystore.location"),
        ({"listeners": "PLAINTEXT://127.0.0.1:0,SASL_PLAINTEXT://127.0.0.1:0"}, "GSSAPI"),
        ({"delegation.token.master.key": "x"}, "delegation tokens"),
    ],
)
def test_protection_that_cannot_be_given_stops_the_start(new_cluster, settings, cause):
    assert cause in new_cluster(size=1, settings=settings, start=False)[1].fail_to_start()
