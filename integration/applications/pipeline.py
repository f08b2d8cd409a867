"""A consume-transform-produce loop on librdkafka. Its arguments are BOOTSTRAP NAME SOURCE SINK.

It copies each record. Every third transaction writes poison instead, claims offsets far ahead, and
aborts. It prints `committed` after each commit.
"""

import itertools
import sys
from collections.abc import Callable
from typing import Any

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

from harness import PATIENCE

PARTITIONS = 3
QUICK_TO_RECOVER = {
    "reconnect.backoff.max.ms": 200,
    "retry.backoff.ms": 20,
    "retry.backoff.max.ms": 200,
    "topic.metadata.refresh.interval.ms": 500,
    "log_level": 0,
}


def new_producer(bootstrap: str, name: str) -> Any:
    producer = Producer(
        QUICK_TO_RECOVER | {"bootstrap.servers": bootstrap, "transactional.id": name}
    )
    producer.list_topics(timeout=PATIENCE)
    producer.init_transactions(PATIENCE)
    return producer


def new_consumer(bootstrap: str, group: str, settings: dict[str, Any]) -> Any:
    return Consumer(
        QUICK_TO_RECOVER
        | {"bootstrap.servers": bootstrap, "group.id": group}
        | {"enable.auto.commit": False, "auto.offset.reset": "earliest"}
        | {"fetch.wait.max.ms": 50, "fetch.error.backoff.ms": 50}
        | settings
    )


def retrying(call: Callable[..., None], *arguments: Any) -> None:
    while True:
        try:
            return call(*arguments, PATIENCE)
        except KafkaException as failure:
            if not failure.args[0].retriable():
                raise


def transact(producer: Any, group: Any, messages: list[Any], sink: str, is_doomed: bool) -> bool:
    """Whether the transaction committed."""
    ahead = 1_000_000 if is_doomed else 1
    ends = {(each.topic(), each.partition()): each.offset() + ahead for each in messages}
    offsets = [TopicPartition(*partition, end) for partition, end in ends.items()]
    producer.begin_transaction()
    try:
        for message in messages:
            value = b"poison" if is_doomed else b"copy of " + message.value()
            producer.produce(sink, value, partition=message.offset() % PARTITIONS)
        producer.flush(PATIENCE)
        retrying(producer.send_offsets_to_transaction, offsets, group)
        if not is_doomed:
            retrying(producer.commit_transaction)
            return True
    except KafkaException as failure:
        if not failure.args[0].txn_requires_abort():
            raise
    retrying(producer.abort_transaction)
    return False


def copy(bootstrap: str, name: str, source: str, sink: str) -> None:
    # The producer comes first: it settles its predecessor's transaction, and so the offsets.
    producer = new_producer(bootstrap, name)
    consumer = new_consumer(bootstrap, name, {"group.instance.id": name})
    consumer.subscribe([source])
    dooms = itertools.cycle([False, True, False])
    while True:
        if messages := [each for each in consumer.consume(500, 0.05) if not each.error()]:
            group = consumer.consumer_group_metadata()
            while not transact(producer, group, messages, sink, next(dooms)):
                pass
            print("committed", flush=True)


if __name__ == "__main__":
    copy(*sys.argv[1:])
