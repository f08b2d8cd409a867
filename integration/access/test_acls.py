"""ACLs on a cluster whose brokers are bound by them too: clients, sessions, znodes and the tool."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import confluent_kafka
import kafka
import pytest
from confluent_kafka import KafkaError, KafkaException, admin

from harness import PATIENCE, Error, Relay, batch, records_in, wait_until, zurau
from harness.access import (
    ALLOW,
    AUTHORIZER,
    DENY,
    EVERY_ACL,
    MATCH,
    OPERATIONS,
    PREFIXED,
    Acl,
    guarded_cluster,
    logged_in,
    login_address,
    login_settings,
    set_acls,
)
from harness.classroom import Console
from harness.coordinators import stable, started_producer
from harness.transcript import Transcript

REFUSED = Error.TOPIC_AUTHORIZATION_FAILED


def in_zookeeper(cluster, *arguments, **options):
    target = f"zookeeper.connect={cluster.zookeeper_connect}"
    return zurau("acls", "--authorizer-properties", target, *arguments, **options)


def listed(broker, version=1, **changes):
    with broker.wire() as wire:
        answer = wire.call("DescribeAcls", version, **EVERY_ACL | changes)
    assert answer.error_code == Error.NONE
    return {(it.resource_name, acl.principal) for it in answer.resources for acl in it.acls}


def add(cluster, *arguments):
    """Adds ACLs with the tool, and waits until every broker has them."""
    cluster.tool("acls", "--add", *arguments)
    stored = json.loads(in_zookeeper(cluster, "--list", "--output", "json").stdout)
    wanted = {(row["name"], row["principal"]) for row in stored}
    wait_until(lambda: all(listed(it) == wanted for it in cluster.running()), "the ACLs to spread")


def librdkafka(cluster, user):
    return {
        "bootstrap.servers": login_address(cluster[1]),
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "PLAIN",
        "sasl.username": user,
        "sasl.password": f"{user}-secret",
    }


@pytest.fixture(scope="module")
def three(new_module_cluster):
    """The brokers are no super users: ClusterAction is all that they have."""
    between_brokers = {
        "security.inter.broker.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism.inter.broker.protocol": "PLAIN",
    }
    cluster = guarded_cluster(new_module_cluster, 3, **between_brokers)
    cluster.zk.ensure_path("/")
    brokers = ["--allow-principal", "User:broker", "--operation", "ClusterAction", "--cluster"]
    in_zookeeper(cluster, "--add", *brokers)
    cluster.start()
    return cluster


@pytest.fixture(scope="module")
def lone(new_module_cluster):
    cluster = guarded_cluster(new_module_cluster, 1)
    cluster.start()
    return cluster[1]


def test_the_producer_and_consumer_roles_are_enough_for_real_clients(three):
    topic = three.create_topic()
    producing = ["--producer", "--transactional-id", "pay-", "--resource-pattern-type", "prefixed"]
    add(three, "--allow-principal", "User:alice", "--topic", "topic-", *producing)
    add(three, "--allow-principal", "User:bob", "--topic", topic, "--consumer", "--group", "audit")

    producer = confluent_kafka.Producer(librdkafka(three, "alice") | {"transactional.id": "pay-1"})
    producer.init_transactions(PATIENCE)
    producer.begin_transaction()
    producer.produce(topic, b"paid")
    producer.commit_transaction(PATIENCE)
    consumer = kafka.KafkaConsumer(
        topic,
        bootstrap_servers=login_address(three[2]),
        security_protocol="SASL_PLAINTEXT",
        sasl_mechanism="PLAIN",
        sasl_plain_username="bob",
        sasl_plain_password="bob-secret",
        group_id="audit",
        auto_offset_reset="earliest",
        isolation_level="read_committed",
        consumer_timeout_ms=int(PATIENCE * 1000),
    )
    assert next(consumer).value == b"paid"
    consumer.commit()
    assert consumer.topics() == {topic}
    consumer.close()
    three.assert_replicas_identical(topic)

    errors = []
    intruder = confluent_kafka.Producer(librdkafka(three, "bob"))
    intruder.produce(topic, b"forged", on_delivery=lambda error, _: errors.append(error.code()))
    intruder.flush(PATIENCE)
    assert errors == [KafkaError.TOPIC_AUTHORIZATION_FAILED]


def test_the_console_sees_and_does_only_what_its_user_may(lone, tmp_path):
    cluster = lone.cluster
    seen, hidden = cluster.create_topic(), cluster.create_topic()
    for topic in (seen, hidden):
        cluster.write(topic, [b"one"])
    set_acls(lone, Acl("Read", "Topic", seen))
    login = 'x.PlainLoginModule required username="alice" password="alice-secret";'
    file = tmp_path / "client.properties"
    file.write_text(
        f"security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.jaas.config={login}"
    )
    console, place = Console(tmp_path / "console.log"), ["--zookeeper", cluster.zookeeper_connect]
    console.start("console", *place, "--listen", "127.0.0.1:0", "--command-config", file)
    try:
        wait_until(lambda: console.pushed("vitals")["records"] == {seen: 1}, "the console to look")
        wait_until(lambda: console.get("messages", topic=seen)["messages"], "the message")
        assert (
            "authoriz" in console.request(f"/api/messages?topic={hidden}").read().decode().lower()
        )
        assert console.request("/api/topic/delete", {"topic": seen}).status == 422
    finally:
        console.kill()


def test_librdkafka_creates_describes_and_deletes_acls(three):
    client = admin.AdminClient({"bootstrap.servers": three.bootstrap})
    entry = ("User:carol", "10.0.0.1", admin.AclOperation.READ, admin.AclPermissionType.DENY)
    group, patterns = admin.ResourceType.GROUP, admin.ResourcePatternType
    binding = admin.AclBinding(group, "报表-", patterns.PREFIXED, *entry)
    covering = admin.AclBindingFilter(group, "报表-1", patterns.MATCH, *entry)

    client.create_acls([binding])[binding].result()
    wait_until(lambda: client.describe_acls(covering).result() == [binding], "the ACL to show")
    assert client.delete_acls([covering])[covering].result() == [binding]

    with pytest.raises(KafkaException) as refusal:
        admin_of_bob = admin.AdminClient(librdkafka(three, "bob"))
        admin_of_bob.create_acls([binding])[binding].result()
    assert refusal.value.args[0].code() == KafkaError.CLUSTER_AUTHORIZATION_FAILED


def test_kafka_python_creates_describes_and_deletes_acls(three):
    api = kafka.admin
    pattern = api.ResourcePattern(api.ResourceType.TOPIC, "ledger")
    acl = api.ACL("User:dave", "*", api.ACLOperation.WRITE, api.ACLPermissionType.ALLOW, pattern)

    with closing(kafka.KafkaAdminClient(bootstrap_servers=three[1].address)) as client:
        assert client.create_acls([acl]) == {"succeeded": [acl], "failed": []}
        wait_until(lambda: client.describe_acls(acl)[0] == [acl], "the ACL to show")
        assert client.delete_acls([acl]) == [(acl, [acl], kafka.errors.NoError)]


def test_acls_added_at_once_through_several_brokers_are_all_kept(three):
    def grant(number):
        creation = Acl("Read", "Group", "crowded", f"user-{number}").creation()
        with three[number % 3 + 1].wire() as wire:
            return wire.call("CreateAcls", 1, creations=[creation]).results[0].error_code

    with ThreadPoolExecutor(6) as pool:
        assert not any(pool.map(grant, range(30)))
    assert len(three.znode("/kafka-acl/Group/crowded")["acls"]) == 30


def test_only_cluster_action_reads_past_the_high_watermark(three):
    leader = three.controller()
    follower = next(broker for broker in three.running() if broker is not leader)
    topic = three.create_topic(assignment=[[leader.id, follower.id]])
    add(three, "--allow-principal", "User:bob", "--operation", "Read", "--topic", topic)
    follower.freeze()
    try:
        with leader.wire() as root, logged_in(leader, "bob") as bob:
            assert root.produce(topic, batch([b"uncommitted"]), acks=1).error_code == Error.NONE
            assert len(records_in(root.fetch(topic, replica_id=-2).records)) == 1
            for replica_id in (-1, -2, -3):
                answer = bob.fetch(topic, replica_id=replica_id)
                assert (answer.error_code, answer.records or b"") == (Error.NONE, b"")
            assert bob.fetch(topic, 1, replica_id=follower.id).error_code == REFUSED
            assert root.list_offset(topic).offset == 0, "the forged fetch moved the watermark"
    finally:
        follower.thaw()


def test_a_partition_in_a_fetch_session_is_refused_once_its_acl_is_revoked(lone):
    topic = lone.cluster.create_topic()
    set_acls(lone, Acl("Read", "Topic", topic))
    with lone.wire() as root, logged_in(lone) as alice:
        alice.send_fetch(topic, session_epoch=0)
        session = alice.receive().session_id
        patient = {"session_id": session, "max_wait_ms": int(PATIENCE * 1000), "min_bytes": 1}
        alice.send("Fetch", 11, session_epoch=1, **patient)
        set_acls(lone)
        root.produce(topic, batch([b"secret"]))
        answer = alice.receive_fetch()
        assert (answer.error_code, answer.records or b"") == (REFUSED, b"")

        set_acls(lone, Acl("Read", "Topic", topic))
        alice.send("Fetch", 11, session_epoch=2, **patient)
        assert records_in(alice.receive_fetch().records)[0].value == b"secret"


def test_pipelined_produces_are_each_judged_by_their_own_topic(lone):
    mine, theirs = lone.cluster.create_topic(), lone.cluster.create_topic()
    set_acls(
        lone,
        Acl("Write", "Topic", mine, host="127.0.0.1"),
        Acl("Write", "Topic", theirs, host="10.0.0.1"),
    )
    with logged_in(lone) as wire:
        wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        for topic in [mine, theirs, theirs] * 20:
            wire.send_produce(topic, batch([b"x"]))
        wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
        assert [wire.receive_produce().error_code for _ in range(60)] == [0, REFUSED, REFUSED] * 20

        data = [{"index": 0, "records": batch([b"x"])}]
        both = [{"name": name, "partition_data": data} for name in (mine, theirs)]
        answers = wire.call("Produce", 8, acks=1, topic_data=both).responses
    errors = {each.name: each.partition_responses[0].error_code for each in answers}
    assert errors == {mine: Error.NONE, theirs: REFUSED}
    assert (len(lone.cluster.read(mine)), lone.cluster.read(theirs)) == (21, [])


def test_metadata_creates_a_topic_only_for_a_user_who_may(lone):
    def ask():
        return wire.call("Metadata", 9, topics=[{"name": "new"}]).topics[0].error_code

    with logged_in(lone) as wire:
        set_acls(lone, Acl("Write", "Topic", "new"))
        assert ask() == REFUSED
        assert not lone.cluster.zk.exists("/brokers/topics/new")
        set_acls(lone, Acl("Write", "Topic", "new"), Acl("Create", "Topic", "ne", pattern=PREFIXED))
        wait_until(lambda: ask() == Error.NONE, "the topic")


def test_a_new_topic_s_settings_are_told_only_to_a_user_who_may_describe_them(lone):
    set_acls(lone, Acl("Create"), Acl("AlterConfigs", "Topic", "told"))
    topics = [{"name": it, "num_partitions": 1, "replication_factor": 1} for it in ("told", "not")]
    with logged_in(lone) as wire:
        told, untold = wire.call("CreateTopics", 5, topics=topics, validate_only=True).topics
    assert told.configs and not told.topic_config_error_code
    assert (untold.error_code, untold.topic_config_error_code) == (Error.NONE, REFUSED)
    assert not untold.configs


def test_authorized_operations_are_the_users_own(lone):
    def names(field):
        codes = field if isinstance(field, set) else {it for it in range(32) if field >> it & 1}
        return {name for name, code in OPERATIONS.items() if code in codes}

    topic = lone.cluster.create_topic()
    no_deleting = Acl("Delete", "Group", "*", user="*", permission=DENY)
    set_acls(
        lone, Acl("Write", "Topic", topic), Acl("Alter"), Acl("All", "Group", "g"), no_deleting
    )
    asking = {f"include_{it}_authorized_operations": True for it in ("cluster", "topic")}
    with logged_in(lone) as wire:
        answer = wire.call("Metadata", 9, topics=[{"name": topic}], **asking)
        assert names(answer.authorized_operations) == {"Alter", "Describe"}
        assert names(answer.topics[0].authorized_operations) == {"Write", "Describe"}

        def described():
            wire.call("FindCoordinator", 3, key="g")
            asked = {"groups": ["g"], "include_authorized_operations": True}
            [group] = wire.call("DescribeGroups", 5, **asked).groups
            return None if group.error_code else group

        assert names(wait_until(described, "the group").authorized_operations) == {
            "Read",
            "Describe",
        }


def test_invalid_acls_are_refused_one_by_one_and_store_nothing(lone):
    set_acls(lone)
    good = Acl("Read", "Group", "good").creation()
    mistakes = {
        "empty": {"resource_name": ""},
        "cannot store": {"resource_name": "../Cluster/kafka-cluster"},
        "control character": {"resource_name": "a\0"},
        "kafka-cluster": {"resource_type": 4},
        "principalType": {"principal": "alice"},
        "Prefixed": {"resource_pattern_type": MATCH},
        "IdempotentWrite": {"operation": 1},
        "Allow": {"permission_type": 9},
    }
    with lone.wire() as wire:
        creations = [good, *(good | mistake for mistake in mistakes.values())]
        stored, *refused = wire.call("CreateAcls", 1, creations=creations).results
        filters = [EVERY_ACL | {"operation": 0}, EVERY_ACL | {"permission_type": DENY}]
        deletions = wire.call("DeleteAcls", 1, filters=filters).filter_results
    assert stored.error_code == Error.NONE
    for result, cause in zip(refused, mistakes, strict=True):
        assert result.error_code == Error.INVALID_REQUEST and cause in result.error_message
    assert [each.error_code for each in deletions] == [Error.INVALID_REQUEST, Error.NONE]
    assert listed(lone) == {("good", "User:alice")}


def test_version_0_knows_only_literal_patterns(lone):
    set_acls(lone, Acl("Read", "Topic", "whole"), Acl("Read", "Topic", "part", pattern=PREFIXED))
    assert listed(lone, version=0) == {("whole", "User:alice")}
    with lone.wire() as wire:
        [result] = wire.call("DeleteAcls", 0, filters=[EVERY_ACL]).filter_results
    assert [(it.resource_name, it.permission_type) for it in result.matching_acls] == [
        ("whole", ALLOW)
    ]


def test_the_tool_asks_before_removing_and_names_mistakes(lone):
    def acls(*arguments, stdin=""):
        return lone.cluster.tool("acls", *arguments, stdin=stdin, check=False)

    set_acls(lone, Acl("Read", "Topic", "a"), Acl("Read", "Topic", "*", "bob"), Acl("Alter"))
    assert "User:alice" not in acls("--list", "--principal", "User:bob").stdout
    covering_a = ["--remove", "--topic", "a", "--resource-pattern-type", "MATCH"]
    assert "--force" in acls(*covering_a).stderr
    acls(*covering_a, stdin="n\n")
    assert len(listed(lone)) == 3
    acls(*covering_a, stdin="y\r\n")
    assert listed(lone) == {("kafka-cluster", "User:alice")}

    adding = ["--add", "--allow-principal", "User:a"]
    for arguments, cause in [
        (adding, "Name a resource"),
        (["--add", "--topic", "a"], "--allow-principal"),
        ([*adding, "--group", "g", "--operation", "write"], "only the operations Read, Delete"),
        ([*adding, "--topic", "a", "--resource-pattern-type", "any"], "literal or prefixed"),
    ]:
        result = acls(*arguments)
        assert result.returncode == 1 and cause in result.stderr
    assert len(listed(lone)) == 1


def test_a_tool_tells_a_forbidden_topic_from_a_missing_one(lone, tmp_path):
    topic, file = lone.cluster.create_topic(), tmp_path / "client.properties"
    set_acls(lone)
    file.write_text("".join(f"{name}={value}\n" for name, value in login_settings().items()))
    for command in [
        ["get-offsets", "--command-config", file, "--topic", topic],
        ["console-consumer", "--consumer.config", file, "--topic", topic],
        ["explain", "--command-config", file, topic],
    ]:
        done = zurau(*command, "--bootstrap-server", login_address(lone), check=False)
        assert done.returncode == 1 and "this user needs an ACL" in done.stderr, command


def test_a_transaction_that_acls_hide_is_not_taken_to_hang(lone, tmp_path):
    cluster, file = lone.cluster, tmp_path / "client.properties"
    file.write_text("".join(f"{name}={value}\n" for name, value in login_settings().items()))
    topic, producer = cluster.create_topic(), started_producer(cluster)
    producer.add(topic)
    assert producer.produce(topic, b"undecided") == Error.NONE
    tool = ["transactions", "--command-config", file, "--bootstrap-server", login_address(lone)]
    find = [*tool, "find-hanging", "--max-transaction-timeout", 0, "--topic", topic]
    abort = [*tool, "abort", "--topic", topic, "--partition", 0, "--start-offset", 0]

    reads = Acl("Read", "Topic", "*")
    for rights in [reads], [reads, Acl("Alter")], [reads, Acl("ClusterAction")]:
        set_acls(lone, *rights)
        for command in find, abort:
            done = zurau(*command, check=False)
            assert done.returncode == 1 and "ACLs may hide its transactional id" in done.stderr
    set_acls(lone, reads, Acl("Describe", "TransactionalId", producer.name))
    assert topic not in zurau(*find).stdout
    assert stable(cluster, topic) == (0, 1, [])


def test_kafka_acls_replays_and_leaves_kafkas_znodes(new_cluster, kafka_fixtures, tmp_path):
    cluster = guarded_cluster(new_cluster, 1)
    cluster.start()

    def unordered(text):
        return sorted(sorted(map(str.strip, block.splitlines())) for block in text.split("\n\n"))

    transcript = Transcript(kafka_fixtures / "cli/kafka-acls.txt", cluster, tmp_path, unordered)
    transcript.replay(normalise=str)
    # Kafka's tool went on to list at a broker that had not heard of the change yet.
    transcript.replay(normalise=lambda text: text.split("Current ACLs")[0])
    rows = [line.split("\t") for line in (kafka_fixtures / "znodes.txt").read_text().splitlines()]
    recorded = {row[0]: row[3] for row in rows if row[0].startswith("/kafka-acl")}
    assert len(recorded) == 19
    for path, data in recorded.items():
        assert (cluster.zk.get(path)[0] or b"<null>").decode() == data

    wait_until(lambda: len(listed(cluster[1])) == 3, "the broker to hear of both")
    transcript.replay_until("--allow-principal carol")
    assert "principalType:principalName" in transcript.replay(normalise=lambda _: None).stderr
    transcript.assert_finished()


def test_a_malformed_znode_never_opens_what_it_guarded(new_cluster):
    cluster = guarded_cluster(new_cluster, 1, **{"allow.everyone.if.no.acl.found": True})
    cluster.start()
    guarded, unguarded = cluster.create_topic(), cluster.create_topic()
    set_acls(cluster[1], Acl("All", "Topic", guarded, permission=DENY))

    cluster.zk.set(f"/kafka-acl/Topic/{guarded}", b'{"version":1,"acls":[')
    change = f"Topic:{guarded}".encode()
    cluster.zk.create("/kafka-acl-changes/acl_changes_", change, sequence=True)
    cluster[1].wait_for_log("Keeping the earlier ACLs")
    with logged_in(cluster[1]) as wire:
        assert [wire.fetch(it).error_code for it in (guarded, unguarded)] == [REFUSED, Error.NONE]

    cluster[1].stop()
    assert f"/kafka-acl/Topic/{guarded} is malformed" in cluster[1].fail_to_start()


def test_a_change_missed_without_a_session_is_taken_up_with_the_next(new_cluster, zookeeper):
    relay = Relay(zookeeper.port)
    cluster = guarded_cluster(new_cluster, 1, **{"zookeeper.session.timeout.ms": 2000})
    cluster[1].settings["zookeeper.connect"] = f"127.0.0.1:{relay.port}{cluster.chroot}"
    try:
        cluster.start()
        set_acls(cluster[1], Acl("Read", "Topic", "revoked"))
        relay.cut()
        wait_until(lambda: not cluster.registered(), "the session to expire")
        assert listed(cluster[1]) == {("revoked", "User:alice")}
        cluster.zk.delete("/kafka-acl/Topic/revoked")
        relay.heal()
        wait_until(lambda: not listed(cluster[1]), "the ACL to go")
    finally:
        relay.close()


def test_without_an_authorizer_the_acl_apis_say_so(new_cluster):
    cluster = new_cluster(1)
    assert "No Authorizer" in cluster.tool("acls", "--list", check=False).stderr
    with cluster[1].wire() as wire:
        results = wire.call("CreateAcls", 1, creations=[Acl("All").creation()]).results
        results += wire.call("DeleteAcls", 1, filters=[EVERY_ACL]).filter_results
    assert [each.error_code for each in results] == [Error.SECURITY_DISABLED] * 2
    assert not cluster.zk.exists("/kafka-acl")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"authorizer.class.name": "org.example.Authorizer"}, "cannot load Java classes"),
        ({"authorizer.class.name": AUTHORIZER, "super.users": "admin"}, "super.users"),
        ({"zookeeper.set.acl": True}, "Client section"),
    ],
)
def test_protection_that_cannot_be_given_stops_the_start(new_cluster, settings, cause):
    assert cause in new_cluster(1, settings, start=False)[1].fail_to_start()


@pytest.mark.parametrize("version", [2, 3])
def test_the_flexible_versions_create_list_and_delete(lone, version):
    set_acls(lone)
    acl = Acl("Write", "Topic", "flexible-", pattern=PREFIXED)
    topic = lone.cluster.create_topic(f"flexible-{version}")
    with lone.wire() as wire, logged_in(lone) as alice:
        [created] = wire.call("CreateAcls", version, creations=[acl.creation()]).results
        assert created.error_code == Error.NONE
        assert listed(lone, version) == {("flexible-", "User:alice")}
        assert alice.produce(topic, batch([b"x"])).error_code == Error.NONE
        [deleted] = wire.call("DeleteAcls", version, filters=[EVERY_ACL]).filter_results
        assert [it.resource_name for it in deleted.matching_acls] == ["flexible-"]
        assert alice.produce(topic, batch([b"x"])).error_code == REFUSED


def test_acls_on_users_are_stored_where_kafka_2_4_ignores_them(lone):
    cluster, create_tokens = lone.cluster, 13
    set_acls(lone)
    assert not cluster.zk.exists("/kafka-acl/User")
    flags = ["--allow-principal", "User:alice", "--user-principal", "User:bob"]
    flags += ["--operation", "CreateTokens"]

    assert cluster.tool("acls", "--add", *flags).stdout.startswith(
        "Adding ACLs for resource `ResourcePattern(resourceType=USER, name=User:bob, "
        "patternType=LITERAL)`: \n \t(principal=User:alice, host=*, operation=CREATE_TOKENS, "
    )
    assert cluster.znode("/kafka-acl/User/User:bob")["acls"][0]["operation"] == "CreateTokens"
    assert (listed(lone, 3), listed(lone, 2)) == ({("User:bob", "User:alice")}, set())
    with lone.wire() as wire:
        misplaced = Acl("All", "Topic", "t").creation() | {"operation": create_tokens}
        [refused] = wire.call("CreateAcls", 3, creations=[misplaced]).results
    assert refused.error_code == Error.INVALID_REQUEST
    cluster.tool("acls", "--remove", "--force", *flags)
    assert listed(lone, 3) == set()
