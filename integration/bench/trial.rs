//! One contender's part in the benchmark: when it runs, how much it does, and what it found.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::contender::Contender;
use crate::lab::Lab;
use crate::report::{Row, Samples};
use crate::subjects::SharedBroker;
use crate::usage;

const QUICK_SHARE: u64 = 20;

/// A warm-up ends when in this many rounds in a row the best rate has not grown by `RISE`, and the
/// JVMs' compilers have used less than `COMPILING` of a core.
const STEADY_ROUNDS: usize = 3;
const RISE: f64 = 1.03;
const COMPILING: f64 = 0.05;

/// The contenders' trials run at once, but only the one that holds this lock does anything. The
/// lock is fair, so their rounds alternate and a drift in the machine's speed hits both alike.
pub type Turns = Arc<Mutex<()>>;

pub struct Trial {
    pub contender: Contender,
    /// What the subject before this one left for it.
    pub shared: Option<SharedBroker>,
    divisor: u64,
    rows: Vec<Row>,
    turns: Turns,
    turn: Cell<Option<OwnedMutexGuard<()>>>,
}

impl Trial {
    pub fn new(contender: Contender, quick: bool, turns: Turns) -> Self {
        let divisor = if quick { QUICK_SHARE } else { 1 };
        Self { contender, shared: None, divisor, rows: Vec::new(), turns, turn: Cell::new(None) }
    }

    /// Lets the other contender run until it does the same, or ends. Call it before each round,
    /// with no load running.
    pub async fn pass_turn(&self) {
        self.end_turn();
        self.turn.set(Some(self.turns.clone().lock_owned().await));
    }

    pub fn end_turn(&self) {
        self.turn.set(None);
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

    /// Repeats `round`, which returns a rate, until Kafka's has stopped rising or the time is up.
    /// The rate alone is too noisy to tell, and stays flat for seconds while the compilers work.
    pub async fn warm_until_steady(
        &self,
        most_seconds: u64,
        mut round: impl AsyncFnMut() -> Result<f64>,
    ) -> Result<()> {
        let (started, mut best, mut steady) = (Instant::now(), 0f64, 0);
        let mut last = None;
        while steady < STEADY_ROUNDS && started.elapsed() < self.warm_up(most_seconds) {
            let (began, compiled) = (Instant::now(), usage::compiling_seconds());
            let rate = round().await?;
            let compiling = (usage::compiling_seconds() - compiled) / began.elapsed().as_secs_f64();
            steady = if rate > best * RISE || compiling > COMPILING { 0 } else { steady + 1 };
            (best, last) = (best.max(rate), Some(100.0 * compiling));
        }
        if let Some(percent) = last {
            let seconds = started.elapsed().as_secs();
            println!("  (warmed Kafka for {seconds} s; compiling still took {percent:.0} % core)");
        }
        Ok(())
    }

    pub async fn lab(&self, brokers: u16, settings: &str) -> Result<Lab> {
        Lab::start(self.contender, brokers, settings).await
    }

    pub fn show(&mut self, what: &str, figure: impl Into<Samples>, unit: &'static str) -> &mut Row {
        self.rows.push_mut(Row::new(what, figure.into(), unit))
    }

    pub fn take_rows(&mut self) -> Vec<Row> {
        std::mem::take(&mut self.rows)
    }
}
