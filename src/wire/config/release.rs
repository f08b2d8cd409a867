//! The Kafka releases that `inter.broker.protocol.version` and the message format settings name.

use crate::protocol::InterBrokerVersion;

/// The layout of stored records. The number is the magic byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MessageFormat {
    V0 = 0,
    V1 = 1,
    V2 = 2,
}

/// Each release before the oldest level, with how many internal versions (`-IV0`, `-IV1`, ...) it
/// went through.
const RELEASES: [(&str, u8, MessageFormat); 14] = [
    ("0.8.0", 0, MessageFormat::V0),
    ("0.8.1", 0, MessageFormat::V0),
    ("0.8.2", 0, MessageFormat::V0),
    ("0.9.0", 0, MessageFormat::V0),
    ("0.10.0", 2, MessageFormat::V1),
    ("0.10.1", 3, MessageFormat::V1),
    ("0.10.2", 1, MessageFormat::V1),
    ("0.11.0", 3, MessageFormat::V2),
    ("1.0", 1, MessageFormat::V2),
    ("1.1", 1, MessageFormat::V2),
    ("2.0", 2, MessageFormat::V2),
    ("2.1", 3, MessageFormat::V2),
    ("2.2", 2, MessageFormat::V2),
    ("2.3", 2, MessageFormat::V2),
];

impl MessageFormat {
    /// The format that a release of Kafka writes, given as `2.4`, `2.4.1`, `2.4-IV1` or `0.10.2.2`.
    pub(super) fn of(version: &str) -> Option<Self> {
        let old = RELEASES.into_iter().find_map(|(name, internal_versions, format)| {
            let rest = version.strip_prefix(name)?;
            let internal = rest.strip_prefix("-IV").and_then(|number| number.parse::<u8>().ok());
            let named = rest.is_empty()
                || rest.starts_with('.')
                || internal.is_some_and(|number| number < internal_versions);
            named.then_some(format)
        });
        old.or_else(|| version.parse::<InterBrokerVersion>().ok().map(|_| Self::V2))
    }
}
