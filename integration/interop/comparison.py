"""Compares two transcripts. Every difference is a fault, except for those listed here."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .java import Release
from .side import CLOSED, Entry


class Difference(NamedTuple):
    """Patterns for the scenarios, the questions and the differing fields that it may cover."""

    scenario: str
    question: str
    field: str = ""
    """Is searched for in `path: Kafka VALUE, zurau VALUE`."""


FROM_2_4: dict[str, dict[str, str]] = {
    "damaged_batches": {
        "a trailing stub": "bytes after the batch are refused, not dropped",
        "Produce.*transactional without an id": "the batch is named as the fault, not the rights",
    },
    "limits_of_a_topic": {
        "Produce v8.*timestamp.difference": "every record at fault is named, as by Kafka 3.9",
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
    "a_user_with_some_rights": {"InitProducerId": "Write on any topic is enough, as in 3.9"},
    "access_lists": {"an unknown operation": "such a filter is refused, as in 3.9"},
    "altering_step_by_step": {
        "throttled.replicas": "one can append to an empty list",
        r"v1: .*('x'|'wrong'|\(2, 'retention.ms')": "a bad value is INVALID_CONFIG, as in 3.9",
    },
    "altering_a_broker": {"^AlterConfigs v1: '1?': colour": "a misspelt setting is not stored"},
}
"""By scenario, patterns of questions that zurau answers unlike 2.4.1, each with the reason."""


def _field(name: str, kafka: str = "", zurau: str = "") -> str:
    """A pattern for a field whose path ends in `name`, and for how the two values begin."""
    return rf"\.({name})(\[\d+\])?: Kafka '?({kafka}).*, zurau '?({zurau})"


_SECURITY_SETTINGS = (
    r"ssl\..*|sasl\..*|advertised.listeners|listener.security.protocol.map|principal.builder.class"
)
_FIXED_SECURITY = _field(f"({_SECURITY_SETTINGS}).read_only", "False", "True")
_REFUSED_ONCE = [
    Difference(
        "a_user_without_rights", "PartitionReassignments", _field("responses|topics", zurau=r"\[\]")
    ),
    Difference("a_user_without_rights", "CreateTopics", _field("topic_config_error_code")),
]

FIELDS_FROM_2_4 = [
    Difference("every_broker_setting", "", _FIXED_SECURITY),
    # The comparison with 3.9 pins the versions that are served instead.
    Difference("advertised_versions", "", r"api_keys.\d+(.max_version: |: Kafka None)"),
    Difference("advertised_versions", "", _field("38|39|40|41", zurau="None")),
    *_REFUSED_ONCE,
]
"""Single fields that zurau answers unlike 2.4.1, for the reasons that docs/clients.md gives."""

_LATER_TOPIC_SETTINGS = (
    r"compression\.\w+\.level|local\.retention\.\w+|remote\.[\w.]+"
    r"|message\.timestamp\.(before|after)\.max\.ms"
)
_OTHER_DEFAULTS = (
    r"inter.broker.protocol.version|listener.security.protocol.map|log.message.format.version"
    r"|message.max.bytes|principal.builder.class|replica.lag.time.max.ms|ssl.enabled.protocols"
    r"|ssl.protocol|transaction.abort.timed.out.transaction.cleanup.interval.ms"
    r"|zookeeper.session.timeout.ms"
)
_REMOVED_SETTINGS = (
    r"(advertised.)?(host.name|port)|quota.(consumer|producer).default|zookeeper.sync.time.ms"
)
_DESCRIBES_A_TOPIC = "describing|creating_topics|exceeding_the_mutation_quota"
_STORED = "high_watermark|last_stable_offset|records"
_REFUSED = "error_code|base_offset|log_start_offset|record_errors"

FROM_3_9: dict[str, list[Difference]] = {
    "The APIs that are advertised": [
        Difference("advertised_versions", "", _field("3[89]|4[01]|58|6[89]", zurau="None")),
    ],
    # Writing.
    "A producer that the partition does not know starts in mid-sequence": [
        Difference("sequences_and_epochs", "a stranger", _field("base_offset", "0", "-1")),
        Difference("sequences_and_epochs", "a stranger", "zurau 'UNKNOWN_PRODUCER_ID'"),
    ],
    "`min.insync.replicas` is above the replication factor": [
        Difference("wrong_addresses_and_acks", "too few in sync$", _field(_REFUSED)),
    ],
    "zstd in Produce v0 to v2": [
        Difference("wrong_addresses_and_acks", "zstd too early", _field(_REFUSED)),
    ],
    "Bytes follow the batch": [
        Difference("damaged_batches", "a trailing stub", _field(f"{_REFUSED}|{_STORED}")),
    ],
    "A producer marks its batch as having the append time": [
        Difference("damaged_batches", "append time", _field(f"{_REFUSED}|{_STORED}")),
    ],
    "A transactional batch comes without a transactional id": [
        Difference("damaged_batches", "Produce.*transactional without an id", _field(_REFUSED)),
    ],
    "A batch is repeated": [
        Difference("sequences_and_epochs", "latest again", _field("log_append_time_ms", "3000")),
    ],
    "`log_start_offset` beside an error of Produce": [
        Difference(scenario, question, _field("log_start_offset", "-1", "0"))
        for scenario, question in [
            ("damaged_batches", "Produce.*: (empty|a stub|half a header|cut short)"),
            ("fencing|verifying", "Produce.*: (fenced|not added)"),
        ]
    ],
    # Reading.
    "Empty fields beside an error of Fetch": [
        Difference(
            "each_version|edges_and_errors|sessions|fetching_by_topic_id|a_user_without_rights",
            "^Fetch",
            _field("aborted_transactions", r"\[\]", "None"),
        ),
        Difference("each_version", "zstd|downconversion", _field("records", "None", r"\[\]")),
    ],
    "Fetch v0 to v3 from the middle of a compressed batch": [
        Difference(
            "each_version", "v[0-3]: (gzip|snappy) from mid", _field(r"records\[0\].records")
        ),
    ],
    "Fetch v0 to v2 with a limit below the first batch": [
        Difference("size_limits", "v2: [01] bytes", _field("records", r"\[\]")),
    ],
    "A negative size limit, or an unknown isolation level": [
        Difference("size_limits", ": -1 bytes"),
        Difference("edges_and_errors", "isolation level 2"),
    ],
    "Fetch before v11 with replica id -2, at a follower": [
        Difference("edges_and_errors", "v4: a debugging replica"),
    ],
    "A fetch session with no partitions, or by topic id": [
        Difference("sessions", "open an empty one", _field("session_id", zurau="0")),
        Difference("fetching_by_topic_id", "open by", _field("session_id")),
        Difference("fetching_by_topic_id", "in a session by id"),
    ],
    "An abort marker that follows no records": [
        Difference(
            "impostors_in_each_state|markers",
            "Fetch.*level 1",
            _field("aborted_transactions", r"\[\]"),
        ),
    ],
    "ListOffsets v0 to v5 with a time below -2": [
        Difference("offsets_by_time", "v[0-5]: (empty, )?at -[3-6]"),
    ],
    "The largest timestamp, once that record is deleted": [
        Difference("the_largest_timestamp", "deleted to 6", "zurau -1$"),
    ],
    # Groups and transactions.
    "OffsetFetch v1 fails for the whole group": [
        Difference(scenario, f"OffsetFetch v1: {question}", _field("topics", r"\[\]"))
        for scenario, question in [
            ("groups_that_are_not_there", ".* at broker 2"),
            ("a_user_without_rights", ""),
        ]
    ],
    "OffsetFetch of all partitions with `require_stable`, while a first offset is pending": [
        Difference("waiting_for_stable_offsets", "pending, all, .*True", _field("partitions")),
    ],
    "InitProducerId names an old epoch while a transaction is open": [
        Difference("bumping_an_epoch", "an old epoch, while", _field("error_code", "CONCURRENT")),
    ],
    "A broker verifies partitions that are not all in the transaction": [
        Difference(
            "verifying",
            "v4: verify before|verify one of two|verify an unknown",
            _field("partition_error_code", zurau="INVALID_TXN_STATE|TRANSACTION_ABORTABLE"),
        ),
    ],
    # Topics and settings.
    "Metadata v4 to v9 for an illegal name that is not to be created": [
        Difference("describing_the_cluster", "v[4-9]: unknown", _field("error_code", "INVALID")),
    ],
    "A topic is placed on no broker, or on a negative id": [
        Difference("creating_topics", "no broker|a negative broker", _field("error_code", "NONE")),
    ],
    "DeleteTopics names neither a topic nor an id": [
        Difference("naming_topics_by_id", "DeleteTopics.*neither", _field("error_code")),
    ],
    "AlterReplicaLogDirs for an unknown partition": [
        Difference("log_directories", "Dirs.*: unknown", _field("error_code", zurau="REPLICA_NOT")),
    ],
    "A topic's znode": [
        Difference("moving_and_electing", "the znode", _field("version", "3", "2")),
    ],
    "Settings that came or went after 2.4.1": [
        Difference(
            _DESCRIBES_A_TOPIC, "", _field(f"configs.({_LATER_TOPIC_SETTINGS})", "{", "None")
        ),
        # The comparison with 2.4.1 shows that none of its settings is among these.
        Difference("every_broker_setting", "", _field(r"configs\.[\w.]+", "{", "None")),
        Difference("every_broker_setting", "", _field(f"configs.({_REMOVED_SETTINGS})", "None")),
    ],
    "Defaults that changed after 2.4.1": [
        Difference(
            _DESCRIBES_A_TOPIC,
            "",
            _field(r"(max.message.bytes|message.format.version)(.synonyms\[0\])?.value"),
        ),
        Difference("every_broker_setting", "", rf"configs.({_OTHER_DEFAULTS}).(value|synonyms)"),
    ],
    "Security settings in DescribeConfigs, other than stores and logins": [
        Difference("every_broker_setting", "", _FIXED_SECURITY),
    ],
    "`is_default` in DescribeConfigs v0": [
        Difference("describing", "v0:", _field("is_default", "False", "True")),
    ],
    "DescribeConfigs v0 to v2 with an empty list of keys": [
        Difference("describing", r"v[0-2]: .* \[\]$", _field(r"configs\.[\w.]+", "{", "None")),
    ],
    "`include_documentation`": [
        Difference("describing", "with documentation", _field("documentation")),
    ],
    "`message.format.version` above 2.4, and `segment.index.bytes` below 4": [
        Difference("altering_a_topic", "version='2.5'|index.bytes='0'", _field("error_code")),
    ],
    "An unknown broker setting, or a negative quota": [
        Difference("altering_a_broker", ": '1?': colour", _field("error_code", "NONE")),
        Difference("client_quotas", ": negative", _field("error_code", "NONE")),
    ],
    # Any API.
    "A request names something twice": [
        Difference(scenario, question, _field(name))
        for scenario, question, name in [
            ("offsets_by_time", "a partition twice", "partitions"),
            ("finding_coordinators", "'a', 'b', 'a'", "coordinators"),
            ("offsets_without_members", "OffsetCommit.*twice", "topics"),
            ("describing_transactions", "a partition twice", "partitions"),
            ("describing_transactions", "-b', '.*-b'", "transaction_states"),
            ("creating_topics", "twice", "topics"),
            ("deleting_topics|naming_topics_by_id", "DeleteTopics.*twice", "responses"),
            ("client_quotas", "an entity twice", "entries"),
        ]
    ],
    "Produce names a topic without partitions": [
        Difference("wrong_addresses_and_acks", "no partitions", _field("responses", r"\[\]")),
    ],
    "A request has two faults": [
        Difference(scenario, question, _field("error_code"))
        for scenario, question in [
            ("wrong_addresses_and_acks", "acks=-2"),
            ("moving_and_electing", "cancel on an unknown topic"),
            ("altering_a_topic", ": 2 a b"),
        ]
    ],
    "A user may not create a topic, or list or alter reassignments": _REFUSED_ONCE,
    "A user may not describe credentials": [
        Difference("a_user_without_rights", "DescribeUserScram", _field("user", zurau="alice")),
    ],
}
"""By their cases in docs/clients.md, which gives the reasons."""


def faults(
    release: Release, scenario: str, of_kafka: Sequence[Entry], of_zurau: Sequence[Entry]
) -> Iterator[str]:
    assert of_kafka, "the scenario asked nothing"
    if release is Release.V2_4:
        listed = [Difference(scenario, each) for each in FROM_2_4.get(scenario, {})]
        listed += FIELDS_FROM_2_4
    else:
        listed = [each for case in FROM_3_9.values() for each in case]
    deliberate = [each for each in listed if re.fullmatch(each.scenario, scenario)]
    unused = set(deliberate)
    for kafka, zurau in zip(of_kafka, of_zurau, strict=True):
        assert kafka.question == zurau.question, f"Kafka's {kafka} met zurau's {zurau}"
        if _refused_more_clearly(kafka.answer, zurau.answer):
            continue
        asked = [each for each in deliberate if re.search(each.question, kafka.question)]
        unexpected = []
        for found in _differences(kafka.answer, zurau.answer):
            covering = {each for each in asked if re.search(each.field, found)}
            unused -= covering
            if not covering:
                unexpected.append(found)
        if unexpected:
            yield "\n    ".join([kafka.question, *unexpected])
    for each in unused:
        yield f"{each} is listed, but is none"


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
