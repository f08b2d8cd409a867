//! Why a setting, or a file of them, was not accepted.

use std::path::PathBuf;

use super::nearest;
use super::table::{TOPIC_SETTINGS, broker_settings, topic_setting};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("Cannot read {}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("The variable {0} is not UTF-8 text")]
    Variable(String),
    #[error("{0:?} is not of the form NAME=VALUE")]
    NotAPair(String),
    #[error("Cannot resolve {placeholder} in {place}: {cause}")]
    Unresolved { placeholder: String, place: String, cause: String },
    #[error("Missing required configuration \"{0}\" which has no default value")]
    Missing(&'static str),
    #[error("Invalid value {value} for configuration {name}: {reason}")]
    Invalid { name: String, value: String, reason: String },
    /// Running without what the setting asks for would be unsafe, or would mislead.
    #[error("{name} is refused, because zurau {lack}")]
    Refused { name: String, lack: &'static str },
    /// Each value is valid alone, but they do not fit together.
    #[error("{0}")]
    Conflict(String),
    #[error("Unknown topic config name: {}{}", .0, topic_hint(.0))]
    UnknownTopicSetting(String),
    #[error(
        "conflict topic config setting min.compaction.lag.ms ({least}) > max.compaction.lag.ms \
         ({most})"
    )]
    CompactionLags { least: i64, most: i64 },
    #[error("{name} is not among the quotas of such an entity: {known}")]
    UnknownQuota { name: String, known: String },
    #[error("{0:?} is not an IP address; a host's name or a range would match no client")]
    NotAnAddress(String),
    #[error("The name of a user or a client cannot be empty, '.' or '..'")]
    UnstorableName,
    #[error("Unknown broker config name: {name}{}", suggestion(*nearest))]
    UnknownBrokerSetting { name: String, nearest: Option<&'static str> },
    #[error("Cannot update these configs dynamically: Set({0})")]
    ReadOnly(String),
    #[error(
        "Cannot update these configs at default cluster level, broker id must be specified: \
         Set({0})"
    )]
    PerBroker(String),
    #[error("zurau cannot change {0} while it runs; set it in the broker's file and restart")]
    NeedsRestart(String),
    #[error("{name} can be changed only for one listener, as listener.name.{form}")]
    PerListener { name: String, form: String },
    #[error("Cannot store {name}: {cause}")]
    Unencrypted { name: String, cause: String },
    #[error("Cannot decrypt {name}: {cause}")]
    Undecrypted { name: String, cause: String },
}

fn suggestion(nearest: Option<&str>) -> String {
    nearest.map(|name| format!(" (did you mean {name}?)")).unwrap_or_default()
}

/// Course notes and `server.properties` know a setting by the broker's name, so that is the name
/// that people most often give to a topic.
fn topic_hint(name: &str) -> String {
    if topic_setting(name).is_some() {
        return " (it needs an inter.broker.protocol.version above 2.4)".to_owned();
    }
    let heir = TOPIC_SETTINGS.iter().find_map(|setting| {
        let &(_, unit) = setting.inherits.iter().find(|(inherited, _)| *inherited == name)?;
        Some((setting.name, unit))
    });
    match heir {
        Some((heir, 1)) => format!(" (that is a broker's setting; for a topic, set {heir})"),
        Some((heir, _)) => {
            format!(" (that is a broker's setting; for a topic, set {heir} in milliseconds)")
        }
        None if broker_settings().any(|setting| setting.name == name) => {
            " (that is a broker's setting, which no topic can override)".to_owned()
        }
        None => suggestion(nearest(name, TOPIC_SETTINGS.iter().map(|setting| setting.name))),
    }
}
