"""What the metrics count, how many series clients can cause, and `zurau top`."""

import json
import os
import re
import socket
import struct
import time
from pathlib import Path

import pytest

from harness import ZURAU, Error, Record, batch, run, string, wait_until
from harness.access import guarded_cluster
from harness.coordinators import Group, Member, started_producer, subscription
from harness.monitoring import HTTP, get, metrics, program, samples

PROMPT = {"zurau.metrics.lag.interval.ms": 200, "log.cleaner.backoff.ms": 100}


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    return new_module_cluster(2, HTTP | PROMPT, controller=1)


def rise(broker, before):
    return {name: value - before.get(name, 0) for name, value in metrics(broker).items()}


def of_client(metric, client_id):
    return f'client_{metric}_total{{user="ANONYMOUS",client_id="{client_id}"}}'


def phase(api, name):
    return f'request_phase_seconds_total{{api="{api}",phase="{name}"}}'


def test_traffic_is_counted_exactly_by_topic_client_and_api(cluster):
    # A follower's connection counts as a client's until its first fetch, which this write awaits.
    cluster.write(cluster.create_topic(assignment=[[1, 2]]), [b"x"])
    topic, records = cluster.create_topic(assignment=[[1, 2]]), batch([b"x" * 100] * 3)
    before = metrics(cluster[1])
    with cluster[1].wire("writer") as writer, cluster[1].wire("reader") as reader:
        for _ in range(20):
            writer.send_produce(topic, records)
        assert not any(writer.receive_produce().error_code for _ in range(20))
        assert len(reader.fetch(topic).records) == 20 * len(records)
        answer_bytes = 4 + reader.last_frame_size
    risen = rise(cluster[1], before)

    for flow in ("produced_bytes_total", "fetched_bytes_total", "replicated_bytes_total"):
        assert risen[f'topic_{flow}{{topic="{topic}"}}'] == 20 * len(records)
    assert risen[f'topic_produced_records_total{{topic="{topic}"}}'] == 60
    for broker in cluster.running():
        assert metrics(broker)[f'topic_size_bytes{{topic="{topic}"}}'] == 20 * len(records)
    assert risen['requests_total{api="Produce"}'] == risen[of_client("requests", "writer")] == 20
    assert risen['request_duration_seconds_count{api="Produce"}'] == 20
    assert risen[of_client("received_bytes", "writer")] == risen["produced_bytes_total"]
    assert risen[of_client("sent_bytes", "reader")] == answer_bytes
    assert risen['user_requests_total{user="ANONYMOUS"}'] >= 21
    # A follower has fetched all along, but it is no client.
    assert not any(value for name, value in risen.items() if "client" in name and "fetcher" in name)


def test_errors_are_counted_by_api_and_code(cluster):
    topic, before = cluster.create_topic(assignment=[[1]]), metrics(cluster[1])
    with cluster[1].wire() as wire:
        wire.produce(topic, batch([b"x"]), partition=7)
        wire.fetch(topic, offset=99)
        for _ in range(2):
            wire.topic_metadata("absent")
    risen = rise(cluster[1], before)
    for api, error, count in [
        ("Produce", "UNKNOWN_TOPIC_OR_PARTITION", 1),
        ("Fetch", "OFFSET_OUT_OF_RANGE", 1),
        ("Metadata", "UNKNOWN_TOPIC_OR_PARTITION", 2),
    ]:
        assert risen[f'request_errors_total{{api="{api}",error="{error}"}}'] == count


def test_time_is_told_apart_as_queued_waiting_and_sending(new_cluster):
    broker = new_cluster(1, HTTP)[1]
    empty, large = broker.cluster.create_topic(), broker.cluster.create_topic()
    for _ in range(8):
        broker.cluster.write(large, [bytes(900_000)])
    before = metrics(broker)
    with broker.wire() as wire:
        # Corked, the two requests arrive together.
        wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        wire.send_fetch(empty, min_bytes=1, max_wait_ms=500)
        wire.send("ListGroups", 0)
        wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
        wire.receive(), wire.receive()
        waited = rise(broker, before)
        assert waited[phase("Fetch", "waiting")] + waited[phase("Fetch", "handling")] >= 0.5
        assert waited[phase("Fetch", "waiting")] > 0.25
        assert waited[phase("ListGroups", "queued")] >= 0.5

        wire.send_fetch(large, partition_max_bytes=1 << 23)
        wire.socket.recv(1, socket.MSG_PEEK)
        # The answer is larger than the sockets' buffers, and is left unread meanwhile.
        time.sleep(0.5)
        wire.receive()
    wait_until(lambda: rise(broker, before)[phase("Fetch", "sending")] >= 0.5, "the slow reader")


def test_throttling_is_counted_for_its_client(cluster):
    topic = cluster.create_topic(assignment=[[1]])
    entity = ["--entity-type", "clients", "--entity-name", "slowed"]
    cluster.tool("configs", "--alter", *entity, "--add-config", "producer_byte_rate=100000")
    with cluster[1].wire("slowed") as wire:

        def throttle_ms():
            wire.send_produce(topic, batch([bytes(300_000)]))
            return wire.receive().throttle_time_ms

        told = wait_until(throttle_ms, "the quota")
    counted = metrics(cluster[1])
    assert counted[of_client("throttled_seconds", "slowed")] == pytest.approx(
        told / 1000, abs=0.002
    )
    assert counted["throttled_seconds_total"] == counted[of_client("throttled_seconds", "slowed")]


def ask_as(wire, client_ids):
    """Sends an ApiVersions under each id."""
    for client_id in client_ids:
        wire.send_frame(struct.pack(">hhi", 18, 0, 0) + string(client_id))
    for _ in client_ids:
        wire.receive_frame()


def test_the_busiest_client_shows_among_thousands_and_the_series_stay_few(new_cluster):
    broker = new_cluster(1, HTTP)[1]
    with broker.wire() as wire:
        for round_number in range(60):
            # Between scrapes, more ids come than the broker keeps counters for.
            ask_as(wire, [f"id-{round_number}-{each}" for each in range(100)])
            ask_as(wire, ["busiest"] * 10 if round_number >= 20 else [])
    counted = metrics(broker)
    requests = {name: it for name, it in counted.items() if name.startswith("client_requests")}
    assert len(requests) == 101
    assert requests[of_client("requests", "busiest")] == 400
    assert requests['client_requests_total{user="(other)",client_id="(other)"}'] > 5000


def test_past_a_thousand_topics_the_largest_and_busiest_show_and_the_rest_is_summed(new_cluster):
    cluster, names = new_cluster(1, HTTP), [f"topic-{each:04}" for each in range(1050)]
    small, large = batch([b"x"]), batch([bytes(1000)])
    with cluster[1].wire() as wire:
        topics = [{"name": it, "num_partitions": 1, "replication_factor": 1} for it in names]
        wire.call("CreateTopics", 4, topics=topics, timeout_ms=60_000)
        wait_until(lambda: metrics(cluster[1])["leaders"] == len(names), "every topic")
        for name in names:
            assert not wire.produce(name, large if name == names[-1] else small).error_code
    counted = metrics(cluster[1])
    for metric in ("topic_size_bytes", "topic_produced_bytes_total"):
        assert sum(name.startswith(metric) for name in counted) == 1001
        assert counted[f'{metric}{{topic="{names[-1]}"}}'] == len(large)
        assert counted[f'{metric}{{topic="(other)"}}'] == 50 * len(small)


def test_names_that_clients_choose_stay_text(new_cluster):
    cluster = new_cluster(1, HTTP)
    chosen = [
        'a"} 1\nzurau_registered 0',
        "back\\slash",
        "\x1b[2J",
        "(other)",
        "é" * 9000,
        "é" * 9001,
    ]
    with cluster[1].wire() as wire:
        ask_as(wire, chosen)
    page = get(cluster[1], "/metrics").read().decode()
    assert samples(page)["registered"] == 1 and max(map(len, page.splitlines())) < 400
    # It reads the older text format, to which a counter's family has a different name.
    checked = run(program("promtool"), "check", "metrics", stdin=page, check=False)
    assert all(line.endswith("no help text") for line in checked.stderr.splitlines()), (
        checked.stderr
    )

    top = cluster.tool("top", "--count", 1, "--interval", 1, "--rows", 50, "--output", "json")
    shown = {it["client_id"] for it in json.loads(top.stdout)["clients"]}
    cleaned = ['a"} 1\ufffdzurau_registered 0', "back\\slash", "\ufffd[2J", "(other)…"]
    assert {*cleaned, "é" * 127 + "…"} <= shown


def test_lag_is_measured_across_brokers_that_have_only_a_followers_right(new_cluster):
    internal = {"inter.broker.listener.name": "SASL_PLAINTEXT", "zurau.http.allow.anonymous": True}
    internal["sasl.mechanism.inter.broker.protocol"] = "PLAIN"
    cluster = guarded_cluster(new_cluster, 2, **HTTP | PROMPT | internal)
    for broker in cluster.brokers.values():
        broker.launch()
    wait_until(lambda: cluster.zk.exists("/controller") and len(cluster.registered()) == 2)
    right = ["--allow-principal", "User:broker", "--operation", "ClusterAction", "--cluster"]
    zookeeper = f"zookeeper.connect={cluster.zookeeper_connect}"
    run(ZURAU, "acls", "--authorizer-properties", zookeeper, "--add", *right)
    for broker in cluster.brokers.values():
        broker.restart()
    cluster.start()

    topic, group = cluster.create_topic(assignment=[[1], [2]]), Group(cluster)
    for partition in (0, 1):
        cluster.write(topic, [Record(b"x", timestamp=1)] * 10, partition)
        group.commit(topic, 3 + partition, entry={"partition_index": partition})
    coordinator, labels = group.coordinator(), f'{{group="{group.id}",topic="{topic}"}}'

    def lag():
        counted = metrics(coordinator)
        return counted.get(f"group_lag_records{labels}"), counted.get(f"group_lag_seconds{labels}")

    wait_until(lambda: lag()[0] == 13 and lag()[1] >= 1, "the lag to age")
    # The records' own timestamps are from 1970.
    assert lag()[1] < 600
    for partition in (0, 1):
        group.commit(topic, 10, entry={"partition_index": partition})
    wait_until(lambda: lag() == (0, 0), "the lag to end")
    other = metrics(cluster[3 - coordinator.id])
    assert not any('user="broker"' in name and "lag-monitor" in name for name in other)


def test_a_topic_that_a_group_no_longer_reads_has_no_lag(cluster):
    old, new, group = cluster.create_topic(), cluster.create_topic(), Group(cluster)
    for topic in (old, new):
        cluster.write(topic, [b"x"] * 5)
        group.commit(topic, 0)
    coordinator = group.coordinator()

    def lagging():
        return [
            it for it in metrics(coordinator) if it.startswith("group_lag_r") and group.id in it
        ]

    wait_until(lambda: len(lagging()) == 2, "both lags")
    Member(group, subscription(new)).settle()
    wait_until(lambda: [new in it for it in lagging()] == [True], "only the new topic's lag")
    assert metrics(coordinator)[f'group_members{{group="{group.id}"}}'] == 1


def test_a_transaction_that_is_merely_long_is_not_said_to_hang(cluster, background):
    topic, producer = cluster.create_topic(assignment=[[1]]), started_producer(cluster)
    producer.add(topic)
    assert producer.produce(topic, b"undecided") == Error.NONE

    def warned(*flags):
        status = json.loads(cluster.tool("status", "--output", "json", *flags).stdout)
        return [it["kind"] for it in status["warnings"] if topic in it["cause"]]

    wait_until(lambda: metrics(cluster[1])["oldest_transaction_seconds"] >= 5, "it to age")
    assert (warned(), warned("--max-lag", 2)) == ([], ["long_transaction"])

    background.spawn(
        [ZURAU, "status", "--bootstrap-server", cluster.bootstrap, "--watch", "--max-lag", 2]
    )
    background.wait_for_log(f"open in {topic}")
    age = metrics(cluster[1])["oldest_transaction_seconds"]
    wait_until(lambda: metrics(cluster[1])["oldest_transaction_seconds"] >= age + 3, "more looks")
    # A view is printed again if something else changes, but not for a growing age.
    views = [re.sub(r"\d+", "", it).strip() for it in re.split(r"(?m)^\d{4}-.*", background.log())]
    assert all(earlier != later for earlier, later in zip(views, views[1:]))
    producer.finish(commit=True)
    assert metrics(cluster[1])["oldest_transaction_seconds"] == 0


def test_a_replica_that_is_being_added_is_not_under_replicated(new_cluster, tmp_path):
    cluster = new_cluster(3, HTTP | {"replica.fetch.max.bytes": 10_000}, controller=1)
    topic, plan = cluster.create_topic(assignment=[[1, 2]]), tmp_path / "plan.json"
    for _ in range(20):
        cluster.write(topic, [bytes(20_000)])
    entry = {"topic": topic, "partition": 0, "replicas": [1, 3]}
    plan.write_text(json.dumps({"version": 1, "partitions": [entry]}))
    move = ["reassign-partitions", "--reassignment-json-file", plan]
    cluster.tool(*move, "--execute", "--throttle", 1000)

    def health():
        counted = metrics(cluster[1])
        slow = sum(it for name, it in counted.items() if name.startswith("follower_out_of_sync"))
        return counted["adding_replicas"], counted["under_replicated_partitions"], slow

    wait_until(lambda: health()[0], "the leader to hear of the move")
    assert health() == (1, 0, 0)
    assert "Being reassigned" in cluster.tool("status").stdout
    cluster[2].stop()
    wait_until(lambda: health() == (1, 1, 0), "a replica that it had to be missed")
    cluster[2].start()
    cluster.tool(*move, "--execute", "--additional", "--throttle", 100_000_000)
    wait_until(lambda: cluster.assignment(topic) == [[1, 3]], "the move to end")
    wait_until(lambda: health() == (0, 0, 0), "the leader to hear of that")


def test_disks_zookeeper_and_the_process_are_measured(cluster):
    broker, compacted = cluster[1], {"cleanup.policy": "compact", "segment.bytes": 20_000}
    held_back = compacted | {"min.compaction.lag.ms": 3_600_000, "flush.messages": 1}
    topic, before = cluster.create_topic(assignment=[[1]], config=held_back), metrics(broker)
    records = [Record(bytes(15_000), key=b"same")]
    for _ in range(4):
        cluster.write(topic, records)
    risen = rise(broker, before)
    assert risen["cleaner_backlog_bytes"] == 3 * len(batch(records))
    assert risen["flush_duration_seconds_count"] >= 4 and risen["flush_duration_seconds_sum"] > 0
    entity = ["--entity-type", "topics", "--entity-name", topic]
    cluster.tool("configs", "--alter", *entity, "--delete-config", "min.compaction.lag.ms")
    wait_until(lambda: rise(broker, before)["cleaner_backlog_bytes"] == 0, "the cleaner")
    wait_until(lambda: rise(broker, before)["zookeeper_latency_seconds_count"], "a round trip")

    counted, disk = metrics(broker), os.statvfs(broker.log_dir)
    size = counted[f'disk_size_bytes{{directory="{broker.log_dir}"}}']
    assert size == disk.f_blocks * disk.f_frsize
    assert 0 < counted[f'disk_free_bytes{{directory="{broker.log_dir}"}}'] < size
    process = Path(f"/proc/{broker.pid}")
    resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    assert counted["process_resident_memory_bytes"] == pytest.approx(resident, rel=0.2)
    assert counted["process_open_fds"] == pytest.approx(len(os.listdir(process / "fd")), abs=8)
    assert counted["process_cpu_seconds_total"] > 0 and counted["process_threads"] > 5


def test_top_shows_live_traffic_and_needs_no_http_listener(new_cluster, background):
    cluster = new_cluster(2)
    cluster.create_topic("orders", assignment=[[2]])
    cluster.create_topic("idle", assignment=[[1]])
    load = ["--topic", "orders", "--num-records", 10**6, "--record-size", 1000, "--throughput", 50]
    settings = [f"bootstrap.servers={cluster.bootstrap}", "client.id=shop"]
    background.spawn([ZURAU, "producer-perf-test", *load, "--producer-props", *settings])
    wait_until(lambda: cluster[2].stored_bytes("orders"), "the first records")

    def busy_view():
        view = json.loads(cluster.tool("top", "--count", 1, "--output", "json").stdout)
        return view if 40 < view["topics"][0]["produced_records_per_second"] < 60 else None

    view = wait_until(busy_view, "the producer's own pace")
    assert [it["topic"] for it in view["topics"]] == ["orders", "idle"]
    rates = {it["broker"]: it["produced_bytes_per_second"] for it in view["brokers"]}
    assert rates[1] == 0 and 40_000 < rates[2] < 80_000
    assert (view["clients"][0]["client_id"], view["warnings"]) == ("shop", [])
    printed = cluster.zookeeper_tool("top", "--count", 1, "--interval", 1).stdout
    first_words = [line.split()[0] for line in printed.splitlines()[1:] if line]
    assert first_words[:7] == ["BROKER", "1", "2", "TOPIC", "orders", "idle", "CLIENT"]


def test_without_counting_the_state_is_still_reported(new_cluster):
    cluster = new_cluster(1, HTTP | {"zurau.metrics.enable": False})
    cluster.write(cluster.create_topic(), [b"x"])
    counted = metrics(cluster[1])
    assert counted["leaders"] == 1 and not any(it.startswith("client_") for it in counted)
    printed = cluster.tool("top", "--count", 1, "--interval", 1).stdout
    assert "Note: Broker 1 has zurau.metrics.enable=false." in printed
