//! The limit on the bytes that a broker sends, or fetches, for replicas that are not in sync.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zurau_wire::config::{Key, LiveSettings, keys};

use super::bucket::{Bucket, Rate};

pub struct ReplicationThrottle {
    settings: Arc<LiveSettings>,
    bytes_per_second: Key<i64>,
    /// With the rate at which its debt was run up: a new rate starts afresh.
    bucket: Mutex<Option<(Rate, Bucket)>>,
}

impl ReplicationThrottle {
    pub fn new(settings: Arc<LiveSettings>, bytes_per_second: Key<i64>) -> Self {
        Self { settings, bytes_per_second, bucket: Mutex::default() }
    }

    /// Counts the bytes of throttled replicas, also of those that are in sync and so never wait.
    pub fn spend(&self, bytes: usize, now: Instant) {
        self.with_bucket(now, |bucket, rate| bucket.spend(bytes as f64, rate, now));
    }

    /// How long throttled replicas that are not in sync must wait.
    pub fn debt(&self, now: Instant) -> Duration {
        self.with_bucket(now, |bucket, rate| bucket.debt(rate.burst, now))
    }

    fn with_bucket<T>(&self, now: Instant, act: impl FnOnce(&mut Bucket, Rate) -> T) -> T {
        let settings = self.settings.current();
        let window = settings.get(keys::REPLICATION_QUOTA_WINDOW_SIZE_SECONDS);
        let rate = Rate {
            per_second: settings.get(self.bytes_per_second) as f64,
            burst: Duration::from_secs(window as u64),
        };
        let mut bucket = self.bucket.lock();
        bucket.take_if(|(earlier, _)| *earlier != rate);
        act(&mut bucket.get_or_insert((rate, Bucket::full(now))).1, rate)
    }
}
