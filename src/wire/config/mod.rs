//! Broker and topic settings. Parsing, DescribeConfigs and the manual all come from `table.rs`.

mod definition;
mod describe;
pub mod documentation;
pub mod environment;
mod error;
mod file;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod java;
mod live;
#[cfg(test)]
mod manual;
pub mod placeholders;
pub mod properties;
pub mod quota;
mod release;
mod settings;
mod table;
#[cfg(test)]
mod tests;
pub mod text;
mod topic;

pub use self::settings::{Layer, Secret, Settings, secret_prefix};
pub use definition::Key;
use definition::Setting;
use definition::{Type, Update};
pub use describe::{Described, Source, Synonym};
pub use error::ConfigError;
pub use file::SettingsFile;
pub use live::{LiveSettings, TopicConfigs};
pub use properties::Properties;
pub use release::MessageFormat;
pub use table::{AUTHORIZERS, keys};
pub use topic::{ThrottledReplicas, TimestampType, TopicConfig};

/// Whether a broker setting is one of the rates that slow reassignments down.
pub fn is_throttle(name: &str) -> bool {
    let rates = [
        keys::LEADER_REPLICATION_THROTTLED_RATE,
        keys::FOLLOWER_REPLICATION_THROTTLED_RATE,
        keys::REPLICA_ALTER_LOG_DIRS_IO_MAX_BYTES_PER_SECOND,
    ];
    rates.iter().any(|rate| rate.name == name)
}

/// Whether a broker or topic setting has a list as its value.
pub fn is_list(name: &str) -> bool {
    table::all().any(|setting| setting.name == name && setting.kind == Type::List)
}

/// The entries of a list with commas, without spaces and empty ones.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Whether a setting is known, and known not to be a secret.
pub fn is_public(name: &str) -> bool {
    let setting = table::all().find(|setting| setting.name == name);
    setting.or_else(|| settings::find(name).ok()).is_some_and(|it| it.kind != Type::Password)
}

/// Whether a broker setting, with or without a listener's prefix, is a password.
pub fn is_password(name: &str) -> bool {
    settings::find(name).is_ok_and(|setting| setting.kind == Type::Password)
}

/// Whether a broker setting gives a keystore, a truststore or a login. A running broker follows
/// these in its file too.
pub fn is_reloaded(name: &str) -> bool {
    settings::find(name).is_ok_and(|it| matches!(it.update, Update::PerListener | Update::FileOnly))
}

/// The candidate that `name` is most likely a slip of the fingers for.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = candidates.into_iter().map(|known| (strsim::sorensen_dice(name, known), known));
    let (score, best) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score >= 0.6).then_some(best)
}
