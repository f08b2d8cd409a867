//! Runs the controller for one controller epoch: turns ZooKeeper watches, brokers' responses and
//! admin requests into events for the state machine, and carries out what it decides.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, OptionFuture, join_all};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use zurau_wire::config::keys;
use zurau_wire::decision::record;
use zurau_wire::ids::{BrokerId, ControllerEpoch, TopicName, TopicPartition};
use zurau_wire::protocol::InterBrokerVersion;
use zurau_wire::trace;
use zurau_zk::{Subject, Zookeeper};

use super::channel::Channel;
use super::context::{Command, Outcomes, Shared};
use super::decision::Decision;
use super::machine::{Controller, Effect, Election, Event, Policy, Refusal};
use super::requests::ControlHeader;
use super::store::{Store, Topics};

/// How many requests of brokers and tools may wait for their turn.
const WAITING_COMMANDS: usize = 64;
/// The log lines of more decisions than this wait until the brokers have acted on them, or for
/// [`LONGEST_RECORD_DELAY`], because writing them takes as long as sending the requests.
const MANY_DECISIONS: usize = 1000;
const LONGEST_RECORD_DELAY: Duration = Duration::from_secs(2);
/// Beyond any process's life, and short enough for the timers' arithmetic.
const LONGEST_INTERVAL: Duration = Duration::from_secs(u32::MAX as u64);

/// Why the controller resigns.
#[derive(Debug, thiserror::Error)]
pub enum ResignReason {
    #[error("/controller was deleted or changed")]
    Deposed,
    #[error(transparent)]
    Zookeeper(#[from] zurau_zk::Error),
}

struct ControllerDriver<'a> {
    shared: &'a Shared,
    epoch: ControllerEpoch,
    controller: Controller,
    store: Store,
    channels: HashMap<BrokerId, Channel>,
    events: mpsc::UnboundedSender<Event>,
    unrecorded: VecDeque<Decision>,
    /// Completes when `unrecorded` is to be written, if that has been put off.
    records_due: Option<LocalBoxFuture<'static, ()>>,
}

impl Drop for ControllerDriver<'_> {
    fn drop(&mut self) {
        self.unrecorded.iter().for_each(record);
    }
}

/// Acts as the controller until that is no longer possible.
pub async fn run_controller(
    shared: &Shared,
    epoch: ControllerEpoch,
    fenced: Zookeeper,
) -> Result<Infallible, ResignReason> {
    // The broker counts as the active controller for as long as `commands` lives.
    let (command_queue, mut commands) = mpsc::channel(WAITING_COMMANDS);
    *shared.commands.lock() = Some(command_queue);
    let mut settings_changes = shared.settings.watch();
    let settings = shared.settings.current();
    let level = InterBrokerVersion::of(&settings);
    let policy = Policy {
        level,
        delete_topic_enable: settings.get(keys::DELETE_TOPIC_ENABLE),
        leader_imbalance_per_broker_percentage: settings
            .get(keys::LEADER_IMBALANCE_PER_BROKER_PERCENTAGE),
    };
    let rebalances = settings.get(keys::AUTO_LEADER_REBALANCE_ENABLE);
    let seconds = settings.get(keys::LEADER_IMBALANCE_CHECK_INTERVAL_SECONDS).unsigned_abs();
    let period = Duration::from_secs(seconds).min(LONGEST_INTERVAL);
    let mut rebalance = interval_at(Instant::now() + period, period);
    rebalance.set_missed_tick_behavior(MissedTickBehavior::Delay);

    let mut store = Store::new(fenced, level);
    let controller = Controller::from_snapshot(epoch, policy, store.snapshot().await?);
    // This queue needs no bound of its own, because each delivered request yields at most three
    // events.
    let (events, mut answers) = mpsc::unbounded_channel();
    let (channels, unrecorded, records_due) = Default::default();
    let mut driver = ControllerDriver {
        shared,
        epoch,
        controller,
        store,
        channels,
        events,
        unrecorded,
        records_due,
    };
    driver.run_until_idle().await?;
    // These watches are set only now, so that they do not delay the election of new leaders.
    for subject in
        [Subject::Controller, Subject::Brokers, Subject::Reassignments, Subject::PreferredElections]
    {
        driver.read_subject(subject).await?;
    }
    let zookeeper = &driver.store.zookeeper;
    zookeeper.set_feature_versioning(level.has_features(), level.feature_znode_version()).await?;
    loop {
        trace::set_cause(None);
        tokio::select! {
            subjects = driver.store.changes() => {
                for subject in subjects {
                    driver.read_subject(subject).await?;
                }
            }
            Some(()) = OptionFuture::from(driver.records_due.as_mut()) => driver.record_all().await,
            Some(event) = answers.recv() => driver.handle(event).await?,
            Some(command) = commands.recv() => {
                // Responses come first: a caller that waited for them expects to see their effects.
                while let Ok(event) = answers.try_recv() {
                    driver.handle(event).await?;
                }
                driver.handle_command(command).await?;
            }
            Ok(()) = settings_changes.changed() => driver.handle(Event::SettingsChanged).await?,
            _ = rebalance.tick(), if rebalances => driver.handle(Event::RebalanceDue).await?,
        }
    }
}

impl ControllerDriver<'_> {
    async fn handle(&mut self, event: Event) -> Result<(), ResignReason> {
        self.controller.handle(event);
        self.run_until_idle().await
    }

    /// Stores what the state machine has decided, and only then tells the brokers.
    async fn run_until_idle(&mut self) -> Result<(), ResignReason> {
        while let Some(request) = self.controller.next_request() {
            let answer = self.store.perform(request, &self.shared.settings.current()).await?;
            self.controller.answered(answer);
        }
        for effect in self.controller.effects() {
            self.apply_effect(effect);
        }
        if self.unrecorded.len() <= MANY_DECISIONS {
            self.record_all().await;
        } else if self.records_due.is_none() {
            let drained = timeout(LONGEST_RECORD_DELAY, self.drained());
            self.records_due = Some(drained.map(drop).boxed_local());
        }
        self.shared.offline_partitions.store(self.controller.offline_partitions(), Relaxed);
        Ok(())
    }

    async fn record_all(&mut self) {
        self.records_due = None;
        while let Some(decision) = self.unrecorded.pop_front() {
            record(&decision);
            // The channels share this thread, and need not wait for thousands of log lines.
            tokio::task::consume_budget().await;
        }
    }

    /// Completes when the brokers have answered all that is queued now, or cannot be reached.
    fn drained(&self) -> impl Future<Output = ()> + use<> {
        join_all(self.channels.values().map(Channel::drained)).map(drop)
    }

    fn apply_effect(&mut self, effect: Effect) {
        match effect {
            Effect::Connect(broker) => {
                let header = ControlHeader {
                    controller: self.shared.broker.id,
                    controller_epoch: self.epoch,
                    broker_epoch: broker.epoch,
                };
                let (id, settings) = (broker.info.id, self.shared.settings.current());
                self.channels.remove(&id);
                let (dialer, events) =
                    (self.shared.peers.as_controller.clone(), self.events.clone());
                let channel = Channel::open(&broker.info, header, settings, dialer, events);
                self.channels.extend(channel.map(|channel| (id, channel)));
            }
            Effect::Disconnect(broker) => drop(self.channels.remove(&broker)),
            Effect::Send(broker, message) => {
                if self.channels.get_mut(&broker).is_some_and(|channel| !channel.send(message)) {
                    self.channels.remove(&broker);
                    self.events.send(Event::QueueFull(broker)).expect("the driver is listening");
                }
            }
            Effect::Record(decision) => {
                if let Decision::UncleanElection { .. } = decision {
                    self.shared.unclean_elections.fetch_add(1, Relaxed);
                }
                self.unrecorded.push_back(decision);
            }
        }
    }

    /// Renews the watch on a subject, reads its znodes, and passes the result to the state machine.
    async fn read_subject(&mut self, subject: Subject) -> Result<(), ResignReason> {
        self.store.watch([subject.clone()]).await?;
        let zookeeper = &self.store.zookeeper;
        let event = match subject {
            Subject::Controller => return self.check_still_controller().await,
            Subject::Brokers | Subject::Registration(_) => {
                Event::BrokersListed(self.store.brokers().await?)
            }
            Subject::Topics | Subject::Assignment(_) => return self.read_topics(Vec::new()).await,
            Subject::Deletions => Event::DeletionsListed(zookeeper.deletions().await?),
            Subject::Reassignments => Event::PlanRead(self.store.plan().await?),
            Subject::PreferredElections => return self.elect_as_requested().await,
            Subject::IsrChanges => Event::IsrsChanged(zookeeper.take_isr_changes().await?),
            Subject::PartitionState(partition) => Event::IsrsChanged(vec![partition]),
            Subject::LogDirEvents => Event::LogDirsFailed(zookeeper.take_log_dir_failures().await?),
            Subject::ConfigChanges => Event::SettingsChanged,
        };
        // A deletion or a plan may name a new topic whose own watch has not been handled yet.
        match &event {
            Event::DeletionsListed(topics) if !topics.is_empty() => {
                self.read_topics(topics.clone()).await?;
            }
            Event::PlanRead(Some(plan)) => {
                self.read_topics(plan.value.keys().map(|id| id.topic.clone()).collect()).await?;
            }
            _ => {}
        }
        self.handle(event).await
    }

    async fn read_topics(&mut self, hints: Vec<TopicName>) -> Result<(), ResignReason> {
        let Topics { all, changed, identities, replaced } = self.store.topics(hints).await?;
        if let Some(mut all) = all {
            all.retain(|topic| !replaced.contains(topic));
            self.handle(Event::TopicsListed(all)).await?;
        }
        self.handle(Event::TopicsRead { changed, identities }).await
    }

    async fn check_still_controller(&self) -> Result<(), ResignReason> {
        let me = zurau_zk::Controller { broker: self.shared.broker.id, epoch: self.epoch };
        if self.store.zookeeper.controller().await? == Some(me) {
            Ok(())
        } else {
            Err(ResignReason::Deposed)
        }
    }

    async fn elect_as_requested(&mut self) -> Result<(), ResignReason> {
        let Some(partitions) = self.store.preferred_elections().await? else { return Ok(()) };
        let outcomes = self.elect(Election::Preferred, &partitions).await?;
        for (partition, outcome) in partitions.iter().zip(outcomes) {
            if let Some(refusal) = outcome.err().filter(|it| *it != Refusal::ElectionNotNeeded) {
                let what = format!("the preferred-leader election of {partition}");
                record(&Decision::Skipped { what, cause: refusal.to_string() });
            }
        }
        Ok(self.store.zookeeper.clear_preferred_elections().await?)
    }

    async fn handle_command(&mut self, command: Command) -> Result<(), ResignReason> {
        match command {
            Command::ShutDown(broker, epoch, reply_to) => {
                let accepted = self.controller.shut_down(broker, epoch);
                self.run_until_idle().await?;
                reply(reply_to, accepted.map(|()| self.controller.still_led_by(broker)));
            }
            Command::Elect(election, partitions, reply_to) => {
                reply(reply_to, self.elect(election, &partitions).await?);
            }
            Command::Reassign(moves, reply_to) => reply(reply_to, self.reassign(moves).await?),
            Command::ListReassignments(reply_to) => {
                reply(reply_to, self.controller.reassignments())
            }
            Command::AlterPartitions(leader, epoch, proposals, reply_to) => {
                let accepted = self.controller.alter_partitions(leader, epoch, proposals);
                self.run_until_idle().await?;
                reply(reply_to, accepted.map(|()| self.controller.take_isr_outcomes()));
            }
            Command::AllocateProducerIds(broker, epoch, reply_to) => {
                let block = match self.controller.check_broker_epoch(broker, epoch) {
                    Ok(()) => self.store.take_producer_ids(broker).await?.ok_or(Refusal::NotStored),
                    Err(refusal) => Err(refusal),
                };
                reply(reply_to, block);
            }
            Command::Drain(reply_to) => reply(reply_to, self.drained().boxed()),
        }
        Ok(())
    }

    async fn elect(
        &mut self,
        election: Election,
        partitions: &[TopicPartition],
    ) -> Result<Outcomes, ResignReason> {
        let started: Outcomes =
            partitions.iter().map(|id| self.controller.elect(election, id)).collect();
        self.run_until_idle().await?;
        let ended = |(started, id): (Result<(), Refusal>, _)| {
            started.and_then(|()| self.controller.election_outcome(election, id))
        };
        Ok(started.into_iter().zip(partitions).map(ended).collect())
    }

    async fn reassign(
        &mut self,
        moves: Vec<(TopicPartition, Option<Vec<BrokerId>>)>,
    ) -> Result<Outcomes, ResignReason> {
        let start = |(id, target)| self.controller.reassign(&id, target).map(|target| (id, target));
        let started: Vec<_> = moves.into_iter().map(start).collect();
        self.run_until_idle().await?;
        let stored = |(id, target): (TopicPartition, Vec<BrokerId>)| {
            self.controller.has_target(&id, &target).then_some(()).ok_or(Refusal::NotStored)
        };
        Ok(started.into_iter().map(|started| started.and_then(stored)).collect())
    }
}

fn reply<T>(reply_to: oneshot::Sender<T>, answer: T) {
    // The caller may have stopped waiting, which does not undo its request.
    let _ = reply_to.send(answer);
}
