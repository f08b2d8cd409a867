"""Starting a broker: what ends the start with one sentence, and what must not end it."""

import os
import socket

import pytest

from harness import SHORT_SESSION, Error, Relay, batch, free_port, wait_until, zurau


@pytest.fixture
def broker(new_cluster):
    return new_cluster(1, start=False)[1]


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def start_once_with_a_record(broker):
    broker.cluster.start()
    topic = broker.cluster.create_topic()
    with broker.wire() as wire:
        assert wire.produce(topic, batch([b"kept"])).error_code == Error.NONE
    broker.stop()
    return topic


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num.partitions", "many"),
        ("log.segment.bytes", "-5"),
        ("broker.id", "5000"),
        ("listeners", "127.0.0.1"),
        ("advertised.listeners", "PLAINTEXT://0.0.0.0:9092"),
        ("inter.broker.listener.name", "ABSENT"),
        ("zookeeper.connect", None),
    ],
)
def test_a_bad_setting_is_named(broker, name, value):
    broker.settings[name] = value
    assert name in broker.fail_to_start()
    assert not broker.log_dir.exists()


def test_an_unknown_setting_gets_a_warning(broker):
    broker.settings["log.retention.hour"] = 1
    broker.start()
    assert "log.retention.hour" in broker.log()


def test_a_missing_settings_file_is_named(tmp_path):
    result = zurau("server", tmp_path / "absent.properties", check=False)
    assert result.returncode == 1
    assert "absent.properties" in result.stderr


def test_an_override_wins_over_the_file(broker):
    broker.start("--override", "broker.id=7")
    assert broker.cluster.registered() == {7}


def test_a_generated_broker_id_is_kept_across_restarts(broker):
    broker.settings["broker.id"] = None
    for _ in range(2):
        broker.start()
        assert broker.cluster.registered() == {1001}
        broker.stop()
        assert broker.cluster.registered() == set()


def test_a_busy_port_is_named(broker):
    with socket.create_server(("127.0.0.1", broker.port)):
        assert str(broker.port) in broker.fail_to_start()


def test_a_log_directory_that_another_broker_uses_is_named(new_cluster):
    cluster = new_cluster(1)
    second = cluster.add_broker({"log.dirs": cluster[1].log_dir})
    assert str(cluster[1].log_dir) in second.fail_to_start()


def test_another_brokers_data_directory_is_refused(broker):
    start_once_with_a_record(broker)
    broker.settings["broker.id"] = 42
    sentence = broker.fail_to_start()
    assert "42" in sentence
    assert str(broker.log_dir) in sentence


def test_a_duplicate_broker_id_is_named_and_the_first_broker_left_alone(new_cluster):
    cluster = new_cluster(1)
    registration = cluster.znode("/brokers/ids/1")
    twin = cluster.add_broker({"broker.id": 1, "zookeeper.session.timeout.ms": 2000})
    assert "broker.id" in twin.fail_to_start()
    assert cluster.znode("/brokers/ids/1") == registration


def test_a_broker_restarted_within_its_old_session_waits_for_it_to_end(broker):
    broker.settings |= SHORT_SESSION
    broker.start()
    old_session = broker.cluster.zk.exists("/brokers/ids/1").ephemeralOwner
    broker.kill()
    broker.start()
    assert broker.cluster.zk.exists("/brokers/ids/1").ephemeralOwner != old_session


def test_a_broker_that_loses_its_session_while_it_starts_tries_again(broker):
    cluster = broker.cluster
    with Relay(cluster.zookeeper.port) as relay:
        broker.settings |= SHORT_SESSION | {
            "zookeeper.connect": relay.address + cluster.chroot,
            "zookeeper.connection.timeout.ms": 60000,
        }

        def cut_at_the_registration(piece):
            if b"listener_security_protocol_map" in piece:
                relay.edit = lambda piece: piece
                relay.cut()
            return piece

        relay.edit = cut_at_the_registration
        broker.launch()
        broker.wait_for_log("ended during the start, so this broker starts again")
        relay.heal()

        broker.wait_until_serving()
        assert cluster.registered() == {1}
        broker.stop()


def test_another_clusters_data_is_refused_naming_both_ids_and_is_not_touched(broker, new_cluster):
    topic = start_once_with_a_record(broker)
    before = contents(broker.log_dir)
    other = new_cluster(1)
    broker.settings["zookeeper.connect"] = other.zookeeper_connect

    sentence = broker.fail_to_start()

    assert broker.cluster.znode("/cluster/id")["id"] in sentence
    assert other.znode("/cluster/id")["id"] in sentence
    assert all(way in sentence for way in ("zookeeper.connect", "restore", "empty log.dirs"))
    assert contents(broker.log_dir) == before
    broker.settings["zookeeper.connect"] = broker.cluster.zookeeper_connect
    broker.start()
    assert broker.cluster.values(topic) == [b"kept"]


def test_a_zookeeper_that_lost_its_data_costs_the_broker_none_of_its_own(broker):
    start_once_with_a_record(broker)
    before, cluster_id = contents(broker.log_dir), broker.cluster.znode("/cluster/id")["id"]
    broker.settings["zookeeper.connect"] = broker.cluster.zookeeper_connect + "-empty"
    assert cluster_id in broker.fail_to_start()
    assert contents(broker.log_dir) == before


def test_an_unreachable_zookeeper_is_named(broker):
    nobody = f"127.0.0.1:{free_port()}"
    broker.settings |= {"zookeeper.connect": nobody, "zookeeper.connection.timeout.ms": 500}
    assert nobody in broker.fail_to_start()


def test_a_broker_says_that_it_waits_for_a_zookeeper_that_starts_later(broker):
    with Relay(broker.cluster.zookeeper.port) as late:
        late.cut()
        broker.settings["zookeeper.connect"] = late.address + broker.cluster.chroot
        broker.launch()
        broker.wait_for_log(f"(?i)waiting.*{late.address}")
        late.heal()
        broker.wait_until_serving()


def test_a_broker_that_waits_for_zookeeper_can_be_stopped(broker):
    broker.settings["zookeeper.connect"] = f"127.0.0.1:{free_port()}"
    broker.launch()
    broker.wait_for_log("(?i)waiting")
    broker.stop()


def test_a_broker_stops_while_zookeeper_is_down(broker):
    with Relay(broker.cluster.zookeeper.port) as relay:
        broker.settings["zookeeper.connect"] = relay.address + broker.cluster.chroot
        broker.settings |= SHORT_SESSION
        start_once_with_a_record(broker)
        broker.start()
        relay.cut()
        broker.stop()
    assert (broker.log_dir / ".kafka_cleanshutdown").exists()


def test_one_dead_zookeeper_address_does_not_spoil_the_list(broker):
    broker.settings["zookeeper.connect"] = (
        f"127.0.0.1:{free_port()},{broker.cluster.zookeeper_connect}"
    )
    broker.start()
    assert broker.cluster.registered() == {1}


def test_a_stray_folder_in_a_log_directory_is_mentioned_once_and_left_alone(broker):
    stray = broker.log_dir / "lost+found" / "#1234"
    stray.parent.mkdir(parents=True)
    stray.write_text("rescued")
    start_once_with_a_record(broker)
    assert broker.log().count("lost+found") == 1
    assert stray.read_text() == "rescued"


def test_a_file_that_may_not_be_opened_is_named_with_the_cause(broker):
    topic = start_once_with_a_record(broker)
    folder = broker.partition_dir(topic)
    folder.chmod(0)
    # Root obeys permissions only without the capabilities that override them.
    as_anyone = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"]
    broker.launch(wrapper=as_anyone if os.geteuid() == 0 else [])
    code = broker.wait()
    folder.chmod(0o755)
    sentence = broker.log().splitlines()[-1]
    assert code == 1
    assert str(folder) in sentence
    assert "permission denied" in sentence.lower()


def test_too_few_brokers_for_the_offsets_topic_name_the_setting(new_cluster):
    broker = new_cluster(1, {"offsets.topic.replication.factor": 3})[1]
    with broker.wire() as wire:
        answer = wire.call("FindCoordinator", 2, key="group")
    assert answer.error_code == Error.COORDINATOR_NOT_AVAILABLE
    wait_until(lambda: "offsets.topic.replication.factor" in broker.log())
