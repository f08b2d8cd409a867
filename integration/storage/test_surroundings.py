"""A disk that is slow to sync, and names that move. `surroundings.c` makes both."""

import contextlib
import socket
from pathlib import Path

import pytest

from harness import PATIENCE, Error, batch, records_in, run, wait_until


class Surroundings:
    def __init__(self, folder, library):
        self.folder = folder
        self.wrapper = ["env", f"LD_PRELOAD={library}", f"SURROUNDINGS={folder}"]
        (folder / "syncs").touch()

    def start(self, broker):
        broker.launch(wrapper=self.wrapper)
        broker.wait_until_serving()

    def syncs_of(self, name):
        return sum(name in path for path in (self.folder / "syncs").read_text().splitlines())

    def resolve(self, name, address):
        (self.folder / "new").symlink_to(address)
        (self.folder / "new").replace(self.folder / name)

    @contextlib.contextmanager
    def moving(self, name, port):
        """The name first leads to a listener that is dialled and goes, and then to 127.0.0.1."""
        with socket.create_server(("127.0.0.2", port)) as old:
            self.resolve(name, "127.0.0.2")
            yield
            old.settimeout(PATIENCE)
            old.accept()[0].close()
        self.resolve(name, "127.0.0.1")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("library") / "surroundings.so"
    run("cc", "-shared", "-fPIC", "-o", built, Path(__file__).with_name("surroundings.c"), "-ldl")
    return built


@pytest.fixture
def surroundings(tmp_path, library):
    return Surroundings(tmp_path, library)


def test_a_sync_that_hangs_holds_up_no_produce_and_no_fetch(new_cluster, surroundings):
    cluster = new_cluster(1, start=False)
    surroundings.start(cluster[1])
    topic = cluster.create_topic(config={"flush.ms": 1})
    earlier = surroundings.syncs_of(f"{topic}-0/")
    (surroundings.folder / "stall").touch()
    with cluster[1].wire() as wire:
        wire.produce(topic, batch([b"before"]))
        wait_until(lambda: surroundings.syncs_of(f"{topic}-0/") > earlier, "the sync to begin")

        assert wire.produce(topic, batch([b"during"])).error_code == Error.NONE
        read = records_in(wire.fetch(topic).records)
        assert [record.value for record in read] == [b"before", b"during"]


def test_a_new_follower_that_syncs_holds_up_no_request(new_cluster, surroundings):
    cluster = new_cluster(3, controller=3)
    cluster[2].stop()
    topic = cluster.create_topic(assignment=[[1, 2]])
    cluster.write(topic, [b"first", b"second"])
    # An empty log that starts inside the leader's batch has to start over at that batch.
    cluster[2].partition_dir(topic).mkdir()
    (cluster[2].partition_dir(topic) / f"{1:020}.log").touch()
    cluster[1].freeze()
    surroundings.start(cluster[2])
    cluster[2].wait_for_log("following broker 1")
    (surroundings.folder / "stall").touch()
    earlier = surroundings.syncs_of("offset-checkpoint")
    cluster[1].thaw()
    wait_until(
        lambda: surroundings.syncs_of("offset-checkpoint") > earlier,
        "the follower's sync to begin",
    )

    with cluster[2].wire() as wire:
        assert wire.fetch(topic).error_code == Error.NONE

    (surroundings.folder / "stall").unlink()
    cluster.assert_replicas_identical(topic)


def test_a_deletion_writes_the_checkpoints_once_and_not_for_each_partition(
    new_cluster, surroundings
):
    cluster = new_cluster(1, start=False)
    surroundings.start(cluster[1])
    topic = cluster.create_topic(assignment=[[1]] * 100)
    checkpoint = cluster[1].log_dir / "recovery-point-offset-checkpoint"
    wait_until(lambda: checkpoint.exists() and topic in checkpoint.read_text(), "a checkpoint")
    earlier = surroundings.syncs_of("recovery-point")
    with cluster[1].wire() as wire:
        wire.call("DeleteTopics", 3, topic_names=[topic], timeout_ms=60_000)
    wait_until(lambda: not cluster.zk.exists(f"/brokers/topics/{topic}"), "the deletion to end")
    wait_until(lambda: topic not in checkpoint.read_text(), "a checkpoint without the topic")
    # The periodic checkpoint may fall in between.
    assert 1 <= surroundings.syncs_of("recovery-point") - earlier <= 3


def test_zookeeper_is_found_at_its_new_address_beside_a_name_that_has_none(
    new_cluster, zookeeper, surroundings
):
    cluster = new_cluster(1, {"zookeeper.connection.timeout.ms": 600_000}, start=False)
    hosts = f"gone.test:{zookeeper.port},zookeeper.test:{zookeeper.port}"
    cluster[1].settings["zookeeper.connect"] = hosts + cluster.chroot
    with surroundings.moving("zookeeper.test", zookeeper.port):
        cluster[1].launch(wrapper=surroundings.wrapper)
    cluster[1].wait_until_serving()
    assert cluster.registered() == {1}


def test_a_peer_is_found_at_its_new_address(new_cluster, surroundings, library, tmp_path_factory):
    # The peer itself knows its new address from the start, or it would not register.
    own = Surroundings(tmp_path_factory.mktemp("own"), library)
    own.resolve("peer.test", "127.0.0.1")
    cluster = new_cluster(2, start=False)
    cluster[2].settings["advertised.listeners"] = f"PLAINTEXT://peer.test:{cluster[2].port}"
    surroundings.start(cluster[1])
    cluster.controller()
    with surroundings.moving("peer.test", cluster[2].port):
        cluster[2].launch(wrapper=own.wrapper)
    cluster[2].wait_until_serving()
    topic = cluster.create_topic(assignment=[[2, 1]], config={"min.insync.replicas": 2})
    with cluster[2].wire() as wire:
        assert wire.produce(topic, batch([b"copied"])).error_code == Error.NONE
