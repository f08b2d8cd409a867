import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.OptionalLong;
import java.util.Set;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.*;
import org.apache.kafka.common.acl.*;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.*;
import org.apache.kafka.common.quota.*;
import org.apache.kafka.common.resource.*;

/** The admin client's calls, on three brokers with an authorizer. Broker 1 is the controller. */
public class Administration extends Scenario {
    public void theCluster() throws Exception {
        var cluster = admin.describeCluster(
            new DescribeClusterOptions().includeAuthorizedOperations(true));
        expect(List.of(1, 2, 3), cluster.nodes().get().stream().map(Node::id).sorted().toList());
        expect(1, cluster.controller().get().id());
        expect(22, cluster.clusterId().get().length());
        expect(true, cluster.authorizedOperations().get().contains(AclOperation.ALTER));
        expect(Map.of(), admin.describeFeatures().featureMetadata().get().finalizedFeatures());
        refused(UnsupportedVersionException.class,
            () -> admin.describeMetadataQuorum().quorumInfo().get());
    }

    public void topics() throws Exception {
        var topic = new NewTopic(name, 2, (short) 3).configs(Map.of("retention.ms", "9000"));
        var created = admin.createTopics(List.of(topic));
        expect(2, created.numPartitions(name).get());
        expect("9000", created.config(name).get().get("retention.ms").value());
        expect(Uuid.ZERO_UUID, created.topicId(name).get());
        refused(TopicExistsException.class, () -> admin.createTopics(List.of(topic)).all().get());
        eventually(true, () -> admin.listTopics().names().get().contains(name));
        admin.createPartitions(Map.of(name, NewPartitions.increaseTo(3))).all().get();
        eventually(3, () -> partitions().size());
        admin.deleteTopics(List.of(name)).all().get();
        eventually(false, () -> admin.listTopics().names().get().contains(name));
    }

    public void configs() throws Exception {
        createTopic(1);
        var topic = new ConfigResource(ConfigResource.Type.TOPIC, name);
        alter(topic, AlterConfigOp.OpType.APPEND, "cleanup.policy", "compact");
        eventually("delete,compact", () -> setting(topic, "cleanup.policy").value());
        expect(ConfigEntry.ConfigType.LIST, setting(topic, "cleanup.policy").type());
        refused(InvalidConfigurationException.class,
            () -> alter(topic, AlterConfigOp.OpType.SET, "retention.ms", "soon"));

        var broker = new ConfigResource(ConfigResource.Type.BROKER, "2");
        String backoff = "log.cleaner.backoff.ms";
        alter(broker, AlterConfigOp.OpType.SET, backoff, "7000");
        eventually("7000", () -> setting(broker, backoff).value());
        expect(ConfigEntry.ConfigSource.DYNAMIC_BROKER_CONFIG, setting(broker, backoff).source());
        alter(broker, AlterConfigOp.OpType.DELETE, backoff, null);
        eventually("15000", () -> setting(broker, backoff).value());
    }

    public void offsets() throws Exception {
        createTopic(1);
        long now = System.currentTimeMillis();
        // One batch, whose newest record is neither its first nor its last.
        try (var producer = producer("linger.ms=60000", "compression.type=gzip")) {
            for (long delay : List.of(0, 10, 30, 20)) {
                producer.send(new ProducerRecord<>(name, 0, now + delay, null, "value"));
            }
        }
        var newest = admin.listOffsets(Map.of(first, OffsetSpec.maxTimestamp())).all().get();
        expect(2L, newest.get(first).offset());
        expect(now + 30, newest.get(first).timestamp());
        expect(1L, offset(OffsetSpec.forTimestamp(now + 5)));
        expect(4L, offset(OffsetSpec.latest()));
        admin.deleteRecords(Map.of(first, RecordsToDelete.beforeOffset(2))).all().get();
        expect(2L, offset(OffsetSpec.earliest()));
    }

    public void replicas() throws Exception {
        createTopic(1);
        var move = Optional.of(new NewPartitionReassignment(List.of(3, 1)));
        admin.alterPartitionReassignments(Map.of(first, move)).all().get();
        eventually(List.of(3, 1),
            () -> partitions().get(0).replicas().stream().map(Node::id).toList());
        eventually(Map.of(), () -> admin.listPartitionReassignments().reassignments().get());
        var elected = admin.electLeaders(ElectionType.PREFERRED, Set.of(first));
        expect(Map.of(first, Optional.empty()), elected.partitions().get());
        eventually(3, () -> partitions().get(0).leader().id());

        var replica = new TopicPartitionReplica(name, 0, 3);
        var places = admin.describeReplicaLogDirs(List.of(replica)).all().get();
        var directories = admin.describeLogDirs(List.of(3)).allDescriptions().get().get(3);
        var directory = directories.get(places.get(replica).getCurrentReplicaLogDir());
        expect(0L, directory.replicaInfos().get(first).size());
        expect(true, directory.totalBytes().getAsLong() >= directory.usableBytes().getAsLong());
    }

    public void groups() throws Exception {
        createTopic(1);
        var member = consumer("group.instance.id=one");
        member.subscribe(List.of(name));
        awaitAssignment(member);
        var group = admin.describeConsumerGroups(List.of(name)).all().get().get(name);
        expect(Optional.of("one"), only(group.members()).groupInstanceId());
        expect(Set.of(first), only(group.members()).assignment().topicPartitions());
        expect(List.of(true, false),
            List.of(isListed(ConsumerGroupState.STABLE), isListed(ConsumerGroupState.EMPTY)));
        refused(GroupNotEmptyException.class,
            () -> admin.deleteConsumerGroups(List.of(name)).all().get());

        member.close();
        var everyone = new RemoveMembersFromConsumerGroupOptions();
        admin.removeMembersFromConsumerGroup(name, everyone).all().get();
        eventually(true, () -> isListed(ConsumerGroupState.EMPTY));

        String other = name + "-other";
        var three = Map.of(first, new OffsetAndMetadata(3, "note"));
        var five = Map.of(first, new OffsetAndMetadata(5));
        admin.alterConsumerGroupOffsets(name, three).all().get();
        admin.alterConsumerGroupOffsets(other, five).all().get();
        var all = new ListConsumerGroupOffsetsSpec();
        var both = Map.of(name, all, other, all);
        expect(Map.of(name, three, other, five), admin.listConsumerGroupOffsets(both).all().get());
        admin.deleteConsumerGroupOffsets(name, Set.of(first)).all().get();
        admin.deleteConsumerGroups(List.of(other)).all().get();
        expect(Map.of(name, Map.of(), other, Map.of()),
            admin.listConsumerGroupOffsets(both).all().get());
    }

    public void transactions() throws Exception {
        createTopic(1);
        var producer = transactionalProducer();
        producer.beginTransaction();
        producer.send(record("fenced")).get();
        var open = admin.describeTransactions(List.of(name)).description(name).get();
        expect(TransactionState.ONGOING, open.state());
        expect(Set.of(first), open.topicPartitions());
        expect(600_000L, open.transactionTimeoutMs());
        var ours = new ListTransactionsOptions().filterProducerIds(List.of(open.producerId()));
        expect(name, only(admin.listTransactions(ours).all().get()).transactionalId());
        ours.filterOnDuration(3_600_000);
        expect(0, admin.listTransactions(ours).all().get().size());
        expect(open.producerId(), activeProducer().producerId());
        expect(OptionalLong.of(0), activeProducer().currentTransactionStartOffset());
        refused(TransactionalIdNotFoundException.class,
            () -> admin.describeTransactions(List.of(name + "-unknown")).all().get());

        eventually(null, () -> admin.fenceProducers(List.of(name)).all().get());
        refused(ProducerFencedException.class, producer::commitTransaction);
        eventually(OptionalLong.empty(), () -> activeProducer().currentTransactionStartOffset());

        var hanging = transactionalProducer();
        hanging.beginTransaction();
        hanging.send(record("hanging")).get();
        var state = activeProducer();
        var abort = new AbortTransactionSpec(first, state.producerId(),
            (short) state.producerEpoch(), state.coordinatorEpoch().getAsInt());
        admin.abortTransaction(abort).all().get();
        expect(OptionalLong.empty(), activeProducer().currentTransactionStartOffset());
        expect(List.of(), values("read_committed"));
    }

    public void quotas() throws Exception {
        var entity = new ClientQuotaEntity(Map.of("user", name, "client-id", "a client/1"));
        var filter = ClientQuotaFilter.contains(
            List.of(ClientQuotaFilterComponent.ofEntity("user", name)));
        alter(entity, "producer_byte_rate", 1024.0);
        alter(entity, "request_percentage", 12.5);
        var both = Map.of("producer_byte_rate", 1024.0, "request_percentage", 12.5);
        eventually(Map.of(entity, both), () -> admin.describeClientQuotas(filter).entities().get());
        refused(InvalidRequestException.class, () -> alter(entity, "no_such_rate", 1.0));
        alter(entity, "producer_byte_rate", null);
        alter(entity, "request_percentage", null);
        eventually(Map.of(), () -> admin.describeClientQuotas(filter).entities().get());
    }

    public void credentials() throws Exception {
        var scram = new ScramCredentialInfo(ScramMechanism.SCRAM_SHA_256, 8192);
        var upsertion = new UserScramCredentialUpsertion(name, scram, "secret");
        admin.alterUserScramCredentials(List.of(upsertion)).all().get();
        var described = admin.describeUserScramCredentials(List.of(name)).description(name).get();
        expect(List.of(scram), described.credentialInfos());
        eventually(true, () -> logsIn("secret"));
        expect(false, logsIn("guess"));

        var deletion = new UserScramCredentialDeletion(name, scram.mechanism());
        admin.alterUserScramCredentials(List.of(deletion)).all().get();
        eventually(false, () -> logsIn("secret"));
        refused(ResourceNotFoundException.class,
            () -> admin.alterUserScramCredentials(List.of(deletion)).all().get());
    }

    public void acls() throws Exception {
        var acl = new AclBinding(
            new ResourcePattern(ResourceType.TOPIC, name, PatternType.PREFIXED),
            new AccessControlEntry("User:alice", "*", AclOperation.READ, AclPermissionType.ALLOW));
        admin.createAcls(List.of(acl)).all().get();
        eventually(List.of(acl),
            () -> List.copyOf(admin.describeAcls(acl.toFilter()).values().get()));
        expect(acl, only(admin.deleteAcls(List.of(acl.toFilter())).all().get()));
        eventually(0, () -> admin.describeAcls(acl.toFilter()).values().get().size());
    }

    private static <T> T only(Collection<T> items) {
        expect(1, items.size());
        return items.iterator().next();
    }

    private List<TopicPartitionInfo> partitions() throws Exception {
        return admin.describeTopics(List.of(name)).allTopicNames().get().get(name).partitions();
    }

    private ConfigEntry setting(ConfigResource resource, String key) throws Exception {
        return admin.describeConfigs(List.of(resource)).all().get().get(resource).get(key);
    }

    private void alter(ConfigResource resource, AlterConfigOp.OpType how, String key, String value)
            throws Exception {
        var change = new AlterConfigOp(new ConfigEntry(key, value), how);
        admin.incrementalAlterConfigs(Map.of(resource, List.of(change))).all().get();
    }

    private void alter(ClientQuotaEntity entity, String key, Double value) throws Exception {
        var changes = List.of(new ClientQuotaAlteration.Op(key, value));
        admin.alterClientQuotas(List.of(new ClientQuotaAlteration(entity, changes))).all().get();
    }

    private boolean isListed(ConsumerGroupState state) throws Exception {
        var listed = admin.listConsumerGroups(
            new ListConsumerGroupsOptions().inStates(Set.of(state)));
        return listed.all().get().stream().anyMatch(group -> group.groupId().equals(name));
    }

    private ProducerState activeProducer() throws Exception {
        var described = admin.describeProducers(List.of(first)).partitionResult(first).get();
        return only(described.activeProducers());
    }

    private boolean logsIn(String password) throws Exception {
        String module = "org.apache.kafka.common.security.scram.ScramLoginModule required";
        var login = settings(
            "bootstrap.servers=" + loginAddress,
            "security.protocol=SASL_PLAINTEXT",
            "sasl.mechanism=SCRAM-SHA-256",
            "sasl.jaas.config=%s username='%s' password='%s';".formatted(module, name, password));
        try (Admin user = Admin.create(login)) {
            return !user.describeCluster().nodes().get().isEmpty();
        } catch (java.util.concurrent.ExecutionException failure) {
            expect(SaslAuthenticationException.class, failure.getCause().getClass());
            return false;
        }
    }
}
