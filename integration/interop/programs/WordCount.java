import java.util.Map;
import java.util.regex.MatchResult;
import java.util.regex.Pattern;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.state.Stores;

/**
 * Writes a word's new count each time that it reads the word. It ends if Streams gives up.
 *
 * <p>Usage: WordCount BOOTSTRAP APPLICATION SOURCE SINK STATE_DIRECTORY WORD_PATTERN
 */
public class WordCount {
    public static void main(String[] arguments) {
        Pattern word = Pattern.compile(arguments[5]);
        StreamsBuilder builder = new StreamsBuilder();
        builder.<String, String>stream(arguments[2])
            .flatMapValues(line -> word.matcher(line).results().map(MatchResult::group).toList())
            .groupBy((key, found) -> found)
            // After a kill, a store in memory has only what the brokers kept of its changelog.
            .count(Materialized.as(Stores.inMemoryKeyValueStore("counts")))
            .toStream()
            .mapValues(count -> count.toString())
            .to(arguments[3]);

        StreamsConfig settings = new StreamsConfig(Map.ofEntries(
            Map.entry("bootstrap.servers", arguments[0]),
            Map.entry("application.id", arguments[1]),
            Map.entry("state.dir", arguments[4]),
            Map.entry("processing.guarantee", "exactly_once_v2"),
            Map.entry("replication.factor", 3),
            Map.entry("topic.min.insync.replicas", 2),
            Map.entry("default.key.serde", Serdes.StringSerde.class),
            Map.entry("default.value.serde", Serdes.StringSerde.class),
            Map.entry("statestore.cache.max.bytes", 0),
            Map.entry("commit.interval.ms", 500),
            Map.entry("repartition.purge.interval.ms", 1000),
            Map.entry("session.timeout.ms", 10_000),
            Map.entry("heartbeat.interval.ms", 500)));
        KafkaStreams streams = new KafkaStreams(builder.build(), settings);
        streams.setStateListener((state, before) -> {
            if (state == KafkaStreams.State.ERROR) {
                Runtime.getRuntime().halt(1);
            }
        });
        streams.start();
    }
}
