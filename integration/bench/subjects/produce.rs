//! One broker taking `acks=1` writes, in turns with the floor.

use anyhow::Result;

use super::ROUNDS;
use crate::lab::{CONNECTIONS, Lab};
use crate::replay::{self, Acks, FULL_BATCH, Tally, Until};
use crate::report::{GB, Goal, MB, Samples, judge, show};
use crate::{Scale, floor, usage};

struct Load {
    records_per_batch: u64,
    in_flight: u64,
    bytes: u64,
}

struct Round {
    floor: Tally,
    broker: Tally,
    cpu_seconds: f64,
    peak_mb: f64,
}

pub async fn measure(scale: Scale) -> Result<()> {
    let mut lab = Lab::start(1, "").await?;

    let load = Load { records_per_batch: FULL_BATCH, in_flight: 5, bytes: scale.of(GB) };
    let batches = rounds(&mut lab, &load).await?;
    show("16 KB batches", each(&batches, |round| round.broker.sent_mb_per_second()), "MB/s");
    show("  bare copy", each(&batches, |round| round.floor.sent_mb_per_second()), "MB/s");
    judge("  share of the bare copy", each(&batches, Round::share), "%", Goal::AtLeast(50.0));
    let cpu_per_gb = |round: &Round| round.cpu_seconds * GB as f64 / round.broker.sent as f64;
    show("  broker CPU", each(&batches, cpu_per_gb), "s/GB");

    let load = Load { records_per_batch: 1, in_flight: 50, bytes: scale.of(100 * MB) };
    let singles = rounds(&mut lab, &load).await?;
    let thousands = |tally: &Tally| tally.per_second(tally.requests) / 1000.0;
    show("one record per request", each(&singles, |round| thousands(&round.broker)), "k/s");
    show("  bare copy", each(&singles, |round| thousands(&round.floor)), "k/s");
    let cpu_per_request = |round: &Round| round.cpu_seconds * 1e6 / round.broker.requests as f64;
    show("  broker CPU per request", each(&singles, cpu_per_request), "µs");

    let peak = batches.iter().chain(&singles).map(|round| round.peak_mb).fold(0.0, f64::max);
    judge("anonymous memory, peak under load", peak, "MB", Goal::Under(100.0));
    Ok(())
}

impl Round {
    fn share(&self) -> f64 {
        100.0 * self.broker.sent_mb_per_second() / self.floor.sent_mb_per_second()
    }
}

fn each(rounds: &[Round], figure: impl Fn(&Round) -> f64) -> Samples {
    let mut samples = Samples::default();
    rounds.iter().for_each(|round| samples.push(figure(round)));
    samples
}

async fn rounds(lab: &mut Lab, load: &Load) -> Result<Vec<Round>> {
    let until = Until::Sent(load.bytes / CONNECTIONS);
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let partitions = lab.new_topic(CONNECTIONS).await?;
        let mut scripts = lab.producers(&partitions, load.records_per_batch, Acks::Leader);
        scripts.iter_mut().for_each(|script| script.in_flight = load.in_flight);

        lab.warm_page_cache(load.bytes)?;
        let floor = floor::play(scripts.clone(), until, lab.directory()).await?;

        lab.warm_page_cache(load.bytes)?;
        let cpu_before = lab.cpu_seconds()?;
        let (broker, peak_mb) =
            usage::peak_mb_during(lab.pid()?, replay::play(scripts, until)).await?;
        rounds.push(Round { floor, broker, cpu_seconds: lab.cpu_seconds()? - cpu_before, peak_mb });
        lab.delete_topic(&partitions[0].topic).await?;
    }
    Ok(rounds)
}
