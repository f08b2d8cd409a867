"""Throttling of clients and of replicas. The rates themselves are measured by the benchmark."""

import pytest
from kafka.errors import ThrottlingQuotaExceededError

from harness import Cluster, Error, batch, fresh, wait_until

VALUE = b"x" * 100_000


def configure(cluster: Cluster, entity: list[object], action: str, settings: str):
    """Returns once every broker has taken the change up."""
    seen = [broker.log().count("now sets") for broker in cluster.running()]
    cluster.zookeeper_tool("configs", "--alter", *entity, action, settings)
    concerned = [entity[-1]] if "brokers" in entity else cluster.brokers
    wait_until(
        lambda: all(cluster[id].log().count("now sets") > seen[id - 1] for id in concerned),
        "the brokers to hear of the change",
    )


def client(name):
    return ["--entity-type", "clients", "--entity-name", name]


def produce_throttle(cluster, topic, client_id):
    with cluster[1].wire(client_id) as wire:
        wire.send_produce(topic, batch([VALUE]))
        return wire.receive().throttle_time_ms


def test_a_producer_past_its_quota_is_throttled_until_the_quota_is_lifted(cluster):
    topic = cluster.create_topic(assignment=[[1]])
    configure(cluster, client("slow"), "--add-config", "producer_byte_rate=1000")
    assert 90_000 < produce_throttle(cluster, topic, "slow") < 100_000
    assert produce_throttle(cluster, topic, "other") == 0
    configure(cluster, client("slow"), "--delete-config", "producer_byte_rate")
    assert produce_throttle(cluster, topic, "slow") == 0


def test_a_throttled_connection_is_not_read(cluster):
    topic = cluster.create_topic(assignment=[[1]])
    configure(cluster, client("muted"), "--add-config", "producer_byte_rate=100")
    with cluster[1].wire("muted") as muted, cluster[1].wire() as other:
        assert muted.produce(topic, batch([VALUE])).base_offset == 0
        muted.send_produce(topic, batch([b"ignoring the throttle time"]))
        assert [other.produce(topic, batch([b"v"])).base_offset for _ in range(20)] == [
            *range(1, 21)
        ]


def test_a_consumer_past_its_quota_gets_one_batch_and_a_throttle_time(cluster):
    topic = cluster.create_topic(assignment=[[1]])
    configure(cluster, client("reader"), "--add-config", "consumer_byte_rate=1000")
    with cluster[1].wire("reader") as wire:
        for _ in range(3):
            wire.produce(topic, batch([VALUE]))
        wire.send_fetch(topic)
        answer = wire.receive()
    assert len(answer.responses[0].partitions[0].records) == len(batch([VALUE]))
    assert 90_000 < answer.throttle_time_ms < 100_000


def test_time_spent_on_a_clients_requests_counts_against_its_share(cluster):
    configure(cluster, client("busy"), "--add-config", "request_percentage=0.00001")
    for name, throttled in [("busy", True), ("other", False)]:
        with cluster[1].wire(name) as wire:
            assert (wire.call("Metadata", 3, topics=None).throttle_time_ms > 0) == throttled


def mutate(cluster, client_id, api, version, **fields):
    """Creates three partitions or deletes two. Gives the error, throttle time and effect."""
    name = fresh("new") if api == "CreateTopics" else cluster.create_topic(assignment=[[1]] * 2)
    asked, results = {
        "CreateTopics": (
            {"topics": [{"name": name, "num_partitions": 3, "replication_factor": 1}]},
            "topics",
        ),
        "CreatePartitions": (
            {"topics": [{"name": name, "count": 5, "assignments": None}]},
            "results",
        ),
        "DeleteTopics": ({"topic_names": [name]}, "responses"),
    }[api]
    before = cluster.znode(f"/brokers/topics/{name}")
    with cluster.controller().wire(client_id) as wire:
        answer = wire.call(api, version, timeout_ms=60_000, **asked, **fields)
    marked = cluster.zk.exists(f"/admin/delete_topics/{name}")
    changed = bool(marked) or cluster.znode(f"/brokers/topics/{name}") != before
    return getattr(answer, results)[0].error_code, answer.throttle_time_ms, changed


@pytest.mark.parametrize(
    ("api", "strict", "partitions"),
    [("CreateTopics", 6, 3), ("CreatePartitions", 3, 3), ("DeleteTopics", 5, 2)],
)
def test_past_its_mutation_rate_a_new_client_is_refused_and_an_old_one_waits(
    cluster, api, strict, partitions
):
    configure(cluster, client(api), "--add-config", "controller_mutation_rate=0.01")
    debt_ms = partitions * 100_000 - 11_000
    unthrottled = (Error.NONE, 0, True)
    assert mutate(cluster, api, api, strict) == unthrottled

    error, throttle_ms, changed = mutate(cluster, api, api, strict)
    assert (error, changed) == (ThrottlingQuotaExceededError.errno, False)
    assert debt_ms - 60_000 < throttle_ms <= debt_ms
    if api != "DeleteTopics":
        assert mutate(cluster, api, api, strict, validate_only=True) == (Error.NONE, 0, False)
    error, throttle_ms, changed = mutate(cluster, api, api, strict - 1)
    assert (error, changed) == (Error.NONE, True) and throttle_ms > debt_ms
    assert mutate(cluster, "other", api, strict) == unthrottled


@pytest.mark.parametrize(("side", "throttled"), [("leader", 1), ("follower", 2)])
def test_a_throttled_replica_catches_up_only_once_the_rate_allows(new_cluster, side, throttled):
    cluster = new_cluster(size=2, controller=1, settings={"replica.fetch.max.bytes": 1000})
    marked = {f"{side}.replication.throttled.replicas": f"0:{throttled}"}
    moving = cluster.create_topic(assignment=[[1, 2]], config=marked)
    free = cluster.create_topic(assignment=[[1, 2]])
    broker, rate = (
        ["--entity-type", "brokers", "--entity-name", throttled],
        f"{side}.replication.throttled.rate",
    )
    configure(cluster, broker, "--add-config", f"{rate}=100")
    cluster[2].stop()
    with cluster[1].wire() as wire:
        for topic in [moving] * 3 + [free] * 30:
            assert wire.produce(topic, batch([VALUE])).error_code == Error.NONE

    cluster[2].start()
    cluster.assert_replicas_identical(free)
    assert len(cluster[2].stored_bytes(moving)) <= len(batch([VALUE]))
    configure(cluster, broker, "--delete-config", rate)
    cluster.assert_replicas_identical(moving)
