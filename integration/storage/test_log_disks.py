"""A log directory that fills up, and more files than the process may hold open."""

import subprocess

import pytest

from harness import Error, Load, batch, run, wait_until


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 2 MB."""
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path]
    mounted = subprocess.run(mount, capture_output=True, text=True, check=False)
    if mounted.returncode != 0:
        pytest.skip(f"needs the right to mount a tmpfs: {mounted.stderr.strip()}")
    yield tmp_path
    run("umount", "--lazy", tmp_path)


def test_a_full_directory_goes_offline_alone_and_nothing_acknowledged_is_lost(
    small_disk, new_cluster
):
    cluster = new_cluster(2, start=False)
    broker = cluster[1]
    broker.settings["log.dirs"] = f"{small_disk},{broker.log_dir}"
    cluster.start(controller=2)
    topic = cluster.create_topic(assignment=[[1, 2], [1, 2]])
    full = next(each for each in (0, 1) if broker.partition_dir(topic, each).parent == small_disk)
    healthy, filler = 1 - full, small_disk / "filler"

    with Load(cluster.bootstrap, topic, partitions=2) as load:
        load.wait_for_progress()
        with pytest.raises(OSError, match="No space left"):
            filler.write_bytes(bytes(2 << 20))

        broker.wait_for_log(f"log directory {small_disk} is offline: .*No space left")
        cluster.wait_for_isr(topic, [2], full)
        load.wait_for_progress()
        assert [cluster.leader(topic, each).id for each in (full, healthy)] == [2, 1]
        assert set(cluster.state(topic, healthy).isr) == {1, 2}
        with broker.wire() as wire:
            directories = wire.call("DescribeLogDirs", 1, topics=None).results
            codes = [each.error_code for each in directories]
            assert codes == [Error.KAFKA_STORAGE_ERROR, Error.NONE]
            wait_until(
                lambda: any(
                    each.offline_replicas for each in wire.topic_metadata(topic).partitions
                ),
                "Metadata to name the offline replica",
            )
        assert broker.partition_dir(cluster.create_topic()).parent == broker.log_dir

        filler.unlink()
        broker.restart()
        cluster.wait_for_isr(topic, [1, 2], full)
        load.wait_for_progress()

    load.assert_nothing_lost()
    cluster.assert_replicas_identical(topic)


def test_a_broker_whose_last_directory_fails_ends(small_disk, new_cluster):
    cluster = new_cluster(1, {"log.dirs": small_disk})
    topic = cluster.create_topic()
    run("kcat", "-P", "-b", cluster.bootstrap, "-t", topic, stdin="first\n")
    with pytest.raises(OSError, match="No space left"):
        (small_disk / "filler").write_bytes(bytes(2 << 20))
    with cluster[1].wire() as wire:
        wire.send_produce(topic, batch([bytes(100_000)]))
        assert cluster[1].wait() == 1
    assert "No space left" in cluster[1].log()


def test_more_segments_are_served_than_files_can_be_open(new_cluster):
    cluster = new_cluster(1, start=False)
    broker, partitions = cluster[1], 300
    broker.launch(wrapper=["prlimit", "--nofile=100:100"])
    broker.wait_until_serving()
    topic = cluster.create_topic(partitions=partitions, config={"segment.bytes": 100})

    with broker.wire() as wire:
        for value in (b"old", b"new"):
            for partition in range(partitions):
                assert wire.produce(topic, batch([value]), partition).error_code == Error.NONE
        for partition in range(partitions):
            assert b"old" in wire.fetch(topic, 0, partition).records

    assert sum(each.stat().st_size for each in broker.log_dir.glob("*/*index")) == 12 * partitions
