"""The rules that a history must obey, after Jepsen's queue workload."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from .history import Commit, History, Outcome, Partition, Place, Reading, Value


class Anomaly(NamedTuple):
    kind: str
    detail: str


def anomalies(history: History) -> list[Anomaly]:
    rules = [_places, _losses, _order, _transactions, _readers, _offsets]
    found = [anomaly for rule in rules for anomaly in rule(history)]
    return found + [Anomaly("client error", each) for each in history.complaints]


def assert_sound(history: History) -> None:
    """Fails with the first few anomalies of each kind."""
    by_kind = defaultdict(list)
    for kind, detail in anomalies(history):
        by_kind[kind].append(detail)
    lines = [f"{kind} ({len(each)}): {'; '.join(each[:5])}" for kind, each in by_kind.items()]
    assert not lines, "\n".join(lines)


def _sightings(reading: Reading) -> Iterator[tuple[Place, Value]]:
    for partition, records in reading.records.items():
        for offset, value in records:
            yield Place(partition, offset), value


def _final(history: History, read_committed: bool) -> Reading:
    return next(each for each in history.final_readings if each.read_committed == read_committed)


def _places(history: History) -> Iterator[Anomaly]:
    """Writers and readers all agree on one value per offset, and one offset per value."""
    sends = history.sends.items()
    pairs = {(place, value) for value, place in sends if place and place.offset is not None}
    for reading in history.readings + history.final_readings:
        pairs.update(_sightings(reading))
    value_at: dict[Place, Value] = {}
    place_of: dict[Value, Place] = {}
    for place, value in sorted(pairs):
        if value not in history.sends:
            yield Anomaly("phantom", f"nobody sent {value}, read at {place}")
        if value_at.setdefault(place, value) != value:
            yield Anomaly("changed", f"{place} held both {value_at[place]} and {value}")
        if place_of.setdefault(value, place) != place:
            yield Anomaly("doubled", f"{value} lay at both {place_of[value]} and {place}")


def _losses(history: History) -> Iterator[Anomaly]:
    kept = {value for _, value in _sightings(_final(history, read_committed=False))}
    for value, place in history.sends.items():
        if place and value not in kept:
            yield Anomaly("lost", f"{value}, acknowledged at {place}")


def _order(history: History) -> Iterator[Anomaly]:
    for partition, records in _final(history, read_committed=False).records.items():
        latest: dict[str, Value] = {}
        for _, value in records:
            if value < latest.get(value.writer, value):
                yield Anomaly("reordered", f"{value} follows {latest[value.writer]} in {partition}")
            latest[value.writer] = value


def _transactions(history: History) -> Iterator[Anomaly]:
    visible = {value for _, value in _sightings(_final(history, read_committed=True))}
    for transaction in history.transactions:
        seen = [value for value in transaction.values if value in visible]
        name = f"the transaction of {', '.join(map(str, transaction.values))}"
        if seen and transaction.outcome is Outcome.FAILED:
            yield Anomaly("aborted read", name)
        elif seen and seen != transaction.values:
            yield Anomaly("torn transaction", name)
        elif not seen and transaction.outcome is Outcome.DONE:
            yield Anomaly("lost transaction", name)


def _readers(history: History) -> Iterator[Anomaly]:
    """What a reader got on the way is a prefix of what is there in the end."""
    for reading in history.readings + history.final_readings:
        final = _final(history, reading.read_committed)
        for partition, records in reading.records.items():
            who = f"{reading.reader} in {partition}"
            offsets = [offset for offset, _ in records]
            for before, after in pairwise(offsets):
                if after <= before:
                    yield Anomaly("went back", f"{who}, from {before} to {after}")
            there = {offset for offset, _ in final.records.get(partition, [])}
            reached = max(offsets, default=-1)
            for offset in sorted(there - set(offsets)):
                if offset < reached:
                    yield Anomaly("skipped", f"{who}, offset {offset}")
            for offset in sorted(set(offsets) - there):
                yield Anomaly("dirty read", f"{who}, offset {offset}")


def _offsets(history: History) -> Iterator[Anomaly]:
    """A lookup gives the latest commit that was done, or a later one of unknown outcome."""
    possible: dict[tuple[str, Partition], set[int | None]] = defaultdict(lambda: {None})
    for event in history.offsets:
        allowed = possible[event.group, event.partition]
        if isinstance(event, Commit):
            if event.outcome is Outcome.DONE:
                allowed.clear()
            if event.outcome is not Outcome.FAILED:
                allowed.add(event.offset)
        elif event.offset not in allowed:
            where = f"{event.group} in {event.partition}"
            yield Anomaly("wrong group offset", f"{where} has {event.offset}, not one of {allowed}")
