"""Every advertised API, sent by a user without rights, and then with exactly those it needs."""

import struct
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from harness import PATIENCE, Error, Wire, batch, string, wait_until
from harness.access import EVERY_ACL, Acl, guarded_cluster, logged_in, set_acls
from harness.coordinators import started_producer

TOPIC = Error.TOPIC_AUTHORIZATION_FAILED
GROUP = Error.GROUP_AUTHORIZATION_FAILED
CLUSTER = Error.CLUSTER_AUTHORIZATION_FAILED
TRANSACTION = Error.TRANSACTIONAL_ID_AUTHORIZATION_FAILED
MILLIS = int(PATIENCE * 1000)


@dataclass
class World:
    """What the requests are about. With the defaults, orders to a broker would be carried out."""

    topic: str
    group: str
    transaction: str
    log_dir: str
    controller_epoch: int = 1000
    stopping_broker: int = 1


@dataclass
class Row:
    """`needs` pairs each right, in the order checked, with what a user sees who lacks it."""

    key: int
    send: Callable[[Wire, World], object]
    needs: dict[str, object]
    open_answer: object = None


ROWS: dict[str, Row] = {}


def row(key, open_answer=None, **needs):
    def register(send):
        ROWS[send.__name__] = Row(key, send, needs, open_answer)
        return send

    return register


def raw_error(wire, key, body):
    """For APIs that kafka-python lacks. Each answers in v0 with an error code first."""
    wire.send_frame(struct.pack(">hhi", key, 0, 0) + string("wire") + body)
    return struct.unpack_from(">h", wire.receive_frame(), 4)[0]


def first_error(topics):
    return topics[0].partitions[0].error_code


def one_partition(world, **fields):
    return [{"name": world.topic, "partitions": [{"partition_index": 0, **fields}]}]


@row(0, Topic_Write=TOPIC)
def produce(wire, world):
    return wire.produce(world.topic, batch([b"x"])).error_code


@row(0, Topic_Write=TOPIC)
def produce_idempotently(wire, world):
    records = batch([b"x"], producer_id=9000, producer_epoch=0, sequence=0)
    return wire.produce(world.topic, records, transactional_id=world.transaction).error_code


@row(0, TransactionalId_Write=TRANSACTION, Topic_Write=TOPIC)
def produce_in_a_transaction(wire, world):
    records = batch([b"x"], producer_id=9000, producer_epoch=0, sequence=0, transactional=True)
    return wire.produce(world.topic, records, transactional_id=world.transaction).error_code


def fetched(wire, world, replica_id):
    answer = wire.fetch(world.topic, replica_id=replica_id)
    return answer.error_code, answer.high_watermark, bytes(answer.records or b"")


@row(1, Topic_Read=(TOPIC, -1, b""))
def fetch(wire, world):
    return fetched(wire, world, -1)


@row(1, Topic_Read=(TOPIC, -1, b""))
def fetch_as_inspector(wire, world):
    return fetched(wire, world, -2)


@row(1, Cluster_ClusterAction=(TOPIC, -1, b""))
def fetch_as_follower(wire, world):
    return fetched(wire, world, 2)


@row(2, Topic_Describe=(TOPIC, -1))
def list_offsets(wire, world):
    answer = wire.list_offset(world.topic)
    return answer.error_code, answer.offset


@row(3, Topic_Describe=(TOPIC, []))
def metadata(wire, world):
    answer = wire.call("Metadata", 9, topics=[{"name": world.topic}]).topics[0]
    return answer.error_code, answer.partitions


@row(3, Topic_Describe=[])
def metadata_of_all(wire, world):
    return wire.call("Metadata", 9, topics=None).topics


@row(4, Cluster_ClusterAction=CLUSTER)
def leader_and_isr(wire, world):
    state = string("planted") + struct.pack(">9i", 0, world.controller_epoch, 1, 0, 1, 1, 0, 1, 1)
    head = struct.pack(">iii", 1, world.controller_epoch, 1)
    return raw_error(wire, 4, head + state + struct.pack(">i", 0))


@row(5, Cluster_ClusterAction=CLUSTER)
def stop_replica(wire, world):
    head = struct.pack(">ii?i", 1, world.controller_epoch, True, 1)
    return raw_error(wire, 5, head + string(world.topic) + struct.pack(">i", 0))


@row(6, Cluster_ClusterAction=CLUSTER)
def update_metadata(wire, world):
    return raw_error(wire, 6, struct.pack(">iiii", 7, world.controller_epoch, 0, 0))


@row(7, Cluster_ClusterAction=CLUSTER)
def controlled_shutdown(wire, world):
    wire.send_frame(
        struct.pack(">hhi", 7, 1, 0) + string("") + struct.pack(">i", world.stopping_broker)
    )
    return struct.unpack_from(">h", wire.receive_frame(), 4)[0]


@row(56, Cluster_ClusterAction=CLUSTER)
def alter_partition(wire, world):
    answer = wire.call_flexible(56, 0, struct.pack(">iqB", 1, -1, 1))
    return struct.unpack_from(">h", answer, 4)[0]


@row(67, Cluster_ClusterAction=CLUSTER)
def allocate_producer_ids(wire, world):
    return struct.unpack_from(">h", wire.call_flexible(67, 0, struct.pack(">iq", 1, -1)), 4)[0]


def commit(wire, world, version, offset=7):
    topics = one_partition(world, committed_offset=offset)
    return first_error(
        wire.call("OffsetCommit", version, group_id=world.group, topics=topics).topics
    )


@row(8, Group_Read=GROUP, Topic_Read=TOPIC)
def offset_commit(wire, world):
    return commit(wire, world, 8)


@row(8, Group_Read=GROUP, Topic_Read=TOPIC)
def offset_commit_to_zookeeper(wire, world):
    return commit(wire, world, 0)


def committed(wire, world, version):
    topics = [{"name": world.topic, "partition_indexes": [0]}]
    answer = wire.call("OffsetFetch", version, group_id=world.group, topics=topics)
    found = [each for topic in answer.topics for each in topic.partitions]
    return [(each.error_code, each.committed_offset) for each in found] or answer.error_code


@row(9, Group_Describe=GROUP, Topic_Describe=[(TOPIC, -1)])
def offset_fetch(wire, world):
    return committed(wire, world, 6)


@row(9, Group_Describe=[(GROUP, -1)], Topic_Describe=[(TOPIC, -1)])
def offset_fetch_from_zookeeper(wire, world):
    return committed(wire, world, 0)


@row(9, Group_Describe=(GROUP, []), Topic_Describe=(Error.NONE, []))
def offset_fetch_of_all(wire, world):
    answer = wire.call("OffsetFetch", 6, group_id=world.group, topics=None)
    return answer.error_code, answer.topics


@row(9, Group_Describe=(GROUP, []), Topic_Describe=(Error.NONE, [TOPIC]))
def offset_fetch_in_a_batch(wire, world):
    topics = [{"name": world.topic, "partition_indexes": [0]}]
    [answer] = wire.call(
        "OffsetFetch", 9, groups=[{"group_id": world.group, "topics": topics}]
    ).groups
    return answer.error_code, [topic.partitions[0].error_code for topic in answer.topics]


def found_in_a_batch(wire, key, key_type):
    [found] = wire.call(
        "FindCoordinator", 6, coordinator_keys=[key], key_type=key_type
    ).coordinators
    return found.error_code, found.node_id


@row(10, Group_Describe=(GROUP, -1))
def find_coordinator_in_a_batch(wire, world):
    return found_in_a_batch(wire, world.group, 0)


@row(10, Cluster_ClusterAction=(CLUSTER, -1))
def find_share_coordinator(wire, world):
    return found_in_a_batch(wire, world.group, 2)


@row(10, Group_Describe=(GROUP, -1))
def find_coordinator(wire, world):
    answer = wire.call("FindCoordinator", 3, key=world.group, key_type=0)
    return answer.error_code, answer.node_id


@row(10, TransactionalId_Describe=(TRANSACTION, -1))
def find_transaction_coordinator(wire, world):
    answer = wire.call("FindCoordinator", 3, key=world.transaction, key_type=1)
    return answer.error_code, answer.node_id


@row(11, Group_Read=GROUP)
def join_group(wire, world):
    timeouts = {"session_timeout_ms": MILLIS, "rebalance_timeout_ms": MILLIS}
    protocol = {"protocol_type": "consumer", "protocols": [{"name": "range", "metadata": b""}]}
    return wire.call("JoinGroup", 3, group_id=world.group, **timeouts, **protocol).error_code


@row(12, Group_Read=GROUP)
def heartbeat(wire, world):
    return wire.call("Heartbeat", 4, group_id=world.group, member_id="m").error_code


@row(13, Group_Read=GROUP)
def leave_group(wire, world):
    return wire.call("LeaveGroup", 4, group_id=world.group, members=[{"member_id": "m"}]).error_code


@row(14, Group_Read=GROUP)
def sync_group(wire, world):
    return wire.call("SyncGroup", 4, group_id=world.group, member_id="m").error_code


@row(15, Group_Describe=(GROUP, ""))
def describe_groups(wire, world):
    answer = wire.call("DescribeGroups", 5, groups=[world.group]).groups[0]
    return answer.error_code, answer.group_state


def groups(wire):
    answer = wire.call("ListGroups", 3)
    return answer.error_code, [group.group_id for group in answer.groups]


@row(16, Group_Describe=(Error.NONE, []))
def list_groups(wire, world):
    return groups(wire)


@row(16, Cluster_Describe=(Error.NONE, []))
def list_all_groups(wire, world):
    return groups(wire)


@row(17, Error.ILLEGAL_SASL_STATE)
def sasl_handshake(wire, world):
    return wire.call("SaslHandshake", 0, mechanism="PLAIN").error_code


@row(18, Error.NONE)
def api_versions(wire, world):
    return wire.call("ApiVersions", 2).error_code


def create(wire, name):
    topics = [{"name": name, "num_partitions": 1, "replication_factor": 1}]
    return wire.call("CreateTopics", 5, topics=topics, timeout_ms=MILLIS).topics[0].error_code


@row(19, Topic_Create=TOPIC)
def create_topics(wire, world):
    return create(wire, world.topic)


@row(19, Cluster_Create=TOPIC)
def create_any_topic(wire, world):
    return create(wire, f"{world.topic}-new")


@row(20, Topic_Delete=TOPIC)
def delete_topics(wire, world):
    answer = wire.call("DeleteTopics", 4, topic_names=[world.topic], timeout_ms=MILLIS)
    return answer.responses[0].error_code


@row(21, Topic_Delete=TOPIC)
def delete_records(wire, world):
    topics = one_partition(world, offset=-1)
    return first_error(wire.call("DeleteRecords", 1, topics=topics, timeout_ms=MILLIS).topics)


def new_producer(wire, transaction):
    answer = wire.call(
        "InitProducerId", 2, transactional_id=transaction, transaction_timeout_ms=9000
    )
    return answer.error_code, answer.producer_id


@row(22, Cluster_IdempotentWrite=(CLUSTER, -1))
def init_producer_id(wire, world):
    return new_producer(wire, None)


@row(22, TransactionalId_Write=(TRANSACTION, -1))
def init_transactions(wire, world):
    return new_producer(wire, world.transaction)


def end_of_epoch(wire, world):
    topics = [{"topic": world.topic, "partitions": [{"partition": 0, "leader_epoch": 0}]}]
    answer = wire.call("OffsetForLeaderEpoch", 3, topics=topics).topics[0].partitions[0]
    return answer.error_code, answer.end_offset


@row(23, Topic_Describe=(TOPIC, -1))
def offset_for_leader_epoch(wire, world):
    return end_of_epoch(wire, world)


@row(23, Cluster_ClusterAction=(TOPIC, -1))
def offset_for_leader_epoch_as_follower(wire, world):
    return end_of_epoch(wire, world)


@row(24, TransactionalId_Write=TRANSACTION, Topic_Write=TOPIC)
def add_partitions_to_txn(wire, world):
    answer = wire.call(
        "AddPartitionsToTxn",
        1,
        v3_and_below_transactional_id=world.transaction,
        v3_and_below_topics=[{"name": world.topic, "partitions": [0]}],
    )
    return answer.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code


@row(24, Cluster_ClusterAction=CLUSTER)
def verify_a_transaction(wire, world):
    asked = {"transactional_id": world.transaction, "verify_only": True, "topics": []}
    return wire.call("AddPartitionsToTxn", 4, transactions=[asked]).error_code


@row(25, TransactionalId_Write=TRANSACTION, Group_Read=GROUP)
def add_offsets_to_txn(wire, world):
    ids = {"transactional_id": world.transaction, "group_id": world.group}
    return wire.call("AddOffsetsToTxn", 1, **ids).error_code


@row(26, TransactionalId_Write=TRANSACTION)
def end_txn(wire, world):
    return wire.call("EndTxn", 1, transactional_id=world.transaction).error_code


def write_marker(wire, world, commits):
    marker = {"producer_id": 9000, "topics": [{"name": world.topic, "partition_indexes": [0]}]}
    markers = [marker | {"transaction_result": commits}]
    return first_error(wire.call("WriteTxnMarkers", 0, markers=markers).markers[0].topics)


@row(27, Cluster_ClusterAction=CLUSTER)
def write_txn_markers(wire, world):
    return write_marker(wire, world, commits=True)


@row(27, open_answer=CLUSTER)
def abort_a_transaction(wire, world):
    return write_marker(wire, world, commits=False)


@row(61, Topic_Read=TOPIC)
def describe_producers(wire, world):
    topics = [{"name": world.topic, "partition_indexes": [0]}]
    return first_error(wire.call("DescribeProducers", 0, topics=topics).topics)


@row(65, TransactionalId_Describe=TRANSACTION)
def describe_transactions(wire, world):
    answer = wire.call("DescribeTransactions", 0, transactional_ids=[world.transaction])
    return answer.transaction_states[0].error_code


@row(66, open_answer=[])
def list_transactions(wire, world):
    return [each.transactional_id for each in wire.call("ListTransactions", 1).transaction_states]


@row(28, TransactionalId_Write=TRANSACTION, Group_Read=GROUP, Topic_Read=TOPIC)
def txn_offset_commit(wire, world):
    ids = {"transactional_id": world.transaction, "group_id": world.group}
    topics = one_partition(world, committed_offset=7)
    return first_error(wire.call("TxnOffsetCommit", 2, **ids, topics=topics).topics)


@row(29, Cluster_Describe=(CLUSTER, []))
def describe_acls(wire, world):
    answer = wire.call("DescribeAcls", 1, **EVERY_ACL)
    return answer.error_code, answer.resources


@row(30, Cluster_Alter=CLUSTER)
def create_acls(wire, world):
    return wire.call("CreateAcls", 1, creations=[Acl("All").creation()]).results[0].error_code


@row(31, Cluster_Alter=(CLUSTER, []))
def delete_acls(wire, world):
    answer = wire.call("DeleteAcls", 1, filters=[EVERY_ACL]).filter_results[0]
    return answer.error_code, answer.matching_acls


def settings_of(wire, kind, name):
    resource = {"resource_type": kind, "resource_name": name, "configuration_keys": None}
    answer = wire.call("DescribeConfigs", 2, resources=[resource]).results[0]
    return answer.error_code, [(each.name, each.value) for each in answer.configs]


@row(32, Topic_DescribeConfigs=(TOPIC, []))
def describe_topic_configs(wire, world):
    return settings_of(wire, 2, world.topic)


@row(32, Cluster_DescribeConfigs=(CLUSTER, []))
def describe_broker_configs(wire, world):
    return settings_of(wire, 4, "1")


def alter(wire, api, kind, name, setting, value):
    configs = [{"name": setting, "value": value}]
    resources = [{"resource_type": kind, "resource_name": name, "configs": configs}]
    return wire.call(api, 1, resources=resources).responses[0].error_code


@row(33, Topic_AlterConfigs=TOPIC)
def alter_topic_configs(wire, world):
    return alter(wire, "AlterConfigs", 2, world.topic, "retention.ms", "99999999")


@row(33, Cluster_AlterConfigs=CLUSTER)
def alter_broker_configs(wire, world):
    return alter(wire, "AlterConfigs", 4, "", "log.retention.ms", "99999999")


@row(34, Cluster_Alter=CLUSTER)
def alter_replica_log_dirs(wire, world):
    dirs = [{"path": world.log_dir, "topics": [{"name": world.topic, "partitions": [0]}]}]
    return first_error(wire.call("AlterReplicaLogDirs", 1, dirs=dirs).results)


@row(35, Cluster_Describe=[])
def describe_log_dirs(wire, world):
    return wire.call("DescribeLogDirs", 1, topics=None).results


@row(35, Cluster_Describe=(CLUSTER, []))
def describe_log_dirs_with_an_error_code(wire, world):
    answer = wire.call("DescribeLogDirs", 3, topics=None)
    return answer.error_code, answer.results


@row(36, Error.ILLEGAL_SASL_STATE)
def sasl_authenticate(wire, world):
    return wire.call("SaslAuthenticate", 1, auth_bytes=b"").error_code


@row(37, Topic_Alter=TOPIC)
def create_partitions(wire, world):
    topics = [{"name": world.topic, "count": 2, "assignments": None}]
    return wire.call("CreatePartitions", 1, topics=topics, timeout_ms=MILLIS).results[0].error_code


@row(42, Group_Delete=GROUP)
def delete_groups(wire, world):
    return wire.call("DeleteGroups", 2, groups_names=[world.group]).results[0].error_code


@row(43, Cluster_Alter=CLUSTER)
def elect_leaders(wire, world):
    asked = [{"topic": world.topic, "partitions": [0]}]
    answer = wire.call("ElectLeaders", 0, topic_partitions=asked)
    return answer.replica_election_results[0].partition_result[0].error_code


@row(43, Cluster_Alter=(CLUSTER, []))
def elect_all_leaders(wire, world):
    answer = wire.call("ElectLeaders", 2, topic_partitions=None)
    return answer.error_code, answer.replica_election_results


@row(44, Topic_AlterConfigs=TOPIC)
def incrementally_alter_topic_configs(wire, world):
    return alter(wire, "IncrementalAlterConfigs", 2, world.topic, "retention.ms", "99999999")


@row(44, Cluster_AlterConfigs=CLUSTER)
def alter_loggers(wire, world):
    return alter(wire, "IncrementalAlterConfigs", 8, "1", "zurau.log", "WARN")


@row(45, Cluster_Alter=CLUSTER)
def alter_partition_reassignments(wire, world):
    topics = one_partition(world, replicas=[1])
    return wire.call("AlterPartitionReassignments", 0, topics=topics).error_code


@row(46, Cluster_Describe=CLUSTER)
def list_partition_reassignments(wire, world):
    return wire.call("ListPartitionReassignments", 0, topics=None).error_code


@row(47, Group_Delete=GROUP, Topic_Read=TOPIC)
def offset_delete(wire, world):
    answer = wire.call("OffsetDelete", 0, group_id=world.group, topics=one_partition(world))
    return answer.error_code or first_error(answer.topics)


@row(48, Cluster_DescribeConfigs=(CLUSTER, None))
def describe_client_quotas(wire, world):
    answer = wire.call("DescribeClientQuotas", 1, components=[], strict=False)
    return answer.error_code, answer.entries


@row(49, Cluster_AlterConfigs=CLUSTER)
def alter_client_quotas(wire, world):
    entity = [{"entity_type": "client-id", "entity_name": world.group}]
    entries = [{"entity": entity, "ops": [{"key": "producer_byte_rate", "value": 1.0}]}]
    return wire.call("AlterClientQuotas", 1, entries=entries).entries[0].error_code


@row(50, Cluster_Describe=(CLUSTER, []))
def describe_user_scram_credentials(wire, world):
    answer = wire.call("DescribeUserScramCredentials", 0, users=None)
    return answer.error_code, answer.results


@row(51, Cluster_Alter=CLUSTER)
def alter_user_scram_credentials(wire, world):
    secret = {"iterations": 4096, "salt": b"salt", "salted_password": bytes(32)}
    upsertions = [{"name": "carol", "mechanism": 1, **secret}]
    return wire.call("AlterUserScramCredentials", 0, upsertions=upsertions).results[0].error_code


@row(57, Cluster_Alter=CLUSTER)
def update_features(wire, world):
    return wire.call("UpdateFeatures", 1, feature_updates=[]).error_code


@row(60, Cluster_Describe=(Error.NONE, 1, False))
def describe_cluster(wire, world):
    answer = wire.call("DescribeCluster", 1, include_cluster_authorized_operations=True)
    return answer.error_code, len(answer.brokers), bool(answer.authorized_operations)


@pytest.fixture(scope="module")
def broker(new_module_cluster):
    cluster = guarded_cluster(new_module_cluster, 1)
    cluster[1].settings["log.dirs"] = f"{cluster[1].log_dir},{cluster[1].directory / 'other'}"
    cluster.start()
    return cluster[1]


def new_world(broker, **changes):
    """A topic with a record, and a group that has committed an offset in it."""
    topic, name = broker.cluster.create_topic(), uuid.uuid4().hex
    unused = next(it for it in broker.log_dirs if it != broker.partition_dir(topic).parent)
    world = World(topic, f"group-{name}", f"transaction-{name}", str(unused), **changes)
    with broker.wire() as wire:
        assert produce(wire, world) == Error.NONE
        wait_until(lambda: find_coordinator(wire, world)[0] == Error.NONE, "a coordinator")
        wait_until(lambda: commit(wire, world, 8, offset=1) == Error.NONE, "a commit")
    return world


def everything(broker):
    """The znodes, the logs, and what the broker says of its own state."""

    def znodes(path):
        children = [f"{path}/{child}" for child in broker.cluster.zk.get_children(path or "/")]
        # The broker rewrites its checkpoint in the background, a moment after the setup.
        below = [znodes(child) for child in children if child != "/zurau/checkpoints/1"]
        return path, broker.cluster.zk.get(path or "/")[1].mzxid, sorted(below)

    logs = {file: file.read_bytes() for file in broker.directory.glob("*/*/*.log")}
    with broker.wire() as wire:
        cluster = wire.call("Metadata", 9, topics=None)
        return {
            "znodes": znodes(""),
            "logs": logs,
            "metadata": repr((cluster.brokers, cluster.controller_id, cluster.topics)),
            "groups": repr(wire.call("DescribeGroups", 5, groups=groups(wire)[1]).groups),
            "starts": [wire.list_offset(topic.name, -2).offset for topic in cluster.topics],
            "loggers": settings_of(wire, 8, "1"),
        }


def test_every_advertised_api_has_a_row(broker):
    with broker.wire() as wire:
        advertised = {api.api_key for api in wire.call("ApiVersions", 0).api_keys}
    assert advertised == {each.key for each in ROWS.values()}


def test_a_user_without_rights_changes_nothing_and_cannot_tell_what_exists(broker):
    existing = new_world(broker)
    missing = World("missing", "missing", "missing", existing.log_dir)
    misnamed = World("not a name", "", "", existing.log_dir)
    set_acls(broker, Acl("All", user="bob"), Acl("All", "Topic", "*", user="bob"))
    before = everything(broker)

    for name, each in ROWS.items():
        expected = next(iter(each.needs.values()), each.open_answer)
        for world in (existing, missing, misnamed):
            with logged_in(broker) as wire:
                assert each.send(wire, world) == expected, (name, world)

    assert everything(broker) == before
    assert f'denied Write on Topic "{existing.topic}" to User:alice at 127.0.0.1' in broker.log()


@pytest.mark.parametrize("name", [name for name, each in ROWS.items() if each.needs])
def test_each_right_is_needed_and_together_they_are_enough(broker, name):
    each, world = ROWS[name], new_world(broker, controller_epoch=0, stopping_broker=99)
    names = {"Topic": world.topic, "Group": world.group, "TransactionalId": world.transaction}
    rights = {}
    for right, refusal in each.needs.items():
        kind, operation = right.split("_")
        rights[Acl(operation, kind, names.get(kind, "kafka-cluster"))] = refusal

    with logged_in(broker) as wire:
        for lacking, refusal in rights.items():
            all_else = [lacking._replace(operation="All"), lacking._replace(permission=2)]
            set_acls(broker, *rights, *all_else)
            assert each.send(wire, world) == refusal, lacking
        set_acls(broker, *rights)
        assert each.send(wire, world) not in rights.values()


@pytest.mark.parametrize(
    ("acls", "gets_an_id"),
    [
        ([Acl("Write", "Topic", "a")], True),
        ([Acl("Write", "Topic", "*"), Acl("Write", "Topic", "a", permission=2)], True),
        ([Acl("Write", "Topic", "a"), Acl("Write", "Topic", "*", permission=2)], False),
        ([Acl("Write", "Topic", "a", user="bob"), Acl("Read", "Topic", "a")], False),
        ([Acl("Write", "Topic", "a", pattern=4), Acl("Write", "Topic", "a", permission=2)], True),
        ([Acl("Write", "Topic", "ab"), Acl("Write", "Topic", "a", pattern=4, permission=2)], False),
    ],
)
def test_whoever_may_write_some_topic_may_be_idempotent(broker, acls, gets_an_id):
    set_acls(broker, *acls)
    with logged_in(broker) as wire:
        assert new_producer(wire, None)[0] == (Error.NONE if gets_an_id else CLUSTER)


def test_an_administrator_may_write_a_marker_that_aborts_but_none_that_commits(broker):
    world = new_world(broker)
    set_acls(broker, Acl("Alter"))
    with logged_in(broker) as wire:
        assert [write_marker(wire, world, it) for it in (False, True)] == [Error.NONE, CLUSTER]


def test_a_transaction_shows_only_the_topics_that_may_be_described(broker):
    producer, seen, hidden = started_producer(broker.cluster), new_world(broker), new_world(broker)
    producer.add(seen.topic, hidden.topic)
    rights = Acl("Describe", "TransactionalId", producer.name), Acl("Describe", "Topic", seen.topic)
    started_producer(broker.cluster)
    set_acls(broker, *rights)
    with logged_in(broker) as wire:
        answer = wire.call("DescribeTransactions", 0, transactional_ids=[producer.name])
        assert [each.topic for each in answer.transaction_states[0].topics] == [seen.topic]
        assert list_transactions(wire, None) == [producer.name]
