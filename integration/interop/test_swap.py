"""Under load, each Java broker is replaced by zurau on the same settings and data, and back."""

import pytest

from chaos.workload import INTERNAL_TOPICS, TOPICS, Workload
from harness import wait_until

from .java import Kind, Release, needs

GROUP, TRANSACTION = 0, 1

pytestmark = needs(Release.V2_4, "zurau shares a cluster with no other release")


def restore_preferred_leaders(cluster):
    """Afterwards each broker leads one partition of every topic, and follows the others."""

    def restored():
        with cluster.controller().wire() as wire:
            wire.call("ElectLeaders", 2, election_type=0, topic_partitions=None, timeout_ms=5000)
        return all(
            cluster.state(topic, partition).leader == replicas[0]
            for topic in TOPICS + INTERNAL_TOPICS
            for partition, replicas in enumerate(cluster.assignment(topic))
        )

    wait_until(restored, "the preferred leaders")


def roles(cluster):
    """Which kinds of broker play which role for the workload."""
    played = {("controller", cluster.controller().kind)}
    for partition in range(3):
        state = cluster.state(TOPICS[0], partition)
        played.add(("leader", cluster[state.leader].kind))
        played |= {("follower", cluster[each].kind) for each in state.isr if each != state.leader}
    with cluster.controller().wire() as wire:
        for role, key_type in [("groups", GROUP), ("transactions", TRANSACTION)]:
            for key in ("transactional-a", "transactional-b"):
                found = wire.call("FindCoordinator", 1, key=key, key_type=key_type)
                played.add((role, cluster[found.node_id].kind))
    return played


@pytest.mark.timeout(1800)
def test_six_swaps_lose_and_double_nothing(mixed_cluster):
    cluster = mixed_cluster([Kind.KAFKA] * 3)
    played_for_the_other_kind = set()
    with Workload(cluster) as workload:
        workload.wait_for_progress()
        for kind in (Kind.ZURAU, Kind.KAFKA):
            # The controller goes last, so that it has brokers of the other kind to command.
            controller = cluster.controller()
            first, second = (each for each in cluster.running() if each is not controller)
            for broker, end in [(first, "stop"), (second, "crash"), (controller, "stop")]:
                getattr(broker, end)()
                broker.kind = kind
                broker.start()
                workload.wait_until_replicated()
                restore_preferred_leaders(cluster)
                workload.wait_for_progress()
                print(f"after a {end}: {broker}")
                if broker is not controller:
                    played_for_the_other_kind |= roles(cluster)
    workload.assert_sound()
    for broker in cluster.running():
        broker.kill()
    every_role = ["controller", "leader", "follower", "groups", "transactions"]
    assert played_for_the_other_kind == {(role, kind) for role in every_role for kind in Kind}


@pytest.mark.parametrize("kinds", [list(Kind), list(Kind)[::-1]], ids=lambda kinds: kinds[0].value)
def test_a_controller_moves_grows_and_deletes_on_the_other_kind(mixed_cluster, kinds):
    cluster = mixed_cluster(kinds)
    topic = cluster.create_topic(assignment=[[1]])
    cluster.tool("console-producer", "--topic", topic, stdin="a\nb\n")
    with cluster[1].wire() as wire:
        for source, target in [(1, 2), (2, 1), (1, 2)]:
            moves = [{"name": topic, "partitions": [{"partition_index": 0, "replicas": [target]}]}]
            wire.call("AlterPartitionReassignments", 0, topics=moves)
            left = cluster[source].partition_dir(topic)
            wait_until(lambda left=left: not left.exists(), f"{left} to go")
            wait_until(lambda target=target: cluster.assignment(topic) == [[target]], "the move")
            assert [each.value for each in cluster.read(topic)] == [b"a", b"b"]

        growth = {"name": topic, "count": 2, "assignments": [{"broker_ids": [2]}]}
        wire.call("CreatePartitions", 1, topics=[growth], timeout_ms=0)
        assert cluster.leader(topic, 1) is cluster[2]

        wire.call("DeleteTopics", 4, topic_names=[topic], timeout_ms=0)
    wait_until(lambda: cluster.znode(f"/brokers/topics/{topic}") is None, "the topic to go")
    assert not any(cluster[2].partition_dir(topic, partition).exists() for partition in (0, 1))
    for broker in cluster.running():
        broker.kill()
