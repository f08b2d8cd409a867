//! Consumers reading from the page cache, a megabyte at a time.

use anyhow::Result;

use super::ROUNDS;
use crate::Scale;
use crate::lab::{CLIENT, CONNECTIONS, Lab};
use crate::replay::{self, Acks, FULL_BATCH, Script, Until};
use crate::report::{GB, Samples, show};

const FETCH_BYTES: i32 = 1 << 20;
const BATCHES_PER_FETCH: u64 = 64;

pub async fn measure(scale: Scale) -> Result<()> {
    let mut lab = Lab::start(1, "").await?;
    let partitions = lab.new_topic(CONNECTIONS).await?;
    let batches = lab.fill(&partitions, scale.of(GB), Acks::Leader).await?.requests / CONNECTIONS;
    let fetches = batches / BATCHES_PER_FETCH;
    let offsets = (0..fetches).map(|fetch| fetch * BATCHES_PER_FETCH * FULL_BATCH);
    let script = |each| Script::fetch(lab.address(), CLIENT, each, offsets.clone(), FETCH_BYTES);

    let (mut rates, mut cpu) = (Samples::default(), Samples::default());
    for _ in 0..ROUNDS {
        let cpu_before = lab.cpu_seconds()?;
        let tally = replay::play(partitions.iter().map(script), Until::Requests(fetches)).await?;
        rates.push(tally.received_mb_per_second());
        cpu.push((lab.cpu_seconds()? - cpu_before) * GB as f64 / tally.received as f64);
    }
    show("1 MB at a time, from the page cache", rates, "MB/s");
    show("  broker CPU", cpu, "s/GB");
    Ok(())
}
