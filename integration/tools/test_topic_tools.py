"""The flags that `topics` and `get-offsets` have gained between Kafka 2.4.1 and 3.9."""

import pytest

from harness import Record, fresh, wait_until, zurau
from harness.access import AUTHORIZER
from harness.coordinators import Group

SOME_ID = "-PmZHyhbR9y00wMglMH2sg"


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    cluster = new_module_cluster(size=1, settings={"num.partitions": 2, "log.retention.ms": -1})
    cluster.create_topic("wide", partitions=11)
    cluster.create_topic("dated", partitions=2)
    cluster.write("dated", [Record(b"a", timestamp=each) for each in (100, 300, 200)])
    Group(cluster).coordinator()
    return cluster


def test_if_exists_and_if_not_exists_work_through_brokers(cluster):
    name = fresh("topic")

    def topics(*arguments):
        return cluster.tool("topics", "--topic", name, *arguments).stdout

    for action in (["--describe"], ["--alter", "--partitions", 3], ["--delete"]):
        assert topics(*action, "--if-exists") == ""
    assert topics("--create", "--if-not-exists") == f"Created topic {name}.\n"
    assert topics("--create", "--if-not-exists", "--partitions", 5) == ""
    assert cluster.assignment(name) == [[1]] * 2
    topics("--alter", "--partitions", 3, "--if-exists")
    assert topics("--describe", "--if-exists").splitlines()[1:] == [
        f"\tTopic: {name}\tPartition: {n}\tLeader: 1\tReplicas: 1\tIsr: 1"
        "\tElr: N/A\tLastKnownElr: N/A"
        for n in range(3)
    ]
    topics("--delete", "--if-exists")
    assert topics("--list") == ""

    too_wide = ["--create", "--topic", name, "--if-not-exists", "--replication-factor", 2]
    assert "larger than available brokers" in cluster.tool("topics", *too_wide, check=False).stderr


def test_no_topic_is_found_by_an_id(cluster):
    def describe(*arguments):
        done = cluster.tool("topics", "--describe", *arguments, check=False)
        return done.returncode, done.stdout, done.stderr

    code, printed, complaint = describe("--topic-id", SOME_ID, "--topic", "dated")
    assert (code, printed) == (1, "") and f"No topic has the id {SOME_ID}" in complaint
    assert describe("--topic-id", SOME_ID, "--if-exists") == (0, "", "")
    assert "22 characters" in describe("--topic-id", "dated")[2]
    by_name = describe("--topic", "dated", "--partition-size-limit-per-response", 1)
    assert len(by_name[1].splitlines()) == 3
    assert describe("--topic", "dated", "--topic-id", "A" * 22) == by_name


def test_a_partition_is_described_if_any_filter_picks_it(cluster):
    describe = ["topics", "--describe", "--topic", "dated", "--unavailable-partitions"]
    assert cluster.tool(*describe).stdout == ""
    assert len(cluster.tool(*describe, "--at-min-isr-partitions").stdout.splitlines()) == 2


@pytest.mark.parametrize(
    ("times", "lines"),
    [
        (["latest", -1], "dated:0:3 dated:1:0"),
        (["earliest", -2, "earliest-local", -4], "dated:0:0 dated:1:0"),
        (["max-timestamp", -3], "dated:0:1"),
        (["latest-tiered", -5], ""),
        ([150], "dated:0:1 dated:1:"),
    ],
)
def test_offsets_at_named_times(cluster, times, lines):
    for time in times:
        found = cluster.tool("get-offsets", "--topic", "dated", "--time", time)
        assert found.stdout.split() == lines.split()


@pytest.mark.parametrize(
    ("arguments", "partitions"),
    [
        ("--topic-partitions wide:3,dated", "dated:0 dated:1 wide:3"),
        ("--topic-partitions wide:1-3,wide:9-,wide:2", "wide:1 wide:10 wide:2 wide:9"),
        ("--topic-partitions d.*:-1,:10", "dated:0 wide:10"),
        ("--topic-partitions :2", "__consumer_offsets:2 wide:2"),
        ("--topic-partitions :2 --exclude-internal-topics", "wide:2"),
        ("--topic dated|wide --partitions 1,4", "dated:1 wide:1 wide:4"),
        ("--partitions 2", "__consumer_offsets:2 wide:2"),
        ("--topic dat.* --time 150", "dated:0"),
    ],
)
def test_offsets_of_chosen_partitions(cluster, arguments, partitions):
    lines = cluster.tool("get-offsets", *arguments.split()).stdout.split()
    assert [line.rpartition(":")[0] for line in lines] == partitions.split()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--time yesterday", "--time yesterday is not"),
        ("--time -6", "--time -6 is not"),
        ("--topic-partitions wide:x", '"x" is neither'),
        ("--topic-partitions wide:1--3", '"1--3" is neither'),
        ("--topic-partitions wide:11", "No partition matches"),
        ("--topic-partitions wide --topic dated", "cannot be used with"),
        ("--topic __consumer_offset", "did you mean '__consumer_offsets'"),
        ("--topic __consumer_offsets --exclude-internal-topics", "No partition matches"),
    ],
)
def test_a_bad_choice_of_offsets_is_named(cluster, arguments, cause):
    done = cluster.tool("get-offsets", *arguments.split(), check=False)
    assert (done.returncode, done.stdout) == (1, "") and cause in done.stderr


def test_without_describe_on_the_cluster_topics_are_described_and_log_dirs_fails(new_cluster):
    settings = {"authorizer.class.name": AUTHORIZER, "allow.everyone.if.no.acl.found": True}
    cluster = new_cluster(size=1, settings=settings)
    topic = cluster.create_topic()
    only_as_broker = ["--allow-principal", "User:ANONYMOUS", "--operation", "ClusterAction"]
    store = ["--authorizer-properties", f"zookeeper.connect={cluster.zookeeper_connect}"]
    zurau("acls", *store, "--add", "--cluster", *only_as_broker)

    def complaint():
        return cluster.tool("log-dirs", "--describe", check=False).stderr

    assert "this user needs an ACL" in wait_until(complaint, "the ACL to apply")
    assert "Isr: 1" in cluster.tool("topics", "--describe", "--topic", topic, "--if-exists").stdout
