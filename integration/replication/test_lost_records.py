"""A replica that has lost its disk or its unflushed pages takes no record from the others."""

import itertools
import os

import pytest

from harness import Error, Record, batch, wait_until
from harness.coordinators import started_producer

# The last broker to stop has nobody to hand over to, and should not keep trying.
SETTINGS = {"controlled.shutdown.max.retries": 1, "controlled.shutdown.retry.backoff.ms": 0}
ORDERS = list(itertools.permutations([1, 2, 3]))
EMPTIED = [*itertools.combinations([1, 2, 3], 1), *itertools.combinations([1, 2, 3], 2)]
CASES = list(itertools.product(ORDERS, EMPTIED, ORDERS))


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(CASES[5::37], id="sample"),
        pytest.param(CASES, id="all", marks=pytest.mark.apart),
    ],
)
def test_every_record_is_read_back_after_disks_are_emptied(new_cluster, cases):
    cluster = new_cluster(3, SETTINGS)
    topic = cluster.create_topic(assignment=ORDERS)
    written = []

    for case in cases:
        stopped, emptied, started = case
        written.append(repr(case).encode())
        for partition in range(len(ORDERS)):
            cluster.write(topic, written[-1:], partition)
        for broker in stopped:
            cluster[broker].stop()
        for broker in emptied:
            cluster[broker].empty_disks()
        for broker in started:
            cluster[broker].start()

        cluster.assert_replicas_identical(topic)
        for partition in range(len(ORDERS)):
            assert cluster.values(topic, partition) == written


def stopped_in_turn(new_cluster):
    """Broker 1 holds one record, and brokers 2 and 3 hold two. Broker 3 is alone in the ISR."""
    cluster = new_cluster(3, SETTINGS, controller=3)
    topic = cluster.create_topic(assignment=[[3, 1, 2]])
    cluster.write(topic, [b"first"])
    cluster[1].stop()
    cluster.write(topic, [b"second"])
    cluster[2].stop()
    cluster.wait_for_isr(topic, [3])
    cluster[3].crash()
    return cluster, topic


def wait_for_status(cluster, text):
    def printed():
        status = cluster.tool("status", check=False).stdout
        return status if text in status else None

    return wait_until(printed, f"status to say {text!r}")


def test_the_partition_says_for_whom_it_waits_until_an_operator_ends_the_wait(new_cluster):
    cluster, topic = stopped_in_turn(new_cluster)
    cluster[3].empty_disks()
    cluster[3].start()
    wait_for_status(cluster, "waiting for broker 1 and 2")

    # By now broker 3 has a log again, so only the stored doubt tells of its loss.
    for end in (cluster[3].crash, cluster[3].stop):
        end()
        cluster[3].start()
        cluster[3].wait_for_log(f"{topic}-0: refusing to lead")
    cluster[2].start()
    status = wait_for_status(cluster, "will lead; waiting for broker 1\n")
    assert "broker 3 may have lost records" in status and "start broker 1; or give up" in status

    election = ["--election-type", "unclean", "--topic", topic, "--partition", 0]
    cluster.tool("leader-election", *election)

    assert cluster.leader(topic).id == 2
    assert cluster.values(topic) == [b"first", b"second"]


def test_after_a_power_cut_the_last_member_of_the_isr_is_not_trusted(new_cluster):
    cluster, topic = stopped_in_turn(new_cluster)
    (cluster[3].log_dir / "zurau-boot-id").write_text("an earlier boot")
    for checkpoint in cluster[3].log_dir.glob("*-offset-checkpoint"):
        checkpoint.unlink()
    os.truncate(next(cluster[3].partition_dir(topic).glob("*.log")), len(batch([b"first"])))

    for broker in (3, 1, 2):
        cluster[broker].start()

    cluster.assert_replicas_identical(topic)
    assert cluster.values(topic) == [b"first", b"second"]
    for broker in cluster.running():
        doubt = broker.partition_dir(topic) / "zurau-in-doubt"
        wait_until(lambda doubt=doubt: not doubt.exists(), f"the doubt of {broker} to end")


def test_after_a_kill_the_last_member_of_the_isr_leads_at_once(new_cluster):
    cluster, topic = stopped_in_turn(new_cluster)
    cluster[3].start()
    assert cluster.values(topic) == [b"first", b"second"]


def test_a_new_leader_appends_only_after_its_followers_have_had_to_truncate(new_cluster):
    cluster = new_cluster(3, {"replica.lag.time.max.ms": 600_000}, controller=2)
    topic = cluster.create_topic(assignment=[[1, 2, 3]])
    cluster.write(topic, [b"first"])
    cluster[3].freeze()
    cluster[1].crash()
    cluster[2].wait_for_log(f"{topic}-0: leading from offset 1")

    with cluster[2].wire() as wire:
        early = wire.produce(topic, batch([b"early"]), timeout_ms=50)
        assert early.error_code == Error.NOT_ENOUGH_REPLICAS
        cluster[3].thaw()
        wait_until(lambda: wire.produce(topic, batch([b"held"])).error_code == 0, "a write")

    assert cluster.values(topic) == [b"first", b"held"]


def test_a_replica_that_was_long_away_revives_no_deleted_key_and_no_aborted_record(new_cluster):
    one_copy = {"transaction.state.log.replication.factor": 1, "transaction.state.log.min.isr": 1}
    settings = {**SETTINGS, **one_copy}
    cluster = new_cluster(1, {**settings, "log.cleaner.backoff.ms": 20})
    producer = started_producer(cluster)
    away = cluster.add_broker()
    cluster.start()
    config = {"cleanup.policy": "compact", "max.compaction.lag.ms": 1, "delete.retention.ms": 1}
    topic = cluster.create_topic(assignment=[[1, 2]], config=config)
    control = cluster.create_topic(assignment=[[1]], config=config)
    cluster.write(topic, [Record(b"value", key=b"deleted")])

    def begin(key, sequence):
        assert producer.add(topic) == [Error.NONE]
        identity = {"producer_id": producer.producer_id, "producer_epoch": producer.epoch}
        records = batch([Record(b"x", key=key)], transactional=True, sequence=sequence, **identity)
        with cluster[1].wire() as wire:
            assert wire.produce(topic, records, transactional_id=producer.name).error_code == 0

    def keys(name):
        return [record.key for record in cluster.read(name)]

    begin(b"aborted", 0)
    away.stop()
    producer.finish(commit=False)
    # A producer's last marker is never removed, so it needs a later one.
    begin(b"committed", 1)
    producer.finish(commit=True)
    cluster.write(topic, [Record(None, key=b"deleted")])
    cluster.write(topic, [Record(b"last", key=b"kept")])
    wait_until(lambda: b"aborted" not in keys(topic), "the leader to compact")
    # The cleaner has had the time to remove tombstones once it has removed these later ones.
    for _ in range(3):
        cluster.write(control, [Record(None, key=b"gone"), Record(b"last", key=b"kept")])
        wait_until(lambda: keys(control) == [b"kept"], "a later tombstone to go")

    away.start()
    cluster.wait_for_isr(topic, [1, 2])
    wait_until(lambda: b"deleted" not in keys(topic), "the tombstone to go once both have it")
    cluster[1].stop()

    consume = ["--topic", topic, "--partition", 0, "--offset", "earliest"]
    consume += ["--isolation-level", "read_committed", "--property", "print.key=true"]
    wait_until(lambda: not {b"deleted", b"aborted"} & set(keys(topic)), "the new leader to compact")
    printed = cluster.tool("console-consumer", *consume, "--max-messages", 2).stdout
    assert printed == "committed\tx\nkept\tlast\n"
