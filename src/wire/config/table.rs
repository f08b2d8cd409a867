//! The table of settings: every one that Kafka 2.4.1 or 3.9 has, and zurau's own.
//!
//! A row gives the name, then `or` the default, the valid range, and where it can be changed if
//! not only in the file. Only a setting that works has a key, and the compiler reports a key that
//! nothing reads, so the table cannot claim more than the broker does. A default is that of
//! level 2.4; the table of levels has those that changed since.

use std::sync::LazyLock;

use super::definition::Range::{self, Between, Offsets, OneOf, Release, Replicas};
use super::definition::Support::{NoMeaning, Refused, Works};
use super::definition::{FromValue, Type};
use super::{Secret, Setting};

const INT_MAX: &str = "2147483647";
const LONG_MAX: &str = "9223372036854775807";
const EACH_AS_ITSELF: &str =
    "PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL";
const MINUTE: i64 = 60_000;
const HOUR: i64 = 60 * MINUTE;

/// Kafka's authorizer and its forerunner, which decide alike by the same znodes.
pub const AUTHORIZERS: [&str; 2] =
    ["kafka.security.authorizer.AclAuthorizer", "kafka.security.auth.SimpleAclAuthorizer"];
pub const RACK_AWARE_SELECTOR: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
const SELECTORS: Range = OneOf(&[RACK_AWARE_SELECTOR]);
/// The classes that Kafka uses when none is named, and whose work zurau does itself.
pub const BUILT_IN_CLASSES: [&str; 4] = [
    "org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder",
    "org.apache.kafka.common.security.plain.internals.PlainServerCallbackHandler",
    "org.apache.kafka.common.security.scram.internals.ScramServerCallbackHandler",
    "org.apache.kafka.common.security.ssl.DefaultSslEngineFactory",
];
const CODECS: Range = OneOf(&["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"]);
const CODEC_IDS: Range = Between(0, 4);
const POLICIES: Range = OneOf(&["compact", "delete"]);
const CLOCKS: Range = OneOf(&["CreateTime", "LogAppendTime"]);
const RATIO: Range = Between(0, 1);
const CLIENT_AUTH: Range = OneOf(&["required", "requested", "none"]);
const PORTS: Range = Between(0, 65_535);

// Each of these completes "zurau ...".
const NO_POOLS: &str = "sizes its own thread pools";
const NO_QUEUE: &str = "has no shared request queue";
const NO_PURGATORY: &str = "drops a waiting request as soon as it is answered";
const NO_JMX: &str = "serves Prometheus metrics instead of JMX";
const NO_WINDOWS: &str = "throttles with token buckets, and keeps no windows of samples";
const KERNEL_BUFFERS: &str = "leaves the size of this buffer to the kernel";
const NO_ZOOKEEPER_TUNING: &str = "paces its ZooKeeper requests itself";
const NO_PROVIDERS: &str = "has one implementation of TLS";
const NO_TOKENS: &str = "has no delegation tokens";
const NO_KERBEROS: &str = "has no Kerberos or OAuth";
const NO_REVOCATION: &str = "does not check certificates for revocation";
const ONE_ENSEMBLE: &str = "keeps ACLs in the ZooKeeper of zookeeper.connect";
const NO_KRAFT: &str = "has no KRaft mode, and cannot migrate a cluster to it";
const NO_TIERS: &str = "has no tiered storage";
const CLASSIC_GROUPS: &str = "has only the classic group protocol";
const DEFAULT_LEVELS: &str = "compresses at each codec's default level";
const OWN_LIMITS: &str = "has its own value for this limit or delay";
const ALWAYS_VERIFIES: &str = "always verifies a transaction's partitions";
const RATE_BY_ADDRESS: &str = "limits the rate of new connections only for each address";
const OWN_CERTIFICATE_CHECKS: &str = "has its own checks of a new certificate";
const STABLE_ONLY: &str = "serves only the stable versions";
pub const NO_JAVA: &str = "cannot load Java classes";

macro_rules! working {
    ($($key:ident: $rust:ty = $name:literal $(.$method:ident($($argument:expr)?))*;)*) => {
        /// The broker settings that work.
        pub mod keys {
            use crate::config::{Key, Secret};
            $(pub const $key: Key<$rust> = Key::new($name);)*
        }

        const WORKING: &[Setting] =
            &[$(Setting::new($name, <$rust>::TYPE, Works)$(.$method($($argument)?))*),*];
    };
}

macro_rules! not_working {
    ($table:ident: $($support:expr => {
        $($kind:ident $name:literal $(.$method:ident($($argument:expr)?))*;)*
    })*) => {
        const $table: &[Setting] =
            &[$($(Setting::new($name, Type::$kind, $support)$(.$method($($argument)?))*,)*)*];
    };
}

macro_rules! of_topics {
    ($(
        $kind:ident $name:literal $(.$method:ident($($argument:expr)?))*
        $(=> $($key:ident $(* $unit:ident)?),+)?;
    )*) => {
        pub const TOPIC_SETTINGS: &[Setting] = &[$(
            Setting::new($name, Type::$kind, Works)$(.$method($($argument)?))*
                .inherits(&[$($((keys::$key.name, 1 $(* $unit)?)),+)?])
        ),*];
    };
}

pub fn all() -> impl Iterator<Item = &'static Setting> {
    broker_settings().chain(TOPIC_SETTINGS).chain(QUOTAS).chain(IP_QUOTAS)
}

pub fn broker_settings() -> impl Iterator<Item = &'static Setting> {
    static LATER: LazyLock<Vec<Setting>> =
        LazyLock::new(|| LATER_NOT_WORKING.iter().map(|setting| setting.later()).collect());
    WORKING.iter().chain(NOT_WORKING).chain(&*LATER)
}

pub fn broker_setting(name: &str) -> Option<&'static Setting> {
    broker_settings().find(|setting| setting.name == name)
}

pub fn topic_setting(name: &str) -> Option<&'static Setting> {
    TOPIC_SETTINGS.iter().find(|setting| setting.name == name)
}

working! {
    // Identity and ZooKeeper
    BROKER_ID: i32 = "broker.id".or("-1").min(-1);
    NODE_ID: i32 = "node.id".or("-1").min(-1).later();
    BROKER_ID_GENERATION_ENABLE: bool = "broker.id.generation.enable".or("true");
    RESERVED_BROKER_MAX_ID: i32 = "reserved.broker.max.id".or("1000").min(0);
    BROKER_RACK: Option<String> = "broker.rack";
    INTER_BROKER_PROTOCOL_VERSION: String =
        "inter.broker.protocol.version".or("2.4-IV1").within(Release);
    ZOOKEEPER_CONNECT: String = "zookeeper.connect".or("");
    ZOOKEEPER_SESSION_TIMEOUT_MS: i32 = "zookeeper.session.timeout.ms".or("6000").min(1);
    ZOOKEEPER_CONNECTION_TIMEOUT_MS: Option<i32> = "zookeeper.connection.timeout.ms".min(1);

    // TLS to ZooKeeper
    ZOOKEEPER_SSL_CLIENT_ENABLE: bool = "zookeeper.ssl.client.enable".or("false");
    ZOOKEEPER_CLIENT_CNXN_SOCKET: Option<String> = "zookeeper.clientCnxnSocket";
    ZOOKEEPER_SSL_KEYSTORE_LOCATION: Option<String> = "zookeeper.ssl.keystore.location".file_only();
    ZOOKEEPER_SSL_KEYSTORE_TYPE: Option<String> = "zookeeper.ssl.keystore.type".file_only();
    ZOOKEEPER_SSL_KEYSTORE_PASSWORD: Option<Secret> = "zookeeper.ssl.keystore.password".file_only();
    ZOOKEEPER_SSL_TRUSTSTORE_LOCATION: Option<String> =
        "zookeeper.ssl.truststore.location".file_only();
    ZOOKEEPER_SSL_TRUSTSTORE_TYPE: Option<String> = "zookeeper.ssl.truststore.type".file_only();
    ZOOKEEPER_SSL_TRUSTSTORE_PASSWORD: Option<Secret> =
        "zookeeper.ssl.truststore.password".file_only();
    ZOOKEEPER_SSL_PROTOCOL: String = "zookeeper.ssl.protocol".or("TLSv1.2");
    ZOOKEEPER_SSL_ENABLED_PROTOCOLS: Vec<String> = "zookeeper.ssl.enabled.protocols".or("");
    ZOOKEEPER_SSL_CIPHER_SUITES: Vec<String> = "zookeeper.ssl.cipher.suites".or("");
    ZOOKEEPER_SSL_ENDPOINT_IDENTIFICATION_ALGORITHM: String =
        "zookeeper.ssl.endpoint.identification.algorithm".or("HTTPS");

    // TLS and SASL
    SSL_KEYSTORE_LOCATION: Option<String> = "ssl.keystore.location".per_listener();
    SSL_KEYSTORE_TYPE: String = "ssl.keystore.type".or("JKS").per_listener();
    SSL_KEYSTORE_PASSWORD: Option<Secret> = "ssl.keystore.password".per_listener();
    SSL_KEY_PASSWORD: Option<Secret> = "ssl.key.password".per_listener();
    SSL_TRUSTSTORE_LOCATION: Option<String> = "ssl.truststore.location".per_listener();
    SSL_TRUSTSTORE_TYPE: String = "ssl.truststore.type".or("JKS").per_listener();
    SSL_TRUSTSTORE_PASSWORD: Option<Secret> = "ssl.truststore.password".per_listener();
    SSL_KEYSTORE_KEY: Option<Secret> = "ssl.keystore.key".per_listener();
    SSL_KEYSTORE_CERTIFICATE_CHAIN: Option<Secret> =
        "ssl.keystore.certificate.chain".per_listener();
    SSL_TRUSTSTORE_CERTIFICATES: Option<Secret> = "ssl.truststore.certificates".per_listener();
    SSL_CLIENT_AUTH: String =
        "ssl.client.auth".or("none").within(CLIENT_AUTH).per_broker().at_start();
    SSL_PRINCIPAL_MAPPING_RULES: String = "ssl.principal.mapping.rules".or("DEFAULT");
    SSL_ENABLED_PROTOCOLS: Vec<String> =
        "ssl.enabled.protocols".or("TLSv1.2,TLSv1.1,TLSv1").per_broker().at_start();
    SSL_CIPHER_SUITES: Vec<String> = "ssl.cipher.suites".or("").per_broker().at_start();
    SSL_ENDPOINT_IDENTIFICATION_ALGORITHM: String =
        "ssl.endpoint.identification.algorithm".or("https").per_broker().at_start();
    SASL_ENABLED_MECHANISMS: Vec<String> =
        "sasl.enabled.mechanisms".or("GSSAPI").per_broker().at_start();
    SASL_MECHANISM_INTER_BROKER_PROTOCOL: String =
        "sasl.mechanism.inter.broker.protocol".or("GSSAPI").per_broker().at_start();
    SASL_JAAS_CONFIG: Option<Secret> = "sasl.jaas.config".per_listener();
    CONNECTIONS_MAX_REAUTH_MS: i64 = "connections.max.reauth.ms".or("0");
    CONNECTION_FAILED_AUTHENTICATION_DELAY_MS: i32 =
        "connection.failed.authentication.delay.ms".or("100").min(0);

    // Passwords that are stored in ZooKeeper
    PASSWORD_ENCODER_SECRET: Option<Secret> = "password.encoder.secret";
    PASSWORD_ENCODER_OLD_SECRET: Option<Secret> = "password.encoder.old.secret";
    PASSWORD_ENCODER_CIPHER_ALGORITHM: String =
        "password.encoder.cipher.algorithm".or("AES/CBC/PKCS5Padding");
    PASSWORD_ENCODER_KEYFACTORY_ALGORITHM: Option<String> = "password.encoder.keyfactory.algorithm";
    PASSWORD_ENCODER_KEY_LENGTH: i32 = "password.encoder.key.length".or("128").min(8);
    PASSWORD_ENCODER_ITERATIONS: i32 = "password.encoder.iterations".or("4096").min(1024);

    // Access control
    AUTHORIZER_CLASS_NAME: String = "authorizer.class.name".or("");
    SUPER_USERS: String = "super.users".or("");
    ALLOW_EVERYONE_IF_NO_ACL_FOUND: bool = "allow.everyone.if.no.acl.found".or("false");
    ZOOKEEPER_SET_ACL: bool = "zookeeper.set.acl".or("false");

    // Listeners and connections
    LISTENERS: Option<String> = "listeners".per_broker().at_start();
    ADVERTISED_LISTENERS: Option<String> = "advertised.listeners".per_broker().at_start();
    LISTENER_SECURITY_PROTOCOL_MAP: String =
        "listener.security.protocol.map".or(EACH_AS_ITSELF).per_broker().at_start();
    INTER_BROKER_LISTENER_NAME: Option<String> = "inter.broker.listener.name";
    SECURITY_INTER_BROKER_PROTOCOL: String = "security.inter.broker.protocol".or("PLAINTEXT");
    CONTROL_PLANE_LISTENER_NAME: Option<String> = "control.plane.listener.name";
    HOST_NAME: String = "host.name".or("");
    PORT: i32 = "port".or("9092").within(PORTS);
    ADVERTISED_HOST_NAME: Option<String> = "advertised.host.name";
    ADVERTISED_PORT: Option<i32> = "advertised.port".within(PORTS);
    ZURAU_HTTP_LISTENER: Option<String> = "zurau.http.listener";
    ZURAU_HTTP_ALLOW_ANONYMOUS: bool = "zurau.http.allow.anonymous".or("false");
    SOCKET_SEND_BUFFER_BYTES: i32 = "socket.send.buffer.bytes".or("102400");
    SOCKET_RECEIVE_BUFFER_BYTES: i32 = "socket.receive.buffer.bytes".or("102400");
    SOCKET_REQUEST_MAX_BYTES: i32 = "socket.request.max.bytes".or("104857600").min(1);
    QUEUED_MAX_REQUEST_BYTES: i64 = "queued.max.request.bytes".or("-1");
    CONNECTIONS_MAX_IDLE_MS: i64 = "connections.max.idle.ms".or("600000");
    MAX_CONNECTIONS: i32 = "max.connections".or(INT_MAX).min(0).cluster_wide();
    MAX_CONNECTIONS_PER_IP: i32 = "max.connections.per.ip".or(INT_MAX).min(0).cluster_wide();
    MAX_CONNECTIONS_PER_IP_OVERRIDES: String =
        "max.connections.per.ip.overrides".or("").cluster_wide();
    REQUEST_TIMEOUT_MS: i32 = "request.timeout.ms".or("30000").min(1);

    // Topics and the controller
    AUTO_CREATE_TOPICS_ENABLE: bool = "auto.create.topics.enable".or("true");
    NUM_PARTITIONS: i32 = "num.partitions".or("1").min(1);
    DEFAULT_REPLICATION_FACTOR: i32 = "default.replication.factor".or("1");
    DELETE_TOPIC_ENABLE: bool = "delete.topic.enable".or("true");
    AUTO_LEADER_REBALANCE_ENABLE: bool = "auto.leader.rebalance.enable".or("true");
    LEADER_IMBALANCE_CHECK_INTERVAL_SECONDS: i64 =
        "leader.imbalance.check.interval.seconds".or("300").min(1);
    LEADER_IMBALANCE_PER_BROKER_PERCENTAGE: i32 = "leader.imbalance.per.broker.percentage".or("10");
    CONTROLLER_SOCKET_TIMEOUT_MS: i32 = "controller.socket.timeout.ms".or("30000").min(1);
    CONTROLLED_SHUTDOWN_ENABLE: bool = "controlled.shutdown.enable".or("true");
    CONTROLLED_SHUTDOWN_MAX_RETRIES: i32 = "controlled.shutdown.max.retries".or("3");
    CONTROLLED_SHUTDOWN_RETRY_BACKOFF_MS: i64 = "controlled.shutdown.retry.backoff.ms".or("5000");

    // What topics inherit
    COMPRESSION_TYPE: String = "compression.type".or("producer").within(CODECS).cluster_wide();
    LOG_CLEANUP_POLICY: Vec<String> =
        "log.cleanup.policy".or("delete").within(POLICIES).cluster_wide();
    LOG_CLEANER_DELETE_RETENTION_MS: i64 =
        "log.cleaner.delete.retention.ms".or("86400000").cluster_wide();
    LOG_CLEANER_MAX_COMPACTION_LAG_MS: i64 =
        "log.cleaner.max.compaction.lag.ms".or(LONG_MAX).cluster_wide();
    LOG_CLEANER_MIN_COMPACTION_LAG_MS: i64 =
        "log.cleaner.min.compaction.lag.ms".or("0").cluster_wide();
    LOG_CLEANER_MIN_CLEANABLE_RATIO: f64 =
        "log.cleaner.min.cleanable.ratio".or("0.5").within(RATIO).cluster_wide();
    LOG_FLUSH_INTERVAL_MESSAGES: i64 =
        "log.flush.interval.messages".or(LONG_MAX).min(1).cluster_wide();
    LOG_FLUSH_INTERVAL_MS: Option<i64> = "log.flush.interval.ms".min(0).cluster_wide();
    LOG_FLUSH_SCHEDULER_INTERVAL_MS: i64 = "log.flush.scheduler.interval.ms".or(LONG_MAX).min(0);
    LOG_INDEX_INTERVAL_BYTES: i32 = "log.index.interval.bytes".or("4096").min(0).cluster_wide();
    LOG_INDEX_SIZE_MAX_BYTES: i32 = "log.index.size.max.bytes".or("10485760").min(4).cluster_wide();
    LOG_MESSAGE_DOWNCONVERSION_ENABLE: bool =
        "log.message.downconversion.enable".or("true").cluster_wide();
    LOG_MESSAGE_FORMAT_VERSION: String = "log.message.format.version".or("2.4-IV1").within(Release);
    LOG_MESSAGE_TIMESTAMP_DIFFERENCE_MAX_MS: i64 =
        "log.message.timestamp.difference.max.ms".or(LONG_MAX).min(0).cluster_wide();
    LOG_MESSAGE_TIMESTAMP_BEFORE_MAX_MS: i64 =
        "log.message.timestamp.before.max.ms".or(LONG_MAX).min(0).cluster_wide().later();
    LOG_MESSAGE_TIMESTAMP_AFTER_MAX_MS: i64 =
        "log.message.timestamp.after.max.ms".or(LONG_MAX).min(0).cluster_wide().later();
    LOG_MESSAGE_TIMESTAMP_TYPE: String =
        "log.message.timestamp.type".or("CreateTime").within(CLOCKS).cluster_wide();
    LOG_PREALLOCATE: bool = "log.preallocate".or("false").cluster_wide();
    LOG_RETENTION_BYTES: i64 = "log.retention.bytes".or("-1").cluster_wide();
    LOG_RETENTION_MS: Option<i64> = "log.retention.ms".cluster_wide();
    LOG_RETENTION_MINUTES: Option<i32> = "log.retention.minutes";
    LOG_RETENTION_HOURS: i32 = "log.retention.hours".or("168");
    LOG_ROLL_MS: Option<i64> = "log.roll.ms".min(1).cluster_wide();
    LOG_ROLL_HOURS: i32 = "log.roll.hours".or("168").min(1);
    LOG_ROLL_JITTER_MS: Option<i64> = "log.roll.jitter.ms".min(0).cluster_wide();
    LOG_ROLL_JITTER_HOURS: i32 = "log.roll.jitter.hours".or("0").min(0);
    LOG_SEGMENT_BYTES: i32 = "log.segment.bytes".or("1073741824").min(14).cluster_wide();
    LOG_SEGMENT_DELETE_DELAY_MS: i64 =
        "log.segment.delete.delay.ms".or("60000").min(0).cluster_wide();
    MESSAGE_MAX_BYTES: i32 = "message.max.bytes".or("1000012").min(0).cluster_wide();
    MIN_INSYNC_REPLICAS: i32 = "min.insync.replicas".or("1").min(1).cluster_wide();
    UNCLEAN_LEADER_ELECTION_ENABLE: bool =
        "unclean.leader.election.enable".or("false").cluster_wide();

    // Storage
    LOG_DIRS: Option<String> = "log.dirs";
    LOG_DIR: String = "log.dir".or("/tmp/kafka-logs");
    NUM_RECOVERY_THREADS_PER_DATA_DIR: i32 =
        "num.recovery.threads.per.data.dir".or("1").min(1).cluster_wide();
    ZURAU_TRACE_ENABLE: bool = "zurau.trace.enable".or("false");
    ZURAU_FLUSH_DIRTY_RATIO: f64 = "zurau.flush.dirty.ratio".or("0.1").within(RATIO);
    ZURAU_FLUSH_DIRTY_EXPIRE_MS: i64 = "zurau.flush.dirty.expire.ms".or("30000").min(0);
    ZURAU_METRICS_ENABLE: bool = "zurau.metrics.enable".or("true");
    ZURAU_METRICS_LAG_INTERVAL_MS: i64 = "zurau.metrics.lag.interval.ms".or("10000").min(100);
    ZURAU_LOG_CHECK_BYTES_PER_SECOND: i64 =
        "zurau.log.check.bytes.per.second".or("8388608").min(0).cluster_wide();
    ZURAU_LOG_CHECK_INTERVAL_MS: i64 = "zurau.log.check.interval.ms".or("30000").min(1);
    ZURAU_LOG_DISCARD_DAMAGED: Vec<String> =
        "zurau.log.discard.damaged".or("").within(Offsets).cluster_wide();
    LOG_FLUSH_OFFSET_CHECKPOINT_INTERVAL_MS: i32 =
        "log.flush.offset.checkpoint.interval.ms".or("60000").min(0);
    LOG_FLUSH_START_OFFSET_CHECKPOINT_INTERVAL_MS: i32 =
        "log.flush.start.offset.checkpoint.interval.ms".or("60000").min(0);
    LOG_RETENTION_CHECK_INTERVAL_MS: i64 = "log.retention.check.interval.ms".or("300000").min(1);
    LOG_CLEANER_ENABLE: bool = "log.cleaner.enable".or("true");
    LOG_CLEANER_THREADS: i32 = "log.cleaner.threads".or("1").min(1).cluster_wide();
    LOG_CLEANER_BACKOFF_MS: i64 = "log.cleaner.backoff.ms".or("15000").min(0).cluster_wide();
    LOG_CLEANER_DEDUPE_BUFFER_SIZE: i64 =
        "log.cleaner.dedupe.buffer.size".or("134217728").cluster_wide();
    LOG_CLEANER_IO_BUFFER_SIZE: i32 =
        "log.cleaner.io.buffer.size".or("524288").min(0).cluster_wide();
    LOG_CLEANER_IO_BUFFER_LOAD_FACTOR: f64 =
        "log.cleaner.io.buffer.load.factor".or("0.9").within(RATIO).cluster_wide();
    LOG_CLEANER_IO_MAX_BYTES_PER_SECOND: f64 =
        "log.cleaner.io.max.bytes.per.second".or("1.7976931348623157E308").min(1).cluster_wide();

    // Replication
    REPLICA_LAG_TIME_MAX_MS: i64 = "replica.lag.time.max.ms".or("10000").min(1);
    REPLICA_HIGH_WATERMARK_CHECKPOINT_INTERVAL_MS: i64 =
        "replica.high.watermark.checkpoint.interval.ms".or("5000").min(1);
    NUM_REPLICA_FETCHERS: i32 = "num.replica.fetchers".or("1").min(1).cluster_wide();
    REPLICA_FETCH_BACKOFF_MS: i32 = "replica.fetch.backoff.ms".or("1000").min(0);
    REPLICA_FETCH_MIN_BYTES: i32 = "replica.fetch.min.bytes".or("1");
    REPLICA_FETCH_MAX_BYTES: i32 = "replica.fetch.max.bytes".or("1048576").min(0);
    REPLICA_FETCH_RESPONSE_MAX_BYTES: i32 =
        "replica.fetch.response.max.bytes".or("10485760").min(0);
    REPLICA_FETCH_WAIT_MAX_MS: i32 = "replica.fetch.wait.max.ms".or("500");
    REPLICA_SOCKET_TIMEOUT_MS: i32 = "replica.socket.timeout.ms".or("30000").min(1);
    REPLICA_SELECTOR_CLASS: Option<String> = "replica.selector.class".within(SELECTORS);
    FETCH_MAX_BYTES: Option<i32> = "fetch.max.bytes".min(1024).later();
    MAX_INCREMENTAL_FETCH_SESSION_CACHE_SLOTS: i32 =
        "max.incremental.fetch.session.cache.slots".or("1000").min(0);

    // Quotas
    QUOTA_PRODUCER_DEFAULT: i64 = "quota.producer.default".or(LONG_MAX).min(1);
    QUOTA_CONSUMER_DEFAULT: i64 = "quota.consumer.default".or(LONG_MAX).min(1);
    QUOTA_WINDOW_SIZE_SECONDS: i32 = "quota.window.size.seconds".or("1").min(1);
    ZURAU_QUOTA_MUTE_NEW_CONNECTIONS: bool = "zurau.quota.mute.new.connections".or("false");
    REPLICATION_QUOTA_WINDOW_SIZE_SECONDS: i32 =
        "replication.quota.window.size.seconds".or("1").min(1);
    LEADER_REPLICATION_THROTTLED_RATE: i64 =
        "leader.replication.throttled.rate".or(LONG_MAX).min(0).dynamic_only();
    FOLLOWER_REPLICATION_THROTTLED_RATE: i64 =
        "follower.replication.throttled.rate".or(LONG_MAX).min(0).dynamic_only();
    REPLICA_ALTER_LOG_DIRS_IO_MAX_BYTES_PER_SECOND: i64 =
        "replica.alter.log.dirs.io.max.bytes.per.second".or(LONG_MAX).min(0).dynamic_only();
    ZURAU_REBALANCE_JOURNAL: Option<String> = "zurau.rebalance.journal".dynamic_only();

    // Groups
    GROUP_INITIAL_REBALANCE_DELAY_MS: i32 = "group.initial.rebalance.delay.ms".or("3000");
    GROUP_MIN_SESSION_TIMEOUT_MS: i32 = "group.min.session.timeout.ms".or("6000");
    GROUP_MAX_SESSION_TIMEOUT_MS: i32 = "group.max.session.timeout.ms".or("1800000");
    GROUP_MAX_SIZE: i32 = "group.max.size".or(INT_MAX).min(1);
    OFFSET_METADATA_MAX_BYTES: i32 = "offset.metadata.max.bytes".or("4096");
    OFFSETS_COMMIT_REQUIRED_ACKS: i16 = "offsets.commit.required.acks".or("-1").min(-1);
    OFFSETS_COMMIT_TIMEOUT_MS: i32 = "offsets.commit.timeout.ms".or("5000").min(1);
    OFFSETS_LOAD_BUFFER_SIZE: i32 = "offsets.load.buffer.size".or("5242880").min(1);
    OFFSETS_RETENTION_MINUTES: i32 = "offsets.retention.minutes".or("10080").min(1);
    OFFSETS_RETENTION_CHECK_INTERVAL_MS: i64 =
        "offsets.retention.check.interval.ms".or("600000").min(1);
    OFFSETS_TOPIC_COMPRESSION_CODEC: i32 =
        "offsets.topic.compression.codec".or("0").within(CODEC_IDS);
    OFFSETS_TOPIC_NUM_PARTITIONS: i32 = "offsets.topic.num.partitions".or("50").min(1);
    OFFSETS_TOPIC_REPLICATION_FACTOR: i16 = "offsets.topic.replication.factor".or("3").min(1);
    OFFSETS_TOPIC_SEGMENT_BYTES: i32 = "offsets.topic.segment.bytes".or("104857600").min(1);

    // Transactions
    TRANSACTION_MAX_TIMEOUT_MS: i32 = "transaction.max.timeout.ms".or("900000").min(1);
    TRANSACTIONAL_ID_EXPIRATION_MS: i32 = "transactional.id.expiration.ms".or("604800000").min(1);
    PRODUCER_ID_EXPIRATION_MS: Option<i32> =
        "producer.id.expiration.ms".min(1).cluster_wide().later();
    TRANSACTION_ABORT_TIMED_OUT_TRANSACTION_CLEANUP_INTERVAL_MS: i32 =
        "transaction.abort.timed.out.transaction.cleanup.interval.ms".or("60000").min(1);
    TRANSACTION_REMOVE_EXPIRED_TRANSACTION_CLEANUP_INTERVAL_MS: i32 =
        "transaction.remove.expired.transaction.cleanup.interval.ms".or("3600000").min(1);
    TRANSACTION_STATE_LOG_LOAD_BUFFER_SIZE: i32 =
        "transaction.state.log.load.buffer.size".or("5242880").min(1);
    TRANSACTION_STATE_LOG_MIN_ISR: i32 = "transaction.state.log.min.isr".or("2").min(1);
    TRANSACTION_STATE_LOG_NUM_PARTITIONS: i32 =
        "transaction.state.log.num.partitions".or("50").min(1);
    TRANSACTION_STATE_LOG_REPLICATION_FACTOR: i16 =
        "transaction.state.log.replication.factor".or("3").min(1);
    TRANSACTION_STATE_LOG_SEGMENT_BYTES: i32 =
        "transaction.state.log.segment.bytes".or("104857600").min(1);
}

not_working! { NOT_WORKING:
    NoMeaning(NO_POOLS) => {
        Int "background.threads".or("10").cluster_wide();
        Int "num.io.threads".or("8").cluster_wide();
        Int "num.network.threads".or("3").cluster_wide();
        Int "num.replica.alter.log.dirs.threads";
    }
    NoMeaning(NO_QUEUE) => {
        Int "queued.max.requests".or("500");
    }
    NoMeaning(NO_PURGATORY) => {
        Int "delete.records.purgatory.purge.interval.requests".or("1");
        Int "fetch.purgatory.purge.interval.requests".or("1000");
        Int "producer.purgatory.purge.interval.requests".or("1000");
    }
    NoMeaning(NO_JMX) => {
        Int "kafka.metrics.polling.interval.secs".or("10");
        List "kafka.metrics.reporters".or("");
        List "metric.reporters".or("").cluster_wide();
        Int "metrics.num.samples".or("2");
        String "metrics.recording.level".or("INFO");
        Long "metrics.sample.window.ms".or("30000");
    }
    NoMeaning(KERNEL_BUFFERS) => {
        Int "replica.socket.receive.buffer.bytes".or("65536");
    }
    NoMeaning(NO_WINDOWS) => {
        Int "quota.window.num".or("11");
        Int "replication.quota.window.num".or("11");
        Int "alter.log.dirs.replication.quota.window.num".or("11");
        Int "alter.log.dirs.replication.quota.window.size.seconds".or("1");
    }
    NoMeaning(NO_ZOOKEEPER_TUNING) => {
        Int "zookeeper.max.in.flight.requests".or("10");
        Int "zookeeper.sync.time.ms".or("2000");
    }
    NoMeaning(NO_PROVIDERS) => {
        String "ssl.keymanager.algorithm".or("SunX509").per_broker();
        String "ssl.protocol".or("TLS").per_broker();
        String "ssl.secure.random.implementation".per_broker();
        String "ssl.trustmanager.algorithm".or("PKIX").per_broker();
    }
    // Without a master key there are no tokens for these to govern.
    NoMeaning(NO_TOKENS) => {
        Long "delegation.token.expiry.check.interval.ms".or("3600000");
        Long "delegation.token.expiry.time.ms".or("86400000");
        Long "delegation.token.max.lifetime.ms".or("604800000");
    }
    Refused(NO_TOKENS) => {
        Password "delegation.token.master.key";
    }
    // A listener or a client that would use Kerberos or OAuth is refused for its mechanism.
    NoMeaning(NO_KERBEROS) => {
        String "sasl.kerberos.kinit.cmd".or("/usr/bin/kinit").per_broker();
        Long "sasl.kerberos.min.time.before.relogin".or("60000").per_broker();
        List "sasl.kerberos.principal.to.local.rules".or("DEFAULT").per_broker();
        String "sasl.kerberos.service.name".per_broker();
        Double "sasl.kerberos.ticket.renew.jitter".or("0.05").per_broker();
        Double "sasl.kerberos.ticket.renew.window.factor".or("0.8").per_broker();
        Short "sasl.login.refresh.buffer.seconds".or("300").per_broker();
        Short "sasl.login.refresh.min.period.seconds".or("60").per_broker();
        Double "sasl.login.refresh.window.factor".or("0.8").per_broker();
        Double "sasl.login.refresh.window.jitter".or("0.05").per_broker();
    }
    Refused(NO_REVOCATION) => {
        Boolean "zookeeper.ssl.crl.enable".or("false");
        Boolean "zookeeper.ssl.ocsp.enable".or("false");
    }
    Refused(ONE_ENSEMBLE) => {
        String "authorizer.zookeeper.url";
    }
    Refused(NO_JAVA) => {
        Class "alter.config.policy.class.name";
        Class "client.quota.callback.class";
        Class "create.topic.policy.class.name";
        Class "principal.builder.class".per_broker();
        Class "sasl.client.callback.handler.class";
        Class "sasl.login.callback.handler.class";
        Class "sasl.login.class";
        Class "sasl.server.callback.handler.class";
        String "security.providers";
        String "ssl.provider".per_broker();
    }
}

// Kafka added these after 2.4.
not_working! { LATER_NOT_WORKING:
    Refused(NO_KRAFT) => {
        List "process.roles".or("");
        Boolean "zookeeper.metadata.migration.enable".or("false");
    }
    NoMeaning(NO_KRAFT) => {
        Int "broker.heartbeat.interval.ms".or("2000");
        Int "broker.session.timeout.ms".or("9000");
        String "controller.listener.names";
        Int "controller.quorum.append.linger.ms".or("25");
        List "controller.quorum.bootstrap.servers".or("");
        Int "controller.quorum.election.backoff.max.ms".or("1000");
        Int "controller.quorum.election.timeout.ms".or("1000");
        Int "controller.quorum.fetch.timeout.ms".or("2000");
        Int "controller.quorum.request.timeout.ms".or("2000");
        Int "controller.quorum.retry.backoff.ms".or("20");
        List "controller.quorum.voters".or("");
        String "early.start.listeners";
        Boolean "eligible.leader.replicas.enable".or("false");
        Int "initial.broker.registration.timeout.ms".or("60000");
        Long "log.dir.failure.timeout.ms".or("30000");
        Int "max.request.partition.size.limit".or("2000");
        String "metadata.log.dir";
        Long "metadata.log.max.record.bytes.between.snapshots".or("20971520");
        Long "metadata.log.max.snapshot.interval.ms".or("3600000");
        Int "metadata.log.segment.bytes".or("1073741824");
        Int "metadata.log.segment.min.bytes".or("8388608");
        Long "metadata.log.segment.ms".or("604800000");
        Int "metadata.max.idle.interval.ms".or("500");
        Long "metadata.max.retention.bytes".or("104857600");
        Long "metadata.max.retention.ms".or("604800000");
        String "sasl.mechanism.controller.protocol".or("GSSAPI");
        Long "server.max.startup.time.ms".or(LONG_MAX);
        Long "unclean.leader.election.interval.ms".or("300000");
        Int "zookeeper.metadata.migration.min.batch.size".or("200");
    }
    Refused(NO_TIERS) => {
        Boolean "remote.log.storage.system.enable".or("false");
    }
    NoMeaning(NO_TIERS) => {
        Long "log.local.retention.bytes".or("-2").cluster_wide();
        Long "log.local.retention.ms".or("-2").cluster_wide();
        Int "remote.fetch.max.wait.ms".or("500").cluster_wide();
        Long "remote.log.index.file.cache.total.size.bytes".or("1073741824").cluster_wide();
        Int "remote.log.manager.copier.thread.pool.size".or("-1");
        Long "remote.log.manager.copy.max.bytes.per.second".or(LONG_MAX).cluster_wide();
        Int "remote.log.manager.copy.quota.window.num".or("11");
        Int "remote.log.manager.copy.quota.window.size.seconds".or("1");
        Int "remote.log.manager.expiration.thread.pool.size".or("-1");
        Long "remote.log.manager.fetch.max.bytes.per.second".or(LONG_MAX).cluster_wide();
        Int "remote.log.manager.fetch.quota.window.num".or("11");
        Int "remote.log.manager.fetch.quota.window.size.seconds".or("1");
        Long "remote.log.manager.task.interval.ms".or("30000");
        Long "remote.log.manager.task.retry.backoff.max.ms".or("30000");
        Long "remote.log.manager.task.retry.backoff.ms".or("500");
        Double "remote.log.manager.task.retry.jitter".or("0.2");
        Int "remote.log.manager.thread.pool.size".or("10");
        Int "remote.log.metadata.custom.metadata.max.bytes".or("128");
        String "remote.log.metadata.manager.class.name";
        String "remote.log.metadata.manager.class.path";
        String "remote.log.metadata.manager.impl.prefix".or("rlmm.config.");
        String "remote.log.metadata.manager.listener.name";
        Int "remote.log.reader.max.pending.tasks".or("100");
        Int "remote.log.reader.threads".or("10");
        String "remote.log.storage.manager.class.name";
        String "remote.log.storage.manager.class.path";
        String "remote.log.storage.manager.impl.prefix".or("rsm.config.");
    }
    NoMeaning(CLASSIC_GROUPS) => {
        List "group.consumer.assignors";
        Int "group.consumer.heartbeat.interval.ms".or("5000");
        Int "group.consumer.max.heartbeat.interval.ms".or("15000");
        Int "group.consumer.max.session.timeout.ms".or("60000");
        Int "group.consumer.max.size".or(INT_MAX);
        String "group.consumer.migration.policy".or("disabled");
        Int "group.consumer.min.heartbeat.interval.ms".or("5000");
        Int "group.consumer.min.session.timeout.ms".or("45000");
        Int "group.consumer.session.timeout.ms".or("45000");
        Int "group.coordinator.append.linger.ms".or("10");
        Boolean "group.coordinator.new.enable".or("false");
        List "group.coordinator.rebalance.protocols".or("classic");
        Int "group.coordinator.threads".or("1");
        Int "group.share.delivery.count.limit".or("5");
        Boolean "group.share.enable".or("false");
        Int "group.share.heartbeat.interval.ms".or("5000");
        Short "group.share.max.groups".or("10");
        Int "group.share.max.heartbeat.interval.ms".or("15000");
        Int "group.share.max.record.lock.duration.ms".or("60000");
        Int "group.share.max.session.timeout.ms".or("60000");
        Short "group.share.max.size".or("200");
        Int "group.share.min.heartbeat.interval.ms".or("5000");
        Int "group.share.min.record.lock.duration.ms".or("15000");
        Int "group.share.min.session.timeout.ms".or("45000");
        Int "group.share.partition.max.record.locks".or("200");
        Int "group.share.record.lock.duration.ms".or("30000");
        Int "group.share.session.timeout.ms".or("45000");
    }
    NoMeaning(DEFAULT_LEVELS) => {
        Int "compression.gzip.level".or("-1").cluster_wide();
        Int "compression.lz4.level".or("9").cluster_wide();
        Int "compression.zstd.level".or("3").cluster_wide();
    }
    NoMeaning(OWN_LIMITS) => {
        Long "log.initial.task.delay.ms".or("30000");
        Int "producer.id.expiration.check.interval.ms".or("600000");
        Int "sasl.server.max.receive.size".or("524288");
        Long "socket.connection.setup.timeout.max.ms".or("30000");
        Long "socket.connection.setup.timeout.ms".or("10000");
        Int "socket.listen.backlog.size".or("50");
    }
    NoMeaning(ALWAYS_VERIFIES) => {
        Boolean "transaction.partition.verification.enable".or("true").cluster_wide();
    }
    NoMeaning(RATE_BY_ADDRESS) => {
        Int "max.connection.creation.rate".or(INT_MAX).cluster_wide();
    }
    NoMeaning(OWN_CERTIFICATE_CHECKS) => {
        Boolean "ssl.allow.dn.changes".or("false");
        Boolean "ssl.allow.san.changes".or("false");
    }
    NoMeaning(STABLE_ONLY) => {
        Boolean "unstable.api.versions.enable".or("false");
        Boolean "unstable.feature.versions.enable".or("false");
    }
    NoMeaning(NO_JMX) => {
        Boolean "auto.include.jmx.reporter".or("true");
        Int "telemetry.max.bytes".or("1048576");
    }
    NoMeaning(NO_WINDOWS) => {
        Int "controller.quota.window.num".or("11");
        Int "controller.quota.window.size.seconds".or("1");
    }
    NoMeaning(NO_KERBEROS) => {
        Int "sasl.login.connect.timeout.ms";
        Int "sasl.login.read.timeout.ms";
        Long "sasl.login.retry.backoff.max.ms".or("10000");
        Long "sasl.login.retry.backoff.ms".or("100");
        Int "sasl.oauthbearer.clock.skew.seconds".or("30");
        List "sasl.oauthbearer.expected.audience";
        String "sasl.oauthbearer.expected.issuer";
        Long "sasl.oauthbearer.jwks.endpoint.refresh.ms".or("3600000");
        Long "sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms".or("10000");
        Long "sasl.oauthbearer.jwks.endpoint.retry.backoff.ms".or("100");
        String "sasl.oauthbearer.jwks.endpoint.url";
        String "sasl.oauthbearer.scope.claim.name".or("scope");
        String "sasl.oauthbearer.sub.claim.name".or("sub");
        String "sasl.oauthbearer.token.endpoint.url";
    }
    Refused(NO_TOKENS) => {
        Password "delegation.token.secret.key";
    }
    Refused(NO_JAVA) => {
        Class "ssl.engine.factory.class";
    }
}

of_topics! {
    List "cleanup.policy".or("delete").within(POLICIES) => LOG_CLEANUP_POLICY;
    String "compression.type".or("producer").within(CODECS) => COMPRESSION_TYPE;
    Long "delete.retention.ms".or("86400000").min(0) => LOG_CLEANER_DELETE_RETENTION_MS;
    Long "file.delete.delay.ms".or("60000").min(0) => LOG_SEGMENT_DELETE_DELAY_MS;
    Long "flush.messages".or(LONG_MAX).min(0) => LOG_FLUSH_INTERVAL_MESSAGES;
    Long "flush.ms".or(LONG_MAX).min(0) => LOG_FLUSH_INTERVAL_MS, LOG_FLUSH_SCHEDULER_INTERVAL_MS;
    List "follower.replication.throttled.replicas".or("").within(Replicas);
    Int "index.interval.bytes".or("4096").min(0) => LOG_INDEX_INTERVAL_BYTES;
    List "leader.replication.throttled.replicas".or("").within(Replicas);
    Long "max.compaction.lag.ms".or(LONG_MAX).min(1) => LOG_CLEANER_MAX_COMPACTION_LAG_MS;
    Int "max.message.bytes".or("1000012").min(0) => MESSAGE_MAX_BYTES;
    Boolean "message.downconversion.enable".or("true") => LOG_MESSAGE_DOWNCONVERSION_ENABLE;
    String "message.format.version".or("2.4-IV1").within(Release) => LOG_MESSAGE_FORMAT_VERSION;
    Long "message.timestamp.difference.max.ms".or(LONG_MAX).min(0)
        => LOG_MESSAGE_TIMESTAMP_DIFFERENCE_MAX_MS;
    String "message.timestamp.type".or("CreateTime").within(CLOCKS) => LOG_MESSAGE_TIMESTAMP_TYPE;
    Double "min.cleanable.dirty.ratio".or("0.5").within(RATIO) => LOG_CLEANER_MIN_CLEANABLE_RATIO;
    Long "min.compaction.lag.ms".or("0").min(0) => LOG_CLEANER_MIN_COMPACTION_LAG_MS;
    Int "min.insync.replicas".or("1").min(1) => MIN_INSYNC_REPLICAS;
    Boolean "preallocate".or("false") => LOG_PREALLOCATE;
    Long "retention.bytes".or("-1") => LOG_RETENTION_BYTES;
    Long "retention.ms".or("604800000").min(-1)
        => LOG_RETENTION_MS, LOG_RETENTION_MINUTES * MINUTE, LOG_RETENTION_HOURS * HOUR;
    Int "segment.bytes".or("1073741824").min(14) => LOG_SEGMENT_BYTES;
    Int "segment.index.bytes".or("10485760").min(0) => LOG_INDEX_SIZE_MAX_BYTES;
    Long "segment.jitter.ms".or("0").min(0) => LOG_ROLL_JITTER_MS, LOG_ROLL_JITTER_HOURS * HOUR;
    Long "segment.ms".or("604800000").min(1) => LOG_ROLL_MS, LOG_ROLL_HOURS * HOUR;
    Boolean "unclean.leader.election.enable".or("false") => UNCLEAN_LEADER_ELECTION_ENABLE;

    Int "compression.gzip.level".or("-1").later().with(NoMeaning(DEFAULT_LEVELS));
    Int "compression.lz4.level".or("9").later().with(NoMeaning(DEFAULT_LEVELS));
    Int "compression.zstd.level".or("3").later().with(NoMeaning(DEFAULT_LEVELS));
    Long "local.retention.bytes".or("-2").min(-2).later().with(NoMeaning(NO_TIERS));
    Long "local.retention.ms".or("-2").min(-2).later().with(NoMeaning(NO_TIERS));
    Long "message.timestamp.after.max.ms".or(LONG_MAX).min(0).later()
        => LOG_MESSAGE_TIMESTAMP_AFTER_MAX_MS;
    Long "message.timestamp.before.max.ms".or(LONG_MAX).min(0).later()
        => LOG_MESSAGE_TIMESTAMP_BEFORE_MAX_MS;
    Boolean "remote.log.copy.disable".or("false").later().with(NoMeaning(NO_TIERS));
    Boolean "remote.log.delete.on.disable".or("false").later().with(NoMeaning(NO_TIERS));
    Boolean "remote.storage.enable".or("false").later().with(Refused(NO_TIERS));
}

/// The settings of users and clients.
pub const QUOTAS: &[Setting] = &[
    Setting::new("producer_byte_rate", Type::Long, Works).min(0),
    Setting::new("consumer_byte_rate", Type::Long, Works).min(0),
    Setting::new("request_percentage", Type::Double, Works).min(0),
    Setting::new("controller_mutation_rate", Type::Double, Works).min(0),
];

pub const IP_QUOTAS: &[Setting] =
    &[Setting::new("connection_creation_rate", Type::Int, Works).min(0)];
