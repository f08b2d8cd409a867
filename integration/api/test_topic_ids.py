"""Topic ids and features as clients see them at level 3.9."""

import base64
import uuid

import pytest

from harness import PATIENCE, Error, fresh, wait_until
from harness.access import Acl, guarded_cluster, logged_in, set_acls

TIMEOUT_MS = int(PATIENCE * 1000)


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    cluster = guarded_cluster(new_module_cluster, 1, **{"inter.broker.protocol.version": "3.9"})
    cluster.start()
    return cluster


def stored_id(cluster, topic):
    text = cluster.znode(f"/brokers/topics/{topic}")["topic_id"]
    return uuid.UUID(bytes=base64.urlsafe_b64decode(text + "=="))


def describe(wire, topic_id):
    return wire.call("Metadata", 12, topics=[{"name": None, "topic_id": topic_id}]).topics[0]


def delete(wire, topic_id):
    topics = [{"name": None, "topic_id": topic_id}]
    return wire.call("DeleteTopics", 6, topics=topics, timeout_ms=TIMEOUT_MS).responses[0]


def test_a_new_topic_has_one_id_everywhere(cluster):
    name = fresh("topic")
    asked = {"name": name, "num_partitions": 1, "replication_factor": 1}
    with cluster[1].wire() as wire:
        created = wire.call("CreateTopics", 7, topics=[asked], timeout_ms=TIMEOUT_MS).topics[0]
        by_name = wire.call("Metadata", 10, topics=[{"name": name}]).topics[0]
        by_id = describe(wire, created.topic_id)

    assert created.topic_id == by_name.topic_id == by_id.topic_id == stored_id(cluster, name)
    assert (by_id.name, len(by_id.partitions)) == (name, 1)
    text = cluster.znode(f"/brokers/topics/{name}")["topic_id"]
    printed = cluster.tool("topics", "--describe", f"--topic-id={text}").stdout
    assert printed.startswith(f"Topic: {name}\tTopicId: {text}\t")


def test_the_id_of_a_deleted_topic_does_not_reach_its_successor(cluster):
    name = cluster.create_topic()
    old = stored_id(cluster, name)
    with cluster[1].wire() as wire:
        deleted = delete(wire, old)
        assert (deleted.error_code, deleted.name, deleted.topic_id) == (Error.NONE, name, old)
        wait_until(lambda: not cluster.zk.exists(f"/brokers/topics/{name}"))
        cluster.create_topic(name)

        assert describe(wire, old).error_code == Error.UNKNOWN_TOPIC_ID
        assert delete(wire, old).error_code == Error.UNKNOWN_TOPIC_ID
        assert describe(wire, stored_id(cluster, name)).name == name


def test_an_id_gives_its_name_only_to_a_user_who_may_describe_the_topic(cluster):
    name = cluster.create_topic()
    topic_id, denied = stored_id(cluster, name), Error.TOPIC_AUTHORIZATION_FAILED

    def answers():
        with logged_in(cluster[1]) as wire:
            return [
                (it.error_code, it.name)
                for it in (describe(wire, topic_id), delete(wire, topic_id))
            ]

    assert answers() == [(denied, None), (denied, None)]
    set_acls(cluster[1], Acl("Describe", "Topic", name))
    assert answers() == [(Error.NONE, name), (denied, name)]


def test_each_feature_update_is_refused(cluster):
    updates = [{"feature": "metadata.version", "max_version_level": 21}]
    with cluster[1].wire() as wire:
        answer = wire.call("UpdateFeatures", 1, feature_updates=updates)

    refusals = [(each.feature, each.error_code) for each in answer.results]
    assert (answer.error_code, refusals) == (0, [("metadata.version", Error.INVALID_REQUEST)])
