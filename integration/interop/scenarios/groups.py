"""The group coordinator."""

import struct
from typing import Any

from ..requests import committed, offsets
from ..side import Side


def _subscription(*topics: str) -> bytes:
    names = b"".join(struct.pack(">h", len(each)) + each.encode() for each in topics)
    return struct.pack(">hi", 0, len(topics)) + names + struct.pack(">i", -1)


def _join(group: str, member: str = "", topic: str = "t", **fields: Any) -> dict[str, Any]:
    return {
        "group_id": group,
        "member_id": member,
        "session_timeout_ms": 60000,
        "rebalance_timeout_ms": 60000,
        "protocol_type": "consumer",
        "protocols": [{"name": "range", "metadata": _subscription(topic)}],
    } | fields


def _enter(side: Side, group: str, **fields: Any) -> dict[str, Any]:
    """Joins and syncs alone, and returns the fields that name the member."""
    joined = side.wire().call(
        "JoinGroup", 5 if "group_instance_id" in fields else 3, **_join(group, **fields)
    )
    who = {"group_id": group, "member_id": joined.member_id, "generation_id": joined.generation_id}
    shares = [{"member_id": joined.member_id, "assignment": b"share"}]
    side.ask("the leader", "SyncGroup", 3, assignments=shares, **who)
    return who


def _commit(who: dict[str, Any], topics: list[dict[str, Any]]) -> dict[str, Any]:
    fields = {"topics": topics, "generation_id": -1, **who}
    fields["generation_id_or_member_epoch"] = fields.pop("generation_id")
    return fields


def _probe(side: Side, state: str, who: dict[str, Any], topic: str) -> None:
    """Sends what does not change the group's state, as the member and as impostors."""
    group = who["group_id"]
    for case, sender in {
        "the member": who,
        "a stranger": who | {"member_id": "stranger"},
        "another generation": who | {"generation_id": 99},
        "an outsider": who | {"member_id": "", "generation_id": -1},
    }.items():
        side.ask(f"{state}, {case}", "Heartbeat", 3, **sender)
        side.ask(f"{state}, {case}", "OffsetCommit", 7, **_commit(sender, offsets(topic, 1)))
        if sender is not who:
            side.ask(f"{state}, {case}", "SyncGroup", 3, assignments=[], **sender)
    side.ask(state, "DescribeGroups", 4, groups=[group])
    for name in (topic, "absent"):
        doomed = [{"name": name, "partitions": [{"partition_index": 0}]}]
        side.ask(f"{state}, {name}", "OffsetDelete", 0, group_id=group, topics=doomed)
    side.ask(state, "OffsetFetch", 5, **committed(group, topic, 0))


def _wait_for_state(side: Side, group: str, state: str) -> None:
    side.settle(
        lambda w: w.call("DescribeGroups", 0, groups=[group]).groups[0].group_state == state
    )


def finding_coordinators(side: Side) -> None:
    for version in range(4):
        for key in ("g", ""):
            for kind in (0, 1, 2) if version else (0,):
                side.ask(
                    f"{key!r} of kind {kind}", "FindCoordinator", version, key=key, key_type=kind
                )


def a_life_at_each_version(side: Side) -> None:
    topic = side.topic()
    for n in range(9):
        group = f"{side.name}-{n}"
        joined = side.ask("first", "JoinGroup", min(n, 6), **_join(group))
        if joined.error_code:
            joined = side.ask(
                "with an id", "JoinGroup", min(n, 6), **_join(group, joined.member_id)
            )
        who = {"group_id": group, "member_id": joined.member_id, "generation_id": 1}
        shares = [{"member_id": joined.member_id, "assignment": b"share"}]
        side.ask("the leader", "SyncGroup", min(n, 4), assignments=shares, **who)
        side.ask("stable", "Heartbeat", min(n, 4), **who)
        if n:
            position = offsets(topic, n, committed_metadata="note", committed_leader_epoch=3)
            side.ask("stable", "OffsetCommit", n, **_commit(who, position))
            side.ask("stable", "OffsetFetch", min(n, 6), **committed(group, topic, 0, 1))
        side.ask(
            "stable",
            "DescribeGroups",
            min(n, 5),
            groups=[group],
            include_authorized_operations=True,
        )
        listed = side.wire().call("ListGroups", min(n, 3)).groups
        side.note("listed", [each.protocol_type for each in listed if each.group_id == group])
        side.ask("in use", "DeleteGroups", min(n, 2), groups_names=[group])
        members = [{"member_id": joined.member_id}]
        for case in ("leaving", "again"):
            side.ask(
                case,
                "LeaveGroup",
                min(n, 4),
                group_id=group,
                member_id=joined.member_id,
                members=members,
            )
        side.ask("empty", "DescribeGroups", min(n, 5), groups=[group])
        for case in ("empty", "again"):
            side.ask(case, "DeleteGroups", min(n, 2), groups_names=[group])
        side.ask("deleted", "DescribeGroups", min(n, 5), groups=[group])


def joins_that_are_refused(side: Side) -> None:
    _enter(side, side.name)
    for target in (side.name, f"{side.name}-new"):
        for case, fields in {
            "no group": {"group_id": ""},
            "a short session": {"session_timeout_ms": 1},
            "a long session": {"session_timeout_ms": 10**9},
            "an unknown member": {"member_id": "stranger"},
            "an unknown static member": {"member_id": "stranger", "group_instance_id": "i"},
            "an illegal instance id": {"group_instance_id": "a b", "session_timeout_ms": 1},
            "no protocols": {"protocols": []},
            "no protocol type": {"protocol_type": ""},
            "another protocol type": {"protocol_type": "connect"},
            "another protocol": {"protocols": [{"name": "sticky", "metadata": b""}]},
            "the wrong broker": {"broker": 2},
        }.items():
            side.ask(f"{case}, {target}", "JoinGroup", 5, **_join(target) | fields)
        side.ask("afterwards", "DescribeGroups", 4, groups=[target])


def groups_that_are_not_there(side: Side) -> None:
    topic = side.topic()
    for group, broker in [(side.name, 1), ("", 1), (side.name, 2)]:
        who = {"group_id": group, "member_id": "m", "generation_id": 1, "broker": broker}
        at: dict[str, Any] = {"group_id": group, "broker": broker}
        case = f"{group!r} at broker {broker}"
        side.ask(case, "Heartbeat", 3, **who)
        side.ask(case, "SyncGroup", 3, assignments=[], **who)
        side.ask(case, "LeaveGroup", 2, member_id="m", **at)
        side.ask(case, "LeaveGroup", 4, members=[{"member_id": "m"}], **at)
        side.ask(case, "LeaveGroup", 4, members=[], **at)
        side.ask(case, "OffsetCommit", 7, **_commit(who, offsets(topic, 1)))
        for version in (1, 2, 6):
            side.ask(case, "OffsetFetch", version, broker=broker, **committed(group, topic, 0))
        side.ask(case, "OffsetFetch", 5, topics=None, **at)
        side.ask(case, "DescribeGroups", 3, broker=broker, groups=[group])
        side.ask(case, "DeleteGroups", 1, broker=broker, groups_names=[group, group])
        doomed = [{"name": topic, "partitions": [{"partition_index": 0}]}]
        side.ask(case, "OffsetDelete", 0, topics=doomed, **at)


def each_state_of_a_rebalance(side: Side) -> None:
    topic, group = side.topic(), side.name
    first = _enter(side, group, topic=topic)
    _probe(side, "stable", first, topic)
    side.wire(1, "second").send("JoinGroup", 3, **_join(group, topic=topic))
    _wait_for_state(side, group, "PreparingRebalance")
    _probe(side, "preparing", first, topic)
    side.ask("preparing", "SyncGroup", 3, assignments=[], **first)
    side.wire().send("JoinGroup", 3, **_join(group, first["member_id"], topic))
    second = {"group_id": group, "generation_id": 2}
    second["member_id"] = side.hear("the second joins", 1, "second").member_id
    side.hear("the first rejoins")
    first["generation_id"] = 2
    _probe(side, "completing", first, topic)
    side.ask("completing, unchanged", "JoinGroup", 3, **_join(group, first["member_id"], topic))
    side.wire(1, "second").send("SyncGroup", 3, assignments=[], **second)
    shares = [{"member_id": each, "assignment": b"x"} for each in (first["member_id"], "nobody")]
    side.ask("the leader forgets one", "SyncGroup", 3, assignments=shares, **first)
    side.hear("the forgotten member", 1, "second")
    side.ask("stable, again", "SyncGroup", 3, assignments=[], **first)
    side.ask(
        "a follower, unchanged", "JoinGroup", 3, **_join(group, str(second["member_id"]), topic)
    )
    members = [{"member_id": each} for each in (first["member_id"], second["member_id"], "nobody")]
    side.ask("all at once", "LeaveGroup", 3, group_id=group, members=members)
    _probe(side, "empty", first, topic)


def static_members(side: Side) -> None:
    topic, group = side.topic(), side.name
    old = _enter(side, group, group_instance_id="i") | {"group_instance_id": "i"}
    side.ask("static", "DescribeGroups", 4, groups=[group])
    back = side.ask("a restart", "JoinGroup", 5, **_join(group, group_instance_id="i"))
    new = old | {"member_id": back.member_id}
    for case, who in {
        "replaced": old,
        "replacement": new,
        "without its instance": new | {"group_instance_id": None},
        "another instance": new | {"group_instance_id": "other"},
    }.items():
        side.ask(case, "Heartbeat", 3, **who)
        side.ask(case, "SyncGroup", 3, assignments=[], **who)
        side.ask(case, "OffsetCommit", 7, **_commit(who, offsets(topic, 1)))
    side.ask("replaced", "JoinGroup", 5, **_join(group, old["member_id"], group_instance_id="i"))
    for member, instance in [(old["member_id"], "i"), ("", "other"), ("", None), ("", "i")]:
        members = [{"member_id": member, "group_instance_id": instance}]
        side.ask(f"instance {instance}", "LeaveGroup", 3, group_id=group, members=members)
    side.ask("left", "DescribeGroups", 4, groups=[group])


def pending_members(side: Side) -> None:
    member = side.ask("first", "JoinGroup", 4, **_join(side.name)).member_id
    side.ask("pending", "DescribeGroups", 4, groups=[side.name])
    side.ask("pending", "Heartbeat", 3, group_id=side.name, member_id=member, generation_id=0)
    side.ask("pending", "LeaveGroup", 2, group_id=side.name, member_id=member)
    side.ask("after leaving", "JoinGroup", 4, **_join(side.name, member))


def offsets_without_members(side: Side) -> None:
    topic, who = side.topic(), {"group_id": side.name}
    for case, topics in {
        "plain": offsets(topic, 5),
        "null metadata": offsets(topic, 6, committed_metadata=None),
        "long metadata": offsets(topic, 7, committed_metadata="m" * 4097),
        "wide metadata": offsets(topic, 8, committed_metadata="é" * 4096),
        "negative": offsets(topic, -5),
        "unknown topic": offsets("absent", 1),
        "unknown partition": offsets(topic, 1, 4),
        "twice": offsets(topic, 9) + offsets(topic, 10),
        "nothing": [],
    }.items():
        for version in (0, 1, 2, 8):
            side.ask(case, "OffsetCommit", version, **_commit(who, topics))
        for version in (0, 1, 6):
            side.ask(case, "OffsetFetch", version, **committed(side.name, topic, 0, 4))
    side.ask("all", "OffsetFetch", 6, topics=None, **who)
    side.ask("none", "OffsetFetch", 6, topics=[], **who)
    for version in (0, 1):
        side.ask("unknown topic", "OffsetFetch", version, **committed(side.name, "absent", 0))
    side.ask("no members", "DescribeGroups", 5, groups=[side.name])
