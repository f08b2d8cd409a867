//! One broker taking `acks=1` writes, in turns with the floor.

use anyhow::Result;

use super::SharedBroker;
use super::load::{Load, MANY_ROUNDS, show_floor};
use crate::report::Goal;
use crate::trial::Trial;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut shared = SharedBroker::take(trial).await?;
    let singles = Load::SINGLES.rounds(trial, &mut shared.lab, 3, MANY_ROUNDS).await?;
    let batches = Load::USUAL.rounds(trial, &mut shared.lab, 20, MANY_ROUNDS).await?;
    trial.shared = Some(shared);
    let peak_mb = batches.peak_mb.max(singles.peak_mb);

    let rates = batches.broker.mb_per_second.clone();
    trial.show("16 KB batches", rates, "MB/s").beats(5.0).beats_3_9(5.0);
    trial.show("  broker CPU", batches.broker.cpu_per_gb.clone(), "s/GB").beats(5.0);
    batches.show_floor(trial, Some(Goal::AtLeast(85.0)));

    let [rates, floor] =
        [&singles.broker, &singles.floor].map(|it| it.requests_per_second.scaled(0.001));
    trial.show("one record per request", rates.clone(), "k/s").beats(15.0);
    trial.show("  broker CPU per request", singles.broker.cpu_per_request.scaled(1e6), "µs");
    show_floor(trial, &rates, floor, "k/s", None);

    trial.show("anonymous memory under load", peak_mb, "MB").goal(Goal::Under(100.0)).beats(20.0);
    Ok(())
}
