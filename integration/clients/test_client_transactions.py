"""kafka-python and aiokafka transact. librdkafka does in `test_transactions_pipeline.py`.

Each writes `aborted` with offset 9 and aborts, then writes `committed` with offset 1 and commits.
It returns the first value that its own consumer reads under `read_committed`.
"""

import asyncio

import aiokafka
import kafka
import pytest

from harness import PATIENCE, fresh, wait_until
from harness.coordinators import Group
from harness.load import read_stable

READER = {
    "isolation_level": "read_committed",
    "auto_offset_reset": "earliest",
    "enable_auto_commit": False,
}


def with_kafka_python(bootstrap, group, source, sink):
    servers = {"bootstrap_servers": bootstrap.split(",")}
    member = kafka.KafkaConsumer(source, group_id=group, **servers, **READER)
    member.partitions_for_topic(source)
    assert member.poll(PATIENCE * 1000)
    producer = kafka.KafkaProducer(transactional_id=fresh("producer"), **servers)
    producer.init_transactions()
    for value, offset, end in [
        (b"aborted", 9, producer.abort_transaction),
        (b"committed", 1, producer.commit_transaction),
    ]:
        producer.begin_transaction()
        producer.send(sink, value).get(PATIENCE)
        offsets = {kafka.TopicPartition(source, 0): kafka.OffsetAndMetadata(offset, "", -1)}
        producer.send_offsets_to_transaction(offsets, member.group_metadata())
        end()
    producer.close()
    member.close()

    reader = kafka.KafkaConsumer(sink, consumer_timeout_ms=PATIENCE * 1000, **servers, **READER)
    first = next(reader)
    reader.close()
    return first.value


def with_aiokafka(bootstrap, group, source, sink):
    async def transact():
        servers = {"bootstrap_servers": bootstrap}
        producer = aiokafka.AIOKafkaProducer(transactional_id=fresh("producer"), **servers)
        member = aiokafka.AIOKafkaConsumer(source, group_id=group, **servers, **READER)
        async with producer, member:
            await member.getone()
            for value, offset, end in [
                (b"aborted", 9, producer.abort_transaction),
                (b"committed", 1, producer.commit_transaction),
            ]:
                await producer.begin_transaction()
                await producer.send_and_wait(sink, value)
                offsets = {aiokafka.TopicPartition(source, 0): offset}
                await producer.send_offsets_to_transaction(offsets, group)
                await end()
        async with aiokafka.AIOKafkaConsumer(sink, **servers, **READER) as reader:
            return (await reader.getone()).value

    return asyncio.run(asyncio.wait_for(transact(), PATIENCE))


@pytest.mark.parametrize("client", [with_kafka_python, with_aiokafka])
def test_records_and_offsets_count_only_once_committed(cluster, client):
    source, sink, group = cluster.create_topic(), cluster.create_topic(), Group(cluster)
    cluster.write(source, [b"input"])
    group.coordinator()

    assert client(cluster.bootstrap, group.id, source, sink) == b"committed"

    written = read_stable(cluster, sink, "read_uncommitted")
    assert [message.value() for message in written] == [b"aborted", b"committed"]
    wait_until(lambda: group.offsets() == {(source, 0): 1}, "the committed offset")
