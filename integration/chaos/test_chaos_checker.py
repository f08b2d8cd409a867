"""The fault test's checker passes a sound history, and names each way of spoiling it."""

import pytest

from chaos.checker import anomalies, assert_sound
from chaos.history import (
    Commit,
    History,
    Lookup,
    Outcome,
    Partition,
    Place,
    Reading,
    Transaction,
    Value,
)

ORDERS = Partition("orders", 0)
A0, A1, A2, UNANSWERED = (Value("a", serial) for serial in range(4))
T0, T1, ABORTED = (Value("t", serial) for serial in range(3))
LOG = [(0, A0), (1, A1), (2, T0), (3, T1), (5, ABORTED), (7, A2)]


def without(log, *values):
    return [record for record in log if record[1] not in values]


def history(log=LOG, hidden=(ABORTED,), read=(), read_committed=False, acknowledged=LOG):
    """The log ends up as `log`, less `hidden` under read_committed. One reader saw `read`."""
    return History(
        sends={value: Place(ORDERS, offset) for offset, value in acknowledged} | {UNANSWERED: None},
        transactions=[Transaction([T0, T1], Outcome.DONE), Transaction([ABORTED], Outcome.FAILED)],
        readings=[Reading("reader", read_committed, {ORDERS: list(read)})],
        final_readings=[
            Reading("final", False, {ORDERS: log}),
            Reading("final", True, {ORDERS: without(log, *hidden)}),
        ],
    )


def kinds(judged):
    return {anomaly.kind for anomaly in anomalies(judged)}


SWAPPED = [(0, A1), (1, A0), *LOG[2:]]
SPOILED = {
    "lost": history(log=without(LOG, A2)),
    "doubled": history(log=[*LOG, (8, A2)]),
    "changed": history(read=[*LOG[:-1], (7, UNANSWERED)]),
    "phantom": history(log=[*LOG, (8, Value("stranger", 0))]),
    "reordered": history(log=SWAPPED, acknowledged=SWAPPED),
    "aborted read": history(hidden=[]),
    "torn transaction": history(hidden=[ABORTED, T1]),
    "lost transaction": history(hidden=[ABORTED, T0, T1]),
    "skipped": history(read=without(LOG, A1)),
    "went back": history(read=LOG[:2] + LOG[1:]),
    "dirty read": history(read=[*LOG, (8, UNANSWERED)]),
}


@pytest.mark.parametrize("kind", SPOILED)
def test_each_anomaly_is_named(kind):
    assert kinds(SPOILED[kind]) == {kind}
    with pytest.raises(AssertionError, match=kind):
        assert_sound(SPOILED[kind])


def test_gaps_slow_readers_and_unanswered_sends_are_sound():
    assert not kinds(history(read=LOG[:3]))
    assert not kinds(history(log=[*LOG, (9, UNANSWERED)]))


def test_a_record_acknowledged_without_an_offset_must_be_there_once():
    acknowledged = [(None, A0), *LOG[1:]]
    assert not kinds(history(acknowledged=acknowledged))
    assert kinds(history(log=without(LOG, A0), acknowledged=acknowledged)) == {"lost"}
    assert "doubled" in kinds(history(log=[*LOG, (8, A0)], acknowledged=acknowledged))


def test_an_aborted_record_read_on_the_way_is_dirty():
    assert kinds(history(read=LOG, read_committed=True)) == {"dirty read"}


@pytest.mark.parametrize(
    ("hidden", "expected"), [([], set()), ([T0, T1], set()), ([T0], {"torn transaction"})]
)
def test_a_transaction_of_unknown_outcome_is_whole_or_absent(hidden, expected):
    judged = history(hidden=[ABORTED, *hidden])
    judged.transactions[0].outcome = Outcome.UNKNOWN
    assert kinds(judged) == expected


@pytest.mark.parametrize(
    ("found", "sound"), [(None, False), (1, False), (2, True), (3, True), (4, False)]
)
def test_a_group_offset_is_the_latest_that_may_have_been_stored(found, sound):
    outcomes = {1: Outcome.DONE, 2: Outcome.DONE, 3: Outcome.UNKNOWN, 4: Outcome.FAILED}
    judged = history()
    judged.offsets = [Commit("g", ORDERS, *each) for each in outcomes.items()]
    judged.offsets.append(Lookup("g", ORDERS, found))
    assert kinds(judged) == (set() if sound else {"wrong group offset"})


def test_a_client_error_is_an_anomaly():
    judged = history()
    judged.complaints.append("out of order sequence")
    assert kinds(judged) == {"client error"}
