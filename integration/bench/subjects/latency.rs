//! The time from when a record is due at its producer until a waiting consumer has it.

use std::time::Duration;

use anyhow::Result;

use super::SharedBroker;
use super::pace::Latencies;
use super::tailing::{Shape, Tailing};
use crate::contender::Contender;
use crate::report::MB;
use crate::trial::Trial;

const SINGLE_RECORDS: Shape =
    Shape { consumers: 1, records_per_batch: 1, interval: Duration::from_micros(500) };
/// They give 36,000 samples, of which 36 lie above the p99.9.
const ROUNDS: usize = 9;
const ROUND_SECONDS: u64 = 2;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut shared = SharedBroker::take(trial).await?;
    let lab = &mut shared.lab;
    let mut load = Tailing::start(lab, SINGLE_RECORDS).await?;
    load.warm_up(trial, 25).await?;
    let time = trial.seconds(ROUND_SECONDS);
    load.round(lab, time / 2)?;

    let (mut broker, mut floor) = (Latencies::default(), Latencies::default());
    let with_floor = trial.contender == Contender::Zurau;
    for _ in 0..ROUNDS {
        trial.pass_turn().await;
        lab.warm_page_cache(10 * MB)?;
        if with_floor {
            floor.add_round(load.floor_round(lab, time)?.latencies);
        }
        broker.add_round(load.round(lab, time)?.latencies);
    }
    trial.show("end to end, 2,000 records a second, p50", broker.p50(), "ms").beats_3_9(3.0);
    trial.show("  p99", broker.of_all(0.99), "ms");
    trial.show("  p99.9", broker.of_all(0.999), "ms").beats_3_9(10.0);
    if with_floor {
        trial.show("the floor, p50", floor.p50(), "ms");
        trial.show("  its p99", floor.of_all(0.99), "ms");
        trial.show("  its p99.9", floor.of_all(0.999), "ms");
    }
    load.delete(lab).await?;
    trial.shared = Some(shared);
    Ok(())
}
