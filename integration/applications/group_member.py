"""A consumer in a group. Its arguments are CLIENT BOOTSTRAP GROUP TOPIC [NAME=VALUE...].

It prints `read VALUE` for each record, and leaves the group on SIGTERM.
"""

import asyncio
import signal
import sys
import threading
from typing import Any

SETTINGS: dict[str, Any] = {
    "auto.offset.reset": "earliest",
    "auto.commit.interval.ms": 100,
    "heartbeat.interval.ms": 200,
    "retry.backoff.ms": 50,
}
stopping = threading.Event()


def report(*words: object) -> None:
    print(" ".join(map(str, words)), flush=True)


def keywords(settings: dict[str, Any]) -> dict[str, Any]:
    return {name.replace(".", "_"): value for name, value in settings.items()}


def confluent_kafka(settings: dict[str, Any], topic: str) -> None:
    from confluent_kafka import Consumer

    def reporting(event: str) -> Any:
        def callback(_: Any, partitions: list[Any]) -> None:
            for each in partitions:
                report(event, each.partition)

        return callback

    consumer: Any = Consumer(settings | {"fetch.wait.max.ms": 100, "fetch.error.backoff.ms": 50})
    consumer.subscribe([topic], on_assign=reporting("assigned"), on_revoke=reporting("revoked"))
    while not stopping.is_set():
        if (message := consumer.poll(0.05)) is not None and not message.error():
            report("read", message.value().decode())
    consumer.close()


def kafka_python(settings: dict[str, Any], topic: str) -> None:
    from kafka import KafkaConsumer

    consumer = KafkaConsumer(topic, fetch_max_wait_ms=100, **keywords(settings))
    # Otherwise it joins again on learning of the topic, and hangs if a poll ends in that join.
    consumer.partitions_for_topic(topic)
    while not stopping.is_set():
        for records in consumer.poll(50).values():
            for record in records:
                report("read", record.value.decode())
    consumer.close()


def aiokafka(settings: dict[str, Any], topic: str) -> None:
    from aiokafka import AIOKafkaConsumer

    async def consume() -> None:
        async with AIOKafkaConsumer(topic, fetch_max_wait_ms=100, **keywords(settings)) as consumer:
            while not stopping.is_set():
                for records in (await consumer.getmany(timeout_ms=50)).values():
                    for record in records:
                        report("read", record.value.decode())

    asyncio.run(consume())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    client, bootstrap, group, topic, *extras = sys.argv[1:]
    given = {"bootstrap.servers": bootstrap, "group.id": group}
    clients = {
        "confluent-kafka": confluent_kafka,
        "kafka-python": kafka_python,
        "aiokafka": aiokafka,
    }
    clients[client](SETTINGS | given | dict(extra.split("=") for extra in extras), topic)
