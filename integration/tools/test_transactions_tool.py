"""`zurau transactions`, on a transaction that is open and on one that hangs."""

import shutil

from harness import Error, wait_until
from harness.coordinators import STATE_TOPIC, Transactional, stable, started_producer

HANGING = ["find-hanging", "--max-transaction-timeout", 0]


def table(cluster, *arguments):
    """The rows, each by the titles of its cells."""
    lines = cluster.tool("transactions", *arguments).stdout.splitlines()
    assert all(line.endswith("\t") for line in lines) and len(set(map(len, lines))) == 1
    titles, *rows = [[cell.strip() for cell in line.split("\t")[:-1]] for line in lines]
    return [dict(zip(titles, row, strict=True)) for row in rows]


def refusal(cluster, *arguments):
    result = cluster.tool("transactions", *arguments, check=False)
    assert (result.returncode != 0, result.stdout) == (True, "")
    return result.stderr


def open_transaction(cluster):
    topic, producer = cluster.create_topic(), started_producer(cluster)
    cluster.write(topic, [b"plain"])
    producer.add(topic)
    assert producer.produce(topic, b"undecided") == Error.NONE
    return topic, producer, ["--topic", topic, "--partition", 0]


def test_an_open_transaction_is_shown_but_neither_hangs_nor_is_aborted(cluster):
    topic, producer, partition = open_transaction(cluster)
    number, coordinator = str(producer.producer_id), str(producer.coordinator().id)
    listed = {"TransactionalId": producer.name, "Coordinator": coordinator}
    assert listed | {"ProducerId": number, "TransactionState": "Ongoing"} in table(cluster, "list")
    assert table(cluster, "list", "--duration-filter", 10**15) == []

    [it] = table(cluster, "describe", "--transactional-id", producer.name)
    assert (it["CoordinatorId"], it["TopicPartitions"]) == (coordinator, f"{topic}-0")
    assert 0 <= int(it["TransactionDurationMs"]) < int(it["TransactionTimeoutMs"]) == 600_000
    for replica in [], ["--broker-id", cluster.assignment(topic)[0][-1]]:
        [it] = table(cluster, "describe-producers", *partition, *replica)
        assert (it["ProducerId"], it["CurrentTransactionStartOffset"]) == (number, "1")

    assert table(cluster, *HANGING, "--topic", topic) == []
    assert "does not hang" in refusal(cluster, "abort", *partition, "--start-offset", 1)
    assert "No open transaction" in refusal(cluster, "abort", *partition, "--start-offset", 0)
    named = ["--producer-id", number, "--producer-epoch", 0, "--coordinator-epoch", 0]
    both = refusal(cluster, "abort", *partition, "--start-offset", 1, *named)
    assert "--start-offset" in both and "cannot be used with" in both
    assert "No producer has" in refusal(cluster, "describe", "--transactional-id", "absent")
    assert "absent" in refusal(cluster, *HANGING, "--topic", "absent")
    producer.finish(commit=True)
    assert stable(cluster, topic) == (3, 3, [])


def test_a_transactional_id_cannot_forge_a_row(cluster):
    Transactional(cluster, "one\ttwo\nthree").init()
    assert "one?two?three" in [row["TransactionalId"] for row in table(cluster, "list")]


def test_a_transaction_that_its_coordinator_forgot_is_found_and_aborted(new_cluster):
    cluster = new_cluster(1)
    (topic, _, partition), (other, producer, other_partition) = [
        open_transaction(cluster) for _ in range(2)
    ]
    cluster[1].stop()
    for folder in cluster[1].log_dir.glob(f"{STATE_TOPIC}-*"):
        shutil.rmtree(folder)
    cluster.start()
    wait_until(lambda: cluster.leader(topic) and cluster.leader(other), "the leaders")

    assert table(cluster, "find-hanging", "--broker-id", 1) == []
    found = table(cluster, *HANGING, "--broker-id", 1)
    assert {(it["Topic"], it["StartOffset"]) for it in found} == {(topic, "1"), (other, "1")}

    cluster.tool("transactions", "abort", *partition, "--start-offset", 1)
    named = ["--producer-id", producer.producer_id, "--producer-epoch", 0]
    cluster.tool("transactions", "abort", *other_partition, *named, "--coordinator-epoch", -1)
    assert stable(cluster, topic) == stable(cluster, other) == (3, 3, [1])
    assert table(cluster, *HANGING, "--broker-id", 1) == []


def test_a_transaction_whose_coordinator_is_down_is_not_taken_to_hang(new_cluster):
    one_copy = {f"transaction.state.log.{name}": 1 for name in ("replication.factor", "min.isr")}
    cluster = new_cluster(2, settings=one_copy)
    assert cluster.tool("transactions", "list").stderr == ""
    producer = started_producer(cluster)
    coordinator = producer.coordinator()
    other = cluster[3 - coordinator.id]
    topic = cluster.create_topic(assignment=[[other.id]])
    producer.add(topic)
    assert producer.produce(topic, b"undecided") == Error.NONE
    coordinator.stop()
    with other.wire() as wire:
        wait_until(lambda: len(wire.call("Metadata", 1, topics=[]).brokers) == 1, "it to be gone")

    abort = ["abort", "--topic", topic, "--partition", 0, "--start-offset", 0]
    for command in [*HANGING, "--topic", topic], abort:
        assert "has no leader" in refusal(cluster, *command)
    assert "may be incomplete" in cluster.tool("transactions", "list").stderr
    assert stable(cluster, topic) == (0, 1, [])
