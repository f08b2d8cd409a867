"""The group coordinator."""

from typing import Any

from ..requests import committed, join, of_group, offsets, sync
from ..side import NEWEST, Side, since_3_9


def _enter(side: Side, group: str, **fields: Any) -> dict[str, Any]:
    """Joins and syncs alone, and returns the fields that name the member."""
    joined = side.wire().call(
        "JoinGroup", 5 if "group_instance_id" in fields else 3, **join(group, **fields)
    )
    who = {"group_id": group, "member_id": joined.member_id, "generation_id": joined.generation_id}
    shares = [{"member_id": joined.member_id, "assignment": b"share"}]
    side.ask("the leader", "SyncGroup", NEWEST, **sync(who, shares))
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
        side.ask(f"{state}, {case}", "Heartbeat", NEWEST, **sender)
        side.ask(f"{state}, {case}", "OffsetCommit", NEWEST, **_commit(sender, offsets(topic, 1)))
        if sender is not who:
            side.ask(f"{state}, {case}", "SyncGroup", NEWEST, **sync(sender, []))
    side.ask(state, "DescribeGroups", NEWEST, groups=[group])
    for name in (topic, "absent"):
        doomed = [{"name": name, "partitions": [{"partition_index": 0}]}]
        side.ask(f"{state}, {name}", "OffsetDelete", 0, group_id=group, topics=doomed)
    side.ask(state, "OffsetFetch", NEWEST, **committed(group, topic, 0))


def _wait_for_state(side: Side, group: str, state: str) -> None:
    side.settle(
        lambda w: w.call("DescribeGroups", 0, groups=[group]).groups[0].group_state == state
    )


def _listed(side: Side, case: str, version: int, **fields: Any) -> None:
    def own(answer: dict[str, Any]) -> object:
        groups = [each for each in answer["groups"] if each["group_id"].startswith(side.name)]
        return answer | {"groups": groups}

    side.ask(case, "ListGroups", version, trim=own, **fields)


def finding_coordinators(side: Side) -> None:
    for version in side.versions("FindCoordinator"):
        for keys in [["g"], [""], *([[], ["a", "b", "a"]] if version >= 4 else [])]:
            for kind in (0, 1, 2, 3) if version else (0,):
                fields = {"key": "".join(keys), "coordinator_keys": keys, "key_type": kind}
                side.ask(f"{keys} of kind {kind}", "FindCoordinator", version, **fields)


def a_life_at_each_version(side: Side) -> None:
    topic = side.topic()

    def live(n: int) -> None:
        def ask(case: str, api: str, **fields: Any) -> Any:
            return side.ask(case, api, side.up_to(api, n), **fields)

        group = f"{side.name}-{n}"
        joined = ask("first", "JoinGroup", reason="a start", **join(group))
        if joined.error_code:
            joined = ask("with an id", "JoinGroup", **join(group, joined.member_id))
        member = joined.member_id
        who = {"group_id": group, "member_id": member, "generation_id": 1}
        ask("the leader", "SyncGroup", **sync(who, [{"member_id": member, "assignment": b"share"}]))
        ask("stable", "Heartbeat", **who)
        if n:
            position = offsets(topic, n, committed_metadata="note", committed_leader_epoch=3)
            ask("stable", "OffsetCommit", **_commit(who, position))
            ask("stable", "OffsetFetch", **committed(group, topic, 0, 1))
        ask("stable", "DescribeGroups", groups=[group], include_authorized_operations=True)
        _listed(side, "stable", side.up_to("ListGroups", n))
        ask("in use", "DeleteGroups", groups_names=[group])
        members = [{"member_id": member, "reason": "an end"}]
        for case in ("leaving", "again"):
            ask(case, "LeaveGroup", group_id=group, member_id=member, members=members)
        ask("empty", "DescribeGroups", groups=[group])
        for case in ("empty", "again"):
            ask(case, "DeleteGroups", groups_names=[group])
        ask("deleted", "DescribeGroups", groups=[group])

    for n in side.versions("OffsetCommit"):
        live(n)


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
            for version in side.versions("JoinGroup", 5):
                side.ask(f"{case}, {target}", "JoinGroup", version, **join(target) | fields)
        side.ask("afterwards", "DescribeGroups", NEWEST, groups=[target])


def groups_that_are_not_there(side: Side) -> None:
    topic = side.topic()
    for group, broker in [(side.name, 1), ("", 1), (side.name, 2)]:
        who = {"group_id": group, "member_id": "m", "generation_id": 1, "broker": broker}
        at: dict[str, Any] = {"group_id": group, "broker": broker}
        case = f"{group!r} at broker {broker}"
        side.ask(case, "Heartbeat", NEWEST, **who)
        side.ask(case, "SyncGroup", NEWEST, **sync(who, []))
        side.ask(case, "LeaveGroup", 2, member_id="m", **at)
        side.ask(case, "LeaveGroup", NEWEST, members=[{"member_id": "m"}], **at)
        side.ask(case, "LeaveGroup", NEWEST, members=[], **at)
        side.ask(case, "OffsetCommit", NEWEST, **_commit(who, offsets(topic, 1)))
        for version in (1, 2, *side.versions("OffsetFetch", 6)):
            side.ask(case, "OffsetFetch", version, broker=broker, **committed(group, topic, 0))
        side.ask(case, "OffsetFetch", NEWEST, broker=broker, **of_group(group, None))
        side.ask(case, "DescribeGroups", 3, broker=broker, groups=[group])
        side.ask(case, "DeleteGroups", 1, broker=broker, groups_names=[group, group])
        doomed = [{"name": topic, "partitions": [{"partition_index": 0}]}]
        side.ask(case, "OffsetDelete", 0, topics=doomed, **at)


def each_state_of_a_rebalance(side: Side) -> None:
    topic, group = side.topic(), side.name
    first = _enter(side, group, topic=topic)
    _probe(side, "stable", first, topic)
    side.wire(1, "second").send("JoinGroup", 3, **join(group, topic=topic))
    _wait_for_state(side, group, "PreparingRebalance")
    _probe(side, "preparing", first, topic)
    side.ask("preparing", "SyncGroup", NEWEST, **sync(first, []))
    side.wire().send("JoinGroup", 3, **join(group, first["member_id"], topic))
    second = {"group_id": group, "generation_id": 2}
    second["member_id"] = side.hear("the second joins", 1, "second").member_id
    side.hear("the first rejoins")
    first["generation_id"] = 2
    _probe(side, "completing", first, topic)
    side.ask("completing, unchanged", "JoinGroup", 3, **join(group, first["member_id"], topic))
    side.wire(1, "second").send("SyncGroup", 3, **sync(second, []))
    shares = [{"member_id": each, "assignment": b"x"} for each in (first["member_id"], "nobody")]
    side.ask("the leader forgets one", "SyncGroup", NEWEST, **sync(first, shares))
    side.hear("the forgotten member", 1, "second")
    side.ask("stable, again", "SyncGroup", NEWEST, **sync(first, []))
    side.ask(
        "a follower, unchanged", "JoinGroup", 3, **join(group, str(second["member_id"]), topic)
    )
    members = [{"member_id": each} for each in (first["member_id"], second["member_id"], "nobody")]
    side.ask("all at once", "LeaveGroup", NEWEST, group_id=group, members=members)
    _probe(side, "empty", first, topic)


def static_members(side: Side) -> None:
    topic, group = side.topic(), side.name
    old = _enter(side, group, group_instance_id="i") | {"group_instance_id": "i"}
    side.ask("static", "DescribeGroups", NEWEST, groups=[group])
    back = side.ask("a restart", "JoinGroup", NEWEST, **join(group, group_instance_id="i"))
    new = old | {"member_id": back.member_id}
    for case, who in {
        "replaced": old,
        "replacement": new,
        "without its instance": new | {"group_instance_id": None},
        "another instance": new | {"group_instance_id": "other"},
    }.items():
        side.ask(case, "Heartbeat", NEWEST, **who)
        side.ask(case, "SyncGroup", NEWEST, **sync(who, []))
        side.ask(case, "OffsetCommit", NEWEST, **_commit(who, offsets(topic, 1)))
    side.ask(
        "replaced", "JoinGroup", NEWEST, **join(group, old["member_id"], group_instance_id="i")
    )
    for member, instance in [(old["member_id"], "i"), ("", "other"), ("", None), ("", "i")]:
        members = [{"member_id": member, "group_instance_id": instance}]
        side.ask(f"instance {instance}", "LeaveGroup", NEWEST, group_id=group, members=members)
    side.ask("left", "DescribeGroups", NEWEST, groups=[group])


def pending_members(side: Side) -> None:
    member = side.ask("first", "JoinGroup", 4, **join(side.name)).member_id
    side.ask("pending", "DescribeGroups", NEWEST, groups=[side.name])
    side.ask("pending", "Heartbeat", NEWEST, group_id=side.name, member_id=member, generation_id=0)
    side.ask("pending", "LeaveGroup", 2, group_id=side.name, member_id=member)
    side.ask("after leaving", "JoinGroup", 4, **join(side.name, member))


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
        for version in (0, 1, 2, NEWEST):
            side.ask(case, "OffsetCommit", version, **_commit(who, topics))
        for version in (0, 1, NEWEST):
            side.ask(case, "OffsetFetch", version, **committed(side.name, topic, 0, 4))
    side.ask("all", "OffsetFetch", NEWEST, **of_group(side.name, None))
    side.ask("none", "OffsetFetch", NEWEST, **of_group(side.name, []))
    for version in (0, 1):
        side.ask("unknown topic", "OffsetFetch", version, **committed(side.name, "absent", 0))
    side.ask("no members", "DescribeGroups", 5, groups=[side.name])


@since_3_9
def naming_the_protocol_in_a_sync(side: Side) -> None:
    who = _enter(side, side.name)
    for kind in ("consumer", "connect", None):
        for name in ("range", "sticky", None):
            fields = sync(who, [], protocol_type=kind, protocol_name=name)
            side.ask(f"{kind}, {name}", "SyncGroup", 5, **fields)


@since_3_9
def a_static_leader_restarts(side: Side) -> None:
    for version in side.versions("JoinGroup", 5):
        group = f"{side.name}-{version}"
        who = _enter(side, group, group_instance_id="i")
        for case, topic in [("unchanged", "t"), ("with another subscription", "u")]:
            back = side.ask(
                case, "JoinGroup", version, **join(group, "", topic, group_instance_id="i")
            )
            who |= {"member_id": back.member_id, "generation_id": back.generation_id}
            side.ask(f"{case}, after v{version}", "SyncGroup", NEWEST, **sync(who, []))
            side.ask(f"{case}, after v{version}", "DescribeGroups", NEWEST, groups=[group])


@since_3_9
def listing_by_state_and_type(side: Side) -> None:
    _enter(side, f"{side.name}-stable")
    side.wire().call("JoinGroup", 3, **join(f"{side.name}-completing"))
    empty = {"group_id": f"{side.name}-empty"}
    side.wire().call("OffsetCommit", 2, **_commit(empty, offsets(side.topic(), 1)))
    for version in side.versions("ListGroups", 4):
        for states in ([], ["Stable"], ["Empty", "CompletingRebalance"], ["stable"], [" Empty "]):
            _listed(side, f"states {states}", version, states_filter=states)
        _listed(side, "an unknown state", version, states_filter=["Asleep"])
    for types in (["classic"], ["Classic"], ["consumer"], ["consumer", "classic"], ["other"]):
        _listed(side, f"types {types}", 5, types_filter=types)
    _listed(side, "both filters", 5, types_filter=["classic"], states_filter=["Empty"])
    _listed(side, "the other broker", 5, broker=2)


@since_3_9
def offsets_of_several_groups(side: Side) -> None:
    topic = side.topic(assignment=[[1], [1]])
    first, second = f"{side.name}-a", f"{side.name}-b"
    for offset, group in enumerate([first, second]):
        side.wire().call("OffsetCommit", 2, **_commit({"group_id": group}, offsets(topic, offset)))
    named = [{"name": topic, "partition_indexes": [0, 1]}]

    def of(group: str, topics: object = None, **fields: Any) -> dict[str, Any]:
        return {"group_id": group, "topics": topics, **fields}

    # A request for no groups is left out, because Kafka would never answer it.
    for version in side.versions("OffsetFetch", 8):
        for case, groups in {
            "all and some": [of(first), of(second, named)],
            "one is unknown": [of(first, named), of("absent", named), of("")],
            "a group twice": [of(first), of(first, named)],
            "a partition twice": [of(first, named * 2)],
            "as a member": [of(first, member_id="m", member_epoch=3)],
        }.items():
            side.ask(case, "OffsetFetch", version, groups=groups)
        side.ask("the wrong broker", "OffsetFetch", version, broker=2, groups=[of(first, named)])
