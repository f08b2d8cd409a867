"""ZooKeeper comes back from an older backup, or empty, or lacks a topic that a broker holds."""

import json
import shutil

import pytest
from zookeeper_steps import (
    back_up,
    look_afresh,
    move,
    recover,
    replace_data,
    strays,
    wait_until_copied,
)

from harness import SHORT_SESSION, Error, wait_until
from harness.access import Acl, guarded_cluster, logged_in, set_acls

RECORDS = [b"%d" % number for number in range(1000)]
ROLLED_BACK = "has gone back to a state"


def stored(folder):
    return b"".join(segment.read_bytes() for segment in sorted(folder.glob("*.log")))


def status(cluster):
    return cluster.zookeeper_tool("status", check=False)


def test_a_partition_that_moved_after_the_backup_keeps_its_only_copy(
    new_cluster, private_zookeeper
):
    cluster = new_cluster(2, SHORT_SESSION, zookeeper=private_zookeeper)
    topic = cluster.create_topic(assignment=[[1]])
    backup = back_up(private_zookeeper)
    cluster.write(topic, RECORDS)
    move(cluster, topic, [2])
    wait_until(lambda: not cluster[1].partition_dir(topic).exists(), "broker 1 to delete its log")
    only_copy = cluster[2].stored_bytes(topic)

    replace_data(private_zookeeper, backup)
    look_afresh(cluster)

    for broker in cluster.running():
        broker.wait_for_log(ROLLED_BACK)
    assert cluster[2].stored_bytes(topic) == only_copy
    wait_until(lambda: status(cluster).stdout.count(ROLLED_BACK) == 2, "status to say so")
    through_brokers = cluster.tool("status", check=False)
    assert through_brokers.returncode == 1
    assert "--accept-rollback" in through_brokers.stdout + through_brokers.stderr

    recover(cluster, "--accept-rollback")

    (stray,) = strays(cluster[2], topic)
    assert stored(stray) == only_copy
    assert cluster.state(topic).leader_epoch > 1000 and cluster.controller_epoch() > 1000
    report = status(cluster)
    assert str(stray) in report.stdout and ROLLED_BACK not in report.stdout

    # The way back that the manual gives.
    cluster[1].stop()
    shutil.rmtree(cluster[1].partition_dir(topic))
    stray.rename(cluster[1].partition_dir(topic))
    cluster[1].start()
    assert cluster.values(topic) == RECORDS
    assert "stray" not in status(cluster).stdout


def test_the_latest_data_ends_the_refusal_without_a_restart(new_cluster, private_zookeeper):
    cluster = new_cluster(1, SHORT_SESSION, zookeeper=private_zookeeper)
    old = back_up(private_zookeeper)
    topic = wait_until(lambda: cluster.registered() and cluster.create_topic())
    cluster.write(topic, RECORDS)
    private_zookeeper.kill()
    latest = shutil.copytree(private_zookeeper.data_dir, old.with_name("latest"))
    replace_data(private_zookeeper, old)
    cluster[1].wait_for_log(ROLLED_BACK)

    replace_data(private_zookeeper, latest)
    look_afresh(cluster)

    wait_until(lambda: status(cluster).returncode == 0, "the cluster to be healthy")
    assert cluster.values(topic) == RECORDS


def test_a_stopped_broker_remembers_though_the_zxid_has_passed_it(new_cluster, private_zookeeper):
    cluster = new_cluster(1, SHORT_SESSION, zookeeper=private_zookeeper)
    backup = back_up(private_zookeeper)
    topic = cluster.create_topic()
    cluster.write(topic, RECORDS)
    cluster[1].stop()
    seen = cluster.zk.set("/brokers", b"").mzxid
    replace_data(private_zookeeper, backup)
    look_afresh(cluster)
    while cluster.zk.set("/brokers", b"").mzxid <= seen:
        pass

    assert ROLLED_BACK in cluster[1].fail_to_start()
    assert ROLLED_BACK in status(cluster).stdout

    # A topic of the same name is made while the broker is down.
    cluster.zk.create(f"/brokers/topics/{topic}", b'{"version":1,"partitions":{"0":[1]}}')
    recover(cluster, "--accept-rollback")
    assert cluster.values(topic) == []
    assert len(strays(cluster[1], topic)) == 1

    # One acceptance does not cover the next rollback.
    accepted = back_up(private_zookeeper)
    lost = cluster.create_topic()
    cluster.write(lost, RECORDS)
    wait_until_copied(cluster[1], f"/brokers/topics/{lost}")
    cluster[1].stop()
    replace_data(private_zookeeper, accepted)
    look_afresh(cluster)
    assert ROLLED_BACK in cluster[1].fail_to_start()

    # The broker's copy undoes this one.
    wait_until(lambda: not cluster.registered(), "the backup's session to expire")
    recover(cluster, "--restore", cluster[1].log_dir)
    assert cluster.values(lost) == RECORDS and len(strays(cluster[1])) == 1


def test_a_broker_that_noticed_no_rollback_restarts_with_the_others(new_cluster):
    cluster = new_cluster(1)
    topic = cluster.create_topic()
    cluster.write(topic, RECORDS)
    report = {"cluster_id": cluster.znode("/cluster/id")["id"], "message": "", "recoveries": 0}
    cluster.zk.create("/zurau/mismatches/2", json.dumps(report).encode(), makepath=True)

    recover(cluster, "--accept-rollback")

    assert cluster.values(topic) == RECORDS
    assert int(cluster.znode("/latest_producer_id_block")["block_end"]) > 10**9


def test_a_topic_that_the_backup_lacks_does_not_enter_a_new_one(new_cluster, private_zookeeper):
    cluster = new_cluster(1, SHORT_SESSION, zookeeper=private_zookeeper)
    backup = back_up(private_zookeeper)
    topic = cluster.create_topic()
    cluster.write(topic, RECORDS[:100])
    old = cluster[1].stored_bytes(topic)
    replace_data(private_zookeeper, backup)
    look_afresh(cluster)
    wait_until(lambda: ROLLED_BACK in status(cluster).stdout, "status to say so")
    recover(cluster, "--accept-rollback")

    cluster.create_topic(topic)

    assert cluster.values(topic) == []
    assert [stored(stray) for stray in strays(cluster[1], topic)] == [old]


def test_a_note_written_after_a_rollback_deletes_no_later_log(new_cluster, private_zookeeper):
    cluster = new_cluster(1, SHORT_SESSION, zookeeper=private_zookeeper)
    backup = back_up(private_zookeeper)
    topic = cluster.create_topic()
    cluster.write(topic, RECORDS)
    only_copy = cluster[1].stored_bytes(topic)
    cluster[1].stop()
    replace_data(private_zookeeper, backup)
    look_afresh(cluster)
    assert ROLLED_BACK in cluster[1].fail_to_start()
    cluster.zookeeper_tool("metadata", "--accept-rollback")
    # A controller that has started meanwhile writes this for the backup's topic of that name.
    cluster.zk.create(f"/zurau/orphans/1/{topic}-0", b"stopped", makepath=True)

    cluster.start()

    assert [stored(stray) for stray in strays(cluster[1], topic)] == [only_copy]


@pytest.mark.parametrize("is_empty", [True, False], ids=["empty", "backup"])
def test_acls_and_credentials_outlive_their_znodes(new_cluster, private_zookeeper, is_empty):
    settings = SHORT_SESSION | {"allow.everyone.if.no.acl.found": True}
    on_private = lambda *args, **more: new_cluster(*args, zookeeper=private_zookeeper, **more)  # noqa: E731
    cluster = guarded_cluster(on_private, 1, **settings)
    cluster.start()
    topic = cluster.create_topic()
    backup = None if is_empty else back_up(private_zookeeper)
    set_acls(cluster[1], Acl("Read", "Topic", topic, user="bob"))

    replace_data(private_zookeeper, backup)
    look_afresh(cluster)

    said = "holds no cluster" if is_empty else ROLLED_BACK
    cluster[1].wait_for_log(said)
    wait_until(lambda: said in status(cluster).stdout, "status to say so")
    with logged_in(cluster[1], "alice") as alice, logged_in(cluster[1], "bob") as bob:
        assert alice.fetch(topic, 0).error_code == Error.TOPIC_AUTHORIZATION_FAILED
        assert bob.fetch(topic, 0).error_code == Error.NONE
    wait_until(lambda: not cluster.zk.exists("/brokers/ids/1"), "the broker to stay away")


def test_a_rollback_that_no_broker_has_met_cannot_be_accepted(cluster):
    refused = cluster.zookeeper_tool("metadata", "--accept-rollback", check=False)
    assert refused.returncode == 1 and "No broker has found" in refused.stderr
    assert not cluster.zk.exists("/zurau/rollback_accepted")


@pytest.mark.parametrize("when", ["running", "stopped", "at once"])
def test_a_topic_removed_by_hand_is_set_aside(new_cluster, when):
    cluster = new_cluster(1)
    topic, path = cluster.create_topic("orders"), "/brokers/topics/orders"
    cluster.write(topic, RECORDS)
    old = cluster[1].stored_bytes(topic)
    if when == "stopped":
        cluster[1].stop()

    change = cluster.zk.transaction()
    for znode in ["/partitions/0/state", "/partitions/0", "/partitions", ""]:
        change.delete(path + znode)
    if when == "running":
        change.commit()
        wait_until(lambda: strays(cluster[1], topic), "the log to be set aside")
        change = cluster.zk.transaction()
    change.create(path, b'{"version":1,"partitions":{"0":[1]}}')
    change.commit()
    cluster.start()

    wait_until(lambda: strays(cluster[1], topic), "the log to be set aside")
    assert cluster.values(topic) == []
    cluster[1].restart()
    assert [stored(stray) for stray in strays(cluster[1], topic)] == [old]
    assert str(strays(cluster[1], topic)[0]) in cluster.tool("status").stdout


def test_a_log_moved_between_directories_still_knows_its_topic(new_cluster):
    cluster = new_cluster(1, start=False)
    broker = cluster[1]
    broker.settings["log.dirs"] = f"{broker.log_dir},{broker.directory / 'second'}"
    cluster.start()
    topic = cluster.create_topic()
    cluster.write(topic, RECORDS)
    (other,) = set(broker.log_dirs) - {broker.partition_dir(topic).parent}
    with broker.wire() as wire:
        topics = [{"name": topic, "partitions": [0]}]
        wire.call("AlterReplicaLogDirs", 1, dirs=[{"path": str(other), "topics": topics}])
    wait_until(lambda: (other / f"{topic}-0").exists(), "the log to move")
    broker.stop()

    cluster.zk.delete(f"/brokers/topics/{topic}", recursive=True)
    cluster.zk.create(f"/brokers/topics/{topic}", b'{"version":1,"partitions":{"0":[1]}}')
    broker.start()

    assert cluster.values(topic) == []


def test_znodes_copied_to_another_ensemble_keep_their_logs(new_cluster):
    cluster = new_cluster(1)
    topic = cluster.create_topic()
    cluster.write(topic, RECORDS)
    cluster[1].stop()
    root = cluster.zookeeper.client()

    def copy(path):
        root.create(f"{cluster.chroot}-copy{path}", cluster.zk.get(path or "/")[0] or b"")
        for name in cluster.zk.get_children(path or "/"):
            copy(f"{path}/{name}")

    copy("")
    root.stop()
    root.close()
    cluster.chroot += "-copy"
    cluster[1].settings["zookeeper.connect"] += "-copy"
    look_afresh(cluster)
    cluster[1].start()

    assert cluster.values(topic) == RECORDS
