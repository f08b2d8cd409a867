"""Each kind of broker reads the passwords that the other stores, and admits the other's login."""

import pytest

from harness import Error, wait_until
from harness.certificates import Authority
from harness.secured import (
    SCRAM,
    add_listeners,
    alter_broker,
    shown_certificate,
    store_scram,
    tls_context,
)

from .java import Kind


@pytest.mark.timeout(900)
@pytest.mark.parametrize("cipher", ["AES/CBC/PKCS5Padding", "AES/GCM/NoPadding"])
def test_a_stored_keystore_password_outlasts_a_swap(mixed_cluster, tmp_path, cipher):
    settings = {
        "password.encoder.secret": "encoder-secret",
        "password.encoder.cipher.algorithm": cipher,
        "ssl.keystore.type": "PKCS12",
        "ssl.keystore.password": "first",
    }
    broker = mixed_cluster([Kind.ZURAU], settings, start=False)[1]
    authority, port = Authority(tmp_path), add_listeners(broker, TLS="SSL")["TLS"]
    context, prefix = tls_context(authority.certificate), "listener.name.tls.ssl.keystore"

    def keystore(password):
        holder = authority.issue("broker")
        return holder.pkcs12(password).rename(tmp_path / password), holder.certificate.read_text()

    broker.settings["ssl.keystore.location"], _ = keystore("first")
    broker.start()
    for password, successor in [("second", Kind.KAFKA), ("third", Kind.ZURAU)]:
        file, certificate = keystore(password)
        change = {f"{prefix}.location": file, f"{prefix}.password": password}
        assert alter_broker(broker, change).error_code == Error.NONE
        wait_until(lambda new=certificate: shown_certificate(port, context) == new, "the keystore")
        broker.stop()
        broker.kind = successor
        broker.start()
        assert shown_certificate(port, context) == certificate
    broker.stop()


@pytest.mark.timeout(900)
def test_the_two_kinds_log_in_to_each_other_with_scram(mixed_cluster):
    settings = {
        "sasl.enabled.mechanisms": "SCRAM-SHA-256",
        "sasl.mechanism.inter.broker.protocol": "SCRAM-SHA-256",
        "listener.name.peers.scram-sha-256.sasl.jaas.config": (
            f'{SCRAM} username="broker" password="broker-secret";'
        ),
    }
    cluster = mixed_cluster([Kind.ZURAU, Kind.KAFKA], settings, start=False)
    store_scram(cluster, "broker", "broker-secret")
    for broker in cluster.brokers.values():
        add_listeners(broker, PEERS="SASL_PLAINTEXT")
    cluster.start(controller=1)
    topic = cluster.create_topic(assignment=[[1, 2], [2, 1]], config={"min.insync.replicas": 2})
    for partition in range(2):
        cluster.write(topic, [b"x"], partition)
    cluster.assert_replicas_identical(topic)
