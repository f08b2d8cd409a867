//! Logs of former replicas that their brokers have yet to delete.
//!
//! No such log may pass for a replica of a later topic of its name. Each is noted in ZooKeeper before
//! the assignment forgets it, because this controller may be gone before the broker has obeyed. A
//! topic's deletion waits for a broker that can obey; any other reads its notes when it returns.

use std::collections::BTreeMap;
use std::mem::take;

use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};
use zurau_zk::Orphan;

use super::Request;

#[derive(Default)]
pub struct Orphans {
    /// Each with whether it is offline, so that its broker cannot delete it now.
    by_broker: BTreeMap<BrokerId, BTreeMap<TopicPartition, bool>>,
    unstored: BTreeMap<(BrokerId, TopicPartition), Note>,
}

/// What ZooKeeper is to say of a former replica.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Note {
    /// The assignment is about to drop it.
    Dropped,
    /// It is out of the ISR, under a leader epoch that began after it was dropped.
    Stopped,
    None,
}

impl Orphans {
    pub fn on(&self, broker: BrokerId) -> impl Iterator<Item = &TopicPartition> {
        self.by_broker.get(&broker).into_iter().flat_map(BTreeMap::keys)
    }

    /// Whether a broker that can delete a log of the topic has yet to confirm that.
    pub fn hold_up(&self, topic: &TopicName) -> bool {
        let partitions = || topic.partition(0)..=topic.partition(i32::MAX);
        let mut logs = self.by_broker.values().flat_map(|orphans| orphans.range(partitions()));
        logs.any(|(_, is_offline)| !is_offline)
    }

    pub fn add(&mut self, broker: BrokerId, id: &TopicPartition, is_offline: bool) {
        *self.by_broker.entry(broker).or_default().entry(id.clone()).or_default() |= is_offline;
        self.unstored.insert((broker, id.clone()), Note::Stopped);
    }

    pub fn note(&mut self, broker: BrokerId, id: &TopicPartition) {
        self.unstored.insert((broker, id.clone()), Note::Dropped);
    }

    /// Takes back a note whose replica has stayed, or its broker would delete a log in use.
    pub fn retract(&mut self, broker: BrokerId, id: &TopicPartition) {
        self.unstored.insert((broker, id.clone()), Note::None);
    }

    /// The log is deleted, or is a replica again.
    pub fn remove(&mut self, broker: BrokerId, id: &TopicPartition) {
        if self.by_broker.get_mut(&broker).and_then(|orphans| orphans.remove(id)).is_some() {
            self.unstored.insert((broker, id.clone()), Note::None);
        }
    }

    pub fn broker_left(&mut self, broker: BrokerId) {
        let orphans = self.by_broker.get_mut(&broker).into_iter().flatten();
        orphans.for_each(|(_, is_offline)| *is_offline = true);
    }

    pub fn take_request(&mut self) -> Option<Request> {
        let (mut noted, mut forgotten) = (Vec::new(), Vec::new());
        for ((broker, partition), note) in take(&mut self.unstored) {
            match note {
                Note::None => forgotten.push((broker, partition)),
                _ => noted.push(Orphan { broker, partition, is_stopped: note == Note::Stopped }),
            }
        }
        let has_changed = !(noted.is_empty() && forgotten.is_empty());
        has_changed.then_some(Request::StoreOrphans { noted, forgotten })
    }
}
