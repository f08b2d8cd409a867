"""Damaged records heal from another replica, and a truncation sets committed ones aside."""

import re

from harness import Error, Record, run, wait_until, zurau

VALUES = [f"value-{number:02}-{'x' * 100}" for number in range(30)]
SMALL_SEGMENTS = {"segment.bytes": 1000}
LAST_OFFSET_BYTE, LAST_LENGTH_BYTE, LAST_EPOCH_BYTE, IN_A_VALUE = 7, 11, 15, 100


def filled_topic(cluster, replicas, config=None):
    """Segments of five batches, each of one record."""
    topic = cluster.create_topic(assignment=[replicas], config=SMALL_SEGMENTS | (config or {}))
    for number, value in enumerate(VALUES):
        cluster.write(topic, [Record(value.encode(), key=b"%02d" % number)])
    cluster.assert_replicas_identical(topic)
    return topic


def flip(broker, topic, base, position):
    with (broker.partition_dir(topic) / f"{base:020}.log").open("r+b") as segment:
        segment.seek(position)
        (byte,) = segment.read(1)
        segment.seek(position)
        segment.write(bytes([byte ^ 1]))


def consume(cluster, topic):
    checking = ["-X", "check.crcs=true", "-X", "fetch.error.backoff.ms=20"]
    read = run("kcat", "-C", "-b", cluster.bootstrap, "-t", topic, "-e", "-q", *checking)
    return read.stdout.split()


def test_a_leader_repairs_what_a_consumer_or_a_new_follower_meets(new_cluster):
    cluster = new_cluster(3, {"zurau.log.check.bytes.per.second": 0})
    topic = filled_topic(cluster, [1, 2])
    sound = cluster[1].stored_bytes(topic)
    places = {0: IN_A_VALUE, 5: LAST_OFFSET_BYTE, 10: LAST_LENGTH_BYTE, 15: LAST_EPOCH_BYTE}
    for base, position in places.items():
        flip(cluster[1], topic, base, position)
    assert consume(cluster, topic) == VALUES
    assert cluster[1].stored_bytes(topic) == sound

    flip(cluster[1], topic, 20, IN_A_VALUE)
    with cluster.controller().wire() as wire:
        moves = [{"name": topic, "partitions": [{"partition_index": 0, "replicas": [1, 2, 3]}]}]
        wire.call("AlterPartitionReassignments", 0, timeout_ms=60_000, topics=moves)
    cluster.wait_for_isr(topic, [1, 2, 3])
    assert [each.stored_bytes(topic) for each in cluster.running()] == [sound] * 3
    cluster[1].wait_for_log("repaired offsets 20 to 20 with the copy of broker 2")
    assert cluster.leader(topic).id == 1


def test_the_background_check_heals_followers_and_indexes_that_nobody_reads(new_cluster):
    cluster = new_cluster(3, {"zurau.log.check.interval.ms": 50})
    topic = filled_topic(cluster, [1, 2, 3], {"index.interval.bytes": 1})
    sound = cluster[1].stored_bytes(topic)
    index = cluster[3].partition_dir(topic) / f"{10:020}.timeindex"
    sound_index = index.read_bytes()

    # The leader's copy of the same batch is damaged too, so the third replica must give it.
    for broker, base in [(2, 5), (1, 5), (2, 15)]:
        flip(cluster[broker], topic, base, IN_A_VALUE)
    with index.open("r+b") as file:
        file.write(b"\1")

    wait_until(
        lambda: all(each.stored_bytes(topic) == sound for each in cluster.running()),
        "every replica to be repaired",
    )
    wait_until(lambda: index.read_bytes() == sound_index, "the index to be rebuilt")
    assert consume(cluster, topic) == VALUES


def test_without_a_sound_copy_the_offsets_are_named_and_can_be_given_up(new_cluster):
    cluster = new_cluster(2, {"zurau.log.check.interval.ms": 50}, start=False)
    cluster.start(controller=1)
    topic = filled_topic(cluster, [1, 2])
    cluster[2].stop()
    for broker in (1, 2):
        flip(cluster[broker], topic, 5, IN_A_VALUE)

    cluster[1].wait_for_log(f"{topic}-0: offsets 5 to 5 are not served")
    with cluster[1].wire() as wire:
        assert wire.fetch(topic, 5).error_code == Error.KAFKA_STORAGE_ERROR, "2 may have a copy"
        cluster[2].start()
        cluster[1].wait_for_log("no replica has a sound copy of offsets 5 to 5")
        assert wire.fetch(topic, 5).error_code == Error.CORRUPT_MESSAGE
        assert VALUES[6].encode() in wire.fetch(topic, 6).records

    status = cluster.tool("status", check=False)
    assert status.returncode == 1
    assert f"Offsets 5 to 5 of {topic}-0 are damaged on broker 1" in status.stdout
    advice = re.search(r"`zurau (configs .*?)`", status.stdout)[1].split()
    mistyped = cluster.tool(*advice[:-1], advice[-1].replace("@", ":"), check=False)
    assert mistyped.returncode == 1 and "TOPIC-PARTITION@OFFSET" in mistyped.stderr
    cluster.tool(*advice)

    for broker in (1, 2):
        cluster[broker].wait_for_log("(gave up the damaged|repaired) offsets 5 to 5")
    assert consume(cluster, topic) == VALUES[:5] + VALUES[6:]
    cluster.assert_replicas_identical(topic)
    assert "damaged" not in cluster.tool("status", check=False).stdout


def test_a_follower_that_stops_at_the_damage_counts_as_having_no_copy(new_cluster):
    cluster = new_cluster(2, {"zurau.log.check.bytes.per.second": 0}, controller=1)
    topic = filled_topic(cluster, [1, 2])
    cluster[2].stop()
    cluster[2].empty_disks()
    flip(cluster[1], topic, 5, IN_A_VALUE)

    cluster[2].start()

    cluster[1].wait_for_log("no replica has a sound copy of offsets 5 to 5")


def test_committed_records_that_an_unclean_election_cuts_off_are_set_aside(new_cluster):
    cluster = new_cluster(2, {"log.retention.check.interval.ms": 50})
    config = SMALL_SEGMENTS | {"unclean.leader.election.enable": True}
    topic = cluster.create_topic(assignment=[[1, 2]], config=config)
    cluster.write(topic, [b"shared"])
    cluster[2].stop()
    cluster.wait_for_isr(topic, [1])
    for value in VALUES[:12]:
        cluster.write(topic, [value.encode()])
    cluster[1].stop()
    cluster[2].start()
    assert cluster.leader(topic).id == 2
    cluster[1].start()
    cluster.assert_replicas_identical(topic)

    (folder,) = cluster[1].partition_dir(topic).glob("zurau-truncated/*")
    cluster[1].wait_for_log(re.escape(f"set aside offsets 1 to 12 in {folder}"))
    note = f"Broker 1 has set aside {folder} ("
    wait_until(lambda: note in cluster.tool("status", check=False).stdout, "status to list it")
    files = ",".join(map(str, sorted(folder.iterdir())))
    dumped = zurau("dump-log", "--print-data-log", "--files", files).stdout
    assert re.findall(r"payload: (\S+)", dumped) == VALUES[:12]

    entity = ["--entity-type", "topics", "--entity-name", topic]
    cluster.zookeeper_tool("configs", *entity, "--alter", "--add-config", "retention.ms=1")
    wait_until(lambda: not folder.exists(), "retention to remove it")
