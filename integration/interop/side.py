"""One side of a comparison: sends requests to a cluster and keeps the answers, made comparable."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness import Cluster, Error, Settings, Wire, batches_in, wait_until

CLOSED = "connection closed"

NEWEST = -1
"""In place of a version: the last of `Side.versions`."""

Table = Mapping[str, int]
"""The newest version of each API, by its name."""

Trim = Callable[[dict[str, Any]], object]

# Later versions name topics by id alone, or are for brokers. They have scenarios of their own.
_LAST_FOR_EVERYDAY_USE = {"Fetch": 12, "AddPartitionsToTxn": 3}
_FREE_TO_DIFFER = {"error_message", "batch_index_error_message"}
_GENERATED = {"member_id", "leader", "producer_id", "session_id", "cluster_id"}
_CLOCKS = {"timestamp", "log_append_time_ms", "last_timestamp", "transaction_start_time_ms"}
_ORDERED = {"replica_nodes", "replicas", "synonyms"}
_BY_FIELD = {"configs": "name", "api_keys": "api_key"}


@dataclass(frozen=True)
class Entry:
    question: str
    answer: object


class Side:
    """Broker 1 is the controller, and leads every topic and both coordinators' partitions."""

    def __init__(self, cluster: Cluster, name: str, table: Table) -> None:
        self.cluster = cluster
        self.name = name
        """Unique to the scenario, and the same on both sides."""
        self.table = table
        """What to send, which is the same on both sides."""
        self.transcript: list[Entry] = []
        self.answered: set[tuple[str, int]] = set()
        """The APIs and versions of the answers in the transcript."""
        self._wires: dict[object, Wire] = {}
        self._aliases: dict[str, dict[object, str]] = {}
        self._topics = 0

    def versions(self, api: str, since: int = 0) -> range:
        newest = self.table[api]
        return range(since, min(newest, _LAST_FOR_EVERYDAY_USE.get(api, newest)) + 1)

    def up_to(self, api: str, version: int) -> int:
        return min(version, self.versions(api)[-1])

    def close(self) -> None:
        for wire in self._wires.values():
            wire.close()

    def topic(
        self, config: Settings | None = None, assignment: Sequence[Sequence[int]] = ((1,),)
    ) -> str:
        self._topics += 1
        name = f"{self.name}-{self._topics}"
        return self.cluster.create_topic(name, config=config, assignment=assignment)

    def wire(self, broker: int = 1, connection: str = "") -> Wire:
        if (broker, connection) not in self._wires:
            self._wires[broker, connection] = self.cluster[broker].wire()
        return self._wires[broker, connection]

    def use(self, wire: Wire, connection: str, broker: int = 1) -> None:
        """Names a connection that the scenario has opened, such as one with a login."""
        if replaced := self._wires.get((broker, connection)):
            replaced.close()
        self._wires[broker, connection] = wire

    def ask(
        self,
        question: str,
        api: str,
        version: int,
        /,
        broker: int = 1,
        connection: str = "",
        trim: Trim | None = None,
        **fields: Any,
    ) -> Any:
        """Keeps and returns the answer; `None` if the broker closed the connection instead.

        `trim` takes out of what is kept that which other scenarios or the clock have put there.
        """
        version = self.versions(api)[-1] if version == NEWEST else version
        self.wire(broker, connection).send(api, version, **fields)
        return self.hear(f"{api} v{version}: {question}", broker, connection, trim)

    def hear(
        self, question: str, broker: int = 1, connection: str = "", trim: Trim | None = None
    ) -> Any:
        try:
            answer = self.wire(broker, connection).receive()
        except ConnectionError:
            self._wires.pop((broker, connection)).close()
            self.note(question, CLOSED)
            return None
        # The decoder would overlook bytes after the last field.
        size = len(answer.encode(header=True))
        assert size == self.wire(broker, connection).last_frame_size, f"{question}: {answer}"
        self.answered.add((type(answer).__name__.removesuffix("Response"), answer.version))
        fields = answer.to_dict(json=False)
        self.note(question, trim(fields) if trim else fields)
        return answer

    def note(self, question: str, answer: object) -> None:
        self.transcript.append(Entry(question, self._plain(answer)))

    def settle(self, probe: Callable[[Wire], object], broker: int = 1) -> None:
        """Waits for something that both kinds of broker do in the background."""
        wait_until(lambda: probe(self.wire(broker)), f"{self.name} to settle", timeout=30)

    def _plain(self, value: Any, key: str = "") -> object:
        if isinstance(value, dict):
            return {k: self._plain(v, k) for k, v in value.items() if k not in _FREE_TO_DIFFER}
        if isinstance(value, list | set):
            items = [self._plain(each, key) for each in value]
            if field := _BY_FIELD.get(key):
                by_field = {each[field]: item for each, item in zip(value, items)}
                assert len(by_field) == len(items), f"{key} has one {field} twice"
                return by_field
            return items if key in _ORDERED else sorted(items, key=repr)
        if key == "records" and value is not None:
            return [self._batch(each) for each in batches_in(value)]
        if key == "authorized_operations" and value is None:
            # Where they were not asked for, 2.4.1 sends none and zurau the later "omitted".
            return []
        if key.endswith("error_code"):
            return Error(value).name
        if key == "port":
            ports = {each.port: f"of broker {each.id}" for each in self.cluster.brokers.values()}
            return ports.get(value, "another" if value > 0 else value)
        if key == "usable_bytes":
            return "some" if value > 0 else value
        if key in _GENERATED and value not in ("", None, 0 if key == "session_id" else -1, -1):
            return self._alias(key, value)
        if key in _CLOCKS:
            return _moment(value)
        if isinstance(value, str):
            value = value.replace(str(self.cluster.directory), "DIRECTORY")
        return bytes(value) if isinstance(value, memoryview | bytearray) else value

    def _alias(self, key: str, value: object) -> str:
        kind = "member_id" if key == "leader" else key
        aliases = self._aliases.setdefault(kind, {})
        return aliases.setdefault(value, f"{kind} {len(aliases)}")

    def _batch(self, batch: Any) -> object:
        header = {"magic": batch.magic, "codec": batch.compression_type}
        if batch.magic >= 2:
            names = ["attributes", "base_offset", "last_offset_delta", "leader_epoch"]
            names += ["producer_id", "producer_epoch", "base_sequence"]
            header |= {name: self._plain(getattr(batch, name), name) for name in names}
            header["max_timestamp"] = _moment(batch.max_timestamp)
        records = [
            (each.offset, _moment(each.timestamp), each.key, _brief(each.value), each.headers)
            for each in batch
        ]
        return header | {"records": records}


def _moment(timestamp: int | None) -> object:
    """Scenarios use small timestamps; a large one came from a clock."""
    return "now" if timestamp and 10**12 < timestamp < 10**13 else timestamp


def _brief(value: bytes | None) -> object:
    return (value[:8], len(value)) if value and len(value) > 20 else value


Scenario = Callable[[Side], None]
SINCE_3_9: set[Scenario] = set()


def since_3_9(scenario: Scenario) -> Scenario:
    """Marks a scenario whose requests Kafka 2.4.1 does not have."""
    SINCE_3_9.add(scenario)
    return scenario
