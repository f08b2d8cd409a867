"""Other people's clients write and read a topic of three replicas, with every codec."""

import asyncio

import aiokafka
import confluent_kafka
import kafka
import pytest

from harness import CODECS, PATIENCE, batches_in, run

VALUES = [b"%03d " % number + b"compressible " * 20 for number in range(100)]


def through_kcat(bootstrap, topic, codec):
    place = ["-b", bootstrap, "-t", topic, "-p", 0]
    lines = b"\n".join(VALUES).decode() + "\n"
    run("kcat", "-P", *place, "-z", codec, "-X", "acks=all", stdin=lines)
    return run("kcat", "-C", *place, "-o", 0, "-c", len(VALUES)).stdout.encode().splitlines()


def through_confluent_kafka(bootstrap, topic, codec):
    producer = confluent_kafka.Producer({"bootstrap.servers": bootstrap, "compression.type": codec})
    for value in VALUES:
        producer.produce(topic, value, partition=0)
    assert producer.flush(PATIENCE) == 0
    consumer = confluent_kafka.Consumer(
        {
            "bootstrap.servers": bootstrap,
            "group.id": "unused",
            "enable.auto.commit": False,
            "check.crcs": True,
        }
    )
    consumer.assign([confluent_kafka.TopicPartition(topic, 0, 0)])
    values = [message.value() for message in consumer.consume(len(VALUES), PATIENCE)]
    consumer.close()
    return values


def through_kafka_python(bootstrap, topic, codec):
    producer = kafka.KafkaProducer(
        bootstrap_servers=bootstrap.split(","), compression_type=None if codec == "none" else codec
    )
    for sent in [producer.send(topic, value, partition=0) for value in VALUES]:
        sent.get(PATIENCE)
    producer.close()
    consumer = kafka.KafkaConsumer(
        bootstrap_servers=bootstrap.split(","),
        auto_offset_reset="earliest",
        consumer_timeout_ms=PATIENCE * 1000,
    )
    consumer.assign([kafka.TopicPartition(topic, 0)])
    values = [next(consumer).value for _ in VALUES]
    consumer.close()
    return values


def through_aiokafka(bootstrap, topic, codec):
    async def write_and_read():
        compression = None if codec == "none" else codec
        async with aiokafka.AIOKafkaProducer(
            bootstrap_servers=bootstrap, compression_type=compression, enable_idempotence=True
        ) as producer:
            await asyncio.gather(*[await producer.send(topic, value) for value in VALUES])
        async with aiokafka.AIOKafkaConsumer(
            topic, bootstrap_servers=bootstrap, auto_offset_reset="earliest"
        ) as consumer:
            return [(await consumer.getone()).value for _ in VALUES]

    return asyncio.run(asyncio.wait_for(write_and_read(), PATIENCE))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    "client", [through_kcat, through_confluent_kafka, through_kafka_python, through_aiokafka]
)
def test_a_client_reads_back_what_it_wrote_and_its_codec_is_stored(cluster, client, codec):
    topic = cluster.create_topic(replicas=3)
    assert client(cluster.bootstrap, topic, codec) == VALUES
    cluster.assert_replicas_identical(topic)
    stored = batches_in(cluster[1].stored_bytes(topic))
    assert {CODECS[each.compression_type] for each in stored} == {codec}


def test_producing_to_a_topic_that_does_not_exist_yet_meets_only_retriable_errors(cluster):
    outcomes = []
    producer = confluent_kafka.Producer(
        {"bootstrap.servers": cluster.bootstrap, "enable.idempotence": True}
    )
    producer.produce("brand-new", b"first", on_delivery=lambda error, _: outcomes.append(error))
    producer.flush(PATIENCE)
    assert outcomes == [None]
    assert cluster.values("brand-new") == [b"first"]
