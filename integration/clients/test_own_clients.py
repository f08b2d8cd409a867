"""Our producer and consumer, driven through the console tools, beside other people's clients."""

import json
import re
import struct
import subprocess
from collections import Counter
from contextlib import ExitStack, closing, contextmanager

import pytest
from confluent_kafka import Consumer, Producer
from kafka.partitioner.default import murmur2

from applications import command, group_member
from harness import PATIENCE, ZURAU, Error, Process, Relay, batches_in, wait_until
from harness.access import Acl, guarded_cluster, logged_in, login_address, login_settings, set_acls
from harness.coordinators import Group, Member, started_producer, subscription
from harness.wire import string

COOPERATIVE = {
    "partition.assignment.strategy": "org.apache.kafka.clients.consumer.CooperativeStickyAssignor"
}


def properties(kind, settings):
    return [f"--{kind}-property={name}={value}" for name, value in settings.items()]


@contextmanager
def typing_into(cluster, topic, settings, server=None):
    """A console producer whose input stays open."""
    flags = ["--bootstrap-server", server or cluster.bootstrap, "--topic", topic, "--timeout=0"]
    with subprocess.Popen(
        [ZURAU, "console-producer", *flags, *properties("producer", settings)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        bufsize=0,
    ) as producer:
        try:
            yield producer
        finally:
            producer.kill()


def finish(producer):
    """Ends the input, and gives the exit code and the complaints."""
    _, complaints = producer.communicate(timeout=PATIENCE)
    return producer.returncode, complaints.decode()


def values(cluster, topic, partition=0):
    return [record.value.decode() for record in cluster.read(topic, partition)]


@pytest.fixture
def start_member(tmp_path):
    """Starts console consumers in the group that has the topic's name."""

    def start(cluster, topic, name, settings, *flags):
        member = Process(tmp_path / name)
        cleanup.callback(member.kill)
        settings = {"client.id": name, "heartbeat.interval.ms": 100, **settings}
        flags = [*flags, "--topic", topic, "--group", topic, "--from-beginning"]
        flags += ["--bootstrap-server", cluster.bootstrap, *properties("consumer", settings)]
        member.spawn([ZURAU, "console-consumer", *flags])
        return member

    with ExitStack() as cleanup:
        yield start


def describe(cluster, group):
    flags = ["--describe", "--group", group, "--output=json"]
    found = json.loads(cluster.tool("consumer-groups", *flags, check=False).stdout or "[]")
    return found[0] if found else {"state": "Dead", "offsets": []}


def shares(cluster, group, count):
    """Each member's partitions by its client id, if the group is stable with that many."""
    found = describe(cluster, group)
    if found["state"] != "Stable" or len(found["members"]) != count:
        return None
    return {m["client_id"]: {p["partition"] for p in m["assignment"]} for m in found["members"]}


def send_to_each(cluster, topic, partitions, tag):
    sent = [f"{tag}-{partition}" for partition in range(partitions)]
    for partition, value in enumerate(sent):
        cluster.write(topic, [value.encode()], partition)
    return sent


def printed(*members):
    return [line for each in members for line in re.findall(r"^\w+-\d+$", each.log(), re.M)]


def test_a_key_goes_where_javas_partitioner_puts_it(cluster):
    topic = cluster.create_topic(partitions=7, replicas=1)
    keys = ["", "键", *(f"{'k' * (n % 9)}{n}" for n in range(200))]
    text = "".join(f"{key}\tours\n" for key in keys)
    cluster.tool("console-producer", "--topic", topic, "--property=parse.key=true", stdin=text)
    theirs = Producer({"bootstrap.servers": cluster.bootstrap, "partitioner": "murmur2"})
    for key in keys:
        theirs.produce(topic, b"theirs", key)
    assert theirs.flush(PATIENCE) == 0

    found = Counter((r.key, p) for p in range(7) for r in cluster.read(topic, p))
    assert found == {(key.encode(), (murmur2(key.encode()) & 0x7FFFFFFF) % 7): 2 for key in keys}


def test_round_robin_deals_records_evenly_whatever_their_key(cluster):
    topic = cluster.create_topic(partitions=3, replicas=1)
    settings = {"partitioner.class": "org.apache.kafka.clients.producer.RoundRobinPartitioner"}
    flags = ["--property=parse.key=true", *properties("producer", {**settings, "acks": 0})]
    cluster.tool("console-producer", "--topic", topic, *flags, stdin="key\tvalue\n" * 30)
    wait_until(lambda: [len(cluster.read(topic, p)) for p in range(3)] == [10] * 3, "10 in each")


@pytest.mark.parametrize(("leader", "assignor"), [("ours", "roundrobin"), ("theirs", "range")])
def test_we_share_a_group_with_librdkafka_whoever_leads(cluster, start_member, leader, assignor):
    topic, theirs_read = cluster.create_topic(partitions=4), []
    settings = {"partition.assignment.strategy": assignor, "heartbeat.interval.ms": 100}
    theirs = Consumer(
        {"bootstrap.servers": cluster.bootstrap, "group.id": topic, "client.id": "theirs"}
        | {"auto.offset.reset": "earliest", "fetch.wait.max.ms": 50, **settings}
    )

    def polled(probe):
        def step():
            theirs_read.extend(each.value().decode() for each in theirs.consume(100, 0.02))
            return probe()

        return wait_until(step, "the group to get on")

    with closing(theirs):
        # The first member of a group leads it for as long as it stays.
        if leader == "theirs":
            theirs.subscribe([topic])
            polled(lambda: shares(cluster, topic, 1))
        ours = start_member(cluster, topic, "ours", settings)
        if leader == "ours":
            polled(lambda: shares(cluster, topic, 1))
            theirs.subscribe([topic])
        shared = polled(lambda: shares(cluster, topic, 2))
        assert shared["ours"] == ({0, 1} if assignor == "range" else {0, 2})
        assert shared["theirs"] == {0, 1, 2, 3} - shared["ours"]

        sent = send_to_each(cluster, topic, 4, "both")
        polled(lambda: len(theirs_read + printed(ours)) >= 4)
        assert sorted(printed(ours)) == [sent[each] for each in sorted(shared["ours"])]
        ours.stop()
        sent += send_to_each(cluster, topic, 4, "alone")
        polled(lambda: len(theirs_read + printed(ours)) >= 8)
    assert sorted(theirs_read + printed(ours)) == sorted(sent)


def test_sticky_members_keep_their_partitions_and_hand_over_their_offsets(cluster, start_member):
    topic, members, before, sent = cluster.create_topic(partitions=6), [], {}, []
    for count, name in enumerate("cab", start=1):
        members.append(
            start_member(cluster, topic, name, {"partition.assignment.strategy": "sticky"})
        )
        after = wait_until(lambda count=count: shares(cluster, topic, count), "a rebalance")
        assert {len(share) for share in after.values()} == {6 // count}
        assert all(after[old] <= share for old, share in before.items())
        before = after
        sent += send_to_each(cluster, topic, 6, name)
        wait_until(lambda count=count: len(printed(*members)) >= 6 * count, "the records")
    assert sorted(printed(*members)) == sorted(sent)


@pytest.mark.parametrize("leader", ["ours", "theirs"])
@pytest.mark.parametrize("settings", [COOPERATIVE, {}], ids=["cooperative", "default"])
def test_we_share_a_group_with_cooperative_librdkafka_whoever_leads(
    cluster, start_member, tmp_path, leader, settings
):
    topic, theirs, ours = cluster.create_topic(partitions=6), Process(tmp_path / "theirs"), []
    before, sent = {}, []
    theirs.log_file.touch()

    def read():
        return printed(*ours) + re.findall(r"^read (.*)$", theirs.log(), re.M)

    with ExitStack() as cleanup:
        cleanup.callback(theirs.kill)
        names = ["ours", "theirs", "third"] if leader == "ours" else ["theirs", "ours", "third"]
        for count, name in enumerate(names, start=1):
            if name == "theirs":
                given = ["partition.assignment.strategy=cooperative-sticky", "client.id=theirs"]
                arguments = ["confluent-kafka", cluster.bootstrap, topic, topic, *given]
                theirs.spawn(command(group_member, *arguments))
            else:
                # Only the commit before a revocation keeps records from being read twice.
                seldom = {"auto.commit.interval.ms": 600_000}
                ours.append(start_member(cluster, topic, name, settings | seldom))

            def even(count=count):
                found = shares(cluster, topic, count) or {}
                return {len(share) for share in found.values()} == {6 // count} and found

            after = wait_until(even, "the partitions to be divided")
            assert set().union(*after.values()) == set(range(6))
            assert all(after[old] <= before[old] for old in before if settings or old == "theirs")
            before = after
            sent += send_to_each(cluster, topic, 6, name)
            wait_until(lambda count=count: len(read()) >= 6 * count, "the records")
        assert Group(cluster, topic).describe().protocol_data == "cooperative-sticky"
    assert sorted(read()) == sorted(sent)


def listed(topic, partitions):
    """Partitions as the consumer protocol lists them."""
    indexes = struct.pack(f">i{len(partitions)}i", len(partitions), *partitions)
    return struct.pack(">i", 1) + string(topic) + indexes if partitions else bytes(4)


class Leader(Member):
    """A cooperative group's leader, played by the test. The group has one other member."""

    def gather(self, members=2):
        """Joins, and returns the other member's entry, or its own if it is alone."""
        protocols = [{"name": "cooperative-sticky", "metadata": subscription(self.group.id)}]
        joined = self.join(3, protocols=protocols)
        assert (joined.leader, len(joined.members)) == (self.id, members)
        return max(joined.members, key=lambda member: member.member_id != self.id)

    def give(self, member, partitions):
        share = bytes(2) + listed(self.group.id, partitions) + bytes(4)
        assignments = [{"member_id": member.member_id, "assignment": share}]
        assert self.call("SyncGroup", 4, assignments=assignments).error_code == Error.NONE

    def gather_when_asked(self):
        wait_until(lambda: self.heartbeat() == Error.REBALANCE_IN_PROGRESS, "a rebalance")
        return self.gather()


@pytest.fixture
def leader_of_two(cluster):
    """The leader of a group that has the name of a topic with two partitions."""
    leader = Leader(Group(cluster, cluster.create_topic(partitions=2)))
    leader.give(leader.gather(members=1), [])
    return leader


def test_a_cooperative_member_reads_through_a_rebalance_and_commits_what_it_gives_up(
    cluster, start_member, leader_of_two
):
    leader, topic = leader_of_two, leader_of_two.group.id
    settings = COOPERATIVE | {"auto.commit.interval.ms": 600_000, "client.rack": "east"}
    ours = start_member(cluster, topic, "ours", settings, "--max-messages=5")
    leader.give(leader.gather_when_asked(), [0, 1])
    sent = send_to_each(cluster, topic, 2, "stable")
    wait_until(lambda: len(printed(ours)) == 2, "the first records")

    generation = struct.pack(">i", leader.generation)
    member = leader.gather()
    assert member.metadata.endswith(listed(topic, [0, 1]) + generation + string("east"))
    sent += send_to_each(cluster, topic, 2, "rebalancing")
    wait_until(lambda: len(printed(ours)) == 4, "records while the assignment is held back")

    leader.give(member, [0])
    member = leader.gather_when_asked()
    assert listed(topic, [0]) in member.metadata
    assert leader.group.offsets()[topic, 1] == 2

    # It closes while the coordinator takes no commit.
    sent += send_to_each(cluster, topic, 2, "last")[:1]
    wait_until(lambda: len(printed(ours)) == 5, "the last record")
    leader.give(member, [0])
    assert ours.wait() == 0, ours.log()
    assert sorted(printed(ours)) == sorted(sent)
    assert leader.group.offsets() == {(topic, 0): 3, (topic, 1): 2}


def test_a_fenced_member_loses_its_partitions_and_starts_from_the_groups_offsets(
    cluster, start_member, leader_of_two
):
    leader, topic = leader_of_two, leader_of_two.group.id
    ours = start_member(cluster, topic, "ours", COOPERATIVE | {"auto.commit.interval.ms": 600_000})
    member = leader.gather_when_asked()
    leader.give(member, [0])
    cluster.write(topic, [b"a-0", b"b-0"])
    wait_until(lambda: len(printed(ours)) == 2, "both records")

    ours.freeze()
    assert Member(leader.group, id=member.member_id).leave() == Error.NONE
    leader.give(leader.gather(members=1), [0])
    assert leader.commit(topic, 1) == Error.NONE
    ours.thaw()
    member = leader.gather_when_asked()
    assert listed(topic, [0]) not in member.metadata
    leader.give(member, [0])
    wait_until(lambda: printed(ours) == ["a-0", "b-0", "b-0"], "the uncommitted record again")


@pytest.mark.parametrize("level", ["read_committed", "read_uncommitted"])
def test_a_member_waits_for_an_offset_that_a_transaction_commits(cluster, start_member, level):
    topic = cluster.create_topic(partitions=2)
    send_to_each(cluster, topic, 2, "first")
    producer, group = started_producer(cluster), Group(cluster, topic)
    assert producer.add_group(group) == producer.commit_offset(group, topic, 1) == Error.NONE
    ours = start_member(cluster, topic, "ours", {"isolation.level": level})
    wait_until(lambda: printed(ours), "the partition that the transaction leaves alone")
    producer.finish(commit=True)
    send_to_each(cluster, topic, 1, "second")
    wait_until(lambda: "second-0" in printed(ours), "the record after the committed offset")
    assert printed(ours) == ["first-1", "second-0"]


def test_a_member_carries_on_when_its_coordinator_and_leaders_die(new_cluster, start_member):
    cluster = new_cluster()
    topic = cluster.create_topic(partitions=3)
    member = start_member(cluster, topic, "ours", {"auto.commit.interval.ms": 50})

    def committed(offset):
        return [row["current_offset"] for row in describe(cluster, topic)["offsets"]] == [
            offset
        ] * 3

    sent = send_to_each(cluster, topic, 3, "before")
    wait_until(lambda: committed(1), "the first commit")
    cluster[describe(cluster, topic)["coordinator"]].crash()
    sent += send_to_each(cluster, topic, 3, "after")
    wait_until(lambda: committed(2), "a commit at the new coordinator")
    member.stop()
    assert sorted(printed(member)) == sorted(sent)


@pytest.mark.parametrize(("idempotent", "copies"), [("true", 1), ("false", 2)])
def test_a_batch_whose_answer_is_lost_is_stored_once_only_if_idempotent(
    new_cluster, idempotent, copies
):
    cluster = new_cluster(size=1, start=False)
    with Relay(cluster[1].port) as relay:
        cluster[1].settings["advertised.listeners"] = f"PLAINTEXT://{relay.address}"
        cluster.start()
        topic = cluster.create_topic()
        with typing_into(cluster, topic, {"enable.idempotence": idempotent}) as producer:
            producer.stdin.write(b"first\n")
            wait_until(lambda: values(cluster, topic) == ["first"], "the connection to be in use")
            relay.hold(requests=False)
            producer.stdin.write(b"doubted\n")
            wait_until(lambda: "doubted" in values(cluster, topic), "the batch to be stored")
            relay.cut()
            relay.heal()
            assert finish(producer) == (0, "")
        assert values(cluster, topic).count("doubted") == copies


def test_an_idempotent_producer_keeps_every_line_once_and_in_order_as_leaders_die(new_cluster):
    cluster = new_cluster(settings={"min.insync.replicas": 2})
    topic, lines = cluster.create_topic(), [str(number) for number in range(9000)]
    with typing_into(cluster, topic, {"enable.idempotence": "true", "batch.size": 200}) as producer:
        for third in range(3):
            leader = cluster.leader(topic)
            size = len(leader.stored_bytes(topic))
            producer.stdin.write("".join(f"{n}\n" for n in lines[third * 3000 :][:3000]).encode())
            wait_until(lambda at=leader, size=size: len(at.stored_bytes(topic)) > size, "progress")
            leader.crash()
            cluster.leader(topic)
            leader.start()
            cluster.wait_for_isr(topic, cluster.brokers)
        assert finish(producer) == (0, "")
    assert values(cluster, topic) == lines


def test_an_idle_producer_notices_that_its_broker_restarted(new_cluster):
    cluster = new_cluster(size=1)
    topic = cluster.create_topic()
    with typing_into(cluster, topic, {"acks": 0}) as producer:
        producer.stdin.write(b"before\n")
        wait_until(lambda: values(cluster, topic) == ["before"], "the first line")
        cluster[1].restart()
        cluster.leader(topic)
        producer.stdin.write(b"after\n")
        wait_until(lambda: values(cluster, topic) == ["before", "after"], "the second line")


def test_a_producer_short_of_replicas_says_so_and_delivers_once_they_are_back(new_cluster):
    cluster = new_cluster(size=2, controller=1)
    topic = cluster.create_topic(assignment=[[1, 2]], config={"min.insync.replicas": 2})
    cluster[2].stop()
    with cluster[1].wire() as wire:
        wait_until(lambda: wire.topic_metadata(topic).partitions[0].isr_nodes == [1], "the ISR")
    with typing_into(cluster, topic, {"acks": "all"}) as producer:
        producer.stdin.write(b"patient\n")
        assert b"min.insync.replicas" in producer.stderr.readline()
        cluster[2].start()
        assert finish(producer) == (0, "")
    assert values(cluster, topic) == ["patient"]


def test_a_login_is_renewed_also_when_nothing_is_answered(new_cluster):
    cluster = guarded_cluster(new_cluster, 1, **{"connections.max.reauth.ms": 2000})
    cluster.start()
    topic = cluster.create_topic()
    set_acls(cluster[1], Acl("Write", "Topic", topic))
    settings = login_settings() | {"acks": 0}
    with typing_into(cluster, topic, settings, login_address(cluster[1])) as producer:
        producer.stdin.write(b"before\n")
        wait_until(lambda: values(cluster, topic) == ["before"], "the first line")
        with logged_in(cluster[1]) as later, pytest.raises(ConnectionError):
            wait_until(lambda: not later.call("Metadata", 1, topics=[]), "a later login to expire")
        producer.stdin.write(b"after\n")
        wait_until(lambda: values(cluster, topic) == ["before", "after"], "the second line")


def test_read_committed_shows_only_what_was_committed(cluster):
    topic = cluster.create_topic()

    def write(producer, line):
        producer.stdin.write(f"{line}\n".encode())
        wait_until(lambda: line in values(cluster, topic), f"{line} to be stored")

    with (
        typing_into(cluster, topic, {"transactional.id": "a"}) as zombie,
        typing_into(cluster, topic, {"transactional.id": "b"}) as kept,
        typing_into(cluster, topic, {"transactional.id": "c"}) as interrupted,
    ):
        write(zombie, "fenced")
        write(kept, "kept-1")
        write(interrupted, "interrupted")
        write(kept, "kept-2")
        assert finish(kept) == (0, "")
        interrupted.terminate()
        assert interrupted.wait(PATIENCE) == 1
        successor = "--producer-property=transactional.id=a"
        cluster.tool("console-producer", "--topic", topic, successor, stdin="successor\n")
        code, complaints = finish(zombie)
        assert code == 1 and "A newer producer has this transactional.id" in complaints

    def read(level, count, *flags):
        flags = [*flags, "--isolation-level", level, "--max-messages", count, "--from-beginning"]
        return cluster.tool("console-consumer", "--topic", topic, *flags).stdout.split()

    committed = ["kept-1", "kept-2", "successor"]
    assert read("read_committed", 3) == committed
    assert read("read_committed", 3, "--consumer-property=max.partition.fetch.bytes=1") == committed
    assert read("read_uncommitted", 5) == ["fenced", "kept-1", "interrupted", *committed[1:]]
    stored = batches_in(cluster.leader(topic).stored_bytes(topic))
    assert sum(each.is_control_batch for each in stored) == 4, "one marker for each transaction"


def test_an_offset_out_of_range_follows_auto_offset_reset(cluster):
    topic = cluster.create_topic()
    sent = send_to_each(cluster, topic, 1, "only")

    def read(reset):
        flags = ["--partition=0", "--offset=50", "--max-messages=1"]
        flags += properties("consumer", {"auto.offset.reset": reset})
        return cluster.tool("console-consumer", "--topic", topic, *flags, check=False)

    assert read("earliest").stdout.split() == sent
    refused = read("none")
    assert refused.returncode == 1 and "has no offset 50" in refused.stderr
