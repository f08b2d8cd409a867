//! The committed offsets of every group in one partition of `__consumer_offsets`.
//!
//! They change only by applying the log's entries in order, both while loading and while serving,
//! so the next coordinator arrives at the same offsets as this one.

use std::collections::{BTreeMap, BTreeSet};

use zurau_wire::ids::{ProducerId, TopicName, TopicPartition};
use zurau_wire::record::Outcome;

use super::{Commit, GroupId, OffsetsRecord};
use crate::coordinator::Entry;

#[derive(Default)]
pub struct Offsets {
    /// Every group in this map has at least one committed or pending offset.
    groups: BTreeMap<GroupId, GroupOffsets>,
    /// The groups in which each producer's open transaction has offsets.
    transactions: BTreeMap<ProducerId, BTreeSet<GroupId>>,
    /// How many records have been applied.
    position: u64,
}

#[derive(Default)]
struct GroupOffsets {
    committed: Table,
    pending: BTreeMap<ProducerId, Table>,
}

/// By topic first, so that a topic's name is kept once however many partitions it has.
#[derive(Default)]
struct Table(BTreeMap<TopicName, BTreeMap<i32, CommitInLog>>);

/// A commit with its position in the log. The later record wins, even over a transaction that
/// commits after it, because compaction keeps the later record too.
struct CommitInLog {
    position: u64,
    commit: Commit,
}

impl Offsets {
    pub fn apply(&mut self, entry: &Entry<OffsetsRecord>) {
        let producer = match entry {
            Entry::Records(_) => None,
            Entry::Transactional(producer, _) => Some(producer.id),
            Entry::Marker(producer, marker) => return self.end(producer.id, marker.outcome),
        };
        for record in entry.records() {
            match record {
                OffsetsRecord::Offset { group, partition, value: Some(commit) } => {
                    self.put(group, partition, commit.clone(), producer);
                }
                OffsetsRecord::Offset { group, partition, value: None } => {
                    self.remove(group, partition);
                }
                OffsetsRecord::Group { .. } => {}
            }
        }
    }

    pub fn groups(&self) -> impl Iterator<Item = &GroupId> {
        self.groups.keys()
    }

    /// Whether the group has any offset, committed or pending.
    pub fn holds(&self, group: &GroupId) -> bool {
        self.groups.contains_key(group)
    }

    pub fn get(&self, group: &GroupId, partition: &TopicPartition) -> Option<&Commit> {
        Some(&self.groups.get(group)?.committed.get(partition)?.commit)
    }

    pub fn committed(&self, group: &GroupId) -> impl Iterator<Item = (TopicPartition, &Commit)> {
        self.groups.get(group).into_iter().flat_map(|offsets| offsets.committed.iter())
    }

    /// The partitions for which open transactions have offsets.
    pub fn pending(&self, group: &GroupId) -> impl Iterator<Item = TopicPartition> {
        let tables = self.groups.get(group).into_iter().flat_map(|group| group.pending.values());
        tables.flat_map(Table::iter).map(|(partition, _)| partition)
    }

    fn put(
        &mut self,
        group: &GroupId,
        partition: &TopicPartition,
        commit: Commit,
        producer: Option<ProducerId>,
    ) {
        self.position += 1;
        let offsets = self.groups.entry(group.clone()).or_default();
        let table = match producer {
            None => &mut offsets.committed,
            Some(producer) => {
                self.transactions.entry(producer).or_default().insert(group.clone());
                offsets.pending.entry(producer).or_default()
            }
        };
        table.put(
            &partition.topic,
            partition.partition,
            CommitInLog { position: self.position, commit },
        );
    }

    /// A tombstone also voids the pending offsets before it, as it would by compaction.
    fn remove(&mut self, group: &GroupId, partition: &TopicPartition) {
        self.change(group, |offsets| {
            offsets.committed.remove(partition);
            offsets.pending.retain(|_, table| {
                table.remove(partition);
                !table.0.is_empty()
            });
        });
    }

    fn end(&mut self, producer: ProducerId, outcome: Outcome) {
        for group in self.transactions.remove(&producer).unwrap_or_default() {
            self.change(&group, |offsets| {
                let pending = offsets.pending.remove(&producer).unwrap_or_default();
                if outcome == Outcome::Commit {
                    offsets.committed.merge(pending);
                }
            });
        }
    }

    fn change(&mut self, group: &GroupId, change: impl FnOnce(&mut GroupOffsets)) {
        let Some(offsets) = self.groups.get_mut(group) else { return };
        change(offsets);
        if offsets.committed.0.is_empty() && offsets.pending.is_empty() {
            self.groups.remove(group);
        }
    }
}

impl Table {
    fn get(&self, partition: &TopicPartition) -> Option<&CommitInLog> {
        self.0.get(&partition.topic)?.get(&partition.partition)
    }

    fn iter(&self) -> impl Iterator<Item = (TopicPartition, &Commit)> {
        self.0.iter().flat_map(|(topic, partitions)| {
            partitions.iter().map(|(&index, logged)| (topic.partition(index), &logged.commit))
        })
    }

    fn put(&mut self, topic: &TopicName, index: i32, logged: CommitInLog) {
        let partitions = self.0.entry(topic.clone()).or_default();
        if partitions.get(&index).is_none_or(|held| held.position < logged.position) {
            partitions.insert(index, logged);
        }
    }

    fn merge(&mut self, other: Table) {
        for (topic, partitions) in other.0 {
            partitions.into_iter().for_each(|(index, logged)| self.put(&topic, index, logged));
        }
    }

    fn remove(&mut self, partition: &TopicPartition) {
        let Some(partitions) = self.0.get_mut(&partition.topic) else { return };
        partitions.remove(&partition.partition);
        if partitions.is_empty() {
            self.0.remove(&partition.topic);
        }
    }
}
