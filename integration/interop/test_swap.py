"""Under load, each Java broker is replaced by zurau on the same settings and data, and back."""

import pytest

from chaos.workload import INTERNAL_TOPICS, PLAIN, TOPICS, Workload
from harness import Error, wait_until, zurau
from harness.access import AUTHORIZER, PREFIXED, Acl, set_acls
from harness.certificates import STORE_PASSWORD, Authority
from harness.secured import (
    SCRAM,
    add_listeners,
    logs_in_with_scram,
    store_scram,
    tls_context,
    tls_wire,
)

from .java import CLIENTS_OF_JAVA, LEVEL, Kind, Release, needs
from .verdicts import PIPELINED_PRODUCER, assert_no_java_errors, assert_topic_ids_agree, level_of

GROUP, TRANSACTION = 0, 1
EVERY_ROLE = ["controller", "leader", "follower", "groups", "transactions"]

pytestmark = pytest.mark.timeout(1800)
needs_3_9 = needs(Release.V3_9, "no other release has these levels")


def restore_preferred_leaders(cluster):
    """Afterwards each broker leads one partition of every topic, and follows the others."""

    def restored():
        with cluster.controller().wire() as wire:
            wire.call("ElectLeaders", 2, election_type=0, topic_partitions=None, timeout_ms=5000)
        return all(
            cluster.state(topic, partition).leader == replicas[0]
            for topic in TOPICS + INTERNAL_TOPICS
            for partition, replicas in enumerate(cluster.assignment(topic))
        )

    wait_until(restored, "the preferred leaders")


def roles(cluster):
    """Which kinds of broker play which role for the workload."""
    played = {("controller", cluster.controller().kind)}
    for partition in range(3):
        state = cluster.state(TOPICS[0], partition)
        played.add(("leader", cluster[state.leader].kind))
        played |= {("follower", cluster[each].kind) for each in state.isr if each != state.leader}
    with cluster.controller().wire() as wire:
        for role, key_type in [("groups", GROUP), ("transactions", TRANSACTION)]:
            for key in ("transactional-a", "transactional-b"):
                found = wire.call("FindCoordinator", 1, key=key, key_type=key_type)
                played.add((role, cluster[found.node_id].kind))
    return played


def restart(broker, workload, kind, end="stop"):
    """One step of a rolling restart, as the manual gives it."""
    if (broker.kind, kind) == (Kind.KAFKA, Kind.ZURAU):
        zurau("check", broker.write_settings())
    broker.cluster.tool("can-stop", "--broker", broker.id, "--all-in-sync", "--wait", 50)
    getattr(broker, end)()
    broker.kind = kind
    broker.start()
    workload.wait_until_replicated()
    restore_preferred_leaders(broker.cluster)
    workload.wait_for_progress()
    print(f"after a {end}: {broker}")


def controller_last(cluster):
    controller = cluster.controller()
    return sorted(cluster.running(), key=lambda each: each is controller)


def swap_there_and_back(cluster, connection=None, after_each=lambda broker: None):
    level = level_of(cluster[1])
    played_for_the_other_kind = set()
    with Workload(cluster, {**CLIENTS_OF_JAVA, **(connection or {})}) as workload:
        workload.wait_for_progress()
        for kind in (Kind.ZURAU, Kind.KAFKA):
            # The controller goes last, so that it has brokers of the other kind to command.
            for broker, end in zip(controller_last(cluster), ["stop", "crash", "stop"]):
                restart(broker, workload, kind, end)
                assert level_of(broker) == level
                after_each(broker)
                if any(each.kind is not kind for each in cluster.running()):
                    played_for_the_other_kind |= roles(cluster)
    workload.assert_sound()
    assert played_for_the_other_kind == {(role, kind) for role in EVERY_ROLE for kind in Kind}
    assert_no_java_errors(cluster, PIPELINED_PRODUCER)


@pytest.mark.parametrize(
    "level",
    [
        pytest.param(None, id="unset"),
        *(pytest.param(level, marks=needs_3_9) for level in ["3.3", "2.8", "2.4"]),
    ],
)
def test_six_swaps_lose_and_double_nothing(new_mixed_cluster, level):
    swap_there_and_back(new_mixed_cluster([Kind.KAFKA] * 3, {LEVEL: level}))


def test_six_swaps_with_sasl_over_tls_and_acls_and_two_log_directories(new_mixed_cluster, tmp_path):
    authority, mechanism = Authority(tmp_path), "SCRAM-SHA-256"
    login = f'{SCRAM} username="broker" password="broker-secret";'
    settings = {
        LEVEL: None,
        "authorizer.class.name": AUTHORIZER,
        # The harness watches through a plaintext listener, which no broker or workload uses.
        "super.users": "User:broker;User:ANONYMOUS",
        "sasl.enabled.mechanisms": mechanism,
        "sasl.mechanism.inter.broker.protocol": mechanism,
        "listener.name.peers.scram-sha-256.sasl.jaas.config": login,
        "listener.name.clients.scram-sha-256.sasl.jaas.config": login,
        "ssl.keystore.type": "PKCS12",
        "ssl.keystore.location": authority.issue("broker").pkcs12(),
        "ssl.keystore.password": STORE_PASSWORD,
        "ssl.truststore.location": authority.truststore("JKS"),
        "ssl.truststore.password": STORE_PASSWORD,
    }
    cluster = new_mixed_cluster([Kind.KAFKA] * 3, settings, start=False)
    for user in ("broker", "alice", "bob"):
        store_scram(cluster, user, f"{user}-secret")
    ports = {}
    for broker in cluster.brokers.values():
        ports[broker] = add_listeners(broker, PEERS="SASL_SSL", CLIENTS="SASL_SSL")["CLIENTS"]
        broker.settings["log.dirs"] = f"{broker.log_dir}-a,{broker.log_dir}-b"
    cluster.start(controller=1)
    set_acls(
        cluster[1],
        *(Acl(operation, "Topic", topic) for operation in ("Read", "Write") for topic in TOPICS),
        Acl("Read", "Group", "*"),
        Acl("Write", "TransactionalId", "transactional-", pattern=PREFIXED),
        Acl("IdempotentWrite"),
    )

    def answer_to(user, broker):
        with tls_wire(ports[broker], tls_context(authority.certificate)) as wire:
            assert logs_in_with_scram(wire, user, f"{user}-secret")
            return wire.topic_metadata(PLAIN).error_code

    def check_access_and_directories(broker):
        assert answer_to("alice", broker) == Error.NONE
        assert answer_to("bob", broker) == Error.TOPIC_AUTHORIZATION_FAILED
        assert all(any(each.glob("*/*.log")) for each in broker.log_dirs)

    connection = {
        "bootstrap.servers": ",".join(f"127.0.0.1:{port}" for port in ports.values()),
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(authority.certificate),
        "sasl.mechanism": mechanism,
        "sasl.username": "alice",
        "sasl.password": "alice-secret",
    }
    swap_there_and_back(cluster, connection, check_access_and_directories)


@needs_3_9
@pytest.mark.parametrize("java_brokers", [0, 1])
def test_a_cluster_is_raised_from_2_4_to_3_9_and_kafka_opens_its_data(
    new_mixed_cluster, java_brokers
):
    kinds = [Kind.KAFKA] * java_brokers + [Kind.ZURAU] * (3 - java_brokers)
    cluster = new_mixed_cluster(kinds, {LEVEL: "2.4" if java_brokers else None})
    with Workload(cluster, CLIENTS_OF_JAVA) as workload:
        workload.wait_for_progress()
        assert {level_of(each) for each in cluster.running()} == {"2.4"}
        assert "topic_id" not in cluster.znode(f"/brokers/topics/{PLAIN}")

        # The controller goes first, so that a broker of the other level takes over from it.
        for broker in reversed(controller_last(cluster)):
            broker.settings[LEVEL] = "3.9"
            restart(broker, workload, broker.kind)
        assert {level_of(each) for each in cluster.running()} == {"3.9"}
        assert cluster.znode("/feature")["status"] == 1
        ids = assert_topic_ids_agree(cluster, TOPICS + INTERNAL_TOPICS)

        for broker in controller_last(cluster):
            broker.settings[LEVEL] = None
            if broker.kind is Kind.ZURAU:
                restart(broker, workload, Kind.KAFKA)
    workload.assert_sound()
    assert assert_topic_ids_agree(cluster, TOPICS + INTERNAL_TOPICS) == ids
    assert_no_java_errors(cluster, PIPELINED_PRODUCER)
