//! The settings that bear on groups and their offsets.

use std::ops::RangeInclusive;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct GroupSettings {
    pub session_timeouts_ms: RangeInclusive<i32>,
    pub initial_rebalance_delay: Duration,
    pub max_size: usize,
    pub max_metadata_length: usize,
    pub retention_ms: i64,
    pub retention_check_interval: Duration,
}

impl GroupSettings {
    /// `offset.metadata.max.bytes` counts Java's characters, despite its name.
    pub fn allows_metadata(&self, metadata: &str) -> bool {
        metadata.encode_utf16().nth(self.max_metadata_length).is_none()
    }
}
