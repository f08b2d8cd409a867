//! One term as controller: feeds the state machine, and carries out what it decides.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior, interval_at};
use zurau_wire::config::keys;
use zurau_wire::decision::record;
use zurau_wire::ids::{BrokerEpoch, BrokerId, ControllerEpoch, TopicPartition};
use zurau_zk::{ReplicaAssignment, Subject, Zookeeper};

use super::Shared;
use super::channel::Channel;
use super::decision::Decision;
use super::frames::Stamp;
use super::machine::{Controller, Effect, Election, Event, Policy, Refusal};
use super::store::{Store, Topics};

/// How many requests of brokers and tools may wait for their turn.
const WAITING_COMMANDS: usize = 64;
/// Beyond any process's life, and short enough for the timers' arithmetic.
const LONGEST_INTERVAL: Duration = Duration::from_secs(u32::MAX as u64);

/// One result for each partition of a request, in its order.
pub type Outcomes = Vec<Result<(), Refusal>>;

pub enum Command {
    ShutDown(BrokerId, Option<BrokerEpoch>, oneshot::Sender<Result<Vec<TopicPartition>, Refusal>>),
    Elect(Election, Vec<TopicPartition>, oneshot::Sender<Outcomes>),
    Reassign(Vec<(TopicPartition, Option<Vec<BrokerId>>)>, oneshot::Sender<Outcomes>),
    ListReassignments(oneshot::Sender<Vec<(TopicPartition, ReplicaAssignment)>>),
    /// Answered with a wait for the brokers to have heard all that has been decided so far.
    Drain(oneshot::Sender<BoxFuture<'static, ()>>),
}

#[derive(Debug, thiserror::Error)]
pub enum Ending {
    #[error("/controller was deleted or changed")]
    Deposed,
    #[error(transparent)]
    Zookeeper(#[from] zurau_zk::Error),
}

struct Reign<'a> {
    shared: &'a Shared,
    epoch: ControllerEpoch,
    controller: Controller,
    store: Store,
    channels: HashMap<BrokerId, Channel>,
    events: mpsc::UnboundedSender<Event>,
}

/// Acts as the controller until that is no longer possible.
pub async fn reign(
    shared: &Shared,
    epoch: ControllerEpoch,
    fenced: Zookeeper,
) -> Result<Infallible, Ending> {
    // The broker counts as the active controller for as long as `commands` lives.
    let (inbox, mut commands) = mpsc::channel(WAITING_COMMANDS);
    *shared.commands.lock() = Some(inbox);
    let mut settings_changes = shared.settings.watch();
    let settings = shared.settings.current();
    let policy = Policy {
        delete_topic_enable: settings.get(keys::DELETE_TOPIC_ENABLE),
        leader_imbalance_per_broker_percentage: settings
            .get(keys::LEADER_IMBALANCE_PER_BROKER_PERCENTAGE),
    };
    let rebalances = settings.get(keys::AUTO_LEADER_REBALANCE_ENABLE);
    let seconds = settings.get(keys::LEADER_IMBALANCE_CHECK_INTERVAL_SECONDS).unsigned_abs();
    let period = Duration::from_secs(seconds).min(LONGEST_INTERVAL);
    let mut rebalance = interval_at(Instant::now() + period, period);
    rebalance.set_missed_tick_behavior(MissedTickBehavior::Delay);

    let mut store = Store::new(fenced);
    let controller = Controller::take_over(epoch, policy, store.snapshot().await?);
    // At most one event for each request that a channel delivers.
    let (events, mut answers) = mpsc::unbounded_channel();
    let mut reign = Reign { shared, epoch, controller, store, channels: HashMap::new(), events };
    reign.settle().await?;
    // The watches that the snapshot leaves out, because no new leader has to wait for them.
    for subject in
        [Subject::Controller, Subject::Brokers, Subject::Reassignments, Subject::PreferredElections]
    {
        reign.look_at(subject).await?;
    }
    loop {
        tokio::select! {
            subjects = reign.store.changes() => {
                for subject in subjects {
                    reign.look_at(subject).await?;
                }
            }
            Some(event) = answers.recv() => reign.handle(event).await?,
            Some(command) = commands.recv() => {
                // Whoever waited for the brokers' answers expects to find them acted on.
                while let Ok(event) = answers.try_recv() {
                    reign.handle(event).await?;
                }
                reign.obey(command).await?;
            }
            Ok(()) = settings_changes.changed() => reign.handle(Event::SettingsChanged).await?,
            _ = rebalance.tick(), if rebalances => reign.handle(Event::RebalanceDue).await?,
        }
    }
}

impl Reign<'_> {
    async fn handle(&mut self, event: Event) -> Result<(), Ending> {
        self.controller.handle(event);
        self.settle().await
    }

    /// Stores what the state machine has decided, and only then tells the brokers.
    async fn settle(&mut self) -> Result<(), Ending> {
        while let Some(request) = self.controller.next_request() {
            let answer = self.store.perform(request, &self.shared.settings.current()).await?;
            self.controller.answered(answer);
        }
        for effect in self.controller.effects() {
            self.carry_out(effect).await;
        }
        self.shared.offline_partitions.store(self.controller.offline_partitions(), Relaxed);
        Ok(())
    }

    async fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Connect(broker) => {
                let stamp = Stamp {
                    controller: self.shared.broker.id,
                    controller_epoch: self.epoch,
                    broker_epoch: broker.epoch,
                };
                let (id, settings) = (broker.info.id, self.shared.settings.current());
                self.channels.remove(&id);
                let (dialer, events) =
                    (self.shared.peers.as_controller.clone(), self.events.clone());
                let channel = Channel::open(&broker.info, stamp, settings, dialer, events);
                self.channels.extend(channel.map(|channel| (id, channel)));
            }
            Effect::Disconnect(broker) => drop(self.channels.remove(&broker)),
            Effect::Send(broker, message) => {
                if self.channels.get_mut(&broker).is_some_and(|channel| !channel.send(message)) {
                    self.channels.remove(&broker);
                    self.events.send(Event::Backlogged(broker)).expect("the reign is listening");
                }
            }
            Effect::Record(decision) => {
                if let Decision::UncleanElection { .. } = decision {
                    self.shared.unclean_elections.fetch_add(1, Relaxed);
                }
                record(&decision);
                // The channels share this thread, and need not wait for thousands of log lines.
                tokio::task::consume_budget().await;
            }
        }
    }

    /// Watches a subject again, reads it, and acts on what it holds now.
    async fn look_at(&mut self, subject: Subject) -> Result<(), Ending> {
        self.store.watch([subject.clone()]).await?;
        let zookeeper = &self.store.zookeeper;
        let event = match subject {
            Subject::Controller => return self.check_title().await,
            Subject::Brokers | Subject::Registration(_) => {
                Event::BrokersListed(self.store.brokers().await?)
            }
            Subject::Topics | Subject::Assignment(_) => return self.look_at_topics().await,
            Subject::Deletions => Event::DeletionsListed(zookeeper.deletions().await?),
            Subject::Reassignments => Event::PlanRead(self.store.plan().await?),
            Subject::PreferredElections => return self.elect_as_requested().await,
            Subject::IsrChanges => Event::IsrsChanged(zookeeper.take_isr_changes().await?),
            Subject::PartitionState(partition) => Event::IsrsChanged(vec![partition]),
            Subject::LogDirEvents => Event::LogDirsFailed(zookeeper.take_log_dir_failures().await?),
            Subject::ConfigChanges => Event::SettingsChanged,
        };
        if let Event::DeletionsListed(_) | Event::PlanRead(Some(_)) = event {
            // These may name a topic so new that its own watch has not had its turn.
            self.look_at_topics().await?;
        }
        self.handle(event).await
    }

    async fn look_at_topics(&mut self) -> Result<(), Ending> {
        let Topics { all, changed, replaced } = self.store.topics().await?;
        if !replaced.is_empty() {
            let all = all.iter().filter(|topic| !replaced.contains(topic)).cloned().collect();
            self.handle(Event::TopicsListed { all, changed: Default::default() }).await?;
        }
        self.handle(Event::TopicsListed { all, changed }).await
    }

    async fn check_title(&self) -> Result<(), Ending> {
        let me = zurau_zk::Controller { broker: self.shared.broker.id, epoch: self.epoch };
        if self.store.zookeeper.controller().await? == Some(me) {
            Ok(())
        } else {
            Err(Ending::Deposed)
        }
    }

    async fn elect_as_requested(&mut self) -> Result<(), Ending> {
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

    async fn obey(&mut self, command: Command) -> Result<(), Ending> {
        match command {
            Command::ShutDown(broker, epoch, asker) => {
                let accepted = self.controller.shut_down(broker, epoch);
                self.settle().await?;
                reply(asker, accepted.map(|()| self.controller.still_led_by(broker)));
            }
            Command::Elect(election, partitions, asker) => {
                reply(asker, self.elect(election, &partitions).await?);
            }
            Command::Reassign(moves, asker) => reply(asker, self.reassign(moves).await?),
            Command::ListReassignments(asker) => reply(asker, self.controller.reassignments()),
            Command::Drain(asker) => {
                let drained = join_all(self.channels.values().map(Channel::drained));
                reply(asker, drained.map(drop).boxed());
            }
        }
        Ok(())
    }

    async fn elect(
        &mut self,
        election: Election,
        partitions: &[TopicPartition],
    ) -> Result<Outcomes, Ending> {
        let started: Outcomes =
            partitions.iter().map(|id| self.controller.elect(election, id)).collect();
        self.settle().await?;
        let ended = |(started, id): (Result<(), Refusal>, _)| {
            started.and_then(|()| self.controller.election_outcome(election, id))
        };
        Ok(started.into_iter().zip(partitions).map(ended).collect())
    }

    async fn reassign(
        &mut self,
        moves: Vec<(TopicPartition, Option<Vec<BrokerId>>)>,
    ) -> Result<Outcomes, Ending> {
        let start = |(id, target)| self.controller.reassign(&id, target).map(|target| (id, target));
        let started: Vec<_> = moves.into_iter().map(start).collect();
        self.settle().await?;
        let stored = |(id, target): (TopicPartition, Vec<BrokerId>)| {
            self.controller.is_heading_for(&id, &target).then_some(()).ok_or(Refusal::NotStored)
        };
        Ok(started.into_iter().map(|started| started.and_then(stored)).collect())
    }
}

fn reply<T>(asker: oneshot::Sender<T>, answer: T) {
    // The asker may have gone; what it asked for stands all the same.
    let _ = asker.send(answer);
}
