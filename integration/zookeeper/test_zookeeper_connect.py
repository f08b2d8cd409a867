"""Reaching a real ZooKeeper: under TLS, through a name with several addresses, after an upgrade."""

import contextlib
import socket
import ssl
import struct
import threading
import zlib
from pathlib import Path

import pytest
from kazoo.security import ACL, READ_ACL_UNSAFE, Id, Permissions

from harness import PATIENCE, ZooKeeper, free_port, run, wait_until, zurau
from harness.certificates import STORE_PASSWORD, Workshop
from harness.process import ZURAU
from harness.relay import Relay

NETTY = "org.apache.zookeeper.ClientCnxnSocketNetty"
EVERYBODY = {("world", "anyone")}
PROTECTED = {("x509", "CN=kafka"), ("world", "anyone")}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("stores"))
    shop.authority()
    shop.authority("foreign")
    shop.issue("stranger", by="foreign")
    for name, subject in ("zookeeper", "localhost"), ("kafka", "kafka"), ("operator", "operator"):
        shop.issue(name, f"/CN={subject}", key="rsa:2048")
        shop.run(f"openssl pkcs12 -export -in {name}.pem -passout pass:$P -out {name}.p12")
    shop.run(
        "keytool -importcert -file ca.crt -keystore trust.jks -storetype JKS", "cp ca.crt ca.pem"
    )
    return shop


@pytest.fixture(scope="module")
def secure(shop, tmp_path_factory):
    """Its `secure_port` demands a certificate. The harness looks in through the plain port."""
    directory = tmp_path_factory.mktemp("zookeeper")
    with contextlib.closing(ZooKeeper(directory)) as server:
        server.secure_port = free_port()
        with (directory / "zoo.cfg").open("a") as settings:
            settings.write(
                f"secureClientPort={server.secure_port}\n"
                "secureClientPortAddress=127.0.0.1\n"
                "serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory\n"
                f"ssl.keyStore.location={shop / 'zookeeper.p12'}\n"
                f"ssl.keyStore.password={STORE_PASSWORD}\n"
                f"ssl.trustStore.location={shop / 'trust.jks'}\n"
                f"ssl.trustStore.password={STORE_PASSWORD}\n"
                "ssl.hostnameVerification=false\n"
            )
        # This command adds the part of Netty that the class path of Debian's jar lacks.
        server.spawn([ZURAU, "zookeeper-server", directory / "zoo.cfg"])
        wait_until(server._serving, "ZooKeeper to serve")
        yield server


def tls_settings(shop, holder="kafka"):
    return {
        "zookeeper.ssl.client.enable": "true",
        "zookeeper.clientCnxnSocket": NETTY,
        "zookeeper.ssl.keystore.location": shop / f"{holder}.p12",
        "zookeeper.ssl.keystore.password": STORE_PASSWORD,
        "zookeeper.ssl.truststore.location": shop / "trust.jks",
        "zookeeper.ssl.truststore.password": STORE_PASSWORD,
    }


def tls_file(shop, holder="kafka"):
    lines = (f"{name}={value}\n" for name, value in tls_settings(shop, holder).items())
    (shop / "tls.properties").write_text("".join(lines))
    return shop / "tls.properties"


def lone_broker(new_cluster, server, host, settings):
    """A broker that is not started, and that reaches the server as `host`."""
    cluster = new_cluster(1, settings, start=False, zookeeper=server)
    cluster.connect = cluster.zookeeper_connect.replace(server.address, host)
    cluster[1].settings["zookeeper.connect"] = cluster.connect
    return cluster, cluster[1]


def create_topic(connect, name, *more):
    shape = ["--partitions", 1, "--replication-factor", 1]
    zurau("topics", "--zookeeper", connect, "--create", "--topic", name, *shape, *more)


def granted(cluster, path):
    return {(it.id.scheme, it.id.id) for it in cluster.zk.get_acls(path)[0]}


def test_a_broker_and_the_tools_use_tls_and_own_their_znodes_by_certificate(
    new_cluster, secure, shop
):
    settings = tls_settings(shop) | {"zookeeper.set.acl": True}
    cluster, broker = lone_broker(new_cluster, secure, f"localhost:{secure.secure_port}", settings)
    cluster.start()
    flag = ["--zk-tls-config-file", tls_file(shop)]
    create_topic(cluster.connect, "orders", *flag)
    cluster.write("orders", [b"x"])
    for path in "/controller", "/brokers/topics/orders":
        assert granted(cluster, path) == PROTECTED

    user = ["--zookeeper", cluster.connect, *flag, "--entity-type", "users", "--entity-name", "ann"]
    zurau("configs", *user, "--alter", "--add-config", "producer_byte_rate=9")
    assert "producer_byte_rate=9" in zurau("configs", *user, "--describe").stdout
    acls = ["acls", "--authorizer-properties", f"zookeeper.connect={cluster.connect}", *flag]
    zurau(*acls, "--add", "--allow-principal", "User:ann", "--topic", "orders")
    assert "User:ann" in zurau(*acls, "--list").stdout
    shell = ["zookeeper-shell", cluster.connect, "-zk-tls-config-file", flag[1]]
    assert "[1]" in zurau(*shell, "ls", "/brokers/ids").stdout

    broker.stop()
    assert cluster.registered() == set()
    assert STORE_PASSWORD not in broker.log()
    assert "zookeeper.ssl" not in broker.log()


def test_javas_options_turn_tls_on_and_a_tools_certificate_locks_no_broker_out(
    new_cluster, secure, shop, monkeypatch
):
    options = {
        "client.secure": "true",
        "clientCnxnSocket": NETTY,
        "ssl.keyStore.location": shop / "kafka.pem",
        "ssl.trustStore.location": shop / "ca.pem",
        "ssl.protocol": "TLS",
        "ssl.hostnameVerification": "false",
    }
    monkeypatch.setenv("KAFKA_OPTS", " ".join(f"-Dzookeeper.{k}={v}" for k, v in options.items()))
    cluster, _ = lone_broker(new_cluster, secure, f"127.0.0.1:{secure.secure_port}", {})
    cluster.start()
    create_topic(cluster.connect, "first")
    create_topic(cluster.connect, "second", "--zk-tls-config-file", tls_file(shop, "operator"))
    for topic in "first", "second":
        assert granted(cluster, f"/brokers/topics/{topic}") == EVERYBODY
        cluster.write(topic, [b"x"])


def test_a_session_under_tls_outlasts_its_connection(new_cluster, secure, shop):
    with Relay(secure.secure_port) as relay:
        hosts = f"localhost:{free_port()},localhost:{relay.port}"
        cluster, broker = lone_broker(new_cluster, secure, hosts, tls_settings(shop))
        cluster.start()
        epoch = broker.epoch
        relay.cut()
        relay.heal()
        cluster.write(cluster.create_topic(), [b"x"])
        assert broker.epoch == epoch


def test_a_new_certificate_is_used_if_zookeeper_accepts_it(new_cluster, secure, shop, tmp_path):
    def replace(holder):
        file.write_bytes((shop / f"{holder}.pem").read_bytes())

    file = tmp_path / "own.pem"
    replace("kafka")
    settings = tls_settings(shop) | {"zookeeper.ssl.keystore.location": file}
    with Relay(secure.secure_port) as relay:
        cluster, broker = lone_broker(new_cluster, secure, f"localhost:{relay.port}", settings)
        cluster.start()
        epoch = broker.epoch
        replace("stranger")
        broker.wait_for_log("keeps its stores and login: .*does not accept our certificate")
        replace("operator")
        broker.wait_for_log("ZooKeeper now uses its new stores and login")

        # Only the holder of the new certificate may create a topic now.
        only_operator = [ACL(Permissions.ALL, Id("x509", "CN=operator")), *READ_ACL_UNSAFE]
        cluster.zk.set_acls("/brokers/topics", only_operator)
        relay.cut()
        relay.heal()
        cluster.write(cluster.create_topic(), [b"x"])
        assert broker.epoch == epoch


def test_another_process_cannot_borrow_the_brokers_certificate(new_cluster, secure, shop):
    host = f"localhost:{secure.secure_port}"
    cluster, broker = lone_broker(new_cluster, secure, host, tls_settings(shop))
    broker.settings["zurau.http.listener"] = ""
    cluster.start()
    # Connections close meanwhile, which `ls` outlives.
    files = run("ls", "-l", f"/proc/{broker.pid}/fd", check=False).stdout
    rows = [row.split() for row in Path("/proc/net/tcp").read_text().splitlines()]
    listening = {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in files}
    [port] = {int(end.split(":")[1], 16) for end in listening} - {broker.port}
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        connection.sendall(b"srvr")
        with contextlib.suppress(ConnectionError):
            assert connection.recv(64) == b""


@pytest.mark.parametrize(
    ("host", "changes", "cause"),
    [
        ("127.0.0.1", {}, "not valid for 127.0.0.1"),
        ("localhost", {"truststore.location": "stranger.pem"}, "none of its issuers"),
        ("localhost", {"keystore.location": "stranger.pem"}, "does not accept our certificate"),
        ("localhost", {"keystore.password": "wrong"}, "zookeeper.ssl.keystore.location"),
        ("localhost", {"protocol": "TLSv1.1"}, "zookeeper.ssl.protocol"),
        ("localhost", {"crl.enable": "true"}, "revocation"),
        ("localhost", {"ocsp.enable": "true"}, "revocation"),
        ("localhost", {"trustStore.type": "JKS"}, "its name is zookeeper.ssl.truststore.type"),
        ("localhost", {"client.enable": None}, "needs zookeeper.ssl.client.enable"),
    ],
)
def test_tls_that_cannot_work_stops_the_start(new_cluster, secure, shop, host, changes, cause):
    settings = tls_settings(shop) | {"zookeeper.connection.timeout.ms": 5000}
    for name, value in changes.items():
        settings[f"zookeeper.ssl.{name}"] = shop / value if name.endswith("location") else value
    settings = {name: value for name, value in settings.items() if value}
    _, broker = lone_broker(new_cluster, secure, f"{host}:{secure.secure_port}", settings)
    assert cause in broker.fail_to_start()


def test_a_certificate_refused_after_the_handshake_of_tls_1_3_is_reported(
    new_cluster, secure, shop
):
    """Debian's ZooKeeper has no TLS 1.3, so another server plays it."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=shop / "foreign.crt")
    context.load_cert_chain(shop / "zookeeper.pem")
    context.verify_mode = ssl.CERT_REQUIRED

    def refuse_all(listener):
        with contextlib.suppress(OSError):
            while connection := listener.accept()[0]:
                with connection, contextlib.suppress(OSError):
                    context.wrap_socket(connection, server_side=True)

    changes = {"zookeeper.ssl.protocol": "TLSv1.3", "zookeeper.connection.timeout.ms": 5000}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse_all, args=[listener], daemon=True).start()
        host = f"localhost:{listener.getsockname()[1]}"
        _, broker = lone_broker(new_cluster, secure, host, tls_settings(shop) | changes)
        assert "unknown ca" in broker.fail_to_start()


def test_a_broker_that_is_to_use_tls_never_falls_back_to_plain_text(new_cluster, secure, shop):
    settings = tls_settings(shop) | {"zookeeper.connection.timeout.ms": 2000}
    cluster, broker = lone_broker(new_cluster, secure, secure.address, settings)
    broker.fail_to_start()
    assert not cluster.zk.exists("/brokers")


@pytest.fixture(scope="module")
def two_addresses(tmp_path_factory):
    """A command prefix under which `ensemble.test` is 127.0.0.2 and then 127.0.0.1."""
    built = tmp_path_factory.mktemp("library") / "two_addresses.so"
    run("cc", "-shared", "-fPIC", "-o", built, Path(__file__).with_name("two_addresses.c"), "-ldl")
    return ["env", f"LD_PRELOAD={built}"]


@pytest.mark.parametrize("under_tls", [False, True])
def test_a_name_fails_over_from_an_address_that_accepts_but_does_not_serve(
    new_cluster, secure, shop, two_addresses, under_tls
):
    port = secure.secure_port if under_tls else secure.port
    settings = {"zookeeper.session.timeout.ms": 4000, "zookeeper.connection.timeout.ms": 25_000}
    if under_tls:
        settings |= tls_settings(shop) | {"zookeeper.ssl.endpoint.identification.algorithm": ""}
    with socket.create_server(("127.0.0.2", port)):
        cluster, broker = lone_broker(new_cluster, secure, f"ensemble.test:{port}", settings)
        broker.launch(wrapper=two_addresses)
        broker.wait_until_serving()
        assert cluster.registered() == {1}


def text(value: bytes) -> bytes:
    return struct.pack(">i", len(value)) + value


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """A standalone server on a snapshot as 3.4 writes it, without `/zookeeper/config`."""
    with contextlib.closing(ZooKeeper(tmp_path_factory.mktemp("zookeeper"))) as server:
        header, no_sessions_or_acls, stat = b"ZKSN" + struct.pack(">iq", 2, -1), bytes(8), bytes(60)
        paths = [b"", b"/zookeeper", b"/zookeeper/quota"]
        znodes = b"".join(text(path) + text(b"") + struct.pack(">q", -1) + stat for path in paths)
        snapshot = header + no_sessions_or_acls + znodes + text(b"/")
        (server.data_dir / "version-2").mkdir(parents=True)
        seal = struct.pack(">q", zlib.adler32(snapshot)) + text(b"/")
        (server.data_dir / "version-2/snapshot.0").write_bytes(snapshot + seal)
        server.start()
        yield server


def test_a_server_upgraded_from_3_4_is_new_enough(new_cluster, upgraded):
    assert "[quota]" in zurau("zookeeper-shell", upgraded.address, "ls", "/zookeeper").stdout
    cluster = new_cluster(1, zookeeper=upgraded)
    cluster.write(cluster.create_topic(), [b"x"])


def test_a_server_that_lacks_the_requests_of_3_5_is_too_old(upgraded):
    create2, unimplemented = struct.pack(">i", 15), -6

    def play_3_4(listener):
        """Passes requests on one at a time, but answers the newer kind of create as 3.4 does."""
        client, server = (
            listener.accept()[0],
            socket.create_connection(("127.0.0.1", upgraded.port)),
        )
        with client, server, contextlib.suppress(OSError, struct.error):
            while (request := read_frame(client))[4:8] != create2:
                server.sendall(text(request))
                client.sendall(text(read_frame(server)))
            client.sendall(text(request[:4] + struct.pack(">qi", 0, unimplemented)))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=play_3_4, args=[listener], daemon=True).start()
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        assert "too old" in zurau("zookeeper-shell", address, "ls", "/", check=False).stderr


def read_frame(connection) -> bytes:
    [size] = struct.unpack(">i", connection.recv(4, socket.MSG_WAITALL))
    return connection.recv(size, socket.MSG_WAITALL)
