"""Compares two transcripts. Every difference is a fault, except for those listed here."""

import re
from collections.abc import Iterator, Sequence

from .side import CLOSED, Entry

DELIBERATE: dict[str, dict[str, str]] = {
    "damaged_batches": {
        "a trailing stub": "bytes after the batch are refused, not dropped",
        "Produce.*transactional without an id": "the batch is named as the fault, not the rights",
    },
    "sequences_and_epochs": {
        "the (fifth )?latest again": "a retry gets no append time where the first try got none",
    },
    "wrong_addresses_and_acks": {
        "acks=-2": "of two faults, the other is named",
        "no partitions": "an empty topic is echoed",
        "zstd too early": "zstd needs v7, and Kafka only checks that from v3 on",
    },
    "each_version": {
        "v[0-3]: (gzip|snappy) from mid-batch": "conversion leaves out what was not asked for",
    },
    "edges_and_errors": {
        "v11: not a replica": "REPLICA_NOT_AVAILABLE is fatal to some clients",
        "a replica that is none": "a broker that holds no replica is told so, not fed nothing",
        "v4: a debugging replica": "it may read a follower at every version",
        "v11: epoch -2": "every negative epoch means none",
        "isolation level 2": "it means read_uncommitted",
    },
    "size_limits": {
        ": -1 bytes": "a negative limit means zero",
        "v2: [01] bytes": "a converted first batch is whole, so that the reader gets on",
    },
    "sessions": {"open an empty one": "a session without partitions is not kept"},
    "each_state_of_a_rebalance": {
        "Heartbeat.*completing, the member": "it is accepted while the leader assigns, as in 3.9",
    },
    "static_members": {
        ": another instance$": "an instance that nobody holds is refused, as in 3.9"
    },
    "offsets_without_members": {"OffsetCommit.*twice": "answered as often as it was named"},
    "impostors_in_each_state": {"AddPartitionsToTxn.*no partitions": "an empty topic is echoed"},
    "creating_topics": {
        "twice": "answered once",
        "no broker|a negative broker": "such a topic could never get a leader",
    },
    "deleting_topics": {"twice": "answered once"},
    "moving_and_electing": {"cancel on an unknown topic": "of two faults, the other is named"},
    "log_directories": {"AlterReplicaLogDirs.*unknown": "the replica may yet come"},
    "describing": {"4 '1'": "security settings cannot be changed while the broker runs"},
    "every_broker_setting": {
        r"^(ssl\.|sasl\.|advertised.listeners|listener.security|metric.reporters|principal)": (
            "they cannot be changed while the broker runs"
        ),
    },
    "altering_step_by_step": {"throttled.replicas": "one can append to an empty list"},
    "altering_a_broker": {"^AlterConfigs v1: '1?': colour": "a misspelt setting is not stored"},
}
"""By scenario, patterns of questions that zurau answers unlike Kafka, each with the reason."""


def faults(scenario: str, of_kafka: Sequence[Entry], of_zurau: Sequence[Entry]) -> Iterator[str]:
    assert of_kafka, "the scenario asked nothing"
    deliberate = DELIBERATE.get(scenario, {})
    unused = set(deliberate)
    for kafka, zurau in zip(of_kafka, of_zurau, strict=True):
        assert kafka.question == zurau.question, f"Kafka's {kafka} met zurau's {zurau}"
        found = list(_differences(kafka.answer, zurau.answer))
        if not found or _refused_more_clearly(kafka.answer, zurau.answer):
            continue
        if excuses := {each for each in deliberate if re.search(each, kafka.question)}:
            unused -= excuses
        else:
            yield "\n    ".join([kafka.question, *found[:4]])
    for pattern in unused:
        yield f"{pattern!r} is listed as a difference, but is none"


def _refused_more_clearly(kafka: object, zurau: object) -> bool:
    """Kafka hangs up or answers UNKNOWN, where zurau names an error."""
    vague = kafka == CLOSED or _errors(kafka) == {"UNKNOWN"}
    return vague and bool(_errors(zurau))


def _errors(answer: object) -> set[str]:
    return set(re.findall(r"'error_code': '(\w+)'", repr(answer))) - {"NONE"}


def _differences(kafka: object, zurau: object, path: str = "") -> Iterator[str]:
    if isinstance(kafka, dict) and isinstance(zurau, dict):
        for key in kafka | zurau:
            yield from _differences(kafka.get(key), zurau.get(key), f"{path}.{key}")
    elif isinstance(kafka, list) and isinstance(zurau, list) and len(kafka) == len(zurau):
        for index, (first, second) in enumerate(zip(kafka, zurau)):
            yield from _differences(first, second, f"{path}[{index}]")
    elif kafka != zurau:
        yield f"{path}: Kafka {kafka!r:.250}, zurau {zurau!r:.250}"
