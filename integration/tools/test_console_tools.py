"""The console producer loses no line in silence, and both console tools honour each property."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PATIENCE, ZURAU, Error, Record, batch, batches_in, run, wait_until, zurau
from harness.access import Acl, guarded_cluster, login_address, login_settings, set_acls

LINES = [b"line %d" % number for number in range(100)]
TEXT = b"\n".join(LINES).decode()


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    cluster = guarded_cluster(new_module_cluster, 1)
    cluster.start()
    return cluster


def properties(*pairs):
    return [f"--property={pair}" for pair in pairs]


def produce(cluster, topic, *flags, **options):
    return cluster.tool("console-producer", "--topic", topic, *flags, **options)


def test_by_default_a_change_of_leader_neither_loses_nor_repeats_a_line(new_cluster):
    cluster = new_cluster(controller=3)
    topic = cluster.create_topic(assignment=[[1, 2]])
    cluster[2].freeze()
    # This answers the follower's waiting fetch, which would otherwise carry the lines to it.
    with cluster[1].wire() as wire:
        assert wire.produce(topic, batch([b"before"]), acks=1).error_code == Error.NONE

    with ThreadPoolExecutor() as pool:
        flags = ["--bootstrap-server", cluster[3].address, "--topic", topic]
        producing = pool.submit(zurau, "console-producer", *flags, stdin=TEXT)
        wait_until(lambda: LINES[-1] in cluster[1].stored_bytes(topic), "the leader to have all")
        cluster[1].crash()
        cluster[2].thaw()
        producing.result()
    assert [value for value in cluster.values(topic) if value != b"before"] == LINES


@pytest.mark.parametrize(
    ("flags", "is_idempotent"),
    [
        ([], True),
        (["--request-required-acks=1"], False),
        (["--message-send-max-retries=0"], False),
        (["--producer-property=enable.idempotence=false"], False),
    ],
)
def test_idempotence_is_on_unless_a_setting_rules_it_out(cluster, flags, is_idempotent):
    topic = cluster.create_topic()
    produce(cluster, topic, *flags, stdin="a\n")
    [stored] = batches_in(cluster[1].stored_bytes(topic))
    assert (stored.producer_id >= 0) == is_idempotent


def test_an_old_message_format_still_takes_lines(cluster):
    topic = cluster.create_topic(config={"message.format.version": "0.10.2"})
    produce(cluster, topic, "--max-partition-memory-bytes=200", stdin=TEXT)
    assert run("kcat", "-b", cluster.bootstrap, "-Ceq", "-t", topic).stdout == TEXT + "\n"


def test_a_user_who_may_only_write_is_idempotent_too(cluster):
    topic = cluster.create_topic()
    set_acls(cluster[1], Acl("Write", "Topic", topic))
    command = ["console-producer", "--broker-list", login_address(cluster[1]), "--topic", topic]
    command += [f"--producer-property={name}={it}" for name, it in login_settings().items()]
    assert zurau(*command, stdin=TEXT).stderr == ""
    assert cluster.values(topic) == LINES
    assert all(each.producer_id >= 0 for each in batches_in(cluster[1].stored_bytes(topic)))


def test_a_signal_before_the_end_of_a_pipe_is_a_failure(cluster):
    topic = cluster.create_topic()
    command = [ZURAU, "console-producer", "--broker-list", cluster.bootstrap, "--topic", topic]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as producer:
        producer.stdin.write(b"whole\nhal")
        producer.stdin.flush()
        wait_until(lambda: cluster.values(topic) == [b"whole"], "the first line")
        producer.terminate()
        assert producer.wait(PATIENCE) == 1
        assert b"1 of its lines were sent" in producer.stderr.read()


def test_ctrl_c_at_a_terminal_is_no_failure(cluster):
    topic, (keyboard, terminal) = cluster.create_topic(), os.openpty()
    command = [ZURAU, "console-producer", "--broker-list", cluster.bootstrap, "--topic", topic]
    with subprocess.Popen(command, stdin=terminal) as producer, open(keyboard, "wb", 0) as keys:
        os.close(terminal)
        keys.write(b"typed\n")
        wait_until(lambda: cluster.values(topic) == [b"typed"], "the line")
        producer.send_signal(signal.SIGINT)
        assert producer.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("given", "line", "stored"),
    [
        ([], "a:1,b:x:y\tk\tv\tw", (["a", "1", "b", "x:y"], "k", "v\tw")),
        (["null.marker=~"], "a:~\t~\t~", (["a", None], None, None)),
        (["null.marker=~"], "~\tk\t", (None, "k", "")),
        (["ignore.error=true"], "a\tv", (["a", None], None, "v")),
        (["parse.key=false"], "a:1\tk\tv", (["a", "1"], None, "k\tv")),
        (
            ["headers.delimiter=#", r"headers.separator=\|", "headers.key.separator=="],
            "a=1,2|a=3#k\tv",
            (["a", "1,2", "a", "3"], "k", "v"),
        ),
    ],
)
def test_a_line_is_split_into_headers_key_and_value(cluster, given, line, stored):
    topic = cluster.create_topic()
    produce(cluster, topic, *properties("parse.headers=true", "parse.key=true", *given), stdin=line)
    record = json.loads(run("kcat", "-b", cluster.bootstrap, "-CeqJ", "-t", topic).stdout)
    assert (record.get("headers"), record["key"], record["payload"]) == stored


@pytest.mark.parametrize(
    ("given", "printed"),
    [
        (
            ["print.key=true", "print.headers=true", "print.offset=true", "print.partition=true"],
            "Partition:1\tOffset:0\ta:1,b:null\tk\tv\nPartition:1\tOffset:1\tNO_HEADERS\tnull\tw\n",
        ),
        (
            ["print.headers=true", "print.value=false", "headers.separator=;", "null.literal=-"],
            "a:1;b:-\nNO_HEADERS\n",
        ),
    ],
)
def test_partition_offset_and_headers_are_printed(cluster, given, printed):
    topic = cluster.create_topic(partitions=2)
    kcat = ["kcat", "-b", cluster.bootstrap, "-P", "-t", topic, "-p", 1]
    run(*kcat, "-H", "a=1", "-H", "b", "-k", "k", stdin="v\n")
    run(*kcat, stdin="w\n")
    flags = ["--topic", topic, "--from-beginning", "--max-messages=2", *properties(*given)]
    assert cluster.tool("console-consumer", *flags).stdout == printed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_properties_come_from_files_with_their_spaces_and_flags_beat_them(
    cluster, tmp_path, encoding
):
    topic, reader, formatter = cluster.create_topic(), tmp_path / "reader", tmp_path / "formatter"
    reader.write_text("parse.key=true\r\n\r\nkey.separator=\\ \r\nnull.marker=a\r\n", encoding)
    formatter.write_text("print.key=true \nkey.separator=\\t→ \nnull.literal=a\n", encoding)
    produce(cluster, topic, "--reader-config", reader, "--property=null.marker=~", stdin="a b\nc ~")
    flags = ["--include", f"{topic}.*", "--from-beginning", "--max-messages=2"]
    flags += ["--formatter-config", formatter, "--property=null.literal=-"]
    flags += ["--formatter=org.apache.kafka.tools.consumer.DefaultMessageFormatter"]
    assert cluster.tool("console-consumer", *flags).stdout == "a\t→ b\nc\t→ -\n"


def test_batch_size_counts_bytes_unless_the_other_flag_is_given(cluster):
    def batches(*flags):
        topic = cluster.create_topic()
        produce(cluster, topic, "--batch-size=200", *flags, stdin=TEXT)
        return [len(list(each)) for each in batches_in(cluster[1].stored_bytes(topic))]

    assert max(batches()) < 20 < max(batches("--max-partition-memory-bytes=9000"))


def test_bytes_and_booleans_are_printed_as_java_prints_them(cluster):
    topic = cluster.create_topic()
    cluster.write(topic, [Record(b"\x01", key=b"a \\\xfe")])
    flags = ["--key-deserializer=BytesDeserializer", "--value-deserializer=BooleanDeserializer"]
    flags += ["--topic", topic, "--from-beginning", "--max-messages=1", "--property=print.key=true"]
    assert cluster.tool("console-consumer", *flags).stdout == "a \\x5C\\xFE\ttrue\n"


@pytest.mark.parametrize(
    ("tool", "given", "saying"),
    [
        ("console-producer", ["parse.keys=true"], "did you mean parse.key?"),
        ("console-producer", ["acks=all"], "--producer-property"),
        ("console-producer", ["headers.separator=|"], r"write | as \|"),
        ("console-producer", ["headers.separator=:"], "must all differ"),
        ("console-producer", ["parse.headers=true"], "No header key separator found on line 1"),
        ("console-consumer", ["print.ofset=true"], "did you mean print.offset?"),
        ("console-consumer", ["group.id=g"], "--consumer-property"),
    ],
)
def test_a_property_that_cannot_be_honoured_is_an_error(cluster, tool, given, saying):
    topic = cluster.create_topic()
    flags = ["--topic", topic, *properties(*given)]
    flags += ["--timeout-ms=1"] if tool == "console-consumer" else []
    done = cluster.tool(tool, *flags, stdin="k\tv\n", check=False)
    assert done.returncode == 1 and saying in done.stderr
    assert cluster.values(topic) == []
