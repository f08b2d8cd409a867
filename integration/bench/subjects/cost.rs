//! What a feature costs: the same writes on a broker with it and on one without.

use std::time::Instant;

use anyhow::Result;

use super::load::{Load, Target};
use crate::lab::Lab;
use crate::replay::{Tally, Until};
use crate::report::{Goal, MB, Samples};
use crate::trial::Trial;

const SECONDS_PER_LOAD: u64 = 27;
/// The machine's speed drifts by more than the cost that is sought, even within a second. So in a
/// round the brokers take this many turns each, of a few milliseconds.
const TURNS: u64 = 50;

pub async fn show_throughput_lost(
    trial: &mut Trial,
    measured: &mut Lab,
    plain: &mut Lab,
    goal: Goal,
) -> Result<()> {
    let batches = Load { bytes: 300 * MB, ..Load::USUAL };
    let singles = Load { bytes: 40 * MB, ..Load::SINGLES };
    for (what, load) in [("16 KB batches", batches), ("single records", singles)] {
        let (started, mut lost) = (Instant::now(), Samples::default());
        while started.elapsed() < trial.seconds(SECONDS_PER_LOAD) {
            let [with, without] = round(&load, measured, plain).await?;
            lost.push(100.0 * (1.0 - with / without));
        }
        trial.show(&format!("throughput lost, {what}"), lost, "%").goal(goal);
    }
    Ok(())
}

/// Each broker's rate over all its turns, on a new topic and new connections.
async fn round(load: &Load, first: &mut Lab, second: &mut Lab) -> Result<[f64; 2]> {
    let mut targets = [Target::new(load, first).await?, Target::new(load, second).await?];
    first.warm_page_cache(2 * load.bytes)?;
    let (mut tallies, turn) = ([Tally::default(); 2], load.bytes / TURNS / load.connections);
    for _ in 0..TURNS {
        for side in if fastrand::bool() { [0, 1] } else { [1, 0] } {
            tallies[side] += targets[side].play(Until::sent(turn)).await?;
        }
    }
    let [one, other] = targets;
    tokio::try_join!(one.delete(first), other.delete(second))?;
    Ok(tallies.map(|tally| tally.sent_mb_per_second()))
}
