//! Runs the real controller state machine for one controller epoch, in place of the broker's
//! `controller::{driver, store, channel}`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;

use itertools::Itertools;
use kafka_protocol::messages::{LeaderAndIsrRequest, StopReplicaRequest, UpdateMetadataRequest};
use tokio::sync::{mpsc, oneshot};
use zurau_broker::controller::machine::{
    Answer, Assignments, Controller, Effect, Event, IsrOutcome, IsrProposal, Message, Policy,
    Request, Snapshot, TopicIdentities,
};
use zurau_broker::replication::{
    LeaderAndIsr, LeaderAndIsrOutcome, LeaderAndIsrPartition, MetadataUpdate, PartitionMetadata,
    RequestOrigin, StopReplicaPartition,
};
use zurau_wire::ids::{Address, BrokerEpoch, BrokerId, ControllerEpoch};
use zurau_wire::protocol::{ErrorCode, InterBrokerVersion, since};
use zurau_zk::{Orphan, Registration, Versioned, Zxid};

use super::{Broker, Ending};
use crate::Sabotage;
use crate::network::{Node, Straggling};
use crate::scheduler::{Task, instant, shuffle, sleep};
use crate::zookeeper::{Subject, Znodes};

pub type Command = Box<dyn FnOnce(&mut Controller)>;

impl Broker {
    /// What the command starts is stored and announced before the next one runs.
    pub async fn command<T: 'static>(
        &self,
        command: impl FnOnce(&mut Controller) -> T + 'static,
    ) -> Result<T, ErrorCode> {
        let (sender, answer) = oneshot::channel();
        let command: Command = Box::new(|controller| drop(sender.send(command(controller))));
        drop(self.commands.borrow().as_ref().ok_or(ErrorCode::NotController)?.send(command));
        answer.await.map_err(|_| ErrorCode::NotController)
    }

    /// Serves an AlterPartition.
    pub async fn alter_partitions(
        &self,
        leader: BrokerId,
        epoch: BrokerEpoch,
        proposals: Vec<IsrProposal>,
    ) -> Result<Vec<IsrOutcome>, ErrorCode> {
        // The two commands are queued at once, so no other comes between them.
        let (accepted, outcomes) = tokio::join!(
            biased;
            self.command(move |it| it.alter_partitions(leader, epoch, proposals)),
            self.command(Controller::take_isr_outcomes),
        );
        accepted?.map_err(|_| ErrorCode::StaleBrokerEpoch)?;
        outcomes
    }

    pub fn is_controller(&self) -> bool {
        self.commands.borrow().as_ref().is_some_and(|commands| !commands.is_closed())
    }
}

/// The controller's side of ZooKeeper.
struct Store<'a> {
    broker: &'a Rc<Broker>,
    epoch: ControllerEpoch,
    /// The zxid of each subject's last change, as of when its watch was set.
    watched: [Zxid; Subject::ALL.len()],
}

struct ControllerDriver<'a> {
    store: Store<'a>,
    controller: Controller,
    channels: BTreeMap<BrokerId, (mpsc::UnboundedSender<Message>, Task)>,
    commands: mpsc::UnboundedSender<Command>,
}

pub(super) async fn run_controller(
    broker: &Rc<Broker>,
    epoch: ControllerEpoch,
) -> Result<Infallible, Ending> {
    let (commands, mut command_queue) = mpsc::unbounded_channel();
    broker.commands.replace(Some(commands.clone()));
    let store = Store { broker, epoch, watched: broker.world.zookeeper.read().changed };
    let policy = Policy {
        level: broker.level,
        delete_topic_enable: true,
        leader_imbalance_per_broker_percentage: 10,
    };
    let controller = Controller::from_snapshot(epoch, policy, store.snapshot().await?);
    let mut driver = ControllerDriver { store, controller, channels: BTreeMap::new(), commands };
    driver.run_until_idle().await?;
    for subject in [Subject::Controller, Subject::Brokers, Subject::Plan] {
        driver.read_subject(subject).await?;
    }
    loop {
        tokio::select! {
            biased;
            Some(command) = command_queue.recv() => {
                command(&mut driver.controller);
                driver.run_until_idle().await?;
            }
            subjects = driver.store.changes() => {
                for subject in subjects {
                    driver.read_subject(subject).await?;
                }
            }
        }
    }
}

impl ControllerDriver<'_> {
    async fn read_subject(&mut self, subject: Subject) -> Result<(), Ending> {
        self.store.watch(subject);
        let (broker, epoch) = (self.store.broker, self.store.epoch);
        let event = match subject {
            Subject::Controller => {
                let is_still_controller =
                    |it: &mut Znodes| it.controller.is_some() && it.controller_epoch == epoch;
                return broker
                    .in_session(is_still_controller)
                    .await?
                    .then_some(())
                    .ok_or(Ending::Deposed);
            }
            Subject::Brokers => {
                Event::BrokersListed(broker.in_session(|it| it.registrations()).await?)
            }
            Subject::Topics => return self.read_topics().await,
            Subject::Deletions => Event::DeletionsListed(
                broker.in_session(|it| it.deletions.iter().cloned().collect()).await?,
            ),
            Subject::Plan => Event::PlanRead(broker.in_session(|it| it.plan.clone()).await?),
            Subject::IsrChanges => self.store.take_isr_changes().await?,
            Subject::LogDirEvents => self.store.take_log_dir_failures().await?,
        };
        if let Event::DeletionsListed(_) | Event::PlanRead(Some(_)) = event {
            self.read_topics().await?;
        }
        self.controller.handle(event);
        self.run_until_idle().await
    }

    async fn read_topics(&mut self) -> Result<(), Ending> {
        let (changed, identities) = self.store.topics().await?;
        let all = changed.keys().cloned().collect();
        self.controller.handle(Event::TopicsListed(all));
        self.controller.handle(Event::TopicsRead { changed, identities });
        self.run_until_idle().await
    }

    async fn run_until_idle(&mut self) -> Result<(), Ending> {
        while let Some(request) = self.controller.next_request() {
            self.controller.answered(self.store.perform(request).await?);
        }
        let broker = self.store.broker;
        for effect in self.controller.effects() {
            match effect {
                Effect::Connect(to) => {
                    let (id, (queue, messages)) = (to.info.id, mpsc::unbounded_channel());
                    let (epoch, commands) = (self.store.epoch, self.commands.clone());
                    let sender = deliver(broker.clone(), epoch, to, messages, commands);
                    self.channels.insert(id, (queue, broker.process.start(sender)));
                }
                Effect::Disconnect(id) => drop(self.channels.remove(&id)),
                Effect::Send(id, message) => {
                    self.channels[&id]
                        .0
                        .send(message)
                        .expect("the sender lives as long as its channel");
                }
                Effect::Record(decision) => {
                    broker.world.trace(format_args!("controller {}: {decision}", broker.id));
                }
            }
        }
        Ok(())
    }
}

/// Delivers one broker's messages in order, repeating each until it is answered.
async fn deliver(
    broker: Rc<Broker>,
    controller_epoch: ControllerEpoch,
    to: Registration,
    mut messages: mpsc::UnboundedReceiver<Message>,
    commands: mpsc::UnboundedSender<Command>,
) {
    let (world, from, id) = (&broker.world, (broker.id, broker.level), to.info.id);
    let mut connected_at = instant();
    while let Some(message) = messages.recv().await.map(Rc::new) {
        let answer = loop {
            let message = message.clone();
            let origin =
                RequestOrigin { controller_epoch, broker_epoch: Some(to.epoch), connected_at };
            let receive = async move |to: Rc<Broker>| to.receive(from, origin, &message).await;
            match world.call(broker.node(), id, Straggling::Possible, receive).await {
                Err(ErrorCode::NetworkException | ErrorCode::BrokerNotAvailable) => {
                    sleep(50).await;
                    connected_at = instant();
                }
                answer => break answer,
            }
        };
        let Ok(outcomes) = answer else { continue };
        let events = match &*message {
            Message::LeaderAndIsr { entries, .. } => {
                let outcomes = entries.iter().map(|it| it.partition.clone()).zip(outcomes);
                Event::answering(id, to.epoch, entries, outcomes)
            }
            &Message::StopReplica { delete: true, batch_id, ref partitions } => {
                let deleted = partitions.iter().zip(outcomes).filter(|(_, it)| it.outcome.is_ok());
                let partitions = deleted.map(|((id, _), _)| id.clone()).collect();
                vec![Event::ReplicasDeleted { broker: id, batch_id, partitions }]
            }
            _ => continue,
        };
        for event in events {
            drop(commands.send(Box::new(|controller| controller.handle(event))));
        }
    }
}

impl Broker {
    /// Hands a message to replication in the form that it has after crossing the wire, at the
    /// version of the controller's level.
    async fn receive(
        &self,
        (controller, level): (BrokerId, InterBrokerVersion),
        origin: RequestOrigin,
        message: &Message,
    ) -> Result<Vec<LeaderAndIsrOutcome>, ErrorCode> {
        // Until the broker has registered, its listeners accept nothing.
        let own_epoch =
            BrokerEpoch::known(self.epoch.get().0).ok_or(ErrorCode::NetworkException)?;
        match message {
            Message::LeaderAndIsr { entries, leaders } => {
                let has_ids =
                    level.version_of::<LeaderAndIsrRequest>() >= since::LEADER_AND_ISR_TOPIC_IDS;
                let partitions = entries.iter().map(|entry| {
                    let state = LeaderAndIsr {
                        leader: entry.state.value.leader,
                        epoch: entry.state.value.leader_epoch,
                        controller_epoch: entry.state.value.controller_epoch,
                        replicas: entry.assignment.replicas.clone(),
                        adding: entry.assignment.adding.clone(),
                        removing: entry.assignment.removing.clone(),
                        isr: entry.state.value.isr.clone(),
                        version: entry.state.version,
                        is_chosen: entry.is_chosen,
                    };
                    let (partition, is_new) = (entry.partition.clone(), entry.is_new);
                    let topic_id = entry.topic_id.filter(|_| has_ids);
                    LeaderAndIsrPartition { partition, topic_id, state, is_new }
                });
                let nowhere = Address { host: String::new(), port: 0 };
                let leaders = leaders.iter().map(|it| (it.id, nowhere.clone())).collect();
                self.replicas
                    .leader_and_isr(origin, own_epoch, &partitions.collect_vec(), &leaders)
                    .await
            }
            Message::StopReplica { partitions, delete, .. } => {
                let has_epochs =
                    level.version_of::<StopReplicaRequest>() >= since::STOP_REPLICA_LEADER_EPOCHS;
                let partitions = partitions.iter().map(|(id, epoch)| StopReplicaPartition {
                    partition: id.clone(),
                    leader_epoch: epoch.filter(|_| has_epochs),
                    delete: *delete,
                });
                let outcomes = self
                    .replicas
                    .stop_replica(origin, own_epoch, &partitions.collect_vec())
                    .await?;
                Ok(outcomes
                    .into_iter()
                    .map(|outcome| LeaderAndIsrOutcome { outcome, report: None })
                    .collect())
            }
            Message::UpdateMetadata(metadata) => {
                let has_ids =
                    level.version_of::<UpdateMetadataRequest>() >= since::UPDATE_METADATA_TOPIC_IDS;
                let partitions = metadata.partitions.iter().map(|it| {
                    let metadata = (!it.deleted).then(|| PartitionMetadata {
                        topic_id: it.topic_id.filter(|_| has_ids),
                        leader: it.state.value.leader,
                        leader_epoch: it.state.value.leader_epoch,
                        replicas: it.replicas.clone(),
                        isr: it.state.value.isr.clone(),
                        offline_replicas: it.offline_replicas.clone(),
                    });
                    (it.partition.clone(), metadata)
                });
                let (controller, brokers) = (Some(controller), metadata.brokers.clone());
                let update =
                    MetadataUpdate { controller, brokers, partitions: partitions.collect() };
                self.replicas.update_metadata(origin, own_epoch, update).await?;
                self.informed_as.set(origin.broker_epoch.expect("every request has one"));
                Ok(Vec::new())
            }
        }
    }
}

impl Store<'_> {
    fn watch(&mut self, subject: Subject) {
        let index = subject as usize;
        self.watched[index] = self.broker.world.zookeeper.read().changed[index];
    }

    async fn changes(&self) -> Vec<Subject> {
        let (world, zookeeper) = (&self.broker.world, &self.broker.world.zookeeper);
        zookeeper.watches.until(|| zookeeper.read().changed != self.watched).await;
        let changed = zookeeper.read().changed;
        world.network.cross(Node::Zookeeper, self.broker.node()).await;
        let has_fired = |&it: &Subject| changed[it as usize] != self.watched[it as usize];
        let mut fired = Subject::ALL.into_iter().filter(has_fired).collect_vec();
        shuffle(&mut fired);
        fired
    }

    /// Reads in several requests, as the real driver does, so the parts may be from different
    /// times.
    async fn snapshot(&self) -> Result<Snapshot, Ending> {
        let lists = |it: &mut Znodes| (it.registrations(), it.deletions.iter().cloned().collect());
        let (brokers, deletions): (Vec<Registration>, _) = self.broker.in_session(lists).await?;
        self.take_isr_changes().await?;
        self.take_log_dir_failures().await?;
        let (assignments, identities) = self.topics().await?;
        let states = self.broker.in_session(|it| it.states.clone().into_iter().collect()).await?;
        let notes = self.broker.in_session(|it| it.orphans.clone()).await?.into_iter();
        let orphan = |((broker, partition), is_stopped)| Orphan { broker, partition, is_stopped };
        let orphans = notes.map(orphan).collect();
        Ok(Snapshot { brokers, assignments, identities, states, deletions, orphans })
    }

    async fn topics(&self) -> Result<(Assignments, TopicIdentities), Ending> {
        loop {
            let read =
                |it: &mut Znodes| (it.lacks_topic_ids(), it.assignments.clone(), it.identities());
            let (lacks_ids, assignments, identities) = self.broker.in_session(read).await?;
            if !(lacks_ids && self.broker.level.has_topic_ids()) {
                return Ok((assignments, identities));
            }
            self.write(Znodes::add_topic_ids).await?;
        }
    }

    async fn take_isr_changes(&self) -> Result<Event, Ending> {
        let changes = self.broker.in_session(|it| it.isr_changes.clone()).await?;
        if !changes.is_empty() {
            self.write(|it| it.isr_changes.retain(|key, _| !changes.contains_key(key))).await?;
        }
        Ok(Event::IsrsChanged(changes.into_values().collect()))
    }

    async fn take_log_dir_failures(&self) -> Result<Event, Ending> {
        let events = self.broker.in_session(|it| it.log_dir_events.clone()).await?;
        if !events.is_empty() {
            self.write(|it| it.log_dir_events.retain(|key, _| !events.contains_key(key))).await?;
        }
        Ok(Event::LogDirsFailed(events.into_values().collect()))
    }

    async fn write<T>(&self, write: impl Fn(&mut Znodes) -> T) -> Result<T, Ending> {
        let world = &self.broker.world;
        let fenced = |znodes: &mut Znodes| {
            if znodes.controller_epoch == self.epoch
                || world.is_sabotaged(Sabotage::ControllerEpochFence)
            {
                return Ok(write(znodes));
            }
            world.note("write fenced", format_args!("of epoch {}", self.epoch));
            Err(Ending::Deposed)
        };
        self.broker.in_session(fenced).await?
    }

    async fn perform(&self, request: Request) -> Result<Answer, Ending> {
        match request {
            Request::ReadStates(ids) => {
                let read = |znodes: &mut Znodes| znodes.states_of(&ids);
                return self.broker.in_session(read).await.map(Answer::States);
            }
            Request::WriteStates(writes) => {
                let write =
                    |it: &mut Znodes| writes.iter().map(|w| it.write_state(w)).collect_vec();
                let written = self.write(write).await?;
                let read_back = |znodes: &mut Znodes| {
                    let outcomes = writes.iter().zip(&written);
                    outcomes
                        .map(|(write, &ok)| (write.clone(), znodes.outcome(write, ok)))
                        .collect()
                };
                return self.broker.in_session(read_back).await.map(Answer::Outcomes);
            }
            Request::WriteAssignments(assignments) => {
                let write = |znodes: &mut Znodes| {
                    let writes = assignments.iter();
                    writes.map(|(it, new)| (it.clone(), znodes.set_assignment(it, new))).collect()
                };
                return self.write(write).await.map(Answer::Assignments);
            }
            Request::ReadUncleanSettings(topics) => {
                let settings = topics.into_iter().map(|topic| {
                    let is_allowed = self.broker.world.allows_unclean_election(&topic);
                    (topic, is_allowed)
                });
                return Ok(Answer::UncleanSettings(settings.collect()));
            }
            Request::RemoveTopics(topics) => {
                self.write(|it| it.states.retain(|id, _| !topics.contains(&id.topic))).await?;
                self.write(|znodes| {
                    for topic in topics.iter().filter(|&it| znodes.deletions.remove(it)) {
                        self.broker.world.note("topic deleted", format_args!("{topic}"));
                        znodes.assignments.remove(topic);
                    }
                    znodes.touch(Subject::Topics);
                    znodes.touch(Subject::Deletions);
                })
                .await?;
            }
            Request::UnmarkForDeletion(topics) => {
                self.write(|znodes| {
                    znodes.deletions.retain(|topic| !topics.contains(topic));
                    znodes.touch(Subject::Deletions);
                })
                .await?;
            }
            Request::StoreOrphans { noted, forgotten } => {
                self.write(|znodes| {
                    let note = |it: &Orphan| ((it.broker, it.partition.clone()), it.is_stopped);
                    znodes.orphans.extend(noted.iter().map(note));
                    znodes.orphans.retain(|orphan, _| !forgotten.contains(orphan));
                })
                .await?;
            }
            Request::TrimPlan(Versioned { value, version }) => {
                self.write(|znodes| {
                    if znodes.plan.take_if(|plan| plan.version == version).is_some() {
                        let trimmed = Versioned { value: value.clone(), version: version.next() };
                        znodes.plan = Some(trimmed).filter(|plan| !plan.value.is_empty());
                        znodes.touch(Subject::Plan);
                    }
                })
                .await?;
            }
        }
        Ok(Answer::Done)
    }
}
