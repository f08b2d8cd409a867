//! A token bucket that may go into debt: use is never refused, but is paid for by waiting.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub per_second: f64,
    /// How long an idle user may save up for.
    pub burst: Duration,
}

impl Rate {
    pub fn capacity(self) -> f64 {
        self.per_second * self.burst.as_secs_f64()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    /// When all that has been used so far will have been paid for.
    paid_at: Instant,
}

impl Bucket {
    /// No single use costs more, so that a quota of zero holds a client without overflowing.
    const MAX_DEBT: Duration = Duration::from_secs(3600);

    pub fn full(now: Instant) -> Self {
        Self { paid_at: now }
    }

    pub fn spend(&mut self, amount: f64, rate: Rate, now: Instant) {
        if amount > 0.0 {
            let cost = Duration::try_from_secs_f64(amount / rate.per_second);
            let cost = cost.unwrap_or(Duration::MAX).min(Self::MAX_DEBT);
            self.paid_at = self.paid_at.max(now) + cost;
        }
    }

    /// How long the user must wait to be within its rate again.
    pub fn debt(&self, burst: Duration, now: Instant) -> Duration {
        self.paid_at.saturating_duration_since(now).saturating_sub(burst)
    }

    pub fn is_full(&self, now: Instant) -> bool {
        self.paid_at <= now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATE: Rate = Rate { per_second: 1000.0, burst: Duration::from_secs(1) };

    #[test]
    fn a_user_who_waits_as_told_gets_the_rate_and_one_burst() {
        let start = Instant::now();
        let (mut bucket, mut now) = (Bucket::full(start), start);
        for _ in 0..124 {
            bucket.spend(250.0, RATE, now);
            now += bucket.debt(RATE.burst, now);
        }
        assert_eq!(now - start, Duration::from_secs(30));
    }

    #[test]
    fn idle_time_buys_one_burst_and_no_more() {
        let start = Instant::now();
        let (mut bucket, later) = (Bucket::full(start), start + Duration::from_secs(600));
        bucket.spend(3000.0, RATE, later);
        assert_eq!(bucket.debt(RATE.burst, later), Duration::from_secs(2));
    }
}
