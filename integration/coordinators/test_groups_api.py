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
    started_producer,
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


@pytest.fixture(scope="module")
def internal_topics(cluster):
    """Both are created by their first use, and every broker has heard of them."""
    Group(cluster).coordinator()
    Transactional(cluster, "any").coordinator()

    def has_heard(broker):
        with broker.wire() as wire:
            return all(wire.topic_metadata(it).partitions for it in (OFFSETS_TOPIC, STATE_TOPIC))

    wait_until(lambda: all(map(has_heard, cluster.running())), "the brokers to hear of both")


@pytest.mark.usefixtures("internal_topics")
@pytest.mark.parametrize("version", range(4))
def test_every_broker_names_the_leader_of_the_ids_partition(cluster, group, version):
    for key_type, topic in enumerate([OFFSETS_TOPIC, STATE_TOPIC][: version + 1]):
        leader = cluster.leader(topic, home(group.id))
        for broker in cluster.running():
            with broker.wire() as wire:
                found = wire.call("FindCoordinator", version, key=group.id, key_type=key_type)
            assert (found.error_code, found.node_id) == (Error.NONE, leader.id)
            assert f"{found.host}:{found.port}" == leader.address


@pytest.mark.usefixtures("internal_topics")
@pytest.mark.parametrize("version", range(4, 7))
def test_many_coordinators_are_found_at_once(cluster, group, version):
    keys = ["a", "b", "c", ""]
    for key_type, topic in enumerate([OFFSETS_TOPIC, STATE_TOPIC]):
        leaders = [cluster.leader(topic, home(key)) for key in keys]
        answer = group.call(
            "FindCoordinator", version, key_type=key_type, coordinator_keys=keys * 2
        )
        found = [
            (it.key, it.error_code, it.node_id, f"{it.host}:{it.port}")
            for it in answer.coordinators
        ]
        assert found == [(key, 0, it.id, it.address) for key, it in zip(keys, leaders)]

    for_share_groups = Error.COORDINATOR_NOT_AVAILABLE if version >= 6 else Error.INVALID_REQUEST
    for key_type, error in [(2, for_share_groups), (3, Error.INVALID_REQUEST)]:
        answer = group.call("FindCoordinator", version, key_type=key_type, coordinator_keys=keys)
        assert [(it.error_code, it.node_id) for it in answer.coordinators] == [(error, -1)] * 4


def test_an_unknown_kind_of_coordinator_is_refused(group):
    found = group.call("FindCoordinator", 3, key="any", key_type=7)
    assert (found.error_code, found.node_id) == (Error.INVALID_REQUEST, -1)


def test_the_client_is_told_which_setting_needs_more_brokers(new_cluster):
    broker = new_cluster(1, {"offsets.topic.replication.factor": 3})[1]
    with broker.wire() as wire:
        single = wire.call("FindCoordinator", 1, key="any")
        first, second = wire.call("FindCoordinator", 4, coordinator_keys=["a", "b"]).coordinators
    for found in (single, first, second):
        assert found.error_code == Error.COORDINATOR_NOT_AVAILABLE
        assert "offsets.topic.replication.factor" in found.error_message


@pytest.mark.parametrize("version", range(10))
def test_a_member_joins_syncs_lives_and_leaves(group, version):
    member, others = Member(group), min(version, 5)
    joined = member.join(version, "shop")
    if version >= 4:
        assert (joined.error_code, joined.generation_id) == (Error.MEMBER_ID_REQUIRED, -1)
        assert (joined.protocol_type, joined.protocol_name) == (None, None if version >= 7 else "")
        joined = member.join(version, "shop")
    assert (joined.error_code, joined.generation_id) == (Error.NONE, 1)
    assert (joined.protocol_name, joined.leader) == ("range", member.id)
    assert joined.protocol_type == ("consumer" if version >= 7 else None)
    assert member.id.startswith("shop-") and not joined.skip_assignment
    assert [(m.member_id, m.metadata) for m in joined.members] == [(member.id, member.metadata)]

    assert member.sync(b"everything", others).assignment == b"everything"
    assert member.heartbeat(min(version, 4)) == Error.NONE
    if others < 3:
        assert [member.leave(others), member.leave(others)] == [0, Error.UNKNOWN_MEMBER_ID]
    else:
        leaving = [{"member_id": member.id}, {"member_id": "ghost"}]
        left = group.call("LeaveGroup", others, group_id=group.id, members=leaving)
        results = [(each.member_id, each.error_code) for each in left.members]
        assert results == [(member.id, Error.NONE), ("ghost", Error.UNKNOWN_MEMBER_ID)]
    assert member.heartbeat(min(version, 4)) == Error.UNKNOWN_MEMBER_ID
    assert group.describe().group_state == "Empty"


def test_a_sync_must_name_the_groups_protocol(group):
    member = Member(group)
    member.join(3)
    for field in ("protocol_type", "protocol_name"):
        for value in ("other", None):
            refused = member.sync(b"wrong", 5, **{field: value})
            assert refused.error_code == Error.INCONSISTENT_GROUP_PROTOCOL
            assert (refused.protocol_type, refused.protocol_name) == (None, None)
    assert group.describe().group_state == "CompletingRebalance"
    assert member.heartbeat() == Error.NONE

    synced = member.sync(b"right", 5)
    assert (synced.protocol_type, synced.protocol_name) == ("consumer", "range")
    assert synced.assignment == b"right"


def test_the_reasons_for_joining_and_leaving_are_logged_on_one_short_line(group):
    member = Member(group, instance="static")
    member.join(8, reason="new\ntopic")
    leaving = [{"member_id": member.id, "reason": "é" * 1000}]
    group.call("LeaveGroup", 5, group_id=group.id, members=leaving)
    group.coordinator().wait_for_log(rf'{group.id}.* joined; the client says "new\\ntopic"')
    group.coordinator().wait_for_log(rf'{group.id}.* it left; the client says "é{{255}}"')


@pytest.mark.parametrize("version", [8, 9])
def test_a_restarted_static_leader_leads_without_assigning(group, version):
    old, follower = Member(group, instance="leader").settle(), Member(group, instance="follower")
    with group.coordinator().wire() as wire:
        follower.send_join(wire)
        group.wait_for("PreparingRebalance", 2)
        old.join()
        follower.receive_join(wire)
    assert old.sync().error_code == Error.NONE

    leader = Member(group, instance="leader")
    joined = leader.join(version)
    told = (joined.leader, joined.skip_assignment, {each.member_id for each in joined.members})
    assert told == (
        (leader.id, True, {leader.id, follower.id}) if version >= 9 else (old.id, False, set())
    )
    assert (joined.generation_id, leader.sync(b"ignored", 5).assignment) == (2, b"share")

    joined = Member(group, instance="follower").join(version)
    assert (joined.leader, joined.skip_assignment, joined.members) == (leader.id, False, [])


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
        assert group.describe(version).authorized_operations is None


@pytest.mark.parametrize("version", range(6))
def test_each_broker_lists_its_own_groups(cluster, group, version):
    Member(group).settle()
    for broker in cluster.running():
        with broker.wire() as wire:
            listed = wire.call("ListGroups", version).groups
        types = [each.protocol_type for each in listed if each.group_id == group.id]
        assert types == (["consumer"] if broker is group.coordinator() else [])


@pytest.mark.parametrize("version", [4, 5])
def test_groups_are_listed_by_state_and_type(group, version):
    def listed(**filters):
        groups = group.call("ListGroups", version, **filters).groups
        return [each.group_state for each in groups if each.group_id == group.id]

    member = Member(group).settle()
    assert listed() == listed(states_filter=["Empty", "sTABLE"]) == ["Stable"]
    assert listed(states_filter=["Empty", "no such state"]) == []
    member.leave()
    assert listed(states_filter=["Empty"]) == ["Empty"]
    if version >= 5:
        assert {each.group_type for each in group.call("ListGroups", 5).groups} == {"classic"}
        assert listed(types_filter=["Classic", "consumer"]) == ["Empty"]
        assert listed(types_filter=["consumer"]) == []
        assert listed(types_filter=["classic"], states_filter=["Stable"]) == []


@pytest.mark.parametrize("version", range(1, 10))
def test_a_commit_is_fetched_at_every_version(group, version):
    entry = {"committed_metadata": "第一次"} | (
        {"committed_leader_epoch": 4} if version >= 6 else {}
    )
    assert group.commit("orders", 25, version, entry) == Error.NONE

    wanted = [{"name": "orders", "partition_indexes": [0, 1]}]
    wanted += [{"name": "no/such topic", "partition_indexes": [0]}]
    for fetch_version in range(1, 10):
        topics = group.fetch_topics(wanted, fetch_version)
        partitions = [partition for topic in topics for partition in topic.partitions]
        found = [(each.error_code, each.committed_offset, each.metadata) for each in partitions]
        assert found == [(0, 25, "第一次"), (0, -1, ""), (0, -1, "")]
        has_epoch = version >= 6 and fetch_version >= 5
        assert partitions[0].committed_leader_epoch == (4 if has_epoch else -1)
    assert group.offsets() == {("orders", 0): 25}


@pytest.mark.parametrize("version", [8, 9])
def test_each_group_of_a_fetch_gets_its_own_answer_once(cluster, group, version):
    here = group.coordinator()
    others = (Group(cluster) for _ in range(1000))
    neighbour = next(each for each in others if each.coordinator() is here)
    elsewhere = next(each for each in others if each.coordinator() is not here)
    assert [group.commit("orders", 5), neighbour.commit("refunds", 6)] == [0, 0]
    questions = [
        {"group_id": group.id, "topics": [{"name": "orders", "partition_indexes": [0]}]},
        {"group_id": elsewhere.id, "topics": None},
        {"group_id": neighbour.id, "topics": None},
        {"group_id": group.id, "topics": [{"name": "orders", "partition_indexes": [1]}]},
    ]
    answers = group.call("OffsetFetch", version, groups=questions * 3).groups

    def offsets(answer):
        return [(it.name, each.committed_offset) for it in answer.topics for each in it.partitions]

    assert [(each.group_id, each.error_code, offsets(each)) for each in answers] == [
        (group.id, Error.NONE, [("orders", 5), ("orders", -1)]),
        (elsewhere.id, Error.NOT_COORDINATOR, []),
        (neighbour.id, Error.NONE, [("refunds", 6)]),
    ]


@pytest.mark.parametrize(("version", "commit"), [(7, True), (8, False), (9, True)])
def test_a_stable_fetch_is_refused_until_the_transaction_ends(cluster, group, version, commit):
    def fetched(topic, **fields):
        found = group.fetch(topic, version, **fields)
        return found.error_code, found.committed_offset

    producer = started_producer(cluster)
    assert [group.commit("orders", 5), producer.add_group(group)] == [0, 0]
    assert producer.commit_offset(group, "orders", 9, 3) == Error.NONE
    assert fetched("orders") == (Error.NONE, 5)
    assert fetched("orders", require_stable=True) == (Error.UNSTABLE_OFFSET_COMMIT, -1)
    assert fetched("refunds", require_stable=True) == (Error.NONE, -1)
    assert producer.commit_offset(group, "refunds", 1, 3) == Error.NONE
    everything = group.fetch_topics(None, version, require_stable=True)
    assert [each.partitions[0].error_code for each in everything] == [
        Error.UNSTABLE_OFFSET_COMMIT
    ] * 2

    producer.finish(commit)
    assert fetched("orders", require_stable=True) == (Error.NONE, 9 if commit else 5)


@pytest.mark.parametrize("version", [3, 4])
def test_a_transaction_commits_only_for_a_current_member(cluster, group, version):
    producer = started_producer(cluster)
    assert producer.add_group(group) == Error.NONE
    ghost = Member(group, id="ghost", generation=1)
    assert producer.commit_offset(group, "orders", 9, version, ghost) == Error.UNKNOWN_MEMBER_ID
    old = Member(group, instance="static").settle()
    member = Member(group, instance="static").settle()
    assert producer.commit_offset(group, "orders", 5, version, member) == Error.NONE
    for stale, error in [
        (dataclasses.replace(member, generation=0), Error.ILLEGAL_GENERATION),
        (dataclasses.replace(member, generation=-1), Error.ILLEGAL_GENERATION),
        (dataclasses.replace(member, instance="other"), Error.UNKNOWN_MEMBER_ID),
        (ghost, Error.UNKNOWN_MEMBER_ID),
        (old, Error.FENCED_INSTANCE_ID),
    ]:
        assert producer.commit_offset(group, "orders", 9, version, stale) == error
    assert producer.commit_offset(group, "refunds", 6, version, member=None) == Error.NONE

    producer.finish(commit=True)
    assert group.offsets() == {("orders", 0): 5, ("refunds", 0): 6}


@pytest.mark.parametrize(
    ("version", "error"), [(3, Error.INVALID_TXN_STATE), (4, Error.TRANSACTION_ABORTABLE)]
)
def test_offsets_of_a_group_that_is_not_in_the_transaction_are_refused(
    cluster, group, version, error
):
    assert started_producer(cluster).commit_offset(group, "orders", 9, version) == error
    assert group.fetch("orders", 7, require_stable=True).error_code == Error.NONE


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
        (dataclasses.replace(member, instance="other"), Error.UNKNOWN_MEMBER_ID),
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
