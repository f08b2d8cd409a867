"""Several log directories: DescribeLogDirs and AlterReplicaLogDirs."""

import shutil

import pytest

from harness import Error, Load, batch, wait_until


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    cluster = new_module_cluster(2, start=False)
    for broker in cluster.brokers.values():
        broker.settings["log.dirs"] = f"{broker.directory}/left,{broker.directory}/right"
    cluster.start()
    return cluster


def describe(broker, topic=None, version=1):
    """Each replica's directory, size, lag and whether it is a copy in the making."""
    topics = topic and [{"topic": topic, "partitions": [0]}]
    with broker.wire() as wire:
        results = wire.call("DescribeLogDirs", version, topics=topics).results
    assert {(each.log_dir, each.error_code) for each in results} == {
        (str(each), Error.NONE) for each in broker.log_dirs
    }
    return [
        (result.log_dir, named.name, each.partition_size, each.offset_lag, each.is_future_key)
        for result in results
        for named in result.topics
        for each in named.partitions
    ]


def move(broker, topic, directory, version=1):
    dirs = [{"path": str(directory), "topics": [{"name": topic, "partitions": [0]}]}]
    with broker.wire() as wire:
        answer = wire.call("AlterReplicaLogDirs", version, dirs=dirs)
    return answer.results[0].partitions[0].error_code


@pytest.mark.parametrize("version", range(5))
def test_replicas_are_spread_and_described_with_their_sizes(cluster, version):
    broker, records = cluster[1], batch([b"a" * 100])
    topic = cluster.create_topic(assignment=[[1]] * 4)
    with broker.wire() as wire:
        wire.produce(topic, records)
    place = str(broker.partition_dir(topic).parent)
    assert describe(broker, topic, version) == [(place, topic, len(records), 0, False)]
    places = [each[0] for each in describe(broker, None, version) if each[1] == topic]
    assert sorted(places) == sorted(str(each) for each in broker.log_dirs * 2)


def test_each_directory_tells_the_space_on_its_disk(cluster):
    with cluster[1].wire() as wire:
        answer = wire.call("DescribeLogDirs", 4, topics=[])
    assert (answer.error_code, len(answer.results)) == (Error.NONE, 2)
    for result in answer.results:
        disk = shutil.disk_usage(result.log_dir)
        assert result.total_bytes == disk.total > result.usable_bytes
        assert result.usable_bytes == pytest.approx(disk.free, rel=0.2)


@pytest.mark.parametrize(
    ("version", "mover"), [(0, 1), (1, 2), (2, 1)], ids=["leader", "follower", "flexible"]
)
def test_a_replica_moves_between_directories_under_load(cluster, version, mover):
    broker = cluster[mover]
    topic = cluster.create_topic(assignment=[[1, 2]], config={"segment.bytes": 2000})
    with Load(cluster.bootstrap, topic) as load:
        load.wait_for_progress(200)
        source = broker.partition_dir(topic)
        (target,) = set(broker.log_dirs) - {source.parent}
        assert move(broker, topic, target, version) == Error.NONE
        wait_until(lambda: [each[0] for each in describe(broker, topic)] == [str(target)])
        load.wait_for_progress()
    assert not source.exists()
    load.assert_nothing_lost()
    cluster.assert_replicas_identical(topic)


def test_a_move_to_an_unknown_directory_is_refused(cluster):
    topic = cluster.create_topic(assignment=[[1]])
    elsewhere = cluster[1].directory / "elsewhere"
    assert move(cluster[1], topic, elsewhere) == Error.LOG_DIR_NOT_FOUND
    assert not elsewhere.exists()


def test_a_move_asked_before_the_replica_exists_chooses_its_directory(cluster):
    broker = cluster[1]
    for name in ("early-1", "early-2", "early-3"):
        assert move(broker, name, broker.log_dirs[1]) == Error.REPLICA_NOT_AVAILABLE
        cluster.create_topic(name, assignment=[[1]])
        assert broker.partition_dir(name).parent == broker.log_dirs[1]
