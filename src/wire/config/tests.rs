use std::collections::BTreeSet;
use std::path::Path;

use super::definition::Update;
use super::*;
use crate::ids::{BrokerId, TopicName};
use crate::protocol::InterBrokerVersion;

/// Reads `a=1 b=2`.
fn pairs(text: &str) -> Properties {
    text.split_whitespace().map(|pair| properties::pair(pair).unwrap()).collect()
}

fn settings(text: &str) -> Settings {
    Settings::new(pairs(text)).unwrap()
}

fn load(bytes: &[u8], overrides: &[String]) -> Result<Settings, ConfigError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Settings::load(file.path(), overrides)
}

fn reference_rows(file: &str) -> BTreeSet<String> {
    let path = Path::new(&std::env::var("ZURAU_KAFKA_FIXTURES").unwrap()).join(file);
    let text = std::fs::read_to_string(path).unwrap().replace("(required)", "\"\"");
    text.lines().skip(1).map(str::to_owned).collect()
}

fn row(setting: &Setting, last_column: &str) -> String {
    let default = setting.default_value().text().unwrap_or("null".into());
    let default = if default.is_empty() { "\"\"" } else { &default };
    let kind = setting.kind.to_string().to_lowercase();
    format!("{}\t{kind}\t{default}\t{last_column}", setting.name)
}

#[test]
#[ignore = "needs ZURAU_KAFKA_FIXTURES"]
fn the_table_has_kafkas_names_types_defaults_and_update_modes() {
    // Kafka's authorizer reads these for itself, so its broker does not list them.
    let of_authorizer =
        ["super.users", "allow.everyone.if.no.acl.found", "authorizer.zookeeper.url"];
    let came_later = [
        "zookeeper.ssl.",
        "zookeeper.clientCnxnSocket",
        "ssl.keystore.key",
        "ssl.keystore.certificate.chain",
        "ssl.truststore.certificates",
    ];
    let of_kafka = table::broker_settings()
        .filter(|it| !it.is_later && !came_later.iter().any(|start| it.name.starts_with(start)))
        .filter(|it| !it.name.starts_with("zurau.") && !of_authorizer.contains(&it.name));
    let brokers = of_kafka.filter_map(|setting| match setting.update {
        Update::ReadOnly | Update::FileOnly => Some(row(setting, "read-only")),
        Update::PerBroker | Update::PerListener => Some(row(setting, "per-broker")),
        Update::ClusterWide => Some(row(setting, "cluster-wide")),
        Update::DynamicOnly => None,
    });
    assert_eq!(brokers.collect::<BTreeSet<_>>(), reference_rows("broker-configs.tsv"));

    let topics = (table::TOPIC_SETTINGS.iter().filter(|it| !it.is_later))
        .map(|setting| row(setting, setting.inherits.first().map_or("", |&(name, _)| name)));
    assert_eq!(topics.collect::<BTreeSet<_>>(), reference_rows("topic-configs.tsv"));
}

#[test]
fn every_default_is_in_range_and_topics_inherit_their_own_defaults() {
    for setting in table::all() {
        if let Some(default) = setting.default {
            setting.parse(default).unwrap();
        }
    }
    for (setting, value) in TopicConfig::values(Settings::defaults(), &Properties::new()) {
        assert_eq!(value, setting.default_value(), "{}", setting.name);
    }
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let mut file = "\u{feff}broker.id = 7 \r\n\r\nlog.dirs=/数据/a, /b\t\r\n".as_bytes().to_vec();
    file.extend(b"zookeeper.connect:z:1,\\\r\n  y:2\r\n# \xca\xfd\xbe");
    let settings = load(&file, &["num.partitions=4".into()]).unwrap();
    assert_eq!(settings.get(keys::BROKER_ID), 7);
    assert_eq!(settings.log_dirs(), [Path::new("/数据/a"), Path::new("/b")]);
    assert_eq!(settings.get(keys::ZOOKEEPER_CONNECT), "z:1,y:2");
    assert_eq!(settings.get(keys::NUM_PARTITIONS), 4);
}

#[test]
fn a_file_in_latin_1_is_read_as_kafka_reads_it() {
    let settings = load(b"zookeeper.connect=z:1\nssl.key.password=gr\xfc\xdfe \xe9\xa7\n", &[]);
    assert_eq!(settings.unwrap().get(keys::SSL_KEY_PASSWORD).unwrap().0, "grüße é§");
}

#[test]
fn no_line_is_lost_to_its_ending_or_to_a_comment() {
    let file = b"# C:\\users\rzookeeper.connect=z:1,\\ \r  y:2\rnum.partitions=4\\";
    let settings = load(file, &[]).unwrap();
    assert_eq!(settings.get(keys::ZOOKEEPER_CONNECT), "z:1,y:2");
    assert_eq!(settings.get(keys::NUM_PARTITIONS), 4);
}

#[test]
fn a_file_in_utf_16_is_refused_rather_than_garbled() {
    let error = load(b"\xff\xfea\0=\0b\0", &[]).unwrap_err();
    assert!(error.to_string().ends_with("it is not text in UTF-8 or Latin-1"), "{error}");
}

#[test]
fn zookeeper_must_be_named() {
    assert_eq!(load(b"broker.id=1", &[]).unwrap_err(), ConfigError::Missing("zookeeper.connect"));
}

#[test]
fn the_shipped_files_hold_only_valid_settings() {
    let read = |name| {
        properties::read(&Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).join(name))
            .unwrap()
    };
    let mut file = read("config/server.properties");
    file.extend(read("config/classroom.properties"));
    for name in file.keys() {
        assert!(table::broker_setting(name).is_some(), "{name}");
    }
    Settings::new(file).unwrap();
}

#[test]
fn the_shipped_files_wait_a_minute_or_more_for_zookeeper() {
    let folder = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).join("config");
    for name in ["server.properties", "classroom.properties"] {
        let file = properties::read(&folder.join(name)).unwrap();
        assert!(file["zookeeper.connection.timeout.ms"].parse::<u32>().unwrap() >= 60_000);
    }
}

#[test]
fn a_bad_setting_is_named_in_the_error() {
    for (file, expected) in [
        ("num.partitions=many", "many for configuration num.partitions: Not a number of type INT"),
        ("num.partitions=0", "num.partitions: Value must be at least 1"),
        ("offsets.topic.replication.factor=40000", "Not a number of type SHORT"),
        ("zurau.flush.dirty.ratio=1.5", "Value must be no more than 1"),
        ("delete.topic.enable=yes", "either true or false"),
        ("log.cleanup.policy=delete,shred", "must be one of: compact, delete"),
        ("log.message.format.version=2.9", "Not a version of Kafka"),
        ("log.retention.hours=0", "must be -1 (no limit) or at least 1"),
        ("inter.broker.protocol.version=4.0", "Not a version of Kafka from 0.8.0 to 3.9"),
        ("broker.id=1 node.id=2", "node.id must equal broker.id"),
        ("broker.id=1001", "reserved.broker.max.id"),
        ("replica.lag.time.max.ms=100", "replica.fetch.wait.max.ms"),
        ("listeners=localhost:9092", "Expected NAME://HOST:PORT"),
        ("listeners=INSIDE://:1", "not in listener.security.protocol.map"),
        ("listeners=PLAINTEXT://:1,PLAINTEXT://:2", "a name of its own"),
        ("listeners=PLAINTEXT://0.0.0.0:1", "set advertised.listeners"),
        ("listeners=PLAINTEXT://[::]:1", "set advertised.listeners"),
        ("listeners=A://:1 listener.security.protocol.map=A:PLAINTEXT", "one of: A"),
        ("control.plane.listener.name=PLAINTEXT", "other than the inter-broker one"),
        ("zurau.http.listener=9404", "zurau.http.listener: Expected HOST:PORT"),
        ("max.connections.per.ip.overrides=a", "Expected HOST:COUNT"),
    ] {
        let error = Settings::new(pairs(file)).unwrap_err().to_string();
        assert!(error.contains(expected), "{file}: {error}");
    }
}

#[test]
fn protection_that_cannot_be_given_stops_the_start() {
    for file in [
        "delegation.token.master.key=secret",
        "principal.builder.class=my.Builder",
        "listener.name.outside.plain.sasl.server.callback.handler.class=a.B",
        "authorizer.class.name=my.Authorizer",
        "authorizer.zookeeper.url=elsewhere:2181",
        "create.topic.policy.class.name=my.Policy",
        "listener.name.outside.max.connections.per.ip=1",
        "inter.broker.protocol.version=2.3",
        "zookeeper.metadata.migration.enable=true",
        "process.roles=broker",
        "remote.log.storage.system.enable=true",
        "delegation.token.secret.key=k",
        "listener.name.outside.ssl.engine.factory.class=my.Engines",
    ] {
        assert!(matches!(Settings::new(pairs(file)), Err(ConfigError::Refused { .. })), "{file}");
    }
    settings("zookeeper.set.acl=false authorizer.class.name= inter.broker.protocol.version=2.4.1");
}

#[test]
fn defaults_follow_the_level_of_the_file_or_else_of_the_cluster() {
    let newest = InterBrokerVersion::NEWEST;
    let timeouts = |it: &Settings| {
        (it.get(keys::ZOOKEEPER_SESSION_TIMEOUT_MS), it.get(keys::REPLICA_LAG_TIME_MAX_MS))
    };
    assert_eq!(timeouts(&settings("")), (6_000, 10_000));
    assert_eq!(timeouts(&settings("inter.broker.protocol.version=2.5")), (18_000, 30_000));
    let pinned = settings("inter.broker.protocol.version=2.4").in_cluster_at(newest).unwrap();
    assert_eq!((timeouts(&pinned), pinned.level()), ((6_000, 10_000), Default::default()));

    let joined = settings("replica.lag.time.max.ms=900").in_cluster_at(newest).unwrap();
    let joined = joined.with_layer(Layer::Broker, pairs("log.cleaner.threads=2")).unwrap();
    assert_eq!(timeouts(&joined), (18_000, 900));
    assert_eq!(joined.get(keys::INTER_BROKER_PROTOCOL_VERSION), "3.9-IV0");
    assert_eq!(joined.for_listener("PLAINTEXT").unwrap().level(), newest);
    assert_eq!(TopicConfig::resolve(&joined, &Properties::new()).max_message_bytes, 1_048_588);
    assert_eq!(joined.producer_id_expiration().as_secs(), 86_400);
    assert_eq!(
        settings("transactional.id.expiration.ms=7000").producer_id_expiration().as_secs(),
        7
    );
}

#[test]
fn from_level_3_0_the_message_format_is_always_the_newest() {
    let format = |level| {
        let settings = settings(&format!("inter.broker.protocol.version={level}"));
        TopicConfig::resolve(&settings, &pairs("message.format.version=0.10.2")).message_format
    };
    assert_eq!(["2.8", "3.0"].map(format), [MessageFormat::V1, MessageFormat::V2]);
}

#[test]
fn a_later_setting_works_or_is_reported() {
    let file = settings(
        "node.id=4 compression.zstd.level=9 num.io.threads=8 process.roles= \
         listener.name.plaintext.max.connection.creation.rate=5",
    );
    assert_eq!(file.get(keys::BROKER_ID), 4);
    let reported = BTreeSet::from_iter(file.without_effect().into_iter().map(|(name, _)| name));
    let names = ["compression.zstd.level", "listener.name.plaintext.max.connection.creation.rate"];
    assert_eq!(reported, names.map(str::to_owned).into());

    let overrides = pairs("message.timestamp.difference.max.ms=9 message.timestamp.after.max.ms=2");
    let topic = TopicConfig::resolve(&file, &overrides);
    assert_eq!(
        (topic.message_timestamp_before_max_ms, topic.message_timestamp_after_max_ms),
        (9, 2)
    );
    let tiered = TopicConfig::validate(&pairs("remote.storage.enable=true"));
    assert!(matches!(tiered, Err(ConfigError::Refused { .. })));
}

#[test]
fn a_topic_is_given_nothing_that_the_release_of_its_level_cannot_read() {
    let takes =
        |level: &str, given| TopicConfig::validate_at(level.parse().unwrap(), &pairs(given));
    for later in ["message.timestamp.after.max.ms=1", "message.format.version=2.8"] {
        assert!(takes("2.4", later).is_err(), "{later}");
        assert_eq!(takes("2.8-IV0", later), Ok(()));
    }
    assert!(takes("2.8", "message.format.version=3.0").is_err());
}

#[test]
fn level_2_4_lists_a_later_setting_only_where_it_is_set() {
    let lists = |file, name| settings(file).describe_broker().iter().any(|it| it.name == name);
    assert!(!lists("", "fetch.max.bytes"));
    assert!(lists("fetch.max.bytes=2000", "fetch.max.bytes"));
    assert!(lists("inter.broker.protocol.version=3.9", "fetch.max.bytes"));
}

#[test]
fn listeners_fall_back_on_the_older_settings() {
    let show = |endpoints: Vec<_>| itertools::join(endpoints, ",");
    assert_eq!(show(settings("").advertised_listeners()), "PLAINTEXT://:9092");
    let old = settings("host.name=inside port=1 advertised.host.name=outside");
    assert_eq!(show(old.listeners()), "PLAINTEXT://inside:1");
    assert_eq!(show(old.advertised_listeners()), "PLAINTEXT://outside:1");
    let named = settings(
        "listeners=in://[::1]:0,out://:0 inter.broker.listener.name=in \
         listener.security.protocol.map=IN:PLAINTEXT,out:plaintext",
    );
    assert_eq!(show(named.advertised_listeners()), "IN://[::1]:0,OUT://:0");
    assert_eq!(named.inter_broker_listener(), "IN");
}

#[test]
fn a_topic_inherits_the_finest_unit_that_is_set() {
    let retention = |file| TopicConfig::resolve(&settings(file), &Properties::new()).retention_ms;
    assert_eq!(retention("log.retention.hours=2"), Some(7_200_000));
    assert_eq!(retention("log.retention.hours=2 log.retention.minutes=1"), Some(60_000));
    assert_eq!(retention("log.retention.ms=5 log.retention.minutes=1"), Some(5));
    assert_eq!(retention("log.retention.hours=-1"), None);
}

#[test]
fn overrides_are_typed_and_a_bad_one_is_passed_over() {
    let overrides = pairs(
        "cleanup.policy=compact,delete message.format.version=0.10.2 segment.bytes=-5 \
         leader.replication.throttled.replicas=0:1,2:3 follower.replication.throttled.replicas=*",
    );
    let config = TopicConfig::resolve(&settings("log.segment.bytes=99"), &overrides);
    assert_eq!(config.cleanup_policy, topic::CleanupPolicy { delete: true, compact: true });
    assert_eq!(config.message_format, MessageFormat::V1);
    assert_eq!(config.segment_bytes, 99);
    assert!(config.leader_throttled_replicas.contains(2, BrokerId(3)));
    assert!(!config.leader_throttled_replicas.contains(2, BrokerId(1)));
    assert!(config.follower_throttled_replicas.contains(9, BrokerId(9)));
}

#[test]
fn a_brokers_setting_that_is_given_to_a_topic_gets_the_topics_name_for_it() {
    let hint = |name| TopicConfig::validate_name(name).unwrap_err().to_string();
    assert!(hint("log.retention.ms").ends_with("for a topic, set retention.ms)"));
    assert!(hint("message.max.bytes").ends_with("for a topic, set max.message.bytes)"));
    assert!(hint("log.roll.hours").ends_with("set segment.ms in milliseconds)"));
    assert!(hint("num.partitions").ends_with("which no topic can override)"));
    assert!(hint("retension.ms").ends_with("(did you mean retention.ms?)"));
}

#[test]
fn overrides_are_refused_in_kafkas_words() {
    let error = |text| TopicConfig::validate(&pairs(text)).unwrap_err().to_string();
    assert_eq!(error("nope=1"), "Unknown topic config name: nope");
    assert_eq!(
        error("retention.ms=abc"),
        "Invalid value abc for configuration retention.ms: Not a number of type LONG"
    );
    assert!(error("min.compaction.lag.ms=2 max.compaction.lag.ms=1").starts_with("conflict"));
    assert!(error("leader.replication.throttled.replicas=1").contains("[partitionId]:[brokerId]"));
}

#[test]
fn a_dynamic_layer_takes_only_what_can_change_live() {
    let error = |layer, text| settings("").with_layer(layer, pairs(text)).unwrap_err().to_string();
    assert!(error(Layer::Broker, "log.retention.hours=1").starts_with("Cannot update these"));
    assert!(error(Layer::ClusterDefault, "listeners=PLAINTEXT://:1").contains("broker id must"));
    assert!(error(Layer::Broker, "listeners=PLAINTEXT://:1").ends_with("file and restart"));
    assert!(error(Layer::Broker, "log.retension.ms=1").contains("did you mean log.retention.ms?"));
    assert!(error(Layer::Broker, "log.cleaner.threads=500").contains("dedupe.buffer.size"));
}

#[test]
fn topics_follow_the_layers_under_their_own_overrides() {
    let live = LiveSettings::new(settings("log.retention.hours=1"));
    let topics = TopicConfigs::new(live.clone());
    let [plain, own] = ["plain", "own"].map(|name| TopicName::new(name).unwrap());
    topics.set_overrides(&own, pairs("retention.ms=7"));
    let watch = live.watch();

    let errors = live.set_layer(Layer::ClusterDefault, pairs("log.retention.ms=5 port=1"));
    live.set_layer(Layer::Broker, pairs("message.max.bytes=9"));
    topics.refresh();

    assert_eq!(errors, [ConfigError::ReadOnly("port".into())]);
    assert!(watch.has_changed().unwrap());
    assert_eq!(topics.get(&plain).retention_ms, Some(5));
    assert_eq!((topics.get(&own).retention_ms, topics.get(&own).max_message_bytes), (Some(7), 9));
}

#[test]
fn synonyms_come_in_order_of_precedence() {
    let settings = settings("log.retention.hours=1");
    let settings = settings.with_layer(Layer::ClusterDefault, pairs("log.retention.ms=5")).unwrap();
    let described = settings.describe_topic(&pairs("retention.ms=7"));
    let retention = described.iter().find(|entry| entry.name == "retention.ms").unwrap();
    let chain = retention.synonyms.iter().map(|one| (one.source, one.name.as_str()));
    assert_eq!(
        chain.collect::<Vec<_>>(),
        [
            (Source::Topic, "retention.ms"),
            (Source::DynamicDefault, "log.retention.ms"),
            (Source::File, "log.retention.hours"),
            (Source::Default, "log.retention.hours"),
        ]
    );
}
