"""A broker starts on a full disk, and a limit on the size of files does not end it in silence."""

import pytest
from test_log_disks import small_disk  # noqa: F401

from harness import EARLIEST, Error, Record, batch, run, wait_until

VALUE = bytes(10_000)


@pytest.fixture
def cluster(small_disk, new_cluster):  # noqa: F811
    """One broker, whose checks of retention and removals of files are far apart."""
    return new_cluster(1, {"log.dirs": small_disk, "log.segment.delete.delay.ms": 3_600_000})


def fill(disk):
    with pytest.raises(OSError, match="No space left"):
        (disk / "filler").write_bytes(bytes(2 << 20))


def write_until_the_broker_ends(cluster, topic, timestamp=None):
    """Gives the number of acknowledged records."""
    broker, count = cluster[1], 0
    with broker.wire() as wire:
        try:
            while not wire.produce(topic, batch([Record(VALUE, timestamp=timestamp)])).error_code:
                count += 1
        except (OSError, EOFError):
            pass
    assert broker.wait() == 1
    assert "No space left" in broker.log()
    return count


def produce(cluster, topic):
    with cluster.leader(topic).wire() as wire:
        return wire.produce(topic, batch([b"new"])).error_code


@pytest.mark.parametrize("segment_bytes", [100_000, 1 << 30])
def test_retention_frees_the_disk_that_ended_a_broker(cluster, segment_bytes):
    kept = cluster.create_topic()
    cluster.write(kept, [b"kept"])
    topic = cluster.create_topic(config={"segment.bytes": segment_bytes})
    count = write_until_the_broker_ends(cluster, topic, timestamp=1)
    fill(cluster[1].log_dirs[0])

    cluster[1].start()
    cluster[1].wait_for_log("is full(.|\n)*has space again")
    assert produce(cluster, topic) == Error.NONE
    cluster[1].crash()
    cluster[1].start()
    assert [(each.offset, each.value) for each in cluster.read(topic)] == [(count, b"new")]
    assert cluster.values(kept) == [b"kept"]


def test_retention_frees_a_disk_that_allows_no_new_file(cluster):
    """A full XFS allows none. Here the inodes are used up, to the same effect."""
    broker, disk = cluster[1], cluster[1].log_dirs[0]
    topic = cluster.create_topic()
    count = write_until_the_broker_ends(cluster, topic, timestamp=1)
    run("mount", "-o", "remount,nr_inodes=1000", disk)
    with pytest.raises(OSError, match="No space left"):
        for number in range(1000):
            (disk / f"filler-{number}").touch()

    broker.start()
    broker.wait_for_log(f"deleted 1 segments of {topic}-0")
    broker.crash()
    run("mount", "-o", "remount,nr_inodes=2000", disk)
    broker.start()
    assert produce(cluster, topic) == Error.NONE
    assert [(each.offset, each.value) for each in cluster.read(topic)] == [(count, b"new")]


@pytest.mark.parametrize("remedy", ["shorter retention", "topic deletion", "other files removed"])
def test_a_full_disk_is_read_and_refuses_writes_until_it_is_freed(cluster, remedy):
    broker, disk = cluster[1], cluster[1].log_dirs[0]
    (disk / "other").write_bytes(bytes(500_000))
    kept, topic = cluster.create_topic(), cluster.create_topic(config={"segment.bytes": 100_000})
    count = write_until_the_broker_ends(cluster, topic)
    fill(disk)

    for _ in range(2):
        broker.start()
        assert produce(cluster, kept) == Error.KAFKA_STORAGE_ERROR
        assert cluster.values(topic) == [VALUE] * count
        broker.stop()
    broker.start()
    if remedy == "shorter retention":
        entity = ["--entity-type", "topics", "--entity-name", topic]
        cluster.zookeeper_tool("configs", *entity, "--alter", "--add-config", "retention.ms=1")
    elif remedy == "topic deletion":
        cluster.tool("topics", "--delete", "--topic", topic)
    else:
        (disk / "other").unlink()
    wait_until(lambda: produce(cluster, kept) == Error.NONE, "writes to be taken")

    broker.restart()
    assert "after a clean shutdown" in broker.log()
    assert cluster.values(kept) == [b"new"]
    if remedy == "other files removed":
        assert cluster.values(topic) == [VALUE] * count
    if remedy == "shorter retention":
        with cluster.leader(topic).wire() as wire:
            assert wire.list_offset(topic, EARLIEST).offset == count


def test_a_follower_on_a_full_disk_stays_out_of_the_isr(small_disk, new_cluster):  # noqa: F811
    cluster = new_cluster(2, start=False)
    cluster[1].settings["log.dirs"] = small_disk
    cluster.start(controller=2)
    topic = cluster.create_topic(assignment=[[1, 2]])
    cluster.write(topic, [b"old"])
    cluster[1].stop()
    fill(small_disk)

    cluster[1].start()
    cluster[1].wait_for_log(f"{topic}-0: cannot copy from broker 2: .* is full")
    assert cluster.state(topic).isr == [2]
    cluster.write(topic, [b"new"])
    (small_disk / "filler").unlink()
    cluster.assert_replicas_identical(topic)


def test_segments_stay_below_the_limit_on_file_size(new_cluster):
    cluster = new_cluster(1, start=False)
    cluster[1].launch(wrapper=["prlimit", "--fsize=100000"])
    cluster[1].wait_until_serving()
    topic = cluster.create_topic(config={"preallocate": True})
    for _ in range(30):
        cluster.write(topic, [VALUE])
    assert cluster.values(topic) == [VALUE] * 30


def test_a_write_past_the_limit_on_file_size_is_reported(new_cluster):
    cluster = new_cluster(1)
    topic = cluster.create_topic()
    run("prlimit", "--pid", cluster[1].pid, "--fsize=100000")
    with cluster[1].wire() as wire:
        wire.send_produce(topic, batch([bytes(200_000)]))
        assert cluster[1].wait() == 1
    assert f"{topic}-0/{0:020}.log: File too large" in cluster[1].log()
