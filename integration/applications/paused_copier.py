"""Copies one record in a transaction on librdkafka, and stops itself with SIGSTOP on the way.

Its arguments are BOOTSTRAP GROUP SOURCE SINK, and `before` or `after`: when it stops, relative to
sending its offset. It prints `pausing`, and in the end `committed`, or `aborted` and the error.
"""

import os
import signal
import sys

from confluent_kafka import KafkaException, TopicPartition

from harness import PATIENCE

from .pipeline import new_consumer, new_producer, retrying

SHORT_SESSION = {"session.timeout.ms": 2000, "heartbeat.interval.ms": 100}


def copy(bootstrap: str, group: str, source: str, sink: str, moment: str) -> None:
    def pause_if(now: str) -> None:
        if now == moment:
            print("pausing", flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)

    producer = new_producer(bootstrap, f"{group}-paused")
    consumer = new_consumer(bootstrap, group, SHORT_SESSION)
    consumer.subscribe([source])
    message = consumer.poll(PATIENCE)
    member = consumer.consumer_group_metadata()
    producer.begin_transaction()
    producer.produce(sink, b"paused copy of " + message.value(), partition=0)
    producer.flush(PATIENCE)
    try:
        pause_if("before")
        offsets = [TopicPartition(source, message.partition(), message.offset() + 1)]
        retrying(producer.send_offsets_to_transaction, offsets, member)
        pause_if("after")
        retrying(producer.commit_transaction)
        print("committed", flush=True)
    except KafkaException as failure:
        retrying(producer.abort_transaction)
        print("aborted", failure.args[0].name(), flush=True)


if __name__ == "__main__":
    copy(*sys.argv[1:])
