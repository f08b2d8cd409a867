//! The settings that bear on groups and their offsets.

use std::ops::RangeInclusive;
use std::time::Duration;

use zurau_wire::config::{Settings, keys};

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
    pub fn new(settings: &Settings) -> Self {
        let count = |key| settings.get::<i32>(key).try_into().unwrap_or(0);
        Self {
            session_timeouts_ms: settings.get(keys::GROUP_MIN_SESSION_TIMEOUT_MS)
                ..=settings.get(keys::GROUP_MAX_SESSION_TIMEOUT_MS),
            initial_rebalance_delay: settings.millis(keys::GROUP_INITIAL_REBALANCE_DELAY_MS),
            max_size: count(keys::GROUP_MAX_SIZE),
            max_metadata_length: count(keys::OFFSET_METADATA_MAX_BYTES),
            retention_ms: i64::from(settings.get(keys::OFFSETS_RETENTION_MINUTES)) * 60_000,
            retention_check_interval: settings.millis(keys::OFFSETS_RETENTION_CHECK_INTERVAL_MS),
        }
    }

    /// `offset.metadata.max.bytes` counts Java's characters, despite its name.
    pub fn allows_metadata(&self, metadata: &str) -> bool {
        metadata.encode_utf16().nth(self.max_metadata_length).is_none()
    }
}
