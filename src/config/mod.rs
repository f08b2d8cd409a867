//! Broker and topic settings. Parsing, DescribeConfigs and the manual all come from `table.rs`.

mod describe;
mod error;
mod listeners;
mod live;
pub mod properties;
mod release;
mod setting;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod topic;
mod value;

pub use describe::{Described, Source, Synonym};
pub use error::ConfigError;
pub use live::{LiveSettings, TopicConfigs};
pub use properties::Properties;
pub use release::MessageFormat;
pub use setting::Key;
use setting::Setting;
pub use settings::{Layer, Settings};
pub use table::keys;
pub use topic::{CleanupPolicy, CompressionType, ThrottledReplicas, TimestampType, TopicConfig};

/// The candidate that `name` is most likely a slip of the fingers for.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = candidates.into_iter().map(|known| (strsim::sorensen_dice(name, known), known));
    let (score, best) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score >= 0.6).then_some(best)
}
