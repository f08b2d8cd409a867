"""ApiVersions and Metadata, at every version."""

import csv
import struct
import uuid

import pytest

from harness import Error, Wire, free_port, wait_until

API_VERSIONS = 18
DELEGATION_TOKENS = [38, 39, 40, 41]
KRAFT_ONLY = [58, 68, 69]


def ranges(answer):
    return {api.api_key: (api.min_version, api.max_version) for api in answer.api_keys}


@pytest.mark.parametrize("version", range(5))
def test_api_versions_offers_produce_and_find_coordinator_from_v0(cluster, version):
    with cluster[1].wire() as wire:
        software = {"client_software_name": "wire", "client_software_version": "1"}
        answer = wire.call("ApiVersions", version, **software)
    assert answer.error_code == Error.NONE
    offered = ranges(answer)
    assert (offered[0], offered[1], offered[10]) == ((0, 11), (0, 17), (0, 6))


def table(folder):
    with (folder / "api-versions.tsv").open() as file:
        rows = csv.DictReader(file, delimiter="\t")
        return {int(row["key"]): (int(row["min"]), int(row["max"])) for row in rows}


def test_the_served_versions_are_kafka_3_9s(cluster, kafka_fixtures):
    kafka = table(kafka_fixtures.parent / "kafka-3.9")
    for key in [*DELEGATION_TOKENS, *KRAFT_ONLY]:
        del kafka[key]
    with cluster[1].wire() as wire:
        offered = ranges(wire.call("ApiVersions", 0))
    assert offered == kafka


def test_a_too_new_api_versions_is_answered_in_v0_and_the_connection_kept(cluster):
    with cluster[1].wire() as wire:
        wire.send_frame(struct.pack(">hhih", API_VERSIONS, 99, 7, -1) + b"\0\xff\xff not parsed")
        refusal = struct.pack(">ihihhh", 7, Error.UNSUPPORTED_VERSION, 1, API_VERSIONS, 0, 4)
        assert wire.receive_frame() == refusal
        assert wire.call("ApiVersions", 0).error_code == Error.NONE


def test_an_ill_formed_software_name_is_an_invalid_request(cluster):
    with cluster[1].wire() as wire:
        wire.send("ApiVersions", 3, client_software_name="two words", client_software_version="1")
        # kafka-python would read any refusal in the layout of v0.
        assert struct.unpack_from(">ih", wire.receive_frame()) == (1, Error.INVALID_REQUEST)


@pytest.fixture(scope="module")
def topic(cluster):
    return cluster.create_topic(assignment=[[2, 3], [3, 1]])


@pytest.mark.parametrize("version", range(13))
def test_metadata_describes_brokers_and_partitions(cluster, topic, version):
    with cluster[1].wire() as wire:
        answer = wire.call("Metadata", version, topics=[{"name": topic}])
    addresses = {each.node_id: f"{each.host}:{each.port}" for each in answer.brokers}
    assert addresses == {broker.id: broker.address for broker in cluster.running()}
    (described,) = answer.topics
    assert (described.error_code, described.name, described.is_internal) == (0, topic, False)
    assert {
        each.partition_index: (each.error_code, each.leader_id, each.replica_nodes, each.isr_nodes)
        for each in described.partitions
    } == {0: (0, 2, [2, 3], [2, 3]), 1: (0, 3, [3, 1], [3, 1])}
    if version >= 1:
        assert answer.controller_id == cluster.controller_id()
    if version >= 2:
        assert answer.cluster_id == cluster.znode("/cluster/id")["id"]
    if version >= 7:
        assert described.partitions[0].leader_epoch == 0


@pytest.mark.parametrize("version", range(10, 13))
def test_no_topic_has_an_id(cluster, topic, version):
    some_id = uuid.uuid4()
    with cluster[1].wire() as wire:
        by_name = wire.call("Metadata", version, topics=[{"name": topic}]).topics[0]
        by_id = wire.call("Metadata", version, topics=[{"name": None, "topic_id": some_id}])
    refusal = Error.UNKNOWN_TOPIC_ID if version >= 12 else Error.INVALID_REQUEST
    assert by_name.topic_id is None
    assert [(each.topic_id, each.error_code) for each in by_id.topics] == [(some_id, refusal)]


@pytest.mark.parametrize(
    ("version", "topics", "lists_all"), [(0, [], True), (1, [], False), (1, None, True)]
)
def test_an_empty_list_means_all_topics_only_in_v0(cluster, topic, version, topics, lists_all):
    with cluster[1].wire() as wire:
        names = [each.name for each in wire.call("Metadata", version, topics=topics).topics]
    assert topic in names if lists_all else names == []


def test_metadata_creates_a_topic_only_when_allowed(cluster):
    with cluster[2].wire() as wire:
        assert wire.topic_metadata("wanted").error_code == Error.UNKNOWN_TOPIC_OR_PARTITION
        assert cluster.znode("/brokers/topics/wanted") is None
        first = wire.call("Metadata", 9, topics=[{"name": "wanted"}]).topics[0]
        assert first.error_code in (Error.LEADER_NOT_AVAILABLE, Error.NONE)
        assert len(wait_until(lambda: wire.topic_metadata("wanted").partitions)) == 1


@pytest.mark.parametrize("name", ["../escape", "a/b", "..", "", "订单", "x" * 250])
def test_an_illegal_topic_name_creates_nothing(cluster, name):
    before = set(cluster.zk.get_children("/brokers/topics"))
    with cluster[1].wire() as wire:
        answer = wire.call("Metadata", 9, topics=[{"name": name}]).topics[0]
        looking = {"topics": [{"name": name}], "allow_auto_topic_creation": False}
        errors = [wire.call("Metadata", each, **looking).topics[0].error_code for each in (9, 10)]
    assert (answer.name, answer.error_code) == (name, Error.INVALID_TOPIC)
    assert errors == [Error.UNKNOWN_TOPIC_OR_PARTITION, Error.INVALID_TOPIC]
    assert set(cluster.zk.get_children("/brokers/topics")) == before


def test_metadata_names_offline_replicas_and_leaderless_partitions(new_cluster):
    cluster = new_cluster(3, {"auto.create.topics.enable": False})
    topic = cluster.create_topic(assignment=[[2, 3], [1, 2]])
    cluster[2].crash()
    # Killed in the middle of an election, broker 3 could still win it, and for its whole session.
    cluster.controller()
    cluster[3].crash()

    def partitions(version):
        described = wire.call("Metadata", version, topics=[{"name": topic}]).topics[0]
        return sorted(described.partitions, key=lambda each: each.partition_index)

    with cluster[1].wire() as wire:
        wait_until(lambda: partitions(9)[0].leader_id == -1 and partitions(9)[1].isr_nodes == [1])
        offline, shrunk = partitions(9)
        assert offline.error_code == Error.LEADER_NOT_AVAILABLE
        assert (shrunk.error_code, shrunk.replica_nodes) == (Error.NONE, [1, 2])
        assert shrunk.offline_replicas == [2]
        in_v0 = partitions(0)[1]
        assert (in_v0.error_code, in_v0.replica_nodes) == (Error.REPLICA_NOT_AVAILABLE, [1])
        unknown = wire.call("Metadata", 3, topics=[{"name": "other"}]).topics[0]
        assert unknown.error_code == Error.UNKNOWN_TOPIC_OR_PARTITION


def test_each_listener_hands_out_its_own_advertised_address(new_cluster):
    cluster = new_cluster(1, start=False)
    broker, outside = cluster[1], free_port()
    broker.settings |= {
        "listeners": f"INSIDE://{broker.address},OUTSIDE://127.0.0.1:{outside}",
        "advertised.listeners": f"INSIDE://{broker.address},OUTSIDE://localhost:{outside}",
        "listener.security.protocol.map": "INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT",
        "inter.broker.listener.name": "INSIDE",
        "broker.rack": "east",
    }
    cluster.start()
    for port, host in [(broker.port, "127.0.0.1"), (outside, "localhost")]:
        with Wire(port) as wire:
            (told,) = wire.call("Metadata", 9, topics=[]).brokers
        assert (told.host, told.port, told.rack) == (host, port, "east")


def test_a_broker_names_nothing_until_a_controller_has_spoken(new_cluster):
    cluster = new_cluster(1)
    topic = cluster.create_topic()
    cluster[1].stop()
    cluster.zk.create("/controller", b'{"version":1,"brokerid":9,"timestamp":"0"}')
    cluster[1].launch()
    cluster[1].wait_for_log("Registered in ZooKeeper")
    with cluster[1].wire() as wire:
        answer = wire.call("Metadata", 9, topics=[{"name": topic}])
        assert (answer.brokers, answer.topics, answer.controller_id) == ([], [], -1)

        cluster.zk.delete("/controller")
        (told,) = wait_until(lambda: wire.call("Metadata", 9, topics=[{"name": topic}]).topics)
        assert (told.error_code, len(told.partitions)) == (Error.NONE, 1)
