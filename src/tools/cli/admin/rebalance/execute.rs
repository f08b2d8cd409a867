//! Carries a plan out, goes on with one that was interrupted, or cancels it.
//!
//! The controller ends a batch by itself. The rest of a plan is not stored: the next run plans from
//! where the cluster then is, which leaves the same work.

use std::time::Duration;

use anyhow::{anyhow, bail};
use indicatif::DecimalBytes;
use itertools::Itertools;
use tokio::time::sleep;
use zurau_client::admin::{Admin, Election};
use zurau_client::cluster::{Backoff, Topics};
use zurau_wire::ids::TopicPartition;
use zurau_wire::protocol::ErrorCode;
use zurau_zk::ReassignmentPlan;

use super::journal::{Journal, Relieved, Run};
use super::plan::{Move, Plan, Traffic, take_batch};
use super::progress::{Meter, Watch};
use super::survey::{self, ensure_none_moving, ensure_room_anywhere, newest_metadata};
use super::{Goal, throttles};
use crate::cli::admin::reassign::brokers::{ensure_accepted, plural};
use crate::cli::admin::reassign::progress::{REFRESH, stored};
use crate::cli::admin::whole_cluster::{self, first_few};
use crate::cli::output::{ignore_closed_pipe, say, say_error};

pub const WAYS_ON: &str = "The moves that have begun go on, throttled; run the command again to \
                           finish, or stop with `zurau rebalance --cancel`";

/// How long the controller's metadata may trail its own decisions.
const METADATA_LAG: Duration = Duration::from_secs(10);
/// How long a run waits for the process that cancels it, which may itself have been killed.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a run plans, if the cluster keeps changing under it.
const MOST_PLANS: usize = 5;

pub struct Execution<'a> {
    admin: &'a Admin,
    journal: Journal,
    run: Run,
    stall_timeout: Duration,
    bytes_copied: u64,
    partitions_moved: usize,
}

impl<'a> Execution<'a> {
    pub fn new(
        admin: &'a Admin,
        journal: Journal,
        goal: Goal,
        throttle: u64,
        stall_timeout: Duration,
    ) -> Self {
        let run = Run { goal, throttle };
        Self { admin, journal, run, stall_timeout, bytes_copied: 0, partitions_moved: 0 }
    }

    pub async fn run(mut self) -> anyhow::Result<()> {
        let Err(error) = self.reach_goal().await else { return Ok(()) };
        let (admin, journal) = (self.admin, &mut self.journal);
        match error.downcast_ref() {
            _ if !journal.is_ours() => {}
            Some(Relieved::TakenOver) => {}
            Some(Relieved::Cancelled) => undo_after_cancel(admin, journal).await?,
            None => {
                let is_idle = Moving::read(admin, journal).await.is_ok_and(|it| it.ours.is_empty());
                if !is_idle || finish(admin, journal).await.is_err() {
                    return Err(anyhow!("{error:#}. {WAYS_ON}"));
                }
            }
        }
        Err(error)
    }

    async fn reach_goal(&mut self) -> anyhow::Result<()> {
        if !self.journal.is_empty() {
            self.resume().await?;
        }
        self.plan_and_move().await?;
        let elected = self.elect_leaders().await?;
        finish(self.admin, &mut self.journal).await?;
        let moved = self.partitions_moved;
        if moved + elected > 0 {
            let (s, bytes) = (plural(moved), DecimalBytes(self.bytes_copied));
            say!("Done: reassigned {moved} partition{s} and copied {bytes}.");
        }
        if self.run.goal.topic.is_none() {
            for id in self.run.goal.drain.iter().sorted().dedup() {
                say!("Broker {id} has no replicas, and can be stopped for good.");
            }
        }
        Ok(())
    }

    /// Sees the batch of an earlier run to its end, at this run's throttle.
    async fn resume(&mut self) -> anyhow::Result<()> {
        let Moving { ours, others } = Moving::read(self.admin, &self.journal).await?;
        ensure_none_moving(&others)?;
        self.journal.run = Some(self.run.clone());
        if ours.is_empty() {
            self.journal.store(self.admin).await?;
        } else {
            say!("Going on with the move{} of {}.", plural(ours.len()), first_few(&ours));
            throttles::apply(self.admin, &mut self.journal, self.run.throttle).await?;
            let [origins, mut targets] = self.journal.batch();
            self.follow(&mut Meter::new(origins.len(), 0, self.run.throttle as f64)?).await?;
            // The earlier run may have ended before it began the others.
            targets.retain(|id, _| ours.contains(id));
            ensure_arrived(self.admin, &targets).await?;
        }
        throttles::unlist(self.admin, &mut self.journal).await
    }

    async fn plan_and_move(&mut self) -> anyhow::Result<()> {
        for _ in 0..MOST_PLANS {
            let plan = survey::plan(self.admin, &self.run.goal, self.run.throttle).await?;
            ignore_closed_pipe(plan.write(&mut std::io::stdout()).map_err(Into::into))?;
            if self.carry_out(plan).await? && self.is_drained().await? {
                return Ok(());
            }
            say!("\nPartitions have changed meanwhile, so here is a new plan.");
        }
        bail!("The cluster's partitions keep changing; run the command again when that has ended")
    }

    /// Returns false if it stops early, because the plan no longer fits the cluster.
    async fn carry_out(&mut self, plan: Plan) -> anyhow::Result<bool> {
        let (admin, throttle) = (self.admin, self.run.throttle);
        let speed = (plan.bytes_to_copy as f64 / plan.seconds).max(throttle as f64);
        let mut meter = Meter::new(plan.moves.len(), plan.bytes_to_copy, speed)?;
        let mut waiting = plan.moves;
        while !waiting.is_empty() {
            let batch = take_batch(&mut waiting, throttle);
            ensure_none_moving(&admin.reassignments().await?.into_keys().collect_vec())?;
            let origins = batch.iter().map(|it| (it.id.clone(), it.from.clone())).collect();
            if differing(admin, &origins).await?.iter().any(|it| !it.is_empty()) {
                return Ok(false);
            }
            let received = Traffic::of(&batch).received;
            for (id, directories) in stored(admin, &received.keys().copied().collect()).await {
                ensure_room_anywhere(id, received[&id], &directories)?;
            }

            self.journal.run = Some(self.run.clone());
            self.journal.set_batch(&batch);
            throttles::apply(admin, &mut self.journal, throttle).await?;
            let [_, targets] = self.journal.batch();
            let starts = targets.iter().map(|(id, replicas)| (id, Some(replicas.as_slice())));
            ensure_accepted("started", &admin.reassign(starts).await?)?;
            let bytes = batch.iter().map(Move::bytes_to_copy).sum();
            meter.begin_batch(bytes);
            self.follow(&mut meter).await?;
            ensure_arrived(admin, &targets).await?;
            throttles::unlist(admin, &mut self.journal).await?;
            meter.end_batch(batch.len(), bytes);
            self.partitions_moved += batch.len();
            self.bytes_copied += bytes;
        }
        Ok(true)
    }

    /// Returns when no partition of the batch is moving.
    async fn follow(&self, meter: &mut Meter) -> anyhow::Result<()> {
        let mut watch = Watch::new(self.journal.batch(), self.run.throttle, self.stall_timeout);
        loop {
            let moving = Moving::read(self.admin, &self.journal).await?.ours;
            // This comes second, because moves also end when they are cancelled.
            self.journal.ensure_unchanged(self.admin).await?;
            if moving.is_empty() {
                return Ok(());
            }
            watch.look(self.admin, &moving, meter).await?;
            sleep(REFRESH).await;
        }
    }

    /// A topic that was created meanwhile may have replicas on a broker that is being drained.
    async fn is_drained(&self) -> anyhow::Result<bool> {
        let goal = &self.run.goal;
        let metadata = newest_metadata(self.admin, Topics::All).await?;
        let covered = whole_cluster::partitions(&metadata).filter(|(id, _)| goal.covers(&id.topic));
        Ok(covered.flat_map(|(_, it)| &it.replicas).all(|id| !goal.drain.contains(id)))
    }

    /// Gives each partition its preferred leader, and returns how many needed that.
    async fn elect_leaders(&self) -> anyhow::Result<usize> {
        let (mut backoff, mut most) = (Backoff::new(METADATA_LAG), 0);
        loop {
            let metadata = newest_metadata(self.admin, Topics::All).await?;
            let led_by_others = whole_cluster::partitions(&metadata).filter(|(id, it)| {
                self.run.goal.covers(&id.topic) && it.leader != it.replicas.first().copied()
            });
            let led_by_others = led_by_others.map(|(id, _)| id).collect_vec();
            if led_by_others.is_empty() {
                return Ok(most);
            }
            most = most.max(led_by_others.len());
            self.admin.elect_leaders(Election::Preferred, Some(&led_by_others)).await?;
            if !backoff.pause().await {
                bail!(
                    "The replicas are in place, but the first of {} cannot lead yet; `zurau \
                     status` shows why, and then the same command elects it",
                    first_few(&led_by_others)
                );
            }
        }
    }
}

/// The partitions that are being reassigned.
struct Moving {
    /// Those that go where the journal's batch sends them.
    ours: Vec<TopicPartition>,
    others: Vec<TopicPartition>,
}

impl Moving {
    async fn read(admin: &Admin, journal: &Journal) -> anyhow::Result<Self> {
        let [_, targets] = journal.batch();
        let (ours, others) = admin.reassignments().await?.into_iter().partition_map(|(id, it)| {
            let target = it.replicas.iter().filter(|broker| !it.removing.contains(broker));
            if targets.get(&id).is_some_and(|ours| target.eq(ours)) {
                itertools::Either::Left(id)
            } else {
                itertools::Either::Right(id)
            }
        });
        Ok(Self { ours, others })
    }
}

/// The partitions that have other replicas than these, and those that no longer exist.
async fn differing(
    admin: &Admin,
    expected: &ReassignmentPlan,
) -> anyhow::Result<[Vec<TopicPartition>; 2]> {
    let topics = expected.keys().map(|id| id.topic.clone()).dedup().collect_vec();
    let metadata = newest_metadata(admin, Topics::Named(&topics)).await?;
    let (mut changed, mut deleted) = (Vec::new(), Vec::new());
    for (id, replicas) in expected {
        match metadata.partition(id) {
            Ok(now) if now.replicas == *replicas => {}
            Ok(_) => changed.push(id.clone()),
            Err(_) => deleted.push(id.clone()),
        }
    }
    Ok([changed, deleted])
}

/// Waits until the metadata shows the moves' end. Until then it lists the old and the new replicas
/// together, and a plan would take their number for the replication factor.
async fn ensure_arrived(admin: &Admin, targets: &ReassignmentPlan) -> anyhow::Result<()> {
    let mut backoff = Backoff::new(METADATA_LAG);
    loop {
        let [changed, _deleted] = differing(admin, targets).await?;
        if changed.is_empty() {
            return Ok(());
        } else if !backoff.pause().await {
            bail!(
                "Somebody else has cancelled or changed the move of {}, so the rebalance ends here",
                first_few(&changed)
            );
        }
    }
}

/// Returns the batch's moving partitions to their old replicas, and gives those partitions.
async fn take_back(admin: &Admin, journal: &Journal) -> anyhow::Result<Vec<TopicPartition>> {
    let mut moving = Moving::read(admin, journal).await?.ours;
    let mut refused = admin.reassign(moving.iter().map(|id| (id, None))).await?;
    moving.retain(|id| !refused.contains_key(id));
    refused.retain(|_, error| error.code() != Some(ErrorCode::NoReassignmentInProgress));
    // The controller does not remember the old order, which says who the preferred leader is.
    let [origins, _] = journal.batch();
    refused.extend(admin.reassign(moving.iter().map(|id| (id, Some(&origins[id][..])))).await?);
    ensure_accepted("cancelled", &refused)?;
    Ok(moving)
}

/// The process that cancelled may have missed a batch that began just then. It goes first, so that
/// it can say what it has undone.
async fn undo_after_cancel(admin: &Admin, journal: &mut Journal) -> anyhow::Result<()> {
    let mut backoff = Backoff::new(CANCEL_TIMEOUT);
    loop {
        let stored = Journal::read(admin).await?;
        if stored.run.is_some() {
            return Ok(());
        } else if !stored.has_batch() || !backoff.pause().await {
            break;
        }
    }
    take_back(admin, journal).await?;
    throttles::unlist(admin, journal).await?;
    throttles::restore_rates(admin, journal).await
}

/// Puts the throttles back, and removes the journal.
async fn finish(admin: &Admin, journal: &mut Journal) -> anyhow::Result<()> {
    if !journal.is_ours() {
        return Ok(());
    }
    journal.ensure_unchanged(admin).await?;
    throttles::unlist(admin, journal).await?;
    throttles::restore_rates(admin, journal).await?;
    if !journal.rates.is_empty() {
        let metadata = newest_metadata(admin, Topics::All).await?;
        journal.rates.retain(|&id, _| {
            // One without replicas has been drained, and would be waited for in vain.
            let is_expected_back = whole_cluster::ensure_known(&metadata, id).is_ok();
            let way_out = if is_expected_back {
                "once it is back, `zurau rebalance --cancel` restores its own"
            } else {
                "if it ever returns, remove them with `zurau configs`"
            };
            say_error!("Broker {id} is not running, and keeps the rebalance's rates; {way_out}.");
            is_expected_back
        });
    }
    journal.run = None;
    journal.store(admin).await
}

pub async fn cancel(admin: &Admin, mut journal: Journal) -> anyhow::Result<()> {
    if journal.is_empty() {
        say!("No rebalance is under way.");
        return Ok(());
    }
    // A process that is still running sees this, and starts no further batch.
    let was_under_way = journal.run.take().is_some();
    journal.store(admin).await?;
    let returned = take_back(admin, &journal).await?;
    finish(admin, &mut journal).await?;
    if !returned.is_empty() {
        say!("Returned to the old replicas: {}.", first_few(&returned));
    }
    if was_under_way {
        say!("The rebalance is cancelled. Partitions that had arrived stay where they are.");
    } else {
        say!("No rebalance is under way, and the running brokers have their own rates back.");
    }
    Ok(())
}
