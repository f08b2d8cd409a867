//! Shows how far a rebalance is and how long it will take, and says why when it gets no further.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};
use itertools::Itertools;
use tokio::time::Instant;
use zurau_client::admin::Admin;
use zurau_client::cluster::Topics;
use zurau_wire::ids::{BrokerId, TopicPartition};
use zurau_zk::ReassignmentPlan;

use super::plan::in_words;
use super::survey::newest_metadata;
use crate::cli::admin::reassign::plan::Plan;
use crate::cli::admin::reassign::progress::{Stored, bytes_copied, sizes, stored};
use crate::cli::output::say_error;

/// A broker lists all its replicas when it is asked for sizes, so that is not done more often.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// How often a line is written where there is no terminal for a bar.
const LINE_INTERVAL: Duration = Duration::from_secs(5);
/// A throttle lets a burst through at first, so the speed is measured only after this long.
const SETTLING: Duration = Duration::from_secs(5);
/// A stall is explained after this long, which is well before it ends the wait.
const NOTICEABLE_STALL: Duration = Duration::from_secs(15);

/// The progress of all batches of a plan.
pub struct Meter {
    bar: ProgressBar,
    last_line: Option<Instant>,
    /// The bytes per second that are expected before any are measured.
    expected_speed: f64,
    /// The time of the first sample, and the bytes that were missing then.
    first: Option<(Instant, u64)>,
    partitions: usize,
    /// Of the batches that have ended.
    partitions_done: usize,
    bytes_done: u64,
    /// Of the batches that have not begun.
    bytes_waiting: u64,
}

impl Meter {
    pub fn new(partitions: usize, bytes: u64, expected_speed: f64) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {msg}")?;
        Ok(Self {
            bar: ProgressBar::new(bytes).with_style(style).with_finish(ProgressFinish::AndClear),
            last_line: None,
            expected_speed,
            first: None,
            partitions,
            partitions_done: 0,
            bytes_done: 0,
            bytes_waiting: bytes,
        })
    }

    pub fn begin_batch(&mut self, bytes: u64) {
        self.bytes_waiting -= bytes;
    }

    pub fn end_batch(&mut self, partitions: usize, bytes: u64) {
        self.partitions_done += partitions;
        self.bytes_done += bytes;
    }

    /// The arguments concern the batch that is under way.
    fn show(&mut self, moved: usize, copied: u64, total: u64) {
        let (copied, total) =
            (self.bytes_done + copied, self.bytes_done + total + self.bytes_waiting);
        let missing = total.saturating_sub(copied);
        // Partitions grow while they are copied, so the speed that counts is that of catching up.
        let (started, first_missing) = *self.first.get_or_insert((Instant::now(), missing));
        let gained = first_missing.saturating_sub(missing);
        let speed = match started.elapsed() {
            elapsed if elapsed < SETTLING => self.expected_speed,
            elapsed => gained as f64 / elapsed.as_secs_f64(),
        };
        let left = if speed > 0.0 || missing == 0 {
            format!("about {} left", in_words((missing as f64 / speed).max(1.0)))
        } else {
            "no end in sight".to_owned()
        };
        let line = format!(
            "{} of {} copied, {} of {} partitions moved, {left}",
            DecimalBytes(copied),
            DecimalBytes(total),
            self.partitions_done + moved,
            self.partitions
        );
        if self.bar.is_hidden() && self.last_line.is_none_or(|it| it.elapsed() >= LINE_INTERVAL) {
            self.last_line = Some(Instant::now());
            say_error!("{line}");
        }
        self.bar.set_length(total);
        self.bar.set_position(copied);
        self.bar.set_message(line);
    }
}

#[derive(Debug, thiserror::Error)]
#[error("The moves have come no nearer to their end for {seconds} s, because {cause}")]
pub struct Stalled {
    seconds: u64,
    cause: String,
}

/// Watches one batch.
pub struct Watch {
    origins: ReassignmentPlan,
    plan: Plan,
    brokers: BTreeSet<BrokerId>,
    throttle: u64,
    stall_timeout: Duration,
    started: Instant,
    last_sample: Option<Instant>,
    /// The fewest moving partitions and missing bytes so far, and when either last fell.
    fewest: (usize, u64),
    last_missing: u64,
    last_gain: Instant,
    is_stall_explained: bool,
    /// Each partition's latest size, and the bytes by which it has grown. Retention shrinks a
    /// partition too, so the growth is added up from sample to sample.
    growth: HashMap<TopicPartition, (u64, u64)>,
}

impl Watch {
    pub fn new(
        [origins, replicas]: [ReassignmentPlan; 2],
        throttle: u64,
        stall_timeout: Duration,
    ) -> Self {
        let plan = Plan { replicas, ..Plan::default() };
        Self {
            brokers: plan.brokers_with(&origins),
            fewest: (origins.len(), u64::MAX),
            origins,
            plan,
            throttle,
            stall_timeout,
            started: Instant::now(),
            last_sample: None,
            last_missing: u64::MAX,
            last_gain: Instant::now(),
            is_stall_explained: false,
            growth: HashMap::new(),
        }
    }

    /// Shows the progress, and fails with [`Stalled`] if there has been none for too long.
    pub async fn look(
        &mut self,
        admin: &Admin,
        moving: &[TopicPartition],
        meter: &mut Meter,
    ) -> anyhow::Result<()> {
        if self.last_sample.is_some_and(|it| it.elapsed() < SAMPLE_INTERVAL) {
            return Ok(());
        }
        self.last_sample = Some(Instant::now());
        let stored = stored(admin, &self.brokers).await;
        let (copied, total) = bytes_copied(&self.plan, &self.origins, &stored);
        meter.show(self.origins.len() - moving.len(), copied, total);

        // Without the broker that a partition comes from, nothing of it would seem to be missing.
        let sizes = sizes(&stored);
        let is_known = |id| self.origins[id].iter().any(|broker| stored.contains_key(broker));
        let missing =
            if moving.iter().all(is_known) { total.saturating_sub(copied) } else { u64::MAX };
        for (id, &size) in self.origins.keys().filter_map(|id| Some((id, sizes.get(id)?))) {
            let (latest, grown) = self.growth.entry(id.clone()).or_insert((size, 0));
            (*latest, *grown) = (size, *grown + size.saturating_sub(*latest));
        }
        // One sample can be far too low, and no later one would then count as a gain.
        let missing = missing.max(std::mem::replace(&mut self.last_missing, missing));
        let fewest = (self.fewest.0.min(moving.len()), self.fewest.1.min(missing));
        if fewest != self.fewest {
            (self.fewest, self.last_gain, self.is_stall_explained) =
                (fewest, Instant::now(), false);
        }

        let stalled_for = self.last_gain.elapsed();
        let gives_up = stalled_for >= self.stall_timeout;
        if gives_up || (stalled_for >= NOTICEABLE_STALL && !self.is_stall_explained) {
            let cause = self.cause_of_stall(admin, moving, &stored).await?;
            let stalled = Stalled { seconds: stalled_for.as_secs(), cause };
            anyhow::ensure!(!gives_up, stalled);
            meter.bar.suspend(|| say_error!("{stalled}."));
            self.is_stall_explained = true;
        }
        Ok(())
    }

    async fn cause_of_stall(
        &self,
        admin: &Admin,
        moving: &[TopicPartition],
        stored: &Stored,
    ) -> anyhow::Result<String> {
        let topics = self.origins.keys().map(|id| id.topic.clone()).dedup().collect_vec();
        let metadata = newest_metadata(admin, Topics::Named(&topics)).await?;
        let mut awaited = Vec::new();
        for (id, now) in moving.iter().filter_map(|id| Some((id, metadata.partition(id).ok()?))) {
            if now.leader.is_none() {
                return Ok(format!("{id} has no leader; `zurau status` shows the way out"));
            }
            let behind = self.plan.replicas[id].iter().filter(|broker| !now.isr.contains(broker));
            awaited.extend(behind.map(|broker| (id, broker)));
        }
        if let Some((id, broker)) = awaited.iter().find(|(_, it)| !stored.contains_key(it)) {
            return Ok(format!("{id} waits for broker {broker}, which is down or does not answer"));
        }

        // A leader counts what it sends to every follower against the throttle, even in sync.
        let (mut sent, mut received) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, u64>::new());
        for (id, &(_, grown)) in &self.growth {
            let Ok(now) = metadata.partition(id) else { continue };
            let added = self.plan.replicas[id].iter().filter(|it| !self.origins[id].contains(it));
            if added.clone().next().is_some() {
                *sent.entry(now.leader).or_default() += grown * (now.replicas.len() as u64 - 1);
            }
            added.for_each(|broker| *received.entry(broker).or_default() += grown);
        }
        let most = sent.values().chain(received.values()).copied().max().unwrap_or(0);
        let needed = (most as f64 / self.started.elapsed().as_secs_f64()) as u64;
        let throttle = DecimalBytes(self.throttle);
        if needed > self.throttle / 2 {
            return Ok(format!(
                "the new writes alone take {}/s of a broker's throttle of {throttle}/s; run the \
                 command again with --throttle {} or more",
                DecimalBytes(needed),
                2 * needed.max(self.throttle)
            ));
        }
        let who = awaited
            .first()
            .map_or("a new replica is not in sync yet".to_owned(), |(id, broker)| {
                format!("broker {broker} has not caught up on {id}")
            });
        Ok(format!(
            "{who}; raise the throttle of {throttle}/s with --throttle, or ask `zurau status` \
             about its disk and connections"
        ))
    }
}
