"""ZooKeeper's data is rebuilt from the brokers' copies, or from an export."""

import functools
import json
import stat

from zookeeper_steps import (
    copied,
    copy_file,
    look_afresh,
    recover,
    replace_data,
    strays,
    wait_until_copied,
)

from harness import SHORT_SESSION, Error, Load, Relay, wait_until, zurau
from harness.access import Acl, guarded_cluster, logged_in, login_address, set_acls
from harness.coordinators import Group

RECORDS = [b"%d" % number for number in range(100)]
SCRAM = "org.apache.kafka.common.security.scram.ScramLoginModule required"


def znodes(cluster, path=""):
    """Each znode's data, and when it was written."""
    data, written = cluster.zk.get(path or "/")
    found = {path: (data, written.mzxid)}
    for name in cluster.zk.get_children(path or "/"):
        found |= znodes(cluster, f"{path}/{name}")
    return found


def refusal(cluster, *paths):
    before = znodes(cluster)
    refused = cluster.zookeeper_tool("metadata", "--restore", *paths, check=False)
    assert refused.returncode == 1 and znodes(cluster) == before
    return refused.stderr


def new_producer_id(broker):
    with broker.wire() as wire:
        return wire.call("InitProducerId", 0, transactional_id=None).producer_id


def test_a_running_cluster_outlives_zookeepers_data(new_cluster, private_zookeeper, tmp_path):
    settings = SHORT_SESSION | {
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256",
        "listener.name.sasl_plaintext.scram-sha-256.sasl.jaas.config": f"{SCRAM};",
    }
    on_private = functools.partial(new_cluster, zookeeper=private_zookeeper)
    cluster = guarded_cluster(on_private, 3, **settings)
    cluster.start()
    brokers, group = cluster.running(), Group(cluster)
    topic = cluster.create_topic(partitions=3, config={"retention.ms": 123456789})
    assert group.commit(topic, 7) == Error.NONE
    deleted = cluster.create_topic()
    cluster.tool("topics", "--delete", "--topic", deleted)
    wait_until(lambda: not cluster.zk.exists(f"/brokers/topics/{deleted}"), "the deletion")
    set_acls(cluster[1], Acl("Read", "Topic", topic), Acl("Read", "Group", "revoked"))
    wait_until_copied(cluster[1], "/kafka-acl/Group/revoked")
    old = tmp_path / "old"
    old.write_bytes(copy_file(cluster[1]).read_bytes())
    set_acls(cluster[1], *(Acl("Read", "Topic", topic, user=it) for it in ["bob", "carol"]))
    limit = ["--ip", "192.0.2.1", "--add-config", "connection_creation_rate=5"]
    cluster.tool("configs", "--alter", *limit)
    carol = ["--entity-type", "users", "--entity-name", "carol"]
    cluster.zookeeper_tool(
        "configs", *carol, "--alter", "--add-config", "SCRAM-SHA-256=[password=x]"
    )
    for broker in brokers:
        wait_until_copied(broker, "/config/users/carol")
    # Changes are appended, so the first line is still the one that was written at the start.
    assert copy_file(cluster[1]).read_bytes().startswith(old.read_bytes())
    assert stat.S_IMODE(copy_file(cluster[1]).stat().st_mode) == 0o600
    incarnation = cluster[1].partition_dir(topic) / "zurau-topic-incarnation"
    assignment, created = cluster.assignment(topic), incarnation.read_text()

    with Load(cluster.bootstrap, topic, 3) as load:
        load.wait_for_progress()
        producer_id = max(new_producer_id(broker) for broker in brokers)
        epochs = cluster.controller_epoch(), cluster.state(topic).leader_epoch
        last_change = max(cluster.zk.get_children("/kafka-acl-changes"))

        replace_data(private_zookeeper, None)
        look_afresh(cluster)
        for broker in brokers:
            broker.wait_for_log("holds no cluster.*--restore")
        reports = [f"/zurau/mismatches/{broker.id}" for broker in brokers]
        wait_until(lambda: all(map(cluster.zk.exists, reports)), "the brokers to report")
        outdated = cluster.zookeeper_tool("metadata", "--restore", old, check=False)
        assert "holds a newer copy" in outdated.stderr and not cluster.zk.exists("/brokers")
        recover(cluster, "--restore", old, *(broker.log_dir for broker in brokers))

        load.wait_for_progress(500)
    load.assert_nothing_lost()
    cluster.assert_replicas_identical(topic)
    assert cluster.assignment(topic) == assignment and incarnation.read_text() == created
    assert not any(map(strays, brokers)) and not cluster.zk.exists(f"/brokers/topics/{deleted}")
    assert "retention.ms=123456789" in cluster.tool("topics", "--describe", "--topic", topic).stdout
    assert group.offsets() == {(topic, 0): 7}

    leader = cluster.leader(topic)
    with logged_in(leader, "alice") as alice, logged_in(leader, "bob") as bob:
        assert alice.fetch(topic, 0).error_code == Error.TOPIC_AUTHORIZATION_FAILED
        assert bob.fetch(topic, 0).error_code == Error.NONE
    assert not cluster.zk.exists("/kafka-acl/Group/revoked")
    login = tmp_path / "carol.properties"
    login.write_text(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-256\n"
        f'sasl.jaas.config={SCRAM} username="carol" password="x";'
    )
    as_carol = ["--bootstrap-server", login_address(leader), "--command-config", login]
    assert zurau("topics", *as_carol, "--list").stdout.split() == [topic]

    assert min(new_producer_id(broker) for broker in brokers) > producer_id + 10**9
    assert cluster.controller_epoch() > epochs[0] + 1000
    assert cluster.state(topic).leader_epoch > epochs[1] + 1000
    set_acls(cluster[1], Acl("Read", "Topic", topic))
    assert min(cluster.zk.get_children("/kafka-acl-changes")) > last_change
    assert cluster.znode("/config/ips/192.0.2.1")["config"] == {"connection_creation_rate": "5"}


def test_a_topic_created_during_the_first_copy_keeps_its_settings(new_cluster, zookeeper):
    cluster, names = new_cluster(2, start=False), [f"topic{number}" for number in range(20)]
    cluster[1].start()
    waiting = list(names)

    def create_a_topic_before_each_look(request):
        if waiting and b"/brokers/topics\0" in request:
            name = waiting.pop()
            settings = b'{"version":1,"config":{"retention.ms":"-1"}}'
            cluster.zk.create(f"/config/topics/{name}", settings)
            cluster.zk.create(f"/brokers/topics/{name}", b'{"version":1,"partitions":{"0":[1]}}')
        return request

    with Relay(zookeeper.port) as relay:
        relay.edit = create_a_topic_before_each_look
        cluster[2].settings["zookeeper.connect"] = relay.address + cluster.chroot
        cluster[2].start()
        wait_until(copy_file(cluster[2]).exists, "the first copy")

    first_line = copy_file(cluster[2]).read_text().split("\n")[1]
    first_copy = json.loads(first_line.split(" ", 1)[1])["znodes"]
    topics = [name for name in names if f"/brokers/topics/{name}" in first_copy]
    assert len(topics) > 1
    assert [name for name in topics if f"/config/topics/{name}" not in first_copy] == []


def test_a_restore_deletes_nothing_and_can_be_repeated(new_cluster, tmp_path):
    cluster = new_cluster(1)
    broker, export = cluster[1], tmp_path / "export"
    marked, replaced = cluster.create_topic(), cluster.create_topic()
    for topic in marked, replaced:
        cluster.write(topic, RECORDS)
    cluster.zookeeper_tool("metadata", "--export", export)
    assert stat.S_IMODE(export.stat().st_mode) == 0o600
    wait_until_copied(broker, f"/brokers/topics/{replaced}")
    broker.stop()
    cluster.zk.create(f"/admin/delete_topics/{marked}")
    cluster.zk.create(f"/zurau/orphans/1/{marked}-0", b"stopped", makepath=True)
    cluster.zk.delete(f"/brokers/topics/{replaced}", recursive=True)
    cluster.zk.create(f"/brokers/topics/{replaced}", b'{"version":1,"partitions":{"0":[1]}}')
    generated = cluster.zk.set("/brokers/seqid", b"").version
    assert "newer than the copy" in refusal(cluster, export)
    cluster.zookeeper_tool("metadata", "--export", export)
    epochs = broker.partition_dir(marked) / "leader-epoch-checkpoint"
    epochs.write_text("0\n2\n0 0\n5000000 100\n")

    cluster.zk.create("/brokers/ids/9", ephemeral=True)
    assert "Broker 9 is registered" in refusal(cluster, export)
    cluster.zk.delete("/brokers/ids/9")
    damaged = tmp_path / "damaged"
    damaged.write_text(export.read_text().replace("/brokers/seqid", "/brokers/seqiD"))
    assert "fails its checksum" in refusal(cluster, export, damaged)
    assert "zurau-zookeeper-copy" in refusal(cluster, tmp_path)
    cluster_id = cluster.znode("/cluster/id")["id"]
    cluster.zk.set("/cluster/id", b'{"version":"1","id":"other"}')
    assert "holds cluster other" in refusal(cluster, export)
    cluster.zk.delete("/cluster/id")
    assert "without a cluster id" in refusal(cluster, export)

    # This is what a restore leaves that was interrupted.
    cluster.zk.create("/zurau/restoring", json.dumps(cluster_id).encode())
    cluster.zk.delete("/config", recursive=True)
    assert "--restore" in broker.fail_to_start()
    printed = recover(cluster, "--restore", broker.log_dir, export)

    assert f"from {export}" in printed and f"Topic {marked} was being deleted" in printed
    assert cluster.values(marked) == RECORDS and cluster.state(marked).leader_epoch > 5000000
    # The log is of the earlier topic, though both topics' znodes are gone.
    assert cluster.values(replaced) == [] and len(strays(broker)) == 1
    assert cluster.zk.exists("/brokers/seqid").version > generated

    # The copy of a restored cluster serves as well.
    later = cluster.create_topic()
    wait_until_copied(broker, f"/brokers/topics/{later}")
    cluster.write(later, RECORDS)
    broker.stop()
    assert "newer than the copy" in refusal(cluster, export)
    for name in cluster.zk.get_children("/"):
        cluster.zk.delete(name, recursive=True)
    recover(cluster, "--restore", export, broker.log_dir)
    assert cluster.values(marked) == cluster.values(later) == RECORDS
    assert len(strays(broker)) == 1


def test_an_emptied_disk_is_not_trusted_with_a_restored_topic(new_cluster, private_zookeeper):
    cluster = new_cluster(2, {"controlled.shutdown.enable": False}, zookeeper=private_zookeeper)
    # The topic gets a higher zxid than the new ZooKeeper will reach.
    for write in [cluster.zk.set_async("/", b"") for _ in range(2000)]:
        write.get()
    topic = cluster.create_topic(assignment=[[1, 2]])
    cluster.write(topic, RECORDS)
    wait_until_copied(cluster[2], f"/brokers/topics/{topic}/partitions/0/state")
    cluster[2].stop()
    cluster[1].stop()
    cluster[1].empty_disks()
    replace_data(private_zookeeper, None)
    look_afresh(cluster)
    cluster.zookeeper_tool("metadata", "--restore", cluster[2].log_dir)

    cluster[1].start()
    cluster[1].wait_for_log(f"{topic}-0: refusing to lead")
    cluster[2].start()

    cluster.assert_replicas_identical(topic)
    assert cluster.values(topic) == RECORDS


def test_the_copy_follows_states_and_what_no_notification_announces(new_cluster):
    cluster = new_cluster(2, controller=1)
    topic = cluster.create_topic(assignment=[[2, 1]])
    state, offset = f"/brokers/topics/{topic}/partitions/0/state", "/consumers/old/offsets/t/0"
    wait_until_copied(cluster[1], state)

    cluster.zk.create(offset, b"1", makepath=True)
    wait_until_copied(cluster[1], offset)
    cluster.zk.set(offset, b"2")
    cluster[2].stop()

    def is_current(path):
        return copied(cluster[1])[path]["modified"] == cluster.zk.exists(path).mzxid

    wait_until(lambda: is_current(offset) and is_current(state), "the copy to follow")
    cluster.zk.delete("/consumers/old", recursive=True)
    wait_until(lambda: "/consumers/old" not in copied(cluster[1]), "the copy to forget")
