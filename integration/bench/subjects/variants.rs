//! The usual produce load, with one thing changed at a time.

use anyhow::Result;
use zurau_wire::record::Compression;

use super::load::Load;
use crate::frames::FULL_BATCH;
use crate::report::GB;
use crate::tls;
use crate::trial::Trial;

const REPEATS: usize = 3;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, "").await?;
    let tls = Some(tls::add_listener(&mut lab).await?);
    let usual = || Load { bytes: GB / 2, ..Load::USUAL };
    usual().warm_up(trial, &mut lab, trial.warm_up(8)).await?;
    for (what, load) in [
        ("256 KB batches", Load { records_per_batch: 16 * FULL_BATCH, ..usual() }),
        ("lz4 batches", Load { compression: Compression::Lz4, ..usual() }),
        ("zstd batches", Load { compression: Compression::Zstd, ..usual() }),
        ("1,000 connections", Load { connections: 1000, in_flight: 1, ..usual() }),
        ("TLS", Load { tls, ..usual() }),
        ("1,000 partitions", Load { partitions: 1000, ..usual() }),
    ] {
        load.warm_up(trial, &mut lab, trial.warm_up(3)).await?;
        let rounds = load.rounds(trial, &mut lab, REPEATS).await?;
        trial.show(what, rounds.mb_per_second(), "MB/s");
        trial.show(&format!("  broker CPU, {what}"), rounds.cpu_per_gb(), "s/GB");
    }
    Ok(())
}
