"""librdkafka clients that work at a modest pace and write down what happens to them."""

import itertools
import os
import random
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from harness import PATIENCE, Settings, wait_until

from .history import Commit, History, Lookup, Outcome, Partition, Place, Reading, Transaction, Value

_EAGER = {
    "retry.backoff.ms": 50,
    "retry.backoff.max.ms": 300,
    "reconnect.backoff.max.ms": 300,
    "topic.metadata.refresh.interval.ms": 1000,
}
_LOGGING = {"debug": topics} if (topics := os.environ.get("CHAOS_DEBUG")) else {"log_level": 0}
_WRITING = {
    "request.timeout.ms": 1500,
    "socket.timeout.ms": 2000,
    "batch.size": 16_384,  # A backlog must not make a batch that is larger than a segment.
}
_MOST_UNANSWERED = 2000
_TRANSACTION_TIMEOUT_MS = 120_000
_HUNG_AFTER_SECONDS = 20


class Client(threading.Thread):
    """Repeats `step` until `stopping` is set. `progress` counts what has succeeded."""

    pause = 0.05

    def __init__(self, name: str, connection: Settings, history: History) -> None:
        super().__init__(name=name, daemon=True)
        self.history = history
        self.settings: dict[str, Any] = {**connection, "client.id": name, **_EAGER, **_LOGGING}
        self.progress = 0
        self.stopping = threading.Event()

    def run(self) -> None:
        try:
            while not self.stopping.wait(self.pause):
                self.step()
            self.finish()
        except Exception:
            self.complain(traceback.format_exc())

    def step(self) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError

    def complain(self, error: object) -> None:
        self.history.complaints.append(f"{self.name}: {error}")


class _Writer(Client):
    producer: Any

    def __init__(self, name: str, connection: Settings, history: History, topic: str) -> None:
        super().__init__(name, connection, history)
        self.topic = topic
        self._serials = itertools.count()

    def send(self) -> Value:
        value = Value(self.name, next(self._serials))
        self.history.sends[value] = None
        # The key spreads the values, also over partitions that are added later.
        self.producer.produce(self.topic, str(value), key=str(value), on_delivery=self.delivered)
        return value

    def delivered(self, error: Any, message: Any) -> None:
        if not error:
            place = Place(Partition(message.topic(), message.partition()), message.offset())
            self.history.sends[Value.parse(message.value())] = place


class IdempotentWriter(_Writer):
    """Gives up on a request soon and retries for ever, so every record must arrive, once."""

    pause = 0.1

    def __init__(
        self, name: str, connection: Settings, history: History, topic: str, codec: str
    ) -> None:
        super().__init__(name, connection, history, topic)
        idempotent = {
            "enable.idempotence": True,
            "compression.type": codec,
            "message.timeout.ms": 0,
        }
        self.producer = Producer(self.settings | _WRITING | idempotent)

    def step(self) -> None:
        if len(self.producer) < _MOST_UNANSWERED:
            for _ in range(3):
                self.send()
        self.producer.poll(0)

    def delivered(self, error: Any, message: Any) -> None:
        super().delivered(error, message)
        if error:
            self.complain(error)
        else:
            self.progress += 1

    def finish(self) -> None:
        if unanswered := self.producer.flush(PATIENCE):
            self.complain(f"{unanswered} records were never answered")


class TransactionalWriter(_Writer):
    """Commits most transactions and aborts the rest. Each also stores an offset for a group.

    It gives up on a request soon, so that some arrive after their transaction has ended.
    """

    pause = 0.1

    def __init__(self, name: str, connection: Settings, history: History, topic: str) -> None:
        super().__init__(name, connection, history, topic)
        self._random = random.Random(name)
        self._ledger = Partition(topic, 0)
        self._group: Any = Consumer(self.settings | {"group.id": name})
        self.producer = None

    def step(self) -> None:
        try:
            if self.producer is None:
                self._begin_anew()
            self._transact()
        except futures.TimeoutError:
            self.producer = None
        except KafkaException as failure:
            # Without epoch bumps, which came after 2.4, only a new producer is sure to recover.
            self.producer = None
            if failure.args[0].code() in _NEVER_EXPECTED:
                self.complain(failure)

    def finish(self) -> None:
        # A commit is answered before its markers are written; a new producer waits for them.
        self._begin_anew()
        _look_up_until_answered(self._group, self.name, [self._ledger], self.history)
        self._group.close()

    def _begin_anew(self) -> None:
        transactional = {
            "transactional.id": self.name,
            "transaction.timeout.ms": _TRANSACTION_TIMEOUT_MS,
        }
        self.producer = Producer(self.settings | _WRITING | transactional)
        _insist(self.producer.init_transactions)

    def _transact(self) -> None:
        transaction = Transaction(outcome=Outcome.FAILED)
        self.history.transactions.append(transaction)
        self.producer.begin_transaction()
        for _ in range(self._random.randint(1, 6)):
            transaction.values.append(self.send())
        mark = transaction.values[-1].serial
        offsets = [TopicPartition(*self._ledger, mark)]
        group = self._group.consumer_group_metadata()
        try:
            _insist_unless_hung(partial(self.producer.send_offsets_to_transaction, offsets, group))
            if self._random.random() < 0.25:
                self.producer.flush(PATIENCE)
                _insist(self.producer.abort_transaction)
            else:
                transaction.outcome = Outcome.UNKNOWN
                _insist(self.producer.commit_transaction)
                transaction.outcome = Outcome.DONE
                self.progress += 1
        finally:
            self.history.offsets.append(Commit(self.name, self._ledger, mark, transaction.outcome))


_NEVER_EXPECTED = {
    KafkaError.UNKNOWN,
    KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER,
    KafkaError.UNKNOWN_PRODUCER_ID,
    KafkaError.INVALID_PRODUCER_ID_MAPPING,
    KafkaError.INVALID_TXN_STATE,
    KafkaError._FENCED,
}
"""Nobody else uses the transactional id, and no transaction lasts until its timeout."""


def _insist(operation: Callable[[float], object]) -> None:
    while True:
        try:
            operation(PATIENCE)
            return
        except KafkaException as failure:
            if not failure.args[0].retriable():
                raise


def _insist_unless_hung(operation: Callable[[float], object]) -> None:
    """Sending offsets ignores its timeout, and hangs if the group's coordinator has left Metadata.

    See https://github.com/confluentinc/librdkafka/issues/5511.
    """
    outcome: futures.Future[None] = futures.Future()

    def attempt() -> None:
        try:
            _insist(operation)
            outcome.set_result(None)
        except Exception as failure:
            outcome.set_exception(failure)

    threading.Thread(target=attempt, daemon=True).start()
    outcome.result(_HUNG_AFTER_SECONDS)


class Reader(Client):
    """Reads fixed partitions from their start."""

    pause = 0.1

    def __init__(
        self,
        reading: Reading,
        connection: Settings,
        history: History,
        partitions: Sequence[Partition],
    ) -> None:
        super().__init__(reading.reader, connection, history)
        self.reading = reading
        self.unfinished = set(partitions)
        """The partitions whose end it has not yet met."""
        isolation = "read_committed" if reading.read_committed else "read_uncommitted"
        self._consumer: Any = Consumer(
            self.settings
            | {
                "group.id": self.name,
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "auto.offset.reset": "error",
                "isolation.level": isolation,
                "check.crcs": True,
                "socket.timeout.ms": 2000,
                "fetch.queue.backoff.ms": 10,
            }
        )
        self._consumer.assign([TopicPartition(*each, 0) for each in partitions])

    def step(self) -> None:
        for message in self._consumer.consume(100_000, 0):
            partition = Partition(message.topic(), message.partition())
            if not (error := message.error()):
                record = (message.offset(), Value.parse(message.value()))
                self.reading.records.setdefault(partition, []).append(record)
                self.progress += 1
            elif error.code() == KafkaError._PARTITION_EOF:
                self.unfinished.discard(partition)
            else:
                self.complain(f"{partition}: {error}")

    def finish(self) -> None:
        self._consumer.close()


class Member(Client):
    """A group's only member. Before each commit it asks what has become of the last."""

    pause = 0.2

    def __init__(self, name: str, connection: Settings, history: History, topic: str) -> None:
        super().__init__(name, connection, history)
        self._committed: dict[Partition, int] = {}
        self._consumer: Any = Consumer(
            self.settings
            | {
                "group.id": name,
                "enable.auto.commit": False,
                "auto.offset.reset": "earliest",
                "session.timeout.ms": 6000,
                "heartbeat.interval.ms": 500,
            }
        )
        self._consumer.subscribe([topic], on_assign=self._resume)

    def _resume(self, consumer: Any, assigned: list[Any]) -> None:
        """Left to look its offsets up, librdkafka stops for good if the coordinator has moved.

        See https://github.com/confluentinc/librdkafka/issues/5586.
        """
        for each in assigned:
            each.offset = self._committed.get(Partition(each.topic, each.partition), 0)
        consumer.assign(assigned)

    def step(self) -> None:
        messages = [each for each in self._consumer.consume(100_000, 0) if not each.error()]
        reached = {Partition(m.topic(), m.partition()): m.offset() + 1 for m in messages}
        if not reached:
            return
        outcome = Outcome.UNKNOWN
        try:
            # librdkafka may spend the whole timeout on a coordinator that has died.
            _look_up(self._consumer, self.name, sorted(self._committed), self.history, timeout=2)
            offsets = [TopicPartition(*partition, offset) for partition, offset in reached.items()]
            answers = self._consumer.commit(offsets=offsets, asynchronous=False)
            if not any(each.error for each in answers):
                outcome = Outcome.DONE
                self.progress += 1
        except KafkaException as failure:
            if failure.args[0].code() in _NEVER_EXPECTED:
                self.complain(failure)
        self.history.offsets += [Commit(self.name, *each, outcome) for each in reached.items()]
        self._committed.update(reached)

    def finish(self) -> None:
        _look_up_until_answered(self._consumer, self.name, sorted(self._committed), self.history)
        self._consumer.close()


def _look_up(
    consumer: Any,
    group: str,
    partitions: Sequence[Partition],
    history: History,
    timeout: float = PATIENCE,
) -> None:
    if not partitions:
        return
    for each in consumer.committed([TopicPartition(*each) for each in partitions], timeout):
        if each.error:
            raise KafkaException(each.error)
        offset = each.offset if each.offset >= 0 else None
        history.offsets.append(Lookup(group, Partition(each.topic, each.partition), offset))


def _look_up_until_answered(
    consumer: Any, group: str, partitions: Sequence[Partition], history: History
) -> None:
    """An idle consumer may ask a former coordinator, and librdkafka does not ask again.

    See https://github.com/confluentinc/librdkafka/issues/5586.
    """

    def answered() -> bool:
        try:
            _look_up(consumer, group, partitions, history)
        except KafkaException as failure:
            if failure.args[0].code() != KafkaError.NOT_COORDINATOR:
                raise
            return False
        return True

    wait_until(answered, f"the coordinator of {group} to give its offsets")
