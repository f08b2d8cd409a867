"""A mix of clients on one cluster, and the verdict on what they and the cluster end up with."""

from itertools import pairwise
from pathlib import Path

from harness import PATIENCE, Cluster, Settings, wait_until

from .checker import assert_sound
from .clients import Client, IdempotentWriter, Member, Reader, TransactionalWriter
from .history import History, Partition, Reading

PLAIN, TRANSACTIONAL = TOPICS = ("plain", "transactional")
INTERNAL_TOPICS = ("__consumer_offsets", "__transaction_state")
_RECOVERY_SECONDS = 3 * PATIENCE
"""A client may sit out a request timeout of its own first."""


class Workload:
    """The clients run inside `with`. Each gets `settings`, such as a login, beside its own."""

    def __init__(self, cluster: Cluster, settings: Settings | None = None) -> None:
        self.cluster = cluster
        self._connection = {"bootstrap.servers": cluster.bootstrap, **(settings or {})}
        self.history = History()
        for topic in TOPICS:
            config = {"min.insync.replicas": 2, "segment.bytes": 20_000}
            cluster.create_topic(topic, partitions=3, replicas=3, config=config)
        shared = (self._connection, self.history)
        self._clients: list[Client] = [
            *(
                IdempotentWriter(f"idempotent-{letter}", *shared, PLAIN, codec)
                for letter, codec in zip("abcdef", ["none", "lz4"] * 3)
            ),
            TransactionalWriter("transactional-a", *shared, TRANSACTIONAL),
            TransactionalWriter("transactional-b", *shared, TRANSACTIONAL),
            *self._readers("reader", self.history.readings),
            Member("member", *shared, PLAIN),
        ]

    def __enter__(self) -> "Workload":
        for client in self._clients:
            client.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for client in self._clients:
            client.stopping.set()
        if not failure:
            for client in self._clients:
                client.join(2 * PATIENCE)
                assert not client.is_alive(), f"{client.name} never finished"

    def wait_for_progress(self) -> None:
        """Waits until every client has had a few more successes."""
        for client, goal in [(each, each.progress + 3) for each in self._clients]:
            self._wait_for(client, goal)

    def wait_until_replicated(self) -> None:
        """Waits until no replica moves, and each is in sync."""
        for topic in TOPICS + INTERNAL_TOPICS:
            for partition in self._partitions(topic):
                self._wait_until_in_sync(partition)

    def closed_segments(self) -> list[Path]:
        """The replicas' closed segments that the readers have passed. The final readers have not.

        For a minute a broker does not check again what it has checked for one reader.
        """
        found: list[Path] = []
        for partition in self._partitions(*TOPICS):
            readings = [each.records.get(partition) for each in self.history.readings]
            passed = min(records[-1][0] if records else 0 for records in readings)
            for replica in self.cluster.assignment(partition.topic)[partition.number]:
                logs = sorted(self.cluster[replica].partition_dir(*partition).glob("*.log"))
                closed = [log for log, after in pairwise(logs) if int(after.stem) <= passed]
                found += [log for log in closed if log.stat().st_size]
        return found

    def assert_sound(self) -> None:
        """Reads everything again and judges the history. The cluster must be whole."""
        self.wait_until_replicated()
        for partition in self._partitions(*TOPICS):
            self._wait_until_stable(partition)
        for reader in self._readers("final-reader", self.history.final_readings):
            self._read_to_the_end(reader)
        print(self.history.summary())
        assert_sound(self.history)
        # The internal topics are compacted, each replica in its own time.
        for topic in TOPICS:
            self.cluster.assert_replicas_identical(topic)

    def _partitions(self, *topics: str) -> list[Partition]:
        sizes = {topic: len(self.cluster.assignment(topic)) for topic in topics}
        return [Partition(topic, number) for topic in topics for number in range(sizes[topic])]

    def _readers(self, name: str, readings: list[Reading]) -> list[Reader]:
        readings += [Reading(name, False), Reading(f"{name}-of-committed", True)]
        partitions = self._partitions(*TOPICS)
        return [Reader(each, self._connection, self.history, partitions) for each in readings]

    def _wait_for(self, client: Client, goal: int) -> None:
        complaints = self.history.complaints
        wait_until(
            lambda: complaints or client.progress >= goal,
            f"progress of {client.name}",
            _RECOVERY_SECONDS,
        )
        assert not complaints, "\n".join(complaints[:5])

    def _wait_until_in_sync(self, partition: Partition) -> None:
        def in_sync() -> bool:
            topic = self.cluster.znode(f"/brokers/topics/{partition.topic}")
            replicas = topic["partitions"][str(partition.number)]
            moving = topic.get("adding_replicas") or topic.get("removing_replicas")
            state = self.cluster.state(*partition)
            return not moving and state.leader in replicas and set(state.isr) == set(replicas)

        wait_until(in_sync, f"every replica of {partition} to be in sync")

    def _wait_until_stable(self, partition: Partition) -> None:
        def stable() -> bool:
            with self.cluster.leader(*partition).wire() as wire:
                ends = [
                    wire.list_offset(partition.topic, partition=partition.number, **isolation)
                    for isolation in [{"isolation_level": 0}, {"isolation_level": 1}]
                ]
            return bool(ends[0].offset == ends[1].offset >= 0)

        wait_until(stable, f"the stable offset of {partition} to reach the high watermark")

    @staticmethod
    def _read_to_the_end(reader: Reader) -> None:
        def finished() -> bool:
            reader.step()
            return not reader.unfinished

        wait_until(finished, f"{reader.name} to reach the end of every partition")
        reader.finish()
