//! `acks=all` on three replicas: throughput, and the latency of a single record.

use anyhow::Result;

use super::load::{Load, MANY_ROUNDS, Run, Target};
use crate::contender::Contender;
use crate::frames::Acks;
use crate::lab::Lab;
use crate::replay::{Player, Until};
use crate::report::{Goal, MB, Samples};
use crate::trial::Trial;

const BATCHES: Load = Load { acks: Acks::All, bytes: 400 * MB, tls: None, ..Load::USUAL };
const ONE_RECORD: Load = Load { records_per_batch: 1, in_flight: 1, tls: None, ..BATCHES };
const RECORDS_PER_ROUND: u64 = 3000;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(3, "min.insync.replicas=3\n").await?;
    let mut singles = Target::new(&ONE_RECORD, &mut lab).await?;
    let second = Until::elapsed(trial.seconds(1));
    let rate = async || Ok(singles.play(second).await?.sent_mb_per_second());
    // Three JVMs spend some 80 s of CPU on compiling this path, and until they are done a request
    // costs them two and a half times as much.
    trial.warm_until_steady(90, rate).await?;
    measure_throughput(trial, &mut lab).await?;
    measure_latency(trial, &lab, &singles).await
}

async fn measure_throughput(trial: &mut Trial, lab: &mut Lab) -> Result<()> {
    let mut alone = match trial.contender {
        Contender::Zurau => Some(trial.lab(1, "").await?),
        Contender::Kafka => None,
    };
    let mut one = alone.as_mut().map(|lab| Run::new(Load { bytes: 500 * MB, ..Load::USUAL }, lab));
    let mut three = Run::new(BATCHES, lab);
    three.warm_up(trial, 25).await?;
    for _ in 0..MANY_ROUNDS {
        trial.pass_turn().await;
        three.round(trial).await?;
        if let Some(one) = &mut one {
            one.round(trial).await?;
        }
    }

    let three = three.finish().await?;
    let (rates, cpu) = (three.broker.mb_per_second.clone(), three.broker.cpu_per_gb.clone());
    trial.show("16 KB batches, acks=all, three replicas", rates, "MB/s").beats(6.0).beats_3_9(10.0);
    trial.show("  CPU of all brokers", cpu.clone(), "s/GB").beats(6.0);
    if let Some(one) = one {
        let one = one.finish().await?;
        let ours = cpu.over(&one.broker.cpu_per_gb);
        trial.show("  against that of one replica", ours, "times").goal(Goal::Under(3.5));
        let floors = three.floor.cpu_per_gb.over(&one.floor.cpu_per_gb);
        trial.show("  the same for the floor", floors, "times");
    }
    three.show_floor(trial, None);
    Ok(())
}

async fn measure_latency(trial: &mut Trial, lab: &Lab, target: &Target) -> Result<()> {
    let mut producer = Player::connect(target.first_script())?;
    let mut floor = match trial.contender {
        Contender::Zurau => {
            let scripts = target.floor(lab)?.scripts.into_iter();
            scripts.map(Player::connect).collect::<Result<_>>()?
        }
        Contender::Kafka => Vec::new(),
    };
    let records = trial.of(RECORDS_PER_ROUND);
    let rate = async || Latencies::default().add_round(&mut producer, records).map(f64::recip);
    trial.warm_until_steady(10, rate).await?;

    let (mut ours, mut floors) = (Latencies::default(), Latencies::default());
    for _ in 0..MANY_ROUNDS {
        trial.pass_turn().await;
        ours.add_round(&mut producer, records)?;
        if let Some(producer) = floor.first_mut() {
            floors.add_round(producer, records)?;
        }
    }
    trial.show("latency of one acks=all record, p50", ours.p50, "ms").beats(3.0).beats_3_9(3.0);
    trial.show("  p99", ours.p99, "ms").beats(5.0).beats_3_9(5.0);
    if !floor.is_empty() {
        trial.show("  the floor's p50", floors.p50, "ms");
        trial.show("  the floor's p99", floors.p99, "ms");
    }
    Ok(())
}

/// In milliseconds, with a sample for each round.
#[derive(Default)]
struct Latencies {
    p50: Samples,
    p99: Samples,
}

impl Latencies {
    /// Sends records one after another, and returns their median latency.
    fn add_round(&mut self, producer: &mut Player, records: u64) -> Result<f64> {
        let mut round = Samples::default();
        for _ in 0..records {
            round.push_millis(producer.ask()?);
        }
        self.p50.push(round.median());
        self.p99.push(round.quantile(0.99));
        Ok(round.median())
    }
}
