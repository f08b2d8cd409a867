import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.RetriableException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Runs one public method of a subclass, and fails with the first expectation that does not hold.
 *
 * <p>Usage: Scenario CLASS METHOD BOOTSTRAP LOGIN_ADDRESS
 */
public class Scenario {
    static final Duration MOMENT = Duration.ofMillis(50);
    static String bootstrap;
    /** A listener that asks for SCRAM-SHA-256. */
    static String loginAddress;

    final Admin admin = Admin.create(settings());
    /** For the scenario's topic, group, user and transactional id. */
    final String name = "java-" + UUID.randomUUID();
    final TopicPartition first = new TopicPartition(name, 0);

    interface Step {
        void run() throws Exception;
    }

    public static void main(String[] arguments) {
        bootstrap = arguments[2];
        loginAddress = arguments[3];
        try {
            Class<?> scenarios = Class.forName(arguments[0]);
            scenarios.getMethod(arguments[1]).invoke(scenarios.getConstructor().newInstance());
        } catch (ReflectiveOperationException failure) {
            failure.printStackTrace();
            System.exit(1);
        }
        System.exit(0);
    }

    static void expect(Object wanted, Object found) {
        if (!Objects.equals(wanted, found)) {
            throw new AssertionError("expected " + wanted + ", but found " + found);
        }
    }

    /** For what the brokers learn of a moment after the answer. */
    static void eventually(Object wanted, Callable<Object> probe) throws Exception {
        long deadline = System.nanoTime() + Duration.ofMinutes(1).toNanos();
        for (; System.nanoTime() < deadline; Thread.sleep(MOMENT.toMillis())) {
            try {
                if (Objects.equals(wanted, probe.call())) {
                    return;
                }
            } catch (ExecutionException failure) {
                if (!(failure.getCause() instanceof RetriableException)) {
                    throw failure;
                }
            }
        }
        expect(wanted, probe.call());
    }

    static void refused(Class<? extends Exception> wanted, Step step) {
        try {
            step.run();
        } catch (Exception failure) {
            for (Throwable cause = failure; cause != null; cause = cause.getCause()) {
                if (wanted.isInstance(cause)) {
                    return;
                }
            }
            throw new AssertionError("expected " + wanted, failure);
        }
        throw new AssertionError("expected " + wanted + ", but the call succeeded");
    }

    /** Each override is NAME=VALUE. */
    static Map<String, Object> settings(String... overrides) {
        Map<String, Object> settings = new HashMap<>(Map.of("bootstrap.servers", bootstrap));
        for (String override : overrides) {
            String[] parts = override.split("=", 2);
            settings.put(parts[0], parts[1]);
        }
        return settings;
    }

    KafkaProducer<String, String> producer(String... overrides) {
        StringSerializer text = new StringSerializer();
        return new KafkaProducer<>(settings(overrides), text, text);
    }

    KafkaProducer<String, String> transactionalProducer() {
        var producer = producer("transactional.id=" + name, "transaction.timeout.ms=600000");
        producer.initTransactions();
        return producer;
    }

    KafkaConsumer<String, String> consumer(String... overrides) {
        Map<String, Object> settings = settings(
            "group.id=" + name, "auto.offset.reset=earliest", "enable.auto.commit=false",
            "heartbeat.interval.ms=200", "fetch.max.wait.ms=100");
        settings.putAll(settings(overrides));
        return new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
    }

    /** Broker 1 leads each partition, and broker 2 follows. */
    void createTopic(int partitions) throws Exception {
        Map<Integer, List<Integer>> replicas = new HashMap<>();
        for (int partition = 0; partition < partitions; partition++) {
            replicas.put(partition, List.of(1, 2));
        }
        admin.createTopics(List.of(new NewTopic(name, replicas))).all().get();
        eventually(0L, () -> offset(OffsetSpec.latest()));
    }

    long offset(OffsetSpec which) throws Exception {
        return admin.listOffsets(Map.of(first, which)).partitionResult(first).get().offset();
    }

    ProducerRecord<String, String> record(String value) {
        return new ProducerRecord<>(name, 0, null, value);
    }

    /** The first partition, as far as the isolation level lets a consumer read it now. */
    List<ConsumerRecord<String, String>> read(String isolation) throws Exception {
        try (var consumer = consumer("isolation.level=" + isolation)) {
            consumer.assign(List.of(first));
            consumer.seekToBeginning(List.of(first));
            long end = consumer.endOffsets(List.of(first)).get(first);
            List<ConsumerRecord<String, String>> records = new ArrayList<>();
            eventually(true, () -> {
                consumer.poll(MOMENT).forEach(records::add);
                return consumer.position(first) >= end;
            });
            return records;
        }
    }

    List<String> values(String isolation) throws Exception {
        return read(isolation).stream().map(ConsumerRecord::value).toList();
    }

    void awaitAssignment(KafkaConsumer<?, ?> member) throws Exception {
        eventually(false, () -> {
            member.poll(MOMENT);
            return member.assignment().isEmpty();
        });
    }
}
