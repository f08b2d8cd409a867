//! One subject's run on one contender: how much it does, and what it found.

use std::time::Duration;

use anyhow::Result;

use crate::contender::Contender;
use crate::lab::Lab;
use crate::report::{Row, Samples};

const QUICK_SHARE: u64 = 20;

pub struct Trial {
    pub contender: Contender,
    divisor: u64,
    rows: Vec<Row>,
}

impl Trial {
    pub fn new(contender: Contender, quick: bool) -> Self {
        Self { contender, divisor: if quick { QUICK_SHARE } else { 1 }, rows: Vec::new() }
    }

    /// An amount of data, shrunk for a quick run.
    pub fn of(&self, full: u64) -> u64 {
        full / self.divisor
    }

    /// A time, shrunk for a quick run.
    pub fn seconds(&self, full: u64) -> Duration {
        Duration::from_millis(self.of(full * 1000))
    }

    /// How long a load runs before it is measured. Java compiles its hot code meanwhile.
    pub fn warm_up(&self, full_seconds: u64) -> Duration {
        match self.contender {
            Contender::Zurau => Duration::ZERO,
            Contender::Kafka => self.seconds(full_seconds),
        }
    }

    pub async fn lab(&self, brokers: u16, settings: &str) -> Result<Lab> {
        Lab::start(self.contender, brokers, settings).await
    }

    pub fn show(&mut self, what: &str, figure: impl Into<Samples>, unit: &'static str) -> &mut Row {
        self.rows.push_mut(Row::new(what, figure.into(), unit))
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }
}
