//! The controller's test cluster: ZooKeeper is a few maps, and brokers record their requests and
//! report their logs.

mod failover;
mod levels;
mod lost_records;
mod reassignment;
mod topics;

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use zurau_wire::ids::{BrokerEpoch, BrokerInfo, Offset, TopicId, TopicIncarnation};
use zurau_wire::protocol::InterBrokerVersion;
use zurau_zk::{Registration, StateOutcome, StateWrite, TopicAssignment, Zxid};

use super::*;
use crate::replication::{LeaderAndIsrOutcome, LogReport};

const POLICY: Policy = Policy {
    level: InterBrokerVersion::V2_4Iv1,
    delete_topic_enable: true,
    leader_imbalance_per_broker_percentage: 10,
};

fn ids(brokers: &[i32]) -> Vec<BrokerId> {
    brokers.iter().copied().map(BrokerId).collect()
}

fn list(brokers: &[BrokerId]) -> String {
    format!("[{}]", brokers.iter().format(","))
}

fn name(topic: &str) -> TopicName {
    TopicName::new(topic).unwrap()
}

/// From `orders-0`.
fn id(partition: &str) -> TopicPartition {
    let (topic, number) = partition.rsplit_once('-').unwrap();
    name(topic).partition(number.parse().unwrap())
}

#[derive(Default)]
struct Znodes {
    zxid: i64,
    brokers: BTreeMap<BrokerId, Registration>,
    assignments: Assignments,
    identities: TopicIdentities,
    states: BTreeMap<TopicPartition, (Versioned<PartitionState>, Zxid)>,
    marks: BTreeSet<TopicName>,
    unclean: BTreeSet<TopicName>,
    orphans: BTreeSet<(BrokerId, TopicPartition)>,
    stopped_orphans: BTreeSet<(BrokerId, TopicPartition)>,
    plan: Option<Versioned<ReassignmentPlan>>,
    requests: usize,
}

impl Znodes {
    fn register(&mut self, broker: i32) {
        self.zxid += 1;
        let info = BrokerInfo { id: BrokerId(broker), endpoints: Vec::new(), rack: None };
        self.brokers.insert(info.id, Registration { info, epoch: BrokerEpoch(self.zxid) });
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            brokers: self.brokers.values().cloned().collect(),
            assignments: self.assignments.clone(),
            identities: self.identities.clone(),
            states: self.states.clone().into_iter().collect(),
            deletions: self.marks.iter().cloned().collect(),
            orphans: Vec::from_iter(self.orphans.iter().map(|note| zurau_zk::Orphan {
                broker: note.0,
                partition: note.1.clone(),
                is_stopped: self.stopped_orphans.contains(note),
            })),
        }
    }

    fn write_state(&mut self, write: &StateWrite) -> StateOutcome {
        match self.states.get(&write.partition) {
            Some((found, _)) if Some(found.version) != write.expected => {
                StateOutcome::Conflict(found.clone())
            }
            None if write.expected.is_some() => StateOutcome::Gone,
            _ => {
                self.zxid += 1;
                let version = write.expected.map_or(ZkVersion(0), ZkVersion::next);
                let state = Versioned { value: write.state.clone(), version };
                self.states.insert(write.partition.clone(), (state, Zxid(self.zxid)));
                StateOutcome::Written(version)
            }
        }
    }

    fn perform(&mut self, request: Request) -> Answer {
        self.requests += 1;
        match request {
            Request::ReadStates(ids) => {
                let read = |id| self.states.get(&id).map(|(state, _)| (id, state.clone()));
                return Answer::States(ids.into_iter().filter_map(read).collect());
            }
            Request::WriteStates(writes) => {
                let outcomes = writes.iter().map(|write| self.write_state(write)).collect_vec();
                return Answer::Outcomes(writes.into_iter().zip(outcomes).collect());
            }
            Request::WriteAssignments(assignments) => {
                let write = |(topic, new): (TopicName, Versioned<TopicAssignment>)| {
                    let stored = self.assignments.get_mut(&topic).unwrap();
                    if stored.version == new.version {
                        *stored = Versioned { value: new.value, version: new.version.next() };
                    }
                    (topic, Some(stored.clone()))
                };
                return Answer::Assignments(assignments.into_iter().map(write).collect());
            }
            Request::ReadUncleanSettings(topics) => {
                let read = |topic: TopicName| (topic.clone(), self.unclean.contains(&topic));
                return Answer::UncleanSettings(topics.into_iter().map(read).collect());
            }
            Request::RemoveTopics(topics) => {
                self.assignments.retain(|topic, _| !topics.contains(topic));
                self.identities.retain(|topic, _| !topics.contains(topic));
                self.states.retain(|id, _| !topics.contains(&id.topic));
                self.marks.retain(|topic| !topics.contains(topic));
            }
            Request::UnmarkForDeletion(topics) => self.marks.retain(|it| !topics.contains(it)),
            Request::StoreOrphans { noted, forgotten } => {
                for zurau_zk::Orphan { broker, partition, is_stopped } in noted {
                    let note = (broker, partition);
                    self.stopped_orphans.remove(&note);
                    self.stopped_orphans.extend(is_stopped.then(|| note.clone()));
                    self.orphans.insert(note);
                }
                self.orphans.retain(|replica| !forgotten.contains(replica));
            }
            Request::TrimPlan(Versioned { value, version }) => {
                assert_eq!(self.plan.as_ref().unwrap().version, version);
                let trimmed = Versioned { value, version: version.next() };
                self.plan = Some(trimmed).filter(|plan| !plan.value.is_empty());
            }
        }
        Answer::Done
    }
}

struct TestCluster {
    znodes: Znodes,
    controller: Controller,
    /// What is on each open channel.
    channels: BTreeMap<BrokerId, Vec<Message>>,
    decisions: Vec<Decision>,
    /// When each broker was last told to delete each log.
    delete_requests: BTreeMap<(BrokerId, TopicPartition), BatchId>,
    /// What each broker reports of its logs. One that is not here answers as a Java broker does.
    logs: BTreeMap<BrokerId, LogReport>,
}

impl TestCluster {
    fn with_brokers(count: i32) -> Self {
        Self::at_level(POLICY.level, count)
    }

    fn at_level(level: InterBrokerVersion, count: i32) -> Self {
        let mut znodes = Znodes::default();
        (1..=count).for_each(|broker| znodes.register(broker));
        let policy = Policy { level, ..POLICY };
        let controller = Controller::from_snapshot(ControllerEpoch(1), policy, znodes.snapshot());
        let (channels, decisions, delete_requests, logs) = Default::default();
        let mut cluster = Self { znodes, controller, channels, decisions, delete_requests, logs };
        cluster.run_until_idle();
        cluster
    }

    /// Creates a topic, and forgets all that has been said so far.
    fn topic(mut self, topic: &str, partitions: &[&[i32]]) -> Self {
        self.write_topic(topic, partitions);
        self.read_topics();
        self.channels.values_mut().for_each(Vec::clear);
        self.decisions.clear();
        self.znodes.requests = 0;
        self
    }

    fn write_topic(&mut self, topic: &str, partitions: &[&[i32]]) {
        let value = (0..).zip(partitions).map(|(number, it)| (number, ids(it).into())).collect();
        let stored = self.znodes.assignments.get(topic);
        let version = stored.map_or(ZkVersion(0), |stored| stored.version.next());
        self.znodes.assignments.insert(name(topic), Versioned { value, version });
        self.znodes.zxid += 1;
        let incarnation = TopicIncarnation { zxid: Zxid(self.znodes.zxid), ..Default::default() };
        let id = self.controller.policy.level.has_topic_ids().then(TopicId::random);
        self.znodes.identities.entry(name(topic)).or_insert(TopicIdentity { incarnation, id });
    }

    fn read_topics(&mut self) {
        let changed = self.znodes.assignments.clone();
        let (all, identities) = (changed.keys().cloned().collect(), self.znodes.identities.clone());
        self.controller.handle(Event::TopicsListed(all));
        self.handle(Event::TopicsRead { changed, identities });
    }

    fn handle(&mut self, event: Event) {
        self.controller.handle(event);
        self.run_until_idle();
    }

    fn run_until_idle(&mut self) {
        while let Some(request) = self.controller.next_request() {
            self.controller.answered(self.znodes.perform(request));
        }
        let mut answers = Vec::new();
        for effect in self.controller.effects() {
            if let Effect::Send(to, Message::LeaderAndIsr { entries, .. }) = &effect {
                answers.extend(self.answer(*to, entries).into_iter().flatten());
            }
            if let Effect::Send(to, Message::StopReplica { partitions, delete: true, batch_id }) =
                &effect
            {
                self.delete_requests
                    .extend(partitions.iter().map(|(id, _)| ((*to, id.clone()), *batch_id)));
            }
            match effect {
                Effect::Connect(broker) => drop(self.channels.insert(broker.info.id, Vec::new())),
                Effect::Disconnect(broker) => drop(self.channels.remove(&broker)),
                Effect::Send(to, message) => self.channels.get_mut(&to).unwrap().push(message),
                Effect::Record(decision) => self.decisions.push(decision),
            }
        }
        answers.into_iter().for_each(|answer| self.handle(answer));
    }

    fn answer(&mut self, broker: BrokerId, entries: &[LeaderAndIsrEntry]) -> Option<Vec<Event>> {
        let outcomes = entries.iter().map(|entry| {
            let mut log = self.logs.get_mut(&broker);
            log.iter_mut().for_each(|log| log.is_in_doubt &= !entry.is_chosen);
            let report =
                log.copied().filter(|it| it.is_in_doubt || entry.state.value.leader.is_none());
            (entry.partition.clone(), LeaderAndIsrOutcome { outcome: Ok(()), report })
        });
        Some(Event::answering(broker, self.znodes.brokers.get(&broker)?.epoch, entries, outcomes))
    }

    /// A new controller takes over, knowing only what ZooKeeper holds.
    fn fail_over(&mut self) {
        self.take_over_from(self.znodes.snapshot());
    }

    fn take_over_from(&mut self, snapshot: Snapshot) {
        let epoch = self.controller.epoch.next();
        self.controller = Controller::from_snapshot(epoch, self.controller.policy, snapshot);
        self.channels.clear();
        self.run_until_idle();
        self.handle(Event::PlanRead(self.znodes.plan.clone()));
    }

    fn read_brokers(&mut self) {
        self.handle(Event::BrokersListed(self.znodes.brokers.values().cloned().collect()));
    }

    fn kill(&mut self, broker: i32) {
        self.znodes.brokers.remove(&BrokerId(broker));
        self.read_brokers();
    }

    /// If the broker is registered already, the controller never sees it absent.
    fn start(&mut self, broker: i32) {
        self.znodes.register(broker);
        self.read_brokers();
    }

    /// The leader writes an ISR, and has not announced it yet.
    fn leader_writes(&mut self, partition: &str, isr: &[i32]) {
        let Versioned { value, version } = self.znodes.states[&id(partition)].0.clone();
        let state = PartitionState { isr: ids(isr), ..value };
        self.znodes.write_state(&StateWrite {
            partition: id(partition),
            state,
            expected: Some(version),
        });
    }

    fn leader_announces(&mut self, partition: &str, isr: &[i32]) {
        self.leader_writes(partition, isr);
        self.handle(Event::IsrsChanged(vec![id(partition)]));
    }

    fn elect(&mut self, election: Election, partition: &str) -> Result<(), Refusal> {
        self.controller.elect(election, &id(partition))?;
        self.run_until_idle();
        self.controller.election_outcome(election, &id(partition))
    }

    /// The state znode, as `leader 1, epoch 0, isr [1,2]`.
    fn state(&self, partition: &str) -> String {
        let PartitionState { leader, leader_epoch, isr, .. } =
            &self.znodes.states[&id(partition)].0.value;
        format!(
            "leader {}, epoch {leader_epoch}, isr {}",
            leader.unwrap_or(BrokerId::NONE),
            list(isr)
        )
    }

    /// What a broker has been sent since the last call, a line for each message.
    fn told(&mut self, broker: i32) -> Vec<String> {
        let messages = self.channels.get_mut(&BrokerId(broker)).unwrap().drain(..);
        messages.map(|message| summary(&message)).collect()
    }

    fn log(&mut self) -> Vec<String> {
        self.decisions.drain(..).map(|decision| decision.to_string()).collect()
    }
}

fn summary(message: &Message) -> String {
    match message {
        Message::LeaderAndIsr { entries, .. } => {
            let entry =
                |LeaderAndIsrEntry { partition, assignment, is_new, .. }: &LeaderAndIsrEntry| {
                    let new = if *is_new { " new" } else { "" };
                    format!("{partition} on {}{new}", list(&assignment.replicas))
                };
            format!("LeaderAndIsr {}", entries.iter().map(entry).format(", "))
        }
        Message::UpdateMetadata(metadata) => {
            let partitions = metadata.partitions.iter().map(|it| match &it.offline_replicas[..] {
                _ if it.deleted => format!(", {} deleted", it.partition),
                [] => format!(", {}", it.partition),
                offline => format!(", {} offline on {}", it.partition, list(offline)),
            });
            let brokers = metadata.brokers.iter().map(|broker| broker.id).collect_vec();
            format!("UpdateMetadata {}{}", list(&brokers), partitions.format(""))
        }
        Message::StopReplica { partitions, delete, .. } => {
            let verb = if *delete { "Delete" } else { "Stop" };
            format!("{verb} {}", partitions.iter().map(|(id, _)| id).format(", "))
        }
    }
}
