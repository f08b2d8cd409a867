"""The group coordinator's APIs at every version, and what they do with bad input."""

import dataclasses

import pytest

from harness import Error, fresh, wait_until
from harness.coordinators import (
    OFFSETS_TOPIC,
    STATE_TOPIC,
    Group,
    Member,
    Transactional,
    home,
    partition_errors,
    subscription,
)


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    settings = {
        "group.min.session.timeout.ms": 100,
        "offsets.retention.check.interval.ms": 3_600_000,
    }
    cluster = new_module_cluster(settings=settings)
    cluster.create_topic("orders", partitions=2)
    cluster.create_topic("refunds")
    return cluster


@pytest.fixture
def group(cluster):
    return Group(cluster)


@pytest.mark.parametrize("version", range(4))
def test_every_broker_names_the_leader_of_the_ids_partition(cluster, group, version):
    group.coordinator()
    Transactional(cluster, group.id).coordinator()
    for key_type, topic in enumerate([OFFSETS_TOPIC, STATE_TOPIC][: version + 1]):
        leader = cluster.leader(topic, home(group.id))
        for broker in cluster.running():
            with broker.wire() as wire:
                found = wire.call("FindCoordinator", version, key=group.id, key_type=key_type)
            assert (found.error_code, found.node_id) == (Error.NONE, leader.id)
            assert f"{found.host}:{found.port}" == leader.address


def test_an_unknown_kind_of_coordinator_is_refused(group):
    found = group.call("FindCoordinator", 3, key="any", key_type=7)
    assert (found.error_code, found.node_id) == (Error.INVALID_REQUEST, -1)


def test_the_client_is_told_which_setting_needs_more_brokers(new_cluster):
    broker = new_cluster(1, {"offsets.topic.replication.factor": 3})[1]
    with broker.wire() as wire:
        found = wire.call("FindCoordinator", 1, key="any")
    assert found.error_code == Error.COORDINATOR_NOT_AVAILABLE
    assert "offsets.topic.replication.factor" in found.error_message


@pytest.mark.parametrize("version", range(7))
def test_a_member_joins_syncs_lives_and_leaves(group, version):
    member, others = Member(group), min(version, 4)
    joined = member.join(version, "shop")
    if version >= 4:
        assert (joined.error_code, joined.generation_id) == (Error.MEMBER_ID_REQUIRED, -1)
        joined = member.join(version, "shop")
    assert (joined.error_code, joined.generation_id) == (Error.NONE, 1)
    assert (joined.protocol_name, joined.leader) == ("range", member.id)
    assert member.id.startswith("shop-")
    assert [(m.member_id, m.metadata) for m in joined.members] == [(member.id, member.metadata)]

    assert member.sync(b"everything", others).assignment == b"everything"
    assert member.heartbeat(others) == Error.NONE
    if others < 3:
        assert [member.leave(others), member.leave(others)] == [0, Error.UNKNOWN_MEMBER_ID]
    else:
        leaving = [{"member_id": member.id}, {"member_id": "ghost"}]
        left = group.call("LeaveGroup", others, group_id=group.id, members=leaving)
        results = [(each.member_id, each.error_code) for each in left.members]
        assert results == [(member.id, Error.NONE), ("ghost", Error.UNKNOWN_MEMBER_ID)]
    assert member.heartbeat(others) == Error.UNKNOWN_MEMBER_ID
    assert group.describe().group_state == "Empty"


@pytest.mark.parametrize("version", [0, 4, 5, 6])
def test_an_old_leader_can_lead_static_members(group, version):
    leader, static = Member(group).settle(), Member(group, instance="static")
    with group.coordinator().wire() as wire:
        static.send_join(wire)
        group.wait_for("PreparingRebalance", 2)
        members = {each.member_id: each.group_instance_id for each in leader.join(version).members}
        assert static.receive_join(wire).leader == leader.id
    assert members == {leader.id: None, static.id: "static" if version >= 5 else None}


@pytest.mark.parametrize("version", range(6))
def test_describe_groups(group, version):
    assert group.describe(version).group_state == "Dead"
    member = Member(group, instance="static").settle()

    described = group.describe(version, include_authorized_operations=version >= 3)
    assert (described.group_state, described.protocol_type) == ("Stable", "consumer")
    assert described.protocol_data == "range"
    [seen] = described.members
    assert (seen.member_id, seen.client_id, seen.client_host) == (member.id, "wire", "/127.0.0.1")
    assert (seen.member_metadata, seen.member_assignment) == (member.metadata, b"share")
    assert seen.group_instance_id == ("static" if version >= 4 else None)
    if version >= 3:
        read, delete, describe = 3, 6, 8
        assert described.authorized_operations == {read, delete, describe}


@pytest.mark.parametrize("version", range(4))
def test_each_broker_lists_its_own_groups(cluster, group, version):
    Member(group).settle()
    for broker in cluster.running():
        with broker.wire() as wire:
            listed = wire.call("ListGroups", version).groups
        types = [each.protocol_type for each in listed if each.group_id == group.id]
        assert types == (["consumer"] if broker is group.coordinator() else [])


@pytest.mark.parametrize("version", range(1, 9))
def test_a_commit_is_fetched_at_every_version(group, version):
    entry = {"committed_metadata": "第一次"} | (
        {"committed_leader_epoch": 4} if version >= 6 else {}
    )
    assert group.commit("orders", 25, version, entry) == Error.NONE

    wanted = [{"name": "orders", "partition_indexes": [0, 1]}]
    wanted += [{"name": "no/such topic", "partition_indexes": [0]}]
    for fetch_version in range(1, 7):
        topics = group.call("OffsetFetch", fetch_version, group_id=group.id, topics=wanted).topics
        partitions = [partition for topic in topics for partition in topic.partitions]
        found = [(each.error_code, each.committed_offset, each.metadata) for each in partitions]
        assert found == [(0, 25, "第一次"), (0, -1, ""), (0, -1, "")]
        has_epoch = version >= 6 and fetch_version >= 5
        assert partitions[0].committed_leader_epoch == (4 if has_epoch else -1)
    assert group.offsets() == {("orders", 0): 25}


def test_null_metadata_is_fetched_as_empty(group):
    assert group.commit("orders", 1, entry={"committed_metadata": None}) == Error.NONE
    assert group.fetch("orders").metadata == ""


def test_version_0_keeps_offsets_in_zookeeper(cluster, group):
    assert group.fetch("orders", 0).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION
    for offset in (7, 8):
        assert group.commit("orders", offset, 0) == Error.NONE
        assert cluster.znode(f"/consumers/{group.id}/offsets/orders/0") == offset
        assert group.fetch("orders", 0).committed_offset == offset
    assert group.offsets() == {}
    assert Group(cluster, "../brokers").commit("orders", 1, 0) == Error.INVALID_GROUP_ID


@pytest.mark.parametrize("version", [0, 8])
def test_each_bad_partition_of_a_commit_gets_its_own_error(group, version):
    def entry(index, metadata):
        return {"partition_index": index, "committed_offset": 5, "committed_metadata": metadata}

    partitions = [entry(0, "x" * 4097), entry(1, "x" * 4096), entry(2, "")]
    topics = [{"name": "orders", "partitions": partitions}]
    topics += [{"name": "absent", "partitions": [entry(0, "")]}]
    answer = group.call("OffsetCommit", version, group_id=group.id, topics=topics)

    unknown = Error.UNKNOWN_TOPIC_OR_PARTITION
    assert partition_errors(answer) == [Error.OFFSET_METADATA_TOO_LARGE, 0, unknown, unknown]
    assert group.fetch("orders", min(version, 6)).committed_offset == -1


def test_a_stale_generation_member_or_instance_changes_nothing(group):
    old = Member(group, instance="static").settle()
    member = Member(group, instance="static").settle()
    assert member.commit("orders", 5) == Error.NONE
    for stale, error in [
        (dataclasses.replace(member, generation=0), Error.ILLEGAL_GENERATION),
        (dataclasses.replace(member, id="ghost", instance=None), Error.UNKNOWN_MEMBER_ID),
        (old, Error.FENCED_INSTANCE_ID),
    ]:
        assert [stale.heartbeat(), stale.sync().error_code, stale.commit("orders", 9)] == [
            error
        ] * 3
    assert group.commit("orders", 9) == Error.UNKNOWN_MEMBER_ID
    assert (member.heartbeat(), group.offsets()) == (Error.NONE, {("orders", 0): 5})


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"group_id": ""}, Error.INVALID_GROUP_ID),
        ({"session_timeout_ms": 99}, Error.INVALID_SESSION_TIMEOUT),
        ({"session_timeout_ms": 1_800_001}, Error.INVALID_SESSION_TIMEOUT),
        ({"protocols": []}, Error.INCONSISTENT_GROUP_PROTOCOL),
        ({"protocol_type": "connect"}, Error.INCONSISTENT_GROUP_PROTOCOL),
        ({"member_id": "ghost"}, Error.UNKNOWN_MEMBER_ID),
    ],
)
def test_a_bad_join_disturbs_nobody(group, fields, error):
    member = Member(group).settle()
    refused = Member(group).join(3, **fields)
    assert (refused.error_code, refused.generation_id, refused.protocol_name) == (error, -1, "")
    assert member.heartbeat() == Error.NONE


def test_the_longest_names_can_be_stored(cluster):
    group = Group(cluster, fresh("long").ljust(32767, "g"))
    member = Member(group)
    assert member.join(3, "c" * 32767).error_code == Error.NONE
    assert member.sync().error_code == Error.NONE
    assert member.commit("orders", 1) == Error.NONE


def test_an_assignment_too_large_to_store_is_refused(group):
    member = Member(group)
    member.join(3)
    assert member.sync(bytes(1_100_000)).error_code == Error.UNKNOWN
    assert group.describe().group_state == "PreparingRebalance"


def test_another_broker_is_not_the_coordinator(cluster, group):
    other = next(broker for broker in cluster.running() if broker is not group.coordinator())
    named, wanted = {"group_id": group.id}, [{"name": "orders", "partition_indexes": [0]}]
    listed = [{"name": "orders", "partitions": [{"partition_index": 0}]}]
    with other.wire() as wire:
        Member(group).send_join(wire)
        errors = [wire.receive().error_code]
        for api in ("SyncGroup", "Heartbeat", "LeaveGroup", "OffsetDelete"):
            errors.append(wire.call(api, 0, **named).error_code)
        errors.append(wire.call("OffsetFetch", 2, topics=wanted, **named).error_code)
        errors += partition_errors(wire.call("OffsetFetch", 1, topics=wanted, **named))
        errors += partition_errors(wire.call("OffsetCommit", 8, topics=listed, **named))
        errors.append(wire.call("DescribeGroups", 5, groups=[group.id]).groups[0].error_code)
        errors.append(wire.call("DeleteGroups", 2, groups_names=[group.id]).results[0].error_code)
    assert errors == [Error.NOT_COORDINATOR] * 10


def test_a_silent_member_is_removed(group):
    assert Member(group, session_timeout_ms=100).join(3).error_code == Error.NONE
    group.wait_for("Empty", 0)
    group.coordinator().wait_for_log(f"{group.id}.*its session timed out")


@pytest.mark.parametrize("version", range(3))
def test_only_an_empty_group_is_deleted(group, version):
    def delete():
        return group.call("DeleteGroups", version, groups_names=[group.id]).results[0].error_code

    assert delete() == Error.GROUP_ID_NOT_FOUND
    member = Member(group).settle()
    member.commit("orders", 5)
    assert delete() == Error.NON_EMPTY_GROUP
    member.leave()
    assert delete() == Error.NONE
    assert (group.describe().group_state, group.offsets()) == ("Dead", {})


def test_only_the_offsets_of_unsubscribed_topics_are_deleted(group):
    names = ["orders", "refunds", "absent"]
    topics = [{"name": name, "partitions": [{"partition_index": 0}]} for name in names]
    unknown = group.call("OffsetDelete", 0, group_id=group.id, topics=topics)
    assert unknown.error_code == Error.GROUP_ID_NOT_FOUND

    member = Member(group, subscription("orders")).settle()
    assert [member.commit("orders", 5), member.commit("refunds", 6)] == [0, 0]
    errors = partition_errors(group.call("OffsetDelete", 0, group_id=group.id, topics=topics))
    assert errors == [Error.GROUP_SUBSCRIBED_TO_TOPIC, 0, Error.UNKNOWN_TOPIC_OR_PARTITION]
    assert group.offsets() == {("orders", 0): 5}


def test_a_deleted_topic_takes_its_offsets_along(cluster, group):
    doomed = cluster.create_topic()
    assert [group.commit(doomed, 5), group.commit("orders", 6)] == [0, 0]
    with cluster.controller().wire() as wire:
        wire.call("DeleteTopics", 3, topic_names=[doomed], timeout_ms=60_000)
    wait_until(lambda: group.offsets() == {("orders", 0): 6}, "the offset to go")


def test_an_old_clients_own_retention_time_is_kept(new_cluster):
    cluster = new_cluster(1, {"offsets.retention.check.interval.ms": 50})
    group, brief, lasting = Group(cluster), cluster.create_topic(), cluster.create_topic()
    assert group.commit(lasting, 5, 1, {"commit_timestamp": -1}) == Error.NONE
    ancient = cluster.create_topic()
    assert group.commit(ancient, 7, 1, {"commit_timestamp": 1}) == Error.NONE
    assert group.commit(brief, 6, 2, retention_time_ms=1) == Error.NONE
    wait_until(lambda: group.offsets() == {(lasting, 0): 5}, "the other two offsets to expire")
