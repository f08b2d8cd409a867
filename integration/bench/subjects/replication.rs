//! `acks=all` on three replicas: throughput, and the latency of a single record.

use anyhow::Result;

use super::ROUNDS;
use super::load::Load;
use crate::frames::Acks;
use crate::replay::{self, Player, Until};
use crate::report::{MB, Samples};
use crate::trial::Trial;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(3, "min.insync.replicas=3\n").await?;
    let partitions = lab.new_topic(3).await?;
    let singles = lab.producers(&partitions, 1, Acks::All);
    replay::play(singles.clone(), Until::elapsed(trial.warm_up(40))).await?;

    let mut producer = Player::connect(singles[0].clone())?;
    (0..100).try_for_each(|_| producer.ask().map(drop))?;
    let (mut medians, mut tails) = (Samples::default(), Samples::default());
    for _ in 0..ROUNDS {
        let mut latencies = Samples::default();
        for _ in 0..trial.of(5000) {
            latencies.push_millis(producer.ask()?);
        }
        medians.push(latencies.median());
        tails.push(latencies.quantile(0.99));
    }
    trial.show("latency of one acks=all record, p50", medians, "ms").beats(3.0);
    trial.show("  p99", tails, "ms").beats(5.0);

    let load = Load { acks: Acks::All, bytes: 400 * MB, ..Load::USUAL };
    load.warm_up(trial, &mut lab, trial.warm_up(8)).await?;
    let rounds = load.rounds(trial, &mut lab, ROUNDS).await?;
    trial
        .show("16 KB batches, acks=all, three replicas", rounds.mb_per_second(), "MB/s")
        .beats(6.0);
    trial.show("  CPU of all brokers", rounds.cpu_per_gb(), "s/GB").beats(6.0);
    Ok(())
}
