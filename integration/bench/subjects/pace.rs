//! Loads with a fixed rate: when their requests are due, and how late the results come.

use std::thread;
use std::time::{Duration, Instant};

use crate::report::Samples;

/// A sleep ends about this much too late, which is as long as a broker may take to answer.
const OVERSLEEP: Duration = Duration::from_micros(120);

/// Latencies count from when a request was due, so a stall delays all that follow it.
#[derive(Clone, Copy)]
pub struct Pace {
    pub first: Instant,
    pub interval: Duration,
}

impl Pace {
    pub fn wait_for(self, nth: u32) {
        let due = self.due(nth);
        thread::sleep((due - OVERSLEEP).saturating_duration_since(Instant::now()));
        while Instant::now() < due {
            thread::yield_now();
        }
    }

    pub fn millis_since(self, nth: u32) -> f64 {
        self.due(nth).elapsed().as_secs_f64() * 1000.0
    }

    fn due(self, nth: u32) -> Instant {
        self.first + self.interval * nth
    }
}

/// In milliseconds, round by round.
#[derive(Default)]
pub struct Latencies(Vec<Vec<f64>>);

impl Latencies {
    pub fn add_round(&mut self, latencies: Vec<f64>) {
        self.0.push(latencies);
    }

    /// One for each round.
    pub fn p50(&self) -> Samples {
        self.0.iter().map(|round| round.iter().copied().collect::<Samples>().median()).collect()
    }

    /// A quantile of all rounds together: the median of the rounds' own would hide a rare pause.
    pub fn of_all(&self, share: f64) -> f64 {
        self.0.iter().flatten().copied().collect::<Samples>().quantile(share)
    }
}
