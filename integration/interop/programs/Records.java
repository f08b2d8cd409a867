import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.NewPartitionReassignment;
import org.apache.kafka.clients.consumer.CommitFailedException;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.ProducerFencedException;
import org.apache.kafka.common.errors.RecordTooLargeException;
import org.apache.kafka.common.errors.TimeoutException;

/** What applications do with the producer and the consumer. */
public class Records extends Scenario {
    public void everyCodecKeepsKeysHeadersAndTimes() throws Exception {
        createTopic(1);
        List<String> codecs = List.of("none", "gzip", "snappy", "lz4", "zstd");
        long now = System.currentTimeMillis();
        for (String codec : codecs) {
            try (var producer = producer("compression.type=" + codec)) {
                var record = new ProducerRecord<>(name, 0, now, codec, codec.repeat(100));
                record.headers().add("codec", codec.getBytes());
                producer.send(record).get();
            }
        }
        var records = read("read_uncommitted");
        expect(codecs, records.stream().map(record -> record.key()).toList());
        for (var record : records) {
            expect(record.key().repeat(100), record.value());
            expect(record.key(), new String(record.headers().lastHeader("codec").value()));
            expect(now, record.timestamp());
        }
    }

    public void anIdempotentProducerFollowsAMovingLeader() throws Exception {
        createTopic(1);
        List<String> sent = new ArrayList<>();
        List<Future<RecordMetadata>> answers = new ArrayList<>();
        try (var producer = producer("enable.idempotence=true", "batch.size=200")) {
            for (var replicas : List.of(List.of(3, 2), List.of(2, 1), List.of(1, 3))) {
                var move = Optional.of(new NewPartitionReassignment(replicas));
                admin.alterPartitionReassignments(Map.of(first, move)).all().get();
                eventually(Map.of(), () -> {
                    for (int count = 0; count < 100; count++) {
                        sent.add("value " + sent.size());
                        answers.add(producer.send(record(sent.get(sent.size() - 1))));
                    }
                    return admin.listPartitionReassignments().reassignments().get();
                });
            }
        }
        for (var answer : answers) {
            answer.get();
        }
        eventually(sent, () -> values("read_uncommitted"));
    }

    public void onlyCommittedTransactionsAreRead() throws Exception {
        createTopic(1);
        var producer = transactionalProducer();
        producer.beginTransaction();
        producer.send(record("aborted")).get();
        producer.abortTransaction();
        producer.beginTransaction();
        producer.send(record("committed"));
        producer.commitTransaction();
        producer.beginTransaction();
        producer.send(record("open")).get();
        expect(List.of("committed"), values("read_committed"));
        expect(List.of("aborted", "committed", "open"), values("read_uncommitted"));

        var successor = transactionalProducer();
        refused(ProducerFencedException.class, producer::commitTransaction);
        successor.beginTransaction();
        successor.send(record("successor"));
        successor.commitTransaction();
        eventually(List.of("committed", "successor"), () -> values("read_committed"));
    }

    public void aProducerGoesOnInANewEpochAfterARefusedRecord() throws Exception {
        createTopic(1);
        var producer = producer("transactional.id=" + name, "max.request.size=3000000");
        producer.initTransactions();
        var before = admin.describeTransactions(List.of(name)).description(name).get();
        producer.beginTransaction();
        producer.send(record("aborted")).get();
        var tooLarge = record("x".repeat(2_000_000));
        refused(RecordTooLargeException.class, () -> producer.send(tooLarge).get());
        // The producer reports the failure before it decides to raise its epoch. This waits for it.
        refused(KafkaException.class, () -> producer.send(record("too late")).get());
        producer.abortTransaction();
        producer.beginTransaction();
        producer.send(record("committed"));
        producer.commitTransaction();

        var after = admin.describeTransactions(List.of(name)).description(name).get();
        expect(before.producerId(), after.producerId());
        expect(before.producerEpoch() + 1, after.producerEpoch());
        eventually(List.of("committed"), () -> values("read_committed"));
    }

    public void onlyACurrentMemberCommitsOffsetsInATransaction() throws Exception {
        createTopic(1);
        var member = consumer();
        member.subscribe(List.of(name));
        awaitAssignment(member);
        // Otherwise `committed` could return the answer to an OffsetFetch that a poll has sent.
        expect(0L, member.position(first));
        var stale = member.groupMetadata();
        var producer = transactionalProducer();
        producer.beginTransaction();
        producer.sendOffsetsToTransaction(Map.of(first, new OffsetAndMetadata(1)), stale);
        Step whilePending = () -> member.committed(Set.of(first), Duration.ofSeconds(1));
        refused(TimeoutException.class, whilePending);
        producer.commitTransaction();
        expect(1L, member.committed(Set.of(first)).get(first).offset());

        member.enforceRebalance("to start a generation");
        eventually(true, () -> {
            member.poll(MOMENT);
            return member.groupMetadata().generationId() > stale.generationId();
        });
        producer.beginTransaction();
        var later = Map.of(first, new OffsetAndMetadata(2));
        refused(CommitFailedException.class, () -> producer.sendOffsetsToTransaction(later, stale));
        producer.abortTransaction();
        expect(1L, member.committed(Set.of(first)).get(first).offset());
    }

    public void anEagerMemberGivesUpEveryPartition() throws Exception {
        expect(4, revokedWhenASecondMemberJoins(RangeAssignor.class));
    }

    public void aCooperativeMemberGivesUpOnlyWhatMoves() throws Exception {
        expect(2, revokedWhenASecondMemberJoins(CooperativeStickyAssignor.class));
    }

    /** The second member leaves again, and the group must have read each record once. */
    private int revokedWhenASecondMemberJoins(Class<?> assignor) throws Exception {
        createTopic(4);
        String strategy = "partition.assignment.strategy=" + assignor.getName();
        Set<TopicPartition> revoked = new HashSet<>();
        var one = consumer(strategy);
        one.subscribe(List.of(name), new ConsumerRebalanceListener() {
            public void onPartitionsAssigned(Collection<TopicPartition> partitions) {}

            public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
                revoked.addAll(partitions);
            }
        });
        share("alone", List.of(one));
        var two = consumer(strategy);
        two.subscribe(List.of(name));
        share("together", List.of(one, two));
        int count = revoked.size();
        two.close();
        share("alone again", List.of(one));
        return count;
    }

    /** Once the members have equal shares, they read and commit a new record of each partition. */
    private void share(String value, List<KafkaConsumer<String, String>> members) throws Exception {
        List<String> read = new ArrayList<>();
        Runnable poll = () -> members.forEach(
            member -> member.poll(MOMENT).forEach(record -> read.add(record.value())));
        eventually(true, () -> {
            poll.run();
            return members.stream().allMatch(it -> it.assignment().size() == 4 / members.size());
        });
        try (var producer = producer()) {
            for (int partition = 0; partition < 4; partition++) {
                producer.send(new ProducerRecord<>(name, partition, null, value));
            }
        }
        eventually(List.of(value, value, value, value), () -> {
            poll.run();
            return read;
        });
        members.forEach(KafkaConsumer::commitSync);
    }
}
