"""Other people's admin clients, with each of their calls that zurau serves.

The calls on ACLs need an authorizer, and are tested with it.
"""

import asyncio
import time
import uuid
from collections.abc import Iterator

import confluent_kafka as confluent
import kafka
import pytest
from aiokafka import TopicPartition as AioPartition
from aiokafka import admin as aio_admin
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from confluent_kafka import admin as confluent_admin
from kafka import admin as python_admin
from kafka.errors import NoError
from kafka.structs import OffsetAndMetadata

from harness import PATIENCE, Cluster, Error, Record, batch, wait_until
from harness.coordinators import Group, Transactional, started_producer

NOW = int(time.time() * 1000)


@pytest.fixture(scope="module")
def cluster(new_module_cluster) -> Cluster:
    """Broker 1 has two log directories."""
    cluster = new_module_cluster(start=False, settings={"auto.leader.rebalance.enable": False})
    cluster[1].settings["log.dirs"] = f"{cluster[1].log_dir},{cluster[1].directory / 'more'}"
    cluster.start(controller=1)
    return cluster


@pytest.fixture
def topic(cluster: Cluster) -> str:
    """Five records, led by broker 1."""
    name = cluster.create_topic(assignment=[[1, 2]])
    with cluster[1].wire() as wire:
        assert wire.produce(name, batch([b"record"] * 5)).error_code == Error.NONE
    return name


def prefer_broker_two(cluster: Cluster, topic: str) -> None:
    plan = f'{{"partitions":[{{"topic":"{topic}","partition":0,"replicas":[2,1]}}]}}'
    cluster.zk.create("/admin/reassign_partitions", plan.encode())
    wait_until(lambda: not cluster.zk.exists("/admin/reassign_partitions"), "the new order")
    assert cluster.state(topic).leader == 1


def static_member(cluster: Cluster, topic: str, group: str) -> confluent.Consumer:
    settings = {"group.id": group, "group.instance.id": "one", "enable.auto.commit": False}
    member = confluent.Consumer({"bootstrap.servers": cluster.bootstrap, **settings})
    member.subscribe([topic])
    wait_until(lambda: (member.poll(0.05), member.assignment())[1], "an assignment")
    return member


def only(futures: dict):
    [future] = futures.values()
    return future.result(PATIENCE)


class TestConfluentKafka:
    @pytest.fixture
    def admin(self, cluster: Cluster) -> confluent_admin.AdminClient:
        return confluent_admin.AdminClient({"bootstrap.servers": cluster.bootstrap})

    def test_the_cluster_and_its_topics(self, cluster: Cluster, admin):
        name = uuid.uuid4().hex
        described = admin.describe_cluster().result(PATIENCE)
        assert described.controller.id == cluster.controller_id()
        assert described.cluster_id == admin.cluster_id() == cluster.znode("/cluster/id")["id"]

        only(admin.create_topics([confluent_admin.NewTopic(name, 2, 3)]))
        only(admin.create_partitions([confluent_admin.NewPartitions(name, 3)]))
        assert len(cluster.assignment(name)) == 3
        wait_until(lambda: name in admin.list_topics().topics, "the topic to be listed")
        topics = confluent.TopicCollection([name])
        wait_until(lambda: len(only(admin.describe_topics(topics)).partitions) == 3, "partitions")
        only(admin.delete_topics([name]))
        wait_until(lambda: not cluster.zk.exists(f"/brokers/topics/{name}"), "the deletion")

    @pytest.mark.filterwarnings("ignore:alter_configs has been deprecated")
    def test_settings(self, admin, topic: str):
        resource = confluent_admin.ConfigResource
        append = confluent_admin.ConfigEntry(
            "cleanup.policy",
            "compact",
            incremental_operation=confluent_admin.AlterConfigOpType.APPEND,
        )
        only(admin.alter_configs([resource("topic", topic, {"flush.ms": "7"})]))
        only(
            admin.incremental_alter_configs(
                [resource("topic", topic, incremental_configs=[append])]
            )
        )

        found = only(admin.describe_configs([resource("topic", topic)]))
        assert (found["flush.ms"].value, found["cleanup.policy"].value) == ("7", "delete,compact")
        assert only(admin.describe_configs([resource("broker", "2")]))["broker.id"].value == "2"

    def test_offsets_and_elections(self, cluster: Cluster, admin, topic: str):
        partition = confluent.TopicPartition(topic, 0)
        deleted = only(admin.delete_records([confluent.TopicPartition(topic, 0, 2)]))
        start = only(admin.list_offsets({partition: confluent_admin.OffsetSpec.earliest()}))
        assert deleted.low_watermark == start.offset == 2

        prefer_broker_two(cluster, topic)
        elected = admin.elect_leaders(confluent.ElectionType.PREFERRED, [partition])
        assert list(elected.result(PATIENCE).values()) == [None]
        assert cluster.state(topic).leader == 2

    def test_groups(self, cluster: Cluster, admin, topic: str):
        group, offsets = uuid.uuid4().hex, confluent.ConsumerGroupTopicPartitions
        member = static_member(cluster, topic, group)
        [described] = only(admin.describe_consumer_groups([group])).members
        assert described.group_instance_id == "one"
        assert described.assignment.topic_partitions == [confluent.TopicPartition(topic, 0)]
        member.close()

        idle = f"{group}-idle"
        position = [confluent.TopicPartition(topic, 0, 3)]
        only(admin.alter_consumer_group_offsets([offsets(idle, position)]))
        [committed] = only(admin.list_consumer_group_offsets([offsets(idle)])).topic_partitions
        assert committed.offset == 3

        def listed() -> set[str]:
            return {it.group_id for it in admin.list_consumer_groups().result(PATIENCE).valid}

        assert {group, idle} <= listed()
        only(admin.delete_consumer_groups([idle]))
        assert idle not in listed()

    def test_groups_by_state(self, cluster: Cluster, admin, topic: str):
        def listed(state) -> set[str]:
            found = admin.list_consumer_groups(states={state}).result(PATIENCE)
            return {it.group_id for it in found.valid}

        group = uuid.uuid4().hex
        member = static_member(cluster, topic, group)
        assert group in listed(confluent.ConsumerGroupState.STABLE)
        assert group not in listed(confluent.ConsumerGroupState.EMPTY)
        member.close()

    def test_the_newest_record(self, cluster: Cluster, admin):
        topic = cluster.create_topic()
        cluster.write(topic, [Record(b"value", timestamp=NOW + delay) for delay in (0, 9, 5)])
        asked = {confluent.TopicPartition(topic, 0): confluent_admin.OffsetSpec.max_timestamp()}
        newest = only(admin.list_offsets(asked))
        assert (newest.offset, newest.timestamp) == (1, NOW + 9)

    def test_credentials(self, admin):
        user, mechanism = uuid.uuid4().hex, confluent_admin.ScramMechanism.SCRAM_SHA_512
        scram = confluent_admin.ScramCredentialInfo(mechanism, 8192)
        upsertion = confluent_admin.UserScramCredentialUpsertion(user, scram, b"secret")
        only(admin.alter_user_scram_credentials([upsertion]))
        [found] = only(admin.describe_user_scram_credentials([user])).scram_credential_infos
        assert (found.mechanism, found.iterations) == (mechanism, 8192)

        deletion = confluent_admin.UserScramCredentialDeletion(user, mechanism)
        only(admin.alter_user_scram_credentials([deletion]))
        assert user not in admin.describe_user_scram_credentials().result(PATIENCE)


class TestKafkaPython:
    @pytest.fixture
    def admin(self, cluster: Cluster) -> Iterator[kafka.KafkaAdminClient]:
        client = kafka.KafkaAdminClient(bootstrap_servers=cluster[1].address)
        yield client
        client.close()

    def test_the_cluster_and_its_topics(self, cluster: Cluster, admin):
        name = uuid.uuid4().hex
        assert admin.describe_cluster()["controller_id"] == cluster.controller_id()
        assert admin.api_versions()[0] == (0, 11)

        admin.create_topics({name: {"num_partitions": 2, "replication_factor": 3}})
        admin.create_partitions({name: {"count": 3, "assignments": [[3, 2, 1]]}})
        assert cluster.assignment(name)[2] == [3, 2, 1]
        wait_until(lambda: name in admin.list_topics(), "the topic to be listed")
        wait_until(lambda: len(admin.describe_topics([name])[0]["partitions"]) == 3, "partitions")
        admin.delete_topics([name])
        wait_until(lambda: not cluster.zk.exists(f"/brokers/topics/{name}"), "the deletion")

    @pytest.mark.parametrize("incremental", [False, True])
    def test_settings(self, admin, topic: str, incremental: bool):
        def described(kind: str, name: str, setting: str) -> str:
            asked = [python_admin.ConfigResource(kind, name)]
            return admin.describe_configs(asked, True, "all")[kind][name][setting]["value"]

        for *where, default in [
            ("topic", topic, "segment.jitter.ms", "0"),
            ("broker", "3", "log.cleaner.backoff.ms", "15000"),
        ]:
            resource = [python_admin.ConfigResource(*where[:2], {where[2]: "7"})]
            admin.alter_configs(resource, incremental=incremental)
            assert described(*where) == "7"
            admin.reset_configs(resource, incremental=incremental)
            assert described(*where) == default

    def test_offsets_and_elections(self, cluster: Cluster, admin, topic: str):
        partition = kafka.TopicPartition(topic, 0)
        admin.delete_records({partition: 2})
        found = admin.list_partition_offsets({partition: python_admin.OffsetSpec.EARLIEST})
        assert found[partition].offset == 2

        prefer_broker_two(cluster, topic)
        admin.elect_leaders(0, {topic: [0]})
        assert cluster.state(topic).leader == 2

    def test_reassignments(self, cluster: Cluster, admin, topic: str):
        partition = kafka.TopicPartition(topic, 0)
        # The client meets the controller now, and so has no reason to ask the frozen broker.
        assert admin.list_partition_reassignments() == {}
        cluster[3].freeze()
        try:
            assert admin.alter_partition_reassignments({partition: [1, 3]}) == {partition: None}
            assert admin.list_partition_reassignments()[partition]["adding_replicas"] == [3]
            assert admin.alter_partition_reassignments({partition: None}) == {partition: None}
        finally:
            cluster[3].thaw()
        wait_until(lambda: not admin.list_partition_reassignments(), "the cancellation")
        assert sorted(cluster.assignment(topic)[0]) == [1, 2]

    def test_a_hanging_transaction_is_aborted(self, cluster: Cluster, admin, topic: str):
        producer = started_producer(cluster)
        assert producer.add(topic) == [producer.produce(topic, b"hanging")] == [Error.NONE]
        identity = (producer.producer_id, producer.epoch)
        partition = kafka.TopicPartition(topic, 0)
        # The client gives up if any coordinator is still loading. These ids have one each.
        for name in "abc":
            Transactional(cluster, name).coordinator()
        listed = admin.list_transactions(producer_id_filters=[producer.producer_id])
        assert [it.transactional_id for each in listed.values() for it in each] == [producer.name]
        described = admin.describe_transactions([producer.name])[producer.name]
        assert (described.state.value, described.topic_partitions) == ("Ongoing", {partition})
        [active] = admin.describe_producers([partition])[partition].active_producers
        assert (*active[:2], active.current_transaction_start_offset) == (*identity, 5)

        admin.abort_transaction(python_admin.AbortTransactionSpec(partition, *identity))
        with cluster[1].wire() as wire:
            assert wire.fetch(topic).last_stable_offset == 7

    def test_log_directories(self, cluster: Cluster, admin, topic: str):
        def homes() -> list[str]:
            [broker] = admin.describe_log_dirs({topic: [0]}, brokers=[1])
            return [it["log_dir"] for it in broker["log_dirs"] if it["topics"]]

        [other] = {str(it) for it in cluster[1].log_dirs} - set(homes())
        assert list(admin.alter_replica_log_dirs({(topic, 0, 1): other}).values()) == [NoError]
        wait_until(lambda: homes() == [other], "the move")

    def test_groups(self, cluster: Cluster, admin, topic: str):
        group, partition = uuid.uuid4().hex, kafka.TopicPartition(topic, 0)
        static_member(cluster, topic, group).close()
        [member] = admin.describe_groups([group])[group]["members"]
        assert member["group_instance_id"] == "one"
        leaver = python_admin.MemberToRemove(group_instance_id="one")
        assert list(admin.remove_group_members(group, [leaver]).values()) == [NoError]

        position = {partition: OffsetAndMetadata(3, "", -1)}
        assert admin.alter_group_offsets(group, position) == {partition: NoError}
        assert admin.list_group_offsets(group)[group][partition].offset == 3
        admin.reset_group_offsets(group, {partition: python_admin.OffsetSpec.LATEST})
        assert admin.list_group_offsets(group)[group][partition].offset == 5
        assert admin.delete_group_offsets(group, [partition]) == {partition: NoError}
        assert admin.list_group_offsets(group)[group] == {}

        admin.alter_group_offsets(group, position)
        assert group in [it["group_id"] for it in admin.list_groups()]
        admin.delete_groups([group])
        assert group not in [it["group_id"] for it in admin.list_groups()]

    def test_credentials(self, new_cluster):
        # The client sends a change to any broker, and only the controller takes it.
        admin = kafka.KafkaAdminClient(bootstrap_servers=new_cluster(1, controller=1).bootstrap)
        user, mechanism = uuid.uuid4().hex, python_admin.ScramMechanism.SCRAM_SHA_256
        upsertion = python_admin.UserScramCredentialUpsertion(user, mechanism, "secret")
        assert admin.alter_user_scram_credentials([upsertion]) == {user: None}
        described = admin.describe_user_scram_credentials([user])[user]
        assert described["credential_infos"] == [{"mechanism": mechanism, "iterations": 4096}]

        deletion = python_admin.UserScramCredentialDeletion(user, mechanism)
        assert admin.alter_user_scram_credentials([deletion]) == {user: None}
        assert user not in admin.describe_user_scram_credentials()
        admin.close()


class TestAiokafka:
    @pytest.fixture
    def call(self, cluster: Cluster):
        """Makes each call through a new client."""

        async def call(method: str, *arguments):
            admin = aio_admin.AIOKafkaAdminClient(bootstrap_servers=cluster[1].address)
            await admin.start()
            try:
                return await getattr(admin, method)(*arguments)
            finally:
                await admin.close()

        return lambda *arguments: asyncio.run(call(*arguments))

    def test_the_cluster_and_its_topics(self, cluster: Cluster, call):
        name = uuid.uuid4().hex
        assert call("describe_cluster")["controller_id"] == cluster.controller_id()

        call("create_topics", [aio_admin.NewTopic(name, 2, 3)])
        call("create_partitions", {name: aio_admin.NewPartitions(3, [[3, 2, 1]])})
        assert cluster.assignment(name)[2] == [3, 2, 1]
        wait_until(lambda: name in call("list_topics"), "the topic to be listed")
        wait_until(lambda: len(call("describe_topics", [name])[0]["partitions"]) == 3, "partitions")
        call("delete_topics", [name])
        wait_until(lambda: not cluster.zk.exists(f"/brokers/topics/{name}"), "the deletion")

    def test_settings_and_offsets(self, call, topic: str):
        resource = ConfigResource(ConfigResourceType.TOPIC, topic, {"flush.ms": "7"})
        call("alter_configs", [resource])
        [answer] = call("describe_configs", [resource])
        [entry] = answer.to_object()["resources"][0]["config_entries"]
        assert entry["config_value"] == "7"

        partition = AioPartition(topic, 0)
        assert call("delete_records", {partition: aio_admin.RecordsToDelete(2)}) == {partition: 2}

    def test_groups(self, cluster: Cluster, call, topic: str):
        group = Group(cluster)
        member = static_member(cluster, topic, group.id)
        member.commit(offsets=[confluent.TopicPartition(topic, 0, 3)], asynchronous=False)
        assert (group.id, "consumer") in call("list_consumer_groups")
        [answer] = call("describe_consumer_groups", [group.id])
        assert answer.to_object()["groups"][0]["state"] == "Stable"
        assert call("list_consumer_group_offsets", group.id)[AioPartition(topic, 0)].offset == 3
        member.close()
