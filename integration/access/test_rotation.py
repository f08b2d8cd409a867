"""An authority and every password are replaced under load, by the steps of docs/security.md."""

import contextlib
import itertools
import re
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import kafka
import pytest

from harness import PATIENCE, Load, Relay, fresh, wait_until
from harness.certificates import Authority
from harness.secured import (
    PLAIN,
    SCRAM,
    add_listeners,
    logs_in,
    logs_in_with_scram,
    shown_certificate,
    store_scram,
    tls_context,
    tls_wire,
)

PROVIDER = "org.apache.kafka.common.config.provider.DirectoryConfigProvider"
OF_USERS = "listener.name.clients.plain.sasl.jaas.config"
OF_LOGIN = "listener.name.peers.scram-sha-256.sasl.jaas.config"
LISTENERS = ("PEERS", "CLIENTS")


class Keeper:
    """One way in which a broker is given its secrets."""

    def __init__(self, broker, **secrets):
        self.broker, self.secrets = broker, secrets
        self.folder = broker.directory / "secrets"
        self.folder.mkdir()
        broker.settings |= {"ssl.keystore.type": "PKCS12", "ssl.truststore.type": "PEM"}
        self.prepare()

    def write_files(self, folder):
        holder, password = self.secrets["keystore"]
        (folder / "own.p12").write_bytes(holder.pkcs12(password).read_bytes())
        (folder / "trusted.pem").write_text(self.trusted())

    def trusted(self):
        return "".join(each.certificate.read_text() for each in self.secrets["truststore"])

    def users(self):
        pairs = (f'user_{name}="{password}"' for name, password in self.secrets["users"].items())
        return f"{PLAIN} {' '.join(pairs)};"

    def login(self):
        return f'{SCRAM} username="broker" password="{self.secrets["login"]}";'

    def prepare(self):
        self.write_files(self.folder)
        self.broker.settings |= {
            "ssl.keystore.location": self.folder / "own.p12",
            "ssl.keystore.password": self.secrets["keystore"][1],
            "ssl.truststore.location": self.folder / "trusted.pem",
            OF_USERS: self.users(),
            OF_LOGIN: self.login(),
        }

    def launch(self):
        self.broker.launch()

    def replace(self, part, secret):
        """Gives the broker a new secret, and waits until each listener that has it uses it."""
        lines = {"users": ["CLIENTS now uses its new PLAIN users"], "login": ["its new login"]}
        lines = lines.get(part, [f"{name} now uses its new {part}" for name in LISTENERS])
        before = [self.broker.log().count(line) for line in lines]
        self.secrets[part] = secret
        self.deliver(part)
        wait_until(
            lambda: all(self.broker.log().count(it) > was for it, was in zip(lines, before)),
            f"{self.broker} to use its new {part}",
        )


class EditedInPlace(Keeper):
    """The stores are overwritten, and the passwords are in server.properties."""

    def deliver(self, _):
        self.prepare()
        self.broker.write_settings()


class MountedByKubernetes(Keeper):
    """Each file is a link through `..data`, which is turned to a new folder. The keystore's
    password comes from a config provider, and the others from a JAAS file."""

    def prepare(self):
        self.deliver(None)
        for name in ("own.p12", "trusted.pem", "password", "jaas.conf"):
            (self.folder / name).symlink_to(f"..data/{name}")
        self.broker.settings |= {
            "config.providers": "mounted",
            "config.providers.mounted.class": PROVIDER,
            "ssl.keystore.location": self.folder / "own.p12",
            "ssl.keystore.password": f"${{mounted:{self.folder}:password}}",
            "ssl.truststore.location": self.folder / "trusted.pem",
        }

    def launch(self):
        option = f"-Djava.security.auth.login.config={self.folder / 'jaas.conf'}"
        self.broker.launch(wrapper=["env", f"KAFKA_OPTS={option}"])

    def deliver(self, _):
        version = self.folder / fresh("..version")
        version.mkdir()
        self.write_files(version)
        (version / "password").write_text(self.secrets["keystore"][1])
        sections = {"peers": self.login(), "clients": self.users()}
        text = "".join(f"{name}.KafkaServer {{ {it} }};\n" for name, it in sections.items())
        (version / "jaas.conf").write_text(text)
        (self.folder / "..data_tmp").symlink_to(version.name)
        (self.folder / "..data_tmp").rename(self.folder / "..data")


class DynamicSettings(Keeper):
    """`zurau configs` names new files, and the broker stores the passwords in ZooKeeper."""

    def prepare(self):
        super().prepare()
        self.broker.settings["password.encoder.secret"] = "encoder-secret"

    def deliver(self, part):
        version = self.folder / fresh("version")
        version.mkdir()
        self.write_files(version)
        of_stores = {
            "truststore": {"ssl.truststore.location": version / "trusted.pem"},
            "keystore": {
                "ssl.keystore.location": version / "own.p12",
                "ssl.keystore.password": self.secrets["keystore"][1],
            },
        }
        changes = {"users": {OF_USERS: self.users()}, "login": {OF_LOGIN: self.login()}}.get(part)
        changes = changes or {
            f"listener.name.{listener.lower()}.{name}": value
            for listener in LISTENERS
            for name, value in of_stores[part].items()
        }
        file = version / "changes.properties"
        file.write_text("".join(f"{name}={value}\n" for name, value in changes.items()))
        entity = ["--entity-type", "brokers", "--entity-name", self.broker.id]
        self.broker.cluster.tool("configs", "--alter", *entity, "--add-config-file", file)


class Newcomers:
    """Inside `with`, one new kafka-python producer after another writes to every partition."""

    def __init__(self, topic, **settings):
        self._topic, self._settings, self._rounds = topic, settings, 0
        self._stopping, self._thread = threading.Event(), ThreadPoolExecutor(1)

    def __enter__(self):
        self._running = self._thread.submit(self._write)
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._running.result()

    def go_on(self, **changes):
        """Waits until a producer that was made with these changes has written."""
        self._settings = self._settings | changes
        goal = self._rounds + 2
        wait_until(lambda: self._rounds >= goal or self._running.done(), "a new producer's writes")
        assert not self._running.done(), self._running.exception()

    def _write(self):
        while not self._stopping.wait(0.05):
            producer = kafka.KafkaProducer(
                acks="all", retries=0, enable_idempotence=False, **self._settings
            )
            for sent in [producer.send(self._topic, b"x", partition=it) for it in range(3)]:
                sent.get(PATIENCE)
            producer.close()
            self._rounds += 1


def librdkafka(trusted, holder, mechanism, user, password):
    return {
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(trusted),
        "ssl.key.location": str(holder.key),
        "ssl.certificate.location": str(holder.certificate),
        "sasl.mechanism": mechanism,
        "sasl.username": user,
        "sasl.password": password,
    }


@pytest.mark.timeout(600)
def test_an_authority_and_every_password_are_replaced_with_no_failed_request(
    new_cluster, tmp_path, tmp_path_factory
):
    old, new = (Authority(tmp_path_factory.mktemp(name), name) for name in ("old", "new"))
    old_client, new_client = old.issue("client"), new.issue("client")
    both = tmp_path / "both.pem"
    both.write_text(old.certificate.read_text() + new.certificate.read_text())
    cluster = new_cluster(
        start=False,
        settings={
            "listener.name.peers.ssl.client.auth": "required",
            "listener.name.peers.sasl.enabled.mechanisms": "SCRAM-SHA-256",
            "listener.name.clients.ssl.client.auth": "required",
            "listener.name.clients.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256",
            "sasl.mechanism.inter.broker.protocol": "SCRAM-SHA-256",
            "min.insync.replicas": 3,
            "replica.lag.time.max.ms": 120_000,
        },
    )
    store_scram(cluster, "broker", "old-broker-secret")
    store_scram(cluster, "loader", "old-loader-secret")
    keepers, ports, relays = [], [], []
    kinds = (MountedByKubernetes, EditedInPlace, DynamicSettings)
    for broker, kind in zip(cluster.brokers.values(), kinds):
        ports.append(add_listeners(broker, PEERS="SASL_SSL", CLIENTS="SASL_SSL"))
        relays.append(Relay(ports[-1]["PEERS"]))
        advertised = broker.settings["listeners"]
        advertised = advertised.replace(f":{ports[-1]['PEERS']},", f":{relays[-1].port},")
        broker.settings["advertised.listeners"] = advertised
        secrets = {
            "truststore": [old],
            "keystore": (old.issue(f"broker-{broker.id}"), "old-store-secret"),
            "users": {"shop": "old-shop-secret"},
            "login": "old-broker-secret",
        }
        keepers.append(kind(broker, **secrets))
    bootstrap = ",".join(f"127.0.0.1:{each['CLIENTS']}" for each in ports)

    with contextlib.ExitStack() as stack:
        for keeper, relay in zip(keepers, relays):
            stack.enter_context(relay)
            keeper.launch()
        for keeper in keepers:
            keeper.broker.wait_until_serving()
        cluster.start()
        loaded, visited = (cluster.create_topic(partitions=3) for _ in range(2))
        pids, trouble = [broker.pid for broker in cluster.running()], []

        # This producer keeps its connections and its old secrets throughout. It repeats nothing,
        # so that a failed request or a closed connection shows.
        settings = librdkafka(both, old_client, "SCRAM-SHA-256", "loader", "old-loader-secret")
        settings |= {"enable.idempotence": False, "retries": 0, "error_cb": trouble.append}
        load = stack.enter_context(Load(bootstrap, loaded, 3, settings=settings))
        newcomers = Newcomers(
            visited,
            bootstrap_servers=bootstrap,
            security_protocol="SASL_SSL",
            ssl_context=tls_context(both, old_client),
            sasl_mechanism="PLAIN",
            sasl_plain_username="shop",
            sasl_plain_password="old-shop-secret",
        )
        stack.enter_context(newcomers)

        def reconnect_brokers():
            """No write is acknowledged again until every follower has opened a new connection."""
            for relay in relays:
                relay.cut()
                relay.heal()
            # That is more than can have been replicated before the cut, and not yet acknowledged.
            load.wait_for_progress(80)

        def on_every_broker(part, secret_of):
            """The brokers reconnect while one has the new secret and the others do not."""
            keepers[0].replace(part, secret_of(keepers[0].broker))
            reconnect_brokers()
            with ThreadPoolExecutor() as threads:
                list(threads.map(lambda it: it.replace(part, secret_of(it.broker)), keepers[1:]))
            newcomers.go_on()
            keepers.append(keepers.pop(0))

        load.wait_for_progress()
        on_every_broker("truststore", lambda _: [old, new])
        issued = {each: new.issue(f"broker-{each}") for each in cluster.brokers}
        on_every_broker("keystore", lambda broker: (issued[broker.id], "new-store-secret"))
        newcomers.go_on(ssl_context=tls_context(new.certificate, new_client))
        on_every_broker("truststore", lambda _: [new])

        store_scram(cluster, "broker", "new-broker-secret")
        for broker in cluster.running():
            broker.wait_for_log("password is not that of the stored SCRAM-SHA-256 credential")
        reconnect_brokers()
        # Only the brokers keep the old password.
        with tls_wire(ports[0]["PEERS"], tls_context(both, new_client)) as wire:
            assert not logs_in_with_scram(wire, "broker", "old-broker-secret")
        on_every_broker("login", lambda _: "new-broker-secret")

        store_scram(cluster, "loader", "new-loader-secret")
        on_every_broker("users", lambda _: {"shop": "old-shop-secret", "shop2": "new-shop-secret"})
        newcomers.go_on(sasl_plain_username="shop2", sasl_plain_password="new-shop-secret")
        on_every_broker("users", lambda _: {"shop2": "new-shop-secret"})
        reconnect_brokers()
        epoch = cluster.controller_epoch()
        cluster.zk.delete("/controller")
        wait_until(lambda: cluster.controller_epoch() > epoch, "a new controller")
        cluster.write(cluster.create_topic(), [b"the new controller has reached every broker"])

        newcomers.__exit__()
        load.__exit__(None)
        assert (trouble, load.failures) == ([], [])
        assert [broker.pid for broker in cluster.running()] == pids
        for broker in cluster.running():
            # The one refused login is that of the old password above.
            refusals = re.findall("keeps its|is refused|was refused|not accept our", broker.log())
            assert refusals == ["was refused"] * (broker.id == 1), broker.log()
            assert "-secret" not in broker.log()
        assert "-secret" not in str(cluster.znode("/config/brokers/3"))
        load.bootstrap = cluster.bootstrap
        load.assert_nothing_lost()
        cluster.assert_replicas_identical(loaded)

    for (own, holder), name in itertools.product(zip(ports, issued.values()), LISTENERS):
        shown = shown_certificate(own[name], tls_context(new.certificate, new_client))
        assert shown == holder.certificate.read_text()
        for context in tls_context(old.certificate, new_client), tls_context(both, old_client):
            with pytest.raises((ssl.SSLError, ConnectionError)):
                shown_certificate(own[name], context)
    for own in ports:
        with tls_wire(own["CLIENTS"], tls_context(both, new_client)) as wire:
            assert not logs_in(wire, "shop", "old-shop-secret")
        for user, age in itertools.product(("broker", "loader"), ("old", "new")):
            with tls_wire(own["CLIENTS"], tls_context(both, new_client)) as wire:
                assert logs_in_with_scram(wire, user, f"{age}-{user}-secret") == (age == "new")
