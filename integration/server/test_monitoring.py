"""A broker's HTTP listener, and what its log says of records that it discards."""

import json
import urllib.error
import urllib.request

import pytest

from harness import PATIENCE, SHORT_SESSION, Error, batch, records_in, wait_until
from harness.monitoring import HTTP, get, http_address, metrics


def test_metrics_and_decisions_follow_a_failure(new_cluster):
    cluster = new_cluster(size=2, settings=HTTP, controller=1)
    strict = cluster.create_topic(assignment=[[1, 2]], config={"min.insync.replicas": 2})
    cluster.create_topic(assignment=[[2]])
    with cluster[1].wire() as wire:
        wire.produce(strict, batch([b"x" * 100_000]))
        wire.fetch(strict)
    before = metrics(cluster[1])
    assert (before["active_controller"], metrics(cluster[2])["active_controller"]) == (1, 0)
    assert (before["under_replicated_partitions"], before["at_min_isr_partitions"]) == (0, 1)
    assert before['request_duration_seconds_count{api="Produce"}'] == 1
    for name in (
        "unflushed_bytes",
        "produced_bytes_total",
        "fetched_bytes_total",
        "sendfile_bytes_total",
    ):
        assert before[name] > 100_000, name
    detail = json.load(get(cluster[1], f"/partitions/{strict}/0"))
    assert (detail["high_watermark"], detail["standing"]["isr"]) == (1, [1, 2])

    with get(cluster[1], "/decisions") as stream:
        cluster[2].crash()
        decisions = (json.loads(line[5:]) for line in stream if line.startswith(b"data:"))
        alone = next(it for it in decisions if it["kind"] == "leading" and it["isr"] == [1])
    assert (alone["topic"], alone["epoch"]) == (strict, 1)
    troubles = ("under_replicated_partitions", "under_min_isr_partitions", "offline_partitions")
    wait_until(lambda: [metrics(cluster[1])[name] for name in troubles] == [1, 1, 1], "the alerts")


def test_a_broker_without_its_registration_is_alive_but_not_ready(new_cluster, private_zookeeper):
    broker = new_cluster(size=1, settings=HTTP | SHORT_SESSION, zookeeper=private_zookeeper)[1]
    assert get(broker, "/ready").status == 200
    url = f"http://{http_address(broker)}"

    def status(path):
        try:
            return urllib.request.urlopen(url + path, timeout=PATIENCE).status
        except urllib.error.HTTPError as refusal:
            return refusal.code

    private_zookeeper.kill()
    wait_until(lambda: status("/ready") == 503, "the broker to give its session up")
    assert status("/live") == 200
    private_zookeeper.start()
    wait_until(lambda: status("/ready") == 200, "the broker to register again")


def test_discarding_committed_records_is_a_warning_with_their_offsets(new_cluster):
    cluster = new_cluster(controller=3)
    topic = cluster.create_topic(
        assignment=[[1, 2]], config={"unclean.leader.election.enable": True}
    )
    with cluster[1].wire() as wire:
        wire.produce(topic, batch([b"kept"]))
        cluster[2].stop()
        assert wire.produce(topic, batch([b"lost"] * 3)).error_code == Error.NONE
    cluster[1].stop()
    cluster[2].start()
    assert cluster.leader(topic).id == 2
    cluster[1].start()
    cluster[1].wait_for_log("WARN .*offsets 1 to 3 had been committed")


@pytest.mark.parametrize(("rack", "preferred"), [("east", -1), ("west", 2), ("north", -1)])
def test_a_consumer_is_sent_to_the_replica_in_its_rack(new_cluster, rack, preferred):
    selector = "org.apache.kafka.common.replica.RackAwareReplicaSelector"
    cluster = new_cluster(size=2, settings={"replica.selector.class": selector}, start=False)
    cluster[1].settings["broker.rack"], cluster[2].settings["broker.rack"] = "east", "west"
    cluster.start()
    topic = cluster.create_topic(assignment=[[1, 2]])
    with cluster[1].wire() as wire:
        wire.produce(topic, batch([b"near"]))
        answer = wire.fetch(topic, rack_id=rack)
    assert (answer.preferred_read_replica, bool(answer.records)) == (preferred, preferred == -1)
    with cluster[max(preferred, 1)].wire() as wire:
        answer = wire.fetch(topic, rack_id=rack, min_bytes=1, max_wait_ms=int(PATIENCE * 1000))
    assert [each.value for each in records_in(answer.records)] == [b"near"]
    assert answer.preferred_read_replica == -1
