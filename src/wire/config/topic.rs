//! A topic's settings as typed values: the broker's defaults with the topic's overrides on top.

use std::collections::BTreeSet;

use super::definition::{FromValue, Value};
use super::table::{self, TOPIC_SETTINGS};
use super::{ConfigError, MessageFormat, Properties, Setting, Settings};
use crate::ids::BrokerId;
use crate::protocol::InterBrokerVersion;
use crate::record::Compression;

/// The settings that say which records must stay.
const PROTECTIVE: [&str; 5] = [
    "cleanup.policy",
    "delete.retention.ms",
    "min.compaction.lag.ms",
    "retention.bytes",
    "retention.ms",
];

/// Each field is named after its setting. Times are milliseconds, as are record timestamps; those
/// that are off by default hold `i64::MAX`, so add to them with saturation.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicConfig {
    pub cleanup_policy: CleanupPolicy,
    /// `None` keeps the codec that the producer used.
    pub compression_type: Option<Compression>,
    pub delete_retention_ms: i64,
    pub file_delete_delay_ms: i64,
    pub flush_messages: i64,
    pub flush_ms: i64,
    pub follower_throttled_replicas: ThrottledReplicas,
    pub index_interval_bytes: u64,
    pub leader_throttled_replicas: ThrottledReplicas,
    pub max_compaction_lag_ms: i64,
    pub max_message_bytes: usize,
    pub message_downconversion_enable: bool,
    pub message_format: MessageFormat,
    /// This and the next are `message.timestamp.difference.max.ms` unless they are set.
    pub message_timestamp_after_max_ms: i64,
    pub message_timestamp_before_max_ms: i64,
    pub message_timestamp_type: TimestampType,
    pub min_cleanable_dirty_ratio: f64,
    pub min_compaction_lag_ms: i64,
    pub min_insync_replicas: usize,
    pub preallocate: bool,
    /// `None` is no limit.
    pub retention_bytes: Option<u64>,
    /// `None` is for ever.
    pub retention_ms: Option<i64>,
    pub segment_bytes: u64,
    pub segment_index_bytes: u64,
    pub segment_jitter_ms: i64,
    pub segment_ms: i64,
    pub unclean_leader_election_enable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CleanupPolicy {
    pub delete: bool,
    pub compact: bool,
}

/// Whose clock a record's timestamp comes from: the producer's or the leader's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimestampType {
    CreateTime,
    LogAppendTime,
}

/// The replicas of a topic whose replication counts against the broker's throttle.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ThrottledReplicas {
    All,
    Listed(BTreeSet<(i32, BrokerId)>),
}

impl ThrottledReplicas {
    pub fn contains(&self, partition: i32, broker: BrokerId) -> bool {
        match self {
            Self::All => true,
            Self::Listed(replicas) => replicas.contains(&(partition, broker)),
        }
    }

    /// Reads `*`, or entries of the form `PARTITION:BROKER`.
    pub(super) fn parse(entries: &[String]) -> Option<Self> {
        if entries.first().is_some_and(|entry| entry == "*") {
            return Some(Self::All);
        }
        let number = |text: &str| text.parse().ok().filter(|&number: &i32| number >= 0);
        let replicas = entries.iter().filter(|entry| !entry.is_empty()).map(|entry| {
            let (partition, broker) = entry.split_once(':')?;
            Some((number(partition)?, BrokerId(number(broker)?)))
        });
        replicas.collect::<Option<_>>().map(Self::Listed)
    }
}

impl TopicConfig {
    /// An invalid override is ignored, since any tool can write one to ZooKeeper. If its setting
    /// decides which records are kept, the default could delete too much, so retention and
    /// compaction are turned off for the topic.
    pub fn resolve(settings: &Settings, overrides: &Properties) -> Self {
        let topic = Resolver { settings, overrides };
        let policies: Vec<String> = topic.get("cleanup.policy");
        let may_clean = !PROTECTIVE.iter().any(|name| topic.is_invalid(name));
        let has_policy = |name| may_clean && policies.iter().any(|policy| policy == name);
        let timestamp_limit = |name| match topic.get(name) {
            i64::MAX => topic.get("message.timestamp.difference.max.ms"),
            limit => limit,
        };
        Self {
            cleanup_policy: CleanupPolicy {
                delete: has_policy("delete"),
                compact: has_policy("compact"),
            },
            compression_type: match topic.get::<String>("compression.type").as_str() {
                "uncompressed" => Some(Compression::None),
                "producer" => None,
                codec => codec.parse().ok(),
            },
            delete_retention_ms: topic.get("delete.retention.ms"),
            file_delete_delay_ms: topic.get("file.delete.delay.ms"),
            flush_messages: topic.get("flush.messages"),
            flush_ms: topic.get("flush.ms"),
            follower_throttled_replicas: topic.replicas("follower.replication.throttled.replicas"),
            index_interval_bytes: topic.size("index.interval.bytes"),
            leader_throttled_replicas: topic.replicas("leader.replication.throttled.replicas"),
            max_compaction_lag_ms: topic.get("max.compaction.lag.ms"),
            max_message_bytes: topic.size("max.message.bytes") as usize,
            message_downconversion_enable: topic.get("message.downconversion.enable"),
            message_format: match settings.level().ignores_message_format() {
                true => MessageFormat::V2,
                false => MessageFormat::of(&topic.get::<String>("message.format.version"))
                    .expect("the table admits only known versions"),
            },
            message_timestamp_after_max_ms: timestamp_limit("message.timestamp.after.max.ms"),
            message_timestamp_before_max_ms: timestamp_limit("message.timestamp.before.max.ms"),
            message_timestamp_type: match topic.get::<String>("message.timestamp.type").as_str() {
                "LogAppendTime" => TimestampType::LogAppendTime,
                _ => TimestampType::CreateTime,
            },
            min_cleanable_dirty_ratio: topic.get("min.cleanable.dirty.ratio"),
            min_compaction_lag_ms: topic.get("min.compaction.lag.ms"),
            min_insync_replicas: topic.size("min.insync.replicas") as usize,
            preallocate: topic.get("preallocate"),
            retention_bytes: topic.get::<i64>("retention.bytes").try_into().ok(),
            retention_ms: Some(topic.get("retention.ms")).filter(|&ms| ms >= 0),
            segment_bytes: topic.size("segment.bytes"),
            segment_index_bytes: topic.size("segment.index.bytes"),
            segment_jitter_ms: topic.get("segment.jitter.ms"),
            segment_ms: topic.get("segment.ms"),
            unclean_leader_election_enable: topic.get("unclean.leader.election.enable"),
        }
    }

    /// Checks a topic's overrides, in the words that Kafka's clients expect.
    pub fn validate(overrides: &Properties) -> Result<(), ConfigError> {
        for (name, text) in overrides {
            find(name)?.parse(text)?;
        }
        let config = Self::resolve(Settings::defaults(), overrides);
        let (least, most) = (config.min_compaction_lag_ms, config.max_compaction_lag_ms);
        if least > most {
            return Err(ConfigError::CompactionLags { least, most });
        }
        Ok(())
    }

    /// Like [`Self::validate`], for overrides that are about to be stored. A Java broker of the
    /// level's release must be able to take the topic over, so what it does not know is refused.
    pub fn validate_at(
        level: InterBrokerVersion,
        overrides: &Properties,
    ) -> Result<(), ConfigError> {
        for (name, text) in overrides {
            if find(name)?.is_later && !level.has_later_settings() {
                return Err(ConfigError::UnknownTopicSetting(name.clone()));
            }
            let is_too_new = |format: InterBrokerVersion| format > level.last_of_release();
            if name == "message.format.version" && text.trim().parse().is_ok_and(is_too_new) {
                let reason = format!("Not a version of Kafka from 0.8.0 to {}", level.release());
                return Err(ConfigError::Invalid {
                    name: name.clone(),
                    value: text.clone(),
                    reason,
                });
            }
        }
        Self::validate(overrides)
    }

    pub fn validate_name(name: &str) -> Result<(), ConfigError> {
        find(name).map(drop)
    }

    /// Every topic setting with its value.
    pub(super) fn values<'a>(
        settings: &'a Settings,
        overrides: &'a Properties,
    ) -> impl Iterator<Item = (&'static Setting, Value)> + 'a {
        let topic = Resolver { settings, overrides };
        TOPIC_SETTINGS.iter().map(move |setting| (setting, topic.value(setting.name)))
    }
}

impl Default for TopicConfig {
    fn default() -> Self {
        Self::resolve(Settings::defaults(), &Properties::new())
    }
}

fn find(name: &str) -> Result<&'static Setting, ConfigError> {
    table::topic_setting(name).ok_or_else(|| ConfigError::UnknownTopicSetting(name.to_owned()))
}

struct Resolver<'a> {
    settings: &'a Settings,
    overrides: &'a Properties,
}

impl Resolver<'_> {
    fn value(&self, name: &str) -> Value {
        let setting = table::topic_setting(name).expect("the name is in the table");
        let own = self.overrides.get(name).and_then(|text| setting.parse(text).ok());
        own.or_else(|| self.settings.inherited(setting)).unwrap_or_else(|| setting.default_value())
    }

    fn is_invalid(&self, name: &str) -> bool {
        let own = self.overrides.get(name).zip(table::topic_setting(name));
        own.is_some_and(|(text, setting)| setting.parse(text).is_err())
    }

    fn get<T: FromValue>(&self, name: &str) -> T {
        T::from_value(&self.value(name))
    }

    fn size(&self, name: &str) -> u64 {
        self.get::<i64>(name).try_into().expect("the table admits no negative size")
    }

    fn replicas(&self, name: &str) -> ThrottledReplicas {
        ThrottledReplicas::parse(&self.get::<Vec<String>>(name))
            .expect("the table admits only lists of replicas")
    }
}
