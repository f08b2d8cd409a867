//! Consumers reading from the page cache, a megabyte at a time.

use anyhow::Result;
use zurau_wire::ids::TopicPartition;

use super::ROUNDS;
use crate::frames::{Acks, FULL_BATCH, Script};
use crate::lab::{CLIENT, CONNECTIONS, Lab};
use crate::replay::{self, Until};
use crate::report::{GB, Samples};
use crate::trial::Trial;

const FETCH_BYTES: i32 = 1 << 20;
const BATCHES_PER_FETCH: u64 = 64;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, "").await?;
    let partitions = lab.new_topic(CONNECTIONS).await?;
    let readers = fill_for_readers(&lab, &partitions, trial.of(GB)).await?;
    // Sync now, or the kernel would write the data out in the middle of a round.
    rustix::fs::sync();
    replay::play(readers.clone(), Until::elapsed(trial.warm_up(10))).await?;

    let (mut rates, mut cpu) = (Samples::default(), Samples::default());
    for _ in 0..ROUNDS {
        let cpu_before = lab.cpu_seconds()?;
        let tally = replay::play(readers.clone(), Until::elapsed(trial.seconds(1))).await?;
        rates.push(tally.received_mb_per_second());
        cpu.push((lab.cpu_seconds()? - cpu_before) * GB as f64 / tally.received as f64);
    }
    trial.show("1 MB at a time, from the page cache", rates, "MB/s").beats(1.0);
    trial.show("  broker CPU", cpu, "s/GB").beats(1.0);
    Ok(())
}

/// Writes about this many bytes in all, and gives each partition a script that reads it through.
pub async fn fill_for_readers(
    lab: &Lab,
    partitions: &[TopicPartition],
    bytes: u64,
) -> Result<Vec<Script>> {
    let batches = lab.fill(partitions, bytes, Acks::Leader).await?.requests;
    let fetches = batches / partitions.len() as u64 / BATCHES_PER_FETCH;
    let offsets = (0..fetches).map(|fetch| fetch * BATCHES_PER_FETCH * FULL_BATCH);
    let script = |each| {
        Script::fetch(lab.address(), lab.versions, CLIENT, each, offsets.clone(), FETCH_BYTES)
    };
    Ok(partitions.iter().map(script).collect())
}
