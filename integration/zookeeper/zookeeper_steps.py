"""What the tests of this folder do to ZooKeeper and to its clusters."""

import json
import shutil
import uuid
from pathlib import Path

from harness import Broker, Cluster, ZooKeeper, wait_until


def move(cluster: Cluster, topic: str, replicas: list[int]) -> None:
    plan = {"version": 1, "partitions": [{"topic": topic, "partition": 0, "replicas": replicas}]}
    cluster.zk.create("/admin/reassign_partitions", json.dumps(plan).encode())
    wait_until(lambda: not cluster.zk.exists("/admin/reassign_partitions"), "the move to end")


def back_up(zookeeper: ZooKeeper) -> Path:
    backup = zookeeper.data_dir.with_name(uuid.uuid4().hex)
    zookeeper.freeze()
    shutil.copytree(zookeeper.data_dir, backup)
    zookeeper.thaw()
    return backup


def replace_data(zookeeper: ZooKeeper, backup: Path | None) -> None:
    zookeeper.kill()
    shutil.rmtree(zookeeper.data_dir)
    if backup:
        shutil.copytree(backup, zookeeper.data_dir)
    zookeeper.start()


def look_afresh(cluster: Cluster) -> None:
    """The test's own client has seen later zxids, and so would be refused for ever."""
    cluster.zk.stop()
    cluster.zk.close()
    cluster.zk = cluster.zookeeper.client(cluster.chroot)


def recover(cluster: Cluster, *arguments: object) -> str:
    """Runs `zurau metadata`, waits for the running brokers to restart, and starts the others."""

    def starts() -> list[int]:
        return [broker.log().count("serving as broker") for broker in running]

    running = cluster.running()
    expected = [count + 1 for count in starts()]
    printed = cluster.zookeeper_tool("metadata", *arguments).stdout
    wait_until(lambda: starts() == expected, "the brokers to restart by themselves")
    cluster.start()
    return printed


def copy_file(broker: Broker) -> Path:
    return broker.log_dir / "zurau-zookeeper-copy"


def copied(broker: Broker) -> dict[str, dict[str, object]]:
    """The znodes in a broker's copy, by path."""
    file, znodes = copy_file(broker), {}
    for line in file.read_text().split("\n")[1:-1] if file.exists() else []:
        znodes.update(json.loads(line.split(" ", 1)[1])["znodes"])
    return {path: znode for path, znode in znodes.items() if znode}


def wait_until_copied(broker: Broker, *paths: str) -> None:
    wait_until(lambda: copied(broker).keys() >= set(paths), f"{broker} to copy {paths}")


def strays(broker: Broker, topic: str = "*") -> list[Path]:
    return sorted(broker.log_dir.glob(f"{topic}~stray*"))
