"""Topic ids through the loss of ZooKeeper's data."""

import pytest
from zookeeper_steps import recover, strays

from harness import wait_until

LEVEL = "inter.broker.protocol.version"


@pytest.mark.parametrize("copy_has_ids", [True, False])
def test_a_restore_keeps_a_topics_logs_and_if_it_can_its_id(new_cluster, tmp_path, copy_has_ids):
    cluster = new_cluster(1, {LEVEL: "3.9" if copy_has_ids else "2.4"})
    broker, topic, copy = cluster[1], cluster.create_topic(), tmp_path / "copy"

    def agreed_id():
        assert cluster.values(topic) == [b"a"] and not strays(broker)
        stored = cluster.znode(f"/brokers/topics/{topic}")["topic_id"]
        # A replica serves before its id is on disk.
        file = broker.partition_dir(topic) / "partition.metadata"
        wait_until(lambda: file.exists() and file.read_text().endswith(stored), f"the id in {file}")
        return stored

    cluster.write(topic, [b"a"])
    cluster.zookeeper_tool("metadata", "--export", copy)
    broker.settings[LEVEL] = "3.9"
    broker.restart()
    before = agreed_id()

    broker.stop()
    for name in cluster.zk.get_children("/"):
        cluster.zk.delete(f"/{name}", recursive=True)
    recover(cluster, "--restore", copy)

    assert (agreed_id() == before) == copy_has_ids
