//! One broker taking `acks=1` writes, in turns with the floor.

use anyhow::Result;

use super::ROUNDS;
use super::load::Load;
use crate::contender::Contender;
use crate::replay::Tally;
use crate::report::{Goal, MB};
use crate::trial::Trial;

pub const SINGLES: Load =
    Load { records_per_batch: 1, in_flight: 50, bytes: 200 * MB, tls: None, ..Load::USUAL };

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, "").await?;
    let with_floor = trial.contender == Contender::Zurau;
    SINGLES.warm_up(trial, &mut lab, trial.warm_up(12)).await?;
    Load::USUAL.warm_up(trial, &mut lab, trial.warm_up(6)).await?;

    let batches = Load { with_floor, ..Load::USUAL }.rounds(trial, &mut lab, ROUNDS).await?;
    trial.show("16 KB batches", batches.mb_per_second(), "MB/s").beats(5.0);
    trial.show("  broker CPU", batches.cpu_per_gb(), "s/GB").beats(5.0);
    if with_floor {
        let rate = Tally::sent_mb_per_second;
        trial.show("  the floor", batches.beside_floor(|floor, _| rate(floor)), "MB/s");
        let share = batches.beside_floor(|floor, broker| 100.0 * rate(broker) / rate(floor));
        trial.show("  share of the floor", share, "%").goal(Goal::AtLeast(70.0));
    }

    let singles = Load { with_floor, ..SINGLES }.rounds(trial, &mut lab, ROUNDS).await?;
    let thousands = |tally: &Tally| tally.per_second(tally.requests) / 1000.0;
    let rates = singles.each(|round| thousands(&round.broker));
    trial.show("one record per request", rates, "k/s").beats(15.0);
    let cpu = singles.each(|round| round.cpu_seconds * 1e6 / round.broker.requests as f64);
    trial.show("  broker CPU per request", cpu, "µs");
    if with_floor {
        trial.show("  the floor", singles.beside_floor(|floor, _| thousands(floor)), "k/s");
    }

    let [a, b] = [batches, singles].map(|it| it.each(|round| round.peak_mb).quantile(1.0));
    trial.show("anonymous memory under load", a.max(b), "MB").goal(Goal::Under(100.0)).beats(20.0);
    Ok(())
}
