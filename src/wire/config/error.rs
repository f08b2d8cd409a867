//! Why a setting, or a file of them, was not accepted.

use std::path::PathBuf;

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
    #[error("Unknown topic config name: {0}")]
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
}

fn suggestion(nearest: Option<&str>) -> String {
    nearest.map(|name| format!(" (did you mean {name}?)")).unwrap_or_default()
}
