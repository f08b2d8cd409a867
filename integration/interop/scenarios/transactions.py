"""The transaction coordinator, and what its markers do to partitions and groups."""

from itertools import cycle
from typing import Any

from harness import LATEST, Error, Record, batch

from ..requests import (
    adding,
    committed,
    fetch,
    join,
    list_offsets,
    of_group,
    offsets,
    produce,
    sync,
)
from ..side import NEWEST, Side, since_3_9

Who = dict[str, Any]


def _init(side: Side, name: str) -> Who:
    def initialised(wire: Any) -> bool:
        answer = wire.call("InitProducerId", 1, transactional_id=name, transaction_timeout_ms=60000)
        who.update(producer_id=answer.producer_id, producer_epoch=answer.producer_epoch)
        return not answer.error_code

    who: Who = {"transactional_id": name}
    side.settle(initialised)
    side.note(f"{name} is initialised", who)
    return who


def _write(
    side: Side,
    case: str,
    who: Who,
    topic: str,
    sequence: int,
    inside: bool = True,
    version: int = NEWEST,
) -> None:
    record = Record(b"v", timestamp=1000)
    records = batch([record], "none", who["producer_id"], who["producer_epoch"], sequence, inside)
    fields = produce(topic, records, transactional_id=who["transactional_id"])
    side.ask(case, "Produce", version, **fields)


def _end(side: Side, who: Who, commit: bool, version: int = NEWEST) -> None:
    """Ends the transaction, and waits until its markers are written."""
    side.ask(f"commit={commit}", "EndTxn", version, committed=commit, **who)
    busy = Error.CONCURRENT_TRANSACTIONS
    side.settle(lambda wire: wire.call("EndTxn", 1, committed=commit, **who).error_code != busy)


def _look(side: Side, case: str, topic: str) -> None:
    for level in (0, 1):
        side.ask(f"{case}, level {level}", "Fetch", NEWEST, **fetch(topic, isolation_level=level))
        for time in (LATEST, 0):
            fields = list_offsets(topic, time, isolation_level=level)
            side.ask(f"{case}, level {level}, at {time}", "ListOffsets", NEWEST, **fields)


def _describe(side: Side, case: str, who: Who) -> None:
    side.ask(case, "DescribeTransactions", 0, transactional_ids=[who["transactional_id"]])


def _wait_for_state(side: Side, who: Who, state: str) -> None:
    def reached(wire: Any) -> bool:
        answer = wire.call("DescribeTransactions", 0, transactional_ids=[who["transactional_id"]])
        return answer.transaction_states[0].transaction_state == state

    side.settle(reached)


def initialising(side: Side) -> None:
    for version in side.versions("InitProducerId"):
        for name in (None, "", side.name):
            for timeout in (-1, 0, 1000, 10**9):
                fields: Who = {"transactional_id": name, "transaction_timeout_ms": timeout}
                side.ask(str(fields), "InitProducerId", version, **fields)
    fields = {"transactional_id": side.name, "transaction_timeout_ms": 1000}
    side.ask("the wrong broker", "InitProducerId", NEWEST, broker=2, **fields)


def impostors_in_each_state(side: Side) -> None:
    topic = side.topic()
    _init(side, side.name)
    who = _init(side, side.name)

    def probe(state: str) -> None:
        for case, sender in {
            "an unknown id": who | {"transactional_id": "stranger"},
            "an empty id": who | {"transactional_id": ""},
            "another producer": who | {"producer_id": 10**9},
            "an old epoch": who | {"producer_epoch": 0},
            "a future epoch": who | {"producer_epoch": 9},
        }.items():
            side.ask(f"{state}, {case}", "AddPartitionsToTxn", NEWEST, **adding(sender, topic, 0))
            side.ask(f"{state}, {case}", "AddOffsetsToTxn", NEWEST, group_id="g", **sender)
            # Kafka would store that commit and never finish it.
            if case != "a future epoch":
                side.ask(f"{state}, {case}", "EndTxn", NEWEST, committed=True, **sender)

    probe("empty")
    for commit in (True, False):
        side.ask("empty", "EndTxn", 0, committed=commit, **who)
    side.ask("partly unknown", "AddPartitionsToTxn", 0, **adding(who, topic, 0, 5))
    side.ask("the wrong broker", "AddPartitionsToTxn", 0, broker=2, **adding(who, topic, 0))
    side.ask("the wrong broker", "EndTxn", 0, broker=2, committed=True, **who)
    for commit in (True, False):
        for case in ("first", "again"):
            side.ask(case, "AddPartitionsToTxn", NEWEST, **adding(who, topic, 0))
        probe("ongoing")
        _end(side, who, commit)
        probe("complete")
        for again in (True, False):
            side.ask(f"{again} after {commit}", "EndTxn", NEWEST, committed=again, **who)
    side.ask("no partitions", "AddPartitionsToTxn", NEWEST, **adding(who, topic))
    _end(side, who, True)
    _look(side, "only markers", topic)


def what_readers_see(side: Side) -> None:
    topic = side.topic()
    first, second = _init(side, f"{side.name}-a"), _init(side, f"{side.name}-b")
    for sequence, commit in enumerate([False, True, False]):
        for who in (first, second):
            side.ask("begin", "AddPartitionsToTxn", NEWEST, **adding(who, topic, 0))
            _write(side, "inside", who, topic, sequence)
        _write(side, "outside, while one is open", first, topic, sequence + 1, inside=False)
        _look(side, "both open", topic)
        _end(side, first, commit)
        _look(side, "one open", topic)
        _end(side, second, not commit)
    for offset in range(13):
        side.ask(f"from {offset}", "Fetch", NEWEST, **fetch(topic, offset, isolation_level=1))
    for version in (1, 3, 4):
        side.ask("an old reader", "Fetch", version, **fetch(topic))


def fencing(side: Side) -> None:
    topic = side.topic()
    old = _init(side, side.name)
    side.ask("begin", "AddPartitionsToTxn", NEWEST, **adding(old, topic, 0))
    _write(side, "before", old, topic, 0)
    fields: Who = {"transactional_id": side.name, "transaction_timeout_ms": 60000}
    side.ask("over an open transaction", "InitProducerId", NEWEST, **fields)
    new = _init(side, side.name)
    _write(side, "fenced", old, topic, 1)
    side.ask("fenced", "EndTxn", NEWEST, committed=True, **old)
    side.ask("begin anew", "AddPartitionsToTxn", NEWEST, **adding(new, topic, 0))
    _write(side, "in mid-sequence", new, topic, 1)
    _write(side, "from the start", new, topic, 0)
    _end(side, new, True)
    _look(side, "afterwards", topic)


def offsets_in_transactions(side: Side) -> None:
    topic, group = side.topic(), side.name
    who = _init(side, side.name)
    for version, commit in zip(side.versions("TxnOffsetCommit"), cycle([True, False])):
        side.ask(
            "begin",
            "AddOffsetsToTxn",
            side.up_to("AddOffsetsToTxn", version),
            group_id=group,
            **who,
        )
        for case, topics in {
            "plain": offsets(topic, 10 + version, committed_leader_epoch=2),
            "unknown topic": offsets("absent", 1),
            "long metadata": offsets(topic, 1, committed_metadata="m" * 5000),
        }.items():
            side.ask(case, "TxnOffsetCommit", version, group_id=group, topics=topics, **who)
        side.ask("pending", "OffsetFetch", 5, **committed(group, topic, 0))
        _end(side, who, commit)
        # Kafka applies a marker to its groups a moment after writing it.
        wanted = committed(group, topic, 0)
        side.settle(
            lambda wire, offset=10 + version - (not commit), wanted=wanted: (  # type: ignore[misc]
                wire.call("OffsetFetch", 5, **wanted).topics[0].partitions[0].committed_offset
                == offset
            )
        )
        side.ask("ended", "OffsetFetch", 5, **wanted)
    fields = {"group_id": group, "topics": offsets(topic, 1), **who}
    side.ask("the wrong broker", "TxnOffsetCommit", NEWEST, broker=2, **fields)
    _init(side, side.name)
    side.ask("an old epoch", "TxnOffsetCommit", NEWEST, **fields | {"producer_epoch": -1})


def markers(side: Side) -> None:
    topic, old = side.topic(), side.topic({"message.format.version": "0.10.2"})
    for case, name, epoch, coordinator_epoch, broker in [
        ("a stranger", topic, 5, 5, 1),
        ("again", topic, 5, 5, 1),
        ("an old producer", topic, 4, 5, 1),
        ("an old coordinator", topic, 5, 4, 1),
        ("not a replica", topic, 5, 5, 2),
        ("unknown topic", "absent", 5, 5, 1),
        ("an old format", old, 5, 5, 1),
    ]:
        marker = {
            "producer_id": 9999,
            "producer_epoch": epoch,
            "coordinator_epoch": coordinator_epoch,
            "transaction_result": False,
            "topics": [{"name": name, "partition_indexes": [0]}],
        }
        for version in side.versions("WriteTxnMarkers"):
            side.ask(case, "WriteTxnMarkers", version, broker=broker, markers=[marker])
    for version in side.versions("WriteTxnMarkers"):
        side.ask("none", "WriteTxnMarkers", version, markers=[])
    _look(side, "afterwards", topic)


def a_transaction_at_each_version(side: Side) -> None:
    topic = side.topic()
    fenced = _init(side, side.name)
    who = _init(side, side.name)
    for n in side.versions("EndTxn"):
        for case, sender in [("fenced", fenced), ("current", who)]:
            version = side.up_to("AddPartitionsToTxn", n)
            side.ask(case, "AddPartitionsToTxn", version, **adding(sender, topic, 0))
            side.ask(case, "AddOffsetsToTxn", n, group_id=side.name, **sender)
        _write(side, "inside", who, topic, n)
        side.ask("fenced", "EndTxn", n, committed=True, **fenced)
        _end(side, who, True, n)
    _look(side, "afterwards", topic)


@since_3_9
def bumping_an_epoch(side: Side) -> None:
    topic = side.topic()

    def play(version: int) -> None:
        def bump(case: str, who: Who) -> Who:
            answer = side.ask(case, "InitProducerId", version, transaction_timeout_ms=60000, **who)
            return who | {"producer_epoch": answer.producer_epoch}

        first = _init(side, f"{side.name}-{version}")
        second = bump("the current epoch", first)
        bump("a retry", first)
        third = bump("the current epoch again", second)
        for case, change in {
            "two epochs ago": first,
            "a future epoch": {"producer_epoch": 99},
            "another producer": {"producer_id": 10**9},
            "an id without an epoch": {"producer_epoch": -1},
            "an epoch without an id": {"producer_id": -1},
            "an unknown transactional id": {"transactional_id": f"{side.name}-{version}-new"},
            "no transactional id": {"transactional_id": None},
        }.items():
            bump(case, third | change)
        side.ask("begin", "AddPartitionsToTxn", NEWEST, **adding(third, topic, 0))
        _write(side, "before the bump", third, topic, 0)
        bump("an old epoch, while one is open", second)
        bump("while one is open", third)
        _wait_for_state(side, third, "CompleteAbort")
        bump("once that is aborted", third)
        _describe(side, "bumped", third)
        _init(side, first["transactional_id"])
        bump("after another producer has started", third)

    for version in side.versions("InitProducerId", 3):
        play(version)
    _look(side, "afterwards", topic)


@since_3_9
def fencing_by_generation(side: Side) -> None:
    topic, group = side.topic(), side.name
    producer = _init(side, side.name)
    old, new = (
        side.wire().call("JoinGroup", 5, **join(group, group_instance_id="i")) for _ in "ab"
    )
    member = {"group_id": group, "member_id": new.member_id, "generation_id": new.generation_id}
    side.ask("begin", "AddOffsetsToTxn", NEWEST, group_id=group, **producer)

    def probe(state: str) -> None:
        for version in side.versions("TxnOffsetCommit", 3):
            for case, change in {
                "the member": {},
                "with its instance": {"group_instance_id": "i"},
                "another instance": {"group_instance_id": "other"},
                "the replaced member": {"member_id": old.member_id, "group_instance_id": "i"},
                "a stranger": {"member_id": "stranger"},
                "an old generation": {"generation_id": 0},
                "no generation": {"generation_id": -1},
                "no member": {"member_id": ""},
                "neither": {"member_id": "", "generation_id": -1},
            }.items():
                fields = producer | member | change | {"topics": offsets(topic, 1)}
                side.ask(f"{state}, {case}", "TxnOffsetCommit", version, **fields)

    probe("completing")
    side.ask("the leader", "SyncGroup", NEWEST, **sync(member, []))
    probe("stable")
    side.ask("leaving", "LeaveGroup", 3, group_id=group, members=[{"member_id": new.member_id}])
    probe("empty")
    member["group_id"] = f"{group}-absent"
    probe("no such group")
    _end(side, producer, False)


@since_3_9
def waiting_for_stable_offsets(side: Side) -> None:
    topic, group = side.topic(assignment=[[1]] * 3), side.name
    who = _init(side, side.name)
    plain = offsets(topic, 1) + offsets(topic, 1, partition=1)
    side.wire().call("OffsetCommit", 2, group_id=group, topics=plain)
    named = committed(group, topic, 0, 1, 2)

    def look(state: str) -> None:
        for version in side.versions("OffsetFetch", 7):
            for stable in (False, True):
                for case, fields in [("named", named), ("all", of_group(group, None))]:
                    question = f"{state}, {case}, require_stable={stable}"
                    side.ask(question, "OffsetFetch", version, require_stable=stable, **fields)

    def is_stable(wire: Any) -> bool:
        answer = wire.call("OffsetFetch", 7, require_stable=True, **named)
        return not any(each.error_code for each in answer.topics[0].partitions)

    for commit in (False, True):
        side.ask("begin", "AddOffsetsToTxn", NEWEST, group_id=group, **who)
        pending = offsets(topic, 5) + offsets(topic, 5, partition=2)
        side.wire().call("TxnOffsetCommit", 3, group_id=group, topics=pending, **who)
        look("pending")
        _end(side, who, commit)
        side.settle(is_stable)
        look(f"commit={commit}")


@since_3_9
def verifying(side: Side) -> None:
    topic = side.topic(assignment=[[1], [1]])
    fenced = _init(side, side.name)
    who = _init(side, side.name)
    for version in side.versions("Produce", 8):
        _write(side, "not added", who, topic, 0, version=version)
        _write(side, "fenced", fenced, topic, 0, version=version)
    for version in side.versions("TxnOffsetCommit", 2):
        fields = {"group_id": side.name, "topics": offsets(topic, 1)}
        side.ask("not added", "TxnOffsetCommit", version, **fields | who)
        side.ask("fenced", "TxnOffsetCommit", version, **fields | fenced)
    for version in range(4, side.table["AddPartitionsToTxn"] + 1):

        def ask(case: str, fields: dict[str, Any], version: int = version) -> None:
            side.ask(case, "AddPartitionsToTxn", version, **fields)

        ask("verify before it begins", adding(who, topic, 0, verify_only=True))
        ask("add", adding(who, topic, 0))
        ask("add, fenced", adding(fenced, topic, 0))
        ask("verify one of two", adding(who, topic, 0, 1, verify_only=True))
        ask("verify an unknown partition", adding(who, topic, 0, 7, verify_only=True))
        ask("verify, fenced", adding(fenced, topic, 0, verify_only=True))
        ask("verify at the wrong broker", adding(who, topic, 0, verify_only=True) | {"broker": 2})
        senders = [who, who | {"transactional_id": "stranger"}]
        both = [adding(each, topic, 0, verify_only=True)["transactions"][0] for each in senders]
        ask("verify two at once", {"transactions": both})
        _end(side, who, True)


@since_3_9
def describing_transactions(side: Side) -> None:
    topic, other = side.topic(assignment=[[1, 2], [1, 2]]), side.topic()
    who, idle = _init(side, f"{side.name}-a"), _init(side, f"{side.name}-b")

    def own(answer: dict[str, Any]) -> object:
        states = answer["transaction_states"]
        kept = [each for each in states if each["transactional_id"].startswith(side.name)]
        return answer | {"transaction_states": kept}

    def producers(case: str, name: str, *partitions: int, broker: int = 1) -> None:
        topics = [{"name": name, "partition_indexes": list(partitions)}]
        side.ask(case, "DescribeProducers", 0, broker=broker, topics=topics)

    def look(state: str) -> None:
        _describe(side, state, who)
        producers(state, topic, 0, 1)
        for version in side.versions("ListTransactions"):
            for case, fields in {
                "all": {},
                "ongoing": {"state_filters": ["Ongoing"]},
                "odd states": {"state_filters": ["Empty", "ongoing", "Asleep", "Dead"]},
                "only an unknown state": {"state_filters": ["Asleep"]},
                "one producer": {"producer_id_filters": [idle["producer_id"], 10**9]},
                "both": {
                    "state_filters": ["Ongoing"],
                    "producer_id_filters": [idle["producer_id"]],
                },
                "longer than an hour": {"duration_filter": 3_600_000},
            }.items():
                side.ask(f"{state}, {case}", "ListTransactions", version, trim=own, **fields)

    look("empty")
    side.wire().produce(topic, batch([Record(b"v", timestamp=5)] * 2, "none", 4242, 3, 0))
    for sequence, commit in enumerate([True, False]):
        side.ask("begin", "AddPartitionsToTxn", NEWEST, **adding(who, topic, 0, 1))
        side.ask("one more", "AddPartitionsToTxn", NEWEST, **adding(who, other, 0))
        _write(side, "inside", who, topic, sequence)
        look("ongoing")
        producers("a follower", topic, 0, broker=2)
        _end(side, who, commit)
        look(f"commit={commit}")
    producers("not a replica", other, 0, broker=2)
    producers("unknown partitions", topic, 7, -1)
    producers("a partition twice", other, 0, 0)
    producers("no partitions", topic)
    for name in ("absent", "a b"):
        producers(f"topic {name}", name, 0)
    for ids in ([], [""], ["absent"], [idle["transactional_id"]] * 2):
        side.ask(str(ids), "DescribeTransactions", 0, transactional_ids=ids)
    side.ask("the wrong broker", "DescribeTransactions", 0, broker=2, transactional_ids=["t"])
    side.ask("the other broker", "ListTransactions", NEWEST, broker=2)
