//! The usual produce load, with one thing changed at a time.

use anyhow::Result;
use zurau_wire::record::Compression;

use super::load::Load;
use super::{ROUNDS, SharedBroker};
use crate::frames::FULL_BATCH;
use crate::report::{GB, Goal};
use crate::trial::Trial;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut shared = SharedBroker::take(trial).await?;
    let usual = || Load { bytes: GB / 2, ..Load::USUAL };
    // With the longest warm-up in seconds, and the goal in percent of the floor.
    for (what, load, warm_up, goal) in [
        ("256 KB batches", Load { records_per_batch: 16 * FULL_BATCH, ..usual() }, 4, None),
        ("1,000 connections", Load { connections: 1000, in_flight: 1, ..usual() }, 6, Some(80.0)),
        ("lz4 batches", Load { compression: Compression::Lz4, ..usual() }, 8, Some(85.0)),
        ("zstd batches", Load { compression: Compression::Zstd, ..usual() }, 8, Some(85.0)),
        ("TLS", Load { tls: Some(shared.tls.clone()), ..usual() }, 15, None),
        ("1,000 partitions", Load { partitions: 1000, ..usual() }, 8, None),
    ] {
        let rounds = load.rounds(trial, &mut shared.lab, warm_up, ROUNDS).await?;
        trial.show(what, rounds.broker.mb_per_second.clone(), "MB/s");
        trial.show("  broker CPU", rounds.broker.cpu_per_gb.clone(), "s/GB");
        rounds.show_floor(trial, goal.map(Goal::AtLeast));
    }
    trial.shared = Some(shared);
    Ok(())
}
