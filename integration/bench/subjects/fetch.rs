//! Consumers reading from the page cache, a megabyte at a time.

use anyhow::{Result, ensure};
use itertools::Itertools;
use zurau_wire::ids::TopicPartition;

use super::SharedBroker;
use super::load::{MANY_ROUNDS, show_floor};
use crate::contender::Contender;
use crate::floor::Floor;
use crate::frames::{Acks, FULL_BATCH, Script};
use crate::lab::{CLIENT, CONNECTIONS, Lab};
use crate::replay::{Players, Until};
use crate::report::{GB, MB, Samples};
use crate::trial::Trial;

const FETCH_BYTES: i32 = 1 << 20;
const BATCHES_PER_FETCH: u64 = 64;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut shared = SharedBroker::take(trial).await?;
    let lab = &mut shared.lab;
    let partitions = lab.new_topic(CONNECTIONS).await?;
    let scripts = fill_for_readers(lab, &partitions, trial.of(GB)).await?;
    // Sync now, or the kernel would write the data out in the middle of a round.
    rustix::fs::sync();

    let log_dir = lab.cluster.brokers[0].log_dir();
    let segment = |partition| log_dir.join(format!("{partition}/{:020}.log", 0));
    let segments = partitions.iter().map(segment).collect_vec();
    let mut floor_readers = match trial.contender {
        Contender::Zurau => {
            let floor = Floor::sending(&scripts, &segments, FETCH_BYTES as usize)?;
            Some(Players::connect(floor.scripts)?)
        }
        Contender::Kafka => None,
    };
    let (mut readers, round) = (Players::connect(scripts)?, Until::elapsed(trial.seconds(1) / 2));
    let rate =
        async |readers: &mut Players| Ok(readers.play(round).await?.received_mb_per_second());
    trial.warm_until_steady(15, async || rate(&mut readers).await).await?;

    let [mut rates, mut cpu, mut floor] = <[Samples; 3]>::default();
    for _ in 0..MANY_ROUNDS {
        trial.pass_turn().await;
        let cpu_before = lab.cpu_seconds()?;
        let tally = readers.play(round).await?;
        ensure!(tally.received > tally.requests * MB, "the answers hold too few records");
        rates.push(tally.received_mb_per_second());
        cpu.push((lab.cpu_seconds()? - cpu_before) * GB as f64 / tally.received as f64);
        if let Some(readers) = &mut floor_readers {
            floor.push(rate(readers).await?);
        }
    }
    trial.show("1 MB at a time, from the page cache", rates.clone(), "MB/s").beats(1.0);
    trial.show("  broker CPU", cpu, "s/GB").beats(1.0);
    show_floor(trial, &rates, floor, "MB/s", None);
    lab.delete_topic(&partitions[0].topic).await?;
    trial.shared = Some(shared);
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
