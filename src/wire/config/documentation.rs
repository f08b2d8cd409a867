//! The text that DescribeConfigs gives about a setting, made from its row of the table.

use itertools::Itertools;

use super::Setting;
use super::definition::{Range, Support, Update};
use super::table::{self, TOPIC_SETTINGS};
use crate::protocol::InterBrokerVersion;

pub fn of_topic_setting(name: &str) -> Option<String> {
    let setting = table::topic_setting(name)?;
    let inherited = setting.inherits.iter().map(|(name, _)| name).join(" or ");
    let inherited = (!inherited.is_empty()).then(|| format!("Inherited from {inherited}."));
    let meaning = meaning(name).map(|meaning| format!("{meaning}."));
    Some(
        [meaning, inherited, lack_of_effect(setting)]
            .into_iter()
            .flatten()
            .chain(facts(setting))
            .join(" "),
    )
}

pub fn of_broker_setting(name: &str) -> Option<String> {
    let setting = table::broker_setting(name)?;
    let heir = TOPIC_SETTINGS.iter().find(|it| it.inherits.iter().any(|&(it, _)| it == name));
    let heir = heir.map(|heir| format!("The default of the topic setting {}.", heir.name));
    let effect =
        lack_of_effect(setting).unwrap_or_else(|| match (setting.support, setting.update) {
            (Support::WorksAtStart, _) | (_, Update::ReadOnly) => {
                "Is read at the start.".to_owned()
            }
            (_, Update::FileOnly) => "Follows the broker's file while the broker runs.".to_owned(),
            _ => "Can be changed while the broker runs.".to_owned(),
        });
    Some(heir.into_iter().chain([effect]).chain(facts(setting)).join(" "))
}

pub(super) fn lack_of_effect(setting: &Setting) -> Option<String> {
    match setting.support {
        Support::NoMeaning(reason) => Some(format!("Has no effect, because zurau {reason}.")),
        Support::Refused(lack) => Some(format!("Is refused, because zurau {lack}.")),
        Support::Works | Support::WorksAtStart => None,
    }
}

fn facts(setting: &Setting) -> impl Iterator<Item = String> {
    let default = setting.default.filter(|text| !text.is_empty());
    let valid = valid_values(setting.range).map(|valid| format!("Valid: {valid}."));
    let later = InterBrokerVersion::changes_of_default(setting.name)
        .map(|(level, text)| format!("Default from level {}: {text}.", level.release()));
    default.map(|text| format!("Default: {text}.")).into_iter().chain(later).chain(valid)
}

pub(super) fn valid_values(range: Range) -> Option<String> {
    Some(match range {
        Range::Any => return None,
        Range::AtLeast(least) => format!("{least} or more"),
        Range::Between(least, most) => format!("{least} to {most}"),
        Range::OneOf(words) => words.iter().map(|word| format!("`{word}`")).join(", "),
        Range::Release => "a version of Kafka".to_owned(),
        Range::Offsets => "`TOPIC-PARTITION@OFFSET,...`".to_owned(),
        Range::Replicas => "`*` or `PARTITION:BROKER,...`".to_owned(),
    })
}

fn meaning(topic_setting: &str) -> Option<&'static str> {
    Some(match topic_setting {
        "cleanup.policy" => "Whether old segments are deleted, compacted by key, or both",
        "compression.type" => "The codec of stored batches; producer keeps the one they came in",
        "delete.retention.ms" => "How long compaction keeps a tombstone",
        "file.delete.delay.ms" => "How long the files of a deleted segment stay on the disk",
        "flush.messages" => "The log is synced once this many records are unflushed",
        "flush.ms" => "The log is synced once a record has been unflushed for this long",
        "follower.replication.throttled.replicas" => "The followers whose fetching is throttled",
        "index.interval.bytes" => "The bytes of records between two index entries",
        "leader.replication.throttled.replicas" => "The leaders whose replication is throttled",
        "max.compaction.lag.ms" => "The longest that a record stays out of compaction's reach",
        "max.message.bytes" => "The size of the largest batch that is accepted",
        "message.downconversion.enable" => "Whether records are converted for old consumers",
        "message.format.version" => "The version of Kafka in whose format records are stored",
        "message.timestamp.after.max.ms" => "How far a CreateTime may be ahead of the clock",
        "message.timestamp.before.max.ms" => "How far a CreateTime may be behind the clock",
        "message.timestamp.difference.max.ms" => "How far a CreateTime may be from the clock",
        "message.timestamp.type" => "Whether the producer or the broker sets the timestamps",
        "min.cleanable.dirty.ratio" => "The uncompacted share of a log at which it is compacted",
        "min.compaction.lag.ms" => "How long a new record is safe from compaction",
        "min.insync.replicas" => "The fewest in-sync replicas with which acks=all is accepted",
        "preallocate" => "Whether a new segment's space is reserved at once",
        "retention.bytes" => "The size past which a partition loses old segments; -1 is no limit",
        "retention.ms" => "The age at which a segment is deleted; -1 is no limit",
        "segment.bytes" => "The size at which a new segment is begun",
        "segment.index.bytes" => "The size of an index at which a new segment is begun",
        "segment.jitter.ms" => "The most that is taken off segment.ms at random",
        "segment.ms" => "The age at which a new segment is begun",
        "unclean.leader.election.enable" => {
            "Whether a replica that lacks records may become leader"
        }
        _ => return None,
    })
}
