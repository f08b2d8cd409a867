//! Rounds of produce load on a broker and on the floor, and the figures that they give.

use anyhow::{Result, ensure};
use bytes::Bytes;
use zurau_wire::ids::{Address, TopicPartition};
use zurau_wire::record::Compression;

use crate::contender::Contender;
use crate::floor::Floor;
use crate::frames::{self, Acks, FULL_BATCH, Script};
use crate::lab::{CLIENT, CONNECTIONS, Lab};
use crate::replay::{Players, Tally, Until};
use crate::report::{GB, Goal, MB, Samples};
use crate::tls::Trust;
use crate::trial::Trial;
use crate::usage;

/// The fewest rounds whose confidence interval leaves out the best and the worst.
pub const MANY_ROUNDS: usize = 9;
/// A round that has not sent its bytes by then ends all the same.
const ROUND_SECONDS: u64 = 1;
/// A topic is replaced once its replicas hold this much, before the kernel writes it to the disk.
const TOPIC_BYTES: u64 = 450 * MB;

#[derive(Clone)]
pub struct Load {
    pub records_per_batch: u64,
    pub compression: Compression,
    pub acks: Acks,
    pub in_flight: u64,
    pub connections: u64,
    pub partitions: u64,
    pub tls: Option<(Address, Trust)>,
    /// In a round, for all connections together.
    pub bytes: u64,
}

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
    };
    pub const SINGLES: Self =
        Self { records_per_batch: 1, in_flight: 50, bytes: 200 * MB, tls: None, ..Self::USUAL };

    /// Warms Kafka up for at most `seconds`, and then takes turns with the other contender.
    pub async fn rounds(
        self,
        trial: &Trial,
        lab: &mut Lab,
        seconds: u64,
        count: usize,
    ) -> Result<Rounds> {
        let mut run = Run::new(self, lab);
        run.warm_up(trial, seconds).await?;
        for _ in 0..count {
            trial.pass_turn().await;
            run.round(trial).await?;
        }
        run.finish().await
    }

    /// Pairs connections with partitions in round-robin order.
    fn scripts(&self, lab: &Lab, partitions: &[TopicPartition], batch: &Bytes) -> Vec<Script> {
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

/// A new topic, and a load's connections to its leaders.
pub struct Target {
    load: Load,
    partitions: Vec<TopicPartition>,
    batch: Bytes,
    scripts: Vec<Script>,
    players: Players,
    written: Tally,
}

impl Target {
    pub async fn new(load: &Load, lab: &mut Lab) -> Result<Self> {
        let partitions = lab.new_topic(load.partitions).await?;
        let batch = frames::random_batch(load.records_per_batch, load.compression);
        let scripts = load.scripts(lab, &partitions, &batch);
        let (players, written) = connect(&scripts).await?;
        Ok(Self { load: load.clone(), partitions, batch, scripts, players, written })
    }

    pub async fn play(&mut self, until: Until) -> Result<Tally> {
        self.players.play(until).await.inspect(|&tally| self.written += tally)
    }

    /// Fails unless the topic held every record that was sent.
    pub async fn delete(self, lab: &Lab) -> Result<()> {
        let sent = self.written.requests * self.load.records_per_batch;
        let stored = lab.stored(&self.partitions).await?;
        ensure!(stored == sent, "the brokers stored {stored} of {sent} records");
        lab.delete_topic(&self.partitions[0].topic).await
    }

    pub fn floor(&self, lab: &Lab) -> Result<Floor> {
        let (batch, replicas) = (&self.batch[..], lab.cluster.brokers.len());
        Floor::appending(&self.scripts, (batch, self.load.compression), replicas, lab.directory())
    }

    pub fn first_script(&self) -> Script {
        self.scripts[0].clone()
    }
}

/// Sends every frame once, untimed, so that files are open and followers have found their leaders.
async fn connect(scripts: &[Script]) -> Result<(Players, Tally)> {
    let mut players = Players::connect(scripts.to_vec())?;
    let tally = players.play(Until::requests(scripts[0].frames.len() as u64)).await?;
    Ok((players, tally))
}

/// A load's rounds on one cluster. With zurau, the floor gets the same frames in each round.
pub struct Run<'a> {
    load: Load,
    lab: &'a mut Lab,
    target: Option<Target>,
    rounds: Rounds,
}

#[derive(Default)]
pub struct Rounds {
    pub broker: Figures,
    /// Empty for Kafka.
    pub floor: Figures,
    /// The first broker's anonymous memory.
    pub peak_mb: f64,
}

#[derive(Default)]
pub struct Figures {
    pub mb_per_second: Samples,
    pub requests_per_second: Samples,
    pub cpu_per_gb: Samples,
    pub cpu_per_request: Samples,
}

impl Figures {
    fn push(&mut self, tally: Tally, cpu_seconds: f64) {
        self.mb_per_second.push(tally.sent_mb_per_second());
        self.requests_per_second.push(tally.per_second(tally.requests));
        self.cpu_per_gb.push(cpu_seconds * GB as f64 / tally.sent as f64);
        self.cpu_per_request.push(cpu_seconds / tally.requests as f64);
    }
}

impl<'a> Run<'a> {
    pub fn new(load: Load, lab: &'a mut Lab) -> Self {
        Self { load, lab, target: None, rounds: Rounds::default() }
    }

    pub async fn warm_up(&mut self, trial: &Trial, most_seconds: u64) -> Result<()> {
        let round = async || {
            let mut target = self.target().await?;
            let tally = target.play(self.until(trial)).await?;
            self.keep_or_delete(target).await.map(|()| tally.sent_mb_per_second())
        };
        trial.warm_until_steady(most_seconds, round).await
    }

    pub async fn round(&mut self, trial: &Trial) -> Result<()> {
        let mut target = self.target().await?;
        self.warm_page_cache(trial)?;
        let (pid, cpu_before) = (self.lab.pid()?, self.lab.cpu_seconds()?);
        let (tally, peak_mb) = usage::peak_mb_during(pid, target.play(self.until(trial))).await?;
        self.rounds.broker.push(tally, self.lab.cpu_seconds()? - cpu_before);
        self.rounds.peak_mb = self.rounds.peak_mb.max(peak_mb);

        let is_ours = trial.contender == Contender::Zurau;
        let floor = is_ours.then(|| target.floor(self.lab)).transpose()?;
        self.keep_or_delete(target).await?;
        let Some(floor) = floor else { return Ok(()) };
        let (mut players, untimed) = connect(&floor.scripts).await?;
        self.warm_page_cache(trial)?;
        let tally = players.play(self.until(trial)).await?;
        drop(players);
        let timed_share = tally.sent as f64 / (tally.sent + untimed.sent) as f64;
        self.rounds.floor.push(tally, floor.finish()? * timed_share);
        Ok(())
    }

    pub async fn finish(self) -> Result<Rounds> {
        if let Some(target) = self.target {
            target.delete(self.lab).await?;
        }
        Ok(self.rounds)
    }

    async fn target(&mut self) -> Result<Target> {
        match self.target.take() {
            Some(target) => Ok(target),
            None => Target::new(&self.load, self.lab).await,
        }
    }

    async fn keep_or_delete(&mut self, target: Target) -> Result<()> {
        if target.written.sent * self.replicas() >= TOPIC_BYTES {
            return target.delete(self.lab).await;
        }
        self.target = Some(target);
        Ok(())
    }

    fn until(&self, trial: &Trial) -> Until {
        let each = trial.of(self.load.bytes) / self.load.connections;
        Until::sent(each).or_elapsed(trial.seconds(ROUND_SECONDS))
    }

    fn warm_page_cache(&self, trial: &Trial) -> Result<()> {
        self.lab.warm_page_cache(trial.of(self.load.bytes) * self.replicas())
    }

    fn replicas(&self) -> u64 {
        self.lab.cluster.brokers.len() as u64
    }
}

impl Rounds {
    /// The floor's rate and CPU, and the share of that rate which the broker reaches.
    pub fn show_floor(self, trial: &mut Trial, goal: Option<Goal>) {
        show_floor(trial, &self.broker.mb_per_second, self.floor.mb_per_second, "MB/s", goal);
        if !self.floor.cpu_per_gb.is_empty() {
            trial.show("  the floor's CPU", self.floor.cpu_per_gb, "s/GB");
        }
    }
}

/// The floor's rate, if it was measured, and the broker's share of it round by round.
pub fn show_floor(
    trial: &mut Trial,
    broker: &Samples,
    floor: Samples,
    unit: &'static str,
    goal: Option<Goal>,
) {
    if floor.is_empty() {
        return;
    }
    let share = trial.show("  share of the floor", broker.over(&floor).scaled(100.0), "%");
    if let Some(goal) = goal {
        share.goal(goal);
    }
    trial.show("  the floor", floor, unit);
}
