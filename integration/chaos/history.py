"""What the clients did and saw."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


class Outcome(Enum):
    DONE = "done"
    FAILED = "failed"
    UNKNOWN = "unknown"


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}-{self.number}"


class Value(NamedTuple):
    """Unique in a history. Each writer counts upwards."""

    writer: str
    serial: int

    def __str__(self) -> str:
        return f"{self.writer}:{self.serial}"

    @classmethod
    def parse(cls, payload: bytes) -> "Value":
        writer, serial = payload.decode().split(":")
        return cls(writer, int(serial))


class Place(NamedTuple):
    partition: Partition
    offset: int | None
    """librdkafka tells none for a batch that it knows to be stored only from a later answer."""

    def __str__(self) -> str:
        return f"{self.partition}@{self.offset}"


@dataclass
class Transaction:
    values: list[Value] = field(default_factory=list)
    outcome: Outcome = Outcome.UNKNOWN


@dataclass
class Reading:
    """What one reader got from each partition, from its start, in the order of arrival."""

    reader: str
    read_committed: bool
    records: dict[Partition, list[tuple[int, Value]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Commit:
    """A group's only member tried to store an offset."""

    group: str
    partition: Partition
    offset: int
    outcome: Outcome


@dataclass(frozen=True)
class Lookup:
    """The member asked for the stored offset, and got this one or none."""

    group: str
    partition: Partition
    offset: int | None


@dataclass
class History:
    sends: dict[Value, Place | None] = field(default_factory=dict)
    """Every value sent, with its place once that was acknowledged."""
    transactions: list[Transaction] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    """Made while faults went on."""
    final_readings: list[Reading] = field(default_factory=list)
    """Made after healing, to the end of every partition, one at each isolation level."""
    offsets: list[Commit | Lookup] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)
    """Errors that no fault should cause in a client."""

    def summary(self) -> str:
        acknowledged = sum(place is not None for place in self.sends.values())
        outcomes = [each.outcome for each in self.transactions]
        transactions = ", ".join(f"{outcomes.count(each)} {each.value}" for each in Outcome)
        commits = sum(isinstance(each, Commit) for each in self.offsets)
        return (
            f"{acknowledged} of {len(self.sends)} records acknowledged; "
            f"transactions: {transactions}; {commits} offset commits"
        )
