"""The transaction coordinator, and what its markers do to partitions and groups."""

from typing import Any

from harness import LATEST, Error, Record, batch

from ..requests import committed, fetch, list_offsets, offsets, produce
from ..side import Side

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


def _adding(who: Who, topic: str, *partitions: int) -> dict[str, Any]:
    fields = who | {"topics": [{"name": topic, "partitions": list(partitions)}]}
    return {f"v3_and_below_{name}": value for name, value in fields.items()}


def _write(side: Side, case: str, who: Who, topic: str, sequence: int, inside: bool = True) -> None:
    record = Record(b"v", timestamp=1000)
    records = batch([record], "none", who["producer_id"], who["producer_epoch"], sequence, inside)
    side.ask(
        case, "Produce", 8, **produce(topic, records, transactional_id=who["transactional_id"])
    )


def _end(side: Side, who: Who, commit: bool) -> None:
    """Ends the transaction, and waits until its markers are written."""
    side.ask(f"commit={commit}", "EndTxn", 1, committed=commit, **who)
    busy = Error.CONCURRENT_TRANSACTIONS
    side.settle(lambda wire: wire.call("EndTxn", 1, committed=commit, **who).error_code != busy)


def _look(side: Side, case: str, topic: str) -> None:
    for level in (0, 1):
        side.ask(f"{case}, level {level}", "Fetch", 11, **fetch(topic, isolation_level=level))
        for time in (LATEST, 0):
            fields = list_offsets(topic, time, isolation_level=level)
            side.ask(f"{case}, level {level}, at {time}", "ListOffsets", 5, **fields)


def initialising(side: Side) -> None:
    for version in range(3):
        for name in (None, "", side.name):
            for timeout in (-1, 0, 1000, 10**9):
                fields: Who = {"transactional_id": name, "transaction_timeout_ms": timeout}
                side.ask(str(fields), "InitProducerId", version, **fields)
    fields = {"transactional_id": side.name, "transaction_timeout_ms": 1000}
    side.ask("the wrong broker", "InitProducerId", 1, broker=2, **fields)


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
            side.ask(f"{state}, {case}", "AddPartitionsToTxn", 1, **_adding(sender, topic, 0))
            side.ask(f"{state}, {case}", "AddOffsetsToTxn", 1, group_id="g", **sender)
            # Kafka would store that commit and never finish it.
            if case != "a future epoch":
                side.ask(f"{state}, {case}", "EndTxn", 1, committed=True, **sender)

    probe("empty")
    for commit in (True, False):
        side.ask("empty", "EndTxn", 0, committed=commit, **who)
    side.ask("partly unknown", "AddPartitionsToTxn", 0, **_adding(who, topic, 0, 5))
    side.ask("the wrong broker", "AddPartitionsToTxn", 0, broker=2, **_adding(who, topic, 0))
    side.ask("the wrong broker", "EndTxn", 0, broker=2, committed=True, **who)
    for commit in (True, False):
        for case in ("first", "again"):
            side.ask(case, "AddPartitionsToTxn", 1, **_adding(who, topic, 0))
        probe("ongoing")
        _end(side, who, commit)
        probe("complete")
        for again in (True, False):
            side.ask(f"{again} after {commit}", "EndTxn", 1, committed=again, **who)
    side.ask("no partitions", "AddPartitionsToTxn", 1, **_adding(who, topic))
    _end(side, who, True)
    _look(side, "only markers", topic)


def what_readers_see(side: Side) -> None:
    topic = side.topic()
    first, second = _init(side, f"{side.name}-a"), _init(side, f"{side.name}-b")
    for sequence, commit in enumerate([False, True, False]):
        for who in (first, second):
            side.ask("begin", "AddPartitionsToTxn", 1, **_adding(who, topic, 0))
            _write(side, "inside", who, topic, sequence)
        _write(side, "outside, while one is open", first, topic, sequence + 1, inside=False)
        _look(side, "both open", topic)
        _end(side, first, commit)
        _look(side, "one open", topic)
        _end(side, second, not commit)
    for offset in range(13):
        side.ask(f"from {offset}", "Fetch", 11, **fetch(topic, offset, isolation_level=1))
    for version in (1, 3, 4):
        side.ask("an old reader", "Fetch", version, **fetch(topic))


def fencing(side: Side) -> None:
    topic = side.topic()
    old = _init(side, side.name)
    side.ask("begin", "AddPartitionsToTxn", 1, **_adding(old, topic, 0))
    _write(side, "before", old, topic, 0)
    fields: Who = {"transactional_id": side.name, "transaction_timeout_ms": 60000}
    side.ask("over an open transaction", "InitProducerId", 1, **fields)
    new = _init(side, side.name)
    _write(side, "fenced", old, topic, 1)
    side.ask("fenced", "EndTxn", 1, committed=True, **old)
    side.ask("begin anew", "AddPartitionsToTxn", 1, **_adding(new, topic, 0))
    _write(side, "in mid-sequence", new, topic, 1)
    _write(side, "from the start", new, topic, 0)
    _end(side, new, True)
    _look(side, "afterwards", topic)


def offsets_in_transactions(side: Side) -> None:
    topic, group = side.topic(), side.name
    who = _init(side, side.name)
    for version, commit in enumerate([True, False, True]):
        side.ask("begin", "AddOffsetsToTxn", min(version, 1), group_id=group, **who)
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
    side.ask("the wrong broker", "TxnOffsetCommit", 2, broker=2, **fields)
    _init(side, side.name)
    side.ask("an old epoch", "TxnOffsetCommit", 2, **fields | {"producer_epoch": -1})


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
        side.ask(case, "WriteTxnMarkers", 0, broker=broker, markers=[marker])
    side.ask("none", "WriteTxnMarkers", 0, markers=[])
    _look(side, "afterwards", topic)
