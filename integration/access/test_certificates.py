"""Keys, certificates and stores as common guides make them: for brokers, tools and clients."""

import socket
import ssl

import pytest

from harness import Error, Wire, free_port, run, zurau
from harness.certificates import STORE_PASSWORD, Workshop

NEW_KEY = "keytool -genkeypair -keypass $P -dname CN=localhost"
EXPORT = "openssl pkcs12 -export -passout pass:$P -inkey own.key -in own.crt"
TRUST_CA = "keytool -importcert -alias CARoot -file ca.crt"
HAS_DSA_SUITES = "DHE-DSS" in run("openssl", "ciphers", "ALL").stdout


@pytest.fixture
def shop(tmp_path):
    workshop = Workshop(tmp_path)
    workshop.authority()
    return workshop


def stores(shop, keystore="own.pem", truststore="ca.crt"):
    settings = {}
    for role, name in ("keystore", keystore), ("truststore", truststore):
        settings[f"ssl.{role}.location"] = shop / name
        if name.endswith((".pem", ".crt")):
            settings[f"ssl.{role}.type"] = "PEM"
        else:
            settings[f"ssl.{role}.password"] = STORE_PASSWORD
    return settings


def with_tls(new_cluster, *settings_of_brokers, between_brokers="PLAINTEXT"):
    """Each broker has a listener at `tls_port` that demands a certificate. None is started."""
    cluster = new_cluster(len(settings_of_brokers), start=False)
    for broker, settings in zip(cluster.brokers.values(), settings_of_brokers, strict=True):
        broker.tls_port = free_port()
        listeners = f"PLAINTEXT://{broker.address},SSL://{{}}:{broker.tls_port}"
        broker.settings |= {
            "listeners": listeners.format("127.0.0.1"),
            "advertised.listeners": listeners.format("localhost"),
            "security.inter.broker.protocol": between_brokers,
            "ssl.client.auth": "required",
        } | settings
    return cluster


def serving(new_cluster, settings):
    cluster = with_tls(new_cluster, settings)
    cluster.start()
    return cluster[1]


def list_topics(shop, broker, settings, host="localhost"):
    lines = (f"{name}={value}\n" for name, value in settings.items())
    (shop / "client.properties").write_text("security.protocol=SSL\n" + "".join(lines))
    server = ["--bootstrap-server", f"{host}:{broker.tls_port}"]
    config = ["--command-config", shop / "client.properties"]
    return zurau("topics", *server, *config, "--list", check=False)


def kafkas_manual(shop, kind="JKS", key="RSA"):
    """Version 1 certificates with the host in the common name alone."""
    own = f"-keystore own.jks -storetype {kind}"
    shop.run(
        f"{NEW_KEY} {own} -alias localhost -keyalg {key}",
        f"keytool -certreq {own} -alias localhost -file request",
        "openssl x509 -req -CA ca.crt -CAkey ca.key -in request -out own.crt -CAcreateserial",
        f"{TRUST_CA} {own}",
        f"keytool -importcert {own} -alias localhost -file own.crt",
    )
    return stores(shop, "own.jks", "own.jks")


def one_pkcs12_file_for_both(shop):
    return kafkas_manual(shop, "PKCS12")


def the_dsa_key_of_java_8(shop):
    return kafkas_manual(shop, key="DSA")


def one_pkcs12_file_of_java_8(shop):
    shop.issue("own")
    legacy = "-J-Dkeystore.pkcs12.legacy"
    shop.run(f"{EXPORT} -legacy -out own.p12", f"{TRUST_CA} -keystore own.p12 {legacy}")
    return stores(shop, "own.p12", "own.p12")


def one_pkcs12_file_under_triple_des(shop):
    shop.issue("own")
    shop.run(f"{EXPORT} -certpbe PBE-SHA1-3DES -out own.p12", f"{TRUST_CA} -keystore own.p12")
    return stores(shop, "own.p12", "own.p12")


def p521(shop):
    shop.authority(options="-newkey ec -pkeyopt ec_paramgen_curve:P-521 -sha512")
    curve = "ec -pkeyopt ec_paramgen_curve:P-521"
    shop.issue("own", extensions="subjectAltName=DNS:localhost", key=curve, options="-sha512")
    return stores(shop)


def a_self_signed_authority_as_the_brokers_own(shop):
    shop.authority("localhost")
    shop.run("cat localhost.crt localhost.key > own.pem")
    return stores(shop, "own.pem", "own.pem")


def a_self_signed_key_entry_trusts_itself(shop):
    shop.run(f"{NEW_KEY} -keystore own.jks -keyalg RSA")
    return stores(shop, "own.jks", "own.jks")


def an_intermediate_authority(shop):
    shop.issue("middle", "/CN=middle", "basicConstraints=CA:TRUE")
    shop.issue("own", by="middle")
    shop.run("cat ca.crt middle.crt > chain.pem", f"{EXPORT} -certfile chain.pem -out own.p12")
    return stores(shop, "own.p12")


def only_the_intermediate_is_trusted(shop):
    return an_intermediate_authority(shop) | stores(shop, "own.p12", "middle.crt")


def a_jks_truststore_without_its_password(shop):
    shop.issue("own", extensions="subjectAltName=DNS:localhost")
    shop.run(f"{TRUST_CA} -keystore trust.jks -storetype JKS")
    return stores(shop) | {
        "ssl.truststore.type": "JKS",
        "ssl.truststore.location": shop / "trust.jks",
    }


def an_encrypted_pem_key(shop):
    shop.issue("own", extensions="subjectAltName=DNS:localhost")
    shop.run("openssl pkcs8 -topk8 -in own.key -passout pass:$P | cat - own.crt > own.pem")
    return stores(shop) | {"ssl.key.password": STORE_PASSWORD}


def pem_text_in_the_settings(shop):
    shop.issue("own", extensions="subjectAltName=DNS:localhost")
    files = {
        "ssl.keystore.key": "own.key",
        "ssl.keystore.certificate.chain": "own.crt",
        "ssl.truststore.certificates": "ca.crt",
    }
    return {
        name: (shop / it).read_text().strip().replace("\n", " \\\n") for name, it in files.items()
    }


def a_suite_without_aead(shop):
    shop.issue("own", extensions="subjectAltName=DNS:localhost")
    suites = "TLS_EMPTY_RENEGOTIATION_INFO_SCSV,TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA384"
    return stores(shop) | {"ssl.cipher.suites": suites}


def tls_1_3_alone(shop):
    shop.issue("own", key="ed25519")
    return stores(shop) | {"ssl.enabled.protocols": "TLSv1.3"}


@pytest.mark.parametrize(
    "recipe",
    [
        kafkas_manual,
        one_pkcs12_file_for_both,
        pytest.param(
            the_dsa_key_of_java_8,
            marks=pytest.mark.skipif(not HAS_DSA_SUITES, reason="OpenSSL has no suite for DSA"),
        ),
        one_pkcs12_file_of_java_8,
        one_pkcs12_file_under_triple_des,
        p521,
        a_self_signed_authority_as_the_brokers_own,
        a_self_signed_key_entry_trusts_itself,
        an_intermediate_authority,
        only_the_intermediate_is_trusted,
        a_jks_truststore_without_its_password,
        an_encrypted_pem_key,
        pem_text_in_the_settings,
        a_suite_without_aead,
        tls_1_3_alone,
    ],
)
def test_what_guides_make_works_between_brokers_and_for_tools(new_cluster, shop, recipe):
    settings = recipe(shop)
    cluster = with_tls(new_cluster, settings, settings, between_brokers="SSL")
    cluster.start()
    topic = cluster.create_topic()
    cluster.write(topic, [b"x" * 100_000])
    cluster.assert_replicas_identical(topic)
    listed = list_topics(shop, cluster[1], settings)
    assert topic in listed.stdout, listed.stderr


@pytest.mark.skipif(HAS_DSA_SUITES, reason="OpenSSL has suites for DSA")
def test_a_dsa_key_is_refused_with_the_cause_where_openssl_cannot_use_it(new_cluster, shop):
    message = with_tls(new_cluster, the_dsa_key_of_java_8(shop))[1].fail_to_start()
    assert "own.jks" in message and "its key is DSA" in message


def test_self_signed_brokers_of_one_name_trust_each_other_and_no_third(new_cluster, shop):
    for name in "abc":
        shop.run(f"{NEW_KEY} -keystore {name}.jks -keyalg EC")
    for name in "ab":
        shop.run(f"keytool -exportcert -rfc -keystore {name}.jks >> both.crt")
    first, second, third = (stores(shop, f"{name}.jks", "both.crt") for name in "abc")
    cluster = with_tls(new_cluster, first, second, between_brokers="SSL")
    cluster.start()
    topic = cluster.create_topic(partitions=2)
    for partition in 0, 1:
        cluster.write(topic, [b"x"], partition)
    cluster.assert_replicas_identical(topic)
    assert "TLS handshake failed" in list_topics(shop, cluster[1], third).stderr


def client_context(shop, name):
    """A client of another library's, which is content with any certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_ciphers("DEFAULT:@SECLEVEL=0")
    if name:
        context.load_cert_chain(shop / f"{name}.pem")
    return context


def is_served(shop, broker, name):
    with Wire(broker.tls_port) as wire:
        try:
            wire.socket = client_context(shop, name).wrap_socket(wire.socket)
            return wire.call("ApiVersions", 0).error_code == Error.NONE
        except (ssl.SSLError, ConnectionError):
            return False


def test_a_client_certificate_that_java_refuses_or_that_is_weak_is_refused(new_cluster, shop):
    shop.issue("own", extensions="subjectAltName=DNS:localhost")
    broker = serving(new_cluster, stores(shop))
    shop.issue("plain", "/CN=plain")
    assert is_served(shop, broker, "plain")

    shop.issue("forged", "/CN=admin", by="plain")
    shop.run("cat plain.crt >> forged.pem")
    shop.issue("server", extensions="extendedKeyUsage=serverAuth")
    shop.issue("agreeing", extensions="keyUsage=keyAgreement")
    shop.issue("late", options="-days -1")
    shop.issue("sha1", options="-sha1")
    shop.issue("short", key="rsa:1024")
    for name, cause in [
        ("forged", "CA:TRUE"),
        ("server", "clientAuth"),
        ("agreeing", "digitalSignature"),
        ("late", "expired"),
        ("sha1", "SHA-1"),
        ("short", "2048 bits"),
    ]:
        assert not is_served(shop, broker, name), name
        broker.wait_for_log(cause)


@pytest.mark.parametrize("store", ["own.p12", "own.jks"])
def test_the_issuer_in_a_keys_chain_is_not_trusted(new_cluster, shop, store):
    shop.issue("own")
    shop.issue("sibling")
    shop.run(
        f"{EXPORT} -certfile ca.crt -name own -caname root -out own.p12",
        "keytool -importkeystore -srckeystore own.p12 -srcstorepass $P -destkeystore own.jks"
        " -deststoretype JKS",
    )
    broker = serving(new_cluster, stores(shop, store, store))
    assert (is_served(shop, broker, "own"), is_served(shop, broker, "sibling")) == (True, False)


@pytest.mark.parametrize("prefix", ["", "listener.name.ssl."])
def test_a_sasl_listener_demands_a_certificate_only_by_its_own_setting(new_cluster, shop, prefix):
    shop.issue("own")
    sasl = {
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SSL:SASL_SSL",
        "sasl.enabled.mechanisms": "SCRAM-SHA-256",
        f"{prefix}ssl.client.auth": "required",
    }
    broker = serving(new_cluster, stores(shop) | sasl)
    assert is_served(shop, broker, "own")
    assert is_served(shop, broker, None) == (not prefix)


def test_a_client_with_a_certificate_resumes_its_session(new_cluster, shop):
    shop.issue("own")
    broker, context, session = serving(new_cluster, stores(shop)), client_context(shop, "own"), None
    for resumed in False, True:
        plain = socket.create_connection(("127.0.0.1", broker.tls_port))
        with context.wrap_socket(plain, session=session) as secured:
            assert secured.session_reused == resumed
            session = secured.session


@pytest.mark.parametrize(
    ("subject", "extensions", "host"),
    [
        ("/CN=localhost", "subjectAltName=DNS:other.test", "localhost"),
        ("/CN=localhost/CN=other.test", "", "localhost"),
        ("/CN=127.0.0.1", "", "127.0.0.1"),
    ],
)
def test_the_common_name_counts_only_where_it_does_for_java(
    new_cluster, shop, subject, extensions, host
):
    shop.issue("own", subject, extensions)
    broker = serving(new_cluster, stores(shop))
    assert f"not valid for {host}" in list_topics(shop, broker, stores(shop), host).stderr


@pytest.mark.parametrize(
    ("weakness", "cause"), [({"options": "-sha1"}, "SHA-1"), ({"key": "rsa:1024"}, "2048 bits")]
)
def test_a_weak_certificate_of_ones_own_is_refused_with_the_cause(
    new_cluster, shop, weakness, cause
):
    shop.issue("own", extensions="subjectAltName=DNS:localhost", **weakness)
    broker = with_tls(new_cluster, stores(shop))[1]
    for message in broker.fail_to_start(), list_topics(shop, broker, stores(shop)).stderr:
        assert cause in message
        assert "own.pem" in message


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("JKS", {"ssl.keystore.password": "wrong"}, "the password is wrong"),
        ("JKS", {"ssl.key.password": "wrong"}, "ssl.key.password"),
        ("PKCS12", {"ssl.keystore.password": "wrong"}, "the password is missing or wrong"),
        ("PKCS12", {"ssl.cipher.suites": "TLS_DH_anon_WITH_AES_128_GCM_SHA256"}, "no safe suite"),
    ],
)
def test_a_store_or_a_suite_that_cannot_be_used_stops_the_start(
    new_cluster, shop, kind, change, cause
):
    shop.run(f"{NEW_KEY} -keystore own.jks -storetype {kind} -keyalg EC")
    assert cause in with_tls(new_cluster, stores(shop, "own.jks") | change)[1].fail_to_start()


def test_javas_option_for_the_truststore_is_followed(new_cluster, shop, monkeypatch):
    shop.issue("own", extensions="subjectAltName=DNS:localhost")
    shop.run(f"{TRUST_CA} -keystore trust.jks -storetype JKS")
    broker = serving(new_cluster, stores(shop))
    keystore = {"ssl.keystore.type": "PEM", "ssl.keystore.location": shop / "own.pem"}
    assert "TLS handshake failed" in list_topics(shop, broker, keystore).stderr
    monkeypatch.setenv("KAFKA_OPTS", f"-Djavax.net.ssl.trustStore={shop / 'trust.jks'}")
    assert list_topics(shop, broker, keystore).returncode == 0
