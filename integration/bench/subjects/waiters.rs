//! What a produce costs while fetches wait for far more bytes than it brings.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use itertools::Itertools;
use zurau_wire::ids::TopicPartition;
use zurau_wire::record::Compression;

use super::ROUNDS;
use super::caller::{Caller, waiting_fetch};
use crate::floor::Floor;
use crate::frames::{self, Acks, FULL_BATCH, Script};
use crate::lab::{CLIENT, Lab};
use crate::replay::{self, Until};
use crate::report::{Goal, MB, Samples};
use crate::trial::Trial;

/// The waiters' `fetch.min.bytes`.
const AWAITED: u64 = 5 * MB;
/// The time that the broker gets to take in the fetches.
const SETTLE: Duration = Duration::from_millis(30);
const PLAIN: Compression = Compression::None;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, "").await?;
    // Fewer waiters come first, because a thread stays for a while after its work.
    show_rounds(trial, &mut lab, 0).await?;
    let few = show_rounds(trial, &mut lab, 5).await?;
    let many = show_rounds(trial, &mut lab, 50).await?;
    trial.show("growth from 5 to 50 fetches", many.over(&few), "times").goal(Goal::Under(12.0));
    let floor = floor(trial, &mut lab).await?;
    trial.show("the floor's CPU per produce", floor, "µs");
    Ok(())
}

/// Returns the broker's CPU for each produce.
async fn show_rounds(trial: &mut Trial, lab: &mut Lab, waiters: usize) -> Result<Samples> {
    let (mut cpu, mut threads) = (Samples::default(), Samples::default());
    for _ in 0..ROUNDS {
        let partitions = lab.new_topic(1).await?;
        let connect = |_| Caller::connect(lab.address(), lab.versions);
        let mut waiting: Vec<_> = (0..waiters).map(connect).try_collect()?;
        let fetch = waiting_fetch(&partitions[0], 0, AWAITED as i32);
        waiting.iter_mut().try_for_each(|it| it.send_fetch(&fetch))?;
        tokio::time::sleep(SETTLE).await;

        let producer = [one_at_a_time(lab, &partitions[0], frames::random_batch(1, PLAIN))];
        let cpu_before = lab.cpu_seconds()?;
        let singles = replay::play(producer, until(trial)).await?.requests;
        cpu.push((lab.cpu_seconds()? - cpu_before) * 1e6 / singles as f64);
        threads.push(fs::read_dir(format!("/proc/{}/task", lab.pid()?))?.count() as f64);

        // A fetch that did not wait through the measurement lacks what is written now.
        let large = lab.producers(&partitions, 16 * FULL_BATCH, Acks::Leader);
        replay::play(large, Until::sent(AWAITED + MB)).await?;
        for waiter in &mut waiting {
            ensure!(waiter.fetched(0)? > singles, "a fetch did not wait");
        }
    }
    let what = format!("CPU per produce, {waiters} fetches waiting for 5 MB");
    trial.show(&what, cpu.clone(), "µs").goal(Goal::Under(150.0));
    trial.show("  the broker's threads", threads.quantile(1.0), "");
    Ok(cpu)
}

/// A waiting fetch needs no work, so the floor is that of the produce alone.
async fn floor(trial: &Trial, lab: &mut Lab) -> Result<Samples> {
    let (mut cpu, batch) = (Samples::default(), frames::random_batch(1, PLAIN));
    let partitions = lab.new_topic(1).await?;
    let producer = [one_at_a_time(lab, &partitions[0], batch.clone())];
    for _ in 0..ROUNDS {
        let floor = Floor::appending(&producer, (&batch, PLAIN), 1, lab.directory())?;
        let tally = replay::play(floor.scripts.clone(), until(trial)).await?;
        cpu.push(floor.finish()? * 1e6 / tally.requests as f64);
    }
    Ok(cpu)
}

fn one_at_a_time(lab: &Lab, to: &TopicPartition, batch: Bytes) -> Script {
    let script = Script::produce(lab.address(), lab.versions, CLIENT, to, [batch], Acks::Leader);
    Script { in_flight: 1, ..script }
}

fn until(trial: &Trial) -> Until {
    Until::sent(AWAITED / 2).or_elapsed(trial.seconds(1) / 3)
}
