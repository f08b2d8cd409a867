//! What the brokers must be told, gathered while an event is handled and sent when it is done.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use zurau_wire::ids::{BrokerId, TopicPartition};

use super::{Controller, Effect, Message, Metadata, PartitionMetadata, Role, Round};
use crate::controller::decision::Decision;

#[derive(Default)]
pub struct Outbox {
    letters: BTreeMap<BrokerId, Letter>,
    departed: Vec<BrokerId>,
    /// The partitions whose metadata every broker needs anew.
    changed: BTreeSet<TopicPartition>,
    deleted: Vec<PartitionMetadata>,
    decisions: Vec<Decision>,
}

/// What is for one broker alone.
#[derive(Default)]
struct Letter {
    /// The broker gets a new channel, and is told everything.
    afresh: bool,
    /// The partitions for LeaderAndIsr, and whether each is new to the broker.
    roles: BTreeMap<TopicPartition, bool>,
    stop: BTreeSet<TopicPartition>,
    delete: BTreeSet<TopicPartition>,
}

/// The latest order to delete each log. The answer to an earlier one may still be on its way, and
/// says nothing of a log that was created since.
#[derive(Default)]
pub struct Awaited {
    round: Round,
    deletions: BTreeMap<(BrokerId, TopicPartition), Round>,
}

impl Awaited {
    /// Whether this is the answer that was waited for.
    pub fn confirm(&mut self, broker: BrokerId, id: &TopicPartition, round: Round) -> bool {
        let log = (broker, id.clone());
        self.deletions.get(&log) == Some(&round) && self.deletions.remove(&log).is_some()
    }

    fn expect(&mut self, broker: BrokerId, letter: &Letter) {
        self.deletions.extend(letter.delete.iter().map(|id| ((broker, id.clone()), self.round)));
    }
}

impl Outbox {
    pub fn record(&mut self, decision: Decision) {
        self.decisions.push(decision);
    }

    pub fn start_afresh(&mut self, broker: BrokerId) {
        self.letter(broker).afresh = true;
    }

    pub fn disconnect(&mut self, broker: BrokerId) {
        self.departed.push(broker);
    }

    pub fn publish(&mut self, partition: &TopicPartition) {
        self.changed.insert(partition.clone());
    }

    pub fn unpublish(&mut self, partitions: &[PartitionMetadata]) {
        self.deleted.extend_from_slice(partitions);
    }

    pub fn instruct(&mut self, broker: BrokerId, partition: &TopicPartition, is_new: bool) {
        *self.letter(broker).roles.entry(partition.clone()).or_default() |= is_new;
    }

    pub fn stop(&mut self, broker: BrokerId, partition: &TopicPartition) {
        self.letter(broker).stop.insert(partition.clone());
    }

    pub fn delete(&mut self, broker: BrokerId, partition: &TopicPartition) {
        self.stop(broker, partition);
        self.letter(broker).delete.insert(partition.clone());
    }

    fn letter(&mut self, broker: BrokerId) -> &mut Letter {
        self.letters.entry(broker).or_default()
    }
}

impl Controller {
    /// What to do now that ZooKeeper has answered every request.
    pub fn effects(&mut self) -> Vec<Effect> {
        assert!(self.requests.is_empty() && self.to_review.is_empty(), "ZooKeeper comes first");
        let Outbox { mut letters, departed, changed, deleted, decisions } = take(&mut self.outbox);
        self.awaited.round.0 += 1;
        let round = self.awaited.round;
        let anyone_afresh = letters.values().any(|letter| letter.afresh);
        let everything = anyone_afresh.then(|| {
            let farewells = self.deletions.values().flat_map(|deletion| &deletion.farewell);
            self.metadata(self.partitions.keys(), farewells.chain(&deleted))
        });
        let live_brokers = anyone_afresh.then(|| self.metadata([], []));
        let is_news = !(changed.is_empty() && deleted.is_empty() && departed.is_empty());
        let news = is_news.then(|| self.metadata(&changed, &deleted));

        let mut effects: Vec<Effect> = departed.into_iter().map(Effect::Disconnect).collect();
        for registration in self.brokers.all() {
            let broker = registration.info.id;
            let mut letter = letters.remove(&broker).unwrap_or_default();
            // A follower must know its leader's address before it is told to follow, and a leader
            // should know that it leads before clients are sent to it.
            let (before, after) = if letter.afresh {
                effects.push(Effect::Connect(registration.clone()));
                self.add_everything(broker, &mut letter);
                (everything.clone(), None)
            } else {
                (live_brokers.clone(), news.clone())
            };
            self.awaited.expect(broker, &letter);
            let messages = [
                before.map(Message::UpdateMetadata),
                self.leader_and_isr(broker, letter.roles),
                after.map(Message::UpdateMetadata),
                stop_replica(letter.stop, false, round),
                stop_replica(letter.delete, true, round),
            ];
            effects.extend(messages.into_iter().flatten().map(|it| Effect::Send(broker, it)));
        }
        for (absent, letter) in letters {
            self.awaited.expect(absent, &letter);
        }
        effects.extend(decisions.into_iter().map(Effect::Record));
        effects
    }

    fn add_everything(&self, broker: BrokerId, letter: &mut Letter) {
        for partition in self.partitions_on(broker) {
            letter.roles.entry(partition).or_default();
        }
        for (topic, deletion) in &self.deletions {
            letter.delete.extend(deletion.remaining_on(broker).map(|it| topic.partition(it)));
        }
        let orphans = self.orphans.on(broker);
        letter.delete.extend(orphans.filter(|id| !letter.roles.contains_key(id)).cloned());
    }

    fn leader_and_isr(
        &self,
        broker: BrokerId,
        partitions: BTreeMap<TopicPartition, bool>,
    ) -> Option<Message> {
        let role = |(partition, is_new)| {
            let known = self.partitions.get(&partition)?;
            let (state, mut assignment) = (known.state.clone()?, known.assignment.clone());
            // A dropped replica that led must hear that it no longer does.
            assignment.replicas.extend(&known.dropped);
            assignment.removing.extend(&known.dropped);
            let is_replica = assignment.replicas.contains(&broker);
            is_replica.then_some(Role { partition, assignment, state, is_new })
        };
        let roles: Vec<Role> = partitions.into_iter().filter_map(role).collect();
        let leaders: BTreeSet<_> = roles.iter().filter_map(|it| it.state.value.leader).collect();
        let leaders = leaders.into_iter().filter_map(|id| Some(self.brokers.get(id)?.info.clone()));
        let leaders = leaders.collect();
        (!roles.is_empty()).then_some(Message::LeaderAndIsr { roles, leaders })
    }

    fn metadata<'a>(
        &self,
        changed: impl IntoIterator<Item = &'a TopicPartition>,
        deleted: impl IntoIterator<Item = &'a PartitionMetadata>,
    ) -> Arc<Metadata> {
        let changed = changed.into_iter().filter_map(|id| self.metadata_of(id));
        Arc::new(Metadata {
            brokers: self.brokers.all().map(|registration| registration.info.clone()).collect(),
            partitions: deleted.into_iter().cloned().chain(changed).collect(),
        })
    }

    pub(super) fn metadata_of(&self, id: &TopicPartition) -> Option<PartitionMetadata> {
        let partition = self.partitions.get(id)?;
        let replicas = &partition.assignment.replicas;
        let offline =
            |&replica: &BrokerId| !self.brokers.health(replica, id, partition).is_online();
        Some(PartitionMetadata {
            partition: id.clone(),
            replicas: replicas.clone(),
            offline_replicas: replicas.iter().copied().filter(offline).collect(),
            state: partition.state.clone()?,
            deleted: false,
        })
    }
}

fn stop_replica(
    partitions: BTreeSet<TopicPartition>,
    delete: bool,
    round: Round,
) -> Option<Message> {
    let partitions = Vec::from_iter(partitions);
    (!partitions.is_empty()).then_some(Message::StopReplica { partitions, delete, round })
}
