//! The Kafka releases that `inter.broker.protocol.version` and the message format settings name.

/// The layout of stored records. The number is the magic byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MessageFormat {
    V0 = 0,
    V1 = 1,
    V2 = 2,
}

/// Each release, with how many internal versions (`-IV0`, `-IV1`, ...) it went through.
const RELEASES: [(&str, u8, MessageFormat); 15] = [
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
    (CURRENT, 2, MessageFormat::V2),
];

const CURRENT: &str = "2.4";

/// Finds the release in `2.4`, `2.4.1`, `2.4-IV1` or `0.10.2.2`.
fn release(version: &str) -> Option<(&'static str, MessageFormat)> {
    RELEASES.into_iter().find_map(|(name, internal_versions, format)| {
        let rest = version.strip_prefix(name)?;
        let internal = rest.strip_prefix("-IV").and_then(|number| number.parse::<u8>().ok());
        let named = rest.is_empty()
            || rest.starts_with('.')
            || internal.is_some_and(|number| number < internal_versions);
        named.then_some((name, format))
    })
}

pub(super) fn is_current(version: &str) -> bool {
    release(version).is_some_and(|(name, _)| name == CURRENT)
}

impl MessageFormat {
    /// The format that a release of Kafka writes.
    pub(super) fn of(version: &str) -> Option<Self> {
        release(version).map(|(_, format)| format)
    }
}
