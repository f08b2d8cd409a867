//! Rounds of produce load, each on a topic of its own, and the figures that they give.

use std::time::Duration;

use anyhow::Result;
use zurau_wire::ids::{Address, TopicPartition};
use zurau_wire::record::Compression;

use super::produce::SINGLES;
use crate::frames::{self, Acks, FULL_BATCH, Script};
use crate::lab::{CLIENT, CONNECTIONS, Lab};
use crate::replay::{self, Tally, Until};
use crate::report::{GB, Goal, MB, Samples};
use crate::tls::Trust;
use crate::trial::Trial;
use crate::{floor, usage};

/// A round that has not sent its bytes by then ends all the same.
const ROUND_SECONDS: u64 = 3;

#[derive(Clone)]
pub struct Load {
    pub records_per_batch: u64,
    pub compression: Compression,
    pub acks: Acks,
    pub in_flight: u64,
    pub connections: u64,
    pub partitions: u64,
    pub tls: Option<(Address, Trust)>,
    /// For all connections together.
    pub bytes: u64,
    /// Whether the floor gets the same frames, just before the broker.
    pub with_floor: bool,
}

pub struct Round {
    pub floor: Option<Tally>,
    pub broker: Tally,
    pub cpu_seconds: f64,
    pub peak_mb: f64,
}

pub struct Rounds(Vec<Round>);

impl Load {
    pub const USUAL: Self = Self {
        records_per_batch: FULL_BATCH,
        compression: Compression::None,
        acks: Acks::Leader,
        in_flight: 5,
        connections: CONNECTIONS,
        partitions: CONNECTIONS,
        tls: None,
        bytes: GB,
        with_floor: false,
    };

    pub async fn warm_up(&self, trial: &Trial, lab: &mut Lab, time: Duration) -> Result<()> {
        let (mut left, load) = (time, Self { with_floor: false, ..self.clone() });
        while !left.is_zero() {
            left = left.saturating_sub(load.round(trial, lab).await?.broker.elapsed);
        }
        Ok(())
    }

    pub async fn rounds(&self, trial: &Trial, lab: &mut Lab, count: usize) -> Result<Rounds> {
        let mut rounds = Vec::new();
        for _ in 0..count {
            trial.pass_turn().await;
            rounds.push(self.round(trial, lab).await?);
        }
        Ok(Rounds(rounds))
    }

    pub async fn round(&self, trial: &Trial, lab: &mut Lab) -> Result<Round> {
        let partitions = lab.new_topic(self.partitions).await?;
        let scripts = self.scripts(lab, &partitions);
        let bytes = trial.of(self.bytes);
        let until = Until::sent(bytes / self.connections).or_elapsed(trial.seconds(ROUND_SECONDS));
        // Files get opened, and followers find their leaders.
        replay::play(scripts.clone(), Until::requests(scripts[0].frames.len() as u64)).await?;

        let mut floor = None;
        if self.with_floor {
            lab.warm_page_cache(bytes)?;
            floor = Some(floor::play(scripts.clone(), until, lab.directory()).await?);
        }
        lab.warm_page_cache(bytes * lab.cluster.brokers.len() as u64)?;
        let cpu_before = lab.cpu_seconds()?;
        let (broker, peak_mb) =
            usage::peak_mb_during(lab.pid()?, replay::play(scripts, until)).await?;
        let cpu_seconds = lab.cpu_seconds()? - cpu_before;
        lab.delete_topic(&partitions[0].topic).await?;
        Ok(Round { floor, broker, cpu_seconds, peak_mb })
    }

    /// Pairs connections with partitions in round-robin order.
    fn scripts(&self, lab: &Lab, partitions: &[TopicPartition]) -> Vec<Script> {
        let batch = frames::random_batch(self.records_per_batch, self.compression);
        let leaders = match &self.tls {
            Some((address, _)) => vec![address.clone()],
            None => lab.cluster.bootstrap(),
        };
        let mut scripts: Vec<Script> = Vec::new();
        for nth in 0..self.connections.max(self.partitions) as usize {
            let (leader, to) = (&leaders[nth % leaders.len()], &partitions[nth % partitions.len()]);
            let script =
                Script::produce(leader, lab.versions, CLIENT, to, [batch.clone()], self.acks);
            match scripts.get_mut(nth % self.connections as usize) {
                Some(earlier) => earlier.frames.extend(script.frames),
                None => {
                    let tls = self.tls.as_ref().map(|(_, trust)| trust.clone());
                    scripts.push(Script { tls, in_flight: self.in_flight, ..script });
                }
            }
        }
        scripts
    }
}

/// Writes to two brokers in turns, and shows by how much the `measured` one is slower. The
/// machine's speed drifts by more than the cost that is sought, so turns are many and short.
pub async fn show_throughput_lost(
    trial: &mut Trial,
    measured: &mut Lab,
    plain: &mut Lab,
    turns: u64,
    goal: Goal,
) -> Result<()> {
    let batches = Load { bytes: 200 * MB, ..Load::USUAL };
    let singles = Load { bytes: 30 * MB, ..SINGLES };
    for (what, load) in [("16 KB batches", batches), ("single records", singles)] {
        let rate = async |lab: &mut Lab| {
            anyhow::Ok(load.round(trial, lab).await?.broker.sent_mb_per_second())
        };
        let mut loss = Samples::default();
        for turn in 0..trial.of(turns) {
            let (with, without);
            if turn % 2 == 0 {
                (with, without) = (rate(measured).await?, rate(plain).await?);
            } else {
                (without, with) = (rate(plain).await?, rate(measured).await?);
            }
            loss.push(100.0 * (1.0 - with / without));
        }
        trial.show(&format!("throughput lost, {what}"), loss, "%").goal(goal);
    }
    Ok(())
}

impl Rounds {
    pub fn each(&self, figure: impl Fn(&Round) -> f64) -> Samples {
        self.0.iter().map(figure).collect()
    }

    pub fn mb_per_second(&self) -> Samples {
        self.each(|round| round.broker.sent_mb_per_second())
    }

    pub fn cpu_per_gb(&self) -> Samples {
        self.each(|round| round.cpu_seconds * GB as f64 / round.broker.sent as f64)
    }

    /// A figure of the floor's and the broker's tally, for each round that has both.
    pub fn beside_floor(&self, figure: impl Fn(&Tally, &Tally) -> f64) -> Samples {
        self.0.iter().filter_map(|it| Some(figure(it.floor.as_ref()?, &it.broker))).collect()
    }
}
