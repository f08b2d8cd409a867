"""The console producer and consumer, consumer-groups and the perf tests, as Kafka's behave."""

import base64
import json
import re
import struct
import time
from contextlib import closing

import pytest
from confluent_kafka import Consumer, TopicPartition

from harness import ZURAU, Record, free_port, wait_until, zurau
from harness.coordinators import OFFSETS_TOPIC, STATE_TOPIC, home
from harness.process import zurau_unread
from harness.transcript import Transcript


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    return new_module_cluster(size=1)


def topic_with(cluster, records):
    topic = cluster.create_topic()
    cluster.write(topic, records)
    return topic


def consume(cluster, topic, *flags, **options):
    return cluster.tool("console-consumer", "--topic", topic, "--from-beginning", *flags, **options)


def groups(cluster, *flags, **options):
    return cluster.tool("consumer-groups", *flags, **options)


def offsets_of(cluster, group):
    (described,) = json.loads(
        groups(cluster, "--describe", "--group", group, "--output", "json").stdout
    )
    return [row["current_offset"] for row in described["offsets"]]


def masked(text):
    """Hides times, ids and addresses, keeping the width of the columns that hold them."""
    text = re.sub(r"CreateTime:\d+", "CreateTime:T", text)
    text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "UUID", text)
    return re.sub(r"127\.0\.0\.1:\d{5} \(\d\)", "COORDINATOR", text)


def test_the_transcripts_of_the_console_tools_and_consumer_groups(
    new_cluster, kafka_fixtures, tmp_path
):
    cluster = new_cluster(size=1)

    def transcript(tool):
        return Transcript(kafka_fixtures / f"cli/kafka-{tool}.txt", cluster, tmp_path, masked)

    producer = transcript("console-producer")
    producer.replay()
    producer.replay()
    assert "No key found on line 1: no separator" in producer.replay().stderr
    assert producer.run(producer.take("--bootstrap-server")).returncode == 0
    producer.assert_finished()

    # The recording's times lay within its last five hours, as --by-duration needs.
    start = int(time.time() - 3600) * 1000
    cluster.create_topic("demo", partitions=2)
    for partition in (0, 1):
        numbers = range(partition, 20, 2)
        records = [Record(b"m%d" % i, timestamp=start + 60000 * i) for i in numbers]
        cluster.write("demo", records, partition)
    consumer = transcript("console-consumer")
    for count in (7, 13, 3, 10):
        assert f"Processed a total of {count} messages" in consumer.replay().stderr
    consumer.replay_rest()

    settings = {"group.id": "live", "client.id": "c1", "enable.auto.commit": False}
    settings |= {"bootstrap.servers": cluster.bootstrap, "partition.assignment.strategy": "range"}
    with closing(Consumer(settings)) as live:
        live.subscribe(["demo"])
        wait_until(lambda: live.poll(0.05) is None and live.assignment(), "the member to join")
        live.commit(offsets=[TopicPartition("demo", 1, 5)], asynchronous=False)
        replay_consumer_groups(transcript("consumer-groups"), start)


def replay_consumer_groups(transcript, start):
    def fails(containing, saying):
        result = transcript.run(transcript.take(containing))
        assert (result.returncode, result.stdout) == (1, "") and saying in result.stderr

    transcript.replay(normalise=lambda text: sorted(re.sub(r"\d\d+", "N", text).splitlines()))
    transcript.replay_until("nosuch")
    fails("nosuch", "'nosuch' does not exist")
    transcript.replay_until("--to-datetime")
    sixth_minute = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(start // 1000 + 360))
    step = transcript.steps[0]
    step.command = step.command.replace("2026-12-25T16:06:00", sixth_minute)
    transcript.replay_until("--group live")
    fails("--reset-offsets", "'live' is inactive")
    transcript.replay_until("--group live")
    fails("--delete", "not empty")
    transcript.replay()
    fails("nosuch", "does not exist")
    transcript.assert_finished()


def test_the_transcripts_of_the_perf_tests(cluster, kafka_fixtures, tmp_path):
    def shape(text):
        return re.sub(r"-?\d+(\.\d+)?", lambda n: "N" + "." * len(n[1] or ""), text)

    for tool, total in [("producer", "5000 records sent"), ("consumer", ", 0.4768, ")]:
        path = kafka_fixtures / f"cli/kafka-{tool}-perf-test.txt"
        transcript = Transcript(path, cluster, tmp_path)
        result = transcript.replay(normalise=lambda text: shape(re.sub(r"(?<=\d)-", "/", text)))
        assert total in result.stdout
        transcript.assert_finished()


def test_lines_as_windows_saves_them_give_clean_records(cluster):
    topic = cluster.create_topic()
    keyed = ["--property", "parse.key=true", "--property", "key.separator= "]
    text = "\ufeff键 值 1\r\nbare\r\nk "
    cluster.tool(
        "console-producer", "--topic", topic, *keyed, "--property=ignore.error=true", stdin=text
    )
    stored = [(record.key, record.value) for record in cluster.read(topic)]
    assert stored == [("键".encode(), "值 1".encode()), (None, b"bare"), (b"k", b"")]


def test_a_refused_line_is_named_and_fails_the_producer(cluster):
    topic = cluster.create_topic(config={"max.message.bytes": 200})
    flags = ["--max-partition-memory-bytes=0", "--producer-property=enable.idempotence=true"]
    text = f"a\n{'x' * 300}\nb\n"
    done = cluster.tool("console-producer", "--topic", topic, *flags, stdin=text, check=False)
    assert done.returncode == 1 and re.search("Line 2 .*max.message.bytes", done.stderr)
    assert cluster.values(topic) == [b"a", b"b"]


@pytest.mark.parametrize(
    ("command", "saying"),
    [
        ("console-producer --topic t --producer-property acks=2", "acks=2"),
        ("console-producer --topic t --producer-property security.protocol=TLS", "SASL_SSL"),
        ("console-consumer --topic t --formatter My", "formatter My is unknown"),
        ("console-consumer --topic t --group a --consumer-property group.id=b", "a and b"),
        ("console-consumer --topic t --group a --partition 0", "outside any group"),
        ("console-consumer --topic t --isolation-level dirty", "read_committed"),
        ("consumer-groups --list --state stable,busy", "'busy' is no group state"),
        ("consumer-groups --list --type share", "'share' is no group type"),
        ("consumer-groups --describe --group g --state stable", "only with --list"),
        ("consumer-groups --describe --group g --type", "goes with --list"),
        ("consumer-groups --reset-offsets --group g --to-latest", "--all-topics"),
        ("consumer-groups --reset-offsets --group g --to-latest --topic none", "does not exist"),
        ("consumer-groups --reset-offsets --group g --to-latest --all-topics", "'g' does not"),
        ("consumer-groups --reset-offsets --group g --all-topics --to-datetime noon", "such as"),
        (
            "producer-perf-test --topic t --num-records 1 --throughput -1 --record-size 1 "
            "--producer-props transactional.id=a",
            "needs --transaction-duration-ms",
        ),
        ("consumer-perf-test --topic none --messages 1", "does not exist"),
    ],
)
def test_bad_input_is_refused_naming_the_cause(cluster, command, saying):
    done = cluster.tool(*command.split(), check=False)
    assert done.returncode == 1 and saying in done.stderr


@pytest.mark.parametrize(
    "command",
    ["console-producer --topic t", "console-consumer --whitelist t", "consumer-groups --list"],
)
def test_an_address_without_a_broker_is_named(command):
    address = f"127.0.0.1:{free_port()}"
    done = zurau(*command.split(), "--bootstrap-server", address, check=False)
    assert done.returncode == 1 and address in done.stderr


def test_a_misspelt_topic_is_named_with_its_nearest_match_and_not_created(cluster):
    cluster.create_topic("payments")
    done = consume(cluster, "paymentz", "--timeout-ms", 100, check=False)
    assert done.returncode == 1 and "did you mean 'payments'?" in done.stderr
    assert cluster.znode("/brokers/topics/paymentz") is None


def test_a_consumer_started_before_its_topic_gets_the_first_record(cluster, background):
    flags = ["--bootstrap-server", cluster.bootstrap, "--topic=later", "--max-messages=1"]
    background.spawn([ZURAU, "console-consumer", *flags])
    background.wait_for_log("does not exist")
    cluster.tool("console-producer", "--topic=later", stdin="first\n")
    assert background.wait() == 0 and "first\n" in background.log()


def test_a_whitelist_reads_the_topics_that_match(cluster):
    for name in ("logs-a", "logs-b", "old-logs-c"):
        cluster.write(cluster.create_topic(name), [name.encode()] * (1 + name.startswith("old")))
    flags = ["--whitelist", "logs-.*", "--from-beginning", "--max-messages=2", "--group=logs"]
    assert sorted(cluster.tool("console-consumer", *flags).stdout.split()) == ["logs-a", "logs-b"]
    assert offsets_of(cluster, "logs") == [1, 1]


def test_a_record_that_cannot_be_printed_is_not_committed_unless_skipped(cluster):
    topic = topic_with(cluster, [struct.pack(">q", -7), b"short", Record(None, key=b"k")])
    flags = ["--group", topic, "--value-deserializer", "LongDeserializer", "--max-messages"]
    stopped = consume(cluster, topic, *flags, 3, check=False)
    assert (stopped.returncode, stopped.stdout) == (1, "-7\n") and "offset 1" in stopped.stderr
    assert offsets_of(cluster, topic) == [1]
    assert consume(cluster, topic, *flags, 2, "--skip-message-on-error").stdout == "null\n"
    assert offsets_of(cluster, topic) == [3]


def test_nothing_is_committed_that_a_closed_pipe_did_not_take(cluster):
    topic = topic_with(cluster, [b"unseen"])
    flags = ["--bootstrap-server", cluster.bootstrap, "--topic", topic, "--group", topic]
    zurau_unread("console-consumer", *flags, "--from-beginning")
    assert offsets_of(cluster, topic) == [0]


def test_the_formatters_print_both_internal_topics(cluster, background):
    topic = cluster.create_topic()
    transactional = "--producer-property=transactional.id=shown"
    cluster.tool("console-producer", "--topic", topic, transactional, stdin="a\n")
    consume(cluster, topic, "--group=shown", "--max-messages=1")

    group = "kafka.coordinator.group.GroupMetadataManager$"
    for internal, formatter, line in [
        ("__consumer_offsets", f"{group}OffsetsMessageFormatter", f"[shown,{topic},0]::Offset"),
        ("__consumer_offsets", f"{group}GroupMetadataMessageFormatter", "shown::GroupMetadata("),
        ("__transaction_state", "TransactionLogMessageFormatter", "shown::TransactionMetadata("),
    ]:
        flags = ["--topic", internal, "--from-beginning", "--formatter", formatter]
        background.spawn(
            [ZURAU, "console-consumer", "--bootstrap-server", cluster.bootstrap, *flags]
        )
        background.wait_for_log("^" + re.escape(line))
        background.stop()
        assert ("::Offset" in background.log()) == ("::Offset" in line)


def test_the_formatters_of_kafka_3_9_print_json(new_cluster):
    cluster = new_cluster(size=1)
    topic, transactional = cluster.create_topic(), "--producer-property=transactional.id=t"
    cluster.tool("console-producer", "--topic", topic, transactional, stdin="a\n")
    consume(cluster, topic, "--group=g", "--max-messages=1")

    def records(internal, name, formatter, count):
        flags = ["--formatter", f"org.apache.kafka.tools.consumer.{formatter}MessageFormatter"]
        flags += ["--partition", home(name), "--max-messages", count]
        lines = consume(cluster, internal, *flags).stdout.splitlines()
        return [json.loads(line) for line in lines]

    [offset] = records(OFFSETS_TOPIC, "g", "Offsets", 3)
    assert offset["key"] == {"version": 1, "data": {"group": "g", "topic": topic, "partition": 0}}
    assert offset["value"]["version"] == 3
    assert list(offset["value"]["data"].items())[:2] == [("offset", 1), ("leaderEpoch", -1)]
    stable, empty = (it["value"]["data"] for it in records(OFFSETS_TOPIC, "g", "GroupMetadata", 3))
    assert topic.encode() in base64.b64decode(stable["members"][0]["assignment"])
    assert (stable["protocol"], empty["protocol"], empty["members"]) == ("range", None, [])
    new, ongoing = (it["value"]["data"] for it in records(STATE_TOPIC, "t", "TransactionLog", 2))
    assert (new["transactionStatus"], new["transactionPartitions"]) == (0, None)
    assert ongoing["transactionPartitions"] == [{"topic": topic, "partitionIds": [0]}]


def test_an_exported_plan_of_several_groups_reads_back_however_it_was_saved(cluster, tmp_path):
    topic = topic_with(cluster, [b"x"] * 5)
    reset = ["--reset-offsets", "--group", "订单,a", "--group", "plain"]
    exported = groups(cluster, *reset, "--topic", topic, "--to-offset=3", "--export").stdout
    plan = tmp_path / "plan.csv"

    plan.write_text(f"{exported}plain,{topic},9,0\n")
    refused = groups(cluster, *reset, "--from-file", plan, "--execute", check=False)
    assert refused.returncode == 1 and f"{topic}-9 does not exist" in refused.stderr
    assert "订单,a" not in groups(cluster, "--list").stdout

    plan.write_text(exported.replace("\n", " \r\n"), encoding="utf-8-sig")
    groups(cluster, *reset, "--from-file", plan, "--execute")
    assert offsets_of(cluster, "订单,a") == offsets_of(cluster, "plain") == [3]
    assert {"订单,a", "plain"} <= set(json.loads(groups(cluster, "--list", "--output=json").stdout))


def test_the_perf_tests_send_a_files_payloads_in_transactions_and_count_them(cluster, tmp_path):
    topic, payloads = cluster.create_topic(), tmp_path / "payloads"
    payloads.write_text("一\r\ntwo\r\n", encoding="utf-8-sig")
    flags = ["--num-records=300", "--throughput=2000", "--transaction-duration-ms=20"]
    flags += ["--payload-file", payloads, "--print-metrics"]
    sent = cluster.tool("producer-perf-test", "--topic", topic, *flags).stdout
    assert "300 records sent" in sent and re.search(r"record-send-total\S+ +: 300\.000", sent)
    assert {record.value.decode() for record in cluster.read(topic)} == {"一", "two"}

    flags = ["--topic", topic, "--show-detailed-stats", "--hide-header", "--date-format=yyyy"]
    line = cluster.tool("consumer-perf-test", *flags, "--messages=300").stdout.splitlines()[-1]
    assert line.split(", ")[4] == "300"
    short = cluster.tool(
        "consumer-perf-test", *flags, "--messages=301", "--timeout=200", check=False
    )
    assert short.returncode == 1 and "of 301 records came" in short.stderr


def test_monotonic_payloads_count_from_zero_at_a_fractional_rate(cluster):
    topic = cluster.create_topic()
    flags = ["--topic", topic, "--num-records=3", "--throughput=12.5", "--payload-monotonic"]
    sent = cluster.tool("producer-perf-test", *flags).stdout
    assert cluster.values(topic) == [b"0", b"1", b"2"]
    # The last of the three is due after two intervals.
    assert float(re.search(r"([\d.]+) records/sec", sent)[1]) <= 3 / (2 / 12.5)
