"""A background producer, and the check that nothing it had acknowledged is lost."""

import itertools
import threading
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from .cluster import Cluster, Settings
from .waiting import PATIENCE, wait_until

_MOST_IN_FLIGHT = 200


class Load:
    """Inside `with`, librdkafka writes unique values to each partition in turn, with acks=all."""

    def __init__(
        self,
        bootstrap: str,
        topic: str,
        partitions: int = 1,
        pause: float = 0.002,
        settings: Settings | None = None,
    ) -> None:
        self.bootstrap = bootstrap
        self.topic = topic
        self._pause = pause
        self.acknowledged: list[dict[int, int | None]] = [{} for _ in range(partitions)]
        """For each partition, the offset that each value was given. librdkafka tells none for a
        batch that it knows to be stored only from the answer to a later one."""
        self.failures: list[str] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._produce, daemon=True)
        self._producer: Any = Producer(
            {
                "bootstrap.servers": bootstrap,
                "acks": "all",
                "enable.idempotence": True,
                # However long it stalls, a batch fits the small segments that tests ask for.
                "batch.num.messages": 50,
                "retry.backoff.ms": 50,
                "retry.backoff.max.ms": 200,
                "reconnect.backoff.max.ms": 200,
                "topic.metadata.refresh.interval.ms": 1000,
                "log_level": 2,
                **(settings or {}),
            }
        )

    def __enter__(self) -> "Load":
        self._thread.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        if not failure:
            assert self._producer.flush(PATIENCE) == 0, "some records were never answered"

    def wait_for_progress(self, records: int = 20) -> None:
        """Waits until every partition has acknowledged that many more records."""
        goals = [(each, len(each) + records) for each in self.acknowledged]
        wait_until(
            lambda: self.failures or all(len(each) >= goal for each, goal in goals),
            f"acknowledgements from every partition of {self.topic}",
        )
        assert not self.failures

    def assert_nothing_lost(self) -> None:
        """Each acknowledged value is read back once, in order, at the offset it was given."""
        assert not self.failures
        for partition, acknowledged in enumerate(self.acknowledged):
            assert acknowledged, f"partition {partition} acknowledged nothing"
            last_offset = acknowledged[max(acknowledged)]
            assert last_offset is not None
            read = self._read(partition, last_offset)
            assert [value for value, _ in read] == sorted(acknowledged)
            assert not [each for each in read if acknowledged[each[0]] not in (each[1], None)]

    def _produce(self) -> None:
        try:
            self._produce_until_stopped()
        except KafkaException as fatal:
            self.failures.append(str(fatal))

    def _produce_until_stopped(self) -> None:
        for value in itertools.count():
            while len(self._producer) > _MOST_IN_FLIGHT and not self._stopping.is_set():
                self._producer.poll(0.05)
            if self._stopping.wait(self._pause):
                return
            partition = value % len(self.acknowledged)
            self._producer.produce(
                self.topic, b"%d" % value, partition=partition, on_delivery=self._delivered
            )
            self._producer.poll(0)

    def _delivered(self, error: Any, message: Any) -> None:
        if error:
            self.failures.append(str(error))
        else:
            self.acknowledged[message.partition()][int(message.value())] = message.offset()

    def _read(self, partition: int, last_offset: int) -> list[tuple[int, int]]:
        consumer: Any = Consumer(
            {
                "bootstrap.servers": self.bootstrap,
                "group.id": "unused",
                "enable.auto.commit": False,
                "check.crcs": True,
                "fetch.wait.max.ms": 10,
                "log_level": 2,
            }
        )
        consumer.assign([TopicPartition(self.topic, partition, 0)])
        read: list[tuple[int, int]] = []
        try:
            while not read or read[-1][1] < last_offset:
                message = consumer.poll(PATIENCE)
                assert message is not None, f"partition {partition} ends before {last_offset}"
                assert not message.error(), message.error()
                read.append((int(message.value()), message.offset()))
        finally:
            consumer.close()
        return read


def read_stable(cluster: Cluster, topic: str, isolation: str = "read_committed") -> list[Any]:
    """Waits until no transaction is open in the topic, and reads its messages with librdkafka."""
    partitions = range(len(cluster.assignment(topic)))

    def is_stable(partition: int) -> bool:
        with cluster.leader(topic, partition).wire() as wire:
            fetched = wire.fetch(topic, 0, partition, partition_max_bytes=1)
        return bool(fetched.last_stable_offset == fetched.high_watermark)

    wait_until(lambda: all(map(is_stable, partitions)), "the last markers")
    consumer: Any = Consumer(
        {
            "bootstrap.servers": cluster.bootstrap,
            "group.id": "unused",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": isolation,
            "fetch.wait.max.ms": 10,
            "log_level": 2,
        }
    )
    consumer.assign([TopicPartition(topic, partition, 0) for partition in partitions])
    messages, finished = [], set[int]()
    while len(finished) < len(partitions):
        message = consumer.poll(PATIENCE)
        if message.error():
            assert message.error().code() == KafkaError._PARTITION_EOF
            finished.add(message.partition())
        else:
            messages.append(message)
    consumer.close()
    return messages
