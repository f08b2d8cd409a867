"""Which new secrets a running broker takes, which it refuses, and how it stores passwords."""

import json
import os
import re
import ssl

import pytest

from harness import Error, Wire, wait_until, zurau
from harness.access import AUTHORIZER
from harness.certificates import STORE_PASSWORD, Authority
from harness.secured import (
    BROKER,
    PLAIN,
    SCRAM,
    add_listeners,
    alter_broker,
    logs_in,
    shown_certificate,
    store_scram,
    tls_context,
    tls_wire,
)

DYNAMIC = 2
OF_USERS = "listener.name.login.plain.sasl.jaas.config"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("old"), "old")


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("new"), "new")


def bundle(*authorities):
    return "".join(each.certificate.read_text() for each in authorities)


def with_stores(broker, holder, *trusted):
    broker.keystore, broker.truststore = broker.directory / "own.pem", broker.directory / "ca.pem"
    broker.keystore.write_text(holder.pem().read_text())
    broker.truststore.write_text(bundle(*trusted))
    broker.holder = holder
    broker.settings |= {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": broker.keystore,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": broker.truststore,
    }


def after_writing(broker, files, pattern):
    """Writes the files, and waits for a new line of the log."""
    start = len(broker.log())
    for file, text in files.items():
        file.write_text(text)
    wait_until(lambda: re.search(pattern, broker.log()[start:]), f"{pattern!r} from {broker}")


def assert_brokers_connect(cluster):
    """A new controller connects to every broker anew."""
    epoch = cluster.controller_epoch()
    cluster.zk.delete("/controller")
    wait_until(lambda: cluster.controller_epoch() > epoch, "a new controller")
    cluster.write(cluster.create_topic(), [b"x"])


@pytest.fixture(scope="module")
def pair(new_module_cluster, old, new, tmp_path_factory):
    """Broker 1 trusts a third authority too, which broker 2 does not. Their certificates come from
    different authorities, and they show none when they dial."""
    cluster = new_module_cluster(2, {"password.encoder.secret": "encoder-secret"}, start=False)
    cluster.third = Authority(tmp_path_factory.mktemp("third"), "third")
    with_stores(cluster[1], old.issue("one"), old, new, cluster.third)
    with_stores(cluster[2], new.issue("two"), old, new)
    for broker in cluster.brokers.values():
        broker.ports = add_listeners(broker, PEERS="SSL")
    cluster.start()
    wait_until(lambda: cluster.znode("/zurau/peer_security/2"), "broker 2 to publish its trust")
    return cluster


def mistakes(pair, old, new):
    """By name: the store, its new text, and the cause for which it is refused."""
    other, trusted = old.issue("other"), bundle(old, new)
    whole = other.pem().read_text()
    return {
        "half a keystore": ("keystore", whole[: len(whole) - 200], "malformed"),
        "an empty keystore": ("keystore", "", "holds no private key"),
        "another key": (
            "keystore",
            other.key.read_text() + pair[1].holder.certificate.read_text(),
            "no certificate for its key",
        ),
        "expired": ("keystore", old.issue("late", days=-1).pem().read_text(), "expired on"),
        "another host": (
            "keystore",
            old.issue("away", host="DNS:elsewhere.test").pem().read_text(),
            "not valid for 127.0.0.1",
        ),
        "unknown to a peer": (
            "keystore",
            pair.third.issue("early").pem().read_text(),
            "broker 2 could not connect to this one",
        ),
        "half a truststore": ("truststore", trusted[: len(trusted) - 200], "malformed"),
        "without its own authority": ("truststore", bundle(new), "could not connect to itself"),
        "without a peer's": ("truststore", bundle(old), "could not connect to broker 2"),
    }


def test_a_file_that_would_do_harm_is_refused_with_its_cause(pair, old, new):
    broker = pair[1]
    for name, (store, text, cause) in mistakes(pair, old, new).items():
        file = getattr(broker, store)
        good = file.read_text()
        after_writing(broker, {file: text}, f"PEERS keeps its {store}: .*{cause}")
        shown = shown_certificate(broker.ports["PEERS"], tls_context(old.certificate))
        assert shown == broker.holder.certificate.read_text(), name
        if store == "truststore":
            assert_brokers_connect(pair)
        file.write_text(good)
    assert "now uses" not in broker.log()


def test_a_setting_that_would_do_harm_is_refused_with_its_cause(pair, old, tmp_path):
    broker, prefix = pair[1], "listener.name.peers.ssl"
    os.mkfifo(tmp_path / "pipe")
    locked = {
        f"{prefix}.keystore.type": "PKCS12",
        f"{prefix}.keystore.location": old.issue("locked").pkcs12(),
        f"{prefix}.keystore.password": "wrong-secret",
    }
    for changes, cause in [
        ({"ssl.keystore.location": "a"}, "as listener.name.LISTENER.ssl.keystore.location"),
        ({"listener.name.peer.ssl.keystore.location": "a"}, "which has plaintext, peers"),
        ({"listener.name.plaintext.ssl.keystore.location": "a"}, "is for TLS"),
        ({"listener.name.peers.plain.sasl.jaas.config": "a-secret"}, "no SASL mechanism"),
        ({f"{prefix}.keystore.location": tmp_path / "pipe"}, "not a regular file"),
        (locked, "password"),
        ({f"{prefix}.truststore.location": ""}, "no truststore is named"),
        ({f"{prefix}.truststore.location": old.certificate}, "could not connect to broker 2"),
    ]:
        answer = alter_broker(broker, changes)
        assert answer.error_code == Error.INVALID_REQUEST
        assert cause in answer.error_message and "-secret" not in answer.error_message
    valid = locked | {f"{prefix}.keystore.password": STORE_PASSWORD}
    assert alter_broker(broker, valid, validate_only=True).error_code == Error.NONE
    assert pair.znode("/config/brokers/1") is None
    assert "now uses" not in broker.log()


def test_brokers_that_all_get_an_authority_and_its_certificate_at_once_take_both(
    new_cluster, old, new
):
    rights = {
        "ssl.client.auth": "required",
        "ssl.principal.mapping.rules": "RULE:CN=(.*),O=zurau/$1/",
        "authorizer.class.name": AUTHORIZER,
        "super.users": "User:ANONYMOUS;User:kafka",
    }
    cluster, before, after = new_cluster(2, rights, False), old.issue("kafka"), new.issue("kafka")
    for broker in cluster.brokers.values():
        with_stores(broker, before, old)
        add_listeners(broker, PEERS="SSL")
    cluster.start()
    for broker in cluster.running():
        broker.truststore.write_text(bundle(old, new))
        broker.keystore.write_text(after.pem().read_text())
    for broker in cluster.running():
        broker.wait_for_log("now uses its new .*keystore")
    assert_brokers_connect(cluster)

    powerless = {cluster[1].keystore: new.issue("nobody").pem().read_text()}
    after_writing(cluster[1], powerless, 'would be "nobody", who has no right to ClusterAction')


def test_no_session_is_resumed_under_an_authority_that_was_removed(new_cluster, old, new):
    settings = {"ssl.client.auth": "required", "ssl.enabled.protocols": "TLSv1.2,TLSv1.3"}
    broker = new_cluster(1, settings, start=False)[1]
    with_stores(broker, new.issue("server"), old, new)
    port, holder, sessions = add_listeners(broker, TLS="SSL")["TLS"], old.issue("client"), []
    broker.start()
    for version in ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3:
        context = tls_context(new.certificate, holder)
        context.maximum_version = version
        first = tls_wire(port, context)
        assert first.is_served()
        with tls_wire(port, context, first.socket.session) as second:
            assert second.is_served() and second.socket.session_reused
            sessions.append((first, context, second.socket.session))

    after_writing(broker, {broker.truststore: bundle(new)}, "now uses its new truststore")

    for first, context, session in sessions:
        with first:
            assert first.is_served(), "an open connection stays"
        with pytest.raises((ssl.SSLError, ConnectionError)):
            tls_wire(port, context, session).call("ApiVersions", 0)


def with_users(new_cluster, **settings):
    broker = new_cluster(1, settings, start=False)[1]
    broker.login_port = add_listeners(broker, LOGIN="SASL_PLAINTEXT")["LOGIN"]
    broker.settings |= {"sasl.enabled.mechanisms": "PLAIN", OF_USERS: users("first-secret")}
    return broker


def users(password):
    return f'{PLAIN} user_alice="{password}";'


def password_of(broker):
    def is_right(password):
        with Wire(broker.login_port) as wire:
            return logs_in(wire, "alice", password)

    [right] = filter(is_right, ["first-secret", "second-secret", "third-secret"])
    return right


def test_a_password_is_stored_only_encrypted_and_outlasts_a_new_encoder_secret(new_cluster):
    broker = with_users(new_cluster)
    cluster, change = broker.cluster, {OF_USERS: users("second-secret")}
    broker.start()
    assert "password.encoder.secret" in alter_broker(broker, change).error_message
    assert cluster.znode("/config/brokers/1") is None

    broker.settings["password.encoder.secret"] = "one-secret"
    broker.restart()
    assert alter_broker(broker, change).error_code == Error.NONE
    assert password_of(broker) == "second-secret"
    stored = cluster.znode("/config/brokers/1")["config"][OF_USERS]
    assert "encryptedPassword:" in stored and "-secret" not in stored
    with broker.wire() as wire:
        resource = {"resource_type": BROKER, "resource_name": "1", "configuration_keys": None}
        answer = wire.call("DescribeConfigs", 2, resources=[resource], include_synonyms=True)
    [entry] = [each for each in answer.results[0].configs if each.name == OF_USERS]
    assert (entry.value, entry.is_sensitive, entry.config_source) == (None, True, DYNAMIC)
    assert "-secret" not in str(answer) + broker.log()

    broker.stop()
    broker.settings["password.encoder.secret"] = "another-secret"
    assert "under another password.encoder.secret" in broker.fail_to_start()
    broker.start("--override", "password.encoder.old.secret=one-secret")
    broker.wait_for_log("password.encoder.old.secret is no longer needed")
    broker.restart()
    assert password_of(broker) == "second-secret"

    # What cannot be decrypted brings the file's password back no more than it counts itself.
    by_hand = {"version": 1, "config": {OF_USERS: users("third-secret")}}
    cluster.zk.set("/config/brokers/1", json.dumps(by_hand).encode())
    notice = json.dumps({"version": 2, "entity_path": "brokers/1"}).encode()
    cluster.zk.create("/config/changes/config_change_", notice, sequence=True)
    broker.wait_for_log("it is not an encrypted password")
    assert password_of(broker) == "second-secret"
    assert "-secret" not in broker.log()
    assert alter_broker(broker, {OF_USERS: None}).error_code == Error.NONE
    assert password_of(broker) == "first-secret"


def test_a_broker_starts_with_the_keystore_that_a_tool_stored_while_it_was_down(new_cluster, new):
    broker = new_cluster(1, {"password.encoder.secret": "encoder-secret"}, start=False)[1]
    port, holder = add_listeners(broker, TLS="SSL")["TLS"], new.issue("stored")
    broker.settings["ssl.keystore.location"] = broker.directory / "long-gone.jks"
    prefix = "listener.name.tls.ssl.keystore"
    added = f"{prefix}.location={holder.pkcs12()},{prefix}.password={STORE_PASSWORD}"
    alter = ["configs", "--alter", "--entity-type", "brokers", "--entity-name", 1, "--add-config"]
    tool = broker.cluster.zookeeper_tool

    assert "password.encoder.secret" in tool(*alter, added, check=False).stderr
    tool(*alter, f"{added},password.encoder.secret=encoder-secret")
    assert "-secret" not in str(broker.cluster.znode("/config/brokers/1"))
    broker.start()
    assert shown_certificate(port, tls_context(new.certificate)) == holder.certificate.read_text()


def test_a_changed_password_renews_no_login_and_a_mistake_in_the_file_changes_nothing(new_cluster):
    broker = with_users(new_cluster, **{"connections.max.reauth.ms": 600_000})
    broker.start()
    file = broker.directory / "server.properties"
    text = file.read_text().replace("first-secret", "second-secret")
    with Wire(broker.login_port) as wire:
        assert logs_in(wire, "alice", "first-secret")
        after_writing(broker, {file: text[:-6]}, "keeps its PLAIN users: .*expected")
        after_writing(broker, {file: text + "num.partitions=many"}, "keeps its earlier settings")
        assert password_of(broker) == "first-secret"

        after_writing(broker, {file: text + "num.partitions=7"}, "now uses its new PLAIN users")
        assert password_of(broker) == "second-secret"
        assert wire.is_served()
        assert not logs_in(wire, "alice", "first-secret")
    nobody = text.replace(users("second-secret"), f"{PLAIN};")
    after_writing(broker, {file: nobody + "num.partitions=7"}, "now uses its new PLAIN users")
    with Wire(broker.login_port) as wire:
        assert not logs_in(wire, "alice", "second-secret"), "the last user can be removed too"
    described = broker.cluster.tool("configs", "--describe", "--all", "--broker", 1).stdout
    assert " num.partitions=1 " in described, "only secrets follow the file"
    assert "-secret" not in broker.log() + described


def with_login(broker, mechanism, jaas):
    broker.settings |= {
        "sasl.enabled.mechanisms": mechanism,
        "sasl.mechanism.inter.broker.protocol": mechanism,
        "password.encoder.secret": "encoder-secret",
        f"listener.name.peers.{mechanism.lower()}.sasl.jaas.config": jaas,
    }


def test_brokers_that_log_in_with_plain_go_over_to_a_second_user(new_cluster):
    def jaas(user, **passwords):
        known = " ".join(f'user_{name}="{password}"' for name, password in passwords.items())
        return f'{PLAIN} username="{user}" password="{passwords[user]}" {known};'

    def refusal(broker, user, **passwords):
        change = {"listener.name.peers.plain.sasl.jaas.config": jaas(user, **passwords)}
        return alter_broker(broker, change).error_message or ""

    cluster = new_cluster(2, start=False)
    for broker in cluster.brokers.values():
        add_listeners(broker, PEERS="SASL_PLAINTEXT")
        with_login(broker, "PLAIN", jaas("blue", blue="old"))
    cluster.start()
    one, two = cluster.running()

    assert 'broker 2 logs in as "blue"' in refusal(one, "blue", blue="new")
    assert "could not connect to broker 2" in refusal(one, "green", blue="old", green="new")
    assert not refusal(two, "blue", blue="old", green="new")
    assert not refusal(one, "green", blue="old", green="new")
    assert 'broker 2 logs in as "blue"' in refusal(one, "green", green="new")
    assert_brokers_connect(cluster)
    assert not refusal(two, "green", green="new")
    assert not refusal(one, "green", green="new")
    assert_brokers_connect(cluster)


def test_a_broker_restarts_with_either_scram_password_in_the_middle_of_the_change(new_cluster):
    def jaas(password):
        return f'{SCRAM} username="broker" password="{password}";'

    cluster = new_cluster(2, {"controller.socket.timeout.ms": 5000}, start=False)
    store_scram(cluster, "broker", "old-secret")
    for broker in cluster.brokers.values():
        add_listeners(broker, PEERS="SASL_PLAINTEXT")
        with_login(broker, "SCRAM-SHA-256", jaas("old-secret"))
    cluster.start(controller=2)
    one, two = cluster.running()
    topic = cluster.create_topic(assignment=[[2, 1], [1, 2]])
    change = {"listener.name.peers.scram-sha-256.sasl.jaas.config": jaas("new-secret")}
    assert "not that of a stored" in alter_broker(two, change).error_message

    store_scram(cluster, "broker", "new-secret")
    for password in ("old-secret", "new-secret"):
        with_login(one, "SCRAM-SHA-256", jaas(password))
        one.restart()
        cluster.assert_replicas_identical(topic)
        assert_brokers_connect(cluster)

    published = cluster.znode("/zurau/peer_security/2")
    shell = ["zookeeper-shell", cluster.zookeeper_connect, "get", "/zurau/peer_security/2"]
    assert "stored_key" in str(published) and "stored_key" not in zurau(*shell).stdout
    assert alter_broker(two, change).error_code == Error.NONE
    wait_until(lambda: cluster.znode("/zurau/peer_security/2") != published, "the new credential")

    # Once the last broker has left the old password, no znode but a broker's own brings it back.
    cluster.zk.create("/zurau/peer_security/3", json.dumps(published).encode(), ephemeral=True)
    one.stop()
    with_login(one, "SCRAM-SHA-256", jaas("old-secret"))
    assert "cannot log in" in one.fail_to_start("--override", "controller.socket.timeout.ms=1000")
