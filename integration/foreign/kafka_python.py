"""Writes records with kafka-python 2.0, reads them back through a group, and prints what it read.

Usage: kafka_python.py BROKERS TOPIC KAFKA_VERSION CODEC
"""

import itertools
import sys

from kafka import KafkaConsumer, KafkaProducer

RECORDS = 3


def main(brokers: str, topic: str, version: str, codec: str) -> None:
    shared = {"bootstrap_servers": brokers, "api_version": tuple(map(int, version.split(".")))}
    producer = KafkaProducer(
        acks="all", compression_type=None if codec == "none" else codec, **shared
    )
    for n in range(RECORDS):
        producer.send(topic, b"value-%d" % n).get()
    producer.close()

    consumer = KafkaConsumer(topic, group_id=topic, auto_offset_reset="earliest", **shared)
    for record in itertools.islice(consumer, RECORDS):
        print(record.offset, record.value.decode())
    consumer.commit()
    consumer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
