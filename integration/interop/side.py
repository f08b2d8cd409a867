"""One side of a comparison: sends requests to a cluster and keeps the answers, made comparable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness import Broker, Cluster, Error, Settings, Wire, batches_in, wait_until

CLOSED = "connection closed"

_FREE_TO_DIFFER = {"error_message", "batch_index_error_message", "cluster_id", "host", "port"}
_GENERATED = {"member_id", "leader", "producer_id", "session_id"}
_ORDERED = {"replica_nodes", "replicas", "synonyms"}


@dataclass(frozen=True)
class Entry:
    question: str
    answer: object


class Side:
    """Broker 1 is the controller, and leads every topic and both coordinators' partitions."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster = cluster
        self.name = name
        """Unique to the scenario, and the same on both sides."""
        self.transcript: list[Entry] = []
        self._wires: dict[object, Wire] = {}
        self._aliases: dict[tuple[str, object], str] = {}
        self._topics = 0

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

    def ask(self, question: str, api: str, version: int, /, broker: int = 1, **fields: Any) -> Any:
        """Keeps and returns the answer; `None` if the broker closed the connection instead."""
        self.wire(broker).send(api, version, **fields)
        return self.hear(f"{api} v{version}: {question}", broker)

    def hear(self, question: str, broker: int = 1, connection: str = "") -> Any:
        try:
            answer = self.wire(broker, connection).receive()
        except ConnectionError:
            self._wires.pop((broker, connection)).close()
            self.note(question, CLOSED)
            return None
        self.note(question, answer.to_dict(json=False))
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
            return items if key in _ORDERED else sorted(items, key=repr)
        if key == "records" and value is not None:
            return [self._batch(each) for each in batches_in(value)]
        if key == "authorized_operations" and value is None:
            # Where they were not asked for, 2.4.1 sends none and zurau the later "omitted".
            return []
        if key == "error_code":
            return Error(value).name
        if key in _GENERATED and value not in (("", -1, 0) if key == "session_id" else ("", -1)):
            return self._alias(key, value)
        if key in ("timestamp", "log_append_time_ms"):
            return _moment(value)
        if isinstance(value, str):
            value = value.replace(str(self.cluster.directory), "DIRECTORY")
        return bytes(value) if isinstance(value, memoryview | bytearray) else value

    def _alias(self, key: str, value: object) -> str:
        kind = "member_id" if key == "leader" else key
        return self._aliases.setdefault((kind, value), f"{kind} {len(self._aliases)}")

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


def make_coordinator(broker: Broker) -> None:
    """Creates both internal topics on one broker, and waits until it has loaded them."""
    for topic in ["__consumer_offsets", "__transaction_state"]:
        config = {"cleanup.policy": "compact", "compression.type": "producer"}
        broker.cluster.create_topic(topic, assignment=[[broker.id]], config=config)
    with broker.wire() as wire:

        def loaded() -> bool:
            group = wire.call("OffsetFetch", 5, group_id="probe", topics=None)
            transaction = wire.call(
                "InitProducerId", 1, transactional_id="probe", transaction_timeout_ms=1000
            )
            return not group.error_code and not transaction.error_code

        wait_until(loaded, "the coordinators to load")
