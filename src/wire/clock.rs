//! The wall clock. Only drivers read it; state machines are handed the time.

use std::time::{SystemTime, UNIX_EPOCH};

/// Milliseconds since 1970, the unit of every timestamp in Kafka's formats.
pub fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// Microseconds since 1970, for ordering messages that come within one millisecond.
pub fn now_us() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
}
