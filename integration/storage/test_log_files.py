"""Who may read a broker's files, and that every one of them is synced."""

import shutil
import stat

import pytest
from test_log_disks import small_disk  # noqa: F401
from test_surroundings import Surroundings, library  # noqa: F401

MANY = 300
"""More partitions than a flush syncs one by one."""


@pytest.mark.parametrize(
    ("given", "folders", "files"),
    [(None, 0o700, 0o600), (0o700, 0o700, 0o600), (0o750, 0o750, 0o640), (0o777, 0o775, 0o664)],
)
def test_data_is_no_more_readable_than_its_log_directory(new_cluster, given, folders, files):
    cluster = new_cluster(1, start=False)
    broker = cluster[1]
    if given:
        broker.log_dir.mkdir()
        broker.log_dir.chmod(given)
    broker.launch(wrapper=["sh", "-c", 'umask 0; exec "$@"', "sh"])
    broker.wait_until_serving()
    cluster.write(cluster.create_topic(), [b"secret"])
    broker.stop()

    assert stat.S_IMODE(broker.log_dir.stat().st_mode) == (given or 0o700)
    found = {each: stat.S_IMODE(each.stat().st_mode) for each in broker.log_dir.rglob("*")}
    # The copy of ZooKeeper's data holds credentials.
    assert found.pop(broker.log_dir / "zurau-zookeeper-copy", 0o600) == 0o600
    modes = {(each.is_dir(), mode) for each, mode in found.items()}
    assert modes == {(True, folders), (False, files)}


def write_to_each_and_stop(cluster, topic):
    for partition in range(MANY):
        cluster.write(topic, [b"v"], partition)
    cluster[1].stop()


@pytest.fixture
def idle_flusher(new_cluster):
    return new_cluster(1, {"zurau.flush.dirty.expire.ms": 3_600_000}, start=False)


def test_a_partition_that_links_to_another_file_system_is_synced(
    idle_flusher,
    small_disk,  # noqa: F811
    library,  # noqa: F811
):
    cluster, broker = idle_flusher, idle_flusher[1]
    broker.start()
    topic = cluster.create_topic(partitions=MANY)
    broker.stop()
    folder = broker.partition_dir(topic)
    folder.symlink_to(shutil.move(folder, small_disk))

    surroundings = Surroundings(broker.directory, library)
    surroundings.start(broker)
    write_to_each_and_stop(cluster, topic)
    assert surroundings.syncs_of(f"{small_disk}/{topic}-0/{0:020}.log") == 1


def test_each_file_is_synced_where_syncfs_reports_no_errors(idle_flusher, library):  # noqa: F811
    cluster, broker = idle_flusher, idle_flusher[1]
    surroundings = Surroundings(broker.directory, library)
    surroundings.wrapper += ["setarch", "--uname-2.6"]
    surroundings.start(broker)
    write_to_each_and_stop(cluster, cluster.create_topic(partitions=MANY))
    assert surroundings.syncs_of(f"/{0:020}.log") == MANY
