"""Groups and transactional producers that are driven by hand, one request at a time."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .batches import batch
from .cluster import Broker, Cluster, fresh
from .waiting import wait_until
from .wire import Error, Wire, string

OFFSETS_TOPIC, STATE_TOPIC = "__consumer_offsets", "__transaction_state"
ELSEWHERE = (Error.NOT_COORDINATOR, Error.COORDINATOR_LOAD_IN_PROGRESS)


def subscription(topic: str) -> bytes:
    return struct.pack(">hi", 0, 1) + string(topic) + struct.pack(">i", -1)


def home(name: str, partitions: int = 3) -> int:
    """The partition of an internal topic that an ASCII name belongs to, by Java's hash."""
    code = 0
    for byte in name.encode():
        code = (code * 31 + byte + 2**31) % 2**32 - 2**31
    return abs(code) % partitions


def partition_errors(answer: Any) -> list[int]:
    return [partition.error_code for topic in answer.topics for partition in topic.partitions]


def _find(cluster: Cluster, key: str, key_type: int, serves: Callable[[Wire], bool]) -> Broker:
    def coordinator() -> Broker | None:
        with cluster.running()[0].wire() as wire:
            found = wire.call("FindCoordinator", 1, key=key, key_type=key_type)
        broker = cluster.brokers.get(found.node_id)
        if not broker or not broker.running:
            return None
        with broker.wire() as wire:
            return broker if serves(wire) else None

    return wait_until(coordinator, f"the coordinator of {key!r}")


class Group:
    """Each call goes to the coordinator of the moment, over a connection of its own."""

    def __init__(self, cluster: Cluster, name: str | None = None) -> None:
        self.cluster = cluster
        self.id = fresh("group") if name is None else name

    def coordinator(self) -> Broker:
        def serves(wire: Wire) -> bool:
            return not wire.call("OffsetFetch", 2, group_id=self.id, topics=[]).error_code

        return _find(self.cluster, self.id, 0, serves)

    def call(self, api: str, version: int, **fields: Any) -> Any:
        with self.coordinator().wire() as wire:
            return wire.call(api, version, **fields)

    def commit(
        self,
        topic: str,
        offset: int,
        version: int = 8,
        entry: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> int:
        """Commits for partition 0, unless `entry` says otherwise, and returns the error code."""
        partitions = [{"partition_index": 0, "committed_offset": offset, **(entry or {})}]
        topics = [{"name": topic, "partitions": partitions}]
        answer = self.call("OffsetCommit", version, group_id=self.id, topics=topics, **fields)
        return partition_errors(answer)[0]

    def fetch_topics(self, topics: Any, version: int, **fields: Any) -> Any:
        """The topics of an OffsetFetch's answer, in either of its layouts."""
        question = {"group_id": self.id, "topics": topics}
        if version < 8:
            return self.call("OffsetFetch", version, **question, **fields).topics
        return self.call("OffsetFetch", version, groups=[question], **fields).groups[0].topics

    def fetch(self, topic: str, version: int = 6, **fields: Any) -> Any:
        topics = [{"name": topic, "partition_indexes": [0]}]
        return self.fetch_topics(topics, version, **fields)[0].partitions[0]

    def offsets(self) -> dict[tuple[str, int], int]:
        answer = self.call("OffsetFetch", 6, group_id=self.id, topics=None)
        return {
            (topic.name, partition.partition_index): partition.committed_offset
            for topic in answer.topics
            for partition in topic.partitions
        }

    def describe(self, version: int = 5, **fields: Any) -> Any:
        return self.call("DescribeGroups", version, groups=[self.id], **fields).groups[0]

    def wait_for(self, state: str, members: int) -> Any:
        def reached() -> Any:
            group = self.describe()
            return group if (group.group_state, len(group.members)) == (state, members) else None

        return wait_until(reached, f"{self.id} to be {state} with {members} members")


@dataclass
class Member:
    """A member of a group that holds whatever id and generation it was last given."""

    group: Group
    metadata: bytes = subscription("orders")
    instance: str | None = None
    session_timeout_ms: int = 600_000
    id: str = ""
    generation: int = -1

    def send_join(self, wire: Wire, version: int = 6, **fields: Any) -> None:
        defaults = {
            "group_id": self.group.id,
            "member_id": self.id,
            "group_instance_id": self.instance,
            "session_timeout_ms": self.session_timeout_ms,
            "rebalance_timeout_ms": 600_000,
            "protocol_type": "consumer",
            "protocols": [{"name": "range", "metadata": self.metadata}],
        }
        wire.send("JoinGroup", version, **defaults | fields)

    def receive_join(self, wire: Wire) -> Any:
        answer = wire.receive()
        if answer.error_code in (Error.NONE, Error.MEMBER_ID_REQUIRED):
            self.id, self.generation = answer.member_id, answer.generation_id
        return answer

    def join(self, version: int = 6, client_id: str = "wire", **fields: Any) -> Any:
        with self.group.coordinator().wire(client_id) as wire:
            self.send_join(wire, version, **fields)
            return self.receive_join(wire)

    def call(self, api: str, version: int, **fields: Any) -> Any:
        identity = {"member_id": self.id, "group_instance_id": self.instance}
        return self.group.call(
            api,
            version,
            group_id=self.group.id,
            generation_id=self.generation,
            **identity,
            **fields,
        )

    def sync(self, assignment: bytes = b"share", version: int = 4, **fields: Any) -> Any:
        assignments = [{"member_id": self.id, "assignment": assignment}]
        protocol = {"protocol_type": "consumer", "protocol_name": "range"}
        return self.call("SyncGroup", version, assignments=assignments, **protocol | fields)

    def heartbeat(self, version: int = 4) -> int:
        return int(self.call("Heartbeat", version).error_code)

    def commit(self, topic: str, offset: int) -> int:
        identity: dict[str, Any] = {"member_id": self.id, "group_instance_id": self.instance}
        return self.group.commit(
            topic, offset, generation_id_or_member_epoch=self.generation, **identity
        )

    def leave(self, version: int = 2) -> int:
        answer = self.group.call("LeaveGroup", version, group_id=self.group.id, member_id=self.id)
        return int(answer.error_code)

    def settle(self) -> "Member":
        """Becomes the only member of a stable group."""
        assert self.join(5 if self.instance else 3).error_code == Error.NONE
        assert self.sync().error_code == Error.NONE
        return self


@dataclass
class Transactional:
    """A transactional producer. Its requests are repeated while the last transaction is ending."""

    cluster: Cluster
    name: str
    producer_id: int = -1
    epoch: int = -1

    def coordinator(self) -> Broker:
        def serves(wire: Wire) -> bool:
            probe = wire.call("EndTxn", 0, transactional_id=self.name, producer_id=-2)
            return probe.error_code not in ELSEWHERE

        return _find(self.cluster, self.name, 1, serves)

    def _settled(self, api: str, version: int, error: Callable[[Any], int], **fields: Any) -> Any:
        def answered() -> Any:
            with self.coordinator().wire() as wire:
                answer = wire.call(api, version, **fields)
            return None if error(answer) == Error.CONCURRENT_TRANSACTIONS else answer

        return wait_until(answered, f"the last transaction of {self.name} to end")

    def _call(self, api: str, version: int, **fields: Any) -> Any:
        return self._settled(
            api, version, lambda answer: answer.error_code, transactional_id=self.name, **fields
        )

    def identity(self) -> dict[str, Any]:
        return {"producer_id": self.producer_id, "producer_epoch": self.epoch}

    def init(self, version: int = 2, timeout_ms: int = 600_000) -> int:
        answer = self._call("InitProducerId", version, transaction_timeout_ms=timeout_ms)
        self.producer_id, self.epoch = answer.producer_id, answer.producer_epoch
        return int(answer.error_code)

    def add(self, *topics: str, version: int = 1) -> list[int]:
        """Adds partition 0 of each topic."""

        def errors(answer: Any) -> list[int]:
            results = answer.results_by_topic_v3_and_below
            return [topic.results_by_partition[0].partition_error_code for topic in results]

        fields = self.identity() | {"transactional_id": self.name}
        fields["topics"] = [{"name": topic, "partitions": [0]} for topic in topics]
        fields = {f"v3_and_below_{name}": value for name, value in fields.items()}
        return errors(
            self._settled("AddPartitionsToTxn", version, lambda a: errors(a)[0], **fields)
        )

    def add_group(self, group: Group, version: int = 1) -> int:
        answer = self._call("AddOffsetsToTxn", version, group_id=group.id, **self.identity())
        return int(answer.error_code)

    def commit_offset(
        self, group: Group, topic: str, offset: int, version: int = 2, member: Member | None = None
    ) -> int:
        partitions = [{"partition_index": 0, "committed_offset": offset}]
        fields = self.identity() | {"topics": [{"name": topic, "partitions": partitions}]}
        if member:
            fields |= {"generation_id": member.generation, "member_id": member.id}
            fields["group_instance_id"] = member.instance
        answer = group.call(
            "TxnOffsetCommit", version, transactional_id=self.name, group_id=group.id, **fields
        )
        return partition_errors(answer)[0]

    def produce(self, topic: str, value: bytes, sequence: int = 0) -> int:
        records = batch([value], transactional=True, sequence=sequence, **self.identity())
        with self.cluster.leader(topic).wire() as wire:
            return int(wire.produce(topic, records, transactional_id=self.name).error_code)

    def end(self, commit: bool, version: int = 1) -> int:
        return int(self._call("EndTxn", version, committed=commit, **self.identity()).error_code)

    def finish(self, commit: bool, version: int = 1) -> None:
        """Ends the transaction, and waits until every partition has its marker."""
        assert self.end(commit, version) == Error.NONE
        assert self.end(commit, version) == Error.NONE


def stable(cluster: Cluster, topic: str) -> tuple[int, int, list[int]]:
    """The last stable offset, the high watermark, and where aborted transactions begin."""
    with cluster.leader(topic).wire() as wire:
        fetched = wire.fetch(topic, isolation_level=1)
    aborted = [each.first_offset for each in fetched.aborted_transactions or []]
    return fetched.last_stable_offset, fetched.high_watermark, aborted


def started_producer(cluster: Cluster, timeout_ms: int = 600_000) -> Transactional:
    producer = Transactional(cluster, fresh("producer"))
    assert producer.init(timeout_ms=timeout_ms) == Error.NONE
    return producer
