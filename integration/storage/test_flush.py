"""Each flush threshold causes a sync, and nothing is synced before it."""

import re
import time

import pytest

from harness import Error, batch, wait_until

NEVER = 10**9


def start(new_cluster, settings):
    return new_cluster(1, {"zurau.flush.dirty.expire.ms": NEVER, **settings})


def produce(cluster, topic, records):
    with cluster.leader(topic).wire() as wire:
        assert wire.produce(topic, records).error_code == Error.NONE
    return len(records)


def syncs(broker):
    """The topic, the bytes and the cause of each sync so far."""
    found = re.findall(r"synced (\d+) bytes of (\S+)-0 .*because (.*)", broker.log())
    return [(topic, int(size), cause) for size, topic, cause in found]


def recovery_point(broker, topic):
    lines = (broker.log_dir / "recovery-point-offset-checkpoint").read_text().splitlines()
    return next(int(line.split()[2]) for line in lines[2:] if line.startswith(f"{topic} "))


@pytest.mark.parametrize(
    ("broker_settings", "topic_settings", "cause"),
    [
        ({"zurau.flush.dirty.expire.ms": 1500}, {}, "zurau.flush.dirty.expire.ms"),
        ({}, {"flush.ms": 1500}, "flush.ms"),
    ],
)
def test_a_byte_is_synced_when_it_has_waited_long_enough(
    new_cluster, broker_settings, topic_settings, cause
):
    cluster = start(new_cluster, broker_settings)
    topic = cluster.create_topic(config=topic_settings)
    began = time.monotonic()
    size = produce(cluster, topic, batch([b"a", b"b"]))

    wait_until(lambda: syncs(cluster[1]), "a sync")

    assert time.monotonic() - began >= 1.5
    assert syncs(cluster[1]) == [(topic, size, f"a byte had waited {cause}")]
    wait_until(lambda: recovery_point(cluster[1], topic) == 2, "the recovery point to rise")


def test_the_oldest_log_is_synced_when_unflushed_bytes_pass_the_ratio(new_cluster):
    cluster = start(new_cluster, {"zurau.flush.dirty.ratio": 0.0001})
    limit = int(cluster[1].wait_for_log(r"flushed past (\d+) unflushed bytes")[1])
    roomy = {"max.message.bytes": 2 * limit}
    older, newer = cluster.create_topic(config=roomy), cluster.create_topic(config=roomy)
    old_bytes = produce(cluster, older, batch([bytes(limit * 3 // 4)]))
    produce(cluster, newer, batch([bytes(limit - old_bytes - 200)]))
    assert syncs(cluster[1]) == []

    # Had the older log been synced too early, these bytes would be missing from its sync.
    old_bytes += produce(cluster, older, batch([bytes(200)]))

    wait_until(lambda: syncs(cluster[1]), "a sync")
    cause = "unflushed bytes passed zurau.flush.dirty.ratio"
    assert syncs(cluster[1]) == [(older, old_bytes, cause)]
    assert [recovery_point(cluster[1], topic) for topic in (older, newer)] == [2, 0]


def test_flush_messages_holds_the_answer_and_the_followers_fetch_until_the_sync(new_cluster):
    cluster = new_cluster(2, {"zurau.flush.dirty.expire.ms": NEVER})
    topic = cluster.create_topic(config={"flush.messages": 5})
    size = produce(cluster, topic, batch([b"v"] * 4))
    assert [syncs(broker) for broker in cluster.running()] == [[], []]

    size += produce(cluster, topic, batch([b"v"]))

    for broker in cluster.running():
        assert syncs(broker) == [(topic, size, "flush.messages was reached")]


def test_a_start_after_a_kill_checks_only_what_was_not_flushed(new_cluster):
    cluster = start(new_cluster, {})
    broker, topic = cluster[1], cluster.create_topic()
    for _ in range(20):
        produce(cluster, topic, batch([bytes(5000)]))
    broker.restart()
    broker.wait_for_log("checked 0 bytes, after a clean shutdown")
    unflushed = produce(cluster, topic, batch([b"whole"]))
    broker.crash()
    with open(broker.partition_dir(topic) / f"{0:020}.log", "ab") as segment:
        segment.write(batch([b"torn"])[:-1])

    broker.start()

    broker.wait_for_log(f"checked {unflushed} bytes, without a clean-shutdown marker")
    produce(cluster, topic, batch([b"next"]))
    assert [record.value for record in cluster.read(topic)[20:]] == [b"whole", b"next"]


def test_a_leader_that_is_left_alone_in_the_isr_flushes_at_once(new_cluster):
    cluster = new_cluster(2, {"zurau.flush.dirty.expire.ms": NEVER}, controller=1)
    topic = cluster.create_topic(assignment=[[1, 2]])
    size = produce(cluster, topic, batch([b"only in the page cache"]))
    assert syncs(cluster[1]) == []

    cluster[2].crash()

    wait_until(lambda: syncs(cluster[1]), "a sync")
    assert syncs(cluster[1]) == [(topic, size, "the replica asked for it")]
