//! The tasks that copy from leaders: `num.replica.fetchers` for each, on connections of their own.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{AbortHandle, AbortRegistration, Abortable, OptionFuture};
use indexmap::IndexMap;
use kafka_protocol::messages::FetchRequest;
use tokio::sync::mpsc;
use zurau_storage::Truncation;
use zurau_wire::config::{LiveSettings, keys};
use zurau_wire::ids::{Address, BrokerId, LeaderEpoch, TopicPartition};
use zurau_wire::protocol::since;

use super::partition::{Context, FollowerError, Partition};
use crate::replication::platform::{FetcherId, LeaderConnection, Platform, Records};
use crate::replication::rules::fetcher::{
    FetchState, Fetcher, FetcherSettings, LogChange, Request, Step,
};

/// A partition's failure is logged when it has come this many times in a row.
const FAILURES_TO_REPORT: u32 = 10;

type ConnectionError<P> = <<P as Platform>::Connection as LeaderConnection<Records<P>>>::Error;

enum Command<P: Platform> {
    Add(Arc<Partition<P>>, LeaderEpoch),
    Remove(TopicPartition),
}

/// Assigns each follower to a task, and starts and ends those tasks.
pub(super) struct FetcherManager<P: Platform> {
    context: Arc<Context<P>>,
    settings: Arc<LiveSettings>,
    /// To whoever starts the tasks. `None` once the broker is stopping.
    new_tasks: Option<mpsc::UnboundedSender<FetcherTask<P>>>,
    running: IndexMap<FetcherId, RunningFetcher<P>>,
    assigned: HashMap<TopicPartition, FetcherId>,
}

struct RunningFetcher<P: Platform> {
    task: AbortHandle,
    commands: mpsc::UnboundedSender<Vec<Command<P>>>,
    /// Sent together, so that one request of the controller costs one round trip to the leader.
    unsent: Vec<Command<P>>,
    partitions: usize,
}

impl<P: Platform> Drop for RunningFetcher<P> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl<P: Platform> FetcherManager<P> {
    pub fn new(
        context: Arc<Context<P>>,
        settings: Arc<LiveSettings>,
        new_tasks: mpsc::UnboundedSender<FetcherTask<P>>,
    ) -> Self {
        let (running, assigned) = Default::default();
        Self { context, settings, new_tasks: Some(new_tasks), running, assigned }
    }

    pub fn add(
        &mut self,
        partition: Arc<Partition<P>>,
        epoch: LeaderEpoch,
        leader: BrokerId,
        address: &Address,
    ) {
        let (Some(new_tasks), settings) = (&self.new_tasks, self.settings.current()) else {
            return;
        };
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(partition.id());
        let index = hash % settings.get(keys::NUM_REPLICA_FETCHERS) as u64;
        let id = FetcherId { leader, address: address.clone(), index };
        let running = self.running.entry(id.clone()).or_insert_with(|| {
            let ((commands, queue), (task, abort)) =
                (mpsc::unbounded_channel(), AbortHandle::new_pair());
            let settings = FetcherSettings {
                max_wait: settings.millis(keys::REPLICA_FETCH_WAIT_MAX_MS),
                min_bytes: settings.get(keys::REPLICA_FETCH_MIN_BYTES).max(0) as usize,
                partition_max_bytes: settings.get(keys::REPLICA_FETCH_MAX_BYTES) as usize,
                response_max_bytes: settings.get(keys::REPLICA_FETCH_RESPONSE_MAX_BYTES) as usize,
                max_backoff: settings.millis(keys::REPLICA_FETCH_BACKOFF_MS),
                truncates_on_fetch: self.context.level.truncates_on_fetch(),
                fetches_by_topic_id: self.context.level.version_of::<FetchRequest>()
                    >= since::FETCH_TOPIC_IDS,
            };
            let (context, fetcher) =
                (self.context.clone(), Fetcher::new(self.context.me, settings));
            let truncations = BTreeMap::new();
            let driver = FetcherDriver { context, id: id.clone(), queue, fetcher, truncations };
            // Nobody starts tasks once the runtime is ending.
            let _ = new_tasks.send(FetcherTask { abort, driver });
            RunningFetcher { task, commands, unsent: Vec::new(), partitions: 0 }
        });
        self.assigned.insert(partition.id().clone(), id);
        running.partitions += 1;
        running.unsent.push(Command::Add(partition, epoch));
    }

    pub fn remove(&mut self, id: &TopicPartition) {
        if let Some(running) = self.assigned.remove(id).and_then(|it| self.running.get_mut(&it)) {
            running.partitions -= 1;
            running.unsent.push(Command::Remove(id.clone()));
        }
    }

    /// Passes the changes on to the tasks, and ends those that have nothing left to fetch.
    pub fn dispatch(&mut self) {
        self.running.retain(|_, running| running.partitions > 0);
        for running in self.running.values_mut().filter(|it| !it.unsent.is_empty()) {
            // A task ends by itself only when the whole runtime does.
            let _ = running.commands.send(std::mem::take(&mut running.unsent));
        }
    }

    pub fn close(&mut self) {
        self.new_tasks = None;
        self.running.clear();
    }
}

pub struct FetcherTask<P: Platform> {
    abort: AbortRegistration,
    driver: FetcherDriver<P>,
}

impl<P: Platform> FetcherTask<P> {
    /// Runs until its last partition is removed.
    pub async fn run(self) {
        let _aborted = Abortable::new(self.driver.run(), self.abort).await;
    }
}

struct FetcherDriver<P: Platform> {
    context: Arc<Context<P>>,
    id: FetcherId,
    queue: mpsc::UnboundedReceiver<Vec<Command<P>>>,
    fetcher: Fetcher<Arc<Partition<P>>>,
    /// Those that the leader's last answer calls for, each with the state that follows it.
    truncations: BTreeMap<TopicPartition, (Truncation, FetchState)>,
}

impl<P: Platform> FetcherDriver<P> {
    async fn run(mut self) {
        let mut failures = 0;
        loop {
            let error = match self.context.platform.connect(&self.id).await {
                Ok(mut leader) => loop {
                    match self.ask(&mut leader).await {
                        Ok(()) => failures = 0,
                        Err(error) => break error,
                    }
                },
                Err(error) => error,
            };
            if failures == 0 {
                tracing::info!("cannot fetch from broker {} at {error}", self.id.leader);
            }
            failures += 1;
            self.fetcher.connection_failed();
            self.wait_for_commands(Some(self.fetcher.backoff(failures))).await;
        }
    }

    /// Sends the state machine's next request, and applies what follows from the answer.
    async fn ask(&mut self, leader: &mut P::Connection) -> Result<(), ConnectionError<P>> {
        while let Ok(commands) = self.queue.try_recv() {
            self.execute(commands);
        }
        let (context, now) = (self.context.clone(), self.context.platform.now());
        let request = self.fetcher.next_request(now);
        let until_resumed = self.fetcher.deadline().map(|it| it.saturating_duration_since(now));
        match request {
            None => self.wait_for_commands(until_resumed).await,
            Some(Request::EpochEnds(queries)) => {
                let ends = leader.epoch_ends(&queries).await?;
                for query in &queries {
                    self.apply(&query.partition, self.fetcher.epoch_end_answered(query, &ends));
                }
            }
            Some(Request::LogRanges(partitions)) => {
                let ranges = leader.log_ranges(&partitions).await?;
                for (id, _) in &partitions {
                    let step = self.fetcher.log_range_answered(id, &ranges);
                    self.apply(id, step);
                }
            }
            Some(Request::Fetch(fetch)) => {
                // New partitions should not wait out the leader's `replica.fetch.wait.max.ms`.
                let response = leader.fetch(fetch, self.wait_for_commands(until_resumed)).await?;
                for (id, step) in self.fetcher.fetch_answered(response) {
                    self.apply(&id, step);
                }
            }
        }
        if !self.truncations.is_empty() {
            // Entered once for all the truncations, this costs one change of threads.
            context.platform.block_in_place(|| self.truncate());
        }
        Ok(())
    }

    /// Takes a step, unless it is a truncation, which is left for [`Self::truncate`].
    fn apply(&mut self, id: &TopicPartition, step: Step<Records<P>>) {
        let Some(follower) = self.fetcher.follower(id) else { return };
        let next = match step {
            Ok((LogChange::Truncate(offset), next)) => {
                self.truncations.insert(id.clone(), (Truncation::To(offset), next));
                return;
            }
            Ok((LogChange::StartOver(offset), next)) => {
                self.truncations.insert(id.clone(), (Truncation::StartOver(offset), next));
                return;
            }
            Ok((LogChange::Append(fetched), next)) => {
                follower.log.append_as_follower(follower.epoch, &fetched).map(|()| next)
            }
            Ok((LogChange::Nothing, next)) => Ok(next),
            Err(refusal) => Err(refusal.into()),
        };
        self.end_step(id, next);
    }

    /// Makes the truncations of one answer together, so that they share their syncs. Blocks.
    fn truncate(&mut self) {
        let steps = std::mem::take(&mut self.truncations);
        let truncations = Vec::from_iter(steps.iter().map(|(id, (truncation, _))| {
            let follower = self.fetcher.follower(id).expect("no command came in between");
            (follower.log.clone(), follower.epoch, *truncation)
        }));
        for ((id, (_, next)), result) in
            steps.into_iter().zip(Partition::truncate_all(&truncations))
        {
            self.end_step(&id, result.map(|()| next).map_err(FollowerError::from));
        }
    }

    fn end_step(&mut self, id: &TopicPartition, next: Result<FetchState, FollowerError>) {
        let Some(follower) = self.fetcher.follower(id) else { return };
        if let (Err(error), true) = (&next, follower.failures + 1 == FAILURES_TO_REPORT) {
            tracing::warn!("{id}: cannot copy from broker {}: {error}", self.id.leader);
        }
        if let Some(follower) = self.fetcher.log_changed(id, next.ok(), self.context.platform.now())
        {
            follower.log.caught_up(follower.epoch);
        }
    }

    /// Waits until partitions are added or removed, but no longer than `limit`. Cancel-safe.
    async fn wait_for_commands(&mut self, limit: Option<Duration>) {
        let platform = &self.context.platform;
        let timeout = OptionFuture::from(limit.map(|it| platform.sleep_until(platform.now() + it)));
        let commands = tokio::select! {
            biased;
            Some(commands) = self.queue.recv() => commands,
            Some(()) = timeout => return,
            // The queue is closed, so the task is being aborted.
            else => std::future::pending().await,
        };
        self.execute(commands);
    }

    fn execute(&mut self, commands: Vec<Command<P>>) {
        for command in commands {
            match command {
                Command::Add(partition, epoch) => {
                    self.fetcher.add(partition.id().clone(), partition, epoch);
                }
                Command::Remove(id) => self.fetcher.remove(&id),
            }
        }
    }
}
